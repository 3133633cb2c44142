//! The ways to see what the target does: debug registers, uprobes, protected pages and scanning.
//!
//! [`Sources`] owns them all, and each ends in an [`Observation`]. [`Choice`] decides which of them a session gets,
//! from the [`Abilities`] of this machine and user.
//!
//! - `registers` sets the debug registers, through one [`SlotBackend`] or another.
//! - `bpf` generates BPF programs: those of the `bpf` method's backend, and those of uprobes.
//! - `checks` has a replay check its own accesses, and hook its own functions.
//! - `wide` watches what the debug registers cannot hold.
//! - `source` is the interface of uprobes and of the wide sources, and defines the observations.
//!
//! Which breakpoints are wanted is left to `plan`, and what an observation means is left to `hits`.

mod abilities;
mod bpf;
mod checks;
mod method;
mod registers;
mod source;
mod sources;
mod unit_costs;
mod wide;

pub use abilities::Abilities;
pub use bpf::kernel_memory;
pub use method::{Choice, Preferences, Trace, for_replay};
pub use registers::backend::{Anchor, FreeSlots, Inherit, KernelFilter, SlotBackend, Unrecorded};
#[cfg(test)]
pub use registers::backend::{Collected, Counts, Events, HeldThread, Insertion};
#[cfg(test)]
pub use registers::refusal::Refusal;
pub use registers::{Arming, Shortfall};
pub use source::{
    AccessedInstance, Firing, Observation, ObservedAccess, Report, SlotDifference, WantedHooks,
    WideDifference,
};
pub use sources::{SourceView, Sources};
pub use unit_costs::UnitCosts;
pub use wide::{Release, Snapshot, translated};
// The simulation fakes these sources.
#[cfg(test)]
pub use {
    source::{HookSource, Reports, Source},
    wide::{PageFault, PageSource, Pages, WriteProtection},
};
