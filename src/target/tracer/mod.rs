//! Holds and releases live threads through ptrace, and passes their signals and job control on unchanged.
//!
//! [`Tracer`] implements [`ThreadControl`]. Its state is divided among the types that it owns, and its
//! methods among these files:
//!
//! | File | Job |
//! |---|---|
//! | `attach`, `launch` | Begin to trace a running process, or a new command |
//! | `stops` | Turns wait statuses into [`TargetEvent`](super::TargetEvent)s |
//! | `control` | Holds, steps, releases and detaches threads |
//! | `remote` | Has a stopped thread make syscalls for tripline |
//! | `transparency` | Keeps a program from behaving differently because it is traced |
//! | `handover`, `leak_check` | Deal with programs that want to use ptrace themselves |
//! | `guardian` | Rescues the target if tripline is killed |
//!
//! The kernel accepts ptrace requests only from the thread that attached, so a `Tracer` must stay on one
//! thread.

mod attach;
mod control;
mod guardian;
mod handover;
mod launch;
mod leak_check;
pub(super) mod permissions;
pub(super) mod registers;
mod remote;
mod stops;
mod tracee;
mod transparency;
mod wait_queue;
mod withheld;

pub use guardian::Guardian;
pub use handover::exec_again;
pub use launch::{Launch, launch_gated};
pub use permissions::{lacks_privileges, trace_refusal};
pub use remote::Remote;
pub use transparency::{Restarts, Tape};

use super::ThreadControl;
use super::syscalls::SyscallRequests;
use crate::model::{Pid, Result, Tid};
use crate::sys::ptrace::Status;
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::ffi::OsString;
use std::time::{Duration, Instant};
use tracee::{Tracee, TraceeState, Tracees};
use transparency::Transparency;

/// How long to wait for a thread to stop. A thread in uninterruptible sleep may never do so.
const HOLD_PATIENCE: Duration = Duration::from_millis(500);

/// The default tracer traces nothing, and has no guardian.
#[derive(Default)]
pub struct Tracer {
    tracees: Tracees,
    waits: wait_queue::WaitQueue,
    /// The first stop of each new thread whose parent has not reported the clone yet, with its time.
    unclaimed: FxHashMap<Tid, (Status, Instant)>,
    syscall_requests: SyscallRequests,
    transparency: Transparency,
    leak_checks: leak_check::LeakChecks,
    handovers: Vec<handover::Handover>,
    withheld: withheld::Withheld,
    guardian: Option<Guardian>,
    /// The launched command, whose end is reported even when it is not traced.
    pub(super) command: Option<Pid>,
    /// Whether every traced process descends from tripline, and so has inherited its seccomp filters.
    has_launched: bool,
    follows_forks: bool,
    /// Whether tripline sets debug registers through ptrace. If not, their SIGTRAP is the target's own. On arm64
    /// the kernel's own step over an access does not survive a ptrace stop, so there ptrace owns the debug registers
    /// that hold a thread, and tripline steps the thread itself.
    owns_debug_registers: bool,
    /// A held thread whose registers were read, and showed it outside any syscall. Remembering this saves
    /// each hit a second read of the registers.
    outside_syscall: Cell<Option<Tid>>,
    /// The thread that [`ThreadControl::step`] last gave up on.
    stalled_step: Option<Tid>,
    stats: std::cell::RefCell<super::procfs::StatReader>,
}

impl Tracer {
    pub fn new(guardian: Guardian, follows_forks: bool, owns_debug_registers: bool) -> Self {
        Self { guardian: Some(guardian), follows_forks, owns_debug_registers, ..Self::default() }
    }

    /// Starts `command`, and leaves it held at its first instruction.
    pub(super) fn launch(&mut self, command: &[OsString], how: &Launch) -> Result<Pid> {
        let pid = launch::launch(command, how, true)?;
        self.insert(pid, pid.leader(), TraceeState::HELD);
        (self.command, self.has_launched) = (Some(pid), true);
        self.transparency.command_launched(pid, how.tape.clone());
        self.program_began(pid);
        Ok(pid)
    }

    /// Says that `pid` is stopped at the first instruction of a program.
    fn program_began(&mut self, pid: Pid) {
        if let Some(randomness) = &mut self.transparency.randomness {
            randomness.program_began(pid);
        }
        if self.owns_debug_registers {
            self.transparency.trap_signal.process_began(pid, true);
        }
    }

    /// Whether the thread is traced, and known to be so. A new child is known once its parent has stopped.
    pub(super) fn knows(&self, tid: Tid) -> bool {
        self.tracees.get(tid).is_some()
    }

    pub(super) fn traces_process(&self, pid: Pid) -> bool {
        self.tracees.count_in(pid) > 0
    }

    /// Says that the program of `pid` is likely to call `ptrace`. From its next release on, the process stops
    /// at its syscalls.
    pub(super) fn expect_ptrace(&mut self, pid: Pid, ptrace_use: permissions::PtraceUse) {
        self.transparency.debuggers.expect(pid, ptrace_use);
    }

    fn threads_of(&self, pid: Pid) -> Vec<Tid> {
        self.tracees.matching(|tracee| tracee.pid == pid)
    }

    fn insert(&mut self, pid: Pid, tid: Tid, state: TraceeState) {
        self.tracees.insert(tid, Tracee { pid, state, ..Tracee::default() });
        if let (Some(guardian), 1) = (&mut self.guardian, self.tracees.count_in(pid)) {
            guardian.guard(pid, true);
            guardian.guard_debug_registers(pid, self.owns_debug_registers);
        }
    }

    /// Forgets a thread, and returns its process if the thread was traced.
    fn remove(&mut self, tid: Tid) -> Option<Pid> {
        let pid = self.tracees.remove(tid)?;
        self.syscall_requests.forget_thread(tid);
        self.transparency.forget_thread(tid);
        self.withheld.remove(tid);
        for attached in self.leak_checks.remove(&tid).unwrap_or_default().into_values() {
            self.stop_withholding(attached);
        }
        if !self.traces_process(pid) {
            self.transparency.forget_process(pid);
            let guardian = self.guardian.as_mut()?;
            guardian.guard(pid, false);
            guardian.guard_debug_registers(pid, false);
        }
        Some(pid)
    }

    /// Keeps a status that has been taken from the kernel, for a later poll to report.
    fn queue(&mut self, tid: Tid, status: Status) {
        if let Some(tracee) = self.tracees.get_mut(tid) {
            tracee.state = TraceeState::Queued { is_first: tracee.state == TraceeState::New };
        }
        self.waits.queued.push_back((tid, status));
    }

    /// Stops [withholding](withheld) a thread, and resumes it if the engine has released it meanwhile.
    fn stop_withholding(&mut self, tid: Tid) {
        if self.withheld.remove(tid) {
            self.release(tid);
        }
    }
}
