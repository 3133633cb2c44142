//! Which instruction made the access.

use super::{Explainer, View};
use crate::arch::{self, Instruction, MemoryOperand};
use crate::model::{Access, RawHit, Registers, Slot};
use crate::plan::Trap;
use crate::target::Words;
use std::rc::Rc;

/// Longer functions are decoded from a nearer point, not from their start.
const MAX_DECODED: u64 = 1 << 20;
const LOOK_BACK: u64 = 96;
const LOOK_AHEAD: u64 = 16;

#[derive(Clone, Default)]
pub struct Accessor {
    pub instruction: Option<Rc<Instruction>>,
    /// It is a call, and the trap's registers are those of its callee.
    pub is_call: bool,
    /// Without an instruction: the bytes that the one before the trap accessed instead.
    pub elsewhere: Option<Slot>,
}

impl Accessor {
    pub fn is_exclusive(&self) -> bool {
        self.instruction.as_ref().is_some_and(|instruction| instruction.exclusive)
    }
}

/// Code around `pc`: the bytes, their address, and whether an instruction starts there.
fn code_around(view: View, pc: u64) -> Option<(Vec<u8>, u64, bool)> {
    let kernel = view.kernel.filter(|_| arch::is_kernel_address(pc));
    let module = match kernel {
        Some(kernel) => kernel.holding(pc, false),
        None => view.mappings.code_at(pc).cloned(),
    };
    let function = module.as_ref().and_then(|module| {
        let by_unwind_table = module.image.unwind_row(module.linked(pc)).map(|row| row.function.addr);
        Some(by_unwind_table.or_else(|| Some(module.symbol_at(pc)?.addr))?.wrapping_add(module.bias))
    });
    let function =
        function.filter(|&start| pc.wrapping_sub(start) <= MAX_DECODED && !arch::TRAPS_BEFORE_ACCESS);
    let read = |start: u64| {
        let len = pc - start + LOOK_AHEAD;
        // The file is better than memory: it outlives the process, and has no debugger's breakpoints in it.
        let stored =
            module.as_ref().and_then(|module| module.image.elf.as_ref()?.bytes_at(module.linked(start)));
        let memory = kernel.map_or(view.memory, |kernel| &kernel.memory);
        let bytes = stored.map(|bytes| bytes[..bytes.len().min(len as usize)].to_vec());
        let live = |len| memory.vector(Slot { addr: start, len });
        Some((bytes.or_else(|| live(len)).or_else(|| live(len - LOOK_AHEAD))?, start, function.is_some()))
    };
    read(function.unwrap_or(pc.saturating_sub(LOOK_BACK))).or_else(|| read(pc & !0xfff))
}

/// The operand of a string instruction that has most lately passed over `slot`, and how far beyond it is.
pub(super) fn passing_operand(
    instruction: &Instruction,
    registers: &Registers,
    slot: Slot,
    access: Access,
) -> Option<(MemoryOperand, u64)> {
    let backwards = registers.flags & instruction.repeat?.backwards_flag != 0;
    let beyond = |operand: &MemoryOperand| {
        let last = operand.bytes(registers)?;
        let distance = match backwards {
            true => slot.end().checked_sub(last.addr.wrapping_add(2 * last.len + 1)),
            false => last.end().checked_sub(slot.addr + 1),
        };
        Some((*operand, distance?))
    };
    instruction
        .operands
        .iter()
        .filter(|operand| operand.writes || access.reads())
        .filter_map(beyond)
        .min_by_key(|&(_, distance)| distance)
}

/// Whether a string instruction will trap again on `place`.
pub fn more_to_come(accessor: &Accessor, raw: &RawHit, place: Slot, access: Access) -> bool {
    let inside = || {
        let (instruction, registers) = (accessor.instruction.as_ref()?, raw.registers.as_ref()?);
        let (operand, distance) = passing_operand(instruction, registers, place, access)?;
        let in_progress = registers.pc == instruction.addr
            && registers.general[usize::from(instruction.repeat?.counter)] > 0;
        Some(in_progress && operand.width > 0 && distance + 1 < place.len)
    };
    inside().unwrap_or(false)
}

