//! Restarts the blocking syscalls that a ptrace stop has interrupted.
//!
//! Linux fails some syscalls with EINTR after any stop, though no handler ran (see signal(7)), and a traced
//! thread stops even for a signal that it ignores. Such a syscall is started again, and the kernel then gives
//! it its whole timeout. So that this cannot go on for ever, the syscall is followed to its end. One timeout
//! after its first interruption, tripline ends it with the result that a timeout gives.
//!
//! The kernel does not tell when the syscall began, so that first deadline is late. As a heuristic, the
//! thread's next syscalls are followed from their entry: a thread that is interrupted once tends to be
//! interrupted again, and then its timeouts are exact.
//!
//! A sleep goes on through `restart_syscall`, which the program never makes untraced. Where a seccomp filter
//! may forbid that syscall, the sleep is started again in the same way as the others.

use super::seccomp::SeccompFilters;
use crate::arch::SystemCall;
use crate::model::{Pid, Tid};
use crate::target::syscalls::blocking::{
    self, INTERRUPTED, NOT_BEGUN, RESTART_BLOCK, RESTART_UNLESS_HANDLED,
};
use crate::target::tracer::registers;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::time::Instant;

/// How many of a thread's syscalls are followed after one with a timeout was interrupted.
const SYSCALLS_TO_TIME: u32 = 100;

/// A thread whose syscalls are followed from their entry.
struct Timed {
    syscalls_left: u32,
    /// When the thread's latest syscall began.
    entered: Instant,
}

/// A syscall with a timeout that has been started again.
struct Restarted {
    syscall: SystemCall,
    deadline: Instant,
    /// The result that the syscall returns when its time is up.
    timed_out: i64,
    /// The syscall has failed with EINTR, and is over unless the thread's next stop is for a signal.
    has_failed: bool,
}

#[derive(Default)]
pub struct Restarts {
    syscalls: FxHashMap<Tid, Restarted>,
    /// The deadlines of `syscalls`, until the thread has been interrupted for its own.
    deadlines: BTreeSet<(Instant, Tid)>,
    timed: FxHashMap<Tid, Timed>,
    pub filters: SeccompFilters,
}

impl Restarts {
    /// Undoes what a stop has done to the thread's syscall. This is for stops that the thread would not have
    /// noticed untraced. The syscall is set to start again, or to time out if its deadline has passed.
    pub fn hide_stop(&mut self, pid: Pid, tid: Tid) {
        let Some(syscall) = registers::syscall(tid) else { return self.forget(tid) };
        let is_unfinished =
            [INTERRUPTED, RESTART_UNLESS_HANDLED, RESTART_BLOCK, NOT_BEGUN].contains(&syscall.result);
        let is_over = |known: &mut Restarted| {
            std::mem::take(&mut known.has_failed) && syscall.result == NOT_BEGUN
                || !known.syscall.is_same(&syscall)
                || !is_unfinished
        };
        if self.syscalls.get_mut(&tid).is_some_and(is_over) {
            self.forget(tid);
        }
        if syscall.result == NOT_BEGUN {
            self.note_entry(tid);
        }
        if !blocking::needs_restart(&syscall, || self.filters.allow_restart(tid, &syscall)) {
            return;
        }
        if !self.syscalls.contains_key(&tid)
            && let Some((timeout, timed_out)) = blocking::timeout_of(pid, tid, &syscall)
            && let Some(deadline) = self.start_of(tid, &syscall).checked_add(timeout)
        {
            self.timed.insert(tid, Timed { syscalls_left: SYSCALLS_TO_TIME, entered: Instant::now() });
            self.syscalls.insert(tid, Restarted { syscall, deadline, timed_out, has_failed: false });
            self.deadlines.insert((deadline, tid));
        }
        match self.syscalls.get(&tid).filter(|known| known.deadline <= Instant::now()) {
            Some(&Restarted { timed_out, .. }) => {
                registers::set_syscall_result(tid, timed_out);
                self.forget(tid);
            }
            None => registers::set_syscall_result(tid, RESTART_UNLESS_HANDLED),
        }
    }

    /// Says that the thread's syscall has failed with EINTR for a reason that is not tripline's. If the
    /// reason was an ignored signal, the syscall keeps its deadline. Otherwise the thread's next syscall is a
    /// new one.
    pub fn forget_unless_signalled(&mut self, tid: Tid) {
        self.syscalls.entry(tid).and_modify(|known| known.has_failed = true);
    }

    fn note_entry(&mut self, tid: Tid) {
        match self.timed.get_mut(&tid) {
            Some(Timed { syscalls_left: 0, .. }) => drop(self.timed.remove(&tid)),
            Some(timed) => *timed = Timed { syscalls_left: timed.syscalls_left - 1, entered: Instant::now() },
            None => {}
        }
    }

    /// The moment from which the timeout of an interrupted syscall counts.
    fn start_of(&self, tid: Tid, syscall: &SystemCall) -> Instant {
        match self.timed.get(&tid) {
            Some(timed) if blocking::time_left_argument(syscall).is_none() => timed.entered,
            _ => Instant::now(),
        }
    }

    /// Whether the thread must stop at its syscalls, for the beginning or the end of one to be seen.
    pub fn follows(&self, tid: Tid) -> bool {
        self.syscalls.contains_key(&tid) || self.timed.contains_key(&tid)
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.forget(tid);
        self.timed.remove(&tid);
    }

    /// Takes a thread whose syscall is past its deadline. The caller must interrupt the thread, so that
    /// [`hide_stop`](Self::hide_stop) can end the syscall.
    pub fn next_overdue(&mut self) -> Option<Tid> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= Instant::now())?;
        self.deadlines.pop_first().map(|(_, tid)| tid)
    }

    fn forget(&mut self, tid: Tid) {
        if let Some(known) = self.syscalls.remove(&tid) {
            self.deadlines.remove(&(known.deadline, tid));
        }
    }
}
