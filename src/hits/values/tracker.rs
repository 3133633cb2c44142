//! The value of each watched place, and the check for bytes that change with no trap to explain it:
//! by another process, by a write of the kernel's that this user cannot see, or by a new mapping.

use super::history::{Comparison, History};
use crate::arming::{Observation, SlotDifference};
use crate::hits::{Message, Views};
use crate::model::{
    Access, AddrRange, Backing, Bytes, Context, Cover, Instance, InstanceId, Purpose, Remark, SpaceId,
    ValueId,
};
use crate::plan::Capabilities;
use crate::target::Tasks;
use crate::watch::{Ending, Entry};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// An instance that has an address, for as long as one of its traps may still be read.
struct Tracked {
    instance: Rc<Instance>,
    range: AddrRange,
    /// What lies behind it now, which a mapping may have changed since it began.
    backing: Option<Backing>,
    ending: Option<Ending>,
    is_mapped: bool,
    /// A mapping has been made over it, or its permissions changed, since it was last found in order.
    was_remapped: bool,
}

impl Tracked {
    fn value_id(&self, space: SpaceId) -> ValueId {
        ValueId::of(self.instance.watch, space, self.range.addr, self.backing)
    }

    fn own_value_id(&self) -> ValueId {
        self.value_id(self.instance.space)
    }

    /// A frame's memory is reused as soon as its call returns, and `:k` asks for only some writes.
    fn can_be_checked(&self, can: &Capabilities) -> bool {
        let instance = &self.instance;
        self.ending.is_none()
            && instance.frame().is_none()
            && can.traps_writes(instance.access())
            && (instance.modes.user || can.watches_kernel())
    }

    fn shared_memory(&self) -> Option<Remark> {
        self.backing.filter(|backing| backing.shared && self.instance.access() != Access::Execute)?;
        Some(Remark::BlindSpot(format!(
            "`{}` lies in shared memory: writes through another mapping, or by a process that is not watched, \
             show only as a change.",
            self.instance.placed.label
        )))
    }
}

/// What some places held at one moment. It can be compared once every trap up to then has been read.
#[derive(Default)]
pub struct Readings(Vec<Reading>);

struct Reading {
    instance: Rc<Instance>,
    value: ValueId,
    memory: Bytes,
    traps_before: u64,
}

impl Readings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub struct Values {
    tracked: FxHashMap<InstanceId, Tracked>,
    /// Each history, and how many instances that have not ended share it.
    histories: FxHashMap<ValueId, (History, usize)>,
    /// The instances whose first value has been read from memory, and whose breakpoints are still to be set.
    arming: Vec<InstanceId>,
    /// True under `--allow` or `--allow-caller`, where the kernel's filter drops some stores unseen.
    allows_functions: bool,
}

impl Values {
    pub fn new(allows_functions: bool) -> Self {
        Self { allows_functions, ..Self::default() }
    }

    /// Keeps up with the table's `journal`. This must come before the breakpoints are changed: a first reading then
    /// cannot trap, and a last one misses no write. `is_assembling` is as for [`compare`](Self::compare).
    pub fn follow(
        &mut self,
        journal: &[Entry],
        is_assembling: impl Fn(&Instance) -> bool,
        views: &mut Views,
    ) {
        for entry in journal {
            match entry {
                Entry::Began { instance, heir_of } => self.begin(instance, *heir_of, views),
                Entry::Renewed(instance) => self.start(instance.id, None, &views.target),
                Entry::Ended(instance, ending) => {
                    if outlives_its_watching(instance, *ending, journal, views) && !is_assembling(instance) {
                        self.compare_before_end(instance, views);
                    }
                    let Some(tracked) = self.tracked.get_mut(&instance.id) else { continue };
                    tracked.ending = Some(*ending);
                    self.histories.entry(tracked.own_value_id()).and_modify(|(_, sharers)| *sharers -= 1);
                }
                _ => {}
            }
        }
    }

