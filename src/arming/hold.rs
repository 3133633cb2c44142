//! Traps that hold their thread: the `ptrace` method, and every method's hooks. A perf event sends
//! the thread SIGSTOP; where perf is forbidden, ptrace sets the debug registers itself.

use super::event::{attributes_of, breakpoint_type, open_on};
use super::refusal::{Refusal, setup_failure};
use super::sample_format::{ask_brief, parse_brief};
use super::{Capture, Context, Events, Tallies, ThreadInfo, Unrecorded};
use crate::arch;
use crate::model::{Access, BreakpointId, Trap};
use crate::plan::Breakpoint;
use crate::sys::debug_registers::{self, Setting};
use crate::sys::monotonic_ns;
use crate::sys::perf::{PerfEvent, Ring};
use crate::target::procfs::Stat;
use crate::target::{Memory, Stop, Tracer, thread};
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

const RING_SIZE: usize = 16 << 10;

struct Armed {
    breakpoint: Rc<Breakpoint>,
    event: Option<Arc<PerfEvent>>,
    /// A system call runs on after a trap, so what it was doing must be recorded.
    ring: Option<Ring>,
    seen: u64,
}

impl Armed {
    /// The hits since the last call, and how many more were lost. Without an event, `fired` tells.
    fn take_news(&mut self, fired: bool) -> (Vec<Trap>, u64) {
        let total = self.event.as_ref().map(|event| event.count().unwrap_or(self.seen));
        let breakpoints =
            total.map_or(fired.into(), |total| total - std::mem::replace(&mut self.seen, total));
        let mut recorded = Vec::new();
        match &mut self.ring {
            _ if breakpoints == 0 => {}
            Some(ring) => ring.drain(|kind, misc, body| recorded.extend(parse_brief(kind, misc, body))),
            None => recorded.push(Trap::default()),
        }
        let lost = breakpoints.saturating_sub(recorded.len() as u64);
        (recorded, lost)
    }
}

#[derive(Default)]
struct Thread {
    pid: i32,
    armed: Vec<Armed>,
    /// What the debug registers hold, when ptrace sets them.
    settings: Vec<Setting>,
}

pub struct Holder {
    pub uses_perf: bool,
    threads: FxHashMap<i32, Thread>,
    /// The `stat` file of the thread that hit last.
    stat: Option<(i32, File)>,
}

impl Holder {
    /// Where the trap comes before the access, the thread must be stepped, and only a trap that
    /// ptrace owns allows that.
    pub fn new(perf_allowed: bool) -> Self {
        Self {
            uses_perf: perf_allowed && !arch::TRAPS_BEFORE_ACCESS,
            threads: FxHashMap::default(),
            stat: None,
        }
    }

    /// Brings a thread's debug registers in line with its traps.
    pub fn apply(&mut self, context: Context, tracer: &mut Tracer) -> Result<(), Refusal> {
        let Context::Thread(tid) = context else { return Ok(()) };
        let Some(thread) = self.threads.get_mut(&tid).filter(|_| !self.uses_perf) else { return Ok(()) };
        let setting = |Armed { breakpoint, .. }: &Armed| Setting {
            addr: breakpoint.slot.addr,
            len: breakpoint.slot.len,
            kind: breakpoint_type(breakpoint.access),
        };
        let wanted: Vec<_> = thread.armed.iter().map(setting).collect();
        if wanted != thread.settings {
            tracer.halt(tid);
            debug_registers::set(tid, &wanted)?;
            thread.settings = wanted;
        }
        Ok(())
    }

    pub fn forget(&mut self, context: Context) {
        if let Context::Thread(tid) = context {
            self.threads.remove(&tid);
            self.stat.take_if(|(owner, _)| *owner == tid);
        }
    }

    pub fn is_in_flight(&self, breakpoint: BreakpointId) -> bool {
        let mut armed = self
            .threads
            .values()
            .flat_map(|thread| &thread.armed)
            .filter(|armed| armed.breakpoint.id == breakpoint);
        armed.any(|armed| {
            armed.event.as_ref().is_some_and(|event| event.count().is_ok_and(|count| count > armed.seen))
        })
    }

    fn stat(&mut self, tid: i32) -> Option<Stat> {
        if self.stat.as_ref().is_none_or(|(owner, _)| *owner != tid) {
            self.stat = Some((tid, File::open(Stat::path(tid)).ok()?));
        }
        let mut line = [0; 1024];
        let len = self.stat.as_ref()?.1.read_at(&mut line, 0).ok()?;
        Stat::parse(&line[..len])
    }

