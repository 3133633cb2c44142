//! A made-up operating system, which runs a script of [`Action`]s and knows the truth about every write.
//!
//! Its threads act whenever the engine looks or waits, and a seeded generator decides how much. Most actions are over
//! at once. One that meets a stop, a protected page or a sleep becomes the thread's [`Work`], which goes on later.
//! Showing all this to the engine is left to `fakes`.

pub mod calls;
mod processes;
pub mod space;
mod stops;
pub mod stores;
pub mod syscalls;
pub mod thread;

use crate::model::{Addr, BreakpointId, Pid, Tid, Trap};
use crate::target::{Memory, SyscallReason, TargetEvent};
use calls::Function;
use rustc_hash::FxHashSet;
use space::{SPACE_NUMBER, Space, Words, shared_mapping};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use stores::Store;
use syscalls::SyscallKind;
use thread::{Excuse, Exit, State, Thread, Work};

/// The first process. Its ID is past the largest that Linux gives, so that nothing real is ever looked at.
pub const FIRST: Pid = Pid(5_000_000);

/// What a thread can do.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Write(u64),
    Repoint(u64),
    Syscall(SyscallKind),
    /// A call that makes or frees the object in this block.
    Call(Function, u64),
    Fork,
    StartThread,
    /// A thread is made with CLONE_UNTRACED.
    Escape,
    MapShared,
    Exec,
    ExitThread,
    ExitProcess,
    /// A device writes this word through a pinned page, past the protection.
    WritePinned(u64),
    /// The kernel takes the protection off this page, as when it reclaims it after MADV_FREE.
    LoseProtection(u64),
    /// The program replaces this function's code, and with it any uprobe.
    Patch(Function),
    /// The next breakpoint is refused.
    RefuseArming,
    /// The next request to register memory for protection is refused.
    RefuseProtection,
    /// The next uprobe is refused.
    RefuseUprobe,
    /// The next trap that would be recorded is not.
    FillRing,
}

/// How many more requests of each kind are to be refused.
#[derive(Default)]
pub struct Refusals {
    pub breakpoints: u32,
    pub protection: u32,
    pub uprobes: u32,
}

/// Uses up one of the refusals that are `left`, and returns whether there was one.
pub fn take_refusal(left: &mut u32) -> bool {
    let is_refused = *left > 0;
    *left -= u32::from(is_refused);
    is_refused
}

#[derive(Default)]
pub struct World {
    pub clock: u64,
    /// Threads get their parent's breakpoints, and are told of only by records once they are let go.
    pub inherits: bool,
    pub threads: BTreeMap<Tid, Thread>,
    /// Every address space that there has been, by its number.
    pub spaces: Vec<Rc<Space>>,
    /// The actions to come, each with a number that picks its thread.
    pub script: VecDeque<(usize, Action)>,
    pub stores: Vec<Store>,
    pub ring: VecDeque<Trap>,
    pub ring_losses: Vec<BreakpointId>,
    pub records: Vec<(u64, TargetEvent)>,
    pub refusals: Refusals,
    pub syscall_reasons: FxHashSet<SyscallReason>,
    /// The untraced processes whose end can be found by looking.
    pub ended: Vec<Pid>,
    /// When tripline first had a reason to scan a place. No gap for scanning excuses an earlier write.
    pub may_scan_since: Option<u64>,
    /// When a uprobe first failed. No gap for missed calls excuses an earlier write.
    pub may_miss_calls_since: Option<u64>,
    ring_room_lacking: u32,
    has_lost: bool,
    shared_page: Words,
    random: u64,
}

impl World {
    /// One process, held at its first instruction.
    pub fn new(inherits: bool, seed: u64, script: impl IntoIterator<Item = (usize, Action)>) -> Self {
        let mut world = Self {
            inherits,
            script: script.into_iter().collect(),
            random: seed,
            clock: 1 << 40,
            ..Self::default()
        };
        let mut first = Thread::new(0, FIRST, world.add_space(None), true);
        (first.state, first.announced) = (State::Held, true);
        world.threads.insert(FIRST.leader(), first);
        world
    }

