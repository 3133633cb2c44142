//! Real processes as an inferior: what ptrace says while they are traced, and perf's side band always.

mod cgroup;
mod endings;
mod selection;

pub use selection::{Selection, process_of};

use super::procfs::{self, Mapping};
use super::sideband::{Sideband, SidebandRecord};
use super::tracer::permissions;
use super::{AddressSpace, Images, Inferior, Kernel, KernelFiles, Memory, StopReason, TargetEvent};
use super::{ThreadControl, Tracer};
use crate::model::{Comm, Pid, Remark, Result, Tid};
use crate::sys::{monotonic_ns, signals};
use cgroup::Cgroup;
use endings::Endings;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::OnceCell;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

const ATTACH_PATIENCE: Duration = Duration::from_secs(3);
const LISTING_ATTEMPTS: usize = 50;

pub struct ProcessOptions {
    pub images: Images,
    pub kernel_files: KernelFiles,
    pub open_kernel_memory: fn() -> Memory,
    pub follows_forks: bool,
    pub has_perf: bool,
    /// The threads are let go once they are armed, and need not be held even for that.
    pub stays_untraced: bool,
}

/// The processes that are there at the start.
#[derive(Default)]
pub struct Attached {
    /// Those that the user has named.
    pub required: Vec<Pid>,
    /// Of all of them.
    pub threads: Vec<(Pid, Tid)>,
    pub remarks: Vec<Remark>,
}

pub struct Processes {
    options: ProcessOptions,
    tracer: Tracer,
    sideband: Sideband,
    /// Opened at the first trap in a system call.
    kernel: OnceCell<Option<Rc<Kernel>>>,
    /// Each traced child that only the side band has told of so far, with its parent.
    expected: FxHashMap<Tid, Tid>,
    endings: Endings,
    /// Those that are known to be there without being traced.
    outsiders: FxHashSet<Tid>,
    /// Without perf, the children of a launched command's processes whose SIGCHLD has yet to be seen.
    known_children: Option<FxHashSet<Pid>>,
    /// The command is one of several runs that get the same random bytes.
    is_repeated: bool,
    next_search: u64,
    cgroup: Option<Cgroup>,
}

impl Processes {
    pub fn new(tracer: Tracer, options: ProcessOptions) -> Self {
        Self {
            sideband: if options.has_perf { Sideband::new() } else { Sideband::default() },
            options,
            tracer,
            kernel: OnceCell::new(),
            expected: FxHashMap::default(),
            endings: Endings::default(),
            outsiders: FxHashSet::default(),
            known_children: None,
            is_repeated: false,
            next_search: 0,
            cgroup: None,
        }
    }

    /// Starts `command`, and leaves it held at its first instruction.
    pub fn launch(&mut self, command: &[OsString], how: &super::Launch) -> Result<Pid> {
        let pid = self.tracer.launch(command, how)?;
        self.cover(pid, &[pid.leader()]);
        self.is_repeated = how.tape.is_some();
        self.known_children = (!self.options.has_perf && self.options.follows_forks).then(FxHashSet::default);
        Ok(pid)
    }

    /// Unless they are to stay untraced, the threads are held, and come with those of any child that was
    /// forked meanwhile.
    pub fn attach(&mut self, selection: Selection) -> Result<Attached> {
        let mut attached =
            Attached { remarks: selection.remarks(self.options.follows_forks), ..Attached::default() };
        let (mut generation, mut seen) = (selection.first_ones(), FxHashSet::default());
        while !generation.is_empty() {
            generation.retain(|&pid| seen.insert(pid));
            for &pid in &generation {
                // One that was forked a moment ago comes with its parent.
                if self.options.follows_forks
                    && self.sideband.children_so_far().any(|child| child == pid.leader())
                {
                    continue;
                }
                let is_named = selection.named.contains(&pid);
                attached.required.extend(is_named.then_some(pid));
                match if self.options.stays_untraced {
                    self.listen_to(pid)
                } else {
                    self.seize(pid).map(|()| Vec::new())
                } {
                    Ok(tids) => attached.threads.extend(tids.into_iter().map(|tid| (pid, tid))),
                    Err(error) if is_named => return Err(error),
                    Err(error) => attached.remarks.extend(Selection::left_out(pid, &error)),
                }
            }
            generation =
                if selection.with_descendants { procfs::children_of(&generation) } else { Vec::new() };
        }
        self.cgroup = selection.cgroup.map(|(cgroup, _)| cgroup);
        if !self.options.stays_untraced {
            attached.threads = self.tracer.traced();
            for same in attached.threads.chunk_by(|a, b| a.0 == b.0) {
                self.cover_held(same[0].0, &Vec::from_iter(same.iter().map(|&(_, tid)| tid)));
            }
        }
        Ok(attached)
    }

