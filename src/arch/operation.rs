//! Where each result of an instruction comes from, in terms that hold for every processor.

use super::AddressForm;
use crate::model::Addr;
use smallvec::SmallVec;

/// Something that holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// By DWARF number.
    General(u8),
    Vector(u8),
    Flags,
    /// The operation's access with this index.
    Memory(u8),
}

/// Some bytes of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub cell: Cell,
    pub offset: u8,
    pub len: u8,
}

pub type Lanes = SmallVec<[Lane; 3]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Formula {
    Constant(u64),
    Copy(Lane),
    /// One of two, by a condition.
    Either(Lane, Lane),
    Sum(AddressForm),
    /// Zeros, or copies of the sign, above a narrower result.
    Extension {
        signed: bool,
    },
    /// Worked out from these. With none, it is not known from what.
    Mix(Lanes),
}

#[derive(Clone, Debug)]
pub struct Effect {
    pub to: Lane,
    pub formula: Formula,
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryAccess {
    /// Over the registers before the instruction.
    pub address: Option<AddressForm>,
    pub width: u8,
    pub reads: bool,
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Control {
    #[default]
    Next,
    /// Each with its target, unless that is computed.
    Jump(Option<Addr>),
    Call(Option<Addr>),
    Branch(Addr),
    Return,
    SystemCall,
    /// It raises a signal.
    Trap,
}

#[derive(Clone, Debug, Default)]
pub struct Operation {
    pub addr: Addr,
    pub len: u8,
    pub accesses: SmallVec<[MemoryAccess; 2]>,
    pub effects: SmallVec<[Effect; 3]>,
    pub control: Control,
    /// What a branch tests, where a computed jump goes, or a divisor.
    pub subject: Lanes,
    /// It fills or copies a block, and moves its pointers along together.
    pub is_string: bool,
}

impl Lane {
    pub const FLAGS: Self = Self::low(Cell::Flags, 1);

    pub const fn low(cell: Cell, len: u8) -> Self {
        Self { cell, offset: 0, len }
    }

    pub const fn general(number: u8) -> Self {
        Self::low(Cell::General(number), 8)
    }

    pub fn end(self) -> u8 {
        self.offset + self.len
    }

    /// `len` of its bytes, from `offset` on.
    pub fn part(self, offset: u8, len: u8) -> Self {
        Self { offset: self.offset + offset, len, ..self }
    }

    pub fn intersection(self, other: Self) -> Option<Self> {
        let (offset, end) = (self.offset.max(other.offset), self.end().min(other.end()));
        (self.cell == other.cell && offset < end).then(|| Self { offset, len: end - offset, ..self })
    }
}

impl Formula {
    /// A general register plus a constant.
    pub fn offset(register: u8, displacement: u64) -> Self {
        Self::Sum(AddressForm { base: Some(register), displacement, ..AddressForm::default() })
    }
}

impl Operation {
    pub fn next(&self) -> Addr {
        self.addr.wrapping_add(self.len.into())
    }

    pub fn falls_through(&self) -> bool {
        !matches!(self.control, Control::Jump(_) | Control::Return | Control::Trap)
    }

    pub fn changes(&self, cell: Cell) -> bool {
        self.effects.iter().any(|effect| effect.to.cell == cell)
    }

    pub(super) fn set(&mut self, to: Lane, formula: Formula) {
        self.effects.push(Effect { to, formula });
    }

    /// Sets `to`, and fills its cell from there up to `size`.
    pub(super) fn set_extended(&mut self, to: Lane, formula: Formula, size: u8, signed: bool) {
        self.set(to, formula);
        if size > to.end() {
            self.set(to.part(to.len, size - to.end()), Formula::Extension { signed });
        }
    }
}
