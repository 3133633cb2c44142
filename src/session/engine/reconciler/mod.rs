//! The one place where debug registers are brought in line with the watch table.

mod inheritance;
mod programmer;
mod step;

pub use programmer::Outcome;
pub use step::ArmingStep;

use crate::arming::Arming;
use crate::model::{Context, Error, SpaceId, Tid, WatchId};
use crate::plan::MAX_SHARING_THREADS;
use crate::target::Tasks;
use crate::watch::Entry;
use inheritance::Inheritance;
use programmer::Programmer;
use std::collections::BTreeSet;
use step::shares_calls;

#[derive(Default)]
pub struct Reconciler {
    /// What must be planned again: whole spaces, and single contexts.
    spaces: BTreeSet<SpaceId>,
    contexts: BTreeSet<(SpaceId, Context)>,
    /// The watches that have been placed since the last time.
    placed: BTreeSet<(SpaceId, WatchId)>,
    programmer: Programmer,
    inheritance: Inheritance,
}

impl Reconciler {
    /// Notes what the table's changes have made out of date.
    fn note_outdated(&mut self, journal: &[Entry], tasks: &Tasks) {
        for entry in journal {
            match entry {
                Entry::Began { instance, .. } | Entry::Ended(instance, _) => {
                    let space = instance.space;
                    // Breakpoints that are inherited can be changed only for a whole family.
                    if instance.whole().is_some() && matches!(entry, Entry::Began { .. }) {
                        self.placed.insert((space, instance.watch));
                    }
                    let is_shared = || {
                        instance.frame().is_some()
                            && tasks.find_space(space).is_some()
                            && shares_calls(tasks, space)
                    };
                    match instance.owner() {
                        Some(owner) if !is_shared() && !instance.is_wide() => {
                            self.contexts.insert((space, owner))
                        }
                        _ => self.spaces.insert(space),
                    };
                }
                Entry::Placed(space, watch) => {
                    self.spaces.insert(*space);
                    self.placed.insert((*space, *watch));
                }
                Entry::HooksChanged(space) => drop(self.spaces.insert(*space)),
                Entry::CallsChanged(space, tid) => self.contexts.extend([(*space, Context::Thread(*tid))]),
                Entry::Disabled => self.inheritance.note_disabled(),
                Entry::Renewed(_) | Entry::Enabled(_) | Entry::Disarmed { .. } => {}
            }
        }
    }

    /// Begins and ends the wide instances of `journal`. New ones come first, so that bytes which go from
    /// one to the next are never uncovered.
    fn follow_wide(journal: &[Entry], step: &mut ArmingStep) {
        for entry in journal {
            match entry {
                Entry::Began { instance, heir_of }
                    if instance.is_wide() && instance.range.is_some() && step.table.is_live(instance) =>
                {
                    step.sources.begin(instance, *heir_of, step.planner.capabilities(), step.tasks);
                }
                Entry::Renewed(instance) if instance.is_wide() => step.sources.renew(instance, step.tasks),
                _ => {}
            }
        }
        for entry in journal {
            if let Entry::Ended(instance, _) = entry
                && instance.is_wide()
            {
                step.sources.end(instance, step.tasks);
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

    /// The whole space must be planned and armed again.
    pub fn outdate(&mut self, space: SpaceId) {
        self.spaces.insert(space);
    }

    pub fn context_ended(&mut self, space: SpaceId, context: Context, step: &mut ArmingStep) {
        self.programmer.forget(context);
        if step.inherits() {
            return self.inheritance.context_ended(space, context, &mut step.sources.registers);
        }
        step.sources.registers.forget(context);
        if step.tasks.contexts(space).len() == MAX_SHARING_THREADS {
            self.spaces.insert(space);
        }
    }

    /// `child` was made at `time`, and has whatever its parent had then.
    pub fn inherited(&mut self, time: u64, parent: (SpaceId, Tid), child: (SpaceId, Tid)) {
        self.inheritance.add_heir(time, parent, child);
    }

    /// A process that is not traced has called exec.
    pub fn note_exec(&mut self, time: u64, space: SpaceId) {
        self.inheritance.note_exec(time, space);
    }

    pub fn space_ended(&mut self, space: SpaceId, arming: &mut Arming) {
        self.inheritance.space_ended(space, arming);
    }

    /// Every thread is a context by now, and is to have breakpoints of its own in place of inherited ones.
    pub fn stop_inheriting(&mut self, step: &mut ArmingStep) {
        step.sources.registers.stop_inheriting(step.tasks.threads());
        self.inheritance = Inheritance::default();
        self.spaces.extend(step.table.spaces());
    }

    /// Accounts for a context that has lost all its breakpoints.
    pub fn left_unarmed(&mut self, context: Context, error: &Error) {
        self.programmer.left_unarmed(context, None, error);
    }

    /// How many threads or CPUs have gone without some breakpoint.
    pub fn contexts_refused(&self) -> u64 {
        self.programmer.contexts_refused()
    }

    /// Plans and arms each space and context that is out of date, once. With `must_succeed` the caller
    /// takes back what cannot be armed, so that leaves no gap.
    pub fn reconcile(&mut self, journal: &[Entry], must_succeed: bool, step: &mut ArmingStep) -> Outcome {
        self.note_outdated(journal, step.tasks);
        Self::follow_wide(journal, step);
        let (mut spaces, contexts) = (std::mem::take(&mut self.spaces), std::mem::take(&mut self.contexts));
        let placed = std::mem::take(&mut self.placed);
        spaces.retain(|&space| step.table.has_space(space));
        self.programmer.begin(must_succeed);
        if step.inherits() {
            self.inheritance.reconcile(&spaces, &placed, &mut self.programmer, step);
            return self.programmer.take_outcome();
        }
        for &space in &spaces {
            self.programmer.arm_space(space, step);
        }
        for (space, context) in contexts.into_iter().filter(|(space, _)| !spaces.contains(space)) {
            if step.table.has_space(space) && step.tasks.contexts(space).contains(&context) {
                self.programmer.arm(space, [context], step);
            }
        }
        self.programmer.take_outcome()
    }
}
