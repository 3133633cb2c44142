//! The `scan` backend: keeps a copy of each place, and compares it with memory from time to time.

use super::snapshot::Snapshot;
use crate::model::{Addr, AddrRange, Bytes, Contents, Instance, Moment, ValueId};
use crate::plan::USUAL_TRAP_DELAY_NS;
use crate::target::Tasks;
use rustc_hash::FxHashMap;
use std::rc::Rc;

const SHORTEST_PERIOD_NS: u64 = 100_000_000;
/// Comparing takes no more than one part in this many of the time.
const SHARE: u64 = 10;

/// A place as it was, and as it has been found.
pub struct Difference {
    /// Several where memory is shared. The addresses are the first one's.
    pub instances: Vec<Rc<Instance>>,
    pub old: Snapshot,
    pub new: Snapshot,
}

impl Contents for Difference {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes {
        if moment == Moment::Old { &self.old } else { &self.new }.bytes(range)
    }
}

struct Scanned {
    instances: Vec<Rc<Instance>>,
    snapshot: Snapshot,
    /// How long its last reading took.
    cost_ns: u64,
    was_whole: bool,
    /// The snapshot may already hold the writes of traps up to this time.
    ahead_until_ns: u64,
}

impl Scanned {
    /// What has changed outside `kept`, and whether some of it has ceased to be readable.
    fn compare(&mut self, kept: &[AddrRange], tasks: &Tasks) -> (Option<Difference>, bool) {
        let old = self.snapshot.clone();
        let is_unmapped = self.refresh(kept, tasks);
        let has_changed = old.changes(&self.snapshot).next().is_some();
        let difference = || Difference { instances: self.instances.clone(), old, new: self.snapshot.clone() };
        (has_changed.then(difference), is_unmapped)
    }

    /// Tells whether some of it has ceased to be readable.
    fn refresh(&mut self, kept: &[AddrRange], tasks: &Tasks) -> bool {
        let (start, first) = (tasks.now(), &self.instances[0]);
        let Some(memory) = tasks.find_space(first.space).map(|space| space.memory()) else { return false };
        let is_whole = self.snapshot.refresh(memory, kept);
        self.cost_ns = tasks.now() - start;
        let ends = first.range.iter().flat_map(|range| [range.addr, range.end() - 1]);
        std::mem::replace(&mut self.was_whole, is_whole)
            && !is_whole
            && ends.into_iter().any(|it| memory.is_unmapped(it))
    }
}

#[derive(Default)]
pub struct Scanner {
    places: FxHashMap<ValueId, Scanned>,
    found: Vec<Difference>,
    unmapped: Vec<Rc<Instance>>,
    due_ns: u64,
    /// What the last round cost besides reading: telling of changes, and moving probes.
    overhead_ns: u64,
}

fn offset_in(instance: &Instance, addr: Addr) -> u64 {
    addr.wrapping_offset_from(instance.range.unwrap_or_default().addr)
}

/// `addr` in `from`, as an address in `to`, which has the same bytes.
pub fn translated(addr: Addr, from: &Instance, to: &Instance) -> Addr {
    to.range.unwrap_or_default().addr.wrapping_add(offset_in(from, addr))
}

impl Scanner {
    /// With `heir_of`, it is a forked child's copy of that value.
    pub fn add(&mut self, instance: &Rc<Instance>, heir_of: Option<ValueId>, tasks: &Tasks) {
        let Some((value, range)) = instance.value_id().zip(instance.range) else { return };
        if let Some(scanned) = self.places.get_mut(&value) {
            scanned.instances.push(instance.clone());
            return self.renew(instance, tasks);
        }
        let inherited = heir_of.and_then(|parent| self.places.get(&parent));
        let snapshot =
            inherited.filter(|it| it.instances[0].range == instance.range).map(|it| it.snapshot.clone());
        let snapshot = snapshot.unwrap_or_else(|| Snapshot::unread(range));
        let mut scanned = Scanned {
            instances: vec![instance.clone()],
            snapshot,
            cost_ns: 0,
            was_whole: false,
            ahead_until_ns: 0,
        };
        scanned.refresh(&[], tasks);
        self.places.insert(value, scanned);
        if self.places.len() == 1 {
            self.due_ns = tasks.now() + self.period_ns();
        }
    }

    /// A new call's variable starts from what its frame holds.
    pub fn renew(&mut self, instance: &Instance, tasks: &Tasks) {
        let scanned = instance.value_id().and_then(|value| self.places.get_mut(&value));
        if let Some(scanned) = scanned.filter(|_| instance.frame.is_some()) {
            scanned.refresh(&[], tasks);
        }
    }

    pub fn has(&self, instance: &Instance) -> bool {
        let scanned = instance.value_id().and_then(|value| self.places.get(&value));
        scanned.is_some_and(|scanned| scanned.instances.iter().any(|it| **it == *instance))
    }

