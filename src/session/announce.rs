//! Tells the user what has become of a watch, once for each change.

use super::engine::Engine;
use super::space::{Binding, BindingId, Placement, SpaceId};
use crate::model::{Event, Input};

/// What the user has last been told of a watch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Announced {
    Nothing,
    Pending,
    Armed,
    Disarmed,
}

impl Engine {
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
            (Some(Placement::Waiting), _) => {
                format!("waiting for {} to be loaded", spec.origin().unwrap_or("its file"))
            }
            (Some(Placement::Resolving { .. }), _) => {
                "it is a GNU IFUNC whose implementation is chosen at its first call".into()
            }
            (Some(Placement::Placed { place, .. }), Some((_, binding))) if binding.bytes.is_none() => {
                if place.uses(Input::ThreadPointer) {
                    "no thread has used it yet"
                } else {
                    "a pointer on the way is null, or not set yet"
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

    pub fn announce_disarmed(&mut self, watch: u32, reason: String) {
        if std::mem::replace(&mut self.watch_mut(watch).announced, Announced::Disarmed) != Announced::Disarmed
        {
            self.out.event(Event::Disarmed { watch, reason });
        }
    }

    fn announce_pending(&mut self, watch: u32, reason: String) {
        if std::mem::replace(&mut self.watch_mut(watch).announced, Announced::Pending) != Announced::Pending {
            self.out.event(Event::Pending { watch, reason });
        }
    }
}
