//! Which definition a name means, by the loader's rules, and what is known of its type.

use super::{Object, Scope};
use crate::model::{Error, ErrorKind, Input, Kind, Result, SizeSource, Symbol, Term, Type};
use crate::spec::did_you_mean;
use crate::symbols::{Definition, Image, Relocation, SymbolKind, path_ends_with};
use crate::target::{Loaded, Program};
use std::sync::Arc;

const SOURCE_EXTENSIONS: [&str; 10] = ["c", "h", "cc", "cpp", "cxx", "hpp", "rs", "go", "S", "s"];

#[derive(Clone)]
pub(super) struct Found {
    pub module: Loaded,
    pub definition: Definition,
}

impl Found {
    pub fn addr(&self) -> u64 {
        self.module.address_of(&self.definition.entry)
    }

    fn source_file(&self) -> Option<String> {
        self.module.image.source_file(&self.definition.entry)
    }
}

fn is_source_file(origin: &str) -> bool {
    origin.rsplit_once('.').is_some_and(|(_, extension)| SOURCE_EXTENSIONS.contains(&extension))
}

impl Scope<'_> {
    /// The modules that `origin` allows: all of them, unless it names some.
    pub(super) fn modules(&self, origin: Option<&str>) -> Result<Vec<&Loaded>> {
        let all = &self.program.modules;
        let Some(origin) = origin.filter(|origin| !is_source_file(origin)) else {
            // Until the libraries are there, a name must not fall to the loader's private copy.
            let is_loading = self.program.loader.as_ref().is_some_and(|loader| !loader.ready);
            return Ok(all.iter().take(if is_loading { 1 } else { usize::MAX }).collect());
        };
        let named: Vec<_> = all.iter().filter(|module| module.image.answers_to(origin)).collect();
        if !named.is_empty() {
            return Ok(named);
        }
        let names: Vec<_> =
            all.iter().map(|module| module.image.name.split(".so").next().unwrap_or_default()).collect();
        let loaded = || format!("the loaded files are {}", names[..names.len().min(12)].join(", "));
        let error = Error::new(format!("`{origin}` is not loaded")).with_kind(ErrorKind::UnknownOrigin);
        Err(error.with_hint(did_you_mean(origin, &names).unwrap_or_else(loaded)))
    }

    fn definitions_in(&self, module: &Loaded, name: &str, exported_only: bool) -> Vec<Found> {
        if exported_only && !module.image.may_export(name) {
            return Vec::new();
        }
        let mut module = module.clone();
        if let Some(kernel) = &self.program.kernel
            && !module.image.definitions(name).is_empty()
        {
            module = kernel.detailed(&module);
        }
        let mut definitions = module.image.definitions(name);
        // `strip -x` and `ld -x` drop local symbols and keep the DWARF.
        if definitions.is_empty()
            && self.program.kernel.is_none()
            && self.program.modules.first() == Some(&module)
        {
            let described = module.image.debug().map(|debug| debug.entries_named(name)).unwrap_or_default();
            definitions.extend(
                described.into_iter().map(|entry| Definition { name: entry.name.to_string(), entry }),
            );
        }
        let definitions = definitions.into_iter().filter(|d| d.entry.exported || !exported_only);
        definitions.map(|definition| Found { module: module.clone(), definition }).collect()
    }

    /// The definitions that `name` can mean, after the executable's and then the loader's choice.
    pub(super) fn candidates(&self, name: &str, origin: Option<&str>) -> Result<Vec<Found>> {
        let modules = self.modules(origin)?;
        let everywhere = || modules.iter().flat_map(|module| self.definitions_in(module, name, false));
        if let Some(file) = origin.filter(|origin| is_source_file(origin)) {
            let is_in_file = |found: &Found| {
                // An ELF symbol knows its file's name but not the folder.
                found.source_file().is_some_and(|path| {
                    path_ends_with(&path, file) || !path.contains('/') && path_ends_with(file, &path)
                })
            };
            let in_module = |module: &&Loaded| {
                self.definitions_in(module, name, false).into_iter().filter(is_in_file).collect()
            };
            return Ok(modules
                .iter()
                .map(in_module)
                .find(|found: &Vec<Found>| !found.is_empty())
                .unwrap_or_default());
        }
        if self.program.kernel.is_some() || origin.is_some() {
            return Ok(everywhere().collect());
        }
        let mut by_precedence =
            modules.iter().enumerate().map(|(index, module)| self.definitions_in(module, name, index > 0));
        Ok(by_precedence
            .find(|found| !found.is_empty())
            .unwrap_or_else(|| everywhere().take(if self.is_incidental { 0 } else { usize::MAX }).collect()))
    }

    pub(super) fn only(&self, name: &str, mut candidates: Vec<Found>) -> Result<Option<Found>> {
        // In a function, a name means that of its own source file.
        if let Some(file) = self.pc.filter(|_| candidates.len() > 1).and_then(|pc| self.source_file_at(pc))
            && let Some(near) = candidates.iter().find(|found| found.source_file().as_ref() == Some(&file))
        {
            return Ok(Some(near.clone()));
        }
        if candidates.len() > 1 { Err(ambiguous(name, &candidates)) } else { Ok(candidates.pop()) }
    }

    pub(super) fn module_at(&self, pc: u64) -> Option<Loaded> {
        match &self.program.kernel {
            Some(kernel) => kernel.holding(pc, true),
            None => self.program.modules.iter().find(|module| module.extent().contains(pc)).cloned(),
        }
    }

    fn source_file_at(&self, pc: u64) -> Option<String> {
        let module = self.module_at(pc)?;
        module.image.debug()?.frames(module.linked(pc)).pop()?.file
    }

    /// The variable or function `name`, if there is one.
    pub(super) fn global(&self, name: &str, origin: Option<&str>) -> Result<Option<Object>> {
        match self.only(name, self.candidates(name, origin)?)? {
            Some(found) => {
                let is_foreign =
                    self.program.is_process() && self.program.modules.first() != Some(&found.module);
                if is_foreign && origin.is_none() && !found.definition.entry.exported {
                    self.note(format!(
                        "the program has no symbol `{name}`; this one is private to {}",
                        found.module.image.name
                    ));
                }
                self.object_of(&found).map(Some)
            }
            None if name == "errno" => Ok(self.errno_without_symbol(origin)),
            None => Ok(None),
        }
    }

    pub(super) fn object_of(&self, found: &Found) -> Result<Object> {
        let (entry, name) = (&found.definition.entry, &found.definition.name);
        self.found_in(&found.module);
        if entry.kind.is_code() {
            return Ok(Object::at(
                Term::Const(found.addr()),
                Type::new("function", 1, Kind::Function),
                SizeSource::Default,
            ));
        }
        let addr = match entry.kind {
            SymbolKind::ThreadLocal => self.thread_local(&found.module, entry.addr, name)?,
            SymbolKind::PerCpu => Term::Input(Input::CpuOffset).plus(found.addr()),
            _ => Term::Const(self.used_copy(found)),
        };
        let (ty, source) = self.variable_type(found).unwrap_or_else(|| {
            if let Some(file) = found.module.image.missing_debug_file() {
                self.note(format!("`{name}` has no type, because the debug file {file} was not found"));
            }
            let size =
                if entry.size_source == SizeSource::Default { self.program.rules.word } else { entry.size };
            (Type::untyped(size), entry.size_source)
        });
        Ok(Object::at(addr, ty, source))
    }

    pub(super) fn thread_local(&self, module: &Loaded, offset: u64, name: &str) -> Result<Term> {
        let Some(loader) = &self.program.loader else {
            return Ok(Term::Input(Input::ThreadPointer).plus(offset));
        };
        if !loader.ready {
            return Err(Error::new(format!("`{name}` has no address before the loader has run"))
                .with_kind(ErrorKind::UnknownName));
        }
        let unknown = || {
            Error::new(format!("cannot tell where {} keeps the thread-local `{name}`", module.image.name))
                .with_hint("this needs glibc 2.34 or later, or musl; watch one thread's copy by its address")
        };
        Ok(self.program.tls_block(module).ok_or_else(unknown)?.plus(offset))
    }

    /// musl keeps `errno` in its thread structure, where only the accessor's code points to it.
    fn errno_without_symbol(&self, origin: Option<&str>) -> Option<Object> {
        self.program.loader.as_ref().filter(|loader| loader.ready)?;
        let accessor = self.candidates("__errno_location", origin).ok()?.pop()?;
        let code = accessor.module.image.elf.as_ref()?.bytes_at(accessor.definition.entry.addr)?;
        let addr = Term::Input(Input::ThreadPointer).plus(crate::arch::thread_offset_returned(code)?);
        Some(Object::at(addr, Type::of_number(crate::model::Number::INT), SizeSource::Default))
    }

    /// A library's variable that the executable refers to directly is moved into the executable.
    fn used_copy(&self, found: &Found) -> u64 {
        let (entry, library) = (&found.definition.entry, &found.module.image);
        let earlier = self.program.modules.iter().take_while(|module| **module != found.module);
        for module in earlier.filter(|_| entry.exported) {
            let mut aliases = library.own_symbols().entries().iter().filter(|alias| alias.addr == entry.addr);
            let rival = aliases
                .find_map(|alias| module.image.own_symbols().named(&alias.name).filter(|e| e.exported));
            let Some(rival) = rival else { continue };
            let (name, other) = (&entry.name, &module.image.name);
            if module.image.relocations().contains(&(rival.addr, Relocation::Copy)) {
                self.note(format!(
                    "`{name}` of {} is used through its copy in {other}, which is watched",
                    library.name
                ));
                return module.address_of(rival);
            }
            self.note(format!("{other} defines `{name}` too, and the loader binds other files to that one"));
            break;
        }
        found.addr()
    }

    fn variable_type(&self, found: &Found) -> Option<(Arc<Type>, SizeSource)> {
        let (entry, image) = (&found.definition.entry, &found.module.image);
        let is_sized = entry.size_source == SizeSource::Elf;
        // A copied variable, or an alias that the linker made, is only declared in the DWARF.
        let declared = || {
            let ty = image.debug().filter(|_| entry.global)?.declared_type(&found.definition.name)?;
            (ty.size > 0 && (!is_sized || ty.size == entry.size)).then_some(ty)
        };
        if let Some(ty) = image.describe(entry).map(|(ty, _)| ty).or_else(declared) {
            let ty = self.completed(&ty);
            let longer = (is_sized && entry.size > ty.size).then(|| stretched(&ty, entry.size)).flatten();
            return longer
                .map(|ty| (ty, SizeSource::Elf))
                .or((ty.size > 0).then_some((ty, SizeSource::Dwarf)));
        }
        if &*entry.name == "errno" && entry.kind == SymbolKind::ThreadLocal {
            return Some((Type::of_number(crate::model::Number::INT), SizeSource::Elf));
        }
        let btf =
            self.program.kernel.as_ref().filter(|_| entry.kind == SymbolKind::PerCpu)?.btf(&image.name)?;
        Some((btf.variable(&entry.name)?, SizeSource::Btf))
    }

    pub(super) fn unknown_name(&self, name: &str, origin: Option<&str>) -> Error {
        if self.program.modules.is_empty() && !self.program.is_process() {
            return Error::new(format!("`{name}` cannot be read: the target has ended"))
                .with_hint("look at it from a watch's block, or at a stop");
        }
        let modules = self.modules(origin).unwrap_or_default();
        let first = modules.first().map(|module| &module.image);
        let place = origin.or(first.map(|image| image.name.as_str())).unwrap_or("the program");
        let libraries = if origin.is_none() && modules.len() > 1 && self.program.is_process() {
            " or its libraries"
        } else {
            ""
        };
        let place = if origin.is_none() && self.program.kernel.is_some() { "the kernel" } else { place };
        let error =
            Error::new(format!("no symbol `{name}` in {place}{libraries}")).with_kind(ErrorKind::UnknownName);
        if self.is_incidental || self.program.loader.as_ref().is_some_and(|loader| !loader.ready) {
            return error;
        }
        let elsewhere =
            origin.and_then(|_| self.candidates(name, None).ok()).filter(|found| !found.is_empty());
        let symbols = modules.iter().enumerate().map(|(index, module)| match index {
            0 => module.image.symbols(),
            _ => module.image.own_symbols(),
        });
        let known = symbols.flat_map(|table| table.entries()).map(Image::readable_name);
        let cause = match (&self.program.kernel, first) {
            _ if elsewhere.is_some() => elsewhere.map(|found| format!("there is {}", pasteable(&found).join(", "))),
            (Some(kernel), Some(image)) if image.elf.is_none() && !kernel.lists_variables() => Some(
                "this kernel lists no variables (it lacks CONFIG_KALLSYMS_ALL); give its debug image with --vmlinux".into(),
            ),
            (None, Some(image)) if image.debug().is_some_and(|debug| debug.is_optimized_away(name)) => {
                Some("the compiler optimized it away; make it volatile, or build with -O0".into())
            }
            _ => did_you_mean(name, known),
        };
        let stripped = first.filter(|image| self.program.kernel.is_none() && image.is_stripped());
        let hints = [
            cause,
            stripped.map(|image| format!("{} is stripped, so only exported names are known (see --debug-dir)", image.name)),
            (origin.is_none() && self.program.is_process())
                .then(|| format!("to wait for a library or program that is loaded later, write `{name}@libNAME` or `{name}@PROGRAM`")),
        ];
        let hint = hints.into_iter().flatten().collect::<Vec<_>>().join("\n");
        error.with_hint(if hint.is_empty() {
            "`tripline symbols` lists what can be watched".into()
        } else {
            hint
        })
    }
}

