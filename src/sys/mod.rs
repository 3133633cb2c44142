//! Thin safe wrappers over the kernel's interfaces. All of the crate's `unsafe` is in here.
#![allow(unsafe_code)]

mod allocator;
pub mod bpf;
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
pub mod userfault;

pub use allocator::Allocator;
pub use mmap::{Blob, SharedWords};
pub use spin::spin_once;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;

/// Nanoseconds on the clock that perf and BPF stamp traps with: the monotonic one, without the
/// offset that a time namespace gives it.
pub fn monotonic_ns() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| {
        std::fs::read_to_string("/proc/self/timens_offsets")
            .ok()
            .and_then(|text| monotonic_offset(&text))
            .unwrap_or(0)
    });
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    time.map_or(0, |time| (time.tv_sec() * 1_000_000_000 + time.tv_nsec() - *OFFSET) as u64)
}

/// Reads a line of seconds and nanoseconds, such as `monotonic -100 0`.
fn monotonic_offset(offsets: &str) -> Option<i64> {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|number| number.parse::<i64>().ok());
    Some(numbers.next()?? * 1_000_000_000 + numbers.next()??)
}

/// Lets a descriptor be kept for long, unless it is one of the last few. Those are for files that
/// are open only for a moment, without which no thread could be named or released.
pub fn keep(fd: OwnedFd) -> nix::Result<OwnedFd> {
    const SPARE: u64 = 6;
    // The kernel gives out the lowest number that is free.
    if fd.as_raw_fd() as u64 + SPARE < descriptor_limit() { Ok(fd) } else { Err(Errno::EMFILE) }
}

pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft)
}

/// Whether two slots on the same bytes both report an access. QEMU's emulation reports only the first.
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

pub fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize
}

/// One of another process's descriptors, for this process.
pub fn copy_descriptor(pid: i32, fd: i32) -> nix::Result<OwnedFd> {
    // SAFETY: no pointer is involved, and both calls return new descriptors.
    unsafe {
        let process = new_descriptor(libc::syscall(libc::SYS_pidfd_open, i64::from(pid), 0i64))?;
        new_descriptor(libc::syscall(
            libc::SYS_pidfd_getfd,
            i64::from(process.as_raw_fd()),
            i64::from(fd),
            0i64,
        ))
    }
}

/// The head of a thread's list of robust mutexes, if it has one.
pub fn robust_list(tid: i32) -> Option<u64> {
    let (mut head, mut len) = (0u64, 0usize);
    // SAFETY: the kernel writes one word through each pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_get_robust_list, i64::from(tid), &raw mut head, &raw mut len) };
    (result == 0 && head != 0).then_some(head)
}

/// `SO_RCVTIMEO` or `SO_SNDTIMEO` of another process's descriptor, if that is a socket that has one.
pub fn socket_timeout(pid: i32, fd: i32, option: i32) -> Option<std::time::Duration> {
    let (mut time, mut len) =
        (libc::timeval { tv_sec: 0, tv_usec: 0 }, size_of::<libc::timeval>() as libc::socklen_t);
    let copy = copy_descriptor(pid, fd).ok()?;
    // SAFETY: it writes at most `len` bytes.
    let result = unsafe {
        libc::getsockopt(copy.as_raw_fd(), libc::SOL_SOCKET, option, (&raw mut time).cast(), &mut len)
    };
    let timeout = std::time::Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (result == 0 && !timeout.is_zero()).then_some(timeout)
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

/// # Safety
/// `result` must come from a system call that returns a new descriptor.
unsafe fn new_descriptor(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the caller vouches that nothing else owns the descriptor.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) }).and_then(keep)
}
