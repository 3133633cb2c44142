//! The `pages` backend in one address space: adds and removes instances, serves faults, and follows each write
//! to its thread's stop.
//!
//! The same type's other jobs have files of their own: `exclusive` runs the system calls that need a
//! precaution, and `audit` checks that the protection has held.

use super::News;
use super::baseline::BaselinePool;
use super::fences::Fences;
use super::index::pages_under;
use super::precaution::{Alone, Situation};
use super::protection::{ALL_PAGES, Protection, page_of};
use super::syscalls::Syscalls;
use super::thread_words::{ThreadRecords, thread_record_refusal};
use super::window::{Classify, Impasse, Parts, Scatters, Window};
use super::write::{PageWrite, Writer};
use crate::model::{AddrRange, Error, Instance, Result, SpaceId, Tid};
use crate::sys::syscalls::Effect;
use crate::sys::userfault::Features;
use crate::target::{Syscall, Tasks};
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long threads go on stopping at their system calls after the last page was unprotected. A local's pages
/// are protected again at its function's next call, and starting to follow interrupts every thread.
const FOLLOWING_GRACE: Duration = Duration::from_millis(200);

pub struct PagedSpace {
    pub(super) id: SpaceId,
    pub(super) protection: Protection,
    pub(super) syscalls: Syscalls,
    fences: Fences,
    scatters: Scatters,
    records: ThreadRecords,
    /// The writes whose threads have yet to stop.
    pub(super) pending: FxHashMap<Tid, PageWrite>,
    /// The system calls that were to run alone and have fallen asleep. Their pages stay unprotected.
    pub(super) sleeping_alone: FxHashMap<Tid, Alone>,
    /// Since when no page has been protected.
    empty_since: Option<Instant>,
}

impl PagedSpace {
    /// Leaves every thread held.
    pub fn open(id: SpaceId, pool: Rc<BaselinePool>, features: Features, tasks: &mut Tasks) -> Result<Self> {
        let protection = Protection::open(id, pool, features, tasks)?;
        let (syscalls, fences, scatters, records, pending, sleeping_alone) = Default::default();
        let empty_since = Some(Instant::now());
        let mut space = Self {
            id,
            protection,
            syscalls,
            fences,
            scatters,
            records,
            pending,
            sleeping_alone,
            empty_since,
        };
        for tid in tasks.threads_of(id) {
            space.records.learn(tid, tasks.threads());
        }
        Ok(space)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.protection.fd()
    }

    pub fn has(&self, instance: &Instance) -> bool {
        self.protection.has(instance)
    }

    /// Whether a store of the program has run, and has yet to be told of.
    pub fn awaits_stop(&self) -> bool {
        self.pending.values().any(|write| matches!(write.writer, Writer::Program { .. }))
    }

    pub(super) fn situation<'a>(&'a self, tasks: &'a Tasks) -> Situation<'a> {
        Situation { space: self.id, syscalls: &self.syscalls, tasks }
    }

    /// The system calls that the threads are inside now.
    pub(super) fn calls_in_flight(&self, tasks: &mut Tasks) -> Vec<(Tid, Rc<Syscall>)> {
        let threads = tasks.threads_of(self.id);
        let Some((_, tracer)) = tasks.space_and_tracer(self.id) else { return Vec::new() };
        threads
            .into_iter()
            .filter_map(|tid| Some((tid, self.syscalls.in_flight(tid, tracer)?.clone())))
            .collect()
    }

    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<()> {
        let pages = pages_under(instance);
        let is_thread_local =
            instance.owner.is_some() && instance.frame.is_none() && instance.pointers.is_empty();
        if is_thread_local || self.records.overlaps(pages) {
            return Err(thread_record_refusal());
        }
        let threads = tasks.threads_of(self.id);
        if let Some((contents, tracer)) = tasks.space_and_tracer(self.id) {
            self.syscalls.follow(&threads, tracer, contents.memory());
        }
        // No precaution was taken for a call that began before these pages were protected.
        for (tid, call) in self.calls_in_flight(tasks) {
            let precaution = self.situation(tasks).for_syscall(tid, &call);
            if let Some(why) = precaution.and_then(|precaution| precaution.refusal_for(pages, tid, &call)) {
                return Err(why);
            }
        }
        self.empty_since = None;
        self.protection.add(instance, tasks).map(drop).inspect_err(|_| self.unprotect(instance))
    }

    /// Checks the instance's pages a last time, and takes their protection off.
    pub fn remove(&mut self, instance: &Instance, tasks: &Tasks) -> Vec<News> {
        if !self.has(instance) {
            return Vec::new();
        }
        let news = self.audit(pages_under(instance), tasks);
        self.unprotect(instance);
        news
    }

    pub(super) fn unprotect(&mut self, instance: &Instance) {
        self.protection.remove(instance);
        if self.protection.is_empty() {
            self.fences.close();
            self.empty_since = Some(Instant::now());
        }
    }

