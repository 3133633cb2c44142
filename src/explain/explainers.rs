//! An explainer for each address space, and the questions that the engine asks of them.

use super::{Accessor, Explainer, LiveFrame, Unwound, View, data};
use crate::arch;
use crate::model::{Access, Addr, AddrRange, Registers, SpaceId, Stack, StackPool, Trap};
use crate::plan::{Breakpoint, Store};
use crate::target::{AddressSpace, Kernel, Tasks};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

#[derive(Default)]
pub struct Explainers {
    by_space: FxHashMap<SpaceId, Explainer>,
    stacks: StackPool,
    code_changed: bool,
}

fn kernel_for(tasks: &mut Tasks, trap: &Trap) -> Option<Rc<Kernel>> {
    if trap.in_kernel { tasks.inferior().kernel() } else { None }
}

impl Explainers {
    fn open<'a>(
        &'a mut self,
        tasks: &'a Tasks,
        id: SpaceId,
        kernel: Option<&'a Kernel>,
    ) -> (&'a mut Explainer, View<'a>, &'a mut StackPool) {
        self.open_space((id, tasks.space(id)), kernel)
    }

    fn open_space<'a>(
        &'a mut self,
        (id, space): (SpaceId, &'a AddressSpace),
        kernel: Option<&'a Kernel>,
    ) -> (&'a mut Explainer, View<'a>, &'a mut StackPool) {
        let explainer = self.by_space.entry(id).or_default();
        self.code_changed |= explainer.follow(space.mappings());
        (explainer, View { mappings: space.mappings(), memory: space.memory(), kernel }, &mut self.stacks)
    }

    /// Whether some process's code may have been replaced since the last call.
    pub fn take_code_changed(&mut self) -> bool {
        std::mem::take(&mut self.code_changed)
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.by_space.remove(&space);
    }

    /// For when the kernel's code has changed, which any space's stacks may go through.
    pub fn forget_all(&mut self) {
        self.by_space.clear();
    }

    /// The instruction behind a trap of a thread in `space`.
    pub fn accessor(
        &mut self,
        tasks: &mut Tasks,
        space: SpaceId,
        trap: &Trap,
        breakpoint: &Breakpoint,
    ) -> Accessor {
        if trap.held {
            tasks.catch_up_on_mappings(space);
        }
        let kernel = kernel_for(tasks, trap);
        let (explainer, view, _) = self.open(tasks, space, kernel.as_deref());
        explainer.accessors.find(view, trap, breakpoint)
    }

    /// The canonical frame address of a held thread's innermost frame.
    pub fn frame_address(&mut self, tasks: &Tasks, space: SpaceId, registers: &Registers) -> Option<Addr> {
        let (explainer, view, _) = self.open(tasks, space, None);
        explainer.unwinder.frame_address(view, registers)
    }

    /// The store at which a thread of `space` waits for a protected page.
    pub fn store(&mut self, space: (SpaceId, &AddressSpace), registers: &Registers) -> Option<Store> {
        let (explainer, view, _) = self.open_space(space, None);
        explainer.stores.find(view, registers, &mut explainer.unwinder)
    }

    /// The variable at `addr`, down to its member.
    pub fn name_data(&mut self, tasks: &Tasks, space: SpaceId, addr: Addr) -> Option<String> {
        data::part_name(self.open(tasks, space, None).1, addr)
    }

    /// The symbol that holds `addr`, as `name` or `name+8`.
    pub fn name_symbol(&mut self, tasks: &Tasks, space: SpaceId, addr: Addr) -> Option<String> {
        data::symbol_name(self.open(tasks, space, None).1, addr)
    }

    pub fn unwind_held(&mut self, tasks: &Tasks, space: SpaceId, registers: &Registers) -> Unwound {
        let (explainer, view, _) = self.open(tasks, space, None);
        explainer.unwinder.unwind(view, registers, &[], true)
    }

    /// The frames of a held thread, and whether the outer ones could not be found.
    pub fn live_frames(
        &mut self,
        tasks: &Tasks,
        space: SpaceId,
        registers: &Registers,
    ) -> (Vec<LiveFrame>, bool) {
        let (explainer, view, _) = self.open(tasks, space, None);
        explainer.unwinder.live_frames(view, registers)
    }

    /// Where a held thread is.
    pub fn backtrace(&mut self, tasks: &Tasks, space: SpaceId, registers: &Registers) -> Arc<Stack> {
        let (frames, truncated) = self.live_frames(tasks, space, registers);
        self.name_steps(
            tasks,
            space,
            &Unwound { steps: frames.iter().map(|it| it.step).collect(), truncated },
        )
    }

    pub fn name_steps(&mut self, tasks: &Tasks, space: SpaceId, unwound: &Unwound) -> Arc<Stack> {
        let (explainer, view, stacks) = self.open(tasks, space, None);
        let returns = unwound.steps.first().is_some_and(|step| step.is_return);
        explainer.namer.stack(view, stacks, &Trap::default(), &Accessor::default(), !returns, unwound)
    }

    /// The instruction at `pc`, disassembled.
    pub fn instruction_text(&mut self, tasks: &Tasks, space: SpaceId, pc: Addr) -> Option<Arc<str>> {
        let view = self.open(tasks, space, None).1;
        let (code, start, _) =
            super::accessor::code_around(view, pc).filter(|_| view.mappings.is_code(pc))?;
        Some(arch::instruction_at(&code, start, pc)?.text)
    }

    /// The stack of a trap on `access`, made by `accessor`.
    pub fn stack(
        &mut self,
        tasks: &mut Tasks,
        space: SpaceId,
        trap: &Trap,
        accessor: &Accessor,
        access: Access,
    ) -> Arc<Stack> {
        let mut unwound = self.unwind_trap(tasks, space, trap);
        // Where no event tells of mappings, a library may have come unnoticed.
        if !tasks.inferior().reports_mappings() {
            let is_code = |pc| tasks.space(space).mappings().is_code(pc);
            if unwound.truncated || unwound.steps.first().is_some_and(|step| !is_code(step.pc)) {
                tasks.refresh_mappings(space);
                unwound = self.unwind_trap(tasks, space, trap);
            }
        }
        let kernel = kernel_for(tasks, trap);
        let (explainer, view, stacks) = self.open(tasks, space, kernel.as_deref());
        let at_trap = access == Access::Execute || arch::TRAPS_BEFORE_ACCESS;
        explainer.namer.stack(view, stacks, trap, accessor, at_trap, &unwound)
    }

    fn unwind_trap(&mut self, tasks: &Tasks, space: SpaceId, trap: &Trap) -> Unwound {
        let Some(registers) = trap.user_context() else { return Unwound::default() };
        let (explainer, view, _) = self.open(tasks, space, None);
        explainer.unwinder.unwind(view, registers, &trap.stack, trap.held)
    }

    /// The symbol at `place`, which lies in `space`, and a sentence if the store ran off an array to get there.
    pub fn describe(
        &mut self,
        tasks: &mut Tasks,
        space: SpaceId,
        (trap, accessor): (&Trap, &Accessor),
        (place, label): (AddrRange, &str),
    ) -> (Option<Arc<str>>, Option<String>) {
        let kernel = kernel_for(tasks, trap);
        let (explainer, view, _) = self.open(tasks, space, kernel.as_deref());
        let name = || data::symbol_name(view, place.addr).map(Arc::from);
        let symbol = explainer.symbols.entry(place.addr).or_insert_with(name).clone();
        (symbol, explainer.overflows.note(view, trap, accessor, place, label))
    }
}
