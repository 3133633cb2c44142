//! How syscalls block: what an interrupted one returns, whether it can start again, and when it times out.
//!
//! Linux fails some blocking syscalls with EINTR after any ptrace stop, even if no signal handler runs (see
//! signal(7)). The tracer uses these facts to start such a syscall again and to keep its deadline. A syscall
//! that [`timeout_of`] does not list is taken to wait without a limit.

use crate::arch::{self, SystemCall};
use crate::model::{Addr, Pid, Tid};
use crate::sys::socket_timeout;
use crate::target::{Memory, procfs};
use std::time::Duration;

/// The kernel's `ERESTARTNOHAND`: the syscall starts again, or fails with EINTR if a signal handler runs.
pub const RESTART_UNLESS_HANDLED: i64 = -514;
/// The kernel's `ERESTART_RESTARTBLOCK`: the syscall goes on through `restart_syscall`, or fails with EINTR
/// if a signal handler runs.
pub const RESTART_BLOCK: i64 = -516;
pub const INTERRUPTED: i64 = -libc::EINTR as i64;
/// What a syscall's result reads as at its entry stop.
pub const NOT_BEGUN: i64 = -libc::ENOSYS as i64;
const TRY_AGAIN: i64 = -libc::EAGAIN as i64;
/// The libc crate does not name this syscall.
pub(super) const IO_PGETEVENTS: i64 = linux_raw_sys::general::__NR_io_pgetevents as i64;

/// Whether `result` says that a syscall was woken before it had done anything: EINTR, or one of the kernel's
/// `ERESTART` codes.
pub fn was_woken(result: i64) -> bool {
    result == INTERRUPTED || is_restarted(result)
}

/// Whether `result` is one of the kernel's `ERESTART` codes. Unless a signal handler runs first, the kernel then
/// sends the thread back to its syscall instruction.
pub fn is_restarted(result: i64) -> bool {
    matches!(result, -514..=-512 | RESTART_BLOCK)
}

/// The number of the syscall with which the kernel continues syscall `number` after the `ERESTART` code `result`.
pub fn restarted_as(number: i64, result: i64) -> i64 {
    if result == RESTART_BLOCK { libc::SYS_restart_syscall } else { number }
}

/// Whether a syscall was interrupted, and must be started again because the kernel alone would not continue
/// it unnoticed. `may_call_restart` tells whether the thread may make `restart_syscall`.
pub fn needs_restart(syscall: &SystemCall, may_call_restart: impl FnOnce() -> bool) -> bool {
    match syscall.result {
        // The descriptor is closed whatever the result, and its number may have been reused by now.
        INTERRUPTED => syscall.number != libc::SYS_close,
        // The kernel starts this syscall again, but with its whole timeout.
        RESTART_UNLESS_HANDLED => syscall.number == IO_PGETEVENTS,
        RESTART_BLOCK => syscall.number != libc::SYS_restart_syscall && !may_call_restart(),
        _ => false,
    }
}

/// Whether a finished syscall may have consumed or discarded a `signal` that was blocked and pending.
pub fn may_take_signal(tid: Tid, syscall: &SystemCall, signal: i32) -> bool {
    match syscall.number {
        libc::SYS_rt_sigtimedwait => syscall.result == i64::from(signal),
        libc::SYS_rt_sigaction => syscall.arguments[0] as i32 == signal,
        libc::SYS_read | libc::SYS_readv => {
            syscall.result > 0 && procfs::is_signalfd(tid, syscall.arguments[0] as i32)
        }
        libc::SYS_io_uring_enter => true,
        _ => false,
    }
}

/// The index of the argument through which an interrupted sleep has stored its remaining time, if it has one.
pub fn time_left_argument(syscall: &SystemCall) -> Option<usize> {
    match syscall.number {
        libc::SYS_nanosleep if syscall.arguments[1] != 0 => Some(1),
        libc::SYS_clock_nanosleep if syscall.arguments[3] != 0 => Some(3),
        _ => None,
    }
}

