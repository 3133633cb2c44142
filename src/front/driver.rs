//! A session together with the signals that are sent to tripline while it runs.

use super::relay::{Relay, Request, Role};
use crate::model::{Error, Result};
use crate::session::{self, Options, Output, RunEnd, Session, Stop, Target};
use nix::unistd::{Whence, lseek};
use std::io::stdin;
use std::time::{Duration, Instant};

/// How often a busy script hands its records to the printer, whose waking costs more than a statement.
const FLUSH_PERIOD: Duration = Duration::from_millis(2);

/// Why [`Driver::run`] has returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// [`Session::take_halt`] has the hit.
    Hit,
    /// [`Session::take_caught`] says what.
    Caught,
    /// The caller's condition came true.
    Reached,
    /// Ctrl-C at a prompt.
    Interrupted,
    Ended,
}

pub struct Driver {
    session: Session,
    relay: Relay,
    target: Target,
    options: Options,
    /// Where standard input stood at the start, if it is a file.
    input_offset: Option<i64>,
    /// Whether a run before a restart was.
    was_incomplete: bool,
    last_flush: Instant,
}

impl Driver {
    /// A failure has been reported already, and comes as the ending that it leads to.
    pub fn start(
        target: &Target,
        role: Role,
        needs_names: bool,
        options: &Options,
        out: Output,
    ) -> Result<Self, RunEnd> {
        let relay = Relay::install(role, target);
        let options =
            Options { keeps_interrupts: matches!(role, Role::Prompt | Role::Pipe), ..options.clone() };
        let input_offset =
            lseek(stdin(), 0, Whence::SeekCur).ok().filter(|_| options.launch.streams[0].is_none());
        let session =
            session::start(target, needs_names, &options, out).map_err(|(error, out)| out.refuse(error))?;
        Ok(Self {
            session,
            relay,
            target: target.clone(),
            options,
            input_offset,
            was_incomplete: false,
            last_flush: Instant::now(),
        })
    }

    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    /// Ends the session, and sends its summary.
    pub fn finish(mut self, failure: Option<Error>) -> RunEnd {
        let ending = self.session.finish(failure);
        RunEnd { incomplete: ending.incomplete || self.was_incomplete, ..ending }
    }

    /// Starts the command for whose duration the kernel is watched, if there is one that has not run yet.
    pub fn launch_beside_kernel(&mut self) -> Result<()> {
        match &mut self.target {
            Target::Kernel(command) if !command.is_empty() => {
                self.session.launch_beside_kernel(&std::mem::take(command), &self.options.launch)
            }
            _ => Ok(()),
        }
    }

    /// Ends this run with its summary, and begins another with the same watches.
    pub fn restart(&mut self) -> Result<()> {
        if !matches!(self.target, Target::Launch(_)) {
            let error = Error::new("only a command that tripline has launched can be started again");
            return Err(error.with_hint("start a session with `-- COMMAND`"));
        }
        if !self.session.is_detached() {
            self.session.kill()?;
        }
        self.was_incomplete |= self.session.finish(None).incomplete;
        self.input_offset.map(|offset| lseek(stdin(), offset, Whence::SeekSet));
        let out = self.session.output().successor();
        let next = session::start(&self.target, false, &self.options, out).map_err(|(error, _)| error)?;
        let mut earlier = std::mem::replace(&mut self.session, next);
        self.load_libraries(true)?;
        self.session.watches().take_over_from(&mut earlier);
        Ok(())
    }

    /// The status for a signal that made tripline give up on a command that is still running.
    pub fn gave_up(&self) -> Option<i32> {
        self.relay.gave_up()
    }

    /// Runs a launched program until its libraries are loaded, if `always` or if some watch needs them.
    pub fn load_libraries(&mut self, always: bool) -> Result<()> {
        if self.session.watches().await_libraries(always)? {
            // A hit in the loader that stops is handed out later, when the caller runs the target.
            self.run(|session| !session.is_loading())?;
        }
        self.session.finish_starting();
        Ok(())
    }

    /// Lets the target run until `reached`, or until something needs the caller.
    pub fn run(&mut self, mut reached: impl FnMut(&Session) -> bool) -> Result<Outcome> {
        loop {
            let mut request = None;
            let stop = self.session.resume(|session| {
                request = self.relay.check(session);
                request.is_some() || reached(session)
            })?;
            if request == Some(Request::End) {
                self.session.end();
            }
            return Ok(match (stop, request) {
                (Stop::Hit, _) => Outcome::Hit,
                (Stop::Caught, _) => Outcome::Caught,
                (Stop::Ended, _) | (_, Some(Request::End)) => Outcome::Ended,
                (_, Some(Request::Interrupt)) => Outcome::Interrupted,
                (Stop::Requested, None) => Outcome::Reached,
                (Stop::JobControl, None) => {
                    self.relay.command_stopped(&mut self.session);
                    continue;
                }
            });
        }
    }

    pub fn set_busy(&mut self, is_busy: bool) {
        self.relay.set_busy(is_busy);
    }

    pub fn flush_if_due(&mut self) {
        if self.last_flush.elapsed() >= FLUSH_PERIOD {
            self.session.flush();
            self.last_flush = Instant::now();
        }
    }

    /// For a loop that may never let the target run. It waits for a slow reader, and gives what a signal asks.
    pub fn take_request(&mut self) -> Option<Request> {
        self.flush_if_due();
        loop {
            let request = self.relay.check(&self.session);
            if request.is_some()
                || self.session.output().is_closed()
                || !self.session.output().wait_for_reader()
            {
                return request.or(self.session.output().is_closed().then_some(Request::End));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Waits a moment with the target as it is. Tells whether the session should go on.
    pub fn idle(&mut self) -> bool {
        let goes_on =
            self.relay.check(&self.session) != Some(Request::End) && !self.session.output().is_closed();
        if goes_on {
            self.session.idle();
        }
        goes_on
    }
}
