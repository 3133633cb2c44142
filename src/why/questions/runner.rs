//! Runs the command again and again with the same layout, input and random bytes, and trusts only a
//! run that fails as the first did.
//!
//! A run is traced only until it has answered. The next run, or [`Runner::finish`], waits for its end.

use super::Request;
use super::code::Decoded;
use super::failure::Signature;
use super::probe::{Findings, Plan};
use super::remains::{HOW_TO_END, Remains};
use super::run::{End, Run};
use super::streams::{MAX_INPUT_BYTES, Streams};
use super::symptom::Symptom;
use crate::arch::SlotRules;
use crate::model::{Error, Event, Method, Record, Result};
use crate::session::{self, Launch, Options, Output, Target, Wide};
use crate::sys::signals;
use crate::target::{Images, Tape};
use nix::sys::signal::Signal;
use std::path::Path;
use std::time::{Duration, Instant};

const ENDING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
/// A later run is late once it has taken this many times as long as the first, and this much longer.
const LATE: (u32, Duration) = (10, Duration::from_secs(3));
/// After `--timeout` has ended this many runs before their answer, no more are tried.
const MAX_TIMEOUTS: u32 = 3;

/// Why the hunt ends before its time.
pub enum Setback {
    Failed(Error),
    Interrupted,
    /// With what the first run did instead.
    NoFailure(String),
    /// `--timeout` has ended the first run before it failed.
    TimedOut,
    OutOfRuns,
    /// In so many of the later runs.
    NotRepeatable {
        unlike: u32,
        timeouts: u32,
    },
    TooSlow {
        stops: u32,
    },
    /// Some write may have been missed, for this reason.
    Incomplete(String),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct First {
    signature: Signature,
    late_after: Duration,
    is_of_command: bool,
    had_input: bool,
}

pub struct Runner<'a> {
    request: &'a Request,
    out: &'a mut Output,
    images: Images,
    decoded: Decoded,
    streams: Streams,
    tape: Tape,
    first: Option<First>,
    /// What still runs of the latest run.
    remains: Option<Remains>,
    /// What is left of the registers beside those of `--at`.
    rules: SlotRules,
    runs: u32,
    unlike: u32,
    timeouts: u32,
}

fn input_too_long() -> Error {
    Error::new(format!("at most {} GiB of standard input can be given again", MAX_INPUT_BYTES >> 30))
        .with_hint("save it to a file, and redirect from that")
}

fn is_interrupted() -> bool {
    ENDING.into_iter().any(|signal| signals::times_caught(signal) > 0)
}

impl<'a> Runner<'a> {
    pub fn new(request: &'a Request, out: &'a mut Output) -> Self {
        let is_meant = |&signal: &Signal| signal != Signal::SIGHUP || !signals::ignored_at_start(signal);
        ENDING.into_iter().filter(is_meant).for_each(signals::catch);
        Self {
            request,
            out,
            images: request.symbols.images(),
            decoded: Decoded::default(),
            streams: Streams::of_this_process(),
            tape: Tape::default(),
            first: None,
            remains: None,
            rules: crate::arch::SLOT_RULES,
            runs: 0,
            unlike: 0,
            timeouts: 0,
        }
    }

    pub fn runs(&self) -> u32 {
        self.runs
    }

    pub fn trusted_runs(&self) -> u32 {
        self.runs - self.unlike
    }

    pub fn rules(&self) -> SlotRules {
        self.rules
    }

    pub fn is_of_command(&self) -> bool {
        self.first.as_ref().is_some_and(|first| first.is_of_command)
    }

    pub fn program(&self) -> Option<&Path> {
        self.first.as_ref().map(|first| &*first.signature.program)
    }

    pub fn had_input(&self) -> bool {
        self.first.as_ref().is_some_and(|first| first.had_input)
    }

    /// Whether the runs may owe their likeness to the random bytes that they were given.
    pub fn has_helped(&self) -> bool {
        self.unlike > 0 || self.program().is_some_and(|program| self.tape.has_fed(program))
    }

    pub fn first(&mut self) -> Result<Symptom, Setback> {
        let start = Instant::now();
        match self.run(&Plan::default())? {
            End::Failed(shown) => {
                let (signature, late_after) = (shown.signature, start.elapsed() * LATE.0 + LATE.1);
                let had_input = self.streams.had_input();
                self.first =
                    Some(First { signature, late_after, is_of_command: shown.is_of_command, had_input });
                Ok(shown.symptom)
            }
            End::Passed(instead) => Err(Setback::NoFailure(instead)),
            End::TimedOut => Err(Setback::TimedOut),
            End::Interrupted | End::TooSlow { .. } => Err(Setback::Interrupted),
        }
    }

