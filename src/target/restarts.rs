//! Undoes what a stop does to a blocking call. Linux fails some with EINTR after any stop, though no
//! handler ran (signal(7)), and a traced thread stops even for a signal that it ignores.
//!
//! Such a call is started again, with its whole timeout. So that this cannot go on for ever, the call is
//! followed to its end, and is ended for it one timeout after its first interruption.

use super::{Memory, thread};
use crate::arch::{self, SystemCall};
use crate::model::{Addr, Pid, Tid};
use crate::sys::socket_timeout;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// The kernel starts the call again, unless a signal handler runs. Then it fails with EINTR, as it should.
const RESTART_UNLESS_HANDLED: i64 = -514;
const INTERRUPTED: i64 = -libc::EINTR as i64;
/// What a call's result reads as before it has begun.
const NOT_BEGUN: i64 = -libc::ENOSYS as i64;
const TRY_AGAIN: i64 = -libc::EAGAIN as i64;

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
}

impl Restarts {
    /// A thread has stopped for some reason that it would not have noticed untraced.
    pub fn hide_stop(&mut self, pid: Pid, tid: Tid) {
        let Some(call) = thread::system_call(tid) else { return self.forget(tid) };
        let is_unfinished = [INTERRUPTED, RESTART_UNLESS_HANDLED, NOT_BEGUN].contains(&call.result);
        let is_over = |known: &mut Restarted| {
            std::mem::take(&mut known.has_failed) && call.result == NOT_BEGUN
                || !known.call.is_same(&call)
                || !is_unfinished
        };
        if self.calls.get_mut(&tid).is_some_and(is_over) {
            self.forget(tid);
        }
        // The descriptor is closed whatever the result, and its number may be another's by now.
        if call.result != INTERRUPTED || call.number == libc::SYS_close {
            return;
        }
        if !self.calls.contains_key(&tid)
            && let Some((timeout, timed_out)) = timeout_of(pid, tid, &call)
            && let Some(deadline) = Instant::now().checked_add(timeout)
        {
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

    /// Whether the thread must stop at its system calls, for the end of one to be seen.
    pub fn follows(&self, tid: Tid) -> bool {
        self.calls.contains_key(&tid)
    }

    /// A thread whose time is up, and that must be interrupted to be told so.
    pub fn next_overdue(&mut self) -> Option<Tid> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= Instant::now())?;
        self.deadlines.pop_first().map(|(_, tid)| tid)
    }

    pub fn forget(&mut self, tid: Tid) {
        if let Some(known) = self.calls.remove(&tid) {
            self.deadlines.remove(&(known.deadline, tid));
        }
    }
}

/// How long the call waits at most, and its result after that.
fn timeout_of(
    pid: Pid,
    tid: Tid,
    &SystemCall { number, arguments, .. }: &SystemCall,
) -> Option<(Duration, i64)> {
    let timespec = |index: usize| {
        let (memory, addr) = (Memory::of_thread(tid).ok()?, Addr::new(arguments[index]));
        Duration::from_secs(memory.word(addr)?).checked_add(Duration::from_nanos(memory.word(addr + 8)?))
    };
    let receiving = |index: usize| socket_timeout(pid.0, arguments[index] as i32, libc::SO_RCVTIMEO);
    let sending = |index: usize| socket_timeout(pid.0, arguments[index] as i32, libc::SO_SNDTIMEO);
    let milliseconds = || u64::try_from(arguments[3] as i32).ok().map(Duration::from_millis);
    match number {
        _ if number == libc::SYS_epoll_pwait || Some(number) == arch::EPOLL_WAIT => {
            milliseconds().zip(Some(0))
        }
        libc::SYS_epoll_pwait2 => timespec(3).zip(Some(0)),
        libc::SYS_io_getevents => timespec(4).zip(Some(0)),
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
