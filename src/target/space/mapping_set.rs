//! A set of mappings that never overlap, which tells what file or shared memory lies behind an address.
//!
//! A value belongs to its memory, and not to its process. Shared memory is therefore known by its file and
//! offset, wherever it is mapped. As with `mmap`, a new mapping replaces what it overlaps, and the parts on
//! either side stay with their offsets. Which mappings belong in the set is left to its owner.

use crate::model::{Addr, AddrRange, Backing};
use crate::target::Mapping;
use std::collections::BTreeMap;

/// The mappings by their start address. Their paths are not kept.
#[derive(Clone, Default)]
pub struct MappingSet(BTreeMap<Addr, Mapping>);

impl MappingSet {
    /// The mappings that overlap `range`, from the highest down.
    pub fn overlapping(&self, range: AddrRange) -> impl Iterator<Item = &Mapping> {
        let below_end = self.0.range(..range.end()).rev().map(|(_, mapping)| mapping);
        below_end.take_while(move |mapping| mapping.range.end() > range.addr)
    }

    /// Whether the mappings cover all of `range`.
    pub fn holds(&self, range: AddrRange) -> bool {
        let parts = self.overlapping(range).filter_map(|mapping| mapping.range.intersection(range));
        parts.map(|part| part.len).sum::<u64>() == range.len
    }

    /// Whether the kernel could merge new private anonymous memory at `range` with one of the mappings.
    pub fn could_join(&self, range: AddrRange) -> bool {
        let widened = AddrRange::between(range.addr.saturating_sub(1), range.end().saturating_add(1));
        self.overlapping(widened).any(|mapping| !mapping.has_backing())
    }

    /// The file and the offset behind `addr`, or `None` for private anonymous memory.
    pub fn backing(&self, addr: Addr) -> Option<Backing> {
        let (&start, mapping) = self.0.range(..=addr).next_back()?;
        let Mapping { file, offset, shared, range, .. } = *mapping;
        let offset = offset.wrapping_add(addr - start);
        let backing = Backing { device: file.device, inode: file.inode, offset, shared };
        if range.contains(addr) && mapping.has_backing() { Some(backing) } else { None }
    }

    pub fn insert(&mut self, mapping: &Mapping) {
        self.remove(mapping.range);
        self.0.insert(mapping.range.addr, Mapping { path: Default::default(), ..*mapping });
    }

    /// Forgets `range`, and keeps the parts of mappings on either side of it.
    pub fn remove(&mut self, range: AddrRange) {
        for mapping in self.overlapping(range).cloned().collect::<Vec<_>>() {
            self.0.remove(&mapping.range.addr);
            self.0.extend(mapping.parts_outside(range).map(|part| (part.range.addr, part)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::procfs::FileId;

    fn set_of(mappings: &[Mapping]) -> MappingSet {
        let mut set = MappingSet::default();
        mappings.iter().for_each(|mapping| set.insert(mapping));
        set
    }

    #[test]
    fn a_hole_leaves_both_sides_in_the_set_and_joinable() {
        let range = |addr, len| AddrRange { addr: Addr::new(addr), len };
        let mut set = set_of(&[mapping(100, 100, 0)]);
        set.remove(range(120, 10));
        assert_eq!(
            [range(100, 20), range(110, 30), range(130, 70)].map(|bytes| set.holds(bytes)),
            [true, false, true]
        );
        assert_eq!([range(120, 10), range(201, 10)].map(|bytes| set.could_join(bytes)), [true, false]);
    }

    fn mapping(addr: u64, len: u64, inode: u64) -> Mapping {
        Mapping {
            range: AddrRange { addr: Addr::new(addr), len },
            file: FileId { device: 1, inode },
            ..Mapping::default()
        }
    }

    #[test]
    fn a_mapping_over_the_middle_of_another_leaves_both_ends_with_their_offsets() {
        let backings = set_of(&[mapping(0x1000, 0x4000, 7), mapping(0x2000, 0x1000, 0)]);
        let found = [0xfff, 0x1008, 0x2008, 0x3008, 0x5000]
            .map(|addr| backings.backing(Addr::new(addr)).map(|at| at.offset));
        assert_eq!(found, [None, Some(8), None, Some(0x2008), None]);
    }

    #[test]
    fn a_mapping_over_several_replaces_them_all() {
        let all = [mapping(0x1000, 0x1000, 7), mapping(0x2000, 0x1000, 8), mapping(0, 0x3000, 9)];
        assert_eq!([0x1000, 0x2fff].map(|addr| set_of(&all).backing(Addr::new(addr)).unwrap().inode), [9, 9]);
    }
}
