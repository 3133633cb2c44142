//! Finds the functions by which a process's allocator frees and allocates blocks, and builds their hooks.
//!
//! The standard functions are found by the names in `runtimes`, in every module, with the dynamic loader's
//! precedence. That covers a preloaded or statically linked allocator too. Finding the rest of the allocator from
//! them is left to `allocator_code`.

use super::allocator_code::{AllocatorCode, functions_of};
use super::call_graph::CallGraph;
use super::parameters::{RESULT, argument};
use crate::arch;
use crate::model::{Addr, BinaryOp, Block, HookRole, Hooked, Input, Rank, Term};
use crate::sizer::lookup::imports;
use crate::sizer::runtimes::{self, FAMILY_PREFIXES, glibc, is_cpp_library, without_family_prefix};
use crate::symbols::{Image, SymbolEntry};
use crate::target::{Disassembly, Loaded, Program};

/// A function's name without its allocator's prefix. Only Rust's allocator shims are demangled, since C++'s
/// operators are matched by their mangled names.
fn standard_name(entry: &SymbolEntry) -> String {
    let demangled = entry.name.contains("__rust_").then(|| Image::readable_name(entry));
    without_family_prefix(demangled.as_deref().unwrap_or(&entry.name)).into()
}

/// The argument with this index as it was at the call's entry, for a hook at the return.
fn argument_at_entry(index: usize) -> Term {
    Term::Input(Input::AtEntry(arch::ARGUMENTS[index]))
}

/// The arguments whose product is the size that a call of `name` has requested. Empty unless it allocates.
fn size_factors(name: &str) -> Vec<Term> {
    runtimes::size_arguments(name).iter().copied().map(argument_at_entry).collect()
}

/// The size that a call of `name` has requested, if that is a standard allocating function.
pub fn requested_size(name: &str) -> Option<Term> {
    size_factors(name).into_iter().reduce(|a, b| Term::of_words(BinaryOp::Multiply, a, b))
}

/// The block that a call of `name` hands out, if that is a standard allocating function.
fn allocated_block(name: &str) -> Option<Block> {
    let start = match name {
        "posix_memalign" => argument_at_entry(0).load_word(),
        _ if runtimes::is_placement_new(name) => return None,
        _ => RESULT,
    };
    Some(Block { size: Some(requested_size(name)?), ..Block::at(start) })
}

/// A standard function of the allocator, as the loader binds it.
struct AllocatorFunction<'a> {
    module: &'a Loaded,
    entry: &'a SymbolEntry,
    name: String,
}

impl AllocatorFunction<'_> {
    fn addr(&self) -> Addr {
        self.module.live(self.entry.addr)
    }

    /// Whether this is glibc's own function, whose blocks have a chunk header that gives their size.
    fn is_of_glibc(&self) -> bool {
        let has = |name| self.module.image.own_symbols().named(name).is_some();
        self.entry.name.as_ref() == self.name
            && !self.name.starts_with('_')
            && (has("main_arena") || has("gnu_get_libc_version") && self.module.image.answers_to("libc"))
    }

    /// The block that a call gives back, if this is a freeing function.
    fn freed_block(&self) -> Option<Block> {
        let size = runtimes::freed_size_argument(&self.name)?.map(argument);
        let block = Block { size, ..Block::at(argument(0)) };
        Some(if self.is_of_glibc() { glibc::block_with_header(block.start) } else { block })
    }

    /// Whether this function only passes its work on to the C library's, which is hooked anyway. Rust's default
    /// allocator is recognized by its calls of the `__rdl_` functions.
    fn is_forwarder(&self, program: &Program) -> bool {
        let code = Disassembly(self.module);
        let callee = |call: arch::Operation| {
            let bound = || self.module.symbol_at(program.memory.pointer(code.slot_of(&call)?)?);
            code.callee_name(&call).or_else(|| bound().map(Image::readable_name))
        };
        let callees = || code.operations(self.addr(), self.entry.size).filter_map(callee);
        is_cpp_library(&self.module.image.name)
            || self.name == "reallocarray" && self.is_of_glibc()
            || self.name.starts_with("__rust_") && callees().any(|name| name.contains("__rdl_"))
    }

    /// A heuristic for how likely the program is to call this function, by which modules import it. `None` if
    /// nothing will. A function with a standard name always has a rank, since a library that is loaded later may
    /// call it.
    fn rank(&self, program: &Program) -> Option<Rank> {
        let is_runtime = |user: &Loaded| {
            user == self.module || is_cpp_library(&user.image.name) || user.image.name.starts_with("ld-")
        };
        let is_user = |user: &&Loaded| imports(user).any(|(_, name)| *name == *self.entry.name);
        let users: Vec<_> = program.modules.iter().filter(is_user).collect();
        match self.name.as_str() {
            "free" | "malloc" => Some(Rank::Spare),
            _ if program.modules.first() == Some(self.module) || !self.entry.exported => Some(Rank::Spare),
            _ if users.iter().any(|user| !is_runtime(user)) => Some(Rank::Spare),
            _ => (!users.is_empty() || *self.entry.name == self.name).then_some(Rank::Unlikely),
        }
    }
}

/// The standard allocator functions of one process.
pub struct ProcessAllocator<'a> {
    program: &'a Program,
    functions: Vec<AllocatorFunction<'a>>,
}

