//! The watch table. [`Table::apply`] is the only way to change it.

use super::Watch;
use super::change::{Change, Ending, Entry, Placement, Resolved};
use super::population::{Population, PopulationChange};
use crate::model::{Addr, Context, Duty, Hook, Instance, SpaceId, ValueId, WatchId};
use crate::plan::Wanted;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Enabled,
    Disabled,
    Deleted,
    /// The watch could not be armed when it was added, and the user has no number for it.
    Refused,
}

struct Row {
    watch: Watch,
    state: State,
    /// In how many spaces it has a place.
    places: usize,
    /// Where it was first found was a library.
    in_library: Option<bool>,
    tally: Tally,
}

/// What the hooks of a watch on objects have seen, in all processes.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub was_called: bool,
    /// The most in one process.
    pub made: u64,
    pub has_picked: bool,
}

#[derive(Clone, Default)]
struct Space {
    loader_hook: Option<Addr>,
    awaits_libraries: bool,
    waypoints: Vec<Addr>,
    resolved_ifuncs: Vec<(Addr, Addr)>,
    placements: BTreeMap<WatchId, Placement>,
    /// The instances of each owner, oldest first; under `None`, those of every thread.
    instances: BTreeMap<Option<Context>, Vec<Rc<Instance>>>,
    /// Those of them that are wide.
    wide: FxHashSet<Rc<Instance>>,
    /// Those on the first bytes of a place, and then the newest first.
    probes: Vec<Rc<Instance>>,
    populations: BTreeMap<WatchId, Population>,
    /// The wide instances in objects, by the object's address. They come by the thousand, and so are
    /// kept out of all that is gone through to plan a thread's slots. Those with pointers need slots for
    /// them, and are not here.
    crowd: BTreeMap<(WatchId, Addr), Rc<Instance>>,
}

#[derive(Default)]
pub struct Table {
    rows: Vec<Row>,
    /// The watches that were not refused, in the order of their numbers.
    numbered: Vec<WatchId>,
    spaces: BTreeMap<SpaceId, Space>,
}

fn index(watch: WatchId) -> usize {
    watch.row as usize
}

fn place_in_crowd(instance: &Instance) -> Option<(WatchId, Addr)> {
    Some((
        instance.watch,
        instance.object().filter(|_| instance.is_wide() && instance.pointers.is_empty())?.addr,
    ))
}

impl Table {
    /// Makes the change, and adds what came of it to `journal`. One in a space that has gone does nothing.
    pub fn apply(&mut self, change: Change, journal: &mut Vec<Entry>) {
        match change {
            Change::Add(watch) => {
                let (state, tally) = (State::Enabled, Tally::default());
                self.numbered.push(self.next_id());
                self.rows.push(Row { watch: *watch, state, places: 0, in_library: None, tally });
            }
            Change::Retract(first) => {
                for watch in self.numbered.split_off(first.number as usize - 1) {
                    self.disable(watch, Ending::Returned, journal);
                    self.rows[index(watch)].state = State::Refused;
                }
            }
            Change::Enable(watch) => {
                self.rows[index(watch)].state = State::Enabled;
                journal.push(Entry::Enabled(watch));
            }
            Change::Disable { watch, reason, ending } => {
                self.disable(watch, ending, journal);
                journal.extend(reason.map(|reason| Entry::Disarmed { watch, reason }));
            }
            Change::Delete(watch) => {
                self.disable(watch, Ending::Released, journal);
                self.rows[index(watch)].state = State::Deleted;
                journal.push(Entry::Disarmed { watch, reason: "deleted".into() });
            }
            Change::StopHolding => {
                for row in &mut self.rows {
                    row.watch.stops = false;
                }
                journal.extend(self.spaces.keys().map(|&space| Entry::HooksChanged(space)));
            }
            Change::AddSpace { space, loader_hook } => {
                self.spaces.insert(space, Space { loader_hook, ..Space::default() });
            }
            Change::CopySpace { parent, child } => self.copy_space(parent, child, journal),
            Change::DropSpace(space) => self.drop_space(space, journal),
            Change::AwaitLibraries(id, awaits) => {
                if let Some(space) = self.spaces.get_mut(&id).filter(|space| space.awaits_libraries != awaits)
                {
                    space.awaits_libraries = awaits;
                    journal.push(Entry::HooksChanged(id));
                }
            }
            Change::Waypoints(id, addresses) => {
                if let Some(space) = self.spaces.get_mut(&id).filter(|space| space.waypoints != addresses) {
                    space.waypoints = addresses;
                    journal.push(Entry::HooksChanged(id));
                }
            }
            Change::IfuncResolved { space, resolver, chosen } => {
                self.spaces.entry(space).and_modify(|space| space.resolved_ifuncs.push((resolver, chosen)));
            }
            Change::Place { space, watch, placement } => self.place(space, watch, placement, journal),
            Change::Unplace { space, watch, reason, ending } => {
                self.unplace(space, watch, reason, ending, journal)
            }
            Change::Begin { instance, heir_of } => self.begin(instance.into(), heir_of, journal),
            Change::Renew(instance) => journal.push(Entry::Renewed(instance)),
            Change::End(instance, ending) => self.end_one(&instance, ending, journal),
            Change::Probe { probe, most } => self.add_probe(probe.into(), most, journal),
            Change::DropOwner(space, owner) => self.drop_owner(space, owner, journal),
            Change::Population { space, watch, change } => self.populate(space, watch, change, journal),
        }
    }

