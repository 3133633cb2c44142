//! The `bpf` method: a generated program filters each hit and copies what tripline needs to one ring.

mod assembler;
mod condition;
mod layout;
mod memory;
mod program;
mod support;

pub use memory::kernel_memory;
pub use support::probe;

use super::event::{attributes_of, open_on};
use super::refusal::{Refusal, setup_failure};
use super::{Capture, Context, Events, Tallies, ThreadInfo, Unrecorded};
use crate::arch::{self, Operand};
use crate::model::{Access, BreakpointId, Error, Result, Trap};
use crate::plan::{Breakpoint, Response, SiteFacts};
use crate::sys::bpf::{self, ProgramKind, RingBuffer, SharedArray};
use crate::sys::monotonic_ns;
use crate::sys::spawn::urgent_thread;
use crate::target::Memory;
use layout::{cell, site};
use program::{Maps, Shape};
use rustc_hash::FxHashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use support::refusal;

const HEARTBEAT: Duration = Duration::from_millis(10);
const MAX_PROGRAMS: usize = 64;

struct Armed {
    _link: OwnedFd,
    cell: usize,
    /// What was already told of this cell's counters.
    told: Unrecorded,
}

/// The cell that all of a trap's events share.
struct Shared {
    cell: usize,
    users: usize,
    /// The latest values of the threads that ended last.
    departed: Vec<u64>,
}

pub struct Recorder {
    kernel: bool,
    ring: RingBuffer,
    staging: OwnedFd,
    cells: Arc<SharedArray>,
    sites: SharedArray,
    free_cells: Vec<usize>,
    learned: Vec<usize>,
    programs: FxHashMap<Shape, OwnedFd>,
    armed: FxHashMap<(Context, BreakpointId), Armed>,
    shared: FxHashMap<BreakpointId, Shared>,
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
            cells,
            sites: SharedArray::create(site::BYTES, site::COUNT).map_err(failed)?,
            free_cells: (1..cell::COUNT).rev().collect(),
            learned: Vec::new(),
            programs: FxHashMap::default(),
            armed: FxHashMap::default(),
            shared: FxHashMap::default(),
            losses_seen: 0,
            drain_end: None,
        })
    }

    fn field(&self, cell: usize, field: usize) -> &AtomicU64 {
        self.cells.words.word(cell * cell::BYTES / 8 + field)
    }

    fn new_cell(&mut self, fields: &[(usize, u64)]) -> Result<usize> {
        let full =
            || Error::new("there are too many threads for --method bpf").with_hint("use --method sample");
        let cell = self.free_cells.pop().ok_or_else(full)?;
        for field in 0..cell::BYTES / 8 {
            self.field(cell, field).store(0, SeqCst);
        }
        for &(field, value) in fields {
            self.field(cell, field).store(value, SeqCst);
        }
        Ok(cell)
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
            let [ring, staging, cells, sites] =
                [&self.ring.fd, &self.staging, &self.cells.fd, &self.sites.fd].map(AsRawFd::as_raw_fd);
            let load = |shape: &Shape| {
                bpf::load_program(
                    ProgramKind::PerfEvent,
                    &program::emit(shape, Maps { ring, staging, cells, sites }),
                )
            };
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

    /// What a cell has counted since it was last asked.
    fn news(&self, armed: &mut Armed) -> Unrecorded {
        let [lost, filtered] =
            [cell::LOST, cell::FILTERED].map(|field| self.field(armed.cell, field).load(SeqCst));
        let told = std::mem::replace(&mut armed.told, Unrecorded { lost, filtered, counted: 0 });
        Unrecorded { lost: lost - told.lost, filtered: filtered - told.filtered, counted: 0 }
    }

    fn latest(&self, armed: &Armed) -> Option<u64> {
        (self.field(armed.cell, cell::RUNS).load(SeqCst) > 0)
            .then(|| self.field(armed.cell, cell::LATEST).load(SeqCst))
    }
}

impl Capture for Recorder {
    fn open(
        &mut self,
        context: Context,
        thread_info: ThreadInfo,
        breakpoint: &Rc<Breakpoint>,
        memory: &Memory,
    ) -> Result<Events, Refusal> {
        let event = open_on(context, &attributes_of(breakpoint))?;
        if !self.shared.contains_key(&breakpoint.id) {
            // Reading them once makes their pages resident, which the program needs.
            for addr in breakpoint.loads.iter().filter_map(|(addr, _)| addr.constant()) {
                memory.number(addr, 1);
            }
            let value = breakpoint
                .filter
                .as_ref()
                .and_then(|_| memory.number(breakpoint.capture.addr, breakpoint.capture.len as u8));
            let fields = [
                (cell::ADDRESS, breakpoint.capture.addr),
                (cell::VALUE, value.unwrap_or(0) as u64),
                (cell::VALUE_KNOWN, value.is_some().into()),
            ];
            let cell = self.new_cell(&fields)?;
            self.shared.insert(breakpoint.id, Shared { cell, users: 0, departed: Vec::new() });
        }
        let thread =
            if let Context::Thread(tid) = context { (thread_info.pid as u64) << 32 | tid as u64 } else { 0 };
        let shared = self.shared[&breakpoint.id].cell as u64;
        let cell = self.new_cell(&[
            (cell::BREAKPOINT, breakpoint.id.0.into()),
            (cell::THREAD, thread),
            (cell::SHARED, shared),
            (cell::STACK_TOP, thread_info.stack_top),
        ])?;
        let link = bpf::attach(self.program(breakpoint)?, event.as_fd(), cell as u64)?;
        self.shared.entry(breakpoint.id).and_modify(|shared| shared.users += 1);
        self.armed.insert((context, breakpoint.id), Armed { _link: link, cell, told: Unrecorded::default() });
        Ok(vec![event.into()])
    }

