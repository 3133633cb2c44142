//! Follows the dynamic loader's list of libraries from one call of its hook to the next.
//!
//! A `dlopen` appends to the list, so only the entries after the last known one are read, and it costs the
//! same however many libraries there are. This needs no records from perf. After any other change, such as a
//! `dlclose`, the caller must read all the mappings again.

use super::loader::{LinkMap, ListState};
use super::{Loader, Mappings};
use crate::symbols::Image;
use crate::target::Memory;

/// What a call of the loader's hook stands for.
pub enum LibraryChange {
    /// The list is in the middle of a change.
    Unfinished,
    /// These libraries have been loaded, and none has been unloaded.
    Added(Vec<Image>),
    /// Any library may have been loaded or unloaded.
    Unknown,
}

#[derive(Clone, Default)]
pub(super) struct LibraryCursor {
    /// The end of the list when it was last whole, if nothing can have been removed since.
    last: Option<LinkMap>,
    /// The loader has announced an addition. `dlmopen` announces its own in another list.
    is_adding: bool,
}

impl LibraryCursor {
    /// Reads the list's state at one call of the hook.
    pub fn advance(&mut self, loader: &Loader, mappings: &Mappings, memory: &Memory) -> LibraryChange {
        match loader.list_state(memory) {
            ListState::Adding => self.is_adding = true,
            ListState::Other => *self = Self::default(),
            ListState::Whole => return self.finish(loader, mappings, memory),
        }
        LibraryChange::Unfinished
    }

    fn finish(&mut self, loader: &Loader, mappings: &Mappings, memory: &Memory) -> LibraryChange {
        let Self { last, is_adding } = std::mem::take(self);
        let known = last.filter(|last| is_adding && last.is_linked(memory));
        let start = known.or_else(|| loader.first_map(memory));
        let maps: Vec<LinkMap> = start.into_iter().flat_map(|start| start.onwards(memory)).collect();
        self.last = maps.last().copied();
        let open = |map: &LinkMap| mappings.library_named(&map.name(memory)?, map.bias(memory)?, memory);
        let added = known.and_then(|_| maps[1..].iter().map(open).collect());
        added.map_or(LibraryChange::Unknown, LibraryChange::Added)
    }
}