/// A type that ends in an array without a length, with that array filling `size` bytes in all.
fn stretched(ty: &Type, size: u64) -> Option<Arc<Type>> {
    match ty.kind.clone() {
        Kind::Array { element, count: None | Some(0) } => {
            let count = size.checked_div(element.size)?;
            Some(Type::array_of(element, Some(count)))
        }
        Kind::Record { mut members } => {
            let last = members.last_mut()?;
            last.layout.ty = stretched(&last.layout.ty, size.checked_sub(last.offset)?)?;
            Some(Type::new(&ty.name, size, Kind::Record { members }))
        }
        _ => None,
    }
}

/// For each candidate, the shortest spec that means it alone.
pub(super) fn pasteable(candidates: &[Found]) -> Vec<String> {
    let forms = |found: &Found| {
        let (name, module) = (&found.definition.name, &found.module.image.name);
        let file = found.source_file().unwrap_or_default();
        let tails = file.rmatch_indices('/').map(|(slash, _)| &file[slash + 1..]).chain([file.as_str()]);
        let mut forms = vec![name.clone(), found.definition.signature(), format!("{name}@{module}")];
        forms.extend(tails.filter(|tail| !tail.is_empty()).map(|tail| format!("{name}@{tail}")));
        forms.push(format!("'{}'", found.definition.entry.name));
        forms
    };
    let all: Vec<Vec<String>> = candidates.iter().take(32).map(forms).collect();
    let spec = |(found, own): (&Found, &Vec<String>)| {
        // A bare name is no use when it is how another candidate's name ends.
        let rivals = |form: &String| {
            all.iter()
                .filter(|other| other.contains(form) || other[0].ends_with(&format!("::{form}")))
                .count()
        };
        let unique = own.iter().skip(if all.len() == 1 { 2 } else { 0 }).find(|form| rivals(form) == 1);
        let entry = &found.definition.entry;
        let suffix =
            if entry.kind.is_code() { ":x".into() } else { format!("/{}:w", entry.size.clamp(1, 8)) };
        unique.cloned().unwrap_or_else(|| format!("mem:{:#x}{suffix}", found.addr()))
    };
    candidates.iter().zip(&all).map(spec).collect()
}

