//! Keeps a program from behaving differently because it is traced.
//!
//! Each part undoes one side effect of tracing, and owns the state that this takes. The tracer tells a part
//! of the stops that concern it, and asks [`Transparency::needs_syscall_stops`] at each release.
//!
//! | Part | Side effect |
//! |---|---|
//! | `restarts` | A stop makes a blocking syscall fail with EINTR |
//! | `short_syscalls` | A stop makes a blocking syscall return a short count |
//! | `continues` | The SIGSTOP that holds a thread discards a pending SIGCONT |
//! | `trap_signal` | A hit in a debug register of ptrace's unblocks SIGTRAP and resets its action |
//! | `debuggers` | The program's own `ptrace` fails, because a thread can have only one tracer |
//!
//! `randomness` works in the same way for another end: it makes one run of a command behave like the last.

mod continues;
mod debuggers;
mod randomness;
mod restarts;
mod seccomp;
mod short_syscalls;
mod trap_signal;

pub use randomness::Tape;
pub use restarts::Restarts;

use crate::model::{Pid, Tid};

#[derive(Default)]
pub struct Transparency {
    pub restarts: restarts::Restarts,
    pub short_syscalls: short_syscalls::ShortSyscalls,
    pub continues: continues::PendingContinues,
    pub trap_signal: trap_signal::TrapSignal,
    pub debuggers: debuggers::Debuggers,
    /// Present if the command was launched with a [`Tape`].
    pub randomness: Option<randomness::Randomness>,
}

impl Transparency {
    /// Says that `pid` is a launched command that has not run yet.
    pub fn command_launched(&mut self, pid: Pid, tape: Option<Tape>) {
        self.randomness = tape.map(randomness::Randomness::new);
        self.short_syscalls.leaves_random_reads = self.randomness.is_some();
        self.short_syscalls.filters = seccomp::SeccompFilters::of_command(pid.leader());
        self.restarts.filters = self.short_syscalls.filters;
    }

    /// Whether any part needs the thread to stop at its next syscall entry or exit.
    pub fn needs_syscall_stops(&self, pid: Pid, tid: Tid) -> bool {
        self.restarts.follows(tid)
            || self.short_syscalls.follows(tid)
            || self.continues.follows(pid)
            || self.trap_signal.follows(tid)
            || self.debuggers.follows(pid, tid)
            || self.randomness.as_ref().is_some_and(|randomness| randomness.follows(pid))
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.restarts.forget_thread(tid);
        self.short_syscalls.forget(tid);
        self.trap_signal.forget_thread(tid);
        self.debuggers.forget_thread(tid);
        if let Some(randomness) = &mut self.randomness {
            randomness.forget(tid);
        }
    }

    pub fn forget_process(&mut self, pid: Pid) {
        self.continues.forget(pid);
        self.trap_signal.forget_process(pid);
        self.debuggers.forget_process(pid);
    }
}