    /// A seeded random number.
    pub fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % bound
    }

    pub fn thread(&mut self, tid: Tid) -> &mut Thread {
        self.threads.get_mut(&tid).unwrap()
    }

    pub fn threads_that(&self, is_meant: impl Fn(Tid, &Thread) -> bool) -> Vec<Tid> {
        self.threads.iter().filter(|&(&tid, thread)| is_meant(tid, thread)).map(|(&tid, _)| tid).collect()
    }

    pub fn living(&self, pid: Pid) -> Vec<Tid> {
        self.threads_that(|_, thread| thread.pid == pid && thread.is_alive())
    }

    /// The threads of the process of `tid`, that one included.
    fn siblings(&self, tid: Tid) -> impl Iterator<Item = &Thread> {
        let pid = self.threads[&tid].pid;
        self.threads.values().filter(move |thread| thread.pid == pid)
    }

    /// The space that `memory` reads.
    pub fn space_behind(&self, memory: &Memory) -> Rc<Space> {
        self.spaces[memory.word(Addr::new(SPACE_NUMBER)).unwrap() as usize].clone()
    }

    pub fn allow_scanning(&mut self) {
        self.may_scan_since.get_or_insert(self.clock);
    }

    pub fn allow_missed_calls(&mut self) {
        self.may_miss_calls_since.get_or_insert(self.clock);
    }

    fn record(&mut self, event: TargetEvent) {
        self.records.push((self.clock, event));
    }

    /// Lets some of the unfinished work go on, and then the next action begin if a thread is free for it. Returns
    /// whether one has begun.
    pub fn act(&mut self) -> bool {
        self.clock += 1000;
        for tid in self.threads_that(|_, thread| thread.work.is_some()) {
            if self.below(2) == 0 {
                self.advance(tid);
            }
        }
        if self.script.is_empty() {
            return false;
        }
        let free = self.threads_that(|_, thread| thread.state == State::Running && thread.work.is_none());
        let Some((choice, action)) = self.script.pop_front_if(|_| !free.is_empty()) else { return false };
        self.begin(free[choice % free.len()], action);
        true
    }

    fn begin(&mut self, tid: Tid, action: Action) {
        let pid = self.thread(tid).pid;
        match action {
            Action::Write(addr) => self.begin_store(tid, addr),
            Action::Repoint(pointee) => self.repoint(tid, pointee),
            // What an escaped thread goes on to make is beyond any claim.
            _ if self.thread(tid).excuse == Some(Excuse::OutOfReach) => {}
            Action::Syscall(kind) => self.enter_syscall(tid, kind),
            Action::Call(function, block) => self.begin_call(tid, function, block),
            Action::Fork => self.clone_task(tid, true),
            Action::StartThread => self.clone_task(tid, false),
            Action::Escape if self.thread(tid).traced && !self.inherits => self.escape(tid),
            Action::MapShared => {
                self.threads[&tid].space.shared.replace(Some(self.shared_page.clone()));
                self.record(TargetEvent::Mapped { pid, mapping: shared_mapping() });
            }
            Action::Exec if tid == pid.leader() => self.enter_syscall(tid, SyscallKind::Exec),
            Action::ExitThread if tid != pid.leader() => self.exit(tid, Exit::Thread),
            Action::ExitProcess => self.exit(tid, Exit::Process),
            Action::WritePinned(addr) => self.write_pinned(tid, addr),
            Action::LoseProtection(page) => self.lose_protection(tid, page),
            Action::Patch(function) => self.patch(tid, function),
            Action::RefuseArming => self.refusals.breakpoints += 1,
            Action::RefuseProtection => self.refusals.protection += 1,
            Action::RefuseUprobe => self.refusals.uprobes += 1,
            Action::FillRing => self.ring_room_lacking += 1,
            Action::Escape | Action::Exec | Action::ExitThread => {}
        }
    }

    /// Lets a thread go on with its work, unless it is stopped or asleep. An interrupt keeps a thread in the kernel
    /// from sleeping, so it then tries its write again and again.
    fn advance(&mut self, tid: Tid) {
        let thread = &self.threads[&tid];
        if thread.state != State::Running || thread.is_asleep(self.clock) && !thread.is_interrupted {
            return;
        }
        match thread.work {
            Some(Work::Store(addr)) => self.try_store(tid, addr),
            Some(Work::Syscall { kind, .. }) => self.try_syscall(tid, kind),
            Some(Work::Call(call)) => self.continue_call(tid, call),
            None => {}
        }
    }
}
