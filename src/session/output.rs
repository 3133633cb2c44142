//! Hands records to whoever prints them, in batches, without ever blocking the event loop.

use super::Ending;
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

pub struct Output {
    sender: SyncSender<Vec<Record>>,
    batch: Vec<Record>,
    stalled_since: Option<Instant>,
    patience: Duration,
    /// Set when the reader has gone, or wants the session to end.
    closed: Arc<AtomicBool>,
}

impl Output {
    /// The output, its other end, and the flag that ends the session.
    pub fn channel() -> (Self, Receiver<Vec<Record>>, Arc<AtomicBool>) {
        let ((sender, receiver), closed) = (sync_channel(BATCHES_IN_FLIGHT), Arc::<AtomicBool>::default());
        let out = Self {
            sender,
            batch: Vec::new(),
            stalled_since: None,
            patience: READER_PATIENCE,
            closed: closed.clone(),
        };
        (out, receiver, closed)
    }

    /// Another way to the same reader. What this one has gathered so far goes first.
    pub fn successor(&mut self) -> Self {
        let (sender, batch) = (self.sender.clone(), std::mem::take(&mut self.batch));
        Self { sender, batch, stalled_since: None, patience: self.patience, closed: self.closed.clone() }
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

    /// Gives up with `error`, before anything was started.
    pub fn refuse(mut self, error: Error) -> Ending {
        self.push(Record::Error(error));
        Ending { failed: true, ..Ending::default() }
    }

    pub fn event(&mut self, event: Event) {
        self.push(Record::Event(event));
    }

    /// In the `start` record, if that has not gone out yet.
    pub(super) fn tell_of_tracing(&mut self) {
        match self.batch.first_mut() {
            Some(Record::Event(Event::Start { traced, .. })) => *traced = true,
            _ => self.note("the target is traced from now on"),
        }
    }

    /// Adds to the loss just told of, if nothing has been said since.
    pub(super) fn lost(&mut self, watch: Option<u32>, count: u64) {
        let recent = self.batch.iter_mut().rev().map_while(|record| match record {
            Record::Event(Event::Lost { watch, count }) => Some((*watch, count)),
            _ => None,
        });
        match recent.into_iter().find(|(told, _)| *told == watch) {
            Some((_, told)) => *told += count,
            None => self.event(Event::Lost { watch, count }),
        }
    }

    /// Gives a slow reader time. Tells whether it is still behind.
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

    pub fn flush(&mut self) {
        if self.batch.is_empty() {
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
