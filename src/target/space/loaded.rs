use crate::model::{Addr, AddrRange};
use crate::symbols::{FileRange, Image, SymbolEntry, SymbolKind};
use std::rc::Rc;

#[derive(Clone)]
pub struct Loaded {
    pub image: Rc<Image>,
    /// Added to a link-time address to get the live one.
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

    pub fn linked(&self, addr: Addr) -> u64 {
        addr.get().wrapping_sub(self.bias)
    }

    pub fn extent(&self) -> AddrRange {
        self.image.elf.as_ref().map(|elf| self.live_range(elf.extent())).unwrap_or_default()
    }

    pub(super) fn file_backed(&self) -> impl Iterator<Item = AddrRange> {
        let segments = self.image.elf.iter().flat_map(|elf| &elf.segments);
        segments
            .map(|segment| self.live_range(FileRange { start: segment.memory.start, len: segment.file.len }))
    }

    /// Thread-local symbols are offsets, and so are per-CPU symbols where they count from zero.
    pub fn value_of(&self, entry: &SymbolEntry) -> u64 {
        let is_offset = entry.kind == SymbolKind::ThreadLocal
            || entry.kind == SymbolKind::PerCpu && entry.addr >> 31 == 0;
        if is_offset { entry.addr } else { self.live(entry.addr).get() }
    }

    /// The first of its own code that the loader runs.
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
