//! What an instruction does to memory, in terms that hold for every processor.

use super::{Arithmetic, MaskedLanes, Update};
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
    /// The constant that it adds to its operand in memory.
    pub adds: Option<i64>,
}

impl Instruction {
    /// Whether it is a store that may leave some of its operand's bytes unwritten.
    pub fn is_masked(&self) -> bool {
        self.operands.iter().any(|operand| operand.writes && operand.lanes.is_some())
    }
}

/// A string instruction that traps at each step. Its operands name the element just done.
#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    /// The register that counts the steps still to do.
    pub counter: u8,
    /// The bit of the flags that makes it run towards lower addresses.
    pub backwards_flag: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryOperand {
    /// `None` when the registers at the trap no longer tell.
    pub address: Option<AddressForm>,
    pub width: u64,
    pub reads: bool,
    pub writes: bool,
    /// Where the bytes that are in memory afterwards can be found.
    pub data: Option<Operand>,
    /// How the new value follows from the old one, where the trap comes after such an instruction.
    pub update: Option<Update>,
    /// For a string instruction that does one step: the bit of the flags that makes it step down. `address` is
    /// that of a step up.
    pub backwards_flag: u64,
    /// Given if a mask selects the elements that are accessed.
    pub lanes: Option<MaskedLanes>,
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
    /// The bytes of a vector register from `offset` on.
    Vector {
        number: u8,
        offset: u8,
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

impl Operand {
    /// The value of an immediate or of a general register.
    pub fn general(self, registers: &Registers) -> Option<u64> {
        match self {
            Self::Immediate(value) => Some(value),
            Self::Register { number, shift } => Some(registers.general[usize::from(number)] >> shift),
            _ => None,
        }
    }
}

impl MemoryOperand {
    /// All the bytes that the operand names, of which a mask may select only some. A scatter has no
    /// such range.
    pub fn bytes(&self, registers: &Registers) -> Option<AddrRange> {
        if self.lanes.is_some_and(|lanes| lanes.is_scattered()) {
            return None;
        }
        let addr = self.address?.evaluate(registers).wrapping_add(self.bit_string_offset(registers));
        let addr =
            if registers.flags & self.backwards_flag == 0 { addr } else { addr.wrapping_add(2 * self.width) };
        Some(AddrRange { addr: super::untagged(addr), len: self.width })
    }

    /// A bit number in a register is signed, and can reach far beyond the operand's address.
    fn bit_string_offset(&self, registers: &Registers) -> u64 {
        match self.update {
            Some(Update::Compute {
                formula: Arithmetic::SetBit | Arithmetic::ClearBit | Arithmetic::ToggleBit,
                with: Operand::Register { number, .. },
            }) => {
                let spare = 64 - 8 * self.width;
                let bit = (registers.general[usize::from(number)] << spare) as i64 >> spare;
                (bit >> 3) as u64 & !(self.width - 1)
            }
            _ => 0,
        }
    }

    /// The operand's bytes after the access. `old` is what they held before, as a little-endian number.
    pub fn value(
        &self,
        registers: &Registers,
        vectors: Option<&VectorRegisters>,
        old: Option<u64>,
    ) -> Option<SmallVec<[u8; 16]>> {
        let register = |number: Option<u8>| number.map_or(0, |number| registers.general[usize::from(number)]);
        let value = match self.data? {
            Operand::Vector { number, offset } => {
                return Some(
                    vectors?.bytes[usize::from(number)][offset.into()..].get(..self.width as usize)?.into(),
                );
            }
            general @ (Operand::Immediate(_) | Operand::Register { .. }) => general.general(registers)?,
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
        Some(value.to_le_bytes().get(..self.width as usize)?.into())
    }
}
