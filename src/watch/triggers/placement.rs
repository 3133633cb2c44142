//! Resolves a watch in one address space: when it is new, and again as libraries and programs come.

use super::pointer::{located, unlocated};
use super::{Effects, Scene, Trigger, module, object, owner};
use crate::model::{
    Addr, Error, ErrorKind, GapKind, Hook, Instance, Lifetime, Placed, Remark, Result, SizeSource, SpaceId,
    WatchId,
};
use crate::plan;
use crate::plan::admission::{self, Claim};
use crate::sizer::{self, Place, Scope};
use crate::target::{Loaded, Program};
use crate::watch::change::{Placement, Resolved};
use crate::watch::{Change, Ending};
use std::sync::Arc;

/// `again` says that the watch is not new, and this is another program or another set of libraries.
pub fn place(scene: &mut Scene, space: SpaceId, watch: WatchId, again: bool) -> Result<Effects> {
    let (spec, can) = (&scene.table.watch(watch).spec, *scene.can());
    let contents = scene.around.target.space(space);
    let (program, libraries_loaded) =
        (Program { rules: can.rules, ..contents.program() }, contents.loader().ready);
    let postponed = |placement| Ok(vec![Change::Place { space, watch, placement }].into());
    let mut place = match size(scene, &program, (space, watch), again) {
        Ok(place) => place,
        Err(error) => match error.kind() {
            ErrorKind::UnknownName | ErrorKind::UnknownOrigin if !libraries_loaded => {
                return postponed(Placement::Waiting);
            }
            ErrorKind::UnknownOrigin => {
                return admission::check_waiting(&can, error).and_then(|()| postponed(Placement::Waiting));
            }
            _ => return Err(error),
        },
    };
    // Listing the other watches for each one of thousands would take quadratic time.
    let (others, other_watches) = if can.watches_kernel() || place.size_source == SizeSource::Gap {
        let others = claims(scene, space).into_iter().filter(|claim| claim.watch != watch).collect();
        (others, scene.table.enabled().len().saturating_sub(1))
    } else {
        (Vec::new(), 0)
    };
    let pinned = scene.table.watch(watch).pin
        || can.watches_kernel() && !admission::can_follow_in_kernel(&can, &place, &others, other_watches);
    let unload_hook = unload_hook(&program, &place);
    match &program.kernel {
        Some(kernel) => admission::check_in_kernel(&can, &place, || kernel.cpu_offset(0).is_some()),
        None => admission::check_in_process(
            &can,
            Claim { watch, spec, place: &place, pinned },
            libraries_loaded,
            unload_hook.is_some(),
        ),
    }
    .map_err(|error| spec.blame(error))?;
    // Only relocation decides whether a new library's block has a fixed place in every thread.
    let is_fresh = again && place.has_lazy_block;
    let is_relocated = matches!(scene.table.placement(space, watch), Some(Placement::Relocating(_)));
    if let Some(placement) = awaited(&place, &can, libraries_loaded, is_fresh && !is_relocated) {
        return postponed(placement);
    }

    let mut remarks = admission::unknown_size(Claim { watch, spec, place: &place, pinned });
    if place.size_source == SizeSource::Gap {
        remarks = admission::fit_estimate(&can, (watch, &mut place), spec.label(), &others, other_watches);
    }
    let mut placed = plan::describe(&place, spec, watch.number, can.rules, pinned, place.fixed_addr());
    placed.needs_live_stack = !can.counts_only && program.switches_stacks();
    admission::check_size(&can, &placed, spec)?;
    let is_readable = program.memory.is_readable();
    if !placed.fits() && !is_readable {
        let refusal = plan::too_large(&placed, spec, can.rules);
        return Err(refusal
            .with_first_hint("its memory cannot be read here, as under lockdown, so it cannot be compared"));
    }
    remarks.extend(admission::blind_spots(
        &can,
        Claim { watch, spec, place: &place, pinned },
        placed.fits(),
        is_readable,
    ));
    remarks.extend(first_gaps(scene, (space, watch), &place, again));
    let resolved = resolved(&program, (watch, place), placed, unload_hook);
    let mut instances =
        first_instances(scene, (space, watch), &resolved).map_err(|error| spec.blame(error))?;
    // A thread may still have the block of a library that was closed. Its table and its entry tell of the next.
    for copy in instances.iter_mut().filter(|it| is_fresh && it.frame().is_none()) {
        copy.range = None;
        copy.pointers.truncate(2);
    }
    let mut changes = vec![Change::Place { space, watch, placement: Placement::Resolved(resolved) }];
    changes.extend(instances.into_iter().map(|instance| Change::Begin { instance, heir_of: None }));
    Ok(Effects { changes, remarks, ..Effects::default() })
}

