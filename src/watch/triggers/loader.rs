//! Libraries that the dynamic loader loads and unloads.

use super::{Effects, Scene, Trigger};
use crate::model::{Addr, GapKind, Remark, SpaceId, Trap, WatchId};
use crate::sizer;
use crate::symbols::{Image, Relocation};
use crate::target::LibraryChange;
use crate::watch::change::Placement;
use crate::watch::{Change, Ending};

pub(super) fn reports(scene: &mut Scene, space: SpaceId, trap: &Trap) -> Effects {
    match scene.around.target.follow_loader(space) {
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

/// The gaps for a library at `addr` that has just come, if it calls functions of the allocator that have no hook.
pub(super) fn check_imports(scene: &Scene, space: SpaceId, addr: Addr) -> Effects {
    let mut effects = Effects::default();
    for (watch, placement) in scene.table.placements(space) {
        let lifecycle = placement.resolved().and_then(|resolved| resolved.place.lifecycle.as_ref());
        let Some(lifecycle) = lifecycle.filter(|it| !it.unhooked.is_empty()) else { continue };
        let Some(library) = scene.around.target.space(space).mappings().code_at(addr) else { break };
        // The allocator's own library refers to its functions too.
        if lifecycle.own_code.entries.iter().any(|code| code.contains(addr)) {
            continue;
        }
        for (_, relocation) in library.image.relocations() {
            if let Relocation::Address(name) = relocation
                && lifecycle.unhooked.contains(name.as_str())
            {
                let cause = "A library that was loaded later calls a function of the allocator that has no hook, \
                             so memory may have been watched after it was handed out again";
                effects.remarks.push(Remark::gap(Some(watch), GapKind::Call, cause).about(name));
            }
        }
    }
    effects
}

fn is_any_awaited(scene: &Scene, space: SpaceId, libraries: &[Image]) -> bool {
    let mut waiting = scene.table.placements(space).filter(|(_, it)| matches!(it, Placement::Waiting));
    waiting.any(|(watch, _)| {
        libraries.iter().any(|library| sizer::may_lie_in(&scene.table.watch(watch).spec, library))
    })
}

/// Tries again what waits, and what lay in a library that is gone.
fn review(scene: &mut Scene, space: SpaceId, trap: &Trap) -> Effects {
    let tasks = &mut scene.around.target;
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
