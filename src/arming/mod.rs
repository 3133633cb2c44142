//! Puts traps into debug registers, by one of three methods, and hands back raw hits.

mod bpf;
mod counter;
mod event;
mod guard;
mod hold;
mod probe;
mod refusal;
mod sample;
mod sample_format;

pub use bpf::kernel_memory;
pub use probe::{Abilities, choose_method};

use crate::model::{BreakpointId, Bytes, Method, Result, Trap};
use crate::plan::{Breakpoint, Response, SiteFacts};
use crate::sys::perf::PerfEvent;
use crate::target::{Memory, Stop, Tracer};
use refusal::Refusal;
use rustc_hash::FxHashMap;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;

/// Whose debug registers: a thread's, or for the kernel a CPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Context {
    Thread(i32),
    Cpu(u32),
}

impl Context {
    pub fn tid(self) -> Option<i32> {
        if let Self::Thread(tid) = self { Some(tid) } else { None }
    }
}

/// What a method needs to know of a seat's thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadInfo {
    pub pid: i32,
    /// No frame lies above this address.
    pub stack_top: u64,
}

/// Traps that fired and gave no raw hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unrecorded {
    pub lost: u64,
    pub filtered: u64,
    pub counted: u64,
}

impl Unrecorded {
    fn of_lost(lost: u64) -> Self {
        Self { lost, ..Self::default() }
    }
}

type Events = Vec<Arc<PerfEvent>>;
type Tallies = Vec<(BreakpointId, Unrecorded)>;

/// One way to capture hits.
trait Capture {
    /// The events are returned disabled.
    fn open(
        &mut self,
        context: Context,
        thread_info: ThreadInfo,
        breakpoint: &Rc<Breakpoint>,
        memory: &Memory,
    ) -> Result<Events, Refusal>;
    /// `count` is the events' final count, to be squared with what was delivered.
    fn close(&mut self, context: Context, breakpoint: &Breakpoint, count: u64, tallies: &mut Tallies);
    /// Moves up to `limit` hits that came before the call into `hits`, and tells whether more wait.
    fn drain(&mut self, _hits: &mut Vec<Trap>, _limit: usize) -> bool {
        false
    }
    fn tally(&mut self, _tallies: &mut Tallies) {}
    /// Readable when hits wait.
    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn learn(&mut self, _trap: &Breakpoint, _pc: u64, _facts: SiteFacts) {}
    fn forget_sites(&mut self) {}
    /// Each thread's latest value, where a filter keeps hits from tripline.
    fn latest_values(&self, _trap: BreakpointId) -> Vec<u64> {
        Vec::new()
    }
    fn restate_value(&self, _trap: BreakpointId, _value: u64) {}
}

pub struct Settings {
    pub method: Method,
    pub abilities: Abilities,
    pub kernel: bool,
    pub follow_forks: bool,
    pub count_only: bool,
    /// Hits a second past which a kernel trap is switched off; 0 for no limit.
    pub max_rate: u64,
}

pub struct Arming {
    /// For the traps that let their thread run.
    stream: Option<Box<dyn Capture>>,
    holder: hold::Holder,
    guard: Option<guard::RateGuard>,
    seats: FxHashMap<Context, Vec<(Rc<Breakpoint>, Events)>>,
    tallies: Tallies,
}

fn count(events: &Events) -> u64 {
    events.iter().filter_map(|event| event.count().ok()).sum()
}

impl Arming {
    pub fn new(settings: &Settings) -> Result<Self> {
        let Settings { method, kernel, follow_forks, ref abilities, .. } = *settings;
        let inherit = (method == Method::Sample && !kernel).then_some(follow_forks);
        let stream: Option<Box<dyn Capture>> = match method {
            _ if settings.count_only && abilities.perf.is_ok() => {
                Some(Box::new(counter::Counter { inherit }))
            }
            Method::Bpf => Some(Box::new(bpf::Recorder::new(kernel)?)),
            Method::Sample => Some(Box::new(sample::Sampler::new(inherit)?)),
            Method::Ptrace => None,
        };
        Ok(Self {
            stream,
            holder: hold::Holder::new(abilities.perf.is_ok()),
            guard: (kernel && settings.max_rate > 0).then(|| guard::RateGuard::start(settings.max_rate)),
            seats: FxHashMap::default(),
            tallies: Vec::new(),
        })
    }

    /// Whether hits can be taken without holding their thread.
    pub fn streams(&self) -> bool {
        self.stream.is_some()
    }

    /// Whether holding is done with debug registers set through ptrace.
    pub fn holds_by_ptrace(&self) -> bool {
        !self.holder.uses_perf
    }

    fn capture_for(&mut self, breakpoint: &Breakpoint) -> &mut dyn Capture {
        match &mut self.stream {
            Some(stream) if breakpoint.response != Response::Hold => stream.as_mut(),
            _ => &mut self.holder,
        }
    }

