//! Runs the command again and again with the same layout, input and random bytes, and trusts only a
//! run that fails as the first did.

use super::Request;
use super::code::Decoded;
use super::failure::Signature;
use super::probe::{Findings, Plan};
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
/// A later run may take this many times as long as the first, and this much longer.
const TIME_LIMIT: (u32, Duration) = (10, Duration::from_secs(3));
const MAX_TIMEOUTS: u32 = 3;
/// A run with this many stops was slow because of them.
const MANY_STOPS: u32 = 50_000;

/// Why the hunt ends before its time.
pub enum Setback {
    Failed(Error),
    Interrupted,
    /// With what the first run did instead.
    NoFailure(String),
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
    time_limit: Duration,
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
    /// What is left of the registers beside those of `--at`.
    rules: SlotRules,
    runs: u32,
    unlike: u32,
    timeouts: u32,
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
            _ if self.streams.is_input_too_long() => {
                let error = Error::new(format!(
                    "at most {} GiB of standard input can be given again",
                    MAX_INPUT_BYTES >> 30
                ));
                Err(error.with_hint("save it to a file, and redirect from that").into())
            }
            End::Failed(shown) => {
                let (signature, time_limit) =
                    (shown.signature, start.elapsed() * TIME_LIMIT.0 + TIME_LIMIT.1);
                let had_input = self.streams.had_input();
                self.first =
                    Some(First { signature, time_limit, is_of_command: shown.is_of_command, had_input });
                Ok(shown.symptom)
            }
            End::Passed(instead) => Err(Setback::NoFailure(instead)),
            End::Interrupted | End::TimedOut { .. } => Err(Setback::Interrupted),
        }
    }

    /// Runs until one fails as the first did. `purpose` is for the user.
    pub fn again(&mut self, plan: &Plan, purpose: &str) -> Result<(Symptom, Findings), Setback> {
        let unlike_before = self.unlike;
        while self.runs < self.request.max_runs && self.timeouts < MAX_TIMEOUTS {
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
                End::TimedOut { stops: stops @ MANY_STOPS.. } => return Err(Setback::TooSlow { stops }),
                End::TimedOut { .. } => self.timeouts += 1,
            }
            self.unlike += 1;
        }
        Err(match self.unlike - unlike_before {
            0 => Setback::OutOfRuns,
            _ => Setback::NotRepeatable { unlike: self.unlike, timeouts: self.timeouts },
        })
    }

    fn run(&mut self, plan: &Plan) -> Result<End, Setback> {
        self.runs += 1;
        self.out.flush();
        let is_first = self.first.is_none();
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
        let mut at_slots = 0;
        let mut take_records = || {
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
            out.flush();
            out.is_closed() || ENDING.into_iter().any(|signal| signals::times_caught(signal) > 0)
        };
        session.flush();
        take_records();
        let again = self.first.as_ref().map(|first| (&*first.signature.program, first.time_limit));
        let end = Run::new(&mut session, self.request, &self.decoded, plan, again)
            .drive_to_end(plan.follows_calls, &mut take_records);
        let killed = session.kill();
        take_records();
        session.finish(None);
        drop(session);
        take_records();
        let shared = rules.execute_slots.as_mut().unwrap_or(&mut rules.data_slots);
        *shared = shared.saturating_sub(at_slots);
        match (killed.and(end)?, flaw) {
            (End::Failed(_), Some(flaw)) if !is_first => Err(Setback::Incomplete(flaw)),
            (end, _) => Ok(end),
        }
    }
}
