//! Tells whether another thread may have written a place between an access and its trap, or between
//! the previous trap and the access. The values that rest on memory are unknown in either case.
//!
//! A write is *in flight* from its instruction until its trap has read memory. Where threads are held
//! at their traps, tripline can ask whether any other thread has one in flight, and the answer is
//! exact. Where they run on, a write in flight shows only when its own trap arrives: memory then
//! contradicts the instruction, or has not changed. So the assembler keeps each hit back for
//! [`MAX_TRAP_DELAY_NS`], and a [`Ruling::Raced`] takes the values from those that the write may
//! have come before.
//!
//! That delay is a heuristic. A trap follows its instruction within microseconds, unless a hypervisor
//! takes the CPU away in between. Where memory is not read at all, as under `sample`, nearness in time
//! is the only evidence there is.

use crate::explain::AccessValues;
use crate::model::{Access, Moment, Tid, Trap};
use crate::plan::{MAX_TRAP_DELAY_NS, USUAL_TRAP_DELAY_NS};
use std::ops::Range;

/// After a race the threads may go on in step, each reading the other's next value. Accesses are
/// doubted for this long afterwards, even if memory agrees with them.
const DOUBT_NS: u64 = 1_000_000;
/// For this long after a race, accesses are taken to overlap if they are within the longest delay.
const WARINESS_NS: u64 = 10 * MAX_TRAP_DELAY_NS;

/// The longest that a thread is taken to wait at its trap before tripline looks at it, on a busy machine.
const MAX_HOLD_DELAY_NS: u64 = 1_000_000_000;

/// What is known at one trap of its *rivals*, which are the other threads that can write the place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rivals {
    /// There is no other thread.
    Absent,
    /// The other threads are held at their traps, and none has a write to these bytes in flight.
    Idle,
    /// No other watched thread has a write in flight, but other processes can write the memory unseen.
    Unwatched,
    /// No armed thread has a write in flight, but some thread of the process has no breakpoint on the place.
    Unarmed,
    /// Another thread has a write in flight.
    InFlight,
    /// There are other threads, which run on after their traps.
    Unknown,
}

/// How far the values of an access can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    /// No other thread is involved, so whatever memory holds is the result of this access.
    Alone,
    /// Nothing speaks against the values so far.
    Plausible,
    /// Only what the registers prove of this access is certain.
    Doubted,
    /// The access is doubted, and it may also have come before any of those that trapped after `since_ns`.
    Raced { since_ns: u64 },
}

/// A thread's latest write to some bytes of the place.
struct Write {
    tid: Tid,
    span: Range<usize>,
    time_ns: u64,
    /// True if the new value was taken from memory without a check.
    is_unchecked: bool,
    /// True if tripline has asked at the write's trap whether another write was in flight.
    is_exact: bool,
    /// Another thread that has since read its value, and whose next write therefore comes after it.
    read_by: Option<Tid>,
}

#[derive(Default)]
pub struct Races {
    /// The writes of the last [`MAX_TRAP_DELAY_NS`].
    writes: Vec<Write>,
    /// The bytes and the time of the latest race.
    latest: Option<(Range<usize>, u64)>,
    /// The bytes on which a held thread has found a write in flight, until one finds none.
    contested: Option<Range<usize>>,
    /// The thread and the time of the latest write that was recorded while other threads ran, as a syscall's is.
    /// Its reading of memory may have had the write of a thread in it that was still waiting to be looked at.
    latest_recorded: Option<(Tid, u64)>,
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn hull(a: &Range<usize>, b: Option<&Range<usize>>) -> Range<usize> {
    b.map_or(a.clone(), |b| a.start.min(b.start)..a.end.max(b.end))
}

/// Whether the access may have changed the place. A read and a failed compare-and-swap have not.
pub fn may_change(seen: &AccessValues) -> bool {
    seen.access != Access::Read && seen.proof.changes() != Some(false)
}

impl Races {
    /// The bytes for which [`rule`](Self::rule) must know whether a write is in flight, at an access to `span`.
    pub fn bytes_at_stake(&self, span: &Range<usize>) -> Range<usize> {
        hull(span, self.contested.as_ref())
    }

    /// Notes that memory was found quiet, with no write in flight.
    pub fn settle(&mut self) {
        self.contested = None;
    }

    /// Whether a trap of another thread that came earlier has read these bytes later than `trap` did.
    pub fn is_overtaken(&self, trap: &Trap, span: &Range<usize>) -> bool {
        let is_later = |write: &Write| {
            write.time_ns > trap.time_ns && write.tid != trap.tid && overlap(&write.span, span)
        };
        !trap.held && self.writes.iter().any(is_later)
    }

