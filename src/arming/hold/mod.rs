//! Breakpoints that hold their thread: the `ptrace` method, and every method's hooks. A perf event
//! sends the thread SIGSTOP; where that cannot be had, ptrace sets the debug registers itself.

mod by_perf;
mod by_ptrace;

pub use by_perf::ByPerf;
pub use by_ptrace::ByPtrace;

use super::backend::{Counts, Stop, Unrecorded};
use crate::model::{Access, BreakpointId, Pid, Trap};
use crate::plan::Breakpoint;
use crate::sys::monotonic_ns;
use crate::target::{Memory, ThreadNamer};
use smallvec::SmallVec;
use std::rc::Rc;

/// A breakpoint that has fired, and what the kernel recorded of that.
struct Fired {
    breakpoint: Rc<Breakpoint>,
    trap: Trap,
}

impl Fired {
    fn new(id: BreakpointId, breakpoint: &Rc<Breakpoint>, recorded: Trap) -> Self {
        Self { breakpoint: breakpoint.clone(), trap: Trap { breakpoint: id, ..recorded } }
    }
}

fn captured(breakpoint: &Breakpoint, memory: &Memory) -> SmallVec<[u8; 32]> {
    let mut bytes = SmallVec::from_elem(0, breakpoint.capture.len as usize);
    if breakpoint.access == Access::Execute || !memory.read(breakpoint.capture.addr, &mut bytes) {
        bytes.clear();
    }
    bytes
}

/// Reads from a held thread what its traps did not bring. If it has been killed meanwhile, they are lost.
fn complete(fired: &mut Vec<Fired>, pid: Pid, stop: &Stop, namer: &mut ThreadNamer, counts: &mut Counts) {
    if fired.is_empty() {
        return;
    }
    let Some(registers) = stop.threads.registers(stop.tid) else {
        return lose(std::mem::take(fired), counts);
    };
    let now = monotonic_ns();
    for Fired { breakpoint, trap } in fired.iter_mut() {
        trap.pid = pid;
        trap.tid = stop.tid;
        trap.held = true;
        trap.memory = captured(breakpoint, stop.memory);
        namer.name(trap);
        if trap.in_kernel {
            trap.user_registers = Some(registers);
        } else {
            trap.registers = Some(registers);
            trap.time_ns = now;
        }
    }
    fired.sort_by_key(|each| each.trap.time_ns);
}

fn lose(fired: Vec<Fired>, counts: &mut Counts) {
    counts.extend(fired.into_iter().map(|each| (each.trap.breakpoint, Unrecorded::of_lost(1))));
}
