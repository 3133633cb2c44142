//! The interface of a target that can check each access in its own code: a replay.
//!
//! Each address space has a [`CheckChannel`]. The engine posts requests in it, which hold from the next instruction
//! that runs. The target posts its findings, and then stops the thread that made them before any other runs, and before
//! any mapping changes. The engine must take the findings at that stop.

use crate::arch::{AccessFilter, Instruction};
use crate::model::{Access, Addr, AddrRange, Instance, InstanceId, Lifecycle, Patch, Tid, Trap, WatchId};
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// An instance whose accesses are to be found.
pub struct Check {
    pub instance: Rc<Instance>,
    /// The thread must be held after each access that the filter lets through.
    pub holds: bool,
    /// What the target may drop by itself.
    pub filter: Option<AccessFilter>,
}

/// A watch on every block of the heap that is freed, or on a place in every live object of a function.
#[derive(Clone)]
pub struct HeapCheck {
    pub watch: WatchId,
    pub lifecycle: Rc<Lifecycle>,
    /// For live objects, the place in one at address 0. Their lifecycle must be [plain](Lifecycle::is_plain).
    pub live_place: Option<AddrRange>,
    pub access: Access,
    /// The thread must be held after each access.
    pub holds: bool,
}

pub enum CheckRequest {
    Add(Check),
    Remove(InstanceId),
    /// A thread is to stop before the instruction at each of these addresses, and at no others that were asked for so.
    Breakpoints(Vec<Addr>),
    /// The next thread to get to this address is to stop there, with a [`Finding::Return`].
    PauseAt(Addr),
    /// The accesses of the instruction at this address are no hits of any watch.
    Allow(Addr),
    /// Every call of the lifecycle's functions is to be followed, and the accesses to its blocks or objects are to be
    /// found. Only a target that [translates](CheckChannel::translates) can do that.
    Heap(Option<HeapCheck>),
}

/// All the accesses of one kind that one instruction or one syscall has made.
pub struct CheckedAccess {
    /// The thread, with its registers as a debug register would show them. For a branch, they are those before it.
    pub trap: Trap,
    /// `None` for an access by the kernel.
    pub instruction: Option<Rc<Instruction>>,
    pub access: Access,
    /// The bytes that were accessed, in order.
    pub runs: SmallVec<[AddrRange; 1]>,
    /// The checked bytes among those, with enough around them for any part that a hit shows.
    pub patches: SmallVec<[Patch; 1]>,
    /// The instances that the access is of interest to. There are none if it may be to a followed block only.
    pub instances: SmallVec<[Rc<Instance>; 2]>,
}

pub enum Finding {
    Access(Box<CheckedAccess>),
    /// The function that made the latest access has returned, or its thread has stopped running it.
    Return,
    /// A watch's filter has dropped so many accesses.
    Dropped(WatchId, u64),
    /// The memory of this instance has been unmapped.
    Unmapped(Rc<Instance>),
    Heap(HeapEvent),
}

/// What the allocator has done, under [`CheckRequest::Heap`].
pub enum HeapEvent {
    /// The allocator is followed from here on, for this watch, with its [`HeapCheck::live_place`].
    Began(WatchId, Option<AddrRange>),
    /// A thread has entered one of its functions. The thread's events up to its next call belong to this one.
    Call(Box<Trap>),
    /// The thread's call frees the block at this address.
    Freed(Tid, Addr),
    /// A call has failed to resize the block at this address, which therefore lives on.
    Kept(Addr),
    /// The thread's call has made a block of these bytes. Without a thread, the bytes are in use for something else.
    HandedOut(Option<Tid>, AddrRange),
}

#[derive(Default)]
pub struct CheckChannel {
    /// The checks are in translated code. Otherwise pages are protected, which is as exact and much slower.
    pub translates: bool,
    requests: RefCell<Vec<CheckRequest>>,
    findings: RefCell<Vec<Finding>>,
    is_at_breakpoint: Cell<bool>,
}

impl CheckChannel {
    pub fn new(translates: bool) -> Self {
        Self { translates, ..Self::default() }
    }

    pub fn request(&self, request: CheckRequest) {
        self.requests.borrow_mut().push(request);
    }

    pub fn take_requests(&self) -> Vec<CheckRequest> {
        self.requests.take()
    }

    pub fn post(&self, finding: Finding) {
        self.findings.borrow_mut().push(finding);
    }

    pub fn take_findings(&self) -> Vec<Finding> {
        self.findings.take()
    }

    /// Says that the thread which stops next is at one of the [breakpoints](CheckRequest::Breakpoints).
    pub fn post_breakpoint(&self) {
        self.is_at_breakpoint.set(true);
    }

    pub fn take_breakpoint(&self) -> bool {
        self.is_at_breakpoint.take()
    }

    /// Whether something has been posted that the engine has yet to take.
    pub fn has_news(&self) -> bool {
        self.is_at_breakpoint.get() || !self.findings.borrow().is_empty()
    }
}
