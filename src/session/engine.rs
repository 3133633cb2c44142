//! The loop. One turn polls, assembles hits, runs triggers, applies their changes, reconciles the
//! registers and releases a thread, in that order. No step calls back into an earlier one: what it
//! wants of those, it schedules for a later turn.

use super::catch::{Catch, Crashed};
use super::crashes::Crashes;
use super::overhead::{Cause, Overhead};
use super::reconciler::{self, Reconciler};
use super::reporter::Reporter;
use super::state::RunState;
use super::timeline::{Batch, Step, Timeline};
use crate::arming::wide::{Release, WideBackends};
use crate::arming::{Arming, Firing};
use crate::explain::Explainers;
use crate::hits::{self, Finding, Hits, Readings};
use crate::model::{
    Activity, Context, Error, Event, GapKind, Hook, Instance, Pid, Purpose, Record, Remark, Result, SpaceId,
    Summary, Tid, Trap, WatchId,
};
use crate::plan::{Assignment, Planner, admission};
use crate::target::{Exit, StopReason, TargetEvent, Tasks, Transition};
use crate::watch::{Announcement, Change, Ending, Surroundings, Trigger, Watches};
use std::sync::Arc;

const MILLISECOND: u64 = 1_000_000;
const TICK: u64 = 50 * MILLISECOND;
/// Long enough for a store's trap to have been recorded.
const TRAP_DELAY: u64 = 3 * MILLISECOND;
const FINAL_COMPARISONS: u32 = 20;

/// The parts of a session. Each owns its state; this only hands one's results to the next.
pub struct Engine {
    pub(super) tasks: Tasks,
    pub(super) watches: Watches,
    pub(super) hits: Hits,
    pub(super) explainers: Explainers,
    pub(super) state: RunState,
    pub(super) reporter: Reporter,
    planner: Planner,
    pub(super) arming: Arming,
    pub(super) wide: WideBackends,
    reconciler: Reconciler,
    timeline: Timeline,
    crashes: Crashes,
    pub(super) overhead: Overhead,
    activity: Activity,
    max_rate: u64,
    /// `None` while a tick is scheduled.
    next_tick: Option<u64>,
}

/// What a turn had to do.
#[derive(Clone, Copy, Default)]
pub struct Turn {
    pub had_traps: bool,
    pub had_stop: bool,
    /// There is more to do at once.
    pub is_busy: bool,
}

/// What an engine is made from.
pub struct Setup {
    pub tasks: Tasks,
    pub planner: Planner,
    pub arming: Arming,
    pub hits: Hits,
    pub state: RunState,
    pub reporter: Reporter,
    pub activity: Activity,
    pub max_rate: u64,
}

impl Engine {
    /// Watches can be placed in `spaces`.
    pub fn new(setup: Setup, spaces: &[SpaceId]) -> Self {
        let Setup { tasks, planner, arming, hits, state, reporter, activity, max_rate } = setup;
        let mut watches = Watches::default();
        for &space in spaces {
            watches.apply(Change::AddSpace { space, loader_hook: tasks.space(space).loader().hook });
        }
        let (explainers, wide, reconciler, timeline, crashes, overhead) = Default::default();
        Self {
            tasks,
            watches,
            hits,
            explainers,
            state,
            reporter,
            planner,
            arming,
            wide,
            reconciler,
            timeline,
            crashes,
            overhead,
            activity,
            max_rate,
            next_tick: Some(0),
        }
    }

    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    pub fn summary(&self) -> Summary {
        let totals = self.reporter.summary(&self.hits, self.watches.table(), self.covered());
        Summary { overhead: self.overhead.share(), ..totals }
    }

    fn covered(&self) -> u64 {
        self.tasks.contexts_seen().saturating_sub(self.reconciler.contexts_refused())
    }

    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    pub fn schedule(&mut self, step: Step) {
        self.timeline.schedule(self.tasks.now(), step);
    }

