//! Sets the debug registers, and fetches their traps.
//!
//! [`Arming`] keeps each context's breakpoints equal to what the planner wants. It works through two
//! [`SlotBackend`](backend::SlotBackend)s. The *holding* one (`hold`) stops a thread at its trap. The *streaming* one lets
//! the thread run on, and is `sample`, `counter` or the recorder in `arming/bpf`. Nearly all of them start from the
//! perf event that `event` describes.
//!
//! Choosing the backends is left to `arming/method.rs`.

pub mod backend;
pub mod counter;
pub mod event;
pub mod guard;
pub mod hold;
pub mod refusal;
pub mod sample;

mod arming;
mod registry;
mod sample_format;
#[cfg(test)]
mod tests;

pub use arming::{Arming, Shortfall};
