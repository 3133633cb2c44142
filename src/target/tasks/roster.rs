//! The list of the target's processes, threads, CPUs and address spaces.
//!
//! A process is in exactly one space, and a space can have several processes, as after `vfork`. The roster is
//! plain bookkeeping: it never asks the operating system, and only [`Tasks`](super::Tasks) can change it. A
//! method that takes a [`SpaceId`] may panic if that space has been swept, except [`Roster::find_space`].

use super::transition::Transition;
use crate::model::{Addr, Context, Pid, SpaceId, Tid};
use crate::target::AddressSpace;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// What a backend needs to know of a thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadInfo {
    pub pid: Pid,
    /// No frame lies above this address.
    pub stack_top: Addr,
}

pub(super) struct ThreadEntry {
    pub info: ThreadInfo,
    /// The thread had no thread pointer when that was last asked for.
    pub awaits_thread_pointer: bool,
    /// The thread has come to its exit stop.
    pub is_exiting: bool,
}

pub(super) struct ProcessEntry {
    pub space: SpaceId,
    pub threads: BTreeSet<Tid>,
    /// Whether the process is watched, so that the session lasts as long as it does. Other processes are
    /// known only to give names to their frames.
    pub followed: bool,
    /// The process has left the program of its space, and its new program has no space yet.
    pub in_exec: bool,
}

pub(super) struct SpaceEntry {
    pub contents: AddressSpace,
    /// The threads or CPUs that have breakpoints of their own. Any other thread has inherited its parent's.
    pub contexts: BTreeSet<Context>,
    pub processes: BTreeSet<Pid>,
    /// The time from which reading a long list of mappings again is worth its cost.
    pub next_refresh: u64,
}

#[derive(Default)]
pub struct Roster {
    pub(super) first: Option<Pid>,
    pub(super) kernel: Option<SpaceId>,
    pub(super) processes: FxHashMap<Pid, ProcessEntry>,
    pub(super) threads: FxHashMap<Tid, ThreadEntry>,
    pub(super) spaces: BTreeMap<SpaceId, SpaceEntry>,
    /// The spaces without a process. They stay in `spaces` until [`Tasks::sweep`](super::Tasks::sweep), so
    /// that what ends with them can still be named.
    pub(super) ended_spaces: Vec<SpaceId>,
    /// How many of the processes are followed.
    followed: usize,
    spaces_made: u32,
    pub(super) threads_seen: u64,
    pub(super) cpus_seen: BTreeSet<u32>,
}

impl Roster {
    /// The process that was launched or attached to.
    pub fn first(&self) -> Option<Pid> {
        self.first
    }

    pub fn kernel_space(&self) -> Option<SpaceId> {
        self.kernel
    }

    /// Whether any watched process is left.
    pub fn has_processes(&self) -> bool {
        self.followed > 0
    }

    pub fn followed_processes(&self) -> Vec<Pid> {
        self.processes.iter().filter(|(_, process)| process.followed).map(|(&pid, _)| pid).collect()
    }

    /// How many threads there have been, or for the kernel how many CPUs.
    pub fn contexts_seen(&self) -> u64 {
        self.threads_seen + self.cpus_seen.len() as u64
    }

    pub fn find_space_of(&self, pid: Pid) -> Option<SpaceId> {
        self.processes.get(&pid).map(|process| process.space)
    }

    pub fn space(&self, id: SpaceId) -> &AddressSpace {
        &self.spaces[&id].contents
    }

    pub fn find_space(&self, id: SpaceId) -> Option<&AddressSpace> {
        self.spaces.get(&id).map(|space| &space.contents)
    }

    /// The threads or CPUs of a space that have breakpoints of their own.
    pub fn contexts(&self, space: SpaceId) -> &BTreeSet<Context> {
        &self.spaces[&space].contexts
    }

    /// The threads in a space, including those that have not run yet.
    pub fn threads_of(&self, space: SpaceId) -> Vec<Tid> {
        self.members(space).collect()
    }

    fn members(&self, space: SpaceId) -> impl Iterator<Item = Tid> {
        let processes = self.spaces.get(&space).into_iter().flat_map(|space| &space.processes);
        processes.flat_map(|pid| &self.processes[pid].threads).copied()
    }

    /// Whether more than one thread runs in the space. That counts the threads that have inherited their
    /// breakpoints.
    pub fn has_several_threads(&self, space: SpaceId) -> bool {
        self.members(space).nth(1).is_some()
    }

