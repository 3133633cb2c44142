//! Pure planning: which slots cover which places, and what the kernel can decide on its own.

mod filter;
mod reserve;
mod slots;

pub use filter::{Breakpoint, Filter, MAX_CAPTURED_LOADS, Response, SiteFacts, Verdict, runs_in_kernel};
pub use reserve::{Role, describe, reservation, shrink_estimate, too_large};
pub use slots::{Need, Planned, demand, fits, plan};
