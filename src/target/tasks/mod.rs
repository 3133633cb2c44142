//! Who there is: processes, threads, CPUs and address spaces, as the inferior's events tell of them.

use super::inferior::LetGoReason;
use super::{AddressSpace, Inferior, Memory, Selection, StopReason, TargetEvent, ThreadControl};
use crate::model::{Addr, AddrRange, Comm, Context, GapKind, Pid, Remark, Result, SpaceId, Tid};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

/// The thread `from` has made a copy of its space, in which `to` carries on its calls.
#[derive(Debug)]
pub struct Fork {
    pub parent: SpaceId,
    pub child: SpaceId,
    pub from: Tid,
    pub to: Tid,
}

/// What an event means for the watches.
#[derive(Debug)]
pub enum Transition {
    Forked(Fork),
    /// A process has left `old` for the program `name`. Without `new`, that cannot be watched.
    ProgramReplaced {
        old: SpaceId,
        new: Option<SpaceId>,
        name: String,
    },
    /// A process that is not traced has called exec. [`Tasks::adopt_new_program`] must be tried until it works.
    AwaitsProgram(Pid),
    /// A thread has the breakpoints that its parent had, if any. Each comes with its space.
    Inherited {
        parent: (SpaceId, Tid),
        child: (SpaceId, Tid),
    },
    /// A process that already runs has come to be watched.
    Joined(SpaceId),
    SpaceEnded(SpaceId),
    /// It has debug registers to be set, and none of them is set yet.
    ContextStarted(SpaceId, Context),
    ContextEnded(SpaceId, Context),
    /// A thread is held at its exit, and does not take its process with it.
    ThreadLeaves(SpaceId, Tid),
    /// A thread that had no thread pointer may have one now.
    ThreadPointerSet(SpaceId, Context),
    /// Something was mapped here, or mapped again with other permissions.
    Mapped {
        space: SpaceId,
        range: AddrRange,
        is_anonymous: bool,
    },
    ModulesChanged {
        unloaded: Vec<String>,
    },
    Remark(Remark),
}

/// What a backend needs to know of a thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadInfo {
    pub pid: Pid,
    /// No frame lies above this address.
    pub stack_top: Addr,
}

struct Thread {
    info: ThreadInfo,
    awaits_thread_pointer: bool,
    is_exiting: bool,
}

struct Process {
    space: SpaceId,
    threads: BTreeSet<Tid>,
    /// The session lasts as long as it does. Others are known only to give their frames names.
    followed: bool,
    /// It has left the program of its space, and its new one has no space yet.
    in_exec: bool,
}

struct Space {
    contents: AddressSpace,
    /// Those with breakpoints of their own. Any other thread has inherited its parent's.
    contexts: BTreeSet<Context>,
    processes: BTreeSet<Pid>,
    /// When reading a long list of mappings again is worth its cost.
    next_refresh: u64,
}

pub struct Tasks {
    inferior: Box<dyn Inferior>,
    /// New threads get their parent's breakpoints from the kernel.
    inherits: bool,
    first: Option<Pid>,
    kernel: Option<SpaceId>,
    processes: FxHashMap<Pid, Process>,
    threads: FxHashMap<Tid, Thread>,
    spaces: BTreeMap<SpaceId, Space>,
    /// Kept until [`Tasks::sweep`], so that what ends with them can still be named.
    ended_spaces: Vec<SpaceId>,
    comms: FxHashMap<Tid, Comm>,
    followed: usize,
    spaces_made: u32,
    threads_seen: u64,
    cpus_seen: BTreeSet<u32>,
}

impl Tasks {
    pub fn new(inferior: Box<dyn Inferior>, inherits: bool) -> Self {
        Self {
            inferior,
            inherits,
            first: None,
            kernel: None,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            spaces: BTreeMap::new(),
            ended_spaces: Vec::new(),
            comms: FxHashMap::default(),
            followed: 0,
            spaces_made: 0,
            threads_seen: 0,
            cpus_seen: BTreeSet::new(),
        }
    }

    pub fn inferior(&mut self) -> &mut dyn Inferior {
        &mut *self.inferior
    }

    pub fn threads(&mut self) -> &mut dyn ThreadControl {
        self.inferior.threads()
    }

    pub fn now(&self) -> u64 {
        self.inferior.now()
    }

