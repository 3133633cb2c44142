//! What differs from one language to the next, with a file for each. A type knows its language, so no
//! rule is ever applied to a look-alike from another.

mod c;
mod cpp;
mod fortran;
mod go;
mod rust;

pub use c::C;

use super::{Step, Term, Type};
use gimli::DwLang;
use std::fmt::Debug;

pub const ALL: [&dyn Language; 5] = [&C, &rust::Rust, &cpp::Cpp, &go::Go, &fortran::Fortran];

/// Where a container keeps its elements. Each path is a list of members.
pub enum Elements<'a> {
    /// In the array that is its only member.
    Within,
    /// Behind the pointer at this path.
    Behind(&'static [&'static str]),
    /// Behind the first pointer in it, whose own type says nothing of them.
    OfType(&'a str),
    /// At the first path while the lowest bit of its first byte is clear, and otherwise behind the second.
    WithinOrBehind(&'static [&'static str], &'static [&'static str]),
}

/// Where a container keeps its number of elements. Each path is a list of members.
pub enum Length {
    /// In the integer at this path.
    Count(&'static [&'static str]),
    /// The same, for a string whose terminator may be read too.
    CountBeforeTerminator(&'static [&'static str]),
    /// The pointer at this path points past the last element.
    End(&'static [&'static str]),
}

/// The control block of a coroutine whose stack moves when it grows. The numbers are offsets in it.
#[derive(Debug)]
pub struct MovingStack {
    /// The register that points to the block, on each processor.
    pub registers: &'static [&'static str],
    pub bottom: u64,
    pub top: u64,
    /// Of a word that is 0 while no thread runs it.
    pub runner: u64,
    pub saved_sp: u64,
    pub saved_pc: u64,
}

/// The defaults are C's rules.
pub trait Language: Debug + Sync {
    /// How DWARF calls it.
    fn numbers(&self) -> &'static [DwLang];

    /// Of its source files.
    fn extensions(&self) -> &'static [&'static str];

    /// A section that only programs with its runtime have.
    fn runtime_section(&self) -> Option<&'static str> {
        None
    }

    /// The name in the source of a symbol that it has mangled.
    fn source_name(&self, _symbol: &str, _with_parameters: bool) -> Option<String> {
        None
    }

    /// Whether its compiler made this symbol for something else, whose name is only part of its own.
    fn is_generated(&self, _symbol: &str) -> bool {
        false
    }

    /// Whether only a file with code in it has this symbol, or needs this library. Only those are searched
    /// for its other [spellings](Self::spellings).
    fn is_sign(&self, _name: &str) -> bool {
        false
    }

    /// Other spellings that a name may have in symbols and debug information.
    fn spellings(&self, _written: &str) -> Vec<String> {
        Vec::new()
    }

    /// Whether `written` means the member or the local `declared`.
    fn is_same_name(&self, declared: &str, written: &str) -> bool {
        declared == written
    }

    /// Whether dots join a package and a name.
    fn has_packages(&self) -> bool {
        false
    }

    /// Whether `written` is the symbol `name` with parts left out that people leave out.
    fn is_short_for(&self, _name: &str, _written: &str) -> bool {
        false
    }

    /// Whether a type is named with `struct`, `union` or `enum` before it.
    fn has_tags(&self) -> bool {
        false
    }

    /// Whether people think of the record `name` as the one value inside it.
    fn is_transparent(&self, _name: &str) -> bool {
        false
    }

    /// Whether that value is true or false, whatever its own type.
    fn holds_truth(&self, _name: &str) -> bool {
        false
    }

    /// Whether this pointer stands for what it points to.
    fn is_reference(&self, _pointer: &Type) -> bool {
        false
    }

    /// Whether `*` and `->` go through the first pointer in this record.
    fn is_smart_pointer(&self, _record: &Type) -> bool {
        false
    }

    /// Whether this record is nothing but a pointer, and is returned as one.
    fn is_bare_pointer(&self, _record: &Type) -> bool {
        false
    }

    /// Whether `p[1]` is `(*p)[1]`, as the pointer has no arithmetic.
    fn indexes_pointee(&self, _pointer: &Type) -> bool {
        false
    }

    /// What a pointer to this is, if its elements have no place that could be worked out.
    fn opaque_kind(&self, _pointee: &Type) -> Option<&'static str> {
        None
    }

    fn elements<'a>(&self, record: &'a Type) -> Option<Elements<'a>> {
        record.wraps_array().then_some(Elements::Within)
    }

    /// Where the containers that have their [elements](Self::elements) behind a pointer keep their
    /// lengths. The first whose path exists in a container applies.
    fn lengths(&self) -> &'static [Length] {
        &[]
    }

    /// The first index of an array that states none, where arrays have bounds and lie in column order.
    fn default_lower_bound(&self) -> Option<i64> {
        None
    }

    /// Whether `a%b` is a member.
    fn has_percent_members(&self) -> bool {
        false
    }

    /// A path into a value of type `ty`, as it is written after that value's name.
    fn spell(&self, _ty: &Type, path: &[Step]) -> String {
        path.iter().map(Step::to_string).collect()
    }

    fn moving_stack(&self) -> Option<&'static MovingStack> {
        None
    }

    /// Whether a program with this symbol runs code of its own on a second stack.
    fn switches_stacks(&self, _symbol: &str) -> bool {
        false
    }

    /// For the function that makes such a switch: its stack pointer before that, from the one in its call.
    /// The first that has a value is right.
    fn stacks_before_switch(&self, _symbol: &str, _stack_pointer: &Term) -> Vec<Term> {
        Vec::new()
    }

    /// Whether a function has no prologue unless the line table marks the end of one.
    fn marks_every_prologue(&self) -> bool {
        false
    }

    /// Whether the pieces of a variable that is split up may be listed without the padding between them.
    fn may_omit_padding(&self) -> bool {
        false
    }
}

/// C stands in for one that is not known.
pub fn numbered(number: Option<DwLang>) -> &'static dyn Language {
    let known = ALL.into_iter().find(|language| number.is_some_and(|it| language.numbers().contains(&it)));
    known.unwrap_or(&C)
}

/// Whether the members at `path` exist, each inside the one before.
fn has_path(record: &Type, path: &[&str]) -> bool {
    let Some((first, rest)) = path.split_first() else { return true };
    record.visible_members().iter().any(|member| member.name == *first && has_path(&member.layout.ty, rest))
}
