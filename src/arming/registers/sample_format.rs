//! The layout of perf samples: what is asked for, and how the answer is parsed.
//!
//! A *brief* sample is for a thread that will be held, and a *full* one for a thread that runs on. Each `parse_`
//! function must read the fields of its `ask_` function in the order that perf_event_open(2) gives.

use crate::arch;
use crate::model::{Addr, Pid, Registers, Tid, Trap, Words};
use crate::sys::perf::Attributes;
use crate::target::procfs;
use perf_event_open_sys::bindings as abi;

pub const STACK_BYTES: u32 = 16 << 10;

/// Asks for the time, the kernel stack and the registers, which a held thread cannot tell afterwards.
pub fn ask_brief(attributes: &mut Attributes) {
    attributes.sample_type = (abi::PERF_SAMPLE_TIME | abi::PERF_SAMPLE_CALLCHAIN).into();
    // Lockdown refuses an event that samples the kernel's registers.
    if attributes.exclude_kernel() != 0 || !procfs::is_locked_down() {
        attributes.sample_type |= u64::from(abi::PERF_SAMPLE_REGS_INTR);
        attributes.sample_regs_intr = arch::SAMPLE_MASK;
    }
    attributes.set_exclude_callchain_user(1);
    attributes.set_exclude_callchain_kernel(attributes.exclude_kernel());
}

/// Asks for a brief sample's fields, and also for the event's id, the thread, and its user registers and stack.
pub fn ask_full(attributes: &mut Attributes) {
    ask_brief(attributes);
    let who = abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_CPU;
    attributes.sample_type |= u64::from(who | abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER);
    (attributes.sample_regs_user, attributes.sample_stack_user) = (arch::SAMPLE_MASK, STACK_BYTES);
}

/// A trap with only its privilege level filled in. This is `None` if the record is no sample.
fn blank_trap(kind: u32, misc: u16) -> Option<Trap> {
    let in_kernel = u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK == abi::PERF_RECORD_MISC_KERNEL;
    if kind == abi::PERF_RECORD_SAMPLE { Some(Trap { in_kernel, ..Trap::default() }) } else { None }
}

fn read_stack(words: &mut Words) -> Option<Vec<Addr>> {
    let len = words.next()? as usize;
    Some(words.take(len).filter(|&addr| addr < abi::PERF_CONTEXT_MAX).map(Addr::new).collect())
}

fn read_registers(words: &mut Words) -> Option<Registers> {
    words.next().filter(|&abi| abi != 0)?;
    Some(arch::registers_from_sample(words.take(arch::SAMPLE_MASK.count_ones() as usize)))
}

pub fn parse_brief(kind: u32, misc: u16, body: &[u8]) -> Option<Trap> {
    let (mut trap, words) = (blank_trap(kind, misc)?, &mut Words(body));
    trap.time_ns = words.next()?;
    trap.kernel_stack = read_stack(words)?;
    trap.registers = read_registers(words);
    Some(trap)
}

/// A full sample, and the id of its event.
pub fn parse_full(kind: u32, misc: u16, body: &[u8]) -> Option<(u64, Trap)> {
    let (mut trap, words) = (blank_trap(kind, misc)?, &mut Words(body));
    let id = words.next()?;
    let (pid, tid) = words.pair()?;
    (trap.pid, trap.tid) = (Pid(pid), Tid(tid));
    trap.time_ns = words.next()?;
    trap.cpu = words.next()? as u32;
    trap.kernel_stack = read_stack(words)?;
    trap.user_registers = read_registers(words);
    let room = words.next()? as usize;
    if room > 0 {
        let (stack, rest) = words.0.split_at_checked(room)?;
        words.0 = rest;
        trap.stack = stack.get(..words.next()? as usize)?.to_vec();
    }
    trap.registers = read_registers(words).or(if trap.in_kernel { None } else { trap.user_registers });
    Some((id, trap))
}
