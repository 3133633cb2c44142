//! `why`: from a crash, or a wrong value, back to the write that caused it, by running the command again.
//!
//! The code before the symptom tells which bytes it came from (`rewind`, `slice`; and `stepper` where the
//! code alone cannot). A run with watches tells who wrote those (`watching`), and the same begins for that
//! write. `hunt` decides what to ask next, and `judge` whether some link is proven wrong.

mod chain;
mod code;
mod failure;
mod heap;
mod history;
mod hunt;
mod judge;
mod lead;
mod naming;
mod overrun;
mod path;
mod pointer;
mod probe;
mod remains;
mod rewind;
mod run;
mod runner;
mod runtime;
mod scene;
mod slice;
mod stepper;
mod streams;
mod symptom;
mod targets;
mod watching;
mod wording;
mod write;

use crate::model::{Record, plural};
use crate::session::{Ending, Output, SymbolOptions};
use crate::spec::{Expression, Spec};
use runner::Runner;
use std::ffi::OsString;
use std::time::Duration;

pub struct Request {
    pub command: Vec<OsString>,
    /// The value to explain. Without one it is the crash.
    pub expr: Option<Expression>,
    pub at: Option<Spec>,
    pub max_runs: u32,
    /// A run that takes longer is ended. Without it, every run goes on to its own end.
    pub timeout: Option<Duration>,
    pub symbols: SymbolOptions,
}

pub fn run_why(request: &Request, mut out: Output) -> Ending {
    let most = plural(request.max_runs.into(), "time");
    out.note(format!(
        "tripline: the command will run several times, at most {most}, with its side effects each time"
    ));
    let mut runner = Runner::new(request, &mut out);
    let ending = match hunt::hunt(request, &mut runner) {
        Ok(records) => {
            let found = matches!(records.last(), Some(Record::Verdict(verdict)) if verdict.found);
            records.into_iter().for_each(|record| runner.show(record));
            Ending { status: Some((!found).into()), ..Ending::default() }
        }
        Err(error) => {
            runner.show(Record::Error(error));
            Ending { failed: true, ..Ending::default() }
        }
    };
    runner.finish();
    ending
}
