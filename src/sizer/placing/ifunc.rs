//! Finds the implementation that a GNU IFUNC has chosen in a process.

use super::Scope;
use super::code::Code;
use super::lookup::Found;
use crate::model::{Addr, Error};
use crate::symbols::{Image, Relocation};
use crate::target::Loaded;

pub(super) fn implementation(scope: &Scope, ifunc: &Found) -> Code {
    let (name, resolver) = (&ifunc.definition.name, ifunc.addr());
    if !scope.program.is_process() {
        let warning = Error::new(format!(
            "`{name}` is a GNU IFUNC: this address is only its resolver, \
             which picks an implementation at run time"
        ));
        ifunc
            .module
            .image
            .search
            .warn(warning.with_hint("resolve it with -p PID to get the one that a process uses"));
        return Code::At(vec![resolver]);
    }
    let seen = scope.resolved_ifuncs.iter().find(|(known, _)| *known == resolver).map(|&(_, chosen)| chosen);
    let Some(chosen) = seen.or_else(|| bound_implementation(scope, ifunc)) else {
        return Code::Unresolved(resolver);
    };
    let symbol = scope
        .lookup()
        .module_at(chosen)
        .and_then(|module| module.symbol_at(chosen).map(Image::readable_name));
    let chosen_name = symbol.unwrap_or_else(|| format!("the code at {chosen:#x}"));
    scope.note(format!(
        "`{name}` is a GNU IFUNC, and this process uses {chosen_name}; `{name}::resolver` is the resolver"
    ));
    Code::At(vec![chosen])
}

/// The resolver's answer, where the loader has already stored it.
fn bound_implementation(scope: &Scope, ifunc: &Found) -> Option<Addr> {
    let entry = &ifunc.definition.entry;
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
