//! Stops at the entry and the exit of syscalls: who wants them, and what each one is.
//!
//! Each such stop costs a round trip to the tracer, so a thread makes them only while there is a
//! [`SyscallReason`]. The reasons are kept apart, so that withdrawing one does not cancel another. The tracer
//! adds reasons of its own, which `tracer::transparency` lists.

use super::Syscall;
use crate::model::Tid;
use crate::sys::ptrace::SyscallStop;
use rustc_hash::FxHashSet;

/// A reason for stopping at syscalls, with the thread that it applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SyscallReason {
    /// The thread has no thread pointer yet. One of its syscalls sets that, or comes right after.
    ThreadPointer(Tid),
    /// The thread can reach watched local variables, which are compared before and after each syscall.
    LocalVariables(Tid),
    /// The thread's address space has write-protected pages, which some syscalls cannot wait for.
    ProtectedPages(Tid),
    /// The session catches every syscall of every thread, like gdb's `catch syscall`.
    Catchpoint,
}

impl SyscallReason {
    fn all_for(tid: Tid) -> [Self; 4] {
        [Self::ThreadPointer(tid), Self::LocalVariables(tid), Self::ProtectedPages(tid), Self::Catchpoint]
    }

    /// The thread that the reason applies to, or `None` if it applies to all.
    pub fn thread(self) -> Option<Tid> {
        match self {
            Self::ThreadPointer(tid) | Self::LocalVariables(tid) | Self::ProtectedPages(tid) => Some(tid),
            Self::Catchpoint => None,
        }
    }
}

/// The reasons that are in force.
#[derive(Default)]
pub struct SyscallRequests(FxHashSet<SyscallReason>);

impl SyscallRequests {
    pub fn set(&mut self, reason: SyscallReason, on: bool) {
        let _ = if on { self.0.insert(reason) } else { self.0.remove(&reason) };
    }

    pub fn contains(&self, reason: SyscallReason) -> bool {
        self.0.contains(&reason)
    }

    /// Whether any reason applies to the thread.
    pub fn cover(&self, tid: Tid) -> bool {
        SyscallReason::all_for(tid).into_iter().any(|reason| self.contains(reason))
    }

    pub fn forget_thread(&mut self, tid: Tid) {
        for reason in SyscallReason::all_for(tid).iter().filter(|reason| reason.thread().is_some()) {
            self.0.remove(reason);
        }
    }
}

/// Where in a syscall a thread is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyscallEvent {
    /// The kernel has not begun the syscall yet.
    Entry(Syscall),
    /// The syscall is over. `syscall` is `None` if its entry was not seen, and `result` is a negated `errno`
    /// for a failure.
    Exit { syscall: Option<Syscall>, result: i64 },
}

impl SyscallEvent {
    /// The syscall that is about to begin, if this is an entry.
    pub fn entry(self) -> Option<Syscall> {
        if let Self::Entry(syscall) = self { Some(syscall) } else { None }
    }

    /// The syscall's result, if this is an exit.
    pub fn result(self) -> Option<i64> {
        if let Self::Exit { result, .. } = self { Some(result) } else { None }
    }
}

/// Pairs one thread's syscall exits with their entries.
#[derive(Default)]
pub struct SyscallTracker {
    /// The thread's latest stop, if that was at a syscall.
    pub event: Option<SyscallEvent>,
    /// The syscall that the thread has entered, as long as the thread is sure to stop at its exit.
    pub in_flight: Option<Syscall>,
}

impl SyscallTracker {
    /// Takes in a stop at a syscall's entry or exit, or with `None` a stop outside any syscall.
    pub fn note_stop(&mut self, stop: Option<SyscallStop>) {
        self.event = stop.map(|stop| match stop {
            SyscallStop::Entry { number, arguments, is_native } => {
                SyscallEvent::Entry(Syscall { number, arguments, is_native })
            }
            SyscallStop::Exit { result } => SyscallEvent::Exit { syscall: self.in_flight, result },
        });
        self.in_flight = self.event.and_then(SyscallEvent::entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_reason_does_not_cancel_another() {
        let (mut requests, tid) = (SyscallRequests::default(), Tid(7));
        requests.set(SyscallReason::LocalVariables(tid), true);
        requests.set(SyscallReason::ThreadPointer(tid), false);
        assert_eq!([tid, Tid(8)].map(|tid| requests.cover(tid)), [true, false]);
        requests.forget_thread(tid);
        assert!(!requests.cover(tid));
        requests.set(SyscallReason::Catchpoint, true);
        requests.forget_thread(tid);
        assert!(requests.cover(tid));
    }

    #[test]
    fn an_exit_names_its_syscall_only_if_the_entry_was_seen() {
        let (mut tracker, syscall) = (SyscallTracker::default(), Syscall::native(3, [1; 6]));
        tracker.note_stop(Some(SyscallStop::Entry { number: 3, arguments: [1; 6], is_native: true }));
        for syscall in [Some(syscall), None] {
            assert_eq!(tracker.in_flight, syscall);
            tracker.note_stop(Some(SyscallStop::Exit { result: 5 }));
            assert_eq!(tracker.event, Some(SyscallEvent::Exit { syscall, result: 5 }));
        }
    }
}
