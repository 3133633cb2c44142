//! A range of link-time addresses or file offsets, kept distinct from an address range in the running target.

/// A range of link-time addresses or of file offsets. Its numbers come from a file, so its end saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileRange {
    pub start: u64,
    pub len: u64,
}

impl FileRange {
    /// The range from `start` up to `end`, which is empty if they are in the wrong order.
    pub(super) fn between(start: u64, end: u64) -> Self {
        Self { start, len: end.saturating_sub(start) }
    }

    pub fn end(self) -> u64 {
        self.start.saturating_add(self.len)
    }

    pub fn contains(self, position: u64) -> bool {
        (self.start..self.end()).contains(&position)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end() && other.start < self.end()
    }

    /// The smallest range that contains both ranges.
    pub fn hull(self, other: Self) -> Self {
        Self::between(self.start.min(other.start), self.end().max(other.end()))
    }
}
