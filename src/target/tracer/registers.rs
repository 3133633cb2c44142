//! Reads and writes the registers of a thread that is stopped under ptrace.
//!
//! The `*_words` functions use the kernel's own layout of a register set, which `arch` interprets. Every
//! function returns `None` if the thread is not stopped, or has been killed.

use crate::arch::{self, GeneralSet};
use crate::model::{Registers, Tid};
use crate::sys::ptrace::{self, GENERAL_REGISTERS, RegisterSet};

pub fn set_words<const N: usize>(tid: Tid, set: RegisterSet) -> Option<[u64; N]> {
    let mut words = [0; N];
    ptrace::read_registers(tid.0, set, &mut words).ok().map(|_| words)
}

pub fn general_words(tid: Tid) -> Option<GeneralSet> {
    set_words(tid, GENERAL_REGISTERS)
}

pub fn write_general_words(tid: Tid, words: &GeneralSet) -> nix::Result<()> {
    ptrace::write_registers(tid.0, GENERAL_REGISTERS, words)
}

/// A register set whose length depends on the processor, in the form that it has in a core file.
pub fn whole_set(tid: Tid, set: RegisterSet) -> Option<Vec<u64>> {
    let mut words = vec![0; 4096];
    let len = ptrace::read_registers(tid.0, set, &mut words).ok()?;
    Some(words[..len.div_ceil(8)].into())
}

pub fn general(tid: Tid) -> Option<Registers> {
    general_words(tid).map(arch::registers_from_kernel)
}

/// The thread pointer, or `None` until the C library has set one up.
pub fn thread_pointer(tid: Tid) -> Option<u64> {
    let (set, index) = arch::THREAD_POINTER;
    set_words::<{ arch::GENERAL_WORDS }>(tid, set).map(|words| words[index]).filter(|&pointer| pointer != 0)
}

/// The syscall that the thread is entering or leaving. Unlike a `SyscallEvent`, this is known at any stop.
pub fn syscall(tid: Tid) -> Option<arch::SystemCall> {
    arch::system_call(&general_words(tid)?)
}

/// Changes the general registers. Does nothing to a thread that has been killed, which a later wait reports.
pub fn change(tid: Tid, change: impl FnOnce(&mut GeneralSet)) {
    if let Some(mut words) = general_words(tid) {
        change(&mut words);
        let _ = write_general_words(tid, &words);
    }
}

pub fn set_syscall_result(tid: Tid, result: i64) {
    change(tid, |words| arch::set_syscall_result(words, result));
}
