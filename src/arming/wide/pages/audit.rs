//! The audit of the `pages` backend, which checks that each page is still protected, and that it holds the
//! bytes that the reported writes account for.
//!
//! The audit rests on no list of the ways in which a write can get past the protection. Whatever it finds is
//! reported as a gap, and as a change where watched bytes differ. It runs a little at each tick, on every
//! page that is opened, and on all the pages of an instance or a process that ends.

use super::geometry::{ALL_PAGES, outside, page_of, pages_of};
use super::news::News;
use super::protection::Differences;
use super::space::PagedSpace;
use super::write::{PageWrite, Writer};
use crate::model::{Addr, AddrRange, Remark};
use crate::target::{Footprint, SyscallEffect, Tasks};
use std::rc::Rc;

const LOST_PROTECTION: &str = "The kernel took the protection off some pages, as it does when it reclaims \
                               them after MADV_FREE, so their writes were only found by comparing";
const UNSEEN_WRITE: &str = "Pages changed with no write that tripline could see, as when a device, an \
                            io_uring or another process writes them";

impl PagedSpace {
    /// Checks the protection and the bytes of `pages`, and protects again what has lost its protection.
    pub fn audit(&mut self, pages: AddrRange, tasks: &Tasks) -> Vec<News> {
        if tasks.find_space(self.id).is_none() {
            return Vec::new();
        }
        let mut news = Vec::new();
        // A syscall that sleeps with its pages unprotected needs them to stay so.
        if self.sleeping_alone.is_empty() {
            for page in self.unprotected_pages(pages, tasks) {
                let _ = self.protection.protect_mapped(page, tasks.space(self.id).memory());
                let exposed = self.protection.instances_on(page);
                news.extend(exposed.map(|instance| News::Missed(instance.clone(), LOST_PROTECTION)));
            }
        }
        news.extend(self.compare(pages, tasks));
        news
    }

    /// The pages among `pages` that should be protected, and that the kernel says are not.
    fn unprotected_pages(&self, pages: AddrRange, tasks: &Tasks) -> Vec<AddrRange> {
        let Some(tid) = tasks.oldest_thread(self.id).or_else(|| tasks.threads_of(self.id).pop()) else {
            return Vec::new();
        };
        let runs: Vec<AddrRange> = self.protection.baseline.runs(pages).collect();
        let lost = self.protection.system.unprotected_pages(tid, &runs).into_iter();
        // A guard page is not protected, and cannot be written either.
        lost.filter(|&page| tasks.space(self.id).memory().read(page, &mut [0])).map(page_of).collect()
    }

    /// Compares the pages of `bytes` with their baseline.
    pub(super) fn compare(&mut self, bytes: AddrRange, tasks: &Tasks) -> Vec<News> {
        let mut differences = Differences::default();
        self.protection.baseline.compare(pages_of(bytes), tasks.space(self.id).memory(), &mut differences);
        self.report_unaccounted(differences, tasks)
    }

    /// Turns what a comparison has found into changes and gaps.
    pub(super) fn report_unaccounted(&self, differences: Differences, tasks: &Tasks) -> Vec<News> {
        let Differences { mut patches, mut altered } = differences;
        if patches.is_empty() && altered.is_empty() {
            return Vec::new();
        }
        // What a device writes for a direct read that is under way is that syscall's hit.
        for pinned in self.pending.values().flat_map(PageWrite::may_have_pinned) {
            patches.iter_mut().for_each(|patch| drop(patch.take(pinned)));
            altered = altered.into_iter().flat_map(|pages| outside(pages, pages_of(pinned))).collect();
        }
        let mut write = PageWrite::new(self.id, None, Writer::Kernel(None), tasks.now());
        patches.sort_by_key(|patch| patch.addr);
        (write.patches, write.altered) = (patches, altered);
        write.find_instances(&self.protection);
        let changes: Vec<AddrRange> = write.changed_runs().chain(write.altered.iter().copied()).collect();
        News::unattributed(write, &changes, UNSEEN_WRITE)
    }

    /// Audits the next `count` pages from `start` on. Returns the address to go on from with the findings, or
    /// `None` if there is nothing more to audit now.
    pub fn audit_some(&mut self, start: Addr, count: usize, tasks: &Tasks) -> Option<(Addr, Vec<News>)> {
        // The writes of a syscall that sleeps with its pages unprotected are attributed at its end.
        if !self.sleeping_alone.is_empty() {
            return None;
        }
        let pages = self.protection.baseline.next_pages(start, count)?;
        Some((pages.end(), self.audit(pages, tasks)))
    }

    /// Audits all the pages a last time, before the process ends or is detached from.
    pub fn audit_finally(&mut self, tasks: &Tasks) -> Vec<News> {
        let mut news = self.audit(ALL_PAGES, tasks);
        let tid = if self.protection.is_empty() { None } else { tasks.threads_of(self.id).pop() };
        if let Some(holder) = tid.and_then(|tid| self.protection.system.pin_holder(tid)) {
            news.push(News::Remark(Remark::BlindSpot(format!(
                "The process has {}, which can write pinned pages past their protection. Such a write is seen \
                 only if it changes watched bytes.",
                holder.escape_debug()
            ))));
        }
        news
    }

    /// Protects memory that has appeared in a hole of an instance without a syscall, as a stack does.
    pub fn fill_holes(&mut self, tasks: &mut Tasks) -> Vec<News> {
        let Some(space) = tasks.find_space(self.id) else { return Vec::new() };
        let refilled = self.protection.refilled(space.memory());
        // The exit stop of a syscall that maps memory comes in time to protect what it has mapped.
        let is_remapping =
            |(_, syscall): (_, Rc<Footprint>)| matches!(syscall.effect, SyscallEffect::Remaps(_));
        if refilled.is_empty() || self.syscalls_in_flight(tasks).into_iter().any(is_remapping) {
            return Vec::new();
        }
        let protect = |instance| match self.protection.add(&instance, tasks) {
            Err(why) => News::Unsafe(instance, why),
            Ok(_) => News::Late(instance),
        };
        refilled.into_iter().map(protect).collect()
    }
}
