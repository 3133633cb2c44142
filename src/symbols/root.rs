//! Opens files that the target names, without trusting it: never outside its root, never a
//! device or a pipe.

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::{Mode, fstat};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

const LOCATE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// The directory that a process sees as `/`. The default is tripline's own.
#[derive(Clone, Default)]
pub struct Root(Option<Rc<(OwnedFd, PathBuf)>>);

impl Root {
    /// Stays usable after the process has ended. `None` if it cannot be found.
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

    pub fn is_own(&self) -> bool {
        self.0.is_none()
    }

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
