//! The state of a replay at one moment: the position in the recording, and the threads and address spaces there.
//!
//! A thread's general registers are always here. Its other registers are here too, except while they are *loaded* in
//! its space's host. A [`World`] can be forked, which is all that a checkpoint needs beside the shared files.

use super::checks::Checks;
use super::host::{Host, host_failure};
use super::maps::RecordedMappings;
use crate::arch::{self, GeneralSet, replay::EXTRA_SETS};
use crate::model::{Access, Addr, AddrRange, Comm, Pid, Result, Tid};
use crate::replay::format::{EntryCursor, LoadedProgram, ThreadState};
use crate::replay::state;
use crate::sys::debug_registers::DebugRegister;
use crate::sys::ptrace::{self, FLOAT_REGISTERS, GENERAL_REGISTERS, RegisterSet};
use crate::target::{Syscall, procfs};
use std::collections::BTreeMap;
use std::rc::Rc;

/// Names an address space by the number of the entry that made it, which is the same in every replay.
pub type SpaceKey = u64;

#[derive(Clone)]
pub struct ReplayedThread {
    pub pid: Pid,
    pub space: SpaceKey,
    pub general: GeneralSet,
    extra: Vec<Vec<u64>>,
    pub comm: Comm,
    /// The syscall that the thread is in.
    pub syscall: Option<Syscall>,
    /// The number and the first argument of a syscall that the kernel makes again, unless a handler runs first.
    pub restart: Option<(i64, u64)>,
    /// Whether the thread dies of the latest signal that it has taken.
    pub is_doomed: bool,
    pub debug_registers: Vec<DebugRegister>,
    /// The debug registers that have fired, and the bytes under them that the kernel has accessed, until the caller
    /// takes them.
    pub fired: Vec<DebugRegister>,
    pub by_kernel: Vec<(AddrRange, Access)>,
    /// Under checks: the address of the instruction whose breakpoints the thread has had, until that has run.
    pub announced: Option<Addr>,
    /// Under checks: how many more instructions must be stepped.
    pub steps_left: u8,
}

impl ReplayedThread {
    pub fn new(pid: Pid, space: SpaceKey, comm: Comm) -> Self {
        let (extra, debug_registers, fired, by_kernel) = Default::default();
        let general = [0; arch::GENERAL_WORDS];
        Self {
            pid,
            space,
            general,
            extra,
            comm,
            syscall: None,
            restart: None,
            is_doomed: false,
            debug_registers,
            fired,
            by_kernel,
            announced: None,
            steps_left: 0,
        }
    }
}

pub struct ReplayedSpace {
    pub host: Host,
    pub program: Rc<LoadedProgram>,
    pub maps: Rc<RecordedMappings>,
    pub checks: Checks,
    /// The spaces that this one was forked from, the nearest last.
    pub ancestors: Vec<SpaceKey>,
    /// The thread whose further registers are in the host.
    loaded: Option<Tid>,
}

impl ReplayedSpace {
    pub fn new(host: Host, program: Rc<LoadedProgram>, checks: Checks) -> Self {
        Self { host, program, maps: Rc::default(), checks, ancestors: Vec::new(), loaded: None }
    }

    fn copy(&mut self, checks_in: fn(&Checks, &mut Host) -> Result<Checks>) -> Result<Self> {
        let (program, maps, ancestors) = (self.program.clone(), self.maps.clone(), self.ancestors.clone());
        let mut host = self.host.fork()?;
        Ok(Self {
            checks: checks_in(&self.checks, &mut host)?,
            host,
            program,
            maps,
            ancestors,
            loaded: self.loaded,
        })
    }

    /// The stack of a thread with these registers, up to its first frame. It is empty if nothing is mapped there.
    pub fn stack_of(&self, general: &GeneralSet) -> AddrRange {
        let Some(mapping) = self.maps.at(state::stack_pointer(general)) else { return AddrRange::default() };
        let first_frame = self.program.stack_start.saturating_add(procfs::FIRST_FRAME);
        let end = if mapping.is_named("[stack]") {
            mapping.range.end().min(first_frame)
        } else {
            mapping.range.end()
        };
        AddrRange::between(mapping.range.addr, end)
    }

    /// The space of a child that the space `own` forks.
    pub fn child(&mut self, own: SpaceKey) -> Result<Self> {
        let mut child = Self { loaded: None, ..self.copy(Checks::of_child)? };
        child.ancestors.push(own);
        Ok(child)
    }
}

pub struct World {
    pub cursor: EntryCursor,
    pub threads: BTreeMap<Tid, ReplayedThread>,
    pub spaces: BTreeMap<SpaceKey, ReplayedSpace>,
    /// The recorded time of the latest entry.
    pub time_us: u64,
    /// A thread whose end has been announced, and that goes before the next entry.
    pub ending: Option<Tid>,
    /// Whether the thread of the next entry has run any of the way to that.
    pub is_between_entries: bool,
    /// The command's process, once its first entry has been read.
    pub command: Option<Pid>,
}

