//! The one place where debug registers are brought in line with the watch table.

use crate::arming::{Arming, Shortfall};
use crate::model::{Context, Error, GapKind, Remark, SpaceId, WatchId};
use crate::plan::{Assignment, MAX_SHARING_THREADS, Planner};
use crate::target::Tasks;
use crate::watch::{Entry, Table};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// How often every thread is armed afresh, in the hope that no new one turns up meanwhile.
const ATTEMPTS: usize = 200;

#[derive(Default)]
pub struct Outcome {
    pub remarks: Vec<Remark>,
    /// Where refusals are not to be gaps: why the first breakpoint that could not be set was refused.
    pub refusal: Option<Error>,
}

#[derive(Default)]
pub struct Reconciler {
    /// What must be planned again: whole spaces, and single contexts.
    spaces: BTreeSet<SpaceId>,
    contexts: BTreeSet<(SpaceId, Context)>,
    /// The watches that have been placed since the last time.
    placed: Vec<WatchId>,
    /// Where breakpoints are inherited: since they were last set afresh, a thread has come that has
    /// none of its own.
    has_heirs: bool,
    /// When they were last set afresh.
    armed_at: u64,
    /// The watches that each context has a gap for already.
    refused: FxHashMap<Context, Vec<Option<WatchId>>>,
    contexts_refused: u64,
    /// The caller takes back what cannot be armed, so that leaves no gap.
    must_succeed: bool,
    outcome: Outcome,
}

/// What reconciling reads, and the registers that it sets.
pub struct Parts<'a> {
    pub table: &'a Table,
    pub planner: &'a Planner,
    pub tasks: &'a mut Tasks,
    pub arming: &'a mut Arming,
}