    /// Whether every other thread of the space has come to its exit stop.
    pub fn is_last_thread(&self, space: SpaceId, tid: Tid) -> bool {
        let mut others =
            self.contexts(space).iter().filter_map(|context| context.tid()).filter(|&other| other != tid);
        others.all(|other| self.threads.get(&other).is_none_or(|thread| thread.is_exiting))
    }

    /// The thread of a space that is likely to last longest. As a heuristic that is a leader, or else the
    /// thread with the lowest ID.
    pub fn oldest_thread(&self, space: SpaceId) -> Option<Tid> {
        let processes = &self.spaces.get(&space)?.processes;
        let leaders = processes.iter().map(|pid| pid.leader()).filter(|tid| self.threads.contains_key(tid));
        leaders.chain(self.members(space)).find(|&tid| !self.threads[&tid].is_exiting)
    }

    pub fn thread_info(&self, tid: Tid) -> Option<ThreadInfo> {
        self.threads.get(&tid).map(|thread| thread.info)
    }

    pub fn space_of_thread(&self, tid: Tid) -> Option<SpaceId> {
        Some(self.processes.get(&self.thread_info(tid)?.pid)?.space)
    }

    /// Whether all the processes of a space have left its program for another.
    pub fn is_in_exec(&self, space: SpaceId) -> bool {
        self.spaces[&space].processes.iter().all(|pid| self.processes[pid].in_exec)
    }

    /// Whether the space has lost its last process, and has not been swept yet.
    pub fn has_ended(&self, space: SpaceId) -> bool {
        self.ended_spaces.contains(&space)
    }

    pub(super) fn space_mut(&mut self, id: SpaceId) -> &mut SpaceEntry {
        self.spaces.get_mut(&id).expect("a space outlives its processes")
    }

    pub(super) fn add_space(&mut self, contents: AddressSpace) -> SpaceId {
        self.spaces_made += 1;
        let space =
            SpaceEntry { contents, contexts: BTreeSet::new(), processes: BTreeSet::new(), next_refresh: 0 };
        self.spaces.insert(SpaceId(self.spaces_made), space);
        SpaceId(self.spaces_made)
    }

    pub(super) fn add_process(&mut self, pid: Pid, space: SpaceId, followed: bool) {
        self.followed += usize::from(followed);
        self.space_mut(space).processes.insert(pid);
        self.processes
            .insert(pid, ProcessEntry { space, threads: BTreeSet::new(), followed, in_exec: false });
    }

    pub(super) fn add_thread(&mut self, tid: Tid, info: ThreadInfo) {
        if self.processes.get_mut(&info.pid).is_some_and(|process| process.threads.insert(tid)) {
            self.threads.insert(tid, ThreadEntry { info, awaits_thread_pointer: false, is_exiting: false });
            self.threads_seen += 1;
        }
    }

    pub(super) fn remove_thread(&mut self, tid: Tid) -> Option<Transition> {
        let process = self.processes.get_mut(&self.threads.remove(&tid)?.info.pid)?;
        process.threads.remove(&tid);
        let (space, context) = (process.space, Context::Thread(tid));
        self.space_mut(space).contexts.remove(&context);
        Some(Transition::ContextEnded(space, context))
    }

    /// Adds a thread that has breakpoints of its own.
    pub(super) fn add_context(&mut self, space: SpaceId, tid: Tid, info: ThreadInfo) {
        self.add_thread(tid, info);
        self.space_mut(space).contexts.insert(Context::Thread(tid));
    }

    pub(super) fn remove_threads(&mut self, pid: Pid) -> Vec<Transition> {
        let threads = self.processes.get(&pid).map(|process| process.threads.clone()).unwrap_or_default();
        threads.into_iter().filter_map(|tid| self.remove_thread(tid)).collect()
    }

    /// Removes a process with its threads. If its space ends with it, that transition comes last.
    pub(super) fn remove_process(&mut self, pid: Pid) -> Vec<Transition> {
        let mut transitions = self.remove_threads(pid);
        let Some(process) = self.processes.remove(&pid) else { return transitions };
        self.followed -= usize::from(process.followed);
        let users = &mut self.space_mut(process.space).processes;
        users.remove(&pid);
        if users.is_empty() {
            self.ended_spaces.push(process.space);
            transitions.push(Transition::SpaceEnded(process.space));
        }
        transitions
    }
}
