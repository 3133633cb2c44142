//! One run of the command, from its launch until it has given its answer or cannot give one. The caller
//! then detaches, and lets the command run to its end (see `remains`).

use super::Request;
use super::code::Decoded;
use super::failure::{Failure, Signature};
use super::probe::{Findings, Plan, Probe};
use super::remains::{IDLE_BACKGROUND, LOOK_INTERVAL};
use super::symptom::Symptom;
use crate::model::{Error, ErrorKind, Pid, Result, Tid, WatchId};
use crate::session::{Catch, Catches, Caught, Session, Stop, Watch};
use crate::target::procfs;
use std::path::Path;
use std::time::{Duration, Instant};

/// What each stop adds to the time that a run is expected to take, up to this many stops.
const STOP_ALLOWANCE: (Duration, u32) = (Duration::from_micros(150), 400_000);
/// A run that is late after this many stops is late because of them.
const MANY_STOPS: u32 = 50_000;

/// What a run has shown at its failure.
pub struct Shown {
    pub signature: Signature,
    pub symptom: Symptom,
    /// `None` if the run has not passed its mark.
    pub findings: Option<Findings>,
    pub is_of_command: bool,
}

pub enum End {
    Failed(Box<Shown>),
    /// With what has happened instead.
    Passed(String),
    /// The time of `--timeout` has passed.
    TimedOut,
    /// The watches stop the program so often that they are given up.
    TooSlow {
        stops: u32,
    },
    Interrupted,
}

pub struct Run<'a> {
    session: &'a mut Session,
    request: &'a Request,
    decoded: &'a Decoded,
    probe: Probe<'a>,
    /// The program that failed in the first run, and how long this one is expected to take at most. `None` in the first.
    again: Option<(&'a Path, Duration)>,
    at: Option<WatchId>,
    /// Why no program so far has had the location of `--at`, unless one has.
    unknown_location: Option<Error>,
    has_seen_location: bool,
    /// The value at the last exit that had it, or why the first did not.
    at_exit: Option<Result<Shown>>,
    stops: u32,
}

impl<'a> Run<'a> {
    pub fn new(
        session: &'a mut Session,
        request: &'a Request,
        decoded: &'a Decoded,
        plan: &'a Plan,
        again: Option<(&'a Path, Duration)>,
    ) -> Self {
        let probe = Probe::new(plan, decoded);
        Self {
            session,
            request,
            decoded,
            probe,
            again,
            at: None,
            unknown_location: None,
            has_seen_location: false,
            at_exit: None,
            stops: 0,
        }
    }

    /// `is_interrupted` is asked every few milliseconds, and is told whether the run takes far longer than
    /// the first one did. `deadline` is that of `--timeout`.
    pub fn drive_to_answer(
        mut self,
        follows_calls: bool,
        deadline: Option<Instant>,
        mut is_interrupted: impl FnMut(bool) -> bool,
    ) -> Result<End> {
        self.session.catch(Catches { crashes: true, processes: true, system_calls: follows_calls })?;
        self.session.finish_starting();
        if let Err(error) = self.session.command().map_or(Ok(()), |pid| self.program_began(pid)) {
            // The command has yet to run its first instruction, so nothing is left half done.
            return self.session.kill().and(Err(error));
        }
        let (start, mut next_look, mut idle) = (Instant::now(), Instant::now(), Duration::ZERO);
        loop {
            let stop = self.session.resume(|_| Instant::now() >= next_look)?;
            self.stops += u32::from(matches!(stop, Stop::Hit | Stop::Caught));
            let end = match stop {
                Stop::Hit => self.take_hits()?,
                Stop::Caught => self.take_caught()?,
                Stop::Ended => return self.passed(),
                Stop::JobControl | Stop::Requested => None,
            };
            if let Some(end) = end {
                return Ok(end);
            } else if Instant::now() < next_look {
                continue;
            }
            next_look = Instant::now() + LOOK_INTERVAL;
            let allowance = STOP_ALLOWANCE.0 * self.stops.min(STOP_ALLOWANCE.1);
            let is_late = self.again.is_some_and(|(_, expected)| start.elapsed() > expected + allowance);
            if is_late && self.stops >= MANY_STOPS {
                return Ok(End::TooSlow { stops: self.stops });
            } else if is_interrupted(is_late) {
                return Ok(End::Interrupted);
            } else if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(End::TimedOut);
            } else if self.session.command().is_none()
                && self.session.threads().iter().all(|&(_, tid)| procfs::is_asleep(tid))
            {
                idle += LOOK_INTERVAL;
            }
            if idle > IDLE_BACKGROUND {
                return self.passed();
            }
        }
    }

