//! Places `f returns`: a watch whose hits are a function's returns.
//!
//! The place has a site for each copy of the function, and a lifecycle whose hooks pair each call with its return.
//! The result and the parameters, as they were at entry, are bound for the condition and the script.

use crate::arch;
use crate::model::{Error, ErrorKind, HookRole, Hooked, Input, Kind, Lifecycle, Number, Result, Term, Type};
use crate::sizer::evaluator::{Object, Scope};
use crate::sizer::lifetimes::{callable_copies, parameters_at_return};
use crate::sizer::lookup::FunctionCopy;
use crate::sizer::place::Place;
use crate::spec::{Spec, Subject};

/// The function's result, `$retval`. Without debug information it is the result register, as a `long`.
fn result(copy: &FunctionCopy, name: &str) -> Result<Object> {
    let ty = copy.result_type().unwrap_or_else(|| Type::of_number(Number::LONG));
    let register = match (ty.number(), &ty.kind) {
        (Some(number), _) if number.is_float() => arch::FIRST_VECTOR,
        (Some(_), _) => arch::RESULT_REGISTER.into(),
        (_, Kind::Void) => {
            return Err(Error::new(format!("`{name}` returns nothing")).with_hint("use its parameters"));
        }
        _ => {
            let error = Error::new(format!("`{name}` returns `{}`, which is no number or pointer", ty.name));
            return Err(error.with_hint("look at the caller's variable, on its next line"));
        }
    };
    Ok(Object::in_register(Term::Input(Input::Register(register)), ty))
}

/// The place for a spec that ends in `returns`.
pub fn place(scope: &Scope, spec: &Spec) -> Result<Place> {
    let is_bare = spec.may_execute() && spec.objects.any_flag().is_none();
    let name = match &spec.subject {
        Subject::Place { expr, offset: None } if is_bare => expr.as_name(),
        _ => None,
    };
    let error = || Error::new("only a function returns").with_hint("write its name alone before `returns`");
    let name = name.ok_or_else(error)?;
    if scope.program.kernel.is_some() {
        let error = Error::new("the kernel cannot be held at a return").with_kind(ErrorKind::Unsupported);
        return Err(error.with_hint(format!("to watch what it returns, write `{name}()->MEMBER`")));
    }
    let copies = callable_copies(scope, name.strip_suffix("()").unwrap_or(&name), spec.origin())?;
    let mut place = Place::of_code(copies.iter().map(FunctionCopy::addr).collect())?;
    for (site, copy) in place.sites.iter_mut().zip(&copies) {
        let retval = ("$retval".into(), result(copy, &name));
        site.names_at_return = [retval].into_iter().chain(parameters_at_return(scope, copy)).collect();
    }
    let hooked =
        copies.iter().map(|copy| Hooked::new(&name, copy.addr(), HookRole::Returns, Vec::new())).collect();
    place.lifecycle = Some(Lifecycle { function: name.into(), hooked, ..Lifecycle::default() }.into());
    Ok(place)
}
