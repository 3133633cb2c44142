//! A description of the slow work that is going on, such as reading debug information, for another thread to show.

use std::sync::{Arc, Mutex};

/// A shared description of the current work. Clones see the same text.
#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<Option<String>>>);

impl Activity {
    pub fn current(&self) -> Option<String> {
        self.0.lock().ok()?.clone()
    }

    /// Replaces the text of the innermost [`during`](Self::during), to say how far the work has come.
    pub fn update(&self, what: String) {
        self.swap(Some(what));
    }

    fn swap(&self, next: Option<String>) -> Option<String> {
        std::mem::replace(&mut *self.0.lock().ok()?, next)
    }

    /// Runs `work` with `what` as the description, and then restores the previous one.
    pub fn during<T>(&self, what: String, work: impl FnOnce() -> T) -> T {
        let outer = self.swap(Some(what));
        let result = work();
        self.swap(outer);
        result
    }
}
