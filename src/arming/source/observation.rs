//! What a source has seen of the target: an access, a difference or a hook.
//!
//! Every way of watching ends in an [`Observation`], and `Hits::observe` is the one place that takes them in.
//! An observation only states facts. Whether it is a hit is decided there, in the same way for every source.

use crate::arch::Instruction;
use crate::arming::{Snapshot, Unrecorded};
use crate::model::{
    Access, Addr, AddrRange, Bytes, Contents, Hook, Instance, Moment, Returned, SpaceId, Trap,
};
use crate::plan::Assignment;
use crate::target::Finding;
use std::rc::Rc;

#[expect(
    clippy::large_enum_variant,
    reason = "traps come by the million, and a box would cost each an allocation"
)]
pub enum Observation {
    /// A debug register has fired: on watched bytes, on a pointer that leads to them, or on a hook.
    Trap(Firing),
    /// Traps that were only counted, with what their breakpoint was for if that is known.
    Counts(Option<Assignment>, Unrecorded),
    /// An access was seen whole, with the bytes before and after it.
    Access(Box<ObservedAccess>),
    /// A space that checks its own accesses has found these, in this order.
    Findings(SpaceId, Vec<Finding>),
    /// A function has returned under a watch on its returns. The instance lies where the return has led.
    Return(Box<(Instance, Trap, Returned)>),
    /// A hook that needs no debug register has fired in this space.
    Hook(SpaceId, Hook, Rc<Trap>),
    /// Comparing has found a wide place changed.
    WideDifference(WideDifference),
    /// The bytes under debug registers have changed with no trap.
    SlotDifference(SlotDifference),
}

/// A trap, with what its breakpoint was for.
#[derive(Clone)]
pub struct Firing {
    pub trap: Trap,
    pub assignment: Assignment,
}

/// One instruction's, copying routine's or syscall's access to some wide instances, or beside them.
pub struct ObservedAccess {
    /// The thread and its registers. Without them a write can show only as changes.
    pub trap: Option<Trap>,
    /// This is `None` for an access by the kernel.
    pub instruction: Option<Rc<Instruction>>,
    pub access: Access,
    /// True if the access is a whole call of `memcpy` or its like, so that the registers are not those of all of it.
    pub is_copy: bool,
    /// The runs that were accessed, in order, if there are gaps between them. The list is empty otherwise.
    pub masked_runs: Vec<AddrRange>,
    /// An address that was written, if the write has cost the thread a fault.
    pub fault: Option<Addr>,
    pub contents: Box<dyn Contents>,
    pub instances: Vec<AccessedInstance>,
}

impl ObservedAccess {
    /// A write that nobody was seen to make.
    pub fn unseen(instances: Vec<AccessedInstance>, contents: Box<dyn Contents>) -> Self {
        let (access, masked_runs) = (Access::Write, Vec::new());
        Self {
            trap: None,
            instruction: None,
            access,
            is_copy: false,
            masked_runs,
            fault: None,
            contents,
            instances,
        }
    }
}

/// What an [`ObservedAccess`] has done to one instance. Both lists are empty if only a neighbour was written.
pub struct AccessedInstance {
    pub instance: Rc<Instance>,
    /// Each of these runs is one access by the thread.
    pub accessed: Vec<AddrRange>,
    /// These runs have changed meanwhile, and not by the thread.
    pub changed: Vec<AddrRange>,
}

/// A wide place as it was at the previous comparison, and as it is now.
pub struct WideDifference {
    /// The place's instances. There are several where memory is shared, and the addresses are those of the first.
    pub instances: Vec<Rc<Instance>>,
    pub old: Snapshot,
    pub new: Snapshot,
}

/// An instance's bytes as its traps account for them, and as they were found.
pub struct SlotDifference {
    pub instance: Rc<Instance>,
    pub old: Bytes,
    pub new: Bytes,
    /// True if another thread may have trapped on the instance, and that trap has yet to be read.
    pub awaits_traps: bool,
}

impl SlotDifference {
    pub fn new(instance: &Rc<Instance>, old: Bytes, new: Bytes) -> Self {
        Self { instance: instance.clone(), old, new, awaits_traps: false }
    }
}

impl Contents for WideDifference {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes {
        if moment == Moment::Old { &self.old } else { &self.new }.bytes(range)
    }
}
