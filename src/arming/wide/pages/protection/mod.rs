//! Keeps track of which pages of one address space are write-protected, and for which instances.
//!
//! [`Protection`] makes the requests that protect and unprotect pages, and keeps the baseline in step with
//! the set of protected pages. It does not stop threads: whoever unprotects a page must first keep the other
//! threads from writing it.

mod baseline;
mod index;

pub use baseline::{BaselinePool, Differences};

use super::geometry::{each_page, outside, page_of, pages_under};
use super::interface::{PageFault, WriteProtection};
use crate::model::{Addr, AddrRange, Error, Instance, InstanceId, Result, SpaceId};
use crate::target::{Mapping, MappingSet, Memory, Tasks};
use baseline::Baseline;
use index::PageIndex;
use nix::errno::Errno;

use std::collections::BTreeMap;
use std::rc::Rc;

/// Dropping this takes all the protection off.
pub struct Protection {
    pub space: SpaceId,
    pub system: Rc<dyn WriteProtection>,
    instances: PageIndex,
    /// The instances whose pages are not all mapped, each with its first unmapped page.
    holes: BTreeMap<InstanceId, (Rc<Instance>, Addr)>,
    /// The mappings that are registered with tripline's userfaultfd. Registering is a flag on a mapping, and
    /// the kernel merges two neighbouring mappings only if their flags are equal. A program's `mremap` fails
    /// on a range that is not one mapping, so registering must neither split a mapping nor keep two from
    /// being merged.
    registry: MappingSet,
    pub baseline: Baseline,
    /// The addresses of faults that were read and not answered. Their writers must be woken, to fault again.
    unanswered: Vec<Addr>,
}

/// Whether the mapping must be replaced with a copy before it can be protected. Fails if it cannot be
/// protected at all. `is_of_program` says that it belongs to the executable or to a library.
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

impl Drop for Protection {
    fn drop(&mut self) {
        self.system.close(self.space);
    }
}

