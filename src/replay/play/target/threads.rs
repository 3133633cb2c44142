//! Holds, releases and steps the replay's threads, and gives their registers.

use super::Replay;
use crate::arch;
use crate::model::{Access, Addr, AddrRange, Comm, Error, Pid, Registers, Result, Tid, VectorRegisters};
use crate::replay::play::live::LiveRun;
use crate::replay::state;
use crate::sys::debug_registers::DebugRegister;
use crate::sys::ptrace::{RegisterSet, SignalInfo};
use crate::target::{
    Inferior, Launch, Mapping, ProcessExit, StopReason, SyscallEvent, SyscallReason, TargetEvent,
    ThreadControl, procfs,
};
use std::ffi::OsString;
use std::time::Instant;

impl ThreadControl for Replay {
    fn traced(&self) -> Vec<(Pid, Tid)> {
        let mut threads =
            Vec::from_iter(self.replayer.world.threads.iter().map(|(&tid, thread)| (thread.pid, tid)));
        threads.sort_unstable();
        threads
    }

    fn hold(&mut self, tid: Tid) -> bool {
        let exists = self.replayer.world.threads.contains_key(&tid);
        if exists && !self.held.contains_key(&tid) {
            self.stop(tid, StopReason::Held, None);
        }
        exists
    }

    fn interrupt_all(&mut self) {
        self.settle();
        // A thread that was released at its exit stop is as good as gone.
        if self.replayer.world.ending.is_some_and(|tid| !self.held.contains_key(&tid)) {
            self.advance(Instant::now(), false);
        }
        for tid in self.replayer.world.threads_of(|_| true) {
            self.hold(tid);
        }
    }

    fn all_held(&self) -> bool {
        self.queued.is_empty() && self.held.len() == self.replayer.world.threads.len()
    }

    fn release(&mut self, tid: Tid) {
        let is_queued = |event: &_| matches!(*event, TargetEvent::Stopped { tid: other, .. } if other == tid);
        if !self.queued.iter().any(is_queued)
            && self.held.remove(&tid).is_some()
            && self.replayer.world.ending == Some(tid)
        {
            self.advance(Instant::now(), false);
        }
    }

    /// A replay that nobody watches has no reason to go on.
    fn detach(&mut self, tid: Tid) {
        self.replayer.world.remove(tid);
        self.held.remove(&tid);
        self.is_over = true;
    }

    fn abandon(&mut self, _: Option<Pid>) {
        self.end_all(None);
    }

    fn spawn(&mut self, _: &[OsString], _: &Launch) -> Result<Pid> {
        Err(Error::new("a replay starts no command"))
    }

    /// Only SIGKILL means anything to a replay. It ends the whole, and a live run too.
    fn signal(&mut self, _: Pid, signal: i32) {
        if signal == libc::SIGKILL {
            self.live.iter_mut().for_each(LiveRun::kill);
            self.end_all(Some(ProcessExit::Signal(signal)));
        }
    }

    fn swallow_signal(&mut self, _: Tid) {}

    fn step(&mut self, tid: Tid) -> bool {
        let (trigger, was_asked) = (self.trigger, self.stepping.remove(&tid));
        let has_stepped = matches!(self.replayer.next_to_run(), Ok(Some(next)) if next == tid)
            && self.advance(Instant::now(), true);
        if was_asked && has_stepped {
            self.stop(tid, StopReason::Stepped, None);
        }
        self.trigger = trigger;
        has_stepped
    }

    fn step_at_release(&mut self, tid: Tid) {
        self.stepping.insert(tid);
    }

    fn set_syscall_stops(&mut self, reason: SyscallReason, on: bool) {
        self.syscall_requests.set(reason, on);
    }

    fn wants_syscall_stops(&self, reason: SyscallReason) -> bool {
        self.syscall_requests.contains(reason)
    }

    fn syscall_event(&self, tid: Tid) -> Option<SyscallEvent> {
        *self.held.get(&tid)?
    }

    fn exits_alone(&self, tid: Tid) -> bool {
        self.replayer
            .world
            .threads
            .get(&tid)
            .and_then(|thread| thread.syscall)
            .is_some_and(|syscall| syscall.is(libc::SYS_exit))
    }

    fn dies_of(&self, tid: Tid, _: i32) -> bool {
        self.replayer.world.threads.get(&tid).is_some_and(|thread| thread.is_doomed)
    }

    fn name_and_cpu(&self, tid: Tid) -> Option<(Comm, u32)> {
        Some((self.comm(tid)?, self.replayer.source.recording.header.cpu))
    }

    fn registers(&self, tid: Tid) -> Option<Registers> {
        Some(arch::registers_from_kernel(self.replayer.world.threads.get(&tid)?.general))
    }

    fn register_set(&self, tid: Tid, set: RegisterSet) -> Option<Vec<u64>> {
        self.replayer.world.register_set(tid, set)
    }

    fn vectors(&self, tid: Tid) -> Option<VectorRegisters> {
        let fill = |set, words: &mut [u64]| {
            self.register_set(tid, set)
                .map(|own| words.iter_mut().zip(own).for_each(|(word, own)| *word = own))
        };
        arch::read_vectors(|set, words| fill(set, words).is_some())
    }

    fn thread_pointer(&self, tid: Tid) -> Option<u64> {
        let (set, index) = arch::THREAD_POINTER;
        self.register_set(tid, set)?.get(index).copied().filter(|&pointer| pointer != 0)
    }

    fn stack_top(&self, tid: Tid, mappings: &[Mapping]) -> Addr {
        let (Some(thread), Some(space)) =
            (self.replayer.world.threads.get(&tid), self.replayer.world.space_of(tid))
        else {
            return Addr::NULL;
        };
        let sp = state::stack_pointer(&thread.general);
        match mappings.iter().find(|mapping| mapping.range.contains(sp)) {
            Some(mapping) if mapping.is_named("[stack]") => {
                space.program.stack_start.saturating_add(procfs::FIRST_FRAME)
            }
            Some(mapping) => mapping.range.end(),
            None => sp.saturating_add(procfs::FIRST_FRAME),
        }
    }

    fn set_debug_registers(&mut self, tid: Tid, registers: &[DebugRegister]) -> nix::Result<()> {
        let (thread, space) = self.replayer.world.get(tid).ok_or(nix::Error::ESRCH)?;
        // The host takes them now, so that an address which the kernel refuses is refused to the caller.
        let former = std::mem::replace(&mut thread.debug_registers, registers.into());
        if !space.checks.channel.translates || !space.checks.is_needed_by(thread) {
            space.host.set_debug_registers(registers).inspect_err(|_| thread.debug_registers = former)?;
        }
        Ok(())
    }

    fn take_fired(&mut self, tid: Tid, registers: &[DebugRegister], _: SignalInfo) -> u32 {
        let fired = self
            .replayer
            .world
            .get(tid)
            .map(|(thread, _)| std::mem::take(&mut thread.fired))
            .unwrap_or_default();
        registers
            .iter()
            .enumerate()
            .map(|(index, register)| u32::from(fired.contains(register)) << index)
            .sum()
    }

    fn take_kernel_accesses(&mut self, tid: Tid) -> Vec<(AddrRange, Access)> {
        self.replayer
            .world
            .get(tid)
            .map(|(thread, _)| std::mem::take(&mut thread.by_kernel))
            .unwrap_or_default()
    }
}
