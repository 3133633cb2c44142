//! For a place in objects: the hooks that tell when one begins, when it ends, and when its memory is
//! used again.

use super::allocator::{Allocator, argument, requested_size};
use super::block_offset::offset_in_block;
use super::exits::{Paths, can_probe, entrance};
use super::maker::{Maker, callable_copies, nth};
use super::{Place, Scope, code, parameters};
use crate::arch;
use crate::model::{
    Addr, BinaryOp, Block, Carrier, Duty, Error, ErrorKind, Hooked, Input, Kind, Lifecycle, Number, Rank,
    Result, Term,
};
use crate::spec::Spec;
use std::collections::BTreeSet;

/// Without debug information, an object is looked for among this many arguments.
const GUESSED_ARGUMENTS: usize = 3;
/// An object whose place in its block is not known is taken to lie at most this far in.
const MAX_HEADER_BYTES: u64 = 4096;

/// The last `nth` for which `pick` can hold, where its form tells.
fn last_nth(pick: &Term) -> Option<u64> {
    let Term::Binary { op, number, left, right } = pick else { return None };
    let is_nth = |term: &Term| match term {
        Term::Convert { to: Number::ADDRESS, operand, .. } => **operand == Term::Input(Input::Nth),
        term => *term == Term::Input(Input::Nth),
    };
    match op {
        BinaryOp::And => last_nth(left).into_iter().chain(last_nth(right)).min(),
        BinaryOp::Or => Some(last_nth(left)?.max(last_nth(right)?)),
        _ if number.is_float() => None,
        BinaryOp::Equal | BinaryOp::LessOrEqual if is_nth(left) => right.constant(),
        BinaryOp::Equal | BinaryOp::GreaterOrEqual if is_nth(right) => left.constant(),
        BinaryOp::Less if is_nth(left) => right.constant()?.checked_sub(1),
        BinaryOp::Greater if is_nth(right) => left.constant()?.checked_sub(1),
        _ => None,
    }
}

/// Gives a place in a function's results or arguments its lifecycle, and any other none of those options.
pub(super) fn add(scope: &Scope, spec: &Spec, maker: Option<&Maker>, place: &mut Place) -> Result<()> {
    let options = &spec.objects;
    let mut lifecycle = match (maker, options.any_flag()) {
        (Some(maker), _) => of_results(scope, spec, maker, place)?,
        (None, None) => return Ok(()),
        (None, Some(flag)) => {
            pick_calls(scope, spec, flag, place)?;
            if options.until.is_empty() && !options.after_free {
                return Ok(());
            }
            of_arguments(spec, place)
        }
    };
    if scope.program.loader.as_ref().is_some_and(|loader| !loader.ready) {
        return Err(Error::new("the allocator is not loaded yet").with_kind(ErrorKind::UnknownName));
    }
    lifecycle.after_free = options.after_free;
    for function in &options.until {
        lifecycle.hooked.extend(pool_enders(scope, function, spec.origin())?);
    }
    if scope.program.is_process() {
        add_allocator(scope, spec, &mut lifecycle)?;
        choose_carriers(scope, &mut lifecycle, place.access.reads());
    }
    set(place, lifecycle);
    Ok(())
}

pub(super) fn set(place: &mut Place, mut lifecycle: Lifecycle) {
    let sources = lifecycle.hooked.iter().filter(|it| matches!(it.duty, Duty::Makes | Duty::Receives(_)));
    lifecycle.last_nth =
        sources.map(|it| last_nth(it.pick.as_ref()?)).reduce(|a, b| Some(a?.max(b?))).flatten();
    place.lifecycle = Some(lifecycle.into());
}

fn of_results(scope: &Scope, spec: &Spec, maker: &Maker, place: &Place) -> Result<Lifecycle> {
    if place.pointer_count() > 0 && spec.objects.after_free {
        let error =
            Error::new("--after-free watches an object's own bytes, and this lies behind a pointer in it");
        return Err(error.with_hint("name the function that makes what it points to"));
    }
    let (hooked, size) = (maker.hooks(scope, spec.objects.pick.as_ref())?, maker.size(scope));
    Ok(Lifecycle { function: maker.name.as_str().into(), hooked, size, ..Lifecycle::default() })
}

/// Gives each site of `f::p->x` its `--pick`. `flag` is an option that no other place can have.
fn pick_calls(scope: &Scope, spec: &Spec, flag: &str, place: &mut Place) -> Result<()> {
    let names = [nth()];
    for site in &mut place.sites {
        let call = site.call.as_ref().filter(|call| call.is_of_argument).ok_or_else(|| {
            Error::new(format!("{flag} is about objects, and `{}` does not lie in one", spec.label()))
                .with_hint(
                    "name an object by a function, as in `conn_new()->refs` or `conn_open::conn->refs`",
                )
        })?;
        let at_hook =
            Scope { bound: &names, pc: Some(call.hook), label: None, has_thread: true, ..scope.clone() };
        site.pick = spec.objects.pick.as_ref().map(|pick| at_hook.condition(pick)).transpose()?;
    }
    Ok(())
}

