//! Where a global or thread-local variable is, and what is known of its type.

use super::lookup::Found;
use super::{Object, Scope, advice, located};
use crate::arch;
use crate::model::{Addr, Error, ErrorKind, Input, Kind, Number, Result, SizeSource, Term, Type};
use crate::spec::did_you_mean;
use crate::symbols::{Relocation, SymbolKind};
use crate::target::Loaded;
use std::sync::Arc;

/// Whether `@WHERE` means the global offset table, and no file.
pub(super) fn is_got(origin: Option<&str>) -> bool {
    matches!(origin, Some("got" | "got.plt"))
}

/// The variable or function `name`, if there is one.
pub(super) fn global(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Option<Object>> {
    if is_got(origin) {
        return table_entry(scope, name).map(Some);
    }
    let candidates = scope.lookup().candidates(name, origin)?;
    if let Some(object) = rearranged(scope, name, &candidates) {
        return object.map(Some);
    }
    match scope.lookup().only(name, candidates)? {
        Some(found) => {
            let is_foreign =
                scope.program.is_process() && scope.program.modules.first() != Some(&found.module);
            if is_foreign && origin.is_none() && !found.definition.entry.exported {
                scope.note(format!(
                    "the program has no symbol `{name}`; this one is private to {}",
                    found.module.image.name
                ));
            }
            object_of(scope, &found).map(Some)
        }
        None if name == "errno" => Ok(errno_without_symbol(scope, origin)),
        None => Ok(None),
    }
}

/// The word through which the executable reaches a library's function or variable.
fn table_entry(scope: &Scope, name: &str) -> Result<Object> {
    let module = scope.program.modules.first().ok_or_else(|| advice::unknown_name(scope, name, None))?;
    let entries = module.image.relocations().iter().filter_map(|(addr, relocation)| match relocation {
        Relocation::Address(symbol) => Some((*addr, symbol)),
        _ => None,
    });
    let (addr, _) = entries.clone().find(|(_, symbol)| *symbol == name).ok_or_else(|| {
        let hint = did_you_mean(name, entries.map(|(_, symbol)| symbol));
        Error::new(format!("the GOT of {} has no entry for `{name}`", module.image.name))
            .with_hint(hint.unwrap_or("it has one for each function of a library that it calls".into()))
    })?;
    scope.found_in(module);
    Ok(Object::at(module.live(addr).into(), Type::pointer_to(Type::void()), SizeSource::Elf))
}

/// A static that the compiler has split up or shrunk, so that its symbols are not what the source declares.
fn rearranged(scope: &Scope, name: &str, candidates: &[Found]) -> Option<Result<Object>> {
    let is_static = |it: &Found| it.definition.entry.kind == SymbolKind::Data && !it.definition.entry.global;
    let Found { module, definition } =
        candidates.first().filter(|_| scope.program.kernel.is_none() && candidates.iter().all(is_static))?;
    let debug = module.image.debug().filter(|_| module.image.describe(&definition.entry).is_none())?;
    let addresses: Vec<u64> = candidates.iter().map(|it| it.definition.entry.addr).collect();
    let (ty, location) = debug.variables.rearranged(name, &addresses)?;
    scope.found_in(module);
    Some(located::located(scope, name, &ty, &location, module))
}

fn object_of(scope: &Scope, found: &Found) -> Result<Object> {
    let (entry, name) = (&found.definition.entry, &found.definition.name);
    scope.found_in(&found.module);
    if entry.kind.is_code() {
        return Ok(Object::at(
            found.addr().into(),
            Type::new("function", 1, Kind::Function),
            SizeSource::Default,
        ));
    }
    let addr = match entry.kind {
        SymbolKind::ThreadLocal => thread_local(scope, &found.module, entry.addr, name)?,
        SymbolKind::PerCpu => Term::Input(Input::CpuOffset).plus(found.value()),
        _ => used_copy(scope, found).into(),
    };
    let (ty, source) = variable_type(scope, found).unwrap_or_else(|| {
        if let Some(why) = why_untyped(found) {
            scope.findings.borrow_mut().lacks_type.get_or_insert(format!("`{name}` has no type, {why}"));
        }
        let size =
            if entry.size_source == SizeSource::Default { scope.program.rules.word } else { entry.size };
        (Type::untyped(size), entry.size_source)
    });
    Ok(Object::at(addr, ty, source))
}

pub(super) fn thread_local(scope: &Scope, module: &Loaded, offset: u64, name: &str) -> Result<Term> {
    let Some(loader) = &scope.program.loader else {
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
    let block = scope.program.tls_block(module).ok_or_else(unknown)?;
    scope.findings.borrow_mut().has_lazy_block |= !loader.musl && !block.loads().is_empty();
    Ok(block.plus(offset))
}

/// musl keeps `errno` in its thread structure, where only the accessor's code points to it.
fn errno_without_symbol(scope: &Scope, origin: Option<&str>) -> Option<Object> {
    scope.program.loader.as_ref().filter(|loader| loader.ready)?;
    let accessor = scope.lookup().candidates("__errno_location", origin).ok()?.pop()?;
    let code = accessor.module.image.elf.as_ref()?.bytes_at(accessor.definition.entry.addr)?;
    let addr = Term::Input(Input::ThreadPointer).plus(arch::thread_offset_returned(code)?);
    Some(Object::at(addr, Type::of_number(Number::INT), SizeSource::Default))
}

/// A library's variable that the executable refers to directly is moved into the executable.
fn used_copy(scope: &Scope, found: &Found) -> Addr {
    let (entry, library) = (&found.definition.entry, &found.module.image);
    let earlier = scope.program.modules.iter().take_while(|module| **module != found.module);
    for module in earlier.filter(|_| entry.exported) {
        let mut aliases = library.own_symbols().entries().iter().filter(|alias| alias.addr == entry.addr);
        let rival =
            aliases.find_map(|alias| module.image.own_symbols().named(&alias.name).filter(|e| e.exported));
        let Some(rival) = rival else { continue };
        let (name, other) = (&entry.name, &module.image.name);
        if module.image.relocations().contains(&(rival.addr, Relocation::Copy)) {
            scope.note(format!(
                "`{name}` of {} is used through its copy in {other}, which is watched",
                library.name
            ));
            return Addr::new(module.value_of(rival));
        }
        scope.note(format!("{other} defines `{name}` too, and the loader binds other files to that one"));
        break;
    }
    found.addr()
}

pub(super) fn variable_type(scope: &Scope, found: &Found) -> Option<(Arc<Type>, SizeSource)> {
    let (entry, image) = (&found.definition.entry, &found.module.image);
    let is_sized = entry.size_source == SizeSource::Elf;
    // A copied variable, or an alias that the linker made, is only declared in the DWARF.
    let declared = || {
        let ty = image.debug().filter(|_| entry.global)?.variables.declared_type(&found.definition.name)?;
        (ty.size > 0 && (!is_sized || ty.size == entry.size)).then_some(ty)
    };
    if let Some(ty) = image.describe(entry).map(|(ty, _)| ty).or_else(declared) {
        let ty = scope.types().completed(&ty);
        let longer = (is_sized && entry.size > ty.size).then(|| stretched(&ty, entry.size)).flatten();
        return longer.map(|ty| (ty, SizeSource::Elf)).or((ty.size > 0).then_some((ty, SizeSource::Dwarf)));
    }
    if &*entry.name == "errno" && entry.kind == SymbolKind::ThreadLocal {
        return Some((Type::of_number(Number::INT), SizeSource::Elf));
    }
    let btf = scope.program.kernel.as_ref().filter(|_| entry.kind == SymbolKind::PerCpu)?.btf(&image.name)?;
    Some((btf.variable(&entry.name)?, SizeSource::Btf))
}

/// A type that ends in an array without a length, with that array filling `size` bytes in all.
fn stretched(ty: &Type, size: u64) -> Option<Arc<Type>> {
    match ty.kind.clone() {
        Kind::Array { element, count: None | Some(0) } => {
            let count = size.checked_div(element.size)?;
            Some(Type::array_of(element, Some(count)))
        }
        Kind::Record { mut members, virtual_bases } => {
            let last = members.last_mut()?;
            last.layout.ty = stretched(&last.layout.ty, size.checked_sub(last.offset)?)?;
            Some(Arc::new(Type { size, kind: Kind::Record { members, virtual_bases }, ..ty.clone() }))
        }
        _ => None,
    }
}

/// With the fix, where one is known.
fn why_untyped(found: &Found) -> Option<String> {
    let image = &found.module.image;
    if image.relocations().contains(&(found.definition.entry.addr, Relocation::Copy)) {
        return Some("since it belongs to a library; `@libNAME` after the place takes it from there".into());
    }
    if image
        .describe(&found.definition.entry)
        .is_some_and(|(ty, _)| matches!(ty.kind, Kind::Incomplete { .. }))
    {
        return Some(
            "since its class is only declared here; build with -fstandalone-debug (clang) or \
             -femit-class-debug-always (gcc)"
                .into(),
        );
    }
    let fix = format!("install the debug package of {}, or give --debug-dir", image.name);
    image.missing_debug_file().map(|file| format!("because the debug file {file} was not found; {fix}"))
}
