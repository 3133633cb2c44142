//! Resolves a global, static, thread-local or per-CPU variable to its address and type.
//!
//! The address comes from the symbol table and the type from DWARF or BTF. Without a type, the variable is as many
//! untyped bytes as its symbol has. The special cases are those in which the symbol is not where the program's
//! accesses go: copy relocations, statics that the compiler has split up, and musl's `errno`.

use super::located::{located, thread_local};
use crate::arch;
use crate::model::{Addr, Error, Input, Kind, Number, Result, SizeSource, Term, Type};
use crate::sizer::evaluator::object::Object;
use crate::sizer::evaluator::scope::Scope;
use crate::sizer::lookup::{LoadedSymbol, imports};
use crate::spec::did_you_mean;
use crate::symbols::{Relocation, SymbolKind};
use std::sync::Arc;

/// Whether `@WHERE` means the global offset table (GOT), and not a file.
pub fn is_got(origin: Option<&str>) -> bool {
    matches!(origin, Some("got" | "got.plt"))
}

/// The global variable or function `name`, if there is one.
pub fn global(scope: &Scope, name: &str, origin: Option<&str>) -> Result<Option<Object>> {
    if is_got(origin) {
        return got_entry(scope, name).map(Some);
    }
    let candidates = scope.lookup().candidates(name, origin)?;
    if let Some(object) = rearranged(scope, name, &candidates) {
        return object.map(Some);
    }
    let Some(found) = scope.lookup().only(name, candidates)? else {
        return Ok(if name == "errno" { errno_without_symbol(scope, origin) } else { None });
    };
    let is_of_library = scope.program.is_process() && scope.program.modules.first() != Some(&found.module);
    if is_of_library && origin.is_none() && !found.entry().exported {
        let library = &found.module.image.name;
        scope.note(format!("the program has no symbol `{name}`; this one is private to {library}"));
    }
    object_of(scope, &found).map(Some)
}

/// The GOT entry through which the executable reaches a library's function or variable.
fn got_entry(scope: &Scope, name: &str) -> Result<Object> {
    let module = scope.program.modules.first().ok_or_else(|| scope.lookup().unknown_name(name, None))?;
    let (addr, _) = imports(module).find(|(_, symbol)| *symbol == name).ok_or_else(|| {
        let hint = did_you_mean(name, imports(module).map(|(_, symbol)| symbol));
        Error::new(format!("the GOT of {} has no entry for `{name}`", module.image.name))
            .with_hint(hint.unwrap_or("it has one for each function of a library that it calls".into()))
    })?;
    scope.found_in(module);
    Ok(Object::at(module.live(addr).into(), Type::pointer_to(Type::void()), SizeSource::Elf))
}

/// Finds a static that the compiler has split up or shrunk, so that its symbols differ from what the source
/// declares.
fn rearranged(scope: &Scope, name: &str, candidates: &[LoadedSymbol]) -> Option<Result<Object>> {
    let is_static = |symbol: &LoadedSymbol| symbol.entry().kind == SymbolKind::Data && !symbol.entry().global;
    if scope.program.kernel.is_some() || !candidates.iter().all(is_static) {
        return None;
    }
    let LoadedSymbol { module, definition } = candidates.first()?;
    let debug = module.image.debug()?;
    let None = module.image.describe(&definition.entry) else { return None };
    let addresses: Vec<u64> = candidates.iter().map(|symbol| symbol.entry().addr).collect();
    let (ty, location) = debug.variables.rearranged(name, &addresses)?;
    scope.found_in(module);
    Some(located(scope, name, &ty, &location, module))
}

