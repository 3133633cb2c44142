//! What `/proc/PID/fd` and `/proc/PID/fdinfo` tell about a process's open files.

use crate::model::{Pid, Tid};
use nix::sys::stat::major;
use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

/// The process whose `/proc/PID/mem` is open as `descriptor` in thread `tid`, if that is such a file.
pub fn memory_file_owner(tid: Tid, descriptor: i32) -> Option<Pid> {
    let link = format!("/proc/{tid}/fd/{descriptor}");
    let path = fs::read_link(&link).ok()?;
    if !path.ends_with("mem") || statfs(&*link).ok()?.filesystem_type() != PROC_SUPER_MAGIC {
        return None;
    }
    // The path is numbered as in the pid namespace of that `/proc`, which is usually the thread's own.
    let named: i32 = path.parent()?.file_name()?.to_str()?.parse().ok()?;
    if [super::innermost_pid(tid), super::innermost_id(tid)].contains(&Some(named)) {
        super::pid_of(tid)
    } else {
        super::pid_of(Tid(named))
    }
}

/// A field of a descriptor's `fdinfo` file, such as `flags`.
pub fn descriptor_info(tid: Tid, descriptor: i32, name: &str) -> Option<String> {
    super::field(&format!("/proc/{tid}/fdinfo/{descriptor}"), name)
}

/// The offset at which the next `read` or `write` of a descriptor begins.
pub fn file_position(tid: Tid, descriptor: i32) -> Option<u64> {
    descriptor_info(tid, descriptor, "pos")?.parse().ok()
}

/// Names something in the thread's process that may have pinned its pages, so that the kernel or a device
/// writes them directly. No thread of the process may be inside a syscall.
///
/// The kernel does not say which pages are pinned. But a pin that outlasts a syscall belongs to an open
/// file or to an asynchronous-I/O context, so only kinds of file that never pin for writing are accepted.
pub fn may_have_pinned_pages(tid: Tid) -> Option<String> {
    if super::status(tid, "VmPin").is_some_and(|size| size != "0 kB") {
        return Some("pinned memory".into());
    }
    // A mapping keeps its file open after the descriptor is closed.
    let mappings = super::mappings(tid).unwrap_or_default();
    let mapped = mappings.iter().map(|mapping| mapping.path.to_string_lossy());
    if let Some(name) = mapped.into_iter().find(|name| name == "/[aio]" || name.starts_with("anon_inode:")) {
        return Some(name.into());
    }
    let mut links = fs::read_dir(format!("/proc/{tid}/fd")).ok()?.flatten().map(|entry| entry.path());
    let link = links.find(|link| !never_pins(link))?;
    Some(fs::read_link(link).ok()?.to_string_lossy().into())
}

/// Whether the open file behind this link in `/proc/PID/fd` is of a kind that never pins its user's pages.
fn never_pins(link: &Path) -> bool {
    const EVENT_FILES: [&str; 6] =
        ["[eventfd]", "[eventpoll]", "[timerfd]", "[signalfd]", "[pidfd]", "inotify"];
    let (Ok(path), Ok(metadata)) = (fs::read_link(link), fs::metadata(link)) else { return true };
    match path.to_string_lossy().strip_prefix("anon_inode:") {
        Some(kind) => EVENT_FILES.contains(&kind),
        // These majors are /dev/null and its like, terminals, and pseudo-terminals.
        None if metadata.file_type().is_char_device() => {
            matches!(major(metadata.rdev()), 1 | 4 | 5 | 136..=143)
        }
        None => true,
    }
}
