//! The library's way in: resolve a spec, or watch a target and iterate over what happens.

use crate::model::{Error, Event, Method, Placed, Record};
use crate::session::{
    Lookup, Options, Output, SymbolOptions, Target, WatchRequest, run_watch, wait_for_child, wake,
};
use crate::spec::Spec;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

impl Spec {
    /// Finds the place in an executable or library, at its link-time address.
    pub fn resolve_in_file(&self, path: impl AsRef<Path>) -> Result<Placed, Error> {
        Lookup::of_file(path.as_ref(), &SymbolOptions::default())?.resolve(self, 1, false)
    }

    /// Finds the place in a running process, without stopping it.
    pub fn resolve_in_process(&self, pid: i32) -> Result<Placed, Error> {
        Lookup::of_process(pid, &SymbolOptions::default())?.resolve(self, 1, false)
    }
}

/// A running watch. Iterate over it for its events; the last is [`Event::Summary`].
///
/// It works on a thread of its own, installs a handler for `SIGCHLD`, and raises this process's soft
/// limits on open files and locked memory. Dropping it removes the watches and lets the target run on.
pub struct Watcher {
    records: std::iter::Flatten<std::sync::mpsc::IntoIter<Vec<Record>>>,
    closed: Arc<AtomicBool>,
    thread: Option<JoinHandle<Option<i32>>>,
}

impl Watcher {
    /// Starts watching `specs` in `target`, by `method` or else the best one that is permitted.
    /// A failure to start comes as the first error from the iterator.
    pub fn start(target: Target, specs: impl IntoIterator<Item = Spec>, method: Option<Method>) -> Self {
        let request = WatchRequest {
            target,
            specs: specs.into_iter().collect(),
            pin: false,
            duration: None,
            on_hit: None,
        };
        let (out, records, closed) = Output::channel();
        let thread = std::thread::spawn(move || {
            let ending = run_watch(&request, Options { method, ..Options::default() }, out);
            ending.child.map(wait_for_child).or(ending.status)
        });
        Self { records: records.into_iter().flatten(), closed, thread: Some(thread) }
    }

    /// Removes the watches and lets the target run on. The events that remain still come.
    pub fn stop(&self) {
        self.closed.store(true, Ordering::SeqCst);
        wake();
    }

    /// Ends watching, waits for a launched command, and gives its status as a shell would.
    pub fn finish(mut self) -> Option<i32> {
        self.stop();
        self.records.by_ref().for_each(drop);
        self.thread.take()?.join().ok()?
    }
}

impl Iterator for Watcher {
    type Item = Result<Event, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.records.find_map(|record| match record {
            Record::Event(event) => Some(Ok(event)),
            Record::Error(error) => Some(Err(error)),
            _ => None,
        })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.stop();
        self.records.by_ref().for_each(drop);
    }
}
