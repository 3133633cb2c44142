//! What tripline said of a run, in the terms of the truth: steps, and offsets from the start of the place.

use super::plan::Place;
use super::truth::{SITE_SIZE, Truth};
use crate::support::{Json, address, functions};
use std::fmt;
use std::ops::Range;

/// The values of a hit or a change.
#[derive(Clone, Debug, Default)]
pub struct Values {
    /// Where `old` and `new` start.
    pub offset: usize,
    pub old: Option<Vec<u8>>,
    pub new: Option<Vec<u8>>,
    /// All the bytes that the record stands for, which can be more than it shows.
    pub span: Range<usize>,
}

impl Values {
    fn of(record: &Json, place: &Place) -> Self {
        let bytes = |field: &str| {
            let hex = record[field].as_str()?;
            Some(
                (0..hex.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                    .collect(),
            )
        };
        let offset_of = |field: &str| address(&record[field]).wrapping_sub(address(&record["addr"])) as usize;
        let (old, new): (Option<Vec<u8>>, Option<Vec<u8>>) = (bytes("old_bytes"), bytes("new_bytes"));
        let offset = if place.shows_parts() { offset_of("part_addr") } else { 0 };
        let shown = offset..old.as_ref().or(new.as_ref()).map_or(place.len(), |bytes| offset + bytes.len());
        let span = record["written_len"].as_u64().map_or(shown.clone(), |length| {
            let written = offset_of("written_addr");
            written.min(shown.start)..shown.end.max(written + length as usize)
        });
        Self { offset, old, new, span }
    }

    pub fn shown(&self) -> Range<usize> {
        self.offset..self.offset + self.old.as_ref().or(self.new.as_ref()).map_or(0, Vec::len)
    }

    pub fn old_at(&self, offset: usize) -> Option<u8> {
        self.old.as_ref()?.get(offset.checked_sub(self.offset)?).copied()
    }

    pub fn new_at(&self, offset: usize) -> Option<u8> {
        self.new.as_ref()?.get(offset.checked_sub(self.offset)?).copied()
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let hex = |bytes: &Option<Vec<u8>>| match bytes {
            Some(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
            None => "unknown".to_owned(),
        };
        write!(f, "bytes {:?}, from {} on {} -> {}", self.span, self.offset, hex(&self.old), hex(&self.new))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Hit {
    /// The step that its stack names.
    pub step: Option<usize>,
    pub pid: u64,
    pub tid: u64,
    pub address: u64,
    pub function: String,
    pub is_in_kernel: bool,
    pub is_undecided: bool,
    /// Its note says that a mask may have left the place out.
    pub doubts_mask: bool,
    pub values: Values,
}

#[derive(Clone, Default)]
pub struct Report {
    pub hits: Vec<Hit>,
    /// The hits by which the program has read a step's bytes for its log. Its other reads are not checked.
    pub reads: Vec<Hit>,
    pub changes: Vec<Values>,
    pub lost: u64,
    pub is_complete: bool,
    pub is_traced: bool,
    pub is_sampled: bool,
    /// The backend of each `armed` record.
    pub backends: Vec<String>,
    /// The kind and the detail of each gap.
    pub gaps: Vec<(String, String)>,
    pub blind_spots: Vec<String>,
    /// A warning says that the place was mapped over.
    pub is_mapped_over: bool,
}

fn text(value: &Json) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn step_in(stack: &Json, truth: &Truth) -> Option<usize> {
    let frame = stack.as_array()?.iter().find(|frame| frame["function"] == "call_from_site")?;
    truth.sites.get(&(address(&frame["addr"]) / SITE_SIZE * SITE_SIZE)).copied()
}

impl Report {
    /// `None` if the log has no summary.
    pub fn read(records: &[Json], place: &Place, truth: &Truth) -> Option<Self> {
        let all = |kind: &'static str| records.iter().filter(move |record| record["type"] == kind);
        let summary = all("summary").next()?;
        let hit = |record: &Json| Hit {
            step: step_in(&record["stack"], truth),
            pid: record["pid"].as_u64().unwrap(),
            tid: record["tid"].as_u64().unwrap(),
            address: address(&record["addr"]),
            function: text(&record["stack"][0]["function"]),
            is_in_kernel: record["mode"] == "kernel",
            is_undecided: record["undecided"] == true,
            doubts_mask: text(&record["note"]).contains("mask"),
            values: Values::of(record, place),
        };
        Some(Self {
            hits: all("hit").filter(|record| record["access"] != "r").map(hit).collect(),
            reads: all("hit")
                .filter(|record| functions(record).windows(2).any(|pair| pair == ["append", "run_step"]))
                .map(hit)
                .collect(),
            changes: all("change").map(|record| Values::of(record, place)).collect(),
            lost: summary["lost"].as_u64()?,
            is_complete: summary["complete"] == true,
            is_traced: all("start").next()?["traced"] == true,
            is_sampled: all("start").next()?["method"] == "sample",
            backends: all("armed").map(|armed| text(&armed["backend"])).collect(),
            gaps: summary["gaps"]
                .as_array()?
                .iter()
                .map(|gap| (text(&gap["kind"]), text(&gap["detail"])))
                .collect(),
            blind_spots: summary["blind_spots"].as_array()?.iter().map(text).collect(),
            is_mapped_over: all("warning")
                .any(|warning| text(&warning["message"]).ends_with("was mapped over")),
        })
    }

    pub fn used(&self, backend: &str) -> bool {
        self.backends.iter().any(|used| used == backend)
    }

    pub fn has_gap(&self, kind: &str) -> bool {
        self.gaps.iter().any(|(stated, _)| stated == kind)
    }

    pub fn has_blind_spot(&self, words: &str) -> bool {
        self.blind_spots.iter().any(|sentence| sentence.contains(words))
    }
}
