//! Keeps track of the target's processes, threads, CPUs and address spaces.
//!
//! [`Tasks`] owns the [`Inferior`] and the [`Roster`]. [`Tasks::apply`] updates the roster from each event,
//! and returns the [`Transition`]s that the event means for the watches. Acting on those, and releasing
//! stopped threads, is left to the caller.
//!
//! `&Tasks` is the view of the target that cannot change it. It has the queries of the roster, and reads
//! registers and memory.

mod events;
mod roster;
mod transition;

pub use roster::ThreadInfo;
pub use transition::{Fork, Transition};

use super::{AddressSpace, Inferior, LibraryChange, Mapping, Memory, SyscallReason, ThreadControl};
use crate::model::{Addr, Comm, Context, Pid, Result, SpaceId, Tid};
use roster::Roster;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

pub struct Tasks {
    inferior: Box<dyn Inferior>,
    roster: Roster,
    /// Whether threads are untraced, and new ones inherit their parent's breakpoints from the kernel.
    inherits: bool,
    /// A cache of the threads' names.
    comms: RefCell<FxHashMap<Tid, Comm>>,
}

impl std::ops::Deref for Tasks {
    type Target = Roster;

    fn deref(&self) -> &Roster {
        &self.roster
    }
}

impl Tasks {
    pub fn new(inferior: Box<dyn Inferior>, inherits: bool) -> Self {
        Self { inferior, roster: Roster::default(), inherits, comms: RefCell::default() }
    }

    pub fn inferior_ref(&self) -> &dyn Inferior {
        &*self.inferior
    }

    pub fn threads_ref(&self) -> &dyn ThreadControl {
        self.inferior.threads_ref()
    }

    pub fn inferior(&mut self) -> &mut dyn Inferior {
        &mut *self.inferior
    }

    pub fn threads(&mut self) -> &mut dyn ThreadControl {
        self.inferior.threads()
    }

    /// The time in nanoseconds, on the clock that stamps traps and events.
    pub fn now(&self) -> u64 {
        self.inferior.now()
    }

    /// Takes in a process that was launched or attached to, and returns its new space. With `at_exec`, its
    /// libraries may not be loaded yet.
    pub fn adopt(&mut self, pid: Pid, tids: &[Tid], at_exec: bool) -> Result<SpaceId> {
        let tid = tids.first().copied().unwrap_or(pid.leader());
        let contents = self.inferior.open_space(tid, at_exec)?;
        self.inferior.note_program(pid, &contents);
        let (space, mappings) =
            (self.roster.add_space(contents), self.inferior.mappings(tid).unwrap_or_default());
        self.roster.first.get_or_insert(pid);
        self.roster.add_process(pid, space, true);
        for &tid in tids {
            let stack_top = if self.inherits { Addr::NULL } else { self.threads().stack_top(tid, &mappings) };
            self.roster.add_context(space, tid, ThreadInfo { pid, stack_top });
            if self.inherits {
                // An untraced thread's trap carries no name, and the thread may be gone when the trap is
                // read.
                self.comm(pid, tid);
            }
        }
        Ok(space)
    }

    /// Takes in the kernel, with these CPUs as its contexts.
    pub fn adopt_kernel(&mut self, contents: AddressSpace, cpus: &[u32]) -> SpaceId {
        let space = self.roster.add_space(contents);
        self.roster.kernel = Some(space);
        self.roster.cpus_seen.extend(cpus);
        self.roster.space_mut(space).contexts.extend(cpus.iter().copied().map(Context::Cpu));
        space
    }

    /// The space's threads that have no breakpoints of their own, including those that no event has reported
    /// yet.
    pub fn living_non_contexts(&self, id: SpaceId) -> Vec<Tid> {
        let space = &self.roster.spaces[&id];
        let not_in_exec = space.processes.iter().filter(|pid| !self.roster.processes[pid].in_exec);
        let living = not_in_exec.flat_map(|&pid| self.inferior.living_threads(pid));
        living.filter(|&tid| !space.contexts.contains(&Context::Thread(tid))).collect()
    }

    /// Records that an untraced thread gets breakpoints of its own. Without tracing, a space has only one
    /// process.
    pub fn make_context(&mut self, space: SpaceId, tid: Tid) {
        if let Some(&pid) = self.roster.spaces[&space].processes.first() {
            self.roster.add_context(space, tid, ThreadInfo { pid, stack_top: Addr::NULL });
        }
    }

    /// Makes every thread a context. The caller must have traced and held them all.
    pub fn stop_inheriting(&mut self) {
        self.inherits = false;
        self.inferior.rely_on_tracing();
        for threads in self.threads().traced().chunk_by(|a, b| a.0 == b.0) {
            let (pid, first) = threads[0];
            let Some(space) = self.find_space_of(pid) else { continue };
            self.inferior.note_program(pid, &self.roster.spaces[&space].contents);
            let mappings = self.inferior.mappings(first).unwrap_or_default();
            for &(_, tid) in threads {
                let info = ThreadInfo { pid, stack_top: self.threads().stack_top(tid, &mappings) };
                self.roster.add_context(space, tid, info);
                self.roster.threads.entry(tid).and_modify(|thread| thread.info = info);
            }
        }
    }

