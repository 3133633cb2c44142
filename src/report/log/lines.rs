//! Splits the files of a log into records, and keeps count of the lines that hold none.
//!
//! A log that was written to standard error has the target's own output in it, so such lines are
//! skipped. Input that is no log at all may never end, and is refused at one of the limits below.

use crate::model::{Error, Result};
use crate::report::format::LogRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};

const BUFFER_BYTES: usize = 1 << 20;
/// Input with no record in this many bytes is no log: a run writes `start` before its target prints anything.
const MAX_BYTES_BEFORE_RECORD: u64 = 16 << 20;
const MAX_LINE_BYTES: u64 = 256 << 20;
/// A summary may be longer than any other line, because it holds all the stacks of its run.
const MAX_SUMMARY_BYTES: u64 = 4 << 30;

/// What is known of the lines that held no record.
#[derive(Default)]
pub struct Damage {
    pub skipped: u64,
    /// The number of the first such line, from 1.
    pub first_skipped: Option<u64>,
    /// A sentence on the first line that looks like a record and cannot be parsed.
    pub broken_record: Option<String>,
    /// Whether a file ends in the middle of a line that is no whole record.
    pub is_cut: bool,
}

/// Reads the files of one log in turn. Lines are numbered across all of them.
pub struct LineReader<'a> {
    /// The log's name in errors.
    name: &'a str,
    lines_read: u64,
    bytes_skipped: u64,
    has_records: bool,
    damage: Damage,
}

fn text_of(line: &[u8]) -> Cow<'_, str> {
    let line = line.trim_ascii();
    // The strict check is many times quicker than the lossy one.
    str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::Borrowed)
}

/// Finds the record in a line, if it has one.
fn record_in(text: &str) -> Option<LogRecord<'_>> {
    // Most lines of the target's own output are turned away here, before the costly making of an error.
    if !text.ends_with('}') {
        return None;
    }
    // On standard error, an unfinished line of the target's own may come before a record.
    LogRecord::parse(text).unwrap_or_else(|_| LogRecord::parse(&text[text.find("{\"type\":")?..]).ok()?)
}

/// Reads up to `limit` more bytes of a line. Returns false if the line goes on after them.
fn read_more(input: &mut impl BufRead, limit: u64, line: &mut Vec<u8>) -> io::Result<bool> {
    let len = input.take(limit).read_until(b'\n', line)?;
    Ok((len as u64) < limit || line.ends_with(b"\n"))
}

impl<'a> LineReader<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, lines_read: 0, bytes_skipped: 0, has_records: false, damage: Damage::default() }
    }

    /// Reads one file to its end, and calls `take` with each record.
    pub fn read(&mut self, file: impl Read, mut take: impl FnMut(&LogRecord) -> Result<()>) -> Result<()> {
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let (mut input, mut bytes) = (BufReader::with_capacity(BUFFER_BYTES, decoded), Vec::new());
        while self.next_line(&mut input, &mut bytes)? {
            let text = text_of(&bytes);
            if let Some(record) = record_in(&text) {
                self.has_records = true;
                take(&record)?;
                continue;
            }
            self.bytes_skipped += bytes.len() as u64;
            if !self.has_records && self.bytes_skipped >= MAX_BYTES_BEFORE_RECORD {
                return Err(self.no_records(" in its first 16 MiB"));
            }
            if !text.is_empty() {
                self.skip(&text, bytes.ends_with(b"\n"));
            }
        }
        Ok(())
    }

    /// Returns what was wrong with the lines, or an error if none of them held a record.
    pub fn finish(self) -> Result<Damage> {
        if self.has_records { Ok(self.damage) } else { Err(self.no_records("")) }
    }

    /// Replaces `line` with the next one. Returns false at the end of the file.
    fn next_line(&mut self, input: &mut impl BufRead, line: &mut Vec<u8>) -> Result<bool> {
        line.clear();
        self.lines_read += 1;
        let (name, number) = (self.name, self.lines_read);
        let unreadable = |why: &dyn std::fmt::Display| {
            Error::new(format!("cannot read {name}: {why}")).with_hint("give a log made with --json")
        };
        if !read_more(input, MAX_BYTES_BEFORE_RECORD, line).map_err(|error| unreadable(&error))? {
            let limit = if line.starts_with(b"{\"type\":\"summary\"") {
                MAX_SUMMARY_BYTES
            } else if self.has_records || line.starts_with(b"{\"type\":") {
                MAX_LINE_BYTES
            } else {
                return Err(self.no_records(" in its first 16 MiB"));
            };
            if !read_more(input, limit - MAX_BYTES_BEFORE_RECORD, line).map_err(|error| unreadable(&error))? {
                return Err(unreadable(&format!("line {number} is longer than {} MiB", limit >> 20)));
            }
        }
        self.lines_read -= u64::from(line.is_empty());
        Ok(!line.is_empty())
    }

    /// Notes a line that is not empty and holds no record.
    fn skip(&mut self, text: &str, has_line_end: bool) {
        if !has_line_end && self.has_records {
            self.damage.is_cut = true;
            return;
        }
        // The target's own output is no loss, but a damaged record is.
        if self.damage.broken_record.is_none() && text.contains("\"type\"") {
            let why = LogRecord::parse(text).err().map_or("it has no type".into(), |error| error.to_string());
            let why = why.replace(" at line 1 column ", " at column ");
            self.damage.broken_record = Some(format!("line {} is damaged: {why}", self.lines_read));
        }
        self.damage.skipped += 1;
        self.damage.first_skipped.get_or_insert(self.lines_read);
    }

    /// The error for input that is no log. `how_far` says how much of it was searched, if not all.
    fn no_records(&self, how_far: &str) -> Error {
        let why = self.damage.broken_record.as_ref().map(|why| format!("; {why}")).unwrap_or_default();
        Error::new(format!("{} holds no tripline records{how_far}{why}", self.name)).with_hint(
            "make a log with `tripline watch --json -o LOG ...`; it must have one record on each line, \
             be UTF-8 or have a byte-order mark, and be plain or named .gz",
        )
    }
}
