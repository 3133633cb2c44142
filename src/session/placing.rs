//! Resolves watches in an address space, again as libraries come and go, and says what became of them.

use super::engine::Engine;
use super::space::{Binding, BindingId, Placement, SpaceId};
use super::watches::Announced;
use crate::arch;
use crate::arm::Seat;
use crate::model::{Access, Error, ErrorKind, Event, Input, Method, Modes, Result, Slot, plural};
use crate::plan::{self, Role};
use crate::size::{self, Place, Scope};
use crate::spec::Subject;
use crate::target::Program;
use std::rc::Rc;
use std::sync::Arc;

impl Engine {
    pub fn program(&self, id: SpaceId) -> Program {
        let space = &self.spaces[&id];
        let mut program = match self.kernel.get().and_then(Option::as_ref).filter(|_| self.is_kernel()) {
            Some(kernel) => Program::of_kernel(kernel),
            None => Program::of_process(&space.mappings, &space.memory, &space.loader),
        };
        program.rules = self.abilities.rules;
        program
    }

    pub fn is_pinned(&self, number: u32) -> bool {
        self.watch(number).pin || self.is_kernel()
    }

    /// Places watches in every process. It is enough that one has the name.
    pub fn arm_watches(&mut self, numbers: &[u32]) -> Result<()> {
        let spaces = self.watched_spaces();
        if spaces.is_empty() {
            return Err(Error::new("the target has ended, so there is nothing to watch")
                .with_hint("start a new session"));
        }
        for &id in &spaces {
            self.refresh_mappings(id);
        }
        for &number in numbers {
            self.watch_mut(number).enabled = true;
            let results: Vec<_> = spaces.iter().map(|&id| self.place_watch(id, number, false)).collect();
            results.into_iter().reduce(Result::or).unwrap_or(Ok(()))?;
        }
        spaces.iter().try_for_each(|&id| self.check_room(id).and_then(|()| self.reseat(id)))?;
        if let (Method::Sample, Some(pid)) = (self.method, self.pid()) {
            self.seat_newcomers(pid, spaces[0])?;
        }
        spaces.into_iter().for_each(|id| numbers.iter().for_each(|&number| self.announce(id, number)));
        Ok(())
    }

    pub fn refresh_mappings(&mut self, id: SpaceId) {
        let space = self.space_mut(id);
        if let Some(&Seat::Thread(tid)) = space.seats.last() {
            space.mappings.refresh(tid);
        }
    }

