//! Lists the names that can be watched.

use super::lookup::Found;
use super::{Scope, globals};
use crate::model::Symbol;
use crate::symbols::{Definition, Image};
use crate::target::Program;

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
            let typed = detailed.then(|| globals::variable_type(&scope, &found)).flatten();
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
