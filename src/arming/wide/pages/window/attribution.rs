//! Decides who made each change to pages that were open to several writers at once.
//!
//! While a page is open, only one thread runs the program's code. But a thread that is inside a system call
//! can write the page too, and it does not fault. The table of system calls says where each such call may
//! write, so the changes there are that call's. The rest go to the writers that faulted.

use super::protection::{Protection, page_of};
use super::write::{PageWrite, Writer};
use crate::model::{Addr, AddrRange, Patch, SpaceId, Tid};
use crate::target::{Syscall, procfs};
use std::collections::BTreeMap;
use std::rc::Rc;

pub struct Attribution {
    space: SpaceId,
    time_ns: u64,
    pub writes: Vec<PageWrite>,
    /// The system calls under way whose outputs lie on protected pages.
    calls: Vec<(Tid, Rc<Syscall>)>,
}

/// The parts of `whole` before and after `hole`.
pub fn outside(whole: AddrRange, hole: AddrRange) -> impl Iterator<Item = AddrRange> {
    let sides = [AddrRange::between(whole.addr, hole.addr), AddrRange::between(hole.end(), whole.end())];
    sides.into_iter().filter_map(move |side| side.intersection(whole))
}

impl Attribution {
    pub fn new(space: SpaceId) -> Self {
        Self { space, time_ns: crate::sys::monotonic_ns(), writes: Vec::new(), calls: Vec::new() }
    }

    /// Notes a system call that may write an open page without a fault.
    pub fn add_call(&mut self, tid: Tid, call: &Rc<Syscall>) {
        self.calls.push((tid, call.clone()));
    }

    pub fn calls_reach(&self) -> impl Iterator<Item = AddrRange> {
        self.calls.iter().flat_map(|(_, call)| call.reach())
    }

    /// Gives the index of the new writer in `writes`.
    pub fn add_writer(&mut self, tid: Option<Tid>, writer: Writer) -> usize {
        self.writes.push(PageWrite::new(self.space, tid, writer, self.time_ns));
        self.writes.len() - 1
    }

    /// The index of the thread's write, which is added as the kernel's if it has none yet.
    pub fn kernel_writer(&mut self, tid: Option<Tid>, call: Option<&Rc<Syscall>>) -> usize {
        let known = self.writes.iter().position(|write| write.tid == tid);
        known.unwrap_or_else(|| self.add_writer(tid, Writer::Kernel(call.cloned())))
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

    /// Gives one page's changes to those who made them. `starts` says where each writer began on the page.
    pub fn share_out(&mut self, mut patch: Patch, starts: &[(Addr, usize)]) {
        let page = patch.range();
        let reach_of_store =
            |&(fault, writer): &(Addr, usize)| Some((writer, self.writes[writer].store_reach(fault)?));
        let store = starts.iter().find_map(reach_of_store);
        let has_faulted = |tid| starts.iter().any(|&(_, writer)| self.writes[writer].tid == Some(tid));
        let mut calls = self.calls.clone();
        calls.retain(|(_, call)| call.reach().any(|buffer| buffer.overlaps(page)));
        // Of two calls with the same buffer, one that sleeps is the less likely to have written it.
        if calls.len() > 1 {
            calls.sort_by_cached_key(|&(tid, _)| (!has_faulted(tid), procfs::is_asleep(tid)));
        }
        for (tid, call) in calls {
            let writer = self.kernel_writer(Some(tid), Some(&call));
            for buffer in call.reach().filter_map(|buffer| buffer.intersection(page)) {
                let shared = store.and_then(|(index, reach)| Some((index, reach.intersection(buffer)?)));
                let Some((store_index, contested)) = shared else {
                    self.writes[writer].add_patch(patch.take(buffer));
                    continue;
                };
                outside(buffer, contested).for_each(|part| self.writes[writer].add_patch(patch.take(part)));
                // If the call has run too, nothing tells which of the two wrote those bytes last.
                if !procfs::is_asleep(tid) {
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

    /// Gives what each writer did, with the instances on its pages.
    pub fn finish(mut self, protection: &Protection) -> Vec<PageWrite> {
        self.writes.iter_mut().for_each(|write| write.find_instances(protection));
        self.writes
    }
}
