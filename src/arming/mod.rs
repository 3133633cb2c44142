//! The ways to see what the target does: debug registers, uprobes, protected pages and scanning.
//!
//! [`Sources`] owns them all, and each ends in an [`Observation`]. The debug registers are set by [`Arming`], through
//! one [`Backend`] or another. [`Choice`] decides which of these a session gets. Which breakpoints are wanted is left
//! to `plan`, and what an observation means is left to `hits`.

mod backend;
mod bpf;
mod counter;
mod event;
mod guard;
mod hold;
mod method;
mod probe;
mod refusal;
mod registry;
mod sample;
mod sample_format;
mod source;
mod sources;
#[cfg(test)]
mod tests;
mod unit_costs;
mod wide;

pub use backend::{
    Anchor, Backend, Collected, Counts, Events, FreeSlots, Inherit, Insertion, KernelFilter, Stop, Unrecorded,
};
#[cfg(test)]
pub use bpf::Uprobes;
pub use bpf::kernel_memory;
pub use method::{Choice, Preferences, Trace};
pub use probe::Abilities;
pub use refusal::Refusal;
pub use source::{
    Firing, Observation, Report, SeenWrite, SlotDifference, WantedHooks, WideDifference, WrittenInstance,
};
pub use sources::{SourceView, Sources};
pub use unit_costs::UnitCosts;
pub use wide::{Release, Snapshot, translated};

use crate::model::{AddrRange, BreakpointId, Context, Error, Purpose, SpaceId, Tid, Trap, WatchId};
use crate::plan::{Assignment, Response};
use crate::target::{Memory, StopReason, ThreadControl, ThreadInfo};
use guard::RateGuard;
use registry::Registry;
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;

/// What [`Arming::apply`] could not do.
#[derive(Default)]
pub struct Shortfall {
    /// Those that are not armed, each with the reason.
    pub refused: Vec<(Assignment, Error)>,
    /// Those that are armed, but replaced another while their context was running.
    pub interrupted: Vec<Assignment>,
}

struct Inserted {
    id: BreakpointId,
    assignment: Assignment,
    events: Events,
}

pub struct Arming {
    /// For the breakpoints that let their thread run.
    stream: Option<Box<dyn Backend>>,
    /// For those that hold it.
    hold: Box<dyn Backend>,
    guard: Option<RateGuard>,
    registry: Registry,
    inserted: FxHashMap<Context, Vec<Inserted>>,
    /// Who gets the breakpoints that let their thread run.
    inherit: Option<Inherit>,
    /// Those of threads that have ended, kept for the heirs in the family of that space.
    bequests: Vec<(SpaceId, Context, Inserted)>,
    /// Those that were removed while a trap of theirs was on its way to the thread's stop.
    in_flight: FxHashMap<Context, Vec<BreakpointId>>,
    counts: Counts,
    /// Traps that came with an id that is not known.
    strays: u64,
    unrecorded_traps: u64,
}

fn total(events: &Events) -> u64 {
    events.iter().filter_map(|event| event.count().ok()).sum()
}

impl Arming {
    /// With `max_rate`, a breakpoint that fires more often than that each second is switched off.
    pub fn new(
        stream: Option<Box<dyn Backend>>,
        hold: Box<dyn Backend>,
        inherit: Option<Inherit>,
        guard: Option<RateGuard>,
    ) -> Self {
        Self {
            stream,
            hold,
            guard,
            registry: Registry::default(),
            inserted: FxHashMap::default(),
            inherit,
            bequests: Vec::new(),
            in_flight: FxHashMap::default(),
            counts: Vec::new(),
            strays: 0,
            unrecorded_traps: 0,
        }
    }

    fn holds(&self, assignment: &Assignment) -> bool {
        self.stream.is_none() || assignment.breakpoint.response == Response::Hold
    }

    fn backend_for(&mut self, assignment: &Assignment) -> (&mut dyn Backend, &mut Counts) {
        let holds = self.holds(assignment);
        match &mut self.stream {
            Some(stream) if !holds => (stream.as_mut(), &mut self.counts),
            _ => (self.hold.as_mut(), &mut self.counts),
        }
    }

