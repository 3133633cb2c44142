//! Decides a comparison from the ranges of its operands, where their values are not known.
//!
//! After `lock sub` in a race, the flags still say whether the result was negative, zero or positive.
//! That settles `new < 0` and `new == 0`. Ranges pass through conversions, sums and differences that do
//! not wrap around. Anything else has no range, which leaves the comparison undecided.

use super::{BinaryOp, Environment, Moment, Number, Term};
use std::ops::RangeInclusive;

/// The least and the greatest value that a term can have.
type Interval = (i128, i128);

/// The bounds of these values once they are cut to an integer type, unless they wrap around in between.
fn wrapped((least, most): Interval, number: Number) -> Option<Interval> {
    let wrap = |value: i128| {
        let raw = number.wrap(value as u64);
        if number.is_signed() { i128::from(raw as i64) } else { i128::from(raw) }
    };
    (!number.is_float() && wrap(most) - wrap(least) == most - least).then(|| (wrap(least), wrap(most)))
}

/// The interval of `term` as an integer of the type `number`.
fn bounds(term: &Term, number: Number, env: &dyn Environment) -> Option<Interval> {
    // A nested comparison has been tried already. Trying it again at each level would take exponential time.
    if term.subterms().iter().any(|inner| matches!(inner, Term::Binary { op, .. } if op.compares())) {
        return None;
    }
    let own = match (term.evaluate(env), term) {
        (Some(value), _) => (value.into(), value.into()),
        (_, Term::Watched { moment, offset, field }) if field.bits.is_none() => {
            let range = env.watched_range(*moment, *offset, field.len)?;
            wrapped(((*range.start()).into(), (*range.end()).into()), field.extraction().1)?
        }
        (_, Term::Convert { from, to, operand }) => wrapped(bounds(operand, *from, env)?, *to)?,
        (_, Term::Binary { op: op @ (BinaryOp::Add | BinaryOp::Subtract), number, left, right }) => {
            let (left, right) = (bounds(left, *number, env)?, bounds(right, *number, env)?);
            let right = if *op == BinaryOp::Add { right } else { (-right.1, -right.0) };
            wrapped((left.0 + right.0, left.1 + right.1), *number)?
        }
        _ => return None,
    };
    wrapped(own, number)
}

/// The result of comparing `left` with `right`, if it is the same for all values that they can have.
pub fn compare(
    op: BinaryOp,
    number: Number,
    [left, right]: [&Term; 2],
    env: &dyn Environment,
) -> Option<bool> {
    let (left, right) = (bounds(left, number, env)?, bounds(right, number, env)?);
    let (lowest, highest) = (op.holds(left.0, right.1), op.holds(left.1, right.0));
    let can_be_equal = left.0 <= right.1 && right.0 <= left.1;
    let is_exact = left.0 == left.1 && right.0 == right.1;
    let is_settled = if matches!(op, BinaryOp::Equal | BinaryOp::NotEqual) {
        is_exact || !can_be_equal
    } else {
        lowest == highest
    };
    is_settled.then_some(lowest)
}

/// An environment that knows only the range of `new`, which has `len` bytes.
pub struct OnlyNew {
    pub len: u8,
    pub range: RangeInclusive<i64>,
}

impl Environment for OnlyNew {
    fn knows_ranges(&self) -> bool {
        true
    }

    fn watched_range(&self, moment: Moment, offset: u64, len: u8) -> Option<RangeInclusive<i64>> {
        ((moment, offset, len) == (Moment::New, 0, self.len)).then(|| self.range.clone())
    }
}
