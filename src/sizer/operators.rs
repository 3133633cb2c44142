//! C's operators and conversions, checked against the operands' types.

use super::object::{Storage, fitted};
use super::{Object, Scope};
use crate::model::{BinaryOp, Error, Field, Kind, Number, Result, Term, Type};
use crate::spec::{Expression, UnaryOp};

const MAX_COMPARED_TEXT: usize = 64;

/// The type in which C does arithmetic on these two.
fn common(a: Number, b: Number) -> Number {
    let promoted = |number| match number {
        Number::Int { bits: ..32, .. } => Number::INT,
        other => other,
    };
    match (promoted(a), promoted(b)) {
        (Number::Float64, _) | (_, Number::Float64) => Number::Float64,
        (Number::Int { bits: a, signed: x }, Number::Int { bits: b, signed: y }) => {
            Number::Int { bits: a.max(b), signed: (x || a < b) && (y || b < a) }
        }
        _ => Number::Float32,
    }
}

fn boolean(value: Term) -> Object {
    Object::computed(value, Type::new("bool", 1, Kind::Bool))
}

impl Object {
    /// The value as a number. An array or a function stands for its address.
    pub(super) fn scalar(&self) -> Result<(Term, Number)> {
        self.check_single()?;
        let value = match (&self.storage, &self.ty().kind, self.ty().number()) {
            (Storage::Memory(addr), Kind::Array { .. } | Kind::Function, _) => {
                Some((addr.clone(), Number::ADDRESS))
            }
            (Storage::Computed(value), _, Some(number)) => Some((value.clone(), number)),
            (_, _, Some(number)) if let Some([unset, set]) = self.layout.flag => {
                let step = Term::Const(set.wrapping_sub(unset));
                let scaled = |byte| Term::binary(BinaryOp::Multiply, Number::ADDRESS, byte, step).plus(unset);
                self.read(0, Field::unsigned(1)).map(|byte| (fitted(scaled(byte), self.ty()), number))
            }
            (_, _, Some(number)) => {
                let field = Field {
                    len: self.layout.byte_len() as u8,
                    bits: self.layout.bits,
                    signed: number.is_signed(),
                    is_unwatched: false,
                };
                // C widens a narrow bit-field to int, whatever its declared sign.
                let number =
                    if self.layout.bits.is_some_and(|bits| bits.width < 32) { Number::INT } else { number };
                self.read(0, field).map(|value| (value, number))
            }
            _ => None,
        };
        value.ok_or_else(|| {
            if matches!(self.storage, Storage::Pieces(_)) && self.ty().number().is_some() {
                return Error::new("this is partly optimized out").with_hint("build with -O0 or -Og");
            }
            let hint = match self.ty().kind {
                Kind::Record { .. } => "use one of its members, as in `new.len`",
                Kind::Array { .. } => {
                    "use one of its elements, or compare text with a string in double quotes"
                }
                _ => "watch a part that is 1, 2, 4 or 8 bytes long, or cast it",
            };
            Error::new(format!("{} cannot be used as a number", self.describe())).with_hint(hint)
        })
    }

    /// 1 if the value is not zero, otherwise 0.
    pub(super) fn truth(&self) -> Result<Term> {
        Ok(match self.scalar()? {
            (value @ Term::Binary { op, .. }, _)
                if op.compares() || matches!(op, BinaryOp::And | BinaryOp::Or) =>
            {
                value
            }
            (value, number) => Term::binary(BinaryOp::NotEqual, number, value, Term::Const(0)),
        })
    }

    pub(super) fn unary(&self, op: UnaryOp) -> Result<Self> {
        self.check_single()?;
        if op == UnaryOp::AddressOf {
            let (Storage::Memory(addr), None) = (&self.storage, self.layout.bits) else {
                return Err(Error::new("this has no address").with_hint("only variables in memory have one"));
            };
            return Ok(Self {
                size_source: self.size_source,
                ..Self::computed(addr.clone(), Type::pointer_to(self.ty().clone()))
            });
        }
        if op == UnaryOp::Not {
            return Ok(boolean(Term::binary(BinaryOp::BitXor, Number::INT, self.truth()?, Term::Const(1))));
        }
        let (value, number) = self.scalar()?;
        let number = common(number, number);
        let result = match (op, number) {
            (UnaryOp::Negate, Number::Float32) => {
                Term::binary(BinaryOp::BitXor, Number::ADDRESS, value, Term::Const(1 << 31))
            }
            (UnaryOp::Negate, Number::Float64) => {
                Term::binary(BinaryOp::BitXor, Number::ADDRESS, value, Term::Const(1 << 63))
            }
            (UnaryOp::Negate, _) => Term::binary(BinaryOp::Subtract, number, Term::Const(0), value),
            (_, Number::Int { .. }) => Term::binary(BinaryOp::BitXor, number, value, Term::Const(u64::MAX)),
            _ => return Err(needs_integers()),
        };
        Ok(Self::number(result, number))
    }
}

