//! Thin safe wrappers over the kernel's interfaces. All of the crate's `unsafe` is in here.
#![allow(unsafe_code)]

pub mod bpf;
pub mod debug_registers;
mod mmap;
pub mod perf;
pub mod ptrace;
pub mod signals;
pub mod spawn;

pub use mmap::{Blob, SharedWords};

use nix::errno::Errno;
use std::os::fd::{FromRawFd, OwnedFd};

/// Nanoseconds on the clock that perf and BPF stamp hits with.
pub fn monotonic_ns() -> u64 {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64)
}

pub fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize
}

/// Whether a program's file grants it capabilities.
pub fn has_file_capabilities(path: &str) -> bool {
    let Ok(path) = std::ffi::CString::new(path) else { return false };
    // SAFETY: both strings end in NUL, and with a size of 0 nothing is written.
    unsafe { libc::getxattr(path.as_ptr(), c"security.capability".as_ptr(), std::ptr::null_mut(), 0) > 0 }
}

/// # Safety
/// `result` must come from a system call that returns a new descriptor.
unsafe fn new_descriptor(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller vouches that nothing else owns the descriptor.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}
