//! Finds the implementation that a GNU IFUNC, such as `memcpy`, has chosen in a process.
//!
//! An IFUNC's symbol is only its resolver, which runs once. tripline never calls a function of the target, so it
//! takes the resolver's answer from a return that it has seen, or from a GOT entry that the loader has filled in.

use crate::model::{Addr, Error};
use crate::sizer::evaluator::Scope;
use crate::sizer::lookup::LoadedSymbol;
use crate::symbols::{Image, Relocation};
use crate::target::Loaded;

/// The address to watch for `ifunc`, or `None` until its resolver has returned. Without a process, this is the
/// resolver's own address, with a warning.
pub fn implementation(scope: &Scope, ifunc: &LoadedSymbol) -> Option<Addr> {
    let (name, resolver) = (&ifunc.definition.name, ifunc.addr());
    if !scope.program.is_process() {
        let what = "this address is only its resolver, which picks an implementation at run time";
        let warning = Error::new(format!("`{name}` is a GNU IFUNC: {what}"));
        let hint = "resolve it with -p PID to get the one that a process uses";
        ifunc.module.image.search.warn(warning.with_hint(hint));
        return Some(resolver);
    }
    let seen = scope.resolved_ifuncs.iter().find(|(known, _)| *known == resolver).map(|&(_, chosen)| chosen);
    let chosen = seen.or_else(|| bound_implementation(scope, ifunc))?;
    let module = scope.lookup().module_at(chosen);
    let symbol = module.and_then(|module| module.symbol_at(chosen).map(Image::readable_name));
    let used = symbol.unwrap_or_else(|| format!("the code at {chosen:#x}"));
    scope.note(format!(
        "`{name}` is a GNU IFUNC, and this process uses {used}; `{name}::resolver` is the resolver"
    ));
    Some(chosen)
}

/// The resolver's answer, if the loader has already stored it in a GOT entry.
fn bound_implementation(scope: &Scope, ifunc: &LoadedSymbol) -> Option<Addr> {
    let entry = ifunc.entry();
    let bound = |module: &Loaded, wanted: &Relocation| {
        let slots = module.image.relocations().iter().filter(|(_, relocation)| relocation == wanted);
        slots.filter_map(|(addr, _)| scope.program.memory.pointer(module.live(*addr))).find(|&target| {
            // Until it is bound, a slot holds a link-time address or points into its own PLT.
            let plt = module.image.elf.as_ref().and_then(|elf| elf.section_range(".plt")).unwrap_or_default();
            ifunc.module.extent().contains(target)
                && !module.live_range(plt).contains(target)
                && target != ifunc.addr()
        })
    };
    bound(&ifunc.module, &Relocation::Indirect(entry.addr)).or_else(|| {
        let by_name = Relocation::Address(entry.name.to_string());
        scope.program.modules.iter().find_map(|module| bound(module, &by_name))
    })
}
