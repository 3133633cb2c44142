//! Reads perf's *side band*: the kernel's running record of mappings, forks, execs and exits.
//!
//! A trap is explained some time after it happened. The side band has the same clock as the traps, so a frame
//! can be named by what was mapped at that time. It is also the only source of events for a process that is
//! not traced.
//!
//! Each CPU has one ring, to which the events of all followed threads write. A record is translated into the
//! [`TargetEvent`] that it means for an untraced process. Dropping what ptrace reports too is left to the
//! caller.

use super::TargetEvent;
use super::procfs::{self, FileId, Mapping};
use crate::model::Words;
use crate::model::{Addr, AddrRange, Comm, Pid, Tid, until_nul};
use crate::sys::monotonic_ns;
use crate::sys::perf::{self, Attributes, PerfEvent, Ring};
use perf_event_open_sys::bindings as abi;
use std::collections::BTreeMap;

/// The limit on perf events, one for each thread and CPU, where the side band is not essential.
const MAX_EVENTS: usize = 256;

pub struct SidebandRecord {
    pub time: u64,
    /// The process that the event is about, or 0 for [`TargetEvent::RecordsLost`].
    pub pid: Pid,
    pub event: TargetEvent,
}

#[derive(Default)]
pub struct Sideband {
    /// Each CPU's ring, and the event that it belongs to.
    rings: BTreeMap<u32, (Ring, PerfEvent)>,
    /// The events that write to the rings, each with the process that it was opened on and its CPU.
    events: Vec<(Pid, u32, PerfEvent)>,
    /// False once a thread or a CPU could not be followed. A side band that is not in use is incomplete.
    complete: bool,
    /// The records that have been taken from the rings, and not returned yet.
    waiting: Vec<SidebandRecord>,
}

/// The bytes of each CPU's ring. A plain user's rings count against the limit on locked memory.
pub fn sideband_ring_size() -> usize {
    if procfs::has_capability(procfs::CAP_SYS_ADMIN) { 512 << 10 } else { 128 << 10 }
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
    /// A side band that follows nothing yet. The default one is for a user without perf, and is never
    /// complete.
    pub fn new() -> Self {
        Self { complete: true, ..Self::default() }
    }

    /// Follows these threads and all that descend from them. Threads that would take too many descriptors are
    /// left out. If the side band is `essential`, it may take half of all descriptors.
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
                    .and_then(|event| event.redirect_to(owner).map(|()| event))
                {
                    Ok(event) => self.events.push((pid, cpu, event)),
                    Err(errno) => self.complete &= errno == nix::Error::ESRCH,
                }
            }
        }
    }

    /// Closes the events that were opened on the threads of `pid`.
    pub fn uncover(&mut self, pid: Pid) {
        self.events.retain(|(opened_on, ..)| *opened_on != pid);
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

    /// Follows everything that runs on a CPU, with a new ring. A CPU that was offline has lost its event.
    pub fn cover_cpu(&mut self, cpu: u32) {
        self.drain();
        self.rings.remove(&cpu);
        self.add_ring(PerfEvent::open(&attributes(), -1, cpu as i32), cpu);
    }

    fn add_ring(&mut self, event: nix::Result<PerfEvent>, cpu: u32) {
        let ring = event.ok().and_then(|event| Some((Ring::map(&event, sideband_ring_size()).ok()?, event)));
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
        self.waiting.iter().filter_map(|record| match record.event {
            TargetEvent::Cloned { child, .. } => Some(child),
            _ => None,
        })
    }

    /// Whether, on some CPU, every event that was opened on `pid` has ended together with all its inherited
    /// copies.
    pub fn has_lost_track_of(&self, pid: Pid) -> bool {
        let is_covered = |&cpu: &u32| {
            self.events
                .iter()
                .any(|(own_pid, own_cpu, event)| (*own_pid, *own_cpu) == (pid, cpu) && !event.has_ended())
        };
        self.complete && !self.rings.keys().all(is_covered)
    }

    /// Whether nothing had to be left out.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// The records that the kernel has written since the last call, in the order of time.
    pub fn read(&mut self) -> Vec<SidebandRecord> {
        self.drain();
        let mut records = std::mem::take(&mut self.waiting);
        if !records.is_empty() {
            let now = monotonic_ns();
            records.sort_by_key(|record| record.time);
            records.iter_mut().for_each(|record| record.time = now.min(record.time));
        }
        records
    }
}

/// Translates one record. The layouts are those of perf_event_open(2), each with the time as its last word.
/// An exec gives two events: the new name, and then the exec.
fn parse(kind: u32, misc: u16, body: &[u8]) -> Option<impl Iterator<Item = SidebandRecord>> {
    let (body, time) = body.split_last_chunk()?;
    let (mut words, time, mut exec) = (Words(body), u64::from_le_bytes(*time), None);
    let (pid, event) = match kind {
        abi::PERF_RECORD_MMAP2 => {
            let ((pid, _), addr, len, offset) = (words.pair()?, words.next()?, words.next()?, words.next()?);
            let (device, inode, _generation) = (words.next()?, words.next()?, words.next()?);
            let (protection, flags) = words.pair()?;
            let shared = flags & libc::MAP_SHARED != 0;
            let mapping = Mapping {
                is_guard: false,
                range: AddrRange { addr: Addr::new(addr), len },
                offset: if inode == 0 && !shared { 0 } else { offset },
                writable: protection & libc::PROT_WRITE != 0,
                executable: protection & libc::PROT_EXEC != 0,
                shared,
                file: FileId { device: device.rotate_left(32), inode },
                path: Mapping::path_from(until_nul(words.0)),
            };
            (Pid(pid), TargetEvent::Mapped { pid: Pid(pid), mapping })
        }
        abi::PERF_RECORD_FORK => {
            let ((pid, parent_pid), (child, parent)) = (words.pair()?, words.pair()?);
            let ([pid, parent_pid], [child, parent]) = ([pid, parent_pid].map(Pid), [child, parent].map(Tid));
            let shares_memory = pid == parent_pid;
            (pid, TargetEvent::Cloned { parent_pid, parent, pid, child, shares_memory, traced: false })
        }
        abi::PERF_RECORD_EXIT => (Pid(words.pair()?.0), TargetEvent::ThreadExited(Tid(words.pair()?.0))),
        abi::PERF_RECORD_COMM => {
            let (pid, tid) = words.pair()?;
            if u32::from(misc) & abi::PERF_RECORD_MISC_COMM_EXEC != 0 {
                exec = Some(TargetEvent::Exec { pid: Pid(pid), traced: false });
            }
            (Pid(pid), TargetEvent::Renamed { tid: Tid(tid), comm: Comm::new(until_nul(words.0)) })
        }
        abi::PERF_RECORD_LOST => (Pid(0), TargetEvent::RecordsLost),
        _ => return None,
    };
    Some(std::iter::once(event).chain(exec).map(move |event| SidebandRecord { time, pid, event }))
}
