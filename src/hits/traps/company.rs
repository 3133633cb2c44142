//! Finds out, at a trap, what the other threads that can write the same bytes are doing.

use super::candidate::Candidate;
use crate::arch;
use crate::explain;
use crate::hits::Views;
use crate::hits::values::{Company, Values};
use crate::model::{AddrRange, Bytes, Context, Purpose, SpaceId, Tid, Trap, ValueId};
use crate::plan::{Assignment, Breakpoint, Response};
use smallvec::SmallVec;
use std::rc::Rc;

/// The company of `access` on the bytes `at_stake`, and whether it is known exactly. It is where every
/// thread is held at its traps, because tripline can then ask each whether it has one in flight.
pub fn company(
    access: &Candidate,
    at_stake: AddrRange,
    values: &Values,
    views: &mut Views,
) -> (Company, bool) {
    let is_held = access.breakpoint.response == Response::Hold;
    let is_shared = matches!(access.value, Some(ValueId::Shared { .. }));
    if views.can.watches_kernel() || is_shared && !is_held {
        return (Company::Unknown, false);
    }
    if !is_shared && !views.target.has_several_threads(access.space) {
        return (Company::Absent, is_held);
    }
    if !is_held {
        return (Company::Unknown, false);
    }
    let quiet = if is_shared { Company::Unwatched } else { Company::Idle };
    // Where the trap comes before the access, tripline steps one thread at a time over it.
    if arch::TRAPS_BEFORE_ACCESS {
        return (quiet, true);
    }
    let spaces = access.value.map_or_else(Vec::new, |value| values.spaces_with(value, &views.target));
    for space in spaces {
        let threads = views.target.contexts(space).iter().filter_map(|context| context.tid());
        let others: SmallVec<[Tid; 16]> = threads.filter(|&tid| tid != access.trap.tid).collect();
        if others.into_iter().any(|other| is_writing((space, other), access, at_stake, views)) {
            return (Company::InFlight, true);
        }
    }
    (quiet, true)
}

/// Whether the thread has a trap in flight that may be for a write to `bytes` of the place of `access`.
fn is_writing((space, tid): (SpaceId, Tid), access: &Candidate, bytes: AddrRange, views: &mut Views) -> bool {
    // In another process, shared memory may lie at another address.
    let is_elsewhere = space != access.space;
    let is_on_bytes = |assignment: &&Assignment| {
        let mut watched = assignment.purposes.iter().filter_map(Purpose::watched);
        watched.any(|instance| instance.watch == access.instance.watch)
            && (is_elsewhere || assignment.breakpoint.slot.overlaps(bytes))
    };
    let in_flight = views.sources.in_flight(Context::Thread(tid)).find(is_on_bytes);
    let Some(breakpoint): Option<Rc<Breakpoint>> = in_flight.map(|it| it.breakpoint.clone()) else {
        return false;
    };
    if is_elsewhere || !breakpoint.access.reads() && breakpoint.slot.hull(bytes) == bytes {
        return true;
    }
    // The trap may be for a read, or for other bytes. If the thread has stopped, its instruction tells.
    let Some(registers) = views.target.threads().registers(tid) else { return true };
    let trap = Trap { tid, registers: Some(registers), ..Trap::default() };
    let accessor = views.target.accessor(space, &trap, &breakpoint);
    let unknown = Bytes::unknown(bytes.len as usize);
    let seen = explain::observe(
        &trap,
        &accessor,
        &Breakpoint { capture: bytes, ..Breakpoint::clone(&breakpoint) },
        bytes,
        &unknown,
    );
    seen.access.writes() && seen.touched != Some(false)
}