    /// Resolves a watch in one space, and binds it. The caller programs the seats. `again` says
    /// that the watch is not new, and this is another program or another set of libraries.
    pub fn place_watch(&mut self, id: SpaceId, number: u32, again: bool) -> Result<()> {
        let (program, watch) = (self.program(id), self.watch(number));
        let (spec, space) = (watch.spec.clone(), &self.spaces[&id]);
        let mut scope = Scope::new(&program);
        scope.resolved_ifuncs = &space.resolved_ifuncs;
        scope.is_incidental = again && spec.origin.is_none() && !watch.in_library;
        let sized = match &watch.scoped {
            Some(place) => Ok((**place).clone()),
            None => size::place(&scope, &spec, watch.block.is_some() || watch.stops && self.relay.is_session),
        };
        let can_wait = !self.is_kernel() && self.method != Method::Sample;
        let mut place = match sized {
            Err(error)
                if matches!(error.kind(), ErrorKind::UnknownName | ErrorKind::UnknownOrigin)
                    && !space.loader.ready =>
            {
                return self.postpone(id, number, Placement::Waiting);
            }
            Err(error) if error.kind() == ErrorKind::UnknownOrigin && can_wait => {
                return self.postpone(id, number, Placement::Waiting);
            }
            Err(error) if error.kind() == ErrorKind::UnknownOrigin && !self.is_kernel() => {
                return Err(error
                    .with_hint("--method sample cannot wait for a library or a program; use bpf or ptrace"));
            }
            other => other?,
        };
        if let Some(resolver) = place.resolver {
            let placement = if space.loader.ready {
                Placement::Resolving { resolver, returns_to: None }
            } else {
                Placement::Waiting
            };
            self.check_method(number, &place).map_err(|error| spec.blame(error))?;
            return self.postpone(id, number, placement);
        }
        self.check_method(number, &place).map_err(|error| spec.blame(error))?;
        let (rules, pinned) = (self.abilities.rules, self.is_pinned(number));
        let others = space
            .placements
            .keys()
            .chain(&self.enabled_watches())
            .filter(|&&other| other != number && other != 0)
            .collect::<std::collections::BTreeSet<_>>()
            .len();
        let free = rules
            .data_slots
            .saturating_sub(plan::demand(&plan::plan(rules, &self.reservations(id))).0.max(others as u64));
        if let Some(sentence) = plan::shrink_estimate(&mut place, spec.label(), rules, free.max(1)) {
            self.warn(
                Error::new(sentence.clone())
                    .with_hint(format!("if you know its size, give it: `{}/LEN`", spec.label())),
            );
            self.blind_spot(sentence);
        }
        let shown = plan::describe(&place, &spec, number, rules, pinned, place.fixed_addr());
        if !shown.fits() {
            return Err(plan::too_large(&shown, &spec, rules));
        }
        self.state_blind_spots(number, &place);
        let unloadable = place.home.as_ref().is_some_and(|home| !program.is_permanent(home));
        self.watch_mut(number).in_library |=
            !again && place.home.is_some() && place.home.as_ref() != program.modules.first();
        let (place, shown) = (Rc::new(place), Arc::new(shown));
        self.space_mut(id)
            .placements
            .insert(number, Placement::Placed { place: place.clone(), shown, unloadable });
        self.bind_place(id, number, &place).map_err(|error| spec.blame(error))
    }

    fn postpone(&mut self, id: SpaceId, number: u32, until: Placement) -> Result<()> {
        self.space_mut(id).placements.insert(number, until);
        Ok(())
    }

    fn check_method(&self, number: u32, place: &Place) -> Result<()> {
        if self.is_kernel() {
            return self.check_kernel_place(place);
        }
        let what = match place {
            _ if place.fixed_addr().is_some_and(arch::is_kernel_address) => {
                return Err(Error::new("this is a kernel address").with_hint("watch the kernel with -k"));
            }
            _ if self.method != Method::Sample => return Ok(()),
            _ if place.is_in_frames() => "a function's variable",
            _ if place.uses(Input::ThreadPointer) => "a thread-local variable",
            _ if place.resolver.is_some() && self.spaces.values().all(|space| space.loader.ready) => {
                "an IFUNC that is not bound yet"
            }
            _ if place.pointer_count() > 0 && !self.watch(number).pin => {
                "a pointer that may move (--pin keeps its present target)"
            }
            _ => return Ok(()),
        };
        Err(Error::new(format!("--method sample never holds a thread, so it cannot follow {what}"))
            .with_hint("use --method bpf or ptrace"))
    }

    fn state_blind_spots(&mut self, number: u32, place: &Place) {
        let (label, is_data) = (self.watch(number).spec.label().to_owned(), place.access != Access::Execute);
        let unseen_calls =
            is_data && self.watch(number).spec.modes.is_none() && self.modes(number) == Modes::USER;
        let overcounts =
            place.layout.bits.is_some() || place.access == Access::Read && !self.abilities.rules.read_only;
        let sentences = [
            (self.options.count_only && overcounts).then(|| {
                format!("The count for `{label}` is of all traps on its bytes; --summary sorts them out.")
            }),
            unseen_calls.then(|| {
                format!(
                    "Accesses by the kernel, as in read(2), are not seen: {}.",
                    self.why_no_system_calls()
                )
            }),
            place
                .uses(Input::ThreadPointer)
                .then(|| format!("Each copy of `{label}` is watched only for its own thread's accesses.")),
            place
                .uses(Input::CpuOffset)
                .then(|| format!("Each copy of `{label}` is watched only on its own CPU.")),
            (self.is_kernel() && is_data && !self.kernel_values_readable()).then(|| {
                "Kernel memory cannot be read here, as under lockdown, so values are unknown.".into()
            }),
        ];
        sentences
            .into_iter()
            .flatten()
            .chain(place.blind_spots.clone())
            .for_each(|sentence| self.blind_spot(sentence));
    }

