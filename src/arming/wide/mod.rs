//! The backends for what the debug registers cannot hold: `pages` where it works, and otherwise `scan`.

mod pages;
mod scan;
mod snapshot;

pub use pages::{Classify, PageWrite, Release, Writer, may_protect, page_len};
pub use scan::{Difference, Scanner, translated};
pub use snapshot::Snapshot;

use crate::model::{Backend, Error, GapKind, Instance, Placed, Remark, SpaceId, Tid, ValueId, WatchId};
use crate::plan::{Capabilities, Obstacle};
use crate::target::Tasks;
use pages::{News, Pages};
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

#[derive(Default)]
pub struct WideBackends {
    pages: Pages,
    scanner: Scanner,
    /// Why some of a watch's instances are scanned, and whether that holds for all that follow.
    reasons: FxHashMap<WatchId, (Error, bool)>,
    /// The period that the user was last told of.
    told_period_ns: u64,
    writes: Vec<PageWrite>,
    remarks: Vec<Remark>,
    /// Those that were protected when they were announced, and are scanned now.
    demoted: Vec<Rc<Instance>>,
}

impl From<Obstacle> for Error {
    fn from(Obstacle { why, fix }: Obstacle) -> Self {
        Self::new(why).with_hint(fix)
    }
}

fn how_often(period_ns: u64) -> String {
    match period_ns as f64 / 1e9 {
        seconds if seconds < 0.6 => format!("{:.0} times a second", 1.0 / seconds),
        seconds => format!("every {seconds:.1} s"),
    }
}

fn memory_warning(instance: &Instance, what: &str) -> Remark {
    let warning = Error::new(format!(
        "the memory of watch {}, `{}`, was {what}",
        instance.watch, instance.placed.label
    ));
    Remark::Warning(warning.with_hint("the watch stays at that address, whatever comes to lie there"))
}

impl WideBackends {
    /// With `heir_of`, it is a forked child's copy of that value.
    pub fn begin(
        &mut self,
        instance: &Rc<Instance>,
        heir_of: Option<ValueId>,
        can: &Capabilities,
        tasks: &mut Tasks,
    ) {
        let standing =
            self.reasons.get(&instance.watch).filter(|(_, lasts)| *lasts).map(|(why, _)| why.clone());
        let protected = match (standing, can.protects_pages()) {
            (Some(why), _) => Err((why, true)),
            (None, Err(obstacle)) => Err((obstacle.into(), false)),
            // A process whose last thread has ended writes nothing more.
            (None, Ok(())) if tasks.threads_of(instance.space).is_empty() => return,
            (None, Ok(())) => self.pages.add(instance, tasks).map_err(|why| (why, false)),
        };
        match protected {
            Ok(()) if instance.backing.is_some_and(|backing| backing.shared) => {
                self.remarks.push(Remark::BlindSpot(format!(
                    "`{}` lies in shared memory: writes by a process that is not watched show only as changes.",
                    instance.placed.label
                )));
            }
            Ok(()) => {}
            Err(reason) => self.scan(instance, heir_of, reason, tasks),
        }
    }

    fn scan(
        &mut self,
        instance: &Rc<Instance>,
        heir_of: Option<ValueId>,
        reason: (Error, bool),
        tasks: &Tasks,
    ) {
        log::debug!("watch {} is scanned: {}", instance.watch, reason.0);
        if let Some(object) = &instance.object {
            let fate = if instance.is_freed() { "were not watched" } else { "were only compared" };
            let cause = format!("Some objects had no slot, and {fate}, as {}", reason.0);
            let gap = Remark::gap(Some(instance.watch), GapKind::Object, cause);
            self.remarks.push(gap.about(format!("object {}", object.nth)));
        }
        // Comparing cannot tell the allocator's writes from the program's.
        if instance.is_freed() {
            return;
        }
        self.scanner.add(instance, heir_of, tasks);
        let known = self.reasons.insert(instance.watch, reason.clone());
        if known.is_none_or(|(why, _)| why.message() != reason.0.message()) {
            self.told_period_ns = self.scanner.period_ns();
            let (rate, why) = (how_often(self.told_period_ns), reason.0);
            let cause =
                format!("The bytes were only compared, {rate}, so a writer can have gone unnamed: {why}");
            self.remarks.push(Remark::gap(Some(instance.watch), GapKind::Scan, cause));
        }
    }

    pub fn renew(&mut self, instance: &Instance, tasks: &Tasks) {
        self.scanner.renew(instance, tasks);
    }

    pub fn end(&mut self, instance: &Rc<Instance>, tasks: &Tasks) {
        let news = self.pages.remove(instance, tasks);
        self.take_in(news, tasks);
        self.scanner.remove(instance, tasks);
    }

    /// For a watch that was refused after all, and whose number will be used again.
    pub fn forget(&mut self, watch: WatchId) {
        self.reasons.remove(&watch);
    }

    /// Scans a protected instance from now on, and the watch's later ones too.
    pub fn demote(&mut self, instance: &Rc<Instance>, why: Error, tasks: &Tasks) {
        if self.pages.has(instance) {
            let (watch, label) = (instance.watch, &instance.placed.label);
            let warning =
                Error::new(format!("watch {watch}, `{label}`, is only compared from now on: {why}"));
            self.remarks.push(Remark::Warning(warning.with_hint(why.hint().unwrap_or_default())));
            // The copy comes first, so that no write gets past both.
            self.scan(instance, None, (why, true), tasks);
            let news = self.pages.remove(instance, tasks);
            self.take_in(news, tasks);
            let is_told = |other: &Rc<Instance>| other.watch == watch && other.object.is_some();
            if !instance.is_freed() && !self.demoted.iter().any(is_told) {
                self.demoted.push(instance.clone());
            }
        }
    }

