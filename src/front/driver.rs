//! A session together with the signals that are sent to tripline while it runs.

use super::relay::{Relay, Request, Role};
use crate::model::Result;
use crate::session::{self, Ending, Options, Output, Session, Stop, Target};

/// Why [`Driver::run`] has returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// [`Session::take_halt`] has the hit.
    Hit,
    /// The caller's condition came true.
    Reached,
    /// Ctrl-C at a prompt.
    Interrupted,
    Ended,
}

pub struct Driver {
    session: Session,
    relay: Relay,
}

impl Driver {
    /// A failure has been reported already, and comes as the ending that it leads to.
    pub fn start(
        target: &Target,
        role: Role,
        needs_names: bool,
        options: &Options,
        out: Output,
    ) -> Result<Self, Ending> {
        let relay = Relay::install(role, target);
        let options = Options { keeps_interrupts: role == Role::Prompt, ..options.clone() };
        let session =
            session::start(target, needs_names, &options, out).map_err(|(error, out)| out.refuse(error))?;
        Ok(Self { session, relay })
    }

    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }

    pub fn into_session(self) -> Session {
        self.session
    }

    /// The status for a signal that made tripline give up on a command that is still running.
    pub fn gave_up(&self) -> Option<i32> {
        self.relay.gave_up()
    }

    /// Runs a launched program until its libraries are loaded, if `always` or if some watch needs them.
    pub fn load_libraries(&mut self, always: bool) -> Result<()> {
        if self.session.await_libraries(always)? {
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
