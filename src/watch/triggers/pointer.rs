//! Follows a place's pointers to an address, and again whenever one of them is written.

use super::frame::{CallState, call_state, end_call};
use super::{Effects, Scene, object};
use crate::arch;
use crate::explain::Accessor;
use crate::model::{
    Access, Addr, AddrRange, Cover, Environment, GapKind, Input, Instance, InstanceId, Lifetime, Move,
    Remark, SpaceId, Term, Trap, WatchId,
};
use crate::target::{AddressSpace, Memory};
use crate::watch::change::Resolved;
use crate::watch::{Change, Ending};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// Reads memory, and keeps the addresses that it read.
struct Following<'a> {
    memory: &'a Memory,
    read: RefCell<Vec<AddrRange>>,
}

impl Environment for Following<'_> {
    fn input(&self, _: Input) -> Option<u64> {
        None
    }

    fn load(&self, addr: Addr, len: u8) -> Option<u128> {
        let value = self.memory.number(addr, len)?;
        self.read.borrow_mut().push(AddrRange { addr: arch::untagged(addr), len: len.into() });
        Some(value)
    }
}

/// Where `term` leads now, unless through a null pointer; and the pointers on the way.
pub fn follow(term: &Term, memory: &Memory, kernel: bool) -> (Option<Addr>, Vec<AddrRange>) {
    let following = Following { memory, read: RefCell::default() };
    let addr = term.address(&following).map(|addr| if kernel { addr } else { arch::untagged(addr) });
    let mut pointers = following.read.take();
    pointers.dedup();
    let value = |term: &Term| term.address(&Following { memory, read: RefCell::default() });
    for (word, _) in term.loads().into_iter().filter(|(_, field)| field.is_unwatched) {
        pointers.retain(|pointer| Some(pointer.addr) != value(word));
    }
    // Far into an array, the distance from a null pointer looks like an address.
    let is_pointer = matches!(term.base(), Term::Load { field, .. } if field.len == 8);
    let is_from_null = is_pointer && !kernel && value(term.base()) == Some(Addr::NULL);
    let addr = addr.filter(|_| !is_from_null);
    let is_plausible = if kernel { Addr::is_in_kernel } else { arch::is_user_address };
    (addr.filter(|&addr| pointers.is_empty() || is_plausible(addr)), pointers)
}

/// Until its file is relocated, a pointer with an initializer holds a link-time address.
fn is_unrelocated(addr: Addr, pointers: &[AddrRange], space: &AddressSpace) -> bool {
    let home = pointers.last().and_then(|pointer| space.mappings().holding(pointer.addr));
    home.is_some_and(|home| home.bias != 0 && home.extent().contains(home.live(addr.get())))
        && space.memory().number(addr, 1).is_none()
}

/// An instance of one site of a place, which has yet to be [`located`].
pub(super) fn unlocated(
    scene: &Scene,
    (space, watch, site): (SpaceId, WatchId, usize),
    resolved: &Resolved,
    lifetime: Lifetime,
) -> Instance {
    let (place, mut placed) = (&resolved.place, resolved.placed.clone());
    if place.has_piece_sites() {
        Arc::make_mut(&mut placed).shape = place.shape_of(site);
    }
    // Pieces that have sites of their own go wide one by one, as far as they must.
    let is_wide = !placed.fits() && (!place.has_piece_sites() || placed.len > placed.slots_available * 8);
    Instance {
        id: InstanceId::fresh(),
        watch,
        space,
        site,
        lifetime,
        term: place.sites[site].addr.clone(),
        condition: place.sites[site].condition.clone(),
        modes: scene.can().modes(place.access, scene.table.watch(watch).spec.modes),
        range: None,
        pointers: Vec::new(),
        backing: None,
        placed,
        cover: if is_wide { Cover::Wide } else { Cover::Slots },
    }
}

