//! What the recorder keeps of a thread's signals: those that it has deferred, and what it must put back.
//!
//! Deciding when a signal is deferred or delivered is left to the recorder's `signals`.

use crate::model::{Pid, Tid};
use crate::sys::ptrace::{self, Queue};
use crate::target::procfs;
use libc::{SIGBUS, SIGCONT, SIGFPE, SIGILL, SIGSEGV, SIGSTOP, SIGSYS, SIGTRAP};
use std::cell::Cell;

pub const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The signals that an instruction can raise.
pub const FAULTS: u64 = bit(SIGSEGV) | bit(SIGBUS) | bit(SIGFPE) | bit(SIGILL) | bit(SIGTRAP) | bit(SIGSYS);
/// The signals that the recorder causes: by a trapped `rdtsc`, and by a single step.
const FORCED: [i32; 2] = [SIGSEGV, SIGTRAP];

fn pending(tid: Tid) -> u64 {
    let all =
        [Queue::Thread, Queue::Process].into_iter().flat_map(|queue| ptrace::pending_signals(tid.0, queue));
    all.fold(0, |set, info| set | bit(info.signal))
}

/// The kernel's `struct sigaction` for each of the [`FORCED`] signals. If such a signal is blocked or ignored when
/// the kernel forces it on a thread, the kernel resets its action, and the recorder must put that back.
#[derive(Clone, Default)]
pub struct Actions([Cell<[u64; 4]>; 2]);

impl Actions {
    /// The actions with which a program begins, or a child that is made without its parent's handlers.
    pub fn inherited(tid: Tid) -> Self {
        let ignored = procfs::status_mask(tid, "SigIgn").unwrap_or(0);
        Self(FORCED.map(|signal| Cell::new([(ignored & bit(signal) != 0).into(), 0, 0, 0])))
    }

    pub fn of(&self, signal: i32) -> Option<&Cell<[u64; 4]>> {
        Some(&self.0[FORCED.iter().position(|&forced| forced == signal)?])
    }
}

#[derive(Default)]
pub struct SignalState {
    /// The signals that the thread itself blocks.
    pub blocked: u64,
    /// The signals that the recorder has blocked until the thread is next at rest.
    pub deferred: u64,
    /// A signal was pending when the thread was last resumed from rest, so it stops for that before it runs.
    pub is_expected: bool,
    /// The thread has read the cycle counter, which it may do very often, and is resumed at once.
    pub has_read_counter: bool,
    /// The thread is about to die at the place where it was last seen.
    pub is_dying: bool,
}

impl SignalState {
    pub fn has_deferred(&self) -> bool {
        self.deferred != 0
    }

    pub fn read_mask(&mut self, tid: Tid) {
        self.blocked = ptrace::signal_mask(tid.0).unwrap_or(0);
    }

    /// For a thread that is about to be resumed from rest. After a syscall its program counter tells whether it has
    /// moved, which saves asking here.
    pub fn prepare_resume(&mut self, tid: Tid, is_after_syscall: bool) {
        let is_in_a_hurry = std::mem::take(&mut self.has_read_counter) || is_after_syscall;
        self.is_expected = !is_in_a_hurry && pending(tid) & !self.blocked != 0;
        self.is_dying = false;
    }

    /// Lets the deferred signals through.
    pub fn end_deferral(&mut self, (pid, tid): (Pid, Tid)) -> Option<()> {
        let deferred = std::mem::take(&mut self.deferred);
        if deferred == 0 {
            return Some(());
        }
        self.has_read_counter = false;
        // SIGSTOP cannot be blocked, so it was dropped. A SIGCONT that has come since has cancelled it.
        if deferred & bit(SIGSTOP) != 0 && pending(tid) & bit(SIGCONT) == 0 {
            ptrace::signal_thread(pid.0, tid.0, SIGSTOP).ok()?;
        }
        ptrace::set_signal_mask(tid.0, ptrace::signal_mask(tid.0).ok()? & !deferred).ok()
    }
}
