//! Reads threads' `stat` files, for the name and the CPU of a thread that is held at a trap.
//!
//! The same thread tends to trap many times in a row, so its file is kept open.

use super::Stat;
use crate::model::Tid;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Keeps the `stat` file of the thread that was read last.
#[derive(Default)]
pub struct StatReader(Option<(Tid, File)>);

impl StatReader {
    pub fn read(&mut self, tid: Tid) -> Option<Stat> {
        // A file that was kept may be that of an earlier thread with this number.
        self.read_kept(tid).or_else(|| self.0.take().and_then(|_| self.read_kept(tid)))
    }

    fn read_kept(&mut self, tid: Tid) -> Option<Stat> {
        if self.0.as_ref().is_none_or(|(owner, _)| *owner != tid) {
            self.0 = None;
            self.0 = Some((tid, File::open(Stat::path(tid)).ok()?));
        }
        let mut line = [0; 1024];
        let len = self.0.as_ref()?.1.read_at(&mut line, 0).ok()?;
        Stat::parse(&line[..len]).ok()
    }
}