impl Protection {
    /// `system` must have opened `space`.
    pub fn new(space: SpaceId, system: Rc<dyn WriteProtection>, pool: Rc<BaselinePool>) -> Self {
        let (instances, holes, registry, unanswered) = Default::default();
        Self { space, system, instances, holes, registry, baseline: Baseline::new(pool), unanswered }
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

    /// Protects an instance's pages, or does so again. Returns whether all of them are mapped.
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

    /// The mappings that overlap `pages`, as the kernel lists them now.
    pub fn mappings_on(&self, pages: AddrRange, tasks: &Tasks) -> Vec<Mapping> {
        let all = tasks.threads_of(self.space).into_iter().find_map(|tid| tasks.inferior_ref().mappings(tid));
        all.into_iter().flatten().filter(|mapping| mapping.range.overlaps(pages)).collect()
    }

    /// Protects the mapped ones among `pages`, and returns the first page that is not mapped.
    ///
    /// Whole mappings are registered, though only the watched pages are protected. Registering a part would
    /// split the mapping, and then the program's own `mremap` of it would fail.
    fn register_and_protect(&mut self, pages: AddrRange, tasks: &mut Tasks) -> Result<Option<Addr>> {
        let memory = tasks.space(self.space).memory().clone();
        // A read makes the stack grow down to a variable that nothing has touched yet.
        memory.read(pages.addr, &mut [0]);
        let (mut mappings, mut to_copy) = (self.mappings_on(pages, tasks), Vec::new());
        for mapping in &mappings {
            let is_of_program = tasks.space(self.space).mappings().holding(mapping.range.addr).is_some();
            if needs_copy(mapping, is_of_program)? {
                to_copy.push(mapping.clone());
            }
        }
        if !to_copy.is_empty() {
            for mapping in to_copy {
                let part = mapping.range.intersection(pages).unwrap_or_default();
                self.system.replace_with_copy(self.space, &mapping, part, tasks)?;
            }
            mappings = self.mappings_on(pages, tasks);
        }
        // What is mapped stays in the registry, so that it can be unprotected if a request below fails.
        let mut unmapped = vec![pages];
        for mapping in &mappings {
            unmapped = unmapped.into_iter().flat_map(|part| outside(part, mapping.range)).collect();
        }
        unmapped.into_iter().for_each(|hole| self.registry.remove(hole));
        // The end of the pages that are mapped without a break from the first on.
        let mut mapped_end = pages.addr;
        for mapping in mappings {
            let (range, part) = (mapping.range, mapping.range.intersection(pages).unwrap_or_default());
            let refusal = |errno: Errno| match errno {
                Errno::EBUSY => own_userfault_refusal(),
                _ => Error::new(format!("the kernel will not protect that memory: {}", errno.desc())),
            };
            self.system.register(self.space, range).map_err(refusal)?;
            self.registry.insert(&mapping);
            self.protect_mapped(part, &memory).map_err(refusal)?;
            if part.addr <= mapped_end {
                mapped_end = part.end();
            }
        }
        Ok(if mapped_end < pages.end() { Some(mapped_end) } else { None })
    }

    /// Protects pages of a registered mapping, whether or not the program has touched them.
    pub fn protect_mapped(&self, pages: AddrRange, memory: &Memory) -> nix::Result<()> {
        if !self.system.protects_untouched_pages(self.space) {
            for page in each_page(pages) {
                memory.read(page, &mut [0]);
            }
        }
        self.set(pages, true)
    }

    /// Forgets an instance, and unprotects those of its pages that no other instance is on.
    pub fn remove(&mut self, instance: &Instance) {
        if !self.instances.remove(instance) {
            return;
        }
        self.holes.remove(&instance.id);
        let pages = pages_under(instance);
        let mut others: Vec<AddrRange> =
            self.instances.on(pages).filter_map(|other| pages_under(other).intersection(pages)).collect();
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

    /// Unprotects the registered ones among `pages`, until the caller protects them again.
    pub fn lift(&self, pages: AddrRange) {
        for mapping in self.registry.overlapping(pages) {
            // If this fails, the mapping has gone, and its protection with it.
            let _ = self.set(mapping.range.intersection(pages).unwrap_or_default(), false);
        }
    }

    /// Turns the protection of `pages` on or off. They must all be registered.
    pub fn set(&self, pages: AddrRange, protected: bool) -> nix::Result<()> {
        if pages.len == 0 {
            return Ok(());
        }
        self.system.set_protected(self.space, pages, protected)
    }

    /// Protects again those of the `opened` pages that are still watched. They must be in address order.
    pub fn close(&mut self, opened: impl Iterator<Item = Addr>) {
        let wanted: Vec<Addr> = opened.filter(|&page| self.protects_any(page_of(page))).collect();
        for run in wanted.chunk_by(|&a, &b| page_of(a).end() == b) {
            // If this fails for a page, the audit finds that.
            let _ = self.set(page_of(run[0]).hull(page_of(run[run.len() - 1])), true);
        }
        self.wake_unanswered();
    }

    /// Says that the program has unmapped `pages`, or has mapped something else there.
    pub fn note_replaced(&mut self, pages: AddrRange) {
        self.registry.remove(pages);
        self.baseline.forget(pages);
    }

    /// Says that the program has got new private anonymous memory, and has not touched it yet. If it lies
    /// beside a registered mapping it is registered too, so that the kernel merges the two as it would have.
    pub fn note_new_memory(&mut self, pages: AddrRange) {
        if self.registry.could_join(pages) && self.system.register(self.space, pages).is_ok() {
            self.registry.insert(&Mapping { range: pages, ..Mapping::default() });
        }
    }

    /// The registered mappings that overlap `range`.
    pub fn registered(&self, range: AddrRange) -> Vec<AddrRange> {
        self.registry.overlapping(range).map(|mapping| mapping.range).collect()
    }

    /// Unregisters the mappings that overlap `range`. No instance may be left on them.
    pub fn unregister(&mut self, range: AddrRange) {
        for mapping in self.registered(range) {
            self.system.unregister(self.space, mapping);
            self.registry.remove(mapping);
        }
    }

    pub fn read_faults(&self) -> Vec<PageFault> {
        self.system.read_faults(self.space)
    }

    /// Leaves a fault at `addr` unanswered. Its writer is woken when pages are next protected or removed.
    pub fn put_off(&mut self, addr: Addr) {
        self.unanswered.push(addr);
    }

    fn wake_unanswered(&mut self) {
        for addr in self.unanswered.drain(..) {
            self.system.wake(self.space, page_of(addr));
        }
    }

    /// The instances whose first unmapped page is mapped now.
    pub fn refilled(&self, memory: &Memory) -> Vec<Rc<Instance>> {
        let refilled = self.holes.values().filter(|(_, hole)| memory.read(*hole, &mut [0]));
        refilled.map(|(instance, _)| instance.clone()).collect()
    }
}