    fn program_began(&mut self, pid: Pid) -> Result<()> {
        self.probe.end(pid);
        let program = self.again.map(|(program, _)| program);
        if program.is_some() && program != procfs::program(pid.leader()).as_deref() {
            return Ok(());
        }
        if let Some(spec) = self.request.at.clone().filter(|_| self.at.is_none()) {
            let watch = Watch { stops: true, reads_parameters: true, ..Watch::new(spec) };
            match self.session.add(vec![watch]) {
                Err(error) if error.kind() == ErrorKind::UnknownName => self.unknown_location = Some(error),
                added => self.at = Some(added?),
            }
        }
        program.map_or(Ok(()), |program| self.probe.begin(self.session, pid, program))
    }

    fn take_hits(&mut self) -> Result<Option<End>> {
        let halts = std::iter::from_fn(|| self.session.take_halt());
        let (arrivals, writes): (Vec<_>, Vec<_>) =
            halts.partition(|halt| Some(WatchId(halt.hit.place.watch)) == self.at);
        self.probe.hits(self.session, writes)?;
        let Some(halt) = arrivals.first() else { return Ok(None) };
        let (pid, tid) = (Pid(halt.hit.pid), Tid(halt.hit.tid));
        self.fail(&Failure { pid, tid, crashed: None, registers: halt.registers }).map(Some)
    }

    fn take_caught(&mut self) -> Result<Option<End>> {
        let Some(Caught { pid, tid, what }) = self.session.take_caught() else { return Ok(None) };
        match what {
            Catch::Crash(crashed) if self.request.at.is_some() => {
                self.check_location(tid);
                let instead = format!("it died of {} first", crashed.crash.signal);
                return self.unknown_location.take().map_or(Ok(Some(End::Passed(instead))), Err);
            }
            Catch::Crash(crashed) => {
                return self.fail(&Failure { pid, tid, crashed: Some(crashed), registers: None }).map(Some);
            }
            Catch::Exec => self.program_began(pid)?,
            Catch::Exit if self.request.at.is_some() => self.check_location(tid),
            Catch::Exit if self.request.expr.is_some() => {
                let shown = self.show(&Failure { pid, tid, crashed: None, registers: None });
                let is_better = |known: &Result<Shown>| match &shown {
                    Ok(_) => !known.as_ref().is_ok_and(|known| known.is_of_command),
                    Err(error) => known.is_err() && error.kind() != ErrorKind::UnknownName,
                };
                if self.at_exit.as_ref().is_none_or(is_better) {
                    self.at_exit = Some(shown);
                }
            }
            what => self.probe.caught(self.session, Caught { pid, tid, what })?,
        }
        Ok(None)
    }

    /// A location that no program has had is a mistake, and not one that was never reached.
    fn check_location(&mut self, tid: Tid) {
        let Some((spec, mut thread)) = self.request.at.as_ref().zip(self.session.held(tid)) else { return };
        let (frames, _) = thread.frames(&thread.registers());
        match thread.inspect(&frames[0]).check(spec) {
            Err(error) if !self.has_seen_location => drop(self.unknown_location.get_or_insert(error)),
            Err(_) => {}
            Ok(()) => (self.has_seen_location, self.unknown_location) = (true, None),
        }
    }

    fn passed(self) -> Result<End> {
        let instead = self
            .session
            .exit_status()
            .map_or("it ended".into(), |status| format!("it ended with status {status}"));
        match (self.at_exit, self.unknown_location) {
            (Some(shown), _) => shown.map(|shown| End::Failed(shown.into())),
            (_, Some(error)) => Err(error),
            _ => Ok(End::Passed(instead)),
        }
    }

    fn show(&mut self, failure: &Failure) -> Result<Shown> {
        let (pid, tid) = (failure.pid, failure.tid);
        let mut symptom = failure.symptom(self.session, self.request, self.decoded, &[])?;
        let (signature, trace) = (failure.signature(&symptom), self.probe.stepper().trace(pid, tid, true));
        if !trace.is_empty() {
            symptom = failure.symptom(self.session, self.request, self.decoded, trace)?;
        }
        let findings = self.probe.findings(self.session, (pid, tid));
        Ok(Shown { signature, symptom, findings, is_of_command: self.session.command() == Some(pid) })
    }

    fn fail(&mut self, failure: &Failure) -> Result<End> {
        Ok(End::Failed(self.show(failure)?.into()))
    }
}
