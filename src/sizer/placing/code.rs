//! Where functions and lines are, in every copy of them.

use super::advice::ambiguous;
use super::function_copy::FunctionCopy;
use super::lookup::Found;
use super::{Scope, ifunc};
use crate::arch;
use crate::model::{Addr, Call, Error, ErrorKind, Result, plural};
use crate::symbols::SymbolKind;

/// What an execute watch comes to.
pub(super) enum Code {
    At(Vec<Addr>),
    /// This IFUNC resolver has yet to say.
    Unresolved(Addr),
}

/// The compiler's specialized clones, and a constructor's variants, are one function.
fn ensure_one_function(name: &str, found: &[Found]) -> Result<()> {
    let identity = |found: &Found| (found.module.image.id, found.definition.signature(), found.source_file());
    let mut distinct = found.to_vec();
    if distinct.len() > 1 {
        distinct.sort_by_cached_key(identity);
        distinct.dedup_by_key(|found| identity(found));
    }
    if distinct.len() > 1 { Err(ambiguous(name, &distinct)) } else { Ok(()) }
}

/// The out-of-line copies of the function `name`, then the inlined ones. Empty if it is no function.
pub(super) fn function_copies(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Vec<FunctionCopy>> {
    let mut found = scope.lookup().candidates(name, origin)?;
    let is_variable = !found.is_empty() && found.iter().all(|found| !found.definition.entry.kind.is_code());
    found.retain(|found| found.definition.entry.kind.is_code());
    ensure_one_function(name, &found)?;
    let module = match found.first() {
        Some(first) => first.module.clone(),
        None => match scope.lookup().modules(origin)?.first() {
            Some(&module) if !is_variable => module.clone(),
            _ => return Ok(Vec::new()),
        },
    };
    let out_of_line = found.iter().map(|found| {
        let entry = &found.definition.entry;
        let ifunc = (entry.kind == SymbolKind::Ifunc).then(|| found.clone());
        FunctionCopy {
            module: found.module.clone(),
            entry: entry.addr,
            size: entry.size,
            inlined: None,
            ifunc,
        }
    });
    let mut copies: Vec<FunctionCopy> = out_of_line.collect();
    let debug = module.image.debug().filter(|_| copies.iter().all(|copy| copy.ifunc.is_none()));
    for function in debug.map(|debug| debug.functions.inlined_copies(name)).unwrap_or_default() {
        if !copies.iter().any(|copy| copy.entry == function.entry) {
            copies.push(FunctionCopy {
                module: module.clone(),
                entry: function.entry,
                size: 0,
                inlined: Some(function),
                ifunc: None,
            });
        }
    }
    // gcc splits a function into an inlined head and a `.part` that the head calls.
    if copies.len() > 1 {
        copies.retain(|copy| {
            !found
                .iter()
                .any(|f| f.definition.entry.addr == copy.entry && f.definition.entry.name.contains(".part."))
        });
    }
    if !copies.is_empty() {
        scope.found_in(&module);
    }
    Ok(copies)
}

/// In `main::x`, `main` is the function that the source calls so, and not the runtime's.
pub(super) fn function_meant(scope: &Scope, written: &str) -> String {
    let own = || scope.program.modules.first()?.image.debug()?.functions.main_function();
    (written == "main").then(own).flatten().unwrap_or_else(|| written.to_owned())
}

/// The calls of the function that has code at `pc`.
pub fn call_at(scope: &Scope, pc: Addr) -> Option<Call> {
    let module = scope.lookup().module_at(pc)?;
    let entry = module.linked(pc);
    Some(FunctionCopy::at(module, entry, 0).call(entry, false))
}

/// With `in_scope`, each address is one where the function's parameters can be read.
pub(super) fn function_code(
    scope: &Scope,
    name: &str,
    origin: Option<&str>,
    in_scope: bool,
) -> Result<Option<Code>> {
    let (function, wants_resolver) =
        name.strip_suffix("::resolver").map_or((name, false), |name| (name, true));
    let mut copies = function_copies(scope, function, origin)?;
    if let Some(plain) = function.strip_suffix("()").filter(|_| copies.is_empty()) {
        copies = function_copies(scope, plain, origin)?;
    }
    match copies.first().map(|copy| &copy.ifunc) {
        Some(Some(ifunc)) if !wants_resolver => return Ok(Some(ifunc::implementation(scope, ifunc))),
        Some(None) if wants_resolver => return Ok(None),
        None => return Ok(None),
        _ => {}
    }
    copies.retain(FunctionCopy::begins_call);
    let inlined = copies.iter().filter(|copy| copy.inlined.is_some()).count();
    let room = scope.program.rules.execute_slots.unwrap_or(scope.program.rules.data_slots) as usize;
    if copies.len() > room && inlined < copies.len() {
        copies.retain(|copy| copy.inlined.is_none());
        scope.misses_calls(format!(
            "`{name}` is also inlined in {inlined} places, too many for the slots, so those calls were not seen"
        ));
    } else if inlined > 0 {
        scope.note(format!("`{name}` is inlined in {}; each takes a slot", plural(inlined as u64, "place")));
    }
    let address = |copy: &FunctionCopy| {
        copy.module.live(match in_scope {
            // It starts again from its entry after growing its stack.
            _ if copy.moving_stack().is_some() => copy.body_start(),
            _ if let Some(jump) = copy.jump_into() => jump,
            true => copy.parameters_ready(),
            false => copy.entry,
        })
    };
    Ok(Some(Code::At(copies.iter().map(address).collect())))
}

pub(super) fn line_code(
    scope: &Scope,
    file: &str,
    line: u32,
    origin: Option<&str>,
    in_scope: bool,
) -> Result<Vec<Addr>> {
    for module in scope.lookup().modules(origin)? {
        let Some((found, addresses)) =
            module.image.debug().and_then(|debug| debug.lines.addresses(file, line))
        else {
            continue;
        };
        if addresses.is_empty() {
            return Err(Error::new(format!("{file} has no code at or after line {line}"))
                .with_hint("check the line number"));
        }
        if found != line {
            scope.note(format!("line {line} of {file} has no code, so line {found} is used"));
        }
        scope.found_in(module);
        let adjusted = |addr: u64| match module.image.symbols().containing(addr) {
            Some(entry) if in_scope && entry.addr == addr => {
                FunctionCopy::at(module.clone(), addr, entry.size).parameters_ready()
            }
            _ => addr,
        };
        return Ok(addresses.into_iter().map(|addr| module.live(adjusted(addr))).collect());
    }
    let later = format!("for a library that is loaded later, write `{file}:{line}@libNAME`");
    Err(Error::new(format!("no source file `{file}` in the debug information"))
        .with_hint(format!("check the name and build with -g; {later}"))
        .with_kind(ErrorKind::UnknownName))
}

/// Whether a debug register can break at `addr`.
pub(super) fn is_instruction_aligned(addr: Addr) -> bool {
    !arch::TRAPS_BEFORE_ACCESS || addr.get().is_multiple_of(arch::EXECUTE_LEN)
}
