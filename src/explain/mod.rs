//! From a trap to what happened: the instruction, the values and the stack.
//! Decoding, unwinding rules and names are worked out once for each address.

mod accessor;
mod blame;
mod callers;
mod data;
mod explainers;
mod frames;
mod overflow;
mod repeat;
mod store;
#[cfg(test)]
mod tests;
mod unwind;
mod value;

pub use accessor::Accessor;
pub use blame::{is_allocator, is_string_routine, plain_name, responsible_frames, works_for_allocator};
pub use callers::Callers;
pub use explainers::Explainers;
pub use repeat::{continues, more_to_come};
pub use unwind::{LiveFrame, Step, Unwound};
pub use value::{Observation, observe};

use crate::arch::Instruction;
use crate::model::{Addr, AddrRange, Stack};
use crate::target::{Kernel, Mappings, Memory};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

/// Past this many entries a cache starts afresh, so that memory stays flat.
const CACHE_LIMIT: usize = 20_000;
/// The same for the addresses in all cached stacks, which may be deep.
const STACKED_ADDRESS_LIMIT: usize = 1_500_000;
const KNOWN_CODE_LIMIT: usize = 100_000;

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
    /// How many changes of the mappings it has followed.
    changes_seen: u64,
    /// The addresses of code that anything below was worked out from.
    known_code: BTreeSet<Addr>,
    /// By a trap's address, and whether it is an execution trap.
    instructions: FxHashMap<(Addr, bool), Vec<Rc<Instruction>>>,
    calls: FxHashMap<Addr, Option<Rc<Instruction>>>,
    /// The stores that have faulted, and whether each is part of a copying routine.
    stores: FxHashMap<Addr, Option<(Rc<Instruction>, bool)>>,
    rules: FxHashMap<Addr, unwind::Rule>,
    names: FxHashMap<frames::Address, frames::Named>,
    stacks: FxHashMap<Vec<u64>, Arc<Stack>>,
    stacked_addresses: usize,
    arrays: FxHashMap<Addr, Option<overflow::Array>>,
    symbols: FxHashMap<Addr, Option<Arc<str>>>,
}

impl Explainer {
    /// Forgets what a change of the mappings may have made wrong, and tells whether there was one.
    pub fn follow(&mut self, mappings: &Mappings) -> bool {
        let changes = mappings.changes();
        let changed = self.changes_seen != changes.count();
        if changed {
            let unseen = changes.since(self.changes_seen);
            match unseen.filter(|unseen| !unseen.clone().any(|change| self.knows_code_in(change.range))) {
                Some(mut elsewhere) => {
                    if elsewhere.any(|change| change.of_file) {
                        self.forget_data();
                    }
                }
                None => *self = Self::default(),
            }
            self.changes_seen = changes.count();
        }
        self.trim();
        changed
    }

    fn knows_code_in(&self, range: AddrRange) -> bool {
        // A trap's address may be just past the instruction that it stands for.
        self.known_code.range(range.addr..).next().is_some_and(|&addr| addr <= range.end())
    }

    fn forget_data(&mut self) {
        (self.arrays, self.symbols) = Default::default();
    }

    fn trim(&mut self) {
        if self.known_code.len() > KNOWN_CODE_LIMIT {
            *self = Self { changes_seen: self.changes_seen, ..Self::default() };
        }
        if self.stacks.len() > CACHE_LIMIT || self.stacked_addresses > STACKED_ADDRESS_LIMIT {
            (self.stacks, self.stacked_addresses) = Default::default();
        }
        if self.arrays.len().max(self.symbols.len()) > CACHE_LIMIT {
            self.forget_data();
        }
    }
}
