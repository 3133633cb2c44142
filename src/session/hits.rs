//! From a raw hit to a reported one: merging the traps of one access, and counting.

use super::engine::{Engine, Halt};
use super::seats::Purpose;
use super::space::{BindingId, SpaceId};
use crate::arch;
use crate::explain::{self, Accessor, Observation, Unwound};
use crate::model::{Access, Bytes, Error, Event, Hit, RawHit, Slot, Stack, ValueSource};
use crate::plan::Trap;
use crate::target::{Kernel, procfs, thread};
use std::rc::Rc;
use std::sync::Arc;

/// An exclusive store fails whenever it traps, so this many in a row mean that the thread is stuck.
const LIVELOCK_HITS: u32 = 200;

/// A hit that has been observed and not yet judged.
pub struct Draft {
    pub raw: RawHit,
    pub space: SpaceId,
    pub binding: BindingId,
    pub trap: Rc<Trap>,
    pub accessor: Accessor,
    pub seen: Observation,
    stack: Option<Arc<Stack>>,
}

impl Engine {
    pub fn handle_hit(&mut self, mut raw: RawHit) {
        let Some(armed) = self.traps.get(raw.trap) else { return };
        if raw.after_loss {
            self.take_tallies();
            self.forget_values();
        }
        if self.options.max_hits.is_some_and(|most| self.reported >= most) {
            return;
        }
        if *armed.purposes == [Purpose::ModuleUnload] {
            return self.module_unloading(&raw);
        }
        if raw.comm.is_none() {
            let (read, inherited) =
                (|tid| procfs::Stat::read(tid).map(|stat| stat.comm), self.comms.get(&raw.pid).copied());
            raw.comm = self.comms.get(&raw.tid).copied().or_else(|| read(raw.tid)).or(inherited);
            self.comms.extend(raw.comm.map(|comm| (raw.tid, comm)));
        }
        let watches = armed.purposes.iter().filter_map(|purpose| match *purpose {
            Purpose::Watch { binding, watch, addr } => Some((binding, watch, addr)),
            _ => None,
        });
        let (mut watches, mut raw) = (watches.peekable(), Some(raw));
        while let Some((binding, watch, addr)) = watches.next() {
            if self.is_congested() && !self.watch(watch).stops {
                self.count_lost(Some(watch), 1);
                self.forget_values();
            } else if let Some(raw) = if watches.peek().is_some() { raw.clone() } else { raw.take() } {
                self.observe(raw, &armed.trap, binding, addr);
            }
        }
    }

    fn forget_values(&mut self) {
        self.flush_unfinished(|_| true);
        self.spaces
            .values_mut()
            .flat_map(|space| space.bindings.values_mut())
            .for_each(|binding| binding.history.forget());
    }

    /// The kernel, for a hit in it. For a process it is opened only now.
    pub fn kernel_for(&self, raw: &RawHit) -> Option<Rc<Kernel>> {
        let open = || {
            Kernel::open(
                &self.options.symbols.kernel_files,
                true,
                true,
                crate::arm::kernel_memory(),
                &self.images.search,
            )
        };
        raw.in_kernel.then(|| self.kernel.get_or_init(|| open().ok().map(Rc::new)).clone())?
    }

