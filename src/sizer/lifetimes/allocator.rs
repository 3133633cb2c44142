//! The functions by which a program's allocator takes blocks back and hands them out, whichever it is.
//! This module knows the standard ones by name, and leaves it to `allocator_code` to find the rest from those.

use super::allocator_code::AllocatorCode;
use super::call_graph::CallGraph;
use super::runtimes::{self, FAMILY_PREFIXES, glibc, without_family_prefix};
use crate::arch;
use crate::model::{Addr, BinaryOp, Block, Duty, Hooked, Input, Number, Rank, Term};
use crate::symbols::{Entry, Image, Relocation, SymbolKind};
use crate::target::{Disassembly, Loaded, Program};

fn plain_name(entry: &Entry) -> String {
    match entry.name.contains("__rust_") {
        true => without_family_prefix(&Image::readable_name(entry)).into(),
        false => without_family_prefix(&entry.name).into(),
    }
}

fn at_entry(index: usize) -> Term {
    Term::Input(Input::AtEntry(arch::ARGUMENTS[index]))
}

/// The arguments whose product is the size that a call of `name` has asked for, if that is an allocating function.
fn size_factors(name: &str) -> Vec<Term> {
    runtimes::size_arguments(name).iter().copied().map(at_entry).collect()
}

/// The size that a call of `name` has asked for, if that is an allocating function.
pub(super) fn requested_size(name: &str) -> Option<Term> {
    size_factors(name).into_iter().reduce(|a, b| Term::binary(BinaryOp::Multiply, Number::ADDRESS, a, b))
}

pub(super) fn argument(index: usize) -> Term {
    Term::Input(Input::Register(arch::ARGUMENTS[index].into()))
}

/// The block that a call of `name` gives back, if that is a freeing function.
fn freed_block(name: &str, is_glibc: bool) -> Option<Block> {
    let size = runtimes::freed_size_argument(name)?.map(argument);
    Some(if is_glibc {
        glibc::block_with_header(argument(0))
    } else {
        Block { size, ..Block::at(argument(0)) }
    })
}

fn allocated_block(name: &str) -> Option<Block> {
    let start = match name {
        "posix_memalign" => at_entry(0).load_word(),
        _ if runtimes::is_placement_new(name) => return None,
        _ => Term::Input(Input::Register(arch::RESULT_REGISTER.into())),
    };
    Some(Block { size: Some(requested_size(name)?), ..Block::at(start) })
}

fn is_cpp_runtime(module: &Loaded) -> bool {
    runtimes::is_cpp_library(&module.image.name)
}

fn imports(module: &Loaded, name: &str) -> bool {
    module.image.relocations().iter().any(|(_, it)| matches!(it, Relocation::Address(it) if it == name))
}

/// One of the allocator's functions, as the loader binds it.
struct Found<'a> {
    module: &'a Loaded,
    entry: &'a Entry,
    name: String,
}

impl Found<'_> {
    fn addr(&self) -> Addr {
        self.module.live(self.entry.addr)
    }

    fn is_of_glibc(&self) -> bool {
        let has = |name| self.module.image.own_symbols().named(name).is_some();
        self.entry.name.as_ref() == self.name
            && !self.name.starts_with('_')
            && (has("main_arena") || has("gnu_get_libc_version") && self.module.image.answers_to("libc"))
    }

    /// Whether it only passes its work on to the C library's function, which is hooked anyway.
    fn is_forwarder(&self, program: &Program) -> bool {
        let code = Disassembly(self.module);
        let callee = |call: arch::Operation| {
            let bound = || self.module.symbol_at(program.memory.pointer(code.slot_of(&call)?)?);
            code.callee_name(&call).or_else(|| bound().map(Image::readable_name))
        };
        is_cpp_runtime(self.module)
            || self.name == "reallocarray" && self.is_of_glibc()
            || self.name.starts_with("__rust_")
                && code
                    .operations(self.addr(), self.entry.size)
                    .filter_map(callee)
                    .any(|it| it.contains("__rdl_"))
    }

    /// `None` if nothing calls it. A library that is loaded later may yet call it by its standard name.
    fn rank(&self, program: &Program) -> Option<Rank> {
        let is_runtime =
            |it: &Loaded| it == self.module || is_cpp_runtime(it) || it.image.name.starts_with("ld-");
        let users: Vec<_> = program.modules.iter().filter(|it| imports(it, &self.entry.name)).collect();
        match self.name.as_str() {
            "free" | "malloc" => Some(Rank::Spare),
            _ if program.modules.first() == Some(self.module) || !self.entry.exported => Some(Rank::Spare),
            _ if users.iter().any(|it| !is_runtime(it)) => Some(Rank::Spare),
            _ => (!users.is_empty() || *self.entry.name == self.name).then_some(Rank::Unlikely),
        }
    }
}

pub(super) struct Allocator<'a> {
    program: &'a Program,
    functions: Vec<Found<'a>>,
}

