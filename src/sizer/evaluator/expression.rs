//! Gives an expression its object, from those of its operands.

use super::names::named;
use super::object::{Object, Storage};
use super::operators::unary;
use super::{Scope, kernel, names, operators, parts, script, subscripts};
use crate::model::{BinaryOp, Error, Kind, Number, Result, Span, Term, Type};
use crate::spec::{Expr, ExprKind, Finder, Subscript, TypeName, UnaryOp};

/// A dotted name in the running kernel that begins as a sysctl's, and is no variable's member.
fn sysctl_name(scope: &Scope, expr: &Expr) -> Option<String> {
    let name = expr.as_name().filter(|_| scope.program.kernel.as_ref().is_some_and(|kernel| kernel.live))?;
    let (first, members) = expr.dotted();
    let is_member = || {
        let outermost = scope.object(first);
        members.iter().fold(outermost, |outer, member| parts::member(scope, outer?, member)).is_ok()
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
        written.and_then(|ty| scope.types().named_type(&ty).ok()).map(|(ty, _)| ty).ok_or(error)
    };
    size_of_type(&*scope.clone().object(operand).map(|object| object.ty().clone()).or_else(as_type)?)
}

fn container_of(scope: &Scope, pointer: &Object, ty: &TypeName, member: &str) -> Result<Object> {
    let (ty, size_source) = scope.types().named_type(ty)?;
    let at_null = Object::at(Term::Const(0), ty.clone(), size_source);
    let part = member.split('.').try_fold(at_null, |outer, name| parts::member(scope, outer, name))?;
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
        scope.program.kernel.is_none().then(|| named(&scope.clone(), finder.name(), false, origin).ok())?;
    found.filter(|array| subscripts::has_bounds(array.ty()))
}

/// `origin` is the spec's `@WHERE`; `local` stands in for the first name, when that is `f::x`.
pub(super) fn object_in(
    scope: &Scope,
    expr: &Expr,
    origin: Option<&str>,
    local: Option<&Object>,
) -> Result<Object> {
    let inner = |expr: &Expr| object_in(scope, expr, origin, local);
    let result = match &expr.kind {
        ExprKind::Literal(value, number) => Ok(Object::number(Term::Const(*value), *number)),
        ExprKind::Text(text) => Ok(Object::characters(Storage::Text(text.clone()), text.len() as u64)),
        ExprKind::Name { path, global, origin: own } => match local {
            Some(local) => Ok(local.clone()),
            None => named(scope, path, *global, own.as_deref().or(origin)),
        },
        ExprKind::ScriptVariable(name) => script::variable(scope, name),
        ExprKind::Hits(watch) => constant(scope, watch).and_then(|watch| {
            let hits = scope.script.and_then(|script| script.hits(watch));
            let missing =
                || Error::new(format!("there is no watch {watch}")).with_hint("`list` shows the watches");
            hits.ok_or_else(missing)
        }),
        ExprKind::Find { finder, arguments } if let Some(array) = own_array(scope, *finder, origin) => {
            subscripts::choose(scope, &array, &Vec::from_iter(arguments.iter().cloned().map(Subscript::At)))
        }
        ExprKind::Find { finder, arguments } => kernel::find(scope, *finder, arguments),
        ExprKind::SizeOf(operand) => size_of(scope, operand),
        ExprKind::SizeOfType(ty) => scope.types().named_type(ty).and_then(|(ty, _)| size_of_type(&ty)),
        ExprKind::ContainerOf { pointer, ty, member } => container_of(scope, &inner(pointer)?, ty, member),
        ExprKind::Member { .. } if let Some(name) = sysctl_name(scope, expr) => {
            scope.object(&Expr::sysctl(&name, expr.span))
        }
        ExprKind::Member { .. }
            if local.is_none()
                && let Some(object) = names::dotted_global(scope, expr, origin) =>
        {
            object
        }
        // gcc's name for a vtable pointer has a dot in it.
        ExprKind::Member { base, name: class, .. }
            if let ExprKind::Member { base, name, .. } = &base.kind
                && name == "_vptr" =>
        {
            parts::member(scope, inner(base)?, &format!("_vptr.{class}"))
        }
        ExprKind::Member { base, name, .. } => {
            let is_slice = base.sliced().is_some();
            let base = if is_slice { parts::every(scope, &inner(base)?, base, base)? } else { inner(base)? };
            parts::member(scope, base, name)
                .map_err(|error| error.at(Span::new(expr.span.end - name.len(), expr.span.end)))
        }
        ExprKind::Subscripts { base, subscripts } => subscripts::choose(scope, &inner(base)?, subscripts),
        ExprKind::Every { base } => parts::every(scope, &inner(base)?, base, expr),
        ExprKind::Index { base, index } if let Some(entry) = script::entry(scope, base, index) => entry,
        ExprKind::Index { base, index } => parts::element(scope, &inner(base)?, index),
        ExprKind::Slice { base, from, to } => {
            parts::slice(scope, &inner(base)?, from.as_deref(), to.as_deref())
        }
        ExprKind::Cast { ty, operand } => cast(scope, ty, &inner(operand)?),
        ExprKind::Unary { op: UnaryOp::Deref, operand } => parts::deref(scope, &inner(operand)?),
        ExprKind::Unary { op, operand } => unary(&inner(operand)?, *op),
        ExprKind::Binary { .. } if let Some(expr) = regrouped(scope, expr) => inner(&expr),
        ExprKind::Binary { op, left, right } => match (inner(left)?, right.root_name()) {
            (record, Some(name)) if *op == BinaryOp::Remainder && has_components(record.ty()) => {
                object_in(scope, right, None, Some(&parts::member(scope, record, name)?))
            }
            (left, _) => operators::binary(scope, *op, left, scope.object(right)?),
        },
    };
    result.and_then(|object| parts::referent(scope, object)).map_err(|error| error.at(expr.span))
}

/// A subscript, which may be a variable.
pub(super) fn index(scope: &Scope, index: &Expr) -> Result<Term> {
    match (Scope { has_thread: true, ..scope.clone() }).object(index)?.scalar()? {
        (_, number) if number.is_float() => {
            Err(Error::new("an index must be a whole number").with_hint("cast it to `long`").at(index.span))
        }
        (position, _) => Ok(position),
    }
}

pub(super) fn constant(scope: &Scope, expr: &Expr) -> Result<u64> {
    let (term, number) =
        Scope { has_thread: true, ..scope.clone() }.object(expr)?.scalar().map_err(|e| e.at(expr.span))?;
    let error =
        || Error::new("this must be a whole number that is known in advance").with_hint("write a number");
    term.constant().filter(|_| !number.is_float()).ok_or_else(|| error().at(expr.span))
}

fn cast(scope: &Scope, written: &TypeName, operand: &Object) -> Result<Object> {
    let (ty, size_source) = scope.types().named_type(written)?;
    let Some(to) = ty.number() else {
        let hint = format!("cast the address instead: `*({}*)&NAME`", written.base);
        return Err(Error::new(format!("a value cannot be converted to `{}`", ty.name))
            .with_hint(hint)
            .at(written.span));
    };
    // Bytes without a type have no value to convert; the cast says what they are.
    if matches!(operand.ty().kind, Kind::Untyped) && (operand.ty().size >= ty.size || scope.watched.is_none())
    {
        return Ok(Object { size_source, ..operand.part(Term::Const(0), ty.into())? });
    }
    let (value, from) =
        if matches!(ty.kind, Kind::Bool) { (operand.truth()?, Number::INT) } else { operand.scalar()? };
    Ok(Object { size_source, ..Object::computed(value.convert(from, to), ty) })
}
