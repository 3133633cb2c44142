//! The property: compares what a session has reported with what the world knows to have happened.
//!
//! Each promised write is a hit, a change, filtered, counted as lost, or inside a gap. Each hit and each change is a
//! real write. A gap excuses a write only if the world knows a reason for that kind of gap, and even then a value
//! that stays in memory must be found by comparing.

use super::fakes::Shared;
use super::request::{Request, Subject};
use super::world::calls::Life;
use super::world::space::BUFFER_LEN;
use super::world::stores::{Origin, Store};
use super::world::{FIRST, World};
use crate::model::{Change, Gap, GapKind, Hit, Summary, WatchSummary};
use std::ops::Range;

/// A watch, and the times at which the user could count on it.
#[derive(Debug)]
pub struct Promise {
    pub request: Request,
    pub spans: Vec<Range<u64>>,
    pub is_deleted: bool,
}

impl Promise {
    pub fn is_enabled(&self) -> bool {
        self.spans.last().is_some_and(|span| span.end == u64::MAX)
    }

    /// Whether the user was promised to hear of `store`.
    fn covers(&self, store: &Store, world: &World) -> bool {
        let Some(span) = self.spans.iter().find(|span| span.contains(&store.time)) else { return false };
        match self.request.subject {
            Subject::At(addr) => store.addr == addr && store.origin == Origin::Instruction,
            Subject::BehindPointer => store.pointee == Some(store.addr),
            // A new mapping is no write, and the user gets a warning instead.
            Subject::Buffer(addr) => {
                (addr..addr + BUFFER_LEN).contains(&store.addr) && store.origin != Origin::Mapping
            }
            Subject::Objects => {
                matches!(store.object, Some(Life::Since(birth)) if span.contains(&birth))
                    && world.spaces[store.space].exec_time < span.start
            }
        }
    }
}

/// What was reported, beside what really happened.
pub struct Outcome {
    pub world: Shared,
    pub promises: Vec<Promise>,
    pub hits: Vec<Hit>,
    pub changes: Vec<Change>,
    pub summary: Summary,
}

/// The least that the user must be told of a promised store.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owed {
    Hit,
    HitOrChange,
    /// The store is inside a gap.
    Nothing,
}

/// The value that the hit's store wrote, if that can be told. A debug register's trap has it as its CPU too.
pub fn value_of(hit: &Hit) -> Option<u64> {
    if hit.cpu == 0 {
        return hit.new.word();
    }
    assert!(
        hit.new.word().is_none_or(|new| new == u64::from(hit.cpu)),
        "{hit:?} has the value of another store"
    );
    Some(hit.cpu.into())
}

fn describe(hit: &Hit) -> String {
    format!("the hit of thread {} from {:?} to {:?}", hit.tid, hit.old.word(), hit.new.word())
}

/// The check of one watch.
struct WatchCheck<'a> {
    world: &'a World,
    outcome: &'a Outcome,
    promise: &'a Promise,
    totals: &'a WatchSummary,
}

