//! Which runs of bytes one debug register can cover. Files of another architecture can be
//! resolved on any host, so these rules are data and not part of the host's folder.

use crate::model::{Addr, AddrRange};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotRules {
    pub data_slots: u64,
    /// `None` where execution draws on the data slots.
    pub execute_slots: Option<u64>,
    /// A slot is any run of bytes inside one word, and not only an aligned power of two.
    pub any_run: bool,
    pub word: u64,
    pub read_only: bool,
}

impl SlotRules {
    pub const X86_64: Self =
        Self { data_slots: 4, execute_slots: None, any_run: false, word: 8, read_only: false };
    /// The counts are those of most cores; on the machine itself they are measured.
    pub const AARCH64: Self =
        Self { data_slots: 4, execute_slots: Some(6), any_run: true, word: 8, read_only: true };
    pub const ARM: Self = Self { word: 4, any_run: false, ..Self::AARCH64 };

    /// The fewest slots that cover exactly these bytes, in address order.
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

    /// How many slots [`cover`](Self::cover) gives, without walking through a huge place.
    pub fn count(self, bytes: AddrRange) -> u64 {
        let len = bytes.end() - bytes.addr;
        let whole_words = (len / self.word).saturating_sub(2);
        whole_words
            + self.cover(AddrRange { addr: bytes.addr, len: len - whole_words * self.word }).count() as u64
    }

    /// The most bytes from `addr` on that `slots` slots can cover.
    pub fn reach(self, addr: Addr, slots: u64) -> u64 {
        let lengths = (1..=slots * self.word).rev();
        lengths.into_iter().find(|&len| self.count(AddrRange { addr, len }) <= slots).unwrap_or(0)
    }
}
