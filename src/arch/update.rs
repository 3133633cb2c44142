//! Read-modify-write instructions on x86-64, where the trap comes after the access.
//!
//! By the time of the trap another thread may have written the same bytes, so memory proves nothing.
//! The thread's own registers and flags do. This module turns them into [`UpdateEvidence`]: all that is
//! certain about the value before and after. Comparing that with memory is left to the callers.
#![cfg_attr(target_arch = "aarch64", allow(dead_code))]

use super::{Operand, sign_extended};
use crate::model::Registers;
use std::ops::RangeInclusive;

/// The bits of x86-64's flags register that describe a result.
pub const PARITY_FLAG: u64 = 1 << 2;
pub const ZERO_FLAG: u64 = 1 << 6;
pub const SIGN_FLAG: u64 = 1 << 7;
const CARRY_FLAG: u64 = 1;
const OVERFLOW_FLAG: u64 = 1 << 11;

/// What an instruction computes from the old value and a second operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Subtract,
    And,
    Or,
    Xor,
    Negate,
    Not,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    RotateLeft,
    RotateRight,
    SetBit,
    ClearBit,
    ToggleBit,
    /// The second operand becomes the value.
    Replace,
}

/// A read-modify-write instruction, classed by what its registers and flags still show afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// An instruction such as `add`, whose second operand is unchanged afterwards.
    Compute { formula: Arithmetic, with: Operand },
    /// `xchg` and `xadd` leave the old value in the register that held their second operand.
    /// `likely` is the constant that the instruction before put there. It is a heuristic, since a jump
    /// can bypass that instruction.
    Exchange { formula: Arithmetic, old: Operand, likely: Option<u64> },
    /// `cmpxchg` leaves the old value in `old`, and sets the zero flag if it has stored `new`.
    /// Its wide forms hold each value in two registers, the low half first.
    CompareExchange { old: (Operand, Option<Operand>), new: (Operand, Option<Operand>) },
    /// `adc` and `sbb` use a carry that is gone afterwards, so only their flags tell anything.
    WithCarry,
}

/// All that an instruction's registers and flags say about what it did to a number in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UpdateEvidence {
    /// The number's width in bytes.
    width: u8,
    /// The value before the instruction, if that is certain.
    pub old: Option<u128>,
    /// The value after the instruction, if that is certain.
    pub new: Option<u128>,
    /// The new value is this formula of the old one, with this second operand.
    formula: Option<(Arithmetic, u64)>,
    /// True if the second operand of `formula` is only the heuristic `likely` of [`Update::Exchange`].
    is_guess: bool,
    /// The flags register, if its zero, sign and parity flags describe the new value.
    flags: Option<u64>,
    /// For `bts`, `btr` and `btc`: the mask of their bit, and whether it was set before.
    tested_bit: Option<(u64, bool)>,
}

impl Arithmetic {
    /// Whether the zero, sign and parity flags describe the result. A shift by zero leaves them alone.
    pub fn sets_flags(self, with: u64, width: u64) -> bool {
        match self {
            Self::Add | Self::Subtract | Self::And | Self::Or | Self::Xor | Self::Negate => true,
            Self::ShiftLeft | Self::ShiftRight | Self::ShiftRightSigned => shift_count(with, width) != 0,
            _ => false,
        }
    }

    /// The result for an operand of `width` bytes that held `old`.
    fn apply(self, old: u64, with: u64, width: u64) -> u64 {
        let (bits, count) = (8 * width as u32, shift_count(with, width));
        let (bit, turn) = (1 << (with % u64::from(bits)), count % bits);
        let rotated_left = |by: u32| old << (by % bits) | old >> ((bits - by) % bits);
        let result = match self {
            Self::Add => old.wrapping_add(with),
            Self::Subtract => old.wrapping_sub(with),
            Self::And => old & with,
            Self::Or => old | with,
            Self::Xor => old ^ with,
            Self::Negate => old.wrapping_neg(),
            Self::Not => !old,
            Self::ShiftLeft => old << count,
            Self::ShiftRight => old >> count,
            Self::ShiftRightSigned => (sign_extended(old, width) >> count) as u64,
            Self::RotateLeft => rotated_left(turn),
            Self::RotateRight => rotated_left(bits - turn),
            Self::SetBit => old | bit,
            Self::ClearBit => old & !bit,
            Self::ToggleBit => old ^ bit,
            Self::Replace => with,
        };
        truncated(result, width)
    }

    /// The formula that undoes this one, or `None` if this one loses information.
    fn inverse(self) -> Option<Self> {
        match self {
            Self::Add => Some(Self::Subtract),
            Self::Subtract => Some(Self::Add),
            Self::RotateLeft => Some(Self::RotateRight),
            Self::RotateRight => Some(Self::RotateLeft),
            Self::Xor | Self::Negate | Self::Not | Self::ToggleBit => Some(self),
            _ => None,
        }
    }
}

/// The processor uses only the low 6 bits of a shift count for a 64-bit operand, and the low 5 otherwise.
fn shift_count(with: u64, width: u64) -> u32 {
    with as u32 & if width == 8 { 63 } else { 31 }
}

fn truncated(value: u64, width: u64) -> u64 {
    value & u64::MAX >> (64 - 8 * width)
}

