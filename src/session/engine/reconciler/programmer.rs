//! Gives contexts the breakpoints that the planner wants, and accounts for those that they do not get.

use super::step::{ArmingStep, shares_calls};
use crate::arming::{Shortfall, WantedHooks};
use crate::model::{Context, Error, GapKind, Purpose, Remark, SpaceId, WatchId};
use crate::plan::{Assignment, system_calls_unseen};
use crate::watch::demand;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Outcome {
    pub remarks: Vec<Remark>,
    /// Where refusals are not to be gaps: why the first breakpoint that could not be set was refused.
    pub refusal: Option<Error>,
}

#[derive(Default)]
pub struct Programmer {
    /// The watches that each context has a gap for already.
    refused: FxHashMap<Context, Vec<Option<WatchId>>>,
    contexts_refused: u64,
    must_succeed: bool,
    outcome: Outcome,
}

fn kind_of(context: Context) -> (GapKind, &'static str) {
    match context {
        Context::Thread(_) => (GapKind::Thread, "threads"),
        Context::Cpu(_) => (GapKind::Cpu, "CPUs"),
    }
}

fn watches_of(assignment: &Assignment) -> BTreeSet<Option<WatchId>> {
    assignment.purposes.iter().map(|purpose| purpose.watch()).collect()
}

impl Programmer {
    pub fn begin(&mut self, must_succeed: bool) {
        self.must_succeed = must_succeed;
    }

    pub fn has_failed(&self) -> bool {
        self.outcome.refusal.is_some()
    }

    pub fn take_outcome(&mut self) -> Outcome {
        std::mem::take(&mut self.outcome)
    }

    pub fn remark(&mut self, remark: Remark) {
        self.outcome.remarks.push(remark);
    }

    pub fn forget(&mut self, context: Context) {
        self.refused.remove(&context);
    }

    pub fn contexts_refused(&self) -> u64 {
        self.contexts_refused
    }

    pub fn arm_space(&mut self, space: SpaceId, step: &mut ArmingStep) {
        let contexts = step.tasks.contexts(space).clone();
        self.set_uprobes(space, step);
        self.arm(space, contexts, step);
    }

    fn set_uprobes(&mut self, space: SpaceId, ArmingStep { table, tasks, sources, .. }: &mut ArmingStep) {
        let followed = |(watch, _)| {
            let lifecycle = table.resolved(space, watch)?.place.lifecycle.as_ref()?;
            let population = table.population(space, watch);
            let census = population.map(|it| it.census()).unwrap_or_default();
            Some(WantedHooks { watch, lifecycle, census, unprobed: population.map(|it| it.unprobed()) })
        };
        let wanted: Vec<WantedHooks> = table.placements(space).filter_map(followed).collect();
        for (watch, error) in sources.apply_hooks(space, &wanted, tasks) {
            if self.must_succeed {
                self.outcome.refusal.get_or_insert(error);
                continue;
            }
            let cause = "A function that makes or frees objects could not be hooked in some process";
            self.remark(Remark::gap(Some(watch), GapKind::Process, cause).about(&error));
            self.remark(Remark::Warning(error));
        }
    }

    pub fn arm(
        &mut self,
        space: SpaceId,
        contexts: impl IntoIterator<Item = Context>,
        step: &mut ArmingStep,
    ) {
        let ArmingStep { table, planner, tasks, sources } = step;
        let (is_uniform, shares_calls, mut last) =
            (table.is_uniform(space), shares_calls(tasks, space), None);
        for context in contexts {
            let assignments = last.take_if(|_| is_uniform).unwrap_or_else(|| {
                let plan = planner.plan(&demand(table, space, Some(context), shares_calls, planner));
                self.outcome.remarks.extend(plan.omissions);
                plan.assignments
            });
            log::debug!("space {space}, {context}: {}", describe(&assignments));
            let thread = context.tid().and_then(|tid| tasks.thread_info(tid)).unwrap_or_default();
            let (memory, threads) = tasks.memory_and_threads(space);
            let shortfall = sources.registers.apply((context, thread), &assignments, memory, threads);
            self.account_for(context, shortfall);
            last = Some(assignments);
        }
    }

    fn account_for(&mut self, context: Context, Shortfall { refused, interrupted }: Shortfall) {
        let (kind, contexts) = kind_of(context);
        for watch in interrupted.iter().flat_map(watches_of) {
            let cause = format!("Some {contexts} were running while their breakpoints were rearranged");
            self.outcome.remarks.push(Remark::gap(watch, kind.clone(), cause).about(context));
        }
        for (assignment, error) in refused {
            if assignment.is_spare() {
                let instances = assignment.purposes.iter().filter_map(Purpose::watched);
                self.outcome.remarks.extend(instances.map(|instance| system_calls_unseen(instance)));
                continue;
            }
            if self.must_succeed {
                self.outcome.refusal.get_or_insert(error);
                continue;
            }
            for watch in watches_of(&assignment) {
                self.left_unarmed(context, watch, &error);
            }
        }
    }

    /// Accounts for a context that is without a watch's breakpoints, or without all of them.
    pub fn left_unarmed(&mut self, context: Context, watch: Option<WatchId>, error: &Error) {
        // One warning stands for all: the gap has their number.
        if self.contexts_refused == 0 {
            self.outcome.remarks.push(Remark::Warning(error.clone()));
        }
        let known = self.refused.entry(context).or_default();
        self.contexts_refused += u64::from(known.is_empty());
        if !known.contains(&watch) {
            known.push(watch);
            let (kind, contexts) = kind_of(context);
            let cause = format!("Some {contexts} could not be armed, so their accesses were not seen");
            self.outcome.remarks.push(Remark::gap(watch, kind, cause).about(error));
        }
    }
}

fn describe(assignments: &[Assignment]) -> String {
    let describe = |Assignment { breakpoint, .. }: &Assignment| {
        let slot = breakpoint.slot;
        format!("{:#x}/{}:{} {:?}", slot.addr, slot.len, breakpoint.access.letters(), breakpoint.response)
    };
    format!("[{}]", assignments.iter().map(describe).collect::<Vec<_>>().join(", "))
}
