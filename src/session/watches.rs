//! The watch table: what the user asked for, and what each watch has counted.

use super::announce::Announced;
use super::engine::Engine;
use super::space::SpaceId;
use crate::arch;
use crate::model::{Error, Hit, Modes, Result, SiteCounts, WatchRow, WatchSummary};
use crate::sizer::Place;
use crate::spec::{Command, Spec};
use std::collections::VecDeque;
use std::rc::Rc;

const REMEMBERED_WRITES: usize = 3;

pub struct Watch {
    pub spec: Spec,
    pub pin: bool,
    /// A reported hit holds its thread and ends `run`.
    pub stops: bool,
    pub block: Option<Rc<[Command]>>,
    pub enabled: bool,
    pub deleted: bool,
    /// Made from what was in scope at a stop, so it cannot be resolved again.
    pub scoped: Option<Rc<Place>>,
    /// For a scoped watch on a local variable: the thread and frame address of its one call.
    pub scoped_call: Option<(i32, u64)>,
    /// It was first found in a library.
    pub in_library: bool,
    pub announced: Announced,
    pub ever_armed: bool,
    pub totals: WatchSummary,
    pub sites: SiteCounts,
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
            sites: SiteCounts::default(),
            last_writes: VecDeque::new(),
        }
    }

    pub fn count(&mut self, hit: &Hit) {
        self.totals.hits += 1;
        if !self.sites.count(&hit.stack) {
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
            for &number in &numbers {
                self.disarm(number);
            }
            self.watches.truncate(first as usize - 1);
        }
        result
    }

    pub fn sees_system_calls(&self) -> bool {
        self.abilities.kernel_mode && arch::SEES_KERNEL_ACCESS
    }

    pub fn modes(&self, number: u32) -> Modes {
        let widest = if self.is_kernel() {
            Modes::KERNEL
        } else {
            Modes { user: true, kernel: self.sees_system_calls() }
        };
        self.watch(number).spec.modes.unwrap_or(widest)
    }

    /// Ends a watch whose place is gone from a space, or must not be watched. The caller programs the seats.
    pub fn retire(&mut self, id: SpaceId, number: u32, reason: String) {
        self.space_mut(id).remove_watch(number);
        self.watch_mut(number).enabled = false;
        self.announce_disarmed(number, reason);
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
}
