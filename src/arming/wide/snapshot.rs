//! A copy of a range of memory, for `scan` to compare with.
//!
//! The copy is kept in chunks of 64 KiB that are shared by reference. Successive versions, and the copies in forked
//! children, therefore cost memory only where they differ, and a comparison skips the chunks that they share.

use crate::model::{Addr, AddrRange, Bytes, changed_runs};
use crate::target::Memory;
use std::rc::Rc;

const CHUNK: u64 = 64 << 10;

#[derive(Clone)]
pub struct Snapshot {
    range: AddrRange,
    /// The bytes. A chunk is `None` if it has never been readable.
    chunks: Vec<Option<Rc<[u8]>>>,
}

impl Snapshot {
    pub fn unread(range: AddrRange) -> Self {
        Self { range, chunks: vec![None; range.len.div_ceil(CHUNK) as usize] }
    }

    /// Gives the copy the addresses of another mapping of the same bytes.
    pub fn move_to(&mut self, addr: Addr) {
        self.range.addr = addr;
    }

    fn chunk_range(&self, index: usize) -> AddrRange {
        let offset = index as u64 * CHUNK;
        AddrRange { addr: self.range.addr + offset, len: CHUNK.min(self.range.len - offset) }
    }

    /// For each chunk that has some of `bytes`: its index, the offsets of those bytes in the chunk, and their offset
    /// in `bytes`.
    fn overlaps(&self, bytes: AddrRange) -> Vec<(usize, std::ops::Range<usize>, usize)> {
        let Some(inside) = bytes.intersection(self.range) else { return Vec::new() };
        let indexes =
            (inside.addr - self.range.addr) / CHUNK..(inside.end() - self.range.addr).div_ceil(CHUNK);
        let overlap = |index| {
            let chunk = self.chunk_range(index as usize);
            let shared = chunk.intersection(inside)?;
            let start = (shared.addr - chunk.addr) as usize;
            Some((index as usize, start..start + shared.len as usize, (shared.addr - bytes.addr) as usize))
        };
        indexes.filter_map(overlap).collect()
    }

    /// Reads the range again, except for `kept`. Returns true if all of it could be read.
    pub fn refresh(&mut self, memory: &Memory, kept: &[AddrRange]) -> bool {
        let kept: Vec<_> = kept.iter().flat_map(|&bytes| self.overlaps(bytes)).collect();
        let (mut buffer, mut is_whole) = (vec![0; CHUNK.min(self.range.len) as usize], true);
        for index in 0..self.chunks.len() {
            let range = self.chunk_range(index);
            let fresh = &mut buffer[..range.len as usize];
            if !memory.read(range.addr, fresh) {
                is_whole = false;
                continue;
            }
            if let Some(old) = &self.chunks[index] {
                for (_, offsets, _) in kept.iter().filter(|(chunk_index, ..)| *chunk_index == index) {
                    fresh[offsets.clone()].copy_from_slice(&old[offsets.clone()]);
                }
            }
            // Most of a large buffer is zeros, or some other one pattern.
            let mut near = self.chunks[index.saturating_sub(1)..=index].iter().rev().flatten();
            self.chunks[index] =
                Some(near.find(|chunk| ***chunk == *fresh).cloned().unwrap_or_else(|| (&*fresh).into()));
        }
        is_whole
    }

    pub fn bytes(&self, range: AddrRange) -> Bytes {
        let mut bytes = Bytes::unknown(range.len as usize);
        for (index, offsets, at) in self.overlaps(range) {
            let known = self.chunks[index].iter().flat_map(|chunk| &chunk[offsets.clone()]);
            bytes.overlay(at as i64, known.copied().map(Some));
        }
        bytes
    }

    /// Overwrites the copy at `addr` with those of `bytes` that are known.
    pub fn restate(&mut self, addr: Addr, bytes: &Bytes) {
        for (index, offsets, at) in self.overlaps(AddrRange { addr, len: bytes.as_slice().len() as u64 }) {
            let Some(chunk) = &mut self.chunks[index] else { continue };
            for (own, new) in Rc::make_mut(chunk)[offsets].iter_mut().zip(&bytes.as_slice()[at..]) {
                *own = new.unwrap_or(*own);
            }
        }
    }

    /// The runs in which `later` differs, in order.
    pub fn changes<'a>(&'a self, later: &'a Self) -> impl Iterator<Item = AddrRange> {
        let pairs = self.chunks.iter().zip(&later.chunks).enumerate().filter_map(|(index, (old, new))| {
            Some((index, old.as_ref()?, new.as_ref()?)).filter(|(_, old, new)| !Rc::ptr_eq(old, new))
        });
        let mut runs = pairs
            .flat_map(|(index, old, new)| changed_runs(self.chunk_range(index).addr, old, new))
            .peekable();
        std::iter::from_fn(move || {
            let mut run = runs.next()?;
            while let Some(next) = runs.next_if(|next| next.addr == run.end()) {
                run = run.hull(next);
            }
            Some(run)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(changed: &'static [u64]) -> Memory {
        Memory::new(|addr, bytes| {
            (addr.get()..).zip(bytes).for_each(|(at, byte)| *byte = changed.contains(&at).into());
            true
        })
    }

    #[test]
    fn changes_are_found_across_chunks_but_not_in_what_is_kept() {
        let range = |addr, len| AddrRange { addr: Addr::new(addr), len };
        let mut old = Snapshot::unread(range(0, 3 * CHUNK + 5));
        assert!(old.refresh(&memory(&[]), &[]));
        let mut new = old.clone();
        new.refresh(&memory(&[40, CHUNK - 1, CHUNK, 3 * CHUNK + 4]), &[range(40, 8)]);
        assert_eq!(old.changes(&new).collect::<Vec<_>>(), [range(CHUNK - 1, 2), range(3 * CHUNK + 4, 1)]);
        new.restate(Addr::new(2 * CHUNK - 1), &Bytes::known(&[7, 8]));
        assert_eq!(new.bytes(range(2 * CHUNK - 2, 4)), Bytes::known(&[0, 7, 8, 0]));
        assert_eq!(old.bytes(range(2 * CHUNK - 2, 4)), Bytes::known(&[0; 4]));
    }
}
