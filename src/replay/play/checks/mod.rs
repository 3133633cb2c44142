//! Checks every access of a replayed address space against any number of watched bytes, without debug registers.
//!
//! The engine asks for checks through a [`CheckChannel`], and gets its findings there. While it asks for none, the space
//! runs its own code at full speed. Otherwise it runs a translation of that code, with a check before each access. Where
//! that cannot be had, it runs its own code on protected pages.
//!
//! | File | Job |
//! |---|---|
//! | `marks` | The bytes whose accesses must be noticed |
//! | `translator`, `cache`, `arena`, `log` | Run translated code, keep it, give it memory, and read what it has logged |
//! | `heap`, `objects` | Follow the allocator, or the objects of one function, in translated code |
//! | `protection` | The slow way |
//! | `running` | Runs a thread in either way, in the place of its own debug registers too |
//! | `stepping`, `hooked_calls` | Do for one instruction, or one call, what translated code has left to tripline |
//! | `capture` | Makes findings of the accesses that tripline sees itself |
//!
//! The replayer must tell [`Checks`] of every write by the kernel and every change of a mapping, before it makes those.

mod arena;
mod cache;
mod capture;
mod heap;
mod hooked_calls;
mod log;
mod marks;
mod objects;
mod protection;
mod running;
mod stepping;
mod translator;

pub use running::Runner;

use super::host::{Host, host_failure, shadow_failure};
use super::maps::RecordedMappings;
use super::tracing::traced_registers;
use super::world::ReplayedThread;
use crate::arch::{self, AccessFilter, ExactAccess, GeneralSet, translate};
use crate::model::{Access, Addr, AddrRange, InstanceId, Result, Tid, Trap, WatchId};
use crate::replay::memory::ProcessMemory;
use crate::sys::check_code::mark;
use crate::sys::debug_registers::DebugRegister;
use crate::target::{
    Check, CheckChannel, CheckRequest, CheckedAccess, Finding, HeapEvent, SharedSink, TraceEvent,
};
use arena::Arena;
use capture::{Capture, wanted_bytes};
use heap::Heap;
use marks::{Mark, MarkKey, Marks, bits_for};
use objects::ObjectCalls;
use protection::Protection;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use translator::{Instrumentation, Translator};

const EVERYTHING: AddrRange = AddrRange { addr: Addr::NULL, len: u64::MAX };

/// Why a replay cannot be translated here, if it cannot.
pub fn obstacle_to_translating(blank: &mut Host) -> Option<&'static str> {
    if !translate::IS_AVAILABLE {
        return Some("there is no translator for this processor");
    }
    let has_arena = blank.fork().is_ok_and(|mut host| Arena::create(&mut host).is_ok());
    (!has_arena)
        .then_some("translated code needs 4.4 GiB of addresses (`ulimit -v`), and a memfd that can be run")
}

/// Says how a replay checks accesses on this machine, or why there can be none.
pub fn describe_checks() -> Result<String> {
    Ok(match obstacle_to_translating(&mut Host::blank()?) {
        None => "accesses are checked in translated code, which is the fast way".into(),
        Some(why) => {
            format!("accesses are found by protecting pages, which is as exact and much slower: {why}")
        }
    })
}

/// A filter that has one of the numbers which the shadow can hold.
struct NumberedFilter {
    watch: WatchId,
    filter: AccessFilter,
    /// How many checks have it.
    users: usize,
}

pub struct Checks {
    pub channel: Rc<CheckChannel>,
    marks: Marks,
    keys: FxHashMap<InstanceId, MarkKey>,
    /// The filter with the number 1 comes first.
    filters: [Option<NumberedFilter>; 7],
    breakpoints: FxHashSet<Addr>,
    pauses: FxHashSet<Addr>,
    /// The marks that stand for the running thread's debug registers in translated code.
    registers: Vec<(DebugRegister, MarkKey)>,
    instrumentation: Instrumentation,
    /// The translator is made when it is first needed.
    translator: Option<Box<Translator>>,
    protection: Protection,
    /// What the kernel has accessed for each thread that has yet to go on.
    by_kernel: Vec<(Tid, CheckedAccess)>,
    /// An access has been posted, and no [`Finding::Return`] since.
    awaits_return: bool,
}

impl Checks {
    pub fn new(translates: bool) -> Self {
        let (marks, keys, filters, breakpoints, pauses, registers) = Default::default();
        let (instrumentation, translator, protection, by_kernel, awaits_return) = Default::default();
        let channel = CheckChannel::new(translates).into();
        Self {
            channel,
            marks,
            keys,
            filters,
            breakpoints,
            pauses,
            registers,
            instrumentation,
            translator,
            protection,
            by_kernel,
            awaits_return,
        }
    }

