//! Moves a replay in time, and brings the engine to the new moment.
//!
//! To the engine a move is like a detach and a new attach. The watches are switched off, every process is forgotten,
//! and those of the new moment are taken in. Choosing the moment is left to the caller.

use super::{Engine, disabling};
use crate::model::{Error, GapKind, Remark, Result, WatchId};
use crate::target::{TimeTravel, Transition};
use crate::watch::{TableChange, Trigger};

impl Engine {
    /// The target's past, or the error for a target that has none.
    pub fn history(&mut self) -> Result<&mut dyn TimeTravel> {
        let is_detached = self.state.enabled_at_detach.is_some();
        match self.tasks.inferior().history() {
            Some(_) if is_detached => {
                Err(Error::new("the replay has been let go").with_hint("`restart` begins it anew"))
            }
            Some(history) => Ok(history),
            None => Err(Error::new("only a replay can go back in time")
                .with_hint("make a recording with `tripline record -- COMMAND`, and open it with --replay")),
        }
    }

    /// Does `work` with every watch switched off, and then places those watches anew wherever the replay is by then.
    pub fn without_watches<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.interrupt();
        self.finish_accesses(|_| true);
        let enabled = self.watches.table().enabled();
        for &watch in &enabled {
            self.change(disabling(watch, None));
        }
        let result = work(self);
        for watch in enabled {
            self.place_anew(watch, "After `last` or `back`");
        }
        result
    }

    /// Enables a watch as an exec would: a name that is not there yet is waited for. `occasion` begins the sentence of a gap.
    pub(super) fn place_anew(&mut self, watch: WatchId, occasion: &str) {
        self.watches.apply(TableChange::Enable(watch));
        let spaces = self.watches.table().spaces();
        spaces.iter().for_each(|&space| self.post_trigger(Trigger::PlaceAgain { space, watch }));
        self.update();
        let table = self.watches.table();
        let place =
            spaces.iter().find_map(|&space| table.resolved(space, watch)).map(|resolved| &resolved.place);
        let (kind, what) = match place {
            _ if table.watch(watch).fixed.is_some() => return,
            Some(place) if place.lifecycle.is_some() => (GapKind::Object, "objects that had been made"),
            Some(place) if place.is_in_frames() => (GapKind::Call, "calls that had begun"),
            _ => return,
        };
        self.remark(Remark::gap(
            Some(watch),
            kind,
            format!("{occasion}, the {what} by then were not watched"),
        ));
    }

    /// Lets `work` move the replay, and takes in the processes that it has then. Every thread is held afterwards, also
    /// after a failure. No watch may be enabled.
    pub fn travel<T>(&mut self, work: impl FnOnce(&mut dyn TimeTravel) -> Result<T>) -> Result<T> {
        let command = self.history()?.run().command;
        let transitions = self.tasks.forget_all();
        self.follow_transitions(transitions);
        let activity = self.activity.clone();
        let result = activity.during("going back".into(), || work(self.history()?));
        let threads = self.threads().traced();
        let command = threads.iter().map(|&(pid, _)| pid).find(|&pid| pid == command);
        self.state.begin_anew(command, threads.iter().map(|&(_, tid)| tid));
        (self.crashes, self.locals) = Default::default();
        let transitions = self.tasks.adopt_all_anew();
        self.follow_transitions(transitions);
        result
    }

    pub(super) fn follow_transitions(&mut self, transitions: Vec<Transition>) {
        for transition in transitions {
            self.follow_transition(self.tasks.now(), transition);
        }
        self.update();
    }
}