    /// Takes in a process that was launched or attached to.
    pub fn adopt(&mut self, pid: Pid, tids: &[Tid], at_exec: bool) -> Result<SpaceId> {
        let tid = tids.first().copied().unwrap_or(pid.leader());
        let contents = self.inferior.open_space(tid, at_exec)?;
        self.inferior.note_program(pid, &contents);
        let (space, mappings) = (self.add_space(contents), self.inferior.mappings(tid).unwrap_or_default());
        self.first.get_or_insert(pid);
        self.add_process(pid, space, true);
        for &tid in tids {
            let stack_top = if self.inherits { Addr::NULL } else { self.threads().stack_top(tid, &mappings) };
            self.add_thread(tid, ThreadInfo { pid, stack_top });
            self.space_mut(space).contexts.insert(Context::Thread(tid));
            if self.inherits {
                // Such a trap has no name in it, and its thread may be gone by the time that it is read.
                self.comm(pid, tid);
            }
        }
        Ok(space)
    }

    pub fn adopt_kernel(&mut self, contents: AddressSpace, cpus: &[u32]) -> SpaceId {
        let space = self.add_space(contents);
        self.kernel = Some(space);
        self.cpus_seen.extend(cpus);
        self.space_mut(space).contexts.extend(cpus.iter().copied().map(Context::Cpu));
        space
    }

    /// The space's threads that have no breakpoints of their own, whether an event has told of them or not.
    pub fn living_non_contexts(&self, id: SpaceId) -> Vec<Tid> {
        let space = &self.spaces[&id];
        let running_it = space.processes.iter().filter(|pid| !self.processes[pid].in_exec);
        let living = running_it.flat_map(|&pid| self.inferior.living_threads(pid));
        living.filter(|&tid| !space.contexts.contains(&Context::Thread(tid))).collect()
    }

    /// Without tracing, a space is that of one process.
    pub fn make_context(&mut self, space: SpaceId, tid: Tid) {
        if let Some(&pid) = self.spaces[&space].processes.first() {
            self.add_thread(tid, ThreadInfo { pid, stack_top: Addr::NULL });
            self.space_mut(space).contexts.insert(Context::Thread(tid));
        }
    }

    /// Every thread is traced and held by now, and becomes a context.
    pub fn stop_inheriting(&mut self) {
        self.inherits = false;
        self.inferior.rely_on_tracing();
        for threads in self.threads().traced().chunk_by(|a, b| a.0 == b.0) {
            let (pid, first) = threads[0];
            let Some(&Process { space, .. }) = self.processes.get(&pid) else { continue };
            self.inferior.note_program(pid, &self.spaces[&space].contents);
            let mappings = self.inferior.mappings(first).unwrap_or_default();
            for &(_, tid) in threads {
                let info = ThreadInfo { pid, stack_top: self.threads().stack_top(tid, &mappings) };
                self.add_thread(tid, info);
                self.threads.entry(tid).and_modify(|thread| thread.info = info);
                self.space_mut(space).contexts.insert(Context::Thread(tid));
            }
        }
    }

    /// Whether the space's program has been left for another.
    pub fn is_in_exec(&self, space: SpaceId) -> bool {
        self.spaces[&space].processes.iter().all(|pid| self.processes[pid].in_exec)
    }

    /// Whether the processes of a space are all dead, though no event has told of that yet.
    pub fn has_died(&self, space: SpaceId) -> bool {
        let processes = &self.spaces[&space].processes;
        !processes.is_empty() && processes.iter().all(|&pid| self.inferior.living_threads(pid).is_empty())
    }

    pub fn find_space_of(&self, pid: Pid) -> Option<SpaceId> {
        self.processes.get(&pid).map(|process| process.space)
    }

    /// Gives a process that is not traced the space of its new program, if that is loaded by now.
    pub fn adopt_new_program(&mut self, pid: Pid) -> Vec<Transition> {
        let tids = self.inferior.living_threads(pid);
        let is_waiting = self.processes.get(&pid).is_some_and(|process| process.in_exec);
        if is_waiting && !tids.is_empty() && self.inferior.has_loaded_program(pid) {
            self.replace_program(pid, &tids)
        } else {
            Vec::new()
        }
    }

