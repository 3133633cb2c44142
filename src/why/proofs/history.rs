//! The writes to some bytes in one run, and which of them a load has read. It is pure.

use super::runtime::site;
use super::write::Write;
use crate::model::Addr;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

const MAX_WRITES: usize = 512;
/// Of a series of writes by one instruction, this many are kept at each end.
const SERIES_END: usize = 8;

#[derive(Clone, Default)]
pub struct History {
    /// As the last write has left them, or as they began.
    current: Vec<u8>,
    /// Each with whether it has kept bytes that no write accounts for.
    writes: VecDeque<(Write, bool)>,
    /// How often each instruction has written each value, and how often any has.
    tally: FxHashMap<(Option<Addr>, Vec<u8>), u64>,
    count: u64,
}

#[derive(Clone)]
pub enum Finding {
    Unwritten,
    /// They have changed without a write that was seen.
    Unexplained,
    Written(Box<Written>),
}

#[derive(Clone)]
pub struct Written {
    pub write: Write,
    /// Oldest first, and not all of a long series.
    pub earlier: Vec<Write>,
    /// Their heap block has been freed and handed out again since.
    pub is_leftover: bool,
    /// Where their block was freed, if it was still in glibc's tcache at the write.
    pub freed_at: Option<String>,
}

impl Written {
    pub fn new(write: Write, earlier: Vec<Write>) -> Self {
        Self { write, earlier, is_leftover: false, freed_at: None }
    }

    /// False if the write has left the bytes as they were, as a masked vector store does that only passes over
    /// them. Stores in a row by one line count as one, because those of memcpy overlap.
    pub fn has_changed_bytes(&self) -> bool {
        let own_site = site(&self.write.stack);
        let same_line = self.earlier.iter().rev().take_while(|write| site(&write.stack) == own_site);
        same_line.chain([&self.write]).any(|write| write.old != write.new)
    }
}

impl History {
    pub fn beginning_with(bytes: Vec<u8>) -> Self {
        Self { current: bytes, ..Self::default() }
    }

    /// The bytes belong to something new from here on.
    pub fn begin_again(&mut self, bytes: Vec<u8>) {
        (self.current, self.writes) = (bytes, VecDeque::new());
    }

    pub fn current(&self) -> &[u8] {
        &self.current
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn writes(&self) -> impl DoubleEndedIterator<Item = &Write> {
        self.writes.iter().map(|(write, _)| write)
    }

    /// Counts a write, and gives its number among those of its instruction with that value, and among all with it.
    pub fn number(&mut self, pc: Addr, new: &[u8]) -> (u64, u64) {
        self.count += 1;
        [Some(pc), None]
            .map(|pc| *self.tally.entry((pc, new.into())).and_modify(|it| *it += 1).or_insert(1))
            .into()
    }

    /// `width` is the most bytes that the write can have changed.
    pub fn add(&mut self, write: Write, width: usize) {
        let differs = |&at: &usize| self.current[at] != write.new[at];
        let mut changed = (0..write.new.len()).filter(differs);
        let span = changed.next().map_or(0, |first| changed.next_back().unwrap_or(first) + 1 - first);
        let was_blind = width < write.new.len() && self.writes.back().is_some_and(|(_, is_blind)| *is_blind);
        if self.writes().rev().take_while(|earlier| earlier.pc == write.pc).nth(2 * SERIES_END).is_some() {
            self.writes.remove(self.writes.len() - SERIES_END);
        } else if self.writes.len() == MAX_WRITES {
            self.writes.pop_front();
        }
        self.current.clone_from(&write.new);
        self.writes.push_back((write, span > width || was_blind));
    }

    /// For a load that has read `value`, and that `later` known writes follow. `now` is what the bytes hold.
    /// With a `mask`, only the write that last changed those bits counts.
    pub fn finding(&self, value: Option<&[u8]>, later: usize, now: &[u8], mask: Option<&[u8]>) -> Finding {
        let mut end = self.writes.len().saturating_sub(later);
        let was_there = |end: usize| self.writes.get(end).map_or(now, |(write, _)| &write.old);
        let value = value.unwrap_or(was_there(end));
        // Calls that the path has skipped may have written them since the load.
        while end > 0 && was_there(end) != value && self.writes[end - 1].0.new != value {
            end -= 1;
        }
        let is_explained = match end.checked_sub(1) {
            Some(last) => self.writes[last].0.new == value && !self.writes[last].1,
            None => self.writes.front().map_or(&self.current, |(first, _)| &first.old) == value,
        };
        let matters = |write: &Write| {
            mask.is_none_or(|mask| (0..mask.len()).any(|at| (write.old[at] ^ write.new[at]) & mask[at] != 0))
        };
        let mut before: Vec<Write> = self.writes().take(end).cloned().collect();
        before.truncate(before.iter().rposition(matters).map_or(0, |last| last + 1));
        match before.pop() {
            _ if !is_explained => Finding::Unexplained,
            Some(write) => Finding::Written(Written::new(write, before).into()),
            None => Finding::Unwritten,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each write is its instruction, its width and the two bytes that it leaves.
    fn history(writes: &[(u64, usize, [u8; 2])]) -> History {
        let mut history = History::beginning_with(vec![0, 0]);
        for &(pc, width, new) in writes {
            let write = Write {
                pc: Addr::new(pc),
                old: history.current().into(),
                new: new.into(),
                ..Write::default()
            };
            history.add(write, width);
        }
        history
    }

    fn writer(finding: Finding) -> Result<u64, &'static str> {
        match finding {
            Finding::Written(written) => Ok(written.write.pc.get()),
            Finding::Unwritten => Err("nothing"),
            Finding::Unexplained => Err("unexplained"),
        }
    }

    #[test]
    fn a_load_has_read_the_last_write_before_it() {
        let history = history(&[(1, 2, [7, 7]), (2, 2, [9, 9]), (3, 2, [9, 9]), (4, 2, [5, 5])]);
        let found = |value: [u8; 2], later| writer(history.finding(Some(&value), later, &[5, 5], None));
        assert_eq!(
            [found([5, 5], 0), found([9, 9], 0), found([9, 9], 2), found([0, 0], 0)],
            [Ok(4), Ok(3), Ok(2), Err("nothing")]
        );
        assert_eq!(writer(history.finding(None, 1, &[5, 5], None)), Ok(3));
    }

    #[test]
    fn a_value_that_came_back_unseen_is_not_put_down_to_its_first_writer() {
        let seen = history(&[(1, 2, [7, 7]), (2, 2, [9, 9])]);
        assert_eq!(writer(seen.finding(Some(&[7, 7]), 0, &[7, 7], None)), Err("unexplained"));
        let completed = history(&[(1, 1, [7, 7])]);
        assert_eq!(writer(completed.finding(Some(&[7, 7]), 0, &[7, 7], None)), Err("unexplained"));
    }

    #[test]
    fn a_neighbouring_bit_field_is_no_writer() {
        let history = history(&[(1, 2, [1, 0]), (2, 2, [3, 0])]);
        let found = |mask: [u8; 2]| writer(history.finding(None, 0, &[3, 0], Some(&mask)));
        assert_eq!([found([1, 0]), found([2, 0]), found([4, 0])], [Ok(1), Ok(2), Err("nothing")]);
    }
}
