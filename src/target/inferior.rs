//! The interface to the thing that is watched, which gdb calls the inferior.
//!
//! An [`Inferior`] only reports and obeys. [`Tasks`](super::Tasks) works out from its events which thread
//! belongs to which process and address space, so a fake can force any order of events on the real
//! bookkeeping. The methods with defaults are those that only live processes, or only the kernel, need.

use super::{
    AddressSpace, CheckChannel, Following, Kernel, Mapping, Memory, TargetEvent, ThreadControl, TimeTravel,
};
use crate::model::{Comm, Pid, Result, Tid, Trap};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::rc::Rc;

/// What the kernel has told a process of the program that it runs.
pub struct ProgramInfo {
    pub path: PathBuf,
    /// The words of the auxiliary vector.
    pub auxiliary: Vec<u64>,
    /// The arguments, each ended by a NUL.
    pub command_line: Vec<u8>,
}

/// Processes, or the kernel, as the operating system shows them.
pub trait Inferior {
    /// The time in nanoseconds, on the clock that stamps traps and events.
    fn now(&self) -> u64;

    /// Appends the events of the next thread that has stopped or ended, if there is one. Never blocks.
    fn poll_stop(&mut self, events: &mut Vec<TargetEvent>);

    /// Appends the events that were recorded without a stop. Each has its time, which is not in the future.
    fn read_records(&mut self, events: &mut Vec<(u64, TargetEvent)>);

    /// Appends the events that only polling can find. The engine calls this a few times a second.
    fn survey(&mut self, events: &mut Vec<TargetEvent>);

    /// Sleeps until there may be an event, one of `also` is readable, or `milliseconds` have passed.
    fn wait(&mut self, also: &[BorrowedFd], milliseconds: u8);

    /// Opens the address space of `tid`. With `at_exec`, its libraries may not be loaded yet.
    fn open_space(&mut self, tid: Tid, at_exec: bool) -> Result<AddressSpace>;

    /// An address space for `tid` that has no mappings yet, and whose memory cannot be read.
    fn blank_space(&self, tid: Tid) -> AddressSpace;

    fn open_memory(&self, tid: Tid) -> Result<Memory>;

    /// The thread's mappings in address order, or `None` if the thread has gone or may not be inspected.
    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>>;

    /// Whether every new mapping is reported as [`TargetEvent::Mapped`].
    fn reports_mappings(&self) -> bool;

    /// The threads that `pid` has now, including those that no event has reported yet.
    fn living_threads(&self, pid: Pid) -> Vec<Tid>;

    /// Starts to trace the untraced threads of `pid`, without stopping them. Returns true if there may be
    /// more, in which case the caller must call again.
    fn trace(&mut self, _pid: Pid) -> Result<bool> {
        Ok(false)
    }

    /// Starts to follow a process that has [appeared](TargetEvent::Appeared), and returns its threads. If
    /// they are traced they are held, and their stops are reported like any others.
    fn join(&mut self, _pid: Pid) -> Result<Vec<Tid>> {
        Ok(Vec::new())
    }

    /// Whether a process can [appear](TargetEvent::Appeared) at any time, as it can in a watched cgroup.
    fn awaits_processes(&self) -> bool {
        false
    }

    /// Says that every thread is traced by now, so forks, execs and exits need not be taken from records.
    fn rely_on_tracing(&mut self) {}

    /// Whether the kernel has finished loading the program that `pid` has called exec for.
    fn has_loaded_program(&self, _pid: Pid) -> bool {
        true
    }

    /// The thread's name, or `None` if the thread has gone.
    fn comm(&self, tid: Tid) -> Option<Comm>;

    /// The kernel's symbols, which name the kernel frames of a stack.
    fn kernel(&self) -> Option<Rc<Kernel>>;

    /// Says that `pid` runs the program of `space`. A program that uses ptrace itself needs closer tracing.
    fn note_program(&mut self, _pid: Pid, _space: &AddressSpace) {}

    /// Whether `trap` was caused by tripline's own read of watched kernel memory.
    fn is_own_read(&self, _trap: &Trap) -> bool {
        false
    }

    /// The program that a thread runs, or `None` if the thread has gone.
    fn program(&self, _tid: Tid) -> Option<ProgramInfo> {
        None
    }

    /// The ID under which `/proc` shows the thread's memory. In a replay, the thread's own ID is a recorded one,
    /// which may by now be a stranger's.
    fn in_proc(&self, tid: Tid) -> Option<Tid> {
        Some(tid)
    }

    /// The means to have the thread's address space check its own accesses, which only a replay has.
    fn checks(&self, _tid: Tid) -> Option<Rc<CheckChannel>> {
        None
    }

    /// The means to move in time, which only a replay has.
    fn history(&mut self) -> Option<&mut dyn TimeTravel> {
        None
    }

    /// The same as [`history`](Self::history), for a caller that only reads.
    fn history_ref(&self) -> Option<&dyn TimeTravel> {
        None
    }

    /// The means to manage the live run, if the target is a replay that follows one.
    fn following(&mut self) -> Option<&mut dyn Following> {
        None
    }

    /// The same as [`following`](Self::following), for a caller that only reads.
    fn following_ref(&self) -> Option<&dyn Following> {
        None
    }

    fn threads(&mut self) -> &mut dyn ThreadControl;

    /// The same as [`threads`](Self::threads), for a caller that only reads.
    fn threads_ref(&self) -> &dyn ThreadControl;
}
