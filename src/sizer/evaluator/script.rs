//! The names that begin with `$`: a script's variables and maps, what a stop adds, and registers.

use super::object::fitted;
use super::{Object, Scope};
use crate::arch;
use crate::model::{Error, Input, Number, Result, Term, Type};
use crate::spec::{Expr, ExprKind};

/// The register `name`, with the value that `read` gives for it.
pub fn register(name: &str, read: impl FnOnce(Option<u8>) -> Option<Term>) -> Option<Object> {
    let (register, bits) = arch::register_named(name)?;
    let is_address =
        bits == 64 && register.is_none_or(|it| [arch::STACK_POINTER, arch::FRAME_POINTER].contains(&it));
    let ty = if is_address {
        Type::pointer_to(Type::void())
    } else {
        Type::of_number(Number::Int { bits, signed: true })
    };
    Some(Object::computed(fitted(read(register)?, &ty), ty))
}

/// The script's own comes first.
pub(super) fn variable(scope: &Scope, name: &str) -> Result<Object> {
    let of_stop =
        || scope.bound.iter().find(|(bound, _)| bound.strip_prefix('$') == Some(name)).map(|it| it.1.clone());
    let at_hit = || register(name, |it| scope.has_thread.then_some(Term::Input(Input::AtHit(it))));
    let own = scope.script.and_then(|script| script.variable(name));
    own.map(Ok).or_else(of_stop).or_else(|| at_hit().map(Ok)).unwrap_or_else(|| {
        let is_map = scope.script.is_some_and(|script| script.entry(name, &Object::integer(0)).is_some());
        let hint = match name {
            _ if is_map => format!("it is a map, so give a key, as in `${name}[1]`"),
            "exit" => "it is set when the program ends".into(),
            "retval" => "it is set by `break FUNCTION returns`".into(),
            "watch" => "it is set in a watch's block".into(),
            _ if arch::register_named(name).is_some() => {
                "a register is known at a stop, and in a condition".into()
            }
            _ => format!("write `set ${name} = ...` first"),
        };
        Err(Error::new(format!("`${name}` is not set")).with_hint(hint))
    })
}

/// `base[key]`, if `base` is a map.
pub(super) fn entry(scope: &Scope, base: &Expr, key: &Expr) -> Option<Result<Object>> {
    let (ExprKind::ScriptVariable(map), Some(script)) = (&base.kind, scope.script) else { return None };
    script.entry(map, &Object::integer(0)).map(drop)?;
    match (Scope { has_thread: true, ..scope.clone() }).object(key) {
        Ok(object) => script.entry(map, &object).map(|entry| entry.map_err(|error| error.at(key.span))),
        Err(error) => Some(Err(error)),
    }
}
