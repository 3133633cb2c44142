//! Classifies a process's file descriptor, to tell whether a syscall on it blocks until all its data has
//! moved.
//!
//! The kind comes from `/proc`, and from a copy of the descriptor where tripline may take one. Which syscalls
//! block on which kind is left to `remainder`.

use crate::model::{Pid, Tid};
use crate::sys::{copy_descriptor, socket_protocol};
use crate::target::procfs;
use nix::poll::{PollFd, PollFlags, poll};
use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Regular,
    Pipe,
    Terminal,
    StreamSocket,
    MessageSocket,
    /// `/dev/zero`, `/dev/random` or `/dev/urandom`, which never run out of data.
    Endless,
}

/// The kind of a blocking descriptor. Returns `None` if a short count can be a syscall's true result there:
/// the descriptor has `O_NONBLOCK`, has an error pending, or is of a kind whose behaviour is not known.
pub fn blocking_kind(pid: Pid, tid: Tid, descriptor: u64) -> Option<FileKind> {
    let descriptor = descriptor as i32;
    if i32::from_str_radix(&procfs::descriptor_info(tid, descriptor, "flags")?, 8).ok()? & libc::O_NONBLOCK
        != 0
    {
        return None;
    }
    // A container may forbid the copy.
    let copy = copy_descriptor(pid.0, descriptor).ok();
    if copy.as_ref().is_some_and(has_error) {
        return None;
    }
    let path = format!("/proc/{tid}/fd/{descriptor}");
    let file = std::fs::metadata(&path).ok()?;
    let kind = file.file_type();
    if kind.is_socket() {
        socket_kind(&socket_protocol(&path)?)
    } else if kind.is_char_device() {
        match (libc::major(file.rdev()), libc::minor(file.rdev())) {
            // The device numbers are those of the kernel's devices.txt.
            (1, 5 | 8 | 9) => Some(FileKind::Endless),
            (4 | 5 | 136..=143, _) => Some(FileKind::Terminal),
            _ => copy?.is_terminal().then_some(FileKind::Terminal),
        }
    } else if kind.is_fifo() {
        Some(FileKind::Pipe)
    } else {
        kind.is_file().then_some(FileKind::Regular)
    }
}

/// Whether an error is pending. One more syscall would consume the error, which the program must get itself.
fn has_error(descriptor: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(descriptor.as_fd(), PollFlags::empty())];
    poll(&mut polled, 0u8).is_ok() && polled[0].revents().is_some_and(|got| got.contains(PollFlags::POLLERR))
}

/// `protocol` is the kernel's name for the socket's protocol.
fn socket_kind(protocol: &str) -> Option<FileKind> {
    match protocol {
        "TCP" | "TCPv6" | "MPTCP" | "MPTCPv6" | "UNIX-STREAM" => Some(FileKind::StreamSocket),
        "UDP" | "UDPv6" | "UNIX" => Some(FileKind::MessageSocket),
        _ => None,
    }
}
