//! What fork and exec do to the watches.
//!
//! A fork is known at the parent's stop. The child's space and instances are made then, while the parent's are sure
//! to be there, since the child's first stop may come after its parent's end. After an exec, each watch is resolved
//! anew in the new program.

use super::pointer::located;
use super::{Effects, Trigger, TriggerView};
use crate::model::{Context, GapKind, Instance, InstanceId, Lifetime, Remark, SpaceId, WatchId};
use crate::spec::Subject;
use crate::target::Fork;
use crate::watch::population::PopulationChange;
use crate::watch::{Ending, TableChange};

/// A heuristic: the longest time from the kernel's copying of a process until tripline hears of the fork. Nothing
/// marks the moment of the copy, unless every thread is made to stop at every syscall.
const MAX_FORK_DELAY_NS: u64 = 100_000_000;

/// Copies the parent's space for the child, with everyone's instances and those of the thread that forked.
///
/// The child gets the objects that its parent has now. Another thread may have made or freed one after the kernel
/// copied the process, which is a gap.
pub(super) fn forked(view: &mut TriggerView, Fork { parent, child, from, to }: Fork) -> Effects {
    let (table, mut changes) = (view.table, vec![TableChange::CopySpace { parent, child }]);
    let (mut remarks, copied_after) = (Vec::new(), view.target.now().saturating_sub(MAX_FORK_DELAY_NS));
    let inherited =
        || table.owned_by(parent, None).iter().chain(table.owned_by(parent, Some(Context::Thread(from))));
    let is_held = !view.can().inherits() && view.target.space(child).memory().is_readable();
    for original in inherited().chain(table.wide_in_objects(parent)) {
        let mut instance = Instance {
            id: InstanceId::fresh(),
            space: child,
            lifetime: match &original.lifetime {
                Lifetime::Context(_) => Lifetime::Context(Context::Thread(to)),
                Lifetime::Call(_, frame) => Lifetime::Call(to, frame.clone()),
                shared => shared.clone(),
            },
            backing: original.range.and_then(|range| view.target.space(child).backing(range.addr)),
            ..Instance::clone(original)
        };
        // Another thread may have moved a pointer just before the fork, or just after.
        if instance.frame().is_none() && is_held {
            instance = located(view, instance);
        }
        changes.push(TableChange::Begin { instance, inherited_from: original.value_id() });
    }
    for (watch, _) in table.placements(parent) {
        let population = table.population(parent, watch);
        if population.is_some_and(|population| population.was_changed_by_another(from, copied_after)) {
            let cause = "A thread made or freed an object just as another forked, so the child may have had other \
                         objects than were watched in it";
            remarks.push(Remark::gap(Some(watch), GapKind::Object, cause));
        }
        let calls = population.map(|population| population.calls_of(from)).filter(|calls| !calls.is_empty());
        let change = calls.map(|calls| PopulationChange::Calls { tid: to, keep: 0, then: calls.to_vec() });
        changes.extend(change.map(|change| TableChange::Population { space: child, watch, change }));
        if table.watch(watch).lasts_one_call() && !inherited().any(|instance| instance.watch == watch) {
            changes.push(TableChange::Unplace {
                space: child,
                watch,
                reason: None,
                ending: Ending::Released,
            });
        }
    }
    Effects { remarks, ..changes.into() }
}

/// Adds a space, and has the enabled watches that are `wanted` placed there.
pub(super) fn joined(view: &TriggerView, space: SpaceId, wanted: impl Fn(WatchId) -> bool) -> Effects {
    let loader_hook = if view.can().can_hold() { view.target.space(space).loader().hook } else { None };
    let watches = view.table.enabled().into_iter().filter(|&watch| wanted(watch));
    Effects::from(vec![TableChange::AddSpace { space, loader_hook }])
        .followed_by(watches.map(|watch| Trigger::PlaceAgain { space, watch }))
}

/// Handles an exec: places the watches that survive it in the `new` space, and ends those in the `old`.
pub(super) fn program_replaced(
    view: &TriggerView,
    old: SpaceId,
    new: Option<SpaceId>,
    name: &str,
) -> Effects {
    let mut effects =
        new.map(|space| joined(view, space, |watch| survives(view, watch, old, space))).unwrap_or_default();
    // After `vfork` the old space lives on in the parent.
    if view.target.has_ended(old) {
        for (watch, _) in view.table.placements(old).filter(|(_, placement)| placement.resolved().is_some()) {
            let reason = Some(format!("the process now runs {name}"));
            let change = TableChange::Unplace { space: old, watch, reason, ending: Ending::Released };
            effects.then.push(Trigger::Direct(change));
        }
    }
    effects
}

/// Whether a watch is tried in the program after an exec. An address means nothing there, unless the program is the
/// same or the old one was only a wrapper. That is a heuristic: a wrapper has no hits, and no file mapped at the
/// address.
fn survives(view: &TriggerView, watch: WatchId, old: SpaceId, new: SpaceId) -> bool {
    let (request, tasks) = (view.table.watch(watch), &view.target);
    let executable = |id| tasks.space(id).program().modules.first().map(|module| module.image.id);
    match request.spec.subject {
        _ if request.fixed.is_some() => false,
        _ if request.program.is_some() || request.spec.origin().is_some() => true,
        Subject::Address(addr) => {
            let was_wrapper = (view.hits)(watch) == 0 && tasks.space(old).mappings().holding(addr).is_none();
            view.table.placement(old, watch).is_some() && (was_wrapper || executable(old) == executable(new))
        }
        _ => true,
    }
}
