//! Works out from the code alone how a thread has come to an instruction. Where every way that it
//! can have come gives the same loads, no run is needed to see which it was.

use super::code::Code;
use super::path::{Fate, Known, Path, Step};
use super::runtime;
use super::slice::{Load, Obstacle, Role, Seed, Slice, slice};
use crate::arch::{self, Control, Operation};
use crate::model::{Addr, AddrRange};
use crate::session::LiveFrame;
use std::rc::Rc;

const MAX_PATHS: usize = 64;
/// How many steps are worked out, at most and without need.
const MAX_STEPS: usize = 400;
const SPARE_STEPS: usize = 80;

/// An instruction from which stepping would show what the code does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Start {
    pub pc: Addr,
    pub stack_pointer: Option<Addr>,
    /// Once the stack pointer is past this, the frame that mattered has returned.
    pub frame_address: Option<Addr>,
}

/// Where a value came from.
#[derive(Clone)]
pub struct Trail {
    /// If there are `starts`, it has only the loads that every way has.
    pub slice: Slice,
    /// Empty if the slice is all there is to know. The last is a function's entry, which every way passes.
    pub starts: Vec<Start>,
    /// The instruction that stands in the way, if some does.
    pub blocked_at: Option<Addr>,
    /// As far back as there is only one way.
    pub path: Path,
}

#[derive(Clone)]
struct Way {
    path: Path,
    /// The frame that has called the function of its oldest step.
    caller: Option<usize>,
    /// That function was reached by a tail call which the path has passed already.
    has_hopped: bool,
    worked_out: usize,
}

pub struct Rewinder<'a> {
    pub code: Code<'a>,
    pub frames: &'a [LiveFrame],
    pub seeds: &'a [Seed],
    pub follows_spills: bool,
}