    /// It is compared a last time, unless it was a call's or a thread's: those bytes are another's by now.
    pub fn remove(&mut self, instance: &Rc<Instance>, tasks: &Tasks) {
        let Some(value) = instance.value_id().filter(|_| self.has(instance)) else { return };
        if instance.owner.is_none() && self.places[&value].instances.len() == 1 {
            self.found.extend(self.places.get_mut(&value).and_then(|scanned| scanned.compare(&[], tasks).0));
        }
        let Some(scanned) = self.places.get_mut(&value) else { return };
        scanned.instances.retain(|other| other != instance);
        match scanned.instances.first().and_then(|heir| heir.range) {
            Some(range) => scanned.snapshot.move_to(range.addr),
            None => drop(self.places.remove(&value)),
        }
    }

    /// Compares the places for which `is_meant` holds, but for the bytes that `probed` gives. `has_trap_in_flight`
    /// tells whether a thread has trapped on an instance and has yet to stop, which is when its trap gets a time.
    pub fn compare(
        &mut self,
        is_meant: impl Fn(&Instance) -> bool,
        probed: impl Fn(&Instance) -> Vec<AddrRange>,
        has_trap_in_flight: impl Fn(&Instance) -> bool,
        tasks: &Tasks,
    ) {
        let before = self.found.len();
        for scanned in self.places.values_mut().filter(|it| it.instances.iter().any(|it| is_meant(it))) {
            let first = &scanned.instances[0];
            let in_first = |instance: &Rc<Instance>| {
                let moved =
                    |bytes: AddrRange| AddrRange { addr: translated(bytes.addr, instance, first), ..bytes };
                probed(instance).into_iter().map(moved).collect::<Vec<_>>()
            };
            let kept: Vec<AddrRange> = scanned.instances.iter().flat_map(in_first).collect();
            let (difference, is_unmapped) = scanned.compare(&kept, tasks);
            scanned.ahead_until_ns = match difference {
                Some(_) if scanned.instances.iter().any(|it| has_trap_in_flight(it)) => u64::MAX - 1,
                Some(_) => tasks.now() + USUAL_TRAP_DELAY_NS,
                None => scanned.ahead_until_ns.min(tasks.now()),
            };
            self.unmapped.extend(is_unmapped.then(|| scanned.instances[0].clone()));
            self.found.extend(difference);
        }
        self.found[before..].sort_by_key(|difference| difference.instances[0].id);
    }

    /// What the bytes of `value` were last seen to hold, by the addresses of `seen_by`. It is `None` if they may
    /// have been seen after the write that trapped at `trap_ns`.
    pub fn last_seen(&self, value: ValueId, seen_by: &Instance, trap_ns: u64) -> Option<Snapshot> {
        let scanned = self.places.get(&value).filter(|scanned| scanned.ahead_until_ns < trap_ns)?;
        let mut snapshot = scanned.snapshot.clone();
        snapshot.move_to(seen_by.range?.addr);
        Some(snapshot)
    }

    /// A probe has seen that `addr` in `seen_by` now holds `bytes`.
    pub fn restate(&mut self, value: ValueId, seen_by: &Instance, addr: Addr, bytes: &Bytes) {
        if let Some(scanned) = self.places.get_mut(&value) {
            scanned.snapshot.restate(translated(addr, seen_by, &scanned.instances[0]), bytes);
        }
    }

    /// A write that trapped at `time_ns` has reached beyond its probe. Its traps on other probes must not take
    /// what this one has restated for old bytes.
    pub fn note_wide_write(&mut self, value: ValueId, time_ns: u64) {
        if let Some(scanned) = self.places.get_mut(&value) {
            scanned.ahead_until_ns = scanned.ahead_until_ns.max(time_ns + USUAL_TRAP_DELAY_NS);
        }
    }

    pub fn has_differences(&self) -> bool {
        !self.found.is_empty()
    }

    pub fn take_differences(&mut self) -> Vec<Difference> {
        std::mem::take(&mut self.found)
    }

    pub fn take_unmapped(&mut self) -> Vec<Rc<Instance>> {
        std::mem::take(&mut self.unmapped)
    }

    fn reading_ns(&self) -> u64 {
        self.places.values().map(|scanned| scanned.cost_ns).sum()
    }

    pub fn period_ns(&self) -> u64 {
        SHORTEST_PERIOD_NS.max((self.reading_ns() + self.overhead_ns) * SHARE)
    }

    /// When to compare next, if there is anything to.
    pub fn due_ns(&self) -> Option<u64> {
        (!self.places.is_empty()).then_some(self.due_ns)
    }

    /// A round, with all that followed from it, has taken from `start` to `end`.
    pub fn end_round(&mut self, start: u64, end: u64) {
        self.overhead_ns = (end - start).saturating_sub(self.reading_ns());
        self.due_ns = self.due_ns.max(start.saturating_sub(SHORTEST_PERIOD_NS / 2)) + self.period_ns();
    }
}