/// Makes `f::p->x` outlive its calls.
fn of_arguments(spec: &Spec, place: &mut Place) -> Lifecycle {
    let function = spec.object_function().unwrap_or_default();
    let hook = |(index, site): (usize, &mut super::place::Site)| {
        let blocks = vec![Block::at(site.addr.base().clone())];
        let hooked = Hooked::new(function, site.call.take()?.hook, Duty::Receives(index), blocks);
        Some(Hooked { pick: site.pick.take(), ..hooked })
    };
    let hooked = place.sites.iter_mut().enumerate().filter_map(hook).collect();
    Lifecycle { function: function.into(), hooked, ..Lifecycle::default() }
}

/// The copies of a function that `--until` names.
fn pool_enders(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Vec<Hooked>> {
    let is_near =
        origin.is_some() && code::function_copies(scope, name, origin).is_ok_and(|it| !it.is_empty());
    let copies = callable_copies(scope, name.strip_suffix("()").unwrap_or(name), origin.filter(|_| is_near))
        .map_err(|error| error.with_first_hint("--until names the function that takes an object back"))?;
    let mut enders = Vec::new();
    for copy in copies {
        let parameters = parameters::at_entry(scope, &copy);
        let are_blocks_guessed = parameters.is_empty() || parameters.iter().any(|(_, it)| it.is_err());
        let known = parameters.into_iter().filter_map(|(_, parameter)| parameter.ok());
        let words = known.filter(|it| matches!(it.ty().kind, Kind::Pointer(_)) || it.ty().size == 8);
        let mut starts: Vec<Term> = words.filter_map(|it| Some(it.scalar().ok()?.0)).collect();
        if are_blocks_guessed {
            starts.extend((0..GUESSED_ARGUMENTS).map(argument));
            scope.blind_spot(format!(
                "The parameters of `{name}` are not all known, so an object is looked for among its first \
                 {GUESSED_ARGUMENTS} arguments."
            ));
        } else if starts.is_empty() {
            let error = Error::new(format!("`{name}` takes no pointer, so it cannot be given an object"));
            return Err(error.with_hint("--until names the function that takes an object back"));
        }
        let blocks = starts.into_iter().map(Block::at).collect();
        enders.push(Hooked { are_blocks_guessed, ..Hooked::new(name, copy.addr(), Duty::Ends, blocks) });
    }
    Ok(enders)
}

/// Adds the hooks in the allocator, and finds the code that may touch a freed object.
fn add_allocator(scope: &Scope, spec: &Spec, lifecycle: &mut Lifecycle) -> Result<()> {
    let (program, is_pool) = (scope.program, !spec.objects.until.is_empty());
    let allocator = Allocator::of(program, scope.home().as_ref());
    let (mut enders, allocators) = (allocator.enders(), allocator.allocators());
    let mut own: Vec<Addr> = enders.iter().chain(&allocators).map(|hooked| hooked.addr).collect();
    if is_pool {
        let is_of_pool = |hooked: &&Hooked| matches!(hooked.duty, Duty::Makes | Duty::Ends);
        own.extend(lifecycle.hooked.iter().filter(is_of_pool).map(|hooked| hooked.addr));
    } else {
        let no_free = || {
            Error::new("the program has no `free` or `delete`, so nothing tells when an object's life ends")
                .with_hint("name the function that takes an object back with --until")
        };
        enders.first_mut().ok_or_else(no_free)?.rank = Rank::Needed;
        reach_past_headers(scope, lifecycle, &mut enders);
        lifecycle.hooked.extend(enders);
    }
    if !lifecycle.after_free {
        return Ok(());
    }
    if is_pool {
        // A call that --pick rejects still hands memory out.
        let size = lifecycle.size.map(Term::Const);
        let makers = lifecycle.hooked.iter().filter(|it| it.duty == Duty::Makes && it.pick.is_some());
        let as_allocator = |maker: &Hooked| {
            let blocks = vec![Block { size: size.clone(), ..maker.blocks[0].clone() }];
            Hooked::new(&maker.name, maker.addr, Duty::Allocates, blocks)
        };
        lifecycle.hooked.extend(makers.map(as_allocator).collect::<Vec<_>>());
    }
    // The allocator's own functions can be the makers, and then its file is not the program's.
    let code =
        allocator.code(scope.home().filter(|_| requested_size(&lifecycle.function).is_none()).as_ref());
    if scope.has_uprobes {
        lifecycle.hooked.extend(allocators);
        lifecycle.hooked.extend(code.iter().flat_map(|it| it.further_allocators()));
        lifecycle.hooked.extend(allocator.kernel_calls());
        lifecycle.unhooked = code.iter().flat_map(|it| it.unused_functions()).collect();
    } else if is_pool {
        scope.blind_spot("Without uprobes, it is not seen when `malloc` hands out a pool's memory.".into());
    } else {
        let error = Error::new("--after-free must see every allocation, which takes uprobes and BPF");
        let hint = "run as root; for a pool, name the function that takes an object back with --until";
        return Err(error.with_kind(ErrorKind::PermissionDenied).with_hint(hint));
    }
    lifecycle.own_code.entries =
        own.into_iter().flat_map(|entry| Paths::from(program, entry, &[], true).code).collect();
    code.iter().for_each(|it| it.add_to(&mut lifecycle.own_code));
    Ok(())
}

/// Lets the `enders` that do not know a block's size find an object that lies behind a header in it.
fn reach_past_headers(scope: &Scope, lifecycle: &Lifecycle, enders: &mut [Hooked]) {
    let mut enders = enders.iter_mut().filter(|ender| ender.blocks[0].size.is_none()).peekable();
    if enders.peek().is_none() {
        return;
    }
    let result = Term::Input(Input::Register(arch::RESULT_REGISTER.into()));
    let offset_of = |source: &Hooked| {
        let returns_in_register = source.duty == Duty::Makes && source.blocks[0].start == result;
        if returns_in_register { offset_in_block(scope.program, source.addr) } else { None }
    };
    let offsets: BTreeSet<Option<u64>> = lifecycle.hooked.iter().map(offset_of).collect();
    log::debug!("the objects of {} lie at {offsets:?} in their blocks", lifecycle.function);
    for ender in enders {
        let start = ender.blocks[0].start.clone();
        ender.blocks.extend(offsets.iter().filter_map(|offset| match *offset {
            Some(0) => None,
            Some(offset) => Some(Block::at(start.clone().plus(offset))),
            None => Some(Block {
                size: Some(Term::Const(MAX_HEADER_BYTES)),
                is_uncertain: true,
                ..Block::at(start.clone())
            }),
        }));
    }
}

fn choose_carriers(scope: &Scope, lifecycle: &mut Lifecycle, sees_reads: bool) {
    let (program, hooked) = (scope.program, &mut lifecycle.hooked);
    let is_probed = |it: &Hooked| {
        scope.has_uprobes && can_probe(program, it.addr, sees_reads && matches!(it.duty, Duty::Receives(_)))
    };
    for each in hooked.iter_mut() {
        each.carrier = if is_probed(each) { Carrier::Uprobe } else { Carrier::Register };
    }
    hooked.retain(|it| scope.has_uprobes || it.rank != Rank::Unlikely);
    for duty in [Duty::Makes, Duty::Allocates] {
        let peers: Vec<Addr> = hooked.iter().filter(|it| it.duty == duty).map(|it| it.addr).collect();
        let exits_of = |it: &Hooked| {
            let paths = || Paths::from(program, it.addr, &peers, duty == Duty::Allocates).exits;
            (it.carrier == Carrier::Uprobe).then(paths).flatten()
        };
        let found: Vec<_> = hooked.iter().filter(|it| it.duty == duty).map(exits_of).collect();
        // Objects are counted in one place, so either the kernel sees every copy return, or none.
        if duty == Duty::Allocates || found.iter().all(Option::is_some) {
            for (each, exits) in hooked.iter_mut().filter(|it| it.duty == duty).zip(found) {
                if let Some(exits) = exits {
                    each.carrier = Carrier::Uprobes(entrance(program, each, &exits), exits);
                }
            }
        }
    }
    for Hooked { name, addr, duty, carrier, .. } in hooked.iter() {
        log::debug!("hook on {name} at {addr:#x}: {duty:?}, by {carrier:x?}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::Expression;
    use crate::target::Program;

    #[test]
    fn a_pick_has_a_last_object_only_if_every_way_to_hold_has_one() {
        let (program, names) = (Program::ended(), [nth()]);
        let scope = Scope { bound: &names, has_thread: true, ..Scope::new(&program) };
        let last = |text| last_nth(&scope.condition(&Expression::parse(text).unwrap()).unwrap());
        assert_eq!(
            ["nth == 7", "7 == nth && tid > 1", "nth < 4 || nth == 9", "nth <= 5 && 3 > nth"].map(last),
            [Some(7), Some(7), Some(9), Some(2)]
        );
        assert_eq!(["nth > 7", "nth == 7 || tid == 1", "nth % 2 == 0", "!(nth == 7)"].map(last), [None; 4]);
    }
}
