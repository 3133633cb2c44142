//! What an event of the target means for the watches.
//!
//! [`Tasks::apply`](super::Tasks::apply) returns these in the order in which they must be acted on. They
//! speak of address spaces and *contexts*, which are the threads or CPUs that have breakpoints of their own.

use crate::model::{AddrRange, Context, Pid, Remark, SpaceId, Tid};

/// The thread `from` has copied the space `parent` into `child`, where the thread `to` continues with the
/// same call stack.
#[derive(Debug)]
pub struct Fork {
    pub parent: SpaceId,
    pub child: SpaceId,
    pub from: Tid,
    pub to: Tid,
}

/// What an event means for the watches.
#[derive(Debug)]
pub enum Transition {
    Forked(Fork),
    /// A process has left the space `old` for the program `name`. If `new` is `None`, that program cannot be
    /// watched.
    ProgramReplaced {
        old: SpaceId,
        new: Option<SpaceId>,
        name: String,
    },
    /// An untraced process has called exec. The caller must try
    /// [`adopt_new_program`](super::Tasks::adopt_new_program) until the kernel has loaded the program.
    AwaitsProgram(Pid),
    /// A new thread has inherited its parent's breakpoints, if there were any. Each thread comes with its
    /// space.
    Inherited {
        parent: (SpaceId, Tid),
        child: (SpaceId, Tid),
    },
    /// A process that was running already has come to be watched.
    Joined(SpaceId),
    /// The last process of the space has gone.
    SpaceEnded(SpaceId),
    /// A new context needs its debug registers set. None of them is set yet.
    ContextStarted(SpaceId, Context),
    ContextEnded(SpaceId, Context),
    /// A thread is held at its exit, and does not take its process with it.
    ThreadLeaves(SpaceId, Tid),
    /// A thread that had no thread pointer may have one now.
    ThreadPointerSet(SpaceId, Context),
    /// Memory was mapped at `range`, or its permissions were changed.
    Mapped {
        space: SpaceId,
        range: AddrRange,
        is_anonymous: bool,
    },
    ModulesChanged {
        unloaded: Vec<String>,
    },
    Remark(Remark),
}
