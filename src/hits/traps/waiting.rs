//! The queue of finished accesses that wait to be judged, in the order of their traps.
//!
//! An access by one of several running threads waits here, because a later trap can show that it was
//! part of a race (see `values/races.rs`). Every other access passes through at once, unless
//! earlier ones are waiting. Callers release the queue before they report anything that must come after it.

use super::candidate::CandidateHit;
use crate::hits::values::overlap;
use crate::plan::{MAX_TRAP_DELAY_NS, Response};
use std::collections::VecDeque;

/// The queue keeps no more than this many accesses, so that its memory is bounded at any rate of hits.
const MAX_WAITING: usize = 4096;
/// A heuristic that bounds the search for raced accesses: threads that take turns on some bytes are not followed back
/// across a longer run of accesses to other bytes.
const LONGEST_TURN_NS: u64 = 200_000;

#[derive(Default)]
pub struct Waiting {
    queue: VecDeque<CandidateHit>,
    /// The number of accesses at the front that may be judged whatever their age.
    released: usize,
    /// The time of the latest trap in the queue.
    latest_ns: u64,
}

impl Waiting {
    pub fn push(&mut self, candidate: CandidateHit) {
        // A thread that holds at its traps has stopped already, and is let go in this turn of the loop.
        let is_urgent = candidate.breakpoint.response == Response::Hold;
        self.latest_ns = self.latest_ns.max(candidate.trap.time_ns);
        self.queue.push_back(candidate);
        if is_urgent {
            self.released = self.queue.len();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Releases the accesses up to the last one for which `is_due` holds.
    pub fn release_through(&mut self, is_due: impl Fn(&CandidateHit) -> bool) {
        if let Some(last) = self.queue.iter().rposition(is_due) {
            self.released = self.released.max(last + 1);
        }
    }

    /// The oldest access, if it need not wait any longer.
    pub fn pop(&mut self) -> Option<CandidateHit> {
        let first = self.queue.front()?;
        let is_due = !first.awaits_rivals
            || self.released > 0
            || self.queue.len() > MAX_WAITING
            || first.trap.time_ns + MAX_TRAP_DELAY_NS <= self.latest_ns;
        if !is_due {
            return None;
        }
        self.released = self.released.saturating_sub(1);
        self.queue.pop_front()
    }

    /// Drops the values of the accesses that the write `late` may have come before. They are those after `since_ns`,
    /// and earlier ones for as long as threads take turns, since each of those may have read the value of the next.
    pub fn doubt_before(&mut self, late: &CandidateHit, since_ns: u64) {
        let mut next = late.trap.tid;
        for earlier in self.queue.iter_mut().rev() {
            if earlier.value != late.value || !overlap(&earlier.seen.proof.span, &late.seen.proof.span) {
                if earlier.trap.time_ns + LONGEST_TURN_NS < since_ns {
                    break;
                }
                continue;
            }
            let takes_turns = earlier.trap.tid != next && !earlier.is_doubted;
            if earlier.trap.time_ns <= since_ns && !takes_turns {
                break;
            }
            if earlier.awaits_rivals {
                earlier.doubt();
            }
            next = earlier.trap.tid;
        }
    }
}