impl Update {
    /// Collects the evidence in `registers`, which are those after the instruction. Its memory operand has
    /// `width` bytes.
    pub fn outcome(&self, width: u64, registers: &Registers) -> UpdateEvidence {
        let read = |operand: Operand, width| operand.general(registers).map(|value| truncated(value, width));
        let mut evidence = UpdateEvidence { width: width as u8, ..UpdateEvidence::default() };
        let sets_flags = match *self {
            Self::Compute { formula, with } => {
                evidence.formula = read(with, width).map(|with| (formula, with));
                if let Some((Arithmetic::SetBit | Arithmetic::ClearBit | Arithmetic::ToggleBit, bit)) =
                    evidence.formula
                {
                    evidence.tested_bit = Some((1 << (bit % (8 * width)), registers.flags & CARRY_FLAG != 0));
                }
                evidence.formula.is_some_and(|(_, with)| formula.sets_flags(with, width))
            }
            Self::Exchange { formula, old, likely } => {
                evidence.old = read(old, width).map(u128::from);
                (evidence.formula, evidence.is_guess) = (likely.map(|with| (formula, with)), true);
                formula == Arithmetic::Add
            }
            Self::CompareExchange { old, new } => {
                let join = |(low, high): (Operand, Option<Operand>)| match high {
                    None => read(low, width).map(u128::from),
                    Some(high) => Some(
                        u128::from(read(high, width / 2)?) << (4 * width) | u128::from(read(low, width / 2)?),
                    ),
                };
                evidence.old = join(old);
                evidence.new = if registers.flags & ZERO_FLAG != 0 { join(new) } else { evidence.old };
                false
            }
            Self::WithCarry => true,
        };
        if sets_flags {
            evidence.flags = Some(registers.flags);
            if registers.flags & ZERO_FLAG != 0 {
                evidence.new = Some(0);
                evidence.old = evidence.old.or(evidence.old_for(0));
            }
        }
        evidence
    }
}

impl UpdateEvidence {
    fn width(&self) -> u64 {
        self.width.into()
    }

    fn certain_formula(&self) -> Option<(Arithmetic, u64)> {
        if self.is_guess { None } else { self.formula }
    }

    /// The value that the instruction should have made of `old`. The result may rest on a guessed operand.
    pub fn expected_from(&self, old: u128) -> Option<u128> {
        let computed =
            |(formula, with): (Arithmetic, u64)| formula.apply(old as u64, with, self.width()).into();
        self.new.or(self.formula.map(computed))
    }

    /// The only value that the instruction can have turned into `new`.
    pub fn old_for(&self, new: u128) -> Option<u128> {
        let (formula, with) = self.certain_formula()?;
        Some(formula.inverse()?.apply(new as u64, with, self.width()).into())
    }

    /// Whether the registers and the flags allow that the instruction wrote `new`.
    pub fn allows_new(&self, new: u128) -> bool {
        let agrees = |flags: u64| {
            (flags & ZERO_FLAG != 0) == (new == 0)
                && (flags & SIGN_FLAG != 0) == (sign_extended(new as u64, self.width()) < 0)
                && (flags & PARITY_FLAG != 0) == (new as u8).count_ones().is_multiple_of(2)
        };
        self.new.is_none_or(|known| known == new) && self.flags.is_none_or(agrees)
    }

    /// Whether the registers and the flags allow that the instruction turned `old` into `new`.
    pub fn allows(&self, old: u128, new: u128) -> bool {
        let computes =
            |(formula, with): (Arithmetic, u64)| new == formula.apply(old as u64, with, self.width()).into();
        self.old.is_none_or(|known| known == old)
            && self.tested_bit.is_none_or(|(bit, was_set)| (old as u64 & bit != 0) == was_set)
            && self.allows_new(new)
            && self.certain_formula().is_none_or(computes)
    }

    /// Whether the instruction changed the value, or `None` if that cannot be told without reading memory.
    pub fn changes(&self) -> Option<bool> {
        if let Some((old, new)) = self.old.zip(self.new) {
            return Some(old != new);
        }
        match self.certain_formula() {
            Some((Arithmetic::Add | Arithmetic::Subtract | Arithmetic::Xor, with)) => Some(with != 0),
            Some((Arithmetic::Not | Arithmetic::ToggleBit, _)) => Some(true),
            Some((Arithmetic::SetBit, _)) => Some(!self.tested_bit?.1),
            Some((Arithmetic::ClearBit, _)) => Some(self.tested_bit?.1),
            _ if self.old.is_some_and(|old| !self.allows_new(old)) => Some(true),
            _ => None,
        }
    }

    /// The range of the new value as a signed number, by the zero and sign flags.
    pub fn new_range(&self) -> Option<RangeInclusive<i64>> {
        Some(range_by_flags(self.flags?, self.width()))
    }

    /// The range of the old value as a signed number, after an addition that did not overflow.
    pub fn old_range(&self) -> Option<RangeInclusive<i64>> {
        let (new, width) = (self.new_range()?, self.width());
        let added = match self.certain_formula()? {
            _ if self.flags? & OVERFLOW_FLAG != 0 => return None,
            (Arithmetic::Add, with) => i128::from(sign_extended(with, width)),
            (Arithmetic::Subtract, with) => -i128::from(sign_extended(with, width)),
            _ => return None,
        };
        let most = i128::from(i64::MAX >> (64 - 8 * width));
        let before = |value: i64| (i128::from(value) - added).clamp(-most - 1, most) as i64;
        Some(before(*new.start())..=before(*new.end()))
    }
}

/// The signed numbers of `width` bytes that give these zero and sign flags.
pub fn range_by_flags(flags: u64, width: u64) -> RangeInclusive<i64> {
    let most = i64::MAX >> (64 - 8 * width);
    match (flags & ZERO_FLAG != 0, flags & SIGN_FLAG != 0) {
        (true, _) => 0..=0,
        (false, true) => -most - 1..=-1,
        (false, false) => 1..=most,
    }
}
