//! Single-steps a thread to the question's moment, where the code alone does not tell which path it takes.
//!
//! Which arrival at a start leads to the moment is not known beforehand, so the thread is stepped from each one,
//! and the latest trace is kept. Long calls on the way are *skipped*: the thread runs freely to a waypoint at their
//! return address. When the run's budget of steps is used up, the stepper only counts the arrivals, and the caller
//! can have the next run step from the last of them. The caller also sets the [waypoints](Stepper::waypoints).

use super::question::Stepping;
use super::stopped::thread::StoppedThread;
use crate::arch::{self, Control};
use crate::model::{Addr, AddrRange, Pid, Registers, Tid};
use crate::why::proofs::{Execution, KnownRegisters, PathStep, StepStart};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The budget of one run.
const MAX_STEPS: usize = 20_000;
/// A trace that has not reached the moment this many steps after its latest start is abandoned.
const MAX_STEPS_AFTER_START: usize = 15_000;
/// A call that has taken this many steps is skipped, unless the moment may lie inside it.
const MAX_STEPS_IN_CALL: usize = 300;
/// What it costs to run on to a waypoint, in steps.
const SKIP_COST: usize = 10;

/// A stretch that the thread can run freely: a call in progress, or a single instruction.
#[derive(Clone, Copy)]
struct Skippable {
    /// The index of its step in the trace.
    index: usize,
    returns_to: Addr,
    /// The stack pointer before the call. At the waypoint, a lower one means that a recursive call has returned.
    stack_pointer: Addr,
    may_skip: bool,
    /// True if the thread runs only this one instruction, so that a call is entered and not skipped.
    is_one_instruction: bool,
}

/// The steps of one thread from a start on, oldest first.
#[derive(Default)]
struct StepTrace {
    tid: Tid,
    steps: Vec<Rc<PathStep>>,
    /// The index of the step at the latest arrival at a start.
    last_start: usize,
    /// The canonical frame address of the start's call. The trace is abandoned when that call returns.
    frame_address: Option<Addr>,
    /// The calls in progress that began in this trace, outermost first.
    calls: Vec<Skippable>,
    /// The thread runs freely until this has returned.
    skipping: Option<Skippable>,
    /// The thread has left the trace to take a signal.
    is_diverted: bool,
}

#[derive(Default)]
struct SteppedProcess {
    /// How often the process has got to a start.
    arrivals: u64,
    /// Some arrival was not stepped from, or not to its end, because the budget was used up.
    has_unstepped_arrivals: bool,
    trace: Option<StepTrace>,
}

pub struct Stepper {
    stepping: Stepping,
    /// The bytes that the run has watches on.
    watched: Vec<AddrRange>,
    processes: FxHashMap<Pid, SteppedProcess>,
    /// How much of the budget has been used.
    cost: usize,
}