    fn close(&mut self, context: Context, breakpoint: &Breakpoint, count: u64, tallies: &mut Tallies) {
        let Some(mut armed) = self.armed.remove(&(context, breakpoint.id)) else { return };
        let mut news = self.news(&mut armed);
        // The kernel skips a program while another runs on that CPU, and keeps no record of it.
        // Under a read watch that also counts the program's own reads, so it proves nothing there.
        if !breakpoint.access.reads() {
            news.lost += count.saturating_sub(self.field(armed.cell, cell::RUNS).load(SeqCst));
        }
        tallies.push((breakpoint.id, news));
        self.free_cells.push(armed.cell);
        let latest = self.latest(&armed);
        let Some(shared) = self.shared.get_mut(&breakpoint.id) else { return };
        shared.users -= 1;
        shared.departed.extend(latest);
        shared.departed.drain(..shared.departed.len().saturating_sub(256));
        if shared.users == 0 {
            self.free_cells.extend(self.shared.remove(&breakpoint.id).map(|shared| shared.cell));
        }
    }

    fn drain(&mut self, hits: &mut Vec<Trap>, limit: usize) -> bool {
        let end = self.drain_end.take().unwrap_or_else(|| self.ring.end());
        while hits.len() < limit {
            let Some(parsed) = self.ring.take(end, layout::parse) else { return false };
            hits.extend(parsed.map(|(hit, losses)| Trap {
                after_loss: losses > std::mem::replace(&mut self.losses_seen, losses),
                ..hit
            }));
        }
        self.drain_end = Some(end);
        true
    }

    fn tally(&mut self, tallies: &mut Tallies) {
        let mut all = std::mem::take(&mut self.armed);
        let news = all.iter_mut().map(|(&(_, breakpoint), armed)| (breakpoint, self.news(armed)));
        tallies.extend(news.filter(|(_, news)| *news != Unrecorded::default()));
        self.armed = all;
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ring.fd.as_fd())
    }

    fn learn(&mut self, breakpoint: &Breakpoint, pc: u64, facts: SiteFacts) {
        let index = site::index(pc, breakpoint.id);
        let field = |field| self.sites.words.word(index * site::BYTES / 8 + field);
        if (field(site::PC).load(SeqCst), field(site::BREAKPOINT).load(SeqCst))
            == (pc, breakpoint.id.0.into())
        {
            return;
        }
        let word =
            |register: Option<u8>| register.map_or(arch::KERNEL_WORDS, |r| arch::kernel_word(Some(r))) as u8;
        let mut bytes = [0; 8];
        (bytes[site::VERDICT], bytes[site::WRITES]) = (facts.verdict as u8, facts.writes.into());
        let (mut displacement, mut immediate) = (0, 0);
        if let Some((address, width, data)) = facts.operand {
            let (source, shift) = match data {
                Operand::Register { number, shift } => (Some(number), shift),
                _ => (None, 0),
            };
            immediate = if let Operand::Immediate(value) = data { value } else { 0 };
            (bytes[site::BASE], bytes[site::INDEX], bytes[site::SCALE]) =
                (word(address.base), word(address.index), address.shift);
            (bytes[site::SOURCE], bytes[site::SOURCE_SHIFT]) = (word(source), shift);
            (bytes[site::POSITIONS], displacement) =
                ((width - breakpoint.capture.len + 1) as u8, address.displacement);
        }
        // A program checks the address before and after it reads the rest.
        if field(site::PC).swap(0, SeqCst) == 0 {
            self.learned.push(index);
        }
        let fields = [
            (site::BREAKPOINT, breakpoint.id.0.into()),
            (site::SMALL, u64::from_le_bytes(bytes)),
            (site::DISPLACEMENT, displacement),
            (site::IMMEDIATE, immediate),
            (site::PC, pc),
        ];
        for (index, value) in fields {
            field(index).store(value, SeqCst);
        }
    }

    fn forget_sites(&mut self) {
        for index in self.learned.drain(..) {
            self.sites.words.word(index * site::BYTES / 8 + site::PC).store(0, SeqCst);
        }
    }

    fn restate_value(&self, breakpoint: BreakpointId, value: u64) {
        let Some(shared) = self.shared.get(&breakpoint) else { return };
        self.field(shared.cell, cell::VALUE).store(value, SeqCst);
        let cells = self.armed.iter().filter(|((_, id), _)| *id == breakpoint);
        for (_, armed) in cells {
            self.field(armed.cell, cell::LATEST).store(value, SeqCst);
        }
    }

    fn latest_values(&self, breakpoint: BreakpointId) -> Vec<u64> {
        let living = self
            .armed
            .iter()
            .filter(|((_, id), _)| *id == breakpoint)
            .filter_map(|(_, armed)| self.latest(armed));
        living
            .chain(
                self.shared.get(&breakpoint).into_iter().flat_map(|shared| shared.departed.iter().copied()),
            )
            .collect()
    }
}
