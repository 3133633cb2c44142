//! The world's processes, as an [`Inferior`]. The threads act whenever the engine asks what is new.

use super::Shared;
use crate::model::{Comm, Pid, Result, Tid};
use crate::session::simulation::world::FIRST;
use crate::symbols::Search;
use crate::target::{
    AddressSpace, Images, Inferior, Kernel, Mapping, Memory, ProcessExit, TargetEvent, ThreadControl,
};
use std::os::fd::BorrowedFd;
use std::rc::Rc;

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
        Ok(self.0.borrow_mut().thread(tid).space.clone().memory())
    }

    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>> {
        self.0
            .borrow()
            .threads
            .get(&tid)
            .filter(|thread| thread.is_alive())
            .map(|thread| thread.space.mappings())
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
