//! The running kernel as an [`Inferior`].
//!
//! The contexts of a kernel watch are the CPUs. Polling finds the CPUs and the modules that come and go. The
//! side band of every CPU reports all processes, which are followed only to name the user frames of their
//! hits. No thread is ever held.

use crate::model::{Comm, Error, Pid, Result, Tid, Trap};
use crate::sys::perf::{self, PerfEvent};
use crate::sys::{monotonic_ns, signals};
use crate::target::procfs::{self, Mapping};
use crate::target::sideband::{Sideband, SidebandRecord};
use crate::target::{
    AddressSpace, Images, Inferior, Kernel, KernelFiles, Memory, TargetEvent, ThreadControl, Tracer,
};
use perf_event_open_sys::bindings as abi;
use std::cell::RefCell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

/// How many of tripline's latest reads of kernel memory are remembered, to recognize their traps.
const REMEMBERED_READS: usize = 4096;

/// A perf event that only counts time on one CPU. A CPU that goes offline stops it together with its
/// breakpoints, so the sentinel shows that even if the CPU is back before anyone looks.
struct Sentinel {
    event: PerfEvent,
    time_enabled: u64,
}

impl Sentinel {
    fn open(cpu: u32) -> nix::Result<Self> {
        let mut attributes = perf::dummy();
        attributes.read_format = abi::PERF_FORMAT_TOTAL_TIME_ENABLED.into();
        PerfEvent::open(&attributes, -1, cpu as i32).map(|event| Self { event, time_enabled: 0 })
    }

    /// Whether the event still counts. Its time must move between two reads now, since it may have stopped at
    /// any moment after the previous call.
    fn is_running(&mut self) -> bool {
        let looks = [(); 2].map(|()| self.event.time_enabled().unwrap_or(0));
        let mut is_running = looks[1] > looks[0];
        if !is_running && looks[0] > self.time_enabled {
            // A coarse clock may not have ticked.
            std::thread::sleep(std::time::Duration::from_millis(12));
            is_running = self.event.time_enabled().is_ok_and(|time| time > looks[1]);
        }
        self.time_enabled = looks[1];
        is_running
    }
}

pub struct Machine {
    images: Images,
    kernel: Rc<Kernel>,
    /// A tracer that traces nothing, and only waits for the command that runs beside the watch.
    tracer: Tracer,
    sideband: Sideband,
    cpus: BTreeMap<u32, Option<Sentinel>>,
    /// The name and the address of each module, as of the last survey.
    modules: Vec<(String, String)>,
    /// The spans of time in which tripline was reading the kernel's memory, oldest first.
    own_reads: Rc<RefCell<VecDeque<RangeInclusive<u64>>>>,
    own_comm: Option<Comm>,
}

impl Machine {
    /// `needs_names` is false when only raw addresses will be watched.
    pub fn open(images: Images, files: &KernelFiles, memory: Memory, needs_names: bool) -> Result<Self> {
        let own_reads = Rc::<RefCell<VecDeque<_>>>::default();
        let log = own_reads.clone();
        let timed = memory.observed(move |read| {
            let start = monotonic_ns();
            read();
            let mut log = log.borrow_mut();
            if log.len() == REMEMBERED_READS {
                log.pop_front();
            }
            log.push_back(start..=monotonic_ns());
        });
        let kernel = Kernel::open(files, true, !needs_names, timed, &images.search)?.into();
        let cpus = procfs::online_cpus();
        Ok(Self {
            images,
            kernel,
            tracer: Tracer::default(),
            sideband: Sideband::of_cpus(&cpus),
            cpus: cpus.into_iter().map(|cpu| (cpu, Sentinel::open(cpu).ok())).collect(),
            modules: Kernel::module_list(),
            own_reads,
            own_comm: procfs::Stat::read(procfs::own_tid()).ok().map(|stat| stat.comm),
        })
    }

    pub fn space(&self) -> AddressSpace {
        AddressSpace::of_kernel(&self.images, self.kernel.clone())
    }

    pub fn cpus(&self) -> Vec<u32> {
        self.cpus.keys().copied().collect()
    }

    fn survey_cpus(&mut self, events: &mut Vec<TargetEvent>) {
        let online = procfs::online_cpus();
        let went = self.cpus.extract_if(.., |cpu, sentinel| {
            !online.contains(cpu) || sentinel.as_mut().is_some_and(|sentinel| !sentinel.is_running())
        });
        events.extend(went.map(|(cpu, _)| TargetEvent::CpuOffline(cpu)));
        for cpu in online {
            if let Entry::Vacant(entry) = self.cpus.entry(cpu) {
                entry.insert(Sentinel::open(cpu).ok());
                self.sideband.cover_cpu(cpu);
                events.push(TargetEvent::CpuOnline(cpu));
            }
        }
    }

    fn survey_modules(&mut self, events: &mut Vec<TargetEvent>) {
        let modules = Kernel::module_list();
        if modules != self.modules {
            let before = std::mem::replace(&mut self.modules, modules).into_iter();
            let unloaded = before.filter(|module| !self.modules.contains(module)).map(|(name, _)| name);
            events.push(TargetEvent::ModulesChanged { unloaded: unloaded.collect() });
        }
    }
}

impl Inferior for Machine {
    fn now(&self) -> u64 {
        monotonic_ns()
    }

    fn poll_stop(&mut self, events: &mut Vec<TargetEvent>) {
        self.tracer.poll(events);
    }

    fn read_records(&mut self, events: &mut Vec<(u64, TargetEvent)>) {
        for SidebandRecord { time, pid, event } in self.sideband.read() {
            let is_leaders_exit = matches!(event, TargetEvent::ThreadExited(tid) if tid == pid.leader());
            events.push((time, event));
            if is_leaders_exit {
                events.push((time, TargetEvent::ProcessExited { pid, exit: None }));
            }
        }
    }

    fn survey(&mut self, events: &mut Vec<TargetEvent>) {
        self.survey_cpus(events);
        self.survey_modules(events);
    }

    fn wait(&mut self, also: &[BorrowedFd], milliseconds: u8) {
        signals::sleep(also, milliseconds);
    }

    fn open_space(&mut self, tid: Tid, _: bool) -> Result<AddressSpace> {
        Ok(self.blank_space(tid))
    }

    fn blank_space(&self, tid: Tid) -> AddressSpace {
        AddressSpace::bare(&self.images, tid, Memory::default())
    }

    fn open_memory(&self, _: Tid) -> Result<Memory> {
        Err(Error::new("a process's memory is not read while the kernel is watched"))
    }

    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>> {
        procfs::mappings(tid).ok().filter(|all| !all.is_empty())
    }

    fn reports_mappings(&self) -> bool {
        self.sideband.is_complete()
    }

    fn living_threads(&self, _: Pid) -> Vec<Tid> {
        Vec::new()
    }

    fn comm(&self, tid: Tid) -> Option<Comm> {
        procfs::Stat::read(tid).ok().map(|stat| stat.comm)
    }

    fn kernel(&self) -> Option<Rc<Kernel>> {
        Some(self.kernel.clone())
    }

    fn is_own_read(&self, trap: &Trap) -> bool {
        // BPF numbers processes as the first pid namespace does, which need not be tripline's.
        let is_own_task = trap.pid == procfs::own_pid() || trap.comm == self.own_comm;
        is_own_task && self.own_reads.borrow().iter().rev().any(|read| read.contains(&trap.time_ns))
    }

    fn threads(&mut self) -> &mut dyn ThreadControl {
        &mut self.tracer
    }

    fn threads_ref(&self) -> &dyn ThreadControl {
        &self.tracer
    }
}
