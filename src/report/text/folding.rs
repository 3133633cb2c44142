//! Keeps a flood from scrolling the rest off a terminal: each stack is shown once, and its hits a few times.

use crate::model::{Hit, Stack};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const HITS_OF_EACH: u64 = 10;
/// Further stacks with the same innermost frame count as one.
const STACKS_OF_EACH_ACCESSOR: usize = 10;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

pub enum Showing {
    /// With its stack, which gets this number.
    Whole(usize),
    /// With only the number of its stack.
    Short(usize),
    Folded,
}

/// Hits of one watch that were not shown.
pub struct Fold {
    pub count: u64,
    /// `None` if they are from an accessor's further stacks.
    pub stack: Option<usize>,
    pub last: Hit,
}

pub struct Folding {
    /// By the stack's id.
    numbers: FxHashMap<u64, usize>,
    /// How many stacks have a number, by the address of their innermost frame.
    accessors: FxHashMap<u64, usize>,
    /// By watch and number.
    shown: FxHashMap<(u32, usize), u64>,
    /// By watch, and by number or else accessor.
    folds: BTreeMap<(u32, Result<usize, u64>), Fold>,
    /// When the first and the last of those came.
    times: (Instant, Instant),
    /// It doubles each time, so that a flood of a day takes under twenty lines.
    pause: Duration,
}

impl Folding {
    pub fn new() -> Self {
        let (numbers, accessors, shown, folds) = Default::default();
        Self { numbers, accessors, shown, folds, times: (Instant::now(), Instant::now()), pause: FIRST_PAUSE }
    }

    pub fn number_of(&self, stack: &Stack) -> Option<usize> {
        self.numbers.get(&stack.id).copied()
    }

    pub fn take(&mut self, hit: &Hit) -> Showing {
        let accessor = hit.stack.frames.first().map_or(0, |frame| frame.addr);
        let (known, stacks) = (self.number_of(&hit.stack), self.accessors.entry(accessor).or_default());
        let number = known.or((*stacks < STACKS_OF_EACH_ACCESSOR).then_some(self.numbers.len() + 1));
        if let Some(number) = number {
            *stacks += usize::from(self.numbers.insert(hit.stack.id, number).is_none());
            let shown = self.shown.entry((hit.watch(), number)).or_default();
            *shown += 1;
            match known {
                None => return Showing::Whole(number),
                Some(_) if *shown <= HITS_OF_EACH => return Showing::Short(number),
                Some(_) => {}
            }
        }
        let now = Instant::now();
        self.times = (if self.folds.is_empty() { now } else { self.times.0 }, now);
        let key = (hit.watch(), number.ok_or(accessor));
        let count = self.folds.get(&key).map_or(0, |fold| fold.count) + 1;
        self.folds.insert(key, Fold { count, stack: number, last: hit.clone() });
        Showing::Folded
    }

    /// Whether it is time to tell of the folds, though nothing else has happened.
    pub fn is_due(&mut self) -> bool {
        let is_long = !self.folds.is_empty() && self.times.0.elapsed() > self.pause;
        if is_long {
            self.pause *= 2;
        }
        is_long || self.times.1.elapsed() > FIRST_PAUSE
    }

    /// In the order of their last hits.
    pub fn take_folds(&mut self) -> Vec<Fold> {
        let mut folds: Vec<Fold> = std::mem::take(&mut self.folds).into_values().collect();
        folds.sort_by_key(|fold| fold.last.number);
        folds
    }
}
