//! Libraries that the dynamic loader loads and unloads.

use super::{Effects, Scene, Trigger};
use crate::model::{SpaceId, Trap, WatchId};
use crate::sizer;
use crate::symbols::Image;
use crate::target::LibraryChange;
use crate::watch::change::Placement;
use crate::watch::{Change, Ending};

pub(super) fn reports(scene: &mut Scene, space: SpaceId, trap: &Trap) -> Effects {
    match scene.around.tasks.follow_loader(space) {
        LibraryChange::Unfinished => Effects::default(),
        LibraryChange::Added(libraries) if !is_any_awaited(scene, space, &libraries) => {
            vec![Change::AwaitLibraries(space, false)].into()
        }
        LibraryChange::Added(_) | LibraryChange::Unknown => review(scene, space, trap),
    }
}

pub(super) fn initializes(scene: &Scene, space: SpaceId, watch: WatchId) -> Effects {
    let is_awaited = matches!(scene.table.placement(space, watch), Some(Placement::Relocating(_)));
    Effects {
        then: Vec::from_iter(is_awaited.then_some(Trigger::PlaceAgain { space, watch })),
        ..Effects::default()
    }
}

fn is_any_awaited(scene: &Scene, space: SpaceId, libraries: &[Image]) -> bool {
    let mut waiting = scene.table.placements(space).filter(|(_, it)| matches!(it, Placement::Waiting));
    waiting.any(|(watch, _)| {
        libraries.iter().any(|library| sizer::may_lie_in(&scene.table.watch(watch).spec, library))
    })
}

/// Tries again what waits, and what lay in a library that is gone.
fn review(scene: &mut Scene, space: SpaceId, trap: &Trap) -> Effects {
    let tasks = &mut *scene.around.tasks;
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
        // The loading of a library that was being relocated has failed.
        if matches!(placement, Placement::Relocating(_)) {
            effects.changes.push(Change::Place { space, watch, placement: Placement::Waiting });
        }
        if placement.awaits_loader() || unloaded.is_some() && scene.table.watch(watch).fixed.is_none() {
            effects.then.push(Trigger::PlaceAgain { space, watch });
        }
    }
    effects
}
