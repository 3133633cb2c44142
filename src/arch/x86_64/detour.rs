//! Machine code that a traced thread is sent through to make a syscall again.
//!
//! Each piece works without a tracer, so the thread comes to no harm if tripline is killed meanwhile.
//! The caller finds room for the code, and sets the registers with `syscall_registers`.

use super::registers::{ORIG_RAX, RESULT_REGISTER, STACK_POINTER, SYSCALL_ARGUMENTS};
use crate::arch::{FLAGS, GeneralSet, PC, kernel_word};

/// The instruction that makes a native syscall.
pub const SYSCALL: &[u8] = &[0x0f, 0x05];

/// Finishes a syscall that was cut short. The code makes the syscall for the remaining bytes, adds the result
/// to the count so far, and returns to the program as the original syscall would have. The stack pointer must
/// point to a [`frame`]. The code returns by a jump, because a shadow stack would refuse a `ret`.
#[rustfmt::skip]
pub const FINISH_SYSCALL: Option<&[u8]> = Some(&[
    0x0f, 0x05,             // syscall
    0x48, 0x85, 0xc0,       // test rax, rax
    0x78, 0x04,             // js past the addition
    0x48, 0x01, 0x04, 0x24, // add [rsp], rax
    0x58,                   // pop rax
    0x5f, 0x5e, 0x5a,       // pop rdi; pop rsi; pop rdx
    0x41, 0x5a,             // pop r10
    0x41, 0x58, 0x41, 0x59, // pop r8; pop r9
    0x59,                   // pop rcx, which a syscall leaves holding its return address
    0x4c, 0x8b, 0x1c, 0x24, // mov r11, [rsp], which a syscall leaves holding the flags
    0x9d,                   // popfq
    0x5c,                   // pop rsp
    0x3e, 0xff, 0xe1,       // notrack jmp rcx
]);

/// Calls `execve` with the path in the fourth argument's register, and exits with 126 if that fails.
#[rustfmt::skip]
pub const EXEC_AGAIN: &[u8] = &[
    0x4c, 0x89, 0xd7,    // mov rdi, r10
    0xb8, 59, 0, 0, 0,   // mov eax, SYS_execve
    0x0f, 0x05,          // syscall
    0xbf, 126, 0, 0, 0,  // mov edi, 126
    0xb8, 231, 0, 0, 0,  // mov eax, SYS_exit_group
    0x0f, 0x05,          // syscall
];

/// The words that [`FINISH_SYSCALL`] pops. `saved` are the registers at the exit of the syscall that was cut
/// short.
pub fn frame(saved: &GeneralSet) -> Vec<u64> {
    let popped = [RESULT_REGISTER].into_iter().chain(SYSCALL_ARGUMENTS).chain([PC, FLAGS, STACK_POINTER]);
    popped.map(|register| saved[kernel_word(Some(register))]).collect()
}

/// Marks the thread as being in no syscall, so that the kernel does not restart one when the thread resumes.
pub fn leave_syscall(words: &mut GeneralSet) {
    words[ORIG_RAX] = u64::MAX;
}
