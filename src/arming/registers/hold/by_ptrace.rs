//! Holds a thread with debug registers that ptrace sets, as a debugger does.
//!
//! The registers can be written only while the thread is stopped, so insertions and removals are gathered, and take
//! effect at `commit`. A trap raises SIGTRAP, which kills the target if tripline has died.

use super::{Fired, complete, lose, read_capture};
use crate::arch;
use crate::arming::registers::backend::{Collected, Counts, Events, HeldThread, Insertion, SlotBackend};
use crate::arming::registers::event::breakpoint_type;
use crate::arming::registers::refusal::Refusal;
use crate::model::{Access, BreakpointId, Context, Error, Pid, Tid, Trap};
use crate::plan::Breakpoint;
use crate::sys::debug_registers::{self, DebugRegister};
use crate::sys::ptrace::SignalInfo;
use crate::target::{StopReason, ThreadControl, procfs};
use nix::errno::Errno;
use rustc_hash::FxHashMap;
use std::rc::Rc;

type Breakpoints = Vec<(BreakpointId, Rc<Breakpoint>)>;

fn settings(breakpoints: &Breakpoints) -> Vec<DebugRegister> {
    let setting = |breakpoint: &Breakpoint| DebugRegister {
        addr: breakpoint.slot.addr.get(),
        len: breakpoint.slot.len,
        kind: breakpoint_type(breakpoint.access),
    };
    breakpoints.iter().map(|(_, breakpoint)| setting(breakpoint)).collect()
}

#[derive(Default)]
struct ThreadRegisters {
    pid: Pid,
    wanted: Breakpoints,
    /// What the debug registers hold, in their order.
    committed: Breakpoints,
    /// The traps that had fired when the registers were changed, and that the thread has yet to stop for.
    late: Vec<Fired>,
    /// Whether the thread is a real one, which the kernel can be asked about.
    is_live: bool,
}

impl ThreadRegisters {
    /// The traps of the thread's own code.
    fn take_fired(&self, tid: Tid, info: SignalInfo, threads: &mut dyn ThreadControl) -> Vec<Fired> {
        let mask = threads.take_fired(tid, &settings(&self.committed), info);
        self.in_mask(mask).map(|(id, breakpoint)| Fired::new(*id, breakpoint, Trap::default())).collect()
    }

    /// A trap for each breakpoint whose bytes the kernel has accessed for the thread.
    fn take_kernel_accesses(&self, tid: Tid, threads: &mut dyn ThreadControl) -> Vec<Fired> {
        let accesses = threads.take_kernel_accesses(tid);
        let trap_of = |(id, breakpoint): &(BreakpointId, Rc<Breakpoint>)| {
            let is_seen = |access: Access| {
                if access.writes() { breakpoint.access.writes() } else { breakpoint.access.reads() }
            };
            // A syscall reads its inputs first, so the last access is the write if there is one.
            let &(_, access) = accesses
                .iter()
                .rfind(|&&(bytes, access)| bytes.overlaps(breakpoint.slot) && is_seen(access))?;
            Some(Fired::new(
                *id,
                breakpoint,
                Trap { in_kernel: true, replayed_access: Some(access), ..Trap::default() },
            ))
        };
        self.committed.iter().filter(|(_, breakpoint)| breakpoint.modes.kernel).filter_map(trap_of).collect()
    }

    /// The breakpoints in the debug registers whose bits are set in `mask`.
    fn in_mask(&self, mask: u32) -> impl Iterator<Item = &(BreakpointId, Rc<Breakpoint>)> {
        self.committed.iter().enumerate().filter(move |(index, _)| mask >> index & 1 == 1).map(|(_, set)| set)
    }

    /// Runs the trapped instruction with the debug registers off, on a processor that traps before the access.
    fn step_over(&mut self, fired: &mut Vec<Fired>, stop: &mut HeldThread) -> nix::Result<()> {
        let vectors = stop.threads.vectors(stop.tid).map(Box::new);
        let meanwhile = stop_after_uprobe(stop);
        stop.threads.set_debug_registers(stop.tid, meanwhile.as_slice())?;
        // If a signal came first, the instruction has not run and will trap again.
        if !stop.threads.step(stop.tid) {
            fired.clear();
        }
        for Fired { breakpoint, trap } in fired {
            trap.stepped = read_capture(breakpoint, stop.memory);
            trap.vectors = vectors.clone();
        }
        stop.threads
            .set_debug_registers(stop.tid, &settings(&self.committed))
            .inspect_err(|_| self.committed.clear())
    }
}

/// A breakpoint on the next instruction, if the thread is at a uprobe. The kernel steps a probed instruction itself,
/// and then cancels the tracer's step, so the thread would run on unwatched. The uprobe need not be tripline's, and
/// a forked child has a copy of its parent's.
fn stop_after_uprobe(stop: &HeldThread) -> Option<DebugRegister> {
    let (pc, mut code) = (stop.threads.registers(stop.tid)?.pc_addr(), [0; arch::UPROBE_BREAKPOINT.len()]);
    if !stop.memory.read(pc, &mut code) || code != arch::UPROBE_BREAKPOINT {
        return None;
    }
    let len = code.len() as u64;
    Some(DebugRegister { addr: pc.get() + len, len, kind: breakpoint_type(Access::Execute) })
}

#[derive(Default)]
pub struct ByPtrace {
    threads: FxHashMap<Tid, ThreadRegisters>,
}

