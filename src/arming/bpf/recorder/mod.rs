//! The backend of the `bpf` method: a generated program filters each trap, and copies what tripline needs to one
//! ring.
//!
//! Each event has a *cell*, which is a few shared words in which its program finds its settings and counts what it
//! drops. `loader` supplies the programs, and `filter` keeps what they need in order to drop a trap.
//!
//! A program holds writers while the ring is three quarters full, but only while tripline's *heartbeat* is fresh: a
//! tripline that is stopped or dead must not stop the target. The heartbeat's thread has the highest priority, so
//! that a target with many busy threads cannot starve it.

mod cells;
mod filter;
mod loader;

use super::layout::{self, cell};
use super::program::Maps;
use super::support::maps_failure;
use crate::arming::registers::backend::{Counts, Events, Insertion, KernelFilter, SlotBackend, Unrecorded};
use crate::arming::registers::event::{attributes_of, open_on};
use crate::arming::registers::guard::repeat_urgently;
use crate::arming::registers::refusal::Refusal;
use crate::model::{BreakpointId, Context, Result, Trap};
use crate::plan::Breakpoint;
use crate::sys::bpf::{self, RingBuffer, SharedArray};
use crate::sys::monotonic_ns;
use crate::sys::perf::PerfEvent;

use crate::target::procfs;
use cells::{Cells, SharedCell};
use filter::FilterState;
use loader::ProgramLoader;
use rustc_hash::FxHashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const HEARTBEAT: Duration = Duration::from_millis(10);

/// A program, and the cells that it counts in: one for an event of one context, or one for each CPU
/// where all of a breakpoint's events are inherited.
struct Counters {
    program: Rc<OwnedFd>,
    breakpoint: Rc<Breakpoint>,
    cells: Vec<(Context, Rc<SharedCell>)>,
    /// The counts that `take` has already returned.
    reported: [u64; 4],
    /// The number of events that the program is attached to.
    events: usize,
    /// The final counts of the events that have been removed.
    traps: u64,
}

impl Counters {
    fn sum(&self, field: usize) -> u64 {
        self.cells.iter().map(|(_, cell)| cell.get(field)).sum()
    }

    /// Opens an event, and attaches the program to it. A thread that inherits the event between the two steps would
    /// trap without running the program, so in that case the event is opened anew.
    fn open_event(&self, insertion: &Insertion) -> nix::Result<(PerfEvent, OwnedFd)> {
        let mut retries = 0..100;
        loop {
            let event = open_on(insertion.context, &attributes_of(insertion))?;
            let link = bpf::attach(self.program.as_fd(), event.as_fd(), self.cells[0].1.index())?;
            let parent = insertion.inherit.and(insertion.context.tid());
            if !parent.is_some_and(|tid| event.has_inherited_copies(tid.0)) || retries.next().is_none() {
                return Ok((event, link));
            }
        }
    }

    /// Takes what has been counted since the previous time.
    fn take(&mut self) -> Unrecorded {
        let now =
            [cell::LOST, cell::FILTERED, cell::OTHER_ACCESS, cell::NEIGHBOUR].map(|field| self.sum(field));
        let reported = std::mem::replace(&mut self.reported, now);
        let [lost, filtered, other_access, neighbour] =
            std::array::from_fn(|index| now[index] - reported[index]);
        Unrecorded { lost, filtered, other_access, neighbour, counted: 0 }
    }
}

/// A breakpoint in one context, or with `None` in all that inherit it.
type CountersKey = (Option<Context>, BreakpointId);

pub struct Recorder {
    ring: RingBuffer,
    /// Each CPU's buffer, in which a program builds its record.
    _staging: OwnedFd,
    cells: Rc<Cells>,
    filter: FilterState,
    loader: ProgramLoader,
    counters: FxHashMap<CountersKey, Counters>,
    /// The link that keeps each event's program attached.
    links: FxHashMap<(Context, BreakpointId), (OwnedFd, CountersKey)>,
    /// The total of losses that the latest record gave.
    losses_seen: u64,
    /// The position in the ring at which a drain that was cut short must end.
    drain_end: Option<u64>,
}

impl Recorder {
    /// With `kernel`, the breakpoints are on the kernel's memory.
    pub fn new(kernel: bool) -> Result<Self> {
        let cells = Arc::new(SharedArray::create(cell::BYTES, cell::COUNT).map_err(maps_failure)?);
        repeat_urgently(&cells, HEARTBEAT, |cells| {
            let fresh_until = monotonic_ns() + 3 * HEARTBEAT.as_nanos() as u64;
            cells.words.word(cell::HEARTBEAT).store(fresh_until, SeqCst);
        })?;
        let ring = RingBuffer::create(layout::RING_BYTES).map_err(maps_failure)?;
        let staging =
            bpf::per_cpu_buffer(layout::record::MAX_BYTES).map_err(|errno| maps_failure(errno.into()))?;
        let filter = FilterState::new().map_err(maps_failure)?;
        let maps = {
            let [ring, staging, cells] = [&ring.fd, &staging, &cells.fd].map(AsRawFd::as_raw_fd);
            Maps { ring, staging, cells, event_cells: cells, sites: filter.sites() }
        };
        Ok(Self {
            ring,
            _staging: staging,
            cells: Cells::new(cells, 1..cell::COUNT),
            filter,
            loader: ProgramLoader::new(kernel, maps),
            counters: FxHashMap::default(),
            links: FxHashMap::default(),
            losses_seen: 0,
            drain_end: None,
        })
    }

