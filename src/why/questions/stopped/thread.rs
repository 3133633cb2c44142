//! All that `why` reads from a held thread: its registers, memory, mappings, frames and variables.
//!
//! A [`StoppedThread`] is a [`StoppedView`] with the decoded functions of its process. It borrows the run, so the
//! thread cannot be resumed while it is being looked at.

use crate::explain::LiveFrame;
use crate::model::{Addr, AddrRange, Record, Registers, Result};
use crate::session::{Inspection, StoppedView, Whereabouts};
use crate::sizer::FrameVariable;
use crate::spec::{Expression, Spec};
use crate::target::{Mapping, Mappings, Memory};
use crate::why::code::{FunctionCache, ProcessCode};
use std::ops::{Deref, DerefMut};

pub struct StoppedThread<'a> {
    held: StoppedView<'a>,
    functions: &'a FunctionCache,
}

impl<'a> Deref for StoppedThread<'a> {
    type Target = StoppedView<'a>;

    fn deref(&self) -> &Self::Target {
        &self.held
    }
}

impl DerefMut for StoppedThread<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.held
    }
}

impl<'a> StoppedThread<'a> {
    pub fn new(held: StoppedView<'a>, functions: &'a FunctionCache) -> Self {
        Self { held, functions }
    }

    /// Borrows the thread again, for a caller that takes it by value.
    pub fn reborrow(&mut self) -> StoppedThread<'_> {
        StoppedThread { held: self.held.reborrow(), functions: self.functions }
    }

    pub fn memory(&self) -> &Memory {
        self.space().memory()
    }

    /// The bytes at `range`. Memory that is not mapped yet counts as zeros, which is how it will begin.
    pub fn contents(&self, range: AddrRange) -> Vec<u8> {
        self.memory().vector(range).unwrap_or_else(|| vec![0; range.len as usize])
    }

    /// The executable and the libraries that the process has loaded.
    pub fn modules(&self) -> &Mappings {
        self.space().mappings()
    }

    /// Every mapping of the process, in the order of their addresses.
    pub fn memory_map(&self) -> Vec<Mapping> {
        self.tasks().inferior_ref().mappings(self.tid()).unwrap_or_default()
    }

    /// Whether `addr` lies in a `MAP_SHARED` mapping.
    pub fn is_shared(&self, addr: Addr) -> bool {
        self.space().backing(addr).is_some_and(|backing| backing.shared)
    }

    pub fn code(&self) -> ProcessCode<'_> {
        ProcessCode { functions: self.functions, modules: self.modules(), memory: self.memory() }
    }

    /// The canonical frame address of the function that has these registers.
    pub fn frame_address(&mut self, registers: &Registers) -> Option<Addr> {
        self.explain().frame_address(registers)
    }

    pub fn variables(&mut self, frame: &LiveFrame) -> Vec<FrameVariable> {
        Inspection::in_frame(self, frame).variables()
    }

    /// The record that shows the value of `expr` in a frame.
    pub fn print(&mut self, frame: &LiveFrame, expr: &Expression) -> Result<Record> {
        Inspection::in_frame(self, frame).print(expr, false)
    }

    /// The memory or the register that holds the value of `expr` in a frame.
    pub fn whereabouts(&mut self, frame: &LiveFrame, expr: &Expression) -> Result<Whereabouts> {
        Inspection::in_frame(self, frame).whereabouts(expr)
    }

    /// Fails unless the thread's program has the place that `spec` names.
    pub fn check(&mut self, spec: &Spec) -> Result<()> {
        let registers = self.registers();
        let (frames, _) = self.frames(&registers);
        Inspection::in_frame(self, &frames[0]).check(spec)
    }
}
