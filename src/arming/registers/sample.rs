//! The backend of the `sample` method: perf's own samples, in one ring for each CPU.
//!
//! A breakpoint on a thread has one event for each CPU, which writes to that CPU's ring. A thread of tripline's
//! empties the rings into one queue, sorted by time. A sample has registers and stack but not the watched bytes, so
//! values must come from the instruction. Losses are found by comparing each event's count with the samples that have
//! arrived.

use super::backend::{Counts, Events, FreeSlots, Insertion, SlotBackend, Unrecorded};
use super::event::{attributes_of, free_slots, total_count};
use super::guard::lock;
use super::refusal::{Refusal, setup_failure};
use super::sample_format::{STACK_BYTES, ask_full, parse_full};
use crate::model::{BreakpointId, Context, Error, Result, Tid, Trap};
use crate::sys::perf::{self, PerfEvent, Ring};
use crate::sys::spawn::urgent_thread;
use crate::sys::{monotonic_ns, signals};
use crate::target::{procfs, sideband_ring_size};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use perf_event_open_sys::bindings as abi;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

const ALL_RINGS_BYTES: usize = 32 << 20;
const SMALLEST_RING: usize = 64 << 10;
/// Past this many waiting traps the rings are left to overflow, which the kernel counts.
const MAX_WAITING: usize = 3000;

/// The rings and the samples taken from them. A thread fills the queue while the event loop explains traps.
#[derive(Default)]
struct SampleQueue {
    rings: Vec<Ring>,
    ring_size: usize,
    /// When the latest pass over the rings began. A ring may still hold any sample that is later.
    collected_at: u64,
    /// For each event: its breakpoint, and how many samples it has given.
    sources: FxHashMap<u64, (BreakpointId, u64)>,
    waiting: VecDeque<Trap>,
    /// Times between which some ring may have been full.
    full_times: Vec<(u64, u64)>,
    /// True if a ring may have lost samples since the losses were last counted.
    overflowed: bool,
}

impl SampleQueue {
    /// Moves every ring's samples to the queue.
    fn collect(&mut self) {
        let before = self.waiting.len();
        self.collected_at = monotonic_ns();
        for ring in &mut self.rings {
            let (mut last, mut lost) = (None, false);
            ring.drain(|kind, misc, body| {
                lost |= kind == abi::PERF_RECORD_LOST;
                if let Some((id, mut trap)) = parse_full(kind, misc, body)
                    && let Some((breakpoint, received)) = self.sources.get_mut(&id)
                {
                    *received += 1;
                    (trap.breakpoint, trap.after_loss) = (*breakpoint, std::mem::take(&mut lost));
                    last = Some(trap.time_ns);
                    self.overflowed |= trap.after_loss;
                    self.waiting.push_back(trap);
                }
            });
            // The kernel tells of a loss only at that ring's next sample, too late for the other rings' traps.
            if ring.take_peak() + STACK_BYTES as usize + 2048 > self.ring_size {
                self.full_times.push((last.unwrap_or(0), monotonic_ns()));
                self.overflowed = true;
            }
        }
        if self.waiting.len() > before {
            self.waiting.make_contiguous().sort_by_key(|trap| trap.time_ns);
        }
    }

    /// How many of the `total` traps that the events with these `ids` have counted have never arrived.
    fn missing(&mut self, ids: &[u64], total: u64) -> u64 {
        self.collect();
        let sources = ids.iter().filter_map(|id| self.sources.get(id));
        total.saturating_sub(sources.map(|(_, received)| received).sum())
    }
}

pub struct Sampler {
    owners: Arc<Owners>,
    queue: Arc<Mutex<SampleQueue>>,
    /// For each context and breakpoint: its events, their ids, and the number of losses reported so far.
    inserted: FxHashMap<(Context, BreakpointId), (Events, Vec<u64>, u64)>,
    /// The time up to which a drain that was cut short must go on.
    horizon: Option<u64>,
}

/// Each CPU with the event that owns its ring.
type Owners = Vec<(u32, PerfEvent)>;

fn open_rings(size: usize) -> std::io::Result<(Owners, Vec<Ring>)> {
    let mut attributes = perf::dummy();
    attributes.set_watermark(1);
    attributes.__bindgen_anon_2.wakeup_watermark = (size / 8) as u32;
    let open = |cpu: u32| {
        let owner = PerfEvent::open(&attributes, 0, cpu as i32)?;
        Ring::map(&owner, size).map(|ring| ((cpu, owner), ring))
    };
    procfs::present_cpus().into_iter().map(open).collect()
}

