//! What a write to protected pages means for each instance on them.

use crate::arch;
use crate::arming::wide::{PageWrite, Writer, page_len};
use crate::explain::Accessor;
use crate::model::{AddrRange, Bytes, CallFrame, Contents, Context, Instance, Moment, Pid, Trap};
use crate::target::{Memory, Tasks};

/// A store no longer than this is one hit for each piece that it touches. A longer write is one hit.
const MAX_STORE: u64 = 64;
/// Longer runs of changed pages are reported in pieces, so that reading one takes little memory.
const LONGEST_CHANGE: u64 = 1 << 20;

/// The pages before and after a write, amid memory as it is.
pub struct Written<'a> {
    pub write: &'a PageWrite,
    pub memory: Memory,
}

impl Contents for Written<'_> {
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
        for uncertain in self.write.uncertain.iter().filter_map(|it| it.intersection(range)) {
            bytes.overlay((uncertain.addr - range.addr) as i64, (0..uncertain.len).map(|_| None));
        }
        bytes
    }
}

/// The runs of `instance` that `write` is a hit for.
pub fn touched(write: &PageWrite, instance: &Instance) -> Vec<AddrRange> {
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
pub fn unexplained(write: &PageWrite, instance: &Instance) -> Vec<AddrRange> {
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
        runs.extend((run.len > 0).then_some(run));
    }
    // A hash shows that a page has changed, and so that the place has only if it fills that page.
    let (extent, page) = (instance.placed.at(instance.range.unwrap_or_default().addr), page_len());
    for watched in write.altered.iter().flat_map(|&pages| extent.watched_in(pages)) {
        let filled =
            AddrRange::between((watched.addr + (page - 1)).align_down(page), watched.end().align_down(page));
        let pieces = (0..filled.len).step_by(LONGEST_CHANGE as usize);
        runs.extend(
            pieces.map(|at| AddrRange { addr: filled.addr + at, len: LONGEST_CHANGE.min(filled.len - at) }),
        );
    }
    runs
}

pub fn accessor(write: &PageWrite) -> Accessor {
    let Writer::Program { store, .. } = &write.writer else { return Accessor::default() };
    let is_call = store.instruction.next.is_none();
    Accessor { instruction: Some(store.instruction.clone()), is_call, elsewhere: None }
}

/// The write as a trap of its thread, which is held.
pub fn trap(write: &PageWrite, tasks: &Tasks) -> Trap {
    let (tid, in_kernel) = (write.tid.unwrap_or_default(), matches!(write.writer, Writer::Kernel(_)));
    Trap {
        time_ns: write.time_ns,
        pid: tasks.thread_info(tid).map_or(Pid(tid.0), |thread| thread.pid),
        tid,
        in_kernel,
        registers: write.registers.filter(|_| !in_kernel),
        user_registers: write.registers.filter(|_| in_kernel),
        held: true,
        ..Trap::default()
    }
}

/// Whether the writer's stack has shrunk past the call that `instance` lasts for.
pub fn has_left_frame(instance: &Instance, trap: &Trap) -> bool {
    let is_own =
        |frame: &&CallFrame| frame.coroutine.is_none() && instance.owner == Some(Context::Thread(trap.tid));
    let frame = instance.frame.as_ref().filter(is_own);
    // Where the stack grows only after the call, a function's first and last instructions are at that address.
    let has_left = |(frame, registers): (&CallFrame, _)| {
        arch::stack_pointer(registers)
            .checked_offset_from(frame.address)
            .is_some_and(|by| (1..1 << 20).contains(&by) || by == 0 && arch::LINK_REGISTER.is_none())
    };
    frame.zip(trap.user_context()).is_some_and(has_left)
}