/// Whether `next` is a later trap of the string instruction, or of the kernel's copy, that gave `last`.
pub fn continues(last: (&RawHit, &Accessor), next: (&RawHit, &Accessor)) -> bool {
    let ((last, last_accessor), (next, next_accessor)) = (last, next);
    let (Some(before), Some(after)) = (&last.registers, &next.registers) else { return false };
    let same_call = last.user_registers == next.user_registers
        && last.kernel_stack.get(1..) == next.kernel_stack.get(1..);
    match (&last_accessor.instruction, &next_accessor.instruction) {
        _ if last.tid != next.tid || last.in_kernel != next.in_kernel => false,
        _ if before == after && last.trap != next.trap => true,
        (Some(first), Some(second)) if first.addr == second.addr && first.repeat.is_some() => {
            let left = |registers: &Registers| {
                first.repeat.map(|repeat| registers.general[usize::from(repeat.counter)])
            };
            left(after) < left(before)
                && (!last.in_kernel || same_call && arch::continues_copy(before, after))
        }
        _ => last.in_kernel && same_call && arch::continues_copy(before, after),
    }
}

impl Explainer {
    pub fn accessor(&mut self, view: View, raw: &RawHit, trap: &Trap) -> Accessor {
        let Some(pc) = raw.registers.map(|registers| registers.pc).or(raw.kernel_stack.first().copied())
        else {
            return Accessor::default();
        };
        let executes = trap.access == Access::Execute;
        let decode = || {
            let Some((code, start, aligned)) = code_around(view, pc) else { return Vec::new() };
            let found = if executes {
                arch::instruction_at(&code, start, pc).into_iter().collect()
            } else {
                arch::accessor(&code, start, aligned, pc)
            };
            found.into_iter().map(Rc::new).collect()
        };
        let candidates = self.instructions.entry(if executes { !pc } else { pc }).or_insert_with(decode);
        let Some(registers) = raw.registers.as_ref().filter(|_| !executes) else {
            return Accessor { instruction: candidates.last().cloned(), ..Accessor::default() };
        };
        // How sure it is that an instruction touched the slot; `None` if it cannot have.
        let likelihood =
            |instruction: &Instruction| match passing_operand(instruction, registers, trap.slot, trap.access)
            {
                Some((_, distance)) => Some(if distance < 4096 { 2 } else { 0 }),
                None if instruction.repeat.is_some() => None,
                None => (instruction.operands.iter().filter(|operand| operand.writes || trap.access.reads()))
                    .filter_map(|operand| {
                        operand
                            .bytes(registers)
                            .map_or(Some(1), |bytes| bytes.overlaps(trap.slot).then_some(3))
                    })
                    .max(),
            };
        let best = candidates
            .iter()
            .filter_map(|candidate| Some((likelihood(candidate)?, candidate)))
            .max_by_key(|&(sure, _)| sure);
        let best = best
            .map(|(_, instruction)| instruction)
            .or(candidates.first().filter(|_| arch::TRAPS_BEFORE_ACCESS));
        if let Some(instruction) = best {
            return Accessor { instruction: Some(instruction.clone()), ..Accessor::default() };
        }
        let elsewhere = candidates.last().and_then(|before| before.operands.last()?.bytes(registers));
        let on_stack = || {
            Words(&raw.stack)
                .next()
                .or_else(|| view.memory.word(arch::stack_pointer(registers)).filter(|_| raw.held))
        };
        let Some(returns_to) =
            on_stack().filter(|&addr| !raw.in_kernel && view.mappings.is_code(addr.wrapping_sub(1)))
        else {
            return Accessor { elsewhere, ..Accessor::default() };
        };
        let call = self.calls.entry(returns_to).or_insert_with(|| {
            let (code, start, _) = code_around(view, returns_to - 1)?;
            arch::first_call_of(&code, start, returns_to).map(Rc::new)
        });
        let instruction = call.clone().filter(|call| likelihood(call).is_some());
        Accessor { is_call: instruction.is_some(), instruction, elsewhere }
    }
}