    pub fn turn(&mut self) -> Turn {
        let now = self.tasks.now();
        if !self.state.is_all_stop() && self.next_tick.take_if(|due| *due <= now).is_some() {
            self.timeline.schedule(now, Step::Tick);
        }
        self.overhead.advance(now, !self.state.is_all_stop());
        self.schedule_wide(now);
        let Batch { firings, step } = self.timeline.next(self.tasks.inferior(), &mut self.arming);
        let mut turn = Turn { had_traps: !firings.is_empty(), ..Turn::default() };
        if firings.is_empty() && step.is_none() {
            return Turn { is_busy: self.timeline.is_busy(now), ..turn };
        }
        let stopped = match step {
            Some((_, Step::Target(TargetEvent::Stopped { tid, reason }))) => Some((tid, reason)),
            _ => None,
        };
        let scan_began = matches!(step, Some((_, Step::Scan))).then(|| self.tasks.now());
        turn.had_stop = stopped.is_some();
        turn.is_busy = step.is_some();

        self.overhead.begin_turn(matches!(step, Some((_, Step::Fault(_)))));
        self.assemble(firings, stopped);
        let mut triggers = self.take_findings();
        if let Some((time, step)) = step {
            let more = self.take_step(time, step);
            triggers.extend(self.take_findings().into_iter().chain(more));
        }
        self.react(triggers);
        self.reconcile_or_note();
        self.release(stopped);
        self.overhead.end_turn(turn.had_stop, self.tasks.now() - now);
        scan_began.into_iter().for_each(|start| self.wide.end_round(start, self.tasks.now()));
        Turn { is_busy: turn.is_busy || self.timeline.is_busy(now), ..turn }
    }

    fn schedule_wide(&mut self, now: u64) {
        if self.timeline.has(|step| matches!(step, Step::Fault(_) | Step::Scan)) {
            return;
        }
        if !self.state.is_all_stop() && self.wide.next_scan_ns().is_some_and(|due| due <= now) {
            self.timeline.schedule(now, Step::Scan);
        } else if let Some(space) = self.wide.next_fault() {
            self.timeline.schedule(now, Step::Fault(space));
        }
    }

    /// Sleeps until there may be something to do. While traps stream in, waking for each would cost
    /// the target an interrupt, so with `batches` they are left to gather.
    pub fn wait(&mut self, batches: bool) {
        let sources = [self.arming.readiness().filter(|_| !batches), self.wide.readiness()];
        let sources: Vec<_> = sources.into_iter().flatten().collect();
        self.tasks.inferior().wait(&sources, if batches || !self.timeline.is_idle() { 1 } else { 10 });
    }

    fn with_hits<T>(&mut self, work: impl FnOnce(&mut Hits, &mut hits::Scene) -> T) -> T {
        let Self { planner, tasks, explainers, arming, wide, watches, hits, .. } = self;
        work(hits, &mut hits::Scene { can: planner.capabilities(), tasks, explainers, arming, wide, watches })
    }

    fn assemble(&mut self, mut firings: Vec<Firing>, stopped: Option<(Tid, StopReason)>) {
        self.overhead.add(Cause::Traps, firings.len() as u64, 0, 0);
        if let Some((tid, reason)) = stopped
            && let Some(space) = self.tasks.space_of_thread(tid)
        {
            let (memory, threads) = self.tasks.memory_and_threads(space);
            let (collected, failure) = self.arming.collect((tid, reason), memory, threads);
            firings.extend(collected);
            let pid = self.tasks.thread_info(tid).unwrap_or_default().pid;
            firings.extend(self.arming.uprobes().collect(space, pid, tid));
            if let Some(error) = failure {
                self.reconciler.left_unarmed(Context::Thread(tid), &error);
            }
            self.wide.thread_stopped(tid, &mut self.tasks);
            let cause = self.cause_of_stop(tid, &firings);
            self.overhead.blame_turn(cause);
        }
        let is_congested = self.is_congested();
        self.with_hits(|hits, scene| {
            for firing in firings {
                hits.add(firing, is_congested, scene);
            }
            if let Some((tid, reason)) = stopped {
                hits.thread_stopped(tid, reason, scene);
            }
        });
    }

    fn is_congested(&mut self) -> bool {
        self.planner.capabilities().streams && self.reporter.output().is_stalled_too_long()
    }