/// The longest time for which the syscall waits, and the result that it returns when that time is up.
pub fn timeout_of(pid: Pid, tid: Tid, syscall: &SystemCall) -> Option<(Duration, i64)> {
    const IORING_ENTER_EXT_ARG: u64 = 1 << 3;
    /// With these flags the timeout is absolute, or is not among the arguments.
    const IORING_OTHER_TIMEOUTS: u64 = 1 << 5 | 1 << 6;
    let &SystemCall { number, arguments, .. } = syscall;
    let timespec_at = |addr: u64| {
        let (memory, addr) = (Memory::of_thread(tid).ok()?, Addr::new(addr));
        Duration::from_secs(memory.word(addr)?).checked_add(Duration::from_nanos(memory.word(addr + 8)?))
    };
    let timespec = |index: usize| timespec_at(arguments[index]);
    let receiving = |index: usize| socket_timeout(pid.0, arguments[index] as i32, libc::SO_RCVTIMEO);
    let sending = |index: usize| socket_timeout(pid.0, arguments[index] as i32, libc::SO_SNDTIMEO);
    let milliseconds = |index: usize| u64::try_from(arguments[index] as i32).ok().map(Duration::from_millis);
    match number {
        _ if number == libc::SYS_epoll_pwait || Some(number) == arch::EPOLL_WAIT => {
            milliseconds(3).zip(Some(0))
        }
        libc::SYS_epoll_pwait2 => timespec(3).zip(Some(0)),
        libc::SYS_io_getevents | IO_PGETEVENTS => timespec(4).zip(Some(0)),
        libc::SYS_io_uring_enter
            if arguments[3] & (IORING_ENTER_EXT_ARG | IORING_OTHER_TIMEOUTS) == IORING_ENTER_EXT_ARG =>
        {
            // The last member of `struct io_uring_getevents_arg` points to the timeout.
            let timeout = Memory::of_thread(tid).ok()?.word(Addr::new(arguments[4]).wrapping_add(16))?;
            timespec_at(timeout).zip(Some(-i64::from(libc::ETIME)))
        }
        libc::SYS_nanosleep => timespec(time_left_argument(syscall).unwrap_or(0)).zip(Some(0)),
        libc::SYS_clock_nanosleep => timespec(time_left_argument(syscall).unwrap_or(2)).zip(Some(0)),
        // FUTEX_WAIT_BITSET has an absolute timeout, which can be given again as it is.
        libc::SYS_futex if arguments[1] as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT => {
            timespec(3).zip(Some(-i64::from(libc::ETIMEDOUT)))
        }
        // `poll` has no number on arm64, but is the only other syscall that uses `restart_syscall`.
        _ if syscall.result == RESTART_BLOCK && number != libc::SYS_futex => milliseconds(2).zip(Some(0)),
        libc::SYS_rt_sigtimedwait => timespec(2).zip(Some(TRY_AGAIN)),
        libc::SYS_semtimedop => timespec(3).zip(Some(TRY_AGAIN)),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_preadv2
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_accept
        | libc::SYS_accept4 => receiving(0).zip(Some(TRY_AGAIN)),
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_pwritev2
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg => sending(0).zip(Some(TRY_AGAIN)),
        _ if number == arch::SENDFILE => sending(0).zip(Some(TRY_AGAIN)),
        libc::SYS_connect => {
            let family = Memory::of_thread(tid).ok()?.word(Addr::new(arguments[1]))? as u16;
            let is_local = i32::from(family) == libc::AF_UNIX;
            sending(0).zip(Some(if is_local { TRY_AGAIN } else { -libc::EINPROGRESS as i64 }))
        }
        libc::SYS_splice => receiving(0).or_else(|| sending(2)).zip(Some(TRY_AGAIN)),
        _ => None,
    }
}
