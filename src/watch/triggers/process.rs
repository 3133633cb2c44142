//! What fork and exec do to the watches.

use super::pointer::located;
use super::{Effects, Scene, Trigger};
use crate::model::{Context, Instance, InstanceId, Lifetime, SpaceId, Tid, WatchId};
use crate::spec::Subject;
use crate::watch::population::PopulationChange;
use crate::watch::{Change, Ending};

/// The child has everyone's instances, and those of the thread that made it.
pub(super) fn forked(
    scene: &mut Scene,
    (parent, from): (SpaceId, Tid),
    (child, to): (SpaceId, Tid),
) -> Vec<Change> {
    let (table, mut changes) = (scene.table, vec![Change::CopySpace { parent, child }]);
    let inherited =
        || table.owned_by(parent, None).iter().chain(table.owned_by(parent, Some(Context::Thread(from))));
    let is_held = !scene.can().inherits() && scene.around.target.space(child).memory().is_readable();
    for original in inherited().chain(table.crowd(parent)) {
        let mut instance = Instance {
            id: InstanceId::fresh(),
            space: child,
            lifetime: match &original.lifetime {
                Lifetime::Context(_) => Lifetime::Context(Context::Thread(to)),
                Lifetime::Call(_, frame) => Lifetime::Call(to, frame.clone()),
                shared => shared.clone(),
            },
            backing: original.range.and_then(|range| scene.around.target.space(child).backing(range.addr)),
            ..Instance::clone(original)
        };
        // Another thread may have moved a pointer just before the fork, or just after.
        if instance.frame().is_none() && is_held {
            instance = located(scene, instance);
        }
        changes.push(Change::Begin { instance, heir_of: original.value_id() });
    }
    for (watch, _) in table.placements(parent) {
        let calls = table.population(parent, watch).map(|it| it.calls_of(from)).filter(|it| !it.is_empty());
        let change = calls.map(|calls| PopulationChange::Calls { tid: to, keep: 0, then: calls.to_vec() });
        changes.extend(change.map(|change| Change::Population { space: child, watch, change }));
        if table.watch(watch).lasts_one_call() && !inherited().any(|instance| instance.watch == watch) {
            changes.push(Change::Unplace { space: child, watch, reason: None, ending: Ending::Released });
        }
    }
    changes
}

/// Takes in a space, with the enabled watches that are `wanted` there.
pub(super) fn joined(scene: &Scene, space: SpaceId, wanted: impl Fn(WatchId) -> bool) -> Effects {
    let loader_hook = scene.around.target.space(space).loader().hook.filter(|_| scene.can().can_hold());
    let watches = scene.table.enabled().into_iter().filter(|&watch| wanted(watch));
    Effects {
        changes: vec![Change::AddSpace { space, loader_hook }],
        then: watches.map(|watch| Trigger::PlaceAgain { space, watch }).collect(),
        ..Effects::default()
    }
}

pub(super) fn program_replaced(scene: &Scene, old: SpaceId, new: Option<SpaceId>, name: &str) -> Effects {
    let mut effects =
        new.map(|space| joined(scene, space, |watch| survives(scene, watch, old, space))).unwrap_or_default();
    // After `vfork` the old space lives on in the parent.
    if scene.around.target.has_ended(old) {
        for (watch, _) in scene.table.placements(old).filter(|(_, placement)| placement.resolved().is_some())
        {
            let reason = Some(format!("the process now runs {name}"));
            effects.then.push(Trigger::Direct(Change::Unplace {
                space: old,
                watch,
                reason,
                ending: Ending::Released,
            }));
        }
    }
    effects
}

/// An address means nothing in a new program, unless the old one was only a wrapper, or is the same.
fn survives(scene: &Scene, watch: WatchId, old: SpaceId, new: SpaceId) -> bool {
    let (request, tasks) = (scene.table.watch(watch), &scene.around.target);
    let executable = |id| tasks.space(id).program().modules.first().map(|module| module.image.id);
    match request.spec.subject {
        _ if request.fixed.is_some() => false,
        _ if request.program.is_some() => true,
        Subject::Address(addr) => {
            let was_wrapper =
                (scene.around.hits)(watch) == 0 && tasks.space(old).mappings().holding(addr).is_none();
            scene.table.placement(old, watch).is_some() && (was_wrapper || executable(old) == executable(new))
        }
        _ => true,
    }
}
