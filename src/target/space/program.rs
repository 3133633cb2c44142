//! A program as the sizer sees it: files at their addresses, whether it runs or not.

use super::{Kernel, Loader, Mappings, Memory};
use crate::arch::{self, SlotRules};
use crate::model::{Addr, AddrRange, Result};
use crate::symbols::{Entry, FileRange, Image, Machine, Search, SymbolKind};
use std::collections::BTreeMap;
use std::path::Path;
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
    pub fn value_of(&self, entry: &Entry) -> u64 {
        let is_offset = entry.kind == SymbolKind::ThreadLocal
            || entry.kind == SymbolKind::PerCpu && entry.addr >> 31 == 0;
        if is_offset { entry.addr } else { self.live(entry.addr).get() }
    }

    /// The first of its own code that the loader runs.
    pub fn initializer(&self) -> Option<Addr> {
        Some(self.live(self.image.elf.as_ref()?.section_range(".init")?.start))
    }

    pub fn symbol_at(&self, addr: Addr) -> Option<&Entry> {
        self.image.symbols().containing(self.linked(addr))
    }

    /// The live address of a symbol that the file itself lists.
    pub fn own_symbol(&self, name: &str) -> Option<Addr> {
        self.image.own_symbols().named(name).map(|entry| Addr::new(self.value_of(entry)))
    }
}

#[derive(Clone)]
pub struct Program {
    /// The executable or the kernel proper first, then the others in the loader's order.
    pub modules: Vec<Loaded>,
    pub memory: Memory,
    pub loader: Option<Loader>,
    pub kernel: Option<Rc<Kernel>>,
    pub rules: SlotRules,
}

impl Program {
    pub fn of_file(path: &Path, search: &Search) -> Result<Self> {
        let elf = Search::open_elf(path)?;
        let rules = rules_of(elf.machine);
        let path = std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let modules = vec![Loaded { image: Image::of_file(&path, elf, search).into(), bias: 0 }];
        Ok(Self { modules, memory: Memory::default(), loader: None, kernel: None, rules })
    }

    pub fn of_process(mappings: &Mappings, memory: &Memory, loader: &Loader) -> Self {
        let mut modules = mappings.all();
        let maps = loader.link_maps(memory).into_iter().enumerate();
        let positions: BTreeMap<Addr, usize> =
            maps.map(|(position, (_, dynamic))| (dynamic, position)).collect();
        modules.sort_by_cached_key(|module| {
            let extent = module.extent();
            let within = positions.range(extent.addr..).take_while(|&(&dynamic, _)| extent.contains(dynamic));
            (
                !extent.contains(loader.entry),
                within.map(|(_, &position)| position).min().unwrap_or(usize::MAX),
            )
        });
        Self {
            modules,
            memory: memory.clone(),
            loader: Some(loader.clone()),
            kernel: None,
            rules: arch::SLOT_RULES,
        }
    }

    /// What is left when a process has ended: no names and no memory.
    pub fn ended() -> Self {
        Self {
            modules: Vec::new(),
            memory: Memory::default(),
            loader: None,
            kernel: None,
            rules: arch::SLOT_RULES,
        }
    }

    pub fn of_kernel(kernel: &Rc<Kernel>) -> Self {
        let modules = kernel.modules();
        let rules = match modules[0].image.elf.as_ref() {
            Some(elf) => rules_of(elf.machine),
            None if kernel.word == 4 => SlotRules { word: 4, ..arch::SLOT_RULES },
            None => arch::SLOT_RULES,
        };
        Self { modules, memory: kernel.memory.clone(), loader: None, kernel: Some(kernel.clone()), rules }
    }

    /// Whether `module` is the executable or one of the libraries that it needs, which never unload.
    pub fn is_permanent(&self, module: &Loaded) -> bool {
        let mut permanent: Vec<&Loaded> = self.modules.iter().take(1).collect();
        let mut next = 0;
        while let Some(user) = permanent.get(next).copied() {
            for name in user.image.elf.iter().flat_map(|elf| &elf.needed) {
                let found = self.modules.iter().find(|library| {
                    library.image.answers_to(name) || name == "libc.so" && library.image.answers_to("libc")
                });
                permanent.extend(found.filter(|library| !permanent.contains(library)));
            }
            next += 1;
        }
        permanent.contains(&module)
    }

    /// Whether some of its code runs on another stack than its callers.
    pub fn switches_stacks(&self) -> bool {
        self.modules.first().is_some_and(|Loaded { image, .. }| {
            let runtime = image.runtime();
            runtime.moving_stack().is_some()
                && image.symbols().entries().iter().any(|it| runtime.switches_stacks(&it.name))
        })
    }

    pub fn module_at(&self, addr: Addr) -> Option<&Loaded> {
        self.modules.iter().find(|module| module.extent().contains(addr))
    }

    /// Whether this is a running process, and not a file or the kernel.
    pub fn is_process(&self) -> bool {
        self.loader.is_some()
    }
}

fn rules_of(machine: Machine) -> SlotRules {
    match machine {
        Machine::Aarch64 => SlotRules::AARCH64,
        Machine::Arm => SlotRules::ARM,
        Machine::X86_64 | Machine::Other => SlotRules::X86_64,
    }
}
