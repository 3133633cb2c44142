//! Pure planning: which breakpoints cover which places, what must go without, and what the kernel
//! can decide on its own.

pub mod admission;
mod breakpoint;
mod capabilities;
mod planner;
mod reserve;
mod slots;

pub use breakpoint::{
    Assignment, Breakpoint, Filter, MAX_TRAP_DELAY_NS, Response, SiteFacts, Store, USUAL_TRAP_DELAY_NS,
    Verdict, runs_in_kernel,
};
pub use capabilities::{Capabilities, Obstacle, TargetKind, Untraced, Wide};
pub use planner::{Demand, MAX_SHARING_THREADS, Planner, Wanted, system_calls_unseen};
pub use reserve::{describe, shrink_estimate, too_large};
