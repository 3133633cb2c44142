//! The event loop. All of ptrace happens on the thread that owns this.

use super::counts::Counts;
use super::hits::Draft;
use super::seats::SeatState;
use super::signals::Relay;
use super::space::{Space, SpaceId};
use super::traps::Traps;
use super::watches::Watch;
use super::{Options, Output};
use crate::arming::{Abilities, Arming, Context};
use crate::explain::Stacks;
use crate::model::{Error, Hit, Method, Record, Registers, Result, Trap};
use crate::sys::{monotonic_ns, signals};
use crate::target::{Guardian, Images, Kernel, Sideband, Tracer, procfs};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

const BATCH: usize = 1024;
const TICK: Duration = Duration::from_millis(50);
const FREEZE_PATIENCE: Duration = Duration::from_secs(3);
/// A thread that has just hit tends to hit again sooner than a sleep and a wake-up take.
const SPIN: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Launched(i32),
    Attached(i32),
    Kernel,
}

/// A thread that is held at a hit of a watch that stops.
pub struct Halt {
    pub hit: Hit,
    /// The registers at the access. On x86-64 they are those just after it.
    pub registers: Option<Registers>,
}

pub enum Outcome {
    Halted(Box<Halt>),
    /// The caller's condition came true.
    Reached,
    /// Ctrl-C at a prompt.
    Interrupted,
    /// There is nothing more to watch, or the user has had enough.
    Ended,
}

pub struct Engine {
    pub options: Options,
    pub out: Output,
    pub subject: Subject,
    pub method: Method,
    pub abilities: Abilities,
    pub arming: Arming,
    pub tracer: Tracer,
    pub guardian: Option<Guardian>,
    pub notices: Sideband,
    pub images: Images,
    /// The target, or for a process the source of names for kernel frames.
    pub kernel: OnceCell<Option<Rc<Kernel>>>,
    pub kernel_modules: Vec<(String, String)>,
    pub relay: Relay,

    pub watches: Vec<Watch>,
    pub spaces: FxHashMap<SpaceId, Space>,
    pub space_of: FxHashMap<i32, SpaceId>,
    pub seats: FxHashMap<Context, SeatState>,
    pub breakpoints: Traps,
    pub stacks: Stacks,
    /// Threads' names, where hits do not bring them.
    pub comms: FxHashMap<i32, [u8; 16]>,
    pub last_comm: ([u8; 16], Arc<str>),
    /// Hits whose instruction or copy may trap again.
    pub unfinished: Vec<Draft>,
    pub next_id: u64,

    /// Every thread stays held after its stop.
    pub paused: bool,
    pub halts: VecDeque<Halt>,
    /// Threads that stay held for a halt.
    pub pinned: FxHashSet<i32>,
    /// Until the first program's libraries are loaded, a watch that cannot be placed is a failure.
    pub starting: bool,
    pub ended: bool,
    pub failure: Option<Error>,
    /// The launched command, until it ends.
    pub child: Option<i32>,
    pub exit_status: Option<i32>,
    pub last_fatal_signal: FxHashMap<i32, i32>,

    pub start_ns: u64,
    pub next_tick: Instant,
    pub counts: Counts,
}

impl Engine {
    pub fn is_kernel(&self) -> bool {
        self.subject == Subject::Kernel
    }

    pub fn pid(&self) -> Option<i32> {
        match self.subject {
            Subject::Launched(pid) | Subject::Attached(pid) => Some(pid),
            Subject::Kernel => None,
        }
    }

    pub fn space_mut(&mut self, id: SpaceId) -> &mut Space {
        self.spaces.get_mut(&id).expect("a space is removed together with every reference to it")
    }

    pub fn fresh_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    pub fn add_space(&mut self, pid: i32, space: Space) -> SpaceId {
        let id = self.fresh_id() as SpaceId;
        self.spaces.insert(id, space);
        self.leave_space(pid);
        self.space_of.insert(pid, id);
        id
    }

    pub fn leave_space(&mut self, pid: i32) {
        if let Some(id) = self.space_of.remove(&pid)
            && !self.space_of.values().any(|&other| other == id)
        {
            self.flush_unfinished(|draft| draft.space == id);
            self.spaces.remove(&id);
        }
    }

    /// The spaces in which watches are placed.
    pub fn watched_spaces(&self) -> Vec<SpaceId> {
        let mut ids: Vec<SpaceId> =
            self.spaces.iter().filter(|(_, space)| !space.seats.is_empty()).map(|(&id, _)| id).collect();
        ids.sort_unstable();
        ids
    }

    pub fn flush(&mut self) {
        for warning in self.images.search.take_warnings() {
            self.warn(warning);
        }
        self.out.flush();
    }

    /// Handles one batch of recorded hits. Tells whether there were any, and whether older ones remain.
    fn drain(&mut self) -> (bool, bool) {
        let (now, mut hits) = (monotonic_ns(), Vec::<Trap>::new());
        let more = self.arming.drain(&mut hits, BATCH);
        self.notices.poll();
        let any = !hits.is_empty();
        for hit in hits {
            self.apply_notices(hit.time_ns);
            self.handle_hit(hit);
        }
        if !more {
            self.apply_notices(now);
        }
        (any, more)
    }

    /// Handles every hit that has been recorded so far.
    pub fn drain_all(&mut self) {
        // The first round may only finish a drain that began earlier.
        for _ in 0..2 {
            while self.drain().1 {
                self.wait_for_reader();
            }
        }
    }

