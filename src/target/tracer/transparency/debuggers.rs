//! Sees a traced program's own calls of `ptrace` coming, which would fail because a thread has only one tracer.
//!
//! Stopping at every system call is too slow for all programs, so a heuristic chooses those that do: a
//! program that links `ptrace` or LeakSanitizer, a thread in the handler of a crash, and the children of
//! these until they call exec. LeakSanitizer's calls are answered by `leak_check`. For any other caller, the
//! process that is to be traced is handed over.

use super::Tracer;
use crate::arch;
use crate::model::{Pid, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, SyscallStop};
use crate::target::inferior::LetGoReason;
use crate::target::process::PtraceUse;
use crate::target::{StopReason, procfs, thread};
use rustc_hash::FxHashMap;

/// How many system calls of a crash's handler are followed. A handler that leaves by `longjmp` has no end to see.
const CALLS_IN_HANDLER: u32 = 200;
const CRASHES: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
const UNTRACED: u64 = libc::CLONE_UNTRACED as u64;

#[derive(Default)]
pub struct Debuggers {
    processes: FxHashMap<Pid, PtraceUse>,
    /// The threads that handle a crash, with the number of calls that are still to be followed.
    in_handler: FxHashMap<Tid, u32>,
    /// The flags that `clone` was called with, for the threads in which CLONE_UNTRACED was taken out.
    clone_flags: FxHashMap<Tid, u64>,
}

/// Changes the first argument of the system call that a stopped thread makes.
fn set_first_argument(tid: Tid, value: u64) {
    if let Some(mut words) = thread::general_words(tid) {
        words[arch::kernel_word(Some(arch::ARGUMENTS[0]))] = value;
        // A failure means that the thread was killed, which a later wait reports.
        let _ = ptrace::write_registers(tid.0, GENERAL_REGISTERS, &words);
    }
}

impl Debuggers {
    /// Whether the thread must stop at its system calls.
    pub fn follows(&self, pid: Pid, tid: Tid) -> bool {
        self.processes.contains_key(&pid)
            || self.in_handler.contains_key(&tid)
            || self.clone_flags.contains_key(&tid)
    }

    /// Takes in a new thread or process, and tells whether that is the one that checks its parent for leaks.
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

    /// Has the child of a `clone` traced like any other, so that its calls are seen too.
    fn entered(&mut self, tid: Tid, number: i64, flags: u64) {
        if let Some(calls) = self.in_handler.get_mut(&tid) {
            *calls -= 1;
            if *calls == 0 || number == libc::SYS_rt_sigreturn {
                self.in_handler.remove(&tid);
            }
        }
        if number == libc::SYS_clone && flags & UNTRACED != 0 {
            set_first_argument(tid, flags & !UNTRACED);
            self.clone_flags.insert(tid, flags);
        }
    }

    /// A system call leaves its arguments in their registers, unless its result goes there.
    fn restore_clone_flags(&mut self, tid: Tid) {
        if let Some(flags) = self.clone_flags.remove(&tid)
            && arch::ARGUMENTS[0] != arch::RESULT_REGISTER
        {
            set_first_argument(tid, flags);
        }
    }
}

impl Tracer {
    /// From its next release on, follows a process whose program is likely to call `ptrace`.
    pub fn expect_ptrace(&mut self, pid: Pid, ptrace_use: PtraceUse) {
        self.debuggers.processes.insert(pid, ptrace_use);
    }

    /// Called at every stop of a thread, once the thread counts as held.
    pub(super) fn look_for_ptrace(
        &mut self,
        (pid, tid): (Pid, Tid),
        reason: StopReason,
        stop: Option<SyscallStop>,
    ) {
        if let StopReason::Signal(info) = reason
            && CRASHES.contains(&info.signal)
        {
            self.debuggers.in_handler.insert(tid, CALLS_IN_HANDLER);
        }
        let Some(SyscallStop::Entry { number, arguments, is_native: true }) = stop else {
            self.debuggers.restore_clone_flags(tid);
            return self.answer_leak_check(tid, stop);
        };
        if self.leak_checks.note_call(tid, number, arguments) {
            return;
        }
        if self.debuggers.follows(pid, tid) {
            self.debuggers.entered(tid, number, arguments[0]);
        }
        if number != libc::SYS_ptrace {
            return;
        }
        let wanted = match arguments[0] as u32 {
            libc::PTRACE_TRACEME => Some(pid),
            libc::PTRACE_ATTACH | libc::PTRACE_SEIZE => {
                // The kernel lets no thread trace its own process.
                self.thread_named(tid, arguments[1])
                    .map(|named| self.threads[&named].pid)
                    .filter(|&its| its != pid)
            }
            _ => None,
        };
        if let Some(wanted) = wanted {
            self.hand_over(wanted, LetGoReason::OtherTracer, Some(tid));
        }
    }

    /// The traced thread that has the number `id` in the pid namespace of `caller`.
    pub(super) fn thread_named(&self, caller: Tid, id: u64) -> Option<Tid> {
        let id = id as i32;
        if procfs::innermost_id(caller).is_none_or(|inner| inner == caller.0) {
            return self.knows(Tid(id)).then_some(Tid(id));
        }
        let namespace = |tid: Tid| std::fs::read_link(format!("/proc/{tid}/ns/pid")).ok();
        self.threads
            .keys()
            .copied()
            .find(|&tid| procfs::innermost_id(tid) == Some(id) && namespace(tid) == namespace(caller))
    }
}
