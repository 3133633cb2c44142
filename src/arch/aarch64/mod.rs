//! arm64: traps come before the access, and data and execution have slots of their own.

mod decode;
pub mod detour;
mod flow;
mod registers;
mod uprobe;

pub use decode::{accessor, first_call_of, instruction_at, settled_from, thread_offset_returned};
pub use flow::{THREAD_BASE, operations};
pub use registers::*;
pub use uprobe::{UPROBE_BREAKPOINT, is_safe_under_uprobe};

use super::SlotRules;
use crate::model::Addr;

pub const SLOT_RULES: SlotRules = SlotRules::AARCH64;
pub const USER_ADDRESS_BITS: u32 = 48;
pub const ELF_MACHINE: u16 = 183;
/// The `bp_len` that perf demands for an execute breakpoint.
pub const EXECUTE_LEN: u64 = 4;
/// How far below the stack pointer a function may keep data. The kernel puts a signal's frame below that.
pub const RED_ZONE: u64 = 0;
pub const TRAPS_BEFORE_ACCESS: bool = true;
/// Whether a system call's access to a user address fires a trap.
pub const SEES_KERNEL_ACCESS: bool = false;

/// How far the C library's record of a thread reaches below its thread pointer, and above.
pub const THREAD_RECORD: (u64, u64) = (2048, 16);

/// Where the stack protector's word lies from the thread pointer, unless it is in `__stack_chk_guard`.
pub const THREAD_CANARY: Option<u64> = None;

/// A system call. No branch leads back from it without a register to spare.
pub fn call_stub(_saved: &[u64; GENERAL_WORDS], _mask: u64) -> Vec<u8> {
    const SVC: u32 = 0xd400_0001;
    SVC.to_le_bytes().to_vec()
}

/// The registers with which a thread makes this call from the stub at `stub`.
pub fn call_registers(
    saved: &[u64; GENERAL_WORDS],
    stub: Addr,
    number: i64,
    arguments: &[u64],
) -> [u64; GENERAL_WORDS] {
    let mut words = *saved;
    words[..arguments.len()].copy_from_slice(arguments);
    words[8] = number as u64;
    words[super::kernel_word(None)] = stub.get();
    words
}

/// The distance from the thread pointer to a thread-local block of the executable.
pub fn executable_tls_offset(addr: u64, _size: u64, align: u64) -> u64 {
    16 + addr.wrapping_sub(16) % align.max(1)
}

/// The distance from the thread pointer to a library's block, from glibc's `l_tls_offset`.
pub fn library_tls_offset(stated: u64) -> u64 {
    stated
}

/// The distance from the thread pointer to the word that points to the thread's table of blocks.
pub fn tls_table_offset(musl: bool) -> u64 {
    if musl { 8u64.wrapping_neg() } else { 0 }
}

/// A data address without the bits that the processor ignores.
pub fn untagged(addr: Addr) -> Addr {
    Addr::new(((addr.get() << 8) as i64 >> 8) as u64)
}

/// A return address without its signature.
pub fn code_address(addr: u64) -> u64 {
    addr << 16 >> 16
}

/// Whether `code` begins the stub that returns from a signal handler, and if so where the
/// interrupted registers lie above the stack pointer, in the order of [`SIGNAL_LAYOUT`].
pub fn signal_context_offset(code: &[u8]) -> Option<u64> {
    code.starts_with(&[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4]).then_some(312)
}
