//! Decides who has made each change to pages that were open to several writers at once.
//!
//! While a page is open, only one thread runs the program's code. But a thread that is inside a syscall can
//! write the page too, and does not fault. The syscall's footprint says where it may write, so the changes
//! there are that syscall's. The rest go to the writers that faulted. The caller supplies each page's bytes
//! before and after.

use crate::arming::wide::pages::geometry::{outside, page_of};
use crate::arming::wide::pages::protection::Protection;
use crate::arming::wide::pages::write::{PageWrite, Writer};
use crate::model::{Addr, AddrRange, Patch, SpaceId, Tid};
use crate::target::{Footprint, ThreadControl};
use std::collections::BTreeMap;
use std::rc::Rc;

pub struct Attribution {
    space: SpaceId,
    time_ns: u64,
    /// One entry for each writer. The other methods name a writer by its index here.
    pub writes: Vec<PageWrite>,
    /// The syscalls under way whose outputs lie on protected pages.
    syscalls: Vec<(Tid, Rc<Footprint>)>,
}

impl Attribution {
    pub fn new(space: SpaceId, time_ns: u64) -> Self {
        Self { space, time_ns, writes: Vec::new(), syscalls: Vec::new() }
    }

    /// Notes a syscall that may write an open page without a fault.
    pub fn add_syscall(&mut self, tid: Tid, syscall: &Rc<Footprint>) {
        self.syscalls.push((tid, syscall.clone()));
    }

    /// All the bytes that the noted syscalls may write.
    pub fn syscall_buffers(&self) -> impl Iterator<Item = AddrRange> {
        self.syscalls.iter().flat_map(|(_, syscall)| syscall.reach())
    }

    /// Adds a writer, and returns its index.
    pub fn add_writer(&mut self, tid: Option<Tid>, writer: Writer) -> usize {
        self.writes.push(PageWrite::new(self.space, tid, writer, self.time_ns));
        self.writes.len() - 1
    }

    /// The index of the thread's write, which is added as the kernel's if it has none yet.
    pub fn kernel_writer(&mut self, tid: Option<Tid>, syscall: Option<&Rc<Footprint>>) -> usize {
        let known = self.writes.iter().position(|write| write.tid == tid);
        known.unwrap_or_else(|| self.add_writer(tid, Writer::Kernel(syscall.cloned())))
    }

    /// For each page, the faults on it in address order, each with the index of its writer.
    pub fn faults_by_page(&self) -> BTreeMap<Addr, Vec<(Addr, usize)>> {
        let mut by_page = BTreeMap::<Addr, Vec<(Addr, usize)>>::new();
        for (index, write) in self.writes.iter().enumerate() {
            for &addr in &write.faults {
                by_page.entry(page_of(addr).addr).or_default().push((addr, index));
            }
        }
        by_page.values_mut().for_each(|faults| faults.sort_unstable());
        by_page
    }

    /// Gives one page's changes to those who made them. `starts` has the address at which each writer began
    /// on the page, in order, with the writer's index.
    pub fn share_out(&mut self, mut patch: Patch, starts: &[(Addr, usize)], threads: &dyn ThreadControl) {
        let page = patch.range();
        let reach_of_store =
            |&(fault, writer): &(Addr, usize)| Some((writer, self.writes[writer].store_reach(fault)?));
        let store = starts.iter().find_map(reach_of_store);
        let has_faulted = |tid| starts.iter().any(|&(_, writer)| self.writes[writer].tid == Some(tid));
        let mut syscalls = self.syscalls.clone();
        syscalls.retain(|(_, syscall)| syscall.reach().any(|buffer| buffer.overlaps(page)));
        // A heuristic for two syscalls with the same buffer: the writer is the one that faulted, or else the
        // one that is awake. It can be wrong if both have run.
        if syscalls.len() > 1 {
            syscalls.sort_by_cached_key(|&(tid, _)| (!has_faulted(tid), threads.activity(tid).is_asleep()));
        }
        for (tid, syscall) in syscalls {
            let writer = self.kernel_writer(Some(tid), Some(&syscall));
            for buffer in syscall.reach().filter_map(|buffer| buffer.intersection(page)) {
                let shared = store.and_then(|(index, reach)| Some((index, reach.intersection(buffer)?)));
                let Some((store_index, contested)) = shared else {
                    self.writes[writer].add_patch(patch.take(buffer));
                    continue;
                };
                outside(buffer, contested).for_each(|part| self.writes[writer].add_patch(patch.take(part)));
                // If the syscall has run too, nothing tells which of the two wrote those bytes last.
                if !threads.activity(tid).is_asleep() {
                    self.writes[writer].uncertain.push(contested);
                    self.writes[store_index].uncertain.push(contested);
                }
            }
        }
        // Each of the other writers has the bytes from its own fault on.
        let mut others = starts.to_vec();
        others.retain(|&(_, writer)| !self.writes[writer].has_known_outputs());
        for &(from, writer) in others.iter().skip(1).rev() {
            if self.writes[writer].tid.is_some() {
                self.writes[writer].add_patch(patch.take(AddrRange::between(from, page.end())));
            }
        }
        match others.first().or(starts.first()) {
            Some(&(_, first)) => self.writes[first].add_patch(patch),
            None if patch.old == patch.new => {}
            None => {
                let nobody = self.kernel_writer(None, None);
                self.writes[nobody].add_patch(patch);
            }
        }
    }

    /// Returns what each writer did, with the instances on its pages.
    pub fn finish(mut self, protection: &Protection) -> Vec<PageWrite> {
        self.writes.iter_mut().for_each(|write| write.find_instances(protection));
        self.writes
    }
}
