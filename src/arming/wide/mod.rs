//! The sources for wide instances, whose bytes the debug registers cannot hold.
//!
//! `pages` write-protects an instance's pages and sees each write with its writer. `scan` only compares the
//! instance with a copy, and takes whatever no other source can. [`Sources`](super::Sources) chooses between them.

mod page_source;
mod page_writes;
mod pages;
mod scan;
mod snapshot;

pub use page_source::PageSource;
pub use pages::{Classify, Pages, Release, may_protect};
#[cfg(test)]
pub use pages::{PageFault, WriteProtection};
pub use scan::{Copies, Scanner, translated};
pub use snapshot::Snapshot;
