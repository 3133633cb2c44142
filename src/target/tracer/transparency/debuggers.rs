//! Chooses the threads that stop at their syscalls so that the tracer sees them call `ptrace`.
//!
//! A traced program's own `ptrace` would fail, because a thread has only one tracer. Stopping at every
//! syscall is too slow for all programs, so a heuristic chooses those that do: a program that links `ptrace`
//! or LeakSanitizer, a thread in the handler of a crash, and the children of these until they call exec. Any
//! other caller goes unnoticed, and its `ptrace` fails. Acting on the syscall is left to `leak_check`.

use crate::arch;
use crate::model::{Pid, Tid};
use crate::target::tracer::permissions::PtraceUse;
use crate::target::tracer::registers;
use crate::target::{StopReason, Syscall};
use rustc_hash::FxHashMap;

/// How many syscalls of a crash's handler are followed. A handler that leaves by `longjmp` has no end to
/// see.
const SYSCALLS_IN_HANDLER: u32 = 200;
const CRASHES: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
const UNTRACED: u64 = libc::CLONE_UNTRACED as u64;

#[derive(Default)]
pub struct Debuggers {
    /// The processes that are expected to call `ptrace`.
    processes: FxHashMap<Pid, PtraceUse>,
    /// The threads that handle a crash, with the number of syscalls that are still to be followed.
    in_handler: FxHashMap<Tid, u32>,
    /// The flags that `clone` was called with, for the threads in which CLONE_UNTRACED was taken out.
    clone_flags: FxHashMap<Tid, u64>,
}

/// Changes the first argument of the syscall that a stopped thread makes.
fn set_first_argument(tid: Tid, value: u64) {
    registers::change(tid, |words| words[arch::kernel_word(Some(arch::ARGUMENTS[0]))] = value);
}

impl Debuggers {
    /// Says that the program of `pid` is likely to call `ptrace`.
    pub fn expect(&mut self, pid: Pid, ptrace_use: PtraceUse) {
        self.processes.insert(pid, ptrace_use);
    }

    /// Begins to follow a thread that has stopped for a crash, as its handler may start a debugger.
    pub fn note_stop(&mut self, tid: Tid, reason: StopReason) {
        if matches!(reason, StopReason::Signal(info) if CRASHES.contains(&info.signal)) {
            self.in_handler.insert(tid, SYSCALLS_IN_HANDLER);
        }
    }

    /// Whether the thread must stop at its syscalls.
    pub fn follows(&self, pid: Pid, tid: Tid) -> bool {
        self.processes.contains_key(&pid)
            || self.in_handler.contains_key(&tid)
            || self.clone_flags.contains_key(&tid)
    }

    /// Takes in a new thread or process. Returns true if it is LeakSanitizer's checker.
    pub fn cloned(&mut self, (parent_pid, parent): (Pid, Tid), (pid, child): (Pid, Tid)) -> bool {
        let (flags, ptrace_use) =
            (self.clone_flags.get(&parent).copied(), self.processes.get(&parent_pid).copied());
        self.clone_flags.extend(flags.map(|flags| (child, flags)));
        if pid != parent_pid && self.follows(parent_pid, parent) {
            self.processes.insert(pid, ptrace_use.unwrap_or(PtraceUse::Debugger));
        }
        ptrace_use == Some(PtraceUse::LeakCheck)
            && flags.is_some_and(|flags| flags & libc::CLONE_VM as u64 != 0)
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.in_handler.remove(&tid);
        self.clone_flags.remove(&tid);
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    /// Takes in a syscall's entry. `CLONE_UNTRACED` is taken out of a followed thread's `clone`, so that the
    /// child is traced, and its syscalls are seen too.
    pub fn note_entry(&mut self, (pid, tid): (Pid, Tid), syscall: Syscall) {
        let flags = syscall.arguments[0];
        if syscall.is(libc::SYS_clone) && flags & UNTRACED != 0 && self.follows(pid, tid) {
            set_first_argument(tid, flags & !UNTRACED);
            self.clone_flags.insert(tid, flags);
        }
        if let Some(left) = self.in_handler.get_mut(&tid) {
            *left -= 1;
            if *left == 0 || syscall.is(libc::SYS_rt_sigreturn) {
                self.in_handler.remove(&tid);
            }
        }
    }

    /// Gives the program its own flags back after a `clone`. A syscall leaves its arguments in their
    /// registers, unless its result goes there.
    pub fn restore_clone_flags(&mut self, tid: Tid) {
        if let Some(flags) = self.clone_flags.remove(&tid)
            && arch::ARGUMENTS[0] != arch::RESULT_REGISTER
        {
            set_first_argument(tid, flags);
        }
    }
}
