//! One step of a path from a value down to a part of it. A path prints in C's syntax; other languages have
//! [`Language::spell`](crate::model::Language::spell).

use std::fmt;

/// A member, an element or a slice. Elements count from 0, whatever the bounds of their array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Member(String),
    Index(u64),
    /// The elements from the first index up to the second, which is excluded.
    Range(u64, u64),
    /// An offset into bytes that have no type.
    Offset(u64),
}

/// Writes the step as C does.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Member(name) => write!(f, ".{name}"),
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Range(from, to) => write!(f, "[{from}..{to}]"),
            Self::Offset(offset) => write!(f, "+{offset}"),
        }
    }
}
