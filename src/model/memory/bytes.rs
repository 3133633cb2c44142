//! The contents of a place, of which only some bytes may have been observed.
//!
//! A trap often tells only a part of a value, such as the four bytes that an instruction stored. Each byte is
//! therefore optional, and an unknown byte never counts as a difference.

use smallvec::SmallVec;

/// Bytes in memory order, each either observed or unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bytes(SmallVec<[Option<u8>; 16]>);

impl Bytes {
    pub fn unknown(len: usize) -> Self {
        Self(SmallVec::from_elem(None, len))
    }

    pub fn known(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(Some).collect())
    }

    pub fn as_slice(&self) -> &[Option<u8>] {
        &self.0
    }

    /// Whether every byte is known.
    pub fn is_complete(&self) -> bool {
        self.0.iter().all(Option::is_some)
    }

    /// The bytes as a little-endian number, if all are known and there are at most 8.
    pub fn word(&self) -> Option<u64> {
        if self.0.len() <= 8 { Some(little_endian(&self.0)? as u64) } else { None }
    }

    /// `len` bytes from `offset` on as a little-endian number, if they are known.
    pub fn number(&self, offset: u64, len: u8) -> Option<u128> {
        little_endian(self.0.get(offset as usize..)?.get(..len.into())?)
    }

    /// The offsets from the first byte that is known to differ from `other`'s to just past the last.
    pub fn difference(&self, other: &Self) -> Option<std::ops::Range<usize>> {
        let differs = |&at: &usize| self.0[at].zip(other.0[at]).is_some_and(|(own, other)| own != other);
        let mut offsets = (0..self.0.len().min(other.0.len())).filter(differs);
        let first = offsets.next()?;
        Some(first..offsets.next_back().unwrap_or(first) + 1)
    }

    /// Replaces bytes from `offset` on. Whatever falls outside the place is ignored.
    pub fn overlay(&mut self, offset: i64, bytes: impl IntoIterator<Item = Option<u8>>) {
        for (position, byte) in (offset..self.0.len() as i64).zip(bytes) {
            if let Ok(position) = usize::try_from(position) {
                self.0[position] = byte;
            }
        }
    }

    /// Makes every byte unknown.
    pub fn forget(&mut self) {
        self.0.fill(None);
    }
}

/// Up to 16 bytes as a little-endian integer, if all are known.
pub fn little_endian(bytes: &[Option<u8>]) -> Option<u128> {
    if bytes.len() > 16 {
        return None;
    }
    bytes.iter().rev().try_fold(0, |sum: u128, byte| Some(sum << 8 | u128::from((*byte)?)))
}
