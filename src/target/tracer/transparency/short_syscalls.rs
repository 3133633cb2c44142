//! Finishes a blocking syscall that a stop has cut short.
//!
//! A syscall that has moved part of its data returns that count when anything wakes it. An untraced thread is
//! woken only for a signal that it takes. A traced thread is also woken for a signal that it ignores, and
//! whenever tripline stops it.
//!
//! When such a thread is resumed, it is sent to a stub that makes the remainder of the syscall, adds up the
//! counts and returns to the program. All that the stub needs is on the thread's stack, so the result is
//! right even if tripline detaches or is killed. At each further stop the thread is first put back at the
//! original syscall, with the count so far. So neither the rest of tripline nor a signal handler ever finds
//! the thread in the stub. Which syscalls have a remainder is left to `syscalls::remainder`.

use super::seccomp::SeccompFilters;
use crate::arch::{self, GeneralSet, SystemCall, detour};
use crate::model::{Addr, Pid, Tid};
use crate::target::syscalls::blocking::{self, INTERRUPTED};
use crate::target::syscalls::remainder::ShortSyscall;
use crate::target::tracer::registers;
use crate::target::tracer::remote::stubs;
use crate::target::{Mapping, Syscall, procfs};
use rustc_hash::FxHashMap;
use std::os::unix::fs::FileExt;
use std::time::Instant;

/// A syscall that has been cut short, and has a remainder.
struct Unfinished {
    /// The registers at the return of the original syscall, with the count so far as its result.
    saved: GeneralSet,
    /// The stub that the thread was sent to, until it is put back.
    stub: Option<Addr>,
    /// The time at which the syscall will have made no progress for as long as its timeout.
    deadline: Option<Instant>,
}

#[derive(Default)]
pub struct ShortSyscalls {
    syscalls: FxHashMap<Tid, Unfinished>,
    pub filters: SeccompFilters,
    /// Whether to leave short reads as they are, because `Randomness` must see each with its own buffer and
    /// count.
    pub leaves_random_reads: bool,
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Whether the thread is about to take a signal that it does not ignore. The syscall would then have come
/// back short untraced too. `signal` is the one that the thread is resumed with, or 0.
fn takes_signal(tid: Tid, signal: i32, is_detaching: bool) -> bool {
    let set = |field| procfs::status_mask(tid, field).unwrap_or(0);
    let mut coming = if signal == 0 { 0 } else { bit(signal) };
    // A thread that stays traced stops again for each pending signal.
    if is_detaching {
        coming |= (set("SigPnd") | set("ShdPnd")) & !set("SigBlk");
    }
    let ignored_by_default =
        [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH].map(bit).iter().sum::<u64>();
    coming != 0 && coming & !(set("SigIgn") | ignored_by_default & !set("SigCgt")) != 0
}

/// Whether the bytes from `low` up to `sp` are unused stack. A coroutine's stack may lie right above other
/// data, so as a heuristic only three kinds count: the main stack, a mapping above a guard page, and a
/// mapping that has the thread's control block above `sp`. On any other stack the syscall stays short.
fn is_free_stack(tid: Tid, mappings: &[Mapping], low: Addr, sp: Addr) -> bool {
    let Some(index) = mappings.iter().position(|mapping| mapping.range.contains(sp)) else { return false };
    let stack = &mappings[index];
    let is_guard = |below: &Mapping| {
        below.range.end() == stack.range.addr
            && below.is_anonymous()
            && !below.writable
            && below.range.len <= 1 << 20
    };
    let is_above = |record: u64| Addr::new(record) > sp && stack.range.contains(Addr::new(record));
    stack.range.contains(low)
        && (stack.is_named("[stack]")
            || mappings[..index].last().is_some_and(is_guard)
            || registers::thread_pointer(tid).is_some_and(is_above))
}

impl ShortSyscalls {
    /// Whether the thread is in the stub, and must stop at the end of the syscall that it makes there.
    pub fn follows(&self, tid: Tid) -> bool {
        self.syscalls.get(&tid).is_some_and(|syscall| syscall.stub.is_some())
    }

    pub fn forget(&mut self, tid: Tid) {
        self.syscalls.remove(&tid);
    }

