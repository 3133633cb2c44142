//! How made-up threads and processes begin and end: clone, fork, exec and exit.
//!
//! A traced thread has stops for these, and an untraced one leaves records, as perf's side band does.

use super::space::Space;
use super::thread::{Excuse, Exit, SinceRelease, State, Thread};
use super::{FIRST, World};
use crate::model::{Pid, Tid};
use crate::target::{StopReason, TargetEvent};
use std::rc::Rc;

impl World {
    pub(super) fn add_space(&mut self, parent: Option<&Space>) -> Rc<Space> {
        let space = Rc::new(Space::new(self.spaces.len(), parent, self.clock));
        self.spaces.push(space.clone());
        space
    }

    fn add_thread(&mut self, parent: Tid, is_process: bool) -> Tid {
        let nth = self.threads.len();
        let (child, Thread { pid, space, traced, .. }) = (Tid(FIRST.0 + nth as i32), &self.threads[&parent]);
        let mut thread = Thread::new(nth as u64, *pid, space.clone(), *traced);
        if is_process {
            (thread.pid, thread.space) = (Pid(child.0), self.add_space(Some(&thread.space)));
            self.thread(parent).since_release.child = thread.traced.then(|| thread.space.clone());
        }
        let parent = &self.threads[&parent];
        if self.inherits {
            (thread.breakpoints, thread.excuse) = (parent.breakpoints.clone(), parent.excuse);
        } else if !is_process {
            thread.excuse = parent.excuse;
        }
        self.threads.insert(child, thread);
        child
    }

    pub(super) fn clone_task(&mut self, parent: Tid, is_process: bool) {
        let child = self.add_thread(parent, is_process);
        let (parent_pid, pid, traced) =
            (self.thread(parent).pid, self.thread(child).pid, self.thread(parent).traced);
        let event =
            TargetEvent::Cloned { parent_pid, parent, pid, child, shares_memory: !is_process, traced };
        if traced {
            self.thread(parent).news.push_back(event);
            self.stop(parent, StopReason::Held);
            self.stop(child, StopReason::Started);
        } else {
            self.record(event);
        }
    }

    pub(super) fn escape(&mut self, parent: Tid) {
        let tid = self.add_thread(parent, false);
        let thread = self.thread(tid);
        (thread.traced, thread.excuse) = (false, Some(Excuse::OutOfReach));
        let pid = thread.pid;
        self.record(TargetEvent::Escaped { pid, tid });
    }

    pub(super) fn exec(&mut self, tid: Tid) {
        self.kill_others(tid);
        let (space, thread) = (self.add_space(None), self.thread(tid));
        let (pid, traced) = (thread.pid, thread.traced);
        // Only the stop at the entry of `execve` gives a last look at the old memory, and only `pages` takes it.
        thread.space.has_vanished.set(true);
        (thread.space, thread.work, thread.fence) = (space, None, None);
        thread.breakpoints.clear();
        thread.excuse = (!traced).then_some(Excuse::OutOfReach);
        if traced {
            thread.news.push_back(TargetEvent::Exec { pid, traced });
            self.stop(tid, StopReason::Held);
        } else {
            self.record(TargetEvent::Exec { pid, traced });
        }
    }

    pub(super) fn exit(&mut self, tid: Tid, exit: Exit) {
        if exit == Exit::Process {
            self.kill_others(tid);
        }
        let thread = self.thread(tid);
        (thread.exit, thread.since_release) = (Some(exit), SinceRelease::default());
        if thread.traced {
            return self.stop(tid, StopReason::Exiting { signal: None });
        }
        if exit == Exit::Process {
            thread.space.has_vanished.set(true);
        }
        self.die(tid);
    }

    fn kill_others(&mut self, tid: Tid) {
        let pid = self.thread(tid).pid;
        for other in self.living(pid).into_iter().filter(|&other| other != tid) {
            self.die(other);
        }
    }

    pub fn die(&mut self, tid: Tid) {
        if let Some(index) = std::mem::take(&mut self.thread(tid).since_release).store {
            self.stores[index].is_orphaned = true;
        }
        let thread = self.thread(tid);
        (thread.state, thread.work, thread.fault) = (State::Dead, None, None);
        thread.news.retain(|event| matches!(event, TargetEvent::Cloned { .. }));
        let pid = thread.pid;
        if thread.traced {
            return thread.news.push_back(TargetEvent::ThreadExited(tid));
        }
        if self.inherits {
            self.record(TargetEvent::ThreadExited(tid));
            if self.living(pid).is_empty() {
                self.ended.push(pid);
            }
        }
    }
}