    /// The process that was launched or attached to.
    pub fn first(&self) -> Option<Pid> {
        self.first
    }

    pub fn kernel_space(&self) -> Option<SpaceId> {
        self.kernel
    }

    pub fn has_processes(&self) -> bool {
        self.followed > 0
    }

    /// Whether a process can come that descends from none of these.
    pub fn awaits_processes(&self) -> bool {
        self.inferior.awaits_processes()
    }

    pub fn followed_processes(&self) -> Vec<Pid> {
        self.processes.iter().filter(|(_, process)| process.followed).map(|(&pid, _)| pid).collect()
    }

    /// How many threads there have been, or for the kernel how many CPUs.
    pub fn contexts_seen(&self) -> u64 {
        self.threads_seen + self.cpus_seen.len() as u64
    }

    pub fn space(&self, id: SpaceId) -> &AddressSpace {
        &self.spaces[&id].contents
    }

    pub fn find_space(&self, id: SpaceId) -> Option<&AddressSpace> {
        self.spaces.get(&id).map(|space| &space.contents)
    }

    /// A space together with the tracer of its threads.
    pub fn space_and_tracer(&mut self, id: SpaceId) -> Option<(&AddressSpace, &mut super::Tracer)> {
        Some((&self.spaces.get(&id)?.contents, self.inferior.threads().tracer()?))
    }

    /// A space's memory together with the means to hold its threads.
    pub fn memory_and_threads(&mut self, id: SpaceId) -> (&Memory, &mut dyn ThreadControl) {
        (self.spaces[&id].contents.memory(), self.inferior.threads())
    }

    pub fn contexts(&self, space: SpaceId) -> &BTreeSet<Context> {
        &self.spaces[&space].contexts
    }

    /// The threads in a space, also those that have yet to run.
    pub fn threads_of(&self, space: SpaceId) -> Vec<Tid> {
        let processes = self.spaces.get(&space).into_iter().flat_map(|space| &space.processes);
        processes.flat_map(|pid| &self.processes[pid].threads).copied().collect()
    }

    /// Whether more than one thread runs in the space. That counts the threads that have inherited their breakpoints.
    pub fn has_several_threads(&self, space: SpaceId) -> bool {
        let processes = self.spaces.get(&space).into_iter().flat_map(|space| &space.processes);
        processes.map(|pid| self.processes[pid].threads.len()).sum::<usize>() > 1
    }

    /// Whether every other thread of the space has passed its exit stop.
    pub fn is_last_thread(&self, space: SpaceId, tid: Tid) -> bool {
        let mut others =
            self.contexts(space).iter().filter_map(|context| context.tid()).filter(|&it| it != tid);
        others.all(|other| self.threads.get(&other).is_none_or(|thread| thread.is_exiting))
    }

    /// The thread of a space that is likely to last longest.
    pub fn oldest_thread(&self, space: SpaceId) -> Option<Tid> {
        let processes = &self.spaces.get(&space)?.processes;
        let leaders = processes.iter().map(|pid| pid.leader()).filter(|tid| self.threads.contains_key(tid));
        let others = processes.iter().flat_map(|pid| &self.processes[pid].threads).copied();
        leaders.chain(others).find(|&tid| !self.threads[&tid].is_exiting)
    }

    /// `original` has been replaced with anonymous memory that holds the same bytes.
    pub fn note_copy(&mut self, space: SpaceId, original: super::procfs::Mapping) {
        self.space_mut(space).contents.note_copy(original);
    }

    pub fn thread_info(&self, tid: Tid) -> Option<ThreadInfo> {
        self.threads.get(&tid).map(|thread| thread.info)
    }

    pub fn space_of_thread(&self, tid: Tid) -> Option<SpaceId> {
        Some(self.processes.get(&self.thread_info(tid)?.pid)?.space)
    }

    /// The space of a trap's process, which no event need have told of.
    pub fn space_of(&mut self, pid: Pid) -> SpaceId {
        if let Some(process) = self.processes.get(&pid) {
            return process.space;
        }
        let space = self.add_space(self.inferior.blank_space(pid.leader()));
        self.add_process(pid, space, false);
        self.refresh_mappings(space);
        space
    }

