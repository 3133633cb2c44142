//! perf's side band: the kernel's running account of mappings, forks, execs and exits. Traps are
//! explained some time after they happen, and this tells what was mapped at that time.

use super::procfs::{self, FileId, Mapping};
use super::{TargetEvent, Words};
use crate::model::{Addr, AddrRange, Comm, Pid, Tid, until_nul};
use crate::sys::monotonic_ns;
use crate::sys::perf::{self, Attributes, PerfEvent, Ring};
use perf_event_open_sys::bindings as abi;
use std::collections::BTreeMap;

/// Where the records are only a help, threads times CPUs may not take more descriptors than this.
const MAX_EVENTS: usize = 256;

#[derive(Debug)]
pub enum SidebandRecord {
    Mmap {
        pid: Pid,
        mapping: Mapping,
    },
    /// A new thread; or, if `pid` is not `parent_pid`, a new process.
    Fork {
        parent_pid: Pid,
        parent: Tid,
        pid: Pid,
        child: Tid,
    },
    Comm {
        tid: Tid,
        comm: Comm,
    },
    /// It follows the [`Comm`](Self::Comm) that names the new program.
    Exec {
        pid: Pid,
    },
    Exit {
        pid: Pid,
        tid: Tid,
    },
    Lost,
}

/// What a record means where nothing is traced.
impl From<SidebandRecord> for TargetEvent {
    fn from(record: SidebandRecord) -> Self {
        match record {
            SidebandRecord::Mmap { pid, mapping } => Self::Mapped { pid, mapping },
            SidebandRecord::Fork { parent_pid, parent, pid, child } => Self::Cloned {
                parent_pid,
                parent,
                pid,
                child,
                shares_memory: pid == parent_pid,
                traced: false,
            },
            SidebandRecord::Comm { tid, comm } => Self::Renamed { tid, comm },
            SidebandRecord::Exec { pid } => Self::Exec { pid, traced: false },
            SidebandRecord::Exit { tid, .. } => Self::ThreadExited(tid),
            SidebandRecord::Lost => Self::RecordsLost,
        }
    }
}

#[derive(Default)]
pub struct Sideband {
    /// Each CPU's ring, and the event that it belongs to.
    rings: BTreeMap<u32, (Ring, PerfEvent)>,
    /// The events that write to them, each with the process that it was opened on and its CPU.
    events: Vec<(Pid, u32, PerfEvent)>,
    complete: bool,
    /// Taken from the rings, and not yet handed out.
    waiting: Vec<(u64, SidebandRecord)>,
}

fn attributes() -> Attributes {
    let mut attributes = perf::dummy();
    attributes.sample_type = abi::PERF_SAMPLE_TIME.into();
    attributes.set_sample_id_all(1);
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes.set_task(1);
    attributes.set_comm(1);
    attributes.set_comm_exec(1);
    attributes
}

impl Sideband {
    /// One that follows nothing yet.
    pub fn new() -> Self {
        Self { complete: true, ..Self::default() }
    }

    /// Follows these threads and all that descend from them. Unless it is `essential`, it leaves
    /// out those that would take too many descriptors.
    pub fn cover_threads(&mut self, pid: Pid, tids: &[Tid], essential: bool) {
        let (cpus, mut attributes) = (procfs::present_cpus(), attributes());
        let descriptors = if essential { crate::sys::descriptor_limit() as usize / 2 } else { MAX_EVENTS };
        let room = descriptors.max(cpus.len()).saturating_sub(self.events.len()) / cpus.len();
        self.complete &= tids.len() <= room;
        attributes.set_inherit(1);
        attributes.set_mmap_data(1);
        for cpu in cpus {
            // The ring must outlast any one thread of the target.
            if !self.rings.contains_key(&cpu) {
                self.add_ring(PerfEvent::open(&perf::dummy(), 0, cpu as i32), cpu);
            }
            let Some((_, owner)) = self.rings.get(&cpu) else { continue };
            for tid in tids.iter().take(room) {
                match PerfEvent::open(&attributes, tid.0, cpu as i32)
                    .and_then(|it| it.redirect_to(owner).map(|()| it))
                {
                    Ok(event) => self.events.push((pid, cpu, event)),
                    Err(errno) => self.complete &= errno == nix::Error::ESRCH,
                }
            }
        }
    }

    pub fn uncover(&mut self, pid: Pid) {
        self.events.retain(|(its, ..)| *its != pid);
    }

    /// Closes the events that nothing can write to any more.
    pub fn sweep(&mut self) {
        self.events.retain(|(.., event)| !event.has_ended());
    }