    /// The checks for a fork of this space's host, which is a checkpoint. It has none, and nothing of them is left in it.
    pub fn of_checkpoint(&self, host: &mut Host) -> Result<Self> {
        let mut protection = self.protection.clone();
        protection.remove_traps(host, EVERYTHING);
        protection.lift(host, &mut Marks::default(), EVERYTHING).map_err(host_failure)?;
        self.arena_range().map_or(Ok(()), |range| host.unmap(range)).map_err(host_failure)?;
        Ok(Self::new(self.channel.translates))
    }

    /// The checks for a child that the program forks. It keeps the followed blocks or objects, and the engine asks for all else anew.
    pub fn of_child(&self, host: &mut Host) -> Result<Self> {
        let (own, followed) = (&self.instrumentation, self.instrumentation.followed_marks());
        let Some(translator) = self.translator.as_ref().filter(|_| followed != 0) else {
            return self.of_checkpoint(host);
        };
        let mut child = Self { marks: self.marks.of_child(), ..Self::new(true) };
        child.translator =
            Some(Translator::new(translator.arena.of_child(host).map_err(host_failure)?).into());
        child.instrumentation = Instrumentation {
            checks_reads: followed & mark::READ != 0,
            heap: own.heap.as_ref().map(Heap::of_child),
            objects: own.objects.clone(),
            return_addresses: own.return_addresses.clone(),
            ..Instrumentation::default()
        };
        Ok(child)
    }

    /// The addresses in the host that are not the program's.
    pub fn arena_range(&self) -> Option<AddrRange> {
        self.translator.as_ref().map(|translator| translator.arena.range())
    }

    /// Whether anything is asked for, so that threads must run under a [`Runner`].
    pub fn is_active(&self) -> bool {
        let has_stops = !self.breakpoints.is_empty() || !self.pauses.is_empty();
        !self.keys.is_empty()
            || has_stops
            || self.sink().is_some()
            || self.instrumentation.followed_marks() != 0
    }

    /// The same, or whether the thread has more or longer debug registers than the processor, which only translated code allows.
    pub fn is_needed_by(&self, thread: &ReplayedThread) -> bool {
        let slots = thread.debug_registers.iter().map(|register| register.len.div_ceil(8));
        self.is_active() || self.channel.translates && slots.sum::<u64>() > arch::SLOT_RULES.data_slots
    }

    /// Whether the host cannot read `addr`, though the program could.
    pub fn hides(&self, addr: Addr) -> bool {
        self.protection.hides(addr)
    }

    /// Whether the host has a trap instruction in `range` that the program has not.
    pub fn has_trap_in(&self, range: AddrRange) -> bool {
        self.protection.has_trap_in(range)
    }

    /// Who gets the trace of this space, if it is traced.
    pub fn sink(&self) -> Option<&SharedSink> {
        self.instrumentation.sink.as_ref()
    }

    /// Begins or ends the trace. Returns true if it begins now.
    pub fn set_sink(&mut self, sink: Option<&SharedSink>) -> bool {
        let has_changed = self.sink().is_some() != sink.is_some();
        if has_changed {
            self.instrumentation.sink = sink.cloned();
            self.empty_cache();
        }
        has_changed && sink.is_some()
    }

