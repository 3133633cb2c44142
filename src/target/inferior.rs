//! What the engine asks of the thing that it watches, which gdb calls the inferior.

use super::procfs::Mapping;
use super::{AddressSpace, Kernel, Memory, Tracer};
use crate::model::{Addr, Comm, Pid, Registers, Result, Tid, Trap, VectorRegisters};
use crate::sys::ptrace::SignalInfo;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

/// Processes, or the kernel, as the operating system shows them.
///
/// It only reports and obeys. Who belongs to which process and address space is worked out from
/// its events by [`Tasks`](super::Tasks), so that a fake can force any order of them on the real
/// bookkeeping.
pub trait Inferior {
    /// Nanoseconds on the clock that traps and events are stamped with.
    fn now(&self) -> u64;

    /// Adds the events of the next thread that has stopped or ended, if there is one. It does not wait.
    fn poll_stop(&mut self, events: &mut Vec<TargetEvent>);

    /// Adds what has happened without a stop, each with its time, which is no later than now.
    fn read_records(&mut self, events: &mut Vec<(u64, TargetEvent)>);

    /// Adds what can only be found by looking. It is called a few times a second.
    fn survey(&mut self, events: &mut Vec<TargetEvent>);

    /// Sleeps until there may be an event or input on `also`, but no longer than this.
    fn wait(&mut self, also: &[BorrowedFd], milliseconds: u8);

    /// The address space that `tid` is in. With `at_exec`, its libraries may not be loaded yet.
    fn open_space(&mut self, tid: Tid, at_exec: bool) -> Result<AddressSpace>;

    /// A space in which nothing is known, and nothing can be read.
    fn blank_space(&self, tid: Tid) -> AddressSpace;

    fn open_memory(&self, tid: Tid) -> Result<Memory>;

    /// `None` if the thread has gone, or cannot be looked at.
    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>>;

    /// Whether every new mapping comes as [`TargetEvent::Mapped`].
    fn reports_mappings(&self) -> bool;

    /// The threads that `pid` has now, whether an event has told of them or not.
    fn living_threads(&self, pid: Pid) -> Vec<Tid>;

    /// Traces the threads of `pid` that are not yet, and tells whether there were any. They run on.
    fn trace(&mut self, _pid: Pid) -> Result<bool> {
        Ok(false)
    }

    /// Follows a process that has [appeared](TargetEvent::Appeared), and gives its threads. If they are traced
    /// they are held, and their stops are handed out like any others.
    fn join(&mut self, _pid: Pid) -> Result<Vec<Tid>> {
        Ok(Vec::new())
    }

    /// Whether one can appear at any time.
    fn awaits_processes(&self) -> bool {
        false
    }

    /// Every thread is traced by now, so events need no longer be taken from records.
    fn rely_on_tracing(&mut self) {}

    /// Whether the kernel has finished loading the program that `pid` has called exec for.
    fn has_loaded_program(&self, _pid: Pid) -> bool {
        true
    }

    fn comm(&self, tid: Tid) -> Option<Comm>;

    /// The kernel's names, for frames in it.
    fn kernel(&self) -> Option<Rc<Kernel>>;

    /// `pid` runs the program of `space`, which may need more of its tracer than others do.
    fn note_program(&mut self, _pid: Pid, _space: &AddressSpace) {}

    /// Whether `trap` came from tripline's own reading of watched memory.
    fn is_own_read(&self, _trap: &Trap) -> bool {
        false
    }

    fn threads(&mut self) -> &mut dyn ThreadControl;
}

/// Holds and releases threads. A thread that is not traced is never held, and has no registers.
pub trait ThreadControl {
    /// Every thread that can still stop, with its process, in order.
    fn traced(&self) -> Vec<(Pid, Tid)>;

    /// Stops a thread now, and tells whether it is held. Its stop is handed out later, like any other.
    fn hold(&mut self, tid: Tid) -> bool;

    /// Asks every running thread to stop.
    fn interrupt_all(&mut self);

    /// Whether every thread that can stop has done so, and its stop has been handed out.
    fn all_held(&self) -> bool;

    /// Lets a thread go on from a stop that has been handed out, with the signal that caused it.
    fn release(&mut self, tid: Tid);

    /// Lets a held thread go for good. One that still has a signal of tripline's to take stays
    /// traced, and stops again by itself.
    fn detach(&mut self, tid: Tid);