    fn seize(&mut self, pid: Pid) -> Result<()> {
        // A thread that was being made while its parent was seized shows up only in a later listing.
        let start = Instant::now();
        while self.tracer.seize_threads(pid)?
            || !self.tracer.traces_process(pid)
                && procfs::live_thread(pid).is_some()
                && start.elapsed() < ATTACH_PATIENCE
        {
            self.hold_all(pid);
        }
        Ok(())
    }

    fn cover_held(&mut self, pid: Pid, tids: &[Tid]) {
        self.cover(pid, tids);
        if !self.sideband.is_complete() {
            self.outsiders.extend(tids.iter().flat_map(|&tid| procfs::children(tid)).map(Pid::leader));
        }
    }

    fn listen_to(&mut self, pid: Pid) -> Result<Vec<Tid>> {
        // A thread that calls exec takes its leader's number, and so can pass for one that is covered.
        for _ in 0..LISTING_ATTEMPTS {
            self.cover_process(pid)?;
            if !self.sideband.is_deaf_to(pid) {
                break;
            }
            self.sideband.uncover(pid);
        }
        self.endings.poll(pid);
        Ok(self.living_threads(pid))
    }

    /// Opens the side band on each thread that no record says has inherited it, until none turns up.
    fn cover_process(&mut self, pid: Pid) -> Result<()> {
        let mut listed = procfs::threads(pid).map_err(|error| procfs::unreadable(pid.leader(), &error))?;
        let mut covered: FxHashSet<Tid> = listed.iter().copied().collect();
        for _ in 0..LISTING_ATTEMPTS {
            self.cover(pid, &listed);
            listed = procfs::threads(pid).unwrap_or_default();
            covered.extend(self.sideband.children_so_far());
            listed.retain(|&tid| covered.insert(tid));
            if listed.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn hold_all(&mut self, pid: Pid) {
        self.tracer.interrupt_all();
        let (mut events, mut last_news) = (Vec::new(), Instant::now());
        while last_news.elapsed() < ATTACH_PATIENCE {
            self.tracer.poll(&mut events);
            if !events.is_empty() {
                last_news = Instant::now();
            } else if self.tracer.all_held() {
                return;
            } else {
                self.tracer.forget_replaced_leader(pid);
                signals::sleep(&[], 5);
            }
            for event in events.drain(..) {
                // Another thread's exec, and the process's end, wait for this one.
                if let TargetEvent::Stopped { tid, reason: StopReason::Exiting { .. } } = event {
                    self.tracer.release(tid);
                }
            }
        }
    }

    fn cover(&mut self, pid: Pid, tids: &[Tid]) {
        if self.options.has_perf {
            self.sideband.cover_threads(pid, tids, self.options.stays_untraced);
        }
    }

    fn take_records(&mut self, events: &mut Vec<(u64, TargetEvent)>) {
        for (time, record) in self.sideband.read() {
            events.extend(self.event_of(time, record).map(|event| (time, event)));
        }
    }

    fn event_of(&mut self, time: u64, record: SidebandRecord) -> Option<TargetEvent> {
        match record {
            SidebandRecord::Fork { parent_pid, pid, .. }
                if pid != parent_pid && !self.options.follows_forks =>
            {
                None
            }
            SidebandRecord::Fork { parent_pid, parent, pid, child }
                if self.tracer.traces_process(parent_pid) =>
            {
                if self.tracer.knows(child) {
                    return None;
                }
                if procfs::is_own_tracee(child) {
                    self.expected.insert(child, parent);
                    return None;
                }
                if self.options.stays_untraced {
                    self.await_end(parent_pid, pid);
                    return Some(record.into());
                }
                self.outsiders.insert(child).then_some(TargetEvent::Escaped { pid, tid: child })
            }
            SidebandRecord::Exec { pid } if self.tracer.traces_process(pid) => {
                Some(TargetEvent::ExecBegan(pid))
            }
            SidebandRecord::Exit { tid, .. } if !self.options.stays_untraced => {
                self.outsiders.remove(&tid);
                None
            }
            SidebandRecord::Fork { .. } | SidebandRecord::Exec { .. } if !self.options.stays_untraced => None,
            SidebandRecord::Fork { parent_pid, pid, .. } => {
                self.await_end(parent_pid, pid);
                Some(record.into())
            }
            SidebandRecord::Exit { pid, tid } if self.tracer.command() != Some(pid) => {
                if tid == pid.leader() {
                    self.endings.leader_exited(pid, time);
                } else {
                    self.endings.thread_exited(pid, time);
                }
                Some(record.into())
            }
            record => Some(record.into()),
        }
    }

    /// The exit of an untraced child may have no record: a child that is forked while the side band is being
    /// opened inherits it for some CPUs only. So the child is also looked at, until a record comes.
    fn await_end(&mut self, parent_pid: Pid, pid: Pid) {
        if pid != parent_pid {
            self.endings.poll(pid);
        }
    }

    /// Without the side band, a child that was made with CLONE_UNTRACED may have ended before any search for
    /// it. The SIGCHLD that its parent gets still names it.
    fn unknown_child(&mut self, event: &TargetEvent) -> Option<TargetEvent> {
        let known = self.known_children.as_mut()?;
        match *event {
            TargetEvent::Cloned { parent_pid, pid, .. } if pid != parent_pid => {
                known.insert(pid);
                None
            }
            TargetEvent::Stopped { tid, reason: StopReason::Signal(info) } => {
                let child = Pid(info.ended_child()?);
                // In a nested pid namespace the child has another number.
                let is_unknown = !known.remove(&child)
                    && procfs::innermost_id(tid) == Some(tid.0)
                    && self.outsiders.insert(child.leader());
                is_unknown.then_some(TargetEvent::Escaped { pid: child, tid: child.leader() })
            }
            _ => None,
        }
    }

    /// Without the side band, only `/proc` shows a child that was made with CLONE_UNTRACED.
    fn search_for_outsiders(&mut self, events: &mut Vec<TargetEvent>) {
        let mut found = Vec::new();
        for threads in self.tracer.traced().chunk_by(|a, b| a.0 == b.0) {
            let pid = threads[0].0;
            found.extend(procfs::threads(pid).unwrap_or_default().into_iter().map(|tid| (pid, tid)));
            if self.options.follows_forks {
                let children = threads.iter().flat_map(|&(_, tid)| procfs::children(tid));
                found.extend(children.map(|child| (child, child.leader())));
            }
        }
        for (pid, tid) in found {
            let is_outside = !self.tracer.knows(tid)
                && !self.outsiders.contains(&tid)
                && !procfs::is_own_tracee(tid)
                && !procfs::is_dead(tid);
            if is_outside {
                self.outsiders.insert(tid);
                events.push(TargetEvent::Escaped { pid, tid });
            }
        }
    }
}

impl Inferior for Processes {
    fn now(&self) -> u64 {
        monotonic_ns()
    }

    fn poll_stop(&mut self, events: &mut Vec<TargetEvent>) {
        let first = events.len();
        self.tracer.poll(events);
        match events.get(first) {
            Some(TargetEvent::Cloned { child, .. }) => drop(self.expected.remove(child)),
            // A parent that is killed inside `fork` never tells of its child.
            Some(&TargetEvent::Stopped { tid, reason: StopReason::Exiting { .. } }) => {
                for (child, _) in self.expected.extract_if(|_, parent| *parent == tid) {
                    events.splice(first..first, self.tracer.adopt_child(tid, child, false));
                }
            }
            _ => {}
        }
        for index in first..events.len() {
            if let TargetEvent::LetGo { pid, .. } = events[index] {
                self.outsiders.extend(procfs::threads(pid).unwrap_or_default());
                // The end of the launched command comes with its status, as that is tripline's own child.
                if self.tracer.command() != Some(pid) {
                    self.endings.poll(pid);
                }
            }
            let escaped = self.unknown_child(&events[index]);
            events.extend(escaped);
        }
    }

    fn read_records(&mut self, events: &mut Vec<(u64, TargetEvent)>) {
        self.take_records(events);
        // An end goes right after its last record, so that a backlog of workers is never known all at once.
        let ended = self.endings.newly_ended(self.now());
        if !ended.is_empty() {
            self.take_records(events);
        }
        for pid in ended {
            let exited = |time| (time, TargetEvent::ProcessExited { pid, exit: None });
            events.extend(self.endings.take_time(pid).map(exited));
        }
    }

    fn survey(&mut self, events: &mut Vec<TargetEvent>) {
        events.extend(self.endings.survey().map(|pid| TargetEvent::ProcessExited { pid, exit: None }));
        if let Some(cgroup) = &mut self.cgroup {
            // A traced process's child is told of by its parent.
            let is_outside = |pid: &Pid| !procfs::is_own_tracee(pid.leader());
            let newcomers = cgroup.newcomers(true, procfs::has_loaded_program);
            events.extend(newcomers.into_iter().filter(is_outside).map(TargetEvent::Appeared));
            events.extend(cgroup.take_failure().map(|error| TargetEvent::Unlisted(error.to_string())));
        }
        let start = self.now();
        if !self.sideband.is_complete() && start >= self.next_search {
            self.search_for_outsiders(events);
            self.next_search = start + (self.now() - start) * 100;
        }
    }

    fn wait(&mut self, also: &[BorrowedFd], milliseconds: u8) {
        signals::sleep(also, milliseconds);
    }

    fn open_space(&mut self, tid: Tid, at_exec: bool) -> Result<AddressSpace> {
        if let Some(refusal) = (at_exec && self.tracer.knows(tid))
            .then(|| permissions::privilege_refusal(tid, self.is_repeated))
            .flatten()
        {
            return Err(refusal);
        }
        AddressSpace::open(&self.options.images, tid, at_exec)
    }

    fn blank_space(&self, tid: Tid) -> AddressSpace {
        AddressSpace::bare(&self.options.images, tid, Memory::default())
    }

    fn open_memory(&self, tid: Tid) -> Result<Memory> {
        Memory::of_thread(tid).map_err(|error| procfs::unreadable(tid, &error))
    }

    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>> {
        procfs::mappings(tid).ok().filter(|all| !all.is_empty())
    }

    fn reports_mappings(&self) -> bool {
        self.sideband.is_complete()
    }

    fn living_threads(&self, pid: Pid) -> Vec<Tid> {
        procfs::threads(pid).unwrap_or_default().into_iter().filter(|&tid| !procfs::is_dead(tid)).collect()
    }

    fn trace(&mut self, pid: Pid) -> Result<bool> {
        self.tracer.seize_threads(pid)
    }

    fn join(&mut self, pid: Pid) -> Result<Vec<Tid>> {
        self.sideband.sweep();
        if self.options.stays_untraced {
            return self.listen_to(pid);
        }
        let mut tids = Vec::new();
        while self.tracer.seize_threads(pid)? {
            tids = self.living_threads(pid);
            tids.retain(|&tid| self.tracer.hold(tid) || self.tracer.knows(tid));
        }
        self.cover_held(pid, &tids);
        Ok(tids)
    }

    fn awaits_processes(&self) -> bool {
        self.cgroup.is_some()
    }

    fn rely_on_tracing(&mut self) {
        self.options.stays_untraced = false;
        self.endings.forget(|pid| self.tracer.traces_process(pid));
    }

    fn has_loaded_program(&self, pid: Pid) -> bool {
        procfs::has_loaded_program(pid)
    }

    fn comm(&self, tid: Tid) -> Option<Comm> {
        procfs::Stat::read(tid).ok().map(|stat| stat.comm)
    }

    fn kernel(&self) -> Option<Rc<Kernel>> {
        let ProcessOptions { kernel_files, open_kernel_memory, images, .. } = &self.options;
        let open = || Kernel::open(kernel_files, true, true, open_kernel_memory(), &images.search);
        self.kernel.get_or_init(|| open().ok().map(Rc::new)).clone()
    }

    fn note_program(&mut self, pid: Pid, space: &AddressSpace) {
        if !self.options.stays_untraced
            && self.tracer.traces_process(pid)
            && let Some(executable) = space.mappings().holding(space.loader().entry)
            && let Some(ptrace_use) = permissions::ptrace_use(pid, executable)
        {
            self.tracer.expect_ptrace(pid, ptrace_use);
        }
    }

    fn threads(&mut self) -> &mut dyn ThreadControl {
        &mut self.tracer
    }

    fn threads_ref(&self) -> &dyn ThreadControl {
        &self.tracer
    }
}