    /// Makes `breakpoints` the seat's only ones. New ones go in before old ones come out where the slots
    /// allow it, so that a running thread is never uncovered.
    pub fn program(
        &mut self,
        context: Context,
        thread_info: ThreadInfo,
        breakpoints: &[Rc<Breakpoint>],
        memory: &Memory,
        tracer: &mut Tracer,
    ) -> Result<()> {
        let current = self.seats.remove(&context).unwrap_or_default();
        let (mut kept, mut stale): (Vec<_>, Vec<_>) =
            current.into_iter().partition(|(old, _)| breakpoints.iter().any(|t| t.id == old.id));
        let mut result = Ok(());
        for breakpoint in breakpoints {
            if kept.iter().any(|(old, _)| old.id == breakpoint.id) {
                continue;
            }
            let mut opened = self.open(context, thread_info, breakpoint, memory);
            if opened.as_ref().is_err_and(Refusal::is_full) && !stale.is_empty() {
                for (old, events) in stale.drain(..) {
                    self.close(context, &old, &events);
                }
                self.holder.apply(context, tracer).ok();
                opened = self.open(context, thread_info, breakpoint, memory);
            }
            match opened {
                Ok(events) => kept.push((breakpoint.clone(), events)),
                Err(refusal) if refusal.is_gone() => break,
                Err(refusal) => {
                    result = Err(refusal.explain(context, breakpoint, kept.len(), breakpoints.len()));
                    break;
                }
            }
        }
        for (old, events) in stale {
            self.close(context, &old, &events);
        }
        let applied = self.holder.apply(context, tracer);
        if let (Err(refusal), Some(breakpoint)) = (applied, breakpoints.last()) {
            result = result.and(if refusal.is_gone() {
                Ok(())
            } else {
                Err(refusal.explain(context, breakpoint, 0, breakpoints.len()))
            });
        }
        self.seats.extend((!kept.is_empty()).then_some((context, kept)));
        result
    }

    fn open(
        &mut self,
        context: Context,
        thread_info: ThreadInfo,
        breakpoint: &Rc<Breakpoint>,
        memory: &Memory,
    ) -> Result<Events, Refusal> {
        let events = self.capture_for(breakpoint).open(context, thread_info, breakpoint, memory)?;
        if let Some(guard) = &self.guard {
            guard.add(breakpoint.id, &events);
        }
        events.iter().try_for_each(|event| event.enable())?;
        Ok(events)
    }

    fn close(&mut self, context: Context, breakpoint: &Breakpoint, events: &Events) {
        for event in events {
            let _ = event.disable();
        }
        if let Some(guard) = &self.guard {
            guard.remove(breakpoint.id);
        }
        let mut tallies = std::mem::take(&mut self.tallies);
        self.capture_for(breakpoint).close(context, breakpoint, count(events), &mut tallies);
        self.tallies = tallies;
    }

    /// For a thread that has ended or called exec, so that nothing need be undone in it.
    pub fn vacate(&mut self, context: Context) {
        for (breakpoint, events) in self.seats.remove(&context).unwrap_or_default() {
            self.close(context, &breakpoint, &events);
        }
        self.holder.forget(context);
    }

    /// Moves up to `limit` recorded hits into `hits`, and tells whether older ones than this call remain.
    pub fn drain(&mut self, hits: &mut Vec<Trap>, limit: usize) -> bool {
        self.stream.as_mut().is_some_and(|stream| stream.drain(hits, limit))
    }

    /// The hits that brought a thread to its stop.
    pub fn collect(&mut self, tid: i32, stop: Stop, memory: &Memory, tracer: &mut Tracer) -> Vec<Trap> {
        self.holder.collect(tid, stop, memory, tracer, &mut self.tallies)
    }

    /// Whether a thread has hit `breakpoint` and is still on its way to the stop.
    pub fn is_in_flight(&self, breakpoint: BreakpointId) -> bool {
        self.holder.is_in_flight(breakpoint)
    }

    pub fn take_tallies(&mut self) -> Vec<(BreakpointId, Unrecorded)> {
        if let Some(stream) = &mut self.stream {
            stream.tally(&mut self.tallies);
        }
        std::mem::take(&mut self.tallies)
    }

    /// The traps that the rate guard has switched off since the last call.
    pub fn take_too_hot(&self) -> Vec<BreakpointId> {
        self.guard.as_ref().map(guard::RateGuard::take_tripped).unwrap_or_default()
    }

    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.stream.as_ref()?.readiness()
    }

    /// Tells the kernel's filter about the instruction behind traps reported at `pc`.
    pub fn learn(&mut self, breakpoint: &Breakpoint, pc: u64, facts: SiteFacts) {
        if let Some(stream) = &mut self.stream {
            stream.learn(breakpoint, pc, facts);
        }
    }

    /// For when code may have been replaced.
    pub fn forget_sites(&mut self) {
        if let Some(stream) = &mut self.stream {
            stream.forget_sites();
        }
    }

    /// Tells the kernel's filter of a value that no hit brought.
    pub fn restate_value(&self, breakpoint: BreakpointId, value: &Bytes) {
        if let Some((stream, value)) = self.stream.as_ref().zip(value.word()) {
            stream.restate_value(breakpoint, value);
        }
    }

    pub fn latest_values(&self, breakpoint: BreakpointId) -> Vec<u64> {
        self.stream.as_ref().map(|stream| stream.latest_values(breakpoint)).unwrap_or_default()
    }
}
