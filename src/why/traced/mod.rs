//! Explains a failure from a trace of every instruction of its process.
//!
//! One replay runs the tags, which find the violations of a block's bounds and lifetime that have reached the failure.
//! If none has, and the program has free lists, another does the same for the cells of those. The same replays leave
//! a tape, along which the bad value is followed back. A last replay visits the accesses that the answer names.
//!
//! | File | Job |
//! |---|---|
//! | `tracer` | Takes in the trace |
//! | `start` | Tells what the failure came from |
//! | `violation` | The facts of a violation that the tags have found |
//! | `suspects`, `nulls` | The facts for the other proofs, and for the chain |
//! | `visits` | Stops a replay at the accesses that those need |

mod nulls;
mod start;
mod suspects;
mod tracer;
mod violation;
mod visits;

use super::WhyRequest;
use super::proofs::{Cause, Chain, PastCall, Proof, Reach, Symptom, SymptomKind, Time, proven, site};
use super::questions::question::Setback;
use super::questions::runner::{Runner, Traceable};
use super::tags::{FailingThread, FreeLists, TagMachine};
use super::tape::{Functions, Stretches};
use crate::model::{Error, Record};
use start::Start;
use std::cell::RefCell;
use std::rc::Rc;
use suspects::Suspects;
use tracer::{Job, Moment, TraceIntake};
use violation::PlannedViolation;
use visits::{StackId, Visits};

/// The most replays that fetch parts of the trace which were too old to be kept.
const MAX_FETCHES: usize = 3;

/// What an investigation has found.
pub struct Findings {
    /// The writes that the bad value has passed through. Without a proof, they are yet to be judged.
    pub chain: Chain,
    pub proof: Option<Proof>,
    /// Without a proof: a violation that has changed the program's way, and is not shown to have led to the failure.
    pub lead: Option<Proof>,
}

/// The visits that the answer needs.
struct VisitPlan {
    visits: Visits,
    suspects: Option<Suspects>,
    /// The violation that is the cause unless the suspects have an overrun. Without suspects, it is the cause.
    cause: Option<PlannedViolation>,
    lead: Option<PlannedViolation>,
    /// The failing thread's calls, if its stack could not be unwound.
    stack: Option<StackId>,
}

pub enum TraceOutcome {
    Found(Findings),
    /// The process has run more instructions than were allowed.
    TooLong,
    /// The run cannot be traced, or the question needs what only watchpoints see: the values that tell the writes to a
    /// bit-field apart, or the writes of other processes to shared memory.
    Unfit,
}

/// Investigates the failure, unless its process runs more than `most_steps` instructions.
pub fn trace(
    request: &WhyRequest,
    runner: &mut Runner,
    symptom: &mut Symptom,
    most_steps: Time,
) -> Result<TraceOutcome, Setback> {
    let is_of_bit_field = symptom.layout.as_ref().is_some_and(|layout| layout.bits.is_some());
    let Some(failed) = runner.traceable().filter(|_| !is_of_bit_field) else {
        return Ok(TraceOutcome::Unfit);
    };
    let stretches = Stretches::new(Functions::new(failed.mappings.clone(), &request.pools));
    let tracer = Rc::new(RefCell::new(TraceIntake::new(stretches)));
    let answer = TracedInvestigation { runner, symptom, failed, tracer: tracer.clone(), most_steps }.answer();
    if tracer.borrow().time() > most_steps {
        return Ok(TraceOutcome::TooLong);
    }
    Ok(answer?.map_or(TraceOutcome::Unfit, TraceOutcome::Found))
}

struct TracedInvestigation<'a, 'b> {
    runner: &'b mut Runner<'a>,
    symptom: &'b mut Symptom,
    failed: Traceable,
    tracer: Rc<RefCell<TraceIntake>>,
    most_steps: Time,
}