    /// Hands out what the hits have come to, and gives the triggers that they call for.
    fn take_findings(&mut self) -> Vec<Trigger> {
        let mut triggers = Vec::new();
        if self.wide.has_seen_any() {
            let is_congested = self.is_congested();
            self.with_hits(|hits, scene| hits.take_wide(is_congested, scene));
        }
        for finding in self.hits.take_findings() {
            match finding {
                Finding::Event(event) => self.reporter.event(event),
                Finding::Halt(halt) => self.state.add_halt(*halt),
                Finding::Remark(remark) => self.remark(remark),
                Finding::Trigger(Trigger::Fired { purpose: Purpose::Hook(Hook::Waypoint), trap, .. }) => {
                    trap.registers
                        .into_iter()
                        .for_each(|at| self.state.offer((trap.pid, trap.tid), Catch::Waypoint(at.into())));
                }
                Finding::Trigger(trigger) => triggers.push(trigger),
                Finding::NeighbourWrite(instances, addr) => self.overhead.note_neighbour(instances, addr),
            }
        }
        self.wide.take_remarks().into_iter().for_each(|remark| self.remark(remark));
        for instance in self.wide.take_demoted() {
            self.announce(Announcement {
                event: Event::Armed(instance.placed.clone()),
                moved: None,
                instance: Some(instance),
            });
        }
        // A call's push of its return address and its entry hook can come in one stop: the old call
        // must end before the new one begins.
        triggers.sort_by_key(|trigger| matches!(trigger, Trigger::Fired { .. }));
        triggers
    }

    fn announce(&mut self, mut announcement: Announcement) {
        if let Event::Armed(placed) = &mut announcement.event
            && announcement.instance.as_ref().map_or(!placed.fits(), |instance| instance.is_wide())
        {
            self.wide.describe(
                Arc::make_mut(placed),
                announcement.instance.as_deref(),
                self.planner.capabilities(),
            );
        }
        self.reporter.announce(announcement);
    }

    pub fn remark(&mut self, remark: Remark) {
        self.reporter.remark(remark, self.watches.table());
    }

    /// Judges the accesses that could still have further traps, as far as `is_over` says that they will not.
    pub fn finish_accesses(&mut self, is_over: impl Fn(&Trap) -> bool) {
        self.with_hits(|hits, scene| {
            hits.finish_accesses(is_over, scene);
            hits.take_counts(scene);
        });
        // Only a trap calls for a trigger.
        self.take_findings();
    }

    /// Reports the hits that were waiting for other threads' traps, once every thread is held.
    pub fn release_hits(&mut self) {
        self.with_hits(Hits::release_hits);
        self.take_findings();
    }

    fn take_step(&mut self, time: u64, step: Step) -> Vec<Trigger> {
        match step {
            Step::Target(event) => return self.follow_target(time, event),
            Step::Throttled(assignments) => return self.cool_off(&assignments),
            Step::Tick => self.tick(time),
            Step::Compare { readings, retries } => self.compare(time, readings, retries),
            Step::AwaitProgram { pid, waited_ns } => return self.await_program(pid, waited_ns),
            Step::Fault(space) => {
                let Self { wide, tasks, explainers, .. } = self;
                wide.serve(space, tasks, &mut |contents, registers| {
                    explainers.store((space, contents), registers)
                });
            }
            Step::Scan => self.scan(|_| true),
            Step::Barrier => {}
        }
        Vec::new()
    }

    /// Every trap up to `time` has been assembled.
    fn tick(&mut self, time: u64) {
        let start = self.tasks.now();
        // A held thread's string instruction goes on when it is released, however late that is.
        self.finish_accesses(|trap| trap.time_ns + TICK / 2 < time && (trap.in_kernel || !trap.held));
        self.arming.uprobes().check(|_| true);
        self.arming.uprobes().take_remarks().into_iter().for_each(|remark| self.remark(remark));
        self.arming.sweep();
        self.wide.tick(&mut self.tasks);
        self.with_hits(Hits::tick);
        self.survey(0);
        if self.overhead.is_period_over() {
            self.judge_overhead();
        }
        self.reporter.tick(self.tasks.now(), &self.hits, self.watches.table(), self.covered());
        // With very many processes, looking at each must not come to take most of the time.
        let end = self.tasks.now();
        self.next_tick = Some(end + TICK.max((end - start) * 20));
    }

    /// Looks for what no event tells of. With `retries`, this is the last look at the places' values.
    pub fn survey(&mut self, retries: u32) {
        let mut events = Vec::new();
        self.tasks.inferior().survey(&mut events);
        for event in events {
            self.schedule(Step::Target(event));
        }
        self.read_values(&self.watches.table().spaces(), retries);
    }

    pub fn survey_finally(&mut self) {
        self.scan(|_| true);
        self.wide.audit_finally(None, &self.tasks);
        self.survey(FINAL_COMPARISONS);
    }

