//! The `sample` method: perf's own samples, in one ring for each CPU.

use super::event::{attributes_of, make_inherited};
use super::refusal::{Refusal, setup_failure};
use super::sample_format::{STACK_BYTES, ask_full, parse_full};
use super::{Capture, Context, Events, Tallies, ThreadInfo, Unrecorded, count};
use crate::model::{BreakpointId, Result, Trap};
use crate::plan::Breakpoint;
use crate::sys::perf::{self, PerfEvent, Ring};
use crate::sys::spawn::urgent_thread;
use crate::sys::{monotonic_ns, signals};
use crate::target::{Memory, procfs};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use perf_event_open_sys::bindings as abi;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const ALL_RINGS_BYTES: usize = 32 << 20;
const SMALLEST_RING: usize = 64 << 10;
/// Past this many waiting hits the rings are left to overflow, which the kernel counts.
const MAX_WAITING: usize = 3000;

/// Shared with a thread that empties the rings while the event loop explains hits.
#[derive(Default)]
struct Reader {
    rings: Vec<Ring>,
    ring_size: usize,
    /// For each event: its trap, and how many samples it has given.
    sources: FxHashMap<u64, (BreakpointId, u64)>,
    waiting: VecDeque<Trap>,
    /// Times between which some ring may have been full.
    gaps: Vec<(u64, u64)>,
    overflowed: bool,
}

impl Reader {
    fn collect(&mut self) {
        let before = self.waiting.len();
        for ring in &mut self.rings {
            let (mut bytes, mut last, mut lost) = (0, None, false);
            ring.drain(|kind, misc, body| {
                bytes += body.len() + 8;
                lost |= kind == abi::PERF_RECORD_LOST;
                if let Some((id, mut hit)) = parse_full(kind, misc, body)
                    && let Some((breakpoint, received)) = self.sources.get_mut(&id)
                {
                    *received += 1;
                    (hit.breakpoint, hit.after_loss, last) =
                        (*breakpoint, std::mem::take(&mut lost), Some(hit.time_ns));
                    self.overflowed |= hit.after_loss;
                    self.waiting.push_back(hit);
                }
            });
            // The kernel tells of a loss only at that ring's next sample, too late for the other rings' hits.
            if bytes + STACK_BYTES as usize + 2048 > self.ring_size {
                self.gaps.push((last.unwrap_or(0), monotonic_ns()));
                self.overflowed = true;
            }
        }
        if self.waiting.len() > before {
            self.waiting.make_contiguous().sort_by_key(|hit| hit.time_ns);
        }
    }
}

pub struct Sampler {
    inherit: Option<bool>,
    owners: Arc<Owners>,
    reader: Arc<Mutex<Reader>>,
    /// The events of each seat and trap, their ids, and the losses already told.
    armed: FxHashMap<(Context, BreakpointId), (Events, Vec<u64>, u64)>,
}

/// Each CPU with the event that owns its ring.
type Owners = Vec<(u32, PerfEvent)>;

fn open_rings(size: usize) -> std::io::Result<(Owners, Vec<Ring>)> {
    let mut attributes = perf::attributes(abi::PERF_TYPE_SOFTWARE);
    attributes.config = abi::PERF_COUNT_SW_DUMMY.into();
    attributes.set_exclude_kernel(1);
    attributes.set_watermark(1);
    attributes.__bindgen_anon_2.wakeup_watermark = (size / 8) as u32;
    let open = |cpu: u32| {
        let owner = PerfEvent::open(&attributes, 0, cpu as i32)?;
        Ring::map(&owner, size).map(|ring| ((cpu, owner), ring))
    };
    procfs::online_cpus().into_iter().map(open).collect()
}

