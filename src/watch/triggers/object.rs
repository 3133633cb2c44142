//! Places in objects: a hook tells when one is made, when its life ends, and when its memory is used again.

use super::at_hook::AtHook;
use super::open_calls::OpenCalls;
use super::pointer::{follow, located, unlocated};
use super::{Effects, Scene, Trigger};
use crate::arch;
use crate::explain::Accessor;
use crate::model::{
    Access, Addr, AddrRange, Context, Cover, Duty, GapKind, HeapObject, Hooked, Instance, InstanceId,
    Lifecycle, Lifetime, Registers, Remark, Returned, SpaceId, Stack, Trap, Value, WatchId,
};
use crate::plan::Wide;
use crate::sizer::Place;
use crate::watch::population::{Life, OpenCall, Population, PopulationChange, Watched};
use crate::watch::{Change, Ending, demand};
use std::rc::Rc;
use std::sync::Arc;

/// The thread of `trap` is held in the lifecycle's `function`, or at its return.
pub(super) fn fired(
    scene: &mut Scene,
    (space, watch): (SpaceId, WatchId),
    function: usize,
    at_return: bool,
    trap: &Trap,
) -> Effects {
    let (table, nobody) = (scene.table, Population::default());
    let Some((place, registers)) = table.resolved(space, watch).map(|it| &it.place).zip(trap.registers)
    else {
        return Effects::default();
    };
    let Some((lifecycle, hooked)) =
        place.lifecycle.as_ref().and_then(|it| Some((it, it.hooked.get(function)?)))
    else {
        return Effects::default();
    };
    let calls = OpenCalls::of(scene, (space, watch), trap.tid, lifecycle);
    if hooked.duty.needs_return() && !at_return {
        return match lifecycle.is_in_kernel {
            true => calls.push(function, &registers),
            false => calls.entered(scene, function, &registers, Vec::new()),
        };
    }
    let (call, effects) = match at_return && trap.paired.is_none() {
        true if lifecycle.is_in_kernel => calls.pop(),
        true => calls.arrived(scene, function, &registers),
        false => Default::default(),
    };
    let population = table.population(space, watch).unwrap_or(&nobody);
    let mut event = Event { scene, space, watch, place, lifecycle, hooked, population, trap, effects };
    match (hooked.duty, trap.paired.as_deref(), call) {
        (Duty::Receives(site), ..) => event.received(site, &registers),
        (Duty::Ends, _, Some(call)) => event.resized(call, &registers),
        (Duty::Ends, ..) if at_return => {}
        (Duty::Ends, ..) => {
            let ended = event.ended(&registers);
            if !ended.is_empty() && !hooked.new_size.is_empty() {
                let Effects { changes, remarks, .. } =
                    calls.entered(event.scene, function, &registers, ended);
                event.effects.changes.extend(changes);
                event.effects.remarks.extend(remarks);
                event.effects.then.extend(make_room_for_hook(
                    event.scene,
                    space,
                    Some(Context::Thread(trap.tid)),
                ));
            }
        }
        (Duty::Allocates, Some(paired), _) => event.allocated(&paired.at_entry),
        (Duty::Allocates, _, Some(call)) => event.allocated(&call.at_entry),
        (Duty::Makes, Some(paired), _) => {
            event.made(Some(&paired.at_entry), Some(paired.nth), paired.nth - 1)
        }
        (Duty::Makes, _, Some(call)) => event.made(Some(&call.at_entry), None, call.made),
        (Duty::Makes, ..) if lifecycle.is_in_kernel => event.made(None, None, population.census().made),
        (Duty::Returns, _, Some(call)) => event.returned(function, &call.at_entry, registers.pc_addr()),
        (Duty::Makes | Duty::Allocates | Duty::Returns, _, None) => {}
    }
    event.effects
}

/// A call of one of the lifecycle's functions, and what comes of it.
struct Event<'s, 'a, 'b> {
    scene: &'s mut Scene<'a, 'b>,
    space: SpaceId,
    watch: WatchId,
    place: &'s Place,
    lifecycle: &'s Lifecycle,
    hooked: &'s Hooked,
    population: &'s Population,
    trap: &'s Trap,
    effects: Effects,
}