    fn reservations(&self, id: SpaceId) -> Vec<plan::Need<(u32, Role)>> {
        let space = &self.spaces[&id];
        let placed = space.placements.keys().filter_map(|&number| Some((number, space.place(number)?)));
        let needs = placed.flat_map(|(number, place)| {
            plan::reservation(place, number, self.modes(number), self.is_pinned(number))
        });
        needs.map(|need| plan::Need { shareable: !self.options.count_only, ..need }).collect()
    }

    /// Refuses watches that cannot all be armed at once.
    pub fn check_room(&self, id: SpaceId) -> Result<()> {
        let (space, rules, mut needs) = (&self.spaces[&id], self.abilities.rules, self.reservations(id));
        let waits = space.placements.values().any(|placement| !matches!(placement, Placement::Placed { .. }));
        let hook = plan::Need {
            purpose: (0, Role::Hook),
            bytes: Slot { addr: 0, len: 1 },
            access: Access::Execute,
            modes: Modes::USER,
            holds: false,
            shareable: false,
        };
        needs.extend(waits.then_some(hook));
        let planned = plan::plan(rules, &needs);
        if plan::fits(rules, &planned) {
            return Ok(());
        }
        let share = |number: &u32| {
            let count = planned
                .iter()
                .filter(|trap| trap.purposes.iter().any(|purpose| purpose.0 == *number))
                .count();
            let len = space
                .place(*number)
                .filter(|place| place.access != Access::Execute)
                .map(|place| format!(" ({})", plural(place.len, "byte")));
            (count > 0).then(|| {
                format!("{}{} takes {count}", self.watch(*number).spec.label(), len.unwrap_or_default())
            })
        };
        let mut shares: Vec<String> =
            space.placements.keys().filter(|&&number| number != 0).filter_map(share).collect();
        shares.extend(waits.then(|| "waiting for a library takes 1".into()));
        let message = format!(
            "the watches need {} slots, but there are {}: {}",
            planned.len(),
            rules.data_slots,
            shares.join(", ")
        );
        let hint = "watch fewer places, or smaller parts of them; --pin frees the slots that pointers take";
        Err(Error::new(message).with_hint(hint).with_kind(ErrorKind::NoSlots))
    }

    /// Says what has become of a watch in one space.
    pub fn announce(&mut self, id: SpaceId, number: u32) {
        let space = &self.spaces[&id];
        let spec = &self.watch(number).spec;
        let mut bindings: Vec<(&BindingId, &Binding)> =
            space.bindings.iter().filter(|(_, binding)| binding.watch == number).collect();
        bindings.sort_by_key(|&(&id, binding)| (binding.bytes.is_none(), id));
        let reason = match (space.placements.get(&number), bindings.first()) {
            (None, _) => return,
            (Some(Placement::Waiting), _)
                if !space.loader.ready || self.watch(number).announced == Announced::Armed =>
            {
                return;
            }
            (Some(Placement::Waiting), _) => format!(
                "waiting for {} to be loaded",
                spec.origin.as_ref().map_or("its file", |(origin, _)| origin)
            ),
            (Some(Placement::Resolving { .. }), _) => {
                "it is a GNU IFUNC whose implementation is chosen at its first call".into()
            }
            (Some(Placement::Placed { place, .. }), Some((_, binding))) if binding.bytes.is_none() => {
                if place.uses(Input::ThreadPointer) {
                    "no thread has used it yet"
                } else {
                    "a pointer on the way is null"
                }
                .into()
            }
            (Some(Placement::Placed { shown, .. }), binding) => {
                let shown = binding.map_or(shown, |(_, binding)| &binding.shown).clone();
                let watch = self.watch_mut(number);
                (watch.announced, watch.ever_armed) = (Announced::Armed, true);
                return self.out.event(Event::Armed(shown));
            }
        };
        // A function that is never bound is never called, so its count of 0 is right.
        self.watch_mut(number).ever_armed |=
            matches!(space.placements.get(&number), Some(Placement::Resolving { .. }));
        self.announce_pending(number, reason);
    }

