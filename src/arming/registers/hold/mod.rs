//! The backends that hold a thread at its trap. They carry the `ptrace` method, and every method's hooks.
//!
//! Normally a perf event sends the thread SIGSTOP, which the tracer swallows (`by_perf`). SIGTRAP would not do: it
//! can be blocked, and it kills the target if the tracer dies. SIGSTOP only leaves the target stopped, and the helper
//! process `trip-guard` continues it.
//!
//! ptrace sets the debug registers itself (`by_ptrace`) where perf is refused, in a replay, and on arm64. On arm64
//! the kernel's own step over the access does not survive a ptrace stop, so tripline must step the thread.
//!
//! Either way, registers and memory are read at the stop. Releasing the thread is left to the caller.

mod by_perf;
mod by_ptrace;

pub use by_perf::ByPerf;
pub use by_ptrace::ByPtrace;

use super::backend::{Counts, HeldThread, Unrecorded};
use crate::model::{Access, BreakpointId, Pid, Trap};
use crate::plan::Breakpoint;
use crate::sys::monotonic_ns;
use crate::target::Memory;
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

/// Reads the breakpoint's capture range. The result is empty for execution, and if the read fails.
fn read_capture(breakpoint: &Breakpoint, memory: &Memory) -> SmallVec<[u8; 32]> {
    let mut bytes = SmallVec::from_elem(0, breakpoint.capture.len as usize);
    if breakpoint.access == Access::Execute || !memory.read(breakpoint.capture.addr, &mut bytes) {
        bytes.clear();
    }
    bytes
}

/// Fills in the traps from their held thread. If the thread has been killed meanwhile, they are counted as lost.
fn complete(fired: &mut Vec<Fired>, pid: Pid, stop: &HeldThread, counts: &mut Counts) {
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
        trap.memory = read_capture(breakpoint, stop.memory);
        stop.threads.name_trap(trap);
        if trap.in_kernel {
            trap.user_registers = Some(registers);
        } else {
            trap.registers = Some(registers);
        }
        // Only perf gives a trap a time of its own, and that is kept only for one in a syscall.
        if !trap.in_kernel || trap.time_ns == 0 {
            trap.time_ns = now;
        }
    }
    fired.sort_by_key(|each| each.trap.time_ns);
}

fn lose(fired: Vec<Fired>, counts: &mut Counts) {
    counts.extend(fired.into_iter().map(|each| (each.trap.breakpoint, Unrecorded::of_lost(1))));
}
