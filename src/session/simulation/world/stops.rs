//! The made-up ptrace: stops threads, hands their stops out in any order that Linux allows, and releases them.

use super::World;
use super::syscalls::SyscallKind;
use super::thread::{SinceRelease, State, Thread, Work};
use crate::model::Tid;
use crate::target::{ProcessExit, StopReason, SyscallEvent, TargetEvent};

impl World {
    pub fn seize(&mut self, tid: Tid) {
        let thread = self.thread(tid);
        thread.traced = true;
        thread.announced = true;
    }

    /// Stops a traced thread that is running. If it waits for a page, it will fault again once it is released.
    pub(super) fn stop(&mut self, tid: Tid, reason: StopReason) {
        let thread = self.thread(tid);
        if thread.traced && thread.state == State::Running {
            (thread.state, thread.fault) = (State::Stopping, None);
            (thread.is_interrupted, thread.is_stop_noticed) = (false, false);
            thread.news.push_back(TargetEvent::Stopped { tid, reason });
        }
    }

    /// Stops a traced thread as soon as it can stop. Inside a syscall, that is when the syscall is over.
    pub fn interrupt(&mut self, tid: Tid) {
        let thread = self.thread(tid);
        match &mut thread.work {
            Some(Work::Syscall { wakes_at, .. }) if thread.traced && thread.state == State::Running => {
                (*wakes_at, thread.is_interrupted) = (0, true);
                self.advance(tid);
            }
            _ => self.stop(tid, StopReason::Held),
        }
    }

    /// Lets a thread go on from a stop that has been handed out.
    pub fn release(&mut self, tid: Tid) {
        let is_wanted =
            self.syscall_reasons.iter().any(|reason| reason.thread().is_none_or(|own| own == tid));
        let thread = self.thread(tid);
        if thread.state != State::Held {
            return;
        }
        (thread.state, thread.since_release) = (State::Running, SinceRelease::default());
        thread.syscalls.are_on = thread.traced && is_wanted;
        if !thread.syscalls.are_on {
            thread.syscalls.in_flight = None;
        }
        match thread.work {
            _ if thread.exit.is_some() => self.die(tid),
            // No write may come between the last look at the memory and its end.
            Some(Work::Syscall { kind: SyscallKind::Exec, .. }) => self.advance(tid),
            _ => {}
        }
    }

    pub fn has_news(&self) -> bool {
        self.threads.values().any(|thread| !thread.news.is_empty())
    }

    /// Whether the next event of a thread can be handed out now.
    fn is_ready(&self, tid: Tid, thread: &Thread) -> bool {
        let mut others =
            self.threads.iter().filter(|&(&id, other)| id != tid && other.pid == thread.pid && other.traced);
        match thread.news.front() {
            // An exec waits for the other threads to have gone.
            Some(TargetEvent::Exec { .. }) => others.next().is_none(),
            // In Linux a killed leader has an exit stop too, which gives a last look at the memory. Here it has
            // none, so the stop of the thread that has killed it comes last instead.
            Some(TargetEvent::Stopped { reason: StopReason::Exiting { .. }, .. })
                if tid != thread.pid.leader() =>
            {
                self.threads[&thread.pid.leader()].is_alive() || others.next().is_none()
            }
            news => news.is_some() && thread.announced,
        }
    }

    /// The news of any one thread, or for a while of none.
    pub fn take_news(&mut self) -> Vec<TargetEvent> {
        let ready = self.threads_that(|tid, thread| self.is_ready(tid, thread));
        let Some(&tid) = ready.get(self.below(ready.len() + 1)) else { return Vec::new() };
        let mut news: Vec<TargetEvent> = self.thread(tid).news.drain(..).collect();
        if let Some(&TargetEvent::Cloned { child, .. }) = news.first() {
            self.thread(child).announced = true;
        }
        let thread = self.thread(tid);
        let pid = thread.pid;
        if thread.state == State::Stopping {
            thread.state = State::Held;
            thread.syscalls.reported = thread.syscalls.queued.take();
            thread.syscalls.in_flight = thread.syscalls.reported.and_then(SyscallEvent::entry);
        } else {
            thread.traced = false;
            if !self.threads.values().any(|other| other.pid == pid && other.traced) {
                news.push(TargetEvent::ProcessExited { pid, exit: Some(ProcessExit::Code(0)) });
            }
        }
        news
    }
}