    /// Takes a stopped thread out of the stub, and returns whether its syscall is still unfinished. The stop
    /// must not be at a syscall's entry.
    pub fn put_back(&mut self, tid: Tid) -> bool {
        let Some(mut syscall) = self.syscalls.remove(&tid) else { return false };
        let Some(stub) = syscall.stub.take() else {
            self.syscalls.insert(tid, syscall);
            return true;
        };
        let (Some(now), Some(original)) = (registers::general(tid), arch::system_call(&syscall.saved)) else {
            return false;
        };
        let result = match now.pc_addr().checked_offset_from(stub) {
            Some(0) => INTERRUPTED,
            Some(offset) if offset == detour::SYSCALL.len() as u64 => {
                now.general[usize::from(arch::RESULT_REGISTER)] as i64
            }
            // The thread has been stepped past the syscall, and finds its own way back.
            _ => return false,
        };
        if result > 0 {
            arch::set_syscall_result(&mut syscall.saved, original.result + result);
            syscall.deadline = None;
        }
        let is_unfinished = result > 0
            || blocking::was_woken(result) && syscall.deadline.is_none_or(|end| Instant::now() < end);
        if !is_unfinished {
            detour::leave_syscall(&mut syscall.saved);
        }
        // A failure means that the thread was killed, which a later wait reports.
        let _ = registers::write_general_words(tid, &syscall.saved);
        if is_unfinished {
            self.syscalls.insert(tid, syscall);
        }
        is_unfinished
    }

    /// Sends a stopped thread to the stub, if the thread is at the return of an unfinished syscall. `signal`
    /// is the one that the thread is about to be resumed or detached with, or 0.
    pub fn carry_on(&mut self, (pid, tid): (Pid, Tid), signal: i32, is_detaching: bool) {
        let deadline = self.syscalls.remove(&tid).and_then(|syscall| syscall.deadline);
        let Some(saved) = registers::general_words(tid) else { return };
        let Some(syscall) = arch::system_call(&saved).filter(|syscall| syscall.result > 0) else { return };
        let takes_signal = || takes_signal(tid, signal, is_detaching);
        if let Some(stub) = self.send_to_stub((pid, tid), &saved, &syscall, takes_signal) {
            let timeout = || blocking::timeout_of(pid, tid, &syscall);
            let deadline = deadline.or_else(|| Instant::now().checked_add(timeout()?.0));
            self.syscalls.insert(tid, Unfinished { saved, stub: Some(stub), deadline });
        }
    }

    /// Returns the address of the stub, or `None` if the thread is left as it was.
    fn send_to_stub(
        &self,
        (pid, tid): (Pid, Tid),
        saved: &GeneralSet,
        syscall: &SystemCall,
        takes_signal: impl FnOnce() -> bool,
    ) -> Option<Addr> {
        let (code, (pc, sp)) = (detour::FINISH_SYSCALL?, syscall.site);
        if self.leaves_random_reads
            && Syscall::native(syscall.number, syscall.arguments).plain_read().is_some()
        {
            return None;
        }
        let data_end = sp.saturating_sub(arch::RED_ZONE).align_down(16);
        let remainder = ShortSyscall { pid, tid, syscall, data_end }.remainder()?;
        let words = [detour::frame(saved), remainder.data].concat();
        let frame = data_end.saturating_sub(size_of_val(words.as_slice()) as u64);
        let (memory, mappings) = (procfs::writable_memory(tid).ok()?, procfs::mappings(tid).ok()?);
        // The 32-bit interface has another instruction, and other numbers for its syscalls.
        let mut instruction = [0; detour::SYSCALL.len()];
        memory.read_exact_at(&mut instruction, pc.get() - detour::SYSCALL.len() as u64).ok()?;
        if instruction != detour::SYSCALL || takes_signal() || !is_free_stack(tid, &mappings, frame, sp) {
            return None;
        }
        let stub = stubs::install(&memory, &mappings, code)?;
        let site = (stub + detour::SYSCALL.len() as u64, frame);
        let rest = SystemCall { arguments: remainder.arguments, site, ..*syscall };
        if !self.filters.allow_remainder(tid, &rest) {
            return None;
        }
        memory.write_all_at(object::bytes_of_slice(&words), frame.get()).ok()?;
        // Up to this one step the thread is unchanged, and after it the thread needs no tracer.
        let mut in_stub = arch::syscall_registers(saved, stub, syscall.number, &remainder.arguments);
        in_stub[arch::kernel_word(Some(arch::STACK_POINTER))] = frame.get();
        registers::write_general_words(tid, &in_stub).ok().map(|()| stub)
    }
}
