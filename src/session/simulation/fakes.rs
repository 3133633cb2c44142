//! The [`World`] behind the engine's two interfaces to the outside.

use super::world::{Excuse, FIRST, Installed, State, World};
use crate::arming::{
    Collected, Counts, Events, FreeSlots, HeldThread, Insertion, Refusal, SlotBackend, Unrecorded,
};
use crate::model::{
    Addr, BreakpointId, Comm, Context, Error, Pid, Registers, Result, Tid, Trap, VectorRegisters,
};
use crate::symbols::Search;
use crate::target::procfs::Mapping;
use crate::target::{
    AddressSpace, Images, Inferior, Kernel, Memory, ProcessExit, StopReason, TargetEvent, ThreadControl,
};
use nix::errno::Errno;
use std::cell::RefCell;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

pub type Shared = Rc<RefCell<World>>;

pub struct FakeTarget(pub Shared);

impl FakeTarget {
    fn space_with(tid: Tid, memory: Memory) -> AddressSpace {
        AddressSpace::bare(&Images::new(Search::default()), tid, memory)
    }
}

impl Inferior for FakeTarget {
    fn now(&self) -> u64 {
        let mut world = self.0.borrow_mut();
        world.clock += 10;
        world.clock
    }

    fn poll_stop(&mut self, events: &mut Vec<TargetEvent>) {
        let mut world = self.0.borrow_mut();
        for _ in 0..world.below(4) {
            world.act();
        }
        // Now and then so much time passes that a tick is due.
        world.clock += if world.below(8) == 0 { 60_000_000 } else { 100_000 };
        events.extend(world.take_news());
    }

    fn read_records(&mut self, events: &mut Vec<(u64, TargetEvent)>) {
        let mut world = self.0.borrow_mut();
        if world.below(2) == 0 {
            world.act();
        }
        events.append(&mut world.records);
    }

    fn survey(&mut self, events: &mut Vec<TargetEvent>) {
        let ended = std::mem::take(&mut self.0.borrow_mut().ended).into_iter();
        events.extend(ended.map(|pid| TargetEvent::ProcessExited {
            pid,
            exit: (pid == FIRST).then_some(ProcessExit::Code(0)),
        }));
    }

    fn wait(&mut self, _: &[BorrowedFd], milliseconds: u8) {
        self.0.borrow_mut().clock += u64::from(milliseconds) * 1_000_000;
    }

    fn open_space(&mut self, tid: Tid, _: bool) -> Result<AddressSpace> {
        Ok(Self::space_with(tid, self.open_memory(tid)?))
    }

    fn blank_space(&self, tid: Tid) -> AddressSpace {
        Self::space_with(tid, Memory::default())
    }

    fn open_memory(&self, tid: Tid) -> Result<Memory> {
        let space = self.0.borrow_mut().thread(tid).space.clone();
        Ok(Memory::new(move |addr, bytes| {
            for (addr, byte) in (addr.get()..).zip(bytes) {
                *byte = space.word(addr & !7).to_le_bytes()[addr as usize % 8];
            }
            true
        }))
    }

    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>> {
        self.0.borrow().threads.get(&tid).filter(|it| it.state != State::Dead).map(|it| it.space.mappings())
    }

    fn reports_mappings(&self) -> bool {
        true
    }

    fn living_threads(&self, pid: Pid) -> Vec<Tid> {
        self.0.borrow().living(pid)
    }

    fn trace(&mut self, pid: Pid) -> Result<bool> {
        let mut world = self.0.borrow_mut();
        let untraced: Vec<Tid> =
            world.living(pid).into_iter().filter(|tid| !world.threads[tid].traced).collect();
        untraced.iter().for_each(|&tid| world.seize(tid));
        Ok(!untraced.is_empty())
    }

    fn rely_on_tracing(&mut self) {
        self.0.borrow_mut().inherits = false;
    }

    fn comm(&self, _: Tid) -> Option<Comm> {
        Some(Comm::new(b"fake"))
    }

    fn kernel(&self) -> Option<Rc<Kernel>> {
        None
    }

    fn threads(&mut self) -> &mut dyn ThreadControl {
        self
    }

    fn threads_ref(&self) -> &dyn ThreadControl {
        self
    }
}

impl ThreadControl for FakeTarget {
    fn traced(&self) -> Vec<(Pid, Tid)> {
        let world = self.0.borrow();
        world
            .threads
            .iter()
            .filter(|(_, it)| it.traced && it.state != State::Dead)
            .map(|(&tid, it)| (it.pid, tid))
            .collect()
    }

    fn hold(&mut self, tid: Tid) -> bool {
        let mut world = self.0.borrow_mut();
        world.stop(tid, StopReason::Held);
        world.thread(tid).traced
    }

