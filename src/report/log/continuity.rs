//! Checks that a log has every record of its runs, however it was rotated, copied or joined.
//!
//! A run's summary repeats the time of its `start` record, and counts the run's records and hits.
//! Comparing those with what was read finds any piece that is missing or doubled inside a run.
//! Whole runs can only be missed between two files, and the caller tells of that from their names.
//!
//! A summary of tripline 0.1.0 has no such counts. There the `hit` records are compared with each
//! watch's total. A watch without any is taken to be from `--summary`, `--count` or `silent`. One
//! with too few counts as a missing piece, though `--last` leaves the same.

use super::Line;
use crate::model::plural;
use crate::report::coverage::LogFlaw;
use rustc_hash::FxHashMap;

/// The records that come only between a run's `start` and its summary.
const INSIDE_A_RUN: [&str; 7] = ["hit", "change", "lost", "armed", "pending", "disarmed", "heartbeat"];

#[derive(Clone, Copy, Default)]
pub struct RecordCounts {
    pub all: u64,
    pub hits: u64,
}

impl RecordCounts {
    pub fn count(&mut self, is_hit: bool) {
        self.all += 1;
        self.hits += u64::from(is_hit);
    }
}

/// What has been read of a run whose summary has not come yet.
#[derive(Default)]
struct OpenRun {
    start_time: Option<String>,
    records: RecordCounts,
    hits_by_watch: FxHashMap<u32, u64>,
    /// A file that should have come during this run.
    absent_file: Option<String>,
}

#[derive(Default)]
pub struct Continuity {
    run: Option<OpenRun>,
    /// Each flaw that was found, with a sentence on how it shows.
    flaws: Vec<(LogFlaw, String)>,
}

impl Continuity {
    /// Takes the next record. Returns true if it is the first of a run whose `start` is not there.
    pub fn take(&mut self, line: &Line) -> bool {
        let kind = &*line.kind;
        if kind == "start" {
            self.abandon_run();
            self.run =
                Some(OpenRun { start_time: line.time.as_deref().map(str::to_owned), ..OpenRun::default() });
        }
        let is_headless = self.run.is_none() && (kind == "summary" || INSIDE_A_RUN.contains(&kind));
        // A summary alone is what `report --json` writes, and its counts tell if there should be more.
        if is_headless {
            self.run = Some(OpenRun::default());
            if kind != "summary" {
                self.missing("the log has records of a run whose start is not in it".into());
            }
        }
        if kind == "summary" {
            let run = self.run.take().unwrap_or_default();
            self.compare(&run, line);
        } else if let Some(run) = &mut self.run {
            run.records.count(kind == "hit");
            if kind == "hit" {
                *run.hits_by_watch.entry(line.watch.unwrap_or(0)).or_default() += 1;
            }
        }
        is_headless
    }

    /// Notes that the file `name` should have come next.
    pub fn skip_file(&mut self, name: String) {
        match &mut self.run {
            // The summary may yet show that the file held nothing.
            Some(run) => run.absent_file = Some(name),
            None => self.missing_file(&name),
        }
    }

    /// A run that is still open has no summary, which the caller reports.
    pub fn finish(mut self) -> Vec<(LogFlaw, String)> {
        self.abandon_run();
        self.flaws
    }

    fn abandon_run(&mut self) {
        if let Some(name) = self.run.take().and_then(|run| run.absent_file) {
            self.missing_file(&name);
        }
    }

    fn compare(&mut self, run: &OpenRun, summary: &Line) {
        let known = self.flaws.len();
        match summary.records {
            Some(_) if run.start_time != summary.start_time => {
                self.missing("the log has the summary of a run whose start is not in it".into());
            }
            Some(_) if run.records.hits != summary.hit_records => {
                self.compare_count(run.records.hits, summary.hit_records, "hit");
            }
            // More than were written is no flaw, because the target's own output may look like records.
            Some(written) => self.compare_count(run.records.all.min(written), written, "record"),
            None => {
                for watch in &summary.watches {
                    if let Some(&read) = run.hits_by_watch.get(&watch.watch.unwrap_or(0)) {
                        self.compare_count(read, watch.hits, "hit");
                    }
                }
            }
        }
        let is_proven_whole = summary.records.is_some() && self.flaws.len() == known;
        if !is_proven_whole && let Some(name) = &run.absent_file {
            self.missing_file(name);
        }
    }

    fn compare_count(&mut self, read: u64, expected: u64, noun: &str) {
        if read != expected {
            let flaw = if read < expected { LogFlaw::PIECE_MISSING } else { LogFlaw::PIECE_REPEATED };
            self.flaws
                .push((flaw, format!("a summary counts {}, and the log has {read}", plural(expected, noun))));
        }
    }

    fn missing_file(&mut self, name: &str) {
        self.missing(format!("{name} is not among the files that were given"));
    }

    fn missing(&mut self, sentence: String) {
        self.flaws.push((LogFlaw::PIECE_MISSING, sentence));
    }
}