    fn begin(&mut self, instance: Rc<Instance>, heir_of: Option<ValueId>, journal: &mut Vec<Entry>) {
        let Some(space) = self.spaces.get_mut(&instance.space) else { return };
        if let Some(key) = place_in_crowd(&instance) {
            space.crowd.insert(key, instance.clone());
        } else {
            space.wide.extend(instance.is_wide().then(|| instance.clone()));
            space.instances.entry(instance.owner()).or_default().push(instance.clone());
        }
        journal.push(Entry::Began { instance, heir_of });
    }

    fn end_one(&mut self, instance: &Rc<Instance>, ending: Ending, journal: &mut Vec<Entry>) {
        self.end_at_most(
            1,
            (instance.space, instance.owner()),
            |other| *other == **instance,
            ending,
            journal,
        );
        if let Some(key) = place_in_crowd(instance).filter(|_| self.is_live(instance)) {
            self.spaces.entry(instance.space).and_modify(|space| drop(space.crowd.remove(&key)));
            journal.push(Entry::Ended(instance.clone(), ending));
        }
    }

    fn drop_owner(&mut self, id: SpaceId, owner: Context, journal: &mut Vec<Entry>) {
        self.end(id, Some(owner), |_| true, Ending::Released, journal);
        if let Some((space, tid)) = self.spaces.get_mut(&id).zip(owner.tid()) {
            for population in space.populations.values_mut() {
                population.apply(PopulationChange::Calls { tid, keep: 0, then: Vec::new() });
            }
        }
    }

    fn populate(&mut self, id: SpaceId, watch: WatchId, change: PopulationChange, journal: &mut Vec<Entry>) {
        let Some(space) = self.spaces.get_mut(&id).filter(|it| it.placements.contains_key(&watch)) else {
            return;
        };
        let (population, tally) =
            (space.populations.entry(watch).or_default(), &mut self.rows[index(watch)].tally);
        let lifecycle = space.placements[&watch].resolved().and_then(|it| it.place.lifecycle.as_ref());
        let last_nth = lifecycle.and_then(|lifecycle| lifecycle.last_nth);
        match &change {
            &PopulationChange::Counted(made) => {
                (tally.was_called, tally.made) = (true, tally.made.max(made));
                journal.extend(last_nth.filter(|&last| made >= last).map(|_| Entry::HooksChanged(id)));
            }
            PopulationChange::Set(life) => {
                tally.has_picked |= life.watched.is_some();
                journal.push(Entry::HooksChanged(id));
            }
            PopulationChange::Remove(_) | PopulationChange::Unprobed(_) => {
                journal.push(Entry::HooksChanged(id))
            }
            PopulationChange::Calls { tid, then, .. } => {
                let makes =
                    |function: usize| lifecycle.is_some_and(|it| it.hooked[function].duty == Duty::Makes);
                tally.was_called |= then.iter().any(|call| makes(call.function));
                journal.push(Entry::CallsChanged(id, *tid));
            }
        }
        population.apply(change);
    }

