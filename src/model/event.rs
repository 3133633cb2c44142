//! Everything that a session reports.

use super::{Access, Bytes, Error, Layout, Method, SizeSource, Slot, Value};
use std::sync::Arc;

/// Something that happened while watching. Watches are numbered from 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The session began.
    #[non_exhaustive]
    Start {
        /// How hits are captured.
        method: Method,
        /// The watched process; `None` for the kernel.
        pid: Option<i32>,
    },
    /// A watch is live in every thread. It comes again when the place moves.
    Armed(Arc<Placed>),
    /// A watch has no address yet: its library is not loaded, or its pointer is null.
    #[non_exhaustive]
    Pending {
        /// The watch's number.
        watch: u32,
        /// What it waits for.
        reason: String,
    },
    /// A watch no longer fires.
    #[non_exhaustive]
    Disarmed {
        /// The watch's number.
        watch: u32,
        /// Why it ended.
        reason: String,
    },
    /// Something touched a watched place.
    Hit(Hit),
    /// Watched bytes changed, and no hit explains it.
    Change(Change),
    /// Traps fired that could not be recorded.
    #[non_exhaustive]
    Lost {
        /// The watch's number, if known.
        watch: Option<u32>,
        /// How many traps.
        count: u64,
    },
    /// Something that the user should know; watching goes on.
    Warning(Error),
    /// The totals. Always the last event.
    Summary(Summary),
}

/// Where a watch lies and how it is covered.
#[derive(Clone, Debug)]
pub struct Placed {
    pub(crate) watch: u32,
    pub(crate) spec: String,
    /// The spec without its suffixes and condition.
    pub(crate) label: String,
    pub(crate) addr: Option<u64>,
    pub(crate) len: u64,
    pub(crate) access: Access,
    pub(crate) size_source: SizeSource,
    pub(crate) layout: Layout,
    pub(crate) slots: Vec<Slot>,
    /// The pointers on the way to the place: address, if it is fixed, and length.
    pub(crate) pointer_slots: Vec<(Option<u64>, u64)>,
    /// Slots for the place, its pointers and its hooks together.
    pub(crate) slots_needed: u64,
    pub(crate) slots_available: u64,
    pub(crate) pinned: bool,
    /// How the address varies, such as "in each thread".
    pub(crate) scope: Option<String>,
    pub(crate) notes: Vec<String>,
}

impl Placed {
    /// The watch's number.
    pub fn watch(&self) -> u32 {
        self.watch
    }

    /// The first byte, unless it is known only once the program runs.
    pub fn addr(&self) -> Option<u64> {
        self.addr
    }

    /// The number of bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// The name of the type, if there is one.
    pub fn type_name(&self) -> Option<&str> {
        Some(self.layout.ty.name.as_str()).filter(|name| !name.is_empty())
    }

    /// Whether the machine has enough debug registers for this watch.
    pub fn fits(&self) -> bool {
        self.slots_needed <= self.slots_available
    }
}

/// One frame of a stack. A function that was inlined has a frame of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The demangled name.
    pub function: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// The file name of the executable or library, the kernel module, or `vmlinux`.
    pub module: Option<String>,
    /// The instruction in the innermost frame; the return address in the others.
    pub addr: u64,
    /// Whether this function was inlined into the next frame's.
    pub inlined: bool,
    /// `addr` as the module's file has it, which is the same in every run.
    pub(crate) offset: Option<u64>,
}

/// A stack, shared by all the hits that have it.
#[derive(Debug, Default)]
pub struct Stack {
    /// Distinct for each `Stack` of a session, so that work on it can be cached.
    pub id: u64,
    pub frames: Vec<Frame>,
    pub kernel_frames: usize,
    /// The outer frames could not be found.
    pub truncated: bool,
    /// The index of the innermost frame whose source is at hand, and the text of its line.
    pub source_line: Option<(usize, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueSource {
    Operand,
    Memory,
    None,
}

/// One access to a watched place.
#[derive(Clone, Debug)]
pub struct Hit {
    pub(crate) place: Arc<Placed>,
    pub(crate) time_ns: u64,
    pub(crate) pid: i32,
    pub(crate) tid: i32,
    pub(crate) comm: Arc<str>,
    pub(crate) cpu: u32,
    pub(crate) addr: u64,
    pub(crate) symbol: Option<Arc<str>>,
    pub(crate) access: Access,
    pub(crate) in_kernel: bool,
    pub(crate) old: Bytes,
    pub(crate) new: Bytes,
    pub(crate) value_source: ValueSource,
    pub(crate) ip: Option<u64>,
    pub(crate) instruction: Option<Arc<str>>,
    pub(crate) stack: Arc<Stack>,
    pub(crate) undecided: bool,
    pub(crate) note: Option<Arc<str>>,
}

impl Hit {
    /// The watch's number.
    pub fn watch(&self) -> u32 {
        self.place.watch
    }

    /// The thread that made the access.
    pub fn tid(&self) -> i32 {
        self.tid
    }

    /// What the instruction did to the place.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The last value observed before the access.
    pub fn old_value(&self) -> Value {
        Value::decode(&self.place.layout, self.old.as_slice())
    }

    /// The value after the access.
    pub fn new_value(&self) -> Value {
        Value::decode(&self.place.layout, self.new.as_slice())
    }

    /// The stack, innermost frame first.
    pub fn frames(&self) -> &[Frame] {
        &self.stack.frames
    }
}

/// A change of value that no hit explains.
#[derive(Clone, Debug)]
pub struct Change {
    pub(crate) place: Arc<Placed>,
    pub(crate) time_ns: u64,
    pub(crate) old: Bytes,
    pub(crate) new: Bytes,
}

impl Change {
    /// The watch's number.
    pub fn watch(&self) -> u32 {
        self.place.watch
    }

    /// The last value that a hit accounts for.
    pub fn old_value(&self) -> Value {
        Value::decode(&self.place.layout, self.old.as_slice())
    }

    /// The value found in memory.
    pub fn new_value(&self) -> Value {
        Value::decode(&self.place.layout, self.new.as_slice())
    }
}

/// The totals of a session.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Hits reported.
    pub hits: u64,
    /// Traps that could not be recorded.
    pub lost: u64,
    /// True only when nothing was lost and no unexplained change was seen.
    pub complete: bool,
    /// What could have happened unseen, one sentence each.
    pub blind_spots: Vec<String>,
    pub(crate) changes: u64,
    /// How many threads were covered, where tripline can tell.
    pub(crate) threads: Option<u64>,
    pub(crate) cpus: Option<u64>,
    /// `hits` are the kernel's counts of traps, and there are no sites.
    pub(crate) counted_only: bool,
    pub(crate) watches: Vec<WatchSummary>,
}

#[derive(Clone, Debug, Default)]
pub struct WatchSummary {
    pub watch: u32,
    pub spec: String,
    pub hits: u64,
    pub filtered: u64,
    pub lost: u64,
    /// The busiest first.
    pub sites: Vec<Site>,
    /// Hits from stacks beyond the number that the summary keeps.
    pub other_sites: u64,
}

#[derive(Clone, Debug)]
pub struct Site {
    pub count: u64,
    pub stack: Arc<Stack>,
}
