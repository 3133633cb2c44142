//! Handles the calls of the allocator and of objects' functions at which translated code has stopped.
//!
//! The routines in the replay log most such calls by themselves. They stop for the rest, such as a large block or a new
//! return address, and a single step passes them by. Keeping track of the blocks is left to `heap` and `objects`.

use super::heap::Heap;
use super::running::Runner;
use crate::arch::{self};
use crate::model::{Addr, Result, Trap};
use crate::replay::play::host::shadow_failure;
use crate::replay::play::world::ReplayedSpace;
use crate::sys::check_code::context;

/// The most bytes of a stack that are copied for an object's maker, where the routine cannot do that.
const MAX_STACK_AT_HOOK: u64 = 256 << 10;

impl Runner<'_> {
    /// Follows the allocator's call or return that the thread is at, if it is at one. Returns whether it was a call,
    /// whose stack the engine must read before the thread goes on.
    pub(super) fn follow_allocator(&mut self, is_return: bool) -> Result<bool> {
        let (registers, trap) = (self.registers(), self.trap(self.registers()));
        let ReplayedSpace { host, checks, .. } = &mut *self.space;
        let (Some(heap), Some(translator)) = (&mut checks.instrumentation.heap, &mut checks.translator)
        else {
            return Ok(false);
        };
        let (arena, sp) = (&mut translator.arena, arch::stack_pointer(&registers));
        if is_return && Heap::is_leaving_call(arena, &host.memory, sp) {
            let result = (self.tid, registers.get(Some(arch::RESULT_REGISTER)));
            heap.leave(result, (arena, &host.memory), &checks.channel).map_err(shadow_failure)?;
        } else if heap.function_at(registers.pc_addr()).is_some()
            && !Heap::is_in_call(arena, &host.memory, sp)
        {
            return heap
                .enter(trap, (arena, &host.memory), &checks.channel)
                .map(|()| true)
                .map_err(shadow_failure);
        }
        Ok(false)
    }

    /// Does all that the routine does at a hook for objects, if the thread is at one. If the routine `has_asked`, it
    /// will run again, and must pass over the hook.
    pub(super) fn follow_objects(&mut self, has_asked: bool) -> Result<()> {
        let (registers, stack) = (self.registers(), self.space.stack_of(&self.thread.general));
        let (sp, hook) =
            (arch::stack_pointer(&registers), self.space.checks.instrumentation.object_hook(self.pc()));
        let copied = if hook.copies_stack { stack.end().checked_offset_from(sp).unwrap_or(0) } else { 0 };
        let mut trap = Trap { held: false, ..self.trap(registers) };
        let ReplayedSpace { host, checks, .. } = &mut *self.space;
        let (Some(objects), Some(translator), true) =
            (&mut checks.instrumentation.objects, &mut checks.translator, hook.is_entry || hook.is_return)
        else {
            return Ok(());
        };
        trap.stack = host.memory.bytes(sp, copied.clamp(8, MAX_STACK_AT_HOOK) as usize);
        let header = host.memory.word(registers.addr_in(arch::ARGUMENTS[0]).wrapping_sub(8)).unwrap_or(0);
        objects.note((trap, header), hook.is_return, &checks.channel);
        objects.mark_later(registers.addr_in(arch::RESULT_REGISTER));
        translator.arena.set_word(context::HANDLED, if has_asked { sp.get() } else { 0 });
        if let Some(returns_to) = host.memory.word(sp).map(Addr::new).filter(|_| hook.awaits_result) {
            translator.arena.cache_return_address(returns_to);
            if checks.instrumentation.return_addresses.insert(returns_to) {
                checks.invalidate_at(returns_to);
            }
        }
        self.correct_marks()
    }

    pub(super) fn correct_marks(&mut self) -> Result<()> {
        let ReplayedSpace { host, checks, .. } = &mut *self.space;
        let Some((objects, translator)) =
            checks.instrumentation.objects.as_mut().zip(checks.translator.as_mut())
        else {
            return Ok(());
        };
        objects.correct_marks(&mut translator.arena, &host.memory).map_err(shadow_failure)
    }
}
