//! What to tell the user when a name means nothing, or several things.

use super::Scope;
use super::lookup::Found;
use crate::model::{Error, ErrorKind};
use crate::spec::did_you_mean;
use crate::symbols::{DebugInfo, Image, Owner};
use crate::target::Loaded;

/// A common name is used in thousands of places, of which a hint needs few.
const MAX_OWNERS: usize = 64;

pub(super) fn unknown_name(scope: &Scope, name: &str, origin: Option<&str>) -> Error {
    let program = scope.program;
    if program.modules.is_empty() && !program.is_process() {
        return Error::new(format!("`{name}` cannot be read: the target has ended"))
            .with_hint("look at it from a watch's block, or at a stop");
    }
    let modules = scope.lookup().modules(origin).unwrap_or_default();
    let place = match (origin, &modules[..]) {
        (Some(origin), _) => origin.into(),
        _ if program.kernel.is_some() => "the kernel".into(),
        (_, [first, _, ..]) => format!("{} or its libraries", first.image.name),
        (_, [only]) => only.image.name.clone(),
        (_, []) => "the program".into(),
    };
    let error = Error::new(format!("no symbol `{name}` in {place}")).with_kind(ErrorKind::UnknownName);
    if scope.is_incidental || program.loader.as_ref().is_some_and(|loader| !loader.ready) {
        return error;
    }
    let stripped = modules.first().filter(|first| program.kernel.is_none() && first.image.is_stripped());
    let mut hints = Vec::from_iter(likely_cause(scope, name, origin, &modules));
    hints.extend(stripped.map(|first| {
        let (file, fix) = (&first.image.name, "install its debug package, or give --debug-dir");
        format!("{file} is stripped, so only exported names are known; {fix}")
    }));
    if origin.is_none() && program.is_process() {
        let (what, place) = ("a library or program that is loaded later", scope.label.unwrap_or(name));
        hints.push(format!("to wait for {what}, write `{place}@libNAME` or `{place}@PROGRAM`"));
    }
    if hints.is_empty() {
        hints.push("`tripline symbols` lists what can be watched".into());
    }
    error.with_hint(hints.join("\n"))
}

fn likely_cause(scope: &Scope, name: &str, origin: Option<&str>, modules: &[&Loaded]) -> Option<String> {
    let elsewhere = origin.and_then(|_| scope.lookup().candidates(name, None).ok()).unwrap_or_default();
    if !elsewhere.is_empty() {
        return Some(format!("there is {}", pasteable(&elsewhere).join(", ")));
    }
    let (first, others) = modules.split_first()?;
    let explained = match &scope.program.kernel {
        Some(kernel) if first.image.elf.is_none() && !kernel.lists_variables() => {
            let why = "this kernel lists no variables (it lacks CONFIG_KALLSYMS_ALL)";
            Some(format!("{why}; give its debug image with --vmlinux"))
        }
        Some(_) => None,
        None => first.image.debug().and_then(|debug| other_meaning(debug, name)),
    };
    explained.or_else(|| {
        let tables = others.iter().map(|module| module.image.own_symbols()).chain([first.image.symbols()]);
        did_you_mean(name, tables.flat_map(|table| table.entries()).map(Image::readable_name))
    })
}

/// What the debug information has by this name, which no symbol stands for.
fn other_meaning(debug: &DebugInfo, name: &str) -> Option<String> {
    let (mut locals, mut record) = (Vec::new(), None);
    for owner in debug.variables.owners_of(name).take(MAX_OWNERS) {
        match owner {
            Owner::File => {
                return Some("the compiler optimized it away; make it volatile, or build with -O0".into());
            }
            Owner::Function(function) => locals.push(format!("`{function}::{name}`")),
            Owner::Record(owner) => record = record.max(Some(owner)),
        }
    }
    locals.sort();
    locals.dedup();
    locals.truncate(4);
    if !locals.is_empty() {
        return Some(format!("a function's variable is named with its function: {}", locals.join(" or ")));
    }
    let owner = record?.map_or("a struct".into(), |record| format!("`{record}`"));
    let name = name.rsplit("::").next()?;
    Some(format!("{owner} has such a member; name its variable too, as in `VARIABLE.{name}`"))
}

/// For each candidate, the shortest spec that means it alone.
fn pasteable(candidates: &[Found]) -> Vec<String> {
    let forms = |found: &Found| {
        let (name, module) = (&found.definition.name, &found.module.image.name);
        let file = found.source_file().unwrap_or_default();
        let tails = file.rmatch_indices('/').map(|(slash, _)| &file[slash + 1..]).chain([file.as_str()]);
        let mut forms = vec![name.clone(), found.definition.signature(), format!("{name}@{module}")];
        forms.extend(tails.filter(|tail| !tail.is_empty()).map(|tail| format!("{name}@{tail}")));
        forms.extend(found.definition.entry.file.iter().map(|unit| format!("{name}@{unit}")));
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