    fn open_counters(&mut self, insertion: &Insertion) -> Result<Counters> {
        let &Insertion { context, thread, id, breakpoint, memory, inherit } = insertion;
        // Reading the condition's operands once makes their pages resident, which the program needs.
        for addr in breakpoint.loads.iter().filter_map(|(addr, _)| addr.constant_address()) {
            memory.number(addr, 1);
        }
        let value_cell = |value| self.filter.cell_for(value, &self.cells, breakpoint.capture, memory);
        let value = breakpoint.value.map(value_cell).transpose()?;
        let stack_top =
            if inherit.is_some() { procfs::main_stack_top(thread.pid.leader()) } else { thread.stack_top };
        let owner = match context {
            Context::Thread(tid) => (thread.pid.0 as u64) << 32 | tid.0 as u64,
            Context::Cpu(cpu) => cpu.into(),
        };
        let fields = [
            (cell::BREAKPOINT, id.0.into()),
            (cell::THREAD, owner),
            (cell::SHARED, value.as_ref().map_or(0, |value| value.index())),
            (cell::STACK_TOP, stack_top.get()),
            (cell::ADDRESS, breakpoint.capture.addr.get()),
        ];
        let mut cells = Vec::new();
        let program = if inherit.is_some() {
            let count = procfs::possible_cpus().last().map_or(1, |&last| last as usize + 1);
            let array = SharedArray::create(cell::BYTES, count).map_err(maps_failure)?;
            let program = self.loader.for_inherited_events(breakpoint, array.fd.as_raw_fd())?;
            let per_cpu = Cells::new(array.into(), 0..count);
            for cpu in 0..count as u32 {
                cells.push((Context::Cpu(cpu), per_cpu.take(&fields)?));
            }
            program
        } else {
            cells.push((context, self.cells.take(&fields)?));
            self.loader.for_own_events(breakpoint)?
        };
        if let Some((value, shared)) = breakpoint.value.zip(value) {
            for (context, cell) in &cells {
                self.filter.join(value, shared.clone(), (*context, id), cell.clone());
            }
        }
        Ok(Counters { program, breakpoint: breakpoint.clone(), cells, reported: [0; 4], events: 0, traps: 0 })
    }

    /// Closes the counters if no event uses them any more, and returns the counts that had not been taken.
    fn close_if_unused(&mut self, key: CountersKey) -> Option<Unrecorded> {
        if self.counters.get(&key)?.events > 0 {
            return None;
        }
        let mut counters = self.counters.remove(&key)?;
        let mut untaken = counters.take();
        // The kernel skips a program while another runs on that CPU, and keeps no record of it.
        // Under a read watch that also counts the program's own reads, so it proves nothing there.
        if !counters.breakpoint.access.reads() {
            untaken.lost += counters.traps.saturating_sub(counters.sum(cell::RUNS));
        }
        if let Some(value) = counters.breakpoint.value {
            for (context, _) in &counters.cells {
                self.filter.leave(value, (*context, key.1));
            }
        }
        Some(untaken)
    }
}

impl SlotBackend for Recorder {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let &Insertion { context, id, inherit, .. } = insertion;
        let key = (if inherit.is_some() { None } else { Some(context) }, id);
        let mut counters = self.counters.remove(&key).map_or_else(|| self.open_counters(insertion), Ok)?;
        let opened = counters.open_event(insertion);
        counters.events += usize::from(opened.is_ok());
        self.counters.insert(key, counters);
        self.close_if_unused(key);
        let (event, link) = opened?;
        self.links.insert((context, id), (link, key));
        Ok(vec![event.into()])
    }

    fn remove(&mut self, context: Context, id: BreakpointId, total: u64, counts: &mut Counts) {
        let Some((_, key)) = self.links.remove(&(context, id)) else { return };
        if let Some(counters) = self.counters.get_mut(&key) {
            counters.events -= 1;
            counters.traps += total;
        }
        counts.extend(self.close_if_unused(key).map(|untaken| (id, untaken)));
    }

    fn drain(&mut self, traps: &mut Vec<Trap>, limit: usize) -> bool {
        let end = self.drain_end.take().unwrap_or_else(|| self.ring.end());
        while traps.len() < limit {
            let Some(parsed) = self.ring.take(end, layout::parse) else { return false };
            // A record that cannot be parsed has no known breakpoint, and so is counted as lost.
            let (trap, losses) = parsed.unwrap_or((Trap::default(), self.losses_seen));
            let after_loss = losses > std::mem::replace(&mut self.losses_seen, losses);
            traps.push(Trap { after_loss, ..trap });
        }
        self.drain_end = Some(end);
        true
    }

    fn take_counts(&mut self, counts: &mut Counts) {
        let untaken = self.counters.iter_mut().map(|(&(_, id), counters)| (id, counters.take()));
        counts.extend(untaken.filter(|(_, untaken)| *untaken != Unrecorded::default()));
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ring.fd.as_fd())
    }

    fn kernel_filter(&mut self) -> Option<&mut dyn KernelFilter> {
        Some(&mut self.filter)
    }
}

#[cfg(test)]
mod tests;
