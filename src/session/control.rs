//! A session as its users have it: add and remove watches, resume, interrupt, evaluate, end.

use super::engine::{Engine, Turn};
use super::inspect::{self, Inspection};
use super::timeline::Step;
use super::{Catches, Caught, Crashed, Ending, Halt, HeldThread, Launch, Output, ScriptState};
use crate::model::{
    Addr, Error, ErrorKind, Event, GapKind, Pid, Record, Remark, Result, Stack, Tid, WatchId, WatchRow,
};
use crate::plan::{Capabilities, admission};
use crate::sizer::Object;
use crate::sys::signals;
use crate::target::{TargetEvent, procfs, write_core};
use crate::watch::{self, Change, Trigger, Watch, demand};
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

/// How long a thread may take to stop. One that sleeps uninterruptibly may never do so.
const PATIENCE_NS: u64 = 3_000_000_000;
/// A thread that has just trapped tends to trap again sooner than a sleep and a wake-up take.
const SPIN_NS: u64 = 250_000;

const EXECS_TO_OUTLAST: usize = 20;

/// Why [`Session::resume`] has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A watch that stops has a hit, which [`Session::take_halt`] gives. Only its thread is held.
    Hit,
    /// [`Session::take_caught`] says what. Only that thread is held.
    Caught,
    /// Job control has stopped the launched command.
    JobControl,
    /// The caller's condition has come true.
    Requested,
    /// There is nothing more to watch, or the user has had enough.
    Ended,
}

/// All of ptrace happens on the thread that owns this.
pub struct Session {
    engine: Engine,
    /// `None` until every watch is removed for good.
    enabled_at_end: Option<Vec<WatchId>>,
    has_summed_up: bool,
}

impl Session {
    pub(super) fn new(engine: Engine) -> Self {
        Self { engine, enabled_at_end: None, has_summed_up: false }
    }

    pub fn capabilities(&self) -> &Capabilities {
        self.engine.planner().capabilities()
    }

    /// For the caller's own records, which go out in order with the session's.
    pub fn output(&mut self) -> &mut Output {
        self.engine.reporter.output()
    }

    pub fn flush(&mut self) {
        self.engine.reporter.flush();
    }

    /// The launched command, until it ends.
    pub fn command(&self) -> Option<Pid> {
        self.engine.state.command()
    }

    pub fn exit_status(&self) -> Option<i32> {
        self.engine.state.exit().map(|exit| exit.status())
    }

    pub fn has_ended(&self) -> bool {
        self.engine.state.has_ended()
    }

    /// Whether the target has been let go for good.
    pub fn is_detached(&self) -> bool {
        self.enabled_at_end.is_some()
    }

    /// How long ago a traced thread last got `signal`.
    pub fn since_signal(&self, signal: i32) -> Option<std::time::Duration> {
        let at = self.engine.state.signalled_at(signal)?;
        Some(std::time::Duration::from_nanos(self.engine.tasks.now() - at))
    }

    pub fn watches(&self) -> Vec<WatchRow> {
        let (table, ledger) = (self.engine.watches.table(), self.engine.hits.ledger());
        let row = |watch: WatchId| WatchRow {
            watch: watch.0,
            spec: table.watch(watch).spec.text().to_owned(),
            enabled: table.is_enabled(watch),
            hits: ledger.hits(watch),
        };
        table.watches().filter(|&watch| !table.is_deleted(watch)).map(row).collect()
    }

    pub fn has_enabled_watch(&self) -> bool {
        let table = self.engine.watches.table();
        table.watches().any(|watch| table.is_enabled(watch))
    }

    /// Adds and arms watches, all or none, and gives the number of the first. The target stays held.
    pub fn add(&mut self, watches: Vec<Watch>) -> Result<WatchId> {
        self.interrupt();
        let first = self.engine.watches.table().next_id();
        for watch in watches {
            self.engine.watches.apply(Change::Add(watch.into()));
        }
        let added: Vec<WatchId> =
            self.engine.watches.table().watches().filter(|&watch| watch >= first).collect();
        self.arm(&added).map(|()| first).inspect_err(|_| {
            self.change(Change::Retract(first));
            added.iter().for_each(|&watch| self.engine.reporter.forget(watch));
        })
    }

