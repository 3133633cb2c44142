//! Works out what a raw hit did to its place, and merges the traps of one access into one draft.

use super::engine::Engine;
use super::history::History;
use super::space::{BindingId, SpaceId};
use super::traps::{Purpose, Watched};
use crate::arch;
use crate::explain::{self, Accessor, Observation};
use crate::model::{Access, AddrRange, Error, Stack, Trap};
use crate::plan::Breakpoint;
use crate::target::{procfs, thread};
use std::rc::Rc;
use std::sync::Arc;

/// An exclusive store fails whenever it traps, so this many in a row mean that the thread is stuck.
const LIVELOCK_HITS: u32 = 200;

/// A kernel copy that another thread's hit comes this long after is taken to be over.
const COPY_PAUSE_NS: u64 = 50_000;

/// A hit that has been observed and not yet judged.
pub struct Draft {
    pub raw: Trap,
    pub space: SpaceId,
    pub binding: BindingId,
    pub breakpoint: Rc<Breakpoint>,
    pub accessor: Accessor,
    pub seen: Observation,
    pub stack: Option<Arc<Stack>>,
}

/// Vector registers cost a system call, so they are read only for an instruction that stores one.
fn fetch_vectors(raw: &mut Trap, accessor: &Accessor) {
    let uses_vector = accessor.instruction.as_ref().is_some_and(|instruction| {
        instruction.operands.iter().any(|operand| matches!(operand.data, Some(arch::Operand::Vector { .. })))
    });
    if uses_vector && raw.held && !raw.in_kernel && raw.vectors.is_none() {
        raw.vectors = thread::vectors(raw.tid).map(Box::new);
    }
}

/// Whether this is a push or pop on a frame's memory, which no variable owns at that moment.
fn is_stack_traffic(raw: &Trap, accessor: &Accessor, place: AddrRange) -> bool {
    !raw.in_kernel
        && accessor.instruction.as_ref().is_some_and(|instruction| instruction.moves_stack)
        && raw.registers.is_some_and(|registers| arch::stack_pointer(&registers).abs_diff(place.addr) <= 8)
}

impl Draft {
    /// Takes over the beginning of the access from the draft of its earlier traps.
    fn continue_from(&mut self, first: Self) {
        self.seen.old = first.seen.old;
        self.seen.touched = self.seen.touched.or(first.seen.touched);
        self.stack = first.stack;
        if self.accessor.instruction.is_none() {
            self.accessor = first.accessor;
        }
    }

    fn is_failed_exclusive(&self) -> bool {
        self.accessor.is_exclusive() && self.seen.old == self.seen.new && !self.raw.stepped.is_empty()
    }
}

impl Engine {
    pub fn handle_hit(&mut self, mut raw: Trap) {
        let Some(armed) = self.breakpoints.get(raw.breakpoint) else { return };
        if raw.after_loss {
            self.take_tallies();
            self.forget_values();
        }
        if self.has_enough_hits() {
            return;
        }
        if *armed.purposes == [Purpose::ModuleUnload] {
            return self.module_unloading(&raw);
        }
        if armed.breakpoint.access == Access::Execute
            && self.space_of.get(&raw.pid).copied().is_some_and(|id| self.is_resumption(id, &raw))
        {
            return;
        }
        if raw.comm.is_none() {
            raw.comm = self.comm_of(raw.pid, raw.tid);
        }
        let mut watches = armed.watches().peekable();
        while let Some(Watched { binding, watch, addr }) = watches.next() {
            if self.is_congested() && !self.watch(watch).stops {
                self.count_lost(Some(watch), 1);
                self.forget_values();
            } else {
                // A hit carries a copy of the stack, so the last watch takes it and does not clone it.
                let own = if watches.peek().is_some() { raw.clone() } else { std::mem::take(&mut raw) };
                self.observe(own, &armed.breakpoint, binding, addr);
            }
        }
    }

    /// Remembers the answer.
    pub fn comm_of(&mut self, pid: i32, tid: i32) -> Option<[u8; 16]> {
        let comm = (self.comms.get(&tid).copied())
            .or_else(|| procfs::Stat::read(tid).map(|stat| stat.comm))
            .or_else(|| self.comms.get(&pid).copied())?;
        self.comms.insert(tid, comm);
        Some(comm)
    }

    fn forget_values(&mut self) {
        self.flush_unfinished(|_| true);
        for binding in self.spaces.values_mut().flat_map(|space| space.bindings.values_mut()) {
            binding.history.forget();
        }
    }

