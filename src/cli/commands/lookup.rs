//! `tripline resolve` and `tripline symbols`, which look names up in a file, a process or the kernel.
//!
//! Both only read: nothing is armed, and a running process is not stopped.

use crate::cli::args::{LookupTarget, OutputArgs, ResolveArgs, SymbolsArgs};
use crate::cli::files::find_program;
use crate::cli::job;
use crate::cli::output::printer::{Destination, Printer};
use crate::model::{Error, Event, Record, Result};
use crate::session::{Lookup, Output, SymbolOptions};
use crate::spec::{Spec, parse_pattern};

/// Resolves each spec. One that fails is reported, and the rest are still resolved.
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
        symbols.into_iter().for_each(|symbol| out.push(Record::Symbol(symbol)));
        Ok(())
    })
}

/// Opens the target. `--exe` takes a path, so a bare name that is on the `PATH` gets its path as a hint.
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

/// Runs `ask` on the target as a job, and then reports the warnings that came up while symbols were read.
fn look_up(
    target: &LookupTarget,
    output: &OutputArgs,
    ask: impl FnOnce(&Lookup, &mut Output) -> Result<()>,
) -> Result<i32> {
    let symbols = target.symbols.options();
    Ok(job::answer(Printer::open(output, Destination::Stdout, &symbols.activity)?, |out| {
        let lookup = open(target, &symbols)?;
        let asked = ask(&lookup, out);
        let mut warnings = lookup.take_warnings();
        warnings.dedup_by(|a, b| a.message() == b.message());
        warnings.into_iter().for_each(|warning| out.event(Event::Warning(warning)));
        asked
    }))
}
