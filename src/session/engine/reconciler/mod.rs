//! Brings the breakpoints in line with the watch table. No other part of the engine sets or removes one.
//!
//! The [`Reconciler`] notes which spaces and contexts the table's journal, and the target's events, have made out of
//! date. It then begins and ends the wide instances, and plans and arms each space and context once. The threads of an
//! untraced target cannot be armed one by one, which `inheritance` deals with. Reporting what could not be armed is
//! left to the caller, which owns the [`ArmingAccount`].

mod bulk;
mod inheritance;
mod step;

pub use step::{ArmingAccount, ArmingStep};

use crate::model::{Context, SpaceId, WatchId};
use crate::plan::MAX_SHARING_THREADS;
use crate::target::Tasks;
use crate::watch::JournalEntry;
use inheritance::Inheritance;
use std::collections::BTreeSet;
use step::shares_calls;

#[derive(Default)]
pub struct Reconciler {
    /// What must be planned again: whole spaces, and single contexts.
    spaces: BTreeSet<SpaceId>,
    contexts: BTreeSet<(SpaceId, Context)>,
    /// The watches that have been placed since the last reconciling.
    placed: BTreeSet<(SpaceId, WatchId)>,
    pub inheritance: Inheritance,
}

impl Reconciler {
    /// Notes what the table's changes have made out of date.
    fn note_outdated(&mut self, journal: &[JournalEntry], tasks: &Tasks) {
        for entry in journal {
            match entry {
                JournalEntry::Began { instance, .. } | JournalEntry::Ended(instance, _) => {
                    let space = instance.space;
                    // Breakpoints that are inherited can be changed only for a whole family.
                    if instance.whole().is_some() && matches!(entry, JournalEntry::Began { .. }) {
                        self.placed.insert((space, instance.watch));
                    }
                    let is_shared = instance.frame().is_some()
                        && tasks.find_space(space).is_some()
                        && shares_calls(tasks, space);
                    match instance.owner() {
                        Some(owner) if !is_shared && !instance.is_wide() => {
                            self.contexts.insert((space, owner))
                        }
                        _ => self.spaces.insert(space),
                    };
                }
                JournalEntry::Placed(space, watch) => {
                    self.spaces.insert(*space);
                    self.placed.insert((*space, *watch));
                }
                JournalEntry::HooksChanged(space) => drop(self.spaces.insert(*space)),
                JournalEntry::CallsChanged(space, tid) => {
                    self.contexts.extend([(*space, Context::Thread(*tid))])
                }
                JournalEntry::Disabled => self.inheritance.has_disabled = true,
                JournalEntry::Renewed(_) | JournalEntry::Enabled(_) | JournalEntry::Disarmed { .. } => {}
            }
        }
    }

    /// Begins and ends the wide instances of `journal`. New ones come first, so that bytes which go from
    /// one to the next are never uncovered.
    fn follow_wide(journal: &[JournalEntry], step: &mut ArmingStep) {
        for entry in journal {
            match entry {
                JournalEntry::Began { instance, inherited_from }
                    if instance.is_wide() && instance.range.is_some() && step.table.is_live(instance) =>
                {
                    step.sources.begin(
                        &step.table.wanted(instance),
                        *inherited_from,
                        step.planner,
                        step.tasks,
                    );
                }
                JournalEntry::Renewed(instance) if instance.is_wide() => {
                    step.sources.renew(instance, step.tasks)
                }
                _ => {}
            }
        }
        for entry in journal {
            if let JournalEntry::Ended(instance, _) = entry
                && instance.is_wide()
            {
                step.sources.end(instance, step.tasks);
            }
        }
    }

    /// Notes a context that is new, or has lost its breakpoints.
    pub fn context_started(&mut self, space: SpaceId, context: Context, tasks: &Tasks) {
        self.contexts.insert((space, context));
        // The space now has too many threads for each to watch the others' locals.
        if tasks.contexts(space).len() == MAX_SHARING_THREADS + 1 {
            self.spaces.insert(space);
        }
    }

    /// Has the whole space planned and armed again.
    pub fn outdate(&mut self, space: SpaceId) {
        self.spaces.insert(space);
    }

    /// Forgets a context that has gone.
    pub fn context_ended(&mut self, space: SpaceId, context: Context, step: &mut ArmingStep) {
        step.account.refused.remove(&context);
        if step.planner.capabilities().inherits() {
            return self.inheritance.context_ended(space, context, &mut step.sources.registers);
        }
        step.sources.registers.forget(context);
        if step.tasks.contexts(space).len() == MAX_SHARING_THREADS {
            self.spaces.insert(space);
        }
    }

    /// Gives every thread breakpoints of its own in place of inherited ones, at the next reconciling. Every
    /// thread must be a context by now.
    pub fn stop_inheriting(&mut self, step: &mut ArmingStep) {
        step.sources.registers.stop_inheriting(step.tasks.threads());
        self.inheritance = Inheritance::default();
        self.spaces.extend(step.table.spaces());
    }

    /// Plans and arms each space and context that is out of date, once.
    pub fn reconcile(&mut self, journal: &[JournalEntry], step: &mut ArmingStep) {
        self.note_outdated(journal, step.tasks);
        Self::follow_wide(journal, step);
        let (mut spaces, contexts) = (std::mem::take(&mut self.spaces), std::mem::take(&mut self.contexts));
        let placed = std::mem::take(&mut self.placed);
        spaces.retain(|&space| step.table.has_space(space));
        if step.planner.capabilities().inherits() {
            return self.inheritance.reconcile(&spaces, &placed, step);
        }
        for &space in &spaces {
            step.arm_space(space);
        }
        for (space, context) in contexts.into_iter().filter(|(space, _)| !spaces.contains(space)) {
            if step.table.has_space(space) && step.tasks.contexts(space).contains(&context) {
                step.arm(space, [context]);
            }
        }
    }
}
