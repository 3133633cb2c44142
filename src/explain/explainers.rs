//! The questions about one address space that need no trap: frames, names and instructions.
//!
//! [`Explainers`] keeps the caches of every address space. [`Explainers::open`] pairs one space's caches with its
//! mappings and memory as they are now, and first drops whatever a change of the mappings has made wrong.
//! Keeping those mappings up to date is left to the caller.

use super::{Accessor, Explainer, LiveFrame, SpaceView, Unwound, data};
use crate::arch;
use crate::model::{Addr, Registers, SpaceId, Stack, StackPool, Trap};
use crate::plan::Store;
use crate::target::AddressSpace;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The caches of every address space, and the pool that their stacks share.
#[derive(Default)]
pub struct Explainers {
    by_space: FxHashMap<SpaceId, Explainer>,
    stacks: StackPool,
    code_changed: bool,
}

impl Explainers {
    /// The explainer for `space`, with its caches brought up to date.
    pub fn open<'a>(&'a mut self, id: SpaceId, space: &'a AddressSpace) -> SpaceExplainer<'a> {
        let caches = self.by_space.entry(id).or_default();
        self.code_changed |= caches.follow(space.mappings());
        let view = SpaceView { mappings: space.mappings(), memory: space.memory(), kernel: None };
        SpaceExplainer { caches, view, stacks: &mut self.stacks }
    }

    /// Whether some process's code may have been replaced since the last call.
    pub fn take_code_changed(&mut self) -> bool {
        std::mem::take(&mut self.code_changed)
    }

    /// Drops the caches of a space that has ended.
    pub fn forget(&mut self, space: SpaceId) {
        self.by_space.remove(&space);
    }

    /// Drops every cache. The kernel's code has changed, and the stacks of any space may go through it.
    pub fn forget_all(&mut self) {
        self.by_space.clear();
    }
}

/// One address space, with what has been worked out about its code.
pub struct SpaceExplainer<'a> {
    pub(super) caches: &'a mut Explainer,
    pub(super) view: SpaceView<'a>,
    pub(super) stacks: &'a mut StackPool,
}

impl SpaceExplainer<'_> {
    /// The canonical frame address of the function that has these registers.
    pub fn frame_address(&mut self, registers: &Registers) -> Option<Addr> {
        self.caches.unwinder.frame_address(self.view, registers)
    }

    /// The store at which a thread waits for a protected page.
    pub fn store(&mut self, registers: &Registers) -> Option<Store> {
        self.caches.stores.find(self.view, registers, &mut self.caches.unwinder)
    }

    /// Whether the instruction at `pc` is one of the many accesses of `memcpy` or a similar routine.
    pub fn is_in_copy(&mut self, pc: Addr) -> bool {
        self.caches.stores.decode(self.view, pc).is_some_and(|&(_, is_in_copy)| is_in_copy)
    }

    /// The variable at `addr`, down to its member.
    pub fn name_data(&self, addr: Addr) -> Option<String> {
        data::part_name(self.view, addr)
    }

    /// The symbol that holds `addr`, as `name` or `name+8`.
    pub fn name_symbol(&self, addr: Addr) -> Option<String> {
        data::symbol_name(self.view, addr)
    }

    /// Unwinds the stack of a held thread.
    pub fn unwind_held(&mut self, registers: &Registers) -> Unwound {
        self.caches.unwinder.unwind(self.view, registers, &[], true)
    }

    /// The frames of a held thread with their registers, and whether the outer ones could not be found.
    pub fn live_frames(&mut self, registers: &Registers) -> (Vec<LiveFrame>, bool) {
        self.caches.unwinder.live_frames(self.view, registers)
    }

    /// The named stack of a held thread.
    pub fn backtrace(&mut self, registers: &Registers) -> Arc<Stack> {
        let (frames, truncated) = self.live_frames(registers);
        self.name_steps(&Unwound { steps: frames.iter().map(|frame| frame.step).collect(), truncated })
    }

    /// Gives each frame of an unwound stack its function, file and line.
    pub fn name_steps(&mut self, unwound: &Unwound) -> Arc<Stack> {
        let starts_at_call = unwound.steps.first().is_some_and(|step| step.is_return);
        let (trap, accessor) = (&Trap::default(), &Accessor::default());
        self.caches.namer.stack(self.view, self.stacks, trap, accessor, !starts_at_call, unwound)
    }

    /// The instruction at `pc`, disassembled.
    pub fn instruction_text(&self, pc: Addr) -> Option<Arc<str>> {
        if !self.view.mappings.is_code(pc) {
            return None;
        }
        let (code, start, _) = super::accessor::code_around(self.view, pc)?;
        Some(arch::instruction_at(&code, start, pc)?.text)
    }
}
