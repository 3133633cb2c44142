//! What each place under debug registers holds, and the check that it holds nothing else.
//!
//! A trap gives the new value, so `old` has to be remembered. `history` does that for one place, `tracker` keeps the
//! history of each, and `races` says when another thread puts a value in doubt. `comparison` and `locals` also
//! compare memory with the history. A difference is a write that did not trap, and goes to the outbox as an
//! observation like any other.

mod comparison;
mod history;
mod locals;
mod races;
mod tracker;

pub use comparison::Readings;
pub use locals::Locals;
pub use races::{Rivals, Ruling, overlap};
pub use tracker::Values;
