//! What every format says of a run that is not complete: its gaps, and the reasons.
//!
//! A *gap* is something that was to be watched and was not, and it makes a run incomplete. A *blind spot* is
//! a sentence on anything that could have happened unseen. The text, the page and the trace all take their
//! words from here, so that none of them can call a run complete when another does not.

use super::grouped;
use crate::model::{Gap, Summary, plural};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;

/// Something that is wrong with a saved log. The summary keeps it as a blind spot, and it is recognized there
/// by its sentence, so that a report of a report still has it. The sentences must therefore never change.
pub struct LogFlaw {
    pub blind_spot: &'static str,
    /// The flaw's words in the line that starts with "incomplete:".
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

    /// The flaws that are among a summary's blind spots.
    fn all_in(summary: &Summary) -> impl Iterator<Item = Self> {
        let all = [Self::CUT_OFF, Self::DAMAGED, Self::PIECE_MISSING, Self::PIECE_REPEATED];
        all.into_iter().filter(|flaw| summary.blind_spots.iter().any(|sentence| sentence == flaw.blind_spot))
    }
}

/// A gap, with all the watches that have it.
pub struct SharedGap<'a> {
    pub kind: &'a str,
    pub detail: &'a str,
    pub watches: BTreeSet<u32>,
}

impl SharedGap<'_> {
    /// The gap's detail, after the numbers of its watches, as in "watches 1, 2: ...".
    pub fn sentence(&self) -> String {
        let numbers: Vec<String> = self.watches.iter().map(u32::to_string).collect();
        match &numbers[..] {
            [] => self.detail.into(),
            [only] => format!("watch {only}: {}", self.detail),
            _ => format!("watches {}: {}", numbers.join(", "), self.detail),
        }
    }
}

/// Merges the gaps that differ only in their watch, and keeps the order in which they first come.
pub fn distinct_gaps(gaps: &[Gap]) -> Vec<SharedGap<'_>> {
    let groups = grouped(gaps.iter().map(|gap| ((gap.kind.name(), gap.detail.as_str()), gap.watch)));
    let numbers = |watches: Vec<Option<u32>>| watches.into_iter().flatten().collect();
    groups.into_iter().map(|((kind, detail), of)| SharedGap { kind, detail, watches: numbers(of) }).collect()
}

/// How many distinct gaps there are, such as "2 gaps". Returns `None` if there are none.
pub fn count_gaps(gaps: &[Gap]) -> Option<String> {
    if gaps.is_empty() { None } else { Some(plural(distinct_gaps(gaps).len() as u64, "gap")) }
}

/// The blind spots that do not repeat a gap.
pub fn other_blind_spots(summary: &Summary) -> impl Iterator<Item = &str> {
    let details: FxHashSet<&str> = summary.gaps.iter().map(|gap| gap.detail.as_str()).collect();
    summary.blind_spots.iter().map(String::as_str).filter(move |sentence| !details.contains(sentence))
}

/// Whether `lost` counts everything that was missed. Nothing is counted during a gap, or in what a log lacks.
pub fn is_loss_known(summary: &Summary) -> bool {
    summary.gaps.is_empty() && LogFlaw::all_in(summary).next().is_none()
}

/// The reasons, such as "3 traps lost, 2 gaps". Returns `None` for a complete run.
pub fn why_incomplete(summary: &Summary) -> Option<String> {
    if summary.complete {
        return None;
    }
    let mut reasons = Vec::new();
    if summary.lost > 0 {
        reasons.push(plural(summary.lost, "trap") + " lost");
    }
    if summary.changes > 0 {
        reasons.push(plural(summary.changes, "unexplained change"));
    }
    reasons.extend(count_gaps(&summary.gaps));
    reasons.extend(LogFlaw::all_in(summary).map(|flaw| flaw.reason.to_owned()));
    Some(if reasons.is_empty() { "the log does not say why".into() } else { reasons.join(", ") })
}
