//! Finds the ends of processes that are not traced. No record tells of one: a leader can exit before its
//! threads.

use crate::model::Pid;
use crate::target::procfs;
use rustc_hash::{FxHashMap, FxHashSet};

/// A thread's exit is recorded before it is dead. This is ample for the rest of the way.
const DYING_NS: u64 = 20_000_000;

#[derive(Default)]
pub struct Endings {
    /// Processes whose leader has exited, with the time of their latest exit record. Each gets one look.
    leaderless: FxHashMap<Pid, u64>,
    /// Those that get a look at every survey.
    polled: FxHashSet<Pid>,
}

impl Endings {
    /// For a process whose exit may have no record.
    pub fn poll(&mut self, pid: Pid) {
        self.polled.insert(pid);
    }

    pub fn leader_exited(&mut self, pid: Pid, time: u64) {
        self.polled.remove(&pid);
        self.leaderless.insert(pid, time);
    }

    pub fn thread_exited(&mut self, pid: Pid, time: u64) {
        self.leaderless.entry(pid).and_modify(|latest| *latest = time);
    }

    pub fn forget(&mut self, is_meant: impl Fn(Pid) -> bool) {
        self.leaderless.retain(|&pid, _| !is_meant(pid));
        self.polled.retain(|&pid| !is_meant(pid));
    }

    /// The leaderless that have ended. Once the records are read again, [`take_time`](Self::take_time) tells
    /// when.
    pub fn newly_ended(&mut self, now: u64) -> Vec<Pid> {
        let due = self.leaderless.iter().filter(|(_, latest)| **latest + DYING_NS <= now);
        let (ended, living): (Vec<Pid>, _) = due.map(|(&pid, _)| pid).partition(|&pid| has_ended(pid));
        for pid in living {
            self.leaderless.remove(&pid);
            self.polled.insert(pid);
        }
        ended
    }

    pub fn take_time(&mut self, pid: Pid) -> Option<u64> {
        self.leaderless.remove(&pid)
    }

    /// The polled that have ended.
    pub fn survey(&mut self) -> impl Iterator<Item = Pid> {
        self.polled.extract_if(|&pid| has_ended(pid))
    }
}

fn has_ended(pid: Pid) -> bool {
    procfs::live_thread(pid).is_none()
}