    /// A thread's name; for one that has gone, the last that is known.
    pub fn comm(&mut self, pid: Pid, tid: Tid) -> Option<Comm> {
        let known = |tid| self.comms.get(&tid).copied();
        let comm = known(tid).or_else(|| self.inferior.comm(tid)).or_else(|| known(pid.leader()))?;
        self.comms.insert(tid, comm);
        Some(comm)
    }

    /// A thread's thread pointer, or a CPU's offset. A thread without one is followed through its
    /// system calls, one of which sets it or comes right after.
    pub fn base_of(&mut self, context: Context) -> Option<u64> {
        let tid = match context {
            Context::Cpu(cpu) => return self.inferior.kernel()?.cpu_offset(cpu),
            Context::Thread(tid) => tid,
        };
        let threads = self.inferior.threads();
        threads.hold(tid);
        let pointer = threads.thread_pointer(tid);
        threads.trace_syscalls(tid, pointer.is_none());
        self.threads.get_mut(&tid)?.awaits_thread_pointer = pointer.is_none();
        pointer
    }

    pub fn follow_loader(&mut self, space: SpaceId) -> super::LibraryChange {
        self.space_mut(space).contents.follow_loader()
    }

    /// For a space whose loader has no hook, and may have done its work unnoticed.
    pub fn catch_up_on_loader(&mut self, space: SpaceId) {
        if !self.space(space).loader().ready {
            self.refresh_mappings(space);
            self.follow_loader(space);
        }
    }

    pub fn lose_track_of_loader(&mut self, space: SpaceId) {
        self.space_mut(space).contents.lose_track_of_loader();
    }

    /// Reads the space's mappings afresh.
    pub fn refresh_mappings(&mut self, id: SpaceId) {
        let (space, start) = (&self.spaces[&id], self.now());
        let newest = space.contexts.iter().rev().filter_map(|context| context.tid());
        let mut candidates = newest.chain(space.processes.iter().map(|pid| pid.leader()));
        let Some((tid, all)) = candidates.find_map(|tid| Some((tid, self.inferior.mappings(tid)?))) else {
            return;
        };
        self.space_mut(id).contents.replace_mappings(tid, &all);
        // Counted and not timed, as on a busy machine a short list can take long.
        const FEW_MAPPINGS: usize = 400;
        let pause = (self.now() - start) * 20;
        self.space_mut(id).next_refresh = if all.len() > FEW_MAPPINGS { start + pause } else { 0 };
    }

    /// Keeps up with mappings where no event tells of them: at each call if that is cheap, and with
    /// thousands of mappings only now and then.
    pub fn catch_up_on_mappings(&mut self, id: SpaceId) {
        if !self.inferior.reports_mappings() && self.spaces[&id].next_refresh <= self.now() {
            self.refresh_mappings(id);
        }
    }

    pub fn has_ended(&self, space: SpaceId) -> bool {
        self.ended_spaces.contains(&space)
    }

    /// Forgets the spaces that have ended, and names them.
    pub fn sweep(&mut self) -> Vec<SpaceId> {
        for id in &self.ended_spaces {
            self.spaces.remove(id);
        }
        std::mem::take(&mut self.ended_spaces)
    }

