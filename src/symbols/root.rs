//! Opens files that the target names, without trusting the target.
//!
//! A process in a container or a chroot can make its paths lead anywhere, and tripline may run as root. So a
//! path is resolved inside the process's own root directory. It is first opened with `O_PATH`, which has no
//! side effects, and is opened for reading only if it is a regular file, never a device or a pipe. Callers
//! must still check that it is the right file, by its inode or its build ID.

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::{Mode, fstat};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The flags that find a file without opening it for I/O.
const LOCATE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// The directory that a process sees as `/`, with that directory's path as tripline sees it. The default is
/// tripline's own root.
#[derive(Clone, Default)]
pub struct Root(Option<Rc<(OwnedFd, PathBuf)>>);

impl Root {
    /// The root of a process, or `None` if `/proc` does not show it. The result stays usable after the
    /// process has ended.
    pub fn of_process(pid: i32) -> Option<Self> {
        let root = open(format!("/proc/{pid}/root").as_str(), LOCATE, Mode::empty()).ok()?;
        let (theirs, ours) = (fstat(&root).ok()?, nix::sys::stat::stat("/").ok()?);
        let mounts =
            |process: &dyn std::fmt::Display| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
        let same =
            (theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino) && mounts(&pid) == mounts(&"self");
        let outside = std::fs::read_link(format!("/proc/{pid}/root")).ok()?;
        Some(Self((!same).then(|| (root, outside).into())))
    }

    /// Whether this is tripline's own root, in tripline's own mount namespace.
    pub fn is_own(&self) -> bool {
        self.0.is_none()
    }

    /// Opens a regular file that is not empty, for reading.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let located = match self.0.as_deref() {
            Some((root, outside)) => {
                // After a plain chroot, /proc gives paths as they look from outside.
                let path = path.strip_prefix(outside).unwrap_or(path);
                let confined = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
                openat2(root, path, OpenHow::new().flags(LOCATE).resolve(confined))?
            }
            None => open(path, LOCATE, Mode::empty())?,
        };
        let status = fstat(&located)?;
        match status.st_mode & libc::S_IFMT {
            libc::S_IFDIR => return Err(Errno::EISDIR.into()),
            // Files in /proc that block, such as kmsg, claim to be empty.
            libc::S_IFREG if status.st_size > 0 => {}
            libc::S_IFREG => return Err(io::Error::other("it is empty")),
            _ => return Err(io::Error::other("it is not a regular file")),
        }
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(format!("/proc/self/fd/{}", located.as_raw_fd()))
    }
}
