//! Pairs a function call with its return, where a debug register at the return address must tell of that.
//!
//! Each thread has a stack of *open calls*, which have been entered and have not returned. No return address is
//! rewritten. A call that was left by `longjmp` or an exception is dropped once the stack has shrunk past it, and
//! is a gap if its return may have been missed.

use super::{Effects, TriggerView};
use crate::arch;
use crate::model::{Addr, Context, GapKind, HookRole, Lifecycle, Registers, Remark, SpaceId, Tid, WatchId};
use crate::watch::TableChange;
use crate::watch::population::{Life, OpenCall, PopulationChange};

/// A heuristic: a frame that lies further away than this is on another stack.
const MAX_STACK: u64 = 8 << 20;

/// One thread's open calls for one watch.
pub(super) struct OpenCalls<'a> {
    space: SpaceId,
    watch: WatchId,
    tid: Tid,
    lifecycle: &'a Lifecycle,
    calls: &'a [OpenCall],
    made: u64,
}

impl<'a> OpenCalls<'a> {
    pub fn of(
        view: &TriggerView<'a>,
        (space, watch): (SpaceId, WatchId),
        tid: Tid,
        lifecycle: &'a Lifecycle,
    ) -> Self {
        let population = view.table.population(space, watch);
        let (calls, made) = population
            .map(|population| (population.calls_of(tid), population.census().made))
            .unwrap_or_default();
        Self { space, watch, tid, lifecycle, calls, made }
    }

    fn role(&self, function: usize) -> HookRole {
        self.lifecycle.hooked[function].role
    }

    /// Opens a call of `function`, whose first instruction the thread is at. `suspended` is kept with the call.
    pub fn entered(
        &self,
        view: &TriggerView,
        function: usize,
        registers: &Registers,
        suspended: Vec<Life>,
    ) -> Effects {
        let (sp, memory) = (arch::stack_pointer(registers), view.target.space(self.space).memory());
        let in_register = arch::LINK_REGISTER.map(|link| registers.general[usize::from(link)]);
        let Some(returns_to) = in_register.or_else(|| memory.word(sp)) else { return Effects::default() };
        let (returns_to, frame) = (Addr::new(arch::code_address(returns_to)), sp + arch::CALL_PUSHES);
        let (at_entry, suspended) = ((*registers).into(), suspended.into());
        let call = OpenCall { function, at_entry, returns_to, frame, made: self.made, suspended };
        // After a tail call, one return is that of two functions.
        let goes_on =
            |old: &OpenCall| old.returns_to == returns_to && self.role(old.function) != self.role(function);
        self.unwind_to(view, frame, goes_on, Some(call))
    }

    /// Handles a hook at a return address of `function`. Returns the call, if the thread has just returned from it.
    pub fn arrived(
        &self,
        view: &TriggerView,
        function: usize,
        now: &Registers,
    ) -> (Option<&'a OpenCall>, Effects) {
        let (sp, memory) = (arch::stack_pointer(now), view.target.space(self.space).memory());
        let is_meant = |call: &OpenCall| (call.function, call.returns_to) == (function, now.pc_addr());
        // The same place is also reached by a jump, after a call that never returned.
        let has_returned = |call: &&OpenCall| {
            let is_kept = |&register: &u8| {
                register == arch::STACK_POINTER || call.at_entry.addr_in(register) == now.addr_in(register)
            };
            arch::PRESERVED.iter().all(is_kept)
                && (arch::CALL_PUSHES == 0 || memory.word(sp - arch::CALL_PUSHES) == Some(now.pc))
        };
        let mut ended = self.calls.iter().rev().take_while(|call| call.frame <= sp);
        let call = ended.find(|call| call.frame == sp && is_meant(call)).filter(has_returned);
        (call, self.unwind_to(view, sp, |other| !is_meant(other) && other.returns_to == now.pc_addr(), None))
    }

    /// Opens a call in the kernel, where every call returns, and a kretprobe tells of that.
    pub fn push(&self, function: usize, registers: &Registers) -> Effects {
        let (at_entry, made) = ((*registers).into(), self.made);
        let (returns_to, frame) = (Addr::NULL, Addr::NULL);
        let call = OpenCall { function, at_entry, returns_to, frame, made, suspended: [].into() };
        vec![self.change(self.calls.len(), vec![call])].into()
    }

    /// Closes the innermost call in the kernel, and returns it.
    pub fn pop(&self) -> (Option<&'a OpenCall>, Effects) {
        let change = self.calls.len().checked_sub(1).map(|keep| self.change(keep, Vec::new()));
        (self.calls.last(), Vec::from_iter(change).into())
    }

    fn change(&self, keep: usize, then: Vec<OpenCall>) -> TableChange {
        let change = PopulationChange::Calls { tid: self.tid, keep, then };
        TableChange::Population { space: self.space, watch: self.watch, change }
    }

    /// Drops the calls whose frames lie below `frame`, and those at it that do not go on. Then opens `new`.
    fn unwind_to(
        &self,
        view: &TriggerView,
        frame: Addr,
        goes_on: impl Fn(&OpenCall) -> bool,
        new: Option<OpenCall>,
    ) -> Effects {
        let Self { watch, calls, .. } = *self;
        let keep = calls.partition_point(|call| call.frame > frame);
        let (kept, dropped): (Vec<_>, Vec<_>) =
            calls[keep..].iter().partition(|call| call.frame == frame && goes_on(call));
        let mut effects = Effects::default();
        if self.may_have_returned_unseen(view, &dropped, frame) {
            let cause = format!(
                "A call of `{}` may have returned unseen, as an inner one was left by longjmp, an exception \
                 or a change of stack",
                self.lifecycle.function
            );
            effects.remarks.push(Remark::gap(Some(watch), GapKind::Call, cause));
        }
        effects.changes.push(self.change(keep, kept.into_iter().cloned().chain(new).collect()));
        effects
    }

    /// Whether one of the `dropped` calls may really have returned: it was on another stack, or its return address
    /// had no slot.
    fn may_have_returned_unseen(&self, view: &TriggerView, dropped: &[&OpenCall], frame: Addr) -> bool {
        let Some(innermost) = dropped.last() else { return false };
        let mut outer = dropped.iter().filter(|call| call.returns_to != innermost.returns_to).peekable();
        let plan = || view.planner.plan(&view.demand(self.space, Some(Context::Thread(self.tid))));
        let armed = if outer.peek().is_some() { plan().assignments } else { Vec::new() };
        frame - innermost.frame > MAX_STACK
            || outer.any(|call| {
                !armed.iter().any(|assignment| assignment.breakpoint.slot.addr == call.returns_to)
            })
    }
}
