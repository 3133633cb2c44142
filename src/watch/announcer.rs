//! Tells the user what has become of each watch, once for each change. Armed, pending and disarmed
//! are not stored in the table: they are read off it.

use super::Table;
use super::change::{Entry, Placement};
use crate::model::{Addr, Event, Input, Instance, Placed, SpaceId, WatchId};
use crate::target::Tasks;
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    Pending,
    Armed,
    Disarmed,
}

enum Status {
    /// With the instance that stands for the watch, if it has any yet.
    Armed(Arc<Placed>, Option<Rc<Instance>>),
    Pending(String),
}

pub struct Announcement {
    pub event: Event,
    /// The watch, if this only says that its pointer has moved on.
    pub moved: Option<WatchId>,
    /// For `armed`: the instance that it describes.
    pub instance: Option<Rc<Instance>>,
}

#[derive(Default)]
pub struct Announcer {
    told: FxHashMap<WatchId, Told>,
    /// Those whose count of hits means something.
    counted: FxHashSet<WatchId>,
    /// Those of which some object has gone without slots.
    widened: FxHashSet<WatchId>,
}

/// The instance that stands for each watch. One pass over a space finds them for all its watches.
struct FirstInstances<'a> {
    table: &'a Table,
    by_space: FxHashMap<SpaceId, FxHashMap<WatchId, &'a Rc<Instance>>>,
}

impl<'a> FirstInstances<'a> {
    /// An instance with an address comes first, then a wide one, then the oldest.
    fn of(&mut self, space: SpaceId, watch: WatchId) -> Option<&'a Rc<Instance>> {
        let rank = |instance: &Instance| (instance.range.is_none(), !instance.is_wide(), instance.id);
        let table = self.table;
        let by_watch = self.by_space.entry(space).or_insert_with(|| {
            let mut by_watch = FxHashMap::default();
            for instance in table.instances(space) {
                let first: &mut &Rc<Instance> = by_watch.entry(instance.watch).or_insert(instance);
                if rank(instance) < rank(first) {
                    *first = instance;
                }
            }
            by_watch
        });
        by_watch.get(&watch).copied()
    }
}

impl Announcer {
    /// What to say of the changes in `journal`, now that they are armed.
    pub fn announce(&mut self, journal: &[Entry], table: &Table, tasks: &Tasks) -> Vec<Announcement> {
        let mut firsts = FirstInstances { table, by_space: FxHashMap::default() };
        let (mut events, mut looked_at, mut armed_at) =
            (Vec::new(), FxHashSet::default(), FxHashSet::default());
        for (index, entry) in journal.iter().enumerate() {
            let changed = match entry {
                Entry::Placed(space, watch) => (*space, *watch),
                Entry::Began { instance, .. } if instance.whole().is_some() => continue,
                Entry::Began { instance, .. } if instance.object().is_some() => {
                    events.extend(self.tell_of_object(instance, table));
                    continue;
                }
                // A pointer has moved, the slots were given up, or a thread has the first copy.
                Entry::Began { instance, heir_of: None }
                    if instance.owner().is_none()
                        && (Self::has_moved(instance, &journal[..index])
                            || Self::has_widened(instance, &journal[..index]))
                        || instance.frame().is_none() && !self.counted.contains(&instance.watch) =>
                {
                    (instance.space, instance.watch)
                }
                Entry::Disarmed { watch, reason } => {
                    self.counted.insert(*watch);
                    if self.told.insert(*watch, Told::Disarmed) != Some(Told::Disarmed) {
                        let event = Event::Disarmed { watch: watch.number, reason: reason.clone() };
                        events.push(Announcement { event, moved: None, instance: None });
                    }
                    continue;
                }
                Entry::Enabled(watch) => {
                    self.told.remove(watch);
                    continue;
                }
                _ => continue,
            };
            if looked_at.insert(changed) {
                let is_move = self.counted.contains(&changed.1)
                    && matches!(entry, Entry::Began { instance, .. } if !Self::has_widened(instance, &journal[..index]));
                let moved = is_move.then_some(changed.1);
                // The workers of a server all have a variable at one address.
                let is_new = |told: &Announcement| match &told.event {
                    Event::Armed(placed) => is_move || armed_at.insert((placed.watch, placed.addr)),
                    _ => true,
                };
                events.extend(
                    self.tell(changed, table, tasks, &mut firsts)
                        .filter(is_new)
                        .map(|told| Announcement { moved, ..told }),
                );
            }
        }
        events
    }

