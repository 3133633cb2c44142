//! Reads the dynamic loader's interface for debuggers: `struct r_debug` with its list of `struct link_map`,
//! and the *hook*, `_dl_debug_state`, which the loader calls before and after it changes the list.
//!
//! glibc and musl are both understood. The list is in the target's memory, which is not trusted, so every
//! walk is bounded. Setting a breakpoint on the hook is left to the caller.

use super::{Loaded, Mappings};
use crate::model::Addr;
use crate::target::{Memory, procfs};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Offsets in `struct r_debug` and `struct link_map`.
const FIRST_MAP: u64 = 8;
const STATE: u64 = 24;
const NEXT_NAMESPACE: u64 = 40;
const BIAS: u64 = 0;
const NAME: u64 = 8;
const DYNAMIC_SECTION: u64 = 16;
const NEXT_MAP: u64 = 24;
const PREVIOUS_MAP: u64 = 32;
const MAX_LIBRARIES: usize = 10_000;
const MAX_NAMESPACES: usize = 16;

/// What the loader is doing to its list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ListState {
    /// The list is consistent, and can be read.
    Whole,
    Adding,
    /// The loader is removing entries, is changing another namespace's list, or has not made the list yet.
    Other,
}

/// An entry of the loader's list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LinkMap(Addr);

impl LinkMap {
    fn first_of(record: Addr, memory: &Memory) -> Option<Self> {
        memory.pointer(record.wrapping_add(FIRST_MAP)).filter(|addr| !addr.is_null()).map(Self)
    }

    fn pointer(self, offset: u64, memory: &Memory) -> Option<Addr> {
        memory.pointer(self.0.wrapping_add(offset)).filter(|addr| !addr.is_null())
    }

    /// This entry and those after it.
    pub fn onwards(self, memory: &Memory) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |map| map.pointer(NEXT_MAP, memory).map(Self)).take(MAX_LIBRARIES)
    }

    /// Whether the previous entry still leads to this one.
    pub fn is_linked(self, memory: &Memory) -> bool {
        let previous = self.pointer(PREVIOUS_MAP, memory).map(Self);
        previous.and_then(|previous| previous.pointer(NEXT_MAP, memory)) == Some(self.0)
    }

    pub fn bias(self, memory: &Memory) -> Option<u64> {
        memory.word(self.0.wrapping_add(BIAS))
    }

    /// The path by which the loader opened the file.
    pub fn name(self, memory: &Memory) -> Option<PathBuf> {
        Some(OsStr::from_bytes(&memory.c_string(self.pointer(NAME, memory)?, 256)?).into())
    }
}

#[derive(Clone, Default)]
pub struct Loader {
    /// The executable's entry point.
    pub entry: Addr,
    /// The function that the loader calls around each change. `None` in a static program.
    pub hook: Option<Addr>,
    /// The address of `r_debug`, or with musl of a pointer to it.
    pub debug: Addr,
    pub musl: bool,
    /// Whether the libraries that the executable needs are loaded and relocated.
    pub ready: bool,
}

impl Loader {
    /// Finds the loader through the auxiliary vector. `at_exec` says that the process has not run its first
    /// instruction yet.
    pub fn find(auxiliary: &[u64], mappings: &Mappings, at_exec: bool) -> Self {
        let entry = procfs::auxiliary_value(auxiliary, libc::AT_ENTRY).map_or(Addr::NULL, Addr::new);
        let base = procfs::auxiliary_value(auxiliary, libc::AT_BASE).filter(|&base| base != 0).map(Addr::new);
        // Started as a command of its own, the loader is the executable.
        let is_loader =
            |loaded: &&Loaded| loaded.image.answers_to("ld") || loaded.image.name.starts_with("ld-");
        let loader =
            base.map_or_else(|| mappings.holding(entry).filter(is_loader), |base| mappings.holding(base));
        let symbol = |name| loader?.own_symbol(name);
        let (hook, glibc_debug) = (symbol("_dl_debug_state"), symbol("_r_debug"));
        let debug = glibc_debug.or_else(|| symbol("_dl_debug_addr")).unwrap_or(Addr::NULL);
        Self {
            entry,
            hook,
            debug,
            musl: hook.is_some() && glibc_debug.is_none(),
            ready: !at_exec || hook.is_none(),
        }
    }

    fn debug_record(&self, memory: &Memory) -> Option<Addr> {
        if self.musl { memory.pointer(self.debug) } else { Some(self.debug) }
    }

    /// The records of the namespaces that `dlmopen` has made, which version 2 of glibc's record links.
    fn other_records<'a>(&self, memory: &'a Memory) -> impl Iterator<Item = Addr> + use<'a> {
        let next = |record: &Addr| {
            memory.number(*record, 4).filter(|&version| version >= 2)?;
            memory.pointer(record.wrapping_add(NEXT_NAMESPACE)).filter(|addr| !addr.is_null())
        };
        std::iter::successors(if self.musl { None } else { Some(self.debug) }, next)
            .skip(1)
            .take(MAX_NAMESPACES)
    }

    pub(super) fn first_map(&self, memory: &Memory) -> Option<LinkMap> {
        LinkMap::first_of(self.debug_record(memory)?, memory)
    }

    pub(super) fn list_state(&self, memory: &Memory) -> ListState {
        const RT_CONSISTENT: u128 = 0;
        const RT_ADD: u128 = 1;
        let state = |record: Addr| memory.number(record.wrapping_add(STATE), 4);
        match self.debug_record(memory).and_then(state) {
            _ if self.other_records(memory).any(|other| state(other) != Some(RT_CONSISTENT)) => {
                ListState::Other
            }
            Some(RT_CONSISTENT) if self.first_map(memory).is_some() => ListState::Whole,
            Some(RT_ADD) => ListState::Adding,
            _ => ListState::Other,
        }
    }

    /// Each loaded file's `link_map` and dynamic section, in the order in which names are looked up.
    pub(super) fn link_maps(&self, memory: &Memory) -> Vec<(Addr, Addr)> {
        let others = self.other_records(memory).filter_map(|record| LinkMap::first_of(record, memory));
        let maps = self.first_map(memory).into_iter().chain(others).flat_map(|first| first.onwards(memory));
        maps.filter_map(|map| Some((map.0, map.pointer(DYNAMIC_SECTION, memory)?))).collect()
    }
}
