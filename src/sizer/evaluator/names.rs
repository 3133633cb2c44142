//! What a name in an expression means: a reserved word, a variable in view, a global or a caller's variable.

use super::object::Storage;
use super::types::enumerator_object;
use super::{InView, Object, Scope, advice, callers, expression, globals, kernel};
use crate::model::{Error, Input, Kind, Moment, Number, Result, SizeSource, Term, Type};
use crate::spec::{Expr, ExprKind, Expression, did_you_mean};
use crate::target::Loaded;

/// In a place, `a(n)` reads as a function with its parameters' types, until there turns out to be none.
fn as_element(scope: &Scope, name: &str, origin: Option<&str>) -> Option<Object> {
    let parsed =
        Expression::parse(name).ok().filter(|it| matches!(it.root.kind, ExprKind::Subscripts { .. }))?;
    expression::object_in(scope, &parsed.root, origin, None).ok()
}

/// The longest name that exists wins over member access.
pub(super) fn dotted_global(scope: &Scope, expr: &Expr, origin: Option<&str>) -> Option<Result<Object>> {
    let name = expr.as_name()?;
    let modules = scope.lookup().modules(origin).ok()?;
    let has_it = |module: &&Loaded| {
        module.image.runtime().has_packages() || module.image.own_symbols().named(&name).is_some()
    };
    let module = modules
        .into_iter()
        .find(has_it)
        .filter(|_| !is_reserved(scope, name.split('.').next().unwrap_or("")))?;
    let found = globals::global(scope, &name, origin.or(Some(&module.image.name))).transpose();
    found.or_else(|| {
        is_in_package(scope, module, &name).then(|| Err(advice::unknown_name(scope, &name, origin)))
    })
}

/// Whether `name` is a package and one more name, and not a variable and its member.
fn is_in_package(scope: &Scope, module: &Loaded, name: &str) -> bool {
    let Some((package, rest)) = name.split_once('.').filter(|_| module.image.runtime().has_packages()) else {
        return false;
    };
    let has_variable = || {
        InView::of(scope).is_some_and(|in_view| in_view.local(package).is_some())
            || module.image.definitions(package).iter().any(|definition| !definition.entry.kind.is_code())
    };
    !rest.contains('.') && !has_variable()
}

fn is_reserved(scope: &Scope, name: &str) -> bool {
    scope.watched.is_some() && matches!(name, "old" | "new")
}

pub(super) fn named(scope: &Scope, name: &str, global: bool, origin: Option<&str>) -> Result<Object> {
    if let Some((_, object)) = scope.bound.iter().find(|(bound, _)| bound == name && !global) {
        return object.clone();
    }
    if !global && origin.is_none() {
        let reserved = || {
            reserved(scope, name)
                .or_else(|| scope.watched.as_ref()?.ty.enumerator(name).map(enumerator_object))
        };
        let in_view = || {
            let in_view = InView::of(scope)?;
            in_view.local(name).or_else(|| in_view.member(name).map(Ok))
        };
        if let Some(object) = reserved().map(Ok).or_else(|| kernel::of_current(scope, name)).or_else(in_view)
        {
            return object;
        }
    }
    if let Some(object) = globals::global(scope, name, origin)?
        .or_else(|| scope.has_thread.then(|| scope.types().enumerator(name))?)
    {
        return Ok(object);
    }
    let of_caller =
        || (scope.has_thread && scope.program.is_process()).then(|| callers::named(scope, name, origin))?;
    if let Some(object) = as_element(scope, name, origin).map(Ok).or_else(of_caller) {
        return object;
    }
    if matches!(name, "old" | "new") && scope.has_thread {
        let hint = "`old` and `new` are the values of a watched variable at a hit; an execute watch has none";
        return Err(Error::new(format!("`{name}` means nothing here")).with_hint(hint));
    }
    let error = advice::unknown_name(scope, name, origin);
    let mut reserved: Vec<String> = ["new", "old", "tid", "pid", "cpu", "comm"].map(String::from).into();
    reserved.extend(scope.bound.iter().map(|(name, _)| name.clone()));
    if let Some(Kind::Enum { names, .. }) = scope.watched.as_ref().map(|layout| &layout.ty.kind) {
        reserved.extend(names.iter().map(|(name, _)| name.clone()));
    }
    Err(match did_you_mean(name, reserved).filter(|_| scope.has_thread) {
        Some(hint) => error.with_hint(hint),
        None => error,
    })
}

fn reserved(scope: &Scope, name: &str) -> Option<Object> {
    let watched =
        |moment| Some(Object::new(scope.watched.clone()?, Storage::Watched(moment, 0), SizeSource::Dwarf));
    let input = |input| Some(Object::number(Term::Input(input), Number::INT));
    let truth = |value| Some(Object::computed(Term::Const(value), Type::new("bool", 1, Kind::Bool)));
    match name {
        _ if !scope.has_thread => None,
        "old" => watched(Moment::Old),
        "new" => watched(Moment::New),
        "tid" => input(Input::Tid),
        "pid" => input(Input::Pid),
        "cpu" => input(Input::Cpu),
        "comm" => Some(Object::characters(Storage::Comm, 16)),
        "true" => truth(1),
        "false" => truth(0),
        "NULL" | "nullptr" | "nil" => Some(Object::computed(Term::Const(0), Type::pointer_to(Type::void()))),
        _ => None,
    }
}