pub(super) fn ambiguous(name: &str, candidates: &[Found]) -> Error {
    Error::new(format!("`{name}` is ambiguous: it has {} definitions", candidates.len()))
        .with_hint(format!("choose one of\n  {}", pasteable(candidates).join("\n  ")))
}

/// The symbols whose name fits `pattern`, in address order within each file.
pub fn list_symbols(program: &Program, pattern: Option<&glob::Pattern>) -> Vec<Symbol> {
    let scope = Scope::new(program);
    let mut symbols = Vec::new();
    for module in &program.modules {
        // Sizing one variable takes a scan of the DWARF, which only pays for a few.
        let fitting =
            module.image.symbols().entries().iter().filter(|entry| !entry.superseded).filter_map(|entry| {
                let name = Image::readable_name(entry);
                let forms = [name.as_str(), &entry.name, name.rsplit("::").next().unwrap_or_default()];
                let fits = pattern.is_none_or(|pattern| forms.iter().any(|form| pattern.matches(form)));
                fits.then_some((entry, name))
            });
        let fitting: Vec<_> = fitting.collect();
        let affordable =
            module.image.can_describe(fitting.iter().filter(|(entry, _)| !entry.kind.is_code()).count());
        for (entry, name) in fitting {
            let found =
                Found { module: module.clone(), definition: Definition { entry: entry.clone(), name } };
            let detailed = affordable && !entry.kind.is_code();
            let typed = detailed.then(|| scope.variable_type(&found)).flatten();
            let (len, size_source) =
                typed.map_or((entry.size, entry.size_source), |(ty, source)| (ty.size, source));
            symbols.push(Symbol {
                addr: found.addr(),
                len,
                size_source,
                kind: entry.kind.name(),
                module: module.image.name.clone(),
                file: if detailed { found.source_file() } else { entry.file.as_deref().map(str::to_owned) },
                name: found.definition.name,
            });
        }
    }
    symbols
}
