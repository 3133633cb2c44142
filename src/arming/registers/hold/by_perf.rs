//! Holds a thread with a perf event that sends it SIGSTOP, which is harmless if tripline dies.
//!
//! The signal does not say which breakpoint has fired. At each stop, the backend therefore compares every event's
//! count with the number of traps that it has already collected.

use super::{Fired, complete, lose};
use crate::arming::registers::backend::{
    Collected, Counts, Events, HeldThread, Insertion, SlotBackend, Unrecorded,
};
use crate::arming::registers::event::{attributes_of, open_on};
use crate::arming::registers::refusal::{Refusal, setup_failure};
use crate::arming::registers::sample_format::{ask_brief, parse_brief};
use crate::model::{BreakpointId, Context, Pid, Tid, Trap};
use crate::plan::Breakpoint;
use crate::sys::perf::{PerfEvent, Ring};
use crate::target::ThreadControl;
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

const RING_SIZE: usize = 16 << 10;

/// One breakpoint in one thread.
struct Holding {
    id: BreakpointId,
    breakpoint: Rc<Breakpoint>,
    event: Arc<PerfEvent>,
    /// Only for a breakpoint that fires in the kernel. A syscall runs on after a trap, so its state must be sampled.
    ring: Option<Ring>,
    /// How many of the event's traps have been handed out or counted as lost.
    collected: u64,
}

impl Holding {
    fn uncollected(&self) -> u64 {
        self.event.count().map_or(0, |total| total - self.collected)
    }

    fn collect(&mut self, fired: &mut Vec<Fired>, counts: &mut Counts) {
        let (traps, mut recorded) = (self.uncollected(), Vec::new());
        self.collected += traps;
        match &mut self.ring {
            _ if traps == 0 => {}
            Some(ring) => ring.drain(|kind, misc, body| recorded.extend(parse_brief(kind, misc, body))),
            None => recorded.push(Trap::default()),
        }
        let lost = traps.saturating_sub(recorded.len() as u64);
        if lost > 0 {
            counts.push((self.id, Unrecorded::of_lost(lost)));
        }
        for trap in recorded {
            fired.push(Fired::new(self.id, &self.breakpoint, Trap { after_loss: lost > 0, ..trap }));
        }
    }
}

#[derive(Default)]
struct ThreadEvents {
    pid: Pid,
    holdings: Vec<Holding>,
    /// The traps of removed breakpoints that the thread has yet to stop for.
    late: Vec<Fired>,
}

#[derive(Default)]
pub struct ByPerf {
    threads: FxHashMap<Tid, ThreadEvents>,
}

impl SlotBackend for ByPerf {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let &Insertion { context, id, breakpoint, .. } = insertion;
        let tid = context.tid().ok_or(Errno::EOPNOTSUPP)?;
        let mut attributes = attributes_of(insertion);
        if breakpoint.modes.kernel {
            ask_brief(&mut attributes);
        }
        let event = Arc::new(open_on(context, &attributes)?);
        let ring = if breakpoint.modes.kernel { Ring::map(&event, RING_SIZE).map(Some) } else { Ok(None) };
        let ring = ring.map_err(|error| setup_failure("a thread's ring", &error))?;
        event.stop_on_overflow(tid.0)?;
        let thread = self.threads.entry(tid).or_default();
        thread.pid = insertion.thread.pid;
        let events = vec![event.clone()];
        thread.holdings.push(Holding { id, breakpoint: breakpoint.clone(), event, ring, collected: 0 });
        Ok(events)
    }

    fn remove(&mut self, context: Context, id: BreakpointId, total: u64, counts: &mut Counts) {
        let Some(thread) = context.tid().and_then(|tid| self.threads.get_mut(&tid)) else { return };
        for mut holding in thread.holdings.extract_if(.., |holding| holding.id == id) {
            if total > holding.collected {
                holding.collect(&mut thread.late, counts);
            }
        }
    }

    /// Holds a thread that has a late trap. The trap's SIGSTOP may have gone with its event, and without a stop the
    /// thread would run on from the registers that the trap needs.
    fn commit(&mut self, context: Context, threads: &mut dyn ThreadControl) -> Result<(), Refusal> {
        if let Some(tid) = context.tid()
            && self.threads.get(&tid).is_some_and(|thread| !thread.late.is_empty())
        {
            threads.hold(tid);
        }
        Ok(())
    }

    fn forget(&mut self, context: Context, counts: &mut Counts) {
        if let Some(thread) = context.tid().and_then(|tid| self.threads.remove(&tid)) {
            lose(thread.late, counts);
        }
    }

    fn collect(&mut self, stop: HeldThread, counts: &mut Counts) -> Collected {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return Collected::default() };
        let mut fired = std::mem::take(&mut thread.late);
        for holding in &mut thread.holdings {
            holding.collect(&mut fired, counts);
        }
        complete(&mut fired, thread.pid, &stop, counts);
        Collected { traps: fired.into_iter().map(|each| each.trap).collect(), failure: None }
    }

    fn in_flight(&self, context: Context) -> Vec<BreakpointId> {
        let Some(thread) = context.tid().and_then(|tid| self.threads.get(&tid)) else { return Vec::new() };
        let fired = thread.holdings.iter().filter(|holding| holding.uncollected() > 0);
        fired.map(|holding| holding.id).chain(thread.late.iter().map(|fired| fired.trap.breakpoint)).collect()
    }
}
