//! The world's userfaultfd and fences, as a [`WriteProtection`]. The real `pages` logic runs on top of it.

use super::Shared;
use crate::arch;
use crate::arming::{PageFault, WriteProtection};
use crate::model::{Access, Addr, AddrRange, Result, SpaceId, Tid};
use crate::session::simulation::world::space::{PAGE, PageState, Space};
use crate::session::simulation::world::take_refusal;
use crate::session::simulation::world::thread::{DEBUG_REGISTERS, Thread};
use crate::target::{Asleep, Tasks};
use nix::errno::Errno;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

const PAUSE_NS: u64 = 20_000;

pub struct FakeProtection {
    world: Shared,
    /// The spaces that are open.
    spaces: RefCell<BTreeMap<SpaceId, Rc<Space>>>,
}

fn each_page(pages: AddrRange) -> impl Iterator<Item = u64> {
    (pages.addr.get()..pages.end().get()).step_by(PAGE as usize)
}

impl FakeProtection {
    pub fn new(world: Shared) -> Self {
        Self { world, spaces: RefCell::default() }
    }

    fn space(&self, id: SpaceId) -> Rc<Space> {
        self.spaces.borrow()[&id].clone()
    }

    fn for_each_thread(&self, id: SpaceId, mut visit: impl FnMut(Tid, &mut Thread)) {
        let number = self.space(id).number;
        for (&tid, thread) in &mut self.world.borrow_mut().threads {
            if thread.space.number == number {
                visit(tid, thread);
            }
        }
    }

    /// Fails with `errno`, which gives tripline a reason to scan.
    fn refuse(&self, errno: Errno) -> nix::Result<()> {
        self.world.borrow_mut().allow_scanning();
        Err(errno)
    }
}

impl WriteProtection for FakeProtection {
    fn open(&self, id: SpaceId, tasks: &mut Tasks) -> Result<()> {
        for tid in tasks.threads_of(id) {
            tasks.threads().hold(tid);
        }
        self.spaces.borrow_mut().insert(id, self.world.borrow().space_behind(tasks.space(id).memory()));
        Ok(())
    }

    fn close(&self, id: SpaceId) {
        self.space(id).pages.take();
        self.for_each_thread(id, |_, thread| (thread.fault, thread.fence) = (None, None));
        self.spaces.borrow_mut().remove(&id);
    }

    fn register(&self, id: SpaceId, mapping: AddrRange) -> nix::Result<()> {
        if take_refusal(&mut self.world.borrow_mut().refusals.protection) {
            return self.refuse(Errno::EBUSY);
        }
        for page in each_page(mapping) {
            self.space(id).pages.borrow_mut().entry(page).or_insert(PageState::Writable);
        }
        Ok(())
    }

    fn unregister(&self, id: SpaceId, mapping: AddrRange) {
        self.space(id).pages.borrow_mut().retain(|&page, _| !mapping.contains(Addr::new(page)));
        self.wake(id, mapping);
    }

    fn set_protected(&self, id: SpaceId, pages: AddrRange, protected: bool) -> nix::Result<()> {
        // A thread that has not been kept out gets one more chance at the open page.
        if protected {
            self.world.borrow_mut().act();
        }
        let space = self.space(id);
        for page in each_page(pages) {
            let state = if protected { PageState::Protected } else { PageState::Writable };
            *space.pages.borrow_mut().get_mut(&page).ok_or(Errno::ENOENT)? = state;
        }
        if !protected {
            self.wake(id, pages);
        }
        Ok(())
    }

    fn unprotected_pages(&self, tid: Tid, runs: &[AddrRange]) -> Vec<Addr> {
        let thread = &self.world.borrow().threads[&tid];
        let pages = runs.iter().flat_map(|&run| each_page(run));
        pages.filter(|&page| thread.is_alive() && !thread.space.is_protected(page)).map(Addr::new).collect()
    }

    fn next_fault(&self) -> Option<SpaceId> {
        let world = self.world.borrow();
        let waiting =
            world.threads.values().find(|thread| thread.fault.is_some_and(|fault| !fault.is_read))?;
        self.spaces.borrow().iter().find(|(_, space)| space.number == waiting.space.number).map(|(&id, _)| id)
    }

    fn read_faults(&self, id: SpaceId) -> Vec<PageFault> {
        let mut faults = Vec::new();
        self.for_each_thread(id, |tid, thread| {
            if let Some(fault) = thread.fault.as_mut().filter(|fault| !fault.is_read) {
                fault.is_read = true;
                faults.push(PageFault { thread: tid.0, addr: Addr::new(fault.addr) });
            }
        });
        faults
    }

    fn wake(&self, id: SpaceId, pages: AddrRange) {
        self.for_each_thread(id, |_, thread| {
            thread.fault.take_if(|fault| pages.contains(Addr::new(fault.addr)));
        });
    }

    fn pause(&self) {
        let mut world = self.world.borrow_mut();
        world.clock += PAUSE_NS;
        world.act();
    }

    fn waits_at(&self, _: SpaceId, tid: Tid) -> Option<Asleep> {
        let world = self.world.borrow();
        let thread = &world.threads[&tid];
        if !thread.is_stopped() && !thread.is_asleep(world.clock) {
            return None;
        }
        let syscall = thread.syscall().map(|syscall| (syscall.number, syscall.arguments));
        Some(Asleep { syscall, sp: arch::stack_pointer(&thread.registers), pc: thread.registers.pc_addr() })
    }

    fn set_fence(&self, _: SpaceId, tid: Tid, fence: Option<(Addr, Access)>) -> nix::Result<()> {
        if fence.is_some() && self.world.borrow().threads[&tid].breakpoints.len() == DEBUG_REGISTERS {
            return self.refuse(Errno::ENOSPC);
        }
        self.world.borrow_mut().thread(tid).fence = fence;
        Ok(())
    }

    fn forget_thread(&self, _: SpaceId, tid: Tid) {
        self.world.borrow_mut().thread(tid).fence = None;
    }
}
