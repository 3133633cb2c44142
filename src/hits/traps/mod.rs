//! The first stage of a hit under a debug register: from traps to finished accesses.
//!
//! A trap says only that some thread has touched a slot. The [`AccessAssembler`] decodes its instruction, works out the
//! bytes and values, and joins the traps of one access into a [`CandidateHit`]. Judging it is left to `verdicts`.

mod assembler;
mod candidate;
mod preemption;
mod presence;
mod rivals;
mod waiting;

pub use assembler::{AccessAssembler, TrapOnInstance};
pub use candidate::CandidateHit;
pub use preemption::Preemptions;
pub use presence::{Presence, is_stack_traffic};