    /// Lets go of threads that were never armed, after killing the launched `command` if there is one.
    fn abandon(&mut self, command: Option<Pid>);

    /// Starts a command that is not traced. Its end comes as [`TargetEvent::ProcessExited`].
    fn spawn(&mut self, command: &[std::ffi::OsString], how: &super::Launch) -> Result<Pid>;

    fn signal(&mut self, pid: Pid, signal: i32);

    /// Runs one instruction of a held thread. Tells whether it did; if a signal came first, that
    /// stop is handed out later.
    fn step(&mut self, tid: Tid) -> bool;

    /// Makes the thread stop at each system call, or no longer.
    fn trace_syscalls(&mut self, tid: Tid, on: bool);

    /// Keeps the signal that stopped a held thread from reaching it.
    fn swallow_signal(&mut self, tid: Tid);

    fn registers(&self, tid: Tid) -> Option<Registers>;

    fn vectors(&self, tid: Tid) -> Option<VectorRegisters>;

    /// `None` until the C library has set one up.
    fn thread_pointer(&self, tid: Tid) -> Option<u64>;

    /// An address above which a held thread has no frame. `mappings` are its process's, or empty if
    /// the thread has yet to run.
    fn stack_top(&self, tid: Tid, mappings: &[Mapping]) -> Addr;

    /// The real thing, for what cannot be done to a fake.
    fn tracer(&mut self) -> Option<&mut Tracer> {
        None
    }
}

#[derive(Clone, Debug)]
pub enum TargetEvent {
    /// The thread is held until it is released. No other event needs an answer.
    Stopped {
        tid: Tid,
        reason: StopReason,
    },
    /// A new thread, or a new process if `pid` is not `parent_pid`. This comes before anything else
    /// about it, and before the end of its parent. If it is `traced` it has yet to run.
    Cloned {
        parent_pid: Pid,
        parent: Tid,
        pid: Pid,
        child: Tid,
        shares_memory: bool,
        traced: bool,
    },
    /// A traced process has left its old program. The mappings that follow are not that one's.
    ExecBegan(Pid),
    /// The process runs a new program, in its leader alone. If it is `traced` it has yet to begin.
    Exec {
        pid: Pid,
        traced: bool,
    },
    /// A process is now among those that are to be watched. It may be followed already.
    Appeared(Pid),
    /// The cgroup's members could not all be listed, for this reason.
    Unlisted(String),
    ThreadExited(Tid),
    /// Its last thread has gone. Only a child's or a traced process's end is known.
    ProcessExited {
        pid: Pid,
        exit: Option<Exit>,
    },
    /// The process runs on without tripline. Its threads have just been said to have exited, and are held until
    /// [`Tracer::confirm_let_go`] is called.
    LetGo {
        pid: Pid,
        reason: LetGoReason,
    },
    /// A thread or process was made in a way that tripline cannot follow.
    Escaped {
        pid: Pid,
        tid: Tid,
    },
    Renamed {
        tid: Tid,
        comm: Comm,
    },
    Mapped {
        pid: Pid,
        mapping: Mapping,
    },
    /// Some events that need no stop were dropped.
    RecordsLost,
    /// The CPU has lost its breakpoints.
    CpuOffline(u32),
    CpuOnline(u32),
    /// Kernel modules have come or gone.
    ModulesChanged {
        unloaded: Vec<String>,
    },
}

/// Why a process cannot do its work while tripline traces it.
#[derive(Clone, Copy, Debug)]
pub enum LetGoReason {
    /// Its new program is set-user-ID or set-group-ID, or has file capabilities.
    Privileges,
    /// One of the watched programs wants to trace it.
    OtherTracer,
}

#[derive(Clone, Copy, Debug)]
pub enum StopReason {
    /// For a reason of tripline's own: a trap's SIGSTOP, an interruption, a fork, a system call.
    Held,
    /// It has run the one instruction that it was released for.
    Stepped,
    /// A new thread or process, before its first instruction.
    Started,
    /// A debug register that was set through ptrace has fired.
    DebugTrap(SignalInfo),
    /// The thread's own signal, which it gets on release.
    Signal(SignalInfo),
    /// Job control stopped it, and it stays stopped on release.
    JobControl,
    /// About to end, by this signal or by a plain exit.
    Exiting { signal: Option<i32> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

impl Exit {
    /// As a shell gives it.
    pub fn status(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}
