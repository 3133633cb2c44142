//! What differs between processors: slot rules, registers, and decoding an access.
//! Both folders offer the same names; the rest of the crate uses the host's through this module.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod instruction;
mod lanes;
mod operation;
mod slots;
mod update;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
pub use instruction::*;
pub use lanes::*;
pub use operation::*;
pub use slots::SlotRules;
pub use update::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

use crate::model::{Addr, Registers, VectorRegisters};

/// How many bytes a call puts on the stack.
pub const CALL_PUSHES: u64 = if LINK_REGISTER.is_some() { 0 } else { 8 };

/// Stands for the program counter in a register layout.
const PC: u8 = 0xfe;
const FLAGS: u8 = 0xfd;

/// Reads registers from words that are laid out as `layout` says, by DWARF number.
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

/// From the kernel's `pt_regs`, which is also how ptrace's general set begins.
pub fn registers_from_kernel(words: impl IntoIterator<Item = u64>) -> Registers {
    registers_from(&KERNEL_LAYOUT, words)
}

/// From the words of a perf sample taken with [`SAMPLE_MASK`].
pub fn registers_from_sample(words: impl IntoIterator<Item = u64>) -> Registers {
    registers_from(&SAMPLE_LAYOUT, words)
}

/// The size of the part of `pt_regs` that is used, in words.
pub const KERNEL_WORDS: usize = KERNEL_LAYOUT.len();

/// Which word of `pt_regs` holds the register with this DWARF number, or for `None` the program counter.
pub fn kernel_word(register: Option<u8>) -> usize {
    KERNEL_LAYOUT.iter().position(|&role| role == register.unwrap_or(PC)).unwrap_or(0)
}

/// Which word of `pt_regs` holds the flags.
pub fn kernel_flags_word() -> usize {
    kernel_word(Some(FLAGS))
}

pub fn stack_pointer(registers: &Registers) -> Addr {
    registers.addr_in(STACK_POINTER)
}

/// Whether a process could have memory there. Linux maps nothing in the first page.
pub fn is_user_address(addr: Addr) -> bool {
    addr.get() >= 4096 && addr.get() >> USER_ADDRESS_BITS == 0
}

/// The general register, or for `None` the program counter, that gdb calls `name`; and its width in bits.
pub fn register_named(name: &str) -> Option<(Option<u8>, u8)> {
    let is_low_half = |full: &str| match full.split_at(1) {
        ("x", number) => name.strip_prefix('w') == Some(number),
        (_, letters) => name.strip_prefix('e') == Some(letters) || name.strip_suffix('d') == Some(full),
    };
    let number =
        |is_it: &dyn Fn(&str) -> bool| (0..).zip(REGISTER_NAMES).find(|(_, full)| is_it(full)).map(|it| it.0);
    match name {
        "sp" => Some((Some(STACK_POINTER), 64)),
        "fp" => Some((Some(FRAME_POINTER), 64)),
        "lr" => LINK_REGISTER.map(|link| (Some(link), 64)),
        _ if name == "pc" || name == PC_NAME => Some((None, 64)),
        _ => (number(&|full| full == name).map(|it| (Some(it), 64)))
            .or(number(&is_low_half).map(|it| (Some(it), 32))),
    }
}

/// A register by its DWARF number. `vectors` is asked only for one of those.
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

#[derive(Clone, Copy)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 6],
    /// A negated `errno` for a failure.
    pub result: i64,
    /// The program counter and the stack pointer.
    pub site: (Addr, Addr),
}

impl SystemCall {
    pub fn is_same(&self, other: &Self) -> bool {
        (self.number, self.arguments, self.site) == (other.number, other.arguments, other.site)
    }
}
