//! Identifiers, each with a type of its own so that one cannot pass for another.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// A process, by its thread group id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pid(pub i32);

/// A thread, by the id that `gettid` returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tid(pub i32);

impl Pid {
    /// The thread that the process began with.
    pub fn leader(self) -> Tid {
        Tid(self.0)
    }
}

/// The owner of a set of debug registers, as in perf: a thread, or for a kernel watch a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Context {
    Thread(Tid),
    Cpu(u32),
}

impl Context {
    pub fn tid(self) -> Option<Tid> {
        if let Self::Thread(tid) = self { Some(tid) } else { None }
    }
}

/// A watch. No id is used twice, so what is left over of a refused watch cannot pass for a later one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WatchId {
    /// The watch's row in the table.
    pub row: u32,
    /// The number that the user sees. The first is 1, and a watch that is refused leaves its number to the next.
    pub number: u32,
}

impl fmt::Display for WatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

/// An address space. A process gets a new one at each exec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SpaceId(pub u32);

/// An armed breakpoint. No id is used twice, so a late trap cannot be taken for another breakpoint's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BreakpointId(pub u32);

/// An instance. A later instance has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct InstanceId(u64);

impl InstanceId {
    pub const FIRST: Self = Self(0);

    /// An id that has not been used before.
    pub fn fresh() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(MADE.fetch_add(1, Ordering::Relaxed))
    }
}

macro_rules! display_as_number {
    ($($id:ty),*) => {$(
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

display_as_number!(Pid, Tid, SpaceId);

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Thread(tid) => write!(f, "thread {tid}"),
            Self::Cpu(cpu) => write!(f, "CPU {cpu}"),
        }
    }
}
