//! Preserves a SIGCONT that a process has blocked.
//!
//! Any SIGSTOP makes the kernel discard a pending SIGCONT, and tripline holds threads with SIGSTOP. So a
//! pending SIGCONT is remembered, and sent again after each hold. The process stops at its syscalls
//! meanwhile, so that tripline sees it take the signal with `sigwait` or a signalfd.

use crate::model::{Pid, Tid};
use crate::sys::ptrace::{self, Queue};
use crate::target::syscalls::blocking::may_take_signal;
use crate::target::tracer::registers;
use rustc_hash::FxHashMap;

/// The processes that have a SIGCONT pending, each with the thread if the signal was sent to one thread.
#[derive(Default)]
pub struct PendingContinues(FxHashMap<Pid, Option<Tid>>);

fn is_queued(tid: Tid, queue: Queue) -> bool {
    ptrace::pending_signals(tid.0, queue).iter().any(|info| info.signal == libc::SIGCONT)
}

impl PendingContinues {
    /// Looks for a pending SIGCONT. Sending one gives every traced thread a stop, at which this is called.
    pub fn look_for_pending(&mut self, pid: Pid, tid: Tid) {
        if is_queued(tid, Queue::Process) {
            self.0.insert(pid, None);
        } else if is_queued(tid, Queue::Thread) {
            self.0.insert(pid, Some(tid));
        }
    }

    /// Whether the process must stop at its syscalls, to see if it takes the signal.
    pub fn follows(&self, pid: Pid) -> bool {
        self.0.contains_key(&pid)
    }

    /// Forgets the signal if the thread's syscall has taken it.
    pub fn at_syscall(&mut self, pid: Pid, tid: Tid) {
        let queue = match self.0.get(&pid) {
            Some(None) => Queue::Process,
            Some(&Some(owner)) if owner == tid => Queue::Thread,
            _ => return,
        };
        // If no syscall has taken the signal, it is missing because another thread has just been held.
        let may_be_taken =
            registers::syscall(tid).is_none_or(|syscall| may_take_signal(tid, &syscall, libc::SIGCONT));
        if may_be_taken && !is_queued(tid, queue) {
            self.forget(pid);
        }
    }

    /// Sends the signal again, after a SIGSTOP of tripline's has reached the process.
    pub fn restore(&self, pid: Pid) {
        // The process may have ended.
        let _ = match self.0.get(&pid) {
            Some(None) => ptrace::signal_process(pid.0, libc::SIGCONT),
            Some(Some(tid)) => ptrace::signal_thread(pid.0, tid.0, libc::SIGCONT),
            None => Ok(()),
        };
    }

    /// Says that the signal was delivered, or that a stop signal of the process's own has discarded it.
    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}