impl World {
    pub fn new(cursor: EntryCursor) -> Self {
        let (threads, spaces) = Default::default();
        Self { cursor, threads, spaces, time_us: 0, ending: None, is_between_entries: false, command: None }
    }

    /// A copy with hosts of its own, and without debug registers.
    pub fn fork(&mut self) -> Result<Self> {
        let spaces = self
            .spaces
            .iter_mut()
            .map(|(&key, space)| Ok((key, space.copy(Checks::of_checkpoint)?)))
            .collect::<Result<_>>()?;
        let mut threads = self.threads.clone();
        for thread in threads.values_mut() {
            (thread.debug_registers, thread.fired, thread.by_kernel) = Default::default();
        }
        Ok(Self { cursor: self.cursor.clone(), threads, spaces, ..*self })
    }

    pub fn space_of(&self, tid: Tid) -> Option<&ReplayedSpace> {
        self.spaces.get(&self.threads.get(&tid)?.space)
    }

    /// The thread's space, after those that it was forked from.
    pub fn lineage_of(&self, tid: Tid) -> Option<Vec<SpaceKey>> {
        Some(self.space_of(tid)?.ancestors.iter().copied().chain([self.threads.get(&tid)?.space]).collect())
    }

    /// A thread together with its space.
    pub fn get(&mut self, tid: Tid) -> Option<(&mut ReplayedThread, &mut ReplayedSpace)> {
        let thread = self.threads.get_mut(&tid)?;
        let space = self.spaces.get_mut(&thread.space)?;
        Some((thread, space))
    }

    pub fn threads_of(&self, is_meant: impl Fn(&ReplayedThread) -> bool) -> Vec<Tid> {
        self.threads.iter().filter(|(_, thread)| is_meant(thread)).map(|(&tid, _)| tid).collect()
    }

    /// Takes a thread out, and with its last thread a space.
    pub fn remove(&mut self, tid: Tid) -> Option<ReplayedThread> {
        let thread = self.threads.remove(&tid)?;
        if self.threads.values().any(|other| other.space == thread.space) {
            self.spaces.get_mut(&thread.space)?.loaded.take_if(|loaded| *loaded == tid);
        } else {
            self.spaces.remove(&thread.space);
        }
        Some(thread)
    }

    /// Replaces all of a thread's registers.
    pub fn set_state(&mut self, tid: Tid, state: ThreadState) {
        if let Some((thread, space)) = self.get(tid) {
            (thread.general, thread.extra, thread.restart) = (state.general.0, state.extra, None);
            (thread.announced, thread.steps_left) = (None, 0);
            arch::detour::leave_syscall(&mut thread.general);
            space.loaded.take_if(|loaded| *loaded == tid);
        }
    }

    /// Puts a thread's further registers into its host, and keeps those of the thread that was there.
    pub fn load(&mut self, tid: Tid) -> Result<()> {
        let Some((_, space)) = self.get(tid).filter(|(_, space)| space.loaded != Some(tid)) else {
            return Ok(());
        };
        let (host, previous) = (space.host.tid, space.loaded.replace(tid));
        let present = state::extra(host).map_err(host_failure)?;
        let extra =
            self.threads.get_mut(&tid).map(|thread| std::mem::take(&mut thread.extra)).unwrap_or_default();
        for ((&set, mut words), own) in EXTRA_SETS.iter().zip(extra).zip(&present) {
            // The kernel takes a set only in the length that it has on this processor.
            words.resize(own.len(), 0);
            ptrace::write_registers(host.0, set, &words).map_err(host_failure)?;
        }
        if let Some(previous) = previous.and_then(|previous| self.threads.get_mut(&previous)) {
            previous.extra = present;
        }
        Ok(())
    }

    /// One of a thread's register sets, as ptrace would give it.
    pub fn register_set(&self, tid: Tid, set: RegisterSet) -> Option<Vec<u64>> {
        let (thread, space) = (self.threads.get(&tid)?, self.space_of(tid)?);
        match EXTRA_SETS.iter().position(|&extra| extra == set) {
            _ if set == GENERAL_REGISTERS => Some(thread.general.into()),
            Some(index) if space.loaded != Some(tid) => thread.extra.get(index).cloned(),
            // The floating-point set is the start of the larger one.
            None if space.loaded != Some(tid) && set == FLOAT_REGISTERS => {
                thread.extra.first()?.get(..arch::FLOAT_WORDS).map(Vec::from)
            }
            _ => state::register_set(space.host.tid, set).ok(),
        }
    }
}
