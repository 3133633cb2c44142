//! What the step that arms the target works on. It is the only step that may change the target's breakpoints.

use crate::arming::Sources;
use crate::model::SpaceId;
use crate::plan::{MAX_SHARING_THREADS, Planner};
use crate::target::Tasks;
use crate::watch::Table;

/// What reconciling reads, and the registers that it sets.
pub struct ArmingStep<'a> {
    pub table: &'a Table,
    pub planner: &'a Planner,
    pub tasks: &'a mut Tasks,
    pub sources: &'a mut Sources,
}

impl ArmingStep<'_> {
    pub fn inherits(&self) -> bool {
        self.planner.capabilities().inherits()
    }
}

/// Whether the space has so few threads that each is armed for the others' locals too.
pub fn shares_calls(tasks: &Tasks, space: SpaceId) -> bool {
    tasks.contexts(space).len() <= MAX_SHARING_THREADS
}
