//! From traps to hits: merging, values, filters, and the ledger in which every trap ends.

mod assembler;
mod changes;
mod company;
mod composer;
mod coverage;
mod history;
mod judge;
mod ledger;
mod page_writes;
mod pipeline;
mod preemption;
mod races;
mod system_calls;
mod touch;
mod values;
mod waiting;

pub use composer::Halt;
pub use coverage::Coverage;
pub use judge::Filters;
pub use pipeline::{Finding, Hits};
pub use values::Readings;

use crate::arming::Arming;
use crate::arming::wide::WideBackends;
use crate::explain::Explainers;
use crate::plan::Capabilities;
use crate::target::Tasks;
use crate::watch::Watches;

/// What making a hit needs of the rest of the engine.
pub struct Scene<'a> {
    pub can: &'a Capabilities,
    pub tasks: &'a mut Tasks,
    pub explainers: &'a mut Explainers,
    pub arming: &'a mut Arming,
    pub wide: &'a mut WideBackends,
    pub watches: &'a Watches,
}