/// What a place is known to miss from the moment that it is placed.
fn first_gaps(
    scene: &mut Scene,
    (space, watch): (SpaceId, WatchId),
    place: &Place,
    again: bool,
) -> Vec<Remark> {
    let gap = |kind, cause: &str| Remark::gap(Some(watch), kind, cause);
    let mut gaps: Vec<Remark> = place.missed_calls.iter().map(|cause| gap(GapKind::Call, cause)).collect();
    if place.is_in_objects() && !again && object::has_begun(scene, space) {
        gaps.push(gap(
            GapKind::Object,
            "The objects that were made before the watch was armed were not watched",
        ));
    }
    if again && scene.can().watches_kernel() {
        gaps.push(gap(GapKind::Object, "The module was armed a moment after it had been loaded and set up"));
    }
    gaps
}

fn size(scene: &Scene, program: &Program, (space, watch): (SpaceId, WatchId), again: bool) -> Result<Place> {
    let request = scene.table.watch(watch);
    if let Some(path) = &request.program
        && program.modules.first().is_none_or(|executable| executable.image.path != *path)
    {
        return Err(
            Error::new(format!("no process runs {}", path.display())).with_kind(ErrorKind::NoSuchProcess)
        );
    }
    if let Some(fixed) = &request.fixed {
        return Ok(Place::clone(&fixed.place));
    }
    let hits = |number| scene.table.with_number(number).map(scene.around.hits);
    let (now, at_hits) = (scene.variables.now(&hits), scene.variables.at_each_hit(&hits));
    let scope = Scope {
        script: Some(&now),
        script_at_hits: Some(&at_hits),
        resolved_ifuncs: scene.table.resolved_ifuncs(space),
        is_incidental: again && request.spec.origin.is_none() && !scene.table.was_found_in_library(watch),
        has_uprobes: scene.can().has_uprobes,
        ..Scope::new(program)
    };
    let looking = format!("looking up {}", request.spec.label());
    scene.around.activity.during(looking, || sizer::place(&scope, &request.spec, request.reads_parameters))
}

/// The hook that tells when the file of a place is unloaded, if that can happen.
fn unload_hook(program: &Program, place: &Place) -> Option<(Hook, Addr)> {
    match (&program.kernel, &program.loader, &place.home) {
        (Some(kernel), ..) => module::holding(kernel, place).and_then(|_| module::unload_hook(kernel)),
        (_, Some(loader), Some(home)) if !program.is_permanent(home) => {
            loader.hook.map(|addr| (Hook::Loader, addr))
        }
        _ => None,
    }
}

/// The instances that a place has from the start. Those of later calls and threads come by triggers.
fn first_instances(
    scene: &mut Scene,
    (space, watch): (SpaceId, WatchId),
    resolved: &Resolved,
) -> Result<Vec<Instance>> {
    let (place, mut instances) = (&resolved.place, Vec::new());
    if let Some((tid, frame)) = scene.table.watch(watch).fixed.as_ref().and_then(|fixed| fixed.call.clone()) {
        if scene.around.target.space_of_thread(tid) != Some(space) {
            return Err(Error::new("the call that this variable belongs to has ended")
                .with_hint("watch it anew at a stop"));
        }
        let instance = unlocated(scene, (space, watch, 0), resolved, Lifetime::Call(tid, frame));
        instances.push(located(scene, instance));
    } else if owner::has_copies(place) {
        for context in scene.around.target.contexts(space).clone() {
            instances.extend(owner::copy_of(scene, (space, watch), resolved, context));
        }
    } else if !place.is_in_frames() && place.lifecycle.is_none() {
        for site in 0..place.sites.len() {
            let instance = unlocated(scene, (space, watch, site), resolved, Lifetime::Space);
            instances.push(located(scene, instance));
        }
    }
    let is_readable = scene.around.target.space(space).memory().is_readable();
    let is_followed =
        scene.can().can_hold() || scene.can().watches_kernel() && is_readable && !resolved.placed.pinned;
    if !is_followed && instances.iter().any(|instance| instance.range.is_none()) {
        let why = if is_readable { "is null now" } else { "cannot be read, as under lockdown" };
        let error = Error::new(format!("a pointer on the way {why}, and here pointers cannot be followed"));
        return Err(error.with_kind(ErrorKind::Unsupported).with_hint("try again once it is set"));
    }
    Ok(instances)
}

