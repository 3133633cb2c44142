//! Thread-local and per-CPU variables, of which each thread or CPU has a copy.
//!
//! Each copy is an instance of its own, which is watched only in its *owner*, the thread or CPU that it belongs to.

use super::TriggerView;
use super::pointer::{located, unlocated};
use crate::model::{Context, Input, Instance, Lifetime, SpaceId, Term, WatchId};
use crate::sizer::Place;
use crate::watch::TableChange;
use crate::watch::change::Resolved;

/// Whether the place is a thread-local or per-CPU variable.
pub(super) fn has_copies(place: &Place) -> bool {
    !place.is_in_frames()
        && place.lifecycle.is_none()
        && (place.uses(Input::ThreadPointer) || place.uses(Input::CpuOffset))
}

/// The instance for `owner`'s copy. `None` for a thread that has no thread pointer yet.
pub(super) fn copy_of(
    view: &mut TriggerView,
    (space, watch): (SpaceId, WatchId),
    resolved: &Resolved,
    owner: Context,
) -> Option<Instance> {
    let base = view.target.base_of(owner)?;
    let mut copy = unlocated(view, (space, watch, 0), resolved, Lifetime::Context(owner));
    copy.term = copy.term.replaced(&|term| matches!(term, Term::Input(_)).then_some(Term::Const(base)));
    Some(located(view, copy))
}

/// Begins the copies that `owner` lacks.
pub(super) fn give_copies(view: &mut TriggerView, space: SpaceId, owner: Context) -> Vec<TableChange> {
    let (table, mut changes) = (view.table, Vec::new());
    for (watch, placement) in table.placements(space) {
        if let Some(resolved) = placement.resolved().filter(|resolved| has_copies(&resolved.place))
            && !table.owned_by(space, Some(owner)).iter().any(|instance| instance.watch == watch)
            && let Some(instance) = copy_of(view, (space, watch), resolved, owner)
        {
            changes.push(TableChange::Begin { instance, inherited_from: None });
        }
    }
    changes
}
