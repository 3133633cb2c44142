//! The one run state: whether the session is starting or over, and which threads stay held.

use crate::hits::Halt;
use crate::model::{Error, Pid, Tid, WatchId};
use crate::session::{Catch, Catches, Caught};
use crate::sys::ptrace::SignalInfo;
use crate::target::{ProcessExit, StopReason, ThreadControl};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;

pub struct RunState {
    /// Until the first program's libraries are loaded, a watch that cannot be placed is a failure.
    starting: bool,
    ended: bool,
    failure: Option<Error>,
    /// Every thread stays held after its stop, as in gdb's all-stop mode.
    all_stop: bool,
    /// Threads whose stop has been handled, and that have not been released.
    held: FxHashSet<Tid>,
    /// Threads that stay held for a hit, or because they were caught.
    at_hit: FxHashSet<Tid>,
    halts: VecDeque<Halt>,
    catches: Catches,
    caught: VecDeque<Caught>,
    /// Threads that are caught at their next stop.
    stepping: FxHashSet<Tid>,
    /// The launched command, until it ends.
    command: Option<Pid>,
    command_was_stopped: bool,
    was_attached: bool,
    /// Ctrl-C at the terminal is kept from the target.
    keeps_interrupts: bool,
    exit: Option<ProcessExit>,
    /// The watches that were enabled when the target was let go for good. This is `None` until then.
    enabled_at_detach: Option<Vec<WatchId>>,
    /// When each signal last went to a traced thread.
    signalled_at: FxHashMap<i32, u64>,
}

impl RunState {
    /// A session begins with every thread held.
    pub fn new(command: Option<Pid>, held: impl IntoIterator<Item = Tid>, keeps_interrupts: bool) -> Self {
        Self {
            starting: true,
            ended: false,
            failure: None,
            all_stop: true,
            held: held.into_iter().collect(),
            at_hit: FxHashSet::default(),
            halts: VecDeque::new(),
            catches: Catches::default(),
            caught: VecDeque::new(),
            stepping: FxHashSet::default(),
            command,
            command_was_stopped: false,
            was_attached: command.is_none(),
            keeps_interrupts,
            exit: None,
            enabled_at_detach: None,
            signalled_at: FxHashMap::default(),
        }
    }

    pub fn is_starting(&self) -> bool {
        self.starting
    }

