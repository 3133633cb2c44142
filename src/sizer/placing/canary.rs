//! `f::canary`: the word that the stack protector keeps in each call of a function.

use super::Object;
use super::function_copy::FunctionCopy;
use super::located::by_frame_address;
use crate::arch::{self, AddressForm, Cell, Formula, Operation};
use crate::model::{Addr, Call, Error, Input, Number, Result, SizeSource, Term, Type};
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

/// Follows the canary from where it is kept to where it is stored. Addresses are link-time addresses.
struct Tracker<'a> {
    image: &'a Image,
    registers: FxHashMap<u8, Held>,
}

impl Tracker<'_> {
    fn sum(&self, form: AddressForm) -> Option<Held> {
        let base = form.base.map_or(Some(Held::Number(0)), |base| self.registers.get(&base).copied());
        match (base.filter(|_| form.index.is_none())?, form.displacement) {
            (Held::Number(base), displacement) => {
                let addr = base.wrapping_add(displacement);
                let is_guard =
                    self.image.own_symbols().containing(addr).is_some_and(|it| it.name.starts_with(GUARD));
                Some(if is_guard { Held::GuardAddress } else { Held::Number(addr) })
            }
            (held, displacement) => Some(held).filter(|_| displacement == 0),
        }
    }

    fn loaded(&self, form: AddressForm) -> Option<Held> {
        if form.base == arch::THREAD_BASE && Some(form.displacement) == arch::THREAD_CANARY {
            return Some(Held::Canary);
        }
        let leads_to_guard = |addr, (at, relocation): &(u64, Relocation)| {
            *at == addr && matches!(relocation, Relocation::Address(name) if name == GUARD)
        };
        match self.sum(form)? {
            Held::GuardAddress => Some(Held::Canary),
            Held::Number(addr) => self
                .image
                .relocations()
                .iter()
                .any(|it| leads_to_guard(addr, it))
                .then_some(Held::GuardAddress),
            Held::Canary => None,
        }
    }

    /// Gives where the canary goes, if `operation` stores it.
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

/// The place is watched from the instruction after its set-up on.
fn canary(copy: &FunctionCopy) -> Option<(Call, Object)> {
    let image = &*copy.module.image;
    let code = image.elf.as_ref().filter(|elf| elf.number == arch::ELF_MACHINE)?.bytes_at(copy.entry)?;
    let mut tracker = Tracker { image, registers: FxHashMap::default() };
    let (form, hook) = arch::operations(code.get(..copy.size as usize)?, Addr::new(copy.entry))
        .find_map(|operation| Some((tracker.run(&operation)?, operation.next().get())))?;
    let addr = Term::Input(Input::Register(form.base?.into())).plus(form.displacement);
    let (addr, ty) = (by_frame_address(&addr, &copy.module, hook), Type::of_number(Number::ADDRESS));
    Some((copy.call(hook, false), Object::at(addr, ty, SizeSource::Default)))
}

pub(super) fn canaries(function: &str, copies: &[FunctionCopy]) -> Result<Vec<(Call, Object)>> {
    let found: Vec<_> = copies.iter().filter_map(canary).collect();
    if found.is_empty() {
        let error = Error::new(format!("`{function}` has no stack protector, or is inlined"));
        return Err(
            error.with_hint(format!("build with -fstack-protector-all, or watch `{function}::return`"))
        );
    }
    Ok(found)
}
