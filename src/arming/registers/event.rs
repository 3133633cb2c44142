//! The perf breakpoint event that every method starts from, and the count of a thread's free slots.
//!
//! The events described here are disabled and record nothing. Each backend adds what it wants sampled.

use super::backend::{Events, FreeSlots, Inherit, Insertion};
use crate::arch;
use crate::model::{Access, Addr, AddrRange, Context, Modes, Tid};
use crate::sys::perf::{self, Attributes, PerfEvent};
use crate::target::procfs;
use perf_event_open_sys::bindings as abi;

/// perf's `bp_type`.
pub fn breakpoint_type(access: Access) -> u32 {
    match access {
        Access::Read => abi::HW_BREAKPOINT_R,
        Access::Write => abi::HW_BREAKPOINT_W,
        Access::ReadWrite => abi::HW_BREAKPOINT_RW,
        Access::Execute => abi::HW_BREAKPOINT_X,
    }
}

/// A disabled breakpoint that overflows at every hit.
pub fn breakpoint_attributes(slot: AddrRange, access: Access, modes: Modes) -> Attributes {
    let mut attributes = perf::attributes(abi::PERF_TYPE_BREAKPOINT);
    attributes.bp_type = breakpoint_type(access);
    attributes.__bindgen_anon_1.sample_period = 1;
    attributes.__bindgen_anon_3.bp_addr = slot.addr.get();
    attributes.__bindgen_anon_4.bp_len = if access == Access::Execute { arch::EXECUTE_LEN } else { slot.len };
    attributes.set_disabled(1);
    attributes.set_exclude_user((!modes.user).into());
    attributes.set_exclude_kernel((!modes.kernel).into());
    attributes
}

/// A disabled kretprobe on the kernel's function at `addr`. A kernel without kprobes refuses it.
fn kretprobe_attributes(addr: Addr) -> Attributes {
    const AT_RETURN: u64 = 1;
    let mut attributes = perf::attributes(procfs::event_kind("kprobe").unwrap_or(u32::MAX));
    attributes.config = AT_RETURN;
    attributes.__bindgen_anon_1.sample_period = 1;
    attributes.__bindgen_anon_4.kprobe_addr = addr.get();
    attributes.set_disabled(1);
    attributes
}

/// The disabled event for an insertion.
pub fn attributes_of(&Insertion { breakpoint, inherit, .. }: &Insertion) -> Attributes {
    if breakpoint.is_kretprobe {
        return kretprobe_attributes(breakpoint.slot.addr);
    }
    let mut attributes = breakpoint_attributes(breakpoint.slot, breakpoint.access, breakpoint.modes);
    if let Some(inherit) = inherit {
        attributes.set_inherit(1);
        attributes.set_inherit_thread((inherit == Inherit::Threads).into());
        attributes.set_remove_on_exec(1);
    }
    attributes
}

/// An event that keeps [`free_slots`] true for the children that `tid` makes while it is open.
///
/// Threads that have inherited all of one parent's events swap them at a context switch, but a slot stays
/// booked to the thread that it was made for. When one of them ends, another then seems to have none.
/// One event that is not inherited prevents the swap.
pub fn anchor(tid: Tid) -> Option<PerfEvent> {
    let mut attributes = perf::dummy();
    attributes.set_disabled(1);
    PerfEvent::open(&attributes, tid.0, -1).ok()
}

/// Counts a thread's free data and execute slots on each of one or two `cpus`.
pub fn free_slots(tid: Tid, cpus: &[i32]) -> Option<FreeSlots> {
    let kinds = std::iter::once(Access::Write).chain(arch::SLOT_RULES.execute_slots.map(|_| Access::Execute));
    let questions = kinds.flat_map(|access| cpus.iter().map(move |&cpu| (access, cpu)));
    let mut free = FreeSlots::default();
    for ((access, cpu), count) in questions.zip(&mut free.0) {
        *count = count_free(access, tid, cpu)?;
    }
    Some(free)
}

/// Counts the free slots of one kind by taking them all, disabled and only for a moment. `Tid(0)` is the calling
/// thread, and `cpu` is -1 for any. This is `None` if the thread has ended.
pub fn count_free(access: Access, tid: Tid, cpu: i32) -> Option<usize> {
    let mut taken = Vec::new();
    loop {
        match PerfEvent::open(&idle_attributes(access), tid.0, cpu) {
            Ok(event) => taken.push(event),
            Err(nix::Error::ESRCH) => return None,
            Err(_) => return Some(taken.len()),
        }
    }
}

/// A breakpoint that takes a slot and never fires, since nothing is mapped at its address.
pub fn idle_attributes(access: Access) -> Attributes {
    breakpoint_attributes(AddrRange { addr: Addr::new(8), len: 8 }, access, Modes::USER)
}

/// How often the events have fired in all.
pub fn total_count(events: &Events) -> u64 {
    events.iter().filter_map(|event| event.count().ok()).sum()
}

pub fn open_on(context: Context, attributes: &Attributes) -> nix::Result<PerfEvent> {
    match context {
        Context::Thread(tid) => PerfEvent::open(attributes, tid.0, -1),
        Context::Cpu(cpu) => PerfEvent::open(attributes, -1, cpu as i32),
    }
}
