//! Completes a draft that was judged to count with its stack and names, and hands it out as a hit.

use super::engine::{Engine, Halt};
use super::hits::Draft;
use crate::arch;
use crate::explain::{
    View, {self},
};
use crate::model::{Access, AddrRange, Event, Hit, Stack, ValueSource};
use crate::target::procfs;
use std::sync::Arc;

impl Engine {
    /// Whether as many hits were reported as the user asked for.
    pub fn has_enough_hits(&self) -> bool {
        self.options.max_hits.is_some_and(|most| self.counts.reported >= most)
    }

    /// Unwinds and names the draft's stack, the first time that it is asked for.
    pub fn stack_of(&mut self, draft: &mut Draft) -> Arc<Stack> {
        let Draft { raw, accessor, breakpoint, stack, .. } = draft;
        let make = || {
            let (kernel, process) = (self.kernel_for(raw), self.space_of_process(raw.pid));
            let Some(space) = self.spaces.get_mut(&process) else { return Arc::default() };
            let mut unwound = space.unwind_hit(raw);
            // Without notices from every thread, a library may have come unnoticed.
            if !self.notices.complete
                && (unwound.truncated
                    || unwound.steps.first().is_some_and(|step| !space.mappings.is_code(step.pc)))
            {
                space.mappings.refresh(raw.tid);
                unwound = space.unwind_hit(raw);
            }
            let (explainer, view) = space.explaining(kernel.as_deref());
            let at_trap = breakpoint.access == Access::Execute || arch::TRAPS_BEFORE_ACCESS;
            explainer.stack(view, &mut self.stacks, raw, accessor, at_trap, &unwound)
        };
        stack.get_or_insert_with(make).clone()
    }

    pub fn publish(&mut self, draft: Draft, place: AddrRange, undecided: bool) {
        if self.has_enough_hits() {
            return;
        }
        let registers = draft.raw.user_context().copied();
        let Some(hit) = self.hit_of(draft, place, undecided) else { return };
        self.counts.reported += 1;
        self.ended |= self.has_enough_hits();
        let watch = self.watch_mut(hit.place.watch);
        watch.count(&hit);
        if watch.stops {
            self.pinned.insert(hit.tid);
            self.halts.push_back(Halt { hit: hit.clone(), registers });
        }
        if self.options.each_hit {
            self.out.event(Event::Hit(hit));
        }
    }

    fn hit_of(&mut self, mut draft: Draft, place: AddrRange, undecided: bool) -> Option<Hit> {
        let (stack, kernel) = (self.stack_of(&mut draft), self.kernel_for(&draft.raw));
        let Draft { raw, accessor, mut seen, .. } = draft;
        let space = self.spaces.get_mut(&draft.space)?;
        let binding = space.bindings.get_mut(&draft.binding)?;
        let view = View { mappings: &space.mappings, memory: &space.memory, kernel: kernel.as_deref() };
        let generation = space.mappings.generation;
        binding.symbol.take_if(|(named_in, _)| *named_in != generation);
        let name = || (generation, explain::symbol_name(view, place.addr).map(Arc::from));
        let symbol = binding.symbol.get_or_insert_with(name).1.clone();
        let note = space.explainer.overflow_note(view, &raw, &accessor, place, &binding.shown.label);
        let comm = raw.comm.unwrap_or_default();
        if comm != self.last_comm.0 {
            self.last_comm = (comm, procfs::comm_text(&comm).into());
        }
        if seen.source == ValueSource::None {
            seen.new.forget();
        }
        let instruction = accessor.instruction.as_ref();
        let executed = (seen.access == Access::Execute).then_some(place.addr);
        Some(Hit {
            place: binding.shown.clone(),
            time_ns: raw.time_ns.saturating_sub(self.start_ns),
            pid: raw.pid,
            tid: raw.tid,
            comm: self.last_comm.1.clone(),
            cpu: raw.cpu,
            addr: place.addr,
            symbol,
            access: seen.access,
            in_kernel: raw.in_kernel,
            old: seen.old,
            new: seen.new,
            value_source: seen.source,
            ip: instruction.map(|instruction| instruction.addr).or(executed),
            instruction: instruction.map(|instruction| instruction.text.clone()),
            stack,
            undecided,
            note: note.filter(|_| seen.access.writes()).map(Arc::from),
        })
    }
}
