//! Carries out the precautions of `rules`. Above all, it runs one syscall while the other threads are kept
//! out of the program's code.
//!
//! The syscall runs inside one step of the engine's loop: the other threads are stopped, the pages are
//! unprotected if need be, the thread is released and waited for, and the pages are protected and compared. A
//! syscall that falls asleep must not hold the others up, so its instances go over to `scan`. In a process
//! with one thread, such a syscall is simply finished at its exit stop.

use super::rules::{Alone, Precaution, long_syscall_refusal};
use crate::arming::wide::pages::geometry::{ALL_PAGES, each_page, page_of, pages_of};
use crate::arming::wide::pages::news::News;
use crate::arming::wide::pages::protection::Differences;
use crate::arming::wide::pages::space::PagedSpace;
use crate::arming::wide::pages::window::attribution::Attribution;
use crate::arming::wide::pages::write::Writer;
use crate::model::{Addr, AddrRange, Patch, Remark, Tid};
use crate::target::{Footprint, Remap, Syscall, SyscallEffect, Tasks, ThreadActivity, ThreadControl};
use std::collections::BTreeMap;
use std::rc::Rc;

/// How long the other threads wait for a syscall that sleeps.
const SLEEP_PATIENCE_NS: u64 = 20_000_000;
/// How long they wait for one that keeps running.
const RUN_PATIENCE_NS: u64 = 2_000_000_000;
/// Up to so many bytes of each buffer of a syscall in flight are attributed exactly. The rest are only
/// compared.
const MAX_ATTRIBUTED_BYTES: u64 = 8 << 20;

/// What is about to happen to a held thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// The thread is about to be released.
    Runs,
    /// The session wants the thread to stay stopped.
    StaysHeld,
    /// The thread is at its exit stop.
    Exits,
}

impl PagedSpace {
    /// Releases a held thread, and waits until `is_done`. Returns false if the thread has slept for longer
    /// than `sleep_patience_ns` or run for too long before that.
    fn release_until(
        &self,
        tid: Tid,
        sleep_patience_ns: u64,
        tasks: &mut Tasks,
        is_done: impl Fn(&mut dyn ThreadControl) -> bool,
    ) -> bool {
        tasks.threads().release(tid);
        let start = tasks.now();
        while !is_done(tasks.threads()) {
            let waited = tasks.now() - start;
            if waited > RUN_PATIENCE_NS
                || waited > sleep_patience_ns && tasks.threads().activity(tid) == ThreadActivity::Sleeping
            {
                return false;
            }
            self.protection.system.pause();
        }
        true
    }

    /// Takes the precaution that a held thread's next action needs, if it needs one.
    pub fn before_release(&mut self, tid: Tid, release: Release, tasks: &mut Tasks) -> Vec<News> {
        if release == Release::Exits {
            return self.let_exit(tid, tasks);
        }
        let Some(syscall) = self.syscalls.at_entry(tid, tasks) else { return Vec::new() };
        // The program's memory is about to go, unless another process shares it.
        let ends_space = syscall.effect == SyscallEffect::Execs && self.is_only_process(tid, tasks);
        let mut news = if ends_space { self.audit(ALL_PAGES, tasks) } else { Vec::new() };
        let precaution = self.situation(tasks).for_syscall(tid, &syscall);
        match precaution.filter(|precaution| precaution.applies(&self.protection)) {
            None => {}
            Some(Precaution::GiveUp(pages, why)) => news.extend(self.give_up(pages, &why)),
            Some(Precaution::HandBack(ranges, why)) => {
                for mapping in ranges.into_iter().flat_map(|range| self.protection.registered(range)) {
                    news.extend(self.give_up(mapping, &why));
                    news.push(News::HandBack(self.id, mapping));
                }
            }
            Some(Precaution::RunAlone(alone)) => {
                news.extend(self.run_alone(tid, &syscall, alone, release, tasks))
            }
        }
        news
    }

    fn is_only_process(&self, tid: Tid, tasks: &Tasks) -> bool {
        let pid_of = |tid| tasks.thread_info(tid).map(|thread| thread.pid);
        tasks.threads_of(self.id).into_iter().all(|other| pid_of(other) == pid_of(tid))
    }

