//! Answers the questions about a program that arm nothing: `resolve` and `symbols`.
//!
//! A [`Lookup`] opens a file, a running process or the kernel, and asks the sizer and the planner what a watch would
//! do. A process is read without being stopped or traced. Printing the answers and the warnings is left to the caller.

use super::SymbolOptions;
use crate::arming::kernel_memory;
use crate::model::{Access, Error, Input, Placed, Result, Symbol, Term};
use crate::plan;
use crate::sizer::{self, Scope};
use crate::spec::Spec;
use crate::symbols::Search;
use crate::target::{AddressSpace, Images, Kernel, Memory, Program, process_of, procfs};
use crate::watch::follow;
use std::path::Path;

/// A program whose names can be looked up.
pub struct Lookup {
    program: Program,
    search: Search,
}

impl Lookup {
    fn new(options: &SymbolOptions, open: impl FnOnce(&Search) -> Result<Program>) -> Result<Self> {
        let search = Search::new(&options.debug_dirs, options.activity.clone());
        Ok(Self { program: open(&search)?, search })
    }

    pub fn of_file(path: &Path, options: &SymbolOptions) -> Result<Self> {
        Self::new(options, |search| Program::of_file(path, search))
    }

    pub fn of_process(id: i32, options: &SymbolOptions) -> Result<Self> {
        Self::new(options, |search| {
            let pid = process_of(id)?;
            let tid = procfs::live_thread(pid).unwrap_or(pid.leader());
            Ok(AddressSpace::open(&Images::new(search.clone()), tid, false)?.program())
        })
    }

    /// Opens the running kernel, or the saved files of one if the options give any.
    pub fn of_kernel(options: &SymbolOptions) -> Result<Self> {
        let files = &options.kernel_files;
        let live = files.kallsyms.is_none() && files.vmlinux.is_none();
        let memory = if live { kernel_memory() } else { Memory::default() };
        Self::new(options, |search| {
            Ok(Program::of_kernel(&Kernel::open(files, live, false, memory, search)?.into()))
        })
    }

    /// Describes how `spec` would be watched, as the watch with this `number`.
    pub fn resolve(&self, spec: &Spec, number: u32, pin: bool) -> Result<Placed> {
        let (program, rules, kernel) = (&self.program, self.program.rules, self.program.kernel.is_some());
        let looking = format!("looking up {}", spec.label());
        let mut place =
            self.search.activity.during(looking, || sizer::place(&Scope::new(program), spec, false))?;
        place.notes.extend(place.blind_spots.clone());
        if place.resolver.is_some() {
            place.notes.push("it is a GNU IFUNC whose implementation this process has not chosen yet".into());
        }
        // A file's thread-local and per-CPU variables are shown by their symbol's value.
        let is_base = |term: &Term| {
            matches!(term, Term::Input(Input::CpuOffset))
                || !program.is_process() && *term == Term::Input(Input::ThreadPointer)
        };
        let without_base = |term: &Term| if is_base(term) { Some(Term::Const(0)) } else { None };
        let term = place.sites.first().map(|site| site.addr.replaced(&without_base));
        let addr = term.and_then(|term| follow(&term, &program.memory, kernel).0);
        let mut placed = plan::describe(&place, spec, number, rules, pin, addr);
        if !placed.fits() && placed.access != Access::Execute {
            let shrunk = plan::shrink_estimate(&mut place, spec.label(), rules, rules.data_slots);
            if placed.size_source != crate::model::SizeSource::Gap {
                let how = if placed.access.reads() {
                    "`watch` replays a command to see it"
                } else {
                    "`watch` protects its pages, replays the command, or compares it"
                };
                placed.notes.push(how.into());
            }
            let advice =
                shrunk.map(|_| format!("`watch` takes the first {} bytes of this estimate", place.len));
            placed
                .notes
                .extend(advice.or_else(|| plan::too_large(&placed, spec, rules).hint().map(str::to_owned)));
        }
        Ok(placed)
    }

    /// The symbols that can be watched, or only those whose whole name matches `pattern`.
    pub fn symbols(&self, pattern: Option<&glob::Pattern>) -> Vec<Symbol> {
        let list = || sizer::list_symbols(&self.program, pattern);
        self.search.activity.during("listing the symbols".into(), list)
    }

    /// How well the kernel's variables can be named and sized, for a lookup of the kernel.
    pub(super) fn kernel_names(&self) -> Result<String> {
        if self.program.modules[0].image.elf.is_some() {
            Ok("a vmlinux with debug information was found".into())
        } else if self.program.kernel.as_ref().is_some_and(|kernel| kernel.lists_variables()) {
            Ok("kallsyms lists variables; their sizes are estimates without a vmlinux".into())
        } else {
            Err(Error::new("kallsyms lists no variables (no CONFIG_KALLSYMS_ALL)")
                .with_hint("give the kernel's debug image with --vmlinux"))
        }
    }

    /// The warnings about debug files since the last call.
    pub fn take_warnings(&self) -> Vec<Error> {
        self.search.take_warnings()
    }
}
