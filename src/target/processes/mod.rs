//! Live processes as an [`Inferior`].
//!
//! Events come from two sources: from ptrace while the processes are traced, and from perf's side band
//! wherever perf is allowed. For a traced process, ptrace is the authority on forks, execs and exits, and the
//! side band adds mappings and names. An untraced process has only the side band, and `/proc` to confirm its
//! end. [`Processes`] merges the two, so that each thing that happens is reported once. Keeping the list of
//! threads is left to [`Tasks`](super::Tasks).

mod cgroup;
mod endings;
mod outsiders;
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

/// How long an attach waits without progress for a thread to be seized or to stop.
const ATTACH_PATIENCE: Duration = Duration::from_secs(3);
/// How often the threads of an untraced process are listed again while new ones keep appearing.
const LISTING_ATTEMPTS: usize = 50;

pub struct ProcessOptions {
    pub images: Images,
    pub kernel_files: KernelFiles,
    /// Opens the kernel's memory, which is done only if a kernel frame has to be named.
    pub open_kernel_memory: fn() -> Memory,
    pub follows_forks: bool,
    pub has_perf: bool,
    /// Whether the threads run untraced once they are armed. An attach then does not hold them at all.
    pub stays_untraced: bool,
}

/// The processes that an attach has found.
#[derive(Default)]
pub struct Attached {
    /// The processes that the user has named.
    pub required: Vec<Pid>,
    /// The threads of all the processes, named or not.
    pub threads: Vec<(Pid, Tid)>,
    pub remarks: Vec<Remark>,
}

pub struct Processes {
    options: ProcessOptions,
    tracer: Tracer,
    sideband: Sideband,
    /// The kernel's symbols, which are read at the first trap in a syscall.
    kernel: OnceCell<Option<Rc<Kernel>>>,
    /// Each traced child that only the side band has reported so far, with its parent.
    expected: FxHashMap<Tid, Tid>,
    endings: Endings,
    outsiders: outsiders::Outsiders,
    /// Whether the command is one of several runs that get the same random bytes.
    is_repeated: bool,
    cgroup: Option<Cgroup>,
}

impl Processes {
    pub fn new(tracer: Tracer, options: ProcessOptions) -> Self {
        let sideband = if options.has_perf { Sideband::new() } else { Sideband::default() };
        let (kernel, expected, endings, outsiders, cgroup) = Default::default();
        Self { options, tracer, sideband, kernel, expected, endings, outsiders, is_repeated: false, cgroup }
    }

    /// Starts `command`, and leaves it held at its first instruction.
    pub fn launch(&mut self, command: &[OsString], how: &super::Launch) -> Result<Pid> {
        let pid = self.tracer.launch(command, how)?;
        self.cover(pid, &[pid.leader()]);
        self.is_repeated = how.tape.is_some();
        if !self.options.has_perf && self.options.follows_forks {
            self.outsiders.traced_children = Some(FxHashSet::default());
        }
        Ok(pid)
    }

