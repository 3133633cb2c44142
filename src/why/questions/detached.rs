//! The rest of a run: the processes that go on untraced after the run has given its answer.
//!
//! A program that is stopped halfway may leave a file empty or a lock taken. So `why` waits until the command ends
//! by itself, and only `--timeout` or Ctrl-C ends it sooner. Background processes that outlive the command are
//! waited for while they work, so that two runs do not overlap, and are then left running.

use crate::model::{Pid, plural};
use crate::runs::{ProcessTree, RunStreams};
use crate::sys::ptrace::{self, Resume, Status};
use std::time::{Duration, Instant};

/// A heuristic: background processes that have slept this long after the command's end are taken to be daemons. One
/// that is only waiting for a timer may overlap with the next run.
pub const IDLE_BACKGROUND: Duration = Duration::from_secs(2);
/// The longest time between two checks of the processes.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After this long a wait, the user is told what `why` is waiting for.
const SILENT_WAIT: Duration = Duration::from_secs(3);

/// The advice in each note that says that `why` is waiting.
pub const HOW_TO_END: &str = "only Ctrl-C or --timeout ends a run early";

pub struct DetachedRun {
    /// `None` once the command itself has ended.
    command: Option<Pid>,
    tree: ProcessTree,
    /// When `--timeout` ends the run.
    deadline: Option<Instant>,
    /// The run's input is fed for as long as this lives.
    _streams: RunStreams,
}

impl DetachedRun {
    pub fn new(
        command: Option<Pid>,
        processes: impl IntoIterator<Item = Pid>,
        deadline: Option<Instant>,
        streams: RunStreams,
    ) -> Self {
        let tree = ProcessTree { processes: processes.into_iter().chain(command).collect() };
        Self { command, tree, deadline, _streams: streams }
    }

    /// Returns when the processes have ended, were ended, or are left running. `tell` gets the notes for the user.
    pub fn wait(mut self, is_interrupted: impl Fn() -> bool, mut tell: impl FnMut(String)) {
        let (mut pause, mut idle) = (Duration::from_micros(100), Duration::ZERO);
        let mut tell_at = Some(Instant::now() + SILENT_WAIT);
        while self.refresh() {
            if is_interrupted() {
                return self.tree.terminate(reap);
            }
            if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                tell("the run is ended by --timeout".into());
                return self.tree.terminate(reap);
            }
            if self.command.is_none() && self.tree.is_asleep() {
                idle += pause;
            }
            if idle > IDLE_BACKGROUND {
                let pids: Vec<String> = self.tree.processes.iter().map(Pid::to_string).collect();
                let tasks = plural(pids.len() as u64, "background task");
                return tell(format!("the command has ended, and left {tasks} running: {}", pids.join(", ")));
            }
            if tell_at.take_if(|due| Instant::now() >= *due).is_some() {
                tell(format!("this run has given its answer; waiting for the command to end ({HOW_TO_END})"));
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(POLL_INTERVAL);
        }
    }

    /// Forgets the processes that have ended, and adds the children of the others. Returns whether any are left.
    fn refresh(&mut self) -> bool {
        reap();
        let has_any = self.tree.refresh();
        self.command.take_if(|command| !self.tree.processes.contains(command));
        has_any
    }
}

/// Reaps the children that have ended.
fn reap() {
    while let Ok(Some((tid, status))) = ptrace::wait(-1, false) {
        // A thread that could not stop when the others were detached is still traced. For any
        // other thread the request fails, and does no harm.
        let _ = match status {
            Status::Exited(_) | Status::Killed(_) => Ok(()),
            Status::Signal(signal) => ptrace::resume(tid, Resume::Detach, signal),
            Status::Syscall | Status::Event { .. } => ptrace::resume(tid, Resume::Detach, 0),
        };
    }
}