impl SlotBackend for ByPtrace {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let thread = self.threads.entry(insertion.context.tid().ok_or(Errno::EOPNOTSUPP)?).or_default();
        thread.pid = insertion.thread.pid;
        thread.wanted.push((insertion.id, insertion.breakpoint.clone()));
        Ok(Events::new())
    }

    fn remove(&mut self, context: Context, id: BreakpointId, _: u64, _: &mut Counts) {
        if let Some(thread) = context.tid().and_then(|tid| self.threads.get_mut(&tid)) {
            thread.wanted.retain(|(other, _)| *other != id);
        }
    }

    fn commit(&mut self, context: Context, threads: &mut dyn ThreadControl) -> Result<(), Refusal> {
        let Some(tid) = context.tid() else { return Ok(()) };
        let changed = self.threads.get_mut(&tid).filter(|thread| thread.wanted != thread.committed);
        let Some(thread) = changed else { return Ok(()) };
        if !threads.hold(tid) && threads.traced().iter().any(|&(_, traced)| traced == tid) {
            let message = format!("thread {tid} does not stop, so its debug registers cannot be set");
            return Err(Error::new(message).with_hint("it sleeps in vfork, or waits for a device").into());
        }
        // The status register tells by position, which is about to mean something else. An access that
        // has yet to be made will simply trap again.
        if !arch::TRAPS_BEFORE_ACCESS && !thread.committed.is_empty() {
            let fired = thread.take_fired(tid, SignalInfo::default(), threads);
            thread.late.extend(fired);
        }
        let by_kernel = thread.take_kernel_accesses(tid, threads);
        thread.late.extend(by_kernel);
        thread.is_live = threads.is_live();
        thread.committed.clear();
        threads.set_debug_registers(tid, &settings(&thread.wanted))?;
        thread.committed = thread.wanted.clone();
        Ok(())
    }

    fn forget(&mut self, context: Context, counts: &mut Counts) {
        if let Some(thread) = context.tid().and_then(|tid| self.threads.remove(&tid)) {
            lose(thread.late, counts);
        }
    }

    fn collect(&mut self, mut stop: HeldThread, counts: &mut Counts) -> Collected {
        let Some(thread) = self.threads.get_mut(&stop.tid) else { return Collected::default() };
        let mut fired = std::mem::take(&mut thread.late);
        match stop.reason {
            StopReason::DebugTrap(info) => fired.extend(thread.take_fired(stop.tid, info, stop.threads)),
            // The thread may have been killed between the access and its SIGTRAP. A step that makes an access raises
            // only one SIGTRAP for both.
            StopReason::Exiting { .. } | StopReason::Stepped
                if !arch::TRAPS_BEFORE_ACCESS && !thread.committed.is_empty() =>
            {
                fired.extend(thread.take_fired(stop.tid, SignalInfo::default(), stop.threads));
            }
            _ => {}
        }
        complete(&mut fired, thread.pid, &stop, counts);
        let mut failure = None;
        if arch::TRAPS_BEFORE_ACCESS && !fired.is_empty() {
            failure = restore_failure(stop.tid, thread.step_over(&mut fired, &mut stop));
        }
        // The registers fire for the thread's own code even where only the kernel's accesses are wanted.
        fired.retain(|each| each.breakpoint.modes.user || each.trap.in_kernel);
        let mut by_kernel = thread.take_kernel_accesses(stop.tid, stop.threads);
        complete(&mut by_kernel, thread.pid, &stop, counts);
        Collected { traps: fired.into_iter().chain(by_kernel).map(|each| each.trap).collect(), failure }
    }

    fn in_flight(&self, context: Context) -> Vec<BreakpointId> {
        let Some(tid) = context.tid() else { return Vec::new() };
        let Some(thread) = self.threads.get(&tid) else { return Vec::new() };
        let mask = if thread.committed.is_empty() || !thread.is_live { 0 } else { unreported(tid) };
        let late = thread.late.iter().map(|fired| fired.trap.breakpoint);
        thread.in_mask(mask).map(|(id, _)| *id).chain(late).collect()
    }
}

/// A bit for each debug register that may have fired, and that has not been collected. A thread that has yet
/// to stop for its trap has a SIGTRAP pending, which does not tell the register.
fn unreported(tid: Tid) -> u32 {
    if let Some(mask) = debug_registers::unreported(tid.0) {
        return mask;
    }
    let pending = procfs::status(tid, "SigPnd").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    if pending.is_some_and(|pending| pending >> (libc::SIGTRAP - 1) & 1 == 1) {
        return u32::MAX;
    }
    // The thread may have taken the signal and stopped meanwhile.
    debug_registers::unreported(tid.0).unwrap_or(0)
}

/// The error for a failure to set the registers again after a step. A thread that was killed meanwhile needs none.
fn restore_failure(tid: Tid, result: nix::Result<()>) -> Option<Error> {
    let errno = result.err().filter(|&errno| errno != Errno::ESRCH)?;
    let error =
        Error::new(format!("the debug registers of thread {tid} could not be set again: {}", errno.desc()));
    Some(error.with_hint("another debugger or perf may have taken them"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_to_restore_is_reported_unless_the_thread_has_gone() {
        let message = |result| restore_failure(Tid(7), result).map(|error| error.message().to_owned());
        assert_eq!((message(Ok(())), message(Err(Errno::ESRCH))), (None, None));
        assert!(message(Err(Errno::ENOSPC)).unwrap().contains("thread 7"));
    }
}
