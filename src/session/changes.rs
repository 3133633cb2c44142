//! Notices bytes that changed with no hit to explain it: shared memory, or a write by the kernel
//! that this user cannot see.

use super::engine::Engine;
use super::history::{FOUND, History};
use super::space::{BindingId, SpaceId};
use crate::model::{Bytes, Change, Event};
use crate::sys::monotonic_ns;
use std::time::Duration;

/// Long enough for a store's trap to have been recorded.
const TRAP_DELAY: Duration = Duration::from_millis(3);

/// Whether each byte of `memory` is what some thread last left there, or may have.
fn is_explained<'a>(memory: &Bytes, stores: impl Iterator<Item = &'a Bytes> + Clone) -> bool {
    let matches = |index: usize, byte| {
        stores
            .clone()
            .any(|store| store.as_slice().get(index).is_none_or(|&stored| stored.is_none() || stored == byte))
    };
    memory.as_slice().iter().enumerate().all(|(index, &byte)| matches(index, byte))
}

impl Engine {
    /// A mismatch counts only when the next check finds it again with no hit in between.
    pub fn check_changes(&mut self) {
        self.check_once(&self.watched_spaces());
    }

    /// Makes both checks now, because there will be no other chance.
    pub fn check_changes_finally(&mut self, spaces: &[SpaceId]) {
        if self.check_once(spaces) {
            std::thread::sleep(TRAP_DELAY);
            self.check_once(spaces);
        }
    }

    /// Tells whether something is left suspect.
    fn check_once(&mut self, spaces: &[SpaceId]) -> bool {
        if self.options.count_only {
            return false;
        }
        let mut found: Vec<(SpaceId, BindingId, Bytes, u64)> = Vec::new();
        for (id, space) in spaces.iter().filter_map(|id| Some((*id, self.spaces.get(id)?))) {
            for (&binding_id, binding) in &space.bindings {
                let sees_writes = binding.shown.access.writes()
                    || binding.shown.access.reads() && !self.abilities.rules.read_only;
                let modes = self.modes(binding.watch);
                // A frame's memory is reused as soon as its call returns.
                let bytes = binding
                    .bytes
                    .filter(|_| sees_writes && binding.frame.is_none() && (modes.user || self.is_kernel()));
                let memory = bytes.map(|bytes| space.memory.bytes(bytes)).filter(Bytes::is_complete);
                found.extend(memory.map(|memory| (id, binding_id, memory, binding.history.hits)));
            }
        }
        // Every store that the reads saw has trapped by now, or is about to.
        self.drain_all();
        self.take_tallies();
        let mut suspect = false;
        for (id, binding, memory, hits) in found {
            suspect |= self.compare(id, binding, memory, hits);
        }
        suspect
    }

    /// Tells whether a mismatch awaits its confirmation. `hits_before` is the count when `memory` was read.
    fn compare(&mut self, id: SpaceId, binding_id: BindingId, memory: Bytes, hits_before: u64) -> bool {
        let filtered = self.filtered_stores(binding_id, memory.as_slice().len());
        let Some(binding) = self.spaces.get_mut(&id).and_then(|space| space.bindings.get_mut(&binding_id))
        else {
            return false;
        };
        let history = &mut binding.history;
        let is_in_flight =
            || self.breakpoints.serving(binding_id).any(|breakpoint| self.arming.is_in_flight(breakpoint.id));
        if history.hits != hits_before {
            history.suspect_at = None;
            return false;
        }
        if is_explained(&memory, history.last_stores().chain(&filtered)) {
            // The threads' stores may be forgotten only when no older one can still be reported.
            let is_quiet = history.quiet_at.replace(history.hits) == Some(history.hits);
            if is_quiet
                && (history.latest.len() > 1 || !history.latest[&FOUND].is_complete())
                && !is_in_flight()
            {
                history.latest = History::starting_at(memory).latest;
            }
            history.suspect_at = None;
            return false;
        }
        let is_confirmed = history.suspect_at.replace(history.hits) == Some(history.hits);
        if !is_confirmed || is_in_flight() || self.unfinished.iter().any(|draft| draft.binding == binding_id)
        {
            return true;
        }
        let old = filtered.into_iter().next().unwrap_or_else(|| history.value.clone());
        for breakpoint in self.breakpoints.serving(binding_id) {
            self.arming.restate_value(breakpoint.id, &memory);
        }
        history.restart_at(memory.clone());
        self.counts.changes += 1;
        let time_ns = monotonic_ns() - self.start_ns;
        self.out.event(Event::Change(Change { place: binding.shown.clone(), time_ns, old, new: memory }));
        false
    }

    /// Each thread's latest store, where the kernel's filter keeps hits from tripline.
    fn filtered_stores(&self, binding: BindingId, len: usize) -> Vec<Bytes> {
        let filtering = self.breakpoints.serving(binding).filter(|breakpoint| breakpoint.filter.is_some());
        let values = filtering.flat_map(|breakpoint| self.arming.latest_values(breakpoint.id));
        values.map(|value| Bytes::known(&value.to_le_bytes()[..len.min(8)])).collect()
    }
}
