//! The `pages` backend in one address space: adds and removes instances, serves faults, and follows each
//! write to its thread's stop.
//!
//! The other jobs of [`PagedSpace`] have files of their own: `precautions::exclusive` runs the syscalls that
//! need a precaution, and `audit` checks that the protection has held.

use super::geometry::{ALL_PAGES, page_of, pages_under};
use super::interface::WriteProtection;
use super::news::News;
use super::precautions::{Alone, Situation, SyscallLog, ThreadRecords, thread_record_refusal};
use super::protection::{BaselinePool, Protection};
use super::window::{Classify, Impasse, Window, WindowHistory};
use super::write::{PageWrite, Writer};
use crate::model::{AddrRange, Error, Instance, Result, SpaceId, Tid};
use crate::target::{Footprint, SyscallEffect, SyscallEvent, SyscallReason, Tasks};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// How long threads go on stopping at their syscalls after the last page was unprotected. A local's pages
/// are protected again at its function's next call, and starting to follow interrupts every thread.
const FOLLOWING_GRACE_NS: u64 = 200_000_000;

pub struct PagedSpace {
    pub(super) id: SpaceId,
    pub(super) protection: Protection,
    pub(super) syscalls: SyscallLog,
    history: WindowHistory,
    records: ThreadRecords,
    /// The writes whose threads have yet to stop.
    pub(super) pending: FxHashMap<Tid, PageWrite>,
    /// The syscalls that were to run alone and have fallen asleep. Their pages stay unprotected until they
    /// end.
    pub(super) sleeping_alone: FxHashMap<Tid, Alone>,
    /// The time since which no page has been protected.
    empty_since: Option<u64>,
}

impl PagedSpace {
    /// Sets a space up for protection. This may leave every thread held, with its stop queued.
    pub fn open(
        id: SpaceId,
        system: Rc<dyn WriteProtection>,
        pool: Rc<BaselinePool>,
        tasks: &mut Tasks,
    ) -> Result<Self> {
        system.open(id, tasks)?;
        let mut records = ThreadRecords::default();
        for tid in tasks.threads_of(id) {
            records.learn(tid, tasks.threads_ref(), &*system);
        }
        let (protection, empty_since) = (Protection::new(id, system, pool), Some(tasks.now()));
        let (syscalls, history, pending, sleeping_alone) = Default::default();
        Ok(Self { id, protection, syscalls, history, records, pending, sleeping_alone, empty_since })
    }

    /// Whether a store of the program has run, and has not been reported yet.
    pub fn awaits_stop(&self) -> bool {
        self.pending.values().any(|write| matches!(write.writer, Writer::Program { .. }))
    }

    pub(super) fn situation<'a>(&'a self, tasks: &'a Tasks) -> Situation<'a> {
        Situation { protection: &self.protection, syscalls: &self.syscalls, tasks }
    }

    /// The syscalls that the threads are inside now.
    pub(super) fn syscalls_in_flight(&self, tasks: &Tasks) -> Vec<(Tid, Rc<Footprint>)> {
        let threads = tasks.threads_of(self.id).into_iter();
        threads.filter_map(|tid| Some((tid, self.syscalls.in_flight(tid, tasks)?.clone()))).collect()
    }

    /// Protects an instance's pages, unless something that is known already rules that out.
    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<()> {
        let pages = pages_under(instance);
        let is_thread_local =
            instance.owner().is_some() && instance.frame().is_none() && instance.pointers.is_empty();
        if is_thread_local || self.records.overlaps(pages) {
            return Err(thread_record_refusal());
        }
        self.syscalls.follow(self.id, tasks);
        // No precaution was taken for a syscall that began before these pages were protected.
        for (tid, syscall) in self.syscalls_in_flight(tasks) {
            let precaution = self.situation(tasks).for_syscall(tid, &syscall);
            if let Some(why) = precaution.and_then(|precaution| precaution.refusal_for(pages, tid, &syscall))
            {
                return Err(why);
            }
        }
        self.empty_since = None;
        self.protection.add(instance, tasks).map(drop).inspect_err(|_| self.unprotect(instance, tasks))
    }

