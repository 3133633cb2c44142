//! The watch table: what the user asked for, and what each watch has counted.

use super::engine::Engine;
use crate::model::{Error, Event, Hit, Method, Modes, Result, Site, Summary, WatchRow, WatchSummary};
use crate::spec::{Command, Spec};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::rc::Rc;

/// The summary keeps this many stacks for each watch, so that memory stays flat.
const MAX_SITES: usize = 10_000;
const REMEMBERED_WRITES: usize = 3;

/// What the user has last been told of a watch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Announced {
    Nothing,
    Pending,
    Armed,
    Disarmed,
}

pub struct Watch {
    pub spec: Spec,
    pub pin: bool,
    /// A reported hit holds its thread and ends `run`.
    pub stops: bool,
    pub block: Option<Rc<[Command]>>,
    pub enabled: bool,
    pub deleted: bool,
    /// Made from what was in scope at a stop, so it cannot be resolved again.
    pub scoped: Option<Rc<crate::size::Place>>,
    /// For a scoped watch on a local variable: the thread and frame address of its one call.
    pub scoped_call: Option<(i32, u64)>,
    /// It was first found in a library.
    pub in_library: bool,
    pub announced: Announced,
    pub ever_armed: bool,
    pub totals: WatchSummary,
    sites: FxHashMap<u64, Site>,
    pub last_writes: VecDeque<Hit>,
}

impl Watch {
    pub fn new(spec: Spec, pin: bool, stops: bool, block: Option<Rc<[Command]>>) -> Self {
        Self {
            totals: WatchSummary { spec: spec.text().to_owned(), ..WatchSummary::default() },
            spec,
            pin,
            stops,
            block,
            enabled: true,
            deleted: false,
            scoped: None,
            scoped_call: None,
            in_library: false,
            announced: Announced::Nothing,
            ever_armed: false,
            sites: FxHashMap::default(),
            last_writes: VecDeque::new(),
        }
    }

    pub fn count(&mut self, hit: &Hit) {
        self.totals.hits += 1;
        if self.sites.len() < MAX_SITES || self.sites.contains_key(&hit.stack.id) {
            self.sites
                .entry(hit.stack.id)
                .or_insert_with(|| Site { count: 0, stack: hit.stack.clone() })
                .count += 1;
        } else {
            self.totals.other_sites += 1;
        }
        if hit.access.writes() {
            self.last_writes.drain(..(self.last_writes.len() + 1).saturating_sub(REMEMBERED_WRITES));
            self.last_writes.push_back(hit.clone());
        }
    }
}

impl Engine {
    pub fn watch(&self, number: u32) -> &Watch {
        &self.watches[number as usize - 1]
    }

    pub fn watch_mut(&mut self, number: u32) -> &mut Watch {
        &mut self.watches[number as usize - 1]
    }

    pub fn enabled_watches(&self) -> Vec<u32> {
        (1..=self.watches.len() as u32).filter(|&number| self.watch(number).enabled).collect()
    }

    /// The number of a watch that the user named.
    pub fn existing(&self, number: u64) -> Result<u32> {
        let watch = (number as usize).checked_sub(1).and_then(|index| self.watches.get(index));
        let missing = || {
            Error::new(format!("there is no watch {}", number as i64)).with_hint("`list` shows the watches")
        };
        watch.filter(|watch| !watch.deleted).map(|_| number as u32).ok_or_else(missing)
    }

    /// Adds and arms watches, all or none. The target's threads must be held.
    pub fn add_watches(&mut self, watches: Vec<Watch>) -> Result<()> {
        let first = self.watches.len() as u32 + 1;
        self.watches.extend(watches);
        let numbers: Vec<u32> = (first..=self.watches.len() as u32).collect();
        let result = numbers
            .iter()
            .try_for_each(|&number| self.check_request(number))
            .and_then(|()| self.arm_watches(&numbers));
        if result.is_err() {
            numbers.iter().for_each(|&number| self.disarm(number));
            self.watches.truncate(first as usize - 1);
        }
        result
    }