    /// Makes `wanted` the context's only breakpoints, and leaves alone those that it has already.
    pub fn apply(
        &mut self,
        (context, thread): (Context, ThreadInfo),
        wanted: &[Assignment],
        memory: &Memory,
        threads: &mut dyn ThreadControl,
    ) -> Shortfall {
        let mut stale = self.inserted.remove(&context).unwrap_or_default();
        let (mut kept, mut missing, mut shortfall) = (Vec::new(), Vec::new(), Shortfall::default());
        for assignment in wanted {
            // A held thread's trap is read with the purposes of that moment, so one instance can follow another for free.
            let holds = self.holds(assignment);
            let serves = |old: &Inserted| {
                old.assignment.breakpoint == assignment.breakpoint
                    && (old.assignment.purposes == assignment.purposes
                        || holds && old.assignment.serves_same_watches(assignment))
            };
            let Some(index) = stale.iter().position(serves) else {
                missing.push(assignment);
                continue;
            };
            let old = stale.swap_remove(index);
            self.registry.reassign(old.id, assignment);
            kept.push(Inserted { assignment: assignment.clone(), ..old });
        }
        if stale.is_empty() && missing.is_empty() {
            self.inserted.extend((!kept.is_empty()).then_some((context, kept)));
            return shortfall;
        }
        // Between the old and the new, a running thread could get an access past both.
        let replaces = |new: &&Assignment| stale.iter().any(|old| old.assignment.is_continued_by(new));
        if missing.iter().any(replaces) && !context.tid().is_some_and(|tid| threads.hold(tid)) {
            shortfall.interrupted = missing.iter().copied().filter(replaces).cloned().collect();
        }
        let removed: Vec<BreakpointId> = stale.into_iter().map(|old| self.remove(context, &old)).collect();
        let mut commit = self.hold.commit(context, threads);
        let needed = wanted.iter().filter(|assignment| !assignment.is_spare()).count();
        missing.sort_by_key(|assignment| assignment.is_spare());
        for assignment in missing {
            match self.insert(context, thread, assignment, memory) {
                Ok(inserted) => kept.push(inserted),
                Err(refusal) if refusal.is_gone() => break,
                Err(refusal) => {
                    let error = refusal.explain(context, &assignment.breakpoint, kept.len(), needed);
                    shortfall.refused.push((assignment.clone(), error));
                }
            }
        }
        commit = commit.and(self.hold.commit(context, threads));
        if let Err(refusal) = commit
            && !refusal.is_gone()
        {
            for held in kept.extract_if(.., |inserted| self.holds(&inserted.assignment)).collect::<Vec<_>>() {
                let error = refusal.clone().explain(context, &held.assignment.breakpoint, 0, needed);
                let id = self.remove(context, &held);
                self.registry.release(id);
                shortfall.refused.push((held.assignment, error));
            }
        }
        self.release_unless_in_flight(context, removed);
        self.inserted.extend((!kept.is_empty()).then_some((context, kept)));
        shortfall
    }

    /// Removes, from every context, the breakpoints that have no purpose for which `is_wanted` holds.
    pub fn retain(&mut self, is_wanted: impl Fn(&Purpose) -> bool, threads: &mut dyn ThreadControl) {
        self.remove_bequests_if(|_, old| !old.assignment.purposes.iter().any(&is_wanted));
        for (context, mut kept) in std::mem::take(&mut self.inserted) {
            let stale: Vec<_> =
                kept.extract_if(.., |old| !old.assignment.purposes.iter().any(&is_wanted)).collect();
            let removed = stale.iter().map(|old| self.remove(context, old)).collect();
            // Only a thread that has gone can refuse to have less.
            let _ = self.hold.commit(context, threads);
            self.release_unless_in_flight(context, removed);
            self.inserted.extend((!kept.is_empty()).then_some((context, kept)));
        }
    }

