//! Kernel modules and other objects of the kernel's, whose watches must go before their memory is used for something else.

use super::{Effects, Scene, Trigger};
use crate::arch;
use crate::model::{Addr, Hook, SpaceId, Trap, WatchId};
use crate::sizer::Place;
use crate::symbols::VMLINUX;
use crate::target::Kernel;
use crate::watch::change::Placement;
use crate::watch::{Change, Ending};

/// The module in whose memory a place lies.
pub(super) fn holding(kernel: &Kernel, place: &Place) -> Option<String> {
    let home = place.home.clone().or_else(|| kernel.holding(place.fixed_addr()?, false))?;
    Some(home.image.name.clone()).filter(|name| name != VMLINUX)
}

/// A function that every unload passes through. Without kprobes the kernel would refuse the breakpoint.
pub(super) fn unload_hook(kernel: &Kernel) -> Option<(Hook, Addr)> {
    let addr = kernel.symbol("free_module").or_else(|| kernel.symbol("module_arch_cleanup"));
    let addr = addr.filter(|_| kernel.can_be_hooked())?;
    Some((Hook::ModuleUnload, addr))
}

/// The hook's first argument is the module's own record, which lies in its memory.
pub(super) fn unloading(scene: &mut Scene, trap: &Trap) -> Effects {
    let record = trap.registers.map(|registers| registers.addr_in(arch::ARGUMENTS[0]));
    let module = record.and_then(|addr| scene.around.target.inferior().kernel()?.holding(addr, false));
    unloaded(scene, &Vec::from_iter(module.map(|module| module.image.name.clone())), trap.time_ns).into()
}

/// The kernel is about to free the object in the hook's first argument.
pub(super) fn releasing(scene: &Scene, space: SpaceId, watch: WatchId, trap: &Trap) -> Vec<Change> {
    let freed = trap.registers.map(|registers| registers.addr_in(arch::ARGUMENTS[0]));
    let owner = scene.table.resolved(space, watch).and_then(|resolved| resolved.place.owner.as_ref());
    let disable = |name| Change::Disable {
        watch,
        reason: Some(format!("{name} is gone")),
        ending: Ending::Left { at_ns: trap.time_ns },
    };
    Vec::from_iter(owner.filter(|owner| Some(owner.addr) == freed).map(|owner| disable(&owner.name)))
}

/// Ends the watches in the modules that have gone, and tries again those that wait for one.
pub(super) fn changed(scene: &Scene, gone: &[String], at_ns: u64) -> Effects {
    let mut effects = Effects::from(unloaded(scene, gone, at_ns));
    if let Some(space) = scene.around.target.kernel_space() {
        let waiting =
            scene.table.placements(space).filter(|(_, placement)| matches!(placement, Placement::Waiting));
        effects.then.extend(waiting.map(|(watch, _)| Trigger::PlaceAgain { space, watch }));
    }
    effects
}

fn unloaded(scene: &Scene, names: &[String], at_ns: u64) -> Vec<Change> {
    let placements =
        scene.around.target.kernel_space().into_iter().flat_map(|space| scene.table.placements(space));
    let lost = placements.filter_map(|(watch, placement)| {
        let module = placement.resolved()?.module.as_ref().filter(|module| names.contains(module))?;
        let reason = Some(format!("the module {module} was unloaded"));
        Some(Change::Disable { watch, reason, ending: Ending::Left { at_ns } })
    });
    lost.collect()
}
