//! Where a report goes: a standard stream, or the file of `-o`.
//!
//! A file's old contents stay until the printer calls [`Sink::replace_old_contents`], and what is
//! written before that is held in memory. A run that is refused therefore leaves the file whole.
//! The file may be moved away or emptied at any time, as logrotate does.

use super::output_file;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// A script that prints this much before it lets its target run has started all the same.
const MAX_HELD_BYTES: usize = 16 << 20;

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
        Self {
            is_regular: file.metadata().is_ok_and(|it| it.is_file()),
            file,
            path: path.map(Path::to_owned),
            held: None,
        }
    }

    pub fn of_stream(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(stream.as_fd().try_clone_to_owned()?.into(), None))
    }

    /// Unless the sink `appends`, it is going to replace the file's contents.
    pub fn open(path: &Path, appends: bool) -> io::Result<Self> {
        let file = output_file::open(path)?;
        if output_file::own_descriptor(path).is_some() {
            return Ok(Self::new(file, None));
        }
        let mut sink = Self::new(file, Some(path));
        let (len, mut last) = (if sink.is_regular { sink.file.metadata()?.len() } else { 0 }, [b'\n']);
        if len > 0 && !appends {
            sink.held = Some(Vec::new());
        } else if len > 0
            && File::open(path).and_then(|it| it.read_exact_at(&mut last, len - 1)).is_ok()
            && last != [b'\n']
        {
            // A run that was killed may have left half a line.
            sink.file.write_all(b"\n")?;
        }
        Ok(sink)
    }

    pub fn has_old_contents(&self) -> bool {
        self.held.is_some()
    }

    /// Empties the file and writes what was held back. Later calls do nothing.
    pub fn replace_old_contents(&mut self) -> io::Result<()> {
        if let Some(held) = &self.held {
            self.file.set_len(0)?;
            let written = self.file.write_all(held);
            self.held = None;
            return written;
        }
        Ok(())
    }

    /// Goes on in whatever file has its path now. After a failure it goes on in the old one.
    pub fn reopen(&mut self) -> io::Result<()> {
        if let Some(path) = self.path.clone().filter(|_| self.is_regular) {
            *self = Self::open(&path, true)?;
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
        // What a shell's `>` has opened does not append, and a write past its end would leave zeros before it.
        if self.is_regular
            && self.path.is_none()
            && self.file.stream_position()? > self.file.metadata()?.len()
        {
            self.file.seek(SeekFrom::End(0))?;
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
