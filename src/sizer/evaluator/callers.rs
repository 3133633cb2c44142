//! A function's variable as it is at some later moment, when the function may be anywhere in its code and
//! anywhere in a stack.

use super::object::Storage;
use super::{Object, Scope, code, located};
use crate::model::{Addr, BinaryOp, Caller, CallerDatum, Error, Input, Result, SizeSource, Term, WhichCall};
use crate::symbols::{FileRange, Function};
use crate::target::Loaded;

/// A variable that moves about more often than this is not followed.
const MAX_CASES: usize = 200;

/// What a variable is while `when` holds.
struct Case {
    when: Term,
    object: Object,
    caller: Caller,
    /// Its registers outlast the calls that return to an address before this one.
    end: Addr,
}

fn in_frame_of(term: &Term, caller: Caller, end: Addr) -> Term {
    let datum = |term: &Term| match term {
        Term::Input(Input::FrameAddress) => Some(CallerDatum::FrameAddress),
        Term::Input(Input::Register(number)) => Some(CallerDatum::Register(*number, end)),
        _ => None,
    };
    term.replaced(&|term| datum(term).map(|datum| Term::Input(Input::OfCaller(caller, datum))))
}

/// Those of inner blocks come first.
fn cases(scope: &Scope, (module, function): &(Loaded, Function), name: &str, which: WhichCall) -> Vec<Case> {
    let mut cases = Vec::new();
    for local in function.locals.iter().rev().filter(|local| local.is_called(name)) {
        let visible = if local.scope.is_empty() { &function.ranges } else { &local.scope };
        for (code, location) in &local.locations {
            let Ok(object) = located::local_object(scope, local, location, module) else { continue };
            for &FileRange { start, len } in code.as_ref().map_or(&visible[..], std::slice::from_ref) {
                let parts = function.ranges.iter().filter(|part| part.overlaps(FileRange { start, len }));
                cases.extend(parts.map(|&part| {
                    let caller = Caller { code: module.live_range(part), which };
                    let pc = Term::Input(Input::OfCaller(caller, CallerDatum::Pc));
                    let distance = pc.plus(module.live(start).get().wrapping_neg());
                    let when = Term::of_words(BinaryOp::Less, distance, Term::Const(len));
                    let end = code.map_or(Addr::NULL, |code| module.live(function.kept_until(code)));
                    Case { when, object: object.clone(), caller, end }
                }));
            }
        }
    }
    cases
}

/// The variable `name` in a call of any of the `copies` of one function. It has no value where there is
/// no such call, or where it is optimized out.
pub(super) fn variable(
    scope: &Scope,
    copies: &[(Loaded, Function)],
    name: &str,
    which: WhichCall,
) -> Result<Object> {
    let mut cases: Vec<Case> = copies.iter().flat_map(|copy| cases(scope, copy, name, which)).collect();
    let Some(ty) = cases.first().map(|case| case.object.ty().clone()).filter(|_| cases.len() <= MAX_CASES)
    else {
        return Err(Error::new(format!("`{name}` is optimized out")).with_hint("build with -O0 or -Og"));
    };
    cases.retain(|case| (&case.object.ty().name, case.object.ty().size) == (&ty.name, ty.size));
    let address =
        |object: &Object| if let Storage::Memory(addr) = &object.storage { Some(addr.clone()) } else { None };
    let is_value = ty.number().is_some() && cases.iter().any(|case| address(&case.object).is_none());
    let chosen = cases.into_iter().rfold(Term::unknown(), |otherwise, Case { when, object, caller, end }| {
        let own = if is_value { object.scalar().ok().map(|(value, _)| value) } else { address(&object) };
        Term::choice(when, own.map_or_else(Term::unknown, |own| in_frame_of(&own, caller, end)), otherwise)
    });
    Ok(if is_value { Object::computed(chosen, ty) } else { Object::at(chosen, ty, SizeSource::Dwarf) })
}

/// For `function::name`: that variable in the innermost call. `None` if the function has none.
pub(super) fn named(scope: &Scope, path: &str, origin: Option<&str>) -> Option<Result<Object>> {
    let (function, name) = path.rsplit_once("::")?;
    let copies = code::function_copies(scope, &code::function_meant(scope, function), origin).ok()?;
    let copies: Vec<_> =
        copies.iter().filter_map(|copy| Some((copy.module.clone(), copy.function()?))).collect();
    let has_it = copies.iter().flat_map(|(_, function)| &function.locals).any(|local| local.is_called(name));
    has_it.then(|| variable(scope, &copies, name, WhichCall::Innermost))
}
