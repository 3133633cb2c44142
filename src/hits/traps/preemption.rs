//! Recognizes the second trap that Go's preemption causes on one execution.
//!
//! Go preempts a goroutine from its SIGURG handler, and later returns to it in a way that fires a breakpoint there
//! again. So the registers of a goroutine that gets the signal at a breakpoint are kept, and a later trap with the
//! same registers is taken for its return. The caller must report each signal before it is delivered.

use crate::arch;
use crate::explain::TargetView;
use crate::model::{Registers, SpaceId, Tid, Trap};
use crate::target::Tasks;
use std::collections::VecDeque;

/// A signal that preempted nothing leaves an entry that is never claimed.
const MAX_REMEMBERED: usize = 256;

/// Goroutines that may have been preempted at a breakpoint, the latest first.
#[derive(Default)]
pub struct Preemptions(VecDeque<(SpaceId, Registers)>);

impl Preemptions {
    /// Notes that a held thread is about to get `signal`.
    pub fn note_signal(&mut self, tasks: &mut TargetView, tid: Tid, signal: i32) {
        if signal == libc::SIGURG
            && let Some(space) = tasks.space_of_thread(tid)
            && let Some(registers) = tasks.threads().registers(tid).filter(arch::has_taken_breakpoint)
            && let Some(module) = tasks.space(space).mappings().code_at(registers.pc_addr())
            && module.image.runtime().moving_stack().is_some()
        {
            self.0.truncate(MAX_REMEMBERED);
            self.0.push_front((space, registers));
        }
    }

    /// Whether this trap on an instruction is a goroutine coming back to where it had already trapped.
    pub fn is_resumption(&mut self, tasks: &Tasks, space: SpaceId, trap: &Trap) -> bool {
        let Some(now) = &trap.registers else { return false };
        let same =
            self.0.iter().position(|(at, then)| (*at, then.pc, then.general) == (space, now.pc, now.general));
        // The goroutine comes back by a return, whose address is still just below the stack pointer.
        same.and_then(|index| self.0.remove(index)).is_some()
            && tasks.space(space).memory().word(arch::stack_pointer(now).wrapping_sub(8)) == Some(now.pc)
    }
}
