//! Deals with the `ptrace` syscalls of a traced program, and emulates those of LeakSanitizer.
//!
//! For each leak check, LeakSanitizer starts a task that shares the process's memory. That *checker* attaches
//! to every thread, waits for its stop, reads its registers, and detaches. All those syscalls fail, as the
//! threads are traced already. So at the exit of each, tripline does what was asked and replaces the result.
//! The leak check then works, and the process stays watched.
//!
//! For any other caller of `ptrace`, the process that is to be traced is handed over. Seeing these syscalls
//! at all is left to `transparency::debuggers`.

use super::{Tracer, registers};
use crate::model::{Addr, Pid, Tid};
use crate::sys::ptrace;
use crate::target::event::LetGoReason;
use crate::target::{Memory, StopReason, Syscall, SyscallEvent, ThreadControl, procfs};
use rustc_hash::FxHashMap;
use std::os::unix::fs::FileExt;

/// The status that `wait4` gives for a thread that SIGSTOP has stopped.
const STOPPED_STATUS: i32 = libc::SIGSTOP << 8 | 0x7f;
/// On a busy machine a thread can take longer to stop than one attempt waits.
const ATTEMPTS_TO_HOLD: usize = 10;
/// The libc crate names this request only on the processors that have it.
const PTRACE_GETREGS: u32 = 12;

/// For each checker, the threads that it has attached to, by the IDs that they have in its pid namespace.
pub type LeakChecks = FxHashMap<Tid, FxHashMap<i32, Tid>>;

fn write(checker: Tid, addr: u64, bytes: &[u8]) -> Option<()> {
    procfs::writable_memory(checker).ok()?.write_all_at(bytes, addr).ok()
}

/// Emulates `PTRACE_GETREGSET`, which fills the buffer of the `struct iovec` at `vector` and sets its length.
fn copy_register_set(checker: Tid, tid: Tid, set: u32, vector: u64) -> Option<i64> {
    const LARGEST_SET: u64 = 1 << 20;
    let memory = Memory::of_thread(checker).ok()?;
    let (buffer, room) = (memory.word(Addr::new(vector))?, memory.word(Addr::new(vector) + 8)?);
    let mut words = vec![0; room.min(LARGEST_SET) as usize / 8];
    match ptrace::read_registers(tid.0, set, &mut words) {
        Ok(len) => {
            write(checker, buffer, &object::bytes_of_slice(&words)[..len])?;
            write(checker, vector + 8, &len.to_ne_bytes()).map(|()| 0)
        }
        Err(errno) => Some(-(errno as i64)),
    }
}

impl Tracer {
    /// Acts on a thread's use of `ptrace`. This is called at every stop, once the thread counts as held.
    pub(super) fn look_for_ptrace(
        &mut self,
        (pid, tid): (Pid, Tid),
        reason: StopReason,
        event: Option<SyscallEvent>,
    ) {
        let (debuggers, is_checker) = (&mut self.transparency.debuggers, self.leak_checks.contains_key(&tid));
        debuggers.note_stop(tid, reason);
        match event {
            Some(SyscallEvent::Entry(syscall)) if syscall.is_native && is_checker => {}
            Some(SyscallEvent::Entry(syscall)) if syscall.is_native => {
                debuggers.note_entry((pid, tid), syscall);
                if let Some(wanted) = self.process_to_be_traced((pid, tid), syscall) {
                    self.hand_over(wanted, LetGoReason::OtherTracer, Some(tid));
                }
            }
            _ => debuggers.restore_clone_flags(tid),
        }
        if is_checker
            && let Some(SyscallEvent::Exit { syscall: Some(syscall), .. }) = event
            && syscall.is_native
            && let Some(result) = self.emulate(tid, syscall)
        {
            registers::set_syscall_result(tid, result);
        }
    }

    /// The process of tripline's that `syscall` is about to give another tracer, if there is one.
    fn process_to_be_traced(&self, (pid, tid): (Pid, Tid), syscall: Syscall) -> Option<Pid> {
        match (syscall.number, syscall.arguments[0] as u32) {
            (libc::SYS_ptrace, libc::PTRACE_TRACEME) => Some(pid),
            (libc::SYS_ptrace, libc::PTRACE_ATTACH | libc::PTRACE_SEIZE) => {
                let named = self.tracees.get(self.thread_named(tid, syscall.arguments[1])?);
                // The kernel lets no thread trace its own process.
                named.map(|tracee| tracee.pid).filter(|&other| other != pid)
            }
            _ => None,
        }
    }

    /// The traced thread that has the number `id` in the pid namespace of `caller`.
    fn thread_named(&self, caller: Tid, id: u64) -> Option<Tid> {
        let id = id as i32;
        if procfs::innermost_id(caller).is_none_or(|inner| inner == caller.0) {
            return Some(Tid(id)).filter(|&tid| self.knows(tid));
        }
        let namespace = |tid: Tid| std::fs::read_link(format!("/proc/{tid}/ns/pid")).ok();
        let mut tids = self.tracees.iter().map(|(tid, _)| tid);
        tids.find(|&tid| procfs::innermost_id(tid) == Some(id) && namespace(tid) == namespace(caller))
    }

    /// Does what a checker's failed syscall asked for, and returns the result that it should have had.
    /// Returns `None` to leave the result as it is.
    fn emulate(&mut self, checker: Tid, Syscall { number, arguments, .. }: Syscall) -> Option<i64> {
        let [first, second, third, fourth, ..] = arguments;
        let attached = |id: u64| self.leak_checks.get(&checker)?.get(&(id as i32)).copied();
        match (number, first as u32) {
            (libc::SYS_wait4, _) => {
                attached(first)?;
                write(checker, second, &STOPPED_STATUS.to_ne_bytes()).map(|()| (first as i32).into())
            }
            (libc::SYS_ptrace, libc::PTRACE_ATTACH) => {
                let tid = self.thread_named(checker, second)?;
                (0..ATTEMPTS_TO_HOLD).find(|_| self.hold(tid))?;
                self.withheld.add(tid);
                self.leak_checks.get_mut(&checker)?.insert(second as i32, tid);
                Some(0)
            }
            (libc::SYS_ptrace, libc::PTRACE_GETREGSET) => {
                copy_register_set(checker, attached(second)?, third as u32, fourth)
            }
            (libc::SYS_ptrace, PTRACE_GETREGS) => {
                write(checker, fourth, object::bytes_of_slice(&registers::general_words(attached(second)?)?))
                    .map(|()| 0)
            }
            (libc::SYS_ptrace, libc::PTRACE_DETACH) => {
                let tid = self.leak_checks.get_mut(&checker)?.remove(&(second as i32))?;
                self.stop_withholding(tid);
                Some(0)
            }
            _ => None,
        }
    }
}