    /// Fills in what covers a wide place. One in a call has no `instance` until the call comes.
    pub fn describe(&self, placed: &mut Placed, instance: Option<&Instance>, can: &Capabilities) {
        let why = match instance {
            Some(it) if self.scanner.has(it) => self.reasons.get(&it.watch).map(|(why, _)| why.clone()),
            Some(it) if self.pages.has(it) || !it.is_freed() => None,
            _ => can.protects_pages().err().map(Error::from),
        };
        placed.slots.clear();
        placed.backend = Some(if why.is_some() { Backend::Scan } else { Backend::Pages });
        if let Some(why) = why {
            let rate = how_often(self.scanner.period_ns());
            placed.notes.push(format!("compared {rate}, so a writer is named only if it comes again: {why}"));
            placed.notes.extend(why.hint().map(|fix| format!("to see every write: {fix}")));
        }
    }

    pub fn scanner(&mut self) -> &mut Scanner {
        &mut self.scanner
    }

    pub fn next_scan_ns(&self) -> Option<u64> {
        self.scanner.due_ns()
    }

    /// As [`Scanner::end_round`]. The user is told when rounds have become much rarer.
    pub fn end_round(&mut self, start: u64, end: u64) {
        self.scanner.end_round(start, end);
        let period_ns = self.scanner.period_ns();
        if period_ns > 3 * self.told_period_ns {
            self.told_period_ns = period_ns;
            let cause =
                format!("To keep its cost down, comparing was at times done only {}", how_often(period_ns));
            let gap = |&watch: &WatchId| Remark::gap(Some(watch), GapKind::Scan, cause.clone());
            self.remarks.extend(self.reasons.keys().map(gap));
        }
    }

    /// Readable when [`next_fault`](Self::next_fault) may give something.
    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.pages.readiness()
    }

    /// A space in which some thread waits for tripline.
    pub fn next_fault(&self) -> Option<SpaceId> {
        self.pages.next_fault()
    }

    /// Lets one write through in `space`. It is told of at its thread's next stop.
    pub fn serve(&mut self, space: SpaceId, tasks: &mut Tasks, classify: Classify) {
        let news = self.pages.serve(space, tasks, classify);
        self.take_in(news, tasks);
    }

    pub fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks) {
        let news = self.pages.thread_stopped(tid, tasks);
        self.take_in(news, tasks);
    }

    /// Makes sure that what a held thread does next works as it does unwatched. Tells whether there is news.
    pub fn before_release(&mut self, tid: Tid, release: Release, tasks: &mut Tasks) -> bool {
        let news = self.pages.before_release(tid, release, tasks);
        let has_news = !news.is_empty();
        self.take_in(news, tasks);
        has_news
    }

    pub fn thread_ended(&mut self, space: SpaceId, tid: Tid, tasks: &mut Tasks) {
        let news = self.pages.forget_thread(space, tid, tasks);
        self.take_in(news, tasks);
    }

    pub fn space_ended(&mut self, space: SpaceId) {
        self.pages.forget_space(space);
    }

    /// Checks some more of the protected pages.
    pub fn tick(&mut self, tasks: &mut Tasks) {
        let news = self.pages.tick(tasks);
        self.take_in(news, tasks);
    }

    /// Checks all the protected pages of a space that is about to end, or at the end of the run those of all.
    pub fn audit_finally(&mut self, only: Option<SpaceId>, tasks: &Tasks) {
        let news = self.pages.audit_finally(only, tasks);
        self.take_in(news, tasks);
    }

    fn take_in(&mut self, news: Vec<News>, tasks: &Tasks) {
        for each in news {
            match each {
                News::Write(write) => self.writes.push(*write),
                News::Unsafe(instance, why) => self.demote(&instance, why, tasks),
                News::Memory(instance, _) if instance.is_freed() => {}
                News::Memory(instance, what) => self.remarks.push(memory_warning(&instance, what)),
                News::Missed(instance, cause) => {
                    self.remarks.push(Remark::gap(Some(instance.watch), GapKind::Scan, cause));
                }
                News::HandBack(space, range) => self.pages.hand_back(space, range),
                News::Remark(remark) => self.remarks.push(remark),
                News::Late(instance) => {
                    let label = &instance.placed.label;
                    let cause = format!(
                        "Memory was mapped at `{label}`, and could be written before it was protected"
                    );
                    self.remarks.push(Remark::gap(Some(instance.watch), GapKind::Object, cause));
                }
            }
        }
    }

    /// Whether there are writes or differences to take.
    pub fn has_seen_any(&self) -> bool {
        !self.writes.is_empty() || self.scanner.has_differences()
    }

    pub fn take_writes(&mut self) -> Vec<PageWrite> {
        std::mem::take(&mut self.writes)
    }

    pub fn take_remarks(&mut self) -> Vec<Remark> {
        self.remarks.extend(self.scanner.take_unmapped().iter().map(|it| memory_warning(it, "unmapped")));
        std::mem::take(&mut self.remarks)
    }

    pub fn take_demoted(&mut self) -> Vec<Rc<Instance>> {
        std::mem::take(&mut self.demoted)
    }
}
