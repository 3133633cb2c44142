//! Opens the files that logs and pictures go to, without emptying any.
//!
//! A new file has mode 0600, because it will hold the target's memory. [`open`] serves a log, which
//! is written in place while others read it. [`Replacement`] serves a picture, which takes the place
//! of an old file only once it is whole.

use crate::front::link_chain;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

const OWNER_ONLY: u32 = 0o600;

/// Which of tripline's own descriptors `path` stands for, as `-`, `/dev/stderr` and `/dev/fd/3` do.
/// The shell has opened such a file, and has decided with `>` or `>>` whether to empty it.
pub fn own_descriptor(path: &Path) -> Option<i32> {
    if crate::cli::files::is_standard(path) {
        return Some(libc::STDOUT_FILENO);
    }
    let folder = Path::new("/proc/self/fd").canonicalize().ok()?;
    link_chain(path).find(|link| link.parent() == Some(&folder))?.file_name()?.to_str()?.parse().ok()
}

/// Opens `path` for appending, and creates it if need be.
pub fn open(path: &Path) -> io::Result<File> {
    match own_descriptor(path) {
        // A duplicate shares its offset with the command's output, so neither writes over the other.
        Some(libc::STDOUT_FILENO) => Ok(io::stdout().as_fd().try_clone_to_owned()?.into()),
        Some(libc::STDERR_FILENO) => Ok(io::stderr().as_fd().try_clone_to_owned()?.into()),
        _ => File::options().append(true).create(true).mode(OWNER_ONLY).open(path),
    }
}

/// New contents for a path. If this is dropped before [`commit`](Self::commit), an old file stays as it was.
pub struct Replacement {
    file: File,
    /// The temporary name of `file`, and the old file's name. `None` if there are no old contents.
    rename: Option<(TempPath, PathBuf)>,
}

impl Replacement {
    /// Starts the new contents. They go to a temporary file beside `path` if that has old contents to keep.
    pub fn begin(path: &Path) -> io::Result<Self> {
        // Opening the path first lets the kernel judge its permissions and its symbolic links.
        let file = open(path)?;
        let old = file.metadata()?;
        if !old.is_file() || old.len() == 0 || own_descriptor(path).is_some() {
            return Ok(Self { file, rename: None });
        }
        let path = path.canonicalize()?;
        let (file, temporary) = tempfile::Builder::new()
            .prefix("tripline-")
            .suffix(".partial")
            .tempfile_in(path.parent().unwrap_or(&path))?
            .into_parts();
        // With another owner or group the old mode would admit other people, so the file then stays private.
        if fchown(&file, Some(old.uid()), Some(old.gid())).is_ok() {
            file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        }
        Ok(Self { file, rename: Some((temporary, path)) })
    }

    /// Puts the new contents in the old file's place, atomically.
    pub fn commit(self) -> io::Result<()> {
        self.rename.map_or(Ok(()), |(temporary, path)| Ok(temporary.persist(path)?))
    }
}

impl Write for Replacement {
    /// A reader that goes away, as `head` does, is no failure.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.file.write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(bytes.len()),
            result => result,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