impl TracedInvestigation<'_, '_> {
    /// `None` if the bad value has passed through memory that other processes share.
    fn answer(mut self) -> Result<Option<Findings>, Setback> {
        let (mut machine, mut thread) = self.run_tags(FreeLists::default(), "tracing every instruction")?;
        if let Some(name) = self.tracer.borrow().stretches.functions.missing_name() {
            let error = Error::new(format!("--allocator: the failing program has no function `{name}`"));
            return Err(error
                .with_hint("give two functions that have symbols, and that the compiler has not inlined")
                .into());
        }
        // A call through a list's next pointer shows that the push has overwritten a function pointer, as a pool's does.
        let start = Start { symptom: self.symptom, thread: &thread };
        start
            .writer_of_target(&self.tracer.borrow().reader())
            .into_iter()
            .for_each(|pc| machine.free_lists.add_pool(pc));
        if self.direct_cause(&thread).is_none()
            && let Some(lists) = machine.free_lists.found()
        {
            drop(machine);
            (machine, thread) = self.run_tags(lists, "following the program's own pools")?;
        }
        let mut plan = self.plan(&machine, &thread)?;
        let (moments, tracer) = (plan.visits.moments(), self.tracer.clone());
        self.replay(Job::Visit(Vec::new()), moments, "looking at the accesses on the way", |thread, due| {
            plan.visits.take_stop(thread, due, &tracer.borrow());
        })?;
        Ok(self.conclude(&plan))
    }

    /// Traces the whole run. Returns the tags at its failure, and what they say about the failing thread.
    fn run_tags(
        &mut self,
        lists: FreeLists,
        purpose: &str,
    ) -> Result<(Box<TagMachine>, FailingThread), Setback> {
        self.tracer.borrow_mut().begin(Job::Tag(TagMachine::new(lists).into()), Vec::new());
        let (tracer, most_steps) = (self.tracer.clone(), self.most_steps);
        let is_too_long = Rc::new(move || tracer.borrow().time() > most_steps);
        self.runner.trace_to_failure(self.tracer.clone(), is_too_long.clone(), purpose)?;
        // A run may pass the limit and end between two checks, and the answer must not depend on that.
        if is_too_long() {
            return Err(Setback::Interrupted);
        }
        let (mut tracer, tid) = (self.tracer.borrow_mut(), self.failed.tid);
        let fault = tracer.last_fault(tid).filter(|_| self.failed.is_fault);
        let Job::Tag(mut machine) = tracer.take_job() else {
            unreachable!("this replay's job was to run the tags")
        };
        machine.switch_to(tid);
        let mut thread = fault.unwrap_or_else(|| machine.failing_thread());
        if self.symptom.kind == SymptomKind::Value {
            let asked = self.symptom.layout.as_ref().and(self.symptom.reads.first());
            let in_register = self.symptom.register.filter(|_| self.symptom.call.is_none());
            let operand = asked
                .and_then(|read| machine.cause_in(read.load.range))
                .or_else(|| machine.cause_in_register(in_register?));
            thread.reach = Reach { operand, ..Reach::default() };
        }
        log::debug!("the failure at {} is reached by {:#x?}", thread.time, thread.reach);
        Ok((machine, thread))
    }

    fn direct_cause(&self, thread: &FailingThread) -> Option<Cause> {
        let tested_at = Start { symptom: self.symptom, thread }
            .tested(&self.tracer.borrow().reader())
            .map(|step| step.time);
        thread.reach.direct_cause(self.symptom.kind, tested_at).cloned()
    }

    /// Makes a replay that ends at the last of `moments`. `look` gets the thread that is held at each.
    fn replay(
        &mut self,
        job: Job,
        moments: Vec<Moment>,
        purpose: &str,
        mut look: impl FnMut(&mut super::questions::StoppedThread, &[Moment]),
    ) -> Result<Job, Setback> {
        let tracer = &self.tracer;
        tracer.borrow_mut().begin(job, moments);
        if tracer.borrow().has_moments() {
            self.runner.trace_with_stops(
                tracer.clone(),
                purpose,
                &|| tracer.borrow().is_waiting(),
                |watched| {
                    let due = tracer.borrow_mut().take_due();
                    if let Some((mut thread, due)) =
                        due.and_then(|(tid, due)| Some((watched.stopped(tid)?, due)))
                    {
                        look(&mut thread, &due);
                    }
                    tracer.borrow().has_moments()
                },
            )?;
        }
        Ok(tracer.borrow_mut().take_job())
    }

