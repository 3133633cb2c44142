//! Answers LeakSanitizer's calls of `ptrace`, so that the leak check works and the process stays watched.
//!
//! For each check LeakSanitizer starts a task that shares the process's memory. That checker attaches to
//! every thread, waits for its stop, reads its registers, and detaches. All those calls fail, as the threads
//! are traced already. So at the end of each call, tripline does what was asked and replaces the result.

use super::{Tracer, stubs};
use crate::model::{Addr, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, SyscallStop};
use crate::target::{Memory, ThreadControl, thread};
use rustc_hash::FxHashMap;
use std::os::unix::fs::FileExt;

/// As `wait` tells of a thread that SIGSTOP has stopped.
const STOPPED_STATUS: i32 = libc::SIGSTOP << 8 | 0x7f;
/// On a busy machine a thread can take longer to stop than one attempt waits.
const ATTEMPTS_TO_HOLD: usize = 10;
/// The libc crate names this request only on the processors that have it.
const PTRACE_GETREGS: u32 = 12;

#[derive(Default)]
struct Checker {
    /// The system call that the checker is in.
    call: Option<(i64, [u64; 6])>,
    /// The threads that the checker has attached to, by the numbers that it has for them.
    attached: FxHashMap<i32, Tid>,
}

#[derive(Default)]
pub struct LeakChecks(FxHashMap<Tid, Checker>);

impl LeakChecks {
    pub fn add(&mut self, checker: Tid) {
        self.0.insert(checker, Checker::default());
    }

    /// Tells whether `tid` is a checker.
    pub fn note_call(&mut self, tid: Tid, number: i64, arguments: [u64; 6]) -> bool {
        self.0.get_mut(&tid).map(|checker| checker.call = Some((number, arguments))).is_some()
    }

    /// Gives the threads that `tid` had attached to, if it was a checker.
    pub fn remove(&mut self, tid: Tid) -> Vec<Tid> {
        self.0.remove(&tid).map(|checker| checker.attached.into_values().collect()).unwrap_or_default()
    }
}

fn write(checker: Tid, addr: u64, bytes: &[u8]) -> Option<()> {
    stubs::writable_memory(checker)?.write_all_at(bytes, addr).ok()
}

/// `PTRACE_GETREGSET` fills the buffer of a `struct iovec`, and sets its length.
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
    /// Does nothing unless `checker` is one, and is stopped at the end of a call that tripline answers.
    pub(super) fn answer_leak_check(&mut self, checker: Tid, stop: Option<SyscallStop>) {
        if matches!(stop, Some(SyscallStop::Exit { .. }))
            && let Some(call) = self.leak_checks.0.get_mut(&checker).and_then(|checker| checker.call.take())
            && let Some(result) = self.answer(checker, call)
        {
            thread::set_call_result(checker, result);
        }
    }

    fn answer(&mut self, checker: Tid, (number, arguments): (i64, [u64; 6])) -> Option<i64> {
        let [first, second, third, fourth, ..] = arguments;
        let attached = |id: u64| self.leak_checks.0.get(&checker)?.attached.get(&(id as i32)).copied();
        match (number, first as u32) {
            (libc::SYS_wait4, _) => {
                attached(first)?;
                write(checker, second, &STOPPED_STATUS.to_ne_bytes()).map(|()| (first as i32).into())
            }
            (libc::SYS_ptrace, libc::PTRACE_ATTACH) => {
                let tid = self.thread_named(checker, second)?;
                (0..ATTEMPTS_TO_HOLD).find(|_| self.hold(tid))?;
                self.withheld.add(tid);
                self.leak_checks.0.get_mut(&checker)?.attached.insert(second as i32, tid);
                Some(0)
            }
            (libc::SYS_ptrace, libc::PTRACE_GETREGSET) => {
                copy_register_set(checker, attached(second)?, third as u32, fourth)
            }
            (libc::SYS_ptrace, PTRACE_GETREGS) => {
                write(checker, fourth, &thread::register_set(attached(second)?, GENERAL_REGISTERS)?)
                    .map(|()| 0)
            }
            (libc::SYS_ptrace, libc::PTRACE_DETACH) => {
                let tid = self.leak_checks.0.get_mut(&checker)?.attached.remove(&(second as i32))?;
                self.stop_withholding(tid);
                Some(0)
            }
            _ => None,
        }
    }
}
