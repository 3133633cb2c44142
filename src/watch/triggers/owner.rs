//! Places of which each thread or CPU has a copy.

use super::Scene;
use super::pointer::{located, unlocated};
use crate::model::{Context, Input, Instance, Lifetime, SpaceId, Term, WatchId};
use crate::sizer::Place;
use crate::watch::Change;
use crate::watch::change::Resolved;

pub(super) fn has_copies(place: &Place) -> bool {
    !place.is_in_frames()
        && place.lifecycle.is_none()
        && (place.uses(Input::ThreadPointer) || place.uses(Input::CpuOffset))
}

/// `None` for a thread that has no thread pointer yet.
pub(super) fn copy_of(
    scene: &mut Scene,
    (space, watch): (SpaceId, WatchId),
    resolved: &Resolved,
    owner: Context,
) -> Option<Instance> {
    let base = scene.around.target.base_of(owner)?;
    let mut copy = unlocated(scene, (space, watch, 0), resolved, Lifetime::Context(owner));
    copy.term = copy.term.replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(base)));
    Some(located(scene, copy))
}

/// Begins the copies that `owner` lacks.
pub(super) fn give_copies(scene: &mut Scene, space: SpaceId, owner: Context) -> Vec<Change> {
    let (table, mut changes) = (scene.table, Vec::new());
    for (watch, placement) in table.placements(space) {
        if let Some(resolved) = placement.resolved().filter(|resolved| has_copies(&resolved.place))
            && !table.owned_by(space, Some(owner)).iter().any(|instance| instance.watch == watch)
            && let Some(instance) = copy_of(scene, (space, watch), resolved, owner)
        {
            changes.push(Change::Begin { instance, heir_of: None });
        }
    }
    changes
}
