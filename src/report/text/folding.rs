//! Keeps a flood of hits from scrolling everything else off a terminal.
//!
//! Each stack is shown once, and gets a number. The next few hits with that stack take one line each. The
//! rest are *folded*: only counted, until the writer asks for the counts. This module decides, and formats
//! nothing.

use crate::model::{Hit, Stack};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How many of a watch's hits with one stack are shown before the rest are folded.
const HITS_OF_EACH_STACK: u64 = 10;
/// How many stacks with the same innermost frame get a number. The hits of any further ones are folded
/// together.
const STACKS_OF_EACH_ACCESSOR: usize = 10;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

/// How one hit is to be shown.
pub enum HitForm {
    /// The hit is shown with its stack, which gets this number.
    Whole(usize),
    /// The hit is shown in one line, with only the number of its stack.
    Short(usize),
    Folded,
}

/// Hits of one watch that were counted and not shown.
pub struct Fold {
    pub count: u64,
    /// The number of their stack. It is `None` for the further stacks of one innermost frame, which have
    /// none.
    pub stack: Option<usize>,
    pub last: Hit,
}

/// What a terminal has been shown so far, and what has been held back from it.
pub struct Folding {
    /// The number of each stack that was shown, by the stack's id.
    numbers: FxHashMap<u64, usize>,
    /// How many stacks have a number, by the address of their innermost frame.
    accessors: FxHashMap<u64, usize>,
    /// How many hits there have been, by watch and stack number.
    shown: FxHashMap<(u32, usize), u64>,
    /// The folds not yet shown, by watch and by stack number, or failing that by the innermost frame's
    /// address.
    folds: BTreeMap<(u32, Result<usize, u64>), Fold>,
    /// When the first and the last hit in `folds` came.
    times: (Instant, Instant),
    /// How long a steady flood's folds are held. It doubles each time, so a day's flood takes under twenty
    /// lines.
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

    /// Counts a hit, and decides how it is shown.
    pub fn add(&mut self, hit: &Hit) -> HitForm {
        let accessor = hit.stack.frames.first().map_or(0, |frame| frame.addr);
        let (known, stacks) = (self.number_of(&hit.stack), self.accessors.entry(accessor).or_default());
        let next = if *stacks < STACKS_OF_EACH_ACCESSOR { Some(self.numbers.len() + 1) } else { None };
        if let Some(number) = known.or(next) {
            *stacks += usize::from(self.numbers.insert(hit.stack.id, number).is_none());
            let shown = self.shown.entry((hit.watch(), number)).or_default();
            *shown += 1;
            match known {
                None => return HitForm::Whole(number),
                Some(_) if *shown <= HITS_OF_EACH_STACK => return HitForm::Short(number),
                Some(_) => {}
            }
        }
        let now = Instant::now();
        self.times = (if self.folds.is_empty() { now } else { self.times.0 }, now);
        let key = (hit.watch(), known.ok_or(accessor));
        let count = self.folds.get(&key).map_or(0, |fold| fold.count) + 1;
        self.folds.insert(key, Fold { count, stack: known, last: hit.clone() });
        HitForm::Folded
    }

    /// Whether the folds should be shown though no other record has come: the flood has lasted long, or has
    /// ended.
    pub fn is_due(&mut self) -> bool {
        let is_long = !self.folds.is_empty() && self.times.0.elapsed() > self.pause;
        if is_long {
            self.pause *= 2;
        }
        is_long || self.times.1.elapsed() > FIRST_PAUSE
    }

    /// Removes the folds, and returns them in the order of their last hits.
    pub fn take_folds(&mut self) -> Vec<Fold> {
        let mut folds: Vec<Fold> = std::mem::take(&mut self.folds).into_values().collect();
        folds.sort_by_key(|fold| fold.last.number);
        folds
    }
}