    /// Checks the instance's pages a last time, and takes their protection off.
    pub fn remove(&mut self, instance: &Instance, tasks: &Tasks) -> Vec<News> {
        if !self.protection.has(instance) {
            return Vec::new();
        }
        let news = self.audit(pages_under(instance), tasks);
        self.unprotect(instance, tasks);
        news
    }

    pub(super) fn unprotect(&mut self, instance: &Instance, tasks: &Tasks) {
        self.protection.remove(instance);
        // A syscall that has not written yet may now do so without a fault, and its patches would be stale.
        for write in self.pending.values_mut().filter(|write| !write.has_left_trace()) {
            write.instances.retain(|known| **known != *instance);
        }
        if self.protection.is_empty() {
            // The fences give their debug registers back.
            for tid in tasks.threads_of(self.id) {
                self.protection.system.forget_thread(self.id, tid);
            }
            self.empty_since = Some(tasks.now());
        }
    }

    /// Reports that the instances on `pages` cannot stay protected.
    pub(super) fn give_up(&self, pages: AddrRange, why: &Error) -> Vec<News> {
        self.protection
            .instances_on(pages)
            .map(|instance| News::Unsafe(instance.clone(), why.clone()))
            .collect()
    }

    pub fn serve(&mut self, tasks: &mut Tasks, classify: Classify) -> Vec<News> {
        // A fault can come in just before its page's last instance is removed.
        if self.protection.is_empty() {
            for fault in self.protection.read_faults() {
                let _ = self.protection.set(page_of(fault.addr), false);
            }
            return Vec::new();
        }
        self.in_window(tasks, |window| window.serve(classify))
    }

    /// Opens a window, does `work` in it, and closes it. The writes in it wait in `pending` for their
    /// threads' stops.
    pub(super) fn in_window(
        &mut self,
        tasks: &mut Tasks,
        work: impl FnOnce(&mut Window) -> Result<(), Impasse>,
    ) -> Vec<News> {
        if tasks.find_space(self.id).is_none() {
            return Vec::new();
        }
        let mut window = Window::new(tasks, &mut self.protection, &self.syscalls, &mut self.history);
        let impasse = work(&mut window).err();
        let outcome = window.close();
        let mut news = self.report_unaccounted(outcome.unaccounted, tasks);
        let cause =
            "An io_uring or asynchronous I/O could write a page unseen while it was open for another write";
        news.extend(outcome.exposed.into_iter().map(|instance| News::Missed(instance, cause)));
        news.extend(self.take_in(outcome.writes));
        news.extend(impasse.into_iter().flat_map(|(page, why)| self.give_up(page, &why)));
        news
    }

    /// Keeps each of `writes` until its thread stops. A write without a thread is reported at once.
    pub(super) fn take_in(&mut self, writes: Vec<PageWrite>) -> Vec<News> {
        let mut news = Vec::new();
        for write in writes {
            log::trace!("a window has let through {write}");
            for waiting in self.pending.values_mut().filter(|waiting| waiting.tid != write.tid) {
                write.changed_runs().for_each(|bytes| waiting.note_other_write(bytes));
            }
            match write.tid.map(|tid| (tid, self.pending.get_mut(&tid))) {
                None => news.extend(Self::without_writer(write)),
                Some((_, Some(earlier))) => earlier.extend(write),
                Some((tid, None)) => drop(self.pending.insert(tid, write)),
            }
        }
        news
    }

    /// A write that no traced thread made shows only as changes, so one that changed nothing is a gap.
    fn without_writer(write: PageWrite) -> Vec<News> {
        let cause =
            "Another process or a kernel thread wrote watched bytes, which are known only if they changed";
        let faulted: Vec<AddrRange> = write.faulted_bytes().collect();
        News::unattributed(write, &faulted, cause)
    }

