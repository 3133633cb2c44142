//! Runs the command again and again with the same address layout, input and random bytes, and trusts only a run
//! that fails as the first did. A run that does not is said to *diverge*, and its question is asked again.
//!
//! A run is traced only until it has answered. The next run, or [`Runner::finish`], waits for its end, so that two
//! runs never overlap. The caller decides what to ask.

use super::detached::{DetachedRun, HOW_TO_END};
use super::live::LiveRun;
use super::question::{Answers, Question, RunsSummary, Setback};
use super::run::{FailedRun, FirstRun, Run};
use super::stopped::code::FunctionCache;
use super::streams::{MAX_INPUT_BYTES, Streams};
use crate::arch::SlotRules;
use crate::model::{Error, Record, Result};
use crate::session::Output;
use crate::sys::signals;
use crate::target::{Images, Tape};
use crate::why::WhyRequest;
use crate::why::proofs::Symptom;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

const INTERRUPTING_SIGNALS: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
/// A heuristic: a later run is late once it has taken this many times as long as the first, plus [`LATE_MARGIN`].
const LATE_FACTOR: u32 = 10;
const LATE_MARGIN: Duration = Duration::from_secs(3);
/// After `--timeout` has ended this many runs before their answer, no more are tried.
const MAX_TIMEOUTS: u32 = 3;

pub struct Runner<'a> {
    request: &'a WhyRequest,
    out: &'a mut Output,
    images: Images,
    functions: FunctionCache,
    streams: Streams,
    /// The random bytes that the first run was given.
    tape: Tape,
    first: Option<FirstRun>,
    /// What still runs of the latest run.
    detached: Option<DetachedRun>,
    /// The debug registers that are left beside those of `--at`.
    rules: SlotRules,
    runs: u32,
    diverged: u32,
    timeouts: u32,
}

fn input_too_long() -> Error {
    Error::new(format!("at most {} GiB of standard input can be given again", MAX_INPUT_BYTES >> 30))
        .with_hint("save it to a file, and redirect from that")
}

fn is_interrupted() -> bool {
    INTERRUPTING_SIGNALS.into_iter().any(|signal| signals::times_caught(signal) > 0)
}

impl<'a> Runner<'a> {
    /// Begins to catch SIGINT and SIGTERM, and SIGHUP unless that was ignored, as under `nohup`.
    pub fn new(request: &'a WhyRequest, out: &'a mut Output) -> Self {
        let is_wanted = |&signal: &Signal| signal != Signal::SIGHUP || !signals::ignored_at_start(signal);
        INTERRUPTING_SIGNALS.into_iter().filter(is_wanted).for_each(signals::catch);
        Self {
            request,
            out,
            images: request.symbols.images(),
            functions: FunctionCache::default(),
            streams: Streams::of_this_process(),
            tape: Tape::default(),
            first: None,
            detached: None,
            rules: crate::arch::SLOT_RULES,
            runs: 0,
            diverged: 0,
            timeouts: 0,
        }
    }

    /// The number of runs that have not diverged.
    pub fn trusted_runs(&self) -> u32 {
        self.runs - self.diverged
    }

    /// The debug registers that a question may use.
    pub fn rules(&self) -> SlotRules {
        self.rules
    }

    pub fn summary(&self) -> RunsSummary {
        let first = self.first.as_ref();
        let replayed_random_bytes = first.is_some_and(|first| self.tape.has_fed(&first.signature.program));
        let of_command = first.filter(|first| first.is_of_command);
        RunsSummary {
            runs: self.runs,
            command_program: of_command.map(|first| first.signature.program.clone()),
            had_input: first.is_some_and(|first| first.had_input),
            addresses_may_vary: self.diverged > 0 || replayed_random_bytes,
        }
    }

    /// Makes the first run, whose output the user sees and whose failure the later runs must repeat.
    pub fn first(&mut self) -> Result<Symptom, Setback> {
        let start = Instant::now();
        let FailedRun { signature, symptom, is_of_command, .. } = self.run(&Question::default())?;
        let (late_after, had_input) = (start.elapsed() * LATE_FACTOR + LATE_MARGIN, self.streams.had_input());
        self.first = Some(FirstRun { signature, late_after, is_of_command, had_input });
        Ok(symptom)
    }