    fn add_probe(&mut self, probe: Rc<Instance>, most: usize, journal: &mut Vec<Entry>) {
        let Some(Space { probes, .. }) = self.spaces.get_mut(&probe.space) else { return };
        let mut ended: Vec<_> =
            probes.extract_if(.., |old| (old.watch, old.range) == (probe.watch, probe.range)).collect();
        probes.insert(0, probe.clone());
        probes.sort_by_key(|probe| probe.offset_in_head().unwrap_or(u64::MAX));
        let heads = probes.partition_point(|probe| probe.offset_in_head().is_some());
        ended.extend(probes.drain((heads + most).min(probes.len())..));
        journal.extend(ended.into_iter().map(|old| Entry::Ended(old, Ending::Released)));
        journal.push(Entry::Began { instance: probe, heir_of: None });
    }

    fn disable(&mut self, watch: WatchId, ending: Ending, journal: &mut Vec<Entry>) {
        self.rows[index(watch)].state = State::Disabled;
        journal.push(Entry::Disabled);
        for space in self.spaces() {
            self.unplace(space, watch, None, ending, journal);
        }
    }

    fn copy_space(&mut self, parent: SpaceId, child: SpaceId, journal: &mut Vec<Entry>) {
        let Some(parent) = self.spaces.get(&parent) else { return };
        let copy = Space {
            loader_hook: parent.loader_hook,
            awaits_libraries: parent.awaits_libraries,
            waypoints: parent.waypoints.clone(),
            resolved_ifuncs: parent.resolved_ifuncs.clone(),
            placements: parent.placements.clone(),
            populations: parent.populations.iter().map(|(&watch, it)| (watch, it.forked())).collect(),
            ..Space::default()
        };
        for (&watch, placement) in &copy.placements {
            self.rows[index(watch)].places += usize::from(placement.resolved().is_some());
        }
        // The child needs uprobes of its own, even if it has no object yet.
        if copy.placements.values().filter_map(Placement::resolved).any(|it| it.place.lifecycle.is_some()) {
            journal.push(Entry::HooksChanged(child));
        }
        self.spaces.insert(child, copy);
    }

    fn drop_space(&mut self, space: SpaceId, journal: &mut Vec<Entry>) {
        for watch in self.placements(space).map(|(watch, _)| watch).collect::<Vec<_>>() {
            let goes_on = self.spaces.len() > 1 && self.watch(watch).lasts_one_call();
            self.unplace(
                space,
                watch,
                goes_on.then(|| "its process has ended".into()),
                Ending::Released,
                journal,
            );
        }
        self.spaces.remove(&space);
    }

    fn place(&mut self, id: SpaceId, watch: WatchId, placement: Placement, journal: &mut Vec<Entry>) {
        self.unplace(id, watch, None, Ending::Released, journal);
        let (Some(space), row) = (self.spaces.get_mut(&id), &mut self.rows[index(watch)]) else { return };
        if let Some(resolved) = placement.resolved() {
            row.places += 1;
            row.in_library.get_or_insert(resolved.in_library);
        }
        space.placements.insert(watch, placement);
        journal.push(Entry::Placed(id, watch));
    }

