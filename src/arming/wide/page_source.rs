//! The `pages` backend as a [`WideSource`]: passes the loop's events on to [`Pages`], and turns its news into reports.

use super::page_writes::seen_write;
use super::pages::{Classify, News, Pages, Release};
use crate::arming::source::{Observation, Report, Reports, Source, WideSource};
use crate::model::{AddrRange, Backend, Error, GapKind, Instance, Remark, Result, SpaceId, Tid};
use crate::plan::{Capabilities, Obstacle, Planner, Wanted};
use crate::target::Tasks;
use std::os::fd::BorrowedFd;

pub struct PageSource {
    pages: Pages,
    /// The mappings that a syscall of the program needs unregistered. They are handed back once their instances
    /// are scanned.
    to_hand_back: Vec<(SpaceId, AddrRange)>,
}

impl PageSource {
    pub fn new(pages: Pages) -> Self {
        Self { pages, to_hand_back: Vec::new() }
    }

    fn report(&mut self, news: Vec<News>, tasks: &Tasks, out: &mut Reports) {
        let gap = |instance: &Instance, kind, cause: String| {
            Report::Remark(Remark::gap(Some(instance.watch), kind, cause))
        };
        let known = out.len();
        for each in news {
            match each {
                News::Write(write) => {
                    let observation =
                        seen_write(*write, tasks).map(|write| Observation::Access(write.into()));
                    out.extend(observation.map(Report::Observed));
                }
                News::Unsafe(instance, why) => out.push(Report::GaveUp(instance, why)),
                News::Memory(instance, what) => out.extend(instance.memory_warning(what).map(Report::Remark)),
                News::Missed(instance, cause) => out.push(gap(&instance, GapKind::Scan, cause.into())),
                News::Late(instance) => {
                    let label = &instance.placed.label;
                    let cause = format!(
                        "Memory was mapped at `{label}`, and could be written before it was protected"
                    );
                    out.push(gap(&instance, GapKind::Object, cause));
                }
                News::HandBack(space, range) => self.to_hand_back.push((space, range)),
                News::Remark(remark) => out.push(Report::Remark(remark)),
            }
        }
        if out.len() == known {
            self.finish_giving_up();
        }
    }
}

impl Source for PageSource {
    fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks, out: &mut Reports) {
        let news = self.pages.thread_stopped(tid, tasks);
        self.report(news, tasks, out);
    }

    fn before_release(&mut self, tid: Tid, release: Release, tasks: &mut Tasks, out: &mut Reports) {
        let news = self.pages.before_release(tid, release, tasks);
        self.report(news, tasks, out);
    }

    fn thread_ended(&mut self, space: SpaceId, tid: Tid, tasks: &mut Tasks, out: &mut Reports) {
        let news = self.pages.forget_thread(space, tid, tasks);
        self.report(news, tasks, out);
    }

    fn space_ended(&mut self, space: SpaceId, _: &mut Reports) {
        self.pages.forget_space(space);
    }

    fn tick(&mut self, tasks: &mut Tasks, out: &mut Reports) {
        let news = self.pages.tick(tasks);
        self.report(news, tasks, out);
    }

    fn check_finally(&mut self, only: Option<SpaceId>, tasks: &Tasks, out: &mut Reports) {
        let news = self.pages.audit_finally(only, tasks);
        self.report(news, tasks, out);
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.pages.readiness()
    }

    fn waiting_space(&self) -> Option<SpaceId> {
        self.pages.next_fault()
    }

    fn serve(&mut self, space: SpaceId, tasks: &mut Tasks, classify: Classify, out: &mut Reports) {
        let news = self.pages.serve(space, tasks, classify);
        self.report(news, tasks, out);
    }
}

impl WideSource for PageSource {
    fn backend(&self) -> Backend {
        Backend::Pages
    }

    fn check(&self, can: &Capabilities) -> Result<()> {
        can.protects_pages().map_err(|Obstacle { why, fix }| Error::new(why).with_hint(fix))
    }

    fn add(&mut self, wanted: &Wanted, _: &Planner, tasks: &mut Tasks) -> Result<()> {
        self.pages.add(&wanted.instance, tasks)
    }

    fn has(&self, instance: &Instance) -> bool {
        self.pages.has(instance)
    }

    fn remove(&mut self, instance: &Instance, tasks: &Tasks, out: &mut Reports) {
        let news = self.pages.remove(instance, tasks);
        // Further instances may be waiting to be scanned, so nothing is handed back yet.
        if !news.is_empty() {
            self.report(news, tasks, out);
        }
    }

    fn finish_giving_up(&mut self) {
        for (space, range) in self.to_hand_back.drain(..) {
            self.pages.hand_back(space, range);
        }
    }
}
