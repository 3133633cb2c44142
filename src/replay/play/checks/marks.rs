//! The bytes of an address space whose accesses must be noticed, and why.
//!
//! There may be a million small marks beside one of a gigabyte, and they may overlap. So they are kept in classes by
//! length, in each of which a search knows how far back a mark can begin. Bringing the shadow or the pages' protection
//! in line with the [changes](Marks::take_changes) is left to the caller.

use crate::model::{Access, Addr, AddrRange, joined};
use crate::sys::check_code::mark;
use crate::target::Check;
use std::collections::BTreeMap;

pub struct Mark {
    pub range: AddrRange,
    /// What the shadow gets for each byte.
    pub bits: u8,
    /// `None` for the replay's own marks: on translated code that may be written, and for debug registers.
    pub check: Option<Check>,
}

pub fn bits_for(access: Access) -> u8 {
    (u8::from(access.writes()) * mark::WRITE) | (u8::from(access.reads()) * mark::READ)
}

impl Mark {
    /// One of the replay's own marks.
    pub fn holding(range: AddrRange, access: Access) -> Self {
        Self { range, bits: bits_for(access) | mark::HOLD, check: None }
    }

    /// The marked runs among `bytes`. A place such as `table[*].len` leaves out most of its range.
    pub fn runs_in(&self, bytes: AddrRange) -> impl Iterator<Item = AddrRange> {
        let pieces =
            self.check.as_ref().map(|check| check.instance.placed.at(self.range.addr).watched_in(bytes));
        pieces.into_iter().flatten().chain(self.range.intersection(bytes).filter(|_| self.check.is_none()))
    }
}

#[derive(Clone, Copy)]
pub struct MarkKey {
    class: u32,
    position: (Addr, u64),
}

#[derive(Default)]
pub struct Marks {
    /// The marks in the class `n` are shorter than 2 to the power of `n`. Each has a serial number.
    classes: BTreeMap<u32, BTreeMap<(Addr, u64), Mark>>,
    made: u64,
    changes: Vec<AddrRange>,
}

impl Marks {
    pub fn add(&mut self, mark: Mark) -> MarkKey {
        self.made += 1;
        let class = (u64::BITS - mark.range.len.leading_zeros()).next_multiple_of(3);
        let key = MarkKey { class, position: (mark.range.addr, self.made) };
        self.changes.push(mark.range);
        self.classes.entry(class).or_default().insert(key.position, mark);
        key
    }

    pub fn remove(&mut self, key: MarkKey) -> Option<Mark> {
        let mark = self.classes.get_mut(&key.class)?.remove(&key.position)?;
        self.changes.push(mark.range);
        Some(mark)
    }

    /// The marks whose range overlaps `bytes`.
    pub fn overlapping(&self, bytes: AddrRange) -> impl Iterator<Item = &Mark> {
        let near = self.classes.iter().flat_map(move |(&class, marks)| {
            let first = bytes.addr.saturating_sub(1u64.checked_shl(class).unwrap_or(u64::MAX));
            marks.range((first, 0)..(bytes.end(), 0))
        });
        near.map(|(_, mark)| mark).filter(move |mark| mark.range.overlaps(bytes))
    }

    /// The marks that an `access` to `bytes` is of interest to.
    pub fn concerned(&self, bytes: AddrRange, access: Access) -> impl Iterator<Item = &Mark> {
        self.overlapping(bytes)
            .filter(move |mark| mark.bits & bits_for(access) != 0 && mark.runs_in(bytes).next().is_some())
    }

    /// Counts `range` among the changes.
    pub fn outdate(&mut self, range: AddrRange) {
        self.changes.push(range);
    }

    /// Keeps the list of changes short while nobody takes it.
    pub fn join_changes(&mut self) {
        if self.changes.len() == self.changes.capacity() {
            self.changes = self.take_changes();
        }
    }

    /// Ranges that hold every mark which has come or gone since the last call.
    pub fn take_changes(&mut self) -> Vec<AddrRange> {
        joined(std::mem::take(&mut self.changes), 1024)
    }

    /// The marks of a forked child: none yet, but it has a copy of whatever its parent's have left in memory.
    pub fn of_child(&self) -> Self {
        let all = self.classes.values().flat_map(BTreeMap::values).map(|mark| mark.range);
        Self { changes: all.chain(self.changes.iter().copied()).collect(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_exactly_the_marks_that_overlap_whatever_their_lengths() {
        let (mut random, mut marks, mut all) = (fastrand::Rng::with_seed(1), Marks::default(), Vec::new());
        let mut range = || {
            let longest = 2 << random.u32(..20);
            AddrRange { addr: Addr::new(random.u64(..1 << 20)), len: random.u64(1..longest) }
        };
        for round in 0..500 {
            let (added, sought) = (range(), range());
            all.push((marks.add(Mark::holding(added, Access::Write)), added));
            if round % 3 == 2 {
                marks.remove(all.swap_remove(round / 2).0);
            }
            let expected = all.iter().filter(|(_, range)| range.overlaps(sought)).count();
            assert_eq!(marks.concerned(sought, Access::ReadWrite).count(), expected);
            assert_eq!(marks.concerned(sought, Access::Read).count(), 0);
        }
    }
}
