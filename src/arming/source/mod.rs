//! The interface of a source: a way to see accesses or function calls without a debug register.
//!
//! [`Sources`](super::Sources) tells every source of each event that may concern it, and a source answers with
//! [`Report`]s. A source judges nothing and prints nothing. Its one obligation is that no access goes missing: whatever it
//! cannot see must come out as a gap, or it must give the instance up.
//!
//! A new source of hits is one file that implements [`WideSource`], and is added to the list in
//! `arming/method.rs`. Every method of [`Source`] has a default that does nothing.

mod observation;

pub use observation::{
    AccessedInstance, Firing, Observation, ObservedAccess, SlotDifference, WideDifference,
};

use super::wide::{Classify, Release};
use crate::model::{Backend, Census, Error, Instance, Lifecycle, Remark, Result, SpaceId, Tid, WatchId};
use crate::plan::{Capabilities, Planner, Wanted};
use crate::target::{CheckChannel, HeapCheck, Memory, Tasks};
use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

#[expect(clippy::large_enum_variant, reason = "nearly every report is an observation")]
pub enum Report {
    Observed(Observation),
    Remark(Remark),
    /// A wide source cannot go on watching the instance, for this reason. `Sources` then has it scanned.
    GaveUp(Rc<Instance>, Error),
    /// The instance was announced with another backend, and is scanned from now on.
    Demoted(Rc<Instance>),
    /// The uprobes of a function do not fire in this space, so debug registers must carry that hook. `function` is
    /// its index in the watch's lifecycle, and the kernel had counted `made` objects.
    HookFailed {
        space: SpaceId,
        watch: WatchId,
        function: usize,
        made: u64,
    },
}

pub type Reports = Vec<Report>;

pub trait Source {
    /// A thread's stop is being handled. The source reports what the thread has done on its way there.
    fn thread_stopped(&mut self, _tid: Tid, _tasks: &mut Tasks, _out: &mut Reports) {}

    /// A thread's stop has been handled. The source makes sure that its next action works as it does unwatched.
    fn before_release(&mut self, _tid: Tid, _release: Release, _tasks: &mut Tasks, _out: &mut Reports) {}

    fn thread_ended(&mut self, _space: SpaceId, _tid: Tid, _tasks: &mut Tasks, _out: &mut Reports) {}

    fn space_ended(&mut self, _space: SpaceId, _out: &mut Reports) {}

    /// Does a little of the source's self-check. This is called a few times a second.
    fn tick(&mut self, _tasks: &mut Tasks, _out: &mut Reports) {}

    /// Does the whole self-check: of a space that is about to end, or with `None` of all at the end of the run.
    fn check_finally(&mut self, _only: Option<SpaceId>, _tasks: &Tasks, _out: &mut Reports) {}

    /// A descriptor that becomes readable when [`waiting_space`](Self::waiting_space) may have an answer.
    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// A space in which some thread waits for this source, and is not stopped.
    fn waiting_space(&self) -> Option<SpaceId> {
        None
    }

    /// Lets a thread of that space go on. `classify` decodes the store at which a thread waits.
    fn serve(&mut self, _space: SpaceId, _tasks: &mut Tasks, _classify: Classify, _out: &mut Reports) {}
}

/// A source that sees the accesses to wide instances, which have no debug registers.
pub trait WideSource: Source {
    /// The name that the user sees in `armed`.
    fn backend(&self) -> Backend;

    /// Fails with the reason why this source can take no instance of this target.
    fn check(&self, can: &Capabilities) -> Result<()>;

    /// Begins to watch an instance, or fails with the reason why the next source must.
    fn add(&mut self, wanted: &Wanted, planner: &Planner, tasks: &mut Tasks) -> Result<()>;

    fn has(&self, instance: &Instance) -> bool;

    /// Takes a last look at the instance if the source has it, and stops watching it.
    fn remove(&mut self, instance: &Instance, tasks: &Tasks, out: &mut Reports);

    /// Every instance that the source has given up so far is scanned by now.
    fn finish_giving_up(&mut self) {}
}

/// A watch on objects, as it stands in one process.
pub struct WantedHooks<'a> {
    pub watch: WatchId,
    pub lifecycle: &'a Rc<Lifecycle>,
    pub census: Census,
    /// The functions that debug registers have taken over, if there is a record of any.
    pub unprobed: Option<&'a BTreeSet<usize>>,
    /// The process's own checks, if it is replayed.
    pub checks: Option<Rc<CheckChannel>>,
    /// What those can do in the place of the hooks, if the watch's objects are simple enough.
    pub in_bulk: Option<HeapCheck>,
}

/// A source that sees the calls of the functions that make and free objects, as uprobes do.
pub trait HookSource: Source {
    /// Makes `wanted` the only watches with hooks in `space`. `anchor` is a thread of that space, with its memory.
    /// Returns the errors of the watches that can have no hooks at all.
    fn apply(
        &mut self,
        space: SpaceId,
        anchor: Option<(Tid, &Memory)>,
        wanted: &[WantedHooks],
        out: &mut Reports,
    ) -> Vec<(WatchId, Error)>;

    /// A child's objects are counted on from its parent's.
    fn forked(&mut self, parent: SpaceId, child: SpaceId);

    /// A thread is about to end while its process goes on. Returns true if the space's hooks must be applied anew.
    fn thread_leaves(&mut self, _space: SpaceId, _tid: Tid, _tasks: &mut Tasks) -> bool {
        false
    }

    /// How many calls of the watch's maker the source has counted by itself, and how many objects they have made.
    fn totals(&self, _watch: WatchId) -> (u64, u64) {
        (0, 0)
    }

    /// How often each watch's hooks have fired in a live target since the last call.
    fn take_traps(&mut self) -> Vec<(WatchId, u64)> {
        Vec::new()
    }
}
