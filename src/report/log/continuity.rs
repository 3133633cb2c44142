//! Checks that a log has every record of its runs, however it was rotated, copied or joined.
//!
//! A run's summary repeats the time of its `start` record, and counts the run's records and hits.
//! Comparing those with what was read finds any piece that is missing or doubled inside a run.
//! Whole runs can only be missed between two files, and the caller tells of that from their names.
//!
//! A summary of tripline 0.1.0 has no such counts. There the `hit` records are compared with each
//! watch's total. A watch without any is taken to be from `--summary`, `--count` or `silent`. One
//! with too few counts as a missing piece, though `--last` leaves the same.

use crate::model::plural;
use crate::report::coverage::LogFlaw;
use crate::report::format::{LogRecord, RecordCounts, TotalsRecord};
use rustc_hash::FxHashMap;

/// What has been read of a run whose summary has not come yet.
#[derive(Default)]
struct OpenRun {
    start_time: Option<String>,
    records: RecordCounts,
    hits_by_watch: FxHashMap<u32, u64>,
    /// The name of a rotated file that should have come during this run, and was not given.
    absent_file: Option<String>,
}

/// Follows the records of a log, and collects the flaws that their order and counts show.
#[derive(Default)]
pub struct Continuity {
    run: Option<OpenRun>,
    /// Each flaw that was found, with a sentence on how it shows.
    flaws: Vec<(LogFlaw, String)>,
}

impl Continuity {
    /// Takes in the next record. Returns true if it is the first of a run whose `start` is not in the log.
    pub fn add(&mut self, record: &LogRecord) -> bool {
        use LogRecord::{Armed, Change, Disarmed, Heartbeat, Hit, Lost, Pending, Start, Summary};
        // These records come only after a run's `start`.
        let is_event = matches!(record, Hit(_) | Change(_) | Lost(_) | Armed(_) | Pending(_) | Disarmed(_));
        let lacks_start = self.run.is_none() && (is_event || matches!(record, Heartbeat(_) | Summary(_)));
        match record {
            Start(start) => {
                self.abandon_run();
                self.run = Some(OpenRun { start_time: start.time.clone(), ..OpenRun::default() });
            }
            // A summary alone is what `report --json` writes. Its counts tell if there should be more.
            Summary(summary) => {
                let run = self.run.take().unwrap_or_default();
                self.compare(&run, summary);
            }
            _ if lacks_start => {
                self.run = Some(OpenRun::default());
                self.missing("the log has records of a run whose start is not in it".into());
            }
            _ => {}
        }
        if let Some(run) = &mut self.run {
            run.records.count(record);
            if let Hit(hit) = record {
                *run.hits_by_watch.entry(hit.watch.unwrap_or(0)).or_default() += 1;
            }
        }
        lacks_start
    }

    /// Notes that the file `name` should have come next.
    pub fn skip_file(&mut self, name: String) {
        match &mut self.run {
            // The summary may yet show that the file held nothing.
            Some(run) => run.absent_file = Some(name),
            None => self.missing_file(&name),
        }
    }

    /// Returns the flaws. A run that is still open has no summary, which is left to the caller to report.
    pub fn finish(mut self) -> Vec<(LogFlaw, String)> {
        self.abandon_run();
        self.flaws
    }

    /// Closes a run that has no summary, so nothing can show that a file which it lacks was empty.
    fn abandon_run(&mut self) {
        if let Some(name) = self.run.take().and_then(|run| run.absent_file) {
            self.missing_file(&name);
        }
    }

    /// Compares what was read of a run with what its summary says was written.
    fn compare(&mut self, run: &OpenRun, summary: &TotalsRecord) {
        let (known, hits) = (self.flaws.len(), summary.hit_records.unwrap_or(0));
        match summary.records {
            Some(_) if run.start_time != summary.start_time => {
                self.missing("the log has the summary of a run whose start is not in it".into());
            }
            Some(_) if run.records.hits != hits => self.compare_count(run.records.hits, hits, "hit"),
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
            let sentence = format!("a summary counts {}, and the log has {read}", plural(expected, noun));
            self.flaws.push((flaw, sentence));
        }
    }

    fn missing_file(&mut self, name: &str) {
        self.missing(format!("{name} is not among the files that were given"));
    }

    fn missing(&mut self, sentence: String) {
        self.flaws.push((LogFlaw::PIECE_MISSING, sentence));
    }
}
