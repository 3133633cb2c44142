//! `resolve` and `symbols`.

use super::args::{LookupTarget, OutputArgs, ResolveArgs, SymbolsArgs};
use super::files::find_program;
use super::job;
use super::printer::Printer;
use crate::model::{Error, Event, Record, Result};
use crate::session::{Lookup, Output, SymbolOptions};
use crate::spec::{Spec, parse_pattern};

pub fn resolve(args: &ResolveArgs) -> Result<i32> {
    look_up(&args.target, &args.output, |lookup, out| {
        for (text, number) in args.specs.iter().zip(1..) {
            let placed = Spec::parse(text).and_then(|spec| lookup.resolve(&spec, number, args.pin));
            out.push(placed.map_or_else(Record::Error, Record::Resolved));
        }
        Ok(())
    })
}

pub fn symbols(args: &SymbolsArgs) -> Result<i32> {
    look_up(&args.target, &args.output, |lookup, out| {
        let symbols = lookup.symbols(args.glob.as_deref().map(parse_pattern).transpose()?.as_ref());
        if symbols.is_empty() {
            let hint = match args.glob {
                Some(_) => "the pattern must match a whole name; try `'*part*'`",
                None => "the file is stripped; install its debug package, or give --debug-dir",
            };
            out.event(Event::Warning(Error::new("no symbol matches").with_hint(hint)));
        }
        for symbol in symbols {
            out.push(Record::Symbol(symbol));
        }
        Ok(())
    })
}

fn open(target: &LookupTarget, symbols: &SymbolOptions) -> Result<Lookup> {
    match (&target.exe, target.pid) {
        (Some(path), _) => Lookup::of_file(path, symbols).map_err(|error| match find_program(path) {
            Some(found) if !path.exists() => error.with_hint(format!("did you mean `{}`?", found.display())),
            _ => error,
        }),
        (_, Some(pid)) => Lookup::of_process(pid, symbols),
        _ if target.kernel => Lookup::of_kernel(symbols),
        _ => Err(Error::new("there is no program to look in")
            .with_hint("add `--exe FILE`, `-p PID`, or `-k` for the kernel")),
    }
}

fn look_up(
    target: &LookupTarget,
    output: &OutputArgs,
    ask: impl FnOnce(&Lookup, &mut Output) -> Result<()>,
) -> Result<i32> {
    let symbols = target.symbols.options();
    Ok(job::answer(Printer::open(output, false, &symbols.activity, None)?, |out| {
        let lookup = open(target, &symbols)?;
        let asked = ask(&lookup, out);
        let mut warnings = lookup.take_warnings();
        warnings.dedup_by(|a, b| a.message() == b.message());
        for warning in warnings {
            out.event(Event::Warning(warning));
        }
        asked
    }))
}
