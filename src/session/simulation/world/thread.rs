//! A made-up thread: whether it runs, what it is in the middle of, and what tripline has put on it.

use super::calls::Call;
use super::space::{PAGE, Space};
use super::syscalls::SyscallKind;
use crate::arch;
use crate::model::{Access, Addr, BreakpointId, Context, Hook, Pid, Registers, Trap};
use crate::plan::Breakpoint;
use crate::target::{StopReason, Syscall, SyscallEvent, TargetEvent};
use std::collections::VecDeque;
use std::rc::Rc;

/// The threads' stacks lie from here on, a page apart.
const STACKS: u64 = 0x100_0000;
pub const DEBUG_REGISTERS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// The thread runs, or sleeps in the kernel.
    #[default]
    Running,
    /// The thread is at a stop that has yet to be handed out.
    Stopping,
    Held,
    Dead,
}

/// A breakpoint in one of a thread's debug registers.
#[derive(Clone)]
pub struct Installed {
    /// Where the breakpoint was inserted, which for an inherited one is an ancestor.
    pub context: Context,
    pub id: BreakpointId,
    pub breakpoint: Rc<Breakpoint>,
    pub holds: bool,
}

/// Why tripline could not watch a thread with debug registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// The thread lacks some breakpoint.
    Unarmed,
    /// tripline has no hold on the thread at all.
    OutOfReach,
}

/// An action that a thread has begun, and that a stop, a fault or a sleep can keep it from finishing at once.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Store(u64),
    /// The thread is inside a syscall, where it sleeps until `wakes_at`.
    Syscall {
        kind: SyscallKind,
        wakes_at: u64,
    },
    Call(Call),
}

/// A write that waits for a protected page.
#[derive(Clone, Copy)]
pub struct Fault {
    pub addr: u64,
    /// tripline has been told of the fault.
    pub is_read: bool,
}

/// What a tracer knows of a thread's syscalls.
#[derive(Default)]
pub struct SyscallStops {
    /// The thread was released so that it stops at its next syscall entry or exit.
    pub are_on: bool,
    /// The entry or exit at which the thread has stopped, until that is handed out.
    pub queued: Option<SyscallEvent>,
    /// The entry or exit that was handed out last, unless another stop has been since.
    pub reported: Option<SyscallEvent>,
    pub in_flight: Option<Syscall>,
}

#[derive(Default)]
pub struct Thread {
    pub pid: Pid,
    pub state: State,
    pub traced: bool,
    pub space: Rc<Space>,
    pub registers: Registers,
    pub work: Option<Work>,
    pub fault: Option<Fault>,
    pub syscalls: SyscallStops,
    pub breakpoints: Vec<Installed>,
    /// The breakpoint with which `pages` stops the thread after a store.
    pub fence: Option<(Addr, Access)>,
    /// The traps that the thread's next stop gives.
    pub fired: Vec<Trap>,
    /// The uprobes that the thread's next stop gives.
    pub hooks_fired: Vec<(Hook, Trap)>,
    pub excuse: Option<Excuse>,
    /// What the thread has done since it was last released.
    pub since_release: SinceRelease,
    /// The thread is to stop as soon as it leaves its syscall.
    pub is_interrupted: bool,
    /// The tracer has waited for the stop that the thread is at.
    pub is_stop_noticed: bool,
    pub exit: Option<Exit>,
    /// The thread's creation has been handed out, so its own events can be.
    pub(super) announced: bool,
    pub(super) news: VecDeque<TargetEvent>,
}

/// What a thread has done that tripline may not have dealt with yet.
#[derive(Default)]
pub struct SinceRelease {
    pub has_moved_pointer: bool,
    /// The index of its last store.
    pub store: Option<usize>,
    /// The memory of the child that it has forked.
    pub child: Option<Rc<Space>>,
}

/// What ends once an exiting thread is released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Thread,
    Process,
}

impl Thread {
    /// The thread that was made `nth`.
    pub fn new(nth: u64, pid: Pid, space: Rc<Space>, traced: bool) -> Self {
        let mut thread = Self { pid, traced, space, ..Self::default() };
        thread.set_register(arch::STACK_POINTER, STACKS + nth * PAGE);
        thread
    }

    pub fn set_register(&mut self, number: u8, value: u64) {
        self.registers.general[usize::from(number)] = value;
    }

    pub fn is_alive(&self) -> bool {
        self.state != State::Dead
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.state, State::Stopping | State::Held)
    }

    /// Whether the thread is at its first stop, and that has not been handed out.
    pub fn is_new(&self) -> bool {
        matches!(self.news.front(), Some(TargetEvent::Stopped { reason: StopReason::Started, .. }))
    }

    /// The syscall that the thread is inside, or at whose entry it has stopped.
    pub fn syscall(&self) -> Option<Syscall> {
        if let Some(Work::Syscall { kind, .. }) = self.work { Some(kind.syscall()) } else { None }
    }

    pub fn is_changing_pages(&self) -> bool {
        matches!(
            self.work,
            Some(Work::Syscall { kind: SyscallKind::Discard(_) | SyscallKind::MapOver(_), .. })
        )
    }

    /// Whether the thread waits in the kernel at the time `now`, for a page or for a syscall's data.
    pub fn is_asleep(&self, now: u64) -> bool {
        let awaits_data = matches!(self.work, Some(Work::Syscall { wakes_at, .. }) if wakes_at > now);
        self.state == State::Running && (self.fault.is_some() || awaits_data)
    }
}
