//! One thread while it is held: its frames, its names and its memory.

use super::engine::Engine;
use super::inspect::{self, Inspection};
use crate::explain::{LiveFrame, Step, Unwound};
use crate::model::{Addr, Registers, SpaceId, Stack, Tid};
use crate::target::AddressSpace;
use std::sync::Arc;

pub struct HeldThread<'a> {
    engine: &'a mut Engine,
    tid: Tid,
    space: SpaceId,
    registers: Registers,
}

impl<'a> HeldThread<'a> {
    pub(super) fn new(engine: &'a mut Engine, tid: Tid) -> Option<Self> {
        let (space, registers) = (engine.tasks.space_of_thread(tid)?, engine.tasks.threads().registers(tid)?);
        Some(Self { engine, tid, space, registers })
    }

    pub fn tid(&self) -> Tid {
        self.tid
    }

    pub fn registers(&self) -> Registers {
        self.registers
    }

    pub fn thread_pointer(&mut self) -> Option<u64> {
        self.engine.tasks.threads().thread_pointer(self.tid)
    }

    pub fn space(&self) -> &AddressSpace {
        self.engine.tasks.space(self.space)
    }

    /// Whether `addr` lies on its stack, in use or not.
    pub fn stack_holds(&self, addr: Addr) -> bool {
        let tasks = &self.engine.tasks;
        let top = |tid| tasks.thread_info(tid).map(|it| it.stack_top).filter(|&top| top >= addr);
        tasks.threads_of(self.space).into_iter().filter_map(top).min() == top(self.tid)
    }

    /// The canonical frame address of the function that has these registers.
    pub fn frame_address(&mut self, registers: &Registers) -> Option<Addr> {
        self.engine.explainers.frame_address(&self.engine.tasks, self.space, registers)
    }

    /// The frames from the one that has these registers outwards, and whether the outer ones could not be found.
    pub fn frames(&mut self, registers: &Registers) -> (Vec<LiveFrame>, bool) {
        self.engine.tasks.catch_up_on_mappings(self.space);
        self.engine.explainers.live_frames(&self.engine.tasks, self.space, registers)
    }

    pub fn backtrace(&mut self) -> Arc<Stack> {
        self.engine.tasks.catch_up_on_mappings(self.space);
        self.engine.explainers.backtrace(&self.engine.tasks, self.space, &self.registers)
    }

    pub fn name_steps(&mut self, steps: impl IntoIterator<Item = Step>, truncated: bool) -> Arc<Stack> {
        let unwound = Unwound { steps: steps.into_iter().collect(), truncated };
        self.engine.explainers.name_steps(&self.engine.tasks, self.space, &unwound)
    }

    /// The names and values of one of its frames.
    pub fn inspect(&mut self, frame: &LiveFrame) -> Inspection<'_> {
        inspect::at(self.engine, Some(self.tid), None).in_frame(frame, 0)
    }

    /// When the session is resumed, this thread runs one instruction at most, and is caught again.
    pub fn step(&mut self) {
        self.engine.tasks.threads().tracer().into_iter().for_each(|tracer| tracer.step_at_release(self.tid));
        self.engine.state.await_step(self.tid);
    }
}
