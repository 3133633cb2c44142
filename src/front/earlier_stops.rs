//! The commands `last` and `back`, and the stops of a replay that `back` can return to.
//!
//! A stop is remembered when a command leaves it, so `back` undoes the latest `continue`, `finish` or `last`. Moving
//! the replay is left to the session.

use super::position::Position;
use super::relay::is_signalled;
use crate::model::{Error, Result};
use crate::session::{Bookmark, Session};
use crate::spec::Spec;
use std::collections::VecDeque;

/// Only so many of the latest stops are remembered.
const MAX_STOPS: usize = 1000;

fn goes_on() -> bool {
    !is_signalled()
}

/// The stops that have been left, the latest last.
#[derive(Default)]
pub struct EarlierStops(VecDeque<(Bookmark, Position)>);

impl EarlierStops {
    fn push(&mut self, bookmark: Bookmark, mut position: Position) {
        position.forget_view();
        self.0.push_back((bookmark, position));
        self.0.drain(..self.0.len().saturating_sub(MAX_STOPS));
    }

    /// Takes the present stop, which a command is about to leave. On a live target this does nothing.
    pub fn remember(&mut self, session: &mut Session, position: &mut Position) -> Result<()> {
        if session.capabilities().is_replay {
            self.push(session.mark()?, std::mem::take(position));
        }
        Ok(())
    }

    pub fn go_back(&mut self, session: &mut Session, position: &mut Position) -> Result<()> {
        session.ends()?;
        let (bookmark, earlier) = self.0.pop_back().ok_or_else(|| {
            Error::new("there is no earlier stop").with_hint("`last EXPR` goes back to a write")
        })?;
        *position = Position::default();
        session.go_to(&bookmark, &goes_on)?;
        *position = earlier;
        Ok(())
    }

    /// Goes back to the latest write to the bytes that `spec` means at `position`. Once the target has ended, they are
    /// those that it means at the crash, or else at the end of a process that has such a name.
    pub fn go_to_last_write(
        &mut self,
        session: &mut Session,
        position: &mut Position,
        spec: &Spec,
    ) -> Result<()> {
        let ends = session.ends()?;
        let mut meant = position.inspect(session).watch_present_bytes(spec);
        if session.has_ended() {
            let mut first_error = None;
            for (end, tid) in ends {
                *position = Position::default();
                session.go_to(&end, &goes_on)?;
                *position = Position::in_thread(tid);
                meant = position.inspect(session).watch_present_bytes(spec);
                let Err(error) = &meant else { break };
                meant = Err(first_error.get_or_insert(error.clone()).clone());
            }
        }
        let (meant, now, tid) = (meant?, session.mark()?, position.thread(session));
        position.forget_view();
        let found = session.go_to_last_write((&now, tid), meant, &goes_on);
        // An interrupted search has left the replay somewhere on its way.
        if found.is_err() && !goes_on() {
            self.push(now.clone(), std::mem::take(position));
        }
        let Some(halt) = found? else {
            let error = Error::new(format!("nothing has written `{}` up to here", spec.label()));
            return Err(spec.blame(error.with_hint("it has held its value since its memory was mapped")));
        };
        self.push(now, std::mem::replace(position, Position::at_hit(Some(halt))));
        Ok(())
    }
}