    fn interrupt_all(&mut self) {
        for (_, tid) in self.traced() {
            self.hold(tid);
        }
    }

    fn all_held(&self) -> bool {
        let world = self.0.borrow();
        !world.has_news() && !world.threads.values().any(|it| it.traced && it.state == State::Running)
    }

    fn release(&mut self, tid: Tid) {
        self.0.borrow_mut().release(tid);
    }

    fn detach(&mut self, tid: Tid) {
        let mut world = self.0.borrow_mut();
        if world.thread(tid).state == State::Held {
            world.thread(tid).traced = false;
            world.release(tid);
        }
    }

    fn abandon(&mut self, _: Option<Pid>) {
        unreachable!("the first process can always be adopted");
    }

    fn spawn(&mut self, _: &[OsString], _: &crate::target::Launch) -> Result<Pid> {
        Err(Error::new("nothing can be started here"))
    }

    fn signal(&mut self, pid: Pid, signal: i32) {
        assert_eq!(signal, libc::SIGKILL);
        let mut world = self.0.borrow_mut();
        for tid in world.living(pid) {
            world.die(tid);
        }
    }

    fn step(&mut self, _: Tid) -> bool {
        false
    }

    fn swallow_signal(&mut self, _: Tid) {}

    fn registers(&self, _: Tid) -> Option<Registers> {
        None
    }

    fn vectors(&self, _: Tid) -> Option<VectorRegisters> {
        None
    }

    fn thread_pointer(&self, _: Tid) -> Option<u64> {
        None
    }

    fn stack_top(&self, _: Tid, _: &[Mapping]) -> Addr {
        Addr::NULL
    }
}

pub struct FakeBackend {
    pub world: Shared,
    pub holds: bool,
}

impl SlotBackend for FakeBackend {
    fn insert(&mut self, &Insertion { context, id, breakpoint, .. }: &Insertion) -> Result<Events, Refusal> {
        let mut world = self.world.borrow_mut();
        let is_refused = world.refusals > 0;
        world.refusals -= u32::from(is_refused);
        let thread = world.thread(context.tid().unwrap());
        if thread.state == State::Dead {
            return Err(Errno::ESRCH.into());
        }
        if is_refused {
            thread.excuse = Some(Excuse::Unarmed);
            return Err(Errno::EMFILE.into());
        }
        assert!(thread.breakpoints.len() < 4, "{context} was given more breakpoints than it has slots");
        thread.breakpoints.push(Installed { context, id, breakpoint: breakpoint.clone(), holds: self.holds });
        Ok(Events::new())
    }

    fn remove(&mut self, context: Context, id: BreakpointId, _: u64, counts: &mut Counts) {
        for thread in self.world.borrow_mut().threads.values_mut() {
            thread.breakpoints.retain(|it| (it.context, it.id) != (context, id));
        }
        self.take_counts(counts);
    }

    fn forget(&mut self, context: Context, counts: &mut Counts) {
        let fired = std::mem::take(&mut self.world.borrow_mut().thread(context.tid().unwrap()).fired);
        counts.extend(fired.iter().map(|trap| (trap.breakpoint, Unrecorded::of_lost(1))));
    }

    fn drain(&mut self, traps: &mut Vec<Trap>, _: usize) -> bool {
        let mut world = self.world.borrow_mut();
        // Small batches make the engine come back for the rest.
        let count = world.ring.len().min(1 + world.below(3));
        traps.extend(world.ring.drain(..count));
        !world.ring.is_empty()
    }

    fn collect(&mut self, stop: HeldThread, _: &mut Counts) -> Collected {
        let mut world = self.world.borrow_mut();
        let (time_ns, fired) = (world.clock, std::mem::take(&mut world.thread(stop.tid).fired));
        Collected { traps: fired.into_iter().map(|trap| Trap { time_ns, ..trap }).collect(), failure: None }
    }

    fn in_flight(&self, context: Context) -> Vec<BreakpointId> {
        self.world
            .borrow_mut()
            .thread(context.tid().unwrap())
            .fired
            .iter()
            .map(|trap| trap.breakpoint)
            .collect()
    }

    fn anchor(&self, _: Tid) -> Option<crate::arming::Anchor> {
        None
    }

    fn free_slots(&self, tid: Tid) -> Option<FreeSlots> {
        let world = self.world.borrow();
        world
            .threads
            .get(&tid)
            .filter(|it| it.state != State::Dead)
            .map(|it| FreeSlots([4 - it.breakpoints.len(); 4]))
    }

    fn take_counts(&mut self, counts: &mut Counts) {
        counts.extend(self.world.borrow_mut().ring_losses.drain(..).map(|id| (id, Unrecorded::of_lost(1))));
    }
}
