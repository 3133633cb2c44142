//! Takes each trap through the assembler and the judge, to its end in the ledger.

use super::assembler::{Assembler, Candidate, Sighting, Standing};
use super::judge::{Certainty, Judge};
use super::ledger::{Ledger, Reason};
use super::preemption::Preemptions;
use super::values::{Heirs, Unexplained, Values};
use super::{Filters, Readings, Scene};
use crate::arming::{Firing, Unrecorded};
use crate::model::{
    Access, AddrRange, Change, Comm, Error, Event, GapKind, Hit, Instance, Purpose, Registers, Remark,
    SpaceId, Tid, Trap, ValueSource, WatchId,
};
use crate::plan::{Assignment, Capabilities};
use crate::target::Tasks;
use crate::watch::{self, Ending, Entry, Trigger};
use smallvec::SmallVec;
use std::rc::Rc;
use std::sync::Arc;

/// An exclusive store fails whenever it traps, so this many in a row mean that the thread is stuck.
const LIVELOCK_TRAPS: u32 = 200;

/// A thread that is held at a hit of a watch that stops.
pub struct Halt {
    pub hit: Hit,
    /// The registers at the access. On x86-64 they are those just after it.
    pub registers: Option<Registers>,
}

/// What comes out of the pipeline, for the later steps of the loop.
pub enum Finding {
    Event(Event),
    Halt(Box<Halt>),
    Remark(Remark),
    Trigger(Trigger),
}

pub struct Hits {
    assembler: Assembler,
    values: Values,
    judge: Judge,
    ledger: Ledger,
    preemptions: Preemptions,
    findings: Vec<Finding>,
    /// How many unexplained changes could have been hits.
    suspicious_changes: u64,
    start_ns: u64,
    last_comm: (Comm, Arc<str>),
}

impl Hits {
    /// Hits are timed from `start_ns`.
    pub fn new(filters: Filters, start_ns: u64) -> Self {
        Self {
            assembler: Assembler::default(),
            values: Values::default(),
            judge: Judge::new(filters),
            ledger: Ledger::default(),
            preemptions: Preemptions::default(),
            findings: Vec::new(),
            suspicious_changes: 0,
            start_ns,
            last_comm: (Comm::default(), "".into()),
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
                space: process,
                purpose: purpose.clone(),
                trap: Rc::new(trap.clone()),
            })
            .collect();
        let mut instances = instances.into_iter().peekable();
        while let Some((instance, standing)) = instances.next() {
            let watch = instance.watch;
            self.ledger.enter(watch);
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
            if twin.is_some_and(|index| chosen[index].1 != Standing::Gone) {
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
        self.judge_finished(scene);
        if let Some(range) = instance.range.filter(|_| crate::arch::TRAPS_BEFORE_ACCESS) {
            let space = scene.tasks.kernel_space().unwrap_or(space);
            if self.values.history(&instance, range, space).exclusives_in_a_row() == LIVELOCK_TRAPS {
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
        self.judge_finished(scene);
    }

    fn judge_finished(&mut self, scene: &mut Scene) {
        while let Some(mut candidate) = self.assembler.next_finished() {
            let watch = candidate.instance.watch;
            match self.judge.judge(&mut candidate, &self.ledger, scene) {
                Ok(certainty) => self.report(candidate, certainty, scene),
                Err(reason) => self.ledger.end_as(watch, reason),
            }
        }
    }

    fn report(&mut self, mut candidate: Candidate, certainty: Certainty, scene: &mut Scene) {
        let stack = candidate.stack(scene);
        let Candidate { trap, instance, range, space, accessor, mut seen, .. } = candidate;
        let (symbol, note) = scene.explainers.describe(
            scene.tasks,
            space,
            (&trap, &accessor),
            (range, &instance.placed.label),
        );
        let comm = trap.comm.unwrap_or_default();
        if comm != self.last_comm.0 {
            self.last_comm = (comm, comm.text().into());
        }
        if seen.source == ValueSource::None {
            seen.new.forget();
        }
        let instruction = accessor.instruction.as_ref();
        let executed = (seen.access == Access::Execute).then_some(range.addr);
        let hit = Hit {
            place: instance.placed.clone(),
            time_ns: trap.time_ns.saturating_sub(self.start_ns),
            pid: trap.pid.0,
            tid: trap.tid.0,
            comm: self.last_comm.1.clone(),
            cpu: trap.cpu,
            addr: range.addr,
            symbol,
            access: seen.access,
            in_kernel: trap.in_kernel,
            old: seen.old,
            new: seen.new,
            value_source: seen.source,
            ip: instruction.map(|instruction| instruction.addr).or(executed),
            instruction: instruction.map(|instruction| instruction.text.clone()),
            stack,
            undecided: certainty == Certainty::Undecided,
            note: note.filter(|_| seen.access.writes()).map(Arc::from),
        };
        self.ledger.end_as_hit(instance.watch, &hit);
        let table = scene.watches.table();
        if table.is_enabled(instance.watch) && table.watch(instance.watch).stops {
            self.findings.push(Finding::Halt(
                Halt { hit: hit.clone(), registers: trap.user_context().copied() }.into(),
            ));
        }
        self.findings.push(Finding::Event(Event::Hit(hit)));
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
                self.add_counts(instance, counts);
            }
            match instances[..] {
                // A hook that has fired at all has done its work.
                [] if assignment.is_some() => {}
                [only] => self.tell_of_loss(Some(only.watch), counts.lost),
                _ => self.tell_of_loss(None, counts.lost),
            }
        }
    }

    fn add_counts(&mut self, instance: &Instance, counts: Unrecorded) {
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
            self.values.history(instance, range, instance.space).record_unseen(traps, lost > 0);
        }
        if lost > 0 {
            self.values.note_loss(instance.watch);
        }
    }

    /// Keeps up with the table.
    pub fn follow(&mut self, journal: &[Entry], tasks: &Tasks, can: &Capabilities) {
        let heirs = Heirs {
            have_run: can.inherits(),
            may_be_filtered: can.filters,
            allows_functions: self.judge.allows_functions(),
        };
        for entry in journal {
            self.values.follow(entry, tasks, heirs);
            if let Entry::Retracted(watch) = entry {
                self.ledger.forget(*watch);
            }
        }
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
        self.values.read(spaces.iter().flat_map(|&space| table.instances(space)), scene)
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
        for Unexplained { instance, old, new } in unexplained {
            self.ledger.add_change();
            self.suspicious_changes +=
                u64::from(self.judge.could_be_hit(&instance, (&old, &new), &self.ledger, scene));
            let time_ns = scene.tasks.now().saturating_sub(self.start_ns);
            self.findings.push(Finding::Event(Event::Change(Change {
                place: instance.placed.clone(),
                time_ns,
                old,
                new,
            })));
        }
        suspect
    }

    pub fn sweep(&mut self) {
        self.values.sweep();
    }

    /// Closes the books, once no breakpoint is left.
    pub fn close(&mut self, scene: &mut Scene) {
        self.finish_accesses(|_| true, scene);
        self.take_counts(scene);
        for (watch, count) in self.ledger.take_open() {
            debug_assert_eq!(count, 0, "traps of watch {watch} ended nowhere");
            self.ledger.add(watch, Reason::Lost, count);
            self.tell_of_loss(Some(watch), count);
        }
    }
}
