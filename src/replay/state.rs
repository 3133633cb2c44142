//! Reads and writes all the registers of a traced thread, and pins threads to a CPU.
//!
//! Each function fails with ESRCH if the thread is not stopped, or has been killed.

use super::format::{General, ThreadState};
use crate::arch::{self, GeneralSet, replay::EXTRA_SETS};
use crate::model::{Addr, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, RegisterSet};
use nix::sched::{CpuSet, sched_setaffinity};

/// More words than any register set has. That of x86-64 with AMX has about 1,400.
const MAX_SET_WORDS: usize = 2048;

pub fn pc(general: &GeneralSet) -> Addr {
    Addr::new(general[arch::kernel_word(None)])
}

pub fn set_pc(general: &mut GeneralSet, pc: Addr) {
    general[arch::kernel_word(None)] = pc.get();
}

pub fn stack_pointer(general: &GeneralSet) -> Addr {
    Addr::new(general[arch::kernel_word(Some(arch::STACK_POINTER))])
}

/// Fails with EINVAL for a 32-bit thread, whose register set is shorter.
pub fn general(tid: Tid) -> nix::Result<GeneralSet> {
    let mut words = [0; arch::GENERAL_WORDS];
    let len = ptrace::read_registers(tid.0, GENERAL_REGISTERS, &mut words)?;
    if len == size_of::<GeneralSet>() { Ok(words) } else { Err(nix::Error::EINVAL) }
}

pub fn set_general(tid: Tid, words: &GeneralSet) -> nix::Result<()> {
    ptrace::write_registers(tid.0, GENERAL_REGISTERS, words)
}

pub fn register_set(tid: Tid, set: RegisterSet) -> nix::Result<Vec<u64>> {
    let mut words = [0; MAX_SET_WORDS];
    let len = ptrace::read_registers(tid.0, set, &mut words)?;
    Ok(words[..len.div_ceil(8)].into())
}

/// The register sets beside the general one.
pub fn extra(tid: Tid) -> nix::Result<Vec<Vec<u64>>> {
    EXTRA_SETS.iter().map(|&set| register_set(tid, set)).collect()
}

pub fn whole(tid: Tid) -> nix::Result<Box<ThreadState>> {
    Ok(Box::new(ThreadState { general: General(general(tid)?), extra: extra(tid)? }))
}

/// Clears the state that differs at random between processes. A kernel without such state refuses, which is as good.
pub fn clear_random_state(tid: Tid) {
    for &set in arch::replay::CLEARED_SETS {
        let _ = ptrace::write_registers(tid.0, set, &[0]);
    }
}

/// Lets a thread run on the given CPUs only. Thread 0 is the calling one.
pub fn set_cpus(tid: Tid, cpus: &CpuSet) -> nix::Result<()> {
    sched_setaffinity(nix::unistd::Pid::from_raw(tid.0), cpus)
}

pub fn own_cpus() -> CpuSet {
    nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap_or_default()
}

pub fn pin(tid: Tid, cpu: u32) -> nix::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu as usize)?;
    set_cpus(tid, &only)
}