    pub fn finish_starting(&mut self) {
        self.starting = false;
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn end(&mut self) {
        self.ended = true;
    }

    /// The target is being let go for good, while these watches are enabled.
    pub fn detach(&mut self, enabled: Vec<WatchId>) {
        self.enabled_at_detach = Some(enabled);
        self.stop_catching();
    }

    pub fn enabled_at_detach(&self) -> Option<&[WatchId]> {
        self.enabled_at_detach.as_deref()
    }

    /// Only the first failure is kept.
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    pub fn is_all_stop(&self) -> bool {
        self.all_stop
    }

    pub fn stop_all(&mut self) {
        self.all_stop = true;
    }

    /// Releases every thread but those whose hit has yet to be handed out.
    pub fn resume(&mut self, threads: &mut dyn ThreadControl) {
        self.all_stop = false;
        let halted = self.halts.iter().map(|halt| Tid(halt.hit.tid));
        self.at_hit = halted.chain(self.caught.iter().map(|caught| caught.tid)).collect();
        let mut released: Vec<Tid> = self.held.extract_if(|tid| !self.at_hit.contains(tid)).collect();
        released.sort_unstable();
        for tid in released {
            threads.release(tid);
        }
    }

    /// Whether a thread is to stay held after its stop.
    pub fn keeps(&self, tid: Tid) -> bool {
        self.all_stop || self.ended || self.failure.is_some() || self.at_hit.contains(&tid)
    }

    /// A thread's stop has been handled. It goes on unless something wants it held.
    pub fn release_or_keep(&mut self, tid: Tid, reason: StopReason, threads: &mut dyn ThreadControl) {
        if let StopReason::Signal(SignalInfo { signal: libc::SIGINT, code: libc::SI_KERNEL, .. }) = reason
            && self.keeps_interrupts
        {
            threads.swallow_signal(tid);
        }
        // Another thread's exec, and the process's end, wait for one that is exiting.
        let is_caught = || self.caught.iter().any(|caught| caught.tid == tid);
        if self.keeps(tid) && (!matches!(reason, StopReason::Exiting { .. }) || is_caught()) {
            self.held.insert(tid);
        } else {
            self.held.remove(&tid);
            threads.release(tid);
        }
    }

    /// Lets go for good of the threads that are held.
    pub fn detach_held(&mut self, threads: &mut dyn ThreadControl) {
        for tid in self.held.drain() {
            threads.detach(tid);
        }
    }

    pub fn thread_ended(&mut self, tid: Tid) {
        self.held.remove(&tid);
        self.at_hit.remove(&tid);
        self.stepping.remove(&tid);
    }

    /// What was caught and has yet to be handed out stays.
    pub fn set_catches(&mut self, catches: Catches) {
        self.catches = catches;
    }

    /// Nothing is caught any more.
    pub fn stop_catching(&mut self) {
        (self.catches, self.caught, self.stepping) = Default::default();
    }

    /// Holds the thread for the caller, if that wants such a thing.
    pub fn offer(&mut self, (pid, tid): (Pid, Tid), what: Catch) {
        let is_wanted = match what {
            Catch::Crash(_) => self.catches.crashes,
            Catch::Fork(_) | Catch::Exec | Catch::Exit => self.catches.processes,
            Catch::Syscall(_) => self.catches.syscalls,
            Catch::Waypoint(_) => true,
            Catch::Stepped | Catch::Diverted => self.stepping.remove(&tid),
        };
        if is_wanted {
            self.at_hit.insert(tid);
            self.caught.push_back(Caught { pid, tid, what });
        }
    }

    pub fn await_step(&mut self, tid: Tid) {
        self.stepping.insert(tid);
    }

    pub fn has_caught(&self) -> bool {
        !self.caught.is_empty()
    }

    /// Its thread stays held until the next [`resume`](Self::resume).
    pub fn take_caught(&mut self) -> Option<Caught> {
        self.caught.pop_front()
    }

    pub fn add_halt(&mut self, halt: Halt) {
        self.at_hit.insert(Tid(halt.hit.tid));
        self.halts.push_back(halt);
    }

    pub fn has_halt(&self) -> bool {
        !self.halts.is_empty()
    }

    /// Its thread stays held until the next [`resume`](Self::resume).
    pub fn take_halt(&mut self) -> Option<Halt> {
        self.halts.pop_front()
    }

    /// Drops the hits of one watch, or of all, that have yet to be handed out.
    pub fn drop_halts(&mut self, watch: Option<WatchId>) {
        self.halts.retain(|halt| watch.is_some_and(|watch| watch.number != halt.hit.place.watch));
    }

    pub fn command(&self) -> Option<Pid> {
        self.command
    }

    pub fn was_attached(&self) -> bool {
        self.was_attached
    }

    pub fn set_command(&mut self, pid: Pid) {
        self.command = Some(pid);
    }

    pub fn exit(&self) -> Option<ProcessExit> {
        self.exit
    }

    /// The launched command, or the process that was attached to, has ended.
    pub fn set_exit(&mut self, exit: ProcessExit) {
        self.command = None;
        self.exit = Some(exit);
    }

    pub fn note_job_stop(&mut self) {
        self.command_was_stopped = true;
    }

    pub fn take_job_stop(&mut self) -> bool {
        std::mem::take(&mut self.command_was_stopped)
    }

    pub fn note_signal(&mut self, signal: i32, now: u64) {
        self.signalled_at.insert(signal, now);
    }

    pub fn signalled_at(&self, signal: i32) -> Option<u64> {
        self.signalled_at.get(&signal).copied()
    }
}
