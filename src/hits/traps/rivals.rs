//! Finds out, at a trap, what its *rivals* are doing: the other threads that can write the same bytes.
//!
//! Where every thread is held at its traps, the answer is exact, because each can be asked whether it has a trap in
//! flight. What follows for the values is left to `values/races.rs`.

use super::candidate::CandidateHit;
use crate::arch;
use crate::explain;
use crate::hits::Views;
use crate::hits::values::{Rivals, Values};
use crate::model::{AddrRange, Bytes, Context, Purpose, SpaceId, Tid, Trap, ValueId};
use crate::plan::{Assignment, Breakpoint, Response};
use smallvec::SmallVec;

/// What the rivals of `access` are doing to `bytes`, and whether that is known exactly.
pub fn find_rivals(
    access: &CandidateHit,
    bytes: AddrRange,
    values: &Values,
    views: &mut Views,
) -> (Rivals, bool) {
    let is_held = access.breakpoint.response == Response::Hold;
    let is_shared = matches!(access.value, Some(ValueId::Shared { .. }));
    if views.can.watches_kernel() || is_shared && !is_held {
        return (Rivals::Unknown, false);
    }
    if !is_shared && !views.target.has_several_threads(access.space) {
        return (Rivals::Absent, is_held);
    }
    if !is_held {
        return (Rivals::Unknown, false);
    }
    let (quiet, bytes) = if has_unarmed_rival(access, views) {
        // What an unarmed thread has written is known only if no write to any byte is in flight.
        (Rivals::Unarmed, access.range)
    } else {
        (if is_shared { Rivals::Unwatched } else { Rivals::Idle }, bytes)
    };
    // Where the trap comes before the access, tripline steps one thread at a time over it.
    if arch::TRAPS_BEFORE_ACCESS {
        return (quiet, true);
    }
    let spaces = access.value.map_or_else(Vec::new, |value| values.spaces_with(value, &views.target));
    for space in spaces {
        let threads = views.target.contexts(space).iter().filter_map(|context| context.tid());
        let others: SmallVec<[Tid; 16]> = threads.filter(|&tid| tid != access.trap.tid).collect();
        if others.into_iter().any(|other| is_writing((space, other), access, bytes, views)) {
            return (Rivals::InFlight, true);
        }
    }
    (quiet, true)
}

/// Whether the place is a local variable that some thread can write without a trap. Other threads get slots for it
/// only if enough are free, and never for its probes.
fn has_unarmed_rival(access: &CandidateHit, views: &Views) -> bool {
    let is_unarmed = |&context: &Context| !views.sources.registers().is_armed_for(context, &access.instance);
    access.instance.frame().is_some_and(|frame| !frame.call.is_private)
        && views.target.contexts(access.space).iter().any(is_unarmed)
}

/// Whether the thread has a trap in flight that may be for a write to `bytes` of the place of `access`.
fn is_writing(
    (space, tid): (SpaceId, Tid),
    access: &CandidateHit,
    bytes: AddrRange,
    views: &mut Views,
) -> bool {
    // In another process, shared memory may lie at another address.
    let is_elsewhere = space != access.space;
    let is_on_bytes = |assignment: &&Assignment| {
        let mut watched = assignment.purposes.iter().filter_map(Purpose::watched);
        watched.any(|instance| instance.watch == access.instance.watch)
            && (is_elsewhere || assignment.breakpoint.slot.overlaps(bytes))
    };
    let in_flight = views.sources.registers().in_flight(Context::Thread(tid)).find(is_on_bytes);
    let Some(breakpoint) = in_flight.map(|assignment| assignment.breakpoint.clone()) else { return false };
    if is_elsewhere || !breakpoint.access.reads() && breakpoint.slot.hull(bytes) == bytes {
        return true;
    }
    // The trap may be for a read, or for other bytes. If the thread has stopped, its instruction tells.
    let Some(registers) = views.target.threads().registers(tid) else { return true };
    let trap = Trap { tid, registers: Some(registers), ..Trap::default() };
    let accessor = views.target.accessor(space, &trap, &breakpoint);
    let on_bytes = Breakpoint { capture: bytes, ..Breakpoint::clone(&breakpoint) };
    let seen = explain::observe(&trap, &accessor, &on_bytes, bytes, &Bytes::unknown(bytes.len as usize));
    seen.access.writes() && seen.touched != Some(false)
}