    /// Tells the sink of an event, if there is a sink.
    pub fn trace<'a>(&self, tid: Tid, event: impl FnOnce() -> TraceEvent<'a>) {
        self.sink().inspect(|sink| sink.borrow_mut().take(tid, event()));
    }

    /// Tells the sink of an instruction that has run untranslated. Without `code`, tripline has carried it out.
    pub fn trace_step(&self, tid: Tid, code: &[u8], registers: [&GeneralSet; 2]) {
        if let Some(sink) = self.sink() {
            let [before, after] = &registers.map(traced_registers);
            sink.borrow_mut().take(tid, TraceEvent::Stepped { code, before, after });
        }
    }

    /// Takes in what the engine has asked for since the last call.
    pub fn take_requests(&mut self) {
        for request in self.channel.take_requests() {
            match request {
                CheckRequest::Add(check) => self.add(check),
                CheckRequest::Remove(id) => self.remove(id),
                CheckRequest::Breakpoints(addresses) => {
                    addresses.iter().for_each(|&addr| self.add_trap(addr));
                    self.breakpoints = addresses.into_iter().collect();
                }
                CheckRequest::PauseAt(addr) => {
                    self.add_trap(addr);
                    self.pauses.insert(addr);
                }
                CheckRequest::Allow(pc) if self.instrumentation.allowed.insert(pc) => self.invalidate_at(pc),
                CheckRequest::Allow(_) => {}
                CheckRequest::Heap(wanted) => {
                    self.instrumentation.heap =
                        wanted.as_ref().filter(|check| check.live_place.is_none()).map(Heap::new);
                    self.instrumentation.objects =
                        wanted.as_ref().and_then(|check| Some(ObjectCalls::new(check, check.live_place?)));
                    if let Some(check) = wanted {
                        self.instrumentation.checks_reads |= check.access.reads();
                        self.channel.post(Finding::Heap(HeapEvent::Began(check.watch, check.live_place)));
                    }
                    self.empty_cache();
                }
            }
        }
    }

    fn add(&mut self, check: Check) {
        let (id, range) = (check.instance.id, check.instance.range.unwrap_or_default());
        let number = check
            .filter
            .as_ref()
            .and_then(|filter| self.number_for(check.instance.watch, filter))
            .unwrap_or(0);
        let bits = bits_for(check.instance.access())
            | (u8::from(check.holds) * mark::HOLD)
            | number << mark::FILTER.trailing_zeros();
        let key = self.add_mark(Mark { range, bits, check: Some(check) });
        self.keys.insert(id, key);
    }

    fn add_mark(&mut self, mark: Mark) -> MarkKey {
        if mark.bits & mark::READ != 0 && !std::mem::replace(&mut self.instrumentation.checks_reads, true) {
            self.empty_cache();
        }
        self.marks.add(mark)
    }

    fn remove(&mut self, id: InstanceId) {
        let Some(mark) = self.keys.remove(&id).and_then(|key| self.marks.remove(key)) else { return };
        let index = usize::from(mark.bits >> mark::FILTER.trailing_zeros()).checked_sub(1);
        if let Some(slot) = index.map(|index| &mut self.filters[index]) {
            slot.take_if(|numbered| {
                numbered.users -= 1;
                numbered.users == 0
            });
        }
    }

    /// The number for one more user of a filter. If none is left, its accesses are all judged by the engine.
    fn number_for(&mut self, watch: WatchId, filter: &AccessFilter) -> Option<u8> {
        let is_same = |slot: &Option<NumberedFilter>| {
            slot.as_ref().is_some_and(|known| (known.watch, &known.filter) == (watch, filter))
        };
        let index = self
            .filters
            .iter()
            .position(is_same)
            .or_else(|| self.filters.iter().position(Option::is_none))?;
        self.filters[index]
            .get_or_insert_with(|| NumberedFilter { watch, filter: filter.clone(), users: 0 })
            .users += 1;
        Some(index as u8 + 1)
    }

    fn add_trap(&mut self, addr: Addr) {
        if self.instrumentation.traps.insert(addr, 0).is_none() {
            self.invalidate_at(addr);
        }
    }

    fn invalidate(&mut self, range: AddrRange) {
        self.translator.iter_mut().for_each(|translator| translator.invalidate(&mut self.marks, range));
    }

    fn invalidate_at(&mut self, addr: Addr) {
        self.invalidate(AddrRange { addr, len: 1 });
    }

    fn empty_cache(&mut self) {
        self.translator.iter_mut().for_each(|translator| translator.empty(&mut self.marks));
    }

    /// Gets the host ready to run without a [`Runner`], if none [is needed](Self::is_needed_by).
    pub fn stand_aside(&mut self, host: &mut Host) -> Result<()> {
        if let Some(translator) = &mut self.translator {
            translator.cache.invalidate_writable(&mut translator.arena, &mut self.marks);
            // The shadow is brought up to date only before the next translated run.
            self.marks.join_changes();
        } else if !self.marks.take_changes().is_empty() || self.protection.has_trap_in(EVERYTHING) {
            self.protection.remove_traps(host, EVERYTHING);
            self.protection.lift(host, &mut Marks::default(), EVERYTHING).map_err(host_failure)?;
        }
        Ok(())
    }

    /// Gets ready for the mapping of `range` to change. With `loses_contents`, it is unmapped or replaced.
    pub fn before_remapping(
        &mut self,
        host: &mut Host,
        range: AddrRange,
        loses_contents: bool,
    ) -> Result<()> {
        self.invalidate(range);
        self.protection.remove_traps(host, range);
        self.protection.lift(host, &mut self.marks, range).map_err(host_failure)?;
        let Some(translator) = &mut self.translator else {
            let marked = Vec::from_iter(
                self.marks.overlapping(range).filter_map(|mark| mark.range.intersection(range)),
            );
            marked.into_iter().for_each(|range| self.marks.outdate(range));
            return Ok(());
        };
        if translator.arena.range().overlaps(range) {
            self.instrumentation.heap.iter_mut().for_each(|heap| heap.load(&mut translator.arena, None));
            translator.arena.move_away(host, range).map_err(host_failure)?;
            translator.empty(&mut self.marks);
        }
        if loses_contents && self.instrumentation.followed_marks() != 0 {
            translator.arena.set_followed(&host.memory, range, false).map_err(shadow_failure)?;
            match &mut self.instrumentation.objects {
                Some(objects) => drop(objects.end(range, &self.channel)),
                None => self.channel.post(Finding::Heap(HeapEvent::HandedOut(None, range))),
            }
        }
        Ok(())
    }

    /// Reports the checks on memory that was mapped, and is about to be unmapped.
    pub fn note_unmapping(&self, maps: &RecordedMappings, range: AddrRange) {
        let is_mapped = |mark: &&Mark| {
            maps.overlapping(range).any(|mapping| {
                mapping.range.intersection(range).is_some_and(|lost| lost.overlaps(mark.range))
            })
        };
        let lost = self.marks.overlapping(range).filter(is_mapped).filter_map(|mark| mark.check.as_ref());
        lost.for_each(|check| self.channel.post(Finding::Unmapped(check.instance.clone())));
    }

    /// The bytes of `accesses` that a finding needs.
    fn wanted(&self, memory: &ProcessMemory, accesses: impl Iterator<Item = ExactAccess>) -> Vec<AddrRange> {
        let wanted = |each: ExactAccess| {
            let is_followed = self.instrumentation.followed_marks() & bits_for(each.access) != 0;
            let translator = self.translator.as_ref().filter(|_| is_followed);
            let followed = translator.map(|translator| translator.arena.followed_in(memory, each.bytes));
            wanted_bytes(&self.marks, &each, followed.unwrap_or_default())
        };
        accesses.flat_map(wanted).collect()
    }

    /// Has `make` carry out an access by the kernel for `tid`, and keeps the finding until the thread goes on.
    pub fn by_kernel<T>(
        &mut self,
        tid: Tid,
        (host, access): (&mut Host, ExactAccess),
        make: impl FnOnce(&mut Host) -> T,
    ) -> T {
        let begun = self.begin_by_kernel(host, access);
        let result = make(host);
        begun.into_iter().for_each(|begun| self.finish_by_kernel(tid, host, begun));
        result
    }

    /// The first half of [`by_kernel`](Self::by_kernel), for before the access.
    pub fn begin_by_kernel(
        &mut self,
        host: &mut Host,
        access: ExactAccess,
    ) -> Option<(ExactAccess, Capture)> {
        if access.access.writes() {
            self.invalidate(access.bytes);
        }
        let wanted = self.is_active().then(|| self.wanted(&host.memory, [access].into_iter()))?;
        let capture = Capture::begin(&host.memory, wanted);
        // The kernel writes shared memory for tripline only where the process itself could.
        let _ = self.protection.lift(host, &mut self.marks, access.bytes);
        Some((access, capture))
    }

    pub fn finish_by_kernel(&mut self, tid: Tid, host: &Host, (access, mut capture): (ExactAccess, Capture)) {
        capture.finish(&host.memory);
        let Some(found) = capture.finding(&[access], access.access, &self.marks) else { return };
        match self.by_kernel.last_mut() {
            // A long write is recorded in pieces.
            Some((owner, earlier))
                if (*owner, earlier.access, earlier.runs[0].end())
                    == (tid, found.access, found.runs[0].addr) =>
            {
                earlier.runs[0] = earlier.runs[0].hull(found.runs[0]);
                earlier.patches.extend(found.patches);
                earlier.instances = capture::instances_on(&self.marks, &earlier.runs, earlier.access);
            }
            _ => self.by_kernel.push((tid, found)),
        }
    }

    /// Whether a syscall's reads are of any interest.
    pub fn checks_reads(&self) -> bool {
        self.is_active() && self.instrumentation.checks_reads
    }

    /// Posts what the kernel has accessed for the thread of `trap`, which is about to stop.
    pub fn post_kernel_accesses(&mut self, tid: Tid, trap: impl Fn() -> Trap) {
        let mut own = Vec::from_iter(self.by_kernel.extract_if(.., |(owner, _)| *owner == tid));
        // A syscall reads its inputs first.
        own.sort_by_key(|(_, found)| found.access != Access::Read);
        for (_, found) in own {
            self.channel.post(Finding::Access(CheckedAccess { trap: trap(), ..found }.into()));
        }
    }

    /// Says that the function which made the latest access does not go on without a break.
    pub fn post_return(&mut self) {
        if std::mem::take(&mut self.awaits_return) {
            self.channel.post(Finding::Return);
        }
    }
}
