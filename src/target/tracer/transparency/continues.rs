//! Keeps a SIGCONT that a process has blocked. Any SIGSTOP makes the kernel discard it, and tripline
//! holds threads with SIGSTOP, so it must be sent again.

use super::{procfs, thread};
use crate::arch::SystemCall;
use crate::model::{Pid, Tid};
use crate::sys::ptrace::{self, Queue};
use rustc_hash::FxHashMap;

/// Whether the call may have taken a blocked SIGCONT, or thrown it away.
fn may_take_it(tid: Tid, call: SystemCall) -> bool {
    match call.number {
        libc::SYS_rt_sigtimedwait => call.result == i64::from(libc::SIGCONT),
        libc::SYS_rt_sigaction => call.arguments[0] as i32 == libc::SIGCONT,
        libc::SYS_read | libc::SYS_readv => {
            call.result > 0 && procfs::is_signalfd(tid, call.arguments[0] as i32)
        }
        libc::SYS_io_uring_enter => true,
        _ => false,
    }
}

/// Each process that has one pending, with the thread if it was sent to one.
#[derive(Default)]
pub struct PendingContinues(FxHashMap<Pid, Option<Tid>>);

fn is_queued(tid: Tid, queue: Queue) -> bool {
    ptrace::pending_signals(tid.0, queue).iter().any(|info| info.signal == libc::SIGCONT)
}

impl PendingContinues {
    /// Looks for one, at the stop that the sending of SIGCONT gives every traced thread.
    pub fn look(&mut self, pid: Pid, tid: Tid) {
        if is_queued(tid, Queue::Process) {
            self.0.insert(pid, None);
        } else if is_queued(tid, Queue::Thread) {
            self.0.insert(pid, Some(tid));
        }
    }

    /// Whether the process must stop at its system calls, to see if it takes the signal.
    pub fn follows(&self, pid: Pid) -> bool {
        self.0.contains_key(&pid)
    }

    pub fn after_system_call(&mut self, pid: Pid, tid: Tid) {
        let queue = match self.0.get(&pid) {
            Some(None) => Queue::Process,
            Some(&Some(owner)) if owner == tid => Queue::Thread,
            _ => return,
        };
        // Otherwise it is missing because another thread has just trapped.
        if thread::system_call(tid).is_none_or(|call| may_take_it(tid, call)) && !is_queued(tid, queue) {
            self.forget(pid);
        }
    }

    /// A SIGSTOP of tripline's has reached the process.
    pub fn restore(&self, pid: Pid) {
        // It may have ended.
        let _ = match self.0.get(&pid) {
            Some(None) => ptrace::signal_process(pid.0, libc::SIGCONT),
            Some(Some(tid)) => ptrace::signal_thread(pid.0, tid.0, libc::SIGCONT),
            None => Ok(()),
        };
    }

    /// It was delivered, or a stop signal of the process's own has discarded it.
    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}