fn shares_calls(tasks: &Tasks, space: SpaceId) -> bool {
    tasks.contexts(space).len() <= MAX_SHARING_THREADS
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

impl Reconciler {
    /// Notes what the table's changes have made out of date.
    pub fn follow(&mut self, journal: &[Entry], tasks: &Tasks) {
        for entry in journal {
            match entry {
                Entry::Began { instance, .. } | Entry::Ended(instance, _) => {
                    let space = instance.space;
                    let is_shared = || {
                        instance.frame.is_some()
                            && tasks.find_space(space).is_some()
                            && shares_calls(tasks, space)
                    };
                    match instance.owner {
                        Some(owner) if !is_shared() => self.contexts.insert((space, owner)),
                        _ => self.spaces.insert(space),
                    };
                }
                Entry::Placed(space, watch) => {
                    self.spaces.insert(*space);
                    self.placed.push(*watch);
                }
                Entry::HooksChanged(space) => drop(self.spaces.insert(*space)),
                Entry::Renewed(_) | Entry::Enabled(_) | Entry::Disarmed { .. } | Entry::Retracted(_) => {}
            }
        }
    }

    /// For a context that is new, or has lost its breakpoints.
    pub fn context_started(&mut self, space: SpaceId, context: Context, tasks: &Tasks) {
        self.contexts.insert((space, context));
        // From now on the others must do without each other's calls.
        if tasks.contexts(space).len() == MAX_SHARING_THREADS + 1 {
            self.spaces.insert(space);
        }
    }

    pub fn context_ended(&mut self, space: SpaceId, context: Context, parts: &mut Parts) {
        self.refused.remove(&context);
        if parts.tasks.contexts(space).len() == MAX_SHARING_THREADS {
            self.spaces.insert(space);
        }
        if parts.planner.capabilities().inherits {
            // Its events stay open, for the sake of the threads that have inherited them.
            self.has_heirs = true;
        } else {
            parts.arming.forget(context);
        }
    }

    /// How many threads or CPUs have gone without some breakpoint.
    pub fn contexts_refused(&self) -> u64 {
        self.contexts_refused
    }

    /// A thread that was made at `time` has whatever its parent had then.
    pub fn thread_inherited(&mut self, time: u64, is_process: bool, table: &Table) {
        self.has_heirs = true;
        // A thread would have been found by listing, but a process is known only by its record.
        if is_process && time <= self.armed_at {
            self.spaces.extend(table.spaces());
            self.placed = table.enabled();
            let cause =
                "A process was forked just as the watches were armed, and ran for a moment without them";
            self.outcome.remarks.push(Remark::gap(None, GapKind::Process, cause));
        }
    }

    /// Plans and arms each space and context that is out of date, once.
    pub fn reconcile(&mut self, must_succeed: bool, parts: &mut Parts) -> Outcome {
        self.must_succeed = must_succeed;
        let (spaces, contexts) = (std::mem::take(&mut self.spaces), std::mem::take(&mut self.contexts));
        let placed = std::mem::take(&mut self.placed);
        if parts.planner.capabilities().inherits {
            if !spaces.is_empty() {
                self.reconcile_inherited(&spaces, &placed, parts);
            }
            return std::mem::take(&mut self.outcome);
        }
        for &space in &spaces {
            self.arm_space(space, parts);
        }
        for (space, context) in contexts.into_iter().filter(|(space, _)| !spaces.contains(space)) {
            if parts.tasks.find_space(space).is_some() && parts.tasks.contexts(space).contains(&context) {
                self.arm(space, [context], parts);
            }
        }
        std::mem::take(&mut self.outcome)
    }

    /// A thread that tripline has not armed itself may or may not have inherited a breakpoint. Only
    /// arming every thread afresh, until no new one turns up, covers each exactly once.
    fn reconcile_inherited(&mut self, spaces: &BTreeSet<SpaceId>, placed: &[WatchId], parts: &mut Parts) {
        let table = parts.table;
        if placed.is_empty() && self.has_heirs {
            let is_wanted = |watch: Option<WatchId>| watch.is_some_and(|watch| table.is_enabled(watch));
            return parts.arming.retain(|purpose| is_wanted(purpose.watch()), parts.tasks.threads());
        }
        if !self.has_heirs {
            spaces.iter().for_each(|&space| self.arm_space(space, parts));
        }
        if placed.is_empty() {
            return;
        }
        let mut attempts = 0;
        while parts.tasks.adopt_living_threads() | std::mem::take(&mut self.has_heirs) {
            attempts += 1;
            if attempts > ATTEMPTS {
                let cause =
                    "Threads kept starting while the watches were armed, and some may have been missed";
                self.outcome.remarks.push(Remark::gap(None, GapKind::Thread, cause));
                break;
            }
            parts.arming.retain(|_| false, parts.tasks.threads());
            table.spaces().into_iter().for_each(|space| self.arm_space(space, parts));
        }
        self.armed_at = parts.tasks.now();
        for watch in table.enabled().into_iter().filter(|watch| attempts > 0 && !placed.contains(watch)) {
            let cause =
                "Every thread had to be armed afresh for another watch, and for that moment nothing was seen";
            self.outcome.remarks.push(Remark::gap(Some(watch), GapKind::Thread, cause));
        }
    }

    fn arm_space(&mut self, space: SpaceId, parts: &mut Parts) {
        if parts.tasks.find_space(space).is_some() {
            let contexts = parts.tasks.contexts(space).clone();
            self.arm(space, contexts, parts);
        }
    }

    fn arm(&mut self, space: SpaceId, contexts: impl IntoIterator<Item = Context>, parts: &mut Parts) {
        let Parts { table, planner, tasks, arming } = parts;
        let (is_uniform, shares_calls, mut last) =
            (table.is_uniform(space), shares_calls(tasks, space), None);
        for context in contexts {
            let assignments = last.take_if(|_| is_uniform).unwrap_or_else(|| {
                let plan = planner.plan(&table.demand(space, context, shares_calls));
                self.outcome.remarks.extend(plan.omissions);
                plan.assignments
            });
            log::debug!("space {space}, {context}: {}", describe(&assignments));
            let thread = context.tid().and_then(|tid| tasks.thread_info(tid)).unwrap_or_default();
            let (memory, threads) = tasks.memory_and_threads(space);
            let shortfall = arming.apply((context, thread), &assignments, memory, threads);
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