    /// Stops the other threads, audits `checked` so that no earlier write is blamed on what comes now, and
    /// unprotects the pages that `alone` needs unprotected.
    fn prepare(&mut self, alone: &Alone, checked: &[AddrRange], tasks: &mut Tasks) -> Vec<News> {
        let mut news = self.in_window(tasks, |window| {
            window.stop_all();
            Ok(())
        });
        news.extend(checked.iter().flat_map(|&pages| self.audit(pages, tasks)));
        if let Alone::Unprotected { pages, .. } = alone {
            for run in pages.iter().flat_map(|&pages| self.protection.baseline.runs(pages)) {
                self.protection.lift(run);
            }
        }
        news
    }

    /// Runs the syscall at whose entry a thread is held, while the other threads are stopped.
    fn run_alone(
        &mut self,
        tid: Tid,
        syscall: &Rc<Footprint>,
        alone: Alone,
        release: Release,
        tasks: &mut Tasks,
    ) -> Vec<News> {
        let mut news = self.prepare(&alone, alone.pages(), tasks);
        let has_other_threads = tasks.threads_of(self.id) != [tid];
        let patience = if has_other_threads { SLEEP_PATIENCE_NS } else { 0 };
        if self.release_until(tid, patience, tasks, |threads| threads.has_stopped(tid)) {
            let result = tasks.threads().queued_syscall_result(tid);
            self.syscalls.finished_early(tid);
            news.extend(self.finish_alone(tid, Some(syscall), &alone, result, tasks));
            return news;
        }
        if release == Release::StaysHeld {
            tasks.threads().interrupt(tid);
        }
        if has_other_threads {
            let why = long_syscall_refusal(tid, syscall);
            news.extend(alone.pages().iter().flat_map(|&pages| self.give_up(pages, &why)));
        }
        self.sleeping_alone.insert(tid, alone);
        news
    }

    /// Lets a thread of another process write `bytes` of this one through `/proc/PID/mem`.
    pub fn let_other_process_write(&mut self, tid: Tid, bytes: AddrRange, tasks: &mut Tasks) -> Vec<News> {
        let pages = pages_of(bytes);
        if !self.protection.protects_any(pages) {
            return Vec::new();
        }
        let alone = Alone::Unprotected { pages: vec![pages], is_writer: false };
        let mut news = self.prepare(&alone, &[pages], tasks);
        self.release_until(tid, RUN_PATIENCE_NS, tasks, |threads| threads.has_stopped(tid));
        news.extend(self.finish_alone(tid, None, &alone, None, tasks));
        let cause = "Another process wrote watched bytes through /proc/PID/mem, so only changes are known";
        let written = self.protection.instances_on(pages).filter(|instance| instance.watches_any(bytes));
        news.extend(written.map(|instance| News::Missed(instance.clone(), cause)));
        news
    }

    /// Has a thread finish its exit with the pages unprotected that the kernel may write then.
    fn let_exit(&mut self, tid: Tid, tasks: &mut Tasks) -> Vec<News> {
        if self.protection.is_empty() {
            return Vec::new();
        }
        let spares_siblings = tasks.threads().exits_alone(tid);
        let precaution = self.situation(tasks).for_leaving(tid, spares_siblings);
        let (true, Precaution::RunAlone(alone)) = (precaution.applies(&self.protection), precaution) else {
            return Vec::new();
        };
        // Where the `clear_child_tid` word is not known, comparing everything at each exit would take too
        // long. If the word is a watched one, the audit finds its change.
        let compared = if alone.pages() == [ALL_PAGES] { &[] } else { alone.pages() };
        let mut news = self.prepare(&alone, compared, tasks);
        self.release_until(tid, RUN_PATIENCE_NS, tasks, |threads| {
            threads.activity(tid) == ThreadActivity::Dead
        });
        news.extend(self.protect_again(alone.pages(), tasks));
        news.extend(self.attribute_changes(compared, None, tasks));
        news
    }

