//! Works out from the code alone how a thread has come to an instruction, and so where a value came from.
//!
//! The rewinder extends a path backwards along the control flow graph, and out through the calls on the stack.
//! Where an instruction has several predecessors, it tries each as a *route* of its own, and drops those that the
//! registers contradict. If all routes give the same loads, no run is needed to see which one was taken. Otherwise
//! the trail says where to single-step from, and the caller may ask for such a run.

use crate::arch::{self, Control, Operation};
use crate::explain::LiveFrame;
use crate::model::Addr;
use crate::sizer::runtimes;
use crate::why::code::ProcessCode;
use crate::why::proofs::{
    CodePath, Criterion, DeadEnd, Execution, KnownRegisters, Load, PathStep, Slice, StepStart, Trail, slice,
};
use std::rc::Rc;

/// The most routes that are tried for one value.
const MAX_ROUTES: usize = 64;
/// A route is not extended once it has this many inferred steps.
const MAX_STEPS: usize = 400;
/// While there is only one predecessor, a route is extended by up to this many steps before it is sliced again.
const MAX_STRAIGHT_STEPS: usize = 80;

/// One candidate for the path that the thread has taken.
#[derive(Clone)]
struct Route {
    path: CodePath,
    /// The index of the frame that has called the function of the path's oldest step.
    caller: Option<usize>,
    /// The path has already gone back through a tail call since it last left a frame.
    has_passed_tail_call: bool,
    /// The number of the path's oldest steps that were inferred from the code.
    inferred_steps: usize,
}

pub struct Rewinder<'a> {
    pub code: ProcessCode<'a>,
    /// The thread's frames, innermost first.
    pub frames: &'a [LiveFrame],
    /// The values to follow.
    pub criteria: &'a [Criterion],
    /// Values are followed through the slots of stack frames.
    pub follows_spills: bool,
}

