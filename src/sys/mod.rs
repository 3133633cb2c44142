//! Thin safe wrappers over the kernel's interfaces. All of the crate's `unsafe` code is in this folder, and
//! each block states why it is sound.
//!
//! Each submodule wraps one interface, and this file has the single syscalls that belong to none of them. The
//! wrappers take plain numbers and return the kernel's `errno`. Policy, and the wording of errors for the
//! user, are left to the callers.
#![allow(unsafe_code)]

mod allocator;
pub mod bpf;
mod code;
pub mod core_notes;
pub mod debug_registers;
pub mod format;
mod mmap;
pub mod perf;
pub mod ptrace;
pub mod seccomp;
pub mod signals;
pub mod spawn;
mod spin;
pub mod syscalls;
pub mod ticker;
pub mod userfault;

pub use allocator::CommandLineAllocator;
pub use code::{check_code, clock_code};
pub use mmap::{Blob, SharedBytes, SharedWords};
pub use spin::spin_once;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;

/// The time in nanoseconds on the clock with which perf and BPF stamp traps. That is `CLOCK_MONOTONIC`
/// without the offset that a time namespace adds to it.
pub fn monotonic_ns() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        monotonic_offset(&offsets).unwrap_or(0)
    });
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    time.map_or(0, |time| (time.tv_sec() * 1_000_000_000 + time.tv_nsec() - *OFFSET) as u64)
}

/// Parses the line of `timens_offsets` that has the clock's seconds and nanoseconds, such as
/// `monotonic -100 0`.
fn monotonic_offset(offsets: &str) -> Option<i64> {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|number| number.parse::<i64>().ok());
    Some(numbers.next()?? * 1_000_000_000 + numbers.next()??)
}

/// Approves a descriptor that will stay open for long, or closes it and fails with `EMFILE`.
///
/// The last few descriptors under `RLIMIT_NOFILE` are kept free for files that are open only for a moment,
/// such as those in `/proc`. A thread that cannot be armed for lack of descriptors can then still be named
/// and released.
pub fn keep_descriptor(fd: OwnedFd) -> nix::Result<OwnedFd> {
    const SPARE: u64 = 6;
    // The kernel gives out the lowest number that is free.
    if fd.as_raw_fd() as u64 + SPARE < descriptor_limit() { Ok(fd) } else { Err(Errno::EMFILE) }
}

/// The soft limit on open files.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Whether two debug registers on the same bytes both report an access. QEMU's x86 emulator (TCG) reports
/// only the first, and is recognized by its hypervisor signature.
pub fn overlapping_slots_report() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        const HYPERVISOR_NAME: u32 = 0x4000_0000;
        // SAFETY: every x86-64 processor has `cpuid`, and any leaf may be asked for.
        #[allow(unused_unsafe)]
        let name = unsafe { std::arch::x86_64::__cpuid(HYPERVISOR_NAME) };
        name.ebx.to_le_bytes() != *b"TCGT"
    }
    #[cfg(not(target_arch = "x86_64"))]
    true
}

/// The processor's time-stamp counter, and the word that `rdtscp` gives with it. Both are 0 on other processors.
pub fn read_counter() -> (u64, u32) {
    #[cfg(target_arch = "x86_64")]
    {
        let mut processor_id = 0;
        // SAFETY: the instruction writes only the word that it is given.
        (unsafe { std::arch::x86_64::__rdtscp(&mut processor_id) }, processor_id)
    }
    #[cfg(not(target_arch = "x86_64"))]
    (0, 0)
}

pub fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize
}

/// Duplicates the descriptor `fd` of the process `pid` into this process, with `pidfd_getfd`.
pub fn copy_descriptor(pid: i32, fd: i32) -> nix::Result<OwnedFd> {
    // SAFETY: no pointer is involved, and both syscalls return new descriptors.
    unsafe {
        let process = new_descriptor(libc::syscall(libc::SYS_pidfd_open, i64::from(pid), 0i64))?;
        let pidfd = i64::from(process.as_raw_fd());
        new_descriptor(libc::syscall(libc::SYS_pidfd_getfd, pidfd, i64::from(fd), 0i64))
    }
}

/// The address of the head of a thread's robust futex list, if the thread has registered one.
pub fn robust_list(tid: i32) -> Option<u64> {
    let (mut head, mut len) = (0u64, 0usize);
    // SAFETY: the kernel writes one word through each pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_get_robust_list, i64::from(tid), &raw mut head, &raw mut len) };
    if result == 0 && head != 0 { Some(head) } else { None }
}

/// The timeout of another process's socket, where `option` is `SO_RCVTIMEO` or `SO_SNDTIMEO`. The result is
/// `None` if the descriptor is not a socket or has no timeout.
pub fn socket_timeout(pid: i32, fd: i32, option: i32) -> Option<std::time::Duration> {
    let (mut time, mut len) =
        (libc::timeval { tv_sec: 0, tv_usec: 0 }, size_of::<libc::timeval>() as libc::socklen_t);
    let copy = copy_descriptor(pid, fd).ok()?;
    // SAFETY: the kernel writes at most `len` bytes.
    let result = unsafe {
        libc::getsockopt(copy.as_raw_fd(), libc::SOL_SOCKET, option, (&raw mut time).cast(), &mut len)
    };
    let timeout = std::time::Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    if result == 0 && !timeout.is_zero() { Some(timeout) } else { None }
}

/// Whether a program's file grants it capabilities.
pub fn has_file_capabilities(path: &str) -> bool {
    let Ok(path) = std::ffi::CString::new(path) else { return false };
    // SAFETY: both strings end in NUL, and with a size of 0 nothing is written.
    unsafe { libc::getxattr(path.as_ptr(), c"security.capability".as_ptr(), std::ptr::null_mut(), 0) > 0 }
}

/// The protocol of the socket at a path under `/proc/PID/fd`, such as `TCP` or `UNIX-STREAM`.
pub fn socket_protocol(path: &str) -> Option<String> {
    let (path, mut name) = (std::ffi::CString::new(path).ok()?, [0u8; 32]);
    // SAFETY: both strings end in NUL, and the kernel writes at most `name.len()` bytes.
    let len = unsafe {
        libc::getxattr(path.as_ptr(), c"system.sockprotoname".as_ptr(), name.as_mut_ptr().cast(), name.len())
    };
    let name = std::ffi::CStr::from_bytes_until_nul(name.get(..usize::try_from(len).ok()?)?).ok()?;
    Some(name.to_string_lossy().into())
}

/// Takes ownership of the descriptor that a syscall has returned, subject to [`keep_descriptor`].
///
/// # Safety
/// `result` must come from a syscall that returns a new descriptor.
unsafe fn new_descriptor(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller vouches that nothing else owns the descriptor.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) }).and_then(keep_descriptor)
}
