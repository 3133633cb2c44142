//! Gives an expression its object: what its names mean, and its casts.

use super::object::{Object, Storage};
use super::{Scope, callers, kernel, script, subscripts};
use crate::model::{BinaryOp, Error, Input, Kind, Moment, Number, Result, SizeSource, Span, Term, Type};
use crate::spec::{Expr, ExprKind, Expression, Finder, Subscript, TypeName, UnaryOp, did_you_mean};
use crate::target::Loaded;

/// A dotted name in the running kernel that begins as a sysctl's, and is no variable's member.
fn sysctl_name(scope: &Scope, expr: &Expr) -> Option<String> {
    let name = expr.as_name().filter(|_| scope.program.kernel.as_ref().is_some_and(|kernel| kernel.live))?;
    let (first, members) = expr.dotted();
    let is_member = || {
        let outermost = scope.object(first);
        members.iter().fold(outermost, |outer, member| scope.member(outer?, member)).is_ok()
    };
    (kernel::is_sysctl_folder(name.split('.').next()?) && !is_member()).then_some(name)
}

fn size_of_type(ty: &Type) -> Result<Object> {
    let unknown =
        || Error::new(format!("the size of `{}` is not known", ty.name)).with_hint("write the number");
    Some(ty.size)
        .filter(|&size| size > 0)
        .map(|it| Object::number(Term::Const(it), Number::ADDRESS))
        .ok_or_else(unknown)
}

fn size_of(scope: &Scope, operand: &Expr) -> Result<Object> {
    let as_type = |error| {
        let written = operand.as_name().map(|base| TypeName {
            base,
            pointers: 0,
            counts: Vec::new(),
            span: operand.span,
        });
        written.and_then(|ty| scope.named_type(&ty).ok()).map(|(ty, _)| ty).ok_or(error)
    };
    size_of_type(&*scope.clone().object(operand).map(|object| object.ty().clone()).or_else(as_type)?)
}

fn container_of(scope: &Scope, pointer: &Object, ty: &TypeName, member: &str) -> Result<Object> {
    let (ty, size_source) = scope.named_type(ty)?;
    let at_null = Object::at(Term::Const(0), ty.clone(), size_source);
    let part = member.split('.').try_fold(at_null, |outer, name| scope.member(outer, name))?;
    let offset = if let Storage::Memory(addr) = part.storage { addr.constant() } else { None };
    let offset = offset.ok_or_else(|| {
        Error::new(format!("`{member}` lies behind a pointer, and not in `{}`", ty.name))
            .with_hint("name a member")
    })?;
    let addr = pointer.scalar()?.0.plus(offset.wrapping_neg());
    Ok(Object { size_source, ..Object::computed(addr, Type::pointer_to(ty)) })
}

fn has_components(ty: &Type) -> bool {
    ty.language.has_percent_members() && matches!(ty.kind, Kind::Record { .. })
}

/// `-a%b` as `-(a%b)`, and the like, where `%` names a component and was parsed as a remainder.
fn regrouped(scope: &Scope, expr: &Expr) -> Option<Expr> {
    let ExprKind::Binary { op: BinaryOp::Remainder, left, right } = &expr.kind else { return None };
    let mut whole = regrouped(scope, left).unwrap_or_else(|| (**left).clone());
    let (mut last, mut is_inside) = (&mut whole, false);
    while let ExprKind::Unary { .. }
    | ExprKind::Cast { .. }
    | ExprKind::Binary { op: BinaryOp::Multiply | BinaryOp::Divide, .. } = last.kind
    {
        last.span.end = expr.span.end;
        let (ExprKind::Unary { operand, .. }
        | ExprKind::Cast { operand, .. }
        | ExprKind::Binary { right: operand, .. }) = &mut last.kind
        else {
            return None;
        };
        (last, is_inside) = (operand, true);
    }
    if !is_inside || !has_components(scope.object(last).ok()?.ty()) {
        return None;
    }
    last.kind = ExprKind::Binary { op: BinaryOp::Remainder, left: last.clone().into(), right: right.clone() };
    last.span.end = expr.span.end;
    Some(whole)
}

/// A program's own array that is called like one of the kernel's finders, as in `task(2)`.
fn own_array(scope: &Scope, finder: Finder, origin: Option<&str>) -> Option<Object> {
    let found =
        scope.program.kernel.is_none().then(|| scope.clone().name(finder.name(), false, origin).ok())?;
    found.filter(|array| subscripts::has_bounds(array.ty()))
}

/// In a place, `a(n)` reads as a function with its parameters' types, until there turns out to be none.
fn as_element(scope: &Scope, name: &str, origin: Option<&str>) -> Option<Object> {
    let parsed =
        Expression::parse(name).ok().filter(|it| matches!(it.root.kind, ExprKind::Subscripts { .. }))?;
    scope.object_in(&parsed.root, origin, None).ok()
}