    /// Follows everything that runs on these CPUs.
    pub fn of_cpus(cpus: &[u32]) -> Self {
        let mut sideband = Self::new();
        for &cpu in cpus {
            sideband.cover_cpu(cpu);
        }
        sideband
    }

    pub fn cover_cpu(&mut self, cpu: u32) {
        self.drain();
        self.rings.remove(&cpu);
        self.add_ring(PerfEvent::open(&attributes(), -1, cpu as i32), cpu);
    }

    fn add_ring(&mut self, event: nix::Result<PerfEvent>, cpu: u32) {
        let size = if procfs::has_capability(procfs::CAP_SYS_ADMIN) { 512 << 10 } else { 128 << 10 };
        let ring = event.ok().and_then(|event| Some((Ring::map(&event, size).ok()?, event)));
        self.complete &= ring.is_some();
        self.rings.extend(ring.map(|ring| (cpu, ring)));
    }

    fn drain(&mut self) {
        for (ring, _) in self.rings.values_mut() {
            ring.drain(|kind, misc, body| self.waiting.extend(parse(kind, misc, body).into_iter().flatten()));
        }
    }

    /// The new threads and processes in the records that have yet to be [read](Self::read).
    pub fn children_so_far(&mut self) -> impl Iterator<Item = Tid> {
        self.drain();
        self.waiting.iter().filter_map(|(_, record)| match record {
            SidebandRecord::Fork { child, .. } => Some(*child),
            _ => None,
        })
    }

    /// Whether on some CPU every thread of `pid` that was followed has gone, and left no heir.
    pub fn is_deaf_to(&self, pid: Pid) -> bool {
        let is_heard =
            |cpu: &u32| self.events.iter().any(|it| (it.0, it.1) == (pid, *cpu) && !it.2.has_ended());
        self.complete && !self.rings.keys().all(is_heard)
    }

    /// Whether nothing had to be left out.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// What the kernel has written since the last call, in the order of time.
    pub fn read(&mut self) -> Vec<(u64, SidebandRecord)> {
        self.drain();
        let mut records = std::mem::take(&mut self.waiting);
        if !records.is_empty() {
            let now = monotonic_ns();
            records.sort_by_key(|&(time, _)| time);
            for (time, _) in &mut records {
                *time = now.min(*time);
            }
        }
        records
    }
}

/// The layouts are those of perf_event_open(2), each with the time as its last word.
fn parse(kind: u32, misc: u16, body: &[u8]) -> Option<impl Iterator<Item = (u64, SidebandRecord)>> {
    let (body, time) = body.split_last_chunk()?;
    let (mut words, time, mut exec) = (Words(body), u64::from_le_bytes(*time), None);
    let record = match kind {
        abi::PERF_RECORD_MMAP2 => {
            let ((pid, _), addr, len, offset) = (words.pair()?, words.next()?, words.next()?, words.next()?);
            let (device, inode, _generation) = (words.next()?, words.next()?, words.next()?);
            let (protection, flags) = words.pair()?;
            let shared = flags & libc::MAP_SHARED != 0;
            let mapping = Mapping {
                range: AddrRange { addr: Addr::new(addr), len },
                offset: if inode == 0 && !shared { 0 } else { offset },
                writable: protection & libc::PROT_WRITE != 0,
                executable: protection & libc::PROT_EXEC != 0,
                shared,
                file: FileId { device: device.rotate_left(32), inode },
                path: Mapping::path_from(until_nul(words.0)),
            };
            SidebandRecord::Mmap { pid: Pid(pid), mapping }
        }
        abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => {
            let ((pid, parent_pid), (tid, parent)) = (words.pair()?, words.pair()?);
            let (pid, tid) = (Pid(pid), Tid(tid));
            match kind {
                abi::PERF_RECORD_EXIT => SidebandRecord::Exit { pid, tid },
                _ => {
                    SidebandRecord::Fork { parent_pid: Pid(parent_pid), parent: Tid(parent), pid, child: tid }
                }
            }
        }
        abi::PERF_RECORD_COMM => {
            let (pid, tid) = words.pair()?;
            if u32::from(misc) & abi::PERF_RECORD_MISC_COMM_EXEC != 0 {
                exec = Some(SidebandRecord::Exec { pid: Pid(pid) });
            }
            SidebandRecord::Comm { tid: Tid(tid), comm: Comm::new(until_nul(words.0)) }
        }
        abi::PERF_RECORD_LOST => SidebandRecord::Lost,
        _ => return None,
    };
    Some(std::iter::once(record).chain(exec).map(move |record| (time, record)))
}
