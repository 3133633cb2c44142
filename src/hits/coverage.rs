//! Keeps what went unwatched: *gaps*, which were inside the request, and *blind spots*, which were not.
//!
//! A run with a gap is not complete. Gaps with one cause are merged, and each warning is given once, so that a
//! problem which recurs by the million costs little. Printing is left to the caller.

use crate::model::{Error, Gap, GapKind, Remark, WatchId};
use rustc_hash::FxHashSet;

/// Past these limits, further warnings and blind spots are dropped, and further gaps share one sentence.
const MAX_WARNINGS: usize = 1000;
const MAX_SENTENCES: usize = 100;
const FURTHER_GAPS: &str = "There were further gaps, too many to list";

/// The gaps of one watch that have one cause.
struct Series {
    watch: Option<WatchId>,
    kind: GapKind,
    cause: String,
    /// The first example: the thread, process or object that the gap was about.
    first: Option<String>,
    /// The number of further examples.
    more: u64,
}

impl Series {
    fn gap(&self) -> Gap {
        let detail = match (&self.first, self.more) {
            (None, _) => format!("{}.", self.cause),
            (Some(first), 0) => format!("{}: {first}.", self.cause),
            (Some(first), more) => format!("{}: {first}; and {more} more.", self.cause),
        };
        Gap { watch: self.watch.map(|watch| watch.number), kind: self.kind.clone(), detail }
    }
}

#[derive(Default)]
pub struct Coverage {
    gaps: Vec<Series>,
    blind_spots: Vec<String>,
    warned: FxHashSet<String>,
}

impl Coverage {
    /// Records a remark. A gap that names no watch counts for each watch that `enabled` gives. Returns the remark's
    /// warning if that has not been given before.
    pub fn take_in(&mut self, remark: Remark, enabled: impl FnOnce() -> Vec<WatchId>) -> Option<Error> {
        match remark {
            Remark::Warning(warning) => {
                if self.warned.len() < MAX_WARNINGS && self.warned.insert(warning.message().to_owned()) {
                    return Some(warning);
                }
            }
            Remark::BlindSpot(sentence) => {
                if self.blind_spots.len() < MAX_SENTENCES && !self.blind_spots.contains(&sentence) {
                    self.blind_spots.push(sentence);
                }
            }
            Remark::Gap { watch, kind, cause, example } => {
                log::debug!("gap: {}: {}", cause, example.as_deref().unwrap_or("-"));
                let watches = watch.map_or_else(enabled, |watch| vec![watch]);
                if watches.is_empty() {
                    self.add_gap(None, &kind, &cause, example.clone());
                }
                for watch in watches {
                    self.add_gap(Some(watch), &kind, &cause, example.clone());
                }
            }
        }
        None
    }

    fn add_gap(&mut self, watch: Option<WatchId>, kind: &GapKind, cause: &str, example: Option<String>) {
        let position = |cause| {
            self.gaps.iter().position(|gap| (gap.watch, &gap.kind, &*gap.cause) == (watch, kind, cause))
        };
        let is_listed = self.gaps.len() < MAX_SENTENCES || position(cause).is_some();
        let cause = if is_listed { cause } else { FURTHER_GAPS };
        if let Some(known) = position(cause) {
            self.gaps[known].more += u64::from(example.is_some());
        } else {
            self.gaps.push(Series {
                watch,
                kind: kind.clone(),
                cause: cause.into(),
                first: example,
                more: 0,
            });
        }
    }

    /// The gaps of no watch, and of the watches for which `counts` holds.
    pub fn gaps(&self, counts: impl Fn(WatchId) -> bool) -> Vec<Gap> {
        self.gaps.iter().filter(|series| series.watch.is_none_or(&counts)).map(Series::gap).collect()
    }

    /// The blind spots, followed by the sentence of each of `gaps`.
    pub fn blind_spots(&self, gaps: &[Gap]) -> Vec<String> {
        let mut sentences = self.blind_spots.clone();
        for Gap { detail, .. } in gaps {
            if !sentences.contains(detail) {
                sentences.push(detail.clone());
            }
        }
        sentences
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u32) -> WatchId {
        WatchId { row: number - 1, number }
    }

    #[test]
    fn gaps_with_one_cause_are_one_for_each_watch_and_one_sentence() {
        let mut coverage = Coverage::default();
        for thread in 7..10 {
            coverage
                .take_in(Remark::gap(None, GapKind::Thread, "Unarmed").about(thread), || vec![id(1), id(3)]);
        }
        let watches: Vec<_> = coverage.gaps(|_| true).iter().map(|gap| gap.watch).collect();
        assert_eq!(
            (watches, coverage.blind_spots(&coverage.gaps(|_| true))),
            (vec![Some(1), Some(3)], vec!["Unarmed: 7; and 2 more.".into()])
        );
    }

    #[test]
    fn past_the_limit_a_watch_still_gets_a_gap() {
        let mut coverage = Coverage::default();
        for cause in 0..3 * MAX_SENTENCES {
            coverage.take_in(Remark::gap(Some(id(1)), GapKind::Process, cause.to_string()), Vec::new);
        }
        coverage.take_in(Remark::gap(Some(id(2)), GapKind::Call, "Late"), Vec::new);
        assert_eq!(
            (coverage.gaps(|_| true).len(), coverage.gaps(|_| true).pop().unwrap().watch),
            (MAX_SENTENCES + 2, Some(2))
        );
    }
}