    fn scan(&mut self, is_meant: impl Fn(&Instance) -> bool) {
        let table = self.watches.table();
        let probed = |instance: &Instance| {
            let own = table
                .probes(instance.space)
                .iter()
                .filter(|it| it.whole().is_some_and(|it| **it == *instance));
            own.filter_map(|probe| probe.range).collect()
        };
        let has_trap_in_flight = |instance: &Instance| {
            let mut threads = self.tasks.threads_of(instance.space).into_iter();
            threads.any(|tid| self.arming.in_flight(Context::Thread(tid)).next().is_some())
        };
        self.wide.scanner().compare(is_meant, probed, has_trap_in_flight, &self.tasks);
    }

    fn read_values(&mut self, spaces: &[SpaceId], retries: u32) {
        let readings = self.with_hits(|hits, scene| hits.read_values(spaces, scene));
        if !readings.is_empty() {
            self.schedule(Step::Compare { readings, retries });
        }
    }

    fn compare(&mut self, time: u64, readings: Readings, retries: u32) {
        let stops_wait = !self.timeline.has_heard_all_by(time);
        let suspect = self.with_hits(|hits, scene| hits.compare_values(readings, stops_wait, scene));
        if retries > 0 && !suspect.is_empty() {
            self.timeline.schedule(
                self.tasks.now() + TRAP_DELAY,
                Step::Compare { readings: suspect, retries: retries - 1 },
            );
        }
    }

    /// Nothing holds such a process at its exec or at its loader, so it is looked at, less and less often.
    fn await_program(&mut self, pid: Pid, waited_ns: u64) -> Vec<Trigger> {
        let now = self.tasks.now();
        let transitions = self.tasks.adopt_new_program(pid);
        let mut triggers: Vec<_> =
            transitions.into_iter().filter_map(|it| self.follow_transition(now, it)).collect();
        let Some(space) = self.tasks.find_space_of(pid) else { return triggers };
        let is_in_exec = self.tasks.is_in_exec(space);
        if is_in_exec || !self.tasks.space(space).loader().ready {
            let delay = waited_ns.clamp(MILLISECOND / 4, TICK);
            self.timeline.schedule(now + delay, Step::AwaitProgram { pid, waited_ns: waited_ns + delay });
            let trap = Trap { time_ns: now, ..Trap::default() }.into();
            triggers.extend((!is_in_exec).then_some(Trigger::Fired {
                space,
                purpose: Purpose::Hook(Hook::Loader),
                trap,
            }));
        }
        triggers
    }

    fn cool_off(&mut self, throttled: &[Assignment]) -> Vec<Trigger> {
        let purposes = throttled.iter().flat_map(|assignment| assignment.purposes.iter());
        let mut watches: Vec<WatchId> = purposes.filter_map(|purpose| purpose.watch()).collect();
        watches.retain(|&watch| self.watches.table().is_enabled(watch));
        watches.sort_unstable();
        watches.dedup();
        let rate = self.max_rate;
        let mut triggers = Vec::new();
        for watch in watches {
            let cause = format!("The watch disarmed itself when its rate passed {rate} hits a second");
            self.remark(Remark::gap(Some(watch), GapKind::Disarmed, cause));
            let reason = format!(
                "its rate passed {rate} hits a second, which slows the whole machine; --max-rate sets the limit"
            );
            triggers.push(Trigger::Direct(Change::Disable {
                watch,
                reason: Some(reason),
                ending: Ending::Released,
            }));
        }
        triggers
    }

    fn follow_target(&mut self, time: u64, event: TargetEvent) -> Vec<Trigger> {
        match event {
            TargetEvent::Mapped { .. }
            | TargetEvent::Stopped { reason: StopReason::Held | StopReason::Stepped, .. } => {
                log::trace!("{event:?}")
            }
            _ => log::debug!("{event:?}"),
        }
        // An access that waits for further traps needs its thread's space to become a hit.
        match event {
            TargetEvent::Stopped { tid, reason } => self.thread_stopped(tid, reason),
            TargetEvent::ThreadExited(tid) => {
                self.state.thread_ended(tid);
                self.with_hits(|hits, scene| hits.thread_ended(tid, scene));
            }
            TargetEvent::Exec { pid, .. } | TargetEvent::ProcessExited { pid, .. } => {
                self.with_hits(|hits, scene| hits.finish_accesses(|trap| trap.pid == pid, scene));
                if let TargetEvent::Exec { traced: true, .. } = event {
                    self.state.offer((pid, pid.leader()), Catch::Exec);
                }
            }
            TargetEvent::Cloned { parent_pid, parent, pid, traced: true, .. } if pid != parent_pid => {
                self.state.offer((parent_pid, parent), Catch::Fork(pid));
            }
            _ => {}
        }
        let exited =
            if let TargetEvent::ProcessExited { pid, exit } = event { Some((pid, exit)) } else { None };
        let triggers =
            self.tasks.apply(event).into_iter().filter_map(|it| self.follow_transition(time, it)).collect();
        if let Some((pid, exit)) = exited {
            self.process_exited(pid, exit);
        }
        triggers
    }

