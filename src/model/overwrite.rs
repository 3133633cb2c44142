//! Some memory before and after a write, and where the two differ.

use super::{Addr, AddrRange, Bytes, Moment};

/// Changed bytes with fewer unchanged ones between them are one run, as in a number or a string.
const MAX_GAP: usize = 8;

/// Memory at two moments.
pub trait Contents {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes;
}

/// One stretch of memory at two moments.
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

    /// Moves the changes within `bytes` to a patch of their own.
    pub fn take(&mut self, bytes: AddrRange) -> Self {
        let mut taken = Self { new: self.old.clone(), ..self.clone() };
        if let Some(inside) = bytes.intersection(self.range()) {
            let offsets = (inside.addr - self.addr) as usize..(inside.end() - self.addr) as usize;
            taken.new[offsets.clone()].swap_with_slice(&mut self.new[offsets]);
        }
        taken
    }

    pub fn changed_runs(&self) -> impl Iterator<Item = AddrRange> {
        changed_runs(self.addr, &self.old, &self.new)
    }
}

/// The runs in which two versions of the bytes at `addr` differ, in order.
pub fn changed_runs(addr: Addr, old: &[u8], new: &[u8]) -> impl Iterator<Item = AddrRange> {
    const STRIDE: usize = 128;
    let mut from = 0;
    std::iter::from_fn(move || {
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
            changed_runs(Addr::NULL, &[0; 1000], &new).map(|it| (it.addr.get(), it.len)).collect();
        assert_eq!(runs, [(3, 4), (500, 1), (999, 1)]);
    }
}
