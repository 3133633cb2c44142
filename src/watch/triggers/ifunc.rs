//! GNU IFUNCs, which have an address only once their resolver has been called and has returned.
//!
//! One hook waits at the resolver, and then another at its return address. The watch is placed again with the
//! result.

use super::{Effects, Trigger, TriggerView};
use crate::arch;
use crate::model::{SpaceId, Trap, WatchId};
use crate::watch::TableChange;
use crate::watch::change::Placement;

/// Moves the hook from the resolver to its return address.
pub(super) fn resolver_called(
    view: &TriggerView,
    space: SpaceId,
    watch: WatchId,
    trap: &Trap,
) -> Option<Effects> {
    let &Placement::Resolving { resolver, .. } = view.table.placement(space, watch)? else { return None };
    let registers = trap.registers?;
    let returns_to = match arch::LINK_REGISTER {
        Some(link) => Some(registers.addr_in(link)),
        None => view.target.space(space).memory().pointer(arch::stack_pointer(&registers)),
    };
    let placement = Placement::Resolving { resolver, returns_to };
    Some(vec![TableChange::Place { space, watch, placement }].into())
}

/// Notes the implementation that the resolver has chosen, and has the watch placed there.
pub(super) fn resolver_returned(
    view: &TriggerView,
    space: SpaceId,
    watch: WatchId,
    trap: &Trap,
) -> Option<Effects> {
    let &Placement::Resolving { resolver, .. } = view.table.placement(space, watch)? else { return None };
    let resolved = TableChange::IfuncResolved {
        space,
        resolver,
        chosen: trap.registers?.addr_in(arch::RESULT_REGISTER),
    };
    Some(Effects::from(vec![resolved]).followed_by([Trigger::PlaceAgain { space, watch }]))
}