impl Event<'_, '_, '_> {
    fn at_hook<'r>(&'r mut self, at_entry: Option<&'r Registers>) -> AtHook<'r> {
        let (memory, threads) = self.scene.around.target.memory_and_threads(self.space);
        AtHook { at_entry, ..AtHook::new(self.trap, (memory, threads)) }
    }

    fn change(&mut self, change: PopulationChange) {
        self.effects.changes.push(Change::Population { space: self.space, watch: self.watch, change });
    }

    fn stack(&mut self, registers: Option<&Registers>) -> Arc<Stack> {
        let target = &mut self.scene.around.target;
        match registers.filter(|_| !self.trap.in_kernel) {
            Some(registers) => {
                target.catch_up_on_mappings(self.space);
                target.explain(self.space).backtrace(registers)
            }
            None => {
                let process = target.space_of(self.trap.pid);
                target.stack(process, self.trap, &Accessor::default(), Access::Execute)
            }
        }
    }

    fn forget(&mut self, addr: Addr) {
        let (instance, at_ns) = (self.scene.table.in_object(self.space, self.watch, addr), self.trap.time_ns);
        self.effects.changes.extend(instance.map(|it| Change::End(it.clone(), Ending::Left { at_ns })));
        self.change(PopulationChange::Remove(addr));
    }

    fn hand_out(&mut self, block: AddrRange) {
        for life in self.population.freed_on(block) {
            self.forget(life.object.addr);
        }
    }

    fn set(&mut self, life: Life) {
        let is_armed = life.watched.is_some() && life.object.freed.is_some() == self.lifecycle.after_free;
        let arm = || Trigger::ArmObject { space: self.space, watch: self.watch, life: life.clone() };
        self.effects.then.extend(is_armed.then(arm));
        if is_armed && self.lifecycle.is_in_kernel {
            let cause = "The kernel runs on after a call, so each object was armed a moment later";
            self.effects.remarks.push(Remark::gap(Some(self.watch), GapKind::Moved, cause));
        }
        self.change(PopulationChange::Set(life));
    }

    /// The call of the function's copy `site` has returned to `addr`.
    fn returned(&mut self, site: usize, at_entry: &Registers, addr: Addr) {
        let Some(resolved) = self.scene.table.resolved(self.space, self.watch) else { return };
        let mut instance = unlocated(self.scene, (self.space, self.watch, site), resolved, Lifetime::Space);
        let (names, trap) = (self.place.sites[site].names_at_return.clone(), self.trap.clone());
        let at = self.at_hook(Some(at_entry));
        instance.range = Some(AddrRange { addr, len: 1 });
        instance.condition = instance.condition.map(|condition| at.settled(&condition));
        let result = names[0].1.as_ref().ok().and_then(|it| it.value(&at).ok()).unwrap_or(Value::Unknown);
        self.effects.returns.push((instance, trap, Returned { site, at_entry: *at_entry, result }));
    }

    fn allocated(&mut self, at_entry: &Registers) {
        let (hooked, at) = (self.hooked, self.at_hook(Some(at_entry)));
        let Some(mut block) = at.block(&hooked.blocks[0]) else { return };
        if let Some(guess) = &hooked.size_guess {
            let arguments = guess.registers.iter().map(|&register| at_entry.addr_in(register));
            let numbers = Vec::from_iter(arguments.filter(|&it| at.memory.is_unmapped(it)).map(Addr::get));
            block.len = guess.size(&numbers).clamp(1, block.len);
        }
        self.hand_out(block);
    }

    /// `nth` is given if the kernel counts. Up to `made_before`, objects are older than this call.
    fn made(&mut self, at_entry: Option<&Registers>, nth: Option<u64>, made_before: u64) {
        let (result, made) = (&self.hooked.blocks[0], self.population.census().made);
        let Some(block) = self.at_hook(at_entry).block(result) else {
            return self.change(PopulationChange::Counted(made));
        };
        if let Some(known) = self.population.live_at(block.addr) {
            // An inner call of the function has made it, and this one only passes it on.
            if known.object.nth > made_before {
                return;
            }
            let Lifecycle { function, .. } = self.lifecycle;
            if !known.was_resized {
                self.effects.remarks.push(Remark::BlindSpot(format!(
                    "`{function}` returned an object again whose life had not ended. If it comes from a pool, \
                     --until tells when it goes back."
                )));
            }
            self.forget(block.addr);
        }
        let size = result.size.as_ref().map(|_| block.len).or(self.lifecycle.size);
        let (nth, maker) = (nth.unwrap_or(made + 1), Some(self.lifecycle.function.clone()));
        let object = HeapObject { nth, addr: block.addr, size, maker, born: Arc::default(), freed: None };
        if let Some(life) = self.begin(object, (0, None), at_entry).filter(|life| life.watched.is_some()) {
            self.set(life);
        }
    }

    fn received(&mut self, site: usize, registers: &Registers) {
        let around = &mut *self.scene.around;
        let frame = (!self.trap.in_kernel)
            .then(|| around.target.explain(self.space).frame_address(registers))
            .flatten();
        let (argument, made) = (&self.hooked.blocks[0], self.population.census().made);
        let Some(AddrRange { addr, .. }) = (AtHook { frame, ..self.at_hook(None) }).block(argument) else {
            return self.change(PopulationChange::Counted(made));
        };
        let known = self.population.live_at(addr);
        if known.is_none_or(|life| life.watched.is_none()) {
            let nth = known.map_or(made + 1, |life| life.object.nth);
            let object = HeapObject { nth, addr, size: None, maker: None, born: Arc::default(), freed: None };
            let life = self.begin(object, (site, frame), Some(registers));
            life.into_iter().for_each(|life| self.set(life));
        }
    }

    /// Counts an object, and judges it by `--pick`.
    fn begin(
        &mut self,
        object: HeapObject,
        (site, frame): (usize, Option<Addr>),
        at_entry: Option<&Registers>,
    ) -> Option<Life> {
        let (HeapObject { nth, addr, size, .. }, place, pick) =
            (&object, self.place, self.hooked.pick.as_ref());
        let follows_pointers = self.hooked.duty == Duty::Makes
            && place.pointer_count() > 0
            && !self.lifecycle.is_in_kernel
            && !self.scene.table.watch(self.watch).pin;
        let (at, template) =
            (AtHook { frame, nth: *nth, object: *addr, ..self.at_hook(at_entry) }, place.sites.get(site)?);
        let is_picked = at.picks(pick);
        let path = follows_pointers.then(|| at.settled(&template.addr));
        let place_at = at.address(&template.addr);
        let behind = at.address(template.addr.base()).filter(|it| it != addr);
        let condition = template.condition.as_ref().map(|condition| at.settled(condition));
        let watched = Watched { site, addr: place_at, behind, path, condition };
        let inside = place_at.filter(|_| size.is_none() && behind.is_none());
        let end = inside.map_or(*addr + size.unwrap_or(0), |it| it.saturating_add(place.len)).max(*addr + 1);
        self.change(PopulationChange::Counted(*nth));
        self.hand_out(AddrRange::between(*addr, end));
        if is_picked.is_none() {
            let cause = "--pick needed memory that could not be read, so some objects were left out";
            self.effects.remarks.push(Remark::gap(Some(self.watch), GapKind::Object, cause));
        }
        let watched = (is_picked == Some(true)).then_some(watched);
        let born = if watched.is_some() { self.stack(at_entry) } else { object.born.clone() };
        Some(Life { object: HeapObject { born, ..object }.into(), end, watched, was_resized: false })
    }

    /// Ends the lives in the blocks that the call is given, and returns them.
    fn ended(&mut self, registers: &Registers) -> Vec<Life> {
        let (hooked, population) = (self.hooked, self.population);
        let (at, mut ending, mut is_in_doubt) =
            (self.at_hook(None), Vec::<(&Life, AddrRange, bool)>::new(), false);
        for block in &hooked.blocks {
            if hooked.are_blocks_guessed && !ending.is_empty() {
                break;
            }
            let Some(bytes) = at.block(block) else { continue };
            if block.is_uncertain {
                is_in_doubt |= population.live_in(bytes).any(|life| bytes.contains(life.object.addr));
                continue;
            }
            let stays = || block.is_unmapped.as_ref().is_none_or(|it| it.evaluate(&at) == Some(0));
            ending.extend(population.live_in(bytes).map(|life| (life, bytes, stays())));
        }
        if is_in_doubt && ending.is_empty() {
            let cause = format!(
                "It is not known where in its block an object of `{}` lies, so one may have been watched after \
                 `{}` was given that block",
                self.lifecycle.function, hooked.name
            );
            self.effects.remarks.push(Remark::gap(Some(self.watch), GapKind::Call, cause));
        }
        for &(life, block, stays_mapped) in &ending {
            if !block.contains(life.object.addr) && self.await_new_pointer(life) {
                continue;
            }
            self.forget(life.object.addr);
            if self.lifecycle.after_free && stays_mapped && life.watched.is_some() {
                let object = HeapObject {
                    freed: Some(self.stack(Some(registers))),
                    ..HeapObject::clone(&life.object)
                };
                self.set(Life { object: object.into(), ..life.clone() });
            }
        }
        ending.into_iter().map(|(life, ..)| life.clone()).collect()
    }

    /// The block that the object's pointer leads to is being freed. If that pointer is followed, the place has no
    /// address until the pointer is written, and this returns true.
    fn await_new_pointer(&mut self, life: &Life) -> bool {
        let instance = self.scene.table.in_object(self.space, self.watch, life.object.addr);
        let Some(old) = instance.filter(|it| !it.pointers.is_empty()) else { return false };
        let instance =
            Instance { id: InstanceId::fresh(), range: None, backing: None, ..Instance::clone(old) };
        self.effects.changes.extend([
            Change::End(old.clone(), Ending::Left { at_ns: self.trap.time_ns }),
            Change::Begin { instance, heir_of: None },
        ]);
        true
    }

    /// A `realloc` has returned. The lives in its block go on if it has failed, or has left them where they were.
    fn resized(&mut self, call: &OpenCall, registers: &Registers) {
        let (hooked, at) = (self.hooked, self.at_hook(Some(&call.at_entry)));
        let factors: Vec<u64> = hooked.new_size.iter().filter_map(|term| term.evaluate(&at)).collect();
        let size = factors.iter().fold(1, |product: u64, &factor| product.saturating_mul(factor));
        let (old, new) =
            (call.at_entry.addr_in(arch::ARGUMENTS[0]), registers.addr_in(arch::RESULT_REGISTER));
        // A null result for a size of 0 means that the block was freed.
        let has_failed = new.is_null() && size != 0;
        let new_end = arch::untagged(new).saturating_add(size);
        for life in call.suspended.iter() {
            let addr = life.object.addr;
            let has_stayed = new == old && life.end_of_use(self.place.len) <= new_end;
            // A maker that has passed this very result on may have been heard of first.
            let is_replaced =
                self.population.live_at(addr).is_some_and(|it| it.object.nth != life.object.nth);
            if (has_failed || has_stayed) && !is_replaced {
                let mut life = Life { was_resized: true, ..life.clone() };
                let is_sized_by_call = self.lifecycle.size.is_none() && life.object.size.is_some();
                if has_stayed && is_sized_by_call && addr == arch::untagged(new) {
                    life.object = HeapObject { size: Some(size), ..HeapObject::clone(&life.object) }.into();
                    life.end = new_end;
                }
                self.forget(addr);
                self.set(life);
            }
        }
    }
}

