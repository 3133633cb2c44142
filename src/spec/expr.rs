//! The tree of an expression, which places, conditions and `print` share.

use super::parser::{parse_many, parse_one};
use crate::model::{BinaryOp, Error, Number, Result, Source, Span};
use std::sync::Arc;

/// The folders of /proc/sys.
pub(super) const SYSCTL_ROOTS: [&str; 9] =
    ["abi", "crypto", "debug", "dev", "fs", "kernel", "net", "user", "vm"];

/// A whole expression, with the text that its spans refer to.
#[derive(Clone, Debug)]
pub struct Expression {
    pub root: Expr,
    pub source: Arc<Source>,
}

#[derive(Clone, Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum ExprKind {
    Literal(u64, Number),
    Text(Vec<u8>),
    /// `global` is a leading `::`. `origin` is an `@WHERE` inside a condition.
    Name {
        path: String,
        global: bool,
        origin: Option<String>,
    },
    ScriptVariable(String),
    Hits(Box<Expr>),
    /// Something of the kernel's by the name that people know, such as `task(1)`.
    Find {
        finder: Finder,
        arguments: Vec<Expr>,
    },
    SizeOf(Box<Expr>),
    SizeOfType(TypeName),
    ContainerOf {
        pointer: Box<Expr>,
        ty: TypeName,
        member: String,
    },
    Member {
        base: Box<Expr>,
        name: String,
        arrow: bool,
    },
    Index {
        base: Box<Expr>,
        index: Box<Expr>,
    },
    Slice {
        base: Box<Expr>,
        from: Option<Box<Expr>>,
        to: Option<Box<Expr>>,
    },
    /// Fortran's `base(i, j:k)`.
    Subscripts {
        base: Box<Expr>,
        subscripts: Vec<Subscript>,
    },
    /// `base[*]`.
    Every {
        base: Box<Expr>,
    },
    Cast {
        ty: TypeName,
        operand: Box<Expr>,
    },
    Unary {
        op: UnaryOp,
        operand: Box<Expr>,
    },
    Binary {
        op: BinaryOp,
        left: Box<Expr>,
        right: Box<Expr>,
    },
}

#[derive(Clone, Debug)]
pub enum Subscript {
    At(Expr),
    /// Both ends are included.
    Range(Option<Expr>, Option<Expr>),
}

