//! The `pages` backend in one address space.

use super::News;
use super::fences::{Fences, HAS_FENCES};
use super::hazards::{self, SyscallFunction, ThreadRecords};
use super::protection::{Protection, page_of, pages_of};
use super::window::{Classify, Window};
use super::write::{PageWrite, Writer};
use crate::arch;
use crate::model::{AddrRange, Error, Instance, Result, SpaceId, Tid};
use crate::sys::userfault::Features;
use crate::target::{Tasks, ThreadControl};
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

/// How many of a thread's next system calls are looked at: after it has tried a lock, in case it asks
/// the kernel for it; and after memory was unmapped, in case it is mapped again.
const CALLS_AFTER_LOCK: u32 = 2;
const CALLS_AFTER_UNMAP: u32 = 16;
/// After this many harmless calls of `syscall`, a program is no longer stopped there.
const HARMLESS_CALLS: u32 = 200;

pub struct PagedSpace {
    id: SpaceId,
    protection: Protection,
    fences: Fences,
    records: ThreadRecords,
    syscall_function: SyscallFunction,
    harmless_calls: u32,
    /// The writes whose threads have yet to stop.
    pending: FxHashMap<Tid, PageWrite>,
}

impl PagedSpace {
    /// Leaves every thread held.
    pub fn open(id: SpaceId, features: Features, tasks: &mut Tasks) -> Result<Self> {
        let protection = Protection::open(id, features, tasks)?;
        let (fences, records, pending) = Default::default();
        let syscall_function =
            if HAS_FENCES { SyscallFunction::find(tasks.space(id)) } else { SyscallFunction::Unused };
        let mut space =
            Self { id, protection, fences, records, syscall_function, harmless_calls: 0, pending };
        let threads = tasks.threads_of(id);
        if let Some((_, tracer)) = tasks.space_and_tracer(id) {
            for tid in threads {
                space.records.learn(tid, tracer);
                // It may have been waiting for a lock, and will ask again.
                tracer.follow_calls(tid, 1);
            }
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

    pub fn add(&mut self, instance: &Rc<Instance>, tasks: &mut Tasks) -> Result<()> {
        let is_thread_local =
            instance.owner.is_some() && instance.frame.is_none() && instance.pointers.is_empty();
        if is_thread_local || self.records.overlaps(pages_of(instance.range.unwrap_or_default())) {
            return Err(hazards::thread_record_refusal());
        }
        let was_empty = self.protection.is_empty();
        let is_whole = self.protection.add(instance, tasks).inspect_err(|_| self.remove(instance))?;
        if !is_whole {
            self.follow_all(CALLS_AFTER_UNMAP, tasks);
        } else if was_empty && !HAS_FENCES {
            // Only a stop makes a thread stop at its calls from then on.
            tasks.threads_of(self.id).into_iter().for_each(|tid| _ = tasks.threads().hold(tid));
            self.follow_all(1, tasks);
        }
        Ok(())
    }

    pub fn remove(&mut self, instance: &Instance) {
        self.protection.remove(instance);
        if self.protection.is_empty() {
            self.fences.close();
        }
    }

    fn follow_all(&self, calls: u32, tasks: &mut Tasks) {
        let threads = tasks.threads_of(self.id);
        if let Some((_, tracer)) = tasks.space_and_tracer(self.id) {
            threads.into_iter().for_each(|tid| tracer.follow_calls(tid, calls));
        }
    }

    fn give_up(&self, pages: AddrRange, why: &Error) -> Vec<News> {
        self.protection.instances_on(pages).map(|it| News::Unsafe(it.clone(), why.clone())).collect()
    }

    pub fn serve(&mut self, tasks: &mut Tasks, classify: Classify) -> Vec<News> {
        // The mappings that are still registered tell of their changes, which nobody need be held for.
        if self.protection.is_empty() {
            for fault in self.protection.read_faults() {
                let _ = self.protection.set(page_of(fault.addr), false);
            }
            return Vec::new();
        }
        self.in_window(tasks, |window| window.serve(classify))
    }

    fn in_window(
        &mut self,
        tasks: &mut Tasks,
        work: impl FnOnce(&mut Window) -> Result<(), super::window::Impasse>,
    ) -> Vec<News> {
        let threads = tasks.threads_of(self.id);
        let Some((contents, tracer)) = tasks.space_and_tracer(self.id) else { return Vec::new() };
        let mut window =
            Window::new((self.id, contents), &threads, (&mut self.protection, &mut self.fences), tracer);
        let impasse = work(&mut window).err();
        let writes = window.close();
        let mut news = impasse.map(|(page, why)| self.give_up(page, &why)).unwrap_or_default();
        let mut opened = Vec::new();
        for write in writes {
            log::trace!("a window has let through {write}");
            opened.extend(write.patches.iter().map(|patch| (write.tid, patch.addr)));
            match write.tid.map(|tid| (tid, self.pending.get_mut(&tid))) {
                None => news.push(News::Write(write.into())),
                Some((_, Some(earlier))) => earlier.extend(write),
                Some((tid, None)) => drop(self.pending.insert(tid, write)),
            }
        }
        for waiting in self.pending.values_mut().filter(|it| matches!(it.writer, Writer::Kernel(_))) {
            waiting.sealed.extend(opened.iter().filter(|(tid, _)| *tid != waiting.tid).map(|(_, page)| page));
        }
        news.extend(self.redo(tasks));
        news
    }

    /// Protects again what the program has discarded, or mapped something over.
    fn redo(&mut self, tasks: &mut Tasks) -> Vec<News> {
        let mut news = Vec::new();
        for undone in self.protection.take_undone() {
            for instance in self.protection.instances_on(undone.pages).cloned().collect::<Vec<_>>() {
                // A freed object whose memory has gone back to the kernel is no more.
                if undone.is_unmapped && instance.is_freed() {
                    self.remove(&instance);
                    continue;
                }
                news.push(match self.protection.add(&instance, tasks) {
                    Err(why) => News::Unsafe(instance, why),
                    Ok(true) if undone.is_unmapped => News::Memory(instance, "mapped over"),
                    Ok(true) => News::Memory(instance, "discarded, as by MADV_DONTNEED"),
                    // The whole address space has gone.
                    Ok(false) if !tasks.space(self.id).memory().is_unmapped(undone.pages.addr) => continue,
                    Ok(false) => {
                        self.follow_all(CALLS_AFTER_UNMAP, tasks);
                        News::Memory(instance, "unmapped")
                    }
                });
            }
        }
        news
    }

    /// Protects what has been mapped where nothing was, and what was undone outside a window.
    pub fn mend(&mut self, tasks: &mut Tasks) -> Vec<News> {
        let mut news = self.redo(tasks);
        if !self.protection.has_holes() {
            return news;
        }
        let threads = tasks.threads_of(self.id);
        let Some((contents, tracer)) = tasks.space_and_tracer(self.id) else { return news };
        // Then the call that mapped it has not returned yet.
        let is_in_time = threads.iter().all(|&tid| tracer.follows_calls(tid));
        for instance in self.protection.refilled(contents.memory()) {
            match self.protection.add(&instance, tasks) {
                Err(why) => news.push(News::Unsafe(instance, why)),
                Ok(_) => news.extend((!is_in_time).then_some(News::Late(instance))),
            }
        }
        news
    }

    pub fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let mut news = self.mend(tasks);
        let Some((contents, tracer)) = tasks.space_and_tracer(self.id) else { return news };
        if let Some(mut write) = self.pending.remove(&tid) {
            if matches!(&write.writer, Writer::Program { store, .. } if store.instruction.swaps_if_equal) {
                tracer.follow_calls(tid, CALLS_AFTER_LOCK);
            }
            if let Writer::Kernel(asleep @ None) = &mut write.writer {
                *asleep = self.fences.look_at(tid);
            }
            let has_written = tracer.registers(tid).map(|after| write.complete(after, contents.memory()));
            log::trace!("at its stop: {write}, which has written: {has_written:?}");
            write.tid = has_written.and(write.tid);
            news.extend((has_written != Some(false)).then(|| News::Write(write.into())));
        }
        for pages in self.records.learn(tid, tracer) {
            news.extend(self.give_up(pages, &hazards::thread_record_refusal()));
        }
        if self.protection.is_empty() {
            return news;
        }
        for word in tracer.entered_call(tid).into_iter().flat_map(hazards::futex_words) {
            news.extend(self.give_up(page_of(word), &hazards::futex_refusal()));
        }
        if self.syscall_function == SyscallFunction::Awaited {
            self.syscall_function = SyscallFunction::find(contents);
        }
        match self.syscall_function {
            SyscallFunction::At(addr) => {
                if let Some(registers) = tracer.registers(tid).filter(|it| it.pc_addr() == addr) {
                    let is_futex =
                        registers.general[usize::from(arch::ARGUMENTS[0])] as i32 == libc::SYS_futex as i32;
                    tracer.follow_calls(tid, is_futex.into());
                    self.harmless_calls += 1;
                    if self.harmless_calls == HARMLESS_CALLS {
                        self.syscall_function = SyscallFunction::Unused;
                    }
                }
                self.fences.lower(tid, Some(addr));
            }
            function => {
                tracer.follow_calls(tid, (function == SyscallFunction::Awaited || !HAS_FENCES).into());
                self.fences.lower(tid, None);
            }
        }
        if tracer.take_stalled_step(tid) {
            let why = Error::new("a thread cannot be stepped over a debug register on a protected page");
            let everything = AddrRange { len: u64::MAX, ..AddrRange::default() };
            news.extend(self.give_up(everything, &why.with_hint("use --method bpf, or watch fewer places")));
        }
        news
    }

    pub fn thread_exiting(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        let mut pages = hazards::robust_mutex_pages(tid, tasks.space(self.id).memory());
        let call = self.fences.look_at(tid).and_then(|asleep| asleep.call);
        if call.is_some_and(|(number, _)| number == libc::SYS_exit) {
            pages.extend(hazards::likely_exit_pages(self.protection.instances()));
        }
        pages.retain(|&page| self.protection.protects(page));
        pages.sort_unstable();
        pages.dedup();
        if pages.is_empty() {
            return Vec::new();
        }
        self.in_window(tasks, |window| {
            window.let_exit_run(tid, &pages);
            Ok(())
        })
    }

    /// Gives what it had written, if it never came to its stop.
    pub fn forget_thread(&mut self, tid: Tid) -> Option<PageWrite> {
        self.fences.forget(tid);
        self.records.forget(tid);
        self.pending.remove(&tid).map(|write| PageWrite { tid: None, ..write })
    }
}
