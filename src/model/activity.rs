//! What slow work is going on, for another thread to show.

use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<Option<String>>>);

impl Activity {
    pub fn current(&self) -> Option<String> {
        self.0.lock().ok()?.clone()
    }

    /// Says how far the work of the innermost [`during`](Self::during) has come.
    pub fn update(&self, what: String) {
        self.swap(Some(what));
    }

    fn swap(&self, next: Option<String>) -> Option<String> {
        std::mem::replace(&mut *self.0.lock().ok()?, next)
    }

    pub fn during<T>(&self, what: String, work: impl FnOnce() -> T) -> T {
        let outer = self.swap(Some(what));
        let result = work();
        self.swap(outer);
        result
    }
}