impl Subscript {
    fn parts(&self) -> [Option<&Expr>; 2] {
        match self {
            Self::At(index) => [Some(index), None],
            Self::Range(from, to) => [from.as_ref(), to.as_ref()],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finder {
    Sysctl,
    Task,
    File,
    Inode,
    Netdev,
    Module,
    Pci,
}

pub(super) const FINDERS: [(&str, Finder); 7] = [
    ("sysctl(", Finder::Sysctl),
    ("task(", Finder::Task),
    ("file(", Finder::File),
    ("inode(", Finder::Inode),
    ("netdev(", Finder::Netdev),
    ("module(", Finder::Module),
    ("pci(", Finder::Pci),
];

impl Finder {
    pub fn name(self) -> &'static str {
        FINDERS.iter().find(|(_, finder)| *finder == self).map_or("", |(call, _)| call.trim_end_matches('('))
    }
}

impl Expr {
    /// `sysctl("name")`, for a name that was written bare at `span`.
    pub fn sysctl(name: &str, span: Span) -> Self {
        let arguments = vec![Self { kind: ExprKind::Text(name.into()), span }];
        Self { kind: ExprKind::Find { finder: Finder::Sysctl, arguments }, span }
    }

    /// `a.b.c` as its first name and the members after it.
    pub fn dotted(&self) -> (&Self, Vec<&str>) {
        let ExprKind::Member { base, name, arrow: false } = &self.kind else { return (self, Vec::new()) };
        let (root, mut members) = base.dotted();
        members.push(name);
        (root, members)
    }

    /// It as one dotted name, such as Go's `main.counter`, if it is nothing else.
    pub fn as_name(&self) -> Option<String> {
        let (Self { kind: ExprKind::Name { path, .. }, .. }, members) = self.dotted() else { return None };
        Some(members.iter().fold(path.clone(), |name, member| format!("{name}.{member}")))
    }

    /// For a slice or a section: the array that it is of.
    pub fn sliced(&self) -> Option<&Self> {
        match &self.kind {
            ExprKind::Slice { base, .. } => Some(base),
            ExprKind::Subscripts { base, subscripts } => {
                subscripts.iter().any(|it| matches!(it, Subscript::Range(..))).then_some(base)
            }
            _ => None,
        }
    }

    /// The name that it starts from.
    pub fn root_name(&self) -> Option<&str> {
        match &self.kind {
            ExprKind::Name { path, .. } => Some(path),
            ExprKind::Member { base, .. }
            | ExprKind::Index { base, .. }
            | ExprKind::Slice { base, .. }
            | ExprKind::Subscripts { base, .. }
            | ExprKind::ContainerOf { pointer: base, .. }
            | ExprKind::Every { base } => base.root_name(),
            ExprKind::Cast { operand, .. } | ExprKind::Unary { operand, .. } => operand.root_name(),
            _ => None,
        }
    }

    /// Whether `wanted` holds for this or for any part of it.
    pub fn contains(&self, wanted: &impl Fn(&ExprKind) -> bool) -> bool {
        let parts = match &self.kind {
            ExprKind::Find { arguments, .. } => {
                return wanted(&self.kind) || arguments.iter().any(|argument| argument.contains(wanted));
            }
            ExprKind::Subscripts { base, subscripts } => {
                let mut parts = subscripts.iter().flat_map(Subscript::parts).flatten().chain([&**base]);
                return wanted(&self.kind) || parts.any(|part| part.contains(wanted));
            }
            ExprKind::Hits(inner)
            | ExprKind::SizeOf(inner)
            | ExprKind::ContainerOf { pointer: inner, .. }
            | ExprKind::Member { base: inner, .. }
            | ExprKind::Every { base: inner }
            | ExprKind::Cast { operand: inner, .. }
            | ExprKind::Unary { operand: inner, .. } => vec![inner],
            ExprKind::Index { base: left, index: right } | ExprKind::Binary { left, right, .. } => {
                vec![left, right]
            }
            ExprKind::Slice { base, from, to } => std::iter::once(base).chain(from).chain(to).collect(),
            _ => Vec::new(),
        };
        wanted(&self.kind) || parts.into_iter().any(|part| part.contains(wanted))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnaryOp {
    Deref,
    AddressOf,
    Negate,
    Not,
    Complement,
}

#[derive(Clone, Debug)]
pub struct TypeName {
    /// Without qualifiers: `unsigned long`, `struct conn`, `ns::Pool`.
    pub base: String,
    pub pointers: usize,
    /// For a pointer to an array of that, as in `char(*)[4]`: its dimensions.
    pub counts: Vec<u64>,
    pub span: Span,
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_in(&Source::unnamed(text), Span::new(0, text.len()))
    }

    pub(super) fn parse_in(source: &Arc<Source>, span: Span) -> Result<Self> {
        let root = parse_one(&source.text, span).map_err(|error| error.within(source))?;
        Ok(Self { root, source: source.clone() })
    }

    pub(super) fn parse_list(source: &Arc<Source>, span: Span, needs_commas: bool) -> Result<Vec<Self>> {
        let roots = parse_many(&source.text, span, needs_commas)?;
        Ok(roots.into_iter().map(|root| Self { root, source: source.clone() }).collect())
    }

    /// Makes `error` point into this expression.
    pub fn blame(&self, error: Error) -> Error {
        error.at(self.root.span).within(&self.source)
    }

    pub fn text(&self) -> &str {
        self.source.slice(self.root.span)
    }
}
