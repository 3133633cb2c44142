//! Traces a pointer backwards along a path, to tell which variables it was derived from, and how it was indexed.
//!
//! A variable that only holds the same address does not count, since it may be a stale pointer to a block that has
//! a new owner, and its type then says nothing about the bytes. Only copies and pointer arithmetic are followed
//! here; `slice` answers the wider question of which loads a value came from.

use super::{CodePath, Execution, PathStep, is_in_frame};
use crate::arch::{self, AddressForm, Cell, Formula, Lane};
use crate::model::Addr;
use std::rc::Rc;

/// One place where a pointer has been. Two pointers that share a stage are derived from the same value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerStage {
    /// The step with this index has put the pointer into the register.
    Made { step: usize, register: u8 },
    /// The pointer was loaded from this address.
    Loaded(Addr),
    /// This register held the pointer when the path began.
    Initial(u8),
}

/// The stages of the pointer that step `index` finds in `register`, newest first.
pub fn lineage(path: &CodePath, mut index: usize, mut register: u8) -> Vec<PointerStage> {
    let mut stages = Vec::new();
    loop {
        let mut older = path.steps().iter().enumerate().skip(index + 1);
        let Some((at, maker)) = older.find(|(_, step)| step.changes(register)) else {
            stages.push(PointerStage::Initial(register));
            return stages;
        };
        stages.push(PointerStage::Made { step: at, register });
        let effect = maker.operation.effects.iter().find(|effect| effect.to == Lane::general(register));
        let source = match effect.map(|effect| &effect.formula) {
            _ if maker.is_opaque() => None,
            Some(&Formula::Copy(Lane { cell: Cell::General(from), .. })) => Some((at, from)),
            Some(&Formula::Sum(form)) => pointer_in(path, at, form).map(|from| (at, from)),
            Some(&Formula::Copy(Lane { cell: Cell::Memory(access), .. })) => {
                stages.extend(maker.access(access).map(|bytes| PointerStage::Loaded(bytes.addr)));
                spilled_from(path, at, access)
            }
            _ => None,
        };
        match source {
            Some(source) => (index, register) = source,
            None => return stages,
        }
    }
}

/// The register of a sum that holds the pointer. That is the base, unless the index is unscaled; then, as a
/// heuristic, it is the one with the larger value.
fn pointer_in(path: &CodePath, index: usize, form: AddressForm) -> Option<u8> {
    let (base, before) = (form.base?, &path.steps()[index].before);
    match form.index {
        Some(other) if form.shift == 0 => {
            Some(if before.get(other)? as i64 > before.get(base)? as i64 { other } else { base })
        }
        _ => Some(base),
    }
}

/// For a load from the function's own frame: the step that spilled the word there, and the register that it
/// spilled.
fn spilled_from(path: &CodePath, load: usize, access: u8) -> Option<(usize, u8)> {
    let loader = &path.steps()[load];
    if !is_in_frame(loader, access) {
        return None;
    }
    let slot = loader.access(access)?;
    for (index, step) in path.steps().iter().enumerate().skip(load + 1) {
        let Some((store, _)) = step.stores().find(|(_, bytes)| *bytes == Some(slot)) else { continue };
        let effect = step.effects_on(Cell::Memory(store)).next()?;
        let Formula::Copy(Lane { cell: Cell::General(from), .. }) = effect.formula else { return None };
        return Some((index, from));
    }
    None
}

/// The index of the step that made the call, still in progress, whose return address is `pc`.
pub fn call_returning_to(path: &CodePath, pc: Addr) -> Option<usize> {
    path.steps().iter().position(|step| {
        let is_call = matches!(step.operation.control, arch::Control::Call(_));
        is_call && step.execution != Execution::Skipped && step.operation.next() == pc
    })
}

/// The address of a store, split into a start and an index that is not 0.
pub struct Indexing {
    pub start: Addr,
    /// The index was multiplied, as an array's index is and a byte offset is not.
    pub is_scaled: bool,
    /// The step and the register of the pointer that the index was added to, unless that is a constant.
    pub pointer: Option<(usize, u8)>,
}

/// How the address of the newest step's store was indexed, if it was. `access` is the index of that store among the
/// step's accesses. The address is followed back through copies and sums until one of them adds an index.
pub fn indexing(path: &CodePath, access: u8) -> Option<Indexing> {
    let steps = path.steps();
    let last_effect_on = |from: usize, number: u8| {
        let cell = Cell::General(number);
        let mut older = steps.iter().enumerate().skip(from + 1);
        let (index, step) = older.find(|(_, step)| step.operation.changes(cell) || step.is_opaque())?;
        if step.is_opaque() { None } else { Some((index, step.effects_on(cell).next()?)) }
    };
    let sum_in = |from: usize, number: u8| {
        let (index, effect) =
            last_effect_on(from, number).filter(|(_, effect)| effect.to == Lane::general(number))?;
        match effect.formula {
            Formula::Sum(form) => Some((index, form)),
            Formula::Copy(Lane { cell: Cell::General(from), .. }) => {
                Some((index, AddressForm { base: Some(from), ..Default::default() }))
            }
            Formula::Copy(Lane { cell: Cell::Memory(access), .. }) => {
                let (spill, from) = spilled_from(path, index, access)?;
                Some((spill, AddressForm { base: Some(from), ..Default::default() }))
            }
            _ => None,
        }
    };
    let (mut at, mut form, mut added) = (0, steps[0].operation.accesses[usize::from(access)].address?, 0u64);
    loop {
        added = added.wrapping_add(form.displacement);
        let value = |register: Option<u8>| register.map_or(Some(0), |number| steps[at].before.get(number));
        let (base, index) = (value(form.base)?, value(form.index)?);
        // A heuristic: of two unscaled registers, the larger is the pointer. A lone register is an index if the
        // displacement is larger, and so is the array's address.
        let (pointer, index_value, index_register) = match form.index {
            Some(other) if form.shift == 0 && index as i64 > base as i64 => (Some(other), base, form.base?),
            Some(other) => (form.base, index, other),
            None if base < form.displacement && (form.displacement as i64) > 0 => (None, base, form.base?),
            None => {
                (at, form) = sum_in(at, form.base?)?;
                continue;
            }
        };
        // An offset that is too large for the instruction is put into a register, and is no index. A constant
        // that a caller has passed is one.
        let is_own_constant = last_effect_on(at, index_register).is_some_and(|(made, effect)| {
            let is_call = |step: &Rc<PathStep>| matches!(step.operation.control, arch::Control::Call(_));
            matches!(effect.formula, Formula::Constant(_)) && !steps[at..made].iter().any(is_call)
        });
        if is_own_constant {
            return None;
        }
        let index_sum = sum_in(at, index_register).map(|(_, sum)| sum);
        // Without optimization, gcc adds a member's offset to the index.
        let folded = match index_sum {
            Some(AddressForm { base: Some(_), index: None, displacement, .. }) if form.shift > 0 => {
                displacement
            }
            _ => 0,
        };
        if index_value == folded {
            return None;
        }
        return Some(Indexing {
            start: Addr::new(value(pointer)?.wrapping_add(added).wrapping_add(folded << form.shift)),
            is_scaled: form.shift > 0 || index_sum.is_some_and(|sum| sum.base.is_none() && sum.shift > 0),
            pointer: pointer.map(|register| (at, register)),
        });
    }
}