    /// Judges an access, and remembers it for the next. `is_exact` says that `rivals` comes from asking the
    /// other threads, each of which is held at its traps.
    pub fn rule(&mut self, trap: &Trap, seen: &AccessValues, rivals: Rivals, is_exact: bool) -> Ruling {
        let (span, now) = (&seen.proof.span, trap.time_ns);
        self.writes.retain(|write| write.time_ns + MAX_TRAP_DELAY_NS > now);
        let was_contested = self.contested.as_ref().is_some_and(|contested| overlap(contested, span));
        if rivals == Rivals::InFlight {
            self.contested = Some(self.bytes_at_stake(span));
        } else if is_exact {
            self.contested = None;
        }
        let has_rival =
            self.writes.iter().any(|write| write.tid != trap.tid && !(is_exact && write.is_exact));
        let may_have_read = |(tid, time): (Tid, u64)| tid != trap.tid && time + MAX_HOLD_DELAY_NS > now;
        let is_hidden = seen.proof.is_unchanged && !seen.proof.gives(Moment::Old);
        let may_have_been_read =
            is_exact && may_change(seen) && is_hidden && self.latest_recorded.is_some_and(may_have_read);
        if rivals == Rivals::Unknown {
            self.latest_recorded = Some((trap.tid, now));
        }
        // No trap will ever show that an unarmed thread has written on top of an update such as `xadd`.
        let is_unverifiable = rivals == Rivals::Unarmed && seen.proof.is_unchecked_update();
        let ruling = if rivals == Rivals::InFlight || was_contested || may_have_been_read || is_unverifiable {
            Ruling::Doubted
        } else if matches!(rivals, Rivals::Absent | Rivals::Idle)
            && !has_rival
            && !is_within(trap.dropped.rival_ns, now, MAX_TRAP_DELAY_NS)
        {
            Ruling::Alone
        } else if self.shows_race(trap, seen, is_exact) {
            self.note_race(trap, seen)
        } else if self.follows_race(trap, span) && rivals == Rivals::Unknown {
            Ruling::Doubted
        } else {
            Ruling::Plausible
        };
        if may_change(seen) {
            let (tid, span, is_unchecked) = (trap.tid, span.clone(), seen.proof.is_unchecked);
            self.writes.retain(|write| (write.tid, &write.span) != (tid, &span));
            self.writes.push(Write { tid, span, time_ns: now, is_unchecked, is_exact, read_by: None });
        } else if seen.proof.gives(Moment::Old) && !seen.proof.is_contradicted && seen.old.is_complete() {
            for write in self.writes.iter_mut().filter(|write| write.span == *span) {
                write.read_by = Some(trap.tid);
            }
        }
        ruling
    }

    fn raced_within(&self, span: &Range<usize>, now: u64, period: u64) -> bool {
        self.latest.as_ref().is_some_and(|(bytes, time)| overlap(bytes, span) && time + period > now)
    }

    fn follows_race(&self, trap: &Trap, span: &Range<usize>) -> bool {
        self.raced_within(span, trap.time_ns, DOUBT_NS)
            || is_within(trap.dropped.raced_ns, trap.time_ns, DOUBT_NS)
    }

    /// Whether the trap gives evidence of a race: memory contradicts it, or it is too near another thread's write.
    fn shows_race(&self, trap: &Trap, seen: &AccessValues, is_exact: bool) -> bool {
        let (proof, now) = (&seen.proof, trap.time_ns);
        // The kernel's filter remembers the whole place as it reads it, with other threads' writes in it.
        if proof.is_contradicted || proof.differs_elsewhere && trap.previous.is_some() {
            return true;
        }
        if is_exact {
            return false;
        }
        // Without a reading of memory, nothing would show that two traps have come in the wrong order.
        let is_wary = proof.memory.is_none() || self.raced_within(&proof.span, now, WARINESS_NS);
        let delay = if is_wary { MAX_TRAP_DELAY_NS } else { USUAL_TRAP_DELAY_NS };
        let is_near = |write: &&Write| {
            write.tid != trap.tid
                && write.read_by != Some(trap.tid)
                && overlap(&write.span, &proof.span)
                && write.time_ns + delay > now
        };
        let mut near = self.writes.iter().filter(is_near).peekable();
        let has_near_rival = near.peek().is_some() || is_within(trap.dropped.rival_ns, now, delay);
        if proof.memory.is_none() {
            return has_near_rival;
        }
        // An unchanged place may already have had this write in it at the previous trap. Or it has
        // another thread's write in it now, which has come on top of this one.
        let is_hidden = proof.is_unchanged && !proof.gives(Moment::Old);
        self.is_overtaken(trap, &proof.span)
            || is_hidden && (proof.is_unchecked && has_near_rival || near.any(|write| write.is_unchecked))
    }

    /// Remembers a race, and works out how far back it reaches.
    fn note_race(&mut self, trap: &Trap, seen: &AccessValues) -> Ruling {
        let proof = &seen.proof;
        // A read that is merely late puts no write's values in doubt.
        if !may_change(seen) {
            return Ruling::Doubted;
        }
        let is_anywhere = proof.differs_elsewhere && trap.previous.is_some();
        let span = if is_anywhere { 0..usize::MAX } else { proof.span.clone() };
        let earlier = self.latest.as_ref().filter(|(_, time)| time + DOUBT_NS > trap.time_ns);
        self.latest = Some((hull(&span, earlier.map(|(bytes, _)| bytes)), trap.time_ns));
        let own = self.writes.iter().filter(|write| write.tid == trap.tid).map(|write| write.time_ns);
        let delay = if proof.is_contradicted { MAX_TRAP_DELAY_NS } else { self.delay_without_proof(trap) };
        Ruling::Raced { since_ns: own.max().unwrap_or(0).max(trap.time_ns.saturating_sub(delay)) }
    }

    /// How far back a race reaches that is only suspected: to the latest write of another thread.
    fn delay_without_proof(&self, trap: &Trap) -> u64 {
        let rivals = self.writes.iter().filter(|write| write.tid != trap.tid);
        let latest = rivals.map(|write| write.time_ns).max().unwrap_or(trap.time_ns);
        trap.time_ns.saturating_sub(latest) + USUAL_TRAP_DELAY_NS
    }
}

/// Whether `time` is less than `period` before `now`. Zero stands for never.
fn is_within(time: u64, now: u64, period: u64) -> bool {
    time != 0 && time + period > now
}

#[cfg(test)]
mod tests;
