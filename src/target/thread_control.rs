//! The interface for stopping, inspecting and resuming the target's threads.
//!
//! A stop has two stages. First the thread has *stopped*, and its stop is *queued*. Later
//! [`poll_stop`](super::Inferior::poll_stop) *reports* the stop, and from then on the thread waits for
//! [`release`](ThreadControl::release). A thread is *held* in both stages. Whoever stops a thread for a
//! moment leaves the stop queued, so the engine's loop sees every stop once, and is what lets the thread go.
//!
//! A thread that is not traced is never held, and has no registers. The defaults describe a target whose
//! threads make no syscalls and cannot be stepped, so a fake or a replay implements only what it has.

use super::{
    Footprint, Launch, Mapping, Memory, Remote, Syscall, SyscallEvent, SyscallReason, ThreadActivity,
};
use crate::model::{Access, Addr, AddrRange, Comm, Pid, Registers, Result, Tid, Trap, VectorRegisters};
use crate::sys::debug_registers::DebugRegister;
use crate::sys::ptrace::{RegisterSet, SignalInfo};
use std::io;

/// Whether a traced thread can be running the program's code, as far as the stops seen so far tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunPhase {
    /// The thread has been created, and has not come to its first stop.
    New,
    /// The thread has been released, and has not been seen to stop since.
    Running,
    /// As `Running`, but the thread was released with a signal, so the kernel may be writing the handler's
    /// frame.
    Signalled,
    /// The thread is held, is past its exit stop, or is not traced.
    Stopped,
}

impl RunPhase {
    pub fn is_running(self) -> bool {
        matches!(self, Self::Running | Self::Signalled)
    }
}

/// Syscalls that a stopped thread of this process is to make for tripline.
pub type RemoteWork<'a> = &'a mut dyn FnMut(&mut Remote, Pid) -> io::Result<()>;

pub trait ThreadControl {
    // Stopping and resuming.

    /// Every thread that can still stop, with its process, sorted.
    fn traced(&self) -> Vec<(Pid, Tid)>;

    /// Stops a thread and waits for that. Returns whether the thread is held. A new stop is queued.
    fn hold(&mut self, tid: Tid) -> bool;

    /// Asks a thread to stop, without waiting. Returns whether the thread still exists.
    fn interrupt(&mut self, tid: Tid) -> bool {
        self.hold(tid)
    }

    /// Asks every running thread to stop, without waiting.
    fn interrupt_all(&mut self);

    /// Returns false if the thread is still running. If it has just stopped, its stop is queued.
    fn has_stopped(&mut self, tid: Tid) -> bool {
        !self.phase(tid).is_running()
    }

    /// Whether every thread that can stop has done so, and no stop is queued.
    fn all_held(&self) -> bool;

    /// Resumes a thread whose stop has been reported, with the signal that caused the stop, if one did.
    fn release(&mut self, tid: Tid);

    /// Stops tracing a thread whose stop has been reported. If a signal of tripline's is still pending, or
    /// the thread is at a syscall, the thread stays traced and stops once more. The caller must then detach
    /// again.
    fn detach(&mut self, tid: Tid);

    /// Detaches from threads that were never armed, after killing the launched `command` if there is one.
    fn abandon(&mut self, command: Option<Pid>);

    /// Answers [`TargetEvent::LetGo`](super::TargetEvent::LetGo). The caller must have removed the
    /// breakpoints of the process by the next poll.
    fn confirm_let_go(&mut self, _pid: Pid) {}

    // Processes and signals.

    /// Starts a command that is not traced. Its end is reported as
    /// [`TargetEvent::ProcessExited`](super::TargetEvent::ProcessExited).
    fn spawn(&mut self, command: &[std::ffi::OsString], how: &Launch) -> Result<Pid>;

    fn signal(&mut self, pid: Pid, signal: i32);

    /// Discards the signal that a held thread has stopped for.
    fn swallow_signal(&mut self, tid: Tid);

    // Stepping.

    /// Runs one instruction of a held thread, waits for that, and returns whether it ran. If another stop
    /// comes first, such as a signal's, that stop is queued. A breakpoint's trap counts as the end of the step.
    fn step(&mut self, tid: Tid) -> bool;

    /// Whether [`step`](Self::step) has given up on this thread since the last call, because it fell asleep.
    fn take_stalled_step(&mut self, _tid: Tid) -> bool {
        false
    }

    /// Makes the thread's next release run one instruction only, unless the thread has a signal to take.
    fn step_at_release(&mut self, _tid: Tid) {}

    /// Lets a thread run one instruction without waiting for it, and returns whether that has begun. The
    /// thread must have a queued stop for an interrupt or a step, which is dropped.
    fn start_step(&mut self, _tid: Tid) -> bool {
        false
    }

