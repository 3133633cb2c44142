//! One thread at a stop: its registers, memory, mappings and frames.
//!
//! A [`StoppedView`] knows nothing of watches or of run control. It reads through the [`Inferior`] trait alone, so
//! whatever implements that can give one: a live process, a replay or a core file. It stays valid because it
//! borrows the target, which cannot be resumed meanwhile.
//!
//! [`Inferior`]: crate::target::Inferior

use super::explainers::SpaceExplainer;
use super::{Explainers, FrameStep, LiveFrame, Unwound};
use crate::model::{Addr, Pid, Registers, SpaceId, Stack, Tid, VectorRegisters};
use crate::target::{AddressSpace, Program, Tasks};
use std::sync::Arc;

/// A held thread, with the address space that it runs in.
pub struct StoppedView<'a> {
    pub(super) tid: Tid,
    pub(super) registers: Registers,
    pub(super) space: SpaceId,
    pub(super) tasks: &'a mut Tasks,
    pub(super) explainers: &'a mut Explainers,
    /// True if a watch has a hook on the dynamic loader. Only that hook may then read the list of libraries, so that
    /// it misses no change.
    pub(super) is_loader_hooked: bool,
}

impl StoppedView<'_> {
    /// Borrows the view again, for a caller that takes it by value.
    pub fn reborrow(&mut self) -> StoppedView<'_> {
        StoppedView { tasks: self.tasks, explainers: self.explainers, ..*self }
    }

    /// The processes and threads of the whole target.
    pub fn tasks(&self) -> &Tasks {
        self.tasks
    }

    /// The names of the thread's program, and of the libraries that it has loaded by now.
    pub fn program(&mut self) -> Program {
        if !self.is_loader_hooked {
            self.tasks.catch_up_on_loader(self.space);
        }
        self.space().program()
    }

    pub fn tid(&self) -> Tid {
        self.tid
    }

    pub fn pid(&self) -> Pid {
        self.tasks.thread_info(self.tid).map_or(Pid(self.tid.0), |thread| thread.pid)
    }

    pub fn registers(&self) -> Registers {
        self.registers
    }

    pub fn vectors(&mut self) -> Option<VectorRegisters> {
        self.tasks.threads().vectors(self.tid)
    }

    pub fn thread_pointer(&mut self) -> Option<u64> {
        self.tasks.threads().thread_pointer(self.tid)
    }

    pub fn space_id(&self) -> SpaceId {
        self.space
    }

    /// The thread's memory and mappings.
    pub fn space(&self) -> &AddressSpace {
        self.tasks.space(self.space)
    }

    /// Whether `addr` lies on this thread's stack, in use or not.
    pub fn stack_holds(&self, addr: Addr) -> bool {
        let top = |tid| self.tasks.thread_info(tid).map(|thread| thread.stack_top).filter(|&top| top >= addr);
        self.tasks.threads_of(self.space).into_iter().filter_map(top).min() == top(self.tid)
    }

    pub fn explain(&mut self) -> SpaceExplainer<'_> {
        self.explainers.open(self.space, self.tasks.space(self.space))
    }

    /// The frames from the one that has these registers outwards, and whether the outer ones could not be found.
    pub fn frames(&mut self, registers: &Registers) -> (Vec<LiveFrame>, bool) {
        self.tasks.catch_up_on_mappings(self.space);
        self.explain().live_frames(registers)
    }

    /// Gives each step its function, file and line.
    pub fn name_steps(&mut self, steps: impl IntoIterator<Item = FrameStep>, truncated: bool) -> Arc<Stack> {
        self.explain().name_steps(&Unwound { steps: steps.into_iter().collect(), truncated })
    }

    pub fn backtrace(&mut self) -> Arc<Stack> {
        self.tasks.catch_up_on_mappings(self.space);
        let registers = self.registers;
        self.explain().backtrace(&registers)
    }
}
