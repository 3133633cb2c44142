//! Which definition a name means, by the loader's rules.

use super::Scope;
use super::advice::ambiguous;
use crate::model::{Addr, Error, ErrorKind, Language, Result, language};
use crate::spec::{Spec, did_you_mean};
use crate::symbols::{Definition, Image, path_ends_with};
use crate::target::{Loaded, Program};

#[derive(Clone)]
pub(super) struct Found {
    pub module: Loaded,
    pub definition: Definition,
}

impl Found {
    /// An address, or the offset of a thread-local or per-CPU variable.
    pub fn value(&self) -> u64 {
        self.module.value_of(&self.definition.entry)
    }

    pub fn addr(&self) -> Addr {
        self.module.live(self.definition.entry.addr)
    }

    pub fn source_file(&self) -> Option<String> {
        self.module.image.source_file(&self.definition.entry)
    }
}

fn is_source_file(origin: &str) -> bool {
    let is_known = |extension| language::ALL.iter().any(|it| it.extensions().contains(&extension));
    origin.rsplit_once('.').is_some_and(|(_, extension)| is_known(extension))
}

/// Whether the spec's `@WHERE` allows this file.
pub fn may_lie_in(spec: &Spec, image: &Image) -> bool {
    spec.origin().is_none_or(|origin| is_source_file(origin) || image.answers_to(origin))
}

#[derive(Clone, Copy)]
pub(super) struct Lookup<'a> {
    program: &'a Program,
    pc: Option<Addr>,
    is_incidental: bool,
}

impl<'a> Lookup<'a> {
    pub fn new(scope: &Scope<'a>) -> Self {
        Self { program: scope.program, pc: scope.pc, is_incidental: scope.is_incidental }
    }

    /// The modules that `origin` allows: all of them, unless it names some.
    pub fn modules(&self, origin: Option<&str>) -> Result<Vec<&'a Loaded>> {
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
        let mut found = self.spelled_so(module, name, exported_only);
        for language in language::ALL.into_iter().filter(|_| self.program.kernel.is_none()) {
            let is_its = |it: &dyn Language| it.numbers() == language.numbers();
            for spelling in &language.spellings(name) {
                if found.is_empty() && module.image.may_have(language) {
                    found = self.spelled_so(module, spelling, exported_only);
                    found.retain(|it| is_its(it.module.image.language_of(&it.definition.entry)));
                }
            }
        }
        found
    }

    fn spelled_so(&self, module: &Loaded, name: &str, exported_only: bool) -> Vec<Found> {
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
            let described =
                module.image.debug().map(|debug| debug.variables.entries_named(name)).unwrap_or_default();
            definitions.extend(
                described.into_iter().map(|entry| Definition { name: entry.name.to_string(), entry }),
            );
        }
        let definitions = definitions.into_iter().filter(|d| d.entry.exported || !exported_only);
        definitions.map(|definition| Found { module: module.clone(), definition }).collect()
    }

    /// The definitions that `name` can mean, after the executable's and then the loader's choice.
    pub fn candidates(&self, name: &str, origin: Option<&str>) -> Result<Vec<Found>> {
        let modules = self.modules(origin)?;
        let everywhere = || modules.iter().flat_map(|module| self.definitions_in(module, name, false));
        if let Some(file) = origin.filter(|origin| is_source_file(origin)) {
            // An ELF symbol knows its file's name but not the folder.
            let is_meant =
                |path: &str| path_ends_with(path, file) || !path.contains('/') && path_ends_with(file, path);
            let in_module = |module: &&Loaded| {
                let all = self.definitions_in(module, name, false).into_iter();
                let (declared, mut others): (Vec<_>, Vec<_>) =
                    all.partition(|it| it.source_file().as_deref().is_some_and(is_meant));
                // A static from a header belongs to each file that includes it.
                others.retain(|it| it.definition.entry.file.as_deref().is_some_and(is_meant));
                if declared.is_empty() { others } else { declared }
            };
            return Ok(modules.iter().map(in_module).find(|found| !found.is_empty()).unwrap_or_default());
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

    pub fn only(&self, name: &str, mut candidates: Vec<Found>) -> Result<Option<Found>> {
        // In a function, a name means that of its own source file.
        if let Some(file) = self.pc.filter(|_| candidates.len() > 1).and_then(|pc| self.source_file_at(pc))
            && let Some(near) = candidates.iter().find(|found| found.source_file().as_ref() == Some(&file))
        {
            return Ok(Some(near.clone()));
        }
        if candidates.len() > 1 { Err(ambiguous(name, &candidates)) } else { Ok(candidates.pop()) }
    }

    pub fn module_at(&self, pc: Addr) -> Option<Loaded> {
        match &self.program.kernel {
            Some(kernel) => kernel.holding(pc, true),
            None => self.program.module_at(pc).cloned(),
        }
    }

    fn source_file_at(&self, pc: Addr) -> Option<String> {
        let module = self.module_at(pc)?;
        module.image.debug()?.lines.frames(module.linked(pc)).pop()?.file
    }
}
