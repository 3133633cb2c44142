//! Where a report goes: a standard stream, or the file of `-o`.
//!
//! A file's old contents stay until the printer calls [`Sink::replace_old_contents`], and what is
//! written before that is held in memory. A run that is refused therefore leaves the file whole.
//! The file may be moved away or emptied at any time, as logrotate does.

use super::file::{open, own_descriptor};
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// At most this much is held back. A script that prints more before it lets its target run counts as started.
const MAX_HELD_BYTES: usize = 16 << 20;

/// What becomes of the contents that a file already has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OldContents {
    Replace,
    Keep,
}

/// An open output. It does no buffering of its own once the old contents are gone.
pub struct Sink {
    file: File,
    /// `None` for a descriptor that tripline has inherited.
    path: Option<PathBuf>,
    is_regular: bool,
    /// The report so far, while the file still has its old contents.
    held: Option<Vec<u8>>,
}

impl Sink {
    fn new(file: File, path: Option<&Path>) -> Self {
        let is_regular = file.metadata().is_ok_and(|metadata| metadata.is_file());
        Self { file, path: path.map(Path::to_owned), is_regular, held: None }
    }

    pub fn of_stream(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(stream.as_fd().try_clone_to_owned()?.into(), None))
    }

    /// Opens or creates the file at `path`. Its old contents are not touched yet.
    pub fn open(path: &Path, old: OldContents) -> io::Result<Self> {
        let file = open(path)?;
        if own_descriptor(path).is_some() {
            return Ok(Self::new(file, None));
        }
        let mut sink = Self::new(file, Some(path));
        let (len, mut last) = (if sink.is_regular { sink.file.metadata()?.len() } else { 0 }, [b'\n']);
        if len > 0 && old == OldContents::Replace {
            sink.held = Some(Vec::new());
        } else if len > 0
            && File::open(path).and_then(|file| file.read_exact_at(&mut last, len - 1)).is_ok()
            && last != [b'\n']
        {
            // A run that was killed may have left half a line, which must not swallow this run's first
            // record.
            sink.file.write_all(b"\n")?;
        }
        Ok(sink)
    }

    /// Whether the file still has old contents that are to be replaced.
    pub fn has_old_contents(&self) -> bool {
        self.held.is_some()
    }

    /// Empties the file and writes what was held back. Later calls do nothing.
    pub fn replace_old_contents(&mut self) -> io::Result<()> {
        let Some(held) = &self.held else { return Ok(()) };
        self.file.set_len(0)?;
        let written = self.file.write_all(held);
        self.held = None;
        written
    }

    /// Opens the path again, after log rotation has moved the file away. After a failure the old file stays
    /// in use.
    pub fn reopen(&mut self) -> io::Result<()> {
        if let (true, Some(path)) = (self.is_regular, self.path.clone()) {
            *self = Self::open(&path, OldContents::Keep)?;
        }
        Ok(())
    }

    pub fn is_regular(&self) -> bool {
        self.is_regular
    }

    pub fn is_terminal(&self) -> bool {
        io::IsTerminal::is_terminal(&self.file)
    }
}

impl AsFd for Sink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.held {
            Some(held) if held.len() < MAX_HELD_BYTES => return held.write(bytes),
            Some(_) => self.replace_old_contents()?,
            None => {}
        }
        // A shell's `>` opens without `O_APPEND`. If the file has been emptied since, a write at the old
        // offset would leave zeros before it.
        let is_redirected = self.is_regular && self.path.is_none();
        if is_redirected && self.file.stream_position()? > self.file.metadata()?.len() {
            self.file.seek(SeekFrom::End(0))?;
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
