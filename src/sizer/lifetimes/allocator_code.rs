//! Finds the rest of an allocator, beyond the functions that every allocator has: the code that may touch freed
//! blocks, and the further functions that hand blocks out. Both are found from the machine code, starting at
//! the standard functions, because each allocator has its own and most files are stripped.
//!
//! A library that exports an allocator is taken to be nothing else. In the C library and in the program
//! itself, a heuristic tells the allocator from its neighbours: a function is the allocator's if it uses a
//! static variable that the standard functions change. That finds glibc's `mallinfo` and `malloc_trim` by their
//! use of `main_arena`.

use super::call_graph::{CallGraph, FunctionNode};
use super::parameters::RESULT;
use crate::model::{Addr, BinaryOp, Block, HookRole, Hooked, Input, OwnCode, Rank, SizeGuess, Term};
use crate::sizer::lookup::imports;
use crate::symbols::{Image, SymbolEntry, SymbolKind};
use crate::target::{Loaded, Program};
use rustc_hash::FxHashSet;
use std::collections::BTreeSet;
use std::rc::Rc;

/// The allocator's variables are looked for this many calls deep. Deeper code is shared with others.
const DEPTH_OF_STATE: usize = 2;
/// A function reaches the allocator's inner code within this many calls, if at all.
const DEPTH_OF_WRAPPERS: usize = 6;
/// A linker keeps an object file's code together, so the allocator lies this close to its standard functions.
const NEIGHBOURHOOD_BYTES: u64 = 64 << 10;
/// In a program with more code than this, it takes too long to find out which functions are used.
const MAX_SCANNED_BYTES: u64 = 4 << 20;

/// The function symbols that `module` defines.
pub fn functions_of(module: &Loaded) -> impl Iterator<Item = &SymbolEntry> {
    module.image.own_symbols().entries().iter().filter(|entry| entry.kind == SymbolKind::Function)
}

/// The part of the allocator that lies in one file.
pub struct AllocatorCode<'a> {
    pub program: &'a Program,
    pub module: &'a Loaded,
    pub graph: CallGraph<'a>,
    /// The standard functions that hand out a block.
    pub allocating: BTreeSet<Addr>,
    /// The standard functions that only take a block back.
    pub freeing: BTreeSet<Addr>,
    /// The family prefixes that the standard functions have here, such as `mi_`.
    pub prefixes: BTreeSet<&'static str>,
    /// True for a library that holds the allocator alone.
    pub is_whole_file: bool,
}

