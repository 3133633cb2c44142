//! A table of symbols in address order, from an ELF file or from kallsyms.
//!
//! The table answers lookups by address, by raw name, and by a part of a raw name. It keeps no index of
//! names, because most runs look up only a few. Demangling and matching qualified names are left to `Image`.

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
    /// A kernel variable of which each CPU has a copy.
    PerCpu,
}

impl SymbolKind {
    pub fn is_code(self) -> bool {
        matches!(self, Self::Function | Self::Ifunc)
    }

    /// The word by which listings show this kind.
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

/// A symbol from an ELF file, from kallsyms or from DWARF.
#[derive(Clone, Debug)]
pub struct SymbolEntry {
    /// The raw name, which may be mangled, without its symbol version.
    pub name: Box<str>,
    pub addr: u64,
    pub size: u64,
    /// Where `size` came from. It is `Default`, with a size of 0, if nothing bounds the symbol.
    pub size_source: SizeSource,
    pub kind: SymbolKind,
    pub global: bool,
    pub weak: bool,
    /// True for a global symbol in `.dynsym`, to which the dynamic loader may bind other files' references.
    pub exported: bool,
    /// True for a version of the symbol that is not the default, such as `memcpy@GLIBC_2.2.5`.
    pub superseded: bool,
    /// The source file, which ELF records for local symbols.
    pub file: Option<Rc<str>>,
}

impl SymbolEntry {
    /// A symbol with local binding, no version and no source file.
    pub(super) fn local(name: &str, kind: SymbolKind, addr: u64, size: u64, size_source: SizeSource) -> Self {
        let (name, [global, weak, exported, superseded]) = (name.into(), [false; 4]);
        Self { name, addr, size, size_source, kind, global, weak, exported, superseded, file: None }
    }

    /// Orders the aliases of an address, so that the name that people know comes first. This is a heuristic.
    /// It prefers a symbol with a size, the default version, a name that the linker did not make, and fewer
    /// leading underscores.
    fn rank(&self) -> impl Ord + use<> {
        let name = &*self.name;
        let from_linker = ["_start", "_end", "_stop", "_begin"]
            .iter()
            .any(|word| name.starts_with("__") && (name[1..].starts_with(word) || name.ends_with(word)))
            || matches!(name, "_stext" | "_text" | "_etext" | "_sdata" | "_edata" | "_end" | "__TMC_END__");
        let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
        let is_sized = self.size_source == SizeSource::Elf;
        (!is_sized, self.superseded, from_linker, self.weak && !self.exported, underscores, !self.global)
    }
}

#[derive(Default)]
pub struct SymbolTable {
    entries: Vec<SymbolEntry>,
    /// How often [`with_name_containing`](Self::with_name_containing) has been called.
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
    fn of(entries: &[SymbolEntry]) -> Self {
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
    pub fn new(mut entries: Vec<SymbolEntry>) -> Self {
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

    pub fn entries(&self) -> &[SymbolEntry] {
        &self.entries
    }

    /// The entries whose names contain `part`, in address order.
    pub fn with_name_containing(&self, part: &str) -> Vec<&SymbolEntry> {
        /// Joining the names costs as much as a few searches, and most runs make fewer than this.
        const SEARCHES_BEFORE_JOINING: u32 = 16;
        let finder = Finder::new(part);
        self.searches.set(self.searches.get().saturating_add(1));
        if self.searches.get() <= SEARCHES_BEFORE_JOINING || part.is_empty() {
            let contains = |entry: &&SymbolEntry| finder.find(entry.name.as_bytes()).is_some();
            return self.entries.iter().filter(contains).collect();
        }
        let JoinedNames { text, ends } = self.joined_names.get_or_init(|| JoinedNames::of(&self.entries));
        let mut indexes: Vec<usize> =
            finder.find_iter(text).map(|offset| ends.partition_point(|&end| end <= offset)).collect();
        indexes.dedup();
        indexes.into_iter().map(|index| &self.entries[index]).collect()
    }

    /// The symbol with exactly this raw name. The default version is preferred, and then a global symbol.
    pub fn named(&self, name: &str) -> Option<&SymbolEntry> {
        let named = self.entries.iter().filter(|entry| &*entry.name == name);
        named.min_by_key(|entry| (entry.superseded, !entry.global))
    }

    /// The symbol whose bytes include `addr`, under its best-known alias.
    pub fn containing(&self, addr: u64) -> Option<&SymbolEntry> {
        let below = &self.entries[..self.entries.partition_point(|entry| entry.addr <= addr)];
        let holds =
            |entry: &&SymbolEntry| entry.kind != SymbolKind::ThreadLocal && addr - entry.addr < entry.size;
        // A sized symbol may have unsized labels inside it. As a heuristic, 64 symbols back is far enough.
        let candidates = below.iter().rev().take(64).filter(holds);
        candidates.min_by_key(|entry| (entry.size_source != SizeSource::Elf, !entry.addr, entry.rank()))
    }
}