    fn thread_stopped(&mut self, tid: Tid, reason: StopReason) {
        let pid = self.tasks.thread_info(tid).map_or(Pid(tid.0), |thread| thread.pid);
        let (thread, is_command) = ((pid, tid), self.state.command() == Some(pid));
        let is_diverted =
            matches!(reason, StopReason::Signal(_) | StopReason::JobControl | StopReason::Exiting { .. });
        self.state.offer(thread, if is_diverted { Catch::Diverted } else { Catch::Stepped });
        match reason {
            StopReason::Held if self.state.catches().system_calls => {
                if let Some(tracer) = self.tasks.threads().tracer().filter(|it| it.is_at_system_call(tid)) {
                    self.state.offer(thread, Catch::SystemCall(tracer.entered_call(tid)));
                }
            }
            StopReason::Signal(info) => {
                self.state.note_signal(info.signal, self.tasks.now());
                self.hits.note_signal(&mut self.tasks, tid, info.signal);
                let crashed = self.crashes.at_signal(thread, info, &mut self.tasks, &mut self.explainers);
                self.report_crash(crashed, true);
            }
            StopReason::JobControl if is_command => self.state.note_job_stop(),
            StopReason::Exiting { signal } => {
                // Its memory is about to go, if it takes the process with it.
                let ends_all =
                    |space: &SpaceId| tid == pid.leader() || self.tasks.is_last_thread(*space, tid);
                let ending = self.tasks.space_of_thread(tid).filter(ends_all);
                self.scan(|it| Some(it.space) == ending || it.owner == Some(Context::Thread(tid)));
                let crashed =
                    self.crashes.at_exit(thread, (signal, is_command), &mut self.tasks, &mut self.explainers);
                if let Some(space) = ending {
                    self.wide.audit_finally(Some(space), &self.tasks);
                    self.arming.uprobes().check(|it| it == space);
                    self.read_values(&[space], FINAL_COMPARISONS);
                }
                self.report_crash(crashed, true);
                if ending.is_some() && signal.is_none() {
                    self.state.offer(thread, Catch::Exit);
                }
            }
            _ => {}
        }
    }

    fn process_exited(&mut self, pid: Pid, exit: Option<Exit>) {
        let is_command = self.state.command() == Some(pid);
        if let Some(exit) = exit.filter(|_| is_command || self.tasks.first() == Some(pid)) {
            if let (Exit::Signal(signal), true) = (exit, is_command && self.planner.capabilities().inherits())
            {
                let (thread, end) = ((pid, pid.leader()), (Some(signal), true));
                let crashed = self.crashes.at_exit(thread, end, &mut self.tasks, &mut self.explainers);
                self.report_crash(crashed, false);
            }
            self.state.set_exit(exit);
        }
        self.crashes.process_ended(pid);
        if self.tasks.first() == Some(pid) && self.tasks.has_processes() && !self.tasks.awaits_processes() {
            let note = "the process has ended; watching goes on until its children, and any others, \
                        have too (Ctrl-C ends it)";
            self.reporter.output().note(note);
        }
        if self.is_target_gone() {
            self.state.end();
        }
    }

    /// Whether every process that was followed has ended, or for the kernel its command.
    pub fn is_target_gone(&self) -> bool {
        let has_run = self.tasks.first().is_some() || self.state.exit().is_some();
        has_run
            && !self.tasks.has_processes()
            && !self.tasks.awaits_processes()
            && self.state.command().is_none()
    }

