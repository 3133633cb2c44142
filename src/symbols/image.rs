//! An executable, a library or a part of the kernel, with all that is known about it.
//! Addresses here are link-time addresses. Everything is read on first use.

use super::cfi::UnwindTables;
use super::names::{self, Fit};
use super::{DebugInfo, Elf, Entry, Relocation, Search, SymbolKind, SymbolTable, UnwindRow};
use crate::model::{Error, Language, Type, language};
use std::cell::OnceCell;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

const MAX_MINI_DEBUG_INFO: u64 = 256 << 20;

pub struct Image {
    pub id: u32,
    pub name: String,
    pub path: PathBuf,
    /// `None` for a part of the kernel that only kallsyms describes.
    pub elf: Option<Elf>,
    pub search: Search,
    companion: OnceCell<Option<(Elf, PathBuf)>>,
    own_symbols: OnceCell<SymbolTable>,
    symbols: OnceCell<Option<SymbolTable>>,
    debug: OnceCell<Option<DebugInfo>>,
    unwind: OnceCell<UnwindTables>,
    debug_unwind: OnceCell<UnwindTables>,
    relocations: OnceCell<Vec<(u64, Relocation)>>,
}

/// A symbol that answers to a name.
#[derive(Clone)]
pub struct Definition {
    pub entry: Entry,
    /// The full name, as it can be written in a spec.
    pub name: String,
}

