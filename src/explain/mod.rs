//! From a trap to what happened: the instruction, the values and the stack.
//! Decoding, unwinding rules and names are worked out once for each address.

mod accessor;
mod blame;
mod callers;
mod data;
mod explainers;
mod frames;
mod known_code;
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

use crate::model::Addr;
use crate::target::{Kernel, Mappings, Memory};
use known_code::KnownCode;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Past this many entries a cache starts afresh, so that memory stays flat.
const CACHE_LIMIT: usize = 20_000;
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
struct Explainer {
    /// How many changes of the mappings it has followed.
    changes_seen: u64,
    accessors: accessor::Accessors,
    stores: store::Stores,
    unwinder: unwind::Unwinder,
    namer: frames::StackNamer,
    overflows: overflow::Overflows,
    symbols: FxHashMap<Addr, Option<Arc<str>>>,
}

impl Explainer {
    /// Forgets what a change of the mappings may have made wrong, and tells whether there was one.
    fn follow(&mut self, mappings: &Mappings) -> bool {
        let changes = mappings.changes();
        let changed = self.changes_seen != changes.count();
        if changed {
            let unseen = changes.since(self.changes_seen);
            let is_known = |range| self.known_code().iter().any(|code| code.has_any_in(range));
            match unseen.filter(|unseen| !unseen.clone().any(|change| is_known(change.range))) {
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

    fn known_code(&self) -> [&KnownCode; 4] {
        [
            self.accessors.known_code(),
            self.stores.known_code(),
            self.unwinder.known_code(),
            self.namer.known_code(),
        ]
    }

    fn forget_data(&mut self) {
        (self.overflows, self.symbols) = Default::default();
    }

    fn trim(&mut self) {
        if self.known_code().iter().any(|code| code.len() > KNOWN_CODE_LIMIT) {
            *self = Self { changes_seen: self.changes_seen, ..Self::default() };
        }
        self.namer.trim();
        if self.overflows.len().max(self.symbols.len()) > CACHE_LIMIT {
            self.forget_data();
        }
    }
}
