//! Hands records to the thread that prints them, in batches, over a bounded channel.
//!
//! Sending never blocks. If the reader falls behind, the loop waits for it in [`Output::wait_for_reader`]: for 250 ms
//! with a pipe or a terminal, and for 5 s with a file. What happens after that is left to the caller: `bpf` and
//! `sample` count further hits as lost, and `ptrace` lets the target wait.

use super::RunEnd;
use crate::model::{Error, Event, Record};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const BATCHES_IN_FLIGHT: usize = 16;
const MAX_BATCH: usize = 2048;
/// How long a reader may hold the target up before hits are dropped and counted instead.
const READER_PATIENCE: Duration = Duration::from_millis(250);
/// A pipe may never be read again, but a busy disk catches up.
const FILE_PATIENCE: Duration = Duration::from_secs(5);

/// The sending end of a session's records.
pub struct Output {
    sender: SyncSender<Vec<Record>>,
    batch: Vec<Record>,
    /// When the channel was first found full, if it has been full ever since.
    stalled_since: Option<Instant>,
    patience: Duration,
    /// True once the reader has gone, or wants the session to end.
    closed: Arc<AtomicBool>,
    /// Nothing is sent for now, because the session may yet be replaced by another.
    pub is_held: bool,
}

impl Output {
    /// A new output, its receiving end, and the flag by which the reader ends the session.
    pub fn channel() -> (Self, Receiver<Vec<Record>>, Arc<AtomicBool>) {
        let ((sender, receiver), closed) = (sync_channel(BATCHES_IN_FLIGHT), Arc::<AtomicBool>::default());
        let (batch, patience) = (Vec::new(), READER_PATIENCE);
        (
            Self { sender, batch, stalled_since: None, patience, closed: closed.clone(), is_held: false },
            receiver,
            closed,
        )
    }

    /// Another output to the same reader, which takes over the records that this one has not sent yet.
    pub fn successor(&mut self) -> Self {
        let (sender, batch) = (self.sender.clone(), std::mem::take(&mut self.batch));
        Self {
            sender,
            batch,
            stalled_since: None,
            patience: self.patience,
            closed: self.closed.clone(),
            is_held: self.is_held,
        }
    }

    /// Drops the records that have not been sent.
    pub fn discard(&mut self) {
        self.batch.clear();
    }

    /// Says that the records go to a regular file, which is worth a longer wait.
    pub fn feed_file(&mut self) {
        self.patience = FILE_PATIENCE;
    }

    pub fn push(&mut self, record: Record) {
        self.batch.push(record);
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.push(Record::Note(note.into()));
    }

    /// Sends `error`, for a session that could not be started.
    pub fn refuse(mut self, error: Error) -> RunEnd {
        self.push(Record::Error(error));
        RunEnd { failed: true, ..RunEnd::default() }
    }

    pub fn event(&mut self, event: Event) {
        self.push(Record::Event(event));
    }

    /// Says that the target is traced now: in the `start` record if that has not been sent yet, or else in a
    /// note.
    pub(super) fn tell_of_tracing(&mut self) {
        match self.batch.first_mut() {
            Some(Record::Event(Event::Start { traced, .. })) => *traced = true,
            _ => self.note("the target is traced from now on"),
        }
    }

    /// Reports lost traps. Losses of one watch with no other record between them become one record.
    pub(super) fn lost(&mut self, watch: Option<u32>, count: u64) {
        let mut recent = self.batch.iter_mut().rev().map_while(|record| match record {
            Record::Event(Event::Lost { watch, count }) => Some((*watch, count)),
            _ => None,
        });
        match recent.find(|(other, _)| *other == watch) {
            Some((_, total)) => *total += count,
            None => self.event(Event::Lost { watch, count }),
        }
    }

    /// Waits for a reader that is behind, within the limits above. Returns true if it is still behind.
    pub fn wait_for_reader(&mut self) -> bool {
        // Waking the reader for each record would cost more than the record does.
        if self.batch.len() >= MAX_BATCH / 4 {
            self.flush();
        }
        while self.is_stalled() && !self.is_stalled_too_long() && !self.is_closed() {
            std::thread::sleep(Duration::from_micros(200));
            self.flush();
        }
        self.is_stalled()
    }

    /// Sends the records so far, or keeps them if the channel is full.
    pub fn flush(&mut self) {
        if self.batch.is_empty() || self.is_held {
            return;
        }
        match self.sender.try_send(std::mem::take(&mut self.batch)) {
            Ok(()) => self.stalled_since = None,
            Err(TrySendError::Disconnected(_)) => self.closed.store(true, Ordering::SeqCst),
            Err(TrySendError::Full(batch)) => {
                self.batch = batch;
                self.stalled_since.get_or_insert_with(Instant::now);
            }
        }
    }

    /// Whether a full batch waits for the reader.
    fn is_stalled(&self) -> bool {
        self.stalled_since.is_some() && self.batch.len() >= MAX_BATCH
    }

    pub(super) fn is_stalled_too_long(&self) -> bool {
        self.is_stalled() && self.stalled_since.is_some_and(|since| since.elapsed() >= self.patience)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // A reader that has stalled must not keep the caller from ending.
        if let Err(TrySendError::Full(batch)) = self.sender.try_send(std::mem::take(&mut self.batch)) {
            let sender = self.sender.clone();
            let last = Arc::new(Mutex::new(batch));
            let send = move || {
                sender.send(std::mem::take(&mut *last.lock().unwrap_or_else(PoisonError::into_inner)))
            };
            if std::thread::Builder::new().spawn(send.clone()).is_err() {
                let _ = send();
            }
        }
    }
}
