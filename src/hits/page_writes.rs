//! What a write to protected pages means for each instance on them.

use crate::arch;
use crate::arming::wide::{PageWrite, Writer};
use crate::explain::Accessor;
use crate::model::{AddrRange, Bytes, CallFrame, Contents, Context, Instance, Moment, Pid, SpaceId, Trap};
use crate::target::{Memory, Tasks};
use rustc_hash::FxHashMap;

/// A store no longer than this is one hit for each piece that it touches. A longer write is one hit.
const MAX_STORE: u64 = 64;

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
        let mut bytes = match shares.clone().next() {
            Some((shared, bytes)) if shared == range => return Bytes::known(bytes),
            _ if moment == Moment::Old && self.write.unkept.is_some_and(|it| it.overlaps(range)) => {
                Bytes::unknown(range.len as usize)
            }
            _ => self.memory.bytes(range),
        };
        for (shared, known) in shares {
            bytes.overlay((shared.addr - range.addr) as i64, known.iter().copied().map(Some));
        }
        bytes
    }
}

/// The runs of `instance` that `write` is a hit for.
pub fn touched(write: &PageWrite, instance: &Instance) -> Vec<AddrRange> {
    let extent = instance.placed.at(instance.range.unwrap_or_default().addr);
    let watched = |bytes| extent.watched_in(bytes);
    let all = match write.extent {
        _ if write.tid.is_none() => None,
        Some(bytes) => watched(bytes).reduce(AddrRange::hull),
        None => write.changed_runs().chain(write.faulted_bytes()).flat_map(watched).reduce(AddrRange::hull),
    };
    match (all, &write.writer) {
        (Some(bytes), Writer::Program { store, .. })
            if bytes.len <= MAX_STORE
                && store.copy_returns_to.is_none()
                && store.instruction.repeat.is_none() =>
        {
            watched(bytes).collect()
        }
        _ => all.into_iter().collect(),
    }
}

/// The runs that changed meanwhile, and not by `write`: a system call can write while a page is open.
pub fn unexplained(write: &PageWrite) -> Vec<AddrRange> {
    let outside = |run: AddrRange| match (write.tid, write.extent) {
        (None, _) => [Some(run), None],
        (_, None) => [None, None],
        (_, Some(own)) => [
            run.intersection(AddrRange::between(run.addr, own.addr)),
            run.intersection(AddrRange::between(own.end(), run.end())),
        ],
    };
    write.changed_runs().flat_map(outside).flatten().collect()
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

/// Tells when writes to the neighbours of watched bytes take most of a process's time.
#[derive(Default)]
pub struct Crowding(FxHashMap<SpaceId, Period>);

struct Period {
    began_ns: u64,
    stalled_ns: u64,
}

impl Crowding {
    const PERIOD_NS: u64 = 300_000_000;
    const LONGEST_STALL_NS: u64 = 10_000_000;

    /// Takes in such a write, which kept tripline busy from `start` to `end`.
    pub fn is_too_much(&mut self, space: SpaceId, start: u64, end: u64) -> bool {
        let period = self.0.entry(space).or_insert(Period { began_ns: start, stalled_ns: 0 });
        // What takes longer is the first look at some debug information.
        period.stalled_ns += (end - start).min(Self::LONGEST_STALL_NS);
        let (elapsed, stalled) = (end.saturating_sub(period.began_ns), period.stalled_ns);
        if elapsed < Self::PERIOD_NS {
            return false;
        }
        self.0.retain(|_, period| period.began_ns + Self::PERIOD_NS > end);
        // The fault and the thread's waking take about as long again, and are not seen from here.
        stalled * 4 > elapsed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writes_that_fill_a_period_are_too_much() {
        let crowds = |gap_ns: u64| {
            let mut crowding = Crowding::default();
            (0..20_000).any(|nth| crowding.is_too_much(SpaceId(1), nth * gap_ns, nth * gap_ns + 50_000))
        };
        assert_eq!([crowds(100_000), crowds(1_000_000)], [true, false]);
    }
}
