//! Ends the recording of a command whose replay is being watched: for good, or to go on with the live processes.
//!
//! To the engine, going on is like a move in time. The watches are switched off, the replay's processes are forgotten, and
//! the live ones are taken in with sources of their own. Attaching to those is left to the caller.

use super::{Engine, Opened, disabling};
use crate::hits::Message;
use crate::model::{GapKind, Remark};
use crate::target::{LiveEnd, ProcessExit};
use crate::watch::TableChange;

impl Engine {
    /// Whether the replay has stopped short of its live run, which should be watched itself from now on.
    pub fn must_go_live(&self) -> bool {
        let is_wanted = self.state.enabled_at_detach.is_none() && !self.hits.has_enough();
        is_wanted
            && self.tasks.inferior_ref().following_ref().is_some_and(|following| following.has_given_up())
    }

    pub fn stop_recording(&mut self) {
        self.tasks.inferior().following().into_iter().for_each(|following| following.stop_recording());
    }

    /// Lets the live run go on unrecorded, if there is one. With `at_once`, it is free to be traced afterwards.
    pub fn end_live_run(&mut self, at_once: bool) -> Option<LiveEnd> {
        let end = self.tasks.inferior().following()?.finish(at_once)?;
        self.state.command = end.status.is_none().then_some(end.command);
        self.state.exit = self.state.exit.or(end.status.map(ProcessExit::Code));
        self.state.is_command_live = true;
        Some(end)
    }

    /// Reports a gap if the replay is about to be left while it is behind its live run.
    pub fn note_backlog(&mut self) {
        let is_behind =
            self.tasks.inferior_ref().following_ref().is_some_and(|following| following.is_behind());
        if is_behind && !self.hits.has_enough() && !self.state.is_starting {
            self.remark(Remark::gap(
                None,
                GapKind::Replay,
                "The watch was ended before the replay had caught up with the program",
            ));
        }
    }

    /// Goes on with the processes of `opened`, whose threads are held.
    pub fn change_target(&mut self, opened: Opened) {
        self.finish_accesses(|_| true);
        let enabled = self.watches.table().enabled();
        enabled.iter().for_each(|&watch| self.change(disabling(watch, None)));
        let transitions = self.tasks.forget_all();
        self.follow_transitions(transitions);
        let Opened { can, sources, tasks, spaces, remarks, .. } = opened;
        (self.tasks, self.sources, self.planner, self.reporter.can) =
            (tasks, sources, self.planner.for_target(can), can);
        (self.explainers, self.timeline, self.reconciler, self.crashes, self.locals) = Default::default();
        self.next_tick_ns = Some(0);
        let (command, held) = (self.state.command, self.threads().traced());
        self.state.begin_anew(command, held.into_iter().map(|(_, tid)| tid));
        for space in spaces {
            self.watches
                .apply(TableChange::AddSpace { space, loader_hook: self.tasks.space(space).loader().hook });
        }
        self.outbox.extend(remarks.into_iter().map(Message::Remark));
        enabled.into_iter().for_each(|watch| self.place_anew(watch, "When the replay was given up"));
    }
}