    fn report_crash(&mut self, crashed: Option<Crashed>, is_held: bool) {
        let Some(mut crashed) = crashed else { return };
        self.finish_accesses(|_| true);
        crashed.crash.last_writes = self.hits.ledger().last_writes();
        self.reporter.output().push(Record::Crash(crashed.crash.clone().into()));
        if is_held {
            self.state.offer((Pid(crashed.crash.pid), Tid(crashed.crash.tid)), Catch::Crash(crashed.into()));
        }
    }

    fn follow_transition(&mut self, time: u64, transition: Transition) -> Option<Trigger> {
        match transition {
            Transition::Forked(fork) => {
                self.arming.uprobes().forked(fork.parent, fork.child);
                self.watches.table().has_space(fork.parent).then_some(Trigger::Forked(fork))
            }
            Transition::ProgramReplaced { old, new, name } => {
                Some(Trigger::ProgramReplaced { old, new, name })
            }
            Transition::Joined(space) => Some(Trigger::Joined(space)),
            Transition::AwaitsProgram(pid) => {
                self.tasks.find_space_of(pid).inspect(|&space| self.reconciler.note_exec(time, space));
                self.schedule(Step::AwaitProgram { pid, waited_ns: 0 });
                None
            }
            Transition::Inherited { parent, child } => {
                self.reconciler.inherited(time, parent, child);
                None
            }
            Transition::SpaceEnded(space) => {
                self.reconciler.space_ended(space, &mut self.arming);
                self.wide.space_ended(space);
                Some(Trigger::Direct(Change::DropSpace(space)))
            }
            Transition::ContextStarted(space, context) => {
                self.reconciler.context_started(space, context, &self.tasks);
                Some(Trigger::NewOwner(space, context))
            }
            Transition::ThreadLeaves(space, tid) => {
                self.with_reconciler(|reconciler, parts| reconciler.thread_leaves(space, tid, parts));
                None
            }
            Transition::ThreadPointerSet(space, context) => Some(Trigger::NewOwner(space, context)),
            Transition::ContextEnded(space, context) => {
                context.tid().into_iter().for_each(|tid| self.wide.thread_ended(space, tid, &mut self.tasks));
                self.with_reconciler(|reconciler, parts| reconciler.context_ended(space, context, parts));
                Some(Trigger::Direct(Change::DropOwner(space, context)))
            }
            Transition::Mapped { space, range, is_anonymous } => {
                self.with_hits(|hits, scene| hits.note_mapping(space, range, is_anonymous, scene));
                (!is_anonymous).then_some(Trigger::FileMapped(space, range.addr))
            }
            Transition::ModulesChanged { unloaded } => {
                self.explainers.forget_all();
                Some(Trigger::ModulesChanged { unloaded, at_ns: time })
            }
            Transition::Remark(remark) => {
                self.remark(remark);
                None
            }
        }
    }

    fn with_watches<T>(&mut self, work: impl FnOnce(&mut Watches, &mut Surroundings) -> T) -> T {
        let Self { tasks, explainers, planner, activity, hits, state, watches, .. } = self;
        let hits = &|watch| hits.ledger().hits(watch);
        work(
            watches,
            &mut Surroundings { tasks, explainers, planner, activity, hits, starting: state.is_starting() },
        )
    }

    pub fn react(&mut self, triggers: Vec<Trigger>) {
        if triggers.is_empty() {
            return;
        }
        let reaction = self.with_watches(|watches, around| watches.react(triggers, around));
        reaction.remarks.into_iter().for_each(|remark| self.remark(remark));
        self.with_hits(|hits, scene| reaction.returns.into_iter().for_each(|it| hits.add_return(it, scene)));
        reaction.failure.into_iter().for_each(|failure| self.state.fail(failure));
    }

    /// Places enabled watches in every space, and arms them: all or none.
    pub fn arm(&mut self, watches: &[WatchId]) -> Result<()> {
        let remarks = self.with_watches(|table, around| table.place_everywhere(watches, around))?;
        let (table, traced) = (self.watches.table(), self.planner.traced());
        let needs_hold =
            |space| table.instances(space).any(|instance| traced.needs_held_thread(&table.wanted(instance)));
        if self.planner.capabilities().can_start_tracing() && table.spaces().into_iter().any(needs_hold) {
            return Err(admission::no_held_thread(self.planner.capabilities()));
        }
        remarks.into_iter().for_each(|remark| self.remark(remark));
        self.reconcile(true)
    }