impl<'a> Allocator<'a> {
    /// `home` is the file that makes the objects, which may have an allocator of its own inside.
    pub fn of(program: &'a Program, home: Option<&Loaded>) -> Self {
        let mut functions = Vec::<Found>::new();
        for (index, module) in program.modules.iter().enumerate() {
            let sees_private = (index == 0 || Some(module) == home) && !module.image.answers_to("libc");
            for entry in module.image.own_symbols().entries() {
                if entry.kind != SymbolKind::Function || entry.superseded || !(entry.exported || sees_private)
                {
                    continue;
                }
                let name = plain_name(entry);
                let is_known = freed_block(&name, false).is_some() || allocated_block(&name).is_some();
                let is_shadowed = || entry.exported && functions.iter().any(|it| it.entry.name == entry.name);
                if is_known && !is_shadowed() {
                    functions.push(Found { module, entry, name });
                }
            }
        }
        functions.retain(|function| !function.is_forwarder(program));
        Self { program, functions }
    }

    /// The most likely first, and one for each address.
    fn hooks(&self, duty: Duty, block_of: impl Fn(&Found) -> Option<Block>) -> Vec<Hooked> {
        let hook = |function: &Found| {
            let (block, rank) = (block_of(function)?, function.rank(self.program)?);
            let name = Image::readable_name(function.entry);
            let new_size = if duty == Duty::Ends { size_factors(&function.name) } else { Vec::new() };
            Some(Hooked { rank, new_size, ..Hooked::new(&name, function.addr(), duty, vec![block]) })
        };
        let mut all: Vec<Hooked> = self.functions.iter().filter_map(hook).collect();
        // Aliases may differ in their arguments, and then only what they have in common holds.
        all.sort_by_key(|it| (it.addr, it.blocks[0].size.is_some(), it.rank));
        all.dedup_by(|later, first| {
            first.rank = if later.addr == first.addr { first.rank.min(later.rank) } else { first.rank };
            later.addr == first.addr
        });
        all.sort_by_key(|it| {
            (it.rank, it.name.contains("realloc") || it.name.contains("rallocx"), &*it.name == "free")
        });
        all
    }

    pub fn enders(&self) -> Vec<Hooked> {
        self.hooks(Duty::Ends, |function| freed_block(&function.name, function.is_of_glibc()))
    }

    /// The standard functions that hand out a block.
    pub fn allocators(&self) -> Vec<Hooked> {
        self.hooks(Duty::Allocates, |function| allocated_block(&function.name))
    }

    /// Hooks on the calls by which an allocator gives memory back to the kernel, or gets the same again. Whoever
    /// has that address next need not have it from the allocator, so the memory counts as handed out.
    pub fn kernel_calls(&self) -> Vec<Hooked> {
        let result = Term::Input(Input::Register(arch::RESULT_REGISTER.into()));
        let calls = [
            ("munmap", at_entry(0), at_entry(1)),
            ("mremap", at_entry(0), at_entry(1)),
            ("sbrk", result, at_entry(0)),
        ];
        let mut hooks = Vec::new();
        for (name, start, size) in calls {
            let block = Block { size: Some(size), ..Block::at(start) };
            // The loader has copies of its own, for its own memory.
            let users =
                self.program.modules.iter().filter(|it| it.image.answers_to("libc") || self.lies_in(it));
            for addr in users.filter_map(|module| module.own_symbol(name)) {
                hooks.push(Hooked {
                    rank: Rank::Unlikely,
                    ..Hooked::new(name, addr, Duty::Allocates, vec![block.clone()])
                });
            }
        }
        hooks
    }

    fn lies_in(&self, module: &Loaded) -> bool {
        self.functions.iter().any(|function| function.module == module)
    }

    /// The allocator's code in each file that has some. `home` is the file whose code makes the objects.
    pub fn code(&self, home: Option<&Loaded>) -> Vec<AllocatorCode<'a>> {
        let Self { program, .. } = *self;
        let in_module = |module: &'a Loaded| {
            let own = || self.functions.iter().filter(|function| function.module == module);
            let allocates = |function: &&Found| allocated_block(&function.name).is_some();
            let is_used = |prefix: &&str| own().any(|function| function.entry.name.starts_with(prefix));
            let has_other_code = program.modules.first() == Some(module)
                || Some(module) == home
                || module.image.answers_to("libc");
            AllocatorCode {
                program,
                module,
                graph: CallGraph::new(program, module),
                allocating: own().filter(allocates).map(Found::addr).collect(),
                freeing: own().filter(|function| !allocates(function)).map(Found::addr).collect(),
                prefixes: FAMILY_PREFIXES.into_iter().filter(is_used).collect(),
                is_whole_file: !has_other_code && own().any(|function| allocates(&function)),
            }
        };
        program.modules.iter().filter(|module| self.lies_in(module)).map(in_module).collect()
    }
}