    /// With `heir_of`, the instance is a forked child's copy of that value.
    fn begin(&mut self, instance: &Rc<Instance>, heir_of: Option<ValueId>, views: &mut Views) {
        let (Some(range), false) = (instance.range, instance.is_wide()) else { return };
        let (instance, backing, id) = (instance.clone(), instance.backing, instance.id);
        // The parent's last value is outdated if the kernel has dropped a store for a condition or for `--allow`.
        let is_filtered = views.can.filters && (self.allows_functions || instance.condition.is_some());
        let tracked =
            Tracked { instance, range, backing, ending: None, is_mapped: false, was_remapped: false };
        views.remark(tracked.shared_memory());
        self.histories.entry(tracked.own_value_id()).or_default().1 += 1;
        self.tracked.insert(id, tracked);
        // A child that was not held has run on since the fork, so its parent's last value must do.
        let inherited = match heir_of.map(|parent| self.histories.get(&parent)) {
            Some(Some((history, _))) if views.can.inherits() && !is_filtered => Some(history.value().clone()),
            Some(_) if views.can.inherits() => Some(Bytes::unknown(range.len as usize)),
            _ => None,
        };
        self.start(id, inherited, &views.target);
    }

    /// Takes the `inherited` value or else what the place holds now, unless another process has been watching it all along.
    fn start(&mut self, id: InstanceId, inherited: Option<Bytes>, tasks: &Tasks) {
        let Some(tracked) = self.tracked.get_mut(&id).filter(|it| it.instance.access() != Access::Execute)
        else {
            return;
        };
        let Some(memory) = tasks.find_space(tracked.instance.space).map(|space| space.memory()) else {
            return;
        };
        let value = memory.bytes(tracked.range);
        tracked.is_mapped = value.is_complete();
        let (history, sharers) = self.histories.entry(tracked.own_value_id()).or_default();
        if *sharers <= 1 || tracked.instance.frame().is_some() {
            // What came between the comparison and this moment is a change too.
            history.restart_at(if let Cover::Probe { held, .. } = &tracked.instance.cover {
                held.clone()
            } else {
                self.arming.extend(inherited.is_none().then_some(id));
                value
            });
            inherited.into_iter().for_each(|value| history.go_back_to(value));
        }
    }

    /// Comes after the breakpoints are set. Writers that are not held may have outdated a first value by then.
    pub fn finish_arming(&mut self, views: &mut Views) {
        let writers_run = views.can.inherits() || views.can.watches_kernel();
        for id in self.arming.drain(..).filter(|_| writers_run && !views.can.counts_only) {
            if let Some(tracked) = self.tracked.get(&id).filter(|tracked| tracked.can_be_checked(views.can))
                && let Some(space) = views.target.find_space(tracked.instance.space)
                && let Some((history, _)) = self.histories.get_mut(&tracked.own_value_id())
            {
                let memory = space.memory().bytes(tracked.range);
                let is_steady = history.finish_arming(views.target.now(), &memory);
                if let Some((filter, value)) = views.sources.kernel_filter().zip(tracked.instance.value_id())
                {
                    filter.forget_value_unless(value, memory.word().filter(|_| is_steady));
                }
            }
        }
    }

    /// How an instance has ended, if it has.
    pub fn ending(&self, instance: &Instance) -> Option<Ending> {
        self.tracked.get(&instance.id).map_or(Some(Ending::Returned), |tracked| tracked.ending)
    }

    /// The history of an instance's bytes in `space`.
    pub fn history(
        &mut self,
        instance: &Instance,
        range: AddrRange,
        space: SpaceId,
        tasks: &Tasks,
    ) -> &mut History {
        self.history_of(self.id_of(instance, range, space, tasks), range)
    }

    /// The memory behind an instance's bytes in `space`. That is not the instance's own where a child has
    /// inherited its parent's breakpoints.
    pub fn id_of(&self, instance: &Instance, range: AddrRange, space: SpaceId, tasks: &Tasks) -> ValueId {
        let mut backing = self.tracked.get(&instance.id).map_or(instance.backing, |tracked| tracked.backing);
        // Since the fork, either of the two may have mapped something else there.
        if space != instance.space
            && let Some(there) = tasks.find_space(space).map(|it| it.backing(range.addr))
            && identity(there) != identity(backing)
        {
            backing = there;
        }
        ValueId::of(instance.watch, space, range.addr, backing)
    }

    pub fn history_of(&mut self, value: ValueId, range: AddrRange) -> &mut History {
        let unknown = || {
            let mut history = History::default();
            history.restart_at(Bytes::unknown(range.len as usize));
            (history, 0)
        };
        &mut self.histories.entry(value).or_insert_with(unknown).0
    }

