//! Lists the mappings of an address space that are registered with tripline's userfaultfd.
//!
//! Registering is a flag on a mapping, and the kernel merges two neighbouring mappings only if their flags
//! are equal. A program's `mremap` fails on a range that is not one mapping, so registering must neither
//! split a mapping nor keep two from being merged. This file only keeps the list: `Protection` makes the
//! requests.

use crate::model::{Addr, AddrRange};
use crate::target::Mapping;
use std::collections::BTreeMap;

/// The mappings by their start address. No two overlap.
#[derive(Default)]
pub struct RegisteredMappings(BTreeMap<Addr, Mapping>);

impl RegisteredMappings {
    /// The mappings that overlap `range`, from the highest down.
    pub fn overlapping(&self, range: AddrRange) -> impl Iterator<Item = &Mapping> {
        let below_end = self.0.range(..range.end()).rev().map(|(_, mapping)| mapping);
        below_end.take_while(move |mapping| mapping.range.end() > range.addr)
    }

    /// Whether all of `range` is registered.
    pub fn holds(&self, range: AddrRange) -> bool {
        let parts = self.overlapping(range).filter_map(|mapping| mapping.range.intersection(range));
        parts.map(|part| part.len).sum::<u64>() == range.len
    }

    /// Whether the kernel could merge new private anonymous memory at `range` with a registered mapping.
    pub fn could_join(&self, range: AddrRange) -> bool {
        let widened = AddrRange::between(range.addr.saturating_sub(1), range.end().saturating_add(1));
        self.overlapping(widened).any(|mapping| !mapping.has_file() && !mapping.shared)
    }

    pub fn insert(&mut self, mapping: Mapping) {
        self.remove(mapping.range);
        self.0.insert(mapping.range.addr, mapping);
    }

    /// Forgets `range`, and keeps the parts of mappings on either side of it.
    pub fn remove(&mut self, range: AddrRange) {
        for mapping in self.overlapping(range).cloned().collect::<Vec<_>>() {
            self.0.remove(&mapping.range.addr);
            let before = AddrRange::between(mapping.range.addr, range.addr);
            let after = AddrRange::between(range.end(), mapping.range.end());
            for part in [before, after].into_iter().filter(|part| part.len > 0) {
                let offset = mapping.offset + (part.addr - mapping.range.addr);
                self.0.insert(part.addr, Mapping { range: part, offset, ..mapping.clone() });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_leaves_both_sides_registered_and_joinable() {
        let range = |addr, len| AddrRange { addr: Addr::new(addr), len };
        let mut registry = RegisteredMappings::default();
        registry.insert(Mapping { range: range(100, 100), ..Mapping::default() });
        registry.remove(range(120, 10));
        assert_eq!(
            [range(100, 20), range(110, 30), range(130, 70)].map(|bytes| registry.holds(bytes)),
            [true, false, true]
        );
        assert_eq!([range(120, 10), range(201, 10)].map(|bytes| registry.could_join(bytes)), [true, false]);
    }
}
