//! `f::x` in a spec: where a function's variable lives in each call, and from when.

use super::function_copy::FunctionCopy;
use super::located::by_frame_address;
use super::{Object, Scope, code, located};
use crate::arch;
use crate::model::{Call, Error, Input, Result, SizeSource, Term, Type};
use crate::spec::did_you_mean;
use crate::symbols::{FileRange, Local, Location};

fn register_name(number: u16) -> String {
    match arch::REGISTER_NAMES.get(usize::from(number)) {
        Some(name) => format!("the register {name}"),
        None => "a vector register".into(),
    }
}

/// For each copy of `function`, when its variable `name` comes to be and where.
/// With `indirect`, the variable is only the pointer to what is watched.
pub(super) fn frame_variable(
    scope: &Scope,
    function: &str,
    name: &str,
    origin: Option<&str>,
    indirect: bool,
) -> Result<Vec<(Call, Object)>> {
    let copies = code::function_copies(scope, function, origin)?;
    if name == "return" && !copies.is_empty() {
        return return_addresses(function, &copies);
    }
    let (mut found, mut refusal, mut known) = (Vec::new(), None, Vec::new());
    for copy in &copies {
        let locals = copy.function().map(|function| function.locals).unwrap_or_default();
        known.extend(locals.iter().map(|local| local.name.clone()));
        for local in locals.iter().filter(|local| local.is_called(name)) {
            match watched_local(scope, copy, local, indirect) {
                Ok(pair) => found.push(pair),
                Err(error) => refusal = Some(error),
            }
        }
    }
    if name == "canary" && !copies.is_empty() && found.is_empty() && refusal.is_none() {
        return super::canary::canaries(function, &copies);
    }
    match refusal {
        Some(error) if found.is_empty() => return Err(error),
        Some(_) => scope.misses_calls(format!(
            "`{function}::{name}` is not in memory in every copy of `{function}`, and was not watched there"
        )),
        None if found.is_empty() && !copies.is_empty() => return Err(no_variable(function, name, known)),
        None => {}
    }
    Ok(found)
}

fn no_variable(function: &str, name: &str, mut known: Vec<String>) -> Error {
    known.dedup();
    let listed = || match known.is_empty() {
        true => "local variables need debug information; build with -g".into(),
        false => format!("its variables are {}", known.join(", ")),
    };
    let error = Error::new(format!("`{function}` has no variable `{name}`"));
    error.with_hint(did_you_mean(name, &known).unwrap_or_else(listed))
}

fn watched_local(
    scope: &Scope,
    copy: &FunctionCopy,
    local: &Local,
    indirect: bool,
) -> Result<(Call, Object)> {
    let (name, module, body) = (&local.name, &copy.module, copy.body_start());
    let home = home_of(local, copy);
    let everywhere = local.stays_put();
    if let Some(at_entry) = local
        .location_at(copy.entry)
        .filter(|_| indirect && local.is_parameter && !(everywhere && home.is_some()))
    {
        scope.note(format!("`{name}` is not in memory, so the value that each call starts with is followed"));
        let call = Call { is_of_argument: true, ..copy.call(copy.entry, false) };
        return Ok((call, located::local_object(scope, local, at_entry, module)?));
    }
    let Some(home) = home else {
        let why = match local.locations.first() {
            Some((_, Location::Register(number))) => format!("lives in {}", register_name(*number)),
            Some((_, Location::Pieces(_))) => "is split into pieces".into(),
            _ => "was optimized out".into(),
        };
        let error = Error::new(format!("`{name}` {why}, so it has no address that hardware could watch"));
        return Err(error.with_hint("declare it volatile, or build the file with -O0"));
    };
    if local.locations.iter().any(|(_, it)| matches!(it, Location::Register(_) | Location::Pieces(_))) {
        scope.misses_calls(format!(
            "`{name}` is in a register for part of its life, where writes to it were not seen"
        ));
    } else if !everywhere {
        scope.blind_spot(format!("`{name}` is in memory for only part of its function."));
    }
    let hook = if indirect && local.is_parameter { body } else { copy.registers_ready(&home) };
    let rivals = if indirect { Vec::new() } else { code_of_rivals(local, &home, copy) };
    let is_in_frame = !indirect && !local.has_escaped;
    let call = Call {
        is_in_frame,
        is_private: is_in_frame && !copy.takes_address_in_frame(),
        is_of_argument: indirect && local.is_parameter,
        rivals: rivals.into_iter().map(|code| module.live_range(code)).collect(),
        ..copy.call(hook, indirect && !local.is_parameter || local.has_escaped)
    };
    Ok((call, located::local_object(scope, local, &Location::Memory(home), module)?))
}

/// The first place in memory that `local` has, by the frame address where that can be told.
fn home_of(local: &Local, copy: &FunctionCopy) -> Option<Term> {
    let (code, addr) = local.locations.iter().find_map(|(code, location)| match location {
        Location::Memory(addr) => Some((code, addr)),
        _ => None,
    })?;
    if !addr.uses(|input| matches!(input, Input::Register(_))) {
        return Some(addr.clone());
    }
    let pc = code.map_or_else(|| copy.with_frame(), |code| code.start.max(copy.body_start()));
    Some(by_frame_address(addr, &copy.module, pc))
}

/// The code in which the bytes at `home` belong to another variable. Being outside its own block is not
/// enough: some compilers start that only after the first value is stored.
fn code_of_rivals(local: &Local, home: &Term, copy: &FunctionCopy) -> Vec<FileRange> {
    const SOME_FRAME: u64 = 1 << 40;
    let bytes = |home: &Term, len| {
        let at = |term: &Term| (*term == Term::Input(Input::FrameAddress)).then_some(Term::Const(SOME_FRAME));
        home.replaced(&at).constant().map(|start| FileRange { start, len })
    };
    let own_code = match &copy.inlined {
        Some(function) if local.scope.is_empty() => &function.ranges,
        _ => &local.scope,
    };
    let debug = copy.module.image.debug().filter(|_| !own_code.is_empty());
    let Some((debug, own)) = debug.zip(bytes(home, local.ty.size)) else { return Vec::new() };
    let shares = |other: &Local| {
        home_of(other, copy).and_then(|home| bytes(&home, other.ty.size)).is_some_and(|it| it.overlaps(own))
    };
    let is_apart =
        |other: &Local| !other.scope.iter().any(|code| own_code.iter().any(|it| it.overlaps(*code)));
    // A parameter of an inlined function can be the very same object.
    let mut others = debug.functions.locals_of_frame(copy.entry);
    others.retain(|other| !other.is_parameter && is_apart(other) && shares(other));
    others.into_iter().flat_map(|other| other.scope).collect()
}

fn return_addresses(function: &str, copies: &[FunctionCopy]) -> Result<Vec<(Call, Object)>> {
    let saved = |copy: &FunctionCopy| {
        let (pc, offset) = copy.return_address_save()?;
        let addr = Term::Input(Input::FrameAddress).plus(offset as u64);
        Some((
            Call { is_return_address: true, ..copy.call(pc, false) },
            Object::at(addr, Type::pointer_to(Type::void()), SizeSource::Default),
        ))
    };
    let found: Vec<_> = copies.iter().filter(|copy| copy.inlined.is_none()).filter_map(saved).collect();
    if found.is_empty() {
        let error = Error::new(format!(
            "`{function}` keeps no return address in memory: it is inlined, or calls nothing"
        ));
        return Err(error.with_hint("watch its caller's, or build with -O0"));
    }
    Ok(found)
}
