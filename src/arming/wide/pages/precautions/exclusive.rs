//! Carries out the precautions of `precaution`: above all, running one system call while the other threads
//! are kept out of the program's code.
//!
//! The call runs inside one step of the loop: the other threads are stopped, the pages are unprotected if need
//! be, the thread is released and waited for, and the pages are protected and compared. A call that falls asleep
//! cannot hold the others up, so its places go over to `scan`. In a process with one thread, the call is simply
//! finished at its exit stop.

use super::News;
use super::attribution::Attribution;
use super::baseline::Differences;
use super::precaution::{Alone, Precaution, long_call_refusal};
use super::protection::{ALL_PAGES, each_page, own_userfault_refusal, page_of, pages_of};
use super::space::PagedSpace;
use super::write::Writer;
use crate::model::{Addr, AddrRange, Patch, Remark, Tid};
use crate::sys::ptrace::{self, SyscallStop};
use crate::sys::syscalls::{Effect, Remap};
use crate::target::procfs::{self, Stat};
use crate::target::{Syscall, Tasks, ThreadControl};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long the other threads wait for a call that sleeps, and for one that keeps running.
const SLEEP_PATIENCE: Duration = Duration::from_millis(20);
const RUN_PATIENCE: Duration = Duration::from_secs(2);
/// The pages of so many bytes of other threads' buffers are attributed exactly. The rest are only compared.
const MAX_ATTRIBUTED_BYTES: u64 = 8 << 20;

/// What is about to happen to a held thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    Runs,
    /// The session wants it to stay stopped.
    StaysHeld,
    /// It is at its exit stop.
    Exits,
}

/// Waits until `is_done`, and tells whether that came before the thread had slept or run for too long.
fn await_thread(tid: Tid, sleep_patience: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        let waited = start.elapsed();
        if waited > RUN_PATIENCE || waited > sleep_patience && Stat::read(tid).is_ok_and(|it| it.state == 'S')
        {
            return false;
        }
        crate::sys::spin_once();
    }
    true
}

impl PagedSpace {
    /// Takes the precaution that a held thread's next action needs, if it needs one.
    pub fn before_release(&mut self, tid: Tid, release: Release, tasks: &mut Tasks) -> Vec<News> {
        if release == Release::Exits {
            return self.let_exit(tid, tasks);
        }
        let Some(call) = self.entered_call(tid, tasks) else { return Vec::new() };
        // The program's memory is about to go, unless another process shares it.
        let mut news = if call.effect == Effect::Execs && self.is_only_process(tid, tasks) {
            self.audit(ALL_PAGES, tasks)
        } else {
            Vec::new()
        };
        match self.situation(tasks).for_syscall(tid, &call).filter(|it| it.applies(&self.protection)) {
            None => {}
            Some(Precaution::GiveUp(pages, why)) => news.extend(self.give_up(pages, &why)),
            Some(Precaution::HandBack(range)) => {
                for mapping in self.protection.registered(range) {
                    news.extend(self.give_up(mapping, &own_userfault_refusal()));
                }
                news.push(News::HandBack(self.id, range));
            }
            Some(Precaution::RunAlone(alone)) => {
                news.extend(self.run_alone(tid, &call, alone, release, tasks))
            }
        }
        news
    }

    /// The call at whose entry a thread is held.
    pub fn entered_call(&self, tid: Tid, tasks: &mut Tasks) -> Option<Rc<Syscall>> {
        let (_, tracer) = tasks.space_and_tracer(self.id)?;
        tracer.entered_call(tid)?;
        self.syscalls.in_flight(tid, tracer).cloned()
    }

    fn is_only_process(&self, tid: Tid, tasks: &Tasks) -> bool {
        let pid_of = |tid| tasks.thread_info(tid).map(|thread| thread.pid);
        tasks.threads_of(self.id).into_iter().all(|other| pid_of(other) == pid_of(tid))
    }

