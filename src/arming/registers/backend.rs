//! The one interface behind which the ways of catching a trap differ.
//!
//! A [`SlotBackend`] inserts and removes breakpoints, and hands out their traps. A backend that can drop traps in the
//! kernel also gives a [`KernelFilter`]. Everything that all backends would do alike is left to
//! [`Arming`](super::Arming).

use super::refusal::Refusal;
use crate::model::{Addr, BreakpointId, Context, Error, Tid, Trap, ValueId};
use crate::plan::{Breakpoint, SiteFacts};
use crate::sys::perf::PerfEvent;
use crate::target::{Memory, StopReason, ThreadControl, ThreadInfo};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;

/// An event that is not inherited. While it is open, [`FreeSlots`] can be trusted for the children that its thread
/// makes. [`anchor`](super::event::anchor) gives the reason.
pub type Anchor = PerfEvent;

/// The perf events behind one breakpoint in one context.
pub type Events = Vec<Arc<PerfEvent>>;

/// Traps that fired and will never be handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unrecorded {
    pub lost: u64,
    /// Dropped by the kernel's filter.
    pub filtered: u64,
    /// Dropped by the filter as the wrong kind of access.
    pub other_access: u64,
    /// Dropped by the filter as a write to other bits than a bit-field's.
    pub neighbour: u64,
    /// The traps of a breakpoint that does nothing but count.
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

/// A request to set one breakpoint in one context.
pub struct Insertion<'a> {
    pub context: Context,
    pub thread: ThreadInfo,
    pub id: BreakpointId,
    pub breakpoint: &'a Rc<Breakpoint>,
    pub memory: &'a Memory,
    pub inherit: Option<Inherit>,
}

/// Which new tasks get a copy of a thread's breakpoint. They lose it when they call exec.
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
/// Its one obligation is that no trap goes missing: each comes out of `drain` or `collect`, or is added
/// to the counts.
pub trait SlotBackend {
    /// Sets a breakpoint up. The events are returned disabled. After a refusal nothing is left over.
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal>;

    /// Takes a breakpoint out. Its events are disabled, and `total` is their final count.
    fn remove(&mut self, context: Context, id: BreakpointId, total: u64, counts: &mut Counts);

    /// Makes a series of insertions and removals take effect, in a backend where they do not at once.
    fn commit(&mut self, _context: Context, _threads: &mut dyn ThreadControl) -> Result<(), Refusal> {
        Ok(())
    }

    /// Drops what is kept of a context that has gone, after its breakpoints were removed. Traps in flight are lost.
    fn forget(&mut self, _context: Context, _counts: &mut Counts) {}

    /// Moves up to `limit` recorded traps into `traps`, oldest first. Returns true if traps remain that were recorded
    /// before this series of drains began. The series ends when none do.
    fn drain(&mut self, _traps: &mut Vec<Trap>, _limit: usize) -> bool {
        false
    }

    /// Takes the traps that a thread has made on its way to this stop, even those of breakpoints removed since.
    fn collect(&mut self, _stop: HeldThread, _counts: &mut Counts) -> Collected {
        Collected::default()
    }

    /// The breakpoints whose traps `collect` will give at the thread's next stop.
    fn in_flight(&self, _context: Context) -> Vec<BreakpointId> {
        Vec::new()
    }

    /// Adds the counts that have not been taken yet, as far as they are known before `remove`.
    fn take_counts(&mut self, _counts: &mut Counts) {}

    /// Counts the thread's free slots. This is `None` if the thread has ended.
    fn free_slots(&self, tid: Tid) -> Option<FreeSlots> {
        super::event::free_slots(tid, &[-1])
    }

    fn anchor(&self, tid: Tid) -> Option<Anchor> {
        super::event::anchor(tid)
    }

    /// A descriptor that is readable when `drain` has something.
    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn kernel_filter(&mut self) -> Option<&mut dyn KernelFilter> {
        None
    }
}

/// A held thread, as `collect` needs it.
pub struct HeldThread<'a> {
    pub tid: Tid,
    pub reason: StopReason,
    pub memory: &'a Memory,
    pub threads: &'a mut dyn ThreadControl,
}

/// What [`SlotBackend::collect`] has found at a stop.
#[derive(Default)]
pub struct Collected {
    /// The traps, oldest first.
    pub traps: Vec<Trap>,
    /// Why the thread is without its breakpoints from now on.
    pub failure: Option<Error>,
}

/// The state of a filter that drops traps in the kernel. It drops only what it is sure of, so
/// tripline must tell it what it cannot work out, and ask it for the values that it kept back.
pub trait KernelFilter {
    /// Tells the filter about the instruction whose traps of this breakpoint are reported at `pc`.
    fn learn(&mut self, id: BreakpointId, breakpoint: &Breakpoint, pc: Addr, facts: SiteFacts);

    /// Forgets every instruction, because code may have been replaced.
    fn forget_sites(&mut self);

    /// The value that each thread last stored in the place, whether or not its trap was dropped.
    fn latest_values(&self, value: ValueId) -> Vec<u64>;

    /// Tells the filter that the place holds `now`, which no trap has brought.
    fn restate_value(&mut self, value: ValueId, now: u64);

    /// Unless the filter takes the place to hold `sure`, it passes the next trap up without an old value.
    fn forget_value_unless(&mut self, value: ValueId, sure: Option<u64>);
}
