//! Finds the bytes that change with no trap to explain it: by another process, by a write of the kernel's that this
//! user cannot see, or by a new mapping.
//!
//! A store reaches memory before its trap reaches tripline, so one reading proves nothing. The caller takes
//! [`Readings`], observes every trap up to then, and has them compared. A difference is reported only if it is still
//! unexplained at a second comparison, with no trap in flight. An instance also gets a last look before it ends.

use super::history::Comparison;
use super::tracker::Values;
use crate::arming::SlotDifference;
use crate::hits::Views;
use crate::model::{Bytes, Context, Instance, Purpose, SpaceId, ValueId};
use rustc_hash::FxHashSet;
use std::rc::Rc;

/// What some places held at one moment. The readings can be compared once every trap up to then has been observed.
#[derive(Default)]
pub struct Readings(Vec<Reading>);

struct Reading {
    instance: Rc<Instance>,
    value: ValueId,
    memory: Bytes,
    traps_before: u64,
    time_ns: u64,
}

impl Readings {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Values {
    /// Compares a local with `old`, which it held at `read_ns`, when its history had this count of `traps`.
    pub fn compare_local(
        &mut self,
        instance: Rc<Instance>,
        old: Bytes,
        (read_ns, traps): (u64, u64),
        views: &Views,
    ) -> Option<SlotDifference> {
        let range = instance.range?;
        let new = views.target.find_space(instance.space)?.memory().bytes(range);
        old.difference(&new)?;
        let value = self.id_of(&instance, instance.space, &views.target);
        if self.is_in_flight(&instance, value, views) {
            return None;
        }
        let history = self.history_of(value, range);
        // Several threads can be inside syscalls at once, and the first to leave reports the change for all.
        let is_outdated = history.traps() != traps || history.adopted_ns() > Some(read_ns);
        if is_outdated && history.explains(&new, &[]) {
            return None;
        }
        let old = if is_outdated { history.value().clone() } else { old };
        history.adopt(new.clone(), views.target.now());
        Some(SlotDifference::new(&instance, old, new))
    }

    /// Compares a local's `memory` with its traps, for what was written without one. Every trap must
    /// hold its thread. The first look in a call only sets the basis, because until the function had made its
    /// frame, a signal's frame could lie there.
    pub fn check_local(
        &mut self,
        instance: &Rc<Instance>,
        memory: &Bytes,
        views: &Views,
    ) -> Option<SlotDifference> {
        let (value, range) = (self.id_of(instance, instance.space, &views.target), instance.range?);
        let history = self.history_of(value, range);
        let (has_basis, old) = (history.adopted_ns().is_some(), history.value().clone());
        if !memory.is_complete() || has_basis && history.explains(memory, &[]) {
            return None;
        }
        views.sources.registers().synchronize(instance.watch);
        if self.is_in_flight(instance, value, views) {
            return None;
        }
        self.history_of(value, range).adopt(memory.clone(), views.target.now());
        if has_basis && old != *memory {
            Some(SlotDifference::new(instance, old, memory.clone()))
        } else {
            None
        }
    }

    /// Takes a last look at an instance that is about to go, while its breakpoints are still set.
    pub fn compare_before_end(&mut self, instance: &Rc<Instance>, views: &mut Views) {
        let Some(mut difference) = self.last_difference(instance, views) else { return };
        difference.awaits_traps =
            instance.owner().is_none() && views.target.has_several_threads(instance.space);
        views.observe_difference(difference);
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
        if !new.is_complete() || history.explains(&new, &dropped_stores(instance, value, views)) {
            return None;
        }
        views.sources.registers().synchronize(instance.watch);
        let dropped_stores = dropped_stores(instance, value, views);
        if history.explains(&new, &dropped_stores) || self.is_in_flight(instance, value, views) {
            return None;
        }
        let old = dropped_stores.into_iter().next().unwrap_or_else(|| history.value().clone());
        self.histories.get_mut(&value)?.0.restart_at(new.clone());
        Some(SlotDifference::new(instance, old, new))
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
                if seen.insert(value) {
                    let (instance, time_ns) = (instance.clone(), views.target.now());
                    readings.push(Reading { instance, value, memory, traps_before, time_ns });
                }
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
            let Reading { instance, value, memory, traps_before, time_ns } = &reading;
            // Several readings can wait at once. One that has been reported outdates only the earlier ones.
            if self.histories.get(value).is_some_and(|(history, _)| history.adopted_ns() > Some(*time_ns)) {
                continue;
            }
            let filter_key = instance.value_id().unwrap_or(*value);
            let dropped_stores = dropped_stores(instance, *value, views);
            // The history is taken out meanwhile, because `in_flight` looks at the rest of `self`.
            let Some((mut history, sharers)) = self.histories.remove(value) else { continue };
            // Once its threads are exiting no trap can come, however busy other processes keep the loop.
            let is_running =
                |&space: &SpaceId| views.can.watches_kernel() || views.target.oldest_thread(space).is_some();
            let in_flight = || {
                self.spaces_with(*value, &views.target).iter().any(is_running)
                    && (is_assembling(instance) || self.is_in_flight(instance, *value, views))
            };
            let comparison = history.compare(memory, *traps_before, &dropped_stores, in_flight);
            let (history, _) = self.histories.entry(*value).or_insert((history, sharers));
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
                let old = dropped_stores.into_iter().next().unwrap_or_else(|| history.value().clone());
                history.adopt(memory.clone(), *time_ns);
                if let Some((filter, now)) = views.sources.kernel_filter().zip(memory.word()) {
                    filter.restate_value(filter_key, now);
                }
                let difference = SlotDifference::new(instance, old, memory.clone());
                views.observe_difference(difference);
            }
        }
        Readings(suspect)
    }

    /// Whether a thread has trapped on these bytes, in any process that has them, and has yet to stop.
    fn is_in_flight(&self, instance: &Instance, value: ValueId, views: &Views) -> bool {
        let has_trapped = |context: &Context| {
            let purposes =
                views.sources.registers().in_flight(*context).flat_map(|each| each.purposes.iter());
            purposes.filter_map(Purpose::watched).any(|other| other.watch == instance.watch)
        };
        // Any thread may write a local, so only the owner of a thread-local variable is asked alone.
        if let Some(owner) = instance.owner()
            && instance.frame().is_none()
        {
            return has_trapped(&owner);
        }
        let spaces = self.spaces_with(value, &views.target);
        spaces.into_iter().any(|space| views.target.contexts(space).iter().any(has_trapped))
    }
}

/// Each thread's latest store to the place as the kernel's filter knows it. The filter may have dropped its trap.
fn dropped_stores(instance: &Instance, value: ValueId, views: &mut Views) -> Vec<Bytes> {
    let (key, len) = (instance.value_id().unwrap_or(value), instance.range.unwrap_or_default().len.min(8));
    let latest = views.sources.kernel_filter().map(|filter| filter.latest_values(key));
    latest.iter().flatten().map(|word| Bytes::known(&word.to_le_bytes()[..len as usize])).collect()
}
