//! Keeps the books: every trap is reported, filtered or lost, and whatever else is unseen is said.

use super::engine::Engine;
use super::traps::Watched;
use super::watches::Watch;
use crate::model::{Error, Event, Method, Summary, WatchSummary};
use rustc_hash::FxHashSet;

/// Past these, a session that keeps going wrong says no more.
const MAX_WARNINGS: usize = 1000;
const MAX_BLIND_SPOTS: usize = 100;

/// The totals of a session, beyond those of each watch.
#[derive(Default)]
pub struct Counts {
    pub reported: u64,
    pub skipped: u64,
    pub lost: u64,
    pub changes: u64,
    pub seats_covered: u64,
    pub blind_spots: Vec<String>,
    warned: FxHashSet<String>,
}

impl Engine {
    /// Gives each warning once.
    pub fn warn(&mut self, warning: Error) {
        let warned = &mut self.counts.warned;
        if warned.len() < MAX_WARNINGS && warned.insert(warning.message().to_owned()) {
            self.out.event(Event::Warning(warning));
        }
    }

    pub fn blind_spot(&mut self, sentence: impl Into<String>) {
        let (sentence, known) = (sentence.into(), &mut self.counts.blind_spots);
        if known.len() < MAX_BLIND_SPOTS && !known.contains(&sentence) {
            known.push(sentence);
        }
    }

    pub fn count_lost(&mut self, watch: Option<u32>, count: u64) {
        self.counts.lost += count;
        if let Some(number) = watch {
            self.watch_mut(number).totals.lost += count;
        }
        self.out.lost(watch, count);
    }

    /// Takes in what the kernel has counted without reporting.
    pub fn take_tallies(&mut self) {
        for (breakpoint, tally) in self.arming.take_tallies() {
            let Some(armed) = self.breakpoints.get(breakpoint) else { continue };
            // A watch that was refused after all is gone from the table.
            let known = self.watches.len() as u32;
            let watches: Vec<Watched> = armed.watches().filter(|each| each.watch <= known).collect();
            for &Watched { binding, watch, .. } in &watches {
                let totals = &mut self.watch_mut(watch).totals;
                totals.filtered += tally.filtered;
                totals.hits += tally.counted;
                for binding in self.spaces.values_mut().filter_map(|space| space.bindings.get_mut(&binding)) {
                    binding.history.record_unseen(tally, binding.shown.len);
                }
            }
            match watches[..] {
                _ if tally.lost == 0 => {}
                [] => {}
                [only] => self.count_lost(Some(only.watch), tally.lost),
                _ => self.count_lost(None, tally.lost),
            }
        }
    }

    pub fn summary(&self) -> Summary {
        let summarize = |(watch, number): (&Watch, u32)| WatchSummary {
            watch: number,
            sites: watch.sites.busiest_first(),
            ..watch.totals.clone()
        };
        let watches: Vec<WatchSummary> = self.watches.iter().zip(1..).map(summarize).collect();
        let is_exact = !(self.method == Method::Sample && self.options.count_only);
        Summary {
            hits: watches.iter().map(|watch| watch.hits).sum(),
            lost: self.counts.lost,
            complete: self.counts.lost == 0 && self.counts.changes == 0,
            blind_spots: self.counts.blind_spots.clone(),
            gaps: Vec::new(),
            changes: self.counts.changes,
            threads: Some(self.counts.seats_covered).filter(|_| !self.is_kernel() && is_exact),
            cpus: Some(self.counts.seats_covered).filter(|_| self.is_kernel()),
            counted_only: self.options.count_only,
            watches,
        }
    }
}