    /// `addr` is where the place was when `breakpoint` was armed.
    fn observe(
        &mut self,
        mut raw: Trap,
        breakpoint: &Rc<Breakpoint>,
        binding: BindingId,
        addr: u64,
    ) -> Option<()> {
        let (process, space) = if self.is_kernel() {
            (self.space_of_process(raw.pid), self.kernel_space())
        } else {
            self.space_of.get(&raw.pid).map(|&id| (id, id))?
        };
        let bound = self.spaces[&space].bindings.get(&binding)?;
        let (place, in_frame) = (bound.bytes.filter(|bytes| bytes.addr == addr)?, bound.frame.is_some());
        let accessor = self.accessor_of(process, &raw, breakpoint);
        if in_frame && (!self.call_is_live(space, binding, &raw) || is_stack_traffic(&raw, &accessor, place))
        {
            return None;
        }
        if breakpoint.slot != place && self.history_mut(space, binding)?.repeats_last_access(&raw) {
            return None;
        }
        fetch_vectors(&mut raw, &accessor);
        self.flush_unfinished(|draft| {
            if draft.raw.tid == raw.tid {
                !explain::continues((&draft.raw, &draft.accessor), (&raw, &accessor))
            } else {
                draft.binding == binding
                    && draft.raw.in_kernel
                    && draft.raw.time_ns + COPY_PAUSE_NS < raw.time_ns
            }
        });
        let seen =
            explain::observe(&raw, &accessor, breakpoint, place, &self.history_mut(space, binding)?.value);
        if self.has_missed(&seen, &accessor, breakpoint, place) {
            return None;
        }
        let history = self.history_mut(space, binding)?;
        history.record(raw.tid, &seen, accessor.is_exclusive());
        if history.futile == LIVELOCK_HITS {
            self.break_livelock(space, binding);
        }
        self.merge(
            Draft { raw, space, binding, breakpoint: breakpoint.clone(), accessor, seen, stack: None },
            place,
        );
        Some(())
    }

    fn history_mut(&mut self, space: SpaceId, binding: BindingId) -> Option<&mut History> {
        Some(&mut self.space_mut(space).bindings.get_mut(&binding)?.history)
    }

    fn accessor_of(&mut self, process: SpaceId, raw: &Trap, breakpoint: &Breakpoint) -> Accessor {
        if raw.held && !self.notices.complete {
            self.space_mut(process).mappings.refresh_if_cheap(raw.tid);
        }
        let kernel = self.kernel_for(raw);
        let (explainer, view) = self.space_mut(process).explaining(kernel.as_deref());
        let remapped = explainer.follow(view.mappings);
        let accessor = explainer.accessor(view, raw, breakpoint);
        if remapped && !self.is_kernel() {
            self.arming.forget_sites();
        }
        accessor
    }

    /// Whether the trap was for something other than `place`.
    fn has_missed(
        &self,
        seen: &Observation,
        accessor: &Accessor,
        breakpoint: &Breakpoint,
        place: AddrRange,
    ) -> bool {
        match seen.touched {
            Some(true) => false,
            Some(false) => breakpoint.reaches_beyond(place) || arch::TRAPS_BEFORE_ACCESS,
            // Emulators can leave an earlier hit's bit set in the status register, beside that of a real one.
            None => {
                accessor.instruction.is_none()
                    && accessor.elsewhere.is_some_and(|bytes| self.breakpoints.cover(bytes))
            }
        }
    }

    /// Joins `draft` to the earlier traps of its access, and judges it unless more may come.
    fn merge(&mut self, mut draft: Draft, place: AddrRange) {
        let is_unfinished = draft.raw.in_kernel && !self.is_kernel()
            || explain::more_to_come(&draft.accessor, &draft.raw, place, draft.breakpoint.access);
        let is_its_start = |first: &Draft| (first.raw.tid, first.binding) == (draft.raw.tid, draft.binding);
        if let Some(index) = self.unfinished.iter().position(is_its_start) {
            draft.continue_from(self.unfinished.remove(index));
        }
        if is_unfinished {
            self.stack_of(&mut draft);
            self.unfinished.push(draft);
        } else if !draft.is_failed_exclusive() {
            self.judge(draft);
        }
    }

    /// Judges the drafts for which `due` says that no further trap will come.
    pub fn flush_unfinished(&mut self, due: impl Fn(&Draft) -> bool) {
        let drafts: Vec<Draft> = self.unfinished.extract_if(.., |draft| due(draft)).collect();
        for draft in drafts {
            self.judge(draft);
        }
    }

    fn break_livelock(&mut self, id: SpaceId, binding: BindingId) {
        let watch = self.spaces[&id].bindings[&binding].watch;
        let why = "a load-exclusive and store-exclusive pair cannot succeed while it is watched";
        self.warn(
            Error::new(format!("watch {watch} made a thread loop: {why}"))
                .with_hint("build with LSE atomics (-march=armv8.1-a)"),
        );
        self.blind_spot(format!("Watch {watch} was removed early: {why}."));
        self.retire(id, watch, format!("livelock: {why}"));
        self.reseat_or_warn(id);
    }
}
