//! Stops a thread right after a store, without single-stepping it.
//!
//! A *fence* is a breakpoint after the store that sends its thread SIGSTOP, and so ends the moment for which a
//! page is open. A single step would raise SIGTRAP, which kills the thread if tripline dies meanwhile.

use crate::arch;
use crate::arming::event::breakpoint_attributes;
use crate::model::{Access, Addr, AddrRange, Modes, Tid};
use crate::sys::perf::PerfEvent;
use crate::target::procfs::{self, Asleep, SyscallFile};
use rustc_hash::FxHashMap;

/// Where a trap comes before the access, the kernel steps a thread over its breakpoint, and a stop undoes
/// that. There, threads are stepped over their stores instead.
pub const HAS_FENCES: bool = !arch::TRAPS_BEFORE_ACCESS;

#[derive(Default)]
struct Thread {
    file: Option<SyscallFile>,
    breakpoint: Option<PerfEvent>,
    /// What its breakpoint is enabled on.
    aim: Option<(Addr, Access)>,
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

    /// Makes the thread known to [`named`](Self::named).
    pub fn introduce(&mut self, tid: Tid) {
        self.thread(tid);
    }

    /// The thread that a fault names, among those that have been introduced.
    pub fn named(&self, inner_id: i32) -> Option<Tid> {
        self.by_inner_id.get(&inner_id).copied()
    }

    /// `None` if it is running.
    pub fn look_at(&mut self, tid: Tid) -> Option<Asleep> {
        let thread = self.thread(tid);
        thread.file = thread.file.take().or_else(|| SyscallFile::open(tid).ok());
        thread.file.as_ref()?.read()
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

    /// Disables the fence of a thread that has stopped.
    pub fn lower(&mut self, tid: Tid) {
        if let Some(thread) = self.threads.get_mut(&tid)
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