    /// Gives a slow reader time. Tells whether it is still behind.
    fn wait_for_reader(&mut self) -> bool {
        self.out.flush_if_large();
        while self.out.is_stalled() && !self.out.is_stalled_too_long() && !self.out.is_closed() {
            std::thread::sleep(Duration::from_micros(200));
            self.out.flush();
        }
        self.out.is_stalled()
    }

    /// Hits cannot be shown now, and the target must not wait for that.
    pub fn is_congested(&self) -> bool {
        self.method != Method::Ptrace && self.out.is_stalled_too_long()
    }

    /// Handles the stops that have come, and gives the last thread that had one.
    fn handle_stops(&mut self, mut likely: Option<i32>) -> Option<i32> {
        let mut last = None;
        for _ in 0..64 {
            let Some((tid, stop)) = self.tracer.poll(likely.take()) else { break };
            self.handle_stop(tid, stop);
            last = Some(tid);
            if !self.paused && (self.ended || !self.halts.is_empty()) {
                break;
            }
        }
        last
    }

    fn tick(&mut self) {
        self.next_tick = Instant::now() + TICK;
        self.take_tallies();
        let overdue = monotonic_ns() - TICK.as_nanos() as u64 / 2;
        self.flush_unfinished(|draft| {
            draft.raw.time_ns < overdue && (draft.raw.in_kernel || !draft.raw.held)
        });
        self.check_changes();
        self.breakpoints.collect_unused();
        match self.subject {
            Subject::Kernel => self.check_kernel(),
            Subject::Attached(pid) if self.method == Method::Sample && procfs::live_thread(pid).is_none() => {
                self.end_untraced()
            }
            _ => {}
        }
        if self.options.live_totals {
            self.out.push(Record::Progress(self.summary()));
        }
        self.flush();
    }

    /// Lets the target run until `reached`, or until something needs the caller.
    pub fn run(&mut self, mut reached: impl FnMut(&Self) -> bool) -> Result<Outcome> {
        let (mut hot, mut hot_since) = (None, Instant::now());
        loop {
            let interrupted = self.check_signals();
            self.ended |= self.out.is_closed();
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            } else if let Some(halt) = self.halts.pop_front() {
                return Ok(Outcome::Halted(halt.into()));
            } else if self.ended {
                return Ok(Outcome::Ended);
            } else if interrupted {
                return Ok(Outcome::Interrupted);
            } else if reached(self) {
                return Ok(Outcome::Reached);
            }
            if self.wait_for_reader() && self.method == Method::Ptrace {
                std::thread::sleep(Duration::from_millis(2));
                continue;
            }
            let (streaming, more) = self.drain();
            let stopped = self.handle_stops(hot);
            let now = Instant::now();
            if now >= self.next_tick && !self.paused {
                self.tick();
            }
            if stopped.is_some() {
                (hot, hot_since) = (stopped, now);
                signals::mute_child_stops(true);
            } else if hot.is_some() {
                // The thread may be waiting for this very CPU.
                std::thread::yield_now();
            }
            if !more && self.halts.is_empty() && !self.ended && (hot.is_none() || now - hot_since > SPIN) {
                hot = None;
                self.flush();
                self.sleep(if streaming { 1 } else { 10 }, !streaming);
            }
        }
    }

    /// While hits stream in, waking for each would cost the target an interrupt, so they are batched.
    fn sleep(&self, milliseconds: u8, wake_on_hits: bool) {
        signals::sleep(self.arming.readiness().filter(|_| wake_on_hits), milliseconds);
    }

    /// Waits a moment with the target as it is. Tells whether the session should go on.
    pub fn idle(&mut self) -> bool {
        let ended = std::mem::take(&mut self.ended);
        self.check_signals();
        let goes_on = !self.ended && !self.out.is_closed();
        self.ended |= ended;
        self.handle_stops(None);
        self.sleep(50, false);
        goes_on
    }

    /// Handles stops until `settled`, or until it is plain that some thread cannot stop.
    pub fn settle(&mut self, mut settled: impl FnMut(&mut Self) -> bool) {
        let mut last_news = Instant::now();
        while !settled(self) && last_news.elapsed() < FREEZE_PATIENCE {
            match self.handle_stops(None) {
                Some(_) => last_news = Instant::now(),
                None => self.sleep(5, false),
            }
        }
    }

    /// Holds every thread.
    pub fn freeze(&mut self) {
        self.paused = true;
        self.tracer.interrupt_all();
        // Asking for each thread by its id is linear; asking for "any" scans them all each time.
        for (_, tid) in self.tracer.threads() {
            if !self.tracer.is_stopped(tid)
                && let Some((tid, stop)) = self.tracer.poll(Some(tid))
            {
                self.handle_stop(tid, stop);
            }
        }
        self.settle(|engine| engine.tracer.all_held());
        self.drain_all();
    }

    /// Releases every thread but those whose halt has yet to be handed out.
    pub fn thaw(&mut self) {
        self.paused = false;
        self.pinned = self.halts.iter().map(|halt| halt.hit.tid).collect();
        for (_, tid) in self.tracer.threads().into_iter().filter(|(_, tid)| !self.pinned.contains(tid)) {
            self.tracer.release(tid);
        }
    }
}
