//! `tripline why`: follows a crash, or a wrong value, back to the write that caused it.
//!
//! The code before the failure tells which bytes the bad value was loaded from. A replay of the run, with a
//! watchpoint on those bytes, tells who wrote them last. The same is then asked of the value that was written,
//! which builds a *chain* of links from the failure backwards. A link is named as the *culprit* only if its write
//! is proven wrong.
//!
//! - `questions` records the command, and answers one question with each replay. Under `--rerun` it answers one with
//!   each real run. Both are called *runs* here.
//! - `proofs` holds the facts that the runs have given, and the pure reasoning over them.
//! - `words` turns the result into records for the user.
//! - `investigation` joins the three: it decides what to ask next.

mod investigation;
mod proofs;
mod questions;
mod request;
mod words;

pub use request::{RunSource, WhyRequest};

use crate::model::{Record, plural};
use crate::session::{Output, RunEnd};
use investigation::investigate;
use questions::runner::Runner;

/// Investigates the request and sends the records to `out`. The status is 0 if the verdict names a write, and 1 if
/// it does not. Returns once the last run of the command has ended.
pub fn run_why(request: &WhyRequest, mut out: Output) -> RunEnd {
    if matches!(request.source, RunSource::Rerun) {
        let most = plural(request.max_runs.into(), "time");
        out.note(format!(
            "tripline: the command will run several times, at most {most}, with its side effects each time"
        ));
    }
    let mut runner = match Runner::new(request, &mut out) {
        Ok(runner) => runner,
        Err(error) => return out.refuse(error),
    };
    let ending = match investigate(request, &mut runner) {
        Ok(records) => {
            let found = matches!(records.last(), Some(Record::Verdict(verdict)) if verdict.found);
            records.into_iter().for_each(|record| runner.show(record));
            RunEnd { status: Some((!found).into()), ..RunEnd::default() }
        }
        Err(error) => {
            runner.show(Record::Error(error));
            RunEnd { failed: true, ..RunEnd::default() }
        }
    };
    runner.finish();
    ending
}