/// Gives the place in an object slots if they are free, and otherwise makes it wide.
pub(super) fn arm(scene: &mut Scene, (space, watch): (SpaceId, WatchId), life: &Life) -> Effects {
    let (table, planner) = (scene.table, scene.around.planner);
    let is_new = table.in_object(space, watch, life.object.addr).is_none();
    let Some((resolved, watched)) =
        table.resolved(space, watch).zip(life.watched.as_ref()).filter(|_| is_new)
    else {
        return Effects::default();
    };
    let label = &resolved.placed.label;
    let gap =
        |cause| Remark::gap(Some(watch), GapKind::Object, cause).about(format!("object {}", life.object.nth));
    let missed = |why: &str| Effects {
        remarks: vec![gap(format!("`{label}` was not watched in some objects, as {why}"))],
        ..Effects::default()
    };
    let has_slots = |instance: &Instance| {
        planner.has_slots_for(
            &demand(table, space, None, false, planner),
            &table.wanted(&Rc::new(instance.clone())),
        )
    };
    let mut model =
        unlocated(scene, (space, watch, watched.site), resolved, Lifetime::Object(life.object.clone()));
    model.condition = watched.condition.clone();
    let mut remarks = Vec::new();
    if let Some(path) = &watched.path {
        let mut following = Instance { term: path.clone(), ..model.clone() };
        Arc::make_mut(&mut following.placed).pinned = false;
        let instance = located(scene, following);
        if has_slots(&instance) {
            return vec![Change::Begin { instance, heir_of: None }].into();
        }
        remarks.push(gap(format!(
            "No slot was left for the pointers on the way to `{label}`, so they were read only once"
        )));
    }
    let Some(addr) = watched.addr else {
        return missed("a pointer on the way was null");
    };
    let mut instance = located(scene, Instance { term: addr.into(), ..model });
    if !instance.is_wide() && !has_slots(&instance) {
        if scene.can().wide == Wide::Off || !instance.placed.can_go_wide() {
            return missed("no slot was left");
        }
        instance.cover = Cover::Wide;
    }
    Effects { changes: vec![Change::Begin { instance, heir_of: None }], remarks, ..Effects::default() }
}

