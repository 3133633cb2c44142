//! Places `f::canary`: the word that the stack protector keeps in each frame of a function.
//!
//! Debug information does not describe the canary, so it is found in the machine code. The function is read from
//! its start, without following jumps, until the guard value is stored. That value comes from the thread control
//! block or from `__stack_chk_guard`. This is a heuristic that fits the prologues of gcc and clang.

use crate::arch::{self, AddressForm, Cell, Formula, Operation};
use crate::model::{Addr, Call, Error, Input, Number, Result, SizeSource, Term, Type};
use crate::sizer::evaluator::{Object, by_frame_address};
use crate::sizer::lookup::FunctionCopy;
use crate::symbols::{Image, Relocation};
use rustc_hash::FxHashMap;

const GUARD: &str = "__stack_chk_guard";

/// What a register is known to hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Held {
    Number(u64),
    GuardAddress,
    Canary,
}

/// Follows the guard value through the registers until it is stored. Addresses are link-time addresses.
struct CanaryTracker<'a> {
    image: &'a Image,
    registers: FxHashMap<u8, Held>,
}

impl CanaryTracker<'_> {
    /// What the address `form` comes to, if its base register is known.
    fn sum(&self, form: AddressForm) -> Option<Held> {
        let base = form.base.map_or(Some(Held::Number(0)), |base| self.registers.get(&base).copied());
        match (base?, form.displacement) {
            _ if form.index.is_some() => None,
            (Held::Number(base), displacement) => {
                let addr = base.wrapping_add(displacement);
                let symbol = self.image.own_symbols().containing(addr);
                let is_guard = symbol.is_some_and(|symbol| symbol.name.starts_with(GUARD));
                Some(if is_guard { Held::GuardAddress } else { Held::Number(addr) })
            }
            (held, 0) => Some(held),
            _ => None,
        }
    }

    /// What a load from the address `form` gives.
    fn loaded(&self, form: AddressForm) -> Option<Held> {
        if form.base == arch::THREAD_BASE && Some(form.displacement) == arch::THREAD_CANARY {
            return Some(Held::Canary);
        }
        let is_got_entry =
            |addr| self.image.relocations().contains(&(addr, Relocation::Address(GUARD.into())));
        match self.sum(form)? {
            Held::GuardAddress => Some(Held::Canary),
            Held::Number(addr) if is_got_entry(addr) => Some(Held::GuardAddress),
            _ => None,
        }
    }

    /// Applies one instruction. Returns the address that it stores to, if it stores the canary.
    fn run(&mut self, operation: &Operation) -> Option<AddressForm> {
        let form = |index: u8| operation.accesses[usize::from(index)].address;
        for effect in &operation.effects {
            let value = match effect.formula {
                Formula::Constant(number) => Some(Held::Number(number)),
                Formula::Sum(form) => self.sum(form),
                Formula::Copy(from) => match from.cell {
                    Cell::General(number) => self.registers.get(&number).copied(),
                    Cell::Memory(index) => form(index).and_then(|form| self.loaded(form)),
                    _ => None,
                },
                _ => None,
            };
            match (effect.to.cell, value) {
                (Cell::Memory(index), Some(Held::Canary)) => return form(index),
                (Cell::General(number), Some(value)) => drop(self.registers.insert(number, value)),
                (Cell::General(number), None) => drop(self.registers.remove(&number)),
                _ => {}
            }
        }
        None
    }
}

/// The canary of one copy. Its hook is the instruction after the store, so that the set-up is not a hit.
fn canary(copy: &FunctionCopy) -> Option<(Call, Object)> {
    let image = &*copy.module.image;
    let code = image.elf.as_ref().filter(|elf| elf.number == arch::ELF_MACHINE)?.bytes_at(copy.entry)?;
    let mut tracker = CanaryTracker { image, registers: FxHashMap::default() };
    let (form, hook) = arch::operations(code.get(..copy.size as usize)?, Addr::new(copy.entry))
        .find_map(|operation| Some((tracker.run(&operation)?, operation.next().get())))?;
    let addr = Term::Input(Input::Register(form.base?.into())).plus(form.displacement);
    let (addr, ty) = (by_frame_address(&addr, &copy.module, hook), Type::of_number(Number::ADDRESS));
    Some((copy.call(hook), Object::at(addr, ty, SizeSource::Default)))
}

/// The canary in each of the `copies` of `function` that has one.
pub fn canaries(function: &str, copies: &[FunctionCopy]) -> Result<Vec<(Call, Object)>> {
    let found: Vec<_> = copies.iter().filter_map(canary).collect();
    if found.is_empty() {
        let error = Error::new(format!("`{function}` has no stack protector, or is inlined"));
        let hint = format!("build with -fstack-protector-all, or watch `{function}::return`");
        return Err(error.with_hint(hint));
    }
    Ok(found)
}
