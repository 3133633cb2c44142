//! Runs of bytes as a file states them.

/// A run of link-time addresses or of file offsets. Neither is an address in the running target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileRange {
    pub start: u64,
    pub len: u64,
}

impl FileRange {
    pub fn end(self) -> u64 {
        self.start.saturating_add(self.len)
    }

    pub fn contains(self, position: u64) -> bool {
        (self.start..self.end()).contains(&position)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end() && other.start < self.end()
    }

    /// The smallest run that holds both.
    pub fn hull(self, other: Self) -> Self {
        let start = self.start.min(other.start);
        Self { start, len: self.end().max(other.end()) - start }
    }
}