impl WatchCheck<'_> {
    fn has_gap(&self, kind: GapKind) -> bool {
        self.outcome.summary.gaps.iter().any(|gap| gap.watch == Some(self.totals.watch) && gap.kind == kind)
    }

    /// Whether the watch can have protected pages, or be scanned.
    fn can_be_wide(&self) -> bool {
        matches!(self.promise.request.subject, Subject::Buffer(_) | Subject::Objects)
    }

    /// Whether the store is inside a gap for bytes that were only compared.
    fn is_only_compared(&self, store: &Store) -> bool {
        let may_be_scanned = self.world.may_scan_since.is_some_and(|since| since <= store.time);
        self.can_be_wide() && (may_be_scanned || store.has_bypassed) && self.has_gap(GapKind::Scan)
    }

    /// Whether the store is inside a gap for calls that were not seen. Once a uprobe has failed, a thread
    /// that lacks a breakpoint misses calls too.
    fn follows_missed_call(&self, store: &Store) -> bool {
        self.promise.request.subject == Subject::Objects
            && self.world.may_miss_calls_since.is_some_and(|since| since <= store.time)
            && (self.has_gap(GapKind::Call) || self.has_gap(GapKind::Thread))
    }

    /// Whether the store is inside the gap for an object that was made or freed just as its process was forked.
    fn follows_raced_fork(&self, store: &Store) -> bool {
        let is_stated =
            |gap: &Gap| gap.watch == Some(self.totals.watch) && gap.detail.contains("just as another forked");
        self.world.spaces[store.space].raced_blocks.borrow().contains(&store.addr)
            && self.outcome.summary.gaps.iter().any(is_stated)
    }

    fn owed(&self, store: &Store) -> Owed {
        let (space, is_compared) = (&self.world.spaces[store.space], self.is_only_compared(store));
        let needs_breakpoints = is_compared || !matches!(self.promise.request.subject, Subject::Buffer(_));
        let is_unarmed = store.excuse.is_some() && !self.outcome.summary.gaps.is_empty();
        if needs_breakpoints && is_unarmed
            || self.follows_missed_call(store)
            || self.follows_raced_fork(store)
        {
            Owed::Nothing
        } else if store.origin == Origin::Discard && store.is_amid_read {
            // The hit of the `read` stands for both, and has no values.
            Owed::Nothing
        } else if store.is_orphaned && store.is_amid_read && self.has_gap(GapKind::Scan) {
            // Two threads have written the word at once, and one was killed before it could be asked.
            Owed::Nothing
        } else if is_compared {
            // An untraced child can write before its first copy is taken.
            let has_copy = store.was_traced || store.tid == FIRST.leader();
            let lasts =
                store.value != 0 && space.word(store.addr) == store.value && !space.has_vanished.get();
            // `scan` leaves a probed word to its traps.
            if has_copy && lasts && !store.has_evaded_slot { Owed::HitOrChange } else { Owed::Nothing }
        } else if self.can_be_wide() && (store.is_orphaned || store.origin == Origin::Discard) {
            Owed::HitOrChange
        } else {
            Owed::Hit
        }
    }

    /// Checks that each hit is a store of its own, and returns the values of those stores.
    fn match_hits(&self) -> Vec<u64> {
        let mut hits: Vec<&Hit> =
            self.outcome.hits.iter().filter(|hit| hit.watch() == self.totals.watch).collect();
        assert_eq!(self.totals.hits, hits.len() as u64);
        // A hit without a value stands for any store that the others have left, and first for one that needs a hit.
        hits.sort_by_key(|hit| value_of(hit).is_none());
        let mut matched = Vec::new();
        for hit in hits {
            let is_shown = |store: &&Store| {
                (hit.tid, hit.part_addr()) == (store.tid.0, store.addr)
                    && matches!(store.origin, Origin::Instruction | Origin::Syscall)
                    && value_of(hit).is_none_or(|value| value == store.value)
                    && !matched.contains(&store.value)
            };
            let urgency = |store: &&Store| {
                let owed =
                    if self.promise.covers(store, self.world) { self.owed(store) } else { Owed::Nothing };
                (owed == Owed::Nothing, self.rules_out(store), owed != Owed::Hit)
            };
            let Some(store) = self.world.stores.iter().filter(is_shown).min_by_key(urgency) else {
                let nearby =
                    Vec::from_iter(self.world.stores.iter().filter(|store| store.addr == hit.part_addr()));
                panic!("{} is no store, or one that another hit shows: {nearby:?}", describe(hit));
            };
            self.check_hit(hit, store);
            matched.push(store.value);
        }
        matched
    }

    fn rules_out(&self, store: &Store) -> bool {
        self.promise.request.only_odd && store.value.is_multiple_of(2)
    }

    fn check_hit(&self, hit: &Hit, store: &Store) {
        let is_undecided = hit.undecided && !hit.new.is_complete();
        assert!(!self.rules_out(store) || is_undecided, "{store:?} passed the condition");
        match self.promise.request.subject {
            Subject::Buffer(_) if value_of(hit).is_some() && !self.is_only_compared(store) => {
                assert!(
                    hit.old.word().is_none_or(|old| old == store.old),
                    "{} is wrong about {store:?}",
                    describe(hit)
                );
            }
            Subject::Objects => {
                assert!(
                    store.object.is_some()
                        || self.follows_missed_call(store)
                        || self.follows_raced_fork(store),
                    "{store:?} is a hit in a free block"
                );
            }
            _ => {}
        }
    }

    /// Checks that each change shows a store, and returns the address and the new value of each.
    fn match_changes(&self) -> Vec<(u64, Option<u64>)> {
        let own = self.outcome.changes.iter().filter(|change| change.watch() == self.totals.watch);
        let changes: Vec<_> = own.map(|change| (change.part_addr(), change.new.word())).collect();
        let stores = &self.world.stores;
        if self.can_be_wide() {
            for &(addr, new) in &changes {
                let is_shown = |store: &Store| store.addr == addr && new.is_none_or(|new| new == store.value);
                assert!(stores.iter().any(is_shown), "a change of {addr:#x} to {new:?} was made up");
            }
        } else {
            let may_be_unseen =
                |store: &Store| store.excuse.is_some() || store.pointee.is_none() || store.value == 0;
            assert!(
                changes.is_empty() || stores.iter().any(may_be_unseen),
                "a change was made up: {changes:?}"
            );
        }
        changes
    }

    fn run(&self) {
        let (hits, mut changes) = (self.match_hits(), self.match_changes());
        let (mut missing, mut ruled_out) = (Vec::new(), Vec::new());
        for store in self.world.stores.iter().filter(|store| self.promise.covers(store, self.world)) {
            let change = changes.iter().position(|&change| change == (store.addr, Some(store.value)));
            match (self.owed(store), change) {
                _ if hits.contains(&store.value) => {}
                (Owed::Nothing, _) => {}
                (Owed::HitOrChange, Some(index)) => drop(changes.swap_remove(index)),
                _ if self.rules_out(store) => ruled_out.push(store),
                _ => missing.push(store),
            }
        }
        let WatchSummary { watch, lost, filtered, .. } = *self.totals;
        assert!(
            missing.len() as u64 <= lost && (missing.len() + ruled_out.len()) as u64 <= lost + filtered,
            "watch {watch} says nothing of some of {missing:?} and {ruled_out:?}. It has hits for {hits:?}, \
             the further changes {changes:?}, and the gaps {:?}",
            self.outcome.summary.gaps
        );
    }
}

pub fn check(outcome: &Outcome) {
    let (world, summary) = (&outcome.world.borrow(), &outcome.summary);
    assert_eq!(outcome.promises.len(), summary.watches.len());
    for (promise, totals) in outcome.promises.iter().zip(&summary.watches) {
        WatchCheck { world, outcome, promise, totals }.run();
    }
    assert_eq!(summary.changes, outcome.changes.len() as u64);
    assert_eq!(summary.complete, summary.lost + summary.changes == 0 && summary.gaps.is_empty());
}
