//! The self-check of the `pages` backend: that each page is still protected, and that it holds the bytes that
//! the hits account for.
//!
//! The check rests on no list of the ways in which a write can get past the protection. Whatever it finds is
//! reported as a gap, and as a change where watched bytes differ. It runs a little at each tick, on every page
//! that is opened, and on all the pages of an instance or a process that ends.

use super::News;
use super::attribution::outside;
use super::baseline::Differences;
use super::protection::{ALL_PAGES, each_page, page_of, pages_of};
use super::space::PagedSpace;
use super::write::{PageWrite, Writer};
use crate::model::{Addr, AddrRange, Instance, Remark};
use crate::sys::syscalls::Effect;
use crate::target::Tasks;
use crate::target::procfs::{self, Pagemap};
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
        // A call that sleeps with its pages unprotected needs them to stay so.
        if self.sleeping_alone.is_empty() {
            for page in self.unprotected_pages(pages, tasks) {
                let _ = self.protection.protect_mapped(page, tasks.space(self.id).memory());
                news.extend(
                    self.protection.instances_on(page).map(|it| News::Missed(it.clone(), LOST_PROTECTION)),
                );
            }
        }
        news.extend(self.compare(pages, tasks));
        news
    }

    /// Those among `pages` that should be protected, and that the kernel says are not.
    fn unprotected_pages(&self, pages: AddrRange, tasks: &Tasks) -> Vec<AddrRange> {
        let Some(pagemap) = tasks
            .oldest_thread(self.id)
            .or_else(|| tasks.threads_of(self.id).pop())
            .and_then(|tid| Pagemap::open(tid).ok())
        else {
            return Vec::new();
        };
        let (memory, mut found) = (tasks.space(self.id).memory(), Vec::new());
        for run in self.protection.baseline.runs(pages) {
            // The file is empty once the process has ended.
            let protected = pagemap.write_protected(run).unwrap_or_default();
            let lost = each_page(run).zip(protected).filter(|(_, is_protected)| !is_protected);
            // A guard page is not protected, and cannot be written either.
            found.extend(lost.map(|(page, _)| page).filter(|&page| memory.read(page, &mut [0])).map(page_of));
        }
        found
    }

    /// Compares the pages of `bytes` with their baseline.
    pub(super) fn compare(&mut self, bytes: AddrRange, tasks: &Tasks) -> Vec<News> {
        let mut differences = Differences::default();
        self.protection.baseline.compare(pages_of(bytes), tasks.space(self.id).memory(), &mut differences);
        self.report_unaccounted(differences)
    }

    /// Turns what a comparison has found into changes and gaps.
    pub(super) fn report_unaccounted(
        &self,
        Differences { mut patches, mut altered }: Differences,
    ) -> Vec<News> {
        if patches.is_empty() && altered.is_empty() {
            return Vec::new();
        }
        // What a device writes for a direct read that is under way is that call's hit.
        for pinned in self.pending.values().flat_map(PageWrite::may_have_pinned) {
            patches.iter_mut().for_each(|patch| drop(patch.take(pinned)));
            altered = altered.into_iter().flat_map(|pages| outside(pages, pages_of(pinned))).collect();
        }
        let mut write = PageWrite::new(self.id, None, Writer::Kernel(None), crate::sys::monotonic_ns());
        patches.sort_by_key(|patch| patch.addr);
        (write.patches, write.altered) = (patches, altered);
        write.find_instances(&self.protection);
        let is_affected = |instance: &&Rc<Instance>| {
            write.changed_runs().chain(write.altered.iter().copied()).any(|bytes| instance.watches_any(bytes))
        };
        let gaps =
            write.instances.iter().filter(is_affected).map(|it| News::Missed(it.clone(), UNSEEN_WRITE));
        let gaps: Vec<News> = gaps.collect();
        gaps.into_iter().chain([News::Write(write.into())]).collect()
    }

    /// Audits the next `count` pages from `start` on, and gives the address to go on from, if there were any.
    pub fn audit_some(&mut self, start: Addr, count: usize, tasks: &Tasks) -> Option<(Addr, Vec<News>)> {
        // The writes of a call that sleeps with its pages unprotected are attributed at its end.
        if !self.sleeping_alone.is_empty() {
            return None;
        }
        let pages = self.protection.baseline.next_pages(start, count)?;
        Some((pages.end(), self.audit(pages, tasks)))
    }

    /// The last check, before the process ends or is let go.
    pub fn audit_finally(&mut self, tasks: &Tasks) -> Vec<News> {
        let mut news = self.audit(ALL_PAGES, tasks);
        let tid = if self.protection.is_empty() { None } else { tasks.threads_of(self.id).pop() };
        if let Some(holder) = tid.and_then(procfs::may_have_pinned_pages) {
            news.push(News::Remark(Remark::BlindSpot(format!(
                "The process has {}, which can write pinned pages past their protection. Such a write is seen \
                 only if it changes watched bytes.",
                holder.escape_debug()
            ))));
        }
        news
    }

    /// Protects memory that has appeared in a hole of an instance without a system call, as a stack does.
    pub fn fill_holes(&mut self, tasks: &mut Tasks) -> Vec<News> {
        let Some(space) = tasks.find_space(self.id) else { return Vec::new() };
        let refilled = self.protection.refilled(space.memory());
        // The exit stop of a call that maps memory is in time for what that call has mapped.
        if refilled.is_empty()
            || self.calls_in_flight(tasks).iter().any(|(_, it)| matches!(it.effect, Effect::Remaps(_)))
        {
            return Vec::new();
        }
        let protect = |instance| match self.protection.add(&instance, tasks) {
            Err(why) => News::Unsafe(instance, why),
            Ok(_) => News::Late(instance),
        };
        refilled.into_iter().map(protect).collect()
    }
}
