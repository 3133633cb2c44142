//! The recorder's two outputs: entries for the file, and messages for tripline.
//!
//! Once the log is closed it takes nothing more, so its callers need not ask whether recording is over.

use super::messages::RecorderMessage;
use crate::model::{AddrRange, Tid};
use crate::replay::format::{Entry, PIECE_LEN, RecordedEvent, RecordingWriter};
use crate::replay::memory::{PAGE, ProcessMemory, is_zero};
use crate::sys::signals::ENDING;
use rustc_hash::FxHashSet;
use std::io::{PipeWriter, Write};
use std::time::{Duration, Instant};

/// The longest that an entry waits before it is written.
const FLUSH_PERIOD: Duration = Duration::from_millis(100);
/// No more notes than this are sent, and no more signals told of, so that the recorder never waits for a full pipe.
const MAX_NOTES: usize = 20;

pub struct RecorderLog {
    writer: Option<RecordingWriter>,
    reports: PipeWriter,
    notes: FxHashSet<String>,
    signals_told: usize,
    start: Instant,
    last_flush: Instant,
}

impl RecorderLog {
    pub fn new(writer: RecordingWriter, reports: PipeWriter) -> Self {
        let now = Instant::now();
        Self {
            writer: Some(writer),
            reports,
            notes: FxHashSet::default(),
            signals_told: 0,
            start: now,
            last_flush: now,
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// The writer, for the blocks that are no entries. `None` once the log is closed.
    pub fn writer(&mut self) -> Option<&mut RecordingWriter> {
        self.writer.as_mut()
    }

    pub fn push(&mut self, tid: Tid, event: RecordedEvent) {
        if let RecordedEvent::Signal { signal, .. } = event
            && self.signals_told < MAX_NOTES
            && ENDING.iter().any(|&ending| ending as i32 == signal)
        {
            self.signals_told += 1;
            self.send(&RecorderMessage::Signalled(signal));
        }
        if let Some(writer) = &mut self.writer {
            writer.entry(&Entry { tid: tid.0, time_us: self.start.elapsed().as_micros() as u64, event });
        }
    }

    /// Records what `range` holds now, as far as it is mapped.
    pub fn memory(&mut self, tid: Tid, memory: &ProcessMemory, range: AddrRange, is_certain: bool) {
        for done in (0..range.len).step_by(PIECE_LEN) {
            let (addr, len) =
                (range.addr.wrapping_add(done), (range.len - done).min(PIECE_LEN as u64) as usize);
            let bytes = memory.bytes(addr, len);
            let is_last = bytes.len() < len;
            if !bytes.is_empty() {
                self.push(tid, RecordedEvent::Write { addr, bytes: bytes.into(), is_certain });
            }
            if is_last {
                break;
            }
        }
    }

    /// Records the pages of a new mapping that are not all zeros.
    pub fn fresh_memory(&mut self, tid: Tid, memory: &ProcessMemory, pages: AddrRange) {
        for addr in (0..pages.len).step_by(*PAGE as usize).map(|offset| pages.addr + offset) {
            let bytes = memory.bytes(addr, *PAGE as usize);
            if !is_zero(&bytes) {
                self.push(tid, RecordedEvent::Write { addr, bytes: bytes.into(), is_certain: false });
            }
        }
    }

    pub fn flush_if_due(&mut self) {
        if self.last_flush.elapsed() > FLUSH_PERIOD {
            self.writer.iter_mut().for_each(RecordingWriter::flush);
            self.last_flush = Instant::now();
        }
    }

    /// Writes all that is pending, for a replay that follows, and fails if that has left more than `backlog` bytes.
    pub fn flush_for_follower(&mut self, backlog: u64) {
        if let Some(writer) = &mut self.writer {
            writer.flush();
            writer.check_size(backlog);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| writer.failure().is_some())
    }

    /// Writes what is left, and returns the error number of a write that has failed.
    pub fn close(&mut self) -> Option<i32> {
        let mut writer = self.writer.take()?;
        writer.flush();
        writer.failure().map(|error| error.raw_os_error().unwrap_or(libc::EIO))
    }

    /// Tells the user something, once.
    pub fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(note.clone()) {
            self.send(&RecorderMessage::Note(note));
        }
    }

    /// Sends a message, unless tripline has gone.
    pub fn send(&mut self, message: &RecorderMessage) {
        let _ =
            self.reports.write_all((serde_json::to_string(message).unwrap_or_default() + "\n").as_bytes());
    }
}