impl Sampler {
    /// Opens the rings, as large as the limit on locked memory allows, and starts the thread that empties them.
    pub fn new() -> Result<Self> {
        let mut size =
            (ALL_RINGS_BYTES / procfs::present_cpus().len()).clamp(512 << 10, 16 << 20).next_power_of_two();
        let (owners, rings) = loop {
            match open_rings(size) {
                // The side band's rings come later, and count against the same limit.
                Ok(_) if size > SMALLEST_RING && open_rings(sideband_ring_size()).is_err() => size /= 2,
                Ok(opened) => break opened,
                Err(error) if size == SMALLEST_RING => return Err(setup_failure("perf's rings", &error)),
                Err(_) => size /= 2,
            }
        };
        let (owners, queue) = (
            Arc::new(owners),
            Arc::new(Mutex::new(SampleQueue { rings, ring_size: size, ..SampleQueue::default() })),
        );
        let (polled, shared) = (owners.clone(), Arc::downgrade(&queue));
        urgent_thread(move || {
            let mut ready: Vec<_> =
                polled.iter().map(|(_, owner)| PollFd::new(owner.as_fd(), PollFlags::POLLIN)).collect();
            while let (woken, Some(queue)) = (poll(&mut ready, 100u8), shared.upgrade()) {
                let mut queue = lock(&queue);
                if woken != Ok(0) && queue.waiting.len() < MAX_WAITING {
                    queue.collect();
                    signals::wake();
                }
            }
        })
        .map_err(|error| Error::no_task("a thread", &error))?;
        Ok(Self { owners, queue, inserted: FxHashMap::default(), horizon: None })
    }
}

impl SlotBackend for Sampler {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let &Insertion { context, id, .. } = insertion;
        let mut attributes = attributes_of(insertion);
        ask_full(&mut attributes);
        let (mut events, mut ids) = (Events::new(), Vec::new());
        let tid = context.tid().map_or(-1, |tid| tid.0);
        let runs_on = |cpu| context.tid().is_some() || context == Context::Cpu(cpu);
        for (cpu, owner) in self.owners.iter().filter(|(cpu, _)| runs_on(*cpu)) {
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
        lock(&self.queue).sources.extend(ids.iter().map(|&source| (source, (id, 0))));
        self.inserted.insert((context, id), (events.clone(), ids, 0));
        Ok(events)
    }

    fn remove(&mut self, context: Context, id: BreakpointId, total: u64, counts: &mut Counts) {
        let Some((_, sources, reported)) = self.inserted.remove(&(context, id)) else { return };
        let mut queue = lock(&self.queue);
        counts.push((id, Unrecorded::of_lost(queue.missing(&sources, total).saturating_sub(reported))));
        for source in &sources {
            queue.sources.remove(source);
        }
    }

    fn drain(&mut self, traps: &mut Vec<Trap>, limit: usize) -> bool {
        // A later sample may be in one ring while an earlier one is still being written to another.
        let horizon = self.horizon.take().unwrap_or_else(monotonic_ns);
        let mut queue = lock(&self.queue);
        while traps.len() < limit {
            let collected_at = queue.collected_at;
            let may_lack_earlier = queue.waiting.front().is_none_or(|trap| trap.time_ns >= collected_at);
            if collected_at <= horizon && may_lack_earlier {
                queue.collect();
            }
            let Some(mut trap) = queue.waiting.pop_front_if(|trap| trap.time_ns <= horizon) else {
                return false;
            };
            trap.after_loss |= queue.full_times.iter().any(|&(start, _)| start < trap.time_ns);
            queue.full_times.retain(|&(_, end)| end > trap.time_ns);
            traps.push(trap);
        }
        self.horizon = Some(horizon);
        true
    }

    /// Counts on the first and the last CPU, since a thread may have inherited only the events that were opened
    /// first.
    fn free_slots(&self, tid: Tid) -> Option<FreeSlots> {
        free_slots(tid, &[self.owners.first()?.0 as i32, self.owners.last()?.0 as i32])
    }

    fn take_counts(&mut self, counts: &mut Counts) {
        let mut queue = lock(&self.queue);
        if queue.waiting.len() >= MAX_WAITING || !std::mem::take(&mut queue.overflowed) {
            return;
        }

        for (&(_, breakpoint), (events, ids, reported)) in &mut self.inserted {
            let lost = queue.missing(ids, total_count(events)).saturating_sub(*reported);
            *reported += lost;
            counts.push((breakpoint, Unrecorded::of_lost(lost)));
        }
    }
}
