//! The processes that descend from a command, followed by polling `/proc`.
//!
//! A process that is started and orphaned between two polls is missed. Reaping is left to the caller.

use crate::model::{Pid, Tid};
use crate::sys::ptrace;
use crate::target::procfs;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How long a process gets to tidy up after SIGTERM, and then to die of SIGKILL.
const GRACE: Duration = Duration::from_secs(1);

pub struct ProcessTree {
    pub processes: BTreeSet<Pid>,
}

impl ProcessTree {
    /// Forgets the processes that have ended, and adds the children of the others. Returns whether any are left.
    pub fn refresh(&mut self) -> bool {
        let mut fresh = Vec::from_iter(self.processes.iter().copied());
        while let Some(pid) = fresh.pop() {
            let children = threads_of(pid).into_iter().flat_map(procfs::children);
            fresh.extend(Vec::from_iter(children.filter(|&child| self.processes.insert(child))));
        }
        self.processes.retain(|&pid| procfs::live_thread(pid).is_some());
        !self.processes.is_empty()
    }

    pub fn is_asleep(&self) -> bool {
        self.processes
            .iter()
            .copied()
            .flat_map(threads_of)
            .all(|tid| procfs::is_asleep(tid) || procfs::is_dead(tid))
    }

    /// Sends SIGTERM to every process, and SIGKILL to those that outlast [`GRACE`]. `tend` is called meanwhile.
    pub fn terminate(&mut self, mut tend: impl FnMut()) {
        for signal in [libc::SIGTERM, libc::SIGKILL] {
            let (give_up, mut signalled) = (Instant::now() + GRACE, BTreeSet::new());
            while self.refresh() && Instant::now() < give_up {
                for &pid in self.processes.iter().filter(|&&pid| signalled.insert(pid)) {
                    let _ = ptrace::signal_process(pid.0, signal);
                }
                std::thread::sleep(Duration::from_millis(2));
                tend();
            }
        }
    }
}

fn threads_of(pid: Pid) -> Vec<Tid> {
    procfs::threads(pid).unwrap_or_default()
}