    /// For a thread that has ended or called exec, and whose breakpoints others in `family` may have inherited.
    pub fn bequeath(&mut self, context: Context, family: SpaceId) {
        let mut own = self.inserted.remove(&context).unwrap_or_default();
        let inheritable: Vec<_> = own.extract_if(.., |old| !self.holds(&old.assignment)).collect();
        self.bequests.extend(inheritable.into_iter().map(|old| (family, context, old)));
        self.inserted.insert(context, own);
        self.forget(context);
    }

    pub fn remove_bequests(&mut self, family: SpaceId) {
        self.remove_bequests_if(|its_family, _| its_family == family);
    }

    fn remove_bequests_if(&mut self, is_meant: impl Fn(SpaceId, &Inserted) -> bool) {
        for (_, context, old) in
            self.bequests.extract_if(.., |(family, _, old)| is_meant(*family, old)).collect::<Vec<_>>()
        {
            let id = self.remove(context, &old);
            self.registry.release(id);
        }
    }

    /// Removes every breakpoint. Those that are set from now on are each thread's own.
    pub fn stop_inheriting(&mut self, threads: &mut dyn ThreadControl) {
        self.retain(|_| false, threads);
        self.inherit = None;
    }

    /// `None` if the thread has ended.
    pub fn free_slots(&self, tid: Tid) -> Option<FreeSlots> {
        self.stream.as_ref()?.free_slots(tid)
    }

    /// `None` if the thread has ended, or those that are `held` already take their share of the descriptors.
    pub fn anchor(&self, tid: Tid, held: usize) -> Option<Anchor> {
        let has_room = (held as u64) < crate::sys::descriptor_limit() / 256;
        self.stream.as_ref().filter(|_| has_room)?.anchor(tid)
    }

    /// For a thread that has ended or called exec, or a CPU that went offline: nothing need be undone in it.
    pub fn forget(&mut self, context: Context) {
        for old in self.inserted.remove(&context).unwrap_or_default() {
            let id = self.remove(context, &old);
            self.registry.release(id);
        }
        self.hold.forget(context, &mut self.counts);
        self.land(context);
    }

    fn insert(
        &mut self,
        context: Context,
        thread: ThreadInfo,
        assignment: &Assignment,
        memory: &Memory,
    ) -> Result<Inserted, Refusal> {
        let id = match self.holds(assignment) {
            true => self.registry.acquire_own(assignment),
            false => self.registry.acquire_shared(assignment),
        };
        let inherit = self.inherit.filter(|_| !self.holds(assignment));
        let insertion =
            Insertion { context, thread, id, breakpoint: &assignment.breakpoint, memory, inherit };
        let events =
            self.backend_for(assignment).0.insert(&insertion).inspect_err(|_| self.registry.release(id))?;
        if let Some(guard) = &self.guard {
            guard.add(id, context, &events);
        }
        let inserted = Inserted { id, assignment: assignment.clone(), events };
        if let Err(errno) = inserted.events.iter().try_for_each(|event| event.enable()) {
            self.remove(context, &inserted);
            self.registry.release(id);
            return Err(errno.into());
        }
        Ok(inserted)
    }

    /// Gives its id, which the caller must release.
    fn remove(&mut self, context: Context, Inserted { id, assignment, events }: &Inserted) -> BreakpointId {
        for event in events {
            // Closing it, which follows, cannot fail.
            let _ = event.disable();
        }
        if let Some(guard) = &self.guard {
            guard.remove(*id, context);
        }
        let (backend, counts) = self.backend_for(assignment);
        backend.remove(context, *id, total(events), counts);
        *id
    }

    fn release_unless_in_flight(&mut self, context: Context, removed: Vec<BreakpointId>) {
        let flying = if removed.is_empty() { Vec::new() } else { self.hold.in_flight(context) };
        for id in removed {
            if flying.contains(&id) {
                self.in_flight.entry(context).or_default().push(id);
            } else {
                self.registry.release(id);
            }
        }
    }