fn needs_integers() -> Error {
    Error::new("this operator needs whole numbers").with_hint("cast the floating-point value to `long` first")
}

impl Scope<'_> {
    /// A term that is 1 when `condition` holds.
    pub fn condition(&self, condition: &Expression) -> Result<Term> {
        let truth = self.object(&condition.root).and_then(|object| object.truth());
        truth.map_err(|error| condition.blame(error))
    }

    pub(super) fn binary(&self, op: BinaryOp, left: Object, right: Object) -> Result<Object> {
        use BinaryOp::*;
        match (&left.storage, &right.storage) {
            _ if matches!(op, And | Or) => {
                return Ok(boolean(Term::binary(op, Number::INT, left.truth()?, right.truth()?)));
            }
            (_, Storage::Text(text)) => return self.compare_text(op, &left, text),
            (Storage::Text(text), _) => return self.compare_text(op, &right, text),
            // In C, `2 + p` is `p + 2`.
            _ if op == Add && self.stride(&left)?.is_none() && self.stride(&right)?.is_some() => {
                return self.binary(op, right, left);
            }
            _ => {}
        }
        let ((a, a_type), (b, b_type)) = (left.scalar()?, right.scalar()?);
        let number = if matches!(op, ShiftLeft | ShiftRight) {
            common(a_type, a_type)
        } else {
            common(a_type, b_type)
        };
        let has_pointer = [&left, &right].iter().any(|side| matches!(side.ty().kind, Kind::Pointer(_)));
        let takes_floats = op.compares() || matches!(op, Add | Subtract | Multiply | Divide);
        if (a_type.is_float() || b_type.is_float()) && (has_pointer || !takes_floats) {
            return Err(needs_integers());
        }
        if matches!(op, Divide | Remainder) && !number.is_float() && b.constant() == Some(0) {
            return Err(Error::new("this divides by zero").with_hint("change the divisor"));
        }
        if let (Add | Subtract, Some(element)) = (op, self.stride(&left)?) {
            let size = Term::Const(element.size.max(1));
            if self.stride(&right)?.is_some() {
                let distance = Term::binary(op, Number::LONG, a, b);
                return Ok(Object::number(Term::binary(Divide, Number::LONG, distance, size), Number::LONG));
            }
            let moved =
                Term::binary(op, Number::ADDRESS, a, Term::binary(Multiply, Number::ADDRESS, b, size));
            return Ok(Object {
                size_source: left.size_source,
                ..Object::computed(moved, Type::pointer_to(element))
            });
        }
        let result = Term::binary(op, number, a.convert(a_type, number), b.convert(b_type, number));
        Ok(if op.compares() { boolean(result) } else { Object::number(result, number) })
    }

    /// What a pointer or array steps over.
    fn stride(&self, object: &Object) -> Result<Option<std::sync::Arc<Type>>> {
        match &object.ty().kind {
            Kind::Pointer(pointee) => self.pointee(pointee).map(Some),
            Kind::Array { element, .. } => Ok(Some(element.clone())),
            _ => Ok(None),
        }
    }

    /// Compares up to the first NUL, as `strcmp` does.
    fn compare_text(&self, op: BinaryOp, other: &Object, text: &[u8]) -> Result<Object> {
        let is_text = self.stride(other)?.is_some_and(|element| element.size == 1)
            || matches!(other.ty().kind, Kind::Untyped);
        if !is_text || !matches!(op, BinaryOp::Equal | BinaryOp::NotEqual) || text.len() > MAX_COMPARED_TEXT {
            let hint = format!(
                "text of up to {MAX_COMPARED_TEXT} bytes can be compared \
                 with a char array or pointer, by == or !="
            );
            return Err(Error::new(format!("a string cannot be used with {} like this", other.describe()))
                .with_hint(hint));
        }
        let (characters, room) = match (&other.storage, &other.ty().kind) {
            (Storage::Text(own), _) => {
                return Ok(boolean(Term::Const(((own == text) == (op == BinaryOp::Equal)).into())));
            }
            (_, Kind::Pointer(_)) => {
                (Object::at(other.scalar()?.0, Type::void(), other.size_source), usize::MAX)
            }
            _ => (other.clone(), other.ty().size as usize),
        };
        if text.len() > room {
            return Err(Error::new(format!("this string is longer than {}", other.describe()))
                .with_hint("shorten it"));
        }
        let wanted: Vec<u8> = text.iter().copied().chain([0]).take(room).collect();
        let mut equal = Term::Const(1);
        for (index, chunk) in wanted.chunks(8).enumerate() {
            let word = chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
            let found = characters.read(index as u64 * 8, Field::unsigned(chunk.len() as u8));
            let found = found.ok_or_else(|| {
                Error::new("this text is not in memory").with_hint("compare it as a number")
            })?;
            equal = Term::binary(
                BinaryOp::And,
                Number::INT,
                equal,
                Term::binary(BinaryOp::Equal, Number::ADDRESS, found, Term::Const(word)),
            );
        }
        Ok(boolean(Term::binary(op, Number::INT, equal, Term::Const(1))))
    }
}
