//! Undoes what a stop does to a blocking call. Linux fails some with EINTR after any stop, though no
//! handler ran (signal(7)), and a traced thread stops even for a signal that it ignores.
//!
//! Such a call is started again, with its whole timeout. So that this cannot go on for ever, the call is
//! followed to its end, and is ended for it one timeout after its first interruption. The kernel does
//! not tell when the call began, so the thread's next calls are followed from their entry: a thread that is
//! interrupted once tends to be interrupted again, and then its timeouts are exact.
//!
//! A sleep goes on through `restart_syscall`, which the program never calls untraced. Where a seccomp filter
//! may forbid that call, the sleep is started again in the same way as the others.

use super::tracer::filters::Filters;
use super::tracer::rest::IO_PGETEVENTS;
use super::{Memory, thread};
use crate::arch::{self, SystemCall};
use crate::model::{Addr, Pid, Tid};
use crate::sys::socket_timeout;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// The kernel starts the call again, unless a signal handler runs. Then it fails with EINTR, as it should.
const RESTART_UNLESS_HANDLED: i64 = -514;
/// The kernel goes on with the call through `restart_syscall`, unless a signal handler runs.
const RESTART_BLOCK: i64 = -516;
const INTERRUPTED: i64 = -libc::EINTR as i64;
/// What a call's result reads as before it has begun.
const NOT_BEGUN: i64 = -libc::ENOSYS as i64;
const TRY_AGAIN: i64 = -libc::EAGAIN as i64;
/// How many of a thread's calls are followed after one with a timeout was interrupted.
const CALLS_TO_TIME: u32 = 100;

/// A thread whose calls are followed from their entry.
struct Timed {
    calls_left: u32,
    /// When its latest call began.
    entered: Instant,
}

struct Restarted {
    call: SystemCall,
    deadline: Instant,
    /// What it gives when its time is up.
    timed_out: i64,
    /// The call has failed with EINTR, and is over unless the thread's next stop is for a signal.
    has_failed: bool,
}

#[derive(Default)]
pub struct Restarts {
    calls: FxHashMap<Tid, Restarted>,
    /// Those for which the thread has yet to be interrupted.
    deadlines: BTreeSet<(Instant, Tid)>,
    timed: FxHashMap<Tid, Timed>,
    pub filters: Filters,
}

impl Restarts {
    /// A thread has stopped for some reason that it would not have noticed untraced.
    pub fn hide_stop(&mut self, pid: Pid, tid: Tid) {
        let Some(call) = thread::system_call(tid) else { return self.forget(tid) };
        let is_unfinished =
            [INTERRUPTED, RESTART_UNLESS_HANDLED, RESTART_BLOCK, NOT_BEGUN].contains(&call.result);
        let is_over = |known: &mut Restarted| {
            std::mem::take(&mut known.has_failed) && call.result == NOT_BEGUN
                || !known.call.is_same(&call)
                || !is_unfinished
        };
        if self.calls.get_mut(&tid).is_some_and(is_over) {
            self.forget(tid);
        }
        if call.result == NOT_BEGUN {
            self.note_entry(tid);
        }
        if !self.must_restart(tid, &call) {
            return;
        }
        if !self.calls.contains_key(&tid)
            && let Some((timeout, timed_out)) = timeout_of(pid, tid, &call)
            && let Some(deadline) = self.start_of(tid, &call).checked_add(timeout)
        {
            self.timed.insert(tid, Timed { calls_left: CALLS_TO_TIME, entered: Instant::now() });
            self.calls.insert(tid, Restarted { call, deadline, timed_out, has_failed: false });
            self.deadlines.insert((deadline, tid));
        }
        match self.calls.get(&tid).filter(|known| known.deadline <= Instant::now()) {
            Some(&Restarted { timed_out, .. }) => {
                thread::set_call_result(tid, timed_out);
                self.forget(tid);
            }
            None => thread::set_call_result(tid, RESTART_UNLESS_HANDLED),
        }
    }

