//! Collects wait statuses from the kernel, cheaply and fairly.
//!
//! `waitpid(-1)` scans every traced thread, whereas asking for one thread by its ID takes constant time. So
//! the threads that are likely to have stopped are asked first. What a status means is left to `stops`.

use super::tracee::{TraceeState, Tracees};
use crate::model::Tid;
use crate::sys::ptrace::{self, Status};
use std::collections::VecDeque;

/// With few threads, this many stops pass between two rounds in which every running thread is asked.
const MIN_STOPS_PER_ROUND: usize = 8;

#[derive(Default)]
pub struct WaitQueue {
    /// The statuses that have been taken from the kernel and not reported yet, oldest first.
    pub queued: VecDeque<(Tid, Status)>,
    /// The threads that are expected to stop soon.
    pub likely: VecDeque<Tid>,
    last_stopped: Option<Tid>,
    stops_since_round: usize,
}

fn wait_now(tid: Tid) -> Option<(Tid, Status)> {
    ptrace::wait(tid.0, false).ok().flatten().map(|(tid, status)| (Tid(tid), status))
}

impl WaitQueue {
    /// The next status of any traced thread or child, if there is one. Never blocks.
    pub fn next(&mut self, tracees: &Tracees) -> Option<(Tid, Status)> {
        // Both ways of asking favour the same threads, so one that stops without pause would starve the
        // others. Now and then every running thread therefore gets a turn.
        if self.stops_since_round >= tracees.iter().len().max(MIN_STOPS_PER_ROUND) {
            self.stops_since_round = 0;
            self.likely.extend(tracees.matching(|tracee| tracee.state == TraceeState::Running));
        }
        let next = (self.queued.pop_front())
            .or_else(|| std::iter::from_fn(|| self.likely.pop_front()).find_map(wait_now))
            .or_else(|| wait_now(self.last_stopped.take()?))
            .or_else(|| wait_now(Tid(-1)))?;
        self.last_stopped = Some(next.0);
        self.stops_since_round += 1;
        Some(next)
    }

    /// The position in [`queued`](Self::queued) of the thread's first status that `is_wanted`.
    pub fn find(&self, tid: Tid, is_wanted: impl Fn(Status) -> bool) -> Option<usize> {
        self.queued.iter().position(|&(stopped, status)| stopped == tid && is_wanted(status))
    }
}
