//! Puts traps, the target's events and the loop's own appointments into one order: that of time.
//!
//! So whatever a thread did before it stopped is handled before its stop, and a trap is explained
//! by what was mapped when it fired. No later step needs to ask for more.

use crate::arming::{Arming, Firing};
use crate::hits::Readings;
use crate::model::{Pid, SpaceId};
use crate::plan::Assignment;
use crate::target::{Inferior, TargetEvent};
use std::collections::VecDeque;

const BATCH: usize = 1024;

pub enum Step {
    Target(TargetEvent),
    /// The rate guard has switched these off.
    Throttled(Vec<Assignment>),
    /// Time for what is done a few times a second.
    Tick,
    /// Memory was read just before this. With `retries`, there will be no other reading.
    Compare {
        readings: Readings,
        retries: u32,
    },
    /// Time to see whether a process that is not traced has its new program, and that its libraries.
    AwaitProgram {
        pid: Pid,
        waited_ns: u64,
    },
    /// A thread of this space waits for a source, as for a protected page.
    Serve(SpaceId),
    /// Time to compare the scanned places.
    Scan,
    /// Nothing: it is only waited for, to know that all before it has been handled.
    Barrier,
}

/// The work of one turn: some traps, and what came next.
#[derive(Default)]
pub struct Batch {
    pub firings: Vec<Firing>,
    pub step: Option<(u64, Step)>,
}

#[derive(Default)]
pub struct Timeline {
    firings: VecDeque<Firing>,
    /// By time.
    steps: VecDeque<(u64, Step)>,
    /// Every trap up to this time has been taken from the backend.
    drained_to: u64,
    /// When a drain began that has not ended.
    draining_since: Option<u64>,
    /// When there was last no stop left to ask for.
    quiet_at: u64,
}

impl Timeline {
    pub fn schedule(&mut self, time: u64, step: Step) {
        let position = self.steps.partition_point(|(other, _)| *other <= time);
        self.steps.insert(position, (time, step));
    }

    /// Whether nothing is known to be waiting.
    pub fn is_idle(&self) -> bool {
        self.firings.is_empty() && self.steps.is_empty() && self.draining_since.is_none()
    }

    /// Whether something waits that is not merely due later than `now`.
    pub fn is_busy(&self, now: u64) -> bool {
        !self.firings.is_empty()
            || self.draining_since.is_some()
            || self.steps.front().is_some_and(|(time, _)| *time <= now)
    }

    pub fn has(&self, is_wanted: impl Fn(&Step) -> bool) -> bool {
        self.steps.iter().any(|(_, step)| is_wanted(step))
    }

    /// Whether every thread that had stopped by `time` has been handed out.
    pub fn has_heard_all_by(&self, time: u64) -> bool {
        self.quiet_at >= time && !self.has(|step| matches!(step, Step::Target(TargetEvent::Stopped { .. })))
    }

    pub fn next(&mut self, inferior: &mut dyn Inferior, arming: &mut Arming) -> Batch {
        if self.firings.is_empty() && !self.is_step_due() {
            self.refill(inferior, arming);
        }
        let mut batch = Batch::default();
        let until = self.steps.front().map_or(u64::MAX, |(time, _)| *time);
        while let Some(firing) = self.firings.pop_front_if(|firing| firing.trap.time_ns <= until) {
            // What a hook changes holds for the traps after it.
            let is_hook = firing.assignment.purposes.iter().any(|purpose| purpose.watched().is_none());
            batch.firings.push(firing);
            if is_hook {
                return batch;
            }
        }
        if self.is_step_due() || !self.firings.is_empty() {
            batch.step = self.steps.pop_front();
        }
        batch
    }

    fn is_step_due(&self) -> bool {
        self.steps.front().is_some_and(|(time, _)| *time <= self.drained_to)
    }

    /// Stops are asked for before traps, and records after them, so that each finds what it follows.
    fn refill(&mut self, inferior: &mut dyn Inferior, arming: &mut Arming) {
        let (mut stops, asked_at) = (Vec::new(), inferior.now());
        inferior.poll_stop(&mut stops);
        let throttled = arming.take_throttled();
        let now = if stops.is_empty() && throttled.is_empty() { asked_at } else { inferior.now() };
        if stops.is_empty() {
            self.quiet_at = asked_at;
        }
        let began = self.draining_since.take().unwrap_or(now);
        if arming.drain(&mut self.firings, BATCH) {
            self.draining_since = Some(began);
        } else {
            self.drained_to = began;
        }
        let mut records = Vec::new();
        inferior.read_records(&mut records);
        for (time, event) in records.into_iter().chain(stops.into_iter().map(|event| (now, event))) {
            self.schedule(time, Step::Target(event));
        }
        if !throttled.is_empty() {
            self.schedule(now, Step::Throttled(throttled));
        }
    }
}