    /// The thread's call has failed with EINTR for a reason that is not tripline's. If that was an ignored
    /// signal, the call keeps its deadline. Otherwise the thread's next call is a new one.
    pub fn forget_unless_signalled(&mut self, tid: Tid) {
        self.calls.entry(tid).and_modify(|known| known.has_failed = true);
    }

    /// Whether the call was interrupted, and the kernel alone would not go on with it as it should.
    fn must_restart(&self, tid: Tid, call: &SystemCall) -> bool {
        match call.result {
            // The descriptor is closed whatever the result, and its number may be another's by now.
            INTERRUPTED => call.number != libc::SYS_close,
            // The kernel starts this call again, but with its whole timeout.
            RESTART_UNLESS_HANDLED => call.number == IO_PGETEVENTS,
            RESTART_BLOCK => {
                call.number != libc::SYS_restart_syscall && !self.filters.allow_restart(tid, call)
            }
            _ => false,
        }
    }

    fn note_entry(&mut self, tid: Tid) {
        match self.timed.get_mut(&tid) {
            Some(Timed { calls_left: 0, .. }) => drop(self.timed.remove(&tid)),
            Some(timed) => *timed = Timed { calls_left: timed.calls_left - 1, entered: Instant::now() },
            None => {}
        }
    }

    /// The moment from which the timeout of an interrupted call counts.
    fn start_of(&self, tid: Tid, call: &SystemCall) -> Instant {
        match self.timed.get(&tid) {
            Some(timed) if time_left_argument(call).is_none() => timed.entered,
            _ => Instant::now(),
        }
    }

    /// Whether the thread must stop at its system calls, for the beginning or the end of one to be seen.
    pub fn follows(&self, tid: Tid) -> bool {
        self.calls.contains_key(&tid) || self.timed.contains_key(&tid)
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        self.forget(tid);
        self.timed.remove(&tid);
    }

    /// A thread whose time is up, and that must be interrupted to be told so.
    pub fn next_overdue(&mut self) -> Option<Tid> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= Instant::now())?;
        self.deadlines.pop_first().map(|(_, tid)| tid)
    }

    fn forget(&mut self, tid: Tid) {
        if let Some(known) = self.calls.remove(&tid) {
            self.deadlines.remove(&(known.deadline, tid));
        }
    }
}

/// The index of the argument through which an interrupted sleep has stored the time that it has left.
fn time_left_argument(call: &SystemCall) -> Option<usize> {
    match call.number {
        libc::SYS_nanosleep if call.arguments[1] != 0 => Some(1),
        libc::SYS_clock_nanosleep if call.arguments[3] != 0 => Some(3),
        _ => None,
    }
}

/// How long the call waits at most, and its result after that.
pub fn timeout_of(pid: Pid, tid: Tid, call: &SystemCall) -> Option<(Duration, i64)> {
    const IORING_ENTER_EXT_ARG: u64 = 1 << 3;
    /// With these flags the timeout is absolute, or is not among the arguments.
    const IORING_OTHER_TIMEOUTS: u64 = 1 << 5 | 1 << 6;
    let &SystemCall { number, arguments, .. } = call;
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
        libc::SYS_nanosleep => timespec(time_left_argument(call).unwrap_or(0)).zip(Some(0)),
        libc::SYS_clock_nanosleep => timespec(time_left_argument(call).unwrap_or(2)).zip(Some(0)),
        // FUTEX_WAIT_BITSET has an absolute timeout, which can be given again as it is.
        libc::SYS_futex if arguments[1] as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT => {
            timespec(3).zip(Some(-i64::from(libc::ETIMEDOUT)))
        }
        // Of the calls that go on through `restart_syscall` only `poll` is left, which not every processor has.
        _ if call.result == RESTART_BLOCK && number != libc::SYS_futex => milliseconds(2).zip(Some(0)),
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
