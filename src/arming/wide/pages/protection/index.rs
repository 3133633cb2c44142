//! Finds the instances on some pages quickly, however many there are elsewhere.
//!
//! Instances can overlap, so one map sorted by address would not tell how far back to search. They are
//! therefore grouped by length, and within a group no instance can reach further than the group's longest.

use crate::arming::wide::pages::geometry::pages_under;
use crate::model::{Addr, AddrRange, Instance, InstanceId};
use std::collections::BTreeMap;
use std::rc::Rc;

type Key = (Addr, InstanceId);

/// For each power of two, the instances whose pages are at most that long, by their first page.
#[derive(Default)]
pub struct PageIndex(BTreeMap<u64, BTreeMap<Key, Rc<Instance>>>);

/// The instance's group, and its key there.
fn position(instance: &Instance) -> (u64, Key) {
    let pages = pages_under(instance);
    (pages.len.next_power_of_two(), (pages.addr, instance.id))
}

impl PageIndex {
    pub fn insert(&mut self, instance: &Rc<Instance>) {
        let (class, key) = position(instance);
        self.0.entry(class).or_default().insert(key, instance.clone());
    }

    /// Returns whether the instance was in the index.
    pub fn remove(&mut self, instance: &Instance) -> bool {
        let (class, key) = position(instance);
        let was_there = self.0.get_mut(&class).is_some_and(|all| all.remove(&key).is_some());
        self.0.retain(|_, all| !all.is_empty());
        was_there
    }

    pub fn has(&self, instance: &Instance) -> bool {
        let (class, key) = position(instance);
        self.0.get(&class).is_some_and(|all| all.contains_key(&key))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The instances whose pages overlap `bytes`.
    pub fn on(&self, bytes: AddrRange) -> impl Iterator<Item = &Rc<Instance>> {
        let near = self.0.iter().flat_map(move |(&longest, all)| {
            let from = (bytes.addr.saturating_sub(longest - 1), InstanceId::FIRST);
            all.range(from..).take_while(move |((start, _), _)| *start < bytes.end())
        });
        near.map(|(_, instance)| instance).filter(move |instance| pages_under(instance).overlaps(bytes))
    }
}