impl Image {
    pub fn new(name: impl Into<String>, path: &Path, elf: Option<Elf>, search: &Search) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            name: name.into(),
            path: path.to_owned(),
            elf,
            search: search.clone(),
            companion: OnceCell::new(),
            own_symbols: OnceCell::new(),
            symbols: OnceCell::new(),
            debug: OnceCell::new(),
            unwind: OnceCell::new(),
            debug_unwind: OnceCell::new(),
            relocations: OnceCell::new(),
        }
    }

    pub fn of_file(path: &Path, elf: Elf, search: &Search) -> Self {
        Self::new(path.file_name().unwrap_or_default().to_string_lossy(), path, Some(elf), search)
    }

    pub fn of_symbols(name: &str, symbols: SymbolTable, search: &Search) -> Self {
        Self { own_symbols: symbols.into(), ..Self::new(name, name.as_ref(), None, search) }
    }

    /// Whether `origin`, the text after `@`, means this file. A library's version may be left out.
    pub fn answers_to(&self, origin: &str) -> bool {
        if origin.contains('/') {
            let real = std::fs::canonicalize(origin);
            return names::path_ends_with(&self.path.to_string_lossy(), origin)
                || real.is_ok_and(|p| p == self.path);
        }
        let soname = self.elf.as_ref().and_then(|elf| elf.soname.as_deref());
        let is_version = |rest: &str| {
            // Python's extensions have a tag there, as in `.cpython-311-x86_64-linux-gnu.so`.
            rest.starts_with(".so")
                || rest.starts_with('.') && rest.ends_with(".so")
                || rest.starts_with(['.', '-']) && rest[1..].starts_with(|c: char| c.is_ascii_digit())
        };
        let fits =
            |name: &str| name.strip_prefix(origin).is_some_and(|rest| rest.is_empty() || is_version(rest));
        // musl's loader is its C library; the kernel writes a module's dashes as underscores.
        [Some(self.name.as_str()), soname].into_iter().flatten().any(fits)
            || origin == "libc" && self.name.starts_with("ld-musl")
            || self.name == origin.trim_end_matches(".ko").replace('-', "_")
    }

    /// The file with the DWARF: this one, or a separate one.
    fn debug_file(&self) -> Option<(&Elf, &Path)> {
        let elf = self.elf.as_ref()?;
        if elf.stored_size(".debug_info") > 0 {
            return Some((elf, &self.path));
        }
        let companion = self.companion.get_or_init(|| self.search.companion(elf, &self.path, &self.name));
        companion.as_ref().map(|(elf, path)| (elf, path.as_path()))
    }

    /// The symbols of this file alone, which never takes a search for debug files.
    pub fn own_symbols(&self) -> &SymbolTable {
        self.own_symbols
            .get_or_init(|| SymbolTable::new(self.elf.as_ref().map(Elf::symbols).unwrap_or_default()))
    }

    pub fn symbols(&self) -> &SymbolTable {
        let with_stripped = || {
            let elf = self.elf.as_ref().filter(|elf| elf.stored_size(".symtab") == 0)?;
            let stripped =
                self.debug_file().map(|(file, _)| file.symbols()).or_else(|| self.mini_debug_symbols(elf))?;
            Some(SymbolTable::new([elf.symbols(), stripped].concat()))
        };
        self.symbols.get_or_init(with_stripped).as_ref().unwrap_or_else(|| self.own_symbols())
    }

    fn mini_debug_symbols(&self, elf: &Elf) -> Option<Vec<Entry>> {
        let packed = elf.section(".gnu_debugdata").ok().filter(|packed| !packed.bytes().is_empty())?;
        let mut bytes = Vec::new();
        let unpacker =
            lzma_rust2::XzReader::new_mem_limit(packed.bytes(), false, (MAX_MINI_DEBUG_INFO >> 10) as u32);
        let unpacked = unpacker.take(MAX_MINI_DEBUG_INFO).read_to_end(&mut bytes).ok();
        let symbols = unpacked.and_then(|_| Elf::parse(bytes.into()).ok()).map(|mini| mini.symbols());
        if symbols.is_none() {
            self.search
                .warn(Error::new(format!("the MiniDebugInfo of {} is damaged and is not used", self.name)));
        }
        symbols
    }

    pub fn debug(&self) -> Option<&DebugInfo> {
        let load = || {
            let (file, path) = self.debug_file()?;
            let loading = format!("reading the debug information of {}", self.name);
            let loaded = self.search.activity.during(loading, || DebugInfo::load(self, file, path));
            let unusable = |error: &Error| {
                let warning =
                    Error::new(format!("the debug information of {} is not used: {error}", self.name));
                self.search.warn(
                    warning.with_hint("rebuild or reinstall it; until then sizes come from ELF symbols"),
                );
            };
            loaded.inspect_err(unusable).ok()
        };
        self.debug.get_or_init(load).as_ref()
    }

    /// The name of the debug file that this file asks for and that was not found.
    pub fn missing_debug_file(&self) -> Option<String> {
        self.elf.as_ref()?.debug_link().filter(|_| self.debug_file().is_none()).map(|(name, _)| name)
    }

    pub fn unwind_row(&self, addr: u64) -> Option<UnwindRow> {
        let elf = self.elf.as_ref()?;
        self.unwind.get_or_init(|| UnwindTables::load(elf)).row(addr).or_else(|| {
            let (file, _) = self.debug_file()?;
            self.debug_unwind.get_or_init(|| UnwindTables::load(file)).row(addr)
        })
    }

    pub fn relocations(&self) -> &[(u64, Relocation)] {
        self.relocations.get_or_init(|| self.elf.as_ref().map(Elf::relocations).unwrap_or_default())
    }

    pub fn is_stripped(&self) -> bool {
        self.elf.as_ref().is_some_and(|elf| elf.stored_size(".symtab") == 0) && self.debug_file().is_none()
    }

    /// A quick test that spares the search for a library's debug file.
    pub fn may_export(&self, wanted: &str) -> bool {
        let last = names::last_component(wanted);
        let is_mangled = |name: &str| name.contains('.') || names::readable(name) != name;
        let may_be = |name: &str| name == last || name.contains(&last) && is_mangled(name);
        self.own_symbols().entries().iter().any(|entry| entry.exported && may_be(&entry.name))
    }

    /// Whether describing this many variables, at one scan of the DWARF each, is quick.
    pub fn can_describe(&self, variables: usize) -> bool {
        let size = self.debug_file().map_or(0, |(file, _)| file.stored_size(".debug_info"));
        size.saturating_mul(variables as u64) < 2 << 30
    }

    /// The language whose runtime it has. Most have none that shows, and count as C.
    pub fn runtime(&self) -> &'static dyn Language {
        let has = |section| self.elf.as_ref().is_some_and(|elf| elf.stored_size(section) > 0);
        language::ALL.into_iter().find(|it| it.runtime_section().is_some_and(has)).unwrap_or(&language::C)
    }

    /// Whether any of its symbols shows that some of it is in `language`.
    pub fn may_have(&self, language: &dyn Language) -> bool {
        let needs_it = |elf: &Elf| elf.needed.iter().any(|library| language.is_sign(library));
        self.elf.as_ref().is_some_and(needs_it)
            || self.own_symbols().entries().iter().any(|it| language.is_sign(&it.name))
    }

    /// The language in which a symbol is defined, as far as its mangling or the debug information tells.
    pub fn language_of(&self, entry: &Entry) -> &'static dyn Language {
        let described = || match entry.kind.is_code() {
            true => self.debug()?.functions.at(entry.addr).pop().map(|function| function.language),
            false => self.describe(entry).map(|(ty, _)| ty.language),
        };
        let mangler = language::ALL.into_iter().find(|it| it.source_name(&entry.name, false).is_some());
        mangler.or_else(described).unwrap_or(&language::C)
    }

    pub fn readable_name(entry: &Entry) -> String {
        names::readable(&entry.name).into()
    }

    /// The type and source file of a variable.
    pub fn describe(&self, entry: &Entry) -> Option<(Arc<Type>, Option<String>)> {
        let variable = self.debug()?.variables.at(entry)?;
        Some((variable.ty, variable.file))
    }

    pub fn source_file(&self, entry: &Entry) -> Option<String> {
        let from_debug = if entry.kind.is_code() {
            self.debug().and_then(|debug| debug.lines.frames(entry.addr).pop()?.file)
        } else {
            self.describe(entry).and_then(|(_, file)| file)
        };
        from_debug.or_else(|| entry.file.as_deref().map(str::to_owned))
    }

    /// The symbols that `wanted` fits best, one for each address.
    pub fn definitions(&self, wanted: &str) -> Vec<Definition> {
        let last = names::last_component(wanted);
        let runtime = self.runtime();
        let dots_are_plain = wanted.contains('.') || runtime.has_packages();
        let fitting = |entry: &Entry| {
            let name = self.full_name(entry, &last, dots_are_plain)?;
            let overload = || names::with_parameters(&entry.name).filter(|_| wanted.contains('('));
            let in_package = runtime.is_short_for(&name, wanted);
            let fit = if &*entry.name == wanted {
                Fit::Exact
            } else if names::is_fragment(&entry.name) || entry.name.starts_with("__GI_") {
                return None;
            } else {
                names::fit(&overload().unwrap_or(name.clone()), wanted)
                    .or(in_package.then_some(Fit::Partial))?
            };
            if fit != Fit::Exact && names::is_generated(&entry.name) {
                return None;
            }
            Some(((fit, entry.superseded), Definition { entry: entry.clone(), name }))
        };
        // Mangling keeps the last name as it is, except for operators and destructors.
        let key =
            if last.starts_with("operator") { "" } else { last.rsplit(['~', '.']).next().unwrap_or(&last) };
        let candidates = self.symbols().with_name_containing(key).into_iter();
        let mut found: Vec<_> = candidates.filter_map(fitting).collect();
        let best = found.iter().map(|(rank, _)| *rank).min();
        found.retain(|(rank, _)| Some(*rank) == best);
        found.sort_by_key(|(_, definition)| (definition.entry.addr, !definition.entry.exported));
        found.dedup_by_key(|(_, definition)| definition.entry.addr);
        found.into_iter().map(|(_, definition)| definition).collect()
    }

    /// The qualified name of `entry`. C compilers mark a function's static in their own ways:
    /// gcc as `calls.0`, and clang as `parse.calls`.
    fn full_name(&self, entry: &Entry, last: &str, dots_are_plain: bool) -> Option<String> {
        let name = names::readable(&entry.name);
        if dots_are_plain || !matches!(entry.kind, SymbolKind::Data | SymbolKind::ThreadLocal) {
            return Some(name.into());
        }
        let numbered = entry.name.strip_prefix(last).and_then(|rest| rest.strip_prefix('.'));
        let function = numbered
            .filter(|number| number.parse::<u32>().is_ok())
            .and_then(|_| self.debug()?.variables.at(entry)?.function);
        Some(function.map_or_else(|| name.replace('.', "::"), |function| format!("{function}::{name}")))
    }
}

impl Definition {
    /// The name with what tells it from a C++ overload.
    pub fn signature(&self) -> String {
        names::with_parameters(&self.entry.name).unwrap_or_else(|| self.name.clone())
    }
}
