//! A made-up operating system. Its threads act whenever the engine looks, and their stops are
//! handed out in any order that Linux allows.

use crate::model::{Addr, AddrRange, BreakpointId, Context, Pid, Tid, Trap};
use crate::plan::Breakpoint;
use crate::target::procfs::{FileId, Mapping};
use crate::target::{ProcessExit, StopReason, TargetEvent};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

/// Past the largest number that Linux gives a process, so that nothing real is ever looked at.
pub const FIRST: Pid = Pid(5_000_000);
pub const VARIABLES: [u64; 2] = [0x1_0000, 0x1_0008];
pub const POINTER: u64 = 0x1_0100;
pub const OBJECTS: [u64; 2] = [0x2_0000, 0x2_0040];
/// Private, until a process maps the one shared page there.
pub const SHAREABLE: u64 = 0x3_0000;

/// What a thread can do.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Write(u64),
    Repoint(u64),
    Fork,
    StartThread,
    /// A thread that is made with CLONE_UNTRACED.
    Escape,
    MapShared,
    Exec,
    ExitThread,
    ExitProcess,
    /// The next breakpoint is refused.
    RefuseArming,
    /// The next trap that would be recorded is not.
    FillRing,
}

type Words = Rc<RefCell<BTreeMap<u64, u64>>>;

#[derive(Clone, Default)]
pub struct Space {
    private: Words,
    shared: Rc<RefCell<Option<Words>>>,
}

impl Space {
    fn words(&self, addr: u64) -> Words {
        self.shared.borrow().clone().filter(|_| addr == SHAREABLE).unwrap_or(self.private.clone())
    }

    pub fn word(&self, addr: u64) -> u64 {
        self.words(addr).borrow().get(&addr).copied().unwrap_or(0)
    }

    fn forked(&self) -> Self {
        Self { private: Rc::new((*self.private).clone()), shared: Rc::new((*self.shared).clone()) }
    }

