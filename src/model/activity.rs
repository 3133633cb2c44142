//! What slow work is going on, for another thread to show.

use std::sync::{Arc, Mutex};

#[derive(Clone, Default)]
pub struct Activity(Arc<Mutex<Option<String>>>);

impl Activity {
    pub fn current(&self) -> Option<String> {
        self.0.lock().ok()?.clone()
    }

    pub fn during<T>(&self, what: String, work: impl FnOnce() -> T) -> T {
        let swap = |next| self.0.lock().ok().and_then(|mut current| std::mem::replace(&mut *current, next));
        let outer = swap(Some(what));
        let result = work();
        swap(outer);
        result
    }
}
