//! What one of a process's descriptors is open on, as far as that decides whether a call on it blocks
//! until all of its data has moved.

use crate::model::{Pid, Tid};
use crate::sys::{copy_descriptor, socket_protocol};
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
    /// `/dev/zero`, `/dev/random` or `/dev/urandom`.
    Endless,
}

/// `None` if a short count is a call's own result there: the descriptor does not block, has an error
/// waiting, or is of a kind whose behaviour is not known.
pub fn blocking_kind(pid: Pid, tid: Tid, descriptor: u64) -> Option<FileKind> {
    let descriptor = descriptor as i32;
    let info = std::fs::read_to_string(format!("/proc/{tid}/fdinfo/{descriptor}")).ok()?;
    let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
    if i32::from_str_radix(flags.trim(), 8).ok()? & libc::O_NONBLOCK != 0 {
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

/// A further call would take the error, which the program must get from its own next call.
fn has_error(descriptor: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(descriptor.as_fd(), PollFlags::empty())];
    poll(&mut polled, 0u8).is_ok() && polled[0].revents().is_some_and(|got| got.contains(PollFlags::POLLERR))
}

fn socket_kind(protocol: &str) -> Option<FileKind> {
    match protocol {
        "TCP" | "TCPv6" | "MPTCP" | "MPTCPv6" | "UNIX-STREAM" => Some(FileKind::StreamSocket),
        "UDP" | "UDPv6" | "UNIX" => Some(FileKind::MessageSocket),
        _ => None,
    }
}
