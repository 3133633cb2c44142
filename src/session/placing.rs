//! Resolves watches in an address space, and again as libraries and programs come and go.

use super::engine::Engine;
use super::space::{Placement, SpaceId};
use crate::arming::Context;
use crate::model::{Error, ErrorKind, Method, Result};
use crate::plan;
use crate::sizer::{self, Place, Scope};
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
        for id in spaces {
            for &number in numbers {
                self.announce(id, number);
            }
        }
        Ok(())
    }

    pub fn refresh_mappings(&mut self, id: SpaceId) {
        let space = self.space_mut(id);
        if let Some(&Context::Thread(tid)) = space.seats.last() {
            space.mappings.refresh(tid);
        }
    }

    /// Resolves a watch in one space, and binds it. The caller programs the seats. `again` says
    /// that the watch is not new, and this is another program or another set of libraries.
    pub fn place_watch(&mut self, id: SpaceId, number: u32, again: bool) -> Result<()> {
        let (program, spec) = (self.program(id), self.watch(number).spec.clone());
        let mut place = match self.size_watch(&program, id, number, again) {
            Ok(place) => place,
            Err(error) => return self.postpone(id, number, error),
        };
        self.check_method(number, &place).map_err(|error| spec.blame(error))?;
        // sample reads a pointer only once, so that must be after the loader has set it.
        let needs_loader =
            place.resolver.is_some() || self.method == Method::Sample && place.pointer_count() > 0;
        let postponed = if needs_loader && !self.spaces[&id].loader.ready {
            Some(Placement::Waiting)
        } else {
            place.resolver.map(|resolver| Placement::Resolving { resolver, returns_to: None })
        };
        if let Some(placement) = postponed {
            self.space_mut(id).placements.insert(number, placement);
            return Ok(());
        }
        self.fit_estimate(id, number, &mut place);
        let shown =
            plan::describe(&place, &spec, number, program.rules, self.is_pinned(number), place.fixed_addr());
        if !shown.fits() {
            return Err(plan::too_large(&shown, &spec, program.rules));
        }
        self.state_blind_spots(number, &place);
        let unloadable = place.home.as_ref().is_some_and(|home| !program.is_permanent(home));
        self.watch_mut(number).in_library |=
            !again && place.home.is_some() && place.home.as_ref() != program.modules.first();
        let place = Rc::new(place);
        let placement = Placement::Placed { place: place.clone(), shown: Arc::new(shown), unloadable };
        self.space_mut(id).placements.insert(number, placement);
        self.bind_place(id, number, &place).map_err(|error| spec.blame(error))
    }

    fn size_watch(&self, program: &Program, id: SpaceId, number: u32, again: bool) -> Result<Place> {
        let watch = self.watch(number);
        if let Some(place) = &watch.scoped {
            return Ok((**place).clone());
        }
        let mut scope = Scope::new(program);
        scope.resolved_ifuncs = &self.spaces[&id].resolved_ifuncs;
        scope.is_incidental = again && watch.spec.origin.is_none() && !watch.in_library;
        let in_scope = watch.block.is_some() || watch.stops && self.relay.is_session;
        let looking = format!("looking up {}", watch.spec.label());
        self.options.symbols.activity.during(looking, || sizer::place(&scope, &watch.spec, in_scope))
    }

    /// Lets a watch wait for the loader, if that may mend `error`.
    fn postpone(&mut self, id: SpaceId, number: u32, error: Error) -> Result<()> {
        match error.kind() {
            ErrorKind::UnknownName | ErrorKind::UnknownOrigin if !self.spaces[&id].loader.ready => {}
            ErrorKind::UnknownOrigin if self.is_kernel() => return Err(error),
            ErrorKind::UnknownOrigin if self.method == Method::Sample => {
                return Err(error
                    .with_hint("--method sample cannot wait for a library or a program; use bpf or ptrace"));
            }
            ErrorKind::UnknownOrigin => {}
            _ => return Err(error),
        }
        self.space_mut(id).placements.insert(number, Placement::Waiting);
        Ok(())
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
                for number in changed {
                    self.announce(id, number);
                }
            }
            Ok(()) => {}
        }
    }

    /// At the loader's hook.
    pub fn libraries_changed(&mut self, id: SpaceId) {
        self.refresh_mappings(id);
        let modules = self.spaces[&id].mappings.all();
        let mut numbers = Vec::new();
        for (&number, placement) in self.spaces[&id].placements.clone().iter() {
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
