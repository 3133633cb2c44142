//! The target as the later steps of the loop see it: they can look, and cannot change it.
//!
//! A [`TargetView`] has no way to release, signal or step a thread, to write memory, or to tell [`Tasks`] of an
//! event. It takes `&mut self` only because looking fills caches, and may stop a thread so that its registers can
//! be read. Such a stop is handed out later like any other, and the thread is released then.

use super::explainers::SpaceExplainer;
use super::{Accessor, Explainers, StoppedView, Unwound, data};
use crate::arch;
use crate::model::{Access, AddrRange, Comm, Context, Pid, Registers, SpaceId, Stack, Tid, Trap};
use crate::plan::Breakpoint;
use crate::target::{Inferior, Kernel, LibraryChange, Memory, Tasks, ThreadControl};
use std::rc::Rc;
use std::sync::Arc;

/// Read access to the target and to the caches that explain it.
pub struct TargetView<'a> {
    tasks: &'a mut Tasks,
    explainers: &'a mut Explainers,
}

impl std::ops::Deref for TargetView<'_> {
    type Target = Tasks;

    fn deref(&self) -> &Tasks {
        self.tasks
    }
}

impl<'a> TargetView<'a> {
    pub fn new(tasks: &'a mut Tasks, explainers: &'a mut Explainers) -> Self {
        Self { tasks, explainers }
    }

    /// The same view for a shorter time, so that it can be lent by value.
    pub fn reborrow(&mut self) -> TargetView<'_> {
        TargetView::new(self.tasks, self.explainers)
    }

    /// The view of one thread, or `None` if the thread is not held. `is_loader_hooked` says whether a watch has a
    /// hook on the dynamic loader of its process.
    pub fn into_stopped(self, tid: Tid, is_loader_hooked: bool) -> Option<StoppedView<'a>> {
        let (space, registers) = (self.space_of_thread(tid)?, self.tasks.threads().registers(tid)?);
        let Self { tasks, explainers } = self;
        Some(StoppedView { tid, registers, space, tasks, explainers, is_loader_hooked })
    }

    pub fn inferior(&mut self) -> &dyn Inferior {
        self.tasks.inferior()
    }

    pub fn threads(&mut self) -> &dyn ThreadControl {
        self.tasks.threads()
    }

    pub fn memory_and_threads(&mut self, space: SpaceId) -> (&Memory, &dyn ThreadControl) {
        let (memory, threads) = self.tasks.memory_and_threads(space);
        (memory, threads)
    }

    /// Stops the thread if it runs, and returns whether it is held.
    pub fn stop(&mut self, tid: Tid) -> bool {
        self.tasks.threads().hold(tid)
    }

    pub fn stop_and_read_registers(&mut self, tid: Tid) -> Option<Registers> {
        self.stop(tid);
        self.threads().registers(tid)
    }

    pub fn space_of(&mut self, pid: Pid) -> SpaceId {
        self.tasks.space_of(pid)
    }

    pub fn comm(&mut self, pid: Pid, tid: Tid) -> Option<Comm> {
        self.tasks.comm(pid, tid)
    }

    pub fn base_of(&mut self, context: Context) -> Option<u64> {
        self.tasks.base_of(context)
    }

    pub fn refresh_mappings(&mut self, space: SpaceId) {
        self.tasks.refresh_mappings(space);
    }

    pub fn catch_up_on_mappings(&mut self, space: SpaceId) {
        self.tasks.catch_up_on_mappings(space);
    }

    pub fn follow_loader(&mut self, space: SpaceId) -> LibraryChange {
        self.tasks.follow_loader(space)
    }

    pub fn catch_up_on_loader(&mut self, space: SpaceId) {
        self.tasks.catch_up_on_loader(space);
    }

    pub fn lose_track_of_loader(&mut self, space: SpaceId) {
        self.tasks.lose_track_of_loader(space);
    }

    pub fn explain(&mut self, space: SpaceId) -> SpaceExplainer<'_> {
        self.explainers.open(space, self.tasks.space(space))
    }

    /// Does `work` with an explainer that also knows the kernel's code, if the trap was in that.
    fn explain_trap<T>(&mut self, space: SpaceId, trap: &Trap, work: impl FnOnce(SpaceExplainer) -> T) -> T {
        let kernel: Option<Rc<Kernel>> = if trap.in_kernel { self.inferior().kernel() } else { None };
        let mut explainer = self.explain(space);
        explainer.view.kernel = kernel.as_deref();
        work(explainer)
    }

    /// The instruction behind a trap of a thread in `space`.
    pub fn accessor(&mut self, space: SpaceId, trap: &Trap, breakpoint: &Breakpoint) -> Accessor {
        if trap.held {
            self.catch_up_on_mappings(space);
        }
        self.explain_trap(space, trap, |space| space.caches.accessors.find(space.view, trap, breakpoint))
    }

    /// The named stack of a trap for `access`, which `accessor` has made.
    pub fn stack(&mut self, space: SpaceId, trap: &Trap, accessor: &Accessor, access: Access) -> Arc<Stack> {
        let mut unwound = self.unwind_trap(space, trap);
        // Where no event tells of mappings, a library may have been loaded unnoticed.
        if !self.inferior().reports_mappings() {
            let is_code = |pc| self.space(space).mappings().is_code(pc);
            if unwound.truncated || unwound.steps.first().is_some_and(|step| !is_code(step.pc)) {
                self.refresh_mappings(space);
                unwound = self.unwind_trap(space, trap);
            }
        }
        let is_at_trap = access == Access::Execute || arch::TRAPS_BEFORE_ACCESS;
        self.explain_trap(space, trap, |SpaceExplainer { caches, view, stacks }| {
            caches.namer.stack(view, stacks, trap, accessor, is_at_trap, &unwound)
        })
    }

    /// The named stack of a trap at a function's first instruction.
    pub fn stack_at_call(&mut self, space: SpaceId, trap: &Trap) -> Arc<Stack> {
        let registers = trap.registers.unwrap_or_default();
        if let Some(known) = self.explain(space).caches.unwinder.call_stacks.find(&registers, &trap.stack) {
            return known;
        }
        let (stack, unwound) =
            (self.stack(space, trap, &Accessor::default(), Access::Execute), self.unwind_trap(space, trap));
        let SpaceExplainer { caches, view, .. } = self.explain(space);
        if let Some(deciding) = caches.unwinder.deciding_words(view, &unwound) {
            caches.unwinder.call_stacks.add((&registers, &trap.stack), deciding, stack.clone());
        }
        stack
    }

    fn unwind_trap(&mut self, space: SpaceId, trap: &Trap) -> Unwound {
        let Some(registers) = trap.user_context() else { return Unwound::default() };
        let SpaceExplainer { caches, view, .. } = self.explain(space);
        caches.unwinder.unwind(view, registers, &trap.stack, trap.held)
    }

    /// The symbol at `place`, which lies in `space`, and a sentence if the store ran off an array to get there.
    pub fn describe(
        &mut self,
        space: SpaceId,
        (trap, accessor): (&Trap, &Accessor),
        (place, label): (AddrRange, &str),
    ) -> (Option<Arc<str>>, Option<String>) {
        self.explain_trap(space, trap, |SpaceExplainer { caches, view, .. }| {
            let name = || data::symbol_name(view, place.addr).map(Arc::from);
            let symbol = caches.symbols.entry(place.addr).or_insert_with(name).clone();
            (symbol, caches.overflows.note(view, trap, accessor, place, label))
        })
    }
}
