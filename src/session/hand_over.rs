//! Hands a held process to another tool: as a core file, or stopped for gdb to attach to.
//!
//! Starting gdb is left to the caller, which must first write out the session's records.

use super::{Crashed, Session};
use crate::model::{Pid, Result, Tid};
use crate::target::{procfs, write_core};
use std::path::Path;

impl Session {
    /// Writes a core file of the process of `tid`, with the signal of its crash if it has `crashed`. Every thread
    /// must be held.
    pub fn save_core(&mut self, tid: Tid, crashed: Option<&Crashed>, path: &Path) -> Result<()> {
        let (threads, activity) = (self.threads(), self.engine.activity.clone());
        let thread = self.stopped(tid)?;
        // gdb takes the first thread of a core for the current one.
        let others = threads.into_iter().filter(|&(pid, other)| pid == thread.pid() && other != tid);
        let tids: Vec<Tid> = std::iter::once(tid).chain(others.map(|(_, other)| other)).collect();
        let signal = crashed.map_or(libc::SIGTRAP, |crashed| crashed.signal);
        let write = || write_core(path, (thread.pid(), signal), &tids, thread.space().memory());
        activity.during(format!("writing {}", path.display()), write)?;
        self.output().note(format!("wrote the core file {}", path.display()));
        Ok(())
    }

    /// Ends all watching, and leaves the process of `tid` stopped where it is. Returns its pid, and the number that
    /// gdb will have for the thread. A thread that has `crashed` does so again when it goes on.
    pub fn leave_stopped(&mut self, tid: Tid, crashed: Option<&Crashed>) -> Result<(Pid, usize)> {
        let pid = self.stopped(tid)?.pid();
        self.engine.disarm();
        if crashed.is_some() {
            self.engine.threads().swallow_signal(tid);
        }
        // Queued now, the stop takes each thread before it returns to its own code.
        self.engine.threads().signal(pid, libc::SIGSTOP);
        self.detach();
        // A fault comes again by itself. Any other signal is sent anew, and a stopped process keeps it for later.
        if let Some(crashed) = crashed.filter(|crashed| !crashed.is_fault) {
            self.engine.turn_until(|_| procfs::Stat::read(tid).map_or(true, |stat| stat.state == 'T'));
            let _ = crate::sys::ptrace::signal_thread(pid.0, tid.0, crashed.signal);
        }
        let position = procfs::threads(pid).unwrap_or_default().iter().position(|&other| other == tid);
        Ok((pid, position.unwrap_or(0) + 1))
    }
}
