//! Fills in the thread's name and CPU for a trap that was taken from a held thread.
//!
//! Both come from the thread's `stat` file. The same thread tends to trap many times in a row, so its file is
//! kept open.

use super::Stat;
use crate::model::{Tid, Trap};
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Keeps the `stat` file of the thread that was named last.
#[derive(Default)]
pub struct ThreadNamer(Option<(Tid, File)>);

impl ThreadNamer {
    pub fn name(&mut self, trap: &mut Trap) {
        // A file that was kept may be that of an earlier thread with this number.
        if let Some(stat) = self.read(trap.tid).or_else(|| self.0.take().and_then(|_| self.read(trap.tid))) {
            (trap.comm, trap.cpu) = (Some(stat.comm), stat.cpu);
        }
    }

    fn read(&mut self, tid: Tid) -> Option<Stat> {
        if self.0.as_ref().is_none_or(|(owner, _)| *owner != tid) {
            self.0 = None;
            self.0 = Some((tid, File::open(Stat::path(tid)).ok()?));
        }
        let mut line = [0; 1024];
        let len = self.0.as_ref()?.1.read_at(&mut line, 0).ok()?;
        Stat::parse(&line[..len]).ok()
    }
}
