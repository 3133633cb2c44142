//! Which runs of bytes a debug register can cover, and how many registers a place needs.
//!
//! A *slot* is one hardware debug register. tripline can resolve a spec against a file of any architecture on
//! any host, so these rules are data, and are not in the host's folder.

use crate::model::{Addr, AddrRange};

/// The number of debug registers of an architecture, and their limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotRules {
    pub data_slots: u64,
    /// The number of slots for execute breakpoints, or `None` if they use the data slots.
    pub execute_slots: Option<u64>,
    /// True if a slot can cover any run of bytes inside one word. Otherwise the run must be an aligned power
    /// of two.
    pub any_run: bool,
    /// The most bytes that one slot covers.
    pub word: u64,
    /// True if a slot can trap on reads without also trapping on writes.
    pub read_only: bool,
}

impl SlotRules {
    pub const X86_64: Self =
        Self { data_slots: 4, execute_slots: None, any_run: false, word: 8, read_only: false };
    /// The slot counts are those of most cores. For a live target, tripline measures the real counts.
    pub const AARCH64: Self =
        Self { data_slots: 4, execute_slots: Some(6), any_run: true, word: 8, read_only: true };
    pub const ARM: Self = Self { word: 4, any_run: false, ..Self::AARCH64 };

    /// Splits `bytes` into the fewest slots that cover exactly those bytes, in address order.
    pub fn cover(self, bytes: AddrRange) -> impl Iterator<Item = AddrRange> {
        let mut addr = bytes.addr;
        std::iter::from_fn(move || {
            let room = (bytes.end() - addr).min(self.word - addr.misalignment(self.word));
            let len =
                if self.any_run { room } else { 1 << room.checked_ilog2()?.min(addr.get().trailing_zeros()) };
            addr += len;
            (len > 0).then_some(AddrRange { addr: addr - len, len })
        })
    }

    /// The number of slots that [`cover`](Self::cover) yields. It takes constant time even for a huge range.
    pub fn count(self, bytes: AddrRange) -> u64 {
        let len = bytes.end() - bytes.addr;
        let whole_words = (len / self.word).saturating_sub(2);
        whole_words
            + self.cover(AddrRange { addr: bytes.addr, len: len - whole_words * self.word }).count() as u64
    }

    /// The most bytes from `addr` on that `slots` slots can cover.
    pub fn reach(self, addr: Addr, slots: u64) -> u64 {
        (1..=slots * self.word).rfind(|&len| self.count(AddrRange { addr, len }) <= slots).unwrap_or(0)
    }
}