    pub fn enable(&mut self, watch: WatchId) -> Result<()> {
        self.interrupt();
        if self.engine.watches.table().is_enabled(watch) {
            return Ok(());
        }
        self.engine.watches.apply(Change::Enable(watch));
        self.arm(&[watch]).inspect_err(|_| {
            self.change(Change::Disable { watch, reason: None, ending: watch::Ending::Released })
        })
    }

    fn arm(&mut self, watches: &[WatchId]) -> Result<()> {
        if self.is_detached() {
            return Err(Error::new("the target has ended, so there is nothing to watch")
                .with_hint("start a new session"));
        }
        let mut result = self.engine.arm(watches);
        // Names that were looked up in the middle of an exec are looked up again in the new program.
        let mut execs = 0;
        while result.is_err()
            && execs < EXECS_TO_OUTLAST
            && self.capabilities().inherits()
            && self.withheld(watches, Self::outlast_exec)
        {
            (result, execs) = (self.engine.arm(watches), execs + 1);
        }
        let is_for_tracing = |kind| matches!(kind, ErrorKind::Unsupported | ErrorKind::UnknownOrigin);
        match result {
            Err(error)
                if self.can_start_tracing()
                    && (is_for_tracing(error.kind()) || execs == EXECS_TO_OUTLAST) =>
            {
                log::debug!("tracing starts, because otherwise: {error}");
                self.withheld(watches, Self::start_tracing)?;
                self.engine.arm(watches)
            }
            result => result,
        }
    }

    /// Does `work` with `watches` placed nowhere.
    fn withheld<T>(&mut self, watches: &[WatchId], work: impl FnOnce(&mut Self) -> T) -> T {
        for &watch in watches {
            self.engine.watches.apply(Change::Disable {
                watch,
                reason: None,
                ending: watch::Ending::Returned,
            });
        }
        // Their traps so far are no hits, as the watches may yet be refused.
        self.engine.reconcile_or_note();
        let result = work(self);
        for &watch in watches {
            self.engine.watches.apply(Change::Enable(watch));
        }
        result
    }

    /// Tells whether a process that is not traced was in an exec, which is over now.
    fn outlast_exec(&mut self) -> bool {
        let before = self.engine.watches.table().spaces();
        let is_in_exec =
            |engine: &Engine| engine.timeline().has(|step| matches!(step, Step::AwaitProgram { .. }));
        // The kernel tells of an exec only once it has torn the old program down, which takes a while.
        self.settle(|engine| {
            let processes = engine.tasks.followed_processes();
            processes.into_iter().all(|pid| engine.tasks.inferior().has_loaded_program(pid))
        });
        self.catch_up();
        let was_in_exec = is_in_exec(&self.engine);
        self.settle(|engine| !is_in_exec(engine));
        was_in_exec || before != self.engine.watches.table().spaces()
    }

    /// Whether the target is not traced so far, and may be.
    pub fn can_start_tracing(&self) -> bool {
        self.capabilities().can_start_tracing() && !self.has_ended()
    }

    /// Traces the target from now on, if it is not and may be, and leaves it held.
    pub fn start_tracing(&mut self) -> Result<()> {
        if !self.can_start_tracing() {
            return Ok(());
        }
        // A thread or a process that was being made meanwhile shows up only in a later round.
        let mut seized_any = true;
        while std::mem::take(&mut seized_any) {
            self.interrupt();
            for pid in self.engine.tasks.followed_processes() {
                seized_any |= self.engine.tasks.inferior().trace(pid)?;
            }
        }
        self.engine.stop_inheriting();
        self.output().tell_of_tracing();
        Ok(())
    }

    /// Frees a watch's slots everywhere. The hits that it has already had are reported first.
    pub fn disable(&mut self, watch: WatchId) {
        self.remove(
            watch,
            Change::Disable { watch, reason: Some("disabled".into()), ending: watch::Ending::Released },
        );
    }

    pub fn delete(&mut self, watch: WatchId) {
        self.remove(watch, Change::Delete(watch));
    }

    fn remove(&mut self, watch: WatchId, change: Change) {
        self.interrupt();
        self.engine.finish_accesses(|_| true);
        self.change(change);
        self.engine.state.drop_halts(Some(watch));
    }

    /// For a change that only takes away, so that nothing can be refused.
    fn change(&mut self, change: Change) {
        self.engine.react(vec![Trigger::Direct(change)]);
        self.engine.reconcile_or_note();
        self.catch_up();
    }