    fn with_reconciler<T>(&mut self, work: impl FnOnce(&mut Reconciler, &mut reconciler::Parts) -> T) -> T {
        let Self { watches, planner, tasks, arming, reconciler, .. } = self;
        work(reconciler, &mut reconciler::Parts { table: watches.table(), planner, tasks, arming })
    }

    /// Brings the values, the registers and the user up to date with the table. A breakpoint that
    /// cannot be set is a gap; or if it `must_succeed`, the error.
    pub fn reconcile(&mut self, must_succeed: bool) -> Result<()> {
        let journal = self.watches.take_journal();
        self.with_hits(|hits, scene| hits.follow(&journal, scene));
        self.reconciler.follow(&journal, &self.tasks);
        let Self { watches, planner, tasks, arming, wide, .. } = self;
        Reconciler::follow_wide(
            &journal,
            wide,
            &mut reconciler::Parts { table: watches.table(), planner, tasks, arming },
        );
        let outcome = self.with_reconciler(|reconciler, parts| reconciler.reconcile(must_succeed, parts));
        self.with_hits(Hits::finish_arming);
        if self.explainers.take_code_changed()
            && let Some(filter) = self.arming.kernel_filter()
        {
            filter.forget_sites();
        }
        let result = outcome.refusal.map_or(Ok(()), Err);
        if result.is_ok() && !self.state.has_failed() {
            outcome.remarks.into_iter().for_each(|remark| self.remark(remark));
            self.take_findings();
            for announcement in self.watches.announce(&journal, &self.tasks) {
                self.announce(announcement);
            }
        }
        for space in self.tasks.sweep() {
            self.explainers.forget(space);
        }
        result.and_then(|()| self.replace_failed_uprobes(must_succeed))
    }

    /// Has debug registers take over the hooks whose uprobes do not fire, before any held thread goes on.
    fn replace_failed_uprobes(&mut self, must_succeed: bool) -> Result<()> {
        let fallbacks = self.arming.uprobes().take_fallbacks();
        if fallbacks.is_empty() {
            return Ok(());
        }
        let triggers = fallbacks.into_iter().map(|it| Trigger::UprobeFailed {
            space: it.space,
            watch: it.watch,
            function: it.function,
            made: it.made,
        });
        self.react(triggers.collect());
        self.reconcile(must_succeed)
    }

    /// A refusal is a gap, unless the session is still starting: then it fails.
    pub fn reconcile_or_note(&mut self) {
        if let Err(error) = self.reconcile(self.state.is_starting()) {
            self.state.fail(error);
        }
    }

    /// Every thread is traced and held by now, and gets breakpoints of its own.
    pub fn stop_inheriting(&mut self) {
        self.planner = self.planner.traced();
        self.tasks.stop_inheriting();
        self.with_reconciler(Reconciler::stop_inheriting);
        self.reconcile_or_note();
    }

    fn release(&mut self, stopped: Option<(Tid, StopReason)>) {
        if self.hits.has_enough() {
            self.state.end();
        }
        if self.state.is_starting() && !self.is_loading() {
            self.state.stop_all();
        }
        if let Some((tid, reason)) = stopped {
            let release = match reason {
                StopReason::Exiting { .. } => Release::Exits,
                _ if self.state.keeps(tid) => Release::StaysHeld,
                _ => Release::Runs,
            };
            if self.wide.before_release(tid, release, &mut self.tasks) {
                self.take_findings();
            }
            self.state.release_or_keep(tid, reason, self.tasks.threads());
        }
    }

    /// Whether some watched program's libraries have yet to be loaded.
    pub fn is_loading(&self) -> bool {
        self.watches.table().spaces().into_iter().any(|space| !self.tasks.space(space).loader().ready)
    }

    /// Closes the books, once no breakpoint is left and every trap has been read.
    pub fn close(&mut self) {
        self.with_hits(Hits::close);
        self.judge_overhead();
        self.take_findings();
        self.arming.uprobes().check(|_| true);
        self.arming.uprobes().take_remarks().into_iter().for_each(|remark| self.remark(remark));
        self.reporter.tell_of_moves(self.watches.table());
    }

    /// An error for each watch whose 0 hits mean nothing.
    pub fn never_armed(&mut self) -> Vec<Error> {
        let uprobes = self.arming.uprobes();
        self.watches.never_armed(|watch| uprobes.totals(watch))
    }
}