    /// Runs until one fails as the first did. `purpose` is for the user.
    pub fn again(&mut self, plan: &Plan, purpose: &str) -> Result<(Symptom, Findings), Setback> {
        let unlike_before = self.unlike;
        while self.runs < self.request.max_runs && self.timeouts < MAX_TIMEOUTS {
            let out = &mut *self.out;
            if let Some(remains) = self.remains.take() {
                remains.wait(is_interrupted, |note| {
                    out.note(note);
                    out.flush();
                });
            }
            if is_interrupted() || self.out.is_closed() {
                return Err(Setback::Interrupted);
            } else if self.streams.is_input_too_long() {
                return Err(input_too_long().into());
            }
            let retry = if self.unlike > unlike_before { "the last run went differently; " } else { "" };
            self.out.note(format!("run {}: {retry}{purpose}", self.runs + 1));
            let activity = self.request.symbols.activity.clone();
            match activity.during(format!("run {}", self.runs + 1), || self.run(plan))? {
                End::Failed(shown)
                    if self.first.as_ref().is_some_and(|first| first.signature == shown.signature)
                        && shown.findings.is_some() =>
                {
                    return Ok((shown.symptom, shown.findings.unwrap_or_default()));
                }
                End::Failed(shown) => log::debug!("another failure: {:?}", shown.signature),
                End::Passed(instead) => log::debug!("no failure: {instead}"),
                End::Interrupted => return Err(Setback::Interrupted),
                End::TooSlow { stops } => return Err(Setback::TooSlow { stops }),
                End::TimedOut => self.timeouts += 1,
            }
            self.unlike += 1;
        }
        Err(match self.unlike - unlike_before {
            0 => Setback::OutOfRuns,
            _ => Setback::NotRepeatable { unlike: self.unlike, timeouts: self.timeouts },
        })
    }

    /// Shows `record` now, since the wait for a run's end may be long.
    pub fn show(&mut self, record: Record) {
        self.out.push(record);
        self.out.flush();
    }

    /// Waits for the end of the last run. No note is given, because the verdict is the last record.
    pub fn finish(mut self) {
        if let Some(remains) = self.remains.take() {
            remains.wait(is_interrupted, drop);
        }
        self.streams.hand_over();
    }

    fn run(&mut self, plan: &Plan) -> Result<End, Setback> {
        self.runs += 1;
        self.out.flush();
        let is_first = self.first.is_none();
        let deadline = self.request.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let streams = self
            .streams
            .for_run(is_first)
            .map_err(|error| Error::no_task("the command's streams", &error))?;
        let options = Options {
            method: Some(Method::Ptrace),
            wide: Wide::Off,
            symbols: self.request.symbols.clone(),
            each_hit: false,
            keeps_interrupts: true,
            launch: Launch {
                streams: streams.descriptors.clone(),
                no_aslr: true,
                tape: Some(self.tape.clone()),
                user: None,
            },
            ..Options::default()
        };
        let ((inner, records, _), target) = (Output::channel(), Target::Launch(self.request.command.clone()));
        let mut session = session::start_with(self.images.clone(), &target, false, &options, inner)
            .map_err(|(error, _)| error)?;
        self.rules = if is_first { session.capabilities().rules } else { self.rules };
        let (mut flaw, out, rules) = (None, &mut *self.out, &mut self.rules);
        let (mut at_slots, mut has_told) = (0, false);
        let mut take_records = |is_late: bool| {
            for record in records.try_iter().flatten() {
                match record {
                    Record::Event(Event::Armed(placed)) if is_first => at_slots = placed.slots_needed,
                    Record::Event(Event::Start { .. } | Event::Warning(_)) if is_first => out.push(record),
                    Record::Event(Event::Summary(summary)) => {
                        let gap =
                            summary.gaps.into_iter().find(|gap| gap.watch.is_some()).map(|gap| gap.detail);
                        flaw = gap.or((summary.lost > 0).then(|| "Some traps were lost.".into()));
                    }
                    _ => {}
                }
            }
            if is_late && !std::mem::replace(&mut has_told, true) {
                out.note(format!("this run takes far longer than the first; waiting ({HOW_TO_END})"));
            }
            out.flush();
            out.is_closed() || is_interrupted()
        };
        session.flush();
        take_records(false);
        let again = self.first.as_ref().map(|first| (&*first.signature.program, first.late_after));
        let end = Run::new(&mut session, self.request, &self.decoded, plan, again).drive_to_answer(
            plan.follows_calls,
            deadline,
            &mut take_records,
        );
        // With every thread held, no process can be made that the list would miss.
        session.interrupt();
        let processes: Vec<_> = session.threads().into_iter().map(|(pid, _)| pid).collect();
        take_records(false);
        let command = session.finish(None).child;
        drop(session);
        take_records(false);
        self.remains = Some(Remains::new(command, processes, deadline, streams));
        let shared = rules.execute_slots.as_mut().unwrap_or(&mut rules.data_slots);
        *shared = shared.saturating_sub(at_slots);
        match (end?, flaw) {
            (End::Failed(_), Some(flaw)) if !is_first => Err(Setback::Incomplete(flaw)),
            (end, _) => Ok(end),
        }
    }
}
