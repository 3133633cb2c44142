//! The writes to some bytes in one run, and which of them a load has read.
//!
//! The history is bounded, so it keeps only the latest writes and the two ends of a loop's. It also checks itself:
//! if the bytes hold a value that the recorded writes cannot have left, the answer is [`LastWrite::Unexplained`]
//! and no writer is named. The caller adds the writes in the order in which they happened.

use super::{PastWrite, SeenAccess, program_frame};
use crate::model::Addr;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

const MAX_WRITES: usize = 512;
/// Of a series of writes by one instruction, this many are kept at each end.
const SERIES_END: usize = 8;

#[derive(Clone, Default)]
pub struct WriteHistory {
    /// The bytes as the last write has left them, or as they began.
    current: Vec<u8>,
    /// Oldest first. The flag says that some bytes after the write are explained neither by it nor by an earlier
    /// one.
    writes: VecDeque<(PastWrite, bool)>,
    /// How often each instruction has written each value. The key `None` counts all instructions together.
    tally: FxHashMap<(Option<Addr>, Vec<u8>), u64>,
    /// The number of all writes, kept or not.
    count: u64,
}

/// The answer to "who wrote these bytes last?".
#[derive(Clone)]
pub enum LastWrite {
    /// Nothing has written the bytes since the history began.
    Unwritten,
    /// The bytes have changed without a write that was seen.
    Unexplained,
    Written(Box<FoundWrite>),
}

impl LastWrite {
    /// A write that a trace has shown. The store that sets up a slot of a frame is never among those.
    pub fn seen(write: &SeenAccess) -> Self {
        Self::Written(FoundWrite { is_first: false, ..FoundWrite::new(write.to_write(), Vec::new()) }.into())
    }
}

#[derive(Clone)]
pub struct FoundWrite {
    pub write: PastWrite,
    /// The writes before it, oldest first. The middle of a long series is missing.
    pub earlier: Vec<PastWrite>,
    /// No other write is known to have come before it.
    pub is_first: bool,
    /// The heap block of the bytes was freed and handed out again after the write.
    pub is_leftover: bool,
    /// The function and line that had freed the block, if it was in glibc's tcache at the write.
    pub freed_at: Option<String>,
}

impl FoundWrite {
    pub fn new(write: PastWrite, earlier: Vec<PastWrite>) -> Self {
        Self { write, is_first: earlier.is_empty(), earlier, is_leftover: false, freed_at: None }
    }

    /// False if the write has left the bytes as they were, as a masked vector store does that only passes over
    /// them. Successive stores from one source line count as one write, because the stores of `memcpy` overlap.
    pub fn has_changed_bytes(&self) -> bool {
        let line_of =
            |write: &PastWrite| program_frame(&write.stack).map(|frame| (frame.name(), frame.location()));
        let own_line = line_of(&self.write);
        let same_line = self.earlier.iter().rev().take_while(|write| line_of(write) == own_line);
        same_line.chain([&self.write]).any(|write| write.old != write.new)
    }
}

impl WriteHistory {
    pub fn beginning_with(bytes: Vec<u8>) -> Self {
        Self { current: bytes, ..Self::default() }
    }

    /// Forgets the writes so far, because the bytes belong to a new call or a new mapping. The numbering goes on.
    pub fn begin_again(&mut self, bytes: Vec<u8>) {
        (self.current, self.writes) = (bytes, VecDeque::new());
    }