impl AllocatorCode<'_> {
    fn standard(&self) -> BTreeSet<Addr> {
        &self.allocating | &self.freeing
    }

    fn addr(&self, function: &SymbolEntry) -> Addr {
        self.module.live(function.addr)
    }

    fn has_prefix(&self, entry: &SymbolEntry) -> bool {
        let name = entry.name.trim_start_matches('_');
        self.prefixes.iter().any(|prefix| name.starts_with(prefix.trim_start_matches('_')))
    }

    /// Whether a function may be the program's own. Such a function can use the allocator's variables too, say to
    /// print how much is in use, and its accesses must still be hits.
    fn may_be_programs(&self, node: &FunctionNode) -> bool {
        let image = &self.module.image;
        match image.debug() {
            _ if image.answers_to("libc") => false,
            Some(debug) => !debug.functions.at(self.module.linked(node.code.addr)).is_empty(),
            None => image.own_symbols().named("main_arena").is_none(),
        }
    }

    /// Adds the code in this module that may touch freed blocks: the *keepers*, which use the allocator's
    /// variables or have its prefix, and the *helpers* that they call.
    pub fn add_to(&self, own: &mut OwnCode) {
        if self.is_whole_file {
            return own.entries.push(self.module.extent());
        }
        let (graph, standard) = (&self.graph, self.standard());
        let core = graph.reached_from(standard.clone(), DEPTH_OF_STATE);
        let changed = core.iter().flat_map(|node| &node.written_or_taken).copied();
        let state: BTreeSet<Addr> = changed.filter(|&addr| graph.is_variable(addr)).collect();
        let mut keepers: Vec<Rc<FunctionNode>> = graph.near(&standard, NEIGHBOURHOOD_BYTES);
        keepers.retain(|node| {
            let uses_state = !state.is_disjoint(&node.written_or_taken) || !state.is_disjoint(&node.read);
            uses_state && !self.may_be_programs(node)
        });
        let family = functions_of(self.module).filter(|entry| self.has_prefix(entry));
        keepers.extend(family.filter_map(|entry| graph.node(self.addr(entry))));
        for node in &keepers {
            log::trace!("the allocator has code at {:#x}", self.module.linked(node.code.addr));
        }
        let helpers = graph.reached_from(keepers.iter().map(|node| node.code.addr), DEPTH_OF_WRAPPERS);
        own.keepers.extend(keepers.iter().map(|node| node.code));
        own.helpers.extend(helpers.iter().map(|node| node.code));
    }

    /// The allocator's functions that other code calls. The C library has none beside the standard ones: all
    /// else in it, such as `strdup`, gets its blocks from those.
    fn used_functions(&self) -> Vec<&SymbolEntry> {
        if self.is_whole_file {
            let others = self.program.modules.iter().filter(|module| *module != self.module);
            let imported: FxHashSet<&str> = others.flat_map(imports).map(|(_, name)| name).collect();
            let is_imported = |entry: &&SymbolEntry| entry.exported && imported.contains(&*entry.name);
            return functions_of(self.module).filter(is_imported).collect();
        }
        let (mut family, others): (Vec<&SymbolEntry>, Vec<&SymbolEntry>) =
            functions_of(self.module).partition(|entry| self.has_prefix(entry));
        if !family.is_empty() && others.iter().map(|entry| entry.size).sum::<u64>() <= MAX_SCANNED_BYTES {
            let callers = Vec::from_iter(others.iter().filter_map(|entry| self.graph.node(self.addr(entry))));
            let used: FxHashSet<&Addr> =
                callers.iter().flat_map(|node| node.targets.iter().chain(&node.written_or_taken)).collect();
            family.retain(|entry| used.contains(&self.addr(entry)));
        }
        family.retain(|entry| !entry.name.contains('.'));
        family
    }

    /// The functions of an allocator's library that no file imports so far, and that therefore get no hook.
    pub fn unused_functions(&self) -> Vec<Box<str>> {
        if !self.is_whole_file {
            return Vec::new();
        }
        let mut known = self.standard();
        known.extend(self.used_functions().iter().map(|entry| self.addr(entry)));
        let unused =
            functions_of(self.module).filter(|entry| entry.exported && !known.contains(&self.addr(entry)));
        unused.map(|entry| entry.name.clone()).collect()
    }

    /// Hooks for the functions that hand out blocks and have no standard name. The heuristic is that such a
    /// function reaches code which the standard allocating functions use and the freeing ones do not.
    pub fn further_allocators(&self) -> Vec<Hooked> {
        let (mut used, standard) = (self.used_functions(), self.standard());
        used.retain(|entry| !standard.contains(&self.addr(entry)));
        used.dedup_by_key(|entry| entry.addr);
        if used.is_empty() {
            return Vec::new();
        }
        let reached = |entries: BTreeSet<Addr>, depth| -> BTreeSet<Addr> {
            self.graph.reached_from(entries, depth).iter().map(|node| node.code.addr).collect()
        };
        let allocating = &reached(self.allocating.clone(), 1) - &reached(self.freeing.clone(), 3);
        used.retain(|entry| !reached([self.addr(entry)].into(), DEPTH_OF_WRAPPERS).is_disjoint(&allocating));
        used.into_iter().map(|entry| self.hook(entry)).collect()
    }

    /// A hook on an allocating function whose signature is not known.
    fn hook(&self, entry: &SymbolEntry) -> Hooked {
        const MAX_SIZE_BITS: u64 = 32;
        let (name, addr) = (Image::readable_name(entry), self.addr(entry));
        let registers = self.graph.arguments_read(addr);

        // The BPF program needs only a size that is not too small. It takes the product of the arguments, each
        // plus one, and leaves out those that are large enough to be pointers.
        let factor = |&register: &u8| {
            let value = Term::Input(Input::AtEntry(register));
            let is_small = Term::of_words(BinaryOp::Less, value.clone(), Term::Const(1 << MAX_SIZE_BITS));
            Term::of_words(BinaryOp::Multiply, value, is_small).plus(1)
        };
        let size = registers.iter().map(factor).reduce(|a, b| Term::of_words(BinaryOp::Multiply, a, b));
        let block = Block { size, ..Block::at(RESULT) };
        let has_count = name.contains("calloc") || !name.contains("align");
        let size_guess = Some(SizeGuess { registers, has_count });
        Hooked { rank: Rank::Spare, size_guess, ..Hooked::new(&name, addr, HookRole::Allocates, vec![block]) }
    }
}
