//! Steps a thread from each arrival at a start, in case this is the one that leads to the moment.
//! When that has cost too much, it only counts the arrivals, and the next run steps from the last ones.

use super::code::{Code, Decoded};
use super::path::{Fate, Known, Step};
use super::rewind::Start;
use crate::arch::{self, Control};
use crate::model::{Addr, AddrRange, Pid, Registers, Tid};
use crate::session::HeldThread;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// In one run, after one start, and in a call that is only on the way.
const MAX_STEPS: usize = 20_000;
const MAX_STEPS_AFTER_START: usize = 15_000;
const MAX_STEPS_IN_CALL: usize = 300;
/// What it costs to run on to a waypoint, in steps.
const SKIP_COST: usize = 10;

#[derive(Clone, Default, PartialEq)]
pub struct Stepping {
    pub starts: Vec<Start>,
    /// The return addresses of the calls that are in progress at the moment.
    pub through: Vec<Addr>,
    /// How many arrivals are only counted.
    pub skipped_arrivals: u64,
}

#[derive(Clone, Copy)]
struct Call {
    /// Of its step.
    index: usize,
    returns_to: Addr,
    stack_pointer: Addr,
    may_skip: bool,
    /// True if the thread runs only this one instruction, so that a call is entered and not skipped.
    is_one_instruction: bool,
}

/// Some steps of one thread, without a break.
struct Burst {
    tid: Tid,
    steps: Vec<Rc<Step>>,
    last_start: usize,
    frame_address: Option<Addr>,
    calls: Vec<Call>,
    /// It runs freely until this has returned.
    skipping: Option<Call>,
    /// It has gone to take a signal.
    is_diverted: bool,
}

#[derive(Default)]
struct Process {
    arrivals: u64,
    /// An arrival was not stepped from, for what stepping had cost.
    has_saved: bool,
    burst: Option<Burst>,
}

pub struct Stepper<'a> {
    plan: Stepping,
    /// The bytes that the run has watches on.
    watched: Vec<AddrRange>,
    decoded: &'a Decoded,
    processes: FxHashMap<Pid, Process>,
    cost: usize,
}

impl Burst {
    /// Takes in the registers of one more stop. Tells whether the thread can be followed further.
    fn record(
        &mut self,
        thread: &mut HeldThread,
        registers: &Registers,
        plan: &Stepping,
        decoded: &Decoded,
    ) -> bool {
        let (pc, sp) = (registers.pc_addr(), arch::stack_pointer(registers));
        let before = Known::all(registers, thread.thread_pointer());
        if self.steps.last().is_some_and(|last| (last.operation.addr, last.before) == (pc, before)) {
            return true;
        }
        self.calls
            .retain(|call| sp < call.stack_pointer || sp == call.stack_pointer && pc != call.returns_to);
        let code = Code { decoded, space: thread.space() };
        let Some(operation) = code.operation_at(pc) else { return true };
        let mut step = Step { was_seen: true, ..Step::new(operation.clone(), Fate::Ran, before) };
        for (access, index) in operation.accesses.iter().zip(0..) {
            let bytes = step.access(index).filter(|_| access.reads);
            step.found[usize::from(index)] = bytes.and_then(|bytes| thread.space().memory().vector(bytes));
        }
        if let Control::Call(_) = operation.control {
            let may_skip =
                !plan.through.contains(&operation.next()) && plan.starts.iter().all(|start| start.pc != pc);
            self.calls.push(Call {
                index: self.steps.len(),
                returns_to: operation.next(),
                stack_pointer: sp,
                may_skip,
                is_one_instruction: false,
            });
        }
        self.steps.push(step.into());
        self.steps.len() - self.last_start < MAX_STEPS_AFTER_START
            && self.frame_address.is_none_or(|top| sp <= top)
    }

    /// What is not worth stepping through: a long call, a system call, or a string instruction. A store
    /// to `watched` bytes is not stepped either, but run to a waypoint: QEMU's emulation of x86-64 locks up
    /// when one instruction ends a single step and trips a watchpoint.
    fn next_skip(&self, watched: &[AddrRange]) -> Option<Call> {
        let (index, last) = (self.steps.len() - 1, self.steps.last()?);
        let is_long = |call: &&Call| call.may_skip && index - call.index > MAX_STEPS_IN_CALL;
        let whole = Call {
            index,
            returns_to: last.operation.next(),
            stack_pointer: last.before.stack_pointer()?,
            may_skip: true,
            is_one_instruction: false,
        };
        let skip = self.calls.iter().find(is_long).copied().or(last.is_opaque().then_some(whole));
        let is_watched = |bytes: AddrRange| watched.iter().any(|range| range.overlaps(bytes));
        let trips_watch = last.stores().filter_map(|(_, bytes)| bytes).any(is_watched);
        if skip.is_some() || !trips_watch || arch::TRAPS_BEFORE_ACCESS {
            return skip;
        }
        let next = match last.operation.control {
            Control::Call(Some(callee)) => callee,
            Control::Call(None) => Addr::new(last.value(*last.operation.subject.first()?)?),
            _ => last.operation.next(),
        };
        // A push or a call lowers the stack pointer, so any value of it will do at the waypoint.
        Some(Call { returns_to: next, stack_pointer: Addr::NULL, is_one_instruction: true, ..whole })
    }

