//! Takes each trap through the assembler and the judge, to its end in the ledger.

use super::assembler::{Assembler, Candidate, Sighting, Standing, is_stack_traffic};
use super::changes::changes_in;
use super::composer::{Composer, Halt, part_of};
use super::judge::{Certainty, Judge};
use super::ledger::{Ledger, Reason};
use super::page_writes::{self, Written};
use super::preemption::Preemptions;
use super::system_calls::SystemCalls;
use super::touch::{Focus, Observed, Touch};
use super::values::{Heirs, Unexplained, Values};
use super::{Filters, Readings, Scene};
use crate::arch;
use crate::arming::wide::{Difference, PageWrite, translated};
use crate::arming::{Firing, Unrecorded};
use crate::explain::Accessor;
use crate::model::{
    Access, Addr, AddrRange, Bytes, Change, Contents, Context, Error, Event, GapKind, Instance, Moment,
    Purpose, Remark, SpaceId, Tid, Trap, ValueId, WatchId,
};
use crate::plan::Assignment;
use crate::target::{StopReason, Tasks, ThreadNamer};
use crate::watch::{self, CallState, Ending, Entry, Return, Trigger, call_state};
use smallvec::SmallVec;
use std::collections::BTreeSet;
use std::rc::Rc;

/// An exclusive store fails whenever it traps, so this many in a row mean that the thread is stuck.
const LIVELOCK_TRAPS: u32 = 200;

/// What comes out of the pipeline, for the later steps of the loop.
pub enum Finding {
    Event(Event),
    Halt(Box<Halt>),
    Remark(Remark),
    Trigger(Trigger),
    /// A thread has written an unwatched address on the protected page of these instances.
    NeighbourWrite(Vec<Rc<Instance>>, Addr),
}

pub struct Hits {
    assembler: Assembler,
    values: Values,
    system_calls: SystemCalls,
    /// Changes that were found as their instances ended, each with whether a tick has passed since. A trap of
    /// another thread that has yet to be read may still explain one.
    last_changes: Vec<(Unexplained, bool)>,
    judge: Judge,
    ledger: Ledger,
    preemptions: Preemptions,
    namer: ThreadNamer,
    findings: Vec<Finding>,
    /// How many unexplained changes could have been hits.
    suspicious_changes: u64,
    composer: Composer,
}

/// Whether a change is only that the allocator has given a freed object's page back to the kernel.
fn is_given_back(instance: &Instance, new: &Bytes) -> bool {
    instance.is_freed() && new.as_slice().iter().all(|&byte| byte == Some(0))
}

/// What a slot on `instance` has seen in `space`. A probe's place takes that in, so as not to find it again.
fn observed<'a>(
    instance: &Instance,
    (space, time_ns): (SpaceId, u64),
    (old, new): (&'a Bytes, &'a Bytes),
    scene: &mut Scene,
) -> Observed<'a> {
    let (range, scanner) = (instance.range.unwrap_or_default(), scene.wide.scanner());
    let around = instance.whole().and_then(|whole| {
        let value = ValueId::of(whole.watch, space, whole.range?.addr, whole.backing);
        let now = if new.is_complete() {
            new.clone()
        } else {
            scene.tasks.find_space(space)?.memory().bytes(range)
        };
        scanner.restate(value, whole, range.addr, &now);
        scanner.last_seen(value, whole, time_ns)
    });
    Observed { addr: range.addr, old, new, around, overwritten: range }
}

/// Whether an instance that has just ended still has its memory, in a process that tripline holds: its pointer has
/// moved or was written again, its object is about to be freed, or the user has removed its watch.
fn outlives_its_watching(instance: &Instance, ending: Ending, journal: &[Entry], scene: &Scene) -> bool {
    let takes_over = |entry: &Entry| {
        matches!(entry, Entry::Began { instance: next, .. }
            if (next.watch, next.space, next.owner, next.range) == (instance.watch, instance.space, instance.owner, instance.range))
    };
    let has_threads =
        scene.tasks.find_space(instance.space).is_some() && !scene.tasks.contexts(instance.space).is_empty();
    scene.can.can_hold()
        && has_threads
        && instance.whole().is_none()
        && match ending {
            Ending::Left { .. } => true,
            Ending::Released => {
                !scene.watches.table().is_enabled(instance.watch) || journal.iter().any(takes_over)
            }
            Ending::Returned => false,
        }
}

