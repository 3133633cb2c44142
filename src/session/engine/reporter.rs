//! Turns what the engine finds into records: hits, warnings, a crash, and the summary.

use crate::hits::{Coverage, Ledger};
use crate::model::{Change, Event, Hit, Record, Remark, Summary, WatchId, WatchSummary};
use crate::plan::{Capabilities, TargetKind};
use crate::session::{Options, Output};
use crate::symbols::Search;
use crate::watch::{Announcement, Table};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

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
    /// With how many are kept for the end.
    last_hits: Option<(VecDeque<Hit>, usize)>,
    timestamps: bool,
    /// When watching began, on the clock of traps and on the wall's.
    start: (u64, SystemTime),
    /// The time between two, and that of the next from the start.
    heartbeat: Option<(Duration, Duration)>,
}

impl Reporter {
    pub fn new(
        out: Output,
        search: Search,
        can: Capabilities,
        options: &Options,
        start: (u64, SystemTime),
    ) -> Self {
        let Options { each_hit, live_totals, timestamps, .. } = *options;
        Self {
            out,
            coverage: Coverage::default(),
            search,
            can,
            each_hit,
            live_totals,
            moves: BTreeMap::new(),
            last_hits: options.last_hits.map(|most| (VecDeque::new(), most)),
            timestamps,
            start,
            heartbeat: options.heartbeat.map(|period| (period, period)),
        }
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.out
    }

    pub fn event(&mut self, mut event: Event) {
        if let Event::Hit(Hit { time_ns, wall_time, .. }) | Event::Change(Change { time_ns, wall_time, .. }) =
            &mut event
        {
            *wall_time = self.timestamps.then(|| self.start.1 + Duration::from_nanos(*time_ns));
        }
        match event {
            Event::Hit(_) if !self.each_hit => {}
            Event::Hit(hit) if let Some((kept, most)) = &mut self.last_hits => {
                kept.push_back(hit);
                kept.drain(..kept.len().saturating_sub(*most));
            }
            Event::Lost { watch, count } => self.out.lost(watch, count),
            event => self.out.event(event),
        }
    }

    pub fn announce(&mut self, Announcement { event, moved, .. }: Announcement) {
        match moved.filter(|_| !self.each_hit || self.last_hits.is_some()) {
            Some(watch) => *self.moves.entry(watch).or_default() += 1,
            None => self.event(event),
        }
    }

    /// Sends what was kept for the end: the counts of pointer moves, and the hits of `--last`.
    pub fn finish(&mut self, table: &Table) {
        for (watch, moves) in std::mem::take(&mut self.moves) {
            let (label, s) = (table.watch(watch).spec.label(), if moves == 1 { "" } else { "s" });
            self.out.note(format!("watch {watch} followed `{label}` through {moves} move{s} of its pointer"));
        }
        for hit in self.last_hits.take().into_iter().flat_map(|(kept, _)| kept) {
            self.out.event(Event::Hit(hit));
        }
    }

    pub fn remark(&mut self, remark: Remark, table: &Table) {
        if let Some(warning) = self.coverage.take_in(remark, || table.enabled()) {
            self.out.event(Event::Warning(warning));
        }
    }

    pub fn flush(&mut self) {
        for warning in self.search.take_warnings() {
            if let Some(warning) = self.coverage.take_in(Remark::Warning(warning), Vec::new) {
                self.out.event(Event::Warning(warning));
            }
        }
        self.out.flush();
    }

    /// Gives the totals so far to whoever wants them by `now`. `covered` is as for the summary.
    pub fn tick(&mut self, now: u64, ledger: &Ledger, table: &Table, covered: u64) {
        const CLOCK_STEP: Duration = Duration::from_millis(100);
        let (elapsed, time) = (Duration::from_nanos(now - self.start.0), SystemTime::now());
        // The wall's clock is set now and then, and goes on while the machine sleeps.
        let drift = time.duration_since(self.start.1 + elapsed).unwrap_or_else(|behind| behind.duration());
        if drift > CLOCK_STEP {
            self.start.1 = time - elapsed;
        }
        if self.live_totals {
            self.out.push(Record::Progress(self.summary(ledger, table, covered)));
        }
        if let Some((period, due)) = self.heartbeat.filter(|&(_, due)| due <= elapsed) {
            self.heartbeat = Some((period, (due + period).max(elapsed)));
            let totals = self.summary(ledger, table, covered);
            self.out.push(Record::Heartbeat { time, time_ns: now - self.start.0, totals });
        }
        self.flush();
    }

    /// `covered` is the number of threads or CPUs that were armed.
    pub fn summary(&self, ledger: &Ledger, table: &Table, covered: u64) -> Summary {
        let gaps = self.coverage.gaps(|watch| !table.was_refused(watch));
        let of_watch = |watch| WatchSummary {
            is_silent: table.watch(watch).is_silent,
            ..ledger.summarize(watch, table.watch(watch).spec.text())
        };
        let watches: Vec<_> = table.watches().map(of_watch).collect();
        let covered = Some(covered);
        let (threads, cpus) = match self.can.target {
            TargetKind::Kernel => (None, covered),
            TargetKind::Untraced(_) if self.can.counts_only => (None, None),
            _ => (covered, None),
        };
        Summary {
            hits: watches.iter().map(|watch| watch.hits).sum(),
            lost: ledger.lost(),
            complete: ledger.lost() == 0 && ledger.changes() == 0 && gaps.is_empty(),
            blind_spots: self.coverage.blind_spots(&gaps),
            gaps,
            changes: ledger.changes(),
            overhead: None,
            threads,
            cpus,
            counted_only: self.can.counts_only,
            watches,
        }
    }
}
