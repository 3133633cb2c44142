//! Gives terms for a function's parameters and result, as a hook at its entry or return sees them.
//!
//! A hook at the first instruction runs before the prologue. Unoptimized debug information locates a parameter
//! only in the stack slot that the prologue later stores it to, so the prologue is decoded to find the register
//! that it came in. Parameters that are passed in memory or in vector registers cannot be used.

use crate::arch::{self, AddressForm, Cell, Formula};
use crate::model::{Error, Input, Number, Term};
use crate::sizer::evaluator::{Binding, Object, Scope, Storage, by_frame_address, local_object, with_input};
use crate::sizer::lookup::FunctionCopy;
use crate::symbols::{Local, Location};
use crate::target::Disassembly;
use rustc_hash::FxHashMap;

/// The result register, at a return.
pub const RESULT: Term = Term::Input(Input::Register(arch::RESULT_REGISTER as u16));

/// The register of the argument with this index, at a function's entry.
pub fn argument(index: usize) -> Term {
    Term::Input(Input::Register(arch::ARGUMENTS[index].into()))
}

/// `nth`, which counts a function's objects or calls for `--pick`.
pub fn nth() -> Binding {
    ("nth".into(), Ok(Object::number(Term::Input(Input::Nth), Number::LONG)))
}

/// The offset of `addr` from the frame address at the link-time `pc`, if that is constant.
fn frame_offset(addr: &Term, copy: &FunctionCopy, pc: u64) -> Option<u64> {
    with_input(&by_frame_address(addr, &copy.module, pc), Input::FrameAddress, &Term::Const(0)).constant()
}

/// For each offset in the frame, the argument register whose value the prologue stores there.
fn spills(copy: &FunctionCopy) -> FxHashMap<u64, u8> {
    // For each register, the argument register that its value came from.
    let mut origins: FxHashMap<u8, u8> =
        arch::ARGUMENTS.into_iter().map(|register| (register, register)).collect();
    let mut spills = FxHashMap::default();
    let prologue = Disassembly(&copy.module).operations(copy.addr(), copy.body_start() - copy.entry);
    for operation in prologue {
        for effect in operation.effects.iter().filter(|effect| effect.to.offset == 0) {
            let from = match &effect.formula {
                Formula::Copy(from) => Some(from.cell),
                // A `bool` is masked on its way to the stack.
                Formula::Mix(lanes) if lanes.len() == 1 => Some(lanes[0].cell),
                _ => None,
            };
            let origin =
                if let Some(Cell::General(number)) = from { origins.get(&number).copied() } else { None };
            match (effect.to.cell, origin) {
                (Cell::General(number), Some(origin)) => drop(origins.insert(number, origin)),
                (Cell::General(number), None) => drop(origins.remove(&number)),
                (Cell::Memory(index), Some(origin)) => {
                    let form = operation.accesses[usize::from(index)].address;
                    let Some(AddressForm { base: Some(base), index: None, displacement, .. }) = form else {
                        continue;
                    };
                    let addr = Term::Input(Input::Register(base.into())).plus(displacement);
                    let offset = frame_offset(&addr, copy, copy.module.linked(operation.addr));
                    spills.extend(offset.map(|offset| (offset, origin)));
                }
                _ => {}
            }
        }
    }
    spills
}

/// The location of a parameter at the function's entry, unless that is memory or a vector register.
fn entry_location(copy: &FunctionCopy, local: &Local, spills: &FxHashMap<u64, u8>) -> Option<Location> {
    match local.location_at(copy.entry).or_else(|| local.location_at(copy.body_start()))? {
        Location::Memory(addr) => {
            let register = *spills.get(&frame_offset(addr, copy, copy.body_start())?)?;
            local.ty.number().and(Some(Location::Register(register.into())))
        }
        _ => local.location_at(copy.entry).cloned().filter(|location| match location {
            Location::Register(number) => usize::from(*number) < arch::REGISTER_NAMES.len(),
            Location::Value(value) | Location::Memory(value) => value.constant().is_some(),
            Location::Pieces(_) => false,
        }),
    }
}

/// The parameters in their order, for a hook at the function's entry. There are none without debug information.
pub fn parameters_at_entry(scope: &Scope, copy: &FunctionCopy) -> Vec<Binding> {
    let spills = spills(copy);
    let bind = |local: &Local| {
        let missing = || {
            Error::new(format!("`{}` does not come in a general register, so it cannot be used", local.name))
                .with_hint("use another parameter, `nth`, or a member of `retval`")
        };
        let location = entry_location(copy, local, &spills).ok_or_else(missing);
        let object = location.and_then(|location| local_object(scope, local, &location, &copy.module));
        (local.name.clone(), object)
    };
    copy.locals().iter().filter(|local| local.is_parameter).map(bind).collect()
}

/// The parameters with the values that they had at entry, for a hook at the function's return.
pub fn parameters_at_return(scope: &Scope, copy: &FunctionCopy) -> Vec<Binding> {
    let at_entry = parameters_at_entry(scope, copy).into_iter();
    at_entry.map(|(name, object)| (name, object.map(kept_from_entry))).collect()
}

/// Rewrites a parameter to read the registers that were saved at the call's entry.
pub fn kept_from_entry(parameter: Object) -> Object {
    let Storage::Computed(value) = &parameter.storage else { return parameter };
    let kept = value.replaced(&|term| match term {
        Term::Input(Input::Register(number)) => Some(Term::Input(Input::AtEntry(*number as u8))),
        _ => None,
    });
    Object::computed(kept, parameter.ty().clone())
}