    /// Reads the tape, and has further replays fetch what that has missed.
    fn plan(&mut self, machine: &TagMachine, thread: &FailingThread) -> Result<VisitPlan, Setback> {
        for _ in 0..MAX_FETCHES {
            let (plan, missed) = self.plan_from_tape(machine, thread);
            if missed.is_empty() {
                return Ok(plan);
            }
            log::debug!("the tape lacks {missed:x?}");
            let (fetch, end) = self.tracer.borrow().tape.fetch(missed);
            if let Job::Fetch(fetch) =
                self.replay(Job::Fetch(fetch), vec![(None, end)], "going further back", |_, _| {})?
            {
                self.tracer.borrow_mut().tape.take_in(fetch);
            }
        }
        Ok(self.plan_from_tape(machine, thread).0)
    }

    fn plan_from_tape(
        &self,
        machine: &TagMachine,
        thread: &FailingThread,
    ) -> (VisitPlan, Vec<super::tape::Wanted>) {
        let (tracer, start, mut visits) =
            (self.tracer.borrow(), Start { symptom: self.symptom, thread }, Visits::default());
        let (tape, direct) = (tracer.reader(), self.direct_cause(thread));
        let suspects = direct.is_none().then(|| Suspects::new(start, (&tape, machine), &mut visits));
        let misled_by = suspects.as_ref().and_then(|suspects| suspects.misled_by.as_ref());
        let cause = direct.as_ref().or(thread.reach.indirect_cause(self.symptom.kind)).or(misled_by);
        let lead = machine.influence(thread.time).filter(|_| cause.is_none());
        let [cause, lead] = [cause, lead.as_ref()].map(|cause| {
            let own = start
                .fault()
                .zip(start.faulting_access())
                .filter(|_| cause.is_some_and(|cause| cause.violation.access.time == thread.time));
            let own_pointer = own.and_then(|((operation, _), (index, _))| operation.base_of(index));
            Some(PlannedViolation::new(cause?, own_pointer, &tape, &mut visits))
        });
        let mut stack = None;
        if let Record::Crash(crash) = &self.symptom.record
            && crash
                .stack
                .as_ref()
                .is_some_and(|stack| stack.truncated && stack.frames.len() <= thread.return_addresses.len())
        {
            let pc = crash.ip.unwrap_or_default();
            visits.add_moment((thread.tid, thread.time - u64::from(thread.fault.is_none())));
            stack = visits.add_stack(&PastCall {
                pc,
                returns_to: thread.return_addresses.clone(),
                ..PastCall::default()
            });
        }
        (VisitPlan { visits, suspects, cause, lead, stack }, tape.take_missed())
    }

    /// Chooses among the proofs. Each comes before those that its own violation can bring about.
    fn conclude(
        &mut self,
        VisitPlan { visits, suspects, cause, lead, stack }: &VisitPlan,
    ) -> Option<Findings> {
        if let Record::Crash(crash) = &mut self.symptom.record
            && let Some((old, new)) = crash.stack.clone().zip(visits.stack(*stack))
        {
            crash.note = crash.note.as_ref().map(|note| note.replacen(&site(&old), &site(&new), 1));
            crash.stack = Some(new);
        }
        let (mut chain, mut copies) =
            (Chain::of(self.symptom), Chain { links: Vec::new(), ..Chain::of(self.symptom) });
        let cause = cause.as_ref().and_then(|cause| cause.seen(visits, &mut copies));
        let cause = cause.map(|seen| Findings {
            chain: copies.clone(),
            proof: Some(Proof::Violation(seen.into())),
            lead: None,
        });
        let Some(suspects) = suspects else { return cause };
        suspects.fill(&mut chain, visits);
        if suspects.has_shared_memory(visits) {
            return cause;
        } else if proven(&chain).is_some() {
            return Some(Findings { chain, proof: None, lead: None });
        } else if cause.is_some() {
            return cause;
        }
        let proof = suspects
            .overrun(visits)
            .or_else(|| self.symptom.recursion())
            .or_else(|| suspects.clobbered_register(visits))
            .or_else(|| suspects.wrong_type(visits))
            .or_else(|| suspects.null(visits));
        let lead = lead
            .as_ref()
            .and_then(|lead| lead.seen(visits, &mut copies))
            .map(|seen| Proof::Violation(seen.into()));
        Some(Findings { chain, proof, lead })
    }
}
