//! Places an execute watch on a function or a source line.
//!
//! Each copy of a function gets one address, and each address takes a debug register. If there are too many, the
//! inlined copies are left out and reported as missed calls.

use super::ifunc::implementation;
use crate::sizer::evaluator::Scope;
use crate::sizer::lookup::FunctionCopy;
use crate::sizer::place::Place;
use crate::spec::Spec;

use crate::model::{Addr, Call, Error, ErrorKind, Result, plural};

/// Describes the calls of the function that has code at `pc`.
pub fn call_at(scope: &Scope, pc: Addr) -> Option<Call> {
    let module = scope.lookup().module_at(pc)?;
    let entry = module.linked(pc);
    Some(FunctionCopy::at(module, entry, 0).call(entry))
}

/// The place for the function `name`, or `None` if it is not a function. `name::resolver` means an IFUNC's resolver.
/// With `reads_parameters`, each address is one where the function's parameters can be read.
pub fn function(scope: &Scope, spec: &Spec, name: &str, reads_parameters: bool) -> Result<Option<Place>> {
    let function = name.strip_suffix("::resolver").unwrap_or(name);
    let wants_resolver = function != name;
    let mut copies = scope.function_copies(function, spec.origin())?;
    if copies.is_empty()
        && let Some(plain) = function.strip_suffix("()")
    {
        copies = scope.function_copies(plain, spec.origin())?;
    }
    // An offset counts from the first address, and leaves only that one.
    let place = |addresses: Vec<Addr>| match spec.offset() {
        Some(offset) => Place::of_code(vec![addresses[0].wrapping_add_signed(offset)]).map(Some),
        None => Place::of_code(addresses).map(Some),
    };
    match (copies.first().map(|copy| &copy.ifunc), wants_resolver) {
        (Some(Some(ifunc)), false) if let Some(chosen) = implementation(scope, ifunc) => {
            return place(vec![chosen]);
        }
        (Some(Some(ifunc)), false) => {
            return Ok(Some(Place { resolver: Some(ifunc.addr()), ..Place::of_code(vec![])? }));
        }
        (None, _) | (Some(None), true) => return Ok(None),
        _ => {}
    }
    copies.retain(FunctionCopy::begins_call);
    let inlined = copies.iter().filter(|copy| copy.inlined.is_some()).count();
    let slots = scope.program.rules.execute_slots.unwrap_or(scope.program.rules.data_slots) as usize;
    if copies.len() > slots && inlined < copies.len() {
        copies.retain(|copy| copy.inlined.is_none());
        scope.misses_calls(format!(
            "`{name}` is also inlined in {inlined} places, too many for the slots, so those calls were not seen"
        ));
    } else if inlined > 0 {
        scope.note(format!("`{name}` is inlined in {}; each takes a slot", plural(inlined as u64, "place")));
    }
    let address = |copy: &FunctionCopy| match copy {
        // A Go function starts again from its entry after growing its stack, so the entry would fire twice.
        _ if copy.moving_stack().is_some() => copy.body_start(),
        _ if let Some(jump) = copy.jump_into() => jump,
        _ if reads_parameters && spec.offset().is_none() => copy.parameters_ready(),
        _ => copy.entry,
    };
    place(copies.iter().map(|copy| copy.module.live(address(copy))).collect())
}

/// The place for a source line, in the first module that has the file. A line without code means the next line that
/// has some.
pub fn line(scope: &Scope, spec: &Spec, file: &str, line: u32, reads_parameters: bool) -> Result<Place> {
    for module in scope.lookup().modules(spec.origin())? {
        let Some(debug) = module.image.debug() else { continue };
        let Some((found, addresses)) = debug.lines.addresses(file, line) else { continue };
        if addresses.is_empty() {
            return Err(Error::new(format!("{file} has no code at or after line {line}"))
                .with_hint("check the line number"));
        }
        if found != line {
            scope.note(format!("line {line} of {file} has no code, so line {found} is used"));
        }
        scope.found_in(module);
        let adjusted = |addr: u64| match module.image.symbols().containing(addr) {
            Some(entry) if reads_parameters && entry.addr == addr => {
                FunctionCopy::at(module.clone(), addr, entry.size).parameters_ready()
            }
            _ => addr,
        };
        return Place::of_code(addresses.into_iter().map(|addr| module.live(adjusted(addr))).collect());
    }
    let later = format!("for a library that is loaded later, write `{file}:{line}@libNAME`");
    Err(Error::new(format!("no source file `{file}` in the debug information"))
        .with_hint(format!("check the name and build with -g; {later}"))
        .with_kind(ErrorKind::UnknownName))
}