    pub fn collect(
        &mut self,
        tid: i32,
        stop: Stop,
        memory: &Memory,
        tracer: &mut Tracer,
        tallies: &mut Tallies,
    ) -> Vec<Trap> {
        let Some(thread) = self.threads.get_mut(&tid) else { return Vec::new() };
        let fired = match stop {
            Stop::DebugTrap(info) => debug_registers::fired(tid, &thread.settings, info),
            _ => 0,
        };
        let mut hits: Vec<(Rc<Breakpoint>, Trap)> = Vec::new();
        for (index, armed) in thread.armed.iter_mut().enumerate() {
            let (recorded, lost) = armed.take_news(fired >> index & 1 == 1);
            tallies.extend((lost > 0).then_some((armed.breakpoint.id, Unrecorded::of_lost(lost))));
            hits.extend(
                recorded
                    .into_iter()
                    .map(|hit| (armed.breakpoint.clone(), Trap { after_loss: lost > 0, ..hit })),
            );
        }
        let Some(registers) = (!hits.is_empty()).then(|| thread::registers(tid)).flatten() else {
            tallies.extend(hits.iter().map(|(breakpoint, _)| (breakpoint.id, Unrecorded::of_lost(1))));
            return Vec::new();
        };
        let (pid, settings, now) = (thread.pid, thread.settings.clone(), monotonic_ns());
        let stat = self.stat(tid);
        let captured = |breakpoint: &Breakpoint| {
            (breakpoint.access != Access::Execute)
                .then(|| memory.vector(breakpoint.capture))
                .flatten()
                .unwrap_or_default()
                .into()
        };
        for (breakpoint, hit) in &mut hits {
            (hit.breakpoint, hit.pid, hit.tid, hit.held, hit.memory) =
                (breakpoint.id, pid, tid, true, captured(breakpoint));
            (hit.comm, hit.cpu) = stat.as_ref().map_or((None, 0), |stat| (Some(stat.comm), stat.cpu));
            hit.time_ns = if hit.in_kernel { hit.time_ns } else { now };
            *if hit.in_kernel { &mut hit.user_registers } else { &mut hit.registers } = Some(registers);
        }
        if arch::TRAPS_BEFORE_ACCESS {
            let vectors = thread::vectors(tid).map(Box::new);
            let stepped = debug_registers::set(tid, &[]).is_ok() && tracer.step(tid);
            let _ = debug_registers::set(tid, &settings);
            // If a signal came first, the instruction has not run and will trap again.
            hits.retain(|_| stepped);
            for (breakpoint, hit) in &mut hits {
                (hit.stepped, hit.vectors) = (captured(breakpoint), vectors.clone());
            }
        }
        hits.sort_by_key(|(_, hit)| hit.time_ns);
        hits.into_iter().map(|(_, hit)| hit).collect()
    }
}

impl Capture for Holder {
    fn open(
        &mut self,
        context: Context,
        thread_info: ThreadInfo,
        breakpoint: &Rc<Breakpoint>,
        _: &Memory,
    ) -> Result<Events, Refusal> {
        let Context::Thread(tid) = context else { return Err(Errno::EOPNOTSUPP.into()) };
        let thread = self.threads.entry(tid).or_default();
        let mut armed = Armed { breakpoint: breakpoint.clone(), event: None, ring: None, seen: 0 };
        if self.uses_perf {
            let mut attributes = attributes_of(breakpoint);
            if breakpoint.modes.kernel {
                ask_brief(&mut attributes);
            }
            let event = open_on(context, &attributes)?;
            let ring = breakpoint.modes.kernel.then(|| Ring::map(&event, RING_SIZE)).transpose();
            armed.ring = ring.map_err(|error| setup_failure("a thread's ring", &error))?;
            event.stop_on_overflow(tid)?;
            armed.event = Some(event.into());
        }
        let events = armed.event.iter().cloned().collect();
        thread.pid = thread_info.pid;
        thread.armed.push(armed);
        Ok(events)
    }

    fn close(&mut self, context: Context, breakpoint: &Breakpoint, count: u64, tallies: &mut Tallies) {
        let Context::Thread(tid) = context else { return };
        let all = self
            .threads
            .get_mut(&tid)
            .into_iter()
            .flat_map(|thread| thread.armed.extract_if(.., |a| a.breakpoint.id == breakpoint.id));
        let missed = all.map(|armed| count.saturating_sub(armed.seen)).filter(|&lost| lost > 0);
        tallies.extend(missed.map(|lost| (breakpoint.id, Unrecorded::of_lost(lost))));
    }
}
