//! What, apart from a hit, can hold a thread for the session's caller.

use crate::model::{Crash, Pid, Registers, Tid};
use crate::target::SyscallEvent;

/// The kinds that the caller wants. Waypoints and steps are asked for one by one.
#[derive(Clone, Copy, Default)]
pub struct Catches {
    pub crashes: bool,
    /// Forks, execs and exits.
    pub processes: bool,
    pub syscalls: bool,
}

pub struct Caught {
    pub pid: Pid,
    pub tid: Tid,
    pub what: Catch,
}

pub enum Catch {
    Crash(Box<Crashed>),
    /// The thread has made this process, which has yet to run.
    Fork(Pid),
    /// It is at the first instruction of a new program.
    Exec,
    /// It takes its process with it.
    Exit,
    /// The thread is at the entry or the exit of a syscall.
    Syscall(SyscallEvent),
    /// It has got to a waypoint, with these registers.
    Waypoint(Box<Registers>),
    /// It was released for one instruction, and has run it or has yet to.
    Stepped,
    /// It was released for one instruction, and has a signal to take first.
    Diverted,
}

/// A thread that is about to die of a signal.
pub struct Crashed {
    pub crash: Crash,
    pub signal: i32,
    /// The processor raised it, so it comes again if the instruction is run again.
    pub is_fault: bool,
    /// Which of the thread's frames had the fault. Those before it are a handler's.
    pub frame: usize,
}