    fn observe(&mut self, mut raw: RawHit, trap: &Rc<Trap>, binding_id: BindingId, addr: u64) -> Option<()> {
        let process =
            if self.is_kernel() { self.space_of_process(raw.pid) } else { *self.space_of.get(&raw.pid)? };
        let id = if self.is_kernel() { self.space_of[&super::kernel::KERNEL_PID] } else { process };
        let binding = self.spaces[&id].bindings.get(&binding_id)?;
        let (place, in_frame) = (binding.bytes.filter(|bytes| bytes.addr == addr)?, binding.frame.is_some());
        if raw.held && !self.notices.complete {
            self.space_mut(process).mappings.refresh_if_cheap(raw.tid);
        }
        let kernel = self.kernel_for(&raw);
        let (explainer, view) = self.space_mut(process).explaining(kernel.as_deref());
        let remapped = explainer.follow(view.mappings);
        let accessor = explainer.accessor(view, &raw, trap);
        if remapped && !self.is_kernel() {
            self.arming.forget_sites();
        }
        if in_frame {
            let is_push = accessor.instruction.as_ref().is_some_and(|instruction| instruction.moves_stack)
                && !raw.in_kernel;
            let is_stack = raw
                .registers
                .is_some_and(|registers| arch::stack_pointer(&registers).abs_diff(place.addr) <= 8);
            if !self.call_is_live(id, binding_id, &raw) || is_push && is_stack {
                return None;
            }
        }
        if self.is_repeat_of_last(id, binding_id, &raw, trap.slot != place) {
            return None;
        }
        let uses_vector = |i: &Rc<arch::Instruction>| {
            i.operands.iter().any(|o| matches!(o.data, Some(arch::Operand::Vector { .. })))
        };
        if raw.held
            && !raw.in_kernel
            && raw.vectors.is_none()
            && accessor.instruction.as_ref().is_some_and(uses_vector)
        {
            raw.vectors = thread::vectors(raw.tid).map(Box::new);
        }
        let is_next_step =
            |draft: &Draft| explain::continues((&draft.raw, &draft.accessor), (&raw, &accessor));
        self.flush_unfinished(|draft| match draft.raw.tid == raw.tid {
            true => !is_next_step(draft),
            false => {
                draft.binding == binding_id && draft.raw.in_kernel && draft.raw.time_ns + 50_000 < raw.time_ns
            }
        });
        // Emulators can leave an earlier hit's bit set in the status register, beside that of a real one.
        let is_stale =
            accessor.instruction.is_none() && accessor.elsewhere.is_some_and(|bytes| self.traps.cover(bytes));
        let history = &mut self.space_mut(id).bindings.get_mut(&binding_id)?.history;
        let seen = match trap.access {
            Access::Execute => Observation {
                access: Access::Execute,
                touched: Some(true),
                old: Bytes::default(),
                new: Bytes::default(),
                source: ValueSource::None,
            },
            _ => explain::observe(&raw, &accessor, trap, place, &history.value),
        };
        let is_shared = trap.slot.hull(place) != place;
        if seen.touched == Some(false) && (is_shared || arch::TRAPS_BEFORE_ACCESS)
            || is_stale && seen.touched.is_none()
        {
            return None;
        }
        history.hits += 1;
        if seen.access.writes() || seen.source != ValueSource::None {
            history.value = seen.new.clone();
        }
        if seen.access.writes() {
            history.latest.insert(raw.tid, seen.new.clone());
        }
        let is_exclusive = accessor.instruction.as_ref().is_some_and(|instruction| instruction.exclusive);
        history.futile = if is_exclusive { history.futile + 1 } else { 0 };
        if history.futile == LIVELOCK_HITS {
            self.break_livelock(id, binding_id);
        }
        let mut draft =
            Draft { raw, space: id, binding: binding_id, trap: trap.clone(), accessor, seen, stack: None };
        let is_unfinished = draft.raw.in_kernel && !self.is_kernel()
            || explain::more_to_come(&draft.accessor, &draft.raw, place, trap.access);
        if let Some(index) = self
            .unfinished
            .iter()
            .position(|first| (first.raw.tid, first.binding) == (draft.raw.tid, binding_id))
        {
            let first = self.unfinished.remove(index);
            (draft.seen.old, draft.stack, draft.accessor) = (
                first.seen.old,
                first.stack,
                if draft.accessor.instruction.is_some() { draft.accessor } else { first.accessor },
            );
            draft.seen.touched = draft.seen.touched.or(first.seen.touched);
        }
        if is_unfinished {
            self.stack_of(&mut draft);
            self.unfinished.push(draft);
        } else if !is_exclusive || draft.seen.old != draft.seen.new || draft.raw.stepped.is_empty() {
            self.judge(draft);
        }
        Some(())
    }

    /// One access trips every slot that it overlaps, and each reports it with the same registers.
    fn is_repeat_of_last(
        &mut self,
        id: SpaceId,
        binding: BindingId,
        raw: &RawHit,
        has_other_slots: bool,
    ) -> bool {
        let Some(binding) = self.space_mut(id).bindings.get_mut(&binding).filter(|_| has_other_slots) else {
            return false;
        };
        let accesses = &mut binding.history.accesses;
        if accesses.len() > 4096 {
            accesses.clear();
        }
        let pc = raw.kernel_stack.first().copied().unwrap_or(0);
        let (registers, last_pc, traps) = accesses.entry(raw.tid).or_default();
        let is_repeat = (&*registers, *last_pc) == (&raw.registers, pc) && !traps.contains(&raw.trap);
        if !is_repeat {
            (*registers, *last_pc) = (raw.registers, pc);
            traps.clear();
        }
        traps.push(raw.trap);
        is_repeat
    }

    fn break_livelock(&mut self, id: SpaceId, binding: BindingId) {
        let watch = self.spaces[&id].bindings[&binding].watch;
        let why = "a load-exclusive and store-exclusive pair cannot succeed while it is watched";
        self.warn(
            Error::new(format!("watch {watch} made a thread loop: {why}"))
                .with_hint("build with LSE atomics (-march=armv8.1-a)"),
        );
        self.blind_spot(format!("Watch {watch} was removed early: {why}."));
        self.announce_disarmed(watch, format!("livelock: {why}"));
        self.watch_mut(watch).enabled = false;
        self.space_mut(id).remove_watch(watch);
        self.reseat_or_warn(id);
    }

    pub fn flush_unfinished(&mut self, due: impl Fn(&Draft) -> bool) {
        if !self.unfinished.is_empty() {
            let drafts: Vec<Draft> = self.unfinished.extract_if(.., |draft| due(draft)).collect();
            drafts.into_iter().for_each(|draft| _ = self.judge(draft));
        }
    }

