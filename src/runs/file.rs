//! The file that a recording is written to.
//!
//! A recording holds the program's secrets, so it begins as a new file with mode 0600, and never inherits the mode or
//! the owner of an old one. It gets its name only once it is worth keeping. Until then an older file of that name is
//! left as it was. Checking that the name is not one of an input is left to the caller.

use crate::model::{Error, Result};
use crate::replay::SIGNATURE;
use crate::target::temporary_beside;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use tempfile::TempPath;

pub struct RecordingFile {
    pub(super) file: File,
    /// The name that the user has given, or `None` for a file that goes with this value.
    pub path: Option<PathBuf>,
    /// The file's name until it is kept. Dropping it deletes the file.
    temporary: Option<TempPath>,
    /// Whether the file is kept only once its run has ended, and not as soon as that has begun.
    pub(super) is_tentative: bool,
}

impl RecordingFile {
    /// Whether `path` can be replaced without loss of anything but an earlier recording.
    pub fn is_recording_or_nothing(path: &Path) -> bool {
        let mut start = Vec::new();
        let mut read = || File::open(path)?.take(SIGNATURE.len() as u64).read_to_end(&mut start);
        path.symlink_metadata().is_err() || path.is_file() && read().is_ok() && SIGNATURE.starts_with(&start)
    }

    /// A file that will become `path`. A pipe or a device is written as it is, unless the file `is_tentative`.
    pub fn create(path: &Path, is_tentative: bool) -> Result<Self> {
        let is_stream = !is_tentative && path.metadata().is_ok_and(|old| !old.is_file() && !old.is_dir());
        let opened = if is_stream {
            File::options().write(true).open(path).map(|file| (file, None))
        } else {
            temporary_beside(path)
                .map(|temporary| temporary.into_parts())
                .map(|(file, name)| (file, Some(name)))
        };
        let (file, temporary) = opened.map_err(|error| unwritable(Some(path), &error))?;
        Ok(Self { file, path: Some(path.into()), temporary, is_tentative })
    }

    /// A file without a name, in the folder for temporary files.
    pub fn nameless() -> Result<Self> {
        let file = tempfile::tempfile().map_err(|error| unwritable(None, &error))?;
        Ok(Self { file, path: None, temporary: None, is_tentative: true })
    }

    /// Empties the file for another run.
    pub(super) fn clear(&mut self) -> Result<()> {
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(|error| self.failure(&error))
    }

    /// Gives the file its name.
    pub fn keep(&mut self) -> Result<()> {
        let Some((temporary, path)) = self.temporary.take().zip(self.path.as_ref()) else { return Ok(()) };
        temporary.persist(path).map_err(|failure| self.failure(&failure.error))
    }

    /// A path at which the file can be read, for as long as this value lives.
    pub fn readable_path(&self) -> PathBuf {
        let kept = self.path.clone().filter(|_| self.temporary.is_none());
        kept.unwrap_or_else(|| format!("/proc/self/fd/{}", self.file.as_raw_fd()).into())
    }

    pub(super) fn failure(&self, error: &io::Error) -> Error {
        unwritable(self.path.as_deref(), error)
    }
}

fn unwritable(path: Option<&Path>, error: &io::Error) -> Error {
    let (place, hint) = match path {
        Some(path) => (path.display().to_string(), "choose a path on a writable disk with room"),
        None => (
            format!("in {}", std::env::temp_dir().display()),
            "set TMPDIR to a folder with room, or use --save FILE",
        ),
    };
    Error::new(format!("cannot write the recording {place}: {error}")).with_hint(hint).or_limit(error)
}