    /// Protects and compares the pages of a syscall that has run alone. `result` is `None` where it was not
    /// seen.
    pub fn finish_alone(
        &mut self,
        tid: Tid,
        syscall: Option<&Rc<Footprint>>,
        alone: &Alone,
        result: Option<i64>,
        tasks: &mut Tasks,
    ) -> Vec<News> {
        if tasks.find_space(self.id).is_none() {
            return Vec::new();
        }
        match *alone {
            Alone::Remapping { remap, .. } => {
                result.map(|result| self.follow_remap(remap, result, tasks)).unwrap_or_default()
            }
            Alone::Unprotected { ref pages, is_writer } => {
                let writer = if is_writer { syscall.map(|syscall| (tid, syscall)) } else { None };
                let mut news = self.protect_again(pages, tasks);
                news.extend(self.attribute_changes(pages, writer, tasks));
                match syscall.map(|footprint| (&footprint.effect, footprint.syscall)) {
                    Some((SyscallEffect::Unknown, syscall)) => {
                        news.extend(self.remark_on_unknown_syscall(tid, syscall))
                    }
                    Some((SyscallEffect::ChangesPages { .. }, _)) => {
                        news.extend(pages.iter().flat_map(|&pages| self.doubt_syscalls_on(pages, tasks)));
                    }
                    _ => {}
                }
                news
            }
        }
    }

    /// Protects the watched ones among `pages` again, after they were unprotected for a syscall.
    fn protect_again(&mut self, pages: &[AddrRange], tasks: &mut Tasks) -> Vec<News> {
        let memory = tasks.space(self.id).memory().clone();
        let runs = pages.iter().flat_map(|&pages| self.protection.baseline.runs(pages));
        let has_failed = |&run: &AddrRange| {
            self.protection.protect_mapped(run, &memory).is_err_and(|errno| errno != nix::Error::ESRCH)
        };
        // A syscall that the table does not know may have changed the mappings.
        let remapped: Vec<AddrRange> = runs.filter(has_failed).collect();
        remapped.into_iter().flat_map(|run| self.replace_pages(run, tasks)).collect()
    }

    /// Finds what was written to `pages` while they were unprotected, and by whom: by a syscall that has
    /// its outputs there, or else by `writer`.
    fn attribute_changes(
        &mut self,
        pages: &[AddrRange],
        writer: Option<(Tid, &Rc<Footprint>)>,
        tasks: &mut Tasks,
    ) -> Vec<News> {
        let (mut attribution, mut others) =
            (Attribution::new(self.id, tasks.now()), self.syscalls_in_flight(tasks));
        others.retain(|&(other, _)| writer.is_none_or(|(tid, _)| tid != other));
        let others = others.iter().map(|(tid, syscall)| (*tid, syscall));
        for (tid, syscall) in writer.into_iter().chain(others) {
            if syscall.reach().any(|bytes| self.protection.protects_any(bytes)) {
                attribution.add_syscall(tid, syscall);
            }
        }
        // A syscall can write its outputs with the values that they have, so it needs its pages, changed or
        // not.
        let pages_to_attribute =
            |bytes: AddrRange| pages_of(AddrRange { len: bytes.len.min(MAX_ATTRIBUTED_BYTES), ..bytes });
        let buffers = attribution.syscall_buffers().map(pages_to_attribute);
        let buffers: Vec<AddrRange> =
            buffers.flat_map(|pages| self.protection.baseline.runs(pages)).collect();
        let (memory, mut differences) = (tasks.space(self.id).memory(), Differences::default());
        for &pages in pages.iter().chain(&buffers) {
            self.protection.baseline.compare(pages, memory, &mut differences);
        }
        let mut patches: BTreeMap<Addr, Patch> =
            differences.patches.into_iter().map(|patch| (patch.addr, patch)).collect();
        let is_altered = |&page: &Addr| differences.altered.iter().any(|altered| altered.contains(page));
        for page in buffers.into_iter().flat_map(each_page).filter(|page| !is_altered(page)) {
            if let (false, Some(bytes)) = (patches.contains_key(&page), memory.vector(page_of(page))) {
                patches.insert(page, Patch { addr: page, old: bytes.clone(), new: bytes });
            }
        }
        let unknown_call = writer.filter(|(_, syscall)| !syscall.has_known_outputs());
        let owner = unknown_call
            .map(|(tid, syscall)| attribution.add_writer(Some(tid), Writer::Kernel(Some(syscall.clone()))));
        for (page, patch) in patches {
            attribution.share_out(patch, owner.map(|owner| (page, owner)).as_slice(), tasks.threads_ref());
        }
        let mut news = self.take_in(attribution.finish(&self.protection));
        let unattributed = Differences { patches: Vec::new(), altered: differences.altered };
        news.extend(self.report_unaccounted(unattributed, tasks));
        news
    }