fn object_of(scope: &Scope, found: &LoadedSymbol) -> Result<Object> {
    let (entry, name) = (found.entry(), &found.definition.name);
    scope.found_in(&found.module);
    if entry.kind.is_code() {
        let ty = Type::new("function", 1, Kind::Function);
        return Ok(Object::at(found.addr().into(), ty, SizeSource::Default));
    }
    let addr = match entry.kind {
        SymbolKind::ThreadLocal => thread_local(scope, &found.module, entry.addr, name)?,
        SymbolKind::PerCpu => Term::Input(Input::CpuOffset).plus(found.value()),
        _ if entry.exported => used_copy(scope, found).into(),
        _ => found.addr().into(),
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

/// musl keeps `errno` in its thread structure and has no symbol for it, so the offset is read from the code of
/// `__errno_location`.
fn errno_without_symbol(scope: &Scope, origin: Option<&str>) -> Option<Object> {
    scope.program.loader.as_ref().filter(|loader| loader.ready)?;
    let accessor = scope.lookup().candidates("__errno_location", origin).ok()?.pop()?;
    let code = accessor.module.image.elf.as_ref()?.bytes_at(accessor.entry().addr)?;
    let addr = Term::Input(Input::ThreadPointer).plus(arch::thread_offset_returned(code)?);
    Some(Object::at(addr, Type::of_number(Number::INT), SizeSource::Default))
}

/// The address at which the program uses an exported variable. If the executable refers directly to a library's
/// variable, a copy relocation moves the variable into the executable, and the library's own bytes are never used.
fn used_copy(scope: &Scope, found: &LoadedSymbol) -> Addr {
    let (entry, library) = (found.entry(), &found.module.image);
    for module in scope.program.modules.iter().take_while(|module| **module != found.module) {
        let mut aliases = library.own_symbols().entries().iter().filter(|alias| alias.addr == entry.addr);
        let copy = aliases
            .find_map(|alias| module.image.own_symbols().named(&alias.name).filter(|copy| copy.exported));
        let Some(copy) = copy else { continue };
        let (name, own, other) = (&entry.name, &library.name, &module.image.name);
        if module.image.relocations().contains(&(copy.addr, Relocation::Copy)) {
            scope.note(format!("`{name}` of {own} is used through its copy in {other}, which is watched"));
            return Addr::new(module.value_of(copy));
        }
        scope.note(format!("{other} defines `{name}` too, and the loader binds other files to that one"));
        break;
    }
    found.addr()
}

/// A variable's type and the source of its size, or `None` if nothing describes it.
pub fn variable_type(scope: &Scope, found: &LoadedSymbol) -> Option<(Arc<Type>, SizeSource)> {
    let (entry, image) = (found.entry(), &found.module.image);
    let is_sized = entry.size_source == SizeSource::Elf;
    // A copied variable, or an alias that the linker made, is only declared in the DWARF.
    let declared = || {
        if !entry.global {
            return None;
        }
        let ty = image.debug()?.variables.declared_type(&found.definition.name)?;
        (ty.size > 0 && (!is_sized || ty.size == entry.size)).then_some(ty)
    };
    if let Some(ty) = image.describe(entry).map(|(ty, _)| ty).or_else(declared) {
        let ty = scope.types().completed(&ty);
        return match stretched(&ty, entry.size) {
            Some(longer) if is_sized && entry.size > ty.size => Some((longer, SizeSource::Elf)),
            _ => (ty.size > 0).then_some((ty, SizeSource::Dwarf)),
        };
    }
    match entry.kind {
        SymbolKind::ThreadLocal if &*entry.name == "errno" => {
            Some((Type::of_number(Number::INT), SizeSource::Elf))
        }
        SymbolKind::PerCpu => {
            Some((scope.program.kernel.as_ref()?.btf(&image.name)?.variable(&entry.name)?, SizeSource::Btf))
        }
        _ => None,
    }
}

/// For a type that ends in a flexible array, that type with the array made long enough to fill `size` bytes in
/// all.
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

/// A clause that says why a variable has no type and how to fix that, if the cause is known.
fn why_untyped(found: &LoadedSymbol) -> Option<String> {
    let image = &found.module.image;
    if image.relocations().contains(&(found.entry().addr, Relocation::Copy)) {
        return Some("since it belongs to a library; `@libNAME` after the place takes it from there".into());
    }
    if image.describe(found.entry()).is_some_and(|(ty, _)| matches!(ty.kind, Kind::Incomplete { .. })) {
        let fix = "build with -fstandalone-debug (clang) or -femit-class-debug-always (gcc)";
        return Some(format!("since its class is only declared here; {fix}"));
    }
    let fix = format!("install the debug package of {}, or give --debug-dir", image.name);
    image.missing_debug_file().map(|file| format!("because the debug file {file} was not found; {fix}"))
}
