//! Reads a saved JSON log, line by line, into totals and a bounded history of each watch.

use super::json::SCHEMA;
use crate::model::{Error, Frame, Result, Site, Stack, Summary, WatchSummary, plural};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, Read};
use std::sync::Arc;

const MAX_LINE_BYTES: u64 = 256 << 20;
const MAX_STACKS: usize = 50_000;
const MAX_COLUMNS: usize = 600;
/// How many of a watch's first events are kept, and how many of its last.
const KEPT_EVENTS: usize = 50;

/// The fields of every record type that a report needs. All others are ignored.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Line<'a> {
    #[serde(rename = "type", borrow)]
    pub kind: Cow<'a, str>,
    pub watch: Option<u32>,
    #[serde(borrow)]
    pub spec: Cow<'a, str>,
    pub time_ns: Option<u64>,
    pub pid: Option<i64>,
    pub tid: i64,
    #[serde(borrow)]
    pub comm: Cow<'a, str>,
    #[serde(borrow)]
    pub old: Option<&'a RawValue>,
    #[serde(borrow)]
    pub new: Option<&'a RawValue>,
    #[serde(borrow)]
    stack: Option<&'a RawValue>,
    schema: u64,
    count: u64,
    hits: u64,
    filtered: u64,
    lost: u64,
    other_sites: u64,
    /// A count in a summary, and a list in the answer to `threads`.
    #[serde(borrow)]
    threads: Option<&'a RawValue>,
    complete: bool,
    blind_spots: Vec<String>,
    /// In a summary, its watches; and in each of those, its sites.
    #[serde(borrow)]
    watches: Vec<Line<'a>>,
    #[serde(borrow)]
    sites: Vec<Line<'a>>,
}

impl Line<'_> {
    pub fn new_number(&self) -> Option<f64> {
        match self.new?.get() {
            "true" => Some(1.0),
            "false" => Some(0.0),
            text => text.parse().ok().filter(|number: &f64| number.is_finite()),
        }
    }
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct LoggedFrame {
    function: Option<String>,
    file: Option<String>,
    line: Option<u32>,
    module: Option<String>,
    addr: String,
    inlined: bool,
    offset: Option<String>,
}

/// What happened to a watch during one stretch of time.
#[derive(Clone, Copy, Default)]
pub struct Column {
    pub hits: u64,
    /// The least, the greatest and the last number written.
    pub values: Option<(f64, f64, f64)>,
    pub lost: u64,
    pub changes: u64,
}

impl Column {
    fn then(self, later: Self) -> Self {
        let both = self.values.zip(later.values).map(|(a, b)| (a.0.min(b.0), a.1.max(b.1), b.2));
        let values = both.or(later.values).or(self.values);
        Self {
            hits: self.hits + later.hits,
            values,
            lost: self.lost.saturating_add(later.lost),
            changes: self.changes + later.changes,
        }
    }
}

pub struct Moment {
    pub time_ns: u64,
    pub thread: String,
    pub old: String,
    pub new: String,
    /// `None` for a change that no hit explains.
    pub stack: Option<Arc<Stack>>,
}

#[derive(Default)]
pub struct History {
    pub totals: WatchSummary,
    counts: FxHashMap<u64, Site>,
    pub start_ns: u64,
    /// Doubles whenever the columns would become too many.
    pub column_ns: u64,
    pub columns: Vec<Column>,
    pub first: Vec<Moment>,
    pub last: VecDeque<Moment>,
    pub omitted: u64,
}

impl History {
    fn plot(&mut self, time_ns: u64, news: Column) {
        if self.columns.is_empty() {
            (self.start_ns, self.column_ns) = (time_ns, 1);
        }
        let offset = time_ns.saturating_sub(self.start_ns);
        while offset / self.column_ns >= MAX_COLUMNS as u64 {
            self.columns = self
                .columns
                .chunks(2)
                .map(|pair| pair.iter().copied().fold(Column::default(), Column::then))
                .collect();
            self.column_ns *= 2;
        }
        let index = (offset / self.column_ns) as usize;
        self.columns.resize(self.columns.len().max(index + 1), Column::default());
        self.columns[index] = self.columns[index].then(news);
    }

