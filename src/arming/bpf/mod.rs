//! The `bpf` method: a generated program filters each trap and copies what tripline needs to one ring.

mod assembler;
mod cells;
mod condition;
mod filter;
mod layout;
mod memory;
mod program;
mod support;

pub use memory::kernel_memory;
pub use support::probe;

use super::backend::{Backend, Counts, Events, Insertion, KernelFilter, Unrecorded};
use super::event::{attributes_of, open_on};
use super::refusal::{Refusal, setup_failure};
use crate::model::{Access, BreakpointId, Context, Result, Trap};
use crate::plan::{Breakpoint, Response};
use crate::sys::bpf::{self, ProgramKind, RingBuffer, SharedArray};
use crate::sys::monotonic_ns;
use crate::sys::spawn::urgent_thread;
use cells::{Cell, Cells};
use filter::FilterState;
use layout::cell;
use program::{Maps, Shape};
use rustc_hash::FxHashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use support::refusal;

const HEARTBEAT: Duration = Duration::from_millis(10);
const MAX_PROGRAMS: usize = 64;

/// A program that is attached to one event.
struct Attachment {
    _link: OwnedFd,
    breakpoint: Rc<Breakpoint>,
    cell: Rc<Cell>,
    /// What was already told of the cell's counters.
    told: [u64; 4],
}

impl Attachment {
    /// What the cell has counted since it was last asked.
    fn take_counts(&mut self) -> Unrecorded {
        let now = [cell::LOST, cell::FILTERED, cell::OTHER_ACCESS, cell::NEIGHBOUR]
            .map(|field| self.cell.get(field));
        let told = std::mem::replace(&mut self.told, now);
        let [lost, filtered, other_access, neighbour] = std::array::from_fn(|index| now[index] - told[index]);
        Unrecorded { lost, filtered, other_access, neighbour, counted: 0 }
    }
}

pub struct Recorder {
    kernel: bool,
    ring: RingBuffer,
    staging: OwnedFd,
    cells: Rc<Cells>,
    filter: FilterState,
    programs: FxHashMap<Shape, OwnedFd>,
    attachments: FxHashMap<(Context, BreakpointId), Attachment>,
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
        });
        Ok(Self {
            kernel,
            ring: RingBuffer::create(layout::RING_BYTES).map_err(failed)?,
            staging: bpf::per_cpu_buffer(layout::record::MAX_BYTES).map_err(|errno| failed(errno.into()))?,
            cells: Cells::new(cells, cell::COUNT),
            filter: FilterState::new().map_err(failed)?,
            programs: FxHashMap::default(),
            attachments: FxHashMap::default(),
            losses_seen: 0,
            drain_end: None,
        })
    }

    fn program(&mut self, breakpoint: &Breakpoint) -> Result<BorrowedFd<'_>> {
        let wanted = Shape {
            kernel: self.kernel,
            capture_len: if breakpoint.access == Access::Execute { 0 } else { breakpoint.capture.len },
            traps_reads: breakpoint.access.reads(),
            in_system_calls: breakpoint.modes.kernel,
            holds: breakpoint.response == Response::RecordAndHold,
            filter: breakpoint.filter.clone(),
            loads: breakpoint.loads.clone(),
            reads_kernel: true,
            finds_user_registers: true,
        };
        if !self.programs.contains_key(&wanted) {
            let [ring, staging, cells] =
                [&self.ring.fd, &self.staging, &self.cells.array().fd].map(AsRawFd::as_raw_fd);
            let maps = Maps { ring, staging, cells, sites: self.filter.sites() };
            let load = |shape: &Shape| bpf::load_program(ProgramKind::PerfEvent, &program::emit(shape, maps));
            // Lockdown takes away kernel reads, and a kernel without BTF cannot find user registers.
            let lesser = [(false, true), (true, false), (false, false)];
            let mut fallbacks = lesser.into_iter().map(|(reads_kernel, finds_user_registers)| {
                load(&Shape { reads_kernel, finds_user_registers, ..wanted.clone() })
            });
            let program =
                load(&wanted).or_else(|failure| fallbacks.find(Result::is_ok).unwrap_or(Err(failure)));
            if self.programs.len() >= MAX_PROGRAMS {
                self.programs.clear();
            }
            self.programs.insert(wanted.clone(), program.map_err(|(errno, log)| refusal(errno, &log))?);
        }
        Ok(self.programs[&wanted].as_fd())
    }
}

