//! What an instruction does to memory, in terms that hold for every processor.

use crate::model::{Addr, AddrRange, Registers, VectorRegisters};
use smallvec::SmallVec;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Instruction {
    pub addr: Addr,
    pub text: Arc<str>,
    pub operands: SmallVec<[MemoryOperand; 2]>,
    pub repeat: Option<Repeat>,
    /// A load-exclusive or store-exclusive, which a trap makes fail.
    pub exclusive: bool,
    /// A push or pop, which touches stack memory that no variable owns at that moment.
    pub moves_stack: bool,
    /// Where the thread is afterwards, unless it is a branch.
    pub next: Option<Addr>,
    /// It may leave some of its operand's bytes unwritten.
    pub is_masked: bool,
    /// A compare-and-swap, with which a lock is tried before the kernel is asked for it.
    pub swaps_if_equal: bool,
    /// The constant that it adds to its operand in memory.
    pub adds: Option<i64>,
}

/// A string instruction that traps at each step. Its operands name the element just done.
#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    /// The register that counts the steps still to do.
    pub counter: u8,
    /// The bit of the flags that makes it run towards lower addresses.
    pub backwards_flag: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryOperand {
    /// `None` when the registers at the trap no longer tell.
    pub address: Option<AddressForm>,
    pub width: u64,
    pub reads: bool,
    pub writes: bool,
    /// Where the bytes that are in memory afterwards can be found.
    pub data: Option<Operand>,
}

/// `base + (index << shift) + displacement`, over the registers as they are at the trap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressForm {
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub shift: u8,
    /// Only the low half of the index counts, extended with its sign or without.
    pub narrow_index_signed: Option<bool>,
    pub displacement: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Immediate(u64),
    Register {
        number: u8,
        shift: u8,
    },
    Vector {
        number: u8,
        shift: u8,
    },
    /// A compare-and-swap that has run: the register, if this bit of the flags says it succeeded.
    #[cfg_attr(target_arch = "aarch64", allow(dead_code))]
    IfFlag {
        number: u8,
        flag: u64,
    },
    /// An atomic that has yet to run, and combines this register with the old value.
    #[cfg_attr(target_arch = "x86_64", allow(dead_code))]
    Atomic {
        number: Option<u8>,
        combine: Combine,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(target_arch = "x86_64", allow(dead_code))]
pub enum Combine {
    Add,
    Clear,
    Toggle,
    Set,
    Max {
        signed: bool,
    },
    Min {
        signed: bool,
    },
    /// Store only if the old value equals this register.
    IfEqual(Option<u8>),
}

impl AddressForm {
    pub fn evaluate(self, registers: &Registers) -> Addr {
        let value = |number: Option<u8>| number.map_or(0, |number| registers.general[usize::from(number)]);
        let index = match self.narrow_index_signed {
            Some(true) => value(self.index) as i32 as u64,
            Some(false) => value(self.index) as u32 as u64,
            None => value(self.index),
        };
        Addr::new(value(self.base)).wrapping_add(index << self.shift).wrapping_add(self.displacement)
    }
}

impl MemoryOperand {
    pub fn bytes(&self, registers: &Registers) -> Option<AddrRange> {
        Some(AddrRange { addr: super::untagged(self.address?.evaluate(registers)), len: self.width })
    }

    /// The operand's bytes after the access, as a little-endian number. `old` is the same before it.
    pub fn value(
        &self,
        registers: &Registers,
        vectors: Option<&VectorRegisters>,
        old: Option<u64>,
    ) -> Option<u128> {
        let register = |number: Option<u8>| number.map_or(0, |number| registers.general[usize::from(number)]);
        let value = match self.data? {
            Operand::Vector { number, shift } => return Some(vectors?[usize::from(number)] >> shift),
            Operand::Immediate(value) => value,
            Operand::Register { number, shift } => register(Some(number)) >> shift,
            Operand::IfFlag { number, flag } => {
                (registers.flags & flag != 0).then(|| register(Some(number)))?
            }
            Operand::Atomic { number, combine } => {
                let (old, value, spare) = (old?, register(number), 64 - 8 * self.width.min(8));
                let rank = |value: u64, signed: bool| value << spare ^ u64::from(signed) << 63;
                match combine {
                    Combine::Add => old.wrapping_add(value),
                    Combine::Clear => old & !value,
                    Combine::Toggle => old ^ value,
                    Combine::Set => old | value,
                    Combine::Max { signed } => std::cmp::max_by_key(old, value, |&v| rank(v, signed)),
                    Combine::Min { signed } => std::cmp::min_by_key(old, value, |&v| rank(v, signed)),
                    Combine::IfEqual(expected) if register(expected) << spare == old << spare => value,
                    Combine::IfEqual(_) => old,
                }
            }
        };
        Some(value.into())
    }
}