    pub fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let finished = self.syscalls.thread_stopped(self.id, tid, tasks);
        let event = tasks.threads().syscall_event(tid);
        let (result, mut news) = (event.and_then(SyscallEvent::result), Vec::new());
        // Inside `clone` a thread stops before its syscall is over.
        if event.is_some() || tasks.threads().syscall_in_flight(tid).is_none() {
            if let Some(alone) = self.sleeping_alone.remove(&tid) {
                let syscall = finished.map(|(syscall, _)| syscall);
                news.extend(self.finish_alone(tid, syscall.as_ref(), &alone, result, tasks));
            } else if let Some((syscall, result)) = finished
                && let SyscallEffect::Remaps(remap) = syscall.effect
            {
                news.extend(self.follow_remap(remap, result, tasks));
            }
            news.extend(self.complete_write(tid, result, tasks));
        }
        for pages in self.records.learn(tid, tasks.threads_ref(), &*self.protection.system) {
            news.extend(self.give_up(pages, &thread_record_refusal()));
        }
        let _ = self.protection.system.set_fence(self.id, tid, None);
        let is_idle = self.empty_since.is_some_and(|since| tasks.now() - since > FOLLOWING_GRACE_NS);
        tasks.threads().set_syscall_stops(SyscallReason::ProtectedPages(tid), !is_idle);
        if is_idle {
            // Nothing would see the program ask for these mappings for a userfaultfd of its own.
            self.protection.unregister(ALL_PAGES);
            self.syscalls.lose_track(tid);
        }
        if tasks.threads().take_stalled_step(tid) {
            let why = Error::new("a thread cannot be stepped over a debug register on a protected page");
            news.extend(self.give_up(ALL_PAGES, &why.with_hint("use --method bpf, or watch fewer places")));
        }
        news
    }

    /// Completes the write of a thread that has stopped, if it has one.
    fn complete_write(&mut self, tid: Tid, result: Option<i64>, tasks: &mut Tasks) -> Vec<News> {
        // What a device has written for this syscall goes into the baseline while the syscall still accounts
        // for it.
        let pinned = self.pending.get(&tid).map(PageWrite::may_have_pinned).unwrap_or_default();
        let mut news: Vec<News> = pinned.into_iter().flat_map(|bytes| self.compare(bytes, tasks)).collect();
        let Some(mut write) = self.pending.remove(&tid) else { return news };
        let (memory, threads) = tasks.memory_and_threads(self.id);
        write.registers = threads.registers(tid);
        let has_written = match (write.registers, &write.writer) {
            (None, _) => {
                news.extend(Self::without_writer(write.without_thread()));
                return news;
            }
            (Some(after), Writer::Program { .. }) => write.complete_store(after, || threads.vectors(tid)),
            (Some(_), Writer::Kernel(_)) => write.complete_in_kernel(result, memory),
        };
        log::trace!("at its stop: {write}, which has written: {has_written}");
        if has_written {
            news.push(News::Write(write.into()));
        }
        news
    }

    /// Forgets a thread that has ended, and reports its write if it never came to its stop.
    pub fn forget_thread(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        self.protection.system.forget_thread(self.id, tid);
        self.history.fault_ids.forget(tid);
        self.records.forget(tid);
        self.syscalls.forget(tid);
        self.history.scatters.remove(&tid);
        let alone = self.sleeping_alone.remove(&tid);
        let mut news =
            alone.map(|alone| self.finish_alone(tid, None, &alone, None, tasks)).unwrap_or_default();
        if let Some(write) = self.pending.remove(&tid) {
            let cause = "A thread was killed just as it may have written the same bytes as another thread";
            let uncertain = write.uncertain.clone();
            news.extend(News::unattributed(write.without_thread(), &uncertain, cause));
        }
        news
    }
}