    pub fn apply(&mut self, event: TargetEvent) -> Vec<Transition> {
        match event {
            TargetEvent::Stopped { tid, reason } => self.stopped(tid, reason),
            TargetEvent::Cloned { parent_pid, parent, pid, child, shares_memory, traced } => {
                self.comms.extend(self.comms.get(&parent).map(|&comm| (child, comm)));
                self.cloned((parent_pid, parent), (pid, child), shares_memory, traced)
            }
            TargetEvent::ExecBegan(pid) => {
                self.processes.entry(pid).and_modify(|process| process.in_exec = true);
                Vec::new()
            }
            TargetEvent::Exec { pid, traced: false } if self.inherits => self.await_program(pid),
            TargetEvent::Exec { pid, .. } => self.replace_program(pid, &[pid.leader()]),
            TargetEvent::Appeared(pid) if self.processes.get(&pid).is_some_and(|it| it.followed) => {
                Vec::new()
            }
            TargetEvent::Appeared(pid) => self.join(pid),
            TargetEvent::Unlisted(reason) => {
                let cause = format!("Processes that joined may have gone unwatched: {reason}");
                vec![Transition::Remark(Remark::gap(None, GapKind::Process, cause))]
            }
            TargetEvent::ThreadExited(tid) => {
                self.comms.remove(&tid);
                self.remove_thread(tid).into_iter().collect()
            }
            TargetEvent::ProcessExited { pid, .. } => self.remove_process(pid),
            TargetEvent::LetGo { pid, reason } => self.let_go(pid, reason),
            TargetEvent::Escaped { pid, tid } => vec![Transition::Remark(escaped(pid, tid))],
            TargetEvent::Renamed { tid, comm } => {
                self.comms.insert(tid, comm);
                Vec::new()
            }
            TargetEvent::Mapped { pid, mapping } => {
                let process = self.processes.get(&pid).filter(|process| !process.in_exec);
                let Some(&Process { space, .. }) = process else { return Vec::new() };
                let (range, is_anonymous) = (mapping.range, mapping.is_anonymous());
                self.space_mut(space).contents.add_mapping(mapping);
                vec![Transition::Mapped { space, range, is_anonymous }]
            }
            TargetEvent::RecordsLost => self.records_lost(),
            TargetEvent::CpuOffline(cpu) => self.cpu_changed(cpu, false),
            TargetEvent::CpuOnline(cpu) => self.cpu_changed(cpu, true),
            TargetEvent::ModulesChanged { unloaded } => {
                self.inferior.kernel().inspect(|kernel| kernel.reload_modules());
                vec![Transition::ModulesChanged { unloaded }]
            }
        }
    }

    fn stopped(&mut self, tid: Tid, reason: StopReason) -> Vec<Transition> {
        const MAX_STACK: u64 = 64 << 20;
        let (Some(space), context) = (self.space_of_thread(tid), Context::Thread(tid)) else {
            return Vec::new();
        };
        let Some(thread) = self.threads.get_mut(&tid) else { return Vec::new() };
        if let StopReason::Exiting { signal } = reason {
            thread.is_exiting = true;
            let is_alone = || self.inferior.threads().tracer().is_some_and(|it| it.exits_alone(tid));
            return Vec::from_iter(
                signal
                    .is_none()
                    .then(is_alone)
                    .filter(|&it| it)
                    .map(|_| Transition::ThreadLeaves(space, tid)),
            );
        }
        if std::mem::take(&mut thread.awaits_thread_pointer) {
            self.threads().trace_syscalls(tid, false);
            return vec![Transition::ThreadPointerSet(space, context)];
        }
        if !matches!(reason, StopReason::Started) || self.inherits {
            return Vec::new();
        }
        // A forked child goes on with its parent's frames, unless it was given a stack of its own.
        let own_top = self.inferior.threads().stack_top(tid, &[]);
        if thread.info.stack_top.checked_offset_from(own_top).is_none_or(|depth| depth >= MAX_STACK) {
            thread.info.stack_top = own_top;
        }
        self.space_mut(space).contexts.insert(context);
        vec![Transition::ContextStarted(space, context)]
    }

    /// The child's space is made now, while its parent's is sure to be there.
    fn cloned(
        &mut self,
        (parent_pid, parent): (Pid, Tid),
        (pid, child): (Pid, Tid),
        shares_memory: bool,
        traced: bool,
    ) -> Vec<Transition> {
        if self.kernel.is_some() && pid != parent_pid {
            self.space_of(parent_pid);
        }
        let Some(&Process { space: inherited, followed, in_exec, .. }) = self.processes.get(&parent_pid)
        else {
            return Vec::new();
        };
        let (mut transitions, mut stack_top) = (Vec::new(), Addr::NULL);
        if pid != parent_pid {
            // The number may be that of a process whose end has not been noticed.
            transitions = self.remove_process(pid);
            let mut space = inherited;
            if !shares_memory {
                let memory = followed.then(|| self.inferior.open_memory(child)).transpose();
                // One that is not held may have ended already.
                let failure = memory.as_ref().err().filter(|_| traced).map(|error| {
                    let cause =
                        "The memory of a child process could not be read, so it was not fully watched";
                    Transition::Remark(Remark::gap(None, GapKind::Process, cause).about(error))
                });
                space = self.add_space(
                    self.space(inherited).forked(child, memory.ok().flatten().unwrap_or_default()),
                );
                transitions.push(Transition::Forked(Fork {
                    parent: inherited,
                    child: space,
                    from: parent,
                    to: child,
                }));
                transitions.extend(failure);
            }
            self.add_process(pid, space, followed);
            // The parent's other threads may have mapped something since, which the child does not have.
            if traced && !shares_memory && self.contexts(inherited).len() > 1 {
                self.refresh_mappings(space);
            }
            stack_top = self.thread_info(parent).map_or(Addr::NULL, |info| info.stack_top);
        }
        if followed {
            self.add_thread(child, ThreadInfo { pid, stack_top });
        }
        if self.inherits && in_exec && pid != parent_pid {
            transitions.extend(self.await_program(pid));
        } else if self.inherits {
            transitions.push(Transition::Inherited {
                parent: (inherited, parent),
                child: (self.processes[&pid].space, child),
            });
        }
        transitions
    }

