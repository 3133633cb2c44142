//! Libraries that the dynamic loader loads and unloads.

use super::{Effects, Scene, Trigger};
use crate::model::{SpaceId, Trap};
use crate::watch::change::Placement;
use crate::watch::{Change, Ending};

/// Tries again what waits, and what lay in a library that is gone.
pub(super) fn reports(scene: &mut Scene, space: SpaceId, trap: &Trap) -> Effects {
    let tasks = &mut *scene.around.tasks;
    if !tasks.space(space).loader().is_consistent(tasks.space(space).memory()) {
        return Effects::default();
    }
    tasks.mark_libraries_loaded(space);
    tasks.refresh_mappings(space);
    let loaded = tasks.space(space).mappings().all();
    let mut effects = Effects::from(vec![Change::AwaitLibraries(space, false)]);
    for (watch, placement) in scene.table.placements(space) {
        let home = placement.resolved().and_then(|resolved| resolved.place.home.as_ref());
        let unloaded = home.filter(|home| !loaded.contains(home));
        if let Some(library) = unloaded {
            let reason = Some(format!("{} was unloaded", library.image.name));
            effects.changes.push(Change::Unplace {
                space,
                watch,
                reason,
                ending: Ending::Left { at_ns: trap.time_ns },
            });
        }
        if matches!(placement, Placement::Waiting)
            || unloaded.is_some() && scene.table.watch(watch).fixed.is_none()
        {
            effects.then.push(Trigger::PlaceAgain { space, watch });
        }
    }
    effects
}