    /// Whether the processes of a space are all dead, though no event has told of that yet.
    pub fn has_died(&self, space: SpaceId) -> bool {
        let processes = &self.roster.spaces[&space].processes;
        !processes.is_empty() && processes.iter().all(|&pid| self.inferior.living_threads(pid).is_empty())
    }

    /// The means to have a space check its own accesses, if the target can.
    pub fn checks_of(&self, space: SpaceId) -> Option<Rc<super::CheckChannel>> {
        self.inferior.checks(self.oldest_thread(space)?)
    }

    /// Whether a process can appear that descends from none of those that are known.
    pub fn awaits_processes(&self) -> bool {
        self.inferior.awaits_processes()
    }

    /// A space's memory together with the means to hold its threads.
    pub fn memory_and_threads(&mut self, id: SpaceId) -> (&Memory, &mut dyn ThreadControl) {
        (self.roster.spaces[&id].contents.memory(), self.inferior.threads())
    }

    /// Records that the file mapping `original` has been replaced with a copy that holds the same bytes.
    pub fn note_copy(&mut self, space: SpaceId, original: Mapping) {
        self.roster.space_mut(space).contents.copies.push(original);
    }

    /// The space of a process that has made a trap. If no event has reported the process, it is added as one
    /// that is not followed.
    pub fn space_of(&mut self, pid: Pid) -> SpaceId {
        self.find_space_of(pid).unwrap_or_else(|| {
            let space = self.add_blank_process(pid, false);
            self.refresh_mappings(space);
            space
        })
    }

    /// Adds a process with a new space whose memory cannot be read.
    fn add_blank_process(&mut self, pid: Pid, followed: bool) -> SpaceId {
        let space = self.roster.add_space(self.inferior.blank_space(pid.leader()));
        self.roster.add_process(pid, space, followed);
        space
    }

    /// A thread's name. For a thread that has gone, this is its last known name, or else that of its leader.
    pub fn comm(&self, pid: Pid, tid: Tid) -> Option<Comm> {
        let comm = self
            .known_comm(tid)
            .or_else(|| self.inferior.comm(tid))
            .or_else(|| self.known_comm(pid.leader()))?;
        self.comms.borrow_mut().insert(tid, comm);
        Some(comm)
    }

    fn known_comm(&self, tid: Tid) -> Option<Comm> {
        self.comms.borrow().get(&tid).copied()
    }

    /// A thread's thread pointer, or a CPU's per-CPU offset. The thread is held for this. If it has no thread
    /// pointer yet, it stops at its syscalls, and its next stop gives [`Transition::ThreadPointerSet`].
    pub fn base_of(&mut self, context: Context) -> Option<u64> {
        let tid = match context {
            Context::Cpu(cpu) => return self.inferior.kernel()?.cpu_offset(cpu),
            Context::Thread(tid) => tid,
        };
        let threads = self.inferior.threads();
        threads.hold(tid);
        let pointer = threads.thread_pointer(tid);
        threads.set_syscall_stops(SyscallReason::ThreadPointer(tid), pointer.is_none());
        self.roster.threads.get_mut(&tid)?.awaits_thread_pointer = pointer.is_none();
        pointer
    }

    /// Reads what the dynamic loader has changed. This is for a thread that is held at the loader's hook.
    pub fn follow_loader(&mut self, space: SpaceId) -> LibraryChange {
        self.roster.space_mut(space).contents.follow_loader()
    }

    /// Checks whether the dynamic loader has finished, where no breakpoint on its hook would have told.
    pub fn catch_up_on_loader(&mut self, space: SpaceId) {
        if !self.space(space).loader().ready {
            self.refresh_mappings(space);
            self.follow_loader(space);
        }
    }

    /// Says that calls of the loader's hook may have been missed.
    pub fn lose_track_of_loader(&mut self, space: SpaceId) {
        self.roster.space_mut(space).contents.lose_track_of_loader();
    }

    /// Reads the space's mappings afresh.
    pub fn refresh_mappings(&mut self, id: SpaceId) {
        let (space, start) = (&self.roster.spaces[&id], self.now());
        let newest = space.contexts.iter().rev().filter_map(|context| context.tid());
        let mut candidates = newest.chain(space.processes.iter().map(|pid| pid.leader()));
        let Some((tid, all)) = candidates.find_map(|tid| Some((tid, self.inferior.mappings(tid)?))) else {
            return;
        };
        self.roster.space_mut(id).contents.replace_mappings(tid, &all);
        // A long list is read for at most a twentieth of the time. Its length decides that, and not how long
        // the reading took, because on a busy machine a short list can take long too.
        const FEW_MAPPINGS: usize = 400;
        let pause = (self.now() - start) * 20;
        self.roster.space_mut(id).next_refresh = if all.len() > FEW_MAPPINGS { start + pause } else { 0 };
    }

    /// Reads the mappings again if no events report them. With thousands of mappings, most calls do nothing.
    pub fn catch_up_on_mappings(&mut self, id: SpaceId) {
        if !self.inferior.reports_mappings() && self.roster.spaces[&id].next_refresh <= self.now() {
            self.refresh_mappings(id);
        }
    }

    /// Forgets the spaces that have ended, and returns their IDs.
    pub fn sweep(&mut self) -> Vec<SpaceId> {
        for id in &self.roster.ended_spaces {
            self.roster.spaces.remove(id);
        }
        std::mem::take(&mut self.roster.ended_spaces)
    }
}