impl Sampler {
    pub fn new(inherit: Option<bool>) -> Result<Self> {
        let mut size =
            (ALL_RINGS_BYTES / procfs::online_cpus().len()).clamp(512 << 10, 16 << 20).next_power_of_two();
        let (owners, rings) = loop {
            match open_rings(size) {
                Ok(opened) => break opened,
                Err(error) if size == SMALLEST_RING => return Err(setup_failure("perf's rings", &error)),
                Err(_) => size /= 2,
            }
        };
        let (owners, reader) =
            (Arc::new(owners), Arc::new(Mutex::new(Reader { rings, ring_size: size, ..Reader::default() })));
        let (polled, shared) = (owners.clone(), Arc::downgrade(&reader));
        urgent_thread(move || {
            let mut ready: Vec<_> =
                polled.iter().map(|(_, owner)| PollFd::new(owner.as_fd(), PollFlags::POLLIN)).collect();
            while let (woken, Some(reader)) = (poll(&mut ready, 100u8), shared.upgrade()) {
                let mut reader = reader.lock().unwrap_or_else(PoisonError::into_inner);
                if woken != Ok(0) && reader.waiting.len() < MAX_WAITING {
                    reader.collect();
                    signals::wake();
                }
            }
        });
        Ok(Self { inherit, owners, reader, armed: FxHashMap::default() })
    }

    fn reader(&self) -> MutexGuard<'_, Reader> {
        self.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Traps that were counted, by `total`, and never arrived.
    fn missing(&self, ids: &[u64], total: u64) -> u64 {
        let mut reader = self.reader();
        reader.collect();
        total.saturating_sub(
            ids.iter().filter_map(|id| reader.sources.get(id)).map(|(_, received)| received).sum(),
        )
    }
}

impl Capture for Sampler {
    fn open(
        &mut self,
        context: Context,
        _: ThreadInfo,
        breakpoint: &Rc<Breakpoint>,
        _: &Memory,
    ) -> Result<Events, Refusal> {
        let mut attributes = attributes_of(breakpoint);
        ask_full(&mut attributes);
        if let Some(follow_forks) = self.inherit {
            make_inherited(&mut attributes, follow_forks);
        }
        let (mut events, mut ids) = (Events::new(), Vec::new());
        for (cpu, owner) in self
            .owners
            .iter()
            .filter(|(cpu, _)| matches!(context, Context::Thread(_)) || context == Context::Cpu(*cpu))
        {
            let tid = context.tid().unwrap_or(-1);
            let event = match PerfEvent::open(&attributes, tid, *cpu as i32) {
                // Lockdown, which may not have been visible, withholds the kernel's registers.
                Err(Errno::EPERM) if attributes.sample_regs_intr != 0 => {
                    attributes.sample_type &= !u64::from(abi::PERF_SAMPLE_REGS_INTR);
                    attributes.sample_regs_intr = 0;
                    PerfEvent::open(&attributes, tid, *cpu as i32)
                }
                other => other,
            }?;
            event.redirect_to(owner)?;
            ids.push(event.id()?);
            events.push(event.into());
        }
        self.reader().sources.extend(ids.iter().map(|&id| (id, (breakpoint.id, 0))));
        self.armed.insert((context, breakpoint.id), (events.clone(), ids, 0));
        Ok(events)
    }

    fn close(&mut self, context: Context, breakpoint: &Breakpoint, count: u64, tallies: &mut Tallies) {
        let Some((_, ids, told)) = self.armed.remove(&(context, breakpoint.id)) else { return };
        tallies.push((breakpoint.id, Unrecorded::of_lost(self.missing(&ids, count).saturating_sub(told))));
        for id in &ids {
            self.reader().sources.remove(id);
        }
    }

    fn drain(&mut self, hits: &mut Vec<Trap>, limit: usize) -> bool {
        // A later sample may be in one ring while an earlier one is still being written to another.
        let (horizon, mut reader) = (monotonic_ns(), self.reader());
        if reader.waiting.len() < limit {
            reader.collect();
        }
        while hits.len() < limit {
            let Some(mut hit) = reader.waiting.pop_front_if(|hit| hit.time_ns <= horizon) else {
                return false;
            };
            hit.after_loss |= reader.gaps.iter().any(|&(start, _)| start < hit.time_ns);
            reader.gaps.retain(|&(_, end)| end > hit.time_ns);
            hits.push(hit);
        }
        true
    }

    fn tally(&mut self, tallies: &mut Tallies) {
        let overflowed = self.reader().overflowed && self.reader().waiting.len() < MAX_WAITING;
        if !overflowed {
            return;
        }
        self.reader().overflowed = false;
        let mut armed = std::mem::take(&mut self.armed);
        for (&(_, breakpoint), (events, ids, told)) in &mut armed {
            let lost = self.missing(ids, count(events)).saturating_sub(*told);
            *told += lost;
            tallies.push((breakpoint, Unrecorded::of_lost(lost)));
        }
        self.armed = armed;
    }
}