    fn remember(&mut self, line: &Line, stack: Option<Arc<Stack>>) {
        let text = |value: Option<&RawValue>| {
            value.map_or("?".into(), |value| value.get().chars().take(200).collect())
        };
        let thread = if stack.is_some() { format!("{} {}", line.tid, line.comm) } else { String::new() };
        let moment = Moment {
            time_ns: line.time_ns.unwrap_or(0),
            thread,
            old: text(line.old),
            new: text(line.new),
            stack,
        };
        if self.first.len() < KEPT_EVENTS {
            return self.first.push(moment);
        }
        self.last.push_back(moment);
        self.omitted += u64::from(self.last.len() > KEPT_EVENTS && self.last.pop_front().is_some());
    }
}

#[derive(Default)]
pub struct Log {
    /// By run and watch, since logs may have been joined.
    pub histories: BTreeMap<(u32, u32), History>,
    pub summary: Summary,
    pub warnings: Vec<Error>,
    stacks: FxHashMap<String, Arc<Stack>>,
    runs: u32,
    finished_runs: u32,
    time_ns: u64,
}

impl Log {
    /// `on_hit` sees each hit as it passes.
    pub fn read(mut input: impl BufRead, name: &str, mut on_hit: impl FnMut(&Line, &Stack)) -> Result<Self> {
        let mut log = Self { summary: Summary { complete: true, ..Summary::default() }, ..Self::default() };
        let (mut bytes, mut records, mut skipped, mut is_cut) = (Vec::new(), 0, (0, None), false);
        for number in 1u64.. {
            bytes.clear();
            let len = input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes);
            if len.map_err(|error| {
                Error::new(format!("cannot read {name}: {error}")).with_hint("give a log file")
            })? == 0
            {
                break;
            }
            let text =
                String::from_utf8_lossy(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).trim_ascii());
            // On standard error, the target's own unfinished line may come before a record.
            let parsed = serde_json::from_str::<Line>(&text)
                .ok()
                .or_else(|| serde_json::from_str(&text[text.find("{\"type\":")?..]).ok());
            match parsed.filter(|line| !line.kind.is_empty()) {
                Some(line) => {
                    records += 1;
                    log.take(&line, &mut on_hit);
                }
                None if text.is_empty() => {}
                None if !bytes.ends_with(b"\n") => is_cut = true,
                None => {
                    // The target's own output is no loss, but a damaged record is.
                    log.summary.complete &= !text.contains("\"type\"");
                    skipped = (skipped.0 + 1, skipped.1.or(Some(number)));
                }
            }
        }
        if records == 0 {
            return Err(Error::new(format!("{name} holds no tripline records")).with_hint(
                "make a log with `tripline watch --json -o LOG ...`; it must be UTF-8 and not compressed",
            ));
        }
        if let (count, Some(first)) = skipped {
            log.warnings.push(Error::new(format!(
                "skipped {} of {name} without a record; the first is line {first}",
                plural(count, "line")
            )));
        }
        if is_cut || log.finished_runs < log.runs.max(1) {
            let how = if is_cut { "is cut off in the middle of a line" } else { "ends without a summary" };
            log.warnings.push(Error::new(format!("{name} {how}, and was read up to there")));
            log.summary.complete = false;
            log.summary
                .blind_spots
                .push("The log is incomplete, so later hits and losses are not counted.".into());
        }
        log.total();
        Ok(log)
    }

    fn stack(&mut self, raw: Option<&RawValue>) -> Option<Arc<Stack>> {
        let text = raw.map_or("[]", RawValue::get);
        if !self.stacks.contains_key(text) && self.stacks.len() < MAX_STACKS {
            let number = |hex: String| u64::from_str_radix(hex.trim_start_matches("0x"), 16).ok();
            let frame = |LoggedFrame { function, file, line, module, addr, inlined, offset }| Frame {
                function,
                file,
                line,
                module,
                addr: number(addr).unwrap_or(0),
                inlined,
                offset: offset.and_then(number),
            };
            let frames = serde_json::from_str::<Vec<LoggedFrame>>(text)
                .unwrap_or_default()
                .into_iter()
                .map(frame)
                .collect();
            self.stacks.insert(
                text.to_owned(),
                Stack { id: self.stacks.len() as u64, frames, ..Stack::default() }.into(),
            );
        }
        self.stacks.get(text).cloned()
    }

    fn history(&mut self, line: &Line) -> &mut History {
        let watch = line.watch.unwrap_or(0);
        let history = self.histories.entry((self.runs, watch)).or_default();
        if history.totals.spec.is_empty() {
            (history.totals.watch, history.totals.spec) = (watch, line.spec.to_string());
        }
        history
    }

    fn take(&mut self, line: &Line, on_hit: &mut impl FnMut(&Line, &Stack)) {
        self.time_ns = line.time_ns.unwrap_or(self.time_ns);
        let (time_ns, values) = (self.time_ns, line.new_number().map(|number| (number, number, number)));
        match &*line.kind {
            "start" => {
                (self.runs, self.time_ns) = (self.runs + 1, 0);
                let newer = Error::new(format!(
                    "the log has schema {}, newer than this tripline; what it adds is ignored",
                    line.schema
                ));
                self.warnings.extend((line.schema > SCHEMA).then_some(newer));
            }
            "armed" => _ = self.history(line),
            "hit" => {
                let stack = self.stack(line.stack);
                on_hit(line, stack.as_deref().unwrap_or(&Stack::default()));
                let history = self.history(line);
                history.totals.hits = history.totals.hits.saturating_add(1);
                match &stack {
                    Some(stack) => {
                        history
                            .counts
                            .entry(stack.id)
                            .or_insert_with(|| Site { count: 0, stack: stack.clone() })
                            .count += 1
                    }
                    None => history.totals.other_sites = history.totals.other_sites.saturating_add(1),
                }
                history.plot(time_ns, Column { hits: 1, values, ..Column::default() });
                history.remember(line, stack.or_else(|| Some(Arc::default())));
            }
            "change" => {
                (self.summary.changes, self.summary.complete) = (self.summary.changes + 1, false);
                self.history(line).plot(time_ns, Column { changes: 1, values, ..Column::default() });
                self.history(line).remember(line, None);
            }
            "lost" => {
                (self.summary.lost, self.summary.complete) =
                    (self.summary.lost.saturating_add(line.count), false);
                if line.watch.is_some() {
                    let history = self.history(line);
                    history.totals.lost = history.totals.lost.saturating_add(line.count);
                    history.plot(time_ns, Column { lost: line.count, ..Column::default() });
                }
            }
            "summary" => self.take_summary(line),
            _ => {}
        }
    }

    /// A summary also knows of hits that `--summary` kept out of the log.
    fn take_summary(&mut self, summary: &Line) {
        self.finished_runs += 1;
        self.summary.complete &= summary.complete;
        self.summary.lost = self.summary.lost.max(summary.lost);
        self.summary.threads = summary.threads.and_then(|count| count.get().parse().ok());
        self.summary.blind_spots.extend(summary.blind_spots.iter().cloned());
        for watch in &summary.watches {
            let sites = watch
                .sites
                .iter()
                .filter_map(|site| Some(Site { count: site.count, stack: self.stack(site.stack)? }));
            let sites: Vec<Site> = sites.collect();
            let History { totals, counts, .. } = self.history(watch);
            (totals.hits, totals.filtered, totals.lost, totals.other_sites) =
                (watch.hits, watch.filtered, watch.lost, watch.other_sites);
            counts.clear();
            totals.sites = sites;
        }
    }

    fn total(&mut self) {
        for History { totals, counts, .. } in self.histories.values_mut() {
            totals.sites.extend(counts.drain().map(|(_, site)| site));
            totals.sites.sort_by_key(|site| (std::cmp::Reverse(site.count), site.stack.id));
            self.summary.hits = self.summary.hits.saturating_add(totals.hits);
            self.summary.watches.push(totals.clone());
        }
        self.summary.counted_only =
            self.summary.hits > 0 && self.summary.watches.iter().all(|watch| watch.sites.is_empty());
    }
}
