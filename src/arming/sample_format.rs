//! What is asked of perf for each sample, and how its answer is read.

use crate::arch;
use crate::model::Words;
use crate::model::{Addr, Pid, Registers, Tid, Trap};
use crate::sys::perf::Attributes;
use crate::target::procfs;
use perf_event_open_sys::bindings as abi;

pub const STACK_BYTES: u32 = 16 << 10;

/// Time, kernel stack and registers: all that a held thread cannot tell afterwards.
pub fn ask_brief(attributes: &mut Attributes) {
    let registers = if attributes.exclude_kernel() == 0 && procfs::is_locked_down() {
        0
    } else {
        abi::PERF_SAMPLE_REGS_INTR
    };
    attributes.sample_type = (abi::PERF_SAMPLE_TIME | abi::PERF_SAMPLE_CALLCHAIN | registers).into();
    attributes.sample_regs_intr = if registers == 0 { 0 } else { arch::SAMPLE_MASK };
    attributes.set_exclude_callchain_user(1);
    attributes.set_exclude_callchain_kernel(attributes.exclude_kernel());
}

/// The same, with the event's id, the thread, and its user registers and stack.
pub fn ask_full(attributes: &mut Attributes) {
    ask_brief(attributes);
    let who = abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_CPU;
    attributes.sample_type |= u64::from(who | abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER);
    (attributes.sample_regs_user, attributes.sample_stack_user) = (arch::SAMPLE_MASK, STACK_BYTES);
}

fn started(kind: u32, misc: u16) -> Option<Trap> {
    let in_kernel = u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK == abi::PERF_RECORD_MISC_KERNEL;
    (kind == abi::PERF_RECORD_SAMPLE).then(|| Trap { in_kernel, ..Trap::default() })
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
    let (trap, words) = (started(kind, misc)?, &mut Words(body));
    Some(Trap {
        time_ns: words.next()?,
        kernel_stack: read_stack(words)?,
        registers: read_registers(words),
        ..trap
    })
}

/// A full sample, and the id of its event.
pub fn parse_full(kind: u32, misc: u16, body: &[u8]) -> Option<(u64, Trap)> {
    let (mut trap, words) = (started(kind, misc)?, &mut Words(body));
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
    trap.registers = read_registers(words).or(trap.user_registers.filter(|_| !trap.in_kernel));
    Some((id, trap))
}