/// A pointer in an object has moved its place to that of `new`, which now ends with another block.
pub(super) fn moved(scene: &Scene, new: &Instance) -> Option<Change> {
    let (space, watch) = (new.space, new.watch);
    let mut life = scene.table.population(space, watch)?.live_at(new.object()?.addr)?.clone();
    let watched = life.watched.as_mut()?;
    watched.addr = new.range.map(|range| range.addr);
    watched.behind = follow(new.term.base(), scene.around.target.space(space).memory(), false).0;
    Some(Change::Population { space, watch, change: PopulationChange::Set(life) })
}

/// Has debug registers carry the hooks of `function`, and makes room for them. The objects are counted on
/// from `made`.
pub(super) fn hook_by_register(
    scene: &Scene,
    (space, watch): (SpaceId, WatchId),
    function: usize,
    made: u64,
) -> Effects {
    let mut changes = vec![PopulationChange::Unprobed(function)];
    if made > 0 {
        changes.push(PopulationChange::Counted(made));
    }
    Effects {
        changes: changes.into_iter().map(|change| Change::Population { space, watch, change }).collect(),
        then: Vec::from_iter(make_room_for_hook(scene, space, None)),
        ..Effects::default()
    }
}

/// The trigger that makes instances wide if `owner` has too few slots for a new hook beside them.
fn make_room_for_hook(scene: &Scene, space: SpaceId, owner: Option<Context>) -> Option<Trigger> {
    (scene.can().wide != Wide::Off).then(|| Trigger::MakeRoom(space, [owner].into()))
}

/// Whether the program of `space` has run any code of its own, and so may have made objects.
pub(super) fn has_begun(scene: &mut Scene, space: SpaceId) -> bool {
    let target = &mut scene.around.target;
    let [tid] = target.threads_of(space)[..] else { return true };
    let Some(registers) = target.threads().registers(tid) else { return true };
    let steps = target.explain(space).unwind_held(&registers).steps;
    let contents = target.space(space);
    let loader = contents.loader().hook.and_then(|hook| contents.mappings().code_at(hook));
    let is_starting = |pc| pc == contents.loader().entry || loader.is_some_and(|it| it.extent().contains(pc));
    !steps.iter().all(|step| is_starting(step.pc))
}
