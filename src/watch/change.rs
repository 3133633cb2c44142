//! Every way in which the table can change, and its account of what did.

use super::Watch;
use super::population::PopulationChange;
use crate::model::{Addr, Context, Hook, Instance, Placed, SpaceId, Tid, ValueId, WatchId};
use crate::sizer::Place;
use std::rc::Rc;
use std::sync::Arc;

pub enum Change {
    /// It gets the next number, and is enabled.
    Add(Box<Watch>),
    /// Takes back the watches from this one on, as if they had never been added.
    Retract(WatchId),
    Enable(WatchId),
    /// Removes it from every space. With a reason, the user is told.
    Disable {
        watch: WatchId,
        reason: Option<String>,
        ending: Ending,
    },
    Delete(WatchId),
    /// No watch holds its thread at a hit any more.
    StopHolding,
    /// A space in which watches can be placed, with the address of its loader's hook.
    AddSpace {
        space: SpaceId,
        loader_hook: Option<Addr>,
    },
    /// The same for the copy that `fork` makes, with its parent's placements and no instances.
    CopySpace {
        parent: SpaceId,
        child: SpaceId,
    },
    DropSpace(SpaceId),
    /// Whether the session itself waits for the loader, though no watch may.
    AwaitLibraries(SpaceId, bool),
    /// Replaces the space's waypoints. A forked child has its parent's.
    Waypoints(SpaceId, Vec<Addr>),
    IfuncResolved {
        space: SpaceId,
        resolver: Addr,
        chosen: Addr,
    },
    /// Replaces the watch's placement in the space, and ends the instances of the old one.
    Place {
        space: SpaceId,
        watch: WatchId,
        placement: Placement,
    },
    /// The reason is told once the watch has a place in no space.
    Unplace {
        space: SpaceId,
        watch: WatchId,
        reason: Option<String>,
        ending: Ending,
    },
    /// With `heir_of`, it is a forked child's copy of that value.
    Begin {
        instance: Instance,
        heir_of: Option<ValueId>,
    },
    /// Another call has the same frame, so the instance serves again.
    Renew(Rc<Instance>),
    End(Rc<Instance>, Ending),
    /// Adds a probe, in place of any on the same bytes, and of the oldest if there are more than `most`.
    Probe {
        probe: Instance,
        most: usize,
    },
    /// Ends the instances of a thread or CPU that has gone.
    DropOwner(SpaceId, Context),
    Population {
        space: SpaceId,
        watch: WatchId,
        change: PopulationChange,
    },
}

/// What becomes of an ended instance's traps that are read afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The place was still there when its breakpoints went, so they are hits.
    Released,
    /// The place went elsewhere, or away, at this time. Later ones are on other data.
    Left { at_ns: u64 },
    /// Its call was found to be over, so they are on other data.
    Returned,
}

/// How far a watch has come in one space.
#[derive(Clone)]
pub enum Placement {
    /// For a library that is not loaded.
    Waiting,
    /// For the library that has just come to reach its initializer, at this address.
    Relocating(Addr),
    /// For an IFUNC resolver to be called, and then to return.
    Resolving {
        resolver: Addr,
        returns_to: Option<Addr>,
    },
    Resolved(Resolved),
}

#[derive(Clone)]
pub struct Resolved {
    pub place: Rc<Place>,
    pub placed: Arc<Placed>,
    /// It lies in a library or a kernel module, and not in the program itself.
    pub in_library: bool,
    /// The kernel module that it lies in.
    pub module: Option<String>,
    /// The hooks that tell when its file is unloaded or its owner freed, if that can happen.
    pub unload_hooks: Vec<(Hook, Addr)>,
}

impl Placement {
    /// Whether the loader's next change may be what it waits for.
    pub fn awaits_loader(&self) -> bool {
        matches!(self, Self::Waiting | Self::Relocating(_))
    }

    pub fn resolved(&self) -> Option<&Resolved> {
        if let Self::Resolved(resolved) = self { Some(resolved) } else { None }
    }
}

/// One line of the table's journal. Whoever keeps something in step with the table reads these, so
/// that nobody who changes it has anything else to remember.
#[derive(Clone)]
pub enum Entry {
    Began {
        instance: Rc<Instance>,
        heir_of: Option<ValueId>,
    },
    Renewed(Rc<Instance>),
    Ended(Rc<Instance>, Ending),
    /// A watch has got a new placement in the space.
    Placed(SpaceId, WatchId),
    /// Something else has changed what the space needs armed.
    HooksChanged(SpaceId),
    /// The same for one thread, whose returns are awaited.
    CallsChanged(SpaceId, Tid),
    Enabled(WatchId),
    /// Some watch has gone from every space.
    Disabled,
    Disarmed {
        watch: WatchId,
        reason: String,
    },
}
