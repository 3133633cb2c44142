//! A snapshot of a program: its files at their addresses, and its memory.
//!
//! The sizer resolves names against a [`Program`], and need not know whether that is a running process, a
//! file on disk or the kernel. The snapshot does not follow later changes, so the caller takes a new one
//! after a library is loaded.

use super::{Loaded, Loader, Mappings};
use crate::arch::{self, SlotRules};
use crate::model::{Addr, Result};
use crate::symbols::{ElfMachine, Image, Search};
use crate::target::{Kernel, Memory};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

#[derive(Clone)]
pub struct Program {
    /// The executable or the kernel proper first, then the others in the loader's order.
    pub modules: Vec<Loaded>,
    pub memory: Memory,
    /// The dynamic loader's state, for a running process only.
    pub loader: Option<Loader>,
    pub kernel: Option<Rc<Kernel>>,
    /// What the debug registers of the program's processor can watch.
    pub rules: SlotRules,
}

impl Program {
    /// A program that is only a file, at its link-time addresses.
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
            let position = within.map(|(_, &position)| position).min().unwrap_or(usize::MAX);
            (!extent.contains(loader.entry), position)
        });
        Self { modules, memory: memory.clone(), loader: Some(loader.clone()), ..Self::default() }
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

    /// Whether `module` is the executable or one of the libraries that it needs, directly or not. Those are
    /// never unloaded.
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

    /// Whether the executable has runtime functions that run on another stack than their callers, as Go's do.
    pub fn switches_stacks(&self) -> bool {
        self.modules.first().is_some_and(|Loaded { image, .. }| {
            let runtime = image.runtime();
            runtime.moving_stack().is_some()
                && image.symbols().entries().iter().any(|symbol| runtime.switches_stacks(&symbol.name))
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

/// The default program is what is left when a process has ended: no names and no memory.
impl Default for Program {
    fn default() -> Self {
        Self {
            modules: Vec::new(),
            memory: Memory::default(),
            loader: None,
            kernel: None,
            rules: arch::SLOT_RULES,
        }
    }
}

fn rules_of(machine: ElfMachine) -> SlotRules {
    match machine {
        ElfMachine::Aarch64 => SlotRules::AARCH64,
        ElfMachine::Arm => SlotRules::ARM,
        ElfMachine::X86_64 | ElfMachine::Other => SlotRules::X86_64,
    }
}
