//! From a trap to what happened: the instruction, the values and the stack.
//! Decoding, unwinding rules and names are worked out once for each address.

mod accessor;
mod blame;
mod data;
mod explainers;
mod frames;
mod overflow;
mod repeat;
#[cfg(test)]
mod tests;
mod unwind;
mod value;

pub use accessor::Accessor;
pub use blame::responsible_frames;
pub use explainers::Explainers;
pub use repeat::{continues, more_to_come};
pub use unwind::Unwound;
pub use value::{Observation, observe};

use crate::arch::Instruction;
use crate::model::{Addr, Stack};
use crate::target::{Kernel, Mappings, Memory};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// Past this many entries a cache starts afresh, so that memory stays flat.
const CACHE_LIMIT: usize = 20_000;

/// The address space of a hit.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub mappings: &'a Mappings,
    pub memory: &'a Memory,
    /// Given for a hit in the kernel.
    pub kernel: Option<&'a Kernel>,
}

/// What has been worked out for one address space.
#[derive(Default)]
pub struct Explainer {
    generation: u64,
    /// By a trap's address, and whether it is an execution trap.
    instructions: FxHashMap<(Addr, bool), Vec<Rc<Instruction>>>,
    calls: FxHashMap<Addr, Option<Rc<Instruction>>>,
    rules: FxHashMap<Addr, unwind::Rule>,
    stacks: FxHashMap<Vec<u64>, Arc<Stack>>,
    arrays: FxHashMap<Addr, Option<overflow::Array>>,
    symbols: FxHashMap<Addr, Option<Arc<str>>>,
}

impl Explainer {
    /// Forgets everything if the mappings have changed, and tells whether they had.
    pub fn follow(&mut self, mappings: &Mappings) -> bool {
        let changed = self.generation != mappings.generation;
        if changed || self.stacks.len().max(self.arrays.len()).max(self.symbols.len()) > CACHE_LIMIT {
            *self = Self { generation: mappings.generation, ..Self::default() };
        }
        changed
    }
}
