//! Turns a write to protected pages into an observation: which bytes of each instance on those pages it has written,
//! and which have changed meanwhile in some other way.
//!
//! `pages` says what it knows of the write as a whole. Where the instruction or syscall gives the written bytes,
//! those count even if they kept their value. Otherwise the write is taken to span the bytes that changed or faulted,
//! which is a heuristic. Judging each run is left to `hits`.

use super::pages::{PageWrite, Writer, page_len};
use crate::arming::source::{AccessedInstance, ObservedAccess};
use crate::model::{Access, AddrRange, Bytes, Contents, Instance, Moment, Pid, Tid, Trap};
use crate::target::{Memory, Tasks};

/// A store no longer than this is one hit for each piece that it touches. A longer write is one hit.
const MAX_STORE: u64 = 64;
/// Longer runs of changed pages are reported in pieces, so that reading one takes little memory.
const LONGEST_CHANGE: u64 = 1 << 20;

/// The observation for a write. This is `None` if the process has gone.
pub fn seen_write(write: PageWrite, tasks: &Tasks) -> Option<ObservedAccess> {
    let memory = tasks.find_space(write.space)?.memory().clone();
    let effect_on = |instance: &std::rc::Rc<Instance>| AccessedInstance {
        instance: instance.clone(),
        accessed: written_runs(&write, instance),
        changed: other_changes(&write, instance),
    };
    Some(ObservedAccess {
        trap: write.tid.map(|tid| as_trap(&write, tid, tasks)),
        instruction: match &write.writer {
            Writer::Program { store, .. } => Some(store.instruction.clone()),
            Writer::Kernel(_) => None,
        },
        access: Access::Write,
        is_copy: write.is_copy(),
        masked_runs: write.masked_runs().to_vec(),
        fault: write.faults.first().copied(),
        instances: write.instances.iter().map(effect_on).collect(),
        contents: Box::new(PagesAmidMemory { write, memory }),
    })
}

/// The pages before and after a write. Any other bytes are read from memory as it is now.
struct PagesAmidMemory {
    write: PageWrite,
    memory: Memory,
}

impl Contents for PagesAmidMemory {
    fn bytes(&self, moment: Moment, range: AddrRange) -> Bytes {
        let patches = &self.write.patches;
        let patches = &patches[patches.partition_point(|patch| patch.range().end() <= range.addr)..];
        let shares = patches.iter().map_while(|patch| {
            let shared = patch.range().intersection(range)?;
            let bytes = if moment == Moment::Old { &patch.old } else { &patch.new };
            Some((shared, &bytes[(shared.addr - patch.addr) as usize..][..shared.len as usize]))
        });
        let mut forgotten = self.write.unkept.iter().chain(&self.write.altered);
        let mut bytes = match shares.clone().next() {
            Some((shared, bytes)) if shared == range && self.write.uncertain.is_empty() => {
                return Bytes::known(bytes);
            }
            _ if moment == Moment::Old && forgotten.any(|pages| pages.overlaps(range)) => {
                Bytes::unknown(range.len as usize)
            }
            _ => self.memory.bytes(range),
        };
        for (shared, known) in shares {
            bytes.overlay((shared.addr - range.addr) as i64, known.iter().copied().map(Some));
        }
        for uncertain in self.write.uncertain.iter().filter_map(|bytes| bytes.intersection(range)) {
            bytes.overlay((uncertain.addr - range.addr) as i64, (0..uncertain.len).map(|_| None));
        }
        bytes
    }
}

/// The runs of `instance` that `write` is a hit for.
fn written_runs(write: &PageWrite, instance: &Instance) -> Vec<AddrRange> {
    let extent = instance.placed.at(instance.range.unwrap_or_default().addr);
    let watched = |bytes| extent.watched_in(bytes);
    let hulls: Vec<AddrRange> = match &write.extents {
        _ if write.tid.is_none() => Vec::new(),
        Some(runs) if !write.masked_runs().is_empty() => {
            return runs.iter().flat_map(|&run| watched(run)).reduce(AddrRange::hull).into_iter().collect();
        }
        Some(extents) => extents.iter().filter_map(|&bytes| watched(bytes).reduce(AddrRange::hull)).collect(),
        None => {
            let signs = write.changed_runs().chain(write.faulted_bytes());
            signs.flat_map(watched).reduce(AddrRange::hull).into_iter().collect()
        }
    };
    let is_one_store = matches!(&write.writer, Writer::Program { store, .. } if store.instruction.repeat.is_none())
        && !write.is_copy();
    let pieces = |bytes: AddrRange| {
        if is_one_store && bytes.len <= MAX_STORE { watched(bytes).collect() } else { vec![bytes] }
    };
    hulls.into_iter().flat_map(pieces).collect()
}

/// The runs of `instance` that changed meanwhile, and not by `write`.
fn other_changes(write: &PageWrite, instance: &Instance) -> Vec<AddrRange> {
    let own = match (write.tid, &write.extents) {
        (None, _) => &[][..],
        (_, None) => return Vec::new(),
        (_, Some(extents)) => extents,
    };
    let mut runs = Vec::new();
    for mut run in write.changed_runs() {
        for extent in &own[own.partition_point(|extent| extent.end() <= run.addr)..] {
            runs.extend(run.intersection(AddrRange::between(run.addr, extent.addr)));
            run = AddrRange::between(extent.end(), run.end());
            if run.len == 0 {
                break;
            }
        }
        if run.len > 0 {
            runs.push(run);
        }
    }
    // A hash shows that a page has changed, and so that the place has only if it fills that page.
    let (extent, page) = (instance.placed.at(instance.range.unwrap_or_default().addr), page_len());
    for watched in write.altered.iter().flat_map(|&pages| extent.watched_in(pages)) {
        let filled =
            AddrRange::between((watched.addr + (page - 1)).align_down(page), watched.end().align_down(page));
        let pieces = (0..filled.len).step_by(LONGEST_CHANGE as usize);
        for at in pieces {
            runs.push(AddrRange { addr: filled.addr + at, len: LONGEST_CHANGE.min(filled.len - at) });
        }
    }
    runs
}

/// The write as a trap of its thread, which is held.
fn as_trap(write: &PageWrite, tid: Tid, tasks: &Tasks) -> Trap {
    let in_kernel = matches!(write.writer, Writer::Kernel(_));
    let pid = tasks.thread_info(tid).map_or(Pid(tid.0), |thread| thread.pid);
    let mut trap = Trap { time_ns: write.time_ns, pid, tid, in_kernel, held: true, ..Trap::default() };
    *(if in_kernel { &mut trap.user_registers } else { &mut trap.registers }) = write.registers;
    trap
}
