//! The registers of a thread that is stopped under ptrace.

use crate::arch;
use crate::model::{Registers, Tid, VectorRegisters};
use crate::sys::ptrace::{self, FLOAT_REGISTERS, GENERAL_REGISTERS};

fn read<const N: usize>(tid: Tid, set: u32) -> Option<[u64; N]> {
    let mut words = [0; N];
    ptrace::read_registers(tid.0, set, &mut words).ok().map(|_| words)
}

pub(super) fn general_words(tid: Tid) -> Option<[u64; arch::GENERAL_WORDS]> {
    read(tid, GENERAL_REGISTERS)
}

pub(super) fn float_words(tid: Tid) -> Option<[u64; arch::FLOAT_WORDS]> {
    read(tid, FLOAT_REGISTERS)
}

/// A set whose length depends on the processor, as it is in a core file.
pub(super) fn register_set(tid: Tid, set: u32) -> Option<Vec<u8>> {
    let mut words = vec![0; 4096];
    let len = ptrace::read_registers(tid.0, set, &mut words).ok()?;
    Some(object::bytes_of_slice(&words)[..len].to_vec())
}

pub fn registers(tid: Tid) -> Option<Registers> {
    general_words(tid).map(arch::registers_from_kernel)
}

pub fn vectors(tid: Tid) -> Option<VectorRegisters> {
    arch::read_vectors(|set, words| ptrace::read_registers(tid.0, set, words).is_ok())
}

/// `None` until the C library has set one up.
pub fn thread_pointer(tid: Tid) -> Option<u64> {
    let (set, index) = arch::THREAD_POINTER;
    read::<{ arch::GENERAL_WORDS }>(tid, set).map(|words| words[index]).filter(|&pointer| pointer != 0)
}

pub(super) fn system_call(tid: Tid) -> Option<arch::SystemCall> {
    arch::system_call(&general_words(tid)?)
}

/// Does nothing to a thread that has been killed meanwhile.
pub(super) fn set_call_result(tid: Tid, result: i64) {
    if let Some(mut words) = general_words(tid) {
        arch::set_call_result(&mut words, result);
        let _ = ptrace::write_registers(tid.0, GENERAL_REGISTERS, &words);
    }
}
