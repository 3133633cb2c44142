//! A short log of where code has been mapped or unmapped.
//!
//! What is cached about code, such as the names of frames, needs to go only when that code changes. A cache
//! remembers the [count](CodeChanges::count) that it has seen, and asks for the changes since. If those are
//! forgotten, it must drop everything.

use crate::model::AddrRange;
use std::collections::VecDeque;

const REMEMBERED: usize = 256;

#[derive(Clone, Copy)]
pub struct CodeChange {
    pub range: AddrRange,
    /// Whether the code belongs to a file, which also gives names to data outside `range`.
    pub of_file: bool,
}

#[derive(Clone, Default)]
pub struct CodeChanges {
    count: u64,
    latest: VecDeque<CodeChange>,
}

impl CodeChanges {
    pub(super) fn push(&mut self, change: CodeChange) {
        if self.latest.len() == REMEMBERED {
            self.latest.pop_front();
        }
        self.latest.push_back(change);
        self.count += 1;
    }

    /// How many changes there have ever been.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The changes after the first `count`, or `None` if some of them are forgotten.
    pub fn since(&self, count: u64) -> Option<impl Iterator<Item = &CodeChange> + Clone> {
        let missed = usize::try_from(self.count.checked_sub(count)?).ok()?;
        Some(self.latest.range(self.latest.len().checked_sub(missed)?..))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forgotten_changes_are_not_taken_for_none() {
        let mut changes = CodeChanges::default();
        for _ in 0..=REMEMBERED {
            changes.push(CodeChange { range: AddrRange::default(), of_file: false });
        }
        let told = [0, 1, changes.count()].map(|count| changes.since(count).map(Iterator::count));
        assert_eq!(told, [None, Some(REMEMBERED), Some(0)]);
    }
}
