//! Memory before and after a write, and the runs of bytes in which the two differ.
//!
//! The `pages` and `scan` backends find writes by comparing, and hand their findings to `hits` in these forms.

use crate::model::{Addr, AddrRange, Bytes, Moment};

/// Changed bytes count as one run if fewer unchanged bytes than this lie between them. It is a heuristic that keeps
/// a number or a string together when some of its bytes keep their values.
const MAX_GAP: usize = 8;

/// Memory as it was before a write and after it.
pub trait Contents {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes;
}

/// The old and new contents of one range of memory. Both have the same length.
#[derive(Clone, Debug)]
pub struct Patch {
    pub addr: Addr,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
}

impl Patch {
    pub fn range(&self) -> AddrRange {
        AddrRange { addr: self.addr, len: self.old.len() as u64 }
    }

    /// Splits off the changes within `bytes` as a patch of their own. This patch keeps the other changes.
    pub fn take(&mut self, bytes: AddrRange) -> Self {
        let mut taken = Self { new: self.old.clone(), ..self.clone() };
        if let Some(inside) = bytes.intersection(self.range()) {
            let offsets = (inside.addr - self.addr) as usize..(inside.end() - self.addr) as usize;
            taken.new[offsets.clone()].swap_with_slice(&mut self.new[offsets]);
        }
        taken
    }

    /// The runs in which the old and new contents differ, in order.
    pub fn changed_runs(&self) -> impl Iterator<Item = AddrRange> {
        changed_runs(self.addr, &self.old, &self.new)
    }
}

/// Sorts `ranges`, and joins those that lie at most `gap` apart.
pub fn joined(mut ranges: Vec<AddrRange>, gap: u64) -> Vec<AddrRange> {
    ranges.sort_unstable_by_key(|range| range.addr);
    ranges.dedup_by(|later, earlier| {
        let is_near = later.addr <= earlier.end().saturating_add(gap);
        *earlier = if is_near { earlier.hull(*later) } else { *earlier };
        is_near
    });
    ranges
}

impl Contents for Patch {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes {
        let all = if moment == Moment::Old { &self.old } else { &self.new };
        let part = range
            .addr
            .checked_offset_from(self.addr)
            .and_then(|at| all.get(at as usize..)?.get(..range.len as usize));
        part.map_or_else(|| Bytes::unknown(range.len as usize), Bytes::known)
    }
}

/// The runs in which two versions of the bytes at `addr` differ, in order.
pub fn changed_runs(addr: Addr, old: &[u8], new: &[u8]) -> impl Iterator<Item = AddrRange> {
    const STRIDE: usize = 128;
    let mut from = 0;
    std::iter::from_fn(move || {
        // Comparing whole blocks skips the unchanged bytes quickly.
        let blocks = old[from..].chunks(STRIDE).zip(new[from..].chunks(STRIDE));
        let near = from + STRIDE * blocks.take_while(|(old, new)| old == new).count();
        let differs = |at: &usize| old[*at] != new[*at];
        let start = (near..old.len()).find(differs)?;
        from = start + 1;
        while let Some(next) = (from..old.len().min(from + MAX_GAP)).rfind(differs) {
            from = next + 1;
        }
        Some(AddrRange { addr: addr + start as u64, len: (from - start) as u64 })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_changes_are_one_run_and_far_ones_two() {
        let mut new = vec![0; 1000];
        for at in [3, 6, 500, 999] {
            new[at] = 1;
        }
        let runs: Vec<_> =
            changed_runs(Addr::NULL, &[0; 1000], &new).map(|run| (run.addr.get(), run.len)).collect();
        assert_eq!(runs, [(3, 4), (500, 1), (999, 1)]);
    }
}
