//! The value of each watched place, and the check for bytes that change with no trap to explain it:
//! by another process, by a write of the kernel's that this user cannot see, or by a new mapping.

use super::Scene;
use super::history::{Comparison, History};
use crate::model::{
    Access, AddrRange, Backing, Bytes, Context, Cover, Error, Instance, InstanceId, Purpose, Remark, SpaceId,
    Trap, ValueId, WatchId,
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
            && instance.frame.is_none()
            && can.traps_writes(instance.access())
            && (instance.modes.user || can.watches_kernel)
    }

    /// An allocator may do as it likes with the memory of a freed object.
    fn warning(&self, what: &str) -> Option<Remark> {
        let (watch, label) = (self.instance.watch, &self.instance.placed.label);
        let warning = Error::new(format!("the memory of watch {watch}, `{label}`, was {what}"));
        let hint = "the watch stays at that address, whatever comes to lie there";
        (!self.instance.is_freed()).then(|| Remark::Warning(warning.with_hint(hint)))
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

/// What tells a forked child's first values.
#[derive(Clone, Copy)]
pub struct Heirs {
    /// It was not held, so its memory may have moved on, and its parent's last value must do.
    pub have_run: bool,
    /// That value is outdated if the kernel has dropped a store for a condition or for `--allow`.
    pub may_be_filtered: bool,
    pub allows_functions: bool,
}

/// Bytes that changed with no trap.
pub struct Unexplained {
    pub instance: Rc<Instance>,
    pub old: Bytes,
    pub new: Bytes,
}

#[derive(Default)]
pub struct Values {
    tracked: FxHashMap<InstanceId, Tracked>,
    /// Each history, and how many instances that have not ended share it.
    histories: FxHashMap<ValueId, (History, usize)>,
    /// Those whose first value has been read from memory, and whose breakpoints are still to be set.
    arming: Vec<InstanceId>,
    remarks: Vec<Remark>,
}

impl Values {
    /// Keeps up with the table. This comes before the breakpoints are set, so reading cannot trap.
    pub fn follow(&mut self, entry: &Entry, tasks: &Tasks, heirs: Heirs) {
        match entry {
            Entry::Began { instance, heir_of } => {
                let Some(range) = instance.range.filter(|_| !instance.is_wide()) else { return };
                let tracked = Tracked {
                    instance: instance.clone(),
                    range,
                    backing: instance.backing,
                    ending: None,
                    is_mapped: false,
                    was_remapped: false,
                };
                self.remarks.extend(tracked.shared_memory());
                self.histories.entry(tracked.own_value_id()).or_default().1 += 1;
                self.tracked.insert(instance.id, tracked);
                let is_filtered =
                    heirs.may_be_filtered && (heirs.allows_functions || instance.condition.is_some());
                let inherited = heir_of.filter(|_| heirs.have_run).map(|parent| {
                    let known = self.histories.get(&parent).filter(|_| !is_filtered);
                    known.map_or(Bytes::unknown(range.len as usize), |(history, _)| history.value().clone())
                });
                self.start(instance.id, inherited, tasks);
            }
            Entry::Renewed(instance) => self.start(instance.id, None, tasks),
            Entry::Ended(instance, ending) => {
                let Some(tracked) = self.tracked.get_mut(&instance.id) else { return };
                tracked.ending = Some(*ending);
                self.histories.entry(tracked.own_value_id()).and_modify(|(_, sharers)| *sharers -= 1);
            }
            _ => {}
        }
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
        if *sharers <= 1 || tracked.instance.frame.is_some() {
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
    pub fn finish_arming(&mut self, scene: &mut Scene) {
        let writers_run = scene.can.inherits() || scene.can.watches_kernel;
        for id in self.arming.drain(..).filter(|_| writers_run && !scene.can.counts_only) {
            if let Some(tracked) = self.tracked.get(&id).filter(|tracked| tracked.can_be_checked(scene.can))
                && let Some(space) = scene.tasks.find_space(tracked.instance.space)
                && let Some((history, _)) = self.histories.get_mut(&tracked.own_value_id())
            {
                let memory = space.memory().bytes(tracked.range);
                let is_steady = history.finish_arming(scene.tasks.now(), &memory);
                if let Some((filter, value)) = scene.arming.kernel_filter().zip(tracked.instance.value_id()) {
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

    pub fn remark(&mut self, remark: Remark) {
        self.remarks.push(remark);
    }

    /// Compares a local with `old`, which it held when its history had this count of `traps`.
    pub fn compare_local(
        &mut self,
        instance: Rc<Instance>,
        old: Bytes,
        traps: u64,
        scene: &Scene,
    ) -> Option<Unexplained> {
        let range = instance.range?;
        let new = scene.tasks.find_space(instance.space)?.memory().bytes(range);
        old.difference(&new)?;
        let value = self.id_of(&instance, range, instance.space, scene.tasks);
        if is_in_flight(&self.tracked, &instance, value, scene) {
            return None;
        }
        let history = self.history_of(value, range);
        if history.traps() != traps && history.explains(&new, &[]) {
            return None;
        }
        let old = if history.traps() == traps { old } else { history.value().clone() };
        history.restart_at(new.clone());
        Some(Unexplained { instance, old, new })
    }

    /// Takes a last look at an instance that is about to go, while its breakpoints are still set. The result is
    /// a change, unless a trap on the instance arrives that was made before this call.
    pub fn compare_before_end(&mut self, instance: &Rc<Instance>, scene: &mut Scene) -> Option<Unexplained> {
        let tracked = self.tracked.get(&instance.id)?;
        // After a new mapping, the bytes that are there now were never the instance's.
        if !tracked.can_be_checked(scene.can) || tracked.was_remapped || scene.can.counts_only {
            return None;
        }
        let (value, new) =
            (tracked.own_value_id(), scene.tasks.find_space(instance.space)?.memory().bytes(tracked.range));
        let (history, _) = self.histories.get(&value)?;
        if !new.is_complete() || history.explains(&new, &kept_back(instance, value, scene)) {
            return None;
        }
        scene.arming.synchronize(instance.watch);
        let kept_back = kept_back(instance, value, scene);
        if history.explains(&new, &kept_back) || is_in_flight(&self.tracked, instance, value, scene) {
            return None;
        }
        let old = kept_back.into_iter().next().unwrap_or_else(|| history.value().clone());
        self.histories.get_mut(&value)?.0.restart_at(new.clone());
        Some(Unexplained { instance: instance.clone(), old, new })
    }

    /// For when a store to any place may have gone unseen.
    pub fn forget_all(&mut self) {
        for (history, _) in self.histories.values_mut() {
            history.forget();
        }
    }

    /// Something has been mapped over `instance`, or its permissions have changed.
    pub fn remapped(&mut self, instance: &Instance, is_anonymous: bool, tasks: &Tasks) {
        let Some(tracked) = self.tracked.get_mut(&instance.id) else { return };
        tracked.was_remapped = true;
        // The thread was not held, so memory may already have a later value than the mapping's own.
        let len = tracked.range.len as usize;
        let first_value = if is_anonymous { Bytes::known(&vec![0; len]) } else { Bytes::unknown(len) };
        self.follow_backing(instance.id, Some(first_value), tasks);
    }

    /// Moves an instance to the history of what now lies behind it. Without `first_value` it is not
    /// known when that came, and the last value observed stands.
    fn follow_backing(&mut self, id: InstanceId, first_value: Option<Bytes>, tasks: &Tasks) {
        let Some(tracked) = self.tracked.get_mut(&id).filter(|it| it.instance.access() != Access::Execute)
        else {
            return;
        };
        let backing = tasks.space(tracked.instance.space).backing(tracked.range.addr);
        if identity(backing) == identity(tracked.backing) {
            return;
        }
        if tracked.is_mapped {
            // A list from /proc also shows what has merely gone.
            let is_gone = first_value.is_none()
                && tasks.space(tracked.instance.space).memory().is_unmapped(tracked.range.addr);
            tracked.is_mapped = !is_gone;
            self.remarks.extend(tracked.warning(if is_gone { "unmapped" } else { "mapped over" }));
        }
        let (former, sharers) = self.histories.entry(tracked.own_value_id()).or_default();
        *sharers -= 1;
        let value = first_value.unwrap_or_else(|| former.value().clone());
        tracked.backing = backing;
        self.remarks.extend(tracked.shared_memory());
        let (history, sharers) = self.histories.entry(tracked.own_value_id()).or_default();
        *sharers += 1;
        if *sharers == 1 {
            history.restart_at(value);
        }
    }

    /// Reads the places of `instances` that can be checked.
    pub fn read<'a>(
        &mut self,
        instances: impl Iterator<Item = &'a Rc<Instance>>,
        scene: &mut Scene,
    ) -> Readings {
        let (mut readings, mut seen) = (Vec::new(), FxHashSet::default());
        for instance in instances {
            if !self.tracked.get(&instance.id).is_some_and(|tracked| tracked.can_be_checked(scene.can)) {
                continue;
            }
            self.follow_backing(instance.id, None, scene.tasks);
            let Some(tracked) = self.tracked.get_mut(&instance.id) else { continue };
            let (source, value) = (scene.tasks.space(instance.space).memory(), tracked.own_value_id());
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
            } else if tracked.is_mapped && !scene.can.watches_kernel && source.is_unmapped(tracked.range.addr)
            {
                tracked.is_mapped = false;
                self.remarks.extend(tracked.warning("unmapped"));
                if let (ValueId::Private { .. }, Some((history, _))) = (value, self.histories.get_mut(&value))
                {
                    history.forget();
                }
            }
        }
        Readings(readings)
    }

    /// Gives what nothing explains, and the readings that must be compared once more to tell.
    /// `is_assembling` says whether an access to a place has yet to become a hit.
    pub fn compare(
        &mut self,
        readings: Readings,
        scene: &mut Scene,
        is_assembling: impl Fn(&Instance) -> bool,
    ) -> (Vec<Unexplained>, Readings) {
        let (mut unexplained, mut suspect) = (Vec::new(), Vec::new());
        for reading in readings.0 {
            let Reading { instance, value, memory, traps_before } = &reading;
            let filter_key = instance.value_id().unwrap_or(*value);
            let kept_back = kept_back(instance, *value, scene);
            let Some((history, _)) = self.histories.get_mut(value) else { continue };
            let in_flight =
                || is_assembling(instance) || is_in_flight(&self.tracked, instance, *value, scene);
            let comparison = history.compare(memory, *traps_before, &kept_back, in_flight);
            if comparison == Comparison::Suspect {
                scene.arming.synchronize(instance.watch);
                suspect.push(reading);
                continue;
            }
            let tracked = self.tracked.get_mut(&instance.id);
            let remapped = tracked.and_then(|it| std::mem::take(&mut it.was_remapped).then_some(&*it));
            if comparison == Comparison::Unexplained {
                // Nothing tells new anonymous memory from old, but that it is zero.
                let is_fresh = memory.as_slice().iter().all(|&byte| byte == Some(0));
                self.remarks
                    .extend(remapped.filter(|_| is_fresh).and_then(|tracked| tracked.warning("mapped over")));
                let old = kept_back.into_iter().next().unwrap_or_else(|| history.value().clone());
                history.restart_at(memory.clone());
                if let Some((filter, now)) = scene.arming.kernel_filter().zip(memory.word()) {
                    filter.restate_value(filter_key, now);
                }
                unexplained.push(Unexplained { instance: reading.instance, old, new: reading.memory });
            }
        }
        (unexplained, Readings(suspect))
    }

    /// An inherited breakpoint does not say in which process it lost a trap.
    pub fn note_loss(&mut self, watch: WatchId) {
        for tracked in self.tracked.values().filter(|tracked| tracked.instance.watch == watch) {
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

    pub fn take_remarks(&mut self) -> Vec<Remark> {
        std::mem::take(&mut self.remarks)
    }
}

/// perf and /proc may name a file's device differently, so that is left out.
fn identity(backing: Option<Backing>) -> Option<impl PartialEq> {
    backing.map(|it| (it.inode, it.offset, it.shared))
}

/// Each thread's latest store to the place, by the kernel's filter, which may have dropped its trap.
fn kept_back(instance: &Instance, value: ValueId, scene: &mut Scene) -> Vec<Bytes> {
    let (key, len) = (instance.value_id().unwrap_or(value), instance.range.unwrap_or_default().len.min(8));
    let latest = scene.arming.kernel_filter().map(|filter| filter.latest_values(key));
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
    scene: &Scene,
) -> bool {
    let is_on_it = |context: &Context| {
        let mut purposes = scene.arming.in_flight(*context).flat_map(|assignment| assignment.purposes.iter());
        purposes.any(|purpose: &Purpose| purpose.watched().is_some_and(|other| other.watch == instance.watch))
    };
    match instance.owner {
        // Any thread may write a local.
        Some(owner) if instance.frame.is_none() => is_on_it(&owner),
        _ => spaces_with(tracked, value, scene.tasks)
            .into_iter()
            .any(|space| scene.tasks.contexts(space).iter().any(is_on_it)),
    }
}

/// Whether a trap of an instance that has ended is a hit: for sure, perhaps, or not.
pub fn counts_after(ending: Ending, trap: &Trap, was_held_for: bool) -> Option<bool> {
    match ending {
        Ending::Released => Some(true),
        Ending::Returned => Some(false),
        Ending::Left { at_ns } if trap.time_ns <= at_ns => Some(true),
        // The time of such a trap is that of its stop, so the access may have come first.
        Ending::Left { .. } if was_held_for && !trap.in_kernel => None,
        Ending::Left { .. } => Some(false),
    }
}