    fn unplace(
        &mut self,
        id: SpaceId,
        watch: WatchId,
        reason: Option<String>,
        ending: Ending,
        journal: &mut Vec<Entry>,
    ) {
        let Some(space) = self.spaces.get_mut(&id) else { return };
        let Some(placement) = space.placements.remove(&watch) else { return };
        space.populations.remove(&watch);
        let in_objects =
            space.crowd.extract_if((watch, Addr::NULL)..=(watch, Addr::new(u64::MAX)), |_, _| true);
        journal.extend(in_objects.map(|(_, instance)| Entry::Ended(instance, ending)));
        for owner in space.instances.keys().copied().chain([None]).collect::<Vec<_>>() {
            self.end(id, owner, |instance| instance.watch == watch, ending, journal);
        }
        journal.push(Entry::HooksChanged(id));
        let row = &mut self.rows[index(watch)];
        row.places -= usize::from(placement.resolved().is_some());
        if let (Some(reason), 0) = (reason, row.places) {
            // Nothing can bring such a watch back, except the user.
            if row.watch.fixed.is_some() {
                row.state = State::Disabled;
            }
            journal.push(Entry::Disarmed { watch, reason });
        }
    }

    fn end(
        &mut self,
        space: SpaceId,
        owner: Option<Context>,
        is_meant: impl Fn(&Instance) -> bool,
        ending: Ending,
        journal: &mut Vec<Entry>,
    ) {
        self.end_at_most(usize::MAX, (space, owner), is_meant, ending, journal);
    }

    /// Stops searching after `most` instances, so that ending each of thousands in turn is not quadratic.
    fn end_at_most(
        &mut self,
        most: usize,
        (space, owner): (SpaceId, Option<Context>),
        is_meant: impl Fn(&Instance) -> bool,
        ending: Ending,
        journal: &mut Vec<Entry>,
    ) {
        let Some(Space { instances: all, wide, probes, .. }) = self.spaces.get_mut(&space) else { return };
        let orphans =
            probes.extract_if(.., |it| it.owner() == owner && it.whole().is_some_and(|it| is_meant(it)));
        journal.extend(orphans.map(|probe| Entry::Ended(probe, ending)));
        let Some(owned) = all.get_mut(&owner) else { return };
        for instance in owned.extract_if(.., |instance| is_meant(instance)).take(most) {
            wide.remove(&instance);
            journal.push(Entry::Ended(instance, ending));
        }
        if owned.is_empty() {
            all.remove(&owner);
        }
    }

    /// Every watch that there has been, deleted ones too.
    pub fn watches(&self) -> impl Iterator<Item = WatchId> {
        self.numbered.iter().copied()
    }

    pub fn with_number(&self, number: u32) -> Option<WatchId> {
        self.numbered.get((number as usize).checked_sub(1)?).copied()
    }

    pub fn was_refused(&self, watch: WatchId) -> bool {
        self.rows[index(watch)].state == State::Refused
    }

    pub fn enabled(&self) -> Vec<WatchId> {
        self.watches().filter(|&watch| self.is_enabled(watch)).collect()
    }

    pub fn next_id(&self) -> WatchId {
        WatchId { row: self.rows.len() as u32, number: self.numbered.len() as u32 + 1 }
    }

    pub fn watch(&self, watch: WatchId) -> &Watch {
        &self.rows[index(watch)].watch
    }

    pub fn is_enabled(&self, watch: WatchId) -> bool {
        self.rows[index(watch)].state == State::Enabled
    }

    pub fn is_deleted(&self, watch: WatchId) -> bool {
        self.rows[index(watch)].state == State::Deleted
    }

    pub fn was_found_in_library(&self, watch: WatchId) -> bool {
        self.rows[index(watch)].in_library == Some(true)
    }

    /// The spaces in which watches can be placed, oldest first.
    pub fn spaces(&self) -> Vec<SpaceId> {
        self.spaces.keys().copied().collect()
    }

    pub fn has_space(&self, space: SpaceId) -> bool {
        self.spaces.contains_key(&space)
    }

    pub fn placements(&self, space: SpaceId) -> impl Iterator<Item = (WatchId, &Placement)> {
        let all = self.spaces.get(&space).into_iter().flat_map(|space| &space.placements);
        all.map(|(&watch, placement)| (watch, placement))
    }

