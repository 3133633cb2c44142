//! Threads that the tracer keeps stopped for a purpose of its own, though the engine may have released them.

use crate::model::Tid;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Withheld {
    /// Each thread, with whether the engine has released it and takes it to be running.
    threads: FxHashMap<Tid, bool>,
    /// Threads whose stop must be handed out once more.
    to_report: Vec<Tid>,
}

impl Withheld {
    pub fn add(&mut self, tid: Tid) {
        self.threads.entry(tid).or_default();
    }

    /// Notes that the engine releases the thread, and tells whether that must wait.
    pub fn defers_release(&mut self, tid: Tid) -> bool {
        self.threads.get_mut(&tid).map(|is_released| *is_released = true).is_some()
    }

    /// Withholds the thread no longer, and tells whether its release is due.
    pub fn remove(&mut self, tid: Tid) -> bool {
        self.threads.remove(&tid).unwrap_or(false)
    }

    /// The engine wants every thread stopped, and waits for a stop of each that it has released.
    pub fn interrupt_all(&mut self) {
        for (&tid, is_released) in &mut self.threads {
            self.to_report.extend(std::mem::take(is_released).then_some(tid));
        }
    }

    pub fn has_report(&self) -> bool {
        !self.to_report.is_empty()
    }

    pub fn take_report(&mut self) -> Option<Tid> {
        self.to_report.pop()
    }
}
