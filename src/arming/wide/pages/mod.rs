//! The `pages` backend, which catches writes to any amount of memory by write-protecting its pages.
//!
//! A write to a protected page waits until tripline opens a `window` for it. Some syscalls cannot wait for a
//! page, so threads stop at every syscall, and such a syscall gets one of the `precautions` first. An `audit`
//! checks that no write has got past both.
//!
//! [`Pages`] passes each event on to the address space that it is about, and returns [`News`]. The caller
//! must report every stop to [`Pages::thread_stopped`], and call [`Pages::before_release`] before the thread
//! goes on. Judging which writes are hits is left to `hits`.
//!
//! The logic reaches the outside only through [`Tasks`] and [`WriteProtection`], so a simulation can run it.

mod audit;
mod geometry;
mod interface;
mod linux;
mod news;
mod precautions;
mod protection;
mod space;
mod window;
mod write;

pub use geometry::page_len;
#[cfg(test)]
pub use interface::PageFault;
pub use interface::WriteProtection;
pub use linux::may_protect;
pub use news::News;
pub use precautions::Release;
pub use window::Classify;
pub use write::{PageWrite, Writer};

use crate::model::{Addr, AddrRange, Instance, Result, SpaceId, Tid};
use crate::target::Tasks;
use protection::BaselinePool;
use space::PagedSpace;
use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

pub struct Pages {
    system: Rc<dyn WriteProtection>,
    /// Each space that has been set up, or the reason why that has failed.
    spaces: BTreeMap<SpaceId, Result<PagedSpace>>,
    baselines: Rc<BaselinePool>,
    /// Where the audit goes on at the next tick.
    audit_from: Option<(SpaceId, Addr)>,
}

/// The backend for live processes.
impl Default for Pages {
    fn default() -> Self {
        Self::new(Box::<linux::LinuxProtection>::default())
    }
}

impl Pages {
    pub fn new(system: Box<dyn WriteProtection>) -> Self {
        Self { system: system.into(), spaces: BTreeMap::new(), baselines: Rc::default(), audit_from: None }
    }

    fn space(&mut self, id: SpaceId) -> Option<&mut PagedSpace> {
        self.spaces.get_mut(&id)?.as_mut().ok()
    }

    /// Protects an instance's pages. On failure the instance is not watched, and the caller can scan it
    /// instead.
    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<()> {
        let open = || PagedSpace::open(instance.space, self.system.clone(), self.baselines.clone(), tasks);
        self.spaces
            .entry(instance.space)
            .or_insert_with(open)
            .as_mut()
            .map_err(|why| why.clone())?
            .add(instance, tasks)
    }

    pub fn has(&self, instance: &Instance) -> bool {
        matches!(self.spaces.get(&instance.space), Some(Ok(space)) if space.protection.has(instance))
    }

    /// Audits an instance's pages a last time, and unprotects those that no other instance needs.
    pub fn remove(&mut self, instance: &Instance, tasks: &Tasks) -> Vec<News> {
        self.space(instance.space).map(|space| space.remove(instance, tasks)).unwrap_or_default()
    }

    /// Answers [`News::HandBack`]: unregisters the mappings that overlap `range`.
    pub fn hand_back(&mut self, id: SpaceId, range: AddrRange) {
        self.space(id).into_iter().for_each(|space| space.protection.unregister(range));
    }

    /// A descriptor that is readable when [`next_fault`](Self::next_fault) may return something.
    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.system.readiness()
    }

    /// A space in which a write waits to be [served](Self::serve). A space has to wait while one of its
    /// stores has not been reported yet, so that each store is judged by the memory that it left.
    pub fn next_fault(&self) -> Option<SpaceId> {
        self.system
            .next_fault()
            .filter(|id| matches!(self.spaces.get(id), Some(Ok(space)) if !space.awaits_stop()))
    }

    /// Lets one store of the program through, or the kernel's waiting writes. A thread's write is reported at
    /// its next stop.
    pub fn serve(&mut self, id: SpaceId, tasks: &mut Tasks, classify: Classify) -> Vec<News> {
        self.space(id).map(|space| space.serve(tasks, classify)).unwrap_or_default()
    }

    /// Takes in a stop that has been reported, and completes the thread's write if it has one.
    pub fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let space = tasks.space_of_thread(tid).and_then(|id| self.space(id));
        space.map(|space| space.thread_stopped(tid, tasks)).unwrap_or_default()
    }

    /// Takes the precaution that a held thread's next action needs. That may release the thread.
    pub fn before_release(&mut self, tid: Tid, release: Release, tasks: &mut Tasks) -> Vec<News> {
        let Some(own) = tasks.space_of_thread(tid) else { return Vec::new() };
        let Some(space) = self.space(own) else { return Vec::new() };
        let memory_file = space.syscalls.at_entry(tid, tasks).and_then(|footprint| footprint.memory_file);
        match memory_file.and_then(|(pid, bytes)| Some((tasks.find_space_of(pid)?, bytes))) {
            Some((other, bytes)) if other != own => self
                .space(other)
                .map(|other| other.let_other_process_write(tid, bytes, tasks))
                .unwrap_or_default(),
            _ => space.before_release(tid, release, tasks),
        }
    }

    /// Audits some more pages, and protects memory that has appeared under an instance without a syscall.
    pub fn tick(&mut self, tasks: &mut Tasks) -> Vec<News> {
        const BUDGET_NS: u64 = 500_000;
        const PAGES_AT_ONCE: usize = 64;
        let mut news: Vec<News> =
            self.spaces.values_mut().flatten().flat_map(|space| space.fill_holes(tasks)).collect();
        let start = tasks.now();
        while tasks.now() - start < BUDGET_NS {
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

    /// Audits all the pages of one address space, or with `None` those of every space.
    pub fn audit_finally(&mut self, only: Option<SpaceId>, tasks: &Tasks) -> Vec<News> {
        match only {
            Some(id) => self.space(id).map(|space| space.audit_finally(tasks)).unwrap_or_default(),
            None => self.spaces.values_mut().flatten().flat_map(|space| space.audit_finally(tasks)).collect(),
        }
    }

    /// Forgets a thread that has ended, and reports its write if it never came to its stop.
    pub fn forget_thread(&mut self, id: SpaceId, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        self.space(id).map(|space| space.forget_thread(tid, tasks)).unwrap_or_default()
    }

    /// Forgets a space, which takes all its protection off and wakes the writers that wait.
    pub fn forget_space(&mut self, id: SpaceId) {
        self.spaces.remove(&id);
    }
}
