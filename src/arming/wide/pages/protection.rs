//! Which pages of one address space are protected, and for which instances.

use super::index::{PageIndex, pages_under};
use super::setup;
use crate::model::{Addr, AddrRange, Error, Instance, InstanceId, Result, SpaceId};
use crate::sys::page_size;
use crate::sys::userfault::{Features, Message, Userfault};
use crate::target::procfs::{self, Mapping};
use crate::target::{Memory, Tasks};
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

pub fn page_of(addr: Addr) -> AddrRange {
    pages_of(AddrRange { addr, len: 1 })
}

pub fn pages_of(bytes: AddrRange) -> AddrRange {
    bytes.aligned(page_size() as u64)
}

pub fn each_page(pages: AddrRange) -> impl Iterator<Item = Addr> {
    (0..pages.len).step_by(page_size()).map(move |offset| pages.addr + offset)
}

/// A write that waits. The thread is numbered as in its own pid namespace.
#[derive(Clone, Copy)]
pub struct Fault {
    pub thread: i32,
    pub addr: Addr,
}

pub struct Protection {
    space: SpaceId,
    userfault: Userfault,
    features: Features,
    instances: PageIndex,
    /// Those that are not all mapped, each with the first page that is not.
    holes: BTreeMap<InstanceId, (Rc<Instance>, Addr)>,
    /// Whole mappings: to register a part would split one, and `mremap` refuses a range that is split.
    registered: Vec<AddrRange>,
    /// Where the program has taken protection off, by discarding pages or unmapping them.
    undone: Vec<Undone>,
    /// Faults that were read and not answered. Their threads must be woken, to fault again.
    unanswered: Vec<Fault>,
}

#[derive(Clone, Copy)]
pub struct Undone {
    pub pages: AddrRange,
    pub is_unmapped: bool,
}

fn check_protectable(mapping: &Mapping, is_of_program: bool) -> Result<()> {
    let why = match mapping {
        _ if mapping.is_anonymous() => return Ok(()),
        Mapping { shared: true, .. } => "it lies in a file's shared mapping, which any process can write",
        Mapping { executable: false, .. } if is_of_program => return Ok(()),
        _ => "it lies in a mapped file",
    };
    Err(Error::new(why).with_hint("watch a part that fits the registers"))
}

impl Protection {
    pub fn open(space: SpaceId, features: Features, tasks: &mut Tasks) -> Result<Self> {
        let userfault = setup::open(space, features, tasks)?;
        let (instances, holes, registered, undone, unanswered) = Default::default();
        Ok(Self { space, userfault, features, instances, holes, registered, undone, unanswered })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.userfault.as_fd()
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty()
    }

    pub fn has(&self, instance: &Instance) -> bool {
        self.instances.has(instance)
    }

    pub fn instances_on(&self, pages: AddrRange) -> impl Iterator<Item = &Rc<Instance>> {
        self.instances.on(pages)
    }

    pub fn instances(&self) -> impl Iterator<Item = &Rc<Instance>> {
        self.instances.all()
    }

    pub fn protects(&self, addr: Addr) -> bool {
        self.instances_on(page_of(addr)).next().is_some()
    }

    /// Protects an instance's pages, or does so again. Tells whether all of them are mapped.
    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<bool> {
        let pages = pages_under(instance);
        self.instances.insert(instance);
        self.holes.remove(&instance.id);
        let is_registered = self.registered.iter().any(|mapping| mapping.hull(pages) == *mapping);
        let hole = match is_registered && self.protect_mapped(pages, tasks.space(self.space).memory()).is_ok()
        {
            true => None,
            false => self.register_and_protect(pages, tasks)?,
        };
        self.holes.extend(hole.map(|hole| (instance.id, (instance.clone(), hole))));
        self.wake_unanswered();
        Ok(hole.is_none())
    }

    fn mappings_on(&self, pages: AddrRange, tasks: &Tasks) -> Vec<Mapping> {
        let mut lists = tasks.threads_of(self.space).into_iter().filter_map(|tid| procfs::mappings(tid).ok());
        let all = lists.find(|all| !all.is_empty()).unwrap_or_default();
        all.into_iter().filter(|mapping| mapping.range.overlaps(pages)).collect()
    }

