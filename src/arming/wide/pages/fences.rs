//! Keeps a thread from running the program's code past a point, without interrupting it.
//!
//! A *fence* is a breakpoint that sends its thread SIGSTOP. After a store it ends the moment for which a
//! page is open. After the system call that a thread sleeps in, it holds the thread and leaves the call whole.

use crate::arch;
use crate::arming::event::breakpoint_attributes;
use crate::model::{Access, Addr, AddrRange, Modes, Tid};
use crate::sys::perf::PerfEvent;
use crate::target::procfs::{self, Asleep, SyscallFile};
use rustc_hash::FxHashMap;

/// Where a trap comes before the access, the kernel steps a thread over its breakpoint, and a stop undoes
/// that. There, threads stop at every system call instead, and are stepped over their stores.
pub const HAS_FENCES: bool = !arch::TRAPS_BEFORE_ACCESS;

#[derive(Default)]
struct Thread {
    file: Option<SyscallFile>,
    breakpoint: Option<PerfEvent>,
    /// What its breakpoint is enabled on.
    aim: Option<(Addr, Access)>,
    /// The call after which it is sure to stop.
    fenced_in: Option<Asleep>,
}

#[derive(Default)]
pub struct Fences {
    threads: FxHashMap<Tid, Thread>,
    /// By the number that each has in its own pid namespace.
    by_inner_id: FxHashMap<i32, Tid>,
}

impl Fences {
    fn thread(&mut self, tid: Tid) -> &mut Thread {
        self.threads.entry(tid).or_insert_with(|| {
            self.by_inner_id.insert(procfs::innermost_id(tid).unwrap_or(tid.0), tid);
            Thread::default()
        })
    }

    /// The thread that a fault names, among those that have been [looked at](Self::look_at).
    pub fn named(&self, inner_id: i32) -> Option<Tid> {
        self.by_inner_id.get(&inner_id).copied()
    }

    /// `None` if it is running.
    pub fn look_at(&mut self, tid: Tid) -> Option<Asleep> {
        let thread = self.thread(tid);
        thread.file = thread.file.take().or_else(|| SyscallFile::open(tid).ok());
        thread.file.as_ref()?.read()
    }

    pub fn fenced_in(&self, tid: Tid) -> Option<Asleep> {
        self.threads.get(&tid)?.fenced_in
    }

    /// Has the thread stop when it executes, or has written, `addr`.
    pub fn aim(&mut self, tid: Tid, addr: Addr, access: Access) -> nix::Result<()> {
        let thread = self.thread(tid);
        if thread.aim == Some((addr, access)) {
            return Ok(());
        }
        thread.aim = None;
        let mut attributes = breakpoint_attributes(AddrRange { addr, len: 1 }, access, Modes::USER);
        let breakpoint = match thread.breakpoint.take() {
            Some(breakpoint) => breakpoint,
            None => PerfEvent::open(&attributes, tid.0, -1)
                .and_then(|it| it.stop_on_overflow(tid.0).map(|()| it))?,
        };
        attributes.set_disabled(0);
        breakpoint.modify(&attributes)?;
        (thread.breakpoint, thread.aim) = (Some(breakpoint), Some((addr, access)));
        Ok(())
    }

    /// Tells whether the thread will stop when the call that it sleeps in returns.
    pub fn raise_after_call(&mut self, tid: Tid, asleep: Asleep) -> bool {
        // These two return somewhere else.
        let returns =
            asleep.call.is_some_and(|(it, _)| ![libc::SYS_rt_sigreturn, libc::SYS_execve].contains(&it));
        let is_raised = !HAS_FENCES
            || returns
                && self.aim(tid, asleep.pc, Access::Execute).is_ok()
                && self.look_at(tid) == Some(asleep);
        self.thread(tid).fenced_in = is_raised.then_some(asleep);
        is_raised
    }

    /// The thread may not be in the call that it seemed to sleep in.
    pub fn doubt(&mut self, tid: Tid) {
        self.threads.entry(tid).and_modify(|thread| thread.fenced_in = None);
    }

    /// For a thread that has stopped. Its breakpoint waits at `rest` until it is next needed.
    pub fn lower(&mut self, tid: Tid, rest: Option<Addr>) {
        self.doubt(tid);
        if rest.is_none_or(|addr| self.aim(tid, addr, Access::Execute).is_err())
            && let Some(thread) = self.threads.get_mut(&tid)
            && thread.aim.take().is_some()
        {
            thread.breakpoint.take_if(|breakpoint| breakpoint.disable().is_err());
        }
    }

    /// Gives the slots back.
    pub fn close(&mut self) {
        *self = Self::default();
    }

    pub fn forget(&mut self, tid: Tid) {
        if self.threads.remove(&tid).is_some() {
            self.by_inner_id.retain(|_, known| *known != tid);
        }
    }
}