    /// From now on no hit holds its thread; and with `is_last`, none is reported.
    pub fn stop_holding(&mut self, is_last: bool) {
        if is_last {
            self.engine.hits.stop_reporting();
        }
        self.interrupt();
        self.engine.state.drop_halts(None);
        self.change(Change::StopHolding);
    }

    pub fn script(&mut self) -> ScriptState<'_> {
        ScriptState(&mut self.engine)
    }

    /// Sets a script variable. Conditions see its new value from now on.
    pub fn set_variable(&mut self, name: &str, value: Object) -> Result<()> {
        if self.engine.watches.variables().has_own_map(name) {
            return Err(
                Error::new(format!("`${name}` is a map")).with_hint("give a key, or choose another name")
            );
        }
        for watch in self.engine.watches.set_variable(name, value) {
            let table = self.engine.watches.table();
            if table.watch(watch).fixed.is_some() {
                let error = Error::new(format!(
                    "the condition of watch {watch} cannot follow `${name}` to this value"
                ));
                return Err(error
                    .with_hint("give the variable its widest type before the watch is made, with a cast"));
            }
            let has_call = |space| table.instances(space).any(|it| it.watch == watch && it.frame.is_some());
            if table.spaces().into_iter().any(has_call) {
                let cause = format!(
                    "The watch was armed anew when `${name}` changed its type, without the calls in progress"
                );
                self.engine.remark(Remark::gap(Some(watch), GapKind::Call, cause));
            }
            self.interrupt();
            self.arm(&[watch])?;
        }
        Ok(())
    }

    /// Has a launched program stop once its libraries are loaded, before any constructor: `always`,
    /// or if some watch needs them. Tells whether it must be [resumed](Self::resume) for that.
    pub fn await_libraries(&mut self, always: bool) -> Result<bool> {
        let (table, spaces) = (self.engine.watches.table(), self.engine.watches.table().spaces());
        if !self.engine.is_loading() || !always && !spaces.iter().any(|&space| table.needs_loader(space)) {
            return Ok(false);
        }
        for space in spaces {
            self.engine.watches.apply(Change::AwaitLibraries(space, true));
        }
        self.engine.reconcile(true).map(|()| true)
    }

    pub fn is_loading(&self) -> bool {
        self.engine.is_loading()
    }

    /// From now on, a watch that cannot be armed in some process is a gap and not a failure.
    pub fn finish_starting(&mut self) {
        self.engine.state.finish_starting();
    }

    /// Starts the command for whose duration the kernel is watched.
    pub fn launch_beside_kernel(&mut self, command: &[OsString], how: &Launch) -> Result<()> {
        self.flush();
        let pid = self.engine.tasks.threads().spawn(command, how)?;
        self.engine.state.set_command(pid);
        Ok(())
    }

    /// Lets the target run until `until` holds, or until something needs the caller.
    pub fn resume(&mut self, mut until: impl FnMut(&Self) -> bool) -> Result<Stop> {
        // Threads that inherit their breakpoints need no tracing once those are in place.
        if self.capabilities().inherits() && !self.engine.state.is_starting() {
            self.detach_threads();
        }
        self.engine.state.resume(self.engine.tasks.threads());
        // Whoever reads `armed` may count on the target running.
        self.flush();
        let (mut last_stop, mut last) = (0, Turn { is_busy: true, ..Turn::default() });
        loop {
            let is_requested = until(self);
            if let Some(stop) = self.reason_to_return(is_requested)? {
                return Ok(stop);
            }
            // A method that loses nothing lets the target wait for the reader.
            if self.output().wait_for_reader() && !self.capabilities().streams {
                std::thread::sleep(std::time::Duration::from_millis(2));
                continue;
            }
            if last.had_stop {
                last_stop = self.engine.tasks.now();
                signals::mute_child_stops(true);
            } else if !last.is_busy && self.engine.tasks.now() - last_stop < SPIN_NS {
                // The thread may be waiting for this very CPU.
                crate::sys::spin_once();
            } else if !last.is_busy {
                self.flush();
                self.engine.wait(last.had_traps);
            }
            last = self.engine.turn();
        }
    }

    fn reason_to_return(&mut self, is_requested: bool) -> Result<Option<Stop>> {
        if self.output().is_closed() {
            self.end();
        }
        let state = &mut self.engine.state;
        state.take_failure().map_or(Ok(()), Err)?;
        Ok(if state.has_halt() {
            Some(Stop::Hit)
        } else if state.has_caught() {
            Some(Stop::Caught)
        } else if state.has_ended() {
            Some(Stop::Ended)
        } else if is_requested {
            Some(Stop::Requested)
        } else {
            state.take_job_stop().then_some(Stop::JobControl)
        })
    }

    /// The oldest hit that holds its thread. That stays held until the next [`resume`](Self::resume).
    pub fn take_halt(&mut self) -> Option<Halt> {
        self.engine.state.take_halt()
    }

    /// Chooses what else holds a thread. That needs the target traced, which starts if it may.
    pub fn catch(&mut self, catches: Catches) -> Result<()> {
        self.start_tracing()?;
        if !self.capabilities().can_hold() {
            return Err(admission::no_held_thread(self.capabilities()));
        }
        if let Some(tracer) = self.engine.tasks.threads().tracer().filter(|_| catches.system_calls) {
            tracer.follow_all_calls();
        }
        self.engine.state.set_catches(catches);
        Ok(())
    }

    /// The oldest thread that was caught. It stays held until the next [`resume`](Self::resume).
    pub fn take_caught(&mut self) -> Option<Caught> {
        self.engine.state.take_caught()
    }

    /// `None` unless the thread is held.
    pub fn held(&mut self, tid: Tid) -> Option<HeldThread<'_>> {
        HeldThread::new(&mut self.engine, tid)
    }

    /// Makes the next [`resume`](Self::resume) say that the session has ended.
    pub fn end(&mut self) {
        self.engine.state.end();
    }

    /// For a caller that makes records of its own without end. Tells whether the reader is still behind.
    pub fn wait_for_reader(&mut self) -> bool {
        self.output().wait_for_reader()
    }

    /// Waits a moment with the target as it is.
    pub fn idle(&mut self) {
        if !self.engine.turn().is_busy {
            self.engine.wait(false);
        }
    }

    /// Turns until `is_settled`, or until it is plain that some thread will not stop.
    fn settle(&mut self, mut is_settled: impl FnMut(&mut Engine) -> bool) {
        let mut last_news = self.engine.tasks.now();
        loop {
            self.output().wait_for_reader();
            let turn = self.engine.turn();
            let is_heard =
                !self.engine.timeline().has(|step| matches!(step, Step::Target(TargetEvent::Stopped { .. })));
            if turn.had_stop {
                last_news = self.engine.tasks.now();
            } else if is_heard && is_settled(&mut self.engine)
                || self.engine.tasks.now() - last_news > PATIENCE_NS
            {
                return;
            } else if !turn.is_busy {
                self.engine.wait(false);
            }
        }
    }

    /// Reports all that has happened up to now.
    pub fn catch_up(&mut self) {
        self.engine.schedule(Step::Barrier);
        while self.engine.timeline().has(|step| matches!(step, Step::Barrier)) {
            self.output().wait_for_reader();
            self.engine.turn();
        }
    }

    /// Holds every thread that can be held, and reports all that they have done.
    pub fn interrupt(&mut self) {
        self.engine.state.stop_all();
        self.engine.tasks.threads().interrupt_all();
        self.settle(|engine| engine.tasks.threads().all_held());
        self.catch_up();
        self.engine.finish_accesses(|trap| trap.in_kernel);
        self.engine.release_hits();
    }

    /// Every thread that can be held, with its process.
    pub fn threads(&mut self) -> Vec<(Pid, Tid)> {
        self.engine.tasks.threads().traced()
    }

    /// The thread of `halt`, or else the first.
    pub fn current_thread(&mut self, halt: Option<&Halt>) -> Option<Tid> {
        let first = self.engine.tasks.first().map(Pid::leader);
        halt.map(|halt| Tid(halt.hit.tid)).or_else(|| self.threads().first().map(|&(_, tid)| tid)).or(first)
    }

    /// The names and values of this moment: at `halt`, or with every thread held. They are those of `tid`,
    /// or else of the [current thread](Self::current_thread).
    pub fn inspect<'a>(&'a mut self, tid: Option<Tid>, halt: Option<&'a Halt>) -> Inspection<'a> {
        if halt.is_none() {
            self.interrupt();
        }
        let tid = tid.or_else(|| self.current_thread(halt));
        inspect::at(&mut self.engine, tid, halt)
    }

    /// The program's names alone, for which nothing is held.
    pub fn inspect_names(&mut self) -> Inspection<'_> {
        inspect::at(&mut self.engine, None, None)
    }

    /// The registers of a thread, which must be held.
    pub fn registers(&mut self, tid: Tid) -> Result<crate::model::Registers> {
        let is_known = self.engine.tasks.space_of_thread(tid).is_some();
        self.engine.tasks.threads().registers(tid).filter(|_| is_known).ok_or_else(|| {
            match self.capabilities() {
                can if self.has_ended() && !can.watches_kernel => {
                    Error::new("the target has ended").with_hint("`exit` ends the session")
                }
                can => admission::no_held_thread(can),
            }
        })
    }

    pub fn backtrace(&mut self, tid: Tid) -> Result<Arc<Stack>> {
        self.registers(tid)?;
        Ok(self.held(tid).map(|mut thread| thread.backtrace()).unwrap_or_default())
    }

    pub fn process_of_held(&mut self, tid: Tid) -> Result<Pid> {
        self.registers(tid)?;
        Ok(self.engine.tasks.thread_info(tid).map_or(Pid(tid.0), |thread| thread.pid))
    }

    /// Saves the process of `tid`, which may have `crashed`. Every thread must be held.
    pub fn save_core(&mut self, tid: Tid, crashed: Option<&Crashed>, path: &Path) -> Result<()> {
        let pid = self.process_of_held(tid)?;
        let others = self.threads().into_iter().filter(|&(its_pid, other)| its_pid == pid && other != tid);
        let tids: Vec<Tid> = std::iter::once(tid).chain(others.map(|(_, other)| other)).collect();
        let space = self.engine.tasks.space_of(pid);
        let signal = crashed.map_or(libc::SIGTRAP, |crashed| crashed.signal);
        let write = || write_core(path, (pid, signal), &tids, self.engine.tasks.space(space).memory());
        self.engine.activity().during(format!("writing {}", path.display()), write)?;
        self.output().note(format!("wrote the core file {}", path.display()));
        Ok(())
    }

    /// Ends all watching, and leaves the process of `tid` stopped where it is. Gives its pid, and
    /// the number that gdb will have for the thread. One that has `crashed` does so again when it goes on.
    pub fn leave_stopped(&mut self, tid: Tid, crashed: Option<&Crashed>) -> Result<(Pid, usize)> {
        let pid = self.process_of_held(tid)?;
        self.disarm();
        crashed.inspect(|_| self.engine.tasks.threads().swallow_signal(tid));
        // Queued now, the stop takes each thread before it returns to its own code.
        self.engine.tasks.threads().signal(pid, libc::SIGSTOP);
        self.detach();
        if let Some(crashed) = crashed.filter(|crashed| !crashed.is_fault) {
            // A stopped process keeps a signal for later.
            self.settle(|_| procfs::Stat::read(tid).map_or(true, |stat| stat.state == 'T'));
            let _ = crate::sys::ptrace::signal_thread(pid.0, tid.0, crashed.signal);
        }
        Ok((
            pid,
            procfs::threads(pid).unwrap_or_default().iter().position(|&other| other == tid).unwrap_or(0) + 1,
        ))
    }

    /// Kills every process that is followed, and waits until they are gone.
    pub fn kill(&mut self) -> Result<()> {
        if self.capabilities().watches_kernel && self.command().is_none() {
            return Err(Error::new("the kernel cannot be killed").with_hint("`exit` ends the session"));
        }
        self.catch_up();
        self.engine.state.drop_halts(None);
        self.engine.state.stop_catching();
        let mut killed = Vec::new();
        // One of them may be in the middle of a fork.
        let mut kill_all = |engine: &mut Engine| {
            for pid in engine.tasks.followed_processes().into_iter().chain(engine.state.command()) {
                if !killed.contains(&pid) {
                    engine.tasks.threads().signal(pid, libc::SIGKILL);
                    killed.push(pid);
                }
            }
            engine.state.resume(engine.tasks.threads());
            !engine.tasks.has_processes() && engine.state.command().is_none()
        };
        kill_all(&mut self.engine);
        self.settle(kill_all);
        self.end();
        Ok(())
    }

    /// Removes every watch, and lets the target run on.
    pub fn detach(&mut self) {
        self.disarm();
        self.detach_threads();
        self.end();
    }

    /// Removes every watch after a last look at its value. The threads stay held.
    fn disarm(&mut self) {
        if self.is_detached() {
            return;
        }
        self.enabled_at_end = Some(self.engine.watches.table().enabled());
        self.engine.state.stop_catching();
        self.interrupt();
        self.engine.finish_accesses(|_| true);
        self.engine.survey_finally();
        self.catch_up();
        self.settle(|engine| !engine.timeline().has(|step| matches!(step, Step::Compare { .. })));
        let table = self.engine.watches.table();
        let disable = |watch| Change::Disable { watch, reason: None, ending: watch::Ending::Released };
        let hooks = (table.spaces().into_iter())
            .flat_map(|space| [Change::AwaitLibraries(space, false), Change::Waypoints(space, Vec::new())]);
        self.engine
            .react(table.enabled().into_iter().map(disable).chain(hooks).map(Trigger::Direct).collect());
        self.engine.reconcile_or_note();
        // A trap that comes while its breakpoint is being removed is still reported.
        self.catch_up();
        self.engine.close();
        self.engine.state.drop_halts(None);
        self.engine.state.stop_catching();
    }

    /// A thread that cannot stop now is let go by the kernel when this thread ends.
    fn detach_threads(&mut self) {
        if self.threads().is_empty() {
            return;
        }
        self.interrupt();
        self.settle(|engine| {
            engine.state.detach_held(engine.tasks.threads());
            engine.tasks.threads().interrupt_all();
            engine.tasks.threads().traced().is_empty()
        });
    }

    /// Has each thread of a process caught at these addresses, and at no others.
    pub fn set_waypoints(&mut self, pid: Pid, addresses: Vec<Addr>) -> Result<()> {
        let Some(space) = self.engine.tasks.find_space_of(pid) else { return Ok(()) };
        self.engine.watches.apply(Change::Waypoints(space, addresses));
        let (table, planner) = (self.engine.watches.table(), self.engine.planner());
        let is_covered = |&context| planner.covers(&demand(table, space, Some(context), false, planner));
        if self.engine.tasks.contexts(space).iter().all(is_covered) {
            return self.engine.reconcile(true);
        }
        self.clear_waypoints();
        let error = Error::new("this takes a debug register, and the watches have them all");
        Err(error.with_kind(ErrorKind::TooFewSlots).with_hint("disable a watch meanwhile"))
    }

    /// Takes no more interest in where any thread gets to.
    pub fn clear_waypoints(&mut self) {
        for space in self.engine.watches.table().spaces() {
            self.engine.watches.apply(Change::Waypoints(space, Vec::new()));
        }
        self.engine.reconcile_or_note();
    }

    /// Takes over the variables of an `earlier` session, and its watches with their numbers. One that was
    /// enabled to the end and cannot be armed here is disabled, with a warning.
    pub fn succeed(&mut self, earlier: &mut Self) {
        self.engine.watches.take_variables(&mut earlier.engine.watches);
        let table = earlier.engine.watches.table();
        for watch in table.watches() {
            self.engine.watches.add_dormant(table.watch(watch).clone(), table.is_deleted(watch));
        }
        for &watch in earlier.enabled_at_end.iter().flatten() {
            let armed = match table.watch(watch).fixed {
                Some(_) => Err(Error::new("its address was taken at a stop").with_hint("watch it anew")),
                None => self.enable(watch),
            };
            if let Err(error) = armed {
                let warning = Error::new(format!("watch {watch} is disabled: {error}"));
                self.output().event(Event::Warning(warning.with_hint(error.hint().unwrap_or_default())));
            }
        }
    }

    /// Ends the session, and sends its summary.
    pub fn finish(&mut self, failure: Option<Error>) -> Ending {
        let never_ran = self.engine.state.is_starting() && failure.is_some();
        if never_ran && self.command().is_some() {
            // There is a command, so it is not the kernel that is to be killed.
            let _ = self.kill();
        }
        self.detach();
        self.engine.reporter.tell_of_last_hits();
        self.flush();
        let unarmed = if never_ran { Vec::new() } else { self.engine.never_armed() };
        let failed = failure.is_some() || !unarmed.is_empty();
        for error in failure.into_iter().chain(unarmed) {
            self.output().push(Record::Error(error));
        }
        let summary = self.engine.summary();
        let ending = Ending {
            findings: summary.hits + self.engine.hits.suspicious_changes(),
            incomplete: !summary.complete,
            failed,
            status: self.exit_status(),
            child: self.command(),
            debug: None,
        };
        if !never_ran && !std::mem::replace(&mut self.has_summed_up, true) {
            self.output().event(Event::Summary(summary));
        }
        ending
    }
}
