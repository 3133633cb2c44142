//! Works out what a trap did to its place, and joins the traps of one access.

use super::candidate::Candidate;
use super::company::company;
use super::presence::{Presence, is_stack_traffic};
use super::waiting::Waiting;
use crate::arch;
use crate::arming::SlotDifference;
use crate::explain::{self, Accessor};
use crate::hits::Views;
use crate::hits::ledger::Reason;
use crate::hits::values::{Company, Ruling, Values};
use crate::model::{Access, AddrRange, Bytes, GapKind, Instance, Remark, SpaceId, Trap, ValueId};
use crate::plan::{Breakpoint, MAX_TRAP_DELAY_NS, Response, SiteFacts};
use std::rc::Rc;

/// A kernel copy that another thread's trap comes this long after is taken to be over.
const COPY_PAUSE_NS: u64 = 50_000;

/// A trap, with one of the instances that it may be an access to.
pub struct TrapOnInstance {
    pub trap: Trap,
    pub breakpoint: Rc<Breakpoint>,
    pub instance: Rc<Instance>,
    pub process: SpaceId,
    pub presence: Presence,
}

/// Vector registers cost a system call, so they are read only for an instruction that stores one.
fn fetch_vectors(trap: &mut Trap, accessor: &Accessor, views: &mut Views) {
    let uses_vector = accessor.instruction.as_ref().is_some_and(|instruction| {
        instruction.operands.iter().any(|operand| matches!(operand.data, Some(arch::Operand::Vector { .. })))
    });
    if (uses_vector || accessor.has_lanes()) && trap.held && !trap.in_kernel && trap.vectors.is_none() {
        // The record of a trap can be read before its thread has reached the stop.
        views.target.stop(trap.tid);
        trap.vectors = views.target.threads().vectors(trap.tid).map(Box::new);
    }
}

/// Tells the kernel's program whether to hold a thread at this instruction, which it must do only for a mask.
fn teach_holding(trap: &Trap, accessor: &Accessor, breakpoint: &Breakpoint, views: &mut Views) {
    if breakpoint.response != Response::Hold
        && (trap.held || accessor.has_lanes())
        && let Some((filter, registers)) = views.sources.kernel_filter().zip(trap.registers)
    {
        filter.learn(
            trap.breakpoint,
            breakpoint,
            registers.pc_addr(),
            SiteFacts::passing_up(accessor.has_lanes()),
        );
    }
}

#[derive(Default)]
pub struct Assembler {
    /// Accesses whose instruction or copy may trap again.
    unfinished: Vec<Candidate>,
    finished: Waiting,
    /// A write that did not trap, and that the instruction of the latest trap has shown.
    unseen_write: Option<SlotDifference>,
}

impl Assembler {
    /// Takes in a trap. `Ok` means that it has begun a candidate of its own.
    pub fn add(
        &mut self,
        trapped: TrapOnInstance,
        values: &mut Values,
        views: &mut Views,
    ) -> Result<(), Reason> {
        let TrapOnInstance { mut trap, breakpoint, instance, process, presence } = trapped;
        let (Some(range), false) = (instance.range, presence == Presence::Gone) else {
            return Err(Reason::OutOfScope);
        };
        let space = views.target.kernel_space().unwrap_or(process);
        let accessor = match presence {
            Presence::Lent => {
                values.history(&instance, range, space, &views.target).forget();
                return Err(Reason::OutOfScope);
            }
            // The trap is reported where the return led, after some call.
            Presence::Returning => Accessor::default(),
            _ => views.target.accessor(process, &trap, &breakpoint),
        };
        if is_stack_traffic(&trap, &accessor, &instance, range) {
            return Err(Reason::OutOfScope);
        }
        if breakpoint.slot != range
            && values.history(&instance, range, space, &views.target).repeats_last_access(&trap)
        {
            return Err(Reason::Merged);
        }
        fetch_vectors(&mut trap, &accessor, views);
        teach_holding(&trap, &accessor, &breakpoint, views);
        self.finish(|earlier| {
            if earlier.trap.tid == trap.tid {
                !explain::continues((&earlier.trap, &earlier.accessor), (&trap, &accessor))
            } else {
                earlier.instance == instance
                    && earlier.trap.in_kernel
                    && earlier.trap.time_ns + COPY_PAUSE_NS < trap.time_ns
            }
        });
        let value = values.id_of(&instance, range, space, &views.target);
        let history = values.history_of(value, range);
        let is_early = history.prepare_for(&mut trap);
        let mut seen = explain::observe(&trap, &accessor, &breakpoint, range, history.value());
        let sees_every_write = views.can.watches_kernel() && breakpoint.filter.is_none();
        if arch::TRAPS_BEFORE_ACCESS && sees_every_write && history.restarts_last_store(&trap, &seen) {
            return Err(Reason::Repeated);
        }
        if presence == Presence::Returning {
            seen.access = Access::Read;
            seen.touched = Some(true);
        }
        let last = if trap.after_loss { None } else { trap.previous.clone() }
            .unwrap_or_else(|| history.value().clone());
        let may_be_late = presence == Presence::Perhaps;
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
        if candidate.has_missed(views) {
            return Err(Reason::Neighbour);
        }
        history.count_exclusive(candidate.accessor.is_exclusive());
        if candidate.seen.access != Access::Execute {
            self.check_values(&mut candidate, (value, last), values, views);
        }
        self.join(candidate, views)
    }

    /// Enters an access in the history of `value`, which was `last` before it, and drops the values that a race
    /// puts in doubt: its own, and those of the accesses that wait.
    fn check_values(
        &mut self,
        candidate: &mut Candidate,
        (value, last): (ValueId, Bytes),
        values: &mut Values,
        views: &mut Views,
    ) {
        let range = candidate.range;
        let at_stake = values.history_of(value, range).races().bytes_at_stake(&candidate.seen.proof.span);
        let at_stake = AddrRange::of_offsets(range.addr, Some(at_stake)).unwrap_or(range);
        let company = company(candidate, at_stake, values, views);
        let Candidate { trap, seen, instance, .. } = candidate;
        let ruling = values.history_of(value, range).record(trap, seen, company);
        candidate.awaits_rivals = company.0 == Company::Unknown;
        match ruling {
            Ruling::Alone
                if last.difference(&seen.old).is_some()
                    && !trap.in_kernel
                    && values.is_checked(instance, views.can) =>
            {
                self.unseen_write = Some(SlotDifference::new(instance, last, seen.old.clone()));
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
                    views.remark([Remark::gap(Some(instance.watch), GapKind::Thread, cause)]);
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
            candidate.stack(&mut views.target);
            candidate.trap.stack = Vec::new();
        }
    }

    /// Joins `candidate` to the earlier traps of its access, and finishes it unless more may come.
    fn join(&mut self, mut candidate: Candidate, views: &mut Views) -> Result<(), Reason> {
        let Candidate { trap, accessor, breakpoint, range, instance, .. } = &candidate;
        let is_unfinished = trap.in_kernel && !views.can.watches_kernel()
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
            candidate.stack(&mut views.target);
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

    pub fn take_unseen_write(&mut self) -> Option<SlotDifference> {
        self.unseen_write.take()
    }

    pub fn has_waiting(&self) -> bool {
        !self.finished.is_empty()
    }

    pub fn is_assembling(&self, instance: &Instance) -> bool {
        self.unfinished.iter().any(|candidate| candidate.instance.watch == instance.watch)
    }

    /// The oldest access that is finished, and waits for no other thread's trap.
    pub fn next_finished(&mut self) -> Option<Candidate> {
        self.finished.pop()
    }
}