    /// Makes runs until one answers `question` and fails as the first did. `purpose` is shown to the user.
    pub fn again(&mut self, question: &Question, purpose: &str) -> Result<(Symptom, Answers), Setback> {
        let diverged_before = self.diverged;
        while self.runs < self.request.max_runs && self.timeouts < MAX_TIMEOUTS {
            if let Some(detached) = self.detached.take() {
                detached.wait(is_interrupted, |note| {
                    self.out.note(note);
                    self.out.flush();
                });
            }
            if is_interrupted() || self.out.is_closed() {
                return Err(Setback::Interrupted);
            } else if self.streams.is_input_too_long() {
                return Err(input_too_long().into());
            }
            let retry = if self.diverged > diverged_before { "the last run went differently; " } else { "" };
            self.out.note(format!("run {}: {retry}{purpose}", self.runs + 1));
            let activity = self.request.symbols.activity.clone();
            match activity.during(format!("run {}", self.runs + 1), || self.run(question)) {
                Ok(FailedRun { signature, symptom, answers: Some(answers), .. })
                    if self.first.as_ref().is_some_and(|first| first.signature == signature) =>
                {
                    return Ok((symptom, answers));
                }
                Ok(failed) => log::debug!("another failure: {:?}", failed.signature),
                Err(Setback::NoFailure(instead)) => log::debug!("no failure: {instead}"),
                Err(Setback::TimedOut) => self.timeouts += 1,
                Err(setback) => return Err(setback),
            }
            self.diverged += 1;
        }
        if self.diverged == diverged_before {
            return Err(Setback::OutOfRuns);
        }
        Err(Setback::NotRepeatable { diverged: self.diverged, timeouts: self.timeouts })
    }

    /// Shows `record` at once, since the wait for a run's end may be long.
    pub fn show(&mut self, record: Record) {
        self.out.push(record);
        self.out.flush();
    }

    /// Waits for the end of the last run. No note is given, because the verdict has to be the last record.
    pub fn finish(mut self) {
        if let Some(detached) = self.detached.take() {
            detached.wait(is_interrupted, drop);
        }
        self.streams.hand_over();
    }

    /// Makes one run, and detaches from it as soon as it has answered or cannot answer.
    fn run(&mut self, question: &Question) -> Result<FailedRun, Setback> {
        self.runs += 1;
        self.out.flush();
        let is_first = self.first.is_none();
        let deadline = self.request.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let no_streams = |error| Error::no_task("the command's streams", &error);
        let streams = self.streams.for_run(is_first).map_err(no_streams)?;
        let mut live = LiveRun::launch(self.request, &streams, &self.tape, &self.images, &self.functions)?;
        let (mut rules, mut has_said_late) = (live.slot_rules(), false);
        let mut check_in = |notices: Vec<Record>, is_late: bool| {
            // The later runs would only repeat the first one's notices.
            if is_first {
                notices.into_iter().for_each(|notice| self.out.push(notice));
            }
            if is_late && !std::mem::replace(&mut has_said_late, true) {
                self.out.note(format!("this run takes far longer than the first; waiting ({HOW_TO_END})"));
            }
            self.out.flush();
            self.out.is_closed() || is_interrupted()
        };
        check_in(live.take_notices(), false);
        let run = Run::new(&mut live, self.request, question, self.first.as_ref());
        let end = run.drive_to_answer(deadline, &mut check_in);
        let (detached, report) = live.detach(streams, deadline);
        check_in(report.notices, false);
        self.detached = Some(detached);
        if is_first {
            // The first run's only watch is that of `--at`. On x86-64 it shares the registers for data.
            let slots = rules.execute_slots.as_mut().unwrap_or(&mut rules.data_slots);
            *slots = slots.saturating_sub(report.armed_slots);
            self.rules = rules;
        }
        match (end?, report.gap) {
            (_, Some(gap)) if !is_first => Err(Setback::Incomplete(gap)),
            (failed, _) => Ok(failed),
        }
    }
}
