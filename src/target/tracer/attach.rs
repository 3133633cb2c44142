//! Attaches to the threads of a running process with `PTRACE_SEIZE`.
//!
//! The process goes on meanwhile, so its threads may be created, end or call exec at any moment. One call of
//! `seize_threads` deals with one listing of them, and the caller repeats it until no thread is new. Seizing
//! does not stop a thread: holding it is left to the caller.

use super::permissions::trace_refusal;
use super::tracee::TraceeState;
use super::{HOLD_PATIENCE, Tracer};
use crate::model::{Error, Pid, Result, Tid};
use crate::sys::ptrace::{self, Status};
use crate::target::{ThreadControl, procfs};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

/// Returns false if the thread has ended, or is traced already because a traced thread has just created it.
fn seize(tid: Tid) -> Result<bool> {
    // While a thread calls exec, its leader is for a moment neither alive nor seen to be dead.
    let mut retries = 0..20;
    loop {
        let Err(errno) = ptrace::seize(tid.0) else { return Ok(true) };
        match procfs::tracer_of(tid) {
            tracer if tracer == Some(procfs::own_tid()) || procfs::is_dead(tid) => return Ok(false),
            None if retries.next().is_some() => std::thread::sleep(Duration::from_millis(1)),
            _ => return Err(trace_refusal(tid, errno)),
        }
    }
}

/// Runs `work` while a second thread reaps the dead threads of `pid`, and returns their statuses too.
///
/// Without that, a seize and an exec would wait for each other. The exec holds the lock that the seize needs,
/// and waits until the other threads are gone. But a traced thread stays until its tracer has reaped it.
fn while_reaping<T>(pid: Pid, work: impl FnOnce() -> T) -> Result<(T, Vec<(Tid, Status)>)> {
    let (working, done) = channel::<()>();
    let reap = move || {
        let mut reaped = Vec::new();
        while done.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            let threads = procfs::threads(pid).unwrap_or_default().into_iter();
            let dead = threads.filter(|&tid| tid != pid.leader() && procfs::is_dead(tid));
            reaped.extend(dead.filter_map(|tid| Some((tid, ptrace::reap(tid.0)?))));
        }
        reaped
    };
    let reaper =
        std::thread::Builder::new().spawn(reap).map_err(|error| Error::no_task("a thread", &error))?;
    let result = work();
    drop(working);
    Ok((result, reaper.join().unwrap_or_default()))
}

impl Tracer {
    /// Seizes the threads of `pid` that are not traced yet. Returns true if there may be more.
    pub(in crate::target) fn seize_threads(&mut self, pid: Pid) -> Result<bool> {
        let mut tids = procfs::threads(pid).map_err(|error| procfs::unreadable(pid.leader(), &error))?;
        self.forget_replaced_leader(pid);
        if self.owns_debug_registers && !self.traces_process(pid) {
            self.transparency.trap_signal.process_began(pid, false);
        }
        tids.retain(|&tid| !self.knows(tid));
        let mut must_look_again = false;
        let seize_one = |tid| {
            let is_seized = seize(tid)?;
            // A thread that has vanished may have called exec, and live on under its leader's ID.
            let has_vanished = procfs::pid_of(tid).is_none();
            must_look_again |= is_seized || has_vanished;
            if is_seized {
                match self.tracees.get_mut(pid.leader()) {
                    _ if !has_vanished => self.insert(pid, tid, TraceeState::Running),
                    Some(leader) => leader.state = TraceeState::Running,
                    None => self.insert(pid, pid.leader(), TraceeState::Running),
                }
            }
            Ok(())
        };
        let (result, reaped) = while_reaping(pid, || tids.into_iter().try_for_each(seize_one))?;
        reaped.into_iter().for_each(|(tid, status)| self.queue(tid, status));
        result.map(|()| must_look_again)
    }

    /// Forgets a leader that is no longer the thread that was seized. If an untraced thread calls exec, the
    /// leader goes without any wait status, and that thread takes over its ID.
    pub(in crate::target) fn forget_replaced_leader(&mut self, pid: Pid) {
        let leader = pid.leader();
        if self.knows(leader)
            && !procfs::is_own_tracee(leader)
            && self.command != Some(pid)
            && procfs::pid_of(leader).is_some()
        {
            self.waits.queued.retain(|&(tid, _)| tid != leader);
            self.remove(leader);
        }
    }

    /// Attaches to a process whose tripline has died, clears its debug registers, and detaches again.
    pub(super) fn rescue(pid: Pid) -> Result<()> {
        let mut tracer = Self { owns_debug_registers: true, ..Self::default() };
        // One listing is enough, because a thread that is created later starts with empty debug registers.
        let seized = tracer.seize_threads(pid);
        tracer.threads_of(pid).into_iter().for_each(|tid| tracer.detach_soon(tid, false));
        let start = Instant::now();
        while !tracer.traced().is_empty() && start.elapsed() < HOLD_PATIENCE * 4 {
            tracer.poll(&mut Vec::new());
            std::thread::sleep(Duration::from_micros(100));
        }
        seized.map(drop)
    }
}
