//! The values on the stack of a DWARF expression, which have types since DWARF 5.
//!
//! A value is of the generic type, an integer as wide as an address, unless an operation such as
//! `DW_OP_regval_type` or `DW_OP_convert` has given it a base type. The type decides what an operation
//! means: `DW_OP_div` is a floating-point, a signed or an unsigned division. The rules are gdb's.

use super::super::die::Die;
use crate::model::{BinaryOp, Number, Term};
use crate::symbols::ElfBytes;
use gimli::{AttributeValue, Operation, UnitOffset};

/// A base type, or `None` for the generic type.
pub type BaseType = Option<Number>;

/// A value on the stack.
#[derive(Clone)]
pub struct TypedTerm {
    pub term: Term,
    pub ty: BaseType,
}

/// The base type at `offset` in the unit of `die`. The outer `None` is for a type that a term cannot hold,
/// such as `long double` or `__int128`.
pub fn base_type(die: Option<&Die>, offset: UnitOffset) -> Option<BaseType> {
    if offset.0 == 0 {
        return Some(None);
    }
    let base = die?.units.die_in(&die?.unit, offset.0)?;
    let AttributeValue::Encoding(encoding) = base.value(gimli::DW_AT_encoding)? else { return None };
    let size = base.number(gimli::DW_AT_byte_size).filter(|size| [1, 2, 4, 8].contains(size))?;
    let integer = |signed| Number::Int { bits: 8 * size as u8, signed };
    Some(Some(match encoding {
        gimli::DW_ATE_float if size == 4 => Number::Float32,
        gimli::DW_ATE_float if size == 8 => Number::Float64,
        gimli::DW_ATE_signed | gimli::DW_ATE_signed_char => integer(true),
        gimli::DW_ATE_unsigned
        | gimli::DW_ATE_unsigned_char
        | gimli::DW_ATE_boolean
        | gimli::DW_ATE_UTF
        | gimli::DW_ATE_address => integer(false),
        _ => return None,
    }))
}

/// The integer type that is as wide as `ty`.
fn integer_like(ty: BaseType, signed: bool) -> Number {
    let bits = match ty {
        Some(Number::Int { bits, .. }) => bits,
        Some(Number::Float32) => 32,
        Some(Number::Float64) | None => 64,
    };
    Number::Int { bits, signed }
}

impl From<Term> for TypedTerm {
    fn from(term: Term) -> Self {
        Self { term, ty: None }
    }
}

impl TypedTerm {
    /// The value of type `ty` that is in the low bits of `bits`.
    pub fn from_bits(bits: Term, ty: BaseType) -> Self {
        Self { term: bits.convert(Number::ADDRESS, integer_like(ty, ty.is_some_and(Number::is_signed))), ty }
    }

    /// Converts the number to another type, as `DW_OP_convert` does.
    pub fn convert(self, ty: BaseType) -> Self {
        match (self.ty, ty) {
            (None | Some(Number::Int { .. }), None) => self.term.into(),
            (None, Some(to @ Number::Int { .. })) => {
                Self { term: self.term.convert(Number::ADDRESS, to), ty }
            }
            (from, to) => {
                Self { term: self.term.convert(from.unwrap_or(Number::LONG), to.unwrap_or(Number::LONG)), ty }
            }
        }
    }

    fn is_float(&self) -> bool {
        self.ty.is_some_and(Number::is_float)
    }

    /// Applies a bitwise operation to the bits of the value, whatever its type.
    fn with_constant(&self, op: BinaryOp, constant: u64) -> Self {
        let bits = Term::of_words(op, self.term.clone(), Term::Const(constant));
        Self::from_bits(bits, self.ty)
    }

    fn sign_bit(&self) -> u64 {
        if self.ty == Some(Number::Float32) { 1 << 31 } else { 1 << 63 }
    }

    fn negated(&self) -> Self {
        if self.is_float() {
            return self.with_constant(BinaryOp::BitXor, self.sign_bit());
        }
        Self::from_bits(Term::of_words(BinaryOp::Subtract, Term::Const(0), self.term.clone()), self.ty)
    }

    /// The result of an operation that takes one value, or `None` if it is not defined for this type.
    pub fn unary(self, operation: &Operation<ElfBytes>) -> Option<Self> {
        Some(match (operation, self.is_float()) {
            (Operation::Neg, _) => self.negated(),
            (Operation::Abs, true) => self.with_constant(BinaryOp::BitAnd, !self.sign_bit()),
            (Operation::Abs, false) => {
                let number = self.ty.unwrap_or(Number::LONG);
                let is_negative = Term::binary(BinaryOp::Less, number, self.term.clone(), Term::Const(0));
                Self { ty: self.ty, term: Term::choice(is_negative, self.negated().term, self.term) }
            }
            (Operation::Not, false) => self.with_constant(BinaryOp::BitXor, !0),
            (Operation::PlusConstant { value }, false) => Self::from_bits(self.term.plus(*value), self.ty),
            _ => return None,
        })
    }

    /// The result of an operation that takes two values, or `None` if it is not defined for their types.
    pub fn binary(operation: &Operation<ElfBytes>, left: Self, right: Self) -> Option<Self> {
        let op = binary_op(operation)?;
        let is_shift = matches!(op, BinaryOp::ShiftLeft | BinaryOp::ShiftRight);
        if left.is_float() || right.is_float() {
            use BinaryOp::{Add, Divide, Multiply, Subtract};
            if left.ty != right.ty || !op.compares() && !matches!(op, Add | Subtract | Multiply | Divide) {
                return None;
            }
        }
        // DWARF requires equal types, but clang mixes converted values with generic ones and means generic
        // arithmetic.
        let ty = if is_shift || left.ty == right.ty { left.ty } else { None };
        let number = match operation {
            Operation::Shr | Operation::Shra => integer_like(ty, matches!(operation, Operation::Shra)),
            _ if op == BinaryOp::Divide || op.compares() => ty.unwrap_or(Number::LONG),
            _ => ty.unwrap_or(Number::ADDRESS),
        };
        Some(match op {
            BinaryOp::ShiftRight => {
                let shifted =
                    Term::binary(op, number, left.term.convert(Number::ADDRESS, number), right.term);
                Self::from_bits(shifted, ty)
            }
            _ => Self {
                term: Term::binary(op, number, left.term, right.term),
                ty: if op.compares() { None } else { ty },
            },
        })
    }
}

fn binary_op(operation: &Operation<ElfBytes>) -> Option<BinaryOp> {
    Some(match operation {
        Operation::Plus => BinaryOp::Add,
        Operation::Minus => BinaryOp::Subtract,
        Operation::Mul => BinaryOp::Multiply,
        Operation::Div => BinaryOp::Divide,
        Operation::Mod => BinaryOp::Remainder,
        Operation::And => BinaryOp::BitAnd,
        Operation::Or => BinaryOp::BitOr,
        Operation::Xor => BinaryOp::BitXor,
        Operation::Shl => BinaryOp::ShiftLeft,
        Operation::Shr | Operation::Shra => BinaryOp::ShiftRight,
        Operation::Ge => BinaryOp::GreaterOrEqual,
        Operation::Gt => BinaryOp::Greater,
        Operation::Le => BinaryOp::LessOrEqual,
        Operation::Lt => BinaryOp::Less,
        Operation::Eq => BinaryOp::Equal,
        Operation::Ne => BinaryOp::NotEqual,
        _ => return None,
    })
}
