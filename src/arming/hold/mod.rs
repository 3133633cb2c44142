//! Breakpoints that hold their thread: the `ptrace` method, and every method's hooks. A perf event
//! sends the thread SIGSTOP; where that cannot be had, ptrace sets the debug registers itself.

mod by_perf;
mod by_ptrace;

pub use by_perf::ByPerf;
pub use by_ptrace::ByPtrace;

use super::backend::{Counts, Stop, Unrecorded};
use crate::model::{Access, BreakpointId, Pid, Tid, Trap};
use crate::plan::Breakpoint;
use crate::sys::monotonic_ns;
use crate::target::Memory;
use crate::target::procfs::Stat;
use smallvec::SmallVec;
use std::fs::File;
use std::os::unix::fs::FileExt;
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

/// Reads from a held thread what its traps did not bring.
#[derive(Default)]
struct Reader {
    /// The `stat` file of the thread that trapped last.
    stat: Option<(Tid, File)>,
}

impl Reader {
    /// If the thread has been killed meanwhile, its traps are counted as lost and taken away.
    fn complete(&mut self, fired: &mut Vec<Fired>, pid: Pid, stop: &Stop, counts: &mut Counts) {
        if fired.is_empty() {
            return;
        }
        let Some(registers) = stop.threads.registers(stop.tid) else {
            return counts.extend(fired.drain(..).map(|each| (each.trap.breakpoint, Unrecorded::of_lost(1))));
        };
        let (stat, now) = (self.stat(stop.tid), monotonic_ns());
        for Fired { breakpoint, trap } in fired.iter_mut() {
            trap.pid = pid;
            trap.tid = stop.tid;
            trap.held = true;
            trap.memory = captured(breakpoint, stop.memory);
            trap.comm = stat.as_ref().map(|stat| stat.comm);
            trap.cpu = stat.as_ref().map_or(0, |stat| stat.cpu);
            if trap.in_kernel {
                trap.user_registers = Some(registers);
            } else {
                trap.registers = Some(registers);
                trap.time_ns = now;
            }
        }
        fired.sort_by_key(|each| each.trap.time_ns);
    }

    fn stat(&mut self, tid: Tid) -> Option<Stat> {
        if self.stat.as_ref().is_none_or(|(owner, _)| *owner != tid) {
            self.stat = None;
            self.stat = Some((tid, File::open(Stat::path(tid)).ok()?));
        }
        let mut line = [0; 1024];
        let len = self.stat.as_ref()?.1.read_at(&mut line, 0).ok()?;
        Stat::parse(&line[..len]).ok()
    }

    fn forget(&mut self, tid: Tid) {
        self.stat.take_if(|(owner, _)| *owner == tid);
    }
}
