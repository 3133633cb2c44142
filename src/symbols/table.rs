//! A table of symbols in address order, from an ELF file or from kallsyms.

use crate::model::SizeSource;
use memchr::memmem::Finder;
use std::cell::{Cell, OnceCell};
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Data,
    Function,
    /// A GNU indirect function: the symbol is the resolver that picks an implementation.
    Ifunc,
    /// The address is an offset into the file's thread-local block.
    ThreadLocal,
    PerCpu,
}

impl SymbolKind {
    pub fn is_code(self) -> bool {
        matches!(self, Self::Function | Self::Ifunc)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "variable",
            Self::Function => "function",
            Self::Ifunc => "ifunc",
            Self::ThreadLocal => "thread-local",
            Self::PerCpu => "per-cpu",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: Box<str>,
    pub addr: u64,
    pub size: u64,
    /// `Elf`, `Gap`, or `Default` when nothing bounds the symbol.
    pub size_source: SizeSource,
    pub kind: SymbolKind,
    pub global: bool,
    pub weak: bool,
    /// The loader may bind other files' references to it.
    pub exported: bool,
    /// An old version, kept for programs that were linked long ago.
    pub superseded: bool,
    /// The source file, which ELF records for local symbols.
    pub file: Option<Rc<str>>,
}

impl Entry {
    /// Among aliases, the smallest rank is the name that people know.
    fn rank(&self) -> impl Ord + use<> {
        let name = &*self.name;
        let from_linker = ["_start", "_end", "_stop", "_begin"]
            .iter()
            .any(|word| name.starts_with("__") && (name[1..].starts_with(word) || name.ends_with(word)))
            || matches!(name, "_stext" | "_text" | "_etext" | "_sdata" | "_edata" | "_end" | "__TMC_END__");
        let underscores = name.bytes().take_while(|&b| b == b'_').count();
        let is_sized = self.size_source == SizeSource::Elf;
        (!is_sized, self.superseded, from_linker, self.weak && !self.exported, underscores, !self.global)
    }
}

#[derive(Default)]
pub struct SymbolTable {
    entries: Vec<Entry>,
    searches: Cell<u32>,
    joined_names: OnceCell<JoinedNames>,
}

/// All names in one buffer, which is many times quicker to search than the names one by one.
struct JoinedNames {
    /// Each name is followed by a NUL.
    text: Vec<u8>,
    /// The offset past each entry's NUL.
    ends: Vec<usize>,
}

impl JoinedNames {
    fn of(entries: &[Entry]) -> Self {
        let (mut text, mut ends) = (Vec::new(), Vec::with_capacity(entries.len()));
        for entry in entries {
            text.extend_from_slice(entry.name.as_bytes());
            text.push(0);
            ends.push(text.len());
        }
        Self { text, ends }
    }
}

impl SymbolTable {
    pub fn new(mut entries: Vec<Entry>) -> Self {
        entries.sort_by(|a, b| a.addr.cmp(&b.addr).then_with(|| a.name.cmp(&b.name)));
        // A symbol may be listed in both the static and the dynamic table.
        entries.dedup_by(|later, kept| {
            let same = later.addr == kept.addr && later.name == kept.name && later.kind == kept.kind;
            if same {
                kept.superseded = match (kept.exported, later.exported) {
                    (true, true) => kept.superseded && later.superseded,
                    _ => kept.superseded || later.superseded,
                };
                kept.exported |= later.exported;
            }
            same
        });
        Self { entries, ..Self::default() }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The entries whose names contain `part`, in address order.
    pub fn with_name_containing(&self, part: &str) -> Vec<&Entry> {
        /// Joining the names costs as much as a few searches, and most runs make fewer than this.
        const SEARCHES_BEFORE_JOINING: u32 = 16;
        let finder = Finder::new(part);
        self.searches.set(self.searches.get().saturating_add(1));
        if self.searches.get() <= SEARCHES_BEFORE_JOINING || part.is_empty() {
            return self
                .entries
                .iter()
                .filter(|entry| finder.find(entry.name.as_bytes()).is_some())
                .collect();
        }
        let JoinedNames { text, ends } = self.joined_names.get_or_init(|| JoinedNames::of(&self.entries));
        let mut indexes: Vec<usize> =
            finder.find_iter(text).map(|offset| ends.partition_point(|&end| end <= offset)).collect();
        indexes.dedup();
        indexes.into_iter().map(|index| &self.entries[index]).collect()
    }

    pub fn named(&self, name: &str) -> Option<&Entry> {
        self.entries
            .iter()
            .filter(|entry| &*entry.name == name)
            .min_by_key(|entry| (entry.superseded, !entry.global))
    }

    /// The best-known name of the symbol that holds `addr`.
    pub fn containing(&self, addr: u64) -> Option<&Entry> {
        let below = &self.entries[..self.entries.partition_point(|entry| entry.addr <= addr)];
        let holds = |entry: &&Entry| entry.kind != SymbolKind::ThreadLocal && addr - entry.addr < entry.size;
        // A sized symbol may have unsized labels inside it, so look a little further back.
        let candidates = below.iter().rev().take(64).filter(holds);
        candidates.min_by_key(|entry| (entry.size_source != SizeSource::Elf, !entry.addr, entry.rank()))
    }
}
