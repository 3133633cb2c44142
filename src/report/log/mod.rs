//! Reads a saved JSON log, line by line, into totals and a bounded history of each watch.

mod continuity;
mod history;
mod line;
mod lines;
mod offsets;
mod reading;
mod runs;
mod timeline;

pub use continuity::RecordCounts;
pub use history::{Happening, History, Moment};
pub use line::Line;
pub use offsets::{BUCKETS, Offsets, Row};
pub use reading::{Reading, readings};
pub use timeline::{Extent, Scale, Series, Timeline};

use super::coverage::LogFlaw;
use super::json::SCHEMA;
use crate::model::{Error, Gap, Record, Result, Site, Stack, Summary, WatchSummary, plural};
use continuity::Continuity;
use line::LoggedStacks;
use lines::Lines;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

const MAX_REMARKS: usize = 100;
const MAX_CHAIN_RECORDS: usize = 10_000;

/// One of the files that a log was rotated into.
pub enum Piece<'a> {
    /// The file's bytes, unpacked.
    Present(Box<dyn Read + 'a>),
    /// The name of a file that the numbers of the others call for.
    Absent(String),
}

#[derive(Default)]
pub struct Log {
    /// By run and watch, since logs may have been joined.
    pub histories: BTreeMap<(u32, u32), History>,
    pub summary: Summary,
    /// What went wrong in the run, and what is wrong with the log.
    pub warnings: Vec<Error>,
    /// What `why` has said, up to its last verdict or its last link.
    pub chains: Vec<Record>,
    /// The last value that was shown, which a chain may go on to explain.
    value: Option<Record>,
    stacks: LoggedStacks,
    continuity: Continuity,
    /// The sentences of `summary.blind_spots`.
    blind_spots: FxHashSet<String>,
    runs: u32,
    finished_runs: u32,
    /// Of this run alone.
    lost: u64,
    changes: u64,
    time_ns: u64,
    /// By its last heartbeat, until its summary comes.
    gaps_so_far: Vec<Gap>,
}

impl Log {
    /// Reads `pieces` as one log, the oldest first. `visit` sees each record as it passes, with its
    /// time and its stack.
    pub fn read(
        pieces: Vec<Piece>,
        name: &str,
        mut visit: impl FnMut(&Line, u64, &Stack) -> Result<()>,
    ) -> Result<Self> {
        let mut log = Self { summary: Summary { complete: true, ..Summary::default() }, ..Self::default() };
        let mut lines = Lines::new(name);
        for piece in pieces {
            match piece {
                Piece::Absent(file) => log.continuity.skip_file(file),
                Piece::Present(input) => lines.read(input, |line| {
                    let stack = log.stacks.of(line);
                    log.take(line, &stack);
                    visit(line, log.time_ns, &stack)
                })?,
            }
        }
        log.admit(&lines.finish()?, name);
        log.total();
        Ok(log)
    }

    /// Whether there were hits that the log has only as counts.
    pub fn lacks_single_hits(&self) -> bool {
        self.histories.values().any(|history| history.logged_hits == 0 && history.totals.hits > 0)
    }

    fn admit(&mut self, damage: &lines::Damage, name: &str) {
        if let Some(first) = damage.first_skipped {
            let lines = plural(damage.skipped, "line");
            self.warnings.push(Error::new(format!(
                "skipped {lines} of {name} without a record; the first is line {first}"
            )));
        }
        if let Some(why) = &damage.broken_record {
            self.warnings.push(Error::new(format!("in {name}, {why}")));
            self.admit_flaw(&LogFlaw::DAMAGED);
        }
        for (flaw, sentence) in std::mem::take(&mut self.continuity).finish() {
            self.remark(sentence);
            self.admit_flaw(&flaw);
        }
        if damage.is_cut || self.finished_runs < self.runs.max(1) {
            let how =
                if damage.is_cut { "is cut off in the middle of a line" } else { "ends without a summary" };
            self.warnings.push(Error::new(format!("{name} {how}, and was read up to there")));
            self.admit_flaw(&LogFlaw::CUT_OFF);
        }
    }

    fn admit_flaw(&mut self, flaw: &LogFlaw) {
        self.summary.complete = false;
        self.add_blind_spot(flaw.blind_spot);
    }

    fn add_blind_spot(&mut self, sentence: &str) {
        if self.blind_spots.insert(sentence.into()) {
            self.summary.blind_spots.push(sentence.into());
        }
    }

    fn remark(&mut self, message: String) {
        if self.warnings.len() < MAX_REMARKS && self.warnings.iter().all(|known| known.message() != message) {
            self.warnings.push(Error::new(message));
        }
    }

    fn history(&mut self, line: &Line) -> &mut History {
        let watch = line.watch.unwrap_or(0);
        let history = self.histories.entry((self.runs.max(1), watch)).or_default();
        if history.totals.spec.is_empty() {
            (history.totals.watch, history.totals.spec) = (watch, line.spec.to_string());
        }
        history
    }