    /// The live spaces in which `value` is watched.
    pub fn spaces_with(&self, value: ValueId, tasks: &Tasks) -> Vec<SpaceId> {
        spaces_with(&self.tracked, value, tasks)
    }

    /// Whether a difference between the instance's memory and its traps is a change to report.
    pub fn is_checked(&self, instance: &Instance, can: &Capabilities) -> bool {
        self.tracked.get(&instance.id).is_some_and(|tracked| tracked.can_be_checked(can))
    }

    /// Compares a local with `old`, which it held when its history had this count of `traps`.
    pub fn compare_local(
        &mut self,
        instance: Rc<Instance>,
        old: Bytes,
        traps: u64,
        views: &Views,
    ) -> Option<SlotDifference> {
        let range = instance.range?;
        let new = views.target.find_space(instance.space)?.memory().bytes(range);
        old.difference(&new)?;
        let value = self.id_of(&instance, range, instance.space, &views.target);
        if is_in_flight(&self.tracked, &instance, value, views) {
            return None;
        }
        let history = self.history_of(value, range);
        if history.traps() != traps && history.explains(&new, &[]) {
            return None;
        }
        let old = if history.traps() == traps { old } else { history.value().clone() };
        history.restart_at(new.clone());
        Some(SlotDifference::new(&instance, old, new))
    }

    /// Takes a last look at an instance that is about to go, while its breakpoints are still set.
    pub fn compare_before_end(&mut self, instance: &Rc<Instance>, views: &mut Views) {
        let Some(mut difference) = self.last_difference(instance, views) else { return };
        difference.awaits_traps =
            instance.owner().is_none() && views.target.has_several_threads(instance.space);
        views.outbox.push(Message::Observed(Observation::SlotDifference(difference)));
    }

    fn last_difference(&mut self, instance: &Rc<Instance>, views: &mut Views) -> Option<SlotDifference> {
        let tracked = self.tracked.get(&instance.id)?;
        // After a new mapping, the bytes that are there now were never the instance's.
        if !tracked.can_be_checked(views.can) || tracked.was_remapped || views.can.counts_only {
            return None;
        }
        let (value, new) =
            (tracked.own_value_id(), views.target.find_space(instance.space)?.memory().bytes(tracked.range));
        let (history, _) = self.histories.get(&value)?;
        if !new.is_complete() || history.explains(&new, &kept_back(instance, value, views)) {
            return None;
        }
        views.sources.registers().synchronize(instance.watch);
        let kept_back = kept_back(instance, value, views);
        if history.explains(&new, &kept_back) || is_in_flight(&self.tracked, instance, value, views) {
            return None;
        }
        let old = kept_back.into_iter().next().unwrap_or_else(|| history.value().clone());
        self.histories.get_mut(&value)?.0.restart_at(new.clone());
        Some(SlotDifference::new(instance, old, new))
    }

    /// For when a store to any place may have gone unseen.
    pub fn forget_all(&mut self) {
        for (history, _) in self.histories.values_mut() {
            history.forget();
        }
    }

    /// Something has been mapped at `mapped`, or its permissions have changed.
    pub fn note_mapping(&mut self, space: SpaceId, mapped: AddrRange, is_anonymous: bool, views: &mut Views) {
        for instance in views.watches.table().owned_by(space, None) {
            let Some(tracked) =
                self.tracked.get_mut(&instance.id).filter(|tracked| tracked.range.overlaps(mapped))
            else {
                continue;
            };
            tracked.was_remapped = true;
            // The thread was not held, so memory may already have a later value than the mapping's own.
            let len = tracked.range.len as usize;
            let first_value = if is_anonymous { Bytes::known(&vec![0; len]) } else { Bytes::unknown(len) };
            self.follow_backing(instance.id, Some(first_value), views);
        }
    }