    /// Reports what may have been missed around a syscall that the table does not know. Comparing does not
    /// show a write that leaves the bytes as they were.
    fn remark_on_unknown_syscall(&self, tid: Tid, syscall: Syscall) -> Vec<News> {
        let blind_spot = format!(
            "Protected pages were only compared around {syscall}, which tripline does not know, so a write of it \
             that changes nothing is not seen."
        );
        let mut news = vec![News::Remark(Remark::BlindSpot(blind_spot))];
        let cause = "A system call that tripline does not know was given a pointer into the place, and changed nothing";
        for argument in syscall.arguments {
            let byte = AddrRange { addr: crate::arch::untagged(Addr::new(argument)), len: 1 };
            for instance in self.protection.instances_on(byte).filter(|instance| instance.watches_any(byte)) {
                let mut changes = self.pending.get(&tid).into_iter().flat_map(|write| write.changed_runs());
                if !changes.any(|bytes| instance.watches_any(bytes)) {
                    news.push(News::Missed(instance.clone(), cause));
                }
            }
        }
        news
    }

    /// Keeps up with a finished syscall that has mapped or unmapped memory.
    pub fn follow_remap(&mut self, remap: Remap, result: i64, tasks: &mut Tasks) -> Vec<News> {
        let remapped = self.syscalls.finish_remap(remap, result);
        let news = remapped.replaced.into_iter().flat_map(|pages| self.replace_pages(pages, tasks)).collect();
        if let Some(pages) = remapped.new_memory.filter(|&pages| self.protection.registered(pages).is_empty())
        {
            self.protection.note_new_memory(pages);
        }
        news
    }

    /// Protects whatever is mapped at `pages` now, in the place of what was there.
    fn replace_pages(&mut self, pages: AddrRange, tasks: &mut Tasks) -> Vec<News> {
        let was_mapped = self.protection.baseline.runs(pages).next().is_some();
        self.protection.note_replaced(pages);
        let mut news = Vec::new();
        for instance in self.protection.instances_on(pages).cloned().collect::<Vec<_>>() {
            // A freed object whose memory has gone back to the kernel needs no more watching.
            if instance.is_freed() {
                self.unprotect(&instance, tasks);
                continue;
            }
            match self.protection.add(&instance, tasks) {
                Err(why) => news.push(News::Unsafe(instance, why)),
                Ok(true) if was_mapped => news.push(News::Memory(instance, "mapped over")),
                Ok(false) if was_mapped => news.push(News::Memory(instance, "unmapped")),
                Ok(_) => {}
            }
        }
        news.extend(self.doubt_syscalls_on(pages, tasks));
        news
    }

    /// Makes the values unknown that syscalls under way write to `pages`, whose contents may just have gone.
    ///
    /// Such a syscall is not kept out. It may have written before the contents went, or without a fault before the
    /// pages were protected again, and comparing cannot tell. Its result still tells which bytes it has written.
    fn doubt_syscalls_on(&mut self, pages: AddrRange, tasks: &Tasks) -> Vec<News> {
        self.pending.values_mut().for_each(|write| write.note_other_write(pages));
        let mut attribution = Attribution::new(self.id, tasks.now());
        for (tid, syscall) in self.syscalls_in_flight(tasks) {
            let on_pages = syscall.reach().filter_map(|buffer| buffer.intersection(pages));
            for bytes in on_pages.filter(|&bytes| self.protection.protects_any(bytes)) {
                let writer = attribution.kernel_writer(Some(tid), Some(&syscall));
                attribution.writes[writer].uncertain.push(bytes);
            }
        }
        self.take_in(attribution.finish(&self.protection))
    }
}