impl Rewinder<'_> {
    pub fn trail(&self, path: Path) -> Trail {
        let mut waiting = vec![self.straight_back(Way {
            caller: self.caller_of(path.oldest()),
            path,
            has_hopped: false,
            worked_out: 0,
        })];
        let (first, mut ends, mut tried) = (waiting[0].path.clone(), Vec::new(), 0);
        while let Some(way) = waiting.pop() {
            let Some((path, slice)) = self.slice_of(&way.path) else { continue };
            let needs_more =
                slice.obstacles.iter().any(|it| matches!(it, Obstacle::Start | Obstacle::Address(_)));
            let earlier =
                if needs_more && way.worked_out < MAX_STEPS { self.earlier(&way) } else { Vec::new() };
            tried += earlier.len();
            if way.has_circled() && slice.obstacles.iter().all(|it| *it == Obstacle::Start) && needs_more {
                continue;
            } else if earlier.is_empty() || tried > MAX_PATHS || way.has_circled() {
                ends.push((path, slice));
            } else {
                waiting.splice(..0, earlier.into_iter().map(|way| self.straight_back(way)));
            }
        }
        let path = first.inferred(&|range| self.code.space.memory().vector(range)).unwrap_or(first);
        self.conclude(path, &ends)
    }

    fn slice_of(&self, path: &Path) -> Option<(Path, Slice)> {
        let path = path.inferred(&|range| self.code.space.memory().vector(range))?;
        let mut slice = slice(&path, self.seeds, self.follows_spills);
        // A new block is no copy of anything.
        slice.obstacles.retain(|obstacle| {
            let Obstacle::Call(index) = *obstacle else { return true };
            let call = &path.steps()[index].operation;
            let is_new = self.code.callee_name(call).is_some_and(|name| runtime::makes_blocks(&name));
            slice.constants.extend(is_new.then_some(call.addr));
            !is_new
        });
        Some((path, slice))
    }

    fn conclude(&self, path: Path, ends: &[(Path, Slice)]) -> Trail {
        let is_in_all = |load: &Load| {
            ends.iter()
                .all(|(_, other)| other.loads.iter().any(|it| (it.range, it.role) == (load.range, load.role)))
        };
        let agree = |(_, slice): &(Path, Slice)| {
            slice.obstacles.is_empty()
                && slice.loads.iter().all(|load| load.role != Role::Value || is_in_all(load))
        };
        let mut slice = ends.first().map(|(_, slice)| slice.clone()).unwrap_or_default();
        slice.loads.retain(is_in_all);
        for (_, other) in ends {
            slice.has_counter |= other.has_counter;
            for load in &mut slice.loads {
                let same = other.loads.iter().filter(|it| it.range == load.range).take(1);
                same.for_each(|it| {
                    (load.is_copy, load.later_stores) =
                        (load.is_copy && it.is_copy, load.later_stores.min(it.later_stores))
                });
            }
        }
        if !ends.is_empty() && ends.iter().all(agree) {
            return Trail { slice, starts: Vec::new(), blocked_at: None, path };
        }
        let (mut starts, mut blocked_at) = (Vec::<Start>::new(), None);
        for (path, slice) in ends {
            let stuck = slice.obstacles.iter().map(|obstacle| match *obstacle {
                Obstacle::Start => path.steps().len() - 1,
                Obstacle::Call(index) | Obstacle::Address(index) | Obstacle::Instruction(index) => index,
            });
            let loaded = |load: &Load| path.steps().iter().position(|step| step.operation.addr == load.pc);
            let loads = slice.loads.iter().filter(|load| load.role == Role::Value).filter_map(loaded);
            blocked_at = blocked_at.or(stuck.clone().next().map(|index| path.steps()[index].operation.addr));
            let earliest = &path.steps()[stuck.chain(loads).max().unwrap_or(path.steps().len() - 1)];
            if starts.iter().all(|start| start.pc != earliest.operation.addr) {
                starts.push(self.start(earliest.operation.addr, earliest.before.stack_pointer()));
            }
        }
        starts.push(self.entry_before(&starts, &path));
        Trail { slice, starts, blocked_at, path }
    }

    fn start(&self, pc: Addr, stack_pointer: Option<Addr>) -> Start {
        let mut addresses = self.frames.iter().filter_map(|frame| frame.step.frame_address);
        Start { pc, stack_pointer, frame_address: stack_pointer.and_then(|sp| addresses.find(|&it| it > sp)) }
    }

    /// The entry of the outermost function that any of `starts` is in.
    fn entry_before(&self, starts: &[Start], path: &Path) -> Start {
        let own = self.start(path.oldest().operation.addr, path.oldest().before.stack_pointer());
        let outermost =
            starts.iter().copied().chain([own]).max_by_key(|start| start.frame_address).unwrap_or(own);
        let entry = self.code.function_at(outermost.pc).map_or(outermost.pc, |function| function.entry);
        Start { pc: entry, stack_pointer: None, ..outermost }
    }

    fn caller_of(&self, step: &Step) -> Option<usize> {
        let entry = |pc| self.code.function_at(pc).map(|function| function.entry);
        let is_its = |frame: &LiveFrame| {
            entry(frame.step.code()) == entry(step.operation.addr)
                && frame.step.frame_address.zip(step.before.stack_pointer()).is_none_or(|(top, sp)| top >= sp)
        };
        self.frames.iter().position(is_its).map(|index| index + 1)
    }

    fn straight_back(&self, mut way: Way) -> Way {
        let limit = way.worked_out + SPARE_STEPS;
        while way.worked_out < limit
            && !way.has_circled()
            && let Ok([only]) = <[Way; 1]>::try_from(self.earlier(&way))
        {
            way = only;
        }
        way
    }

    /// The way with one more step, for each instruction that can have come before it.
    fn earlier(&self, way: &Way) -> Vec<Way> {
        let pc = way.path.oldest().operation.addr;
        let Some(function) = self.code.function_at(pc) else { return Vec::new() };
        let with = |operation: Rc<Operation>, fate, before| {
            let mut way = Way { worked_out: way.worked_out + 1, ..way.clone() };
            way.path.add_older(Step::new(operation, fate, before));
            way
        };
        let fate =
            |it: &Operation| if matches!(it.control, Control::Call(_)) { Fate::Skipped } else { Fate::Ran };
        let inside = function.predecessors(pc, &|call| self.code.returns(call));
        let mut ways: Vec<Way> =
            inside.into_iter().map(|it| with(it.clone(), fate(&it), Known::default())).collect();
        if pc != function.entry {
            return ways;
        }
        let caller = way.caller.and_then(|index| self.frames.get(index)).filter(|frame| frame.step.is_return);
        let Some((frame, call)) =
            caller.and_then(|frame| Some((frame, self.code.call_before(frame.step.pc)?)))
        else {
            // Some way leads out of sight, so the others prove nothing.
            return Vec::new();
        };
        let jumps = if way.has_hopped { Vec::new() } else { self.code.tail_calls_between(&call, pc) };
        if jumps.is_empty() {
            let thread_pointer = arch::THREAD_BASE.and_then(|base| way.path.steps()[0].before.get(base));
            let out = with(call, Fate::Ran, Known::all(&frame.registers, thread_pointer).preserved());
            ways.push(Way { caller: way.caller.map(|index| index + 1), has_hopped: false, ..out });
        }
        ways.extend(
            jumps.into_iter().map(|jump| Way { has_hopped: true, ..with(jump, Fate::Ran, Known::default()) }),
        );
        ways
    }
}

impl Way {
    /// Whether it has been round a loop twice, so that another round would show nothing new.
    fn has_circled(&self) -> bool {
        let (steps, oldest) = (self.path.steps(), self.path.oldest().operation.addr);
        steps[steps.len() - self.worked_out..].iter().filter(|step| step.operation.addr == oldest).count() > 2
    }
}

impl Trail {
    /// For a value that needs no instruction to tell where it is.
    pub fn of_bytes(range: AddrRange, value: Option<Vec<u8>>) -> Self {
        let (pc, stack_pointer) = Default::default();
        let load =
            Load { range, value, role: Role::Value, is_copy: true, pc, stack_pointer, later_stores: 0 };
        Self { slice: Slice { loads: vec![load], ..Slice::default() }, ..Self::of_nothing() }
    }

    pub fn of_nothing() -> Self {
        Self { slice: Slice::default(), starts: Vec::new(), blocked_at: None, path: Path::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.starts.is_empty() && self.blocked_at.is_none()
    }
}
