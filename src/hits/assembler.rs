//! Works out what a trap did to its place, and joins the traps of one access.

use super::Scene;
use super::company::company;
use super::ledger::Reason;
use super::races::{Company, Ruling};
use super::touch::Focus;
use super::values::{Unexplained, Values, counts_after};
use super::waiting::Waiting;
use crate::arch;
use crate::explain::{self, Accessor, Observation};
use crate::model::{
    Access, AddrRange, Bytes, GapKind, Instance, Remark, Returned, SpaceId, Stack, Trap, ValueId, ValueSource,
};
use crate::plan::{Breakpoint, MAX_TRAP_DELAY_NS, Response, SiteFacts};
use crate::watch::{CallState, call_state, is_lent};
use std::rc::Rc;
use std::sync::Arc;

/// A kernel copy that another thread's trap comes this long after is taken to be over.
const COPY_PAUSE_NS: u64 = 50_000;

/// An access that has been observed, and will be a hit unless it is judged not to count.
pub struct Candidate {
    /// Its last trap.
    pub trap: Trap,
    pub breakpoint: Rc<Breakpoint>,
    pub instance: Rc<Instance>,
    pub range: AddrRange,
    /// The space of the thread, whose code made the access.
    pub process: SpaceId,
    /// The space of the place: the same, or the kernel's.
    pub space: SpaceId,
    pub accessor: Accessor,
    pub seen: Observation,
    /// The memory that it is an access to, if its values come from a trap.
    pub value: Option<ValueId>,
    /// A later trap of another thread may yet put its values in doubt.
    pub awaits_rivals: bool,
    /// It has only the values that its registers prove.
    pub is_doubted: bool,
    /// It may have come just after the place had moved away.
    pub may_be_late: bool,
    /// It came while other breakpoints on the place were still being set.
    pub is_early: bool,
    /// The trap's registers are those of its instruction, and not of the end of a call that it was part of.
    pub has_own_registers: bool,
    /// What is shown of a place whose hits show parts, once it has been judged.
    pub focus: Option<Focus>,
    pub returned: Option<Box<Returned>>,
    stack: Option<Arc<Stack>>,
}

impl Candidate {
    /// For a write of `bytes` on protected pages, whose values are not in a trap; or without them, for a return.
    pub fn without_slot(
        trap: Trap,
        accessor: Accessor,
        instance: Rc<Instance>,
        bytes: Option<AddrRange>,
    ) -> Self {
        let (range, space) = (instance.range.unwrap_or_default(), instance.space);
        let (access, source) =
            bytes.map_or((Access::Execute, ValueSource::None), |_| (Access::Write, ValueSource::Memory));
        let breakpoint = Breakpoint {
            slot: range,
            access,
            modes: instance.modes,
            response: Response::Hold,
            is_kretprobe: false,
            capture: range,
            filter: None,
            value: None,
            loads: Vec::new(),
        };
        let seen = Observation::without_values(access, bytes, source);
        Self {
            trap,
            breakpoint: breakpoint.into(),
            instance,
            range,
            process: space,
            space,
            accessor,
            seen,
            value: None,
            awaits_rivals: false,
            is_doubted: false,
            may_be_late: false,
            is_early: false,
            has_own_registers: true,
            focus: None,
            returned: None,
            stack: None,
        }
    }

    /// The bytes that it reached; where no operand tells, those that changed, or else all.
    pub fn touched(&self) -> AddrRange {
        let Observation { bytes, old, new, .. } = &self.seen;
        bytes.or_else(|| AddrRange::of_offsets(self.range.addr, old.difference(new))).unwrap_or(self.range)
    }

    /// What its instruction adds to the whole place, where that is a constant. It holds even when threads race.
    pub fn added(&self) -> Option<i64> {
        let instruction = self.accessor.instruction.as_ref().filter(|_| self.seen.touched != Some(false))?;
        let is_whole =
            instruction.operands.first()?.width == self.range.len && self.touched().addr == self.range.addr;
        instruction.adds.filter(|_| is_whole && self.instance.placed.layout.bits.is_none())
    }

    /// Unwinds and names the stack, the first time that it is asked for.
    pub fn stack(&mut self, scene: &mut Scene) -> Arc<Stack> {
        let Self { trap, accessor, breakpoint, process, stack, .. } = self;
        let make = || scene.explainers.stack(scene.tasks, *process, trap, accessor, breakpoint.access);
        stack.get_or_insert_with(make).clone()
    }