impl Hits {
    /// Hits are timed from `start_ns`.
    pub fn new(filters: Filters, start_ns: u64) -> Self {
        Self {
            assembler: Assembler::default(),
            values: Values::default(),
            system_calls: SystemCalls::default(),
            last_changes: Vec::new(),
            composer: Composer::new(start_ns, filters.depth),
            judge: Judge::new(filters),
            ledger: Ledger::default(),
            preemptions: Preemptions::default(),
            namer: ThreadNamer::default(),
            findings: Vec::new(),
            suspicious_changes: 0,
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn suspicious_changes(&self) -> u64 {
        self.suspicious_changes
    }

    /// Whether as many hits were reported as the user asked for.
    pub fn has_enough(&self) -> bool {
        self.judge.has_enough(&self.ledger)
    }

    /// No further hit is reported.
    pub fn stop_reporting(&mut self) {
        self.judge.limit_to(self.ledger.reported());
    }

    pub fn take_findings(&mut self) -> Vec<Finding> {
        self.findings.extend(self.values.take_remarks().into_iter().map(Finding::Remark));
        std::mem::take(&mut self.findings)
    }

    /// With `is_congested`, the reader is too far behind for a hit that does not stop.
    pub fn add(&mut self, Firing { mut trap, assignment }: Firing, is_congested: bool, scene: &mut Scene) {
        if trap.after_loss {
            self.take_counts(scene);
            self.forget_values(scene);
        }
        let process = scene.tasks.space_of(trap.pid);
        if trap.comm.is_none() {
            trap.comm = scene.tasks.comm(trap.pid, trap.tid);
        }
        let excuse = self.excuse(&trap, &assignment, process, scene);
        let instances = self.accessed(&trap, &assignment, excuse.is_none(), scene);
        let hooks = assignment.purposes.iter().filter(|purpose| purpose.watched().is_none());
        let hooks: Vec<Trigger> = hooks
            .map(|purpose| Trigger::Fired {
                space: scene.tasks.kernel_space().unwrap_or(process),
                purpose: purpose.clone(),
                trap: Rc::new(trap.clone()),
            })
            .collect();
        let mut instances = instances.into_iter().peekable();
        while let Some((instance, standing)) = instances.next() {
            let watch = instance.watch;
            self.ledger.enter(watch);
            self.last_changes.retain(|(change, _)| change.instance != instance);
            if let Some(reason) = excuse {
                self.ledger.end_as(watch, reason);
            } else if is_congested && !scene.watches.table().watch(watch).stops {
                self.ledger.end_as(watch, Reason::Lost);
                self.tell_of_loss(Some(watch), 1);
                self.forget_values(scene);
            } else {
                // A trap carries a copy of the stack, so the last watch takes it and does not clone it.
                let trap = if instances.peek().is_some() { trap.clone() } else { std::mem::take(&mut trap) };
                self.assemble(
                    Sighting { trap, breakpoint: assignment.breakpoint.clone(), instance, process, standing },
                    scene,
                );
            }
        }
        if !hooks.is_empty() {
            self.release_hits(scene);
        }
        self.findings.extend(hooks.into_iter().map(Finding::Trigger));
    }

    /// Why a trap is no hit of any watch.
    fn excuse(
        &mut self,
        trap: &Trap,
        assignment: &Assignment,
        process: SpaceId,
        scene: &mut Scene,
    ) -> Option<Reason> {
        if self.has_enough() {
            Some(Reason::AfterLimit)
        } else if assignment.breakpoint.access == Access::Execute {
            self.preemptions.is_resumption(scene.tasks, process, trap).then_some(Reason::Repeated)
        } else {
            (assignment.breakpoint.access.reads() && scene.tasks.inferior().is_own_read(trap))
                .then_some(Reason::Own)
        }
    }

    /// The instances that a trap is entered for. Where several calls have the same bytes under watch,
    /// that is one of them, and if it can be one that is still in progress.
    fn accessed(
        &mut self,
        trap: &Trap,
        assignment: &Assignment,
        is_judged: bool,
        scene: &mut Scene,
    ) -> SmallVec<[(Rc<Instance>, Standing); 2]> {
        let mut chosen = SmallVec::<[(Rc<Instance>, Standing); 2]>::new();
        // A watch that was refused after all is gone from the table.
        let known = scene.watches.table().next_id();
        for instance in assignment.purposes.iter().filter_map(Purpose::watched).filter(|it| it.watch < known)
        {
            let is_twin = |other: &Instance| {
                (other.watch, other.range, &other.condition)
                    == (instance.watch, instance.range, &instance.condition)
            };
            let twin = chosen.iter().position(|(other, _)| is_twin(other));
            if twin.is_some_and(|index| !matches!(chosen[index].1, Standing::Gone | Standing::Lent)) {
                continue;
            }
            let standing = match is_judged {
                true => Standing::of(instance, trap, &assignment.breakpoint, &self.values, scene),
                false => Standing::There,
            };
            if instance.frame.is_some() && matches!(standing, Standing::Gone | Standing::Returning) {
                self.findings.push(Finding::Trigger(Trigger::CallOver(instance.clone())));
            }
            match twin {
                Some(index) => chosen[index] = (instance.clone(), standing),
                None => chosen.push((instance.clone(), standing)),
            }
        }
        chosen
    }

    fn assemble(&mut self, sighting: Sighting, scene: &mut Scene) {
        let (instance, space) = (sighting.instance.clone(), sighting.process);
        if let Err(reason) = self.assembler.add(sighting, &mut self.values, scene) {
            self.ledger.end_as(instance.watch, reason);
        }
        for unseen in self.assembler.take_unseen_writes() {
            self.add_unexplained(unseen, scene);
        }
        self.judge_finished(scene);
        if let Some(range) = instance.range.filter(|_| arch::TRAPS_BEFORE_ACCESS) {
            let space = scene.tasks.kernel_space().unwrap_or(space);
            if self.values.history(&instance, range, space, scene.tasks).exclusives_in_a_row()
                == LIVELOCK_TRAPS
            {
                self.break_livelock(&instance);
            }
        }
    }

    fn break_livelock(&mut self, instance: &Instance) {
        let (watch, why) =
            (instance.watch, "a load-exclusive and store-exclusive pair cannot succeed while it is watched");
        let warning = Error::new(format!("watch {watch} made a thread loop: {why}"));
        let removal = watch::Change::Disable {
            watch,
            reason: Some(format!("livelock: {why}")),
            ending: Ending::Returned,
        };
        self.findings.extend([
            Finding::Remark(Remark::Warning(warning.with_hint("build with LSE atomics (-march=armv8.1-a)"))),
            Finding::Remark(Remark::gap(
                Some(watch),
                GapKind::Disarmed,
                format!("The watch was removed early: {why}"),
            )),
            Finding::Trigger(Trigger::Direct(removal)),
        ]);
    }

    /// Judges the accesses for which `is_over` says that no further trap will come.
    pub fn finish_accesses(&mut self, is_over: impl Fn(&Trap) -> bool, scene: &mut Scene) {
        self.assembler.finish(|candidate| is_over(&candidate.trap));
        self.assembler.release_through(|candidate| is_over(&candidate.trap));
        self.judge_finished(scene);
    }

    /// Judges the accesses that are waiting for other threads' traps, so that what comes next follows them.
    pub fn release_hits(&mut self, scene: &mut Scene) {
        self.assembler.release_through(|_| true);
        self.judge_finished(scene);
    }

    /// Comes after the traps that the thread has made on its way to this stop.
    pub fn thread_stopped(&mut self, tid: Tid, reason: StopReason, scene: &mut Scene) {
        // Its system call is over, or it would not have stopped.
        self.assembler.finish(|candidate| candidate.trap.tid == tid && candidate.trap.in_kernel);
        self.assembler.release_through(|candidate| candidate.trap.tid == tid && candidate.trap.held);
        self.judge_finished(scene);
        let found = self.system_calls.thread_stopped(tid, &mut self.values, scene);
        for change in found.changes {
            self.add_unexplained(change, scene);
        }
        self.findings.extend(found.ended.into_iter().map(|it| Finding::Trigger(Trigger::CallOver(it))));
        if let (StopReason::Exiting { .. }, Some(space)) = (reason, scene.tasks.space_of_thread(tid)) {
            for thread_local in scene.watches.table().owned_by(space, Some(Context::Thread(tid))) {
                self.compare_before_end(thread_local, scene);
            }
        }
    }

    fn compare_before_end(&mut self, instance: &Rc<Instance>, scene: &mut Scene) {
        if self.has_enough() || self.assembler.is_assembling(instance) {
            return;
        }
        let Some(change) = self.values.compare_before_end(instance, scene) else { return };
        if instance.owner.is_some() || !scene.tasks.has_several_threads(instance.space) {
            self.add_unexplained(change, scene);
        } else {
            self.last_changes.push((change, false));
        }
    }

    fn judge_finished(&mut self, scene: &mut Scene) {
        while let Some(candidate) = self.assembler.next_finished() {
            let instance = candidate.instance.clone();
            if instance.whole().is_none() && !instance.placed.shows_parts() {
                self.conclude(candidate, None, scene);
                continue;
            }
            let (old, new) = (candidate.seen.old.clone(), candidate.seen.new.clone());
            let mut observed =
                observed(&instance, (candidate.space, candidate.trap.time_ns), (&old, &new), scene);
            let whole = instance.whole().unwrap_or(&instance);
            if candidate.seen.access.writes() {
                observed.overwritten = candidate.seen.proof.reach.or(whole.range).unwrap_or_default();
                if let (Some(value), true) =
                    (whole.value_id(), observed.overwritten.hull(candidate.range) != candidate.range)
                {
                    scene.wide.scanner().note_wide_write(value, candidate.trap.time_ns);
                }
            }
            let touch = Touch { instance: whole, bytes: candidate.touched(), runs: &[], contents: &observed };
            self.conclude(candidate, Some(touch), scene);
        }
    }

    fn conclude(&mut self, mut candidate: Candidate, touch: Option<Touch>, scene: &mut Scene) {
        match self.judge.judge(&mut candidate, touch, &self.ledger, scene) {
            Ok(certainty) => self.report(candidate, certainty, scene),
            Err(reason) => self.ledger.end_as(candidate.instance.watch, reason),
        }
    }

    /// Takes in what the wide backends have seen. `is_congested` is as for [`add`](Self::add).
    pub fn take_wide(&mut self, is_congested: bool, scene: &mut Scene) {
        self.release_hits(scene);
        for write in scene.wide.take_writes() {
            self.add_page_write(&write, is_congested, scene);
        }
        for difference in scene.wide.scanner().take_differences() {
            self.add_difference(&difference, scene);
        }
    }

    fn add_page_write(&mut self, write: &PageWrite, is_congested: bool, scene: &mut Scene) {
        let Some(space) = scene.tasks.find_space(write.space) else { return };
        let contents = Written { write, memory: space.memory().clone() };
        let (mut trap, accessor) = (page_writes::trap(write, scene.tasks), page_writes::accessor(write));
        let mut is_neighbour = !write.faults.is_empty() && write.tid.is_some();
        let mut neighboured = BTreeSet::new();
        for instance in write.instances.iter().filter(|it| it.watch < scene.watches.table().next_id()) {
            let (watch, touched) = (instance.watch, page_writes::touched(write, instance));
            let is_over = page_writes::has_left_frame(instance, &trap)
                || (!touched.is_empty() || write.tid.is_none())
                    && call_state(instance, &trap, scene.tasks, scene.explainers) != CallState::InProgress;
            self.findings.extend(is_over.then(|| Finding::Trigger(Trigger::CallOver(instance.clone()))));
            // A page can have many objects of one watch.
            let is_counted = instance.object.is_some() && !neighboured.insert(watch);
            let is_beside = touched.is_empty() && write.tid.is_some() && !is_counted;
            self.ledger.add(watch, Reason::Neighbour, is_beside.into());
            let request = scene.watches.table().watch(watch);
            let is_lent =
                !touched.is_empty() && watch::is_lent(instance, &trap, scene.tasks, scene.explainers);
            for bytes in touched {
                self.ledger.enter(watch);
                is_neighbour = false;
                if is_over || is_lent || is_stack_traffic(&trap, &accessor, instance, bytes) {
                    self.ledger.end_as(watch, Reason::OutOfScope);
                } else if request
                    .spec
                    .modes
                    .is_some_and(|it| !if trap.in_kernel { it.kernel } else { it.user })
                {
                    self.ledger.end_as(watch, Reason::OtherAccess);
                } else if is_congested && !request.stops {
                    self.ledger.end_as(watch, Reason::Lost);
                    self.tell_of_loss(Some(watch), 1);
                } else {
                    self.namer.name(&mut trap);
                    let mut candidate = Candidate::without_slot(
                        trap.clone(),
                        accessor.clone(),
                        instance.clone(),
                        Some(bytes),
                    );
                    candidate.has_own_registers = !write.is_copy();
                    let touch = Touch { instance, bytes, runs: write.masked_runs(), contents: &contents };
                    self.conclude(candidate, Some(touch), scene);
                }
            }
            if !is_over {
                self.add_changes(
                    instance,
                    page_writes::unexplained(write, instance).into_iter(),
                    &contents,
                    false,
                    scene,
                );
            }
        }
        if is_neighbour {
            self.findings.push(Finding::NeighbourWrite(write.instances.clone(), write.faults[0]));
        }
    }

    fn add_difference(&mut self, difference: &Difference, scene: &mut Scene) {
        let first = &difference.instances[0];
        if first.watch >= scene.watches.table().next_id() {
            return;
        }
        if call_state(first, &Trap::default(), scene.tasks, scene.explainers) != CallState::InProgress {
            return self.findings.push(Finding::Trigger(Trigger::CallOver(first.clone())));
        }
        let changed =
            self.add_changes(first, difference.old.changes(&difference.new), difference, true, scene);
        self.probe(&changed, &difference.instances, difference, scene);
    }

    /// Asks for a slot on each of `changed`, which are by the addresses of the first of `instances`.
    fn probe(
        &mut self,
        changed: &[Addr],
        instances: &[Rc<Instance>],
        contents: &dyn Contents,
        scene: &Scene,
    ) {
        let (first, rules) = (&instances[0], scene.can.rules);
        let extent = first.placed.at(first.range.unwrap_or_default().addr);
        let most = if scene.can.counts_only { 0 } else { rules.data_slots as usize };
        for &addr in changed.iter().take(most).rev() {
            let word = AddrRange { addr, len: 1 }.aligned(rules.word).intersection(extent.piece_at(addr));
            let Some(slot) = word.and_then(|word| rules.cover(word).find(|slot| slot.contains(addr))) else {
                continue;
            };
            for whole in instances {
                let bytes = AddrRange { addr: translated(slot.addr, first, whole), ..slot };
                let held = contents.bytes(Moment::New, slot);
                self.findings.push(Finding::Trigger(Trigger::Changed { whole: whole.clone(), bytes, held }));
            }
        }
    }

    /// Gives the first changed byte of each change that it has told of.
    fn add_changes(
        &mut self,
        instance: &Instance,
        runs: impl Iterator<Item = AddrRange>,
        contents: &dyn Contents,
        is_scanned: bool,
        scene: &Scene,
    ) -> Vec<Addr> {
        if self.has_enough() {
            return Vec::new();
        }
        let runs = runs.filter(|&run| !is_given_back(instance, &contents.bytes(Moment::New, run)));
        let found = changes_in(instance, runs, contents, scene.watches.variables(), &mut self.ledger);
        let tell = |Focus { part, written, first, old, new, .. }| {
            self.suspicious_changes +=
                u64::from(!self.judge.allows_functions() && instance.access().writes());
            self.tell_of_change(Change {
                part: Some(part),
                written,
                is_scanned,
                ..self.composer.change(instance, old, new, scene)
            });
            first
        };
        found.into_iter().map(tell).collect()
    }

    fn tell_of_change(&mut self, change: Change) {
        self.ledger.add_change(&change);
        self.findings.push(Finding::Event(Event::Change(change)));
    }

    fn report(&mut self, candidate: Candidate, certainty: Certainty, scene: &mut Scene) {
        let watch = candidate.instance.watch;
        let mut halt = self.composer.halt(candidate, certainty, scene);
        halt.hit.number = self.ledger.reported() + 1;
        let table = scene.watches.table();
        let mut hit = if table.is_enabled(watch) && table.watch(watch).stops {
            let hit = halt.hit.clone();
            self.findings.push(Finding::Halt(halt.into()));
            hit
        } else {
            halt.hit
        };
        self.composer.shorten(&mut hit);
        self.ledger.end_as_hit(watch, &hit);
        self.findings.extend((!table.watch(watch).is_silent).then_some(Finding::Event(Event::Hit(hit))));
    }

    /// A function's return, which a hook has paired with its call.
    pub fn add_return(&mut self, (instance, mut trap, returned): Return, scene: &mut Scene) {
        self.ledger.enter(instance.watch);
        trap.comm = trap.comm.or_else(|| scene.tasks.comm(trap.pid, trap.tid));
        let mut candidate = Candidate::without_slot(trap, Accessor::default(), instance.into(), None);
        candidate.returned = Some(returned.into());
        self.conclude(candidate, None, scene);
    }

    /// Judges what the thread has left unfinished. Its number may be another's from now on.
    pub fn thread_ended(&mut self, tid: Tid, scene: &mut Scene) {
        self.finish_accesses(|trap| trap.tid == tid, scene);
        self.ledger.thread_ended(tid);
        self.system_calls.thread_ended(tid);
    }

    fn forget_values(&mut self, scene: &mut Scene) {
        self.finish_accesses(|_| true, scene);
        self.values.forget_all();
    }

    fn tell_of_loss(&mut self, watch: Option<WatchId>, count: u64) {
        if count > 0 {
            self.ledger.add_to_all_lost(count);
            self.findings.push(Finding::Event(Event::Lost { watch: watch.map(|watch| watch.0), count }));
        }
    }

    /// Enters what the backends have counted without handing it out.
    pub fn take_counts(&mut self, scene: &mut Scene) {
        let known = scene.watches.table().next_id();
        for (assignment, counts) in scene.arming.take_counts() {
            let purposes = assignment.iter().flat_map(|assignment| assignment.purposes.iter());
            let mut instances: Vec<_> =
                purposes.filter_map(Purpose::watched).filter(|it| it.watch < known).collect();
            instances.sort_by_key(|instance| instance.watch);
            instances.dedup_by_key(|instance| instance.watch);
            for instance in &instances {
                self.add_counts(instance, counts, scene.tasks);
            }
            match instances[..] {
                // A hook that has fired at all has done its work.
                [] if assignment.is_some() => {}
                [only] => self.tell_of_loss(Some(only.watch), counts.lost),
                _ => self.tell_of_loss(None, counts.lost),
            }
        }
    }

    fn add_counts(&mut self, instance: &Instance, counts: Unrecorded, tasks: &Tasks) {
        let Unrecorded { lost, filtered, other_access, neighbour, counted } = counts;
        let reasons = [
            (Reason::Lost, lost),
            (Reason::Filtered, filtered),
            (Reason::OtherAccess, other_access),
            (Reason::Neighbour, neighbour),
        ];
        for (reason, count) in reasons {
            self.ledger.add(instance.watch, reason, count);
        }
        self.ledger.add_counted(instance.watch, counted);
        if let Some(range) = instance.range {
            let traps = reasons.iter().map(|(_, count)| count).sum();
            self.values.history(instance, range, instance.space, tasks).record_unseen(traps, lost > 0);
        }
        if lost > 0 {
            self.values.note_loss(instance.watch);
        }
    }

    /// Keeps up with the table. This comes before the breakpoints are changed.
    pub fn follow(&mut self, journal: &[Entry], scene: &mut Scene) {
        let heirs = Heirs {
            have_run: scene.can.inherits(),
            may_be_filtered: scene.can.filters,
            allows_functions: self.judge.allows_functions(),
        };
        for entry in journal {
            match entry {
                Entry::Began { instance, .. } => self.system_calls.began(instance, scene),
                Entry::Ended(instance, ending) => {
                    self.release_hits(scene);
                    if outlives_its_watching(instance, *ending, journal, scene) {
                        self.compare_before_end(instance, scene);
                    }
                }
                Entry::Retracted(watch) => {
                    self.ledger.forget(*watch);
                    self.last_changes.retain(|(change, _)| change.instance.watch != *watch);
                }
                _ => {}
            }
            self.values.follow(entry, scene.tasks, heirs);
        }
    }

    pub fn finish_arming(&mut self, scene: &mut Scene) {
        self.values.finish_arming(scene);
    }

    pub fn note_signal(&mut self, tasks: &mut Tasks, tid: Tid, signal: i32) {
        self.preemptions.note_signal(tasks, tid, signal);
    }

    pub fn note_mapping(&mut self, space: SpaceId, mapped: AddrRange, is_anonymous: bool, scene: &Scene) {
        for instance in scene.watches.table().owned_by(space, None) {
            if instance.range.is_some_and(|range| range.overlaps(mapped)) {
                self.values.remapped(instance, is_anonymous, scene.tasks);
            }
        }
    }

    /// Reads the watched places of `spaces`, to be compared once every trap so far has been added.
    pub fn read_values(&mut self, spaces: &[SpaceId], scene: &mut Scene) -> Readings {
        // Values are not kept up in either case.
        let spaces = if scene.can.counts_only || self.has_enough() { &[] } else { spaces };
        for &space in spaces.iter().filter(|_| !scene.can.watches_kernel) {
            scene.tasks.catch_up_on_mappings(space);
        }
        let table = scene.watches.table();
        self.values
            .read(spaces.iter().flat_map(|&space| table.instances(space).chain(table.probes(space))), scene)
    }

    /// Reports what nothing explains. Gives the readings that must be compared once more to tell.
    /// `stops_wait` says that some thread may have stopped for a trap, and has yet to be heard.
    pub fn compare_values(&mut self, readings: Readings, stops_wait: bool, scene: &mut Scene) -> Readings {
        if self.has_enough() {
            return Readings::default();
        }
        self.take_counts(scene);
        let (unexplained, suspect) =
            self.values.compare(readings, scene, |it| stops_wait || self.assembler.is_assembling(it));
        for change in unexplained {
            self.release_hits(scene);
            self.add_unexplained(change, scene);
        }
        suspect
    }

    fn add_unexplained(&mut self, Unexplained { instance, old, new }: Unexplained, scene: &mut Scene) {
        if is_given_back(&instance, &new) || self.has_enough() {
            return;
        }
        let range = instance.range.unwrap_or_default();
        let changed = AddrRange::of_offsets(range.addr, old.difference(&new));
        if instance.whole().is_some() || instance.placed.shows_parts() {
            let observed = observed(&instance, (instance.space, u64::MAX), (&old, &new), scene);
            let whole = instance.whole().unwrap_or(&instance);
            let changed = self.add_changes(whole, changed.into_iter(), &observed, whole.is_wide(), scene);
            if whole.is_wide() {
                self.probe(&changed, std::slice::from_ref(whole), &observed, scene);
            }
            return;
        }
        self.suspicious_changes +=
            u64::from(self.judge.could_be_hit(&instance, (&old, &new), &self.ledger, scene));
        let part = part_of(&instance, range, changed.unwrap_or(range));
        self.tell_of_change(Change { part, ..self.composer.change(&instance, old, new, scene) });
    }

    /// Does what is due a few times a second. Every trap from before the previous call has been added.
    pub fn tick(&mut self, scene: &mut Scene) {
        for (change, has_waited) in std::mem::take(&mut self.last_changes) {
            if has_waited {
                self.add_unexplained(change, scene);
            } else {
                self.last_changes.push((change, true));
            }
        }
        self.values.sweep();
    }

    /// Closes the books, once no breakpoint is left.
    pub fn close(&mut self, scene: &mut Scene) {
        self.finish_accesses(|_| true, scene);
        for (change, _) in std::mem::take(&mut self.last_changes) {
            self.add_unexplained(change, scene);
        }
        self.take_counts(scene);
        for (watch, count) in self.ledger.take_open() {
            debug_assert_eq!(count, 0, "traps of watch {watch} ended nowhere");
            self.ledger.add(watch, Reason::Lost, count);
            self.tell_of_loss(Some(watch), count);
        }
    }
}
