//! Notices the threads and children of a traced process that have escaped tracing.
//!
//! ptrace does not follow a child that is created with `CLONE_UNTRACED`. Such an *outsider* cannot be
//! watched, so it must be reported as a gap, once. perf's side band reports every child. Without a complete
//! side band, two heuristics stand in: `/proc` is searched now and then, and each SIGCHLD is checked. Both
//! miss a thread that lives only briefly.

use crate::model::{Pid, Tid};
use crate::sys::monotonic_ns;
use crate::target::{StopReason, TargetEvent, ThreadControl, Tracer, procfs};
use rustc_hash::FxHashSet;

#[derive(Default)]
pub struct Outsiders {
    /// The untraced threads that have been reported, or that need no report.
    pub known: FxHashSet<Tid>,
    /// The traced children whose SIGCHLD has not been seen yet. This is kept only for a command that was
    /// launched without perf.
    pub traced_children: Option<FxHashSet<Pid>>,
    next_search: u64,
}

impl Outsiders {
    /// Returns the event for an outsider, unless that is known already.
    pub fn report(&mut self, pid: Pid, tid: Tid) -> Option<TargetEvent> {
        if self.known.insert(tid) { Some(TargetEvent::Escaped { pid, tid }) } else { None }
    }

    /// Looks in an event of the tracer's for an outsider that has ended before any search for it. The SIGCHLD
    /// that its parent gets still names it.
    pub fn find_in(&mut self, event: &TargetEvent) -> Option<TargetEvent> {
        let children = self.traced_children.as_mut()?;
        match *event {
            TargetEvent::Cloned { parent_pid, pid, .. } if pid != parent_pid => drop(children.insert(pid)),
            TargetEvent::Stopped { tid, reason: StopReason::Signal(info) } => {
                let child = Pid(info.ended_child()?);
                // In a nested pid namespace the child has another number.
                if !children.remove(&child) && procfs::innermost_id(tid) == Some(tid.0) {
                    return self.report(child, child.leader());
                }
            }
            _ => {}
        }
        None
    }

    /// Searches `/proc` for outsiders, but for no more than a hundredth of the time.
    pub fn search(&mut self, tracer: &Tracer, follows_forks: bool, events: &mut Vec<TargetEvent>) {
        let (start, mut found) = (monotonic_ns(), Vec::new());
        if start < self.next_search {
            return;
        }
        for threads in tracer.traced().chunk_by(|a, b| a.0 == b.0) {
            let pid = threads[0].0;
            found.extend(procfs::threads(pid).unwrap_or_default().into_iter().map(|tid| (pid, tid)));
            if follows_forks {
                let children = threads.iter().flat_map(|&(_, tid)| procfs::children(tid));
                found.extend(children.map(|child| (child, child.leader())));
            }
        }
        for (pid, tid) in found {
            let is_known = tracer.knows(tid) || self.known.contains(&tid);
            if !is_known && !procfs::is_own_tracee(tid) && !procfs::is_dead(tid) {
                events.extend(self.report(pid, tid));
            }
        }
        self.next_search = start + (monotonic_ns() - start) * 100;
    }
}
