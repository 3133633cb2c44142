//! What a report keeps of one watch: its totals, its timeline, and the events worth a row.

use super::line::Line;
use super::offsets::Offsets;
use super::reading::readings;
use super::timeline::{Column, Timeline};
use crate::model::{Gap, MAX_WHOLE_BYTES, SiteCounts, Stack, WatchSummary, plural};
use rustc_hash::FxHashSet;
use serde_json::value::RawValue;
use std::collections::VecDeque;
use std::sync::Arc;

/// How many of a watch's first events are kept, and how many of its last.
const AT_EACH_END: u64 = 50;
const MAX_NOTABLE: usize = 250;
const MAX_VALUE_CHARS: usize = 200;

pub enum Happening {
    Hit {
        thread: String,
        stack: Arc<Stack>,
        note: Option<String>,
    },
    Change,
    /// A sentence on the watch itself.
    Remark(String),
}

pub struct Moment {
    /// Its position among all of the watch's events, from 0.
    pub ordinal: u64,
    pub time_ns: Option<u64>,
    /// Empty unless the values are those of a part.
    pub part: String,
    pub old: String,
    pub new: String,
    pub what: Happening,
}

#[derive(Default)]
pub struct History {
    pub totals: WatchSummary,
    /// Kept here too, since in joined logs a watch's number may stand for several.
    pub gaps: Vec<Gap>,
    /// The place's type and size.
    pub description: String,
    pub timeline: Timeline,
    /// Its length is 0 unless the values are those of parts.
    pub offsets: Offsets,
    /// The hits that the log has one by one.
    pub logged_hits: u64,
    sites: SiteCounts,
    seen_accessors: FxHashSet<Option<u64>>,
    /// The first events, each accessor's first hit, and whatever is no hit.
    notable: Vec<Moment>,
    last: VecDeque<Moment>,
    events: u64,
}

fn shown(value: Option<&RawValue>) -> String {
    let text = value.map_or("?", RawValue::get);
    text.char_indices().nth(MAX_VALUE_CHARS).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

impl History {
    pub fn take_armed(&mut self, line: &Line) {
        if self.description.is_empty() {
            let ty = line.type_name.as_ref().map(|name| format!("{name}, ")).unwrap_or_default();
            self.description =
                if line.access == "x" { "execution".into() } else { ty + &plural(line.len, "byte") };
            // A log from before there were parts has no count of places.
            if line.places > 1 || line.places == 1 && line.len > MAX_WHOLE_BYTES {
                self.offsets.len = line.len;
            }
        }
    }

    pub fn take_hit(&mut self, line: &Line, time_ns: u64, stack: &Arc<Stack>) {
        self.logged_hits += 1;
        self.totals.hits = self.totals.hits.saturating_add(1);
        if !self.sites.count(stack, line.tid as i32, line.delta()) {
            self.totals.other_sites = self.totals.other_sites.saturating_add(1);
        }
        self.plot(line, time_ns, Column { hits: 1, ..Column::default() }, Some(stack));
        let is_new = self.notable.len() < MAX_NOTABLE
            && self.seen_accessors.insert(stack.frames.first().map(|frame| frame.addr));
        let thread = format!("{} {}", line.tid, line.comm);
        self.remember(line, Happening::Hit { thread, stack: stack.clone(), note: line.note.clone() }, is_new);
    }

    pub fn take_change(&mut self, line: &Line, time_ns: u64) {
        self.plot(line, time_ns, Column { changes: 1, ..Column::default() }, None);
        self.remember(line, Happening::Change, true);
    }

    /// The values of different parts make no one line, so those are drawn by offset.
    fn plot(&mut self, line: &Line, time_ns: u64, column: Column, stack: Option<&Stack>) {
        let has_parts = self.offsets.len > 0;
        self.timeline.plot(time_ns, column, readings(line.new.filter(|_| !has_parts)));
        if let Some(written) = has_parts.then(|| line.written()).flatten() {
            self.offsets.plot(stack.map(|stack| stack.writer(line.addr())).as_deref(), written, 1);
        }
    }

    pub fn take_loss(&mut self, line: &Line, time_ns: u64) {
        self.totals.lost = self.totals.lost.saturating_add(line.count);
        self.timeline.plot(time_ns, Column { lost: line.count, ..Column::default() }, readings(None));
        self.remember(line, Happening::Remark(format!("{} lost", plural(line.count, "trap"))), true);
    }

    /// For a `pending` or `disarmed` record.
    pub fn take_state(&mut self, line: &Line) {
        self.remember(line, Happening::Remark(format!("{}: {}", line.kind, line.reason)), true);
    }

    /// A summary also knows of hits that `--summary` kept out of the log.
    pub fn take_totals(&mut self, totals: WatchSummary, gaps: Vec<Gap>) {
        self.gaps = gaps;
        // Past its limit a summary lacks some parts, which the hits themselves have.
        if totals.other_parts == 0 && !totals.parts.is_empty() || self.logged_hits < totals.hits {
            self.offsets.restart_with(&totals.parts);
        }
        self.totals = totals;
        self.sites = SiteCounts::default();
    }

    /// A heartbeat has counts and no stacks. They stand if the log ends without a summary.
    pub fn take_counts(&mut self, line: &Line) {
        let totals = &mut self.totals;
        (totals.hits, totals.lost) = (totals.hits.max(line.hits), totals.lost.max(line.lost));
        totals.filtered = line.filtered;
    }

    pub fn finish(&mut self) {
        self.totals.sites.extend(self.sites.busiest_first());
    }

    /// The events that were kept, in order.
    pub fn moments(&self) -> Vec<&Moment> {
        let mut moments: Vec<&Moment> = self.notable.iter().chain(&self.last).collect();
        moments.sort_by_key(|moment| moment.ordinal);
        moments
    }

    fn remember(&mut self, line: &Line, what: Happening, is_notable: bool) {
        let (old, new) = (shown(line.old), shown(line.new));
        let part = if self.offsets.len > 0 { line.part.to_string() } else { String::new() };
        let moment = Moment { ordinal: self.events, time_ns: line.time_ns, part, old, new, what };
        self.events += 1;
        if moment.ordinal < AT_EACH_END || is_notable && self.notable.len() < MAX_NOTABLE {
            self.notable.push(moment);
        } else {
            self.last.push_back(moment);
        }
        self.last.pop_front_if(|oldest| oldest.ordinal + AT_EACH_END < self.events);
    }
}