fn claims<'a>(scene: &Scene<'a, '_>, space: SpaceId) -> Vec<Claim<'a>> {
    let table = scene.table;
    let claim = |(watch, placement): (WatchId, &'a Placement)| {
        let Resolved { place, placed, .. } = placement.resolved()?;
        Some(Claim { watch, spec: &table.watch(watch).spec, place, pinned: placed.pinned })
    };
    table.placements(space).filter_map(claim).collect()
}

/// Refuses placements that cannot all be armed at once.
pub fn check_room(scene: &Scene, space: SpaceId) -> Result<()> {
    let waits = scene.table.needs_loader(space)
        || scene.table.placements(space).any(|(_, it)| it.resolved().is_none());
    admission::check_room(scene.can(), &claims(scene, space), waits && !scene.can().watches_kernel())
}

pub(super) fn place_again(scene: &mut Scene, space: SpaceId, watch: WatchId) -> Effects {
    match place(scene, space, watch, !scene.around.starting) {
        Ok(effects) => Effects { then: vec![Trigger::CheckRoom { space, watch }], ..effects },
        Err(error) => {
            // Most programs that a target runs have no such name, and then nothing is missed.
            let was_waiting = matches!(scene.table.placement(space, watch), Some(Placement::Waiting));
            let is_promised = was_waiting && scene.table.watch(watch).spec.origin.is_some();
            let is_missed = match error.kind() {
                ErrorKind::UnknownName => is_promised,
                kind => !matches!(kind, ErrorKind::UnknownOrigin | ErrorKind::NoSuchProcess),
            };
            give_up(scene, (space, watch), error, is_missed)
        }
    }
}

pub(super) fn keep_if_it_fits(scene: &Scene, space: SpaceId, watch: WatchId) -> Effects {
    check_room(scene, space)
        .map_or_else(|error| give_up(scene, (space, watch), error, true), |()| Effects::default())
}

fn give_up(scene: &Scene, (space, watch): (SpaceId, WatchId), error: Error, is_missed: bool) -> Effects {
    let mut effects =
        Effects::from(vec![Change::Unplace { space, watch, reason: None, ending: Ending::Released }]);
    if scene.around.starting {
        effects.failure = Some(error);
    } else if is_missed {
        let warning = Error::new(format!("watch {watch} cannot be armed: {error}"));
        let cause = format!("`{}` could not be armed in some process", scene.table.watch(watch).spec.label());
        effects.remarks = vec![
            Remark::Warning(
                warning.with_kind(error.kind()).with_hint(error.hint().unwrap_or("change the spec")),
            ),
            Remark::gap(Some(watch), GapKind::Process, cause).about(error),
        ];
    }
    effects
}

/// What must happen first, for a place whose names are known.
fn awaited(
    place: &Place,
    can: &plan::Capabilities,
    libraries_loaded: bool,
    needs_relocation: bool,
) -> Option<Placement> {
    // A pointer that cannot be followed is read only once, so that must be after the loader has set it.
    if !libraries_loaded && (place.resolver.is_some() || !can.can_hold() && place.pointer_count() > 0) {
        return Some(Placement::Waiting);
    }
    if let Some(resolver) = place.resolver {
        return Some(Placement::Resolving { resolver, returns_to: None });
    }
    place.home.as_ref().filter(|_| needs_relocation).and_then(Loaded::initializer).map(Placement::Relocating)
}

fn resolved(
    program: &Program,
    (watch, place): (WatchId, Place),
    placed: Placed,
    unload_hook: Option<(Hook, Addr)>,
) -> Resolved {
    let module = program.kernel.as_ref().and_then(|kernel| module::holding(kernel, &place));
    let in_library = place.home.is_some() && place.home.as_ref() != program.modules.first();
    let release = place.owner.as_ref().map(|owner| (Hook::Release(watch), owner.release));
    let unload_hooks = unload_hook.into_iter().chain(release).collect();
    Resolved { place: place.into(), placed: Arc::new(placed), in_library, module, unload_hooks }
}
