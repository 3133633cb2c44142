//! Traps that hold their thread: the `ptrace` method, and every method's hooks. A perf event sends
//! the thread SIGSTOP; where perf is forbidden, ptrace sets the debug registers itself.

use super::event::{attributes_of, breakpoint_type, open_on};
use super::refusal::{Refusal, setup_failure};
use super::sample_format::{ask_brief, parse_brief};
use super::{Capture, Events, Occupant, Seat, Tallies, Tally};
use crate::arch;
use crate::model::{Access, RawHit, TrapId};
use crate::plan::Trap;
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
    trap: Rc<Trap>,
    event: Option<Arc<PerfEvent>>,
    /// A system call runs on after a trap, so what it was doing must be recorded.
    ring: Option<Ring>,
    seen: u64,
}

impl Armed {
    /// The hits since the last call, and how many more were lost. Without an event, `fired` tells.
    fn take_news(&mut self, fired: bool) -> (Vec<RawHit>, u64) {
        let total = self.event.as_ref().map(|event| event.count().unwrap_or(self.seen));
        let traps = total.map_or(fired.into(), |total| total - std::mem::replace(&mut self.seen, total));
        let mut recorded = Vec::new();
        match &mut self.ring {
            _ if traps == 0 => {}
            Some(ring) => ring.drain(|kind, misc, body| recorded.extend(parse_brief(kind, misc, body))),
            None => recorded.push(RawHit::default()),
        }
        let lost = traps.saturating_sub(recorded.len() as u64);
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
    pub fn apply(&mut self, seat: Seat, tracer: &mut Tracer) -> Result<(), Refusal> {
        let Seat::Thread(tid) = seat else { return Ok(()) };
        let Some(thread) = self.threads.get_mut(&tid).filter(|_| !self.uses_perf) else { return Ok(()) };
        let setting = |Armed { trap, .. }: &Armed| Setting {
            addr: trap.slot.addr,
            len: trap.slot.len,
            kind: breakpoint_type(trap.access),
        };
        let wanted: Vec<_> = thread.armed.iter().map(setting).collect();
        if wanted != thread.settings {
            tracer.halt(tid);
            debug_registers::set(tid, &wanted)?;
            thread.settings = wanted;
        }
        Ok(())
    }

    pub fn forget(&mut self, seat: Seat) {
        if let Seat::Thread(tid) = seat {
            self.threads.remove(&tid);
            self.stat.take_if(|(owner, _)| *owner == tid);
        }
    }

    pub fn is_in_flight(&self, trap: TrapId) -> bool {
        let mut armed =
            self.threads.values().flat_map(|thread| &thread.armed).filter(|armed| armed.trap.id == trap);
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
    ) -> Vec<RawHit> {
        let Some(thread) = self.threads.get_mut(&tid) else { return Vec::new() };
        let fired = match stop {
            Stop::DebugTrap(info) => debug_registers::fired(tid, &thread.settings, info),
            _ => 0,
        };
        let mut hits: Vec<(Rc<Trap>, RawHit)> = Vec::new();
        for (index, armed) in thread.armed.iter_mut().enumerate() {
            let (recorded, lost) = armed.take_news(fired >> index & 1 == 1);
            tallies.extend((lost > 0).then_some((armed.trap.id, Tally::of_lost(lost))));
            hits.extend(
                recorded.into_iter().map(|hit| (armed.trap.clone(), RawHit { after_loss: lost > 0, ..hit })),
            );
        }
        let Some(registers) = (!hits.is_empty()).then(|| thread::registers(tid)).flatten() else {
            tallies.extend(hits.iter().map(|(trap, _)| (trap.id, Tally::of_lost(1))));
            return Vec::new();
        };
        let (pid, settings, now) = (thread.pid, thread.settings.clone(), monotonic_ns());
        let stat = self.stat(tid);
        let captured = |trap: &Trap| {
            (trap.access != Access::Execute)
                .then(|| memory.vector(trap.capture))
                .flatten()
                .unwrap_or_default()
                .into()
        };
        for (trap, hit) in &mut hits {
            (hit.trap, hit.pid, hit.tid, hit.held, hit.memory) = (trap.id, pid, tid, true, captured(trap));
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
            for (trap, hit) in &mut hits {
                (hit.stepped, hit.vectors) = (captured(trap), vectors.clone());
            }
        }
        hits.sort_by_key(|(_, hit)| hit.time_ns);
        hits.into_iter().map(|(_, hit)| hit).collect()
    }
}

impl Capture for Holder {
    fn open(
        &mut self,
        seat: Seat,
        occupant: Occupant,
        trap: &Rc<Trap>,
        _: &Memory,
    ) -> Result<Events, Refusal> {
        let Seat::Thread(tid) = seat else { return Err(Errno::EOPNOTSUPP.into()) };
        let thread = self.threads.entry(tid).or_default();
        let mut armed = Armed { trap: trap.clone(), event: None, ring: None, seen: 0 };
        if self.uses_perf {
            let mut attributes = attributes_of(trap);
            if trap.modes.kernel {
                ask_brief(&mut attributes);
            }
            let event = open_on(seat, &attributes)?;
            let ring = trap.modes.kernel.then(|| Ring::map(&event, RING_SIZE)).transpose();
            armed.ring = ring.map_err(|error| setup_failure("a thread's ring", &error))?;
            event.stop_on_overflow(tid)?;
            armed.event = Some(event.into());
        }
        let events = armed.event.iter().cloned().collect();
        thread.pid = occupant.pid;
        thread.armed.push(armed);
        Ok(events)
    }

    fn close(&mut self, seat: Seat, trap: &Trap, count: u64, tallies: &mut Tallies) {
        let Seat::Thread(tid) = seat else { return };
        let all = self
            .threads
            .get_mut(&tid)
            .into_iter()
            .flat_map(|thread| thread.armed.extract_if(.., |a| a.trap.id == trap.id));
        let missed = all.map(|armed| count.saturating_sub(armed.seen)).filter(|&lost| lost > 0);
        tallies.extend(missed.map(|lost| (trap.id, Tally::of_lost(lost))));
    }
}
