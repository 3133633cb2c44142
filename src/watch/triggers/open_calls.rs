//! Pairs a call with its return, where a debug register at the return address must tell of that.
//! A call that was left by `longjmp` or an exception is dropped once the stack has shrunk past it.

use super::{Effects, Scene};
use crate::arch;
use crate::model::{Addr, Context, Duty, GapKind, Lifecycle, Registers, Remark, SpaceId, Tid, WatchId};
use crate::watch::population::{Life, OpenCall, PopulationChange};
use crate::watch::{Change, demand};

/// A frame that lies further away is on another stack.
const MAX_STACK: u64 = 8 << 20;

/// One thread's calls for one watch.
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
        scene: &Scene<'a, '_>,
        (space, watch): (SpaceId, WatchId),
        tid: Tid,
        lifecycle: &'a Lifecycle,
    ) -> Self {
        let population = scene.table.population(space, watch);
        let (calls, made) = population.map(|it| (it.calls_of(tid), it.census().made)).unwrap_or_default();
        Self { space, watch, tid, lifecycle, calls, made }
    }

    fn duty(&self, function: usize) -> Duty {
        self.lifecycle.hooked[function].duty
    }

    /// The thread is at the first instruction of `function`. `suspended` is kept with the call.
    pub fn entered(
        &self,
        scene: &Scene,
        function: usize,
        registers: &Registers,
        suspended: Vec<Life>,
    ) -> Effects {
        let (sp, memory) = (arch::stack_pointer(registers), scene.around.target.space(self.space).memory());
        let in_register = arch::LINK_REGISTER.map(|link| registers.general[usize::from(link)]);
        let Some(returns_to) = in_register.or_else(|| memory.word(sp)) else { return Effects::default() };
        let (returns_to, frame) = (Addr::new(arch::code_address(returns_to)), sp + arch::CALL_PUSHES);
        let call = OpenCall {
            function,
            at_entry: (*registers).into(),
            returns_to,
            frame,
            made: self.made,
            suspended: suspended.into(),
        };
        // After a tail call, one return is that of two functions.
        let goes_on =
            |old: &OpenCall| old.returns_to == returns_to && self.duty(old.function) != self.duty(function);
        self.unwind_to(scene, frame, goes_on, Some(call))
    }

    /// The thread is where some call of `function` returns to. Gives that call, if it has just returned.
    pub fn arrived(
        &self,
        scene: &Scene,
        function: usize,
        now: &Registers,
    ) -> (Option<&'a OpenCall>, Effects) {
        let (sp, memory) = (arch::stack_pointer(now), scene.around.target.space(self.space).memory());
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
        (call, self.unwind_to(scene, sp, |other| !is_meant(other) && other.returns_to == now.pc_addr(), None))
    }

    /// For the kernel, where every call returns, and a kretprobe tells of that.
    pub fn push(&self, function: usize, registers: &Registers) -> Effects {
        let (at_entry, made) = ((*registers).into(), self.made);
        let call = OpenCall {
            function,
            at_entry,
            returns_to: Addr::NULL,
            frame: Addr::NULL,
            made,
            suspended: [].into(),
        };
        vec![self.change(self.calls.len(), vec![call])].into()
    }

    pub fn pop(&self) -> (Option<&'a OpenCall>, Effects) {
        let change = self.calls.len().checked_sub(1).map(|keep| self.change(keep, Vec::new()));
        (self.calls.last(), Vec::from_iter(change).into())
    }

    fn change(&self, keep: usize, then: Vec<OpenCall>) -> Change {
        let change = PopulationChange::Calls { tid: self.tid, keep, then };
        Change::Population { space: self.space, watch: self.watch, change }
    }

    /// Drops the calls below `frame`, and those at it that do not go on.
    fn unwind_to(
        &self,
        scene: &Scene,
        frame: Addr,
        goes_on: impl Fn(&OpenCall) -> bool,
        new: Option<OpenCall>,
    ) -> Effects {
        let Self { watch, calls, .. } = *self;
        let keep = calls.partition_point(|call| call.frame > frame);
        let (kept, dropped): (Vec<_>, Vec<_>) =
            calls[keep..].iter().partition(|it| it.frame == frame && goes_on(it));
        let mut effects = Effects::default();
        if self.may_have_returned_unseen(scene, &dropped, frame) {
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

    fn may_have_returned_unseen(&self, scene: &Scene, dropped: &[&OpenCall], frame: Addr) -> bool {
        let Some(innermost) = dropped.last() else { return false };
        let mut outer = dropped.iter().filter(|call| call.returns_to != innermost.returns_to).peekable();
        let armed = outer.peek().map(|_| {
            let (planner, context) = (scene.around.planner, Some(Context::Thread(self.tid)));
            planner.plan(&demand(scene.table, self.space, context, false, planner)).assignments
        });
        frame - innermost.frame > MAX_STACK
            || outer.any(|call| !armed.iter().flatten().any(|it| it.breakpoint.slot.addr == call.returns_to))
    }
}
