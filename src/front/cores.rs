//! Decides where each core file goes, so that none replaces a file that the user did not name.

use super::files_in_use::FilesInUse;
use crate::model::{Pid, Result};
use crate::session::Session;
use std::path::{Path, PathBuf};

/// Chooses and checks the paths of one run's cores.
#[derive(Default)]
pub struct CorePaths {
    in_use: FilesInUse,
    /// `--on-hit core` or `--on-crash core` has written a core already.
    has_acted: bool,
}

impl CorePaths {
    pub fn new(in_use: FilesInUse) -> Self {
        Self { in_use, has_acted: false }
    }

    /// Refuses a path that the user gave for a core of `pid`, if tripline or that process uses the file.
    pub fn check(&self, path: &Path, (session, pid): (&Session, Pid)) -> Result<()> {
        let mut in_use = self.in_use.clone();
        if let Some(shown_as) = session.pid_in_proc(pid) {
            in_use.add_process(shown_as);
        }
        in_use.check(path)
    }

    /// The path for a core at a hit or a crash. Only the run's first core replaces the file that
    /// `--core-file` names. A later core, and the default `core.PID`, take a name that is free.
    pub fn for_action(&mut self, named: Option<&Path>, (session, pid): (&Session, Pid)) -> Result<PathBuf> {
        let is_first = !std::mem::replace(&mut self.has_acted, true);
        match named {
            Some(path) if is_first => self.check(path, (session, pid)).map(|()| path.to_owned()),
            Some(path) => Ok(free_name(path)),
            None => Ok(free_name(format!("core.{pid}").as_ref())),
        }
    }
}

/// The first of `path`, `path.1`, `path.2` and so on that does not exist.
fn free_name(path: &Path) -> PathBuf {
    let (mut candidate, mut number) = (path.to_owned(), 0);
    while candidate.symlink_metadata().is_ok() {
        number += 1;
        candidate = path.with_added_extension(number.to_string());
    }
    candidate
}
