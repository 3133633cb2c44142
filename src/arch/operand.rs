//! The parts of an instruction: bytes of registers, address computations, and the sources of stored values.
//!
//! Each processor lowers its operands to these types, and both [`Instruction`](super::Instruction) and
//! [`Operation`](super::Operation) are built from them.

use crate::model::{Addr, Registers};

/// A register or a memory operand: something that an instruction reads a value from or writes one to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// A general register, by its DWARF number.
    General(u8),
    /// A vector register, counted from 0. The AVX-512 mask registers are counted from 32.
    Vector(u8),
    Flags,
    /// The memory operand with this index in [`Operation::accesses`](super::Operation::accesses).
    Memory(u8),
}

/// A run of bytes in a [`Cell`]. For example, x86-64's `ah` is one byte at offset 1 in `rax`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub cell: Cell,
    pub offset: u8,
    pub len: u8,
}

impl Lane {
    /// All the flags, which are treated as one value.
    pub const FLAGS: Self = Self::low(Cell::Flags, 1);

    /// The lowest `len` bytes of `cell`.
    pub const fn low(cell: Cell, len: u8) -> Self {
        Self { cell, offset: 0, len }
    }

    /// The whole of a general register.
    pub const fn general(number: u8) -> Self {
        Self::low(Cell::General(number), 8)
    }

    pub fn end(self) -> u8 {
        self.offset + self.len
    }

    /// The `len` bytes that start `offset` bytes into this lane.
    pub fn part(self, offset: u8, len: u8) -> Self {
        Self { offset: self.offset + offset, len, ..self }
    }

    pub fn intersection(self, other: Self) -> Option<Self> {
        let (offset, end) = (self.offset.max(other.offset), self.end().min(other.end()));
        (self.cell == other.cell && offset < end).then(|| Self { offset, len: end - offset, ..self })
    }

    /// The lane as the source of a value, or `None` unless it is in a general or a vector register.
    pub(super) fn operand(self) -> Option<Operand> {
        match self.cell {
            Cell::General(number) => Some(Operand::Register { number, shift: 8 * self.offset }),
            Cell::Vector(number) => Some(Operand::Vector { number, offset: self.offset }),
            Cell::Flags | Cell::Memory(_) => None,
        }
    }
}

/// The sum `base + (index << shift) + displacement`, where `base` and `index` are general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressForm {
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub shift: u8,
    /// `Some` if only the low 32 bits of the index count: sign-extended for `true`, zero-extended for
    /// `false`.
    pub narrow_index_signed: Option<bool>,
    pub displacement: u64,
}

impl AddressForm {
    pub(super) fn displaced(base: Option<u8>, displacement: u64) -> Self {
        Self { base, displacement, ..Self::default() }
    }

    pub(super) fn indexed(base: Option<u8>, index: Option<u8>, shift: u8) -> Self {
        Self { base, index, shift, ..Self::default() }
    }

    pub fn evaluate(self, registers: &Registers) -> Addr {
        let (base, index) = (value_or_zero(self.base, registers), value_or_zero(self.index, registers));
        let index = match self.narrow_index_signed {
            Some(true) => index as i32 as u64,
            Some(false) => index as u32 as u64,
            None => index,
        };
        Addr::new(base).wrapping_add(index << self.shift).wrapping_add(self.displacement)
    }
}

/// Where a value that an instruction loads or stores can be found at its trap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(target_arch = "x86_64", allow(dead_code))]
pub enum Operand {
    Immediate(u64),
    /// A general register, shifted right by `shift` bits.
    Register {
        number: u8,
        shift: u8,
    },
    /// The bytes of a vector register from `offset` on.
    Vector {
        number: u8,
        offset: u8,
    },
    /// The result of an arm64 atomic instruction that has yet to run. The instruction combines the old value
    /// with the general register `number`, or with zero for `None`.
    Atomic {
        number: Option<u8>,
        combine: Combine,
    },
}

impl Operand {
    /// The value of an immediate or of a general register, and `None` for the other kinds.
    pub fn general(self, registers: &Registers) -> Option<u64> {
        match self {
            Self::Immediate(value) => Some(value),
            Self::Register { number, shift } => Some(registers.general[usize::from(number)] >> shift),
            _ => None,
        }
    }
}

/// How an arm64 atomic instruction (`ldadd`, `ldclr`, `cas` and so on) computes the value that it stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(target_arch = "x86_64", allow(dead_code))]
pub enum Combine {
    Add,
    Clear,
    Toggle,
    Set,
    SignedMax,
    SignedMin,
    UnsignedMax,
    UnsignedMin,
    /// Compare-and-swap, which stores only if the old value equals this general register, or zero for `None`.
    IfEqual(Option<u8>),
}

impl Combine {
    /// The value that the instruction stores over `old`. Only the low `width` bytes of the result count.
    pub(super) fn apply(self, old: u64, with: u64, width: u64, registers: &Registers) -> u64 {
        let signed = |value: &u64| sign_extended(*value, width.min(8));
        // Sign extension keeps the order of unsigned numbers too.
        let unsigned = |value: &u64| signed(value) as u64;
        match self {
            Self::Add => old.wrapping_add(with),
            Self::Clear => old & !with,
            Self::Toggle => old ^ with,
            Self::Set => old | with,
            Self::SignedMax => std::cmp::max_by_key(old, with, signed),
            Self::SignedMin => std::cmp::min_by_key(old, with, signed),
            Self::UnsignedMax => std::cmp::max_by_key(old, with, unsigned),
            Self::UnsignedMin => std::cmp::min_by_key(old, with, unsigned),
            Self::IfEqual(expected) if signed(&value_or_zero(expected, registers)) == signed(&old) => with,
            Self::IfEqual(_) => old,
        }
    }
}

pub(super) fn value_or_zero(register: Option<u8>, registers: &Registers) -> u64 {
    register.map_or(0, |number| registers.general[usize::from(number)])
}

/// The low `width` bytes of `value` as a signed number. `width` is from 1 to 8.
pub(super) fn sign_extended(value: u64, width: u64) -> i64 {
    let spare = 64 - 8 * width;
    (value << spare) as i64 >> spare
}
