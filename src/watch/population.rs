//! One watch's objects in one process, and the calls that may be about to return one.

use crate::model::{Addr, AddrRange, Census, HeapObject, Registers, Term, Tid};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

/// An object, and the place in it.
#[derive(Clone)]
pub struct Life {
    pub object: Arc<HeapObject>,
    /// Where its bytes end, as far as they are known.
    pub end: Addr,
    /// `None` for one that is only known so as not to be counted twice.
    pub watched: Option<Watched>,
    /// `realloc` has left it where it was, so a maker may rightly return it again.
    pub was_resized: bool,
}

impl Life {
    /// Where the bytes end that its block must keep for the watch to go on. The place has `len` bytes, and may
    /// reach past the object on purpose.
    pub fn end_of_use(&self, len: u64) -> Addr {
        match &self.watched {
            Some(Watched { addr: Some(addr), behind: Some(_), .. }) => addr.saturating_add(len),
            Some(Watched { addr: Some(addr), .. }) => addr.saturating_add(len).min(self.end),
            _ => self.object.addr + 1,
        }
    }

    fn behind(&self) -> Option<(Addr, Addr)> {
        Some((self.watched.as_ref()?.behind?, self.object.addr))
    }
}

#[derive(Clone)]
pub struct Watched {
    pub site: usize,
    /// `None` if a pointer on the way is null.
    pub addr: Option<Addr>,
    /// Where the last of those pointers leads, if that is not the object itself.
    pub behind: Option<Addr>,
    /// The way from the object to the place, if the pointers on it are followed as they change.
    pub path: Option<Term>,
    pub condition: Option<Term>,
}

/// A call whose return a debug register waits for.
#[derive(Clone)]
pub struct OpenCall {
    /// Its index in the lifecycle.
    pub function: usize,
    pub at_entry: Rc<Registers>,
    pub returns_to: Addr,
    /// The stack pointer after the return.
    pub frame: Addr,
    /// How many objects had been made when it began.
    pub made: u64,
    /// For `realloc`: the lives in its block. They have been ended, and go on if the block stays.
    pub suspended: Rc<[Life]>,
}

pub enum PopulationChange {
    /// One more call has returned, or been entered; and with it there have been this many objects.
    Counted(u64),
    /// Adds one that is live or freed, in place of any at its address.
    Set(Life),
    Remove(Addr),
    /// Debug registers carry the hooks of the function with this index, in place of its uprobes.
    Unprobed(usize),
    /// Keeps this many of a thread's outer calls, and adds these.
    Calls {
        tid: Tid,
        keep: usize,
        then: Vec<OpenCall>,
    },
}

#[derive(Clone, Default)]
pub struct Population {
    made: u64,
    live: BTreeMap<Addr, Life>,
    freed: BTreeMap<Addr, Life>,
    /// For each live one whose place lies in another block: the pointer to that, and the object.
    behind: BTreeSet<(Addr, Addr)>,
    /// Each thread's, from the outermost in.
    calls: BTreeMap<Tid, Vec<OpenCall>>,
    /// The functions whose uprobes do not fire in this process.
    unprobed: BTreeSet<usize>,
}

fn span(lives: &BTreeMap<Addr, Life>) -> AddrRange {
    let ends = lives.first_key_value().zip(lives.last_key_value());
    ends.map(|((&first, _), (_, last))| AddrRange::between(first, last.end)).unwrap_or_default()
}

fn overlapping(lives: &BTreeMap<Addr, Life>, bytes: AddrRange) -> impl Iterator<Item = &Life> {
    lives.range(..bytes.end()).rev().map(|(_, life)| life).take_while(move |life| life.end > bytes.addr)
}

impl Population {
    pub(super) fn apply(&mut self, change: PopulationChange) {
        match change {
            PopulationChange::Counted(made) => self.made = self.made.max(made),
            PopulationChange::Set(life) => {
                self.apply(PopulationChange::Remove(life.object.addr));
                self.behind.extend(life.behind());
                let lives = if life.object.freed.is_some() { &mut self.freed } else { &mut self.live };
                lives.insert(life.object.addr, life);
            }
            PopulationChange::Remove(addr) => {
                let life = self.live.remove(&addr).or_else(|| self.freed.remove(&addr));
                life.and_then(|life| life.behind()).inspect(|pair| _ = self.behind.remove(pair));
            }
            PopulationChange::Unprobed(function) => drop(self.unprobed.insert(function)),
            PopulationChange::Calls { tid, keep, then } => {
                let mut calls = self.calls.remove(&tid).unwrap_or_default();
                calls.truncate(keep);
                calls.extend(then);
                self.calls.extend((!calls.is_empty()).then_some((tid, calls)));
            }
        }
    }

    /// What a forked child starts with.
    pub(super) fn forked(&self) -> Self {
        Self { calls: BTreeMap::new(), ..self.clone() }
    }

    pub fn census(&self) -> Census {
        let pointers = self.behind.first().into_iter().chain(self.behind.last());
        let live =
            pointers.map(|&(addr, _)| AddrRange { addr, len: 1 }).fold(span(&self.live), AddrRange::hull);
        Census { made: self.made, live, freed: span(&self.freed) }
    }

    pub fn unprobed(&self) -> &BTreeSet<usize> {
        &self.unprobed
    }

    pub fn live_count(&self) -> usize {
        self.live.len()
    }

    pub fn live_at(&self, addr: Addr) -> Option<&Life> {
        self.live.get(&addr)
    }

    /// The live ones that begin in `block`, or whose place lies behind a pointer into it.
    pub fn live_in(&self, block: AddrRange) -> impl Iterator<Item = &Life> {
        let pointing = self.behind.range((block.addr, Addr::NULL)..(block.end(), Addr::NULL));
        let own = self.live.range(block.addr..block.end()).map(|(_, life)| life);
        own.chain(pointing.filter_map(|(_, object)| self.live.get(object)))
    }

    pub fn freed_on(&self, block: AddrRange) -> impl Iterator<Item = &Life> {
        overlapping(&self.freed, block)
    }

    pub fn calls_of(&self, tid: Tid) -> &[OpenCall] {
        self.calls.get(&tid).map_or(&[], Vec::as_slice)
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn life(addr: u64, is_freed: bool) -> Life {
        let (addr, born, freed) = (Addr::new(addr), Arc::default(), is_freed.then(Arc::default));
        let object = HeapObject { nth: 1, addr, size: None, maker: None, born, freed };
        Life { object: object.into(), end: addr + 24, watched: None, was_resized: false }
    }

    #[test]
    fn a_block_ends_the_lives_that_begin_in_it_and_takes_any_freed_object_that_it_touches() {
        let mut population = Population::default();
        for (addr, is_freed) in [(100, false), (200, false), (300, true), (400, false), (400, true)] {
            population.apply(PopulationChange::Set(life(addr, is_freed)));
        }
        let block = |addr, len| AddrRange { addr: Addr::new(addr), len };
        let addr = |life: &Life| life.object.addr.get();
        assert_eq!(Vec::from_iter(population.live_in(block(101, 400)).map(addr)), [200]);
        assert_eq!(Vec::from_iter(population.freed_on(block(323, 78)).map(addr)), [400, 300]);
        assert_eq!(population.freed_on(block(324, 76)).count(), 0);
        assert_eq!((population.census().live, population.census().freed), (block(100, 124), block(300, 124)));
    }
}
