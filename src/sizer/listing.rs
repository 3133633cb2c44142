//! Lists the symbols that can be watched, for `tripline symbols`.
//!
//! A size comes from the symbol table. Finding a variable's type takes a scan of the DWARF, so that is done only
//! when the pattern leaves few variables in a module.

use super::evaluator::{Scope, variable_type};
use super::lookup::LoadedSymbol;
use crate::model::Symbol;
use crate::symbols::{Definition, Image};
use crate::target::Program;

/// The symbols whose name fits `pattern`, in address order within each file.
pub fn list_symbols(program: &Program, pattern: Option<&glob::Pattern>) -> Vec<Symbol> {
    let scope = Scope::new(program);
    let mut symbols = Vec::new();
    for module in &program.modules {
        let entries = module.image.symbols().entries().iter().filter(|entry| !entry.superseded);
        let named = entries.map(|entry| (entry, Image::readable_name(entry)));
        let fitting = Vec::from_iter(named.filter(|(entry, name)| {
            let forms = [name.as_str(), &entry.name, name.rsplit("::").next().unwrap_or_default()];
            pattern.is_none_or(|pattern| forms.iter().any(|form| pattern.matches(form)))
        }));
        let affordable = module
            .image
            .is_quick_to_describe(fitting.iter().filter(|(entry, _)| !entry.kind.is_code()).count());
        for (entry, name) in fitting {
            let found = LoadedSymbol {
                module: module.clone(),
                definition: Definition { entry: entry.clone(), name },
            };
            let detailed = affordable && !entry.kind.is_code();
            let typed = if detailed { variable_type(&scope, &found) } else { None };
            let (len, size_source) =
                typed.map_or((entry.size, entry.size_source), |(ty, source)| (ty.size, source));
            symbols.push(Symbol {
                addr: found.value(),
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
