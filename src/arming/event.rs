//! The perf breakpoint event that every method starts from.

use crate::arch;
use crate::model::{Access, AddrRange, Context, Modes};
use crate::plan::Breakpoint;
use crate::sys::perf::{self, Attributes, PerfEvent};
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

pub fn attributes_of(breakpoint: &Breakpoint) -> Attributes {
    breakpoint_attributes(breakpoint.slot, breakpoint.access, breakpoint.modes)
}

/// Makes new threads, and with `follow_forks` new processes, carry the event until they call exec.
pub fn make_inherited(attributes: &mut Attributes, follow_forks: bool) {
    attributes.set_inherit(1);
    attributes.set_inherit_thread((!follow_forks).into());
    attributes.set_remove_on_exec(1);
}

pub fn open_on(context: Context, attributes: &Attributes) -> nix::Result<PerfEvent> {
    match context {
        Context::Thread(tid) => PerfEvent::open(attributes, tid.0, -1),
        Context::Cpu(cpu) => PerfEvent::open(attributes, -1, cpu as i32),
    }
}
