//! The kernel's running account of mappings, forks and execs. Hits are explained some time after
//! they happen, and this tells what was mapped at that time.

use super::Words;
use super::procfs::{self, Mapping};
use crate::model::{AddrRange, until_nul};
use crate::sys::perf::{self, PerfEvent, Ring};
use perf_event_open_sys::bindings as abi;
use std::collections::VecDeque;

/// Threads times CPUs may not take more descriptors than this.
const MAX_EVENTS: usize = 256;

#[derive(Debug)]
pub enum SidebandRecord {
    Mapped {
        pid: i32,
        mapping: Mapping,
    },
    /// A new thread; or, if `pid` is not `parent_pid`, a new process.
    Spawned {
        pid: i32,
        tid: i32,
        parent_pid: i32,
        parent_tid: i32,
    },
    Renamed {
        pid: i32,
        tid: i32,
        comm: [u8; 16],
        by_exec: bool,
    },
    Ended {
        pid: i32,
        tid: i32,
    },
    Overflowed,
}

#[derive(Default)]
pub struct Sideband {
    rings: Vec<Ring>,
    events: Vec<PerfEvent>,
    waiting: VecDeque<(u64, SidebandRecord)>,
    /// Every thread is covered, so mappings need not be read from `/proc`.
    pub complete: bool,
}

impl Sideband {
    /// Follows these threads and all that descend from them; `-1` follows the whole machine.
    /// What cannot be opened is left out, and shows in `complete`.
    pub fn open(tids: &[i32]) -> Self {
        let mut attributes = perf::attributes(abi::PERF_TYPE_SOFTWARE);
        attributes.config = abi::PERF_COUNT_SW_DUMMY.into();
        attributes.sample_type = abi::PERF_SAMPLE_TIME.into();
        attributes.set_sample_id_all(1);
        attributes.set_exclude_kernel(1);
        attributes.set_inherit((tids != [-1]).into());
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_mmap_data((tids != [-1]).into());
        attributes.set_task(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        let cpus = procfs::online_cpus();
        let covered = tids.len().min((MAX_EVENTS / cpus.len()).max(1));
        let ring_size = if procfs::has_capability(procfs::CAP_SYS_ADMIN) { 512 << 10 } else { 128 << 10 };
        let mut notices = Self::default();
        for cpu in cpus.iter().map(|&cpu| cpu as i32) {
            let mut events =
                tids[..covered].iter().filter_map(|&tid| PerfEvent::open(&attributes, tid, cpu).ok());
            let Some(owner) = events.next() else { break };
            let Ok(ring) = Ring::map(&owner, ring_size) else { break };
            notices.events.extend(events.filter(|event| event.redirect_to(&owner).is_ok()));
            notices.events.push(owner);
            notices.rings.push(ring);
        }
        notices.complete = notices.events.len() == tids.len() * cpus.len();
        notices
    }

    /// Takes in what the kernel has written since the last call.
    pub fn poll(&mut self) {
        let before = self.waiting.len();
        for ring in &mut self.rings {
            ring.drain(|kind, misc, body| self.waiting.extend(parse(kind, misc, body)));
        }
        if self.waiting.len() > before {
            self.waiting.make_contiguous().sort_by_key(|&(time, _)| time);
        }
    }

    /// The oldest notice, if it is no later than `time`.
    pub fn next_until(&mut self, time: u64) -> Option<SidebandRecord> {
        self.waiting.pop_front_if(|(at, _)| *at <= time).map(|(_, notice)| notice)
    }
}

fn parse(kind: u32, misc: u16, body: &[u8]) -> Option<(u64, SidebandRecord)> {
    let (body, time) = body.split_last_chunk()?;
    let mut words = Words(body);
    let notice = match kind {
        abi::PERF_RECORD_MMAP2 => {
            let ((pid, _), addr, len, offset) = (words.pair()?, words.next()?, words.next()?, words.next()?);
            let (device, inode, _, (protection, _)) =
                (words.next()?, words.next()?, words.next()?, words.pair()?);
            let mapping = Mapping {
                range: AddrRange { addr, len },
                offset: if inode == 0 { 0 } else { offset },
                executable: protection & libc::PROT_EXEC != 0,
                file: (device.rotate_left(32), inode),
                path: Mapping::path_from(until_nul(words.0)),
            };
            SidebandRecord::Mapped { pid, mapping }
        }
        abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => {
            let ((pid, parent_pid), (tid, parent_tid)) = (words.pair()?, words.pair()?);
            match kind {
                abi::PERF_RECORD_FORK => SidebandRecord::Spawned { pid, tid, parent_pid, parent_tid },
                _ => SidebandRecord::Ended { pid, tid },
            }
        }
        abi::PERF_RECORD_COMM => {
            let ((pid, tid), comm) = (words.pair()?, procfs::padded_comm(until_nul(words.0)));
            SidebandRecord::Renamed {
                pid,
                tid,
                comm,
                by_exec: u32::from(misc) & abi::PERF_RECORD_MISC_COMM_EXEC != 0,
            }
        }
        abi::PERF_RECORD_LOST => SidebandRecord::Overflowed,
        _ => return None,
    };
    Some((u64::from_le_bytes(*time), notice))
}