    fn land(&mut self, context: Context) {
        for id in self.in_flight.remove(&context).unwrap_or_default() {
            self.registry.release(id);
        }
    }

    fn attribute(&mut self, traps: Vec<Trap>, firings: &mut impl Extend<Firing>) {
        for trap in traps {
            match self.registry.get(trap.breakpoint) {
                Some(assignment) => firings.extend([Firing { assignment: assignment.clone(), trap }]),
                None => self.strays += 1,
            }
        }
    }

    /// As [`Backend::drain`].
    pub fn drain(&mut self, firings: &mut impl Extend<Firing>, limit: usize) -> bool {
        let mut traps = Vec::new();
        let more = self.stream.as_mut().is_some_and(|stream| stream.drain(&mut traps, limit));
        self.attribute(traps, firings);
        more
    }

    /// The traps that brought a thread to its stop, and why it has lost its breakpoints, if it has.
    pub fn collect(
        &mut self,
        (tid, reason): (Tid, StopReason),
        memory: &Memory,
        threads: &mut dyn ThreadControl,
    ) -> (Vec<Firing>, Option<Error>) {
        let Collected { traps, failure } =
            self.hold.collect(Stop { tid, reason, memory, threads }, &mut self.counts);
        let mut firings = Vec::new();
        self.attribute(traps, &mut firings);
        self.land(Context::Thread(tid));
        (firings, failure)
    }

    /// What a thread has trapped on, while it is still on its way to the stop.
    pub fn in_flight(&self, context: Context) -> impl Iterator<Item = &Assignment> {
        self.hold.in_flight(context).into_iter().filter_map(|id| self.registry.get(id))
    }

    /// Returns once every access so far to a watch's bytes has trapped. A virtual CPU can be stopped for
    /// long between the two, but reading a running thread's event waits for that CPU to answer.
    pub fn synchronize(&self, watch: WatchId) {
        let serves =
            |inserted: &&Inserted| inserted.assignment.purposes.iter().any(|it| it.watch() == Some(watch));
        for inserted in
            self.inserted.values().flatten().chain(self.bequests.iter().map(|(.., old)| old)).filter(serves)
        {
            total(&inserted.events);
        }
    }

    /// Whether a breakpoint lies on any of these bytes.
    pub fn covers(&self, bytes: AddrRange) -> bool {
        self.registry.all().any(|assignment| assignment.breakpoint.slot.overlaps(bytes))
    }

    /// The traps that were only counted since the last call; under `None` those of no known breakpoint.
    pub fn take_counts(&mut self) -> Vec<(Option<Assignment>, Unrecorded)> {
        if let Some(stream) = &mut self.stream {
            stream.take_counts(&mut self.counts);
        }
        self.unrecorded_traps += self.counts.iter().map(|(_, counts)| counts.total()).sum::<u64>();
        let known = self.counts.drain(..).map(|(id, counts)| (self.registry.get(id).cloned(), counts));
        let all = known.chain([(None, Unrecorded::of_lost(std::mem::take(&mut self.strays)))]);
        all.filter(|(_, counts)| *counts != Unrecorded::default()).collect()
    }

    /// How many traps have been counted and not recorded since the last call.
    pub fn take_unrecorded_traps(&mut self) -> u64 {
        std::mem::take(&mut self.unrecorded_traps)
    }

    /// Lets go of old breakpoints. Between two calls, every trap and count so far must have been taken.
    pub fn sweep(&mut self) {
        self.registry.sweep();
    }

    /// What the rate guard has switched off since the last call.
    pub fn take_throttled(&self) -> Vec<Assignment> {
        let tripped = self.guard.as_ref().map(RateGuard::take_tripped).unwrap_or_default();
        tripped.into_iter().filter_map(|id| self.registry.get(id).cloned()).collect()
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.stream.as_ref()?.readiness()
    }

    pub fn kernel_filter(&mut self) -> Option<&mut dyn KernelFilter> {
        self.stream.as_mut()?.kernel_filter()
    }
}
