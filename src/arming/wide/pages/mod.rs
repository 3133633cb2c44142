//! The `pages` backend: userfaultfd's write protection, which is gone the moment that tripline is.

mod fences;
mod hazards;
mod index;
mod protection;
mod setup;
mod space;
mod window;
mod write;

pub use window::Classify;
pub use write::{PageWrite, Writer};

use crate::model::{Error, Instance, Result, SpaceId, Tid};
use crate::plan::Obstacle;
use crate::sys::userfault::Features;
use crate::target::Tasks;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use space::PagedSpace;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

/// Whether this user can protect a traced process's pages on this kernel.
pub fn may_protect(has_perf: bool) -> Result<(), Obstacle> {
    let (why, fix) = match Features::probe() {
        Ok(features) if !features.protects() => {
            ("this kernel cannot protect pages from writes", "use Linux 5.18 or later, or 6.10 on arm64")
        }
        Ok(_) if has_perf => return Ok(()),
        Ok(_) => ("protecting pages takes perf's breakpoints, which this user may not have", "run as root"),
        Err(Errno::ENOSYS) => {
            ("this kernel or sandbox has no userfaultfd", "use a kernel with CONFIG_USERFAULTFD")
        }
        Err(_) => (
            "this user may not use userfaultfd",
            "run as root, or with CAP_SYS_PTRACE or access to /dev/userfaultfd",
        ),
    };
    Err(Obstacle { why, fix })
}

/// What the backend has to tell.
pub enum News {
    Write(Box<PageWrite>),
    /// Its pages cannot stay protected.
    Unsafe(Rc<Instance>, Error),
    /// What has become of its memory.
    Memory(Rc<Instance>, &'static str),
    /// Its memory was mapped a while before it was protected.
    Late(Rc<Instance>),
}

#[derive(Default)]
pub struct Pages {
    /// Each space that has been set up, or why it could not be.
    spaces: BTreeMap<SpaceId, Result<PagedSpace>>,
    /// All their descriptors.
    waiting: Option<Epoll>,
}

impl Pages {
    fn open(&mut self, id: SpaceId, tasks: &mut Tasks) -> Result<PagedSpace> {
        let failed =
            |errno: Errno| Error::new(format!("pages cannot be protected: {errno}")).or_limit(&errno.into());
        let space = PagedSpace::open(id, Features::probe().map_err(failed)?, tasks)?;
        let waiting = self.waiting.take().map_or_else(|| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC), Ok);
        let event = EpollEvent::new(EpollFlags::EPOLLIN, id.0.into());
        self.waiting.insert(waiting.map_err(failed)?).add(space.fd(), event).map_err(failed)?;
        Ok(space)
    }

    fn space(&mut self, id: SpaceId) -> Option<&mut PagedSpace> {
        self.spaces.get_mut(&id)?.as_mut().ok()
    }

    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<()> {
        let id = instance.space;
        let known = self.spaces.remove(&id).unwrap_or_else(|| self.open(id, tasks));
        self.spaces.entry(id).or_insert(known).as_mut().map_err(|why| why.clone())?.add(instance, tasks)
    }

    pub fn has(&self, instance: &Instance) -> bool {
        self.spaces.get(&instance.space).is_some_and(|space| space.as_ref().is_ok_and(|it| it.has(instance)))
    }

    pub fn remove(&mut self, instance: &Instance) {
        self.space(instance.space).into_iter().for_each(|space| space.remove(instance));
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.waiting.as_ref().map(|epoll| epoll.0.as_fd())
    }

    /// A store is told of before the next one in its space runs, so that it is judged by the memory that it left.
    pub fn next_fault(&self) -> Option<SpaceId> {
        let mut events = [EpollEvent::empty()];
        self.waiting.as_ref()?.wait(&mut events, 0u8).ok().filter(|&count| count > 0)?;
        let id = SpaceId(events[0].data() as u32);
        self.spaces.get(&id)?.as_ref().is_ok_and(|space| !space.awaits_stop()).then_some(id)
    }

    pub fn serve(&mut self, id: SpaceId, tasks: &mut Tasks, classify: Classify) -> Vec<News> {
        self.space(id).map(|space| space.serve(tasks, classify)).unwrap_or_default()
    }

    pub fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let space = tasks.space_of_thread(tid).and_then(|id| self.space(id));
        space.map(|space| space.thread_stopped(tid, tasks)).unwrap_or_default()
    }

    pub fn thread_exiting(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let space = tasks.space_of_thread(tid).and_then(|id| self.space(id));
        space.map(|space| space.thread_exiting(tid, tasks)).unwrap_or_default()
    }

    pub fn mend(&mut self, tasks: &mut Tasks) -> Vec<News> {
        self.spaces.values_mut().flatten().flat_map(|space| space.mend(tasks)).collect()
    }

    pub fn forget_thread(&mut self, id: SpaceId, tid: Tid) -> Option<PageWrite> {
        self.space(id)?.forget_thread(tid)
    }

    /// Closing its descriptor takes all protection off, and wakes whoever waits.
    pub fn forget_space(&mut self, id: SpaceId) {
        self.spaces.remove(&id);
    }
}