    /// Moves an instance to the history of what now lies behind it. Without `first_value` it is not
    /// known when that came, and the last value observed stands.
    fn follow_backing(&mut self, id: InstanceId, first_value: Option<Bytes>, views: &mut Views) {
        let Some(tracked) = self.tracked.get_mut(&id).filter(|it| it.instance.access() != Access::Execute)
        else {
            return;
        };
        let backing = views.target.space(tracked.instance.space).backing(tracked.range.addr);
        if identity(backing) == identity(tracked.backing) {
            return;
        }
        if tracked.is_mapped {
            // A list from /proc also shows what has merely gone.
            let is_gone = first_value.is_none()
                && views.target.space(tracked.instance.space).memory().is_unmapped(tracked.range.addr);
            tracked.is_mapped = !is_gone;
            views.remark(tracked.instance.memory_warning(if is_gone { "unmapped" } else { "mapped over" }));
        }
        let (former, sharers) = self.histories.entry(tracked.own_value_id()).or_default();
        *sharers -= 1;
        let value = first_value.unwrap_or_else(|| former.value().clone());
        tracked.backing = backing;
        views.remark(tracked.shared_memory());
        let (history, sharers) = self.histories.entry(tracked.own_value_id()).or_default();
        *sharers += 1;
        if *sharers == 1 {
            history.restart_at(value);
        }
    }

    /// Reads the places in `spaces` that can be checked, to be compared once every trap so far has been observed.
    pub fn read(&mut self, spaces: &[SpaceId], views: &mut Views) -> Readings {
        let (table, mut readings, mut seen) = (views.watches.table(), Vec::new(), FxHashSet::default());
        if !views.can.watches_kernel() {
            spaces.iter().for_each(|&space| views.target.catch_up_on_mappings(space));
        }
        for instance in spaces.iter().flat_map(|&space| table.instances(space).chain(table.probes(space))) {
            if !self.tracked.get(&instance.id).is_some_and(|tracked| tracked.can_be_checked(views.can)) {
                continue;
            }
            self.follow_backing(instance.id, None, views);
            let Some(tracked) = self.tracked.get_mut(&instance.id) else { continue };
            let (source, value) = (views.target.space(instance.space).memory(), tracked.own_value_id());
            let memory = source.bytes(tracked.range);
            if memory.is_complete() {
                tracked.is_mapped = true;
                let traps_before = self.histories.get(&value).map_or(0, |(history, _)| history.traps());
                readings.extend(seen.insert(value).then(|| Reading {
                    instance: instance.clone(),
                    value,
                    memory,
                    traps_before,
                }));
            } else if tracked.is_mapped
                && !views.can.watches_kernel()
                && source.is_unmapped(tracked.range.addr)
            {
                tracked.is_mapped = false;
                views.remark(tracked.instance.memory_warning("unmapped"));
                if let (ValueId::Private { .. }, Some((history, _))) = (value, self.histories.get_mut(&value))
                {
                    history.forget();
                }
            }
        }
        Readings(readings)
    }

    /// Puts what no trap explains in the outbox, and returns the readings that must be compared once more to tell.
    /// `is_assembling` says whether an access to a place has yet to become a hit.
    pub fn compare(
        &mut self,
        readings: Readings,
        views: &mut Views,
        is_assembling: impl Fn(&Instance) -> bool,
    ) -> Readings {
        let mut suspect = Vec::new();
        for reading in readings.0 {
            let Reading { instance, value, memory, traps_before } = &reading;
            let filter_key = instance.value_id().unwrap_or(*value);
            let kept_back = kept_back(instance, *value, views);
            let Some((history, _)) = self.histories.get_mut(value) else { continue };
            let in_flight =
                || is_assembling(instance) || is_in_flight(&self.tracked, instance, *value, views);
            let comparison = history.compare(memory, *traps_before, &kept_back, in_flight);
            if comparison == Comparison::Suspect {
                views.sources.registers().synchronize(instance.watch);
                suspect.push(reading);
                continue;
            }
            let tracked = self.tracked.get_mut(&instance.id);
            let was_remapped = tracked.is_some_and(|tracked| std::mem::take(&mut tracked.was_remapped));
            if comparison == Comparison::Unexplained {
                // Nothing tells new anonymous memory from old, but that it is zero.
                let is_fresh = memory.as_slice().iter().all(|&byte| byte == Some(0));
                if was_remapped && is_fresh {
                    views.remark(instance.memory_warning("mapped over"));
                }
                let old = kept_back.into_iter().next().unwrap_or_else(|| history.value().clone());
                history.restart_at(memory.clone());
                if let Some((filter, now)) = views.sources.kernel_filter().zip(memory.word()) {
                    filter.restate_value(filter_key, now);
                }
                let difference = SlotDifference::new(instance, old, memory.clone());
                views.outbox.push(Message::Observed(Observation::SlotDifference(difference)));
            }
        }
        Readings(suspect)
    }