    /// Attaches to the selected processes. Unless they are to stay untraced, their threads are left held, and
    /// so are those of any child that was forked meanwhile. Only a failure for a named process is an error.
    pub fn attach(&mut self, selection: Selection) -> Result<Attached> {
        let mut attached =
            Attached { remarks: selection.remarks(self.options.follows_forks), ..Attached::default() };
        let (mut generation, mut seen) = (selection.initial_processes(), FxHashSet::default());
        while !generation.is_empty() {
            generation.retain(|&pid| seen.insert(pid));
            for &pid in &generation {
                // A child that was forked a moment ago is reported by the record of its fork.
                let is_just_forked = |child| child == pid.leader();
                if self.options.follows_forks && self.sideband.children_so_far().any(is_just_forked) {
                    continue;
                }
                let is_named = selection.are_required && selection.named.contains(&pid);
                if is_named {
                    attached.required.push(pid);
                }
                match if self.options.stays_untraced { self.listen_to(pid) } else { self.seize(pid) } {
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

    /// Seizes and holds every thread of `pid`. No thread is returned, because more can come and go until the
    /// whole attach is over, when the tracer has the list.
    fn seize(&mut self, pid: Pid) -> Result<Vec<Tid>> {
        // A thread that was being made while its parent was seized shows up only in a later listing.
        let start = Instant::now();
        while self.tracer.seize_threads(pid)?
            || !self.tracer.traces_process(pid)
                && procfs::live_thread(pid).is_some()
                && start.elapsed() < ATTACH_PATIENCE
        {
            self.hold_all(pid);
        }
        Ok(Vec::new())
    }

    /// Opens the side band on held threads. If it is incomplete, notes which children they have already, so
    /// that a search does not take those for outsiders.
    fn cover_held(&mut self, pid: Pid, tids: &[Tid]) {
        self.cover(pid, tids);
        if !self.sideband.is_complete() {
            self.outsiders.known.extend(tids.iter().flat_map(|&tid| procfs::children(tid)).map(Pid::leader));
        }
    }

    /// Follows a process through the side band alone, and returns its threads.
    fn listen_to(&mut self, pid: Pid) -> Result<Vec<Tid>> {
        // A thread that calls exec takes its leader's number, and so can pass for one that is covered.
        for _ in 0..LISTING_ATTEMPTS {
            self.cover_process(pid)?;
            if !self.sideband.has_lost_track_of(pid) {
                break;
            }
            self.sideband.uncover(pid);
        }
        self.endings.poll(pid);
        Ok(self.living_threads(pid))
    }

    /// Opens the side band on each thread that is not known to have inherited it, until no new thread turns
    /// up.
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

    /// Stops every traced thread during an attach. The stops are consumed here, and the threads stay held.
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
        for record in self.sideband.read() {
            let time = record.time;
            events.extend(self.event_of(record).map(|event| (time, event)));
        }
    }

    /// The event that a record stands for, or `None` if ptrace reports it or it is about an unwanted child.
    fn event_of(&mut self, SidebandRecord { time, pid, event }: SidebandRecord) -> Option<TargetEvent> {
        let is_traced = !self.options.stays_untraced;
        match event {
            TargetEvent::Cloned { parent_pid, parent, child, .. } => {
                let is_parent_traced = self.tracer.traces_process(parent_pid);
                if pid != parent_pid && !self.options.follows_forks
                    || is_parent_traced && self.tracer.knows(child)
                {
                    return None;
                }
                if is_parent_traced && procfs::is_own_tracee(child) {
                    self.expected.insert(child, parent);
                    return None;
                }
                if is_traced {
                    return if is_parent_traced { self.outsiders.report(pid, child) } else { None };
                }
                // The exit of an untraced child may have no record: a child that is forked while the side
                // band is being opened inherits it for some CPUs only. So the child is also polled, until a
                // record comes.
                if pid != parent_pid {
                    self.endings.poll(pid);
                }
            }
            TargetEvent::Exec { .. } if self.tracer.traces_process(pid) => {
                return Some(TargetEvent::ExecBegan(pid));
            }
            TargetEvent::Exec { .. } if is_traced => return None,
            TargetEvent::ThreadExited(tid) if is_traced => {
                self.outsiders.known.remove(&tid);
                return None;
            }
            TargetEvent::ThreadExited(tid) if self.tracer.command != Some(pid) => {
                self.endings.thread_exited(pid, tid, time)
            }
            _ => {}
        }
        Some(event)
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
            // A parent that is killed inside `fork` never reports its child, so the child is adopted here.
            Some(&TargetEvent::Stopped { tid, reason: StopReason::Exiting { .. } }) => {
                for (child, _) in self.expected.extract_if(|_, parent| *parent == tid) {
                    events.splice(first..first, self.tracer.adopt_child(tid, child, false));
                }
            }
            _ => {}
        }
        for index in first..events.len() {
            if let TargetEvent::LetGo { pid, .. } = events[index] {
                self.outsiders.known.extend(procfs::threads(pid).unwrap_or_default());
                // The end of the launched command comes with its status, as that is tripline's own child.
                if self.tracer.command != Some(pid) {
                    self.endings.poll(pid);
                }
            }
            let escaped = self.outsiders.find_in(&events[index]);
            events.extend(escaped);
        }
    }

    fn read_records(&mut self, events: &mut Vec<(u64, TargetEvent)>) {
        self.take_records(events);
        // The end of an untraced process is stamped with the time of its last exit record. If ends waited for
        // a tick instead, the dead would make ticks slower and so rarer, and would pile up.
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
            // A traced process's child is reported by its parent's stop.
            let is_outside = |pid: &Pid| !procfs::is_own_tracee(pid.leader());
            let (newcomers, failure) = cgroup.newcomers(true, procfs::has_loaded_program);
            events.extend(newcomers.into_iter().filter(is_outside).map(TargetEvent::Appeared));
            events.extend(failure.map(|error| TargetEvent::Unlisted(error.to_string())));
        }
        if !self.sideband.is_complete() {
            self.outsiders.search(&self.tracer, self.options.follows_forks, events);
        }
    }

    fn wait(&mut self, also: &[BorrowedFd], milliseconds: u8) {
        signals::sleep(also, milliseconds);
    }

    fn open_space(&mut self, tid: Tid, at_exec: bool) -> Result<AddressSpace> {
        if at_exec
            && self.tracer.knows(tid)
            && let Some(refusal) = permissions::privilege_refusal(tid, self.is_repeated)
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

    fn program(&self, tid: Tid) -> Option<super::ProgramInfo> {
        let command_line = std::fs::read(format!("/proc/{tid}/cmdline")).ok()?;
        Some(super::ProgramInfo {
            path: procfs::program(tid)?,
            auxiliary: procfs::auxiliary_vector(tid),
            command_line,
        })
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