impl<'a> ProcessAllocator<'a> {
    /// `home` is the module that makes the objects, which may have a private allocator of its own.
    pub fn of(program: &'a Program, home: Option<&Loaded>) -> Self {
        let mut functions = Vec::<AllocatorFunction>::new();
        for (index, module) in program.modules.iter().enumerate() {
            let sees_private = (index == 0 || Some(module) == home) && !module.image.answers_to("libc");
            let is_visible = |entry: &&SymbolEntry| !entry.superseded && (entry.exported || sees_private);
            for entry in functions_of(module).filter(is_visible) {
                let name = standard_name(entry);
                let is_known =
                    runtimes::freed_size_argument(&name).is_some() || allocated_block(&name).is_some();
                let is_shadowed =
                    || entry.exported && functions.iter().any(|known| known.entry.name == entry.name);
                if is_known && !is_shadowed() {
                    functions.push(AllocatorFunction { module, entry, name });
                }
            }
        }
        functions.retain(|function| !function.is_forwarder(program));
        Self { program, functions }
    }

    /// A hook for each function that `block_of` accepts, the most likely first, and only one for each address.
    fn hooks(&self, role: HookRole, block_of: impl Fn(&AllocatorFunction) -> Option<Block>) -> Vec<Hooked> {
        let hook = |function: &AllocatorFunction| {
            let (block, rank) = (block_of(function)?, function.rank(self.program)?);
            let name = Image::readable_name(function.entry);
            let new_size = if role == HookRole::Ends { size_factors(&function.name) } else { Vec::new() };
            Some(Hooked { rank, new_size, ..Hooked::new(&name, function.addr(), role, vec![block]) })
        };
        let mut all: Vec<Hooked> = self.functions.iter().filter_map(hook).collect();
        // Aliases may differ in their arguments, and then only what they have in common holds.
        all.sort_by_key(|hook| (hook.addr, hook.blocks[0].size.is_some(), hook.rank));
        all.dedup_by(|later, first| {
            first.rank = if later.addr == first.addr { first.rank.min(later.rank) } else { first.rank };
            later.addr == first.addr
        });
        // Without uprobes, the earlier hooks get the debug registers.
        let resizes = |hook: &Hooked| hook.name.contains("realloc") || hook.name.contains("rallocx");
        all.sort_by_key(|hook| (hook.rank, resizes(hook), &*hook.name == "free"));
        all
    }

    /// Hooks on the standard functions that take a block back.
    pub fn enders(&self) -> Vec<Hooked> {
        self.hooks(HookRole::Ends, |function| function.freed_block())
    }

    /// Hooks on the standard functions that hand out a block.
    pub fn allocators(&self) -> Vec<Hooked> {
        self.hooks(HookRole::Allocates, |function| allocated_block(&function.name))
    }

    /// Hooks on the functions by which an allocator gives memory back to the kernel, or gets the same memory
    /// again. Whoever has that address next need not have it from the allocator, so the memory counts as handed
    /// out.
    pub fn mapping_functions(&self) -> Vec<Hooked> {
        let (first, second) = (|| argument_at_entry(0), || argument_at_entry(1));
        let calls = [("munmap", first(), second()), ("mremap", first(), second()), ("sbrk", RESULT, first())];
        let mut hooks = Vec::new();
        for (name, start, size) in calls {
            let block = Block { size: Some(size), ..Block::at(start) };
            // The dynamic loader has its own copies of these functions, for its own memory, and they are left out.
            let users = self
                .program
                .modules
                .iter()
                .filter(|module| module.image.answers_to("libc") || self.lies_in(module));
            for addr in users.filter_map(|module| module.own_symbol(name)) {
                let hook = Hooked::new(name, addr, HookRole::Allocates, vec![block.clone()]);
                hooks.push(Hooked { rank: Rank::Unlikely, ..hook });
            }
        }
        hooks
    }

    fn lies_in(&self, module: &Loaded) -> bool {
        self.functions.iter().any(|function| function.module == module)
    }

    /// The allocator's code in each module that has some. `home` is the module whose code makes the objects.
    pub fn code(&self, home: Option<&Loaded>) -> Vec<AllocatorCode<'a>> {
        let program = self.program;
        let in_module = |module: &'a Loaded| {
            let own = || self.functions.iter().filter(|function| function.module == module);
            let allocates = |function: &&AllocatorFunction| allocated_block(&function.name).is_some();
            let is_used = |prefix: &&str| own().any(|function| function.entry.name.starts_with(prefix));
            let has_other_code = program.modules.first() == Some(module)
                || Some(module) == home
                || module.image.answers_to("libc");
            AllocatorCode {
                program,
                module,
                graph: CallGraph::new(program, module),
                allocating: own().filter(allocates).map(AllocatorFunction::addr).collect(),
                freeing: own().filter(|function| !allocates(function)).map(AllocatorFunction::addr).collect(),
                prefixes: FAMILY_PREFIXES.into_iter().filter(is_used).collect(),
                is_whole_file: !has_other_code && own().any(|function| allocates(&function)),
            }
        };
        program.modules.iter().filter(|module| self.lies_in(module)).map(in_module).collect()
    }
}