impl Scope<'_> {
    pub fn object(&self, expr: &Expr) -> Result<Object> {
        self.object_in(expr, None, None)
    }

    /// `origin` is the spec's `@WHERE`; `local` stands in for the first name, when that is `f::x`.
    pub(super) fn object_in(
        &self,
        expr: &Expr,
        origin: Option<&str>,
        local: Option<&Object>,
    ) -> Result<Object> {
        let inner = |expr: &Expr| self.object_in(expr, origin, local);
        let result = match &expr.kind {
            ExprKind::Literal(value, number) => Ok(Object::number(Term::Const(*value), *number)),
            ExprKind::Text(text) => Ok(Object::characters(Storage::Text(text.clone()), text.len() as u64)),
            ExprKind::Name { path, global, origin: own } => match local {
                Some(local) => Ok(local.clone()),
                None => self.name(path, *global, own.as_deref().or(origin)),
            },
            ExprKind::ScriptVariable(name) => script::variable(self, name),
            ExprKind::Hits(watch) => self.constant(watch).and_then(|watch| {
                let hits = self.script.and_then(|script| script.hits(watch));
                let missing =
                    || Error::new(format!("there is no watch {watch}")).with_hint("`list` shows the watches");
                hits.ok_or_else(missing)
            }),
            ExprKind::Find { finder, arguments } if let Some(array) = own_array(self, *finder, origin) => {
                subscripts::choose(
                    self,
                    &array,
                    &Vec::from_iter(arguments.iter().cloned().map(Subscript::At)),
                )
            }
            ExprKind::Find { finder, arguments } => kernel::find(self, *finder, arguments),
            ExprKind::SizeOf(operand) => size_of(self, operand),
            ExprKind::SizeOfType(ty) => self.named_type(ty).and_then(|(ty, _)| size_of_type(&ty)),
            ExprKind::ContainerOf { pointer, ty, member } => container_of(self, &inner(pointer)?, ty, member),
            ExprKind::Member { .. } if let Some(name) = sysctl_name(self, expr) => {
                self.object(&Expr::sysctl(&name, expr.span))
            }
            ExprKind::Member { .. }
                if local.is_none()
                    && let Some(object) = self.dotted_global(expr, origin) =>
            {
                object
            }
            // gcc's name for a vtable pointer has a dot in it.
            ExprKind::Member { base, name: class, .. }
                if let ExprKind::Member { base, name, .. } = &base.kind
                    && name == "_vptr" =>
            {
                self.member(inner(base)?, &format!("_vptr.{class}"))
            }
            ExprKind::Member { base, name, .. } => {
                let is_slice = base.sliced().is_some();
                let base = if is_slice { self.every(&inner(base)?, base, base)? } else { inner(base)? };
                self.member(base, name)
                    .map_err(|error| error.at(Span::new(expr.span.end - name.len(), expr.span.end)))
            }
            ExprKind::Subscripts { base, subscripts } => subscripts::choose(self, &inner(base)?, subscripts),
            ExprKind::Every { base } => self.every(&inner(base)?, base, expr),
            ExprKind::Index { base, index } if let Some(entry) = script::entry(self, base, index) => entry,
            ExprKind::Index { base, index } => self.element(&inner(base)?, index),
            ExprKind::Slice { base, from, to } => self.slice(&inner(base)?, from.as_deref(), to.as_deref()),
            ExprKind::Cast { ty, operand } => self.cast(ty, &inner(operand)?),
            ExprKind::Unary { op: UnaryOp::Deref, operand } => self.deref(&inner(operand)?),
            ExprKind::Unary { op, operand } => inner(operand)?.unary(*op),
            ExprKind::Binary { .. } if let Some(expr) = regrouped(self, expr) => inner(&expr),
            ExprKind::Binary { op, left, right } => match (inner(left)?, right.root_name()) {
                (record, Some(name)) if *op == BinaryOp::Remainder && has_components(record.ty()) => {
                    self.object_in(right, None, Some(&self.member(record, name)?))
                }
                (left, _) => self.binary(*op, left, self.object(right)?),
            },
        };
        result.and_then(|object| self.referent(object)).map_err(|error| error.at(expr.span))
    }

    /// The longest name that exists wins over member access.
    fn dotted_global(&self, expr: &Expr, origin: Option<&str>) -> Option<Result<Object>> {
        let name = expr.as_name()?;
        let modules = self.modules(origin).ok()?;
        let has_it = |module: &&Loaded| {
            module.image.runtime().has_packages() || module.image.own_symbols().named(&name).is_some()
        };
        let module = modules
            .into_iter()
            .find(has_it)
            .filter(|_| !self.is_reserved(name.split('.').next().unwrap_or("")))?;
        let found = self.global(&name, origin.or(Some(&module.image.name))).transpose();
        found.or_else(|| self.is_in_package(module, &name).then(|| Err(self.unknown_name(&name, origin))))
    }

    /// Whether `name` is a package and one more name, and not a variable and its member.
    fn is_in_package(&self, module: &Loaded, name: &str) -> bool {
        let Some((package, rest)) = name.split_once('.').filter(|_| module.image.runtime().has_packages())
        else {
            return false;
        };
        let has_variable = || {
            self.local_in_view(package).is_some()
                || module.image.definitions(package).iter().any(|definition| !definition.entry.kind.is_code())
        };
        !rest.contains('.') && !has_variable()
    }

    fn is_reserved(&self, name: &str) -> bool {
        self.watched.is_some() && matches!(name, "old" | "new")
    }

    fn name(&self, name: &str, global: bool, origin: Option<&str>) -> Result<Object> {
        if let Some((_, object)) = self.bound.iter().find(|(bound, _)| bound == name && !global) {
            return object.clone();
        }
        if !global && origin.is_none() {
            let reserved = || self.reserved(name).or_else(|| self.enumerator_of_watched(name));
            let own = || {
                kernel::of_current(self, name)
                    .or_else(|| self.local_in_view(name))
                    .or_else(|| self.member_in_view(name))
            };
            if let Some(object) = reserved().map(Ok).or_else(own) {
                return object;
            }
        }
        if let Some(object) =
            self.global(name, origin)?.or_else(|| self.has_thread.then(|| self.enumerator(name))?)
        {
            return Ok(object);
        }
        let of_caller =
            || (self.has_thread && self.program.is_process()).then(|| callers::named(self, name, origin))?;
        if let Some(object) = as_element(self, name, origin).map(Ok).or_else(of_caller) {
            return object;
        }
        if matches!(name, "old" | "new") && self.has_thread {
            let hint =
                "`old` and `new` are the values of a watched variable at a hit; an execute watch has none";
            return Err(Error::new(format!("`{name}` means nothing here")).with_hint(hint));
        }
        let error = self.unknown_name(name, origin);
        let mut reserved: Vec<String> = ["new", "old", "tid", "pid", "cpu", "comm"].map(String::from).into();
        reserved.extend(self.bound.iter().map(|(name, _)| name.clone()));
        if let Some(Kind::Enum { names, .. }) = self.watched.as_ref().map(|layout| &layout.ty.kind) {
            reserved.extend(names.iter().map(|(name, _)| name.clone()));
        }
        Err(match did_you_mean(name, reserved).filter(|_| self.has_thread) {
            Some(hint) => error.with_hint(hint),
            None => error,
        })
    }

    fn reserved(&self, name: &str) -> Option<Object> {
        let watched =
            |moment| Some(Object::new(self.watched.clone()?, Storage::Watched(moment, 0), SizeSource::Dwarf));
        let input = |input| Some(Object::number(Term::Input(input), Number::INT));
        let truth = |value| Some(Object::computed(Term::Const(value), Type::new("bool", 1, Kind::Bool)));
        match name {
            _ if !self.has_thread => None,
            "old" => watched(Moment::Old),
            "new" => watched(Moment::New),
            "tid" => input(Input::Tid),
            "pid" => input(Input::Pid),
            "cpu" => input(Input::Cpu),
            "comm" => Some(Object::characters(Storage::Comm, 16)),
            "true" => truth(1),
            "false" => truth(0),
            "NULL" | "nullptr" | "nil" => {
                Some(Object::computed(Term::Const(0), Type::pointer_to(Type::void())))
            }
            _ => None,
        }
    }

    /// A subscript, which may be a variable.
    pub(super) fn index(&self, index: &Expr) -> Result<Term> {
        match (Scope { has_thread: true, ..self.clone() }).object(index)?.scalar()? {
            (_, number) if number.is_float() => Err(Error::new("an index must be a whole number")
                .with_hint("cast it to `long`")
                .at(index.span)),
            (position, _) => Ok(position),
        }
    }

    pub(super) fn constant(&self, expr: &Expr) -> Result<u64> {
        let (term, number) =
            Scope { has_thread: true, ..self.clone() }.object(expr)?.scalar().map_err(|e| e.at(expr.span))?;
        let error =
            || Error::new("this must be a whole number that is known in advance").with_hint("write a number");
        term.constant().filter(|_| !number.is_float()).ok_or_else(|| error().at(expr.span))
    }

    fn cast(&self, written: &TypeName, operand: &Object) -> Result<Object> {
        let (ty, size_source) = self.named_type(written)?;
        let Some(to) = ty.number() else {
            let hint = format!("cast the address instead: `*({}*)&NAME`", written.base);
            return Err(Error::new(format!("a value cannot be converted to `{}`", ty.name))
                .with_hint(hint)
                .at(written.span));
        };
        // Bytes without a type have no value to convert; the cast says what they are.
        if matches!(operand.ty().kind, Kind::Untyped)
            && (operand.ty().size >= ty.size || self.watched.is_none())
        {
            return Ok(Object { size_source, ..operand.part(Term::Const(0), ty.into())? });
        }
        let (value, from) =
            if matches!(ty.kind, Kind::Bool) { (operand.truth()?, Number::INT) } else { operand.scalar()? };
        Ok(Object { size_source, ..Object::computed(value.convert(from, to), ty) })
    }
}
