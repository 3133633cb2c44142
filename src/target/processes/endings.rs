//! Finds out when untraced processes have ended.
//!
//! perf records the exit of each thread, but no record tells of the end of a process, whose leader can exit
//! before its other threads. So `/proc` confirms it. A process is looked at once, shortly after its latest
//! exit record. If it is still alive then, it is polled at every survey. Reporting the ends is left to the
//! caller.

use crate::model::{Pid, Tid};
use crate::target::procfs;
use rustc_hash::{FxHashMap, FxHashSet};

/// A thread's exit is recorded before the thread is dead. This heuristic delay is usually ample for the rest
/// of the way, and a slower process is still found by polling.
const DYING_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct Endings {
    /// Processes whose leader has exited, with the time of their latest exit record. Each gets one look.
    leaderless: FxHashMap<Pid, u64>,
    /// The processes that are looked at in every survey.
    polled: FxHashSet<Pid>,
}

impl Endings {
    /// Has a process polled from now on, because its exit may have no record.
    pub fn poll(&mut self, pid: Pid) {
        self.polled.insert(pid);
    }

    /// Takes in the exit record of a thread of `pid`.
    pub fn thread_exited(&mut self, pid: Pid, tid: Tid, time: u64) {
        if tid == pid.leader() || self.leaderless.contains_key(&pid) {
            self.leaderless.insert(pid, time);
        }
        if tid == pid.leader() {
            self.polled.remove(&pid);
        }
    }

    pub fn forget(&mut self, is_meant: impl Fn(Pid) -> bool) {
        self.leaderless.retain(|&pid, _| !is_meant(pid));
        self.polled.retain(|&pid| !is_meant(pid));
    }

    /// The processes that have just been confirmed dead. The caller must read the records once more, and then
    /// ask [`take_time`](Self::take_time) when each has ended.
    pub fn newly_ended(&mut self, now: u64) -> Vec<Pid> {
        let due = self.leaderless.iter().filter(|(_, latest)| **latest + DYING_NS <= now);
        let (ended, living): (Vec<Pid>, _) = due.map(|(&pid, _)| pid).partition(|&pid| has_ended(pid));
        for pid in living {
            self.leaderless.remove(&pid);
            self.polled.insert(pid);
        }
        ended
    }

    /// Forgets a process that has ended, and returns the time of its last exit record.
    pub fn take_time(&mut self, pid: Pid) -> Option<u64> {
        self.leaderless.remove(&pid)
    }

    /// Takes the polled processes that have ended.
    pub fn survey(&mut self) -> impl Iterator<Item = Pid> {
        self.polled.extract_if(|&pid| has_ended(pid))
    }
}

fn has_ended(pid: Pid) -> bool {
    procfs::live_thread(pid).is_none()
}
