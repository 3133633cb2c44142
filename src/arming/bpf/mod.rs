//! The `bpf` method: a generated program filters each trap and copies what tripline needs to one ring.

mod assembler;
mod cells;
mod condition;
mod filter;
mod heirs;
mod layout;
mod memory;
mod program;
mod programs;
mod support;
mod uprobes;

pub use heirs::can_name_threads_of;
pub use memory::kernel_memory;
pub use support::probe;
pub use uprobes::Uprobes;

use super::backend::{Backend, Counts, Events, Insertion, KernelFilter, Unrecorded};
use super::event::{attributes_of, open_on};
use super::refusal::{Refusal, setup_failure};
use crate::model::{BreakpointId, Context, Result, Trap};
use crate::plan::Breakpoint;
use crate::sys::bpf::{self, RingBuffer, SharedArray};
use crate::sys::monotonic_ns;
use crate::sys::perf::PerfEvent;
use crate::sys::spawn::urgent_thread;
use crate::target::procfs;
use cells::{Cell, Cells};
use filter::FilterState;
use layout::cell;
use program::Maps;
use programs::Programs;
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
    cells: Vec<(Context, Rc<Cell>)>,
    /// What was already told of the cells' counts.
    told: [u64; 4],
    /// How many events it is attached to, and the traps of those that have been removed.
    events: usize,
    traps: u64,
}

impl Counters {
    fn sum(&self, field: usize) -> u64 {
        self.cells.iter().map(|(_, cell)| cell.get(field)).sum()
    }

    /// An event with the program attached, and their link. A thread that inherits the event before
    /// that would trap without running the program, so then it is made anew.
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

    /// What has been counted since the last call.
    fn take(&mut self) -> Unrecorded {
        let now =
            [cell::LOST, cell::FILTERED, cell::OTHER_ACCESS, cell::NEIGHBOUR].map(|field| self.sum(field));
        let told = std::mem::replace(&mut self.told, now);
        let [lost, filtered, other_access, neighbour] = std::array::from_fn(|index| now[index] - told[index]);
        Unrecorded { lost, filtered, other_access, neighbour, counted: 0 }
    }
}

/// A breakpoint in one context, or with `None` in all that inherit it.
type Key = (Option<Context>, BreakpointId);

pub struct Recorder {
    ring: RingBuffer,
    _staging: OwnedFd,
    cells: Rc<Cells>,
    filter: FilterState,
    programs: Programs,
    counters: FxHashMap<Key, Counters>,
    links: FxHashMap<(Context, BreakpointId), (OwnedFd, Key)>,
    losses_seen: u64,
    /// Where a drain that was cut short must go on to.
    drain_end: Option<u64>,
}

impl Recorder {
    pub fn new(kernel: bool) -> Result<Self> {
        let failed = |error| setup_failure("BPF maps", &error);
        let cells = Arc::new(SharedArray::create(cell::BYTES, cell::COUNT).map_err(failed)?);
        // Writers are held back when the ring fills, but only while tripline is seen to be running.
        let beating = Arc::downgrade(&cells);
        urgent_thread(move || {
            while let Some(cells) = beating.upgrade() {
                cells
                    .words
                    .word(cell::HEARTBEAT)
                    .store(monotonic_ns() + 3 * HEARTBEAT.as_nanos() as u64, SeqCst);
                drop(cells);
                std::thread::sleep(HEARTBEAT);
            }
        })
        .map_err(|error| crate::model::Error::no_task("a thread", &error))?;
        let ring = RingBuffer::create(layout::RING_BYTES).map_err(failed)?;
        let staging = bpf::per_cpu_buffer(layout::record::MAX_BYTES).map_err(|errno| failed(errno.into()))?;
        let filter = FilterState::new().map_err(failed)?;
        let [ring_fd, staging_fd, cells_fd] = [&ring.fd, &staging, &cells.fd].map(AsRawFd::as_raw_fd);
        let maps = Maps {
            ring: ring_fd,
            staging: staging_fd,
            cells: cells_fd,
            event_cells: cells_fd,
            sites: filter.sites(),
        };
        Ok(Self {
            ring,
            _staging: staging,
            cells: Cells::new(cells, 1..cell::COUNT),
            filter,
            programs: Programs::new(kernel, maps),
            counters: FxHashMap::default(),
            links: FxHashMap::default(),
            losses_seen: 0,
            drain_end: None,
        })
    }

    fn open_counters(&mut self, insertion: &Insertion) -> Result<Counters> {
        let &Insertion { context, thread, id, breakpoint, memory, inherit } = insertion;
        // Reading them once makes their pages resident, which the program needs.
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
        let (cells, program) = if inherit.is_some() {
            let count = procfs::possible_cpus().last().map_or(1, |&last| last as usize + 1);
            let array =
                SharedArray::create(cell::BYTES, count).map_err(|error| setup_failure("BPF maps", &error))?;
            let (program, own) = (
                self.programs.for_inherited_events(breakpoint, array.fd.as_raw_fd())?,
                Cells::new(array.into(), 0..count),
            );
            (
                (0..count as u32)
                    .map(|cpu| Ok((Context::Cpu(cpu), own.take(&fields)?.into())))
                    .collect::<Result<_>>()?,
                program,
            )
        } else {
            (vec![(context, Rc::new(self.cells.take(&fields)?))], self.programs.for_own_events(breakpoint)?)
        };
        if let Some((value, shared)) = breakpoint.value.zip(value) {
            for (context, cell) in &cells {
                self.filter.join(value, shared.clone(), (*context, id), cell.clone());
            }
        }
        Ok(Counters { program, breakpoint: breakpoint.clone(), cells, told: [0; 4], events: 0, traps: 0 })
    }

    /// Gives what was left to tell, if no event uses the counters any more.
    fn close_if_unused(&mut self, key: Key) -> Option<Unrecorded> {
        self.counters.get(&key).filter(|counters| counters.events == 0)?;
        let mut counters = self.counters.remove(&key)?;
        let mut news = counters.take();
        // The kernel skips a program while another runs on that CPU, and keeps no record of it.
        // Under a read watch that also counts the program's own reads, so it proves nothing there.
        if !counters.breakpoint.access.reads() {
            news.lost += counters.traps.saturating_sub(counters.sum(cell::RUNS));
        }
        for (value, (context, _)) in counters.breakpoint.value.iter().cycle().zip(&counters.cells) {
            self.filter.leave(*value, (*context, key.1));
        }
        Some(news)
    }
}

impl Backend for Recorder {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let &Insertion { context, id, inherit, .. } = insertion;
        let key = (inherit.is_none().then_some(context), id);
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
        counts.extend(self.close_if_unused(key).map(|news| (id, news)));
    }

    fn drain(&mut self, traps: &mut Vec<Trap>, limit: usize) -> bool {
        let end = self.drain_end.take().unwrap_or_else(|| self.ring.end());
        while traps.len() < limit {
            let Some(parsed) = self.ring.take(end, layout::parse) else { return false };
            // One that cannot be read has no known breakpoint, and so is counted as lost.
            let (trap, losses) = parsed.unwrap_or((Trap::default(), self.losses_seen));
            traps
                .push(Trap { after_loss: losses > std::mem::replace(&mut self.losses_seen, losses), ..trap });
        }
        self.drain_end = Some(end);
        true
    }

    fn take_counts(&mut self, counts: &mut Counts) {
        let news = self.counters.iter_mut().map(|(&(_, id), counters)| (id, counters.take()));
        counts.extend(news.filter(|(_, news)| *news != Unrecorded::default()));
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
