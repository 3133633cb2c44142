//! Finishes a blocking system call that a stop has cut short.
//!
//! A call that has moved part of its data returns that count when anything wakes it. An untraced thread is
//! woken only for a signal that it takes. A traced thread is also woken for a signal that it ignores, and
//! whenever tripline stops it.
//!
//! As such a thread is let go, it is sent to a stub that makes the rest of the call, adds up the counts and
//! returns to the program. All that the stub needs is on the thread's stack, so the result is right even if
//! tripline detaches or is killed. At each further stop the thread is first put back at the original call with
//! the count so far. So neither the rest of tripline nor a signal handler ever finds the thread in the stub.

use super::filters::Filters;
use super::rest::ShortCall;
use super::stubs;
use crate::arch::{self, SystemCall, detour};
use crate::model::{Addr, Pid, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS};
use crate::target::procfs::{self, Mapping};
use crate::target::restarts::timeout_of;
use crate::target::thread;
use rustc_hash::FxHashMap;
use std::os::unix::fs::FileExt;
use std::time::Instant;

struct Unfinished {
    /// The registers at the return of the original call, with the count so far as its result.
    saved: [u64; arch::GENERAL_WORDS],
    /// The stub that the thread was sent to, until it is put back.
    stub: Option<Addr>,
    /// When the call has made no progress for as long as its timeout.
    deadline: Option<Instant>,
}

/// How a thread is about to go on.
#[derive(Clone, Copy)]
pub struct Departure {
    /// The signal that the thread is given, or 0.
    pub signal: i32,
    pub is_detaching: bool,
}

#[derive(Default)]
pub struct ShortCalls {
    calls: FxHashMap<Tid, Unfinished>,
    pub filters: Filters,
    /// Set where `Randomness` follows reads of random bytes, and must see each with its own buffer and count.
    pub leaves_random_reads: bool,
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Whether the call would have come back short for an untraced thread too, as a signal is taken.
fn takes_signal(tid: Tid, Departure { signal, is_detaching }: Departure) -> bool {
    let set =
        |field| procfs::status(tid, field).and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let mut coming = if signal == 0 { 0 } else { bit(signal) };
    // A thread that stays traced stops again for each pending signal.
    if is_detaching {
        coming |= (set("SigPnd") | set("ShdPnd")) & !set("SigBlk");
    }
    let ignored_by_default =
        [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH].map(bit).iter().sum::<u64>();
    coming != 0 && coming & !(set("SigIgn") | ignored_by_default & !set("SigCgt")) != 0
}

/// Whether the bytes from `low` up to `sp` are free stack. A coroutine's stack may lie right above other
/// data, so only the main stack, one above a guard page and one below its thread's record count.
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
        && (stack.path.as_os_str() == "[stack]"
            || mappings[..index].last().is_some_and(is_guard)
            || thread::thread_pointer(tid).is_some_and(is_above))
}

impl ShortCalls {
    /// Whether the thread is in the stub, and must stop at the end of the call that it makes there.
    pub fn follows(&self, tid: Tid) -> bool {
        self.calls.get(&tid).is_some_and(|call| call.stub.is_some())
    }

    pub fn forget(&mut self, tid: Tid) {
        self.calls.remove(&tid);
    }

    /// Takes a stopped thread out of the stub, and tells whether its call is still unfinished. The stop must
    /// not be the one at a call's entry.
    pub fn put_back(&mut self, tid: Tid) -> bool {
        let Some(mut call) = self.calls.remove(&tid) else { return false };
        let Some(stub) = call.stub.take() else {
            self.calls.insert(tid, call);
            return true;
        };
        let (Some(now), Some(original)) = (thread::registers(tid), arch::system_call(&call.saved)) else {
            return false;
        };
        let result = match now.pc_addr().checked_offset_from(stub) {
            Some(0) => -i64::from(libc::EINTR),
            Some(offset) if offset == detour::SYSCALL.len() as u64 => {
                now.general[usize::from(arch::RESULT_REGISTER)] as i64
            }
            // The thread has been stepped past the call, and finds its own way back.
            _ => return false,
        };
        let was_woken = result == -i64::from(libc::EINTR) || (512..=516).contains(&-result);
        if result > 0 {
            arch::set_call_result(&mut call.saved, original.result + result);
            call.deadline = None;
        }
        let is_unfinished = result > 0 || was_woken && call.deadline.is_none_or(|end| Instant::now() < end);
        if !is_unfinished {
            detour::leave_call(&mut call.saved);
        }
        // A failure means that the thread was killed, which a later wait reports.
        let _ = ptrace::write_registers(tid.0, GENERAL_REGISTERS, &call.saved);
        self.calls.extend(is_unfinished.then_some((tid, call)));
        is_unfinished
    }

    /// Sends a stopped thread to the stub, if the thread is at the return of a call that is not finished.
    pub fn carry_on(&mut self, pid: Pid, tid: Tid, departure: Departure) {
        let deadline = self.calls.remove(&tid).and_then(|call| call.deadline);
        let Some(saved) = thread::general_words(tid) else { return };
        let Some(call) = arch::system_call(&saved).filter(|call| call.result > 0) else { return };
        if let Some(stub) = self.send_to_stub((pid, tid), &saved, &call, departure) {
            let deadline = deadline.or_else(|| Instant::now().checked_add(timeout_of(pid, tid, &call)?.0));
            self.calls.insert(tid, Unfinished { saved, stub: Some(stub), deadline });
        }
    }

    fn send_to_stub(
        &self,
        (pid, tid): (Pid, Tid),
        saved: &[u64; arch::GENERAL_WORDS],
        call: &SystemCall,
        departure: Departure,
    ) -> Option<Addr> {
        let (code, (pc, sp)) = (detour::FINISH_CALL?, call.site);
        let is_random_read = [libc::SYS_getrandom, libc::SYS_read, libc::SYS_pread64].contains(&call.number);
        if self.leaves_random_reads && is_random_read {
            return None;
        }
        let data_end = sp.saturating_sub(arch::RED_ZONE).align_down(16);
        let rest = ShortCall { pid, tid, call, data_end }.rest()?;
        let words = [detour::frame(saved), rest.data].concat();
        let frame = data_end.saturating_sub(size_of_val(words.as_slice()) as u64);
        let (memory, mappings) = (stubs::writable_memory(tid)?, procfs::mappings(tid).ok()?);
        // The 32-bit interface has another instruction, and other numbers for its calls.
        let mut instruction = [0; detour::SYSCALL.len()];
        memory.read_exact_at(&mut instruction, pc.get() - detour::SYSCALL.len() as u64).ok()?;
        if instruction != detour::SYSCALL
            || takes_signal(tid, departure)
            || !is_free_stack(tid, &mappings, frame, sp)
        {
            return None;
        }
        let stub = stubs::install(&memory, &mappings, code)?;
        let site = (stub + detour::SYSCALL.len() as u64, frame);
        if !self.filters.allow_rest(tid, &SystemCall { arguments: rest.arguments, site, ..*call }) {
            return None;
        }
        memory.write_all_at(object::bytes_of_slice(&words), frame.get()).ok()?;
        // Up to this one step the thread is unchanged, and after it the thread needs no tracer.
        let mut registers = arch::call_registers(saved, stub, call.number, &rest.arguments);
        registers[arch::kernel_word(Some(arch::STACK_POINTER))] = frame.get();
        ptrace::write_registers(tid.0, GENERAL_REGISTERS, &registers).ok().map(|()| stub)
    }
}