    fn let_go(&mut self, pid: Pid, reason: LetGoReason) -> Vec<Transition> {
        let cause = match reason {
            LetGoReason::Privileges => {
                "A setuid, setgid or file-capability program gets its privileges only if it is not traced, \
                 so it and its children were not watched"
            }
            LetGoReason::OtherTracer => {
                "A process was handed over to another tracer, and from then on it and its new children were \
                 not watched"
            }
        };
        let name = self.inferior.comm(pid.leader()).unwrap_or_default().text();
        let gap = Remark::gap(None, GapKind::Process, cause).about(format!("process {pid}, `{name}`"));
        if let Some(tracer) = self.threads().tracer() {
            tracer.confirm_let_go(pid);
        }
        let mut transitions = self.remove_process(pid);
        transitions.push(Transition::Remark(gap));
        transitions
    }

    fn join(&mut self, pid: Pid) -> Vec<Transition> {
        let cause = "A process joined the cgroup, and ran unwatched until it was armed";
        let gap = Remark::gap(None, GapKind::Process, cause).about(format!("process {pid}"));
        let mut transitions = self.remove_process(pid);
        // It may have only just called exec, so its libraries are not taken for granted.
        let remarks = match self.inferior.join(pid).and_then(|tids| self.adopt(pid, &tids, true)) {
            Ok(space) => {
                self.catch_up_on_loader(space);
                transitions.push(Transition::Joined(space));
                let is_loading = self.inherits && !self.space(space).loader().ready;
                transitions.extend(is_loading.then_some(Transition::AwaitsProgram(pid)));
                Vec::new()
            }
            Err(error) => Vec::from_iter(Selection::left_out(pid, &error)),
        };
        transitions.extend(remarks.into_iter().chain([gap]).map(Transition::Remark));
        transitions
    }

    fn await_program(&mut self, pid: Pid) -> Vec<Transition> {
        let Some(process) = self.processes.get_mut(&pid) else { return Vec::new() };
        let is_awaited = std::mem::replace(&mut process.in_exec, true);
        let (space, threads) = (process.space, process.threads.clone());
        let mut transitions: Vec<_> = threads.into_iter().filter_map(|tid| self.remove_thread(tid)).collect();
        let name = self.comms.get(&pid.leader()).copied().unwrap_or_default().text();
        let cause =
            "A process that is not traced called exec, and its new program ran unwatched until it was armed";
        transitions.push(Transition::Remark(
            Remark::gap(None, GapKind::Process, cause).about(format!("process {pid}, `{name}`")),
        ));
        transitions.extend((!is_awaited).then_some(Transition::AwaitsProgram(pid)));
        log::debug!("process {pid} has left space {space}");
        transitions
    }