    pub fn mappings(&self) -> Vec<Mapping> {
        let (range, file) =
            (AddrRange { addr: Addr::new(SHAREABLE), len: 4096 }, FileId { device: 1, inode: 1 });
        self.shared
            .borrow()
            .iter()
            .map(|_| Mapping { range, shared: true, file, ..Mapping::default() })
            .collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    /// At a stop that has yet to be handed out.
    Stopping,
    Held,
    Dead,
}

#[derive(Clone)]
pub struct Installed {
    /// Where it was inserted, which for an inherited one is an ancestor.
    pub context: Context,
    pub id: BreakpointId,
    pub breakpoint: Rc<Breakpoint>,
    pub holds: bool,
}

pub struct Thread {
    pub pid: Pid,
    pub state: State,
    pub traced: bool,
    pub space: Space,
    pub breakpoints: Vec<Installed>,
    /// Traps that its next stop gives.
    pub fired: Vec<Trap>,
    /// Why tripline could not watch it, if it could not.
    pub excuse: Option<Excuse>,
    /// It has written the pointer, and has not been released since.
    pub is_moving_pointer: bool,
    exiting: bool,
    /// Its parent has told of it.
    announced: bool,
    news: VecDeque<TargetEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// It lacks some breakpoint.
    Unarmed,
    /// tripline has no hold on it at all.
    OutOfReach,
}

/// A store, as the test knows it to have happened. No two have one value.
#[derive(Clone, Debug)]
pub struct Store {
    pub tid: Tid,
    pub addr: u64,
    pub value: u64,
    /// Where the pointer led, unless another thread was just moving it.
    pub pointee: Option<u64>,
    pub excuse: Option<Excuse>,
}

#[derive(Default)]
pub struct World {
    pub clock: u64,
    /// Threads get their parent's breakpoints, and are told of only by records once they are let go.
    pub inherits: bool,
    pub threads: BTreeMap<Tid, Thread>,
    /// Each with a number that picks its thread.
    pub script: VecDeque<(usize, Action)>,
    pub stores: Vec<Store>,
    pub ring: VecDeque<Trap>,
    pub ring_losses: Vec<BreakpointId>,
    pub records: Vec<(u64, TargetEvent)>,
    pub refusals: u32,
    ring_room_lacking: u32,
    has_lost: bool,
    /// Untraced processes whose end can be found by looking.
    pub ended: Vec<Pid>,
    shared_page: Words,
    random: u64,
    made: i32,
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
        let mut first = Thread::new(FIRST, Space::default(), true);
        (first.state, first.announced) = (State::Held, true);
        world.threads.insert(FIRST.leader(), first);
        world
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.random >> 33) as usize % bound
    }

    pub fn thread(&mut self, tid: Tid) -> &mut Thread {
        self.threads.get_mut(&tid).unwrap()
    }

    pub fn living(&self, pid: Pid) -> Vec<Tid> {
        self.threads
            .iter()
            .filter(|(_, it)| it.pid == pid && it.state != State::Dead)
            .map(|(&tid, _)| tid)
            .collect()
    }

    /// Lets the next action happen, if some thread is running. Tells whether it did.
    pub fn act(&mut self) -> bool {
        self.clock += 1000;
        let running: Vec<Tid> =
            self.threads.iter().filter(|(_, it)| it.state == State::Running).map(|(&tid, _)| tid).collect();
        let Some((choice, action)) = self.script.pop_front_if(|_| !running.is_empty()) else { return false };
        let tid = running[choice % running.len()];
        let pid = self.thread(tid).pid;
        match action {
            Action::Write(addr) => self.write(tid, addr, self.stores.len() as u64 + 1),
            Action::Repoint(object) => self.write(tid, POINTER, object),
            // What an escaped thread goes on to make is beyond any claim.
            _ if self.thread(tid).excuse == Some(Excuse::OutOfReach) => {}
            Action::Fork => self.clone_task(tid, true),
            Action::StartThread => self.clone_task(tid, false),
            Action::Escape if self.thread(tid).traced && !self.inherits => self.escape(tid),
            Action::MapShared => {
                let (page, space) = (self.shared_page.clone(), &self.thread(tid).space);
                space.shared.replace(Some(page));
                let mapping = space.mappings().remove(0);
                self.record(TargetEvent::Mapped { pid, mapping });
            }
            Action::Exec if tid == pid.leader() => self.exec(tid),
            Action::ExitThread if tid != pid.leader() => self.exit(tid),
            Action::ExitProcess => {
                self.kill_others(tid);
                self.exit(tid);
            }
            Action::RefuseArming => self.refusals += 1,
            Action::FillRing => self.ring_room_lacking += 1,
            Action::Escape | Action::Exec | Action::ExitThread => {}
        }
        true
    }

    fn write(&mut self, tid: Tid, addr: u64, value: u64) {
        let (time_ns, Thread { pid, space, excuse, breakpoints, .. }) = (self.clock, &self.threads[&tid]);
        let is_moving = self.threads.values().any(|other| other.pid == *pid && other.is_moving_pointer);
        let pointee = (!is_moving).then(|| space.word(POINTER));
        space.words(addr).borrow_mut().insert(addr, value);
        if addr != POINTER {
            self.stores.push(Store { tid, addr, value, pointee, excuse: *excuse });
        }
        let memory = value.to_le_bytes()[..].into();
        let trap = Trap { time_ns, pid: *pid, tid, cpu: value as u32, memory, ..Trap::default() };
        for Installed { id, holds, .. } in
            breakpoints.clone().into_iter().filter(|it| it.breakpoint.slot.contains(Addr::new(addr)))
        {
            let trap = Trap { breakpoint: id, held: holds, ..trap.clone() };
            if holds {
                self.thread(tid).fired.push(trap);
                self.thread(tid).is_moving_pointer |= addr == POINTER;
                self.stop(tid, StopReason::Held);
            } else if self.ring_room_lacking > 0 {
                self.ring_room_lacking -= 1;
                self.ring_losses.push(id);
                self.has_lost = true;
            } else {
                self.ring.push_back(Trap { after_loss: std::mem::take(&mut self.has_lost), ..trap });
            }
        }
        // A move that tripline cannot see leaves every thread's watch on the old object.
        if addr == POINTER && self.thread(tid).excuse.is_some() {
            let pid = self.thread(tid).pid;
            for other in self.living(pid) {
                self.thread(other).excuse.get_or_insert(Excuse::Unarmed);
            }
        }
    }

    pub fn seize(&mut self, tid: Tid) {
        let thread = self.thread(tid);
        thread.traced = true;
        thread.announced = true;
    }

    /// Stops a traced thread that is running.
    pub fn stop(&mut self, tid: Tid, reason: StopReason) {
        let thread = self.thread(tid);
        if thread.traced && thread.state == State::Running {
            thread.state = State::Stopping;
            thread.news.push_back(TargetEvent::Stopped { tid, reason });
        }
    }

    fn record(&mut self, event: TargetEvent) {
        self.records.push((self.clock, event));
    }

    fn add_thread(&mut self, parent: Tid, is_process: bool) -> Tid {
        self.made += 1;
        let (child, parent) = (Tid(FIRST.0 + self.made), &self.threads[&parent]);
        let mut thread = match is_process {
            true => Thread::new(Pid(child.0), parent.space.forked(), parent.traced),
            false => Thread::new(parent.pid, parent.space.clone(), parent.traced),
        };
        if self.inherits {
            (thread.breakpoints, thread.excuse) = (parent.breakpoints.clone(), parent.excuse);
        } else if !is_process {
            thread.excuse = parent.excuse;
        }
        self.threads.insert(child, thread);
        child
    }

    fn clone_task(&mut self, parent: Tid, is_process: bool) {
        let child = self.add_thread(parent, is_process);
        let (parent_pid, pid, traced) =
            (self.thread(parent).pid, self.thread(child).pid, self.thread(parent).traced);
        let event =
            TargetEvent::Cloned { parent_pid, parent, pid, child, shares_memory: !is_process, traced };
        if traced {
            self.thread(parent).news.push_back(event);
            self.stop(parent, StopReason::Held);
            self.stop(child, StopReason::Started);
        } else {
            self.record(event);
        }
    }

    fn escape(&mut self, parent: Tid) {
        let tid = self.add_thread(parent, false);
        let thread = self.thread(tid);
        (thread.traced, thread.excuse) = (false, Some(Excuse::OutOfReach));
        let pid = thread.pid;
        self.record(TargetEvent::Escaped { pid, tid });
    }

    fn exec(&mut self, tid: Tid) {
        self.kill_others(tid);
        let thread = self.thread(tid);
        let (pid, traced) = (thread.pid, thread.traced);
        thread.space = Space::default();
        thread.breakpoints.clear();
        thread.excuse = (!traced).then_some(Excuse::OutOfReach);
        if traced {
            thread.news.push_back(TargetEvent::Exec { pid, traced });
            self.stop(tid, StopReason::Held);
        } else {
            self.record(TargetEvent::Exec { pid, traced });
        }
    }

    fn exit(&mut self, tid: Tid) {
        self.thread(tid).exiting = true;
        self.stop(tid, StopReason::Exiting { signal: None });
        if !self.thread(tid).traced {
            self.die(tid);
        }
    }

    fn kill_others(&mut self, tid: Tid) {
        let pid = self.thread(tid).pid;
        for other in self.living(pid).into_iter().filter(|&other| other != tid) {
            self.die(other);
        }
    }

    pub fn die(&mut self, tid: Tid) {
        let thread = self.thread(tid);
        thread.state = State::Dead;
        thread.is_moving_pointer = false;
        thread.news.retain(|event| matches!(event, TargetEvent::Cloned { .. }));
        let pid = thread.pid;
        if thread.traced {
            return thread.news.push_back(TargetEvent::ThreadExited(tid));
        }
        if self.inherits {
            self.record(TargetEvent::ThreadExited(tid));
            self.ended.extend(self.living(pid).is_empty().then_some(pid));
        }
    }

    /// Lets a thread go on from a stop that has been handed out.
    pub fn release(&mut self, tid: Tid) {
        let thread = self.thread(tid);
        if thread.state == State::Held {
            thread.state = State::Running;
            thread.is_moving_pointer = false;
            if thread.exiting {
                self.die(tid);
            }
        }
    }

    pub fn has_news(&self) -> bool {
        self.threads.values().any(|thread| !thread.news.is_empty())
    }

    /// The news of any one thread, or for a while of none.
    pub fn take_news(&mut self) -> Vec<TargetEvent> {
        let others_remain = |tid: Tid, pid: Pid| {
            self.threads.iter().any(|(&other, it)| other != tid && it.pid == pid && it.traced)
        };
        let is_ready = |&(&tid, thread): &(&Tid, &Thread)| match thread.news.front() {
            // An exec waits for the other threads to have gone.
            Some(TargetEvent::Exec { pid, .. }) => !others_remain(tid, *pid),
            news => news.is_some() && thread.announced,
        };
        let ready: Vec<Tid> = self.threads.iter().filter(is_ready).map(|(&tid, _)| tid).collect();
        let Some(&tid) = ready.get(self.below(ready.len() + 1)) else { return Vec::new() };
        let mut news: Vec<TargetEvent> = self.thread(tid).news.drain(..).collect();
        if let Some(&TargetEvent::Cloned { child, .. }) = news.first() {
            self.thread(child).announced = true;
        }
        let thread = self.thread(tid);
        let pid = thread.pid;
        if thread.state == State::Stopping {
            thread.state = State::Held;
        } else {
            thread.traced = false;
            if !self.threads.values().any(|other| other.pid == pid && other.traced) {
                news.push(TargetEvent::ProcessExited { pid, exit: Some(ProcessExit::Code(0)) });
            }
        }
        news
    }
}

impl Thread {
    fn new(pid: Pid, space: Space, traced: bool) -> Self {
        Self {
            pid,
            state: State::Running,
            traced,
            space,
            breakpoints: Vec::new(),
            fired: Vec::new(),
            excuse: None,
            is_moving_pointer: false,
            exiting: false,
            announced: false,
            news: VecDeque::new(),
        }
    }
}