    /// Stops the other threads, checks `checked` so that nothing earlier is blamed on what comes now, and
    /// takes the protection off what `alone` needs unprotected.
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

    fn run_alone(
        &mut self,
        tid: Tid,
        call: &Rc<Syscall>,
        alone: Alone,
        release: Release,
        tasks: &mut Tasks,
    ) -> Vec<News> {
        let mut news = self.prepare(&alone, alone.pages(), tasks);
        let has_company = tasks.threads_of(self.id) != [tid];
        let Some((_, tracer)) = tasks.space_and_tracer(self.id) else { return news };
        tracer.release(tid);
        let patience = if has_company { SLEEP_PATIENCE } else { Duration::ZERO };
        if await_thread(tid, patience, || tracer.has_stopped(tid)) {
            let result = match ptrace::syscall_stop(tid.0) {
                Some(SyscallStop::Exit { result }) => Some(result),
                _ => None,
            };
            self.syscalls.finished_early(tid);
            news.extend(self.finish_alone(tid, Some(call), &alone, result, tasks));
            return news;
        }
        if release == Release::StaysHeld {
            tracer.interrupt(tid);
        }
        if has_company {
            let why = long_call_refusal(tid, call);
            news.extend(alone.pages().iter().flat_map(|&pages| self.give_up(pages, &why)));
        }
        self.sleeping_alone.insert(tid, alone);
        news
    }

    /// Lets a thread of another process write `bytes` of this one through `/proc/PID/mem`.
    pub fn let_stranger_write(&mut self, tid: Tid, bytes: AddrRange, tasks: &mut Tasks) -> Vec<News> {
        let pages = pages_of(bytes);
        if !self.protection.protects_any(pages) {
            return Vec::new();
        }
        let alone = Alone::Unprotected { pages: vec![pages], is_writer: false };
        let mut news = self.prepare(&alone, &[pages], tasks);
        if let Some((_, tracer)) = tasks.space_and_tracer(self.id) {
            tracer.release(tid);
            await_thread(tid, RUN_PATIENCE, || tracer.has_stopped(tid));
        }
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
        let spares_siblings = tasks.space_and_tracer(self.id).is_some_and(|(_, it)| it.exits_alone(tid));
        let precaution = self.situation(tasks).for_leaving(tid, spares_siblings);
        let (true, Precaution::RunAlone(alone)) = (precaution.applies(&self.protection), precaution) else {
            return Vec::new();
        };
        // Where the thread-id word is not known, comparing everything at each exit would take too long.
        // If the word is a watched one, the self-check finds its change.
        let compared = if alone.pages() == [ALL_PAGES] { &[] } else { alone.pages() };
        let mut news = self.prepare(&alone, compared, tasks);
        tasks.threads().release(tid);
        await_thread(tid, RUN_PATIENCE, || procfs::is_dead(tid));
        news.extend(self.protect_again(alone.pages(), tasks));
        news.extend(self.attribute_changes(compared, None, tasks));
        news
    }