    /// Drops the values that another thread may have had a part in.
    pub fn doubt(&mut self) {
        self.seen.keep_only_proven();
        self.is_doubted = true;
    }

    /// Takes over the beginning of the access from the candidate of its earlier traps.
    fn continue_from(&mut self, first: Self) {
        self.seen.old = first.seen.old;
        self.awaits_rivals |= first.awaits_rivals;
        let (span, earlier) = (&self.seen.proof.span, &first.seen.proof.span);
        self.seen.proof.span = span.start.min(earlier.start)..span.end.max(earlier.end);
        if first.is_doubted || self.is_doubted {
            self.doubt();
        }
        self.seen.touched = self.seen.touched.or(first.seen.touched);
        self.seen.bytes = self.seen.bytes.zip(first.seen.bytes).map(|(last, first)| last.hull(first));
        self.stack = first.stack;
        if self.accessor.instruction.is_none() {
            self.accessor = first.accessor;
        }
    }

    /// Whether the trap was for something other than the place.
    fn has_missed(&self, scene: &Scene) -> bool {
        match self.seen.touched {
            Some(true) => false,
            // A processor may trap on an element that the mask leaves out.
            Some(false) => {
                self.breakpoint.reaches_beyond(self.range)
                    || arch::TRAPS_BEFORE_ACCESS
                    || self.accessor.has_lanes()
            }
            // Emulators can leave an earlier trap's bit set in the status register, beside that of a real one.
            None => {
                self.accessor.instruction.is_none()
                    && self.accessor.elsewhere.is_some_and(|it| scene.arming.covers(it))
            }
        }
    }

    fn is_failed_exclusive(&self) -> bool {
        self.accessor.is_exclusive() && self.seen.old == self.seen.new && !self.trap.stepped.is_empty()
    }
}

/// A trap, with one of the instances that it may be an access to.
pub struct Sighting {
    pub trap: Trap,
    pub breakpoint: Rc<Breakpoint>,
    pub instance: Rc<Instance>,
    pub process: SpaceId,
    pub standing: Standing,
}

/// Whether an instance's place was there when a trap fired.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    There,
    Perhaps,
    /// The trap is the return that reads it, and ends it.
    Returning,
    /// Another variable has its bytes for now.
    Lent,
    Gone,
}

impl Standing {
    pub fn of(
        instance: &Instance,
        trap: &Trap,
        breakpoint: &Breakpoint,
        values: &Values,
        scene: &mut Scene,
    ) -> Self {
        let was_held_for = breakpoint.response == Response::Hold;
        match values.ending(instance).map(|ending| counts_after(ending, trap, was_held_for)) {
            Some(Some(true)) if instance.frame.is_none() => Self::There,
            Some(Some(false)) => Self::Gone,
            Some(None) => Self::Perhaps,
            _ if scene.tasks.find_space(instance.space).is_none() => Self::Gone,
            _ => match call_state(instance, trap, scene.tasks, scene.explainers) {
                CallState::InProgress if is_lent(instance, trap, scene.tasks, scene.explainers) => Self::Lent,
                CallState::InProgress => Self::There,
                CallState::Returned => Self::Returning,
                CallState::Over => Self::Gone,
            },
        }
    }
}

/// Vector registers cost a system call, so they are read only for an instruction that stores one.
fn fetch_vectors(trap: &mut Trap, accessor: &Accessor, scene: &mut Scene) {
    let uses_vector = accessor.instruction.as_ref().is_some_and(|instruction| {
        instruction.operands.iter().any(|operand| matches!(operand.data, Some(arch::Operand::Vector { .. })))
    });
    if (uses_vector || accessor.has_lanes()) && trap.held && !trap.in_kernel && trap.vectors.is_none() {
        // The record of a trap can be read before its thread has reached the stop.
        let threads = scene.tasks.threads();
        trap.vectors = threads.hold(trap.tid).then(|| threads.vectors(trap.tid)).flatten().map(Box::new);
    }
}

