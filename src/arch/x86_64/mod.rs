//! x86-64: data traps come after the access, and four slots serve data and execution alike.

mod decode;
pub mod detour;
mod flow;
mod registers;
mod stub;
mod uprobe;

pub use decode::{accessor, first_call_of, instruction_at, settled_from, thread_offset_returned};
pub use flow::{THREAD_BASE, operations};
pub use registers::*;
pub use stub::{call_registers, call_stub};
pub use uprobe::{UPROBE_BREAKPOINT, is_safe_under_uprobe};

use super::SlotRules;
use crate::model::Addr;

pub const SLOT_RULES: SlotRules = SlotRules::X86_64;
pub const ELF_MACHINE: u16 = 62;
/// The `bp_len` that perf demands for an execute breakpoint.
pub const EXECUTE_LEN: u64 = 8;
pub const USER_ADDRESS_BITS: u32 = 47;
/// How far below the stack pointer a function may keep data. The kernel puts a signal's frame below that.
pub const RED_ZONE: u64 = 128;
pub const TRAPS_BEFORE_ACCESS: bool = false;
/// Whether a system call's access to a user address fires a trap.
pub const SEES_KERNEL_ACCESS: bool = true;

/// How far the C library's record of a thread reaches below its thread pointer, and above.
pub const THREAD_RECORD: (u64, u64) = (0, 2304);

/// Where the stack protector's word lies from the thread pointer, unless it is in `__stack_chk_guard`.
pub const THREAD_CANARY: Option<u64> = Some(0x28);

/// The distance from the thread pointer to a thread-local block of the executable.
pub fn executable_tls_offset(addr: u64, size: u64, align: u64) -> u64 {
    let padding = addr.wrapping_add(size).wrapping_neg() % align.max(1);
    size.wrapping_add(padding).wrapping_neg()
}

/// The distance from the thread pointer to a library's block, from glibc's `l_tls_offset`.
pub fn library_tls_offset(stated: u64) -> u64 {
    stated.wrapping_neg()
}

/// The distance from the thread pointer to the word that points to the thread's table of blocks.
pub fn tls_table_offset(_musl: bool) -> u64 {
    8
}

/// A data address without the bits that the processor ignores.
pub fn untagged(addr: Addr) -> Addr {
    addr
}

/// A return address without its signature.
pub fn code_address(addr: u64) -> u64 {
    addr
}

/// Whether `code` begins the stub that returns from a signal handler, and if so where the
/// interrupted registers lie above the stack pointer, in the order of [`SIGNAL_LAYOUT`].
pub fn signal_context_offset(code: &[u8]) -> Option<u64> {
    code.starts_with(&[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05]).then_some(40)
}