    // Debug registers, where perf events do not set them.

    /// Replaces all the debug registers of a held thread.
    fn set_debug_registers(&mut self, _tid: Tid, _registers: &[DebugRegister]) -> nix::Result<()> {
        Err(nix::Error::EOPNOTSUPP)
    }

    /// A bit for each of the thread's `registers` that has fired since the last call. `info` is that of its SIGTRAP.
    fn take_fired(&mut self, _tid: Tid, _registers: &[DebugRegister], _info: SignalInfo) -> u32 {
        0
    }

    /// The bytes under the thread's debug registers that the kernel has read or written since the last call. Only a
    /// replay knows them.
    fn take_kernel_accesses(&mut self, _tid: Tid) -> Vec<(AddrRange, Access)> {
        Vec::new()
    }

    // Syscalls.

    /// Adds or withdraws one reason for stopping at the entry and the exit of each syscall. A thread makes
    /// those stops while any reason applies to it, from its next release on.
    fn set_syscall_stops(&mut self, _reason: SyscallReason, _on: bool) {}

    /// Whether `reason` is [in force](Self::set_syscall_stops).
    fn wants_syscall_stops(&self, _reason: SyscallReason) -> bool {
        false
    }

    /// The syscall entry or exit at which a thread is held, if its stop has been reported.
    fn syscall_event(&self, _tid: Tid) -> Option<SyscallEvent> {
        None
    }

    /// The result of the syscall at whose exit a thread is held, while that stop is still queued.
    fn queued_syscall_result(&self, _tid: Tid) -> Option<i64> {
        None
    }

    /// The syscall that the thread has entered, if the thread is sure to stop before it runs any more of the
    /// program. The answer changes when a stop is reported, and not while that is queued.
    fn syscall_in_flight(&self, _tid: Tid) -> Option<Syscall> {
        None
    }

    /// Interrupts a thread that [`hold`](Self::hold) could not stop. If the thread sleeps in a syscall, it
    /// will stop as soon as that returns, so the syscall is returned and counts as in flight.
    fn interrupt_in_syscall(&mut self, _tid: Tid) -> Option<Syscall> {
        None
    }

    /// Works out where a syscall that the thread is about to make may write. `memory` is the thread's.
    fn footprint(&self, _tid: Tid, syscall: Syscall, memory: &Memory) -> Footprint {
        Footprint::new(syscall, memory)
    }

    /// For a thread that is held inside `clone`: the new child, if that is traced and shares its memory.
    fn child_in_same_space(&self, _parent: Tid) -> Option<Tid> {
        None
    }

    /// Holds all of `threads`, which share an address space, and has one of them do `work`.
    fn run_remotely(&mut self, _threads: &[Tid], _work: RemoteWork) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    // The state of a thread.

    /// Whether the threads run on real processors, so that the time they spend stopped can be measured.
    fn is_live(&self) -> bool {
        false
    }

    fn phase(&self, _tid: Tid) -> RunPhase {
        RunPhase::Stopped
    }

    /// What the scheduler says of the thread at this moment.
    fn activity(&self, _tid: Tid) -> ThreadActivity {
        ThreadActivity::Awake
    }

    /// Whether a thread at its exit stop has called `exit`, which leaves the other threads alive.
    fn exits_alone(&self, _tid: Tid) -> bool {
        false
    }

    /// Whether a thread that has stopped for `signal` has no handler for it, and does not ignore it.
    fn dies_of(&self, _tid: Tid, _signal: i32) -> bool {
        false
    }

    /// The thread's name and its CPU at this moment. The thread need not be traced.
    fn name_and_cpu(&self, _tid: Tid) -> Option<(Comm, u32)> {
        None
    }

    /// Gives a trap that was taken from a held thread the [name and the CPU](Self::name_and_cpu) of that thread.
    fn name_trap(&self, trap: &mut Trap) {
        if let Some((comm, cpu)) = self.name_and_cpu(trap.tid) {
            (trap.comm, trap.cpu) = (Some(comm), cpu);
        }
    }

    /// One of a held thread's register sets, in the form that ptrace gives and a core file has.
    fn register_set(&self, _tid: Tid, _set: RegisterSet) -> Option<Vec<u64>> {
        None
    }

    /// The general registers of a held thread.
    fn registers(&self, tid: Tid) -> Option<Registers>;

    /// The vector registers of a held thread.
    fn vectors(&self, tid: Tid) -> Option<VectorRegisters>;

    /// The thread pointer of a held thread, or `None` until the C library has set one up.
    fn thread_pointer(&self, tid: Tid) -> Option<u64>;

    /// An address above which a held thread has no frame. `mappings` are those of its process, or empty if
    /// the thread has not run yet.
    fn stack_top(&self, tid: Tid, mappings: &[Mapping]) -> Addr;
}