    pub fn stack_of(&mut self, draft: &mut Draft) -> Arc<Stack> {
        let Draft { raw, accessor, trap, stack, .. } = draft;
        let make = || {
            let (kernel, process) = (self.kernel_for(raw), self.space_of_process(raw.pid));
            let Some(space) = self.spaces.get_mut(&process) else { return Arc::default() };
            let unwind = |space: &mut super::space::Space| {
                let (explainer, view) = space.explaining(None);
                explainer.follow(view.mappings);
                raw.user_context().map_or_else(Unwound::default, |registers| {
                    explainer.unwind(view, registers, &raw.stack, raw.held)
                })
            };
            let mut unwound = unwind(space);
            // Without notices from every thread, a library may have come unnoticed.
            if !self.notices.complete
                && (unwound.truncated
                    || unwound.steps.first().is_some_and(|step| !space.mappings.is_code(step.pc)))
            {
                space.mappings.refresh(raw.tid);
                unwound = unwind(space);
            }
            let (explainer, view) = space.explaining(kernel.as_deref());
            explainer.stack(
                view,
                &mut self.stacks,
                raw,
                accessor,
                trap.access == Access::Execute || arch::TRAPS_BEFORE_ACCESS,
                &unwound,
            )
        };
        stack.get_or_insert_with(make).clone()
    }

    pub fn report(&mut self, mut draft: Draft, place: Slot, undecided: bool) -> Option<()> {
        if self.options.max_hits.is_some_and(|most| self.reported >= most) {
            return None;
        }
        let (stack, kernel) = (self.stack_of(&mut draft), self.kernel_for(&draft.raw));
        let Draft { raw, accessor, seen, .. } = draft;
        let space = self.spaces.get_mut(&draft.space)?;
        let binding = space.bindings.get_mut(&draft.binding)?;
        let view =
            explain::View { mappings: &space.mappings, memory: &space.memory, kernel: kernel.as_deref() };
        let symbol = match &binding.symbol {
            Some((generation, symbol)) if *generation == space.mappings.generation => symbol.clone(),
            _ => binding
                .symbol
                .insert((space.mappings.generation, explain::symbol_name(view, place.addr).map(Arc::from)))
                .1
                .clone(),
        };
        let note = space
            .explainer
            .overflow_note(view, &raw, &accessor, place, &binding.shown.label)
            .filter(|_| seen.access.writes());
        let comm = raw.comm.unwrap_or_default();
        if comm != self.last_comm.0 {
            self.last_comm = (comm, procfs::comm_text(&comm).into());
        }
        let instruction = accessor.instruction.as_ref();
        let hit = Hit {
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
            new: if seen.source == ValueSource::None {
                Bytes::unknown(seen.new.as_slice().len())
            } else {
                seen.new
            },
            value_source: seen.source,
            ip: instruction
                .map(|instruction| instruction.addr)
                .or((seen.access == Access::Execute).then_some(place.addr)),
            instruction: instruction.map(|instruction| instruction.text.clone()),
            stack,
            undecided,
            note: note.map(Arc::from),
        };
        self.reported += 1;
        self.ended |= Some(self.reported) == self.options.max_hits;
        let watch = self.watch_mut(hit.place.watch);
        watch.count(&hit);
        if watch.stops {
            self.pinned.insert(raw.tid);
            self.halts.push_back(Halt { hit: hit.clone(), registers: raw.user_context().copied() });
        }
        if self.options.each_hit {
            self.out.event(Event::Hit(hit));
        }
        Some(())
    }

    fn count_lost(&mut self, watch: Option<u32>, count: u64) {
        self.lost += count;
        watch.into_iter().for_each(|number| self.watch_mut(number).totals.lost += count);
        self.out.lost(watch, count);
    }

    /// Takes in what the kernel has counted without reporting.
    pub fn take_tallies(&mut self) {
        for (trap, tally) in self.arming.take_tallies() {
            let purposes = self.traps.get(trap).map(|armed| armed.purposes).unwrap_or_default();
            let watches = purposes.iter().filter_map(|purpose| match *purpose {
                Purpose::Watch { binding, watch, .. } if watch as usize <= self.watches.len() => {
                    Some((binding, watch))
                }
                _ => None,
            });
            let watches: Vec<_> = watches.collect();
            for &(binding, number) in &watches {
                let totals = &mut self.watch_mut(number).totals;
                (totals.filtered, totals.hits) =
                    (totals.filtered + tally.filtered, totals.hits + tally.counted);
                for binding in self.spaces.values_mut().filter_map(|space| space.bindings.get_mut(&binding)) {
                    binding.history.hits += tally.filtered + tally.lost;
                    binding
                        .history
                        .latest
                        .extend((tally.lost > 0).then(|| (0, Bytes::unknown(binding.shown.len as usize))));
                }
            }
            match watches[..] {
                _ if tally.lost == 0 => {}
                [] => {}
                [(_, number)] => self.count_lost(Some(number), tally.lost),
                _ => self.count_lost(None, tally.lost),
            }
        }
    }
}
