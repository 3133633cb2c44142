//! The end of a session: no watch stays armed, and no thread stays held.

use super::Ending;
use super::engine::Engine;
use super::space::Space;
use super::watches::Watch;
use crate::arming::Context;
use crate::model::{Error, Event, Method, Record};
use crate::sys::ptrace;

impl Engine {
    /// A thread that cannot stop now is let go by the kernel when this thread ends.
    pub fn detach_threads(&mut self) {
        let pids: Vec<i32> = self.space_of.keys().copied().chain(self.pid()).collect();
        let ended = self.ended;
        self.freeze();
        self.settle(|engine| {
            for (_, tid) in engine.tracer.threads() {
                engine.tracer.detach(tid);
            }
            engine.tracer.interrupt_all();
            engine.tracer.threads().is_empty()
        });
        (self.paused, self.ended) = (false, ended || self.exit_status.is_some());
        for pid in pids {
            self.guard(pid, false);
        }
    }

    /// Removes every watch. The threads stay held.
    pub fn disarm_all(&mut self) {
        self.freeze();
        if !self.ended {
            self.check_changes_finally(&self.watched_spaces());
        }
        // A hit that comes while its trap is being removed is still reported.
        let seats: Vec<Context> = self.seats.keys().copied().collect();
        for context in seats {
            self.unseat(context);
        }
        self.drain_all();
        self.flush_unfinished(|_| true);
        self.take_tallies();
        for watch in &mut self.watches {
            watch.enabled = false;
        }
        self.spaces.values_mut().for_each(Space::remove_all_watches);
    }

    /// Kills every traced process, and waits until they are gone.
    pub fn kill(&mut self) {
        let pids: Vec<i32> =
            self.tracer.threads().into_iter().map(|(pid, _)| pid).chain(self.child).collect();
        let untraced = self.pid().filter(|_| self.method == Method::Sample && !self.ended);
        for pid in pids.into_iter().chain(untraced) {
            let _ = ptrace::signal_process(pid, libc::SIGKILL);
        }
        self.halts.clear();
        self.thaw();
        self.settle(|engine| engine.tracer.is_empty() && engine.child.is_none());
        self.ended = true;
    }

    /// Ends the session, and sends its summary.
    pub fn finish(mut self, failure: Option<Error>) -> Ending {
        let never_ran = self.starting && failure.is_some();
        if never_ran && self.child.is_some() {
            self.kill();
        }
        self.disarm_all();
        self.detach_threads();
        self.flush();
        let unarmed = if never_ran { Vec::new() } else { self.never_armed() };
        let failed = failure.is_some() || !unarmed.is_empty();
        for error in failure.into_iter().chain(unarmed) {
            self.out.push(Record::Error(error));
        }
        let summary = self.summary();
        let ending =
            Ending { hits: summary.hits, failed, status: self.exit_status, child: self.child, debug: None };
        if !never_ran {
            self.out.event(Event::Summary(summary));
        }
        ending
    }

    fn never_armed(&self) -> Vec<Error> {
        let unarmed = self.watches.iter().zip(1..).filter(|(watch, _)| !watch.ever_armed && !watch.deleted);
        let error = |(watch, number): (&Watch, u32)| {
            let spec = watch.spec.text();
            Error::new(format!("watch {number} was never armed: `{spec}` did not come to have an address"))
                .with_hint("check the name after `@`, and that the program gets that far")
        };
        unarmed.map(error).collect()
    }
}
