//! `tripline why`: checks its flags, and passes them as a request to `crate::why`, which runs the command and
//! explains.

use crate::cli::args::WhyArgs;
use crate::cli::files::find_program;
use crate::cli::job::{self, ExitRules};
use crate::cli::output::printer::{Destination, Printer};
use crate::model::{Access, Error, Result};
use crate::session::SymbolOptions;
use crate::spec::{Expression, Spec};
use crate::why::{RunSource, WhyRequest, run_why};

/// The default of `--runs` under `--rerun`.
const RERUNS: u32 = 40;

pub fn why(args: &WhyArgs) -> Result<i32> {
    let symbols = SymbolOptions { debug_dirs: args.debug_dir.clone(), ..SymbolOptions::default() };
    let printer = Printer::open(&args.output, Destination::Stderr, &symbols.activity)?;
    let finished = job::run(printer, |out| match request(args, symbols) {
        Ok(request) => run_why(&request, out),
        Err(error) => out.refuse(error),
    });
    // `why` reports a command that cannot be started as its own failure, and not with a shell's 126 or 127.
    Ok(finished.status(ExitRules::default()).min(job::FAILED))
}

fn request(args: &WhyArgs, symbols: SymbolOptions) -> Result<WhyRequest> {
    super::record::check_recording_path(args.save.as_deref())?;
    if args.command.is_empty() && args.replay.is_none() {
        // A command without `--` before it has been parsed as EXPR.
        let meant = args.expr.as_deref().filter(|word| find_program(word).is_some()).unwrap_or("./server");
        let hint = format!("put `--` before it, as in `tripline why -- {meant}`");
        return Err(Error::new("there is no command to run").with_hint(hint));
    }
    let location = |text: &str| {
        let mut spec = Spec::parse(text)?;
        if *spec.access.get_or_insert(Access::Execute) != Access::Execute {
            let error =
                Error::new("--at takes a place in the code").with_hint("give a function or file:line");
            return Err(spec.blame(error));
        }
        Ok(spec)
    };
    Ok(WhyRequest {
        command: args.command.clone(),
        expr: args.expr.as_deref().map(Expression::parse).transpose()?,
        at: args.at.as_deref().map(location).transpose()?,
        source: match &args.replay {
            Some(file) => RunSource::Replay(file.clone()),
            None if args.rerun => RunSource::Rerun,
            None => RunSource::Record { save: args.save.clone() },
        },
        max_runs: args.runs.unwrap_or(if args.rerun { RERUNS } else { 1 }),
        timeout: args.timeout,
        pools: args.allocator.clone(),
        symbols,
    })
}
