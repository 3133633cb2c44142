//! What lies behind a process's addresses, so that shared memory is known wherever it is mapped.

use crate::model::{Addr, AddrRange, Backing};
use crate::target::Mapping;
use std::collections::BTreeMap;

/// By start address: the end, and the backing of the start. Private anonymous memory is left out.
#[derive(Clone, Default)]
pub struct Backings(BTreeMap<Addr, (Addr, Backing)>);

fn advanced(backing: Backing, bytes: u64) -> Backing {
    Backing { offset: backing.offset + bytes, ..backing }
}

impl Backings {
    pub fn of(mappings: &[Mapping]) -> Self {
        let mut backings = Self::default();
        for mapping in mappings {
            backings.add(mapping);
        }
        backings
    }

    pub fn at(&self, addr: Addr) -> Option<Backing> {
        let (&start, &(end, backing)) = self.0.range(..=addr).next_back()?;
        (addr < end).then(|| advanced(backing, addr - start))
    }

    /// Takes in one `mmap`, which replaces whatever was there.
    pub fn add(&mut self, mapping: &Mapping) {
        self.clear(mapping.range);
        if mapping.has_file() || mapping.shared {
            let Mapping { file, offset, shared, range, .. } = *mapping;
            let backing = Backing { device: file.device, inode: file.inode, offset, shared };
            self.0.insert(range.addr, (range.end(), backing));
        }
    }

    fn clear(&mut self, range: AddrRange) {
        while let Some((&start, &(end, backing))) = self.0.range(..range.end()).next_back()
            && end > range.addr
        {
            self.0.remove(&start);
            if start < range.addr {
                self.0.insert(start, (range.addr, backing));
            }
            if end > range.end() {
                self.0.insert(range.end(), (end, advanced(backing, range.end() - start)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::procfs::FileId;

    fn mapping(addr: u64, len: u64, inode: u64) -> Mapping {
        Mapping {
            range: AddrRange { addr: Addr::new(addr), len },
            file: FileId { device: 1, inode },
            ..Mapping::default()
        }
    }

    #[test]
    fn a_mapping_over_the_middle_of_another_leaves_both_ends_with_their_offsets() {
        let backings = Backings::of(&[mapping(0x1000, 0x4000, 7), mapping(0x2000, 0x1000, 0)]);
        let found = [0xfff, 0x1008, 0x2008, 0x3008, 0x5000]
            .map(|addr| backings.at(Addr::new(addr)).map(|at| at.offset));
        assert_eq!(found, [None, Some(8), None, Some(0x2008), None]);
    }

    #[test]
    fn a_mapping_over_several_replaces_them_all() {
        let all = [mapping(0x1000, 0x1000, 7), mapping(0x2000, 0x1000, 8), mapping(0, 0x3000, 9)];
        assert_eq!(
            [0x1000, 0x2fff].map(|addr| Backings::of(&all).at(Addr::new(addr)).unwrap().inode),
            [9, 9]
        );
    }
}