    fn end_skip(&mut self, call: Call) {
        if call.is_one_instruction {
            return;
        }
        self.steps.truncate(call.index + 1);
        self.calls.retain(|other| other.index < call.index);
        self.last_start = self.last_start.min(call.index);
        if let Control::Call(_) = self.steps[call.index].operation.control {
            Rc::make_mut(&mut self.steps[call.index]).fate = Fate::Skipped;
        }
    }
}

impl<'a> Stepper<'a> {
    pub fn new(plan: Stepping, watched: Vec<AddrRange>, decoded: &'a Decoded) -> Self {
        Self { plan, watched, decoded, processes: FxHashMap::default(), cost: 0 }
    }

    /// Its starts, and where the first thread that runs freely is to be stepped again.
    pub fn waypoints(&self) -> Vec<Addr> {
        let skips = self.processes.values().filter_map(|process| process.burst.as_ref()?.skipping);
        self.plan
            .starts
            .iter()
            .map(|start| start.pc)
            .chain(skips.map(|call| call.returns_to).take(1))
            .collect()
    }

    pub fn stop(&mut self) {
        (self.plan.starts, self.processes) = Default::default();
    }

    /// The steps that have led `tid` to where it is, or with `at_crash` to its signal.
    pub fn trace(&self, pid: Pid, tid: Tid, at_crash: bool) -> &[Rc<Step>] {
        let burst = self.processes.get(&pid).and_then(|process| process.burst.as_ref());
        burst.filter(|it| it.tid == tid && (at_crash || !it.is_diverted)).map_or(&[], |burst| &burst.steps)
    }

    /// How many arrivals there were, if some were not stepped from.
    pub fn unstepped_arrivals(&self, pid: Pid) -> Option<u64> {
        self.processes.get(&pid).filter(|process| process.has_saved).map(|process| process.arrivals)
    }

    pub fn arrived(&mut self, pid: Pid, mut thread: HeldThread, registers: &Registers) {
        let (tid, pc, sp) = (thread.tid(), registers.pc_addr(), arch::stack_pointer(registers));
        let is_here = |start: &&Start| match (start.stack_pointer, start.frame_address) {
            _ if start.pc != pc => false,
            (Some(expected), _) => expected == sp,
            (None, expected) => expected.is_none() || expected == thread.frame_address(registers),
        };
        let (start, process) =
            (self.plan.starts.iter().find(is_here), self.processes.entry(pid).or_default());
        process.arrivals += u64::from(start.is_some());
        let is_allowed = process.arrivals > self.plan.skipped_arrivals && self.cost < MAX_STEPS;
        match (&mut process.burst, start) {
            (Some(burst), _) if burst.tid == tid && !burst.is_diverted => {
                match burst.skipping.take_if(|call| call.returns_to == pc && sp >= call.stack_pointer) {
                    Some(call) => burst.end_skip(call),
                    None if burst.skipping.is_some() => return,
                    None => {}
                }
                burst.last_start = if start.is_some() { burst.steps.len() } else { burst.last_start };
            }
            (burst, Some(&Start { frame_address, .. })) if is_allowed => {
                let (steps, calls) = Default::default();
                *burst = Some(Burst {
                    tid,
                    steps,
                    last_start: 0,
                    frame_address,
                    calls,
                    skipping: None,
                    is_diverted: false,
                });
            }
            (burst, Some(_)) => return (*burst, process.has_saved) = (None, self.cost >= MAX_STEPS),
            _ => return,
        }
        // Where the trap comes before the instruction, the thread is past it by now.
        if let Some(burst) = &mut process.burst {
            burst.record(&mut thread, registers, &self.plan, self.decoded);
        }
        self.stepped(pid, thread);
    }

    /// Takes in where the thread is, and has it go on.
    pub fn stepped(&mut self, pid: Pid, mut thread: HeldThread) {
        let (registers, Some(process)) = (thread.registers(), self.processes.get_mut(&pid)) else { return };
        let Some(burst) = process.burst.as_mut().filter(|it| it.tid == thread.tid() && it.skipping.is_none())
        else {
            return;
        };
        self.cost += 1;
        if !burst.record(&mut thread, &registers, &self.plan, self.decoded) || self.cost >= MAX_STEPS {
            process.has_saved |= self.cost >= MAX_STEPS;
            process.burst = None;
            return;
        }
        burst.skipping = burst.next_skip(&self.watched);
        match burst.skipping {
            Some(_) => self.cost += SKIP_COST,
            None => thread.step(),
        }
    }

    pub fn diverted(&mut self, pid: Pid) {
        let burst = self.processes.get_mut(&pid).and_then(|process| process.burst.as_mut());
        burst.into_iter().for_each(|burst| burst.is_diverted = true);
    }
}