    pub(super) fn give_up(&self, pages: AddrRange, why: &Error) -> Vec<News> {
        self.protection.instances_on(pages).map(|it| News::Unsafe(it.clone(), why.clone())).collect()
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

    pub(super) fn in_window(
        &mut self,
        tasks: &mut Tasks,
        work: impl FnOnce(&mut Window) -> Result<(), Impasse>,
    ) -> Vec<News> {
        let threads = tasks.threads_of(self.id);
        let Some((space, tracer)) = tasks.space_and_tracer(self.id) else { return Vec::new() };
        let Self { id, protection, fences, syscalls, scatters, .. } = self;
        let mut window =
            Window::new(Parts { id: *id, space, tracer, protection, fences, syscalls, scatters }, &threads);
        let impasse = work(&mut window).err();
        let outcome = window.close();
        let mut news = self.report_unaccounted(outcome.unaccounted);
        let cause =
            "An io_uring or asynchronous I/O could write a page unseen while it was open for another write";
        news.extend(outcome.exposed.into_iter().map(|instance| News::Missed(instance, cause)));
        news.extend(self.take_in(outcome.writes));
        news.extend(impasse.into_iter().flat_map(|(page, why)| self.give_up(page, &why)));
        news
    }

    /// Keeps each of `writes` until its thread stops. One without a thread is told of at once.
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
        let is_written =
            |instance: &&Rc<Instance>| write.faulted_bytes().any(|bytes| instance.watches_any(bytes));
        let missed = write.instances.iter().filter(is_written).map(|it| News::Missed(it.clone(), cause));
        let missed: Vec<News> = missed.collect();
        missed.into_iter().chain([News::Write(write.into())]).collect()
    }

    pub fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let Some((contents, tracer)) = tasks.space_and_tracer(self.id) else { return Vec::new() };
        let finished = self.syscalls.thread_stopped(tid, tracer, contents.memory());
        let (result, mut news) = (tracer.syscall_result(tid), Vec::new());
        // Inside `clone` a thread stops before its call is over.
        if !tracer.is_in_syscall(tid) || tracer.syscall_stop(tid).is_some() {
            if let Some(alone) = self.sleeping_alone.remove(&tid) {
                let call = finished.map(|(call, _)| call);
                news.extend(self.finish_alone(tid, call.as_ref(), &alone, result, tasks));
            } else if let Some((call, result)) = finished
                && let Effect::Remaps(remap) = call.effect
            {
                news.extend(self.follow_remap(remap, result, tasks));
            }
            news.extend(self.complete_write(tid, result, tasks));
        }
        let Some((_, tracer)) = tasks.space_and_tracer(self.id) else { return news };
        for pages in self.records.learn(tid, tracer) {
            news.extend(self.give_up(pages, &thread_record_refusal()));
        }
        self.fences.lower(tid);
        if self.empty_since.is_some_and(|since| since.elapsed() > FOLLOWING_GRACE) {
            // Nothing would see the program ask for these mappings for a userfaultfd of its own.
            self.protection.unregister(ALL_PAGES);
            self.syscalls.unfollow(tid, tracer);
        } else {
            tracer.follow_syscalls(tid, true);
        }
        if tracer.take_stalled_step(tid) {
            let why = Error::new("a thread cannot be stepped over a debug register on a protected page");
            news.extend(self.give_up(ALL_PAGES, &why.with_hint("use --method bpf, or watch fewer places")));
        }
        news
    }

    /// Completes the write of a thread that has stopped, if it has one.
    fn complete_write(&mut self, tid: Tid, result: Option<i64>, tasks: &mut Tasks) -> Vec<News> {
        // What a device has written for this call goes into the baseline while the call still accounts for it.
        let pinned = self.pending.get(&tid).map(PageWrite::may_have_pinned).unwrap_or_default();
        let mut news: Vec<News> = pinned.into_iter().flat_map(|bytes| self.compare(bytes, tasks)).collect();
        let Some(mut write) = self.pending.remove(&tid) else { return news };
        let (memory, threads) = tasks.memory_and_threads(self.id);
        write.registers = threads.registers(tid);
        let has_written = match (write.registers, &write.writer) {
            (None, _) => {
                return news.into_iter().chain(Self::without_writer(write.without_thread())).collect();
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

    /// Gives what the thread had written, if it never came to its stop.
    pub fn forget_thread(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        self.fences.forget(tid);
        self.records.forget(tid);
        self.syscalls.forget(tid);
        self.scatters.remove(&tid);
        let alone = self.sleeping_alone.remove(&tid);
        let mut news =
            alone.map(|alone| self.finish_alone(tid, None, &alone, None, tasks)).unwrap_or_default();
        news.extend(self.pending.remove(&tid).map(|write| News::Write(write.without_thread().into())));
        news
    }
}
