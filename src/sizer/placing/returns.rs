//! `f returns` in a spec: the hooks that pair each call with its return, and the names that are known then.

use super::function_copy::FunctionCopy;
use super::maker::callable_copies;
use super::object::fitted;
use super::parameters::at_return;
use super::{Binding, Object, Place, Scope};
use crate::arch;
use crate::model::{
    Access, Duty, Error, ErrorKind, Hooked, Input, Kind, Lifecycle, Number, Result, Term, Type,
};
use crate::spec::{Spec, Subject};

/// Without debug information, it is whatever the register has.
fn result(copy: &FunctionCopy, name: &str) -> Result<Object> {
    let described = copy.function().filter(|it| it.result.is_some() || !it.locals.is_empty());
    let ty = described.map_or(Type::of_number(Number::LONG), |it| it.result.unwrap_or_else(Type::void));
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
    Ok(Object::computed(fitted(Term::Input(Input::Register(register)), &ty), ty))
}

/// It has one site for each copy of the function.
pub(super) fn place(scope: &Scope, spec: &Spec) -> Result<Place> {
    let name = match &spec.subject {
        Subject::Place { expr, offset: None } if spec.access.is_none_or(|it| it == Access::Execute) => {
            expr.as_name()
        }
        _ => None,
    };
    let name = name.filter(|_| spec.objects.any_flag().is_none()).ok_or_else(|| {
        Error::new("only a function returns").with_hint("write its name alone before `returns`")
    })?;
    if scope.program.kernel.is_some() {
        let error = Error::new("the kernel cannot be held at a return").with_kind(ErrorKind::Unsupported);
        return Err(error.with_hint(format!("to watch what it returns, write `{name}()->MEMBER`")));
    }
    let copies = callable_copies(scope, name.strip_suffix("()").unwrap_or(&name), spec.origin())?;
    let mut place = Place::of_code(copies.iter().map(FunctionCopy::addr).collect())?;
    for (site, copy) in place.sites.iter_mut().zip(&copies) {
        let names: Vec<Binding> =
            std::iter::once(("$retval".into(), result(copy, &name))).chain(at_return(scope, copy)).collect();
        site.names_at_return = names.into();
    }
    let hooked =
        copies.iter().map(|copy| Hooked::new(&name, copy.addr(), Duty::Returns, Vec::new())).collect();
    place.lifecycle = Some(Lifecycle { function: name.into(), hooked, ..Lifecycle::default() }.into());
    Ok(place)
}
