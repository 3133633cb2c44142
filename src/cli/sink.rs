//! Where a report goes. It bears having its file moved away or emptied, as logrotate does.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub struct Sink {
    file: File,
    /// For one that tripline has opened itself.
    path: Option<PathBuf>,
    is_regular: bool,
}

impl Sink {
    fn new(file: File, path: Option<&Path>) -> Self {
        Self {
            is_regular: file.metadata().is_ok_and(|it| it.is_file()),
            file,
            path: path.map(Path::to_owned),
        }
    }

    pub fn of_stream(stream: impl AsFd) -> io::Result<Self> {
        Ok(Self::new(stream.as_fd().try_clone_to_owned()?.into(), None))
    }

    /// Unless it `appends`, the file is emptied.
    pub fn open(path: &Path, appends: bool) -> io::Result<Self> {
        let mut sink = Self::new(File::options().append(true).create(true).open(path)?, Some(path));
        let (len, mut last) = (if sink.is_regular { sink.file.metadata()?.len() } else { 0 }, [b'\n']);
        if len > 0 && !appends {
            sink.file.set_len(0)?;
        } else if len > 0
            && File::open(path).and_then(|it| it.read_exact_at(&mut last, len - 1)).is_ok()
            && last != [b'\n']
        {
            // A run that was killed may have left half a line.
            sink.file.write_all(b"\n")?;
        }
        Ok(sink)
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
