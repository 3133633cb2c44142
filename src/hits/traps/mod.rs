//! The first stage of a hit under a debug register: from traps to finished accesses.
//!
//! A trap says only that some thread has touched a slot. The [`Assembler`] decodes its instruction, works out the
//! bytes and values, and joins the traps of one access into a [`Candidate`]. Judging it is left to `verdicts`.

mod assembler;
mod candidate;
mod company;
mod preemption;
mod presence;
mod waiting;

pub use assembler::{Assembler, TrapOnInstance};
pub use candidate::Candidate;
pub use preemption::Preemptions;
pub use presence::{Presence, is_stack_traffic};
