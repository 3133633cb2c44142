//! A GNU IFUNC has an address only once its resolver has been called and has returned.

use super::{Effects, Scene, Trigger};
use crate::arch;
use crate::model::{Addr, Registers, SpaceId, Trap, WatchId};
use crate::watch::Change;
use crate::watch::change::Placement;

fn resolving(scene: &Scene, space: SpaceId, watch: WatchId, trap: &Trap) -> Option<(Addr, Registers)> {
    let &Placement::Resolving { resolver, .. } = scene.table.placement(space, watch)? else { return None };
    Some((resolver, trap.registers?))
}

pub(super) fn resolver_called(scene: &Scene, space: SpaceId, watch: WatchId, trap: &Trap) -> Effects {
    let Some((resolver, registers)) = resolving(scene, space, watch, trap) else { return Effects::default() };
    let returns_to = match arch::LINK_REGISTER {
        Some(link) => Some(registers.addr_in(link)),
        None => scene.around.target.space(space).memory().pointer(arch::stack_pointer(&registers)),
    };
    vec![Change::Place { space, watch, placement: Placement::Resolving { resolver, returns_to } }].into()
}

pub(super) fn resolver_returned(scene: &Scene, space: SpaceId, watch: WatchId, trap: &Trap) -> Effects {
    let Some((resolver, registers)) = resolving(scene, space, watch, trap) else { return Effects::default() };
    let chosen = registers.addr_in(arch::RESULT_REGISTER);
    Effects {
        changes: vec![Change::IfuncResolved { space, resolver, chosen }],
        then: vec![Trigger::PlaceAgain { space, watch }],
        ..Effects::default()
    }
}