impl StepTrace {
    /// Adds the instruction that the thread is about to run. Returns false if the trace is to be abandoned.
    fn record(&mut self, thread: &mut StoppedThread, registers: &Registers, stepping: &Stepping) -> bool {
        let (pc, sp) = (registers.pc_addr(), arch::stack_pointer(registers));
        let before = KnownRegisters::all(registers, thread.thread_pointer());
        if self.steps.last().is_some_and(|last| (last.operation.addr, last.before) == (pc, before)) {
            return true;
        }
        self.calls
            .retain(|call| sp < call.stack_pointer || sp == call.stack_pointer && pc != call.returns_to);
        let Some(operation) = thread.code().operation_at(pc) else { return true };
        let mut step =
            PathStep { was_seen: true, ..PathStep::new(operation.clone(), Execution::Ran, before) };
        for (access, index) in operation.accesses.iter().zip(0..) {
            if access.reads
                && let Some(bytes) = step.access(index)
            {
                step.found[usize::from(index)] = thread.memory().vector(bytes);
            }
        }
        if let Control::Call(_) = operation.control {
            let may_skip = !stepping.through.contains(&operation.next())
                && stepping.starts.iter().all(|start| start.pc != pc);
            self.calls.push(Skippable {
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

    /// What to run freely instead of stepping, if anything: a long call, a syscall, or a string instruction. A
    /// store to `watched` bytes is run to a waypoint too, because QEMU's emulation of x86-64 locks up when one
    /// instruction ends a single step and trips a watchpoint.
    fn next_skip(&self, watched: &[AddrRange]) -> Option<Skippable> {
        let (index, last) = (self.steps.len() - 1, self.steps.last()?);
        let is_long = |call: &&Skippable| call.may_skip && index - call.index > MAX_STEPS_IN_CALL;
        let whole = Skippable {
            index,
            returns_to: last.operation.next(),
            stack_pointer: last.before.stack_pointer()?,
            may_skip: true,
            is_one_instruction: false,
        };
        let skip = self.calls.iter().find(is_long).copied().or(last.is_opaque().then_some(whole));
        let trips_watch = watched.iter().any(|&range| last.store_to(range).is_some());
        if skip.is_some() || !trips_watch || arch::TRAPS_BEFORE_ACCESS {
            return skip;
        }
        let next = match last.operation.control {
            Control::Call(Some(callee)) => callee,
            Control::Call(None) => Addr::new(last.value(*last.operation.subject.first()?)?),
            _ => last.operation.next(),
        };
        // A push or a call lowers the stack pointer, so any value of it will do at the waypoint.
        Some(Skippable { returns_to: next, stack_pointer: Addr::NULL, is_one_instruction: true, ..whole })
    }

    /// Drops the steps inside a call that was skipped, which the trace only has in part.
    fn end_skip(&mut self, call: Skippable) {
        if call.is_one_instruction {
            return;
        }
        self.steps.truncate(call.index + 1);
        self.calls.retain(|other| other.index < call.index);
        self.last_start = self.last_start.min(call.index);
        if let Control::Call(_) = self.steps[call.index].operation.control {
            Rc::make_mut(&mut self.steps[call.index]).execution = Execution::Skipped;
        }
    }
}

impl Stepper {
    pub fn new(stepping: Stepping, watched: Vec<AddrRange>) -> Self {
        Self { stepping, watched, processes: FxHashMap::default(), cost: 0 }
    }

    /// The starts, and the address at which the first thread that runs freely is to be stepped again.
    pub fn waypoints(&self) -> Vec<Addr> {
        let skips = self.processes.values().filter_map(|process| process.trace.as_ref()?.skipping);
        let starts = self.stepping.starts.iter().map(|start| start.pc);
        starts.chain(skips.map(|call| call.returns_to).take(1)).collect()
    }

    /// Steps no more in this run.
    pub fn stop(&mut self) {
        (self.stepping.starts, self.processes) = Default::default();
    }

    /// The steps that have led `tid` to where it is. With `at_failure`, a trace that ends in a signal counts too.
    pub fn trace(&self, pid: Pid, tid: Tid, at_failure: bool) -> &[Rc<PathStep>] {
        match self.processes.get(&pid).and_then(|process| process.trace.as_ref()) {
            Some(trace) if trace.tid == tid && (at_failure || !trace.is_diverted) => &trace.steps,
            _ => &[],
        }
    }

    /// The number of all arrivals, if the budget did not last for them.
    pub fn unstepped_arrivals(&self, pid: Pid) -> Option<u64> {
        let process = self.processes.get(&pid)?;
        process.has_unstepped_arrivals.then_some(process.arrivals)
    }

    /// Takes a thread that has got to a waypoint with `registers`. It begins a trace there, or goes on with one.
    /// Returns true if the thread is to step.
    pub fn arrived(&mut self, pid: Pid, mut thread: StoppedThread, registers: &Registers) -> bool {
        let (tid, pc, sp) = (thread.tid(), registers.pc_addr(), arch::stack_pointer(registers));
        let is_here = |start: &&StepStart| match (start.stack_pointer, start.frame_address) {
            _ if start.pc != pc => false,
            (Some(expected), _) => expected == sp,
            (None, expected) => expected.is_none() || expected == thread.frame_address(registers),
        };
        let (start, process) =
            (self.stepping.starts.iter().find(is_here), self.processes.entry(pid).or_default());
        process.arrivals += u64::from(start.is_some());
        let is_allowed = process.arrivals > self.stepping.skipped_arrivals && self.cost < MAX_STEPS;
        match (&mut process.trace, start) {
            (Some(trace), _) if trace.tid == tid && !trace.is_diverted => {
                match trace.skipping.take_if(|call| call.returns_to == pc && sp >= call.stack_pointer) {
                    Some(call) => trace.end_skip(call),
                    None if trace.skipping.is_some() => return false,
                    None => {}
                }
                if start.is_some() {
                    trace.last_start = trace.steps.len();
                }
            }
            (trace, Some(&StepStart { frame_address, .. })) if is_allowed => {
                *trace = Some(StepTrace { tid, frame_address, ..StepTrace::default() });
            }
            (trace, Some(_)) => {
                (*trace, process.has_unstepped_arrivals) = (None, self.cost >= MAX_STEPS);
                return false;
            }
            _ => return false,
        }
        // On a processor that traps before the access, the thread has already been stepped past the waypoint.
        if let Some(trace) = &mut process.trace {
            trace.record(&mut thread, registers, &self.stepping);
        }
        self.stepped(pid, thread)
    }

    /// Records where the thread is, and returns true if it is to step again. Otherwise it runs on to a waypoint.
    pub fn stepped(&mut self, pid: Pid, mut thread: StoppedThread) -> bool {
        let (registers, Some(process)) = (thread.registers(), self.processes.get_mut(&pid)) else {
            return false;
        };
        let is_stepped = |trace: &&mut StepTrace| trace.tid == thread.tid() && trace.skipping.is_none();
        let Some(trace) = process.trace.as_mut().filter(is_stepped) else { return false };
        self.cost += 1;
        if !trace.record(&mut thread, &registers, &self.stepping) || self.cost >= MAX_STEPS {
            process.has_unstepped_arrivals |= self.cost >= MAX_STEPS;
            process.trace = None;
            return false;
        }
        trace.skipping = trace.next_skip(&self.watched);
        if trace.skipping.is_some() {
            self.cost += SKIP_COST;
        }
        trace.skipping.is_none()
    }

    /// Notes that the stepped thread of `pid` has gone to take a signal.
    pub fn diverted(&mut self, pid: Pid) {
        if let Some(trace) = self.processes.get_mut(&pid).and_then(|process| process.trace.as_mut()) {
            trace.is_diverted = true;
        }
    }
}
