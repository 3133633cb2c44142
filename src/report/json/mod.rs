//! Writes records as JSON Lines, for `--json`.
//!
//! [`JsonWriter`] converts each record of the model to a [`LogRecord`], serializes that, and escapes
//! invisible characters. It also counts a run's records, so that the summary can say what the log should
//! hold. The caller owns the output buffer, and decides when to write it out.

mod convert;
mod escape;

pub(super) use escape::Escaping;

use super::format::{FrameTexts, LogRecord, RecordCounts, StackTexts};
use super::wall_time;
use crate::model::{Event, Record, Summary};
use std::io::{self, Write};

/// Formats the records of one command, in the order in which they are given.
#[derive(Default)]
pub struct JsonWriter {
    stacks: StackTexts,
    /// `None` outside a run, as when the summary is that of `tripline report`.
    run: Option<RunSoFar>,
}

/// What has been written of a run. The summary repeats it, so that a reader can tell if a piece is missing.
struct RunSoFar {
    start_time: String,
    records: RecordCounts,
}

impl JsonWriter {
    /// Appends one line to `out`, or nothing for a record that is only meant for a terminal.
    pub fn write(&mut self, record: &Record, out: &mut Vec<u8>) {
        // The results of writing are ignored here, because writing to a vector cannot fail.
        if let Record::Event(Event::Summary(summary)) = record {
            return self.stream_summary(summary, out).unwrap_or_default();
        } else if let Record::Event(Event::Start { time, .. }) = record {
            self.run = Some(RunSoFar { start_time: wall_time(*time), records: RecordCounts::default() });
        }
        let Some(logged) = convert::record(record, &self.stacks) else { return };
        if let Some(run) = &mut self.run {
            run.records.count(&logged);
        }
        let start = out.len();
        let _ = logged.write(out);
        escape::escape_from(start, out);
        out.push(b'\n');
    }

    /// Writes a summary's line piece by piece, and ends the run. With all its stacks, that line can take
    /// hundreds of megabytes, which need never be in memory at once.
    pub fn stream_summary(&mut self, summary: &Summary, out: &mut impl Write) -> io::Result<()> {
        let frames = FrameTexts::default();
        let mut totals = convert::summary(summary, &frames);
        if let Some(RunSoFar { start_time, records }) = self.run.take() {
            (totals.start_time, totals.overhead) = (Some(start_time), Some(summary.overhead));
            (totals.records, totals.hit_records) = (Some(records.all), Some(records.hits));
        }
        serde_json::to_writer(Escaping(&mut *out), &LogRecord::Summary(totals))?;
        out.write_all(b"\n")
    }
}