/// Tells the kernel's program whether to hold a thread at this instruction, which it must do only for a mask.
fn teach_holding(trap: &Trap, accessor: &Accessor, breakpoint: &Breakpoint, scene: &mut Scene) {
    if breakpoint.response != Response::Hold
        && (trap.held || accessor.has_lanes())
        && let Some((filter, registers)) = scene.arming.kernel_filter().zip(trap.registers)
    {
        filter.learn(
            trap.breakpoint,
            breakpoint,
            registers.pc_addr(),
            SiteFacts::passing_up(accessor.has_lanes()),
        );
    }
}

/// Whether this is a push or pop on a frame's memory, which no variable owns at that moment.
pub fn is_stack_traffic(trap: &Trap, accessor: &Accessor, instance: &Instance, place: AddrRange) -> bool {
    instance.frame.as_ref().is_some_and(|frame| !frame.call.is_return_address)
        && !trap.in_kernel
        && accessor.instruction.as_ref().is_some_and(|instruction| instruction.moves_stack)
        && trap.registers.is_some_and(|registers| arch::stack_pointer(&registers).abs_diff(place.addr) <= 8)
}

#[derive(Default)]
pub struct Assembler {
    /// Accesses whose instruction or copy may trap again.
    unfinished: Vec<Candidate>,
    finished: Waiting,
    /// Writes that did not trap, and that the instruction of a later trap has shown.
    unseen_writes: Vec<Unexplained>,
}

impl Assembler {
    /// Takes in a trap. `Ok` means that it has begun a candidate of its own.
    pub fn add(&mut self, sighting: Sighting, values: &mut Values, scene: &mut Scene) -> Result<(), Reason> {
        let Sighting { mut trap, breakpoint, instance, process, standing } = sighting;
        let (Some(range), false) = (instance.range, standing == Standing::Gone) else {
            return Err(Reason::OutOfScope);
        };
        let space = scene.tasks.kernel_space().unwrap_or(process);
        let accessor = match standing {
            Standing::Lent => {
                values.history(&instance, range, space, scene.tasks).forget();
                return Err(Reason::OutOfScope);
            }
            // The trap is reported where the return led, after some call.
            Standing::Returning => Accessor::default(),
            _ => scene.explainers.accessor(scene.tasks, process, &trap, &breakpoint),
        };
        if is_stack_traffic(&trap, &accessor, &instance, range) {
            return Err(Reason::OutOfScope);
        }
        if breakpoint.slot != range
            && values.history(&instance, range, space, scene.tasks).repeats_last_access(&trap)
        {
            return Err(Reason::Merged);
        }
        fetch_vectors(&mut trap, &accessor, scene);
        teach_holding(&trap, &accessor, &breakpoint, scene);
        self.finish(|earlier| {
            if earlier.trap.tid == trap.tid {
                !explain::continues((&earlier.trap, &earlier.accessor), (&trap, &accessor))
            } else {
                earlier.instance == instance
                    && earlier.trap.in_kernel
                    && earlier.trap.time_ns + COPY_PAUSE_NS < trap.time_ns
            }
        });
        let value = values.id_of(&instance, range, space, scene.tasks);
        let history = values.history_of(value, range);
        let is_early = history.prepare_for(&mut trap);
        let mut seen = explain::observe(&trap, &accessor, &breakpoint, range, history.value());
        let sees_every_write = scene.can.watches_kernel && breakpoint.filter.is_none();
        if crate::arch::TRAPS_BEFORE_ACCESS && sees_every_write && history.restarts_last_store(&trap, &seen) {
            return Err(Reason::Repeated);
        }
        if standing == Standing::Returning {
            seen.access = Access::Read;
            seen.touched = Some(true);
        }
        let last = if trap.after_loss { None } else { trap.previous.clone() }
            .unwrap_or_else(|| history.value().clone());
        let may_be_late = standing == Standing::Perhaps;
        let mut candidate = Candidate {
            trap,
            breakpoint,
            instance,
            range,
            process,
            space,
            accessor,
            seen,
            value: Some(value),
            awaits_rivals: false,
            is_doubted: false,
            may_be_late,
            is_early,
            has_own_registers: true,
            focus: None,
            returned: None,
            stack: None,
        };
        if candidate.has_missed(scene) {
            return Err(Reason::Neighbour);
        }
        history.count_exclusive(candidate.accessor.is_exclusive());
        if candidate.seen.access != Access::Execute {
            self.check_values(&mut candidate, (value, last), values, scene);
        }
        self.join(candidate, scene)
    }

