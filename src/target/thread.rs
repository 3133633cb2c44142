//! The registers of a thread that is stopped under ptrace.

use crate::arch;
use crate::model::{Registers, Tid, VectorRegisters};
use crate::sys::ptrace::{self, FLOAT_REGISTERS, GENERAL_REGISTERS};

/// System calls that Linux fails with EINTR after any stop, though no handler ran (signal(7)).
/// Socket calls do so when they have a timeout.
const RESTARTABLE_CALLS: [i64; 18] = [
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
];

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

pub fn registers(tid: Tid) -> Option<Registers> {
    general_words(tid).map(arch::registers_from_kernel)
}

pub fn vectors(tid: Tid) -> Option<VectorRegisters> {
    float_words(tid).as_ref().map(arch::vectors_from)
}

/// `None` until the C library has set one up.
pub fn thread_pointer(tid: Tid) -> Option<u64> {
    let (set, index) = arch::THREAD_POINTER;
    read::<{ arch::GENERAL_WORDS }>(tid, set).map(|words| words[index]).filter(|&pointer| pointer != 0)
}

/// Undoes the one effect that a stop has on a thread: a blocking call that fails with EINTR.
pub(super) fn hide_interruption(tid: Tid) {
    let Some(mut words) = general_words(tid) else { return };
    let is_restartable =
        |call| RESTARTABLE_CALLS.contains(&call) || arch::EXTRA_RESTARTABLE_CALLS.contains(&call);
    if arch::restart_interrupted_call(&mut words, is_restartable) {
        let _ = ptrace::write_registers(tid.0, GENERAL_REGISTERS, &words);
    }
}