    /// Takes in `traps` on the instance that were only counted.
    pub fn note_unrecorded(&mut self, instance: &Instance, traps: u64, any_lost: bool, tasks: &Tasks) {
        if let Some(range) = instance.range {
            self.history(instance, range, instance.space, tasks).record_unseen(traps, any_lost);
        }
        // An inherited breakpoint does not say in which process it lost a trap.
        for tracked in
            self.tracked.values().filter(|tracked| any_lost && tracked.instance.watch == instance.watch)
        {
            if let Some((history, _)) = self.histories.get_mut(&tracked.own_value_id()) {
                history.record_unseen(1, true);
            }
        }
    }

    /// Forgets the instances that nothing else refers to, and so no trap can be for.
    pub fn sweep(&mut self) {
        let before = self.tracked.len();
        self.tracked.retain(|_, tracked| Rc::strong_count(&tracked.instance) > 1);
        if self.tracked.len() < before {
            let used: FxHashSet<ValueId> = self.tracked.values().map(Tracked::own_value_id).collect();
            self.histories.retain(|value, _| used.contains(value));
        }
    }
}

/// Whether an instance that has just ended still has its memory, in a process that tripline holds: its pointer has
/// moved or was written again, its object is about to be freed, or the user has removed its watch.
fn outlives_its_watching(instance: &Instance, ending: Ending, journal: &[Entry], views: &Views) -> bool {
    let identity = |instance: &Instance| (instance.watch, instance.space, instance.owner(), instance.range);
    let takes_over = |entry: &Entry| matches!(entry, Entry::Began { instance: next, .. } if identity(next) == identity(instance));
    let has_threads = views.target.find_space(instance.space).is_some()
        && !views.target.contexts(instance.space).is_empty();
    let keeps_memory = match ending {
        Ending::Left { .. } => true,
        Ending::Released => {
            !views.watches.table().is_enabled(instance.watch) || journal.iter().any(takes_over)
        }
        Ending::Returned => false,
    };
    keeps_memory && views.can.can_hold() && has_threads && instance.whole().is_none()
}

/// perf and /proc may name a file's device differently, so that is left out.
fn identity(backing: Option<Backing>) -> Option<impl PartialEq> {
    backing.map(|it| (it.inode, it.offset, it.shared))
}

/// Each thread's latest store to the place, by the kernel's filter, which may have dropped its trap.
fn kept_back(instance: &Instance, value: ValueId, views: &mut Views) -> Vec<Bytes> {
    let (key, len) = (instance.value_id().unwrap_or(value), instance.range.unwrap_or_default().len.min(8));
    let latest = views.sources.kernel_filter().map(|filter| filter.latest_values(key));
    latest.iter().flatten().map(|word| Bytes::known(&word.to_le_bytes()[..len as usize])).collect()
}

fn spaces_with(tracked: &FxHashMap<InstanceId, Tracked>, value: ValueId, tasks: &Tasks) -> Vec<SpaceId> {
    let mut spaces: Vec<SpaceId> = match value {
        ValueId::Private { space, .. } => vec![space],
        ValueId::Shared { .. } => {
            tracked.values().filter(|it| it.own_value_id() == value).map(|it| it.instance.space).collect()
        }
    };
    spaces.retain(|&space| tasks.find_space(space).is_some());
    spaces
}

/// Whether a thread has trapped on these bytes, in any process that has them, and has yet to stop.
fn is_in_flight(
    tracked: &FxHashMap<InstanceId, Tracked>,
    instance: &Instance,
    value: ValueId,
    views: &Views,
) -> bool {
    let is_on_it = |context: &Context| {
        let mut purposes =
            views.sources.in_flight(*context).flat_map(|assignment| assignment.purposes.iter());
        purposes.any(|purpose: &Purpose| purpose.watched().is_some_and(|other| other.watch == instance.watch))
    };
    match instance.owner() {
        // Any thread may write a local.
        Some(owner) if instance.frame().is_none() => is_on_it(&owner),
        _ => spaces_with(tracked, value, &views.target)
            .into_iter()
            .any(|space| views.target.contexts(space).iter().any(is_on_it)),
    }
}
