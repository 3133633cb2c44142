//! Keeps attaching from deadlocking with an exec. That holds the lock which a seize waits for, and
//! itself waits until the other threads are gone; but a traced one stays until its tracer has reaped it.

use super::procfs;
use crate::model::{Error, Pid, Result, Tid};
use crate::sys::ptrace::{self, Status};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(20);

/// Runs `work` while another thread reaps the dead threads of `pid`, and gives their statuses too.
pub fn while_reaping<T>(pid: Pid, work: impl FnOnce() -> T) -> Result<(T, Vec<(Tid, Status)>)> {
    let (working, done) = channel::<()>();
    let reap = move || {
        let mut reaped = Vec::new();
        while done.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            let others =
                procfs::threads(pid).unwrap_or_default().into_iter().filter(|&tid| tid != pid.leader());
            let dead = others.filter(|&tid| procfs::is_dead(tid));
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
