//! The dynamic loader's interface for debuggers: its list of libraries, and the function that it
//! calls when the list changes.

use super::{Loaded, Mappings, Memory, procfs};
use crate::model::{Addr, Tid};

/// Offsets in `struct r_debug` and `struct link_map`.
const FIRST_MAP: u64 = 8;
const STATE: u64 = 24;
const DYNAMIC_SECTION: u64 = 16;
const NEXT_MAP: u64 = 24;
const MAX_LIBRARIES: usize = 10_000;

#[derive(Clone, Default)]
pub struct Loader {
    /// The executable's entry point.
    pub entry: Addr,
    /// The function that the loader calls around each change. `None` in a static program.
    pub hook: Option<Addr>,
    /// The address of `r_debug`, or with musl of a pointer to it.
    pub debug: Addr,
    pub musl: bool,
    /// The libraries that the executable needs are loaded and relocated.
    pub ready: bool,
}

impl Loader {
    /// `at_exec` says that the process has yet to run its first instruction.
    pub fn find(tid: Tid, mappings: &Mappings, at_exec: bool) -> Self {
        let entry = procfs::auxiliary_value(tid, libc::AT_ENTRY).map_or(Addr::NULL, Addr::new);
        let base = procfs::auxiliary_value(tid, libc::AT_BASE).filter(|&base| base != 0).map(Addr::new);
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

    /// Whether the list is whole, and not in the middle of a change.
    pub fn is_consistent(&self, memory: &Memory) -> bool {
        let field = |offset, len| memory.number(self.debug_record(memory)?.wrapping_add(offset), len);
        field(STATE, 4) == Some(0) && field(FIRST_MAP, 8) != Some(0)
    }

    /// Each loaded file's `link_map` and dynamic section, in the order in which names are looked up.
    pub(super) fn link_maps(&self, memory: &Memory) -> Vec<(Addr, Addr)> {
        let field =
            |record: Addr, offset| memory.pointer(record.wrapping_add(offset)).filter(|addr| !addr.is_null());
        let first = self.debug_record(memory).and_then(|record| field(record, FIRST_MAP));
        let maps = std::iter::successors(first, |&map| field(map, NEXT_MAP)).take(MAX_LIBRARIES);
        maps.filter_map(|map| Some((map, field(map, DYNAMIC_SECTION)?))).collect()
    }
}
