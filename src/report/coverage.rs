//! What every format says of a run that is not complete: its gaps, and the reasons.

use crate::model::{Gap, Summary, plural};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// What can be wrong with a saved log. It is kept among the blind spots, so that a report of a
/// report still has it.
pub struct LogFlaw {
    pub blind_spot: &'static str,
    reason: &'static str,
}

impl LogFlaw {
    pub const CUT_OFF: Self = Self {
        blind_spot: "The log is incomplete, so later hits and losses are not counted.",
        reason: "the log is cut off",
    };
    pub const DAMAGED: Self = Self {
        blind_spot: "The log has damaged records, which could not be read.",
        reason: "the log has damaged records",
    };
    pub const PIECE_MISSING: Self = Self {
        blind_spot: "A piece of the log is missing, so its hits and losses may not be counted.",
        reason: "a piece of the log is missing",
    };
    pub const PIECE_REPEATED: Self = Self {
        blind_spot: "A piece of the log is there twice, so its hits may be shown twice.",
        reason: "a piece of the log is there twice",
    };

    fn all_in(summary: &Summary) -> impl Iterator<Item = Self> {
        let is_told = |flaw: &Self| summary.blind_spots.iter().any(|sentence| sentence == flaw.blind_spot);
        [Self::CUT_OFF, Self::DAMAGED, Self::PIECE_MISSING, Self::PIECE_REPEATED].into_iter().filter(is_told)
    }
}

/// One gap, with all the watches that have it.
pub struct SharedGap<'a> {
    pub kind: &'a str,
    pub detail: &'a str,
    pub watches: BTreeSet<u32>,
}

impl SharedGap<'_> {
    /// The detail after its watches, as in "watches 1, 2: ...".
    pub fn sentence(&self) -> String {
        let numbers: Vec<String> = self.watches.iter().map(u32::to_string).collect();
        match &numbers[..] {
            [] => self.detail.into(),
            [only] => format!("watch {only}: {}", self.detail),
            _ => format!("watches {}: {}", numbers.join(", "), self.detail),
        }
    }
}

/// In the order in which they first come.
pub fn distinct_gaps(gaps: &[Gap]) -> Vec<SharedGap<'_>> {
    let (mut distinct, mut indexes) = (Vec::new(), FxHashMap::default());
    for Gap { watch, kind, detail } in gaps {
        let index = *indexes.entry((kind, detail)).or_insert(distinct.len());
        if index == distinct.len() {
            distinct.push(SharedGap { kind: kind.name(), detail, watches: BTreeSet::new() });
        }
        distinct[index].watches.extend(watch);
    }
    distinct
}

/// "2 gaps", unless there are none.
pub fn count_gaps<'a>(gaps: impl IntoIterator<Item = &'a SharedGap<'a>>) -> Option<String> {
    Some(gaps.into_iter().count() as u64).filter(|&count| count > 0).map(|count| plural(count, "gap"))
}

/// The same, of one watch's gaps.
pub fn count_gaps_of(watch: u32, gaps: &[SharedGap]) -> Option<String> {
    count_gaps(gaps.iter().filter(|gap| gap.watches.contains(&watch)))
}

/// The blind spots that do not repeat a gap.
pub fn other_blind_spots(summary: &Summary) -> impl Iterator<Item = &str> {
    let details: FxHashSet<&str> = summary.gaps.iter().map(|gap| gap.detail.as_str()).collect();
    summary.blind_spots.iter().map(String::as_str).filter(move |sentence| !details.contains(sentence))
}

/// Whether `lost` tells the whole loss. Nothing is counted in a gap, or in what a log lacks.
pub fn is_loss_known(summary: &Summary) -> bool {
    summary.gaps.is_empty() && LogFlaw::all_in(summary).next().is_none()
}

/// As in "3 traps lost, 2 gaps"; `None` for a complete run.
pub fn why_incomplete(summary: &Summary) -> Option<String> {
    if summary.complete {
        return None;
    }
    let mut reasons = Vec::new();
    reasons.extend((summary.lost > 0).then(|| format!("{} lost", plural(summary.lost, "trap"))));
    reasons.extend((summary.changes > 0).then(|| plural(summary.changes, "unexplained change")));
    reasons.extend(count_gaps(&distinct_gaps(&summary.gaps)));
    reasons.extend(LogFlaw::all_in(summary).map(|flaw| flaw.reason.to_owned()));
    Some(if reasons.is_empty() { "the log does not say why".into() } else { reasons.join(", ") })
}