/// A new instance like `model`, at the address that its term leads to now.
pub(super) fn located(scene: &mut Scene, model: Instance) -> Instance {
    let space = scene.around.target.space(model.space);
    let (addr, pointers) = follow(&model.term, space.memory(), space.kernel().is_some());
    let addr = addr.filter(|&addr| !is_unrelocated(addr, &pointers, space));
    let range = addr.map(|addr| AddrRange { addr, len: model.placed.len });
    if !pointers.is_empty() && range.is_some() && range != model.range {
        scene.around.target.catch_up_on_mappings(model.space);
    }
    let backing = addr.and_then(|addr| scene.around.target.space(model.space).backing(addr));
    let mut instance = Instance { id: InstanceId::fresh(), range, pointers, backing, ..model };
    if let Some(addr) = addr
        && instance.placed.pinned
    {
        instance.term = addr.into();
        instance.pointers.clear();
    }
    if instance.access() != Access::Execute && instance.placed.addr != addr {
        let in_slots = range.filter(|_| !instance.is_wide());
        let placed = Arc::make_mut(&mut instance.placed);
        (placed.addr, placed.moved) = (addr, None);
        placed.slots = in_slots.into_iter().flat_map(|range| scene.can().rules.cover(range)).collect();
    }
    instance
}

fn describe_move(scene: &mut Scene, (old, new): (&Instance, &Instance), trap: &Trap) -> Move {
    let stack = scene.around.target.stack(old.space, trap, &Accessor::default(), Access::Write);
    let value = |it: &Instance| {
        let range = it.range.filter(|_| !it.placed.shows_parts());
        range.map(|range| scene.around.target.space(it.space).memory().bytes(range)).unwrap_or_default()
    };
    Move { pid: trap.pid.0, tid: trap.tid.0, stack, old: value(old), new: value(new) }
}

/// The thread of `trap` has written a pointer on the way to `old`, and is held.
pub(super) fn written(scene: &mut Scene, old: &Rc<Instance>, trap: &Trap) -> Effects {
    // Another thread's write of a pointer may have been handled first.
    let is_successor = |other: &&Rc<Instance>| {
        let frame = |instance: &Instance| instance.frame().map(|frame| frame.address);
        let object = |instance: &Instance| instance.object().map(|object| object.nth);
        (other.watch, other.site, frame(other), object(other))
            == (old.watch, old.site, frame(old), object(old))
    };
    let Some(old) = scene.table.owned_by(old.space, old.owner()).iter().find(is_successor) else {
        return Effects::default();
    };
    // While a stack is being moved, nothing can be told of its frames.
    let may_be_moving = old.frame().is_some_and(|frame| frame.coroutine.is_some());
    if !may_be_moving && call_state(old, trap, &mut scene.around.target) != CallState::InProgress {
        return end_call(scene, old).into();
    }
    let mut new = located(scene, Instance::clone(old));
    if (new.range, &new.pointers) == (old.range, &old.pointers) {
        return Effects::default();
    }
    let mut effects = Effects::default();
    if scene.can().watches_kernel() {
        let cause = format!(
            "The kernel runs on when `{}` moves, so its new place was armed a moment later",
            old.placed.label
        );
        effects.remarks.extend(new.range.map(|_| Remark::gap(Some(old.watch), GapKind::Moved, cause)));
    } else if old.owner().is_none()
        && new.range.is_some()
        && new.range != old.range
        && scene.around.target.contexts(old.space).len() > 1
    {
        // The trap comes after the store, and by then every other thread can use the new pointer.
        let cause = format!(
            "Other threads could run when `{}` moved, until its new place was armed",
            old.placed.label
        );
        effects.remarks.push(Remark::gap(Some(old.watch), GapKind::Moved, cause));
    }
    if new.range != old.range && old.owner().is_none() && trap.held {
        Arc::make_mut(&mut new.placed).moved = Some(describe_move(scene, (old, &new), trap).into());
    }
    let ending = if new.range == old.range { Ending::Released } else { Ending::Left { at_ns: trap.time_ns } };
    effects.changes.extend(object::moved(scene, &new));
    effects
        .changes
        .extend([Change::End(old.clone(), ending), Change::Begin { instance: new, heir_of: None }]);
    effects
}
