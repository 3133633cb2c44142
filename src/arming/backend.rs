//! The one interface behind which the ways of catching a trap differ.

use super::refusal::Refusal;
use crate::model::{Addr, BreakpointId, Context, Error, Tid, Trap, ValueId};
use crate::plan::{Breakpoint, SiteFacts};
use crate::sys::perf::PerfEvent;
use crate::target::{Memory, StopReason, ThreadControl, ThreadInfo};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;

/// While it is kept, the free slots of its thread's new children can be trusted.
pub type Anchor = PerfEvent;

/// The perf events behind one breakpoint in one context.
pub type Events = Vec<Arc<PerfEvent>>;

/// Traps that fired and will never be handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unrecorded {
    pub lost: u64,
    /// Dropped by the kernel's filter.
    pub filtered: u64,
    /// Dropped by it as the wrong kind of access, or as a write to other bits.
    pub other_access: u64,
    pub neighbour: u64,
    /// Of a breakpoint that does nothing but count.
    pub counted: u64,
}

impl Unrecorded {
    pub fn total(self) -> u64 {
        self.lost + self.filtered + self.other_access + self.neighbour + self.counted
    }

    pub fn of_lost(lost: u64) -> Self {
        Self { lost, ..Self::default() }
    }
}

pub type Counts = Vec<(BreakpointId, Unrecorded)>;

/// A breakpoint on its way into one context.
pub struct Insertion<'a> {
    pub context: Context,
    pub thread: ThreadInfo,
    pub id: BreakpointId,
    pub breakpoint: &'a Rc<Breakpoint>,
    pub memory: &'a Memory,
    pub inherit: Option<Inherit>,
}

/// Who gets a breakpoint from the thread that has it, until they call exec.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inherit {
    Threads,
    ThreadsAndProcesses,
}

/// How many more breakpoints a thread could take. Only equality means anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FreeSlots(pub [usize; 4]);

/// One way to catch traps.
///
/// A backend knows breakpoints only by their ids, and nothing of watches. What they are for, which
/// must change and in what order is decided once, in [`Arming`](super::Arming), for all backends.
/// Its one duty is that no trap goes missing: each comes out of `drain` or `collect`, or is added
/// to the counts.
pub trait Backend {
    /// Sets a breakpoint up. The events are returned disabled. After a refusal nothing is left over.
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal>;

    /// Takes a breakpoint out. Its events are disabled, and `total` is their final count.
    fn remove(&mut self, context: Context, id: BreakpointId, total: u64, counts: &mut Counts);

    /// Makes a series of insertions and removals take effect, where they do not by themselves.
    fn commit(&mut self, _context: Context, _threads: &mut dyn ThreadControl) -> Result<(), Refusal> {
        Ok(())
    }

    /// The context has gone, after its breakpoints were removed. What was in flight is lost.
    fn forget(&mut self, _context: Context, _counts: &mut Counts) {}

    /// Moves up to `limit` recorded traps into `traps`, oldest first. Tells whether any remain from
    /// before the first call of this series, which ends when none do.
    fn drain(&mut self, _traps: &mut Vec<Trap>, _limit: usize) -> bool {
        false
    }

    /// The traps that a thread has made on its way to this stop, even of breakpoints removed since.
    fn collect(&mut self, _stop: Stop, _counts: &mut Counts) -> Collected {
        Collected::default()
    }

    /// The breakpoints whose traps `collect` will give at the thread's next stop.
    fn in_flight(&self, _context: Context) -> Vec<BreakpointId> {
        Vec::new()
    }

    /// Adds what has been counted since the last call, as far as that is known before `remove`.
    fn take_counts(&mut self, _counts: &mut Counts) {}

    /// `None` if the thread has ended.
    fn free_slots(&self, tid: Tid) -> Option<FreeSlots> {
        super::event::free_slots(tid, &[-1])
    }

    fn anchor(&self, tid: Tid) -> Option<Anchor> {
        super::event::anchor(tid)
    }

    /// Readable when `drain` has something.
    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn kernel_filter(&mut self) -> Option<&mut dyn KernelFilter> {
        None
    }
}

/// A held thread, as `collect` needs it.
pub struct Stop<'a> {
    pub tid: Tid,
    pub reason: StopReason,
    pub memory: &'a Memory,
    pub threads: &'a mut dyn ThreadControl,
}

#[derive(Default)]
pub struct Collected {
    /// Oldest first.
    pub traps: Vec<Trap>,
    /// Why the thread is without its breakpoints from now on.
    pub failure: Option<Error>,
}

/// The state of a filter that drops traps in the kernel. It drops only what it is sure of, so
/// tripline must tell it what it cannot work out, and ask it for the values that it kept back.
pub trait KernelFilter {
    /// From now on, traps of this breakpoint that are reported at `pc` are from this instruction.
    fn learn(&mut self, id: BreakpointId, breakpoint: &Breakpoint, pc: Addr, facts: SiteFacts);

    /// For when code may have been replaced.
    fn forget_sites(&mut self);

    /// What each thread last stored there, dropped or not.
    fn latest_values(&self, value: ValueId) -> Vec<u64>;

    /// The place holds `now`, which no trap brought.
    fn restate_value(&mut self, value: ValueId, now: u64);

    /// Unless the filter takes the place to hold `sure`, it passes the next trap up without an old value.
    fn forget_value_unless(&mut self, value: ValueId, sure: Option<u64>);
}
