//! A function's parameters, as the registers have them at its first instruction.

use super::function_copy::FunctionCopy;
use super::located::by_frame_address;
use super::object::Storage;
use super::{Binding, Object, Scope, located};
use crate::arch::{self, Cell, Formula};
use crate::model::{Addr, Environment, Error, Input, Term};
use crate::symbols::{Local, Location};
use crate::target::Disassembly;
use rustc_hash::FxHashMap;

/// Takes a frame's address as zero, so that an address in it is its offset.
struct InFrame;

impl Environment for InFrame {
    fn input(&self, input: Input) -> Option<u64> {
        (input == Input::FrameAddress).then_some(0)
    }

    fn load(&self, _: Addr, _: u8) -> Option<u128> {
        None
    }
}

/// The register that the prologue has stored at each offset in the frame.
fn spills(copy: &FunctionCopy) -> FxHashMap<u64, u8> {
    let mut origins: FxHashMap<u8, u8> = arch::ARGUMENTS.into_iter().map(|it| (it, it)).collect();
    let mut spills = FxHashMap::default();
    let prologue = Disassembly(&copy.module).operations(copy.addr(), copy.body_start() - copy.entry);
    for operation in prologue {
        for effect in operation.effects.iter().filter(|effect| effect.to.offset == 0) {
            let from = match &effect.formula {
                Formula::Copy(from) => Some(from),
                // A `bool` is masked on its way.
                Formula::Mix(lanes) if lanes.len() == 1 => lanes.first(),
                _ => None,
            };
            let origin = from.and_then(|from| match from.cell {
                Cell::General(number) => origins.get(&number).copied(),
                _ => None,
            });
            match (effect.to.cell, origin) {
                (Cell::General(number), Some(origin)) => drop(origins.insert(number, origin)),
                (Cell::General(number), None) => drop(origins.remove(&number)),
                (Cell::Memory(index), Some(origin)) => {
                    let form = operation.accesses[usize::from(index)].address.filter(|it| it.index.is_none());
                    let addr = form.and_then(|form| {
                        Some(Term::Input(Input::Register(form.base?.into())).plus(form.displacement))
                    });
                    let pc = copy.module.linked(operation.addr);
                    let offset =
                        addr.and_then(|it| by_frame_address(&it, &copy.module, pc).evaluate(&InFrame));
                    spills.extend(offset.map(|offset| (offset, origin)));
                }
                _ => {}
            }
        }
    }
    spills
}

/// Where a parameter comes in, unless that is memory or a vector register.
fn entry_location(copy: &FunctionCopy, local: &Local, spills: &FxHashMap<u64, u8>) -> Option<Location> {
    match local.location_at(copy.entry).or_else(|| local.location_at(copy.body_start()))? {
        Location::Memory(addr) => {
            let offset = by_frame_address(addr, &copy.module, copy.body_start()).evaluate(&InFrame)?;
            let register = *spills.get(&offset).filter(|_| local.ty.number().is_some())?;
            Some(Location::Register(register.into()))
        }
        _ => local.location_at(copy.entry).cloned().filter(|location| match location {
            Location::Register(number) => usize::from(*number) < arch::REGISTER_NAMES.len(),
            Location::Value(value) | Location::Memory(value) => value.constant().is_some(),
            Location::Pieces(_) => false,
        }),
    }
}

/// In their order, by `Input::Register`. There are none without debug information.
pub(super) fn at_entry(scope: &Scope, copy: &FunctionCopy) -> Vec<Binding> {
    let (locals, spills) = (copy.function().map(|it| it.locals).unwrap_or_default(), spills(copy));
    let bind = |local: &Local| {
        let missing = || {
            Error::new(format!("`{}` does not come in a general register, so it cannot be used", local.name))
                .with_hint("use another parameter, `nth`, or a member of `retval`")
        };
        let location = entry_location(copy, local, &spills).ok_or_else(missing);
        (
            local.name.clone(),
            location.and_then(|location| located::local_object(scope, local, &location, &copy.module)),
        )
    };
    locals.iter().filter(|local| local.is_parameter).map(bind).collect()
}

/// The same, with the values that they had then, for when the call returns.
pub(super) fn at_return(scope: &Scope, copy: &FunctionCopy) -> Vec<Binding> {
    let kept = |object: Object| match &object.storage {
        Storage::Computed(value) => Object::computed(kept_from_entry(value), object.ty().clone()),
        _ => object,
    };
    at_entry(scope, copy).into_iter().map(|(name, parameter)| (name, parameter.map(kept))).collect()
}

/// `term`, for when the call returns.
pub(super) fn kept_from_entry(term: &Term) -> Term {
    term.replaced(&|term| match term {
        Term::Input(Input::Register(number)) => Some(Term::Input(Input::AtEntry(*number as u8))),
        _ => None,
    })
}
