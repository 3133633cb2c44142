//! Turns what the engine finds into records: hits, warnings, a crash, and the summary.

use super::{Options, Output};
use crate::hits::{Coverage, Hits};
use crate::model::{Event, Remark, Summary, WatchId};
use crate::plan::Capabilities;
use crate::symbols::Search;
use crate::watch::{Announcement, Table};
use std::collections::BTreeMap;

pub struct Reporter {
    out: Output,
    coverage: Coverage,
    /// It gathers warnings about debug files as they are opened.
    search: Search,
    can: Capabilities,
    each_hit: bool,
    live_totals: bool,
    /// How often each watch has followed its pointer, where that is not told each time.
    moves: BTreeMap<WatchId, u64>,
}

impl Reporter {
    pub fn new(out: Output, search: Search, can: Capabilities, options: &Options) -> Self {
        let Options { each_hit, live_totals, .. } = *options;
        Self {
            out,
            coverage: Coverage::default(),
            search,
            can,
            each_hit,
            live_totals,
            moves: BTreeMap::new(),
        }
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.out
    }

    pub fn event(&mut self, event: Event) {
        match event {
            Event::Hit(_) if !self.each_hit => {}
            Event::Lost { watch, count } => self.out.lost(watch, count),
            event => self.out.event(event),
        }
    }

    pub fn announce(&mut self, Announcement { event, moved, .. }: Announcement) {
        match moved.filter(|_| !self.each_hit) {
            Some(watch) => *self.moves.entry(watch).or_default() += 1,
            None => self.event(event),
        }
    }

    pub fn tell_of_moves(&mut self, table: &Table) {
        for (watch, moves) in std::mem::take(&mut self.moves) {
            let (label, s) = (table.watch(watch).spec.label(), if moves == 1 { "" } else { "s" });
            self.out.note(format!("watch {watch} followed `{label}` through {moves} move{s} of its pointer"));
        }
    }

    pub fn remark(&mut self, remark: Remark, table: &Table) {
        if let Some(warning) = self.coverage.take_in(remark, || table.enabled()) {
            self.out.event(Event::Warning(warning));
        }
    }

    /// For a watch that was refused after all.
    pub fn forget(&mut self, watch: WatchId) {
        self.coverage.forget(watch);
    }

    pub fn flush(&mut self) {
        for warning in self.search.take_warnings() {
            if let Some(warning) = self.coverage.take_in(Remark::Warning(warning), Vec::new) {
                self.out.event(Event::Warning(warning));
            }
        }
        self.out.flush();
    }

    /// Whether a live table wants the totals as they grow.
    pub fn shows_progress(&self) -> bool {
        self.live_totals
    }

    /// `covered` is the number of threads or CPUs that were armed.
    pub fn summary(&self, hits: &Hits, table: &Table, covered: u64) -> Summary {
        let (ledger, gaps) = (hits.ledger(), self.coverage.gaps());
        let watches: Vec<_> =
            table.watches().map(|watch| ledger.summarize(watch, table.watch(watch).spec.text())).collect();
        let covered = Some(covered);
        let (threads, cpus) = match self.can {
            Capabilities { watches_kernel: true, .. } => (None, covered),
            Capabilities { untraced: Some(_), counts_only: true, .. } => (None, None),
            _ => (covered, None),
        };
        Summary {
            hits: watches.iter().map(|watch| watch.hits).sum(),
            lost: ledger.lost(),
            complete: ledger.lost() == 0 && ledger.changes() == 0 && gaps.is_empty(),
            gaps,
            blind_spots: self.coverage.blind_spots(),
            changes: ledger.changes(),
            threads,
            cpus,
            counted_only: self.can.counts_only,
            watches,
        }
    }
}