    /// Tries again what waits, and drops what lay in a library that is gone.
    pub fn revisit(&mut self, id: SpaceId, numbers: Vec<u32>) {
        let mut changed = Vec::new();
        for number in numbers {
            let before = self.space_mut(id).remove_watch(number);
            let was_waiting = matches!(before, Some(Placement::Waiting));
            let Err(error) = self.place_watch(id, number, !self.starting).and_then(|()| self.check_room(id))
            else {
                changed.extend(
                    (!was_waiting || self.starting || self.spaces[&id].place(number).is_some())
                        .then_some(number),
                );
                continue;
            };
            self.space_mut(id).remove_watch(number);
            if self.starting {
                self.failure.get_or_insert(error);
            } else if error.kind() != ErrorKind::UnknownName
                || self.watch(number).spec.origin.is_some() && was_waiting
            {
                let message = format!("watch {number} cannot be armed: {error}");
                self.blind_spot(format!("Watch {number} could not be armed in some process: {error}."));
                self.warn(Error::new(message).with_hint(error.hint().unwrap_or("change the spec")));
            }
        }
        match self.reseat(id) {
            Err(error) if self.starting => _ = self.failure.get_or_insert(error),
            Err(error) => self.warn_unseated(error),
            Ok(()) if self.failure.is_none() => {
                changed.into_iter().for_each(|number| self.announce(id, number))
            }
            Ok(()) => {}
        }
    }

    /// At the loader's hook, or when the kernel's modules have changed.
    pub fn libraries_changed(&mut self, id: SpaceId) {
        self.refresh_mappings(id);
        let modules = self.program(id).modules;
        let mut numbers = Vec::new();
        for (&number, placement) in
            self.spaces[&id].placements.clone().iter().filter(|&(&number, _)| number != 0)
        {
            match placement {
                Placement::Placed { place, .. } => {
                    let Some(home) = place.home.as_ref().filter(|home| !modules.contains(home)) else {
                        continue;
                    };
                    self.flush_unfinished(|_| true);
                    self.announce_disarmed(number, format!("{} was unloaded", home.image.name));
                    self.space_mut(id).placements.insert(number, Placement::Waiting);
                    if self.watch(number).scoped.is_some() {
                        self.space_mut(id).remove_watch(number);
                        continue;
                    }
                }
                Placement::Resolving { .. } => continue,
                Placement::Waiting => {}
            }
            numbers.push(number);
        }
        self.revisit(id, numbers);
    }

    /// The watches to resolve again in a new program. An address means nothing there, unless the
    /// old program was only a wrapper, or is the same one.
    pub fn surviving_exec(&self, old: SpaceId, new: SpaceId) -> Vec<u32> {
        let executable = |id| self.program(id).modules.first().map(|module| module.image.id);
        let survives = |&number: &u32| match self.watch(number).spec.subject {
            _ if self.watch(number).scoped.is_some() => false,
            Subject::Address(addr) => {
                self.spaces[&old].placements.contains_key(&number)
                    && (self.watch(number).totals.hits == 0
                        && self.spaces[&old].mappings.holding(addr).is_none()
                        || executable(old) == executable(new))
            }
            _ => true,
        };
        self.enabled_watches().into_iter().filter(survives).collect()
    }
}
