//! `why`: from its flags to a request.

use super::args::WhyArgs;
use super::job::{self, Verdicts};
use super::printer::Printer;
use crate::model::{Access, Error, Result};
use crate::session::SymbolOptions;
use crate::spec::{Expression, Spec};
use crate::why::{Request, run_why};

pub fn why(args: &WhyArgs) -> Result<i32> {
    let symbols = SymbolOptions { debug_dirs: args.debug_dir.clone(), ..SymbolOptions::default() };
    let printer = Printer::open(&args.output, true, &symbols.activity, None)?;
    let finished = job::run(printer, |out| match request(args, symbols) {
        Ok(request) => run_why(&request, out),
        Err(error) => out.refuse(error),
    });
    // A command that cannot be started is `why`'s own failure too.
    Ok(finished.status(Verdicts::default()).min(super::FAILED))
}

fn request(args: &WhyArgs, symbols: SymbolOptions) -> Result<Request> {
    if args.command.is_empty() {
        let command = args.expr.as_deref().filter(|word| super::files::find_program(word).is_some());
        return Err(Error::new("there is no command to run").with_hint(format!(
            "put `--` before it, as in `tripline why -- {}`",
            command.unwrap_or("./server")
        )));
    }
    let location = |text: &str| {
        let mut spec = Spec::parse(text)?;
        if *spec.access.get_or_insert(Access::Execute) != Access::Execute {
            return Err(spec.blame(
                Error::new("--at takes a place in the code").with_hint("give a function or file:line"),
            ));
        }
        Ok(spec)
    };
    Ok(Request {
        command: args.command.clone(),
        expr: args.expr.as_deref().map(Expression::parse).transpose()?,
        at: args.at.as_deref().map(location).transpose()?,
        max_runs: args.runs,
        timeout: args.timeout,
        symbols,
    })
}
