//! Follows one access through its many traps.
//!
//! A string instruction such as `rep movsb`, or a copy loop in the kernel, may trap on the same watch several
//! times. These functions tell from the registers which traps belong together, and whether more will come. The
//! caller merges them into one hit.

use super::Accessor;
use crate::arch::{self, Instruction, MemoryOperand};
use crate::model::{Access, AddrRange, Registers, Trap};

/// The operands of `instruction` that can fire a breakpoint for `access`.
pub(super) fn watched_operands(
    instruction: &Instruction,
    access: Access,
) -> impl Iterator<Item = &MemoryOperand> {
    instruction.operands.iter().filter(move |operand| operand.writes || access.reads())
}

/// The operand of a string instruction that has most recently passed over `slot`, and how many bytes it has gone on
/// since the first byte of the slot that it met. `None` for any other instruction.
pub(super) fn passing_operand(
    instruction: &Instruction,
    registers: &Registers,
    slot: AddrRange,
    access: Access,
) -> Option<(MemoryOperand, u64)> {
    let backwards = registers.flags & instruction.repeat?.backwards_flag != 0;
    let beyond = |operand: &MemoryOperand| {
        let last = operand.bytes(registers)?;
        let distance = if backwards {
            slot.end().checked_offset_from(last.addr.wrapping_add(2 * last.len + 1))
        } else {
            last.end().checked_offset_from(slot.addr + 1)
        };
        Some((*operand, distance?))
    };
    watched_operands(instruction, access).filter_map(beyond).min_by_key(|&(_, distance)| distance)
}

/// Whether a string instruction will trap again on `place`.
pub fn more_to_come(accessor: &Accessor, trap: &Trap, place: AddrRange, access: Access) -> bool {
    let inside = || {
        let (instruction, registers) = (accessor.instruction.as_ref()?, trap.registers.as_ref()?);
        let (operand, distance) = passing_operand(instruction, registers, place, access)?;
        let in_progress = registers.pc_addr() == instruction.addr
            && registers.general[usize::from(instruction.repeat?.counter)] > 0;
        Some(in_progress && operand.width > 0 && distance + 1 < place.len)
    };
    inside().unwrap_or(false)
}

/// Whether `next` is a later trap of the same string instruction, or the same copy in the kernel, as `last`.
pub fn continues(last: (&Trap, &Accessor), next: (&Trap, &Accessor)) -> bool {
    let ((last, last_accessor), (next, next_accessor)) = (last, next);
    let (Some(before), Some(after)) = (&last.registers, &next.registers) else {
        // A replay knows only what a syscall has done in all, and gives its traps on several slots one time.
        return last.replayed_access.is_some() && (last.tid, last.time_ns) == (next.tid, next.time_ns);
    };
    let is_same_syscall = last.user_registers == next.user_registers
        && last.kernel_stack.get(1..) == next.kernel_stack.get(1..);
    match (&last_accessor.instruction, &next_accessor.instruction) {
        _ if last.tid != next.tid || last.in_kernel != next.in_kernel => false,
        // One step of the instruction has hit two slots.
        _ if before == after && last.breakpoint != next.breakpoint => true,
        (Some(first), Some(second)) if first.addr == second.addr && first.repeat.is_some() => {
            let remaining = |registers: &Registers| {
                first.repeat.map(|repeat| registers.general[usize::from(repeat.counter)])
            };
            remaining(after) < remaining(before)
                && (!last.in_kernel || is_same_syscall && arch::continues_copy(before, after))
        }
        _ => last.in_kernel && is_same_syscall && arch::continues_copy(before, after),
    }
}