    fn check_request(&self, number: u32) -> Result<()> {
        let Watch { spec, stops, .. } = self.watch(number);
        let refusal = match spec.modes {
            _ if *stops && self.is_kernel() => Error::new("the kernel cannot be stopped at a hit")
                .with_hint("use `trace`, or leave --on-hit out"),
            _ if *stops && self.method == Method::Sample => {
                Error::new("--method sample cannot hold a thread at a hit")
                    .with_hint("use --method bpf or ptrace, or `trace`")
            }
            Some(Modes { kernel: false, .. }) if self.is_kernel() => {
                Error::new("user code never touches kernel memory, so `:u` would see nothing")
                    .with_hint("leave it out")
            }
            Some(Modes { kernel: true, .. }) if !self.is_kernel() && !self.sees_system_calls() => {
                Error::new(format!("`:k` asks for the kernel's accesses, but {}", self.why_no_system_calls()))
                    .with_hint("leave it out; an unseen write then shows as a change")
            }
            _ => return Ok(()),
        };
        Err(spec.blame(refusal))
    }

    pub fn sees_system_calls(&self) -> bool {
        self.abilities.kernel_mode && crate::arch::SEES_KERNEL_ACCESS
    }

    pub fn why_no_system_calls(&self) -> &'static str {
        match crate::arch::SEES_KERNEL_ACCESS {
            true => "seeing them takes root, CAP_PERFMON or perf_event_paranoid at most 1",
            false => "the kernel does not report them on this processor",
        }
    }

    pub fn modes(&self, number: u32) -> Modes {
        let widest = match self.is_kernel() {
            true => Modes { user: false, kernel: true },
            false => Modes { user: true, kernel: self.sees_system_calls() },
        };
        self.watch(number).spec.modes.unwrap_or(widest)
    }

    /// Frees a watch's slots everywhere. Hits that it has already taken are reported first.
    pub fn disarm(&mut self, number: u32) {
        self.drain_all();
        self.flush_unfinished(|_| true);
        self.watch_mut(number).enabled = false;
        for id in self.watched_spaces() {
            self.space_mut(id).remove_watch(number);
            self.reseat_or_warn(id);
        }
        self.take_tallies();
    }

    pub fn announce_disarmed(&mut self, watch: u32, reason: String) {
        if std::mem::replace(&mut self.watch_mut(watch).announced, Announced::Disarmed) != Announced::Disarmed
        {
            self.out.event(Event::Disarmed { watch, reason });
        }
    }

    pub fn announce_pending(&mut self, watch: u32, reason: String) {
        if std::mem::replace(&mut self.watch_mut(watch).announced, Announced::Pending) != Announced::Pending {
            self.out.event(Event::Pending { watch, reason });
        }
    }

    pub fn watch_rows(&self) -> Vec<WatchRow> {
        let row = |(watch, number): (&Watch, u32)| {
            (!watch.deleted).then(|| WatchRow {
                watch: number,
                spec: watch.totals.spec.clone(),
                enabled: watch.enabled,
                hits: watch.totals.hits,
            })
        };
        self.watches.iter().zip(1..).filter_map(row).collect()
    }

    pub fn summary(&self) -> Summary {
        let summarize = |(watch, number): (&Watch, u32)| {
            let mut sites: Vec<Site> = watch.sites.values().cloned().collect();
            sites.sort_by_key(|site| (std::cmp::Reverse(site.count), site.stack.id));
            WatchSummary { watch: number, sites, ..watch.totals.clone() }
        };
        let watches: Vec<WatchSummary> = self.watches.iter().zip(1..).map(summarize).collect();
        let is_exact = !(self.method == Method::Sample && self.options.count_only);
        Summary {
            hits: watches.iter().map(|watch| watch.hits).sum(),
            lost: self.lost,
            complete: self.lost == 0 && self.changes == 0,
            blind_spots: self.blind_spots.clone(),
            changes: self.changes,
            threads: Some(self.seats_covered).filter(|_| !self.is_kernel() && is_exact),
            cpus: Some(self.seats_covered).filter(|_| self.is_kernel()),
            counted_only: self.options.count_only,
            watches,
        }
    }
}
