//! Which pages of one address space are write-protected, for which instances, and what they should hold.
//!
//! `Protection` owns the userfaultfd and keeps the baseline in step with the set of protected pages. It does
//! not stop threads: whoever opens pages must first keep the other threads from writing them.

use super::baseline::{Baseline, BaselinePool};
use super::index::{PageIndex, pages_under};
use super::registry::Registry;
use super::{data_copy, setup};
use crate::model::{Addr, AddrRange, Error, Instance, InstanceId, Result, SpaceId};
use crate::sys::page_size;
use crate::sys::userfault::{Features, Userfault};
use crate::target::procfs::{self, Mapping};
use crate::target::{Memory, Tasks};
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

/// Every page that a process can have.
pub const ALL_PAGES: AddrRange = AddrRange { addr: Addr::NULL, len: 1 << 63 };

pub fn page_len() -> u64 {
    page_size() as u64
}

pub fn page_of(addr: Addr) -> AddrRange {
    pages_of(AddrRange { addr, len: 1 })
}

pub fn pages_of(bytes: AddrRange) -> AddrRange {
    bytes.aligned(page_len())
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
    /// The instances that are not all mapped, each with its first page that is not.
    holes: BTreeMap<InstanceId, (Rc<Instance>, Addr)>,
    registry: Registry,
    pub baseline: Baseline,
    /// Faults that were read and not answered. Their threads must be woken, to fault again.
    unanswered: Vec<Fault>,
}

/// Tells whether the mapping must be replaced with a copy before it can be protected.
fn needs_copy(mapping: &Mapping, is_of_program: bool) -> Result<bool> {
    let why = match mapping {
        _ if mapping.is_anonymous() || mapping.is_copy_of_data() => return Ok(false),
        Mapping { shared: true, .. } => "it lies in a file's shared mapping, which any process can write",
        Mapping { executable: false, .. } if is_of_program => return Ok(true),
        _ => "it lies in a mapped file",
    };
    Err(Error::new(why).with_hint("watch a part that fits the registers"))
}

pub fn own_userfault_refusal() -> Error {
    Error::new("the program has a userfaultfd of its own on that memory")
}

impl Protection {
    pub fn open(
        space: SpaceId,
        pool: Rc<BaselinePool>,
        features: Features,
        tasks: &mut Tasks,
    ) -> Result<Self> {
        let (userfault, baseline) = (setup::open(space, features, tasks)?, Baseline::new(pool));
        let (instances, holes, registry, unanswered) = Default::default();
        Ok(Self { space, userfault, features, instances, holes, registry, baseline, unanswered })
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

    /// The instances whose pages overlap `bytes`.
    pub fn instances_on(&self, bytes: AddrRange) -> impl Iterator<Item = &Rc<Instance>> {
        self.instances.on(bytes)
    }

    pub fn protects_any(&self, bytes: AddrRange) -> bool {
        self.instances_on(bytes).next().is_some()
    }

    /// Protects an instance's pages, or does so again. Tells whether all of them are mapped.
    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<bool> {
        let (pages, memory) = (pages_under(instance), tasks.space(self.space).memory().clone());
        self.instances.insert(instance);
        self.holes.remove(&instance.id);
        let hole = if self.registry.holds(pages) && self.protect_mapped(pages, &memory).is_ok() {
            None
        } else {
            self.register_and_protect(pages, tasks)?
        };
        for mapping in self.registry.overlapping(pages) {
            self.baseline.record(mapping.range.intersection(pages).unwrap_or_default(), mapping, &memory);
        }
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
        let (mut mappings, mut to_copy) = (self.mappings_on(pages, tasks), Vec::new());
        for mapping in &mappings {
            if needs_copy(mapping, tasks.space(self.space).mappings().holding(mapping.range.addr).is_some())?
            {
                to_copy.push(mapping.clone());
            }
        }
        if !to_copy.is_empty() {
            for mapping in to_copy {
                let part = mapping.range.intersection(pages).unwrap_or_default();
                data_copy::replace_with_copy(self.space, &mapping, part, self.features, tasks)?;
            }
            mappings = self.mappings_on(pages, tasks);
        }
        self.registry.remove(pages);
        let (mut next, mut hole) = (pages.addr, None);
        for mapping in mappings {
            let (range, part) = (mapping.range, mapping.range.intersection(pages).unwrap_or_default());
            let refusal = |errno: Errno| match errno {
                Errno::EBUSY => own_userfault_refusal(),
                _ => Error::new(format!("the kernel will not protect that memory: {}", errno.desc())),
            };
            self.userfault.register(range.addr.get(), range.len).map_err(refusal)?;
            self.registry.insert(mapping);
            self.protect_mapped(part, &memory).map_err(refusal)?;
            hole = hole.or((part.addr > next).then_some(next));
            next = part.end();
        }
        Ok(hole.or((next < pages.end()).then_some(next)))
    }

    /// Protects pages of a registered mapping, whether or not the program has touched them.
    pub fn protect_mapped(&self, pages: AddrRange, memory: &Memory) -> nix::Result<()> {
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
            let unwatched = AddrRange::between(next, other.addr);
            self.lift(unwatched);
            self.baseline.forget(unwatched);
            next = next.max(other.end());
        }
        self.wake_unanswered();
    }

