//! Gives a function's variable a term that can be read later, when the function may be anywhere in its code and
//! anywhere in the stack.
//!
//! This serves conditions such as `counter if parse::len > 8`. The term is a choice among all of the variable's
//! locations, by the program counter of the function's frame, so one term serves wherever that call stands. A
//! scratch register counts only where its location list entry holds across the call in progress; for gcc, that
//! includes an entry that ends with the call. Unwinding to the frame is left to whoever evaluates
//! `Input::OfCaller`.

use super::located::local_object;
use crate::model::{Addr, BinaryOp, Caller, CallerDatum, Error, Input, Result, SizeSource, Term, WhichCall};
use crate::sizer::evaluator::object::{LESS_OPTIMIZATION, Object};
use crate::sizer::evaluator::scope::Scope;
use crate::symbols::{FileRange, FunctionScope};
use crate::target::Loaded;

/// A variable with more locations than this is treated as optimized out.
const MAX_CASES: usize = 200;

/// A copy of a function, with the module that holds it.
type LoadedFunction = (Loaded, FunctionScope);

/// A location of a variable, which holds while the term `when` is true.
struct LocationCase {
    when: Term,
    object: Object,
    caller: Caller,
    /// The location's registers survive the calls that return to an address before this one.
    end: Addr,
}

/// Rewrites `term` to read the registers and frame address of `caller`, and not those of the innermost frame.
fn in_frame_of(term: &Term, caller: Caller, end: Addr) -> Term {
    let of_caller = |datum| Some(Term::Input(Input::OfCaller(caller, datum)));
    term.replaced(&|part| match part {
        Term::Input(Input::FrameAddress) => of_caller(CallerDatum::FrameAddress),
        Term::Input(Input::Register(number)) => of_caller(CallerDatum::Register(*number, end)),
        _ => None,
    })
}

/// The locations of every variable called `name` in one copy of a function, those of inner blocks first.
fn cases(
    scope: &Scope,
    (module, function): &LoadedFunction,
    name: &str,
    which: WhichCall,
) -> Vec<LocationCase> {
    let mut cases = Vec::new();
    for local in function.locals.iter().rev().filter(|local| local.is_called(name)) {
        let visible = if local.scope.is_empty() { &function.ranges } else { &local.scope };
        for (code, location) in &local.locations {
            let Ok(object) = local_object(scope, local, location, module) else { continue };
            for &FileRange { start, len } in code.as_ref().map_or(&visible[..], std::slice::from_ref) {
                let parts = function.ranges.iter().filter(|part| part.overlaps(FileRange { start, len }));
                cases.extend(parts.map(|&part| {
                    let caller = Caller { code: module.live_range(part), which };
                    let pc = Term::Input(Input::OfCaller(caller, CallerDatum::Pc));
                    let distance = pc.plus(module.live(start).get().wrapping_neg());
                    let when = Term::of_words(BinaryOp::Less, distance, Term::Const(len));
                    let end = code.map_or(Addr::NULL, |code| module.live(function.kept_until(code)));
                    LocationCase { when, object: object.clone(), caller, end }
                }));
            }
        }
    }
    cases
}

/// The variable `name` in a call of any of the `copies` of one function. The result has no value while there is no
/// such call, or where the variable is optimized out.
pub fn variable(scope: &Scope, copies: &[LoadedFunction], name: &str, which: WhichCall) -> Result<Object> {
    let mut cases: Vec<LocationCase> =
        copies.iter().flat_map(|copy| cases(scope, copy, name, which)).collect();
    if !(1..=MAX_CASES).contains(&cases.len()) {
        return Err(Error::new(format!("`{name}` is optimized out")).with_hint(LESS_OPTIMIZATION));
    }
    let ty = cases[0].object.ty().clone();
    cases.retain(|case| (&case.object.ty().name, case.object.ty().size) == (&ty.name, ty.size));
    // A number that is not always in memory is chosen by its value. Anything else is chosen by its address.
    let is_value = ty.number().is_some() && cases.iter().any(|case| case.object.memory_address().is_none());
    let chosen =
        cases.into_iter().rfold(Term::unknown(), |otherwise, LocationCase { when, object, caller, end }| {
            let own = if is_value {
                object.scalar().ok().map(|(value, _)| value)
            } else {
                object.memory_address().cloned()
            };
            Term::choice(
                when,
                own.map_or_else(Term::unknown, |own| in_frame_of(&own, caller, end)),
                otherwise,
            )
        });
    Ok(if is_value { Object::computed(chosen, ty) } else { Object::at(chosen, ty, SizeSource::Dwarf) })
}

/// Evaluates `function::name` as that variable in the function's innermost call. `None` if the function has no
/// such variable, or if there is no thread whose stack could be searched.
pub fn named(scope: &Scope, path: &str, origin: Option<&str>) -> Option<Result<Object>> {
    if !scope.has_thread || !scope.program.is_process() {
        return None;
    }
    let (function, name) = path.rsplit_once("::")?;
    let copies = scope.function_copies(&scope.lookup().function_meant(function), origin).ok()?;
    let copies: Vec<_> =
        copies.iter().filter_map(|copy| Some((copy.module.clone(), copy.function()?))).collect();
    let mut locals = copies.iter().flat_map(|(_, function)| &function.locals);
    locals.find(|local| local.is_called(name))?;
    Some(variable(scope, &copies, name, WhichCall::Innermost))
}
