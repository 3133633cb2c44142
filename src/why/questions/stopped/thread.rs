//! All that `why` reads from a held thread: its registers, memory, mappings, frames and variables.
//!
//! This is the only file of `why` that uses the session's `HeldThread`. A [`StoppedThread`] borrows the run, so the
//! thread cannot be resumed while it is being looked at.

use super::code::{FunctionCache, ProcessCode};
use crate::explain::{FrameStep, LiveFrame};
use crate::model::{Addr, AddrRange, Record, Registers, Result, Stack, Tid};
use crate::session::{HeldThread, Whereabouts};
use crate::sizer::Variable;
use crate::spec::{Expression, Spec};
use crate::target::procfs::{self, Mapping};
use crate::target::{Mappings, Memory};
use std::sync::Arc;

pub struct StoppedThread<'a> {
    held: HeldThread<'a>,
    functions: &'a FunctionCache,
}

impl<'a> StoppedThread<'a> {
    pub fn new(held: HeldThread<'a>, functions: &'a FunctionCache) -> Self {
        Self { held, functions }
    }

    pub fn tid(&self) -> Tid {
        self.held.tid()
    }

    pub fn registers(&self) -> Registers {
        self.held.registers()
    }

    pub fn thread_pointer(&mut self) -> Option<u64> {
        self.held.thread_pointer()
    }

    pub fn memory(&self) -> &Memory {
        self.held.space().memory()
    }

    /// The bytes at `range`. Memory that is not mapped yet counts as zeros, which is how it will begin.
    pub fn contents(&self, range: AddrRange) -> Vec<u8> {
        self.memory().vector(range).unwrap_or_else(|| vec![0; range.len as usize])
    }

    /// The executable and the libraries that the process has loaded.
    pub fn modules(&self) -> &Mappings {
        self.held.space().mappings()
    }

    /// Every mapping of the process, in the order of their addresses.
    pub fn memory_map(&self) -> Vec<Mapping> {
        procfs::mappings(self.tid()).unwrap_or_default()
    }

    /// Whether `addr` lies in a `MAP_SHARED` mapping.
    pub fn is_shared(&self, addr: Addr) -> bool {
        self.held.space().backing(addr).is_some_and(|backing| backing.shared)
    }

    pub fn code(&self) -> ProcessCode<'_> {
        ProcessCode { functions: self.functions, modules: self.modules(), memory: self.memory() }
    }

    /// Whether `addr` lies on this thread's stack, in use or not.
    pub fn stack_holds(&self, addr: Addr) -> bool {
        self.held.stack_holds(addr)
    }

    /// The canonical frame address of the function that has these registers.
    pub fn frame_address(&mut self, registers: &Registers) -> Option<Addr> {
        self.held.frame_address(registers)
    }

    /// The frames from the one that has these registers outwards, and whether the outer ones could not be found.
    pub fn frames(&mut self, registers: &Registers) -> (Vec<LiveFrame>, bool) {
        self.held.frames(registers)
    }

    pub fn backtrace(&mut self) -> Arc<Stack> {
        self.held.backtrace()
    }

    /// Gives each step its function, file and line.
    pub fn name_steps(&mut self, steps: Vec<FrameStep>, is_truncated: bool) -> Arc<Stack> {
        self.held.name_steps(steps, is_truncated)
    }

    pub fn variables(&mut self, frame: &LiveFrame) -> Vec<Variable> {
        self.held.inspect(frame).variables()
    }

    /// The record that shows the value of `expr` in a frame.
    pub fn print(&mut self, frame: &LiveFrame, expr: &Expression) -> Result<Record> {
        self.held.inspect(frame).print(expr, false)
    }

    /// The memory or the register that holds the value of `expr` in a frame.
    pub fn whereabouts(&mut self, frame: &LiveFrame, expr: &Expression) -> Result<Whereabouts> {
        self.held.inspect(frame).whereabouts(expr)
    }

    /// Fails unless the thread's program has the place that `spec` names.
    pub fn check(&mut self, spec: &Spec) -> Result<()> {
        let (frames, _) = self.frames(&self.registers());
        self.held.inspect(&frames[0]).check(spec)
    }

    /// When the run is resumed, this thread runs one instruction at most, and is caught again.
    pub fn step(mut self) {
        self.held.step();
    }
}
