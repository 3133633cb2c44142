//! Machine code that a traced thread is sent through to make a syscall again.
//!
//! The code works without a tracer, so the thread comes to no harm if tripline is killed meanwhile.
//! The caller finds room for the code, and sets the registers with `syscall_registers`.

use crate::arch::GeneralSet;

/// The instruction that makes a native syscall.
pub const SYSCALL: &[u8] = &[0x01, 0, 0, 0xd4];

/// On x86-64, the code that finishes a syscall that was cut short. There is none here, because a syscall's
/// result has overwritten its first argument by the time that the thread stops.
pub const FINISH_SYSCALL: Option<&[u8]> = None;

/// Calls `execve` with the path in the fourth argument's register, and exits with 126 if that fails.
#[rustfmt::skip]
pub const EXEC_AGAIN: &[u8] = &[
    0xe0, 0x03, 0x03, 0xaa, // mov x0, x3
    0xa8, 0x1b, 0x80, 0xd2, // mov x8, SYS_execve
    0x01, 0x00, 0x00, 0xd4, // svc 0
    0xc0, 0x0f, 0x80, 0xd2, // mov x0, 126
    0xc8, 0x0b, 0x80, 0xd2, // mov x8, SYS_exit_group
    0x01, 0x00, 0x00, 0xd4, // svc 0
];

/// Returns no words, because there is no [`FINISH_SYSCALL`] to pop them.
pub fn frame(_saved: &GeneralSet) -> Vec<u64> {
    Vec::new()
}

/// Does nothing, because the general registers do not say whether a thread is in a syscall.
pub fn leave_syscall(_words: &mut GeneralSet) {}
