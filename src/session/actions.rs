//! What can be done with a held process: look at it, save it, leave it stopped.

use super::engine::Engine;
use super::space::SpaceId;
use crate::arch;
use crate::arming::Context;
use crate::explain::Accessor;
use crate::model::{Error, Record, Registers, Result, Stack, ThreadRow, Trap};
use crate::sys::ptrace;
use crate::target::{procfs, thread, write_core};
use nix::sys::signal::Signal;
use std::path::Path;
use std::sync::Arc;

/// A register by its DWARF number. Vector registers are there only while the thread is held.
pub fn register_value(tid: i32, registers: &Registers, number: u16) -> Option<u64> {
    match number.checked_sub(arch::FIRST_VECTOR) {
        Some(vector) => thread::vectors(tid)?.get(usize::from(vector)).map(|&value| value as u64),
        None => registers.general.get(usize::from(number)).copied(),
    }
}

impl Engine {
    /// The space and registers of a thread, which must be held.
    pub fn held_thread(&self, tid: i32) -> Result<(SpaceId, Registers)> {
        let held = self.seats.get(&Context::Thread(tid)).map(|state| state.space).zip(thread::registers(tid));
        held.ok_or_else(|| {
            if self.is_kernel() {
                Error::new("the kernel cannot be stopped, so it has no current thread")
                    .with_hint("hits show their stacks")
            } else if self.ended {
                Error::new("the target has ended").with_hint("`exit` ends the session")
            } else {
                Error::new("no thread is held")
                    .with_hint("--method sample never holds one; use bpf or ptrace")
            }
        })
    }

    pub fn backtrace(&mut self, tid: i32) -> Result<Arc<Stack>> {
        let (id, registers) = self.held_thread(tid)?;
        self.refresh_mappings(id);
        let unwound = self.unwind_held(id, &registers);
        let Some(space) = self.spaces.get_mut(&id) else { return Ok(Arc::default()) };
        let (explainer, view) = space.explaining(None);
        Ok(explainer.stack(view, &mut self.stacks, &Trap::default(), &Accessor::default(), true, &unwound))
    }

    pub fn thread_rows(&mut self, current: i32) -> Result<Vec<ThreadRow>> {
        self.held_thread(current)?;
        let threads = self.tracer.threads();
        let row = |(pid, tid)| ThreadRow {
            pid,
            tid,
            comm: procfs::comm(tid),
            current: tid == current,
            stack: self.backtrace(tid).unwrap_or_default(),
        };
        Ok(threads.into_iter().map(row).collect())
    }

    /// Saves the process of `tid`. Every thread must be held.
    pub fn save_core(&mut self, tid: i32, path: &Path) -> Result<()> {
        let (id, _) = self.held_thread(tid)?;
        let pid = self.tracer.pid_of(tid).unwrap_or(tid);
        let others =
            self.tracer.threads().into_iter().filter(|&(its_pid, other)| its_pid == pid && other != tid);
        let tids: Vec<i32> = std::iter::once(tid).chain(others.map(|(_, other)| other)).collect();
        let write = || write_core(path, pid, &tids, &self.spaces[&id].memory);
        self.options.symbols.activity.during(format!("writing {}", path.display()), write)?;
        self.out.note(format!("wrote the core file {}", path.display()));
        Ok(())
    }

    /// Ends all watching, and leaves the process of `tid` stopped where it is. Gives its pid, and
    /// the number that gdb will have for the thread.
    pub fn leave_stopped(&mut self, tid: i32) -> Result<(i32, usize)> {
        self.held_thread(tid)?;
        let pid = self.tracer.pid_of(tid).unwrap_or(tid);
        self.disarm_all();
        // Queued now, the stop takes each thread before it returns to its own code.
        let _ = ptrace::signal_process(pid, libc::SIGSTOP);
        self.detach_threads();
        self.ended = true;
        Ok((pid, procfs::threads(pid).iter().position(|&other| other == tid).unwrap_or(0) + 1))
    }

    pub fn report_crash(&mut self, tid: i32, signal: i32, held: bool) {
        use Signal::*;
        let signal = Signal::try_from(signal).ok();
        let Some(signal) =
            signal.filter(|signal| ![SIGKILL, SIGINT, SIGTERM, SIGHUP, SIGPIPE].contains(signal))
        else {
            return;
        };
        self.flush_unfinished(|_| true);
        let stack = held.then(|| self.backtrace(tid).ok()).flatten();
        let last_writes = self.watches.iter().flat_map(|watch| watch.last_writes.iter().cloned()).collect();
        self.out.push(Record::Crash { signal: signal.as_str().to_owned(), tid, stack, last_writes });
    }
}