    /// Gives the first page that is not mapped.
    fn register_and_protect(&mut self, pages: AddrRange, tasks: &mut Tasks) -> Result<Option<Addr>> {
        let memory = tasks.space(self.space).memory().clone();
        // A read makes the stack grow down to a variable that nothing has touched yet.
        memory.read(pages.addr, &mut [0]);
        let mut mappings = self.mappings_on(pages, tasks);
        for mapping in &mappings {
            let file = tasks.space(self.space).mappings().holding(mapping.range.addr);
            check_protectable(mapping, file.is_some())?;
        }
        if mappings.iter().any(|mapping| !mapping.is_anonymous()) {
            for mapping in mappings.iter().filter(|mapping| !mapping.is_anonymous()) {
                let part = mapping.range.intersection(pages).unwrap_or_default();
                setup::replace_with_copy(self.space, mapping, part, tasks)?;
            }
            mappings = self.mappings_on(pages, tasks);
        }
        let (mut next, mut hole) = (pages.addr, None);
        for Mapping { range, .. } in mappings {
            let part = range.intersection(pages).unwrap_or_default();
            self.userfault
                .register(range.addr.get(), range.len)
                .and_then(|()| self.protect_mapped(part, &memory))
                .map_err(|errno| match errno {
                    Errno::EBUSY => Error::new("the program has a userfaultfd of its own on that memory"),
                    _ => Error::new(format!("the kernel will not protect that memory: {}", errno.desc())),
                })?;
            self.registered.retain(|known| !known.overlaps(range));
            self.registered.push(range);
            hole = hole.or((part.addr > next).then_some(next));
            next = part.end();
        }
        Ok(hole.or((next < pages.end()).then_some(next)))
    }

    fn protect_mapped(&mut self, pages: AddrRange, memory: &Memory) -> nix::Result<()> {
        if !self.features.protects_untouched_pages() {
            for page in each_page(pages) {
                memory.read(page, &mut [0]);
            }
        }
        self.set(pages, true)
    }

    pub fn remove(&mut self, instance: &Instance) {
        if !self.instances.remove(instance) {
            return;
        }
        self.holes.remove(&instance.id);
        let pages = pages_under(instance);
        let mut others: Vec<AddrRange> =
            self.instances.on(pages).filter_map(|it| pages_under(it).intersection(pages)).collect();
        others.sort_unstable();
        let mut next = pages.addr;
        for other in others.into_iter().chain([AddrRange { addr: pages.end(), len: 0 }]) {
            // A page that this fails for is let go at its next fault.
            let _ = self.set(AddrRange::between(next, other.addr), false);
            next = next.max(other.end());
        }
        self.wake_unanswered();
    }

    pub fn set(&mut self, pages: AddrRange, protected: bool) -> nix::Result<()> {
        const PATIENCE: Duration = Duration::from_secs(1);
        let start = Instant::now();
        loop {
            match (pages.len > 0).then(|| self.userfault.protect(pages.addr.get(), pages.len, protected)) {
                Some(Err(Errno::EAGAIN)) if start.elapsed() < PATIENCE => {
                    let faults = self.read_faults();
                    self.unanswered.extend(faults);
                    std::thread::yield_now();
                }
                result => return result.unwrap_or(Ok(())),
            }
        }
    }

    /// Protects those of `opened` that are still wanted. They are in order.
    pub fn close(&mut self, opened: impl Iterator<Item = Addr>) {
        let wanted: Vec<Addr> = opened.filter(|&page| self.protects(page)).collect();
        for run in wanted.chunk_by(|&a, &b| page_of(a).end() == b) {
            let pages = page_of(run[0]).hull(page_of(run[run.len() - 1]));
            if self.set(pages, true).is_err_and(|errno| errno != Errno::ESRCH) {
                self.undone.push(Undone { pages, is_unmapped: true });
            }
        }
        self.wake_unanswered();
    }

    pub fn read_faults(&mut self) -> Vec<Fault> {
        let mut faults = Vec::new();
        for message in self.userfault.read() {
            let (start, end, is_unmapped) = match message {
                Message::Fault { thread, addr } => {
                    faults.push(Fault { thread, addr: crate::arch::untagged(Addr::new(addr)) });
                    continue;
                }
                Message::Discarded { start, end } => (start, end, false),
                Message::Unmapped { start, end } => (start, end, true),
            };
            let pages = AddrRange::between(Addr::new(start), Addr::new(end));
            self.registered.retain(|known| !is_unmapped || !known.overlaps(pages));
            if self.instances_on(pages).next().is_some() {
                self.undone.push(Undone { pages, is_unmapped });
            }
        }
        faults
    }

    /// A fault that was read is not to be answered now.
    pub fn put_off(&mut self, fault: Fault) {
        self.unanswered.push(fault);
    }

    pub fn wake_unanswered(&mut self) {
        for page in self.unanswered.drain(..).map(|fault| page_of(fault.addr)) {
            // Only a range that is not one of a process's is refused.
            let _ = self.userfault.wake(page.addr.get(), page.len);
        }
    }

    pub fn is_undone(&self) -> bool {
        !self.undone.is_empty()
    }

    pub fn take_undone(&mut self) -> Vec<Undone> {
        std::mem::take(&mut self.undone)
    }

    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    /// Those that had a hole where something is mapped now.
    pub fn refilled(&self, memory: &Memory) -> Vec<Rc<Instance>> {
        let refilled = self.holes.values().filter(|(_, hole)| memory.read(*hole, &mut [0]));
        refilled.map(|(instance, _)| instance.clone()).collect()
    }
}
