//! Kernel modules, whose watches must go before their memory is used for something else.

use super::{Effects, Scene};
use crate::arch;
use crate::model::{Addr, Hook, Trap};
use crate::sizer::Place;
use crate::symbols::VMLINUX;
use crate::target::Kernel;
use crate::watch::{Change, Ending};

/// The module in whose memory a place lies.
pub(super) fn holding(kernel: &Kernel, place: &Place) -> Option<String> {
    let home = place.home.clone().or_else(|| kernel.holding(place.fixed_addr()?, false))?;
    Some(home.image.name.clone()).filter(|name| name != VMLINUX)
}

/// A function that every unload passes through. Without kprobes the kernel would refuse the breakpoint.
pub(super) fn unload_hook(kernel: &Kernel) -> Option<(Hook, Addr)> {
    let proper = kernel
        .modules()
        .into_iter()
        .next()
        .filter(|proper| proper.own_symbol("register_kprobe").is_some())?;
    let addr = proper.own_symbol("free_module").or_else(|| proper.own_symbol("module_arch_cleanup"))?;
    Some((Hook::ModuleUnload, addr))
}

/// The hook's first argument is the module's own record, which lies in its memory.
pub(super) fn unloading(scene: &mut Scene, trap: &Trap) -> Effects {
    let record = trap.registers.map(|registers| registers.addr_in(arch::ARGUMENTS[0]));
    let module = record.and_then(|addr| scene.around.tasks.inferior().kernel()?.holding(addr, false));
    unloaded(scene, &Vec::from_iter(module.map(|module| module.image.name.clone())), trap.time_ns).into()
}

pub(super) fn unloaded(scene: &Scene, names: &[String], at_ns: u64) -> Vec<Change> {
    let placements =
        scene.around.tasks.kernel_space().into_iter().flat_map(|space| scene.table.placements(space));
    let lost = placements.filter_map(|(watch, placement)| {
        let module = placement.resolved()?.module.as_ref().filter(|module| names.contains(module))?;
        let reason = Some(format!("the module {module} was unloaded"));
        Some(Change::Disable { watch, reason, ending: Ending::Left { at_ns } })
    });
    lost.collect()
}
