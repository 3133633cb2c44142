//! What is remembered of one place between its hits.

use crate::arming::Unrecorded;
use crate::explain::Observation;
use crate::model::{BreakpointId, Bytes, Registers, Trap, ValueSource};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Stands for "no thread" among the latest stores: what was found in memory.
pub const FOUND: i32 = 0;
const MAX_REMEMBERED_THREADS: usize = 4096;

#[derive(Clone, Default)]
struct LastAccess {
    registers: Option<Registers>,
    kernel_pc: u64,
    reported_by: SmallVec<[BreakpointId; 4]>,
}

#[derive(Clone, Default)]
pub struct History {
    /// The last value observed.
    pub value: Bytes,
    /// Each thread's latest store since memory was last checked; under [`FOUND`], what the check found.
    pub latest: FxHashMap<i32, Bytes>,
    /// Counts hits, so that a check can tell whether any came in between.
    pub hits: u64,
    /// The count of hits at the last check, if that found something that it could not explain.
    pub suspect_at: Option<u64>,
    /// The count of hits at the last check that found nothing wrong.
    pub quiet_at: Option<u64>,
    /// Each thread's last access to a place of several slots.
    accesses: FxHashMap<i32, LastAccess>,
    /// How often in a row an exclusive access has trapped with no change of value.
    pub futile: u32,
}

impl History {
    pub fn starting_at(value: Bytes) -> Self {
        Self { latest: [(FOUND, value.clone())].into_iter().collect(), value, ..Self::default() }
    }

    /// Starts again from `value`, which no hit brought.
    pub fn restart_at(&mut self, value: Bytes) {
        *self = Self { hits: self.hits, ..Self::starting_at(value) };
    }

    pub fn forget(&mut self) {
        self.value.forget();
        self.latest.insert(FOUND, self.value.clone());
    }

    pub fn record(&mut self, tid: i32, seen: &Observation, is_exclusive: bool) {
        self.hits += 1;
        if seen.access.writes() || seen.source != ValueSource::None {
            self.value = seen.new.clone();
        }
        if seen.access.writes() {
            self.latest.insert(tid, seen.new.clone());
        }
        self.futile = if is_exclusive { self.futile + 1 } else { 0 };
    }

    /// Takes in traps on a place of `len` bytes that gave no hit.
    pub fn record_unseen(&mut self, tally: Unrecorded, len: u64) {
        self.hits += tally.filtered + tally.lost;
        if tally.lost > 0 {
            self.latest.insert(FOUND, Bytes::unknown(len as usize));
        }
    }

    /// What memory may hold now. A known value that was found there is outdated by any store.
    pub fn last_stores(&self) -> impl Iterator<Item = &Bytes> + Clone {
        let may_stand =
            |&(&tid, value): &(&i32, &Bytes)| tid != FOUND || !value.is_complete() || self.latest.len() == 1;
        self.latest.iter().filter(may_stand).map(|(_, value)| value)
    }

    /// One access trips every slot that it overlaps, and each reports it with the same registers.
    pub fn repeats_last_access(&mut self, raw: &Trap) -> bool {
        if self.accesses.len() > MAX_REMEMBERED_THREADS {
            self.accesses.clear();
        }
        let (last, kernel_pc) =
            (self.accesses.entry(raw.tid).or_default(), raw.kernel_stack.first().copied().unwrap_or(0));
        let is_repeat = last.registers == raw.registers
            && last.kernel_pc == kernel_pc
            && !last.reported_by.contains(&raw.breakpoint);
        if !is_repeat {
            *last = LastAccess { registers: raw.registers, kernel_pc, reported_by: SmallVec::new() };
        }
        last.reported_by.push(raw.breakpoint);
        is_repeat
    }
}