impl Backend for Recorder {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let &Insertion { context, thread, id, breakpoint, memory } = insertion;
        let event = open_on(context, &attributes_of(breakpoint))?;
        // Reading them once makes their pages resident, which the program needs.
        for addr in breakpoint.loads.iter().filter_map(|(addr, _)| addr.constant_address()) {
            memory.number(addr, 1);
        }
        let value_cell = |value| self.filter.cell_for(value, &self.cells, breakpoint.capture, memory);
        let value = breakpoint.value.map(value_cell).transpose()?;
        let cell = Rc::new(self.cells.take(&[
            (cell::BREAKPOINT, id.0.into()),
            (cell::THREAD, context.tid().map_or(0, |tid| (thread.pid.0 as u64) << 32 | tid.0 as u64)),
            (cell::SHARED, value.as_ref().map_or(0, |value| value.index())),
            (cell::STACK_TOP, thread.stack_top.get()),
            (cell::ADDRESS, breakpoint.capture.addr.get()),
        ])?);
        let link = bpf::attach(self.program(breakpoint)?, event.as_fd(), cell.index())?;
        if let Some((value, shared)) = breakpoint.value.zip(value) {
            self.filter.join(value, shared, (context, id), cell.clone());
        }
        let attachment = Attachment { _link: link, breakpoint: breakpoint.clone(), cell, told: [0; 4] };
        self.attachments.insert((context, id), attachment);
        Ok(vec![event.into()])
    }

    fn remove(&mut self, context: Context, id: BreakpointId, total: u64, counts: &mut Counts) {
        let Some(mut attachment) = self.attachments.remove(&(context, id)) else { return };
        let mut news = attachment.take_counts();
        // The kernel skips a program while another runs on that CPU, and keeps no record of it.
        // Under a read watch that also counts the program's own reads, so it proves nothing there.
        if !attachment.breakpoint.access.reads() {
            news.lost += total.saturating_sub(attachment.cell.get(cell::RUNS));
        }
        counts.push((id, news));
        if let Some(value) = attachment.breakpoint.value {
            self.filter.leave(value, (context, id));
        }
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
        let news = self.attachments.iter_mut().map(|(&(_, id), attachment)| (id, attachment.take_counts()));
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
mod tests {
    use super::*;
    use crate::model::{Addr, AddrRange, Modes, SpaceId, Term, Tid, ValueId, WatchId};
    use crate::plan::Filter;
    use crate::target::{Memory, ThreadInfo};

    #[test]
    fn a_program_that_the_kernel_refuses_leaks_no_cell() {
        let Ok(mut recorder) = Recorder::new(false) else {
            return crate::testing::skip("BPF maps need CAP_BPF");
        };
        let slot = AddrRange { addr: Addr::new(0x1_0000), len: 8 };
        let breakpoint = Rc::new(Breakpoint {
            slot,
            access: Access::Write,
            modes: Modes::USER,
            response: Response::Record,
            // More than a record can hold, so the verifier refuses the program.
            capture: AddrRange { len: 31_900, ..slot },
            filter: Some(Filter { condition: Some(Term::Const(1)), changed_only: false, own_bits: None }),
            value: Some(ValueId::of(WatchId(1), SpaceId(1), slot.addr, None)),
            loads: Vec::new(),
        });
        let (context, thread, free) = (Context::Thread(Tid(0)), ThreadInfo::default(), recorder.cells.free());
        let insertion = Insertion {
            context,
            thread,
            id: BreakpointId(1),
            breakpoint: &breakpoint,
            memory: &Memory::default(),
        };
        assert!(
            matches!(recorder.insert(&insertion), Err(Refusal::Explained(error)) if error.message().contains("BPF"))
        );
        assert_eq!(recorder.cells.free(), free);
    }
}
