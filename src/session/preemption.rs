//! Go preempts a goroutine from a signal handler, and later returns to it in a way that fires a
//! breakpoint there a second time. That trap is no second execution.

use super::engine::Engine;
use super::space::SpaceId;
use crate::arch;
use crate::model::Trap;
use crate::target::thread;

/// A signal that preempted nothing leaves an entry that is never claimed.
const MAX_REMEMBERED: usize = 256;

impl Engine {
    /// A thread is about to get `signal`.
    pub fn note_preemption(&mut self, id: SpaceId, tid: i32, signal: i32) {
        let space = self.space_mut(id);
        if signal == libc::SIGURG
            && let Some(registers) = thread::registers(tid).filter(arch::has_taken_breakpoint)
            && space.mappings.code_at(registers.pc).is_some_and(|module| module.image.is_go())
        {
            space.preempted.truncate(MAX_REMEMBERED);
            space.preempted.push_front(registers);
        }
    }

    /// Whether this hit of a breakpoint is a goroutine coming back to where it had already hit.
    pub fn is_resumption(&mut self, id: SpaceId, raw: &Trap) -> bool {
        let (space, Some(now)) = (self.space_mut(id), &raw.registers) else { return false };
        let same = space.preempted.iter().position(|then| (then.pc, then.general) == (now.pc, now.general));
        // It comes back by a return, whose address is still just below the stack pointer.
        same.and_then(|index| space.preempted.remove(index)).is_some()
            && space.memory.word(arch::stack_pointer(now).wrapping_sub(8)) == Some(now.pc)
    }
}