    /// Protects and compares the pages of a call that has run alone. `result` is `None` where it was not seen.
    pub(super) fn finish_alone(
        &mut self,
        tid: Tid,
        call: Option<&Rc<Syscall>>,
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
                let writer = if is_writer { call.map(|call| (tid, call)) } else { None };
                let mut news = self.protect_again(pages, tasks);
                news.extend(self.attribute_changes(pages, writer, tasks));
                if let Some(call) = call.filter(|call| call.effect == Effect::Unknown) {
                    news.extend(self.remark_on_unknown_call(tid, call));
                }
                news
            }
        }
    }

    fn protect_again(&mut self, pages: &[AddrRange], tasks: &mut Tasks) -> Vec<News> {
        let memory = tasks.space(self.id).memory().clone();
        let runs = pages.iter().flat_map(|&pages| self.protection.baseline.runs(pages));
        let has_failed = |&run: &AddrRange| {
            self.protection.protect_mapped(run, &memory).is_err_and(|errno| errno != nix::Error::ESRCH)
        };
        // A call that the table does not know may have changed the mappings.
        let remapped: Vec<AddrRange> = runs.filter(has_failed).collect();
        remapped.into_iter().flat_map(|run| self.replace_pages(run, tasks)).collect()
    }

    /// Finds what was written to `pages` while they were unprotected, and by whom: by a system call that has
    /// its outputs there, or else by `writer`.
    fn attribute_changes(
        &mut self,
        pages: &[AddrRange],
        writer: Option<(Tid, &Rc<Syscall>)>,
        tasks: &mut Tasks,
    ) -> Vec<News> {
        let mut attribution = Attribution::new(self.id);
        let others = self.calls_in_flight(tasks);
        let others = others
            .iter()
            .map(|(tid, call)| (*tid, call))
            .filter(|&(tid, _)| Some(tid) != writer.map(|it| it.0));
        for (tid, call) in writer.into_iter().chain(others) {
            if call.reach().any(|bytes| self.protection.protects_any(bytes)) {
                attribution.add_call(tid, call);
            }
        }
        // A call can write its outputs with the values that they have, so it needs its pages, changed or not.
        let buffers = attribution
            .calls_reach()
            .map(|bytes| AddrRange { len: bytes.len.min(MAX_ATTRIBUTED_BYTES), ..bytes });
        let buffers: Vec<AddrRange> =
            buffers.flat_map(|bytes| self.protection.baseline.runs(pages_of(bytes))).collect();
        let (memory, mut differences) = (tasks.space(self.id).memory(), Differences::default());
        for &pages in pages.iter().chain(&buffers) {
            self.protection.baseline.compare(pages, memory, &mut differences);
        }
        let mut patches: BTreeMap<Addr, Patch> =
            differences.patches.into_iter().map(|it| (it.addr, it)).collect();
        let is_altered = |&page: &Addr| differences.altered.iter().any(|altered| altered.contains(page));
        for page in buffers.into_iter().flat_map(each_page).filter(|page| !is_altered(page)) {
            if let (false, Some(bytes)) = (patches.contains_key(&page), memory.vector(page_of(page))) {
                patches.insert(page, Patch { addr: page, old: bytes.clone(), new: bytes });
            }
        }
        let unknown_call = writer.filter(|(_, call)| !call.has_known_outputs());
        let owner = unknown_call
            .map(|(tid, call)| attribution.add_writer(Some(tid), Writer::Kernel(Some(call.clone()))));
        for (page, patch) in patches {
            attribution.share_out(patch, owner.map(|owner| (page, owner)).as_slice());
        }
        let mut news = self.take_in(attribution.finish(&self.protection));
        news.extend(
            self.report_unaccounted(Differences { patches: Vec::new(), altered: differences.altered }),
        );
        news
    }

    /// Comparing does not show a write that leaves the bytes as they were.
    fn remark_on_unknown_call(&self, tid: Tid, call: &Syscall) -> Vec<News> {
        let blind_spot = format!(
            "Protected pages were only compared around {call}, which tripline does not know, so a write of it \
             that changes nothing is not seen."
        );
        let mut news = vec![News::Remark(Remark::BlindSpot(blind_spot))];
        let cause = "A system call that tripline does not know was given a pointer into the place, and changed nothing";
        for argument in call.arguments {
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

    /// Keeps up with a finished call that has mapped or unmapped memory.
    pub(super) fn follow_remap(&mut self, remap: Remap, result: i64, tasks: &mut Tasks) -> Vec<News> {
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
            // A freed object whose memory has gone back to the kernel is no more.
            if instance.is_freed() {
                self.unprotect(&instance);
                continue;
            }
            match self.protection.add(&instance, tasks) {
                Err(why) => news.push(News::Unsafe(instance, why)),
                Ok(true) if was_mapped => news.push(News::Memory(instance, "mapped over")),
                Ok(false) if was_mapped => news.push(News::Memory(instance, "unmapped")),
                Ok(_) => {}
            }
        }
        news
    }
}
