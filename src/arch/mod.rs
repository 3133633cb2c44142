//! Everything that differs between processors: the rules for debug registers, register layouts, ABI
//! constants, and the decoding of machine code.
//!
//! The folders `x86_64` and `aarch64` export the same names, and only the host's folder is compiled. Other
//! modules ask what the processor does, as with [`TRAPS_BEFORE_ACCESS`], and never which processor it is.
//! A general register is identified by its DWARF number everywhere.
//!
//! In each folder, `operands.rs` is the only file that lowers an instruction's registers, addresses and sizes
//! to the types of this module. Two views are derived from that lowering:
//!
//! - `decode.rs` makes an [`Instruction`], which tells what a trapping instruction did to memory, in terms of
//!   the registers at the trap.
//! - `flow.rs` makes an [`Operation`], which tells where each result comes from, for data-flow analysis.
//!
//! Nothing here reads the target. Callers supply the code and the registers.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod instruction;
mod lanes;
mod operand;
mod operation;
mod search;
mod slots;
mod translation;
mod update;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
pub use instruction::*;
pub use lanes::*;
pub use operand::*;
pub use operation::*;
pub use search::*;
pub use slots::SlotRules;
pub use translation::*;
pub use update::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

use crate::model::{Addr, Registers, VectorRegisters};

/// The number of bytes that a call instruction pushes on the stack.
pub const CALL_PUSHES: u64 = if LINK_REGISTER.is_some() { 0 } else { 8 };

/// A register layout lists the DWARF number of each word. The program counter and the flags have no DWARF
/// number here, so these two values stand for them.
const PC: u8 = 0xfe;
const FLAGS: u8 = 0xfd;

/// Reads registers from `words`, which are in the order of `layout`.
fn registers_from(layout: &[u8], words: impl IntoIterator<Item = u64>) -> Registers {
    let mut registers = Registers::default();
    for (&role, word) in layout.iter().zip(words) {
        match role {
            PC => registers.pc = word,
            FLAGS => registers.flags = word,
            0..32 => registers.general[usize::from(role)] = word,
            _ => {}
        }
    }
    registers
}

/// Reads registers from the kernel's `struct pt_regs`. ptrace's `NT_PRSTATUS` set begins with the same words.
pub fn registers_from_kernel(words: impl IntoIterator<Item = u64>) -> Registers {
    registers_from(&KERNEL_LAYOUT, words)
}

/// Reads registers from a perf sample that was taken with [`SAMPLE_MASK`].
pub fn registers_from_sample(words: impl IntoIterator<Item = u64>) -> Registers {
    registers_from(&SAMPLE_LAYOUT, words)
}

/// The number of words at the start of `struct pt_regs` that tripline reads.
pub const KERNEL_WORDS: usize = KERNEL_LAYOUT.len();

/// The index in `struct pt_regs` of a general register, or of the program counter for `None`.
pub fn kernel_word(register: Option<u8>) -> usize {
    KERNEL_LAYOUT.iter().position(|&role| role == register.unwrap_or(PC)).unwrap_or(0)
}

/// The index of the flags in `struct pt_regs`.
pub fn kernel_flags_word() -> usize {
    kernel_word(Some(FLAGS))
}

pub fn stack_pointer(registers: &Registers) -> Addr {
    registers.addr_in(STACK_POINTER)
}

/// Whether a process could have memory at `addr`. Linux normally maps nothing in the first page.
pub fn is_user_address(addr: Addr) -> bool {
    addr.get() >= 4096 && addr.get() >> USER_ADDRESS_BITS == 0
}

/// Looks up a register by gdb's name for it. Returns its number, or `None` for the program counter, and its
/// width in bits.
pub fn register_named(name: &str) -> Option<(Option<u8>, u8)> {
    let is_low_half = |full: &str| match full.split_at(1) {
        ("x", number) => name.strip_prefix('w') == Some(number),
        (_, letters) => name.strip_prefix('e') == Some(letters) || name.strip_suffix('d') == Some(full),
    };
    let find = |fits: &dyn Fn(&str) -> bool, bits| {
        Some((Some(REGISTER_NAMES.iter().position(|full| fits(full))? as u8), bits))
    };
    match name {
        "sp" => Some((Some(STACK_POINTER), 64)),
        "fp" => Some((Some(FRAME_POINTER), 64)),
        "lr" => LINK_REGISTER.map(|link| (Some(link), 64)),
        _ if name == "pc" || name == PC_NAME => Some((None, 64)),
        _ => find(&|full| full == name, 64).or_else(|| find(&is_low_half, 32)),
    }
}

/// The value of a general register, or the low word of a vector register. Reading the vector registers costs
/// a syscall, so `vectors` is called only when `number` names one of them.
pub fn register_value(
    number: u16,
    registers: &Registers,
    vectors: impl FnOnce() -> Option<VectorRegisters>,
) -> Option<u64> {
    match number.checked_sub(FIRST_VECTOR) {
        Some(vector) => Some(vectors()?.element(vector_with_index(vector)?, 0, 8)),
        None => registers.general.get(usize::from(number)).copied(),
    }
}

/// The registers with which a thread makes the syscall `number` from the code at `stub`. All other registers
/// keep their values from `saved`.
pub fn syscall_registers(saved: &GeneralSet, stub: Addr, number: i64, arguments: &[u64]) -> GeneralSet {
    let mut words = *saved;
    words[kernel_word(None)] = stub.get();
    words[kernel_word(Some(SYSCALL_NUMBER))] = number as u64;
    detour::leave_syscall(&mut words);
    for (&register, &argument) in SYSCALL_ARGUMENTS.iter().zip(arguments) {
        words[kernel_word(Some(register))] = argument;
    }
    words
}

/// Changes an argument of the syscall that a thread is entering or leaving.
pub fn set_syscall_argument(words: &mut GeneralSet, index: usize, value: u64) {
    words[kernel_word(Some(SYSCALL_ARGUMENTS[index]))] = value;
}

/// Sets the result that a thread sees when it leaves its syscall.
pub fn set_syscall_result(words: &mut GeneralSet, result: i64) {
    words[kernel_word(Some(RESULT_REGISTER))] = result as u64;
}

/// The words of ptrace's `NT_PRSTATUS` register set.
pub type GeneralSet = [u64; GENERAL_WORDS];

/// A syscall, as the registers of a thread that is stopped in it describe it.
#[derive(Clone, Copy)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 6],
    /// The return value, which is a negated `errno` for a failure.
    pub result: i64,
    /// The program counter and the stack pointer with which the syscall was made.
    pub site: (Addr, Addr),
}

impl SystemCall {
    /// Whether `other` is the same request from the same place, as a restarted syscall is. Results may
    /// differ.
    pub fn is_same(&self, other: &Self) -> bool {
        (self.number, self.arguments, self.site) == (other.number, other.arguments, other.site)
    }
}