    pub fn placement(&self, space: SpaceId, watch: WatchId) -> Option<&Placement> {
        self.spaces.get(&space)?.placements.get(&watch)
    }

    pub fn resolved(&self, space: SpaceId, watch: WatchId) -> Option<&Resolved> {
        self.placement(space, watch)?.resolved()
    }

    pub fn resolved_ifuncs(&self, space: SpaceId) -> &[(Addr, Addr)] {
        self.spaces.get(&space).map_or(&[], |space| &space.resolved_ifuncs)
    }

    /// Whether something waits for the space's loader.
    pub fn needs_loader(&self, id: SpaceId) -> bool {
        self.spaces.get(&id).is_some_and(|space| space.awaits_libraries)
            || self.placements(id).any(|(_, placement)| placement.awaits_loader())
    }

    /// The hooks that serve no one watch.
    pub fn session_hooks(&self, id: SpaceId) -> impl Iterator<Item = (Hook, Addr)> {
        self.spaces.get(&id).into_iter().flat_map(move |space| {
            let loader = space.loader_hook.filter(|_| self.needs_loader(id)).map(|addr| (Hook::Loader, addr));
            loader.into_iter().chain(space.waypoints.iter().map(|&addr| (Hook::Waypoint, addr)))
        })
    }

    pub fn population(&self, space: SpaceId, watch: WatchId) -> Option<&Population> {
        self.spaces.get(&space)?.populations.get(&watch)
    }

    pub fn tally(&self, watch: WatchId) -> Tally {
        self.rows[index(watch)].tally
    }

    /// The wide instances in objects, which are not among the [`instances`](Self::instances).
    pub fn crowd(&self, space: SpaceId) -> impl Iterator<Item = &Rc<Instance>> {
        self.spaces.get(&space).into_iter().flat_map(|space| space.crowd.values())
    }

    /// The wide instances, with one standing for all those in objects.
    pub fn wide_kinds(&self, id: SpaceId) -> impl Iterator<Item = &Rc<Instance>> {
        self.spaces.get(&id).into_iter().flat_map(|space| &space.wide).chain(self.crowd(id).take(1))
    }

    /// The watch's instance in the object at `addr`.
    pub fn in_object(&self, space: SpaceId, watch: WatchId, addr: Addr) -> Option<&Rc<Instance>> {
        let is_in_it =
            |it: &&Rc<Instance>| it.watch == watch && it.object().is_some_and(|it| it.addr == addr);
        self.spaces
            .get(&space)?
            .crowd
            .get(&(watch, addr))
            .or_else(|| self.owned_by(space, None).iter().find(is_in_it))
    }

    pub fn instances(&self, space: SpaceId) -> impl Iterator<Item = &Rc<Instance>> {
        self.spaces.get(&space).into_iter().flat_map(|space| space.instances.values().flatten())
    }

    pub fn probes(&self, space: SpaceId) -> &[Rc<Instance>] {
        self.spaces.get(&space).map_or(&[], |space| &space.probes)
    }

    pub fn owned_by(&self, space: SpaceId, owner: Option<Context>) -> &[Rc<Instance>] {
        self.spaces.get(&space).and_then(|space| space.instances.get(&owner)).map_or(&[], Vec::as_slice)
    }

    pub fn is_live(&self, instance: &Rc<Instance>) -> bool {
        match place_in_crowd(instance) {
            Some((watch, addr)) => self.in_object(instance.space, watch, addr) == Some(instance),
            None => self.owned_by(instance.space, instance.owner()).contains(instance),
        }
    }

    /// Whether every context of the space has the same demand.
    pub fn is_uniform(&self, space: SpaceId) -> bool {
        self.spaces.get(&space).is_none_or(|space| {
            space.instances.keys().all(Option::is_none)
                && !space.populations.values().any(Population::has_calls)
        })
    }

    pub fn wanted(&self, instance: &Rc<Instance>) -> Wanted {
        Wanted { instance: instance.clone(), stops: self.watch(instance.watch).stops }
    }
}