    pub fn current(&self) -> &[u8] {
        &self.current
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn writes(&self) -> impl DoubleEndedIterator<Item = &PastWrite> {
        self.writes.iter().map(|(write, _)| write)
    }

    /// Counts a write of the value `new`. Returns its number among the writes of that value by its instruction, and
    /// among those by any instruction.
    pub fn number(&mut self, pc: Addr, new: &[u8]) -> (u64, u64) {
        self.count += 1;
        [Some(pc), None]
            .map(|pc| *self.tally.entry((pc, new.into())).and_modify(|count| *count += 1).or_insert(1))
            .into()
    }

    /// Adds a write. `width` is the most bytes that it can have changed; if more have changed, some write was
    /// missed.
    pub fn add(&mut self, write: PastWrite, width: usize) {
        let differs = |&at: &usize| self.current[at] != write.new[at];
        let mut changed = (0..write.new.len()).filter(differs);
        let span = changed.next().map_or(0, |first| changed.next_back().unwrap_or(first) + 1 - first);
        let was_unexplained =
            width < write.new.len() && self.writes.back().is_some_and(|(_, is_unexplained)| *is_unexplained);
        if self.writes().rev().take_while(|earlier| earlier.pc == write.pc).nth(2 * SERIES_END).is_some() {
            self.writes.remove(self.writes.len() - SERIES_END);
        } else if self.writes.len() == MAX_WRITES {
            self.writes.pop_front();
        }
        self.current.clone_from(&write.new);
        self.writes.push_back((write, span > width || was_unexplained));
    }

    /// Finds the write that a load has read. The load read `value`, if that is known, and `later` writes are known
    /// to have followed it. `now` is what the bytes hold at the end of the history. With a `mask`, as for a
    /// bit-field, only a write that changed one of those bits counts.
    pub fn last_write(
        &self,
        value: Option<&[u8]>,
        later: usize,
        now: &[u8],
        mask: Option<&[u8]>,
    ) -> LastWrite {
        let mut end = self.writes.len().saturating_sub(later);
        let was_there = |end: usize| self.writes.get(end).map_or(now, |(write, _)| &write.old);
        let value = value.unwrap_or(was_there(end));
        // A call whose inside is not in the path may have written the bytes since the load.
        while end > 0 && was_there(end) != value && self.writes[end - 1].0.new != value {
            end -= 1;
        }
        let is_explained = match end.checked_sub(1) {
            Some(last) => self.writes[last].0.new == value && !self.writes[last].1,
            None => self.writes.front().map_or(&self.current, |(first, _)| &first.old) == value,
        };
        let matters = |write: &PastWrite| {
            mask.is_none_or(|mask| (0..mask.len()).any(|at| (write.old[at] ^ write.new[at]) & mask[at] != 0))
        };
        let mut before: Vec<PastWrite> = self.writes().take(end).cloned().collect();
        before.truncate(before.iter().rposition(matters).map_or(0, |last| last + 1));
        match before.pop() {
            _ if !is_explained => LastWrite::Unexplained,
            Some(write) => LastWrite::Written(FoundWrite::new(write, before).into()),
            None => LastWrite::Unwritten,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each write is its instruction, its width and the two bytes that it leaves.
    fn history(writes: &[(u64, usize, [u8; 2])]) -> WriteHistory {
        let mut history = WriteHistory::beginning_with(vec![0, 0]);
        for &(pc, width, new) in writes {
            let write = PastWrite {
                pc: Addr::new(pc),
                old: history.current().into(),
                new: new.into(),
                ..PastWrite::default()
            };
            history.add(write, width);
        }
        history
    }

    fn writer(last_write: LastWrite) -> Result<u64, &'static str> {
        match last_write {
            LastWrite::Written(written) => Ok(written.write.pc.get()),
            LastWrite::Unwritten => Err("nothing"),
            LastWrite::Unexplained => Err("unexplained"),
        }
    }

    #[test]
    fn a_load_has_read_the_last_write_before_it() {
        let history = history(&[(1, 2, [7, 7]), (2, 2, [9, 9]), (3, 2, [9, 9]), (4, 2, [5, 5])]);
        let found = |value: [u8; 2], later| writer(history.last_write(Some(&value), later, &[5, 5], None));
        assert_eq!(
            [found([5, 5], 0), found([9, 9], 0), found([9, 9], 2), found([0, 0], 0)],
            [Ok(4), Ok(3), Ok(2), Err("nothing")]
        );
        assert_eq!(writer(history.last_write(None, 1, &[5, 5], None)), Ok(3));
    }

    #[test]
    fn a_value_that_came_back_unseen_is_not_put_down_to_its_first_writer() {
        let seen = history(&[(1, 2, [7, 7]), (2, 2, [9, 9])]);
        assert_eq!(writer(seen.last_write(Some(&[7, 7]), 0, &[7, 7], None)), Err("unexplained"));
        let completed = history(&[(1, 1, [7, 7])]);
        assert_eq!(writer(completed.last_write(Some(&[7, 7]), 0, &[7, 7], None)), Err("unexplained"));
    }

    #[test]
    fn a_neighbouring_bit_field_is_no_writer() {
        let history = history(&[(1, 2, [1, 0]), (2, 2, [3, 0])]);
        let found = |mask: [u8; 2]| writer(history.last_write(None, 0, &[3, 0], Some(&mask)));
        assert_eq!([found([1, 0]), found([2, 0]), found([4, 0])], [Ok(1), Ok(2), Err("nothing")]);
    }
}