impl Rewinder<'_> {
    /// Extends `path` backwards until the slice is whole on every route, or a limit is reached.
    pub fn trail(&self, path: CodePath) -> Trail {
        let caller = self.caller_of(path.oldest());
        let route = Route { path, caller, has_passed_tail_call: false, inferred_steps: 0 };
        let mut waiting = vec![self.straight_back(route)];
        let (first, mut ends, mut tried) = (waiting[0].path.clone(), Vec::new(), 0);
        while let Some(route) = waiting.pop() {
            let Some((path, slice)) = self.slice_of(&route.path) else { continue };
            let longer_helps = |end: &DeadEnd| matches!(end, DeadEnd::Start | DeadEnd::Address(_));
            let needs_more = slice.dead_ends.iter().any(longer_helps);
            let may_extend = needs_more && route.inferred_steps < MAX_STEPS;
            let earlier = if may_extend { self.earlier(&route) } else { Vec::new() };
            tried += earlier.len();
            // A route that only goes round a loop again adds nothing to those that leave the loop.
            if needs_more && route.has_circled() && slice.dead_ends.iter().all(|end| *end == DeadEnd::Start) {
                continue;
            } else if earlier.is_empty() || tried > MAX_ROUTES || route.has_circled() {
                ends.push((path, slice));
            } else {
                waiting.splice(..0, earlier.into_iter().map(|route| self.straight_back(route)));
            }
        }
        let path = first.inferred(&|range| self.code.memory.vector(range)).unwrap_or(first);
        self.conclude(path, &ends)
    }

    /// The path with its inferred values, and its slice. `None` if the thread cannot have come that way.
    fn slice_of(&self, path: &CodePath) -> Option<(CodePath, Slice)> {
        let path = path.inferred(&|range| self.code.memory.vector(range))?;
        let mut slice = slice(&path, self.criteria, self.follows_spills);
        // The address that `malloc` returns comes from no earlier value, so it counts as a constant.
        slice.dead_ends.retain(|dead_end| {
            let DeadEnd::Call(index) = *dead_end else { return true };
            let call = &path.steps()[index].operation;
            let is_new = self.code.callee_name(call).is_some_and(|name| runtimes::makes_blocks(&name));
            if is_new {
                slice.constants.push(call.addr);
            }
            !is_new
        });
        Some((path, slice))
    }

    /// Merges the slices of all routes. `path` is the part that the routes share. Where the routes differ or are
    /// blocked, each gives a start: the oldest of its steps that matters.
    fn conclude(&self, path: CodePath, ends: &[(CodePath, Slice)]) -> Trail {
        let is_in_all = |load: &Load| {
            ends.iter().all(|(_, other)| {
                other.loads.iter().any(|same| (same.range, same.role) == (load.range, load.role))
            })
        };
        let agree =
            |(_, slice): &(CodePath, Slice)| slice.dead_ends.is_empty() && slice.value_loads().all(is_in_all);
        let mut slice = ends.first().map(|(_, slice)| slice.clone()).unwrap_or_default();
        slice.loads.retain(is_in_all);
        for (_, other) in ends {
            slice.has_counter |= other.has_counter;
            for load in &mut slice.loads {
                if let Some(same) = other.loads.iter().find(|same| same.range == load.range) {
                    load.is_copy &= same.is_copy;
                    load.later_stores = load.later_stores.min(same.later_stores);
                }
            }
        }
        if !ends.is_empty() && ends.iter().all(agree) {
            return Trail { slice, starts: Vec::new(), blocked_at: None, path };
        }
        let (mut starts, mut blocked_at) = (Vec::<StepStart>::new(), None);
        for (path, slice) in ends {
            let stuck = slice.dead_ends.iter().map(|dead_end| match *dead_end {
                DeadEnd::Start => path.steps().len() - 1,
                DeadEnd::Call(index) | DeadEnd::Address(index) | DeadEnd::Instruction(index) => index,
            });
            let loaded = |load: &Load| path.steps().iter().position(|step| step.operation.addr == load.pc);
            let loads = slice.value_loads().filter_map(loaded);
            blocked_at = blocked_at.or(stuck.clone().next().map(|index| path.steps()[index].operation.addr));
            let earliest = &path.steps()[stuck.chain(loads).max().unwrap_or(path.steps().len() - 1)];
            if starts.iter().all(|start| start.pc != earliest.operation.addr) {
                starts.push(self.start(earliest.operation.addr, earliest.before.stack_pointer()));
            }
        }
        starts.push(self.entry_before(&starts, &path));
        Trail { slice, starts, blocked_at, path }
    }

    /// The start at `pc`, in the call that has this stack pointer there.
    fn start(&self, pc: Addr, stack_pointer: Option<Addr>) -> StepStart {
        let mut addresses = self.frames.iter().filter_map(|frame| frame.step.frame_address);
        let frame_address = stack_pointer.and_then(|sp| addresses.find(|&top| top > sp));
        StepStart { pc, stack_pointer, frame_address }
    }

    /// The entry of the outermost function that any of `starts` is in.
    fn entry_before(&self, starts: &[StepStart], path: &CodePath) -> StepStart {
        let own = self.start(path.oldest().operation.addr, path.oldest().before.stack_pointer());
        let outermost =
            starts.iter().copied().chain([own]).max_by_key(|start| start.frame_address).unwrap_or(own);
        let entry = self.code.function_at(outermost.pc).map_or(outermost.pc, |function| function.entry);
        StepStart { pc: entry, stack_pointer: None, ..outermost }
    }

    /// The index of the frame that has called the function which `step` is in.
    fn caller_of(&self, step: &PathStep) -> Option<usize> {
        let entry = |pc| self.code.function_at(pc).map(|function| function.entry);
        let holds_step = |frame: &LiveFrame| {
            entry(frame.step.code()) == entry(step.operation.addr)
                && frame.step.frame_address.zip(step.before.stack_pointer()).is_none_or(|(top, sp)| top >= sp)
        };
        self.frames.iter().position(holds_step).map(|index| index + 1)
    }

    /// Extends a route for as long as its oldest step has only one predecessor.
    fn straight_back(&self, mut route: Route) -> Route {
        let limit = route.inferred_steps + MAX_STRAIGHT_STEPS;
        while route.inferred_steps < limit
            && !route.has_circled()
            && let Ok([only]) = <[Route; 1]>::try_from(self.earlier(&route))
        {
            route = only;
        }
        route
    }

    /// The route with one more step, once for each instruction that can have come before it.
    fn earlier(&self, route: &Route) -> Vec<Route> {
        let pc = route.path.oldest().operation.addr;
        let Some(function) = self.code.function_at(pc) else { return Vec::new() };
        let after = |operation: Rc<Operation>, execution, before| {
            let mut route = Route { inferred_steps: route.inferred_steps + 1, ..route.clone() };
            route.path.add_older(PathStep::new(operation, execution, before));
            route
        };
        let mut routes = Vec::new();
        for operation in function.predecessors(pc, &|call| self.code.returns(call)) {
            let is_call = matches!(operation.control, Control::Call(_));
            let execution = if is_call { Execution::Skipped } else { Execution::Ran };
            routes.push(after(operation.clone(), execution, KnownRegisters::NONE));
        }
        if pc != function.entry {
            return routes;
        }
        // If the caller is not known, the routes that stay inside the function prove nothing.
        let caller = route.caller.and_then(|index| self.frames.get(index));
        let Some(frame) = caller.filter(|frame| frame.step.is_return) else { return Vec::new() };
        let Some(call) = self.code.call_before(frame.step.pc) else { return Vec::new() };
        let jumps = self.code.tail_calls_between(&call, pc);
        if route.has_passed_tail_call || jumps.is_empty() {
            let thread_pointer = arch::THREAD_BASE.and_then(|base| route.path.steps()[0].before.get(base));
            let before = KnownRegisters::all(&frame.registers, thread_pointer).preserved();
            let caller = route.caller.map(|index| index + 1);
            routes.push(Route { caller, has_passed_tail_call: false, ..after(call, Execution::Ran, before) });
        } else {
            let by_jump = jumps.into_iter().map(|jump| after(jump, Execution::Ran, KnownRegisters::NONE));
            routes.extend(by_jump.map(|route| Route { has_passed_tail_call: true, ..route }));
        }
        routes
    }
}

impl Route {
    /// Whether the route has been round a loop twice, so that another round would show nothing new.
    fn has_circled(&self) -> bool {
        let (steps, oldest) = (self.path.steps().iter().rev(), self.path.oldest().operation.addr);
        steps.take(self.inferred_steps).filter(|step| step.operation.addr == oldest).count() > 2
    }
}
