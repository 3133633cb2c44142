//! The verdict of an investigation that was cut short: what happened, and what the user can do about it.

use crate::model::{Record, Verdict, plural};
use crate::why::WhyRequest;
use crate::why::questions::question::{RunsSummary, Setback};

const HOW_TO_REPEAT: &str = "time, process ids, threads, the network, and files that a run changes are not the same in each run; \
    fix them, reset such files in a script, run on one CPU with `taskset 1`, or raise --runs";

pub fn verdict_of_setback(request: &WhyRequest, setback: &Setback, summary: &RunsSummary) -> Record {
    let (runs, replays) = (summary.runs, summary.replays);
    let (reason, hint) = match setback {
        Setback::Failed(error) => (error.to_string(), None),
        Setback::Interrupted => ("interrupted; the chain is shown as far as it was followed".into(), None),
        Setback::NoFailure(instead) => match &request.at {
            Some(at) => (format!("the command did not get to {}: {instead}", at.text()), None),
            None => (
                format!("the command did not crash: {instead}"),
                Some("to explain a wrong value, name it: `tripline why EXPR -- COMMAND`"),
            ),
        },
        Setback::TimedOut => {
            let awaited = match (&request.at, &request.expr) {
                (Some(at), _) => format!("got to {}", at.text()),
                (None, Some(_)) => "crashed or exited".into(),
                (None, None) => "crashed".into(),
            };
            (format!("--timeout ended the command before it {awaited}"), Some("give it more time"))
        }
        Setback::NotReplayable(reason) => {
            (format!("the run cannot be replayed as far as a failure. {reason}"), None)
        }
        Setback::OutOfRuns if replays > 0 => ("the chain is too long to be followed to its end".into(), None),
        Setback::OutOfRuns => ("out of runs before the end of the chain".into(), Some("raise --runs")),
        Setback::NotRepeatable { diverged, timeouts } => {
            let later_runs = plural((runs - 1).into(), "later run");
            let mut reason =
                format!("the failure is not repeatable: {diverged} of {later_runs} went differently");
            if *timeouts > 0 {
                reason += &format!(", and {timeouts} of those were ended by --timeout for taking too long");
            }
            (reason, Some(HOW_TO_REPEAT))
        }
        Setback::TooSlow { stops } => (
            format!("what had to be watched is used too often: watching was given up after {stops} stops"),
            Some("give the command a smaller job that still fails"),
        ),
        Setback::Incomplete(gap) => (format!("a run could not be watched completely. {gap}"), None),
    };
    let command =
        if let Setback::NotReplayable(_) = setback { rerun_command(request, summary) } else { None };
    Record::Verdict(Verdict {
        reason,
        runs,
        replays,
        hint: hint.map(Into::into),
        command,
        ..Verdict::default()
    })
}

/// The command that asks the same with a real run for each question.
pub fn rerun_command(request: &WhyRequest, summary: &RunsSummary) -> Option<String> {
    let mut words = vec!["tripline", "why", "--rerun"];
    words.extend(request.expr.as_ref().map(|expr| expr.text()));
    words.extend(request.at.iter().flat_map(|at| ["--at", at.text()]));
    shlex::try_join(words.into_iter().chain(["--"]).chain(summary.command.iter().map(String::as_str))).ok()
}