    /// Enters an access in the history of `value`, which was `last` before it, and drops the values that a race
    /// puts in doubt: its own, and those of the accesses that wait.
    fn check_values(
        &mut self,
        candidate: &mut Candidate,
        (value, last): (ValueId, Bytes),
        values: &mut Values,
        scene: &mut Scene,
    ) {
        let range = candidate.range;
        let at_stake = values.history_of(value, range).races().bytes_at_stake(&candidate.seen.proof.span);
        let at_stake = AddrRange::of_offsets(range.addr, Some(at_stake)).unwrap_or(range);
        let company = company(candidate, at_stake, values, scene);
        let Candidate { trap, seen, instance, .. } = candidate;
        let ruling = values.history_of(value, range).record(trap, seen, company);
        candidate.awaits_rivals = company.0 == Company::Unknown;
        match ruling {
            Ruling::Alone
                if last.difference(&seen.old).is_some()
                    && !trap.in_kernel
                    && values.is_checked(instance, scene.can) =>
            {
                let unseen = Unexplained { instance: instance.clone(), old: last, new: seen.old.clone() };
                self.unseen_writes.push(unseen);
            }
            Ruling::Alone | Ruling::Plausible => {}
            Ruling::Doubted => candidate.doubt(),
            Ruling::Raced { since_ns } => {
                let assumed_ns = trap.dropped.assumed_ns;
                if seen.proof.is_contradicted
                    && (1..=trap.dropped.rival_ns).contains(&assumed_ns)
                    && assumed_ns + MAX_TRAP_DELAY_NS > trap.time_ns
                {
                    let cause = "A write was filtered by its old value just as a second thread began to write the \
                                 place, so it may have been a hit";
                    values.remark(Remark::gap(Some(instance.watch), GapKind::Thread, cause));
                }
                candidate.doubt();
                self.finished.doubt_before(candidate, since_ns);
                for other in self.unfinished.iter_mut().filter(|it| it.value == Some(value)) {
                    other.doubt();
                }
            }
        }
        // The code of its stack may be unloaded while it waits.
        if candidate.awaits_rivals {
            candidate.stack(scene);
            candidate.trap.stack = Vec::new();
        }
    }

    /// Joins `candidate` to the earlier traps of its access, and finishes it unless more may come.
    fn join(&mut self, mut candidate: Candidate, scene: &mut Scene) -> Result<(), Reason> {
        let Candidate { trap, accessor, breakpoint, range, instance, .. } = &candidate;
        let is_unfinished = trap.in_kernel && !scene.can.watches_kernel
            || explain::more_to_come(accessor, trap, *range, breakpoint.access);
        let start = self
            .unfinished
            .iter()
            .position(|first| first.trap.tid == trap.tid && first.instance == *instance);
        if let Some(index) = start {
            candidate.continue_from(self.unfinished.remove(index));
        } else if !is_unfinished && candidate.is_failed_exclusive() {
            return Err(Reason::Repeated);
        }
        if is_unfinished {
            candidate.stack(scene);
            self.unfinished.push(candidate);
        } else {
            self.finished.push(candidate);
        }
        if start.is_some() { Err(Reason::Merged) } else { Ok(()) }
    }

    /// Finishes the accesses for which `is_over` says that no further trap will come.
    pub fn finish(&mut self, is_over: impl Fn(&Candidate) -> bool) {
        for candidate in self.unfinished.extract_if(.., |candidate| is_over(candidate)) {
            self.finished.push(candidate);
        }
    }

    /// Ends the wait of the finished accesses, up to the last one for which `is_due` holds.
    pub fn release_through(&mut self, is_due: impl Fn(&Candidate) -> bool) {
        self.finished.release_through(is_due);
    }

    pub fn take_unseen_writes(&mut self) -> Vec<Unexplained> {
        std::mem::take(&mut self.unseen_writes)
    }

    pub fn is_assembling(&self, instance: &Instance) -> bool {
        self.unfinished.iter().any(|candidate| candidate.instance.watch == instance.watch)
    }

    /// The oldest access that is finished, and waits for no other thread's trap.
    pub fn next_finished(&mut self) -> Option<Candidate> {
        self.finished.pop()
    }
}
