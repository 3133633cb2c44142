//! The addresses of code that a cache was worked out from, so that the cache is dropped only when that code
//! changes, and not whenever a library is loaded.

use crate::model::{Addr, AddrRange};
use std::collections::BTreeSet;

#[derive(Default)]
pub(super) struct KnownCode(BTreeSet<Addr>);

impl KnownCode {
    pub fn insert(&mut self, addr: Addr) {
        self.0.insert(addr);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether a change to the code in `range` may concern the cache.
    pub fn has_any_in(&self, range: AddrRange) -> bool {
        // A trap's address may be just past the instruction that it stands for.
        self.0.range(range.addr..).next().is_some_and(|&addr| addr <= range.end())
    }
}