    fn take(&mut self, line: &Line, stack: &Arc<Stack>) {
        // A log that was rotated, or has lost a piece, goes on in the middle of a run.
        if self.continuity.take(line) {
            self.take_start(0);
        }
        self.time_ns = line.time_ns.unwrap_or(self.time_ns);
        let time_ns = self.time_ns;
        match &*line.kind {
            "value" => self.value = line.part_of_chain(stack),
            "crash" | "origin" | "verdict" if let Some(record) = line.part_of_chain(stack) => {
                self.take_chain(record)
            }
            "start" => self.take_start(line.schema),
            "armed" => self.history(line).take_armed(line),
            "pending" | "disarmed" => self.history(line).take_state(line),
            "hit" => self.history(line).take_hit(line, time_ns, stack),
            "change" => {
                (self.changes, self.summary.complete) = (self.changes.saturating_add(1), false);
                self.history(line).take_change(line, time_ns);
            }
            "lost" => {
                (self.lost, self.summary.complete) = (self.lost.saturating_add(line.count), false);
                if line.watch.is_some() {
                    self.history(line).take_loss(line, time_ns);
                }
            }
            "warning" => self.remark(format!("the run warned: {}", line.message)),
            "error" => self.remark(format!("the run had an error: {}", line.message)),
            "crash" => {
                let at =
                    stack.frames.first().map(|frame| format!(" in {} {}", frame.name(), frame.location()));
                self.remark(format!(
                    "the program died of {}{}",
                    line.signal,
                    at.unwrap_or_default().trim_end()
                ));
            }
            "heartbeat" => {
                (self.lost, self.changes) = (self.lost.max(line.lost), self.changes.max(line.changes));
                self.gaps_so_far = line.gaps();
                line.watches.iter().for_each(|watch| self.history(watch).take_counts(watch));
            }
            "summary" => self.take_summary(line),
            _ => {}
        }
    }

    fn take_chain(&mut self, record: Record) {
        self.finished_runs += u32::from(matches!(record, Record::Verdict(_)));
        match self.chains.len() {
            ..MAX_CHAIN_RECORDS => self.chains.extend(self.value.take().into_iter().chain([record])),
            _ => self.remark(format!("only the first {MAX_CHAIN_RECORDS} records of `why` are shown")),
        }
    }

    /// Whether all of it is from `why`, which has no totals.
    pub fn has_only_chains(&self) -> bool {
        self.histories.is_empty() && !self.chains.is_empty()
    }

    fn take_start(&mut self, schema: u64) {
        self.end_run();
        (self.runs, self.time_ns, self.value) = (self.runs + 1, 0, None);
        if schema > SCHEMA {
            self.remark(format!(
                "the log has schema {schema}, newer than this tripline; what it adds is ignored"
            ));
        }
    }

    fn take_summary(&mut self, summary: &Line) {
        self.finished_runs += 1;
        // The shares of several runs cannot be added up.
        self.summary.overhead = if self.finished_runs == 1 { summary.overhead } else { None };
        self.lost = self.lost.max(summary.lost);
        self.changes = self.changes.max(summary.changes);
        let gaps = summary.gaps();
        self.summary.complete &= summary.complete && gaps.is_empty();
        let mut gaps_by_watch = BTreeMap::<_, Vec<Gap>>::new();
        for gap in &gaps {
            gaps_by_watch.entry(gap.watch).or_default().push(gap.clone());
        }
        let threads = summary.thread_count();
        self.gaps_so_far.clear();
        self.summary.threads = threads.into_iter().chain(self.summary.threads).reduce(u64::saturating_add);
        for sentence in &summary.blind_spots {
            self.add_blind_spot(sentence);
        }
        for line in &summary.watches {
            let &Line { hits, filtered, lost, other_sites, other_parts, .. } = line;
            let sites = line
                .sites
                .iter()
                .map(|site| Site {
                    count: site.count,
                    stack: self.stacks.of(site),
                    threads: site.thread_count(),
                    delta: site.delta(),
                })
                .collect();
            let (watch, spec) = (line.watch.unwrap_or(0), line.spec.to_string());
            let dismissed = line.dismissed.clone().into_iter().collect();
            let parts = line.parts();
            let totals = WatchSummary {
                watch,
                spec,
                hits,
                filtered,
                lost,
                dismissed,
                sites,
                other_sites,
                parts,
                other_parts,
                is_silent: false,
            };
            self.history(line).take_totals(totals, gaps_by_watch.remove(&Some(watch)).unwrap_or_default());
        }
        self.summary.gaps.extend(gaps);
    }

    fn end_run(&mut self) {
        self.summary.gaps.append(&mut self.gaps_so_far);
        self.summary.lost = self.summary.lost.saturating_add(std::mem::take(&mut self.lost));
        self.summary.changes = self.summary.changes.saturating_add(std::mem::take(&mut self.changes));
    }

    fn total(&mut self) {
        self.end_run();
        let mut sums = runs::Sums::default();
        for history in self.histories.values_mut() {
            history.finish();
            self.summary.hits = self.summary.hits.saturating_add(history.totals.hits);
            sums.add(&history.totals);
        }
        self.summary.watches = sums.into_watches();
        self.summary.counted_only =
            self.summary.hits > 0 && self.summary.watches.iter().all(|watch| watch.sites.is_empty());
    }
}
