//! The threads that the tracer keeps stopped for a purpose of its own.
//!
//! Such a thread is *withheld*: the engine may release it and take it to be running, but it is resumed only
//! when the tracer is done with it. Handovers and leak checks withhold threads. Resuming is left to the
//! tracer.

use crate::model::Tid;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Withheld {
    /// Each withheld thread, with whether the engine has released it.
    threads: FxHashMap<Tid, bool>,
    /// The threads whose stop must be reported once more.
    pub to_report: Vec<Tid>,
}

impl Withheld {
    pub fn add(&mut self, tid: Tid) {
        self.threads.entry(tid).or_default();
    }

    /// Notes that the engine releases the thread. Returns true if the thread must stay stopped.
    pub fn defers_release(&mut self, tid: Tid) -> bool {
        self.threads.get_mut(&tid).map(|is_released| *is_released = true).is_some()
    }

    /// Stops withholding the thread. Returns true if the engine has released it, so that it must be resumed.
    pub fn remove(&mut self, tid: Tid) -> bool {
        self.threads.remove(&tid).unwrap_or(false)
    }

    /// Notes that the engine wants every thread stopped, and will wait for a stop of each that it has
    /// released.
    pub fn interrupt_all(&mut self) {
        for (&tid, is_released) in &mut self.threads {
            if std::mem::take(is_released) {
                self.to_report.push(tid);
            }
        }
    }
}
