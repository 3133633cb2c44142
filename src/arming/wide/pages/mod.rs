//! The `pages` backend: userfaultfd's write protection, which is gone the moment that tripline is.
//!
//! A write to a protected page waits until tripline opens a `window` for it. Threads stop at every system call,
//! so that a call that cannot wait gets a `precaution` first. An `audit` checks that no write got past both.
//! `Pages` passes each event on to the address space that it is about, and leaves judging the writes to `hits`.

mod attribution;
mod audit;
mod baseline;
mod data_copy;
mod exclusive;
mod fences;
mod index;
mod precaution;
mod protection;
mod registry;
mod setup;
mod space;
mod syscalls;
mod thread_words;
mod window;
mod write;

pub use exclusive::Release;
pub use protection::page_len;
pub use window::Classify;
pub use write::{PageWrite, Writer};

use crate::model::{Addr, AddrRange, Error, Instance, Remark, Result, SpaceId, Tid};
use crate::plan::Obstacle;
use crate::sys::userfault::Features;
use crate::target::Tasks;
use baseline::BaselinePool;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use space::PagedSpace;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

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
    /// Some of its writes were not seen one by one, for this cause.
    Missed(Rc<Instance>, &'static str),
    /// The program wants the mappings in this range for its own userfaultfd, once their instances are off them.
    HandBack(SpaceId, AddrRange),
    Remark(Remark),
}

#[derive(Default)]
pub struct Pages {
    /// Each space that has been set up, or why it could not be.
    spaces: BTreeMap<SpaceId, Result<PagedSpace>>,
    /// All their descriptors.
    waiting: Option<Epoll>,
    baselines: Rc<BaselinePool>,
    /// Where the self-check goes on at the next tick.
    audit_from: Option<(SpaceId, Addr)>,
}

impl Pages {
    fn open(&mut self, id: SpaceId, tasks: &mut Tasks) -> Result<PagedSpace> {
        let failed =
            |errno: Errno| Error::new(format!("pages cannot be protected: {errno}")).or_limit(&errno.into());
        let space = PagedSpace::open(id, self.baselines.clone(), Features::probe().map_err(failed)?, tasks)?;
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

    pub fn remove(&mut self, instance: &Instance, tasks: &Tasks) -> Vec<News> {
        self.space(instance.space).map(|space| space.remove(instance, tasks)).unwrap_or_default()
    }

    pub fn hand_back(&mut self, id: SpaceId, range: AddrRange) {
        self.space(id).into_iter().for_each(|space| space.protection.unregister(range));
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

    /// Takes the precaution that a held thread's next action needs. That may release the thread.
    pub fn before_release(&mut self, tid: Tid, release: Release, tasks: &mut Tasks) -> Vec<News> {
        let Some(own) = tasks.space_of_thread(tid) else { return Vec::new() };
        let Some(space) = self.space(own) else { return Vec::new() };
        let memory_file = space.entered_call(tid, tasks).and_then(|call| call.memory_file);
        match memory_file.and_then(|(pid, bytes)| Some((tasks.find_space_of(pid)?, bytes))) {
            Some((other, bytes)) if other != own => {
                self.space(other).map(|other| other.let_stranger_write(tid, bytes, tasks)).unwrap_or_default()
            }
            _ => space.before_release(tid, release, tasks),
        }
    }

    /// Goes on with the self-check for a moment, and protects what has been mapped where nothing was.
    pub fn tick(&mut self, tasks: &mut Tasks) -> Vec<News> {
        const BUDGET: Duration = Duration::from_micros(500);
        const PAGES_AT_ONCE: usize = 64;
        let mut news: Vec<News> =
            self.spaces.values_mut().flatten().flat_map(|it| it.fill_holes(tasks)).collect();
        let start = Instant::now();
        while start.elapsed() < BUDGET {
            let (first, from) = self.audit_from.unwrap_or((SpaceId(0), Addr::NULL));
            let Some((&id, space)) = self.spaces.range_mut(first..).next() else {
                self.audit_from = None;
                break;
            };
            let from = if id == first { from } else { Addr::NULL };
            match space.as_mut().ok().and_then(|space| space.audit_some(from, PAGES_AT_ONCE, tasks)) {
                Some((next, found)) => {
                    self.audit_from = Some((id, next));
                    news.extend(found);
                }
                None => self.audit_from = Some((SpaceId(id.0 + 1), Addr::NULL)),
            }
        }
        news
    }

    /// Checks all the pages of one address space, or of every one.
    pub fn audit_finally(&mut self, only: Option<SpaceId>, tasks: &Tasks) -> Vec<News> {
        match only {
            Some(id) => self.space(id).map(|space| space.audit_finally(tasks)).unwrap_or_default(),
            None => self.spaces.values_mut().flatten().flat_map(|space| space.audit_finally(tasks)).collect(),
        }
    }

    pub fn forget_thread(&mut self, id: SpaceId, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        self.space(id).map(|space| space.forget_thread(tid, tasks)).unwrap_or_default()
    }

    /// Closing its descriptor takes all protection off, and wakes whoever waits.
    pub fn forget_space(&mut self, id: SpaceId) {
        self.spaces.remove(&id);
    }
}