    fn replace_program(&mut self, pid: Pid, tids: &[Tid]) -> Vec<Transition> {
        let leader = pid.leader();
        let Some(&Process { space: old, followed, .. }) = self.processes.get(&pid) else { return Vec::new() };
        let mut transitions = self.remove_process(pid);
        if !followed {
            let space = self.add_space(self.inferior.blank_space(leader));
            self.add_process(pid, space, false);
            return transitions;
        }
        let name = self.inferior.comm(leader).unwrap_or_default().text();
        // The thread goes on, and is not counted again.
        let threads_seen = self.threads_seen;
        let (new, remarks) = match self.adopt(pid, tids, true) {
            Ok(space) => (Some(space), Vec::new()),
            // It has ended meanwhile, and its exec is a gap already.
            Err(_) if self.inherits && self.inferior.living_threads(pid).is_empty() => (None, Vec::new()),
            Err(error) => {
                let gap = Remark::gap(None, GapKind::Process, format!("`{name}` was not watched"));
                (None, vec![gap.about(&error), Remark::Warning(error)])
            }
        };
        // It may yet run something that can be watched.
        if new.is_none() {
            let space = self.add_space(self.inferior.blank_space(leader));
            self.add_process(pid, space, true);
            self.add_thread(leader, ThreadInfo { pid, stack_top: Addr::NULL });
        }
        self.threads_seen = threads_seen;
        let ended = transitions.pop_if(|last| matches!(last, Transition::SpaceEnded(_)));
        transitions.extend(remarks.into_iter().map(Transition::Remark));
        transitions.push(Transition::ProgramReplaced { old, new, name });
        transitions.extend(ended);
        transitions
    }

    fn records_lost(&mut self) -> Vec<Transition> {
        let spaces: Vec<SpaceId> = self.processes.values().map(|process| process.space).collect();
        for space in spaces {
            self.refresh_mappings(space);
        }
        let cause =
            "Some of the kernel's records of forks and execs were lost, so a process may have been missed";
        let gap = Transition::Remark(Remark::gap(None, GapKind::Process, cause));
        self.inherits.then_some(gap).into_iter().collect()
    }

    fn cpu_changed(&mut self, cpu: u32, online: bool) -> Vec<Transition> {
        let (Some(space), context) = (self.kernel, Context::Cpu(cpu)) else { return Vec::new() };
        if !online {
            self.space_mut(space).contexts.remove(&context);
            return vec![Transition::ContextEnded(space, context)];
        }
        self.cpus_seen.insert(cpu);
        self.space_mut(space).contexts.insert(context);
        let gap =
            Remark::gap(None, GapKind::Cpu, "A CPU came online, and ran for a moment before it was armed");
        vec![Transition::ContextStarted(space, context), Transition::Remark(gap.about(context))]
    }

    fn space_mut(&mut self, id: SpaceId) -> &mut Space {
        self.spaces.get_mut(&id).expect("a space outlives its processes")
    }

    fn add_space(&mut self, contents: AddressSpace) -> SpaceId {
        self.spaces_made += 1;
        let space =
            Space { contents, contexts: BTreeSet::new(), processes: BTreeSet::new(), next_refresh: 0 };
        self.spaces.insert(SpaceId(self.spaces_made), space);
        SpaceId(self.spaces_made)
    }

    fn add_process(&mut self, pid: Pid, space: SpaceId, followed: bool) {
        self.followed += usize::from(followed);
        self.space_mut(space).processes.insert(pid);
        self.processes.insert(pid, Process { space, threads: BTreeSet::new(), followed, in_exec: false });
    }

    fn add_thread(&mut self, tid: Tid, info: ThreadInfo) {
        if self.processes.get_mut(&info.pid).is_some_and(|process| process.threads.insert(tid)) {
            self.threads.insert(tid, Thread { info, awaits_thread_pointer: false, is_exiting: false });
            self.threads_seen += 1;
        }
    }

    fn remove_thread(&mut self, tid: Tid) -> Option<Transition> {
        let process = self.processes.get_mut(&self.threads.remove(&tid)?.info.pid)?;
        process.threads.remove(&tid);
        let (space, context) = (process.space, Context::Thread(tid));
        self.space_mut(space).contexts.remove(&context);
        Some(Transition::ContextEnded(space, context))
    }

    fn remove_process(&mut self, pid: Pid) -> Vec<Transition> {
        let threads = self.processes.get(&pid).map(|process| process.threads.clone()).unwrap_or_default();
        let mut transitions: Vec<_> = threads.into_iter().filter_map(|tid| self.remove_thread(tid)).collect();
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

fn escaped(pid: Pid, tid: Tid) -> Remark {
    let (kind, what) =
        if pid.leader() == tid { (GapKind::Process, "process") } else { (GapKind::Thread, "thread") };
    let cause =
        format!("A {what} was made so that it cannot be traced, as with CLONE_UNTRACED, and was not watched");
    Remark::gap(None, kind, cause).about(format!("{what} {tid}"))
}
