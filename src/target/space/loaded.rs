//! A file at the address where it is loaded.
//!
//! The symbols and DWARF of an [`Image`] use *link-time* addresses, and the target uses *live* ones.
//! [`Loaded`] converts between the two.

use crate::model::{Addr, AddrRange};
use crate::symbols::{FileRange, Image, SymbolEntry, SymbolKind};
use std::rc::Rc;

#[derive(Clone)]
pub struct Loaded {
    pub image: Rc<Image>,
    /// The load bias, which is added to a link-time address to get the live one.
    pub bias: u64,
}

impl PartialEq for Loaded {
    fn eq(&self, other: &Self) -> bool {
        self.image.id == other.image.id && self.bias == other.bias
    }
}

impl Loaded {
    /// Where a link-time address of this file lies in the target.
    pub fn live(&self, linked: u64) -> Addr {
        Addr::new(linked.wrapping_add(self.bias))
    }

    pub fn live_range(&self, range: FileRange) -> AddrRange {
        AddrRange { addr: self.live(range.start), len: range.len }
    }

    /// The link-time address of a live one.
    pub fn linked(&self, addr: Addr) -> u64 {
        addr.get().wrapping_sub(self.bias)
    }

    /// The live range from the file's first segment to the end of its last.
    pub fn extent(&self) -> AddrRange {
        self.image.elf.as_ref().map(|elf| self.live_range(elf.extent())).unwrap_or_default()
    }

    /// The live ranges whose bytes come from the file, which leaves out `.bss`.
    pub(super) fn file_backed(&self) -> impl Iterator<Item = AddrRange> {
        let segments = self.image.elf.iter().flat_map(|elf| &elf.segments);
        segments
            .map(|segment| self.live_range(FileRange { start: segment.memory.start, len: segment.file.len }))
    }

    /// A symbol's live address. For a thread-local symbol this is its offset, and so it is for a per-CPU
    /// symbol in a kernel where those count from zero.
    pub fn value_of(&self, entry: &SymbolEntry) -> u64 {
        let is_offset = entry.kind == SymbolKind::ThreadLocal
            || entry.kind == SymbolKind::PerCpu && entry.addr >> 31 == 0;
        if is_offset { entry.addr } else { self.live(entry.addr).get() }
    }

    /// The file's `.init` section, which is the first of its own code that the loader runs.
    pub fn initializer(&self) -> Option<Addr> {
        Some(self.live(self.image.elf.as_ref()?.section_range(".init")?.start))
    }

    pub fn symbol_at(&self, addr: Addr) -> Option<&SymbolEntry> {
        self.image.symbols().containing(self.linked(addr))
    }

    /// The live address of a symbol that the file itself lists.
    pub fn own_symbol(&self, name: &str) -> Option<Addr> {
        self.image.own_symbols().named(name).map(|entry| Addr::new(self.value_of(entry)))
    }
}
