//! What each place under debug registers holds, and the check that it holds nothing else.
//!
//! A trap gives the new value, so `old` has to be remembered: `history` does that for one place, and `races` says
//! when another thread puts it in doubt. Memory is also compared with that history from time to time. A difference
//! is a write that did not trap, and goes to the outbox as an observation like any other.

mod history;
mod locals;
mod races;
mod tracker;

pub use locals::Locals;
pub use races::{Company, Ruling, overlap};
pub use tracker::{Readings, Values};