    /// Objects come by the thousand, so only the first that is no longer in registers is told of.
    fn tell_of_object(&mut self, instance: &Rc<Instance>, table: &Table) -> Option<Announcement> {
        let had_slots = table.resolved(instance.space, instance.watch)?.placed.fits();
        (had_slots && instance.is_wide() && table.is_live(instance) && self.widened.insert(instance.watch))
            .then(|| Announcement {
                event: Event::Armed(instance.placed.clone()),
                moved: None,
                instance: Some(instance.clone()),
            })
    }

    /// Whether `instance` takes over from the one that has just ended, at another address.
    fn has_moved(instance: &Instance, before: &[Entry]) -> bool {
        matches!(before.last(), Some(Entry::Ended(old, _)) if old.watch == instance.watch && old.range != instance.range)
    }

    fn has_widened(instance: &Instance, before: &[Entry]) -> bool {
        instance.is_wide()
            && matches!(before.last(), Some(Entry::Ended(old, _)) if old.watch == instance.watch && !old.is_wide())
    }

    fn tell(
        &mut self,
        (space, watch): (SpaceId, WatchId),
        table: &Table,
        tasks: &Tasks,
        firsts: &mut FirstInstances<'_>,
    ) -> Option<Announcement> {
        let (event, instance) = match self.status(space, watch, table, tasks, firsts)? {
            Status::Armed(placed, instance) => {
                self.told.insert(watch, Told::Armed);
                self.counted.insert(watch);
                (Event::Armed(placed), instance)
            }
            Status::Pending(_) if self.told.insert(watch, Told::Pending) == Some(Told::Pending) => {
                return None;
            }
            Status::Pending(reason) => (Event::Pending { watch: watch.number, reason }, None),
        };
        Some(Announcement { event, moved: None, instance })
    }

    /// `None` where there is nothing worth saying.
    fn status(
        &mut self,
        space: SpaceId,
        watch: WatchId,
        table: &Table,
        tasks: &Tasks,
        firsts: &mut FirstInstances<'_>,
    ) -> Option<Status> {
        let resolved = match table.placement(space, watch)? {
            Placement::Waiting if !tasks.space(space).loader().ready || self.told.contains_key(&watch) => {
                return None;
            }
            Placement::Waiting => {
                let file = table.watch(watch).spec.origin().unwrap_or("its module");
                return Some(Status::Pending(format!("waiting for {file} to be loaded")));
            }
            Placement::Relocating(_) => return None,
            Placement::Resolving { .. } => {
                // A function that is never bound is never called, so its count of 0 is right.
                self.counted.insert(watch);
                let reason = "it is a GNU IFUNC whose implementation is chosen at its first call";
                return Some(Status::Pending(reason.into()));
            }
            Placement::Resolved(resolved) => resolved,
        };
        Some(match firsts.of(space, watch) {
            None => Status::Armed(resolved.placed.clone(), None),
            Some(first) if first.range.is_some() => Status::Armed(first.placed.clone(), Some(first.clone())),
            Some(_) if resolved.place.uses(Input::ThreadPointer) => {
                Status::Pending("no thread has used it yet".into())
            }
            Some(first) => Status::Pending(match &first.placed.moved {
                Some(moved) => {
                    format!("a pointer on the way is null, since {} wrote it", moved.stack.writer(Addr::NULL))
                }
                None => "a pointer on the way is null, or not set yet".into(),
            }),
        })
    }

    pub fn was_ever_armed(&self, watch: WatchId) -> bool {
        self.counted.contains(&watch)
    }
}
