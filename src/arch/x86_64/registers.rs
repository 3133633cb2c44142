//! Register numbers, and the layouts in which the kernel hands registers over.

use crate::arch::{FLAGS, PC, SystemCall};
use crate::model::{Registers, VectorRegisters};

const OTHER: u8 = 0xff;

/// By DWARF number.
pub const REGISTER_NAMES: [&str; 16] = [
    "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15",
];
pub const PC_NAME: &str = "rip";
pub const STACK_POINTER: u8 = 7;
pub const FRAME_POINTER: u8 = 6;
pub const ARGUMENTS: [u8; 6] = [5, 4, 1, 2, 8, 9];
/// The register that says at a function's entry where a result in memory is to go.
pub const RESULT_ADDRESS: u8 = 5;
pub const RESULT_REGISTER: u8 = 0;
/// The register that holds the return address at a function's entry, if it is not on the stack.
pub const LINK_REGISTER: Option<u8> = None;
/// The registers that a call leaves as they were.
pub const PRESERVED: &[u8] = &[3, 6, 7, 12, 13, 14, 15];
/// The DWARF number of the first vector register.
pub const FIRST_VECTOR: u16 = 17;

pub(in crate::arch) const KERNEL_LAYOUT: [u8; 21] =
    [15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5, OTHER, PC, OTHER, FLAGS, 7, OTHER];
pub(in crate::arch) const SAMPLE_LAYOUT: [u8; 18] =
    [0, 3, 2, 1, 4, 5, 6, 7, PC, FLAGS, 8, 9, 10, 11, 12, 13, 14, 15];
pub const SAMPLE_MASK: u64 = 0xff_03ff;
/// The registers that a signal frame saves, by DWARF number; the program counter follows them.
pub const SIGNAL_LAYOUT: [u8; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7];

/// The sizes of ptrace's general and floating-point sets, in words.
pub const GENERAL_WORDS: usize = 27;
pub const FLOAT_WORDS: usize = 64;
/// For a core file: NT_X86_XSTATE, which has the upper halves of the vector registers.
pub const FURTHER_REGISTER_SETS: &[u32] = &[0x202];
/// The register set and the word in it that hold the thread pointer.
pub const THREAD_POINTER: (u32, usize) = (1, 21);

pub fn vectors_from(words: &[u64; FLOAT_WORDS]) -> VectorRegisters {
    let word = |index: usize| u128::from(words[20 + index]);
    std::array::from_fn(|number| if number < 16 { word(2 * number) | word(2 * number + 1) << 64 } else { 0 })
}

/// The members of the kernel's `struct task_struct` that lead to it.
pub const THREAD_POINTER_IN_TASK: &[&str] = &["thread", "fsbase"];

const RESULT_WORD: usize = 10;
pub(super) const ORIG_RAX: usize = 15;

/// The system call that a stopped thread is entering or leaving.
pub fn system_call(words: &[u64; GENERAL_WORDS]) -> Option<SystemCall> {
    let registers = crate::arch::registers_from_kernel(*words);
    (words[ORIG_RAX] as i64 >= 0).then(|| SystemCall {
        number: words[ORIG_RAX] as i64,
        arguments: [5, 4, 1, 10, 8, 9].map(|number| registers.general[number]),
        result: words[RESULT_WORD] as i64,
        site: (registers.pc_addr(), crate::arch::stack_pointer(&registers)),
    })
}

pub fn set_call_result(words: &mut [u64; GENERAL_WORDS], result: i64) {
    words[RESULT_WORD] = result as u64;
}

/// System calls that the libc crate does not name on every processor.
pub const EPOLL_WAIT: Option<i64> = Some(libc::SYS_epoll_wait);
pub const OPEN: i64 = libc::SYS_open;
pub const SENDFILE: i64 = libc::SYS_sendfile;

/// Whether a trap in the kernel with registers `next` is a later step of the copy that trapped
/// with `last`: the destination has advanced, and the end is the same.
pub fn continues_copy(last: &Registers, next: &Registers) -> bool {
    let (destination, count) = (|r: &Registers| r.general[5], |r: &Registers| r.general[2]);
    let same_end = |unit: u64| {
        let end = |r| destination(r).wrapping_add(count(r).wrapping_mul(unit));
        end(last) == end(next)
    };
    match destination(next).cmp(&destination(last)) {
        std::cmp::Ordering::Greater => next.pc != last.pc || same_end(1) || same_end(8),
        std::cmp::Ordering::Equal => next.pc > last.pc,
        std::cmp::Ordering::Less => false,
    }
}

/// Whether a breakpoint at the program counter has fired, and the instruction has yet to run.
pub fn has_taken_breakpoint(registers: &Registers) -> bool {
    const RESUME_FLAG: u64 = 1 << 16;
    registers.flags & RESUME_FLAG != 0
}