    /// Takes the protection off `pages`, for as long as the caller wants.
    pub fn lift(&self, pages: AddrRange) {
        for mapping in self.registry.overlapping(pages) {
            // If this fails, the mapping has gone, and its protection with it.
            let _ = self.set(mapping.range.intersection(pages).unwrap_or_default(), false);
        }
    }

    pub fn set(&self, pages: AddrRange, protected: bool) -> nix::Result<()> {
        if pages.len == 0 {
            return Ok(());
        }
        self.userfault.protect(pages.addr.get(), pages.len, protected)
    }

    /// Protects those of `opened` that are still watched. They are in order.
    pub fn close(&mut self, opened: impl Iterator<Item = Addr>) {
        let wanted: Vec<Addr> = opened.filter(|&page| self.protects_any(page_of(page))).collect();
        for run in wanted.chunk_by(|&a, &b| page_of(a).end() == b) {
            // The self-check finds a page that this fails for.
            let _ = self.set(page_of(run[0]).hull(page_of(run[run.len() - 1])), true);
        }
        self.wake_unanswered();
    }

    /// The program has unmapped `pages`, or has mapped something else there.
    pub fn note_replaced(&mut self, pages: AddrRange) {
        self.registry.remove(pages);
        self.baseline.forget(pages);
    }

    /// The program has got new private anonymous memory, and has yet to touch it. If it lies beside a
    /// registered mapping it is registered too, so that the kernel joins the two as it would have.
    pub fn note_new_memory(&mut self, pages: AddrRange) {
        if self.registry.could_join(pages) && self.userfault.register(pages.addr.get(), pages.len).is_ok() {
            self.registry.insert(Mapping { range: pages, ..Mapping::default() });
        }
    }

    /// The registered mappings that overlap `range`.
    pub fn registered(&self, range: AddrRange) -> Vec<AddrRange> {
        self.registry.overlapping(range).map(|mapping| mapping.range).collect()
    }

    /// Hands back the registered mappings that overlap `range`. No instance may be left on them.
    pub fn unregister(&mut self, range: AddrRange) {
        for mapping in self.registered(range) {
            let _ = self.userfault.unregister(mapping.addr.get(), mapping.len);
            self.registry.remove(mapping);
        }
    }

    pub fn read_faults(&self) -> Vec<Fault> {
        let faults = self.userfault.read().into_iter();
        faults.map(|(thread, addr)| Fault { thread, addr: crate::arch::untagged(Addr::new(addr)) }).collect()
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

    /// The instances that had a hole where something is mapped now.
    pub fn refilled(&self, memory: &Memory) -> Vec<Rc<Instance>> {
        let refilled = self.holes.values().filter(|(_, hole)| memory.read(*hole, &mut [0]));
        refilled.map(|(instance, _)| instance.clone()).collect()
    }
}
