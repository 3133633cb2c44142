//! Makes findings of the accesses that tripline sees itself: those of an instruction that it steps, and the kernel's.
//!
//! A [`Capture`] is begun while memory is still as it was, and finished once the access has been made. It copies only
//! the marked bytes and their margins, however long the access is. Giving the findings their thread is left to the
//! caller.

use super::marks::Marks;
use crate::arch::ExactAccess;
use crate::model::{Access, Addr, AddrRange, Instance, Patch, Trap, joined};
use crate::replay::memory::{PAGE, ProcessMemory};
use crate::sys::check_code::record::MARGIN;
use crate::target::CheckedAccess;
use smallvec::SmallVec;
use std::rc::Rc;

/// The bytes at and around `range`, as far as they are mapped, with the address of the first.
pub fn window(memory: &ProcessMemory, range: AddrRange) -> (Addr, Vec<u8>) {
    let (start, end) = (range.addr.saturating_sub(MARGIN), range.end().saturating_add(MARGIN));
    let read = |start: Addr| (start, memory.bytes(start, (end - start) as usize));
    Some(read(start))
        .filter(|(_, bytes)| !bytes.is_empty())
        .unwrap_or_else(|| read(range.addr.align_down(*PAGE)))
}

/// The instances that an access is of interest to.
pub fn instances_on(marks: &Marks, runs: &[AddrRange], access: Access) -> SmallVec<[Rc<Instance>; 2]> {
    let concerned = runs.iter().flat_map(|&run| marks.concerned(run, access));
    let mut instances: SmallVec<[_; 2]> =
        concerned.filter_map(|mark| Some(mark.check.as_ref()?.instance.clone())).collect();
    instances.sort_unstable_by_key(|instance| (instance.watch, instance.id));
    instances.dedup();
    instances
}

/// The bytes among those of an access that must be known: those with a watch's check, and the `followed` ones.
pub fn wanted_bytes(marks: &Marks, access: &ExactAccess, followed: Vec<AddrRange>) -> Vec<AddrRange> {
    let checked = marks.concerned(access.bytes, access.access).filter(|mark| mark.check.is_some());
    checked.filter_map(|mark| mark.range.intersection(access.bytes)).chain(followed).collect()
}

pub struct Capture(Vec<Patch>);

impl Capture {
    /// Copies the `wanted` bytes as they are.
    pub fn begin(memory: &ProcessMemory, wanted: Vec<AddrRange>) -> Self {
        let copy = |range| {
            let (addr, old) = window(memory, range);
            Patch { addr, new: old.clone(), old }
        };
        Self(joined(wanted, 2 * MARGIN).into_iter().map(copy).collect())
    }

    /// Reads the same bytes again.
    pub fn finish(&mut self, memory: &ProcessMemory) {
        for patch in &mut self.0 {
            memory.read(patch.addr, &mut patch.new);
        }
    }

    /// Adds the bytes that were only read, and so are the same before and after.
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The finding for those of `accesses` that are of this kind, if they have touched any of the copied bytes.
    pub fn finding(&self, accesses: &[ExactAccess], access: Access, marks: &Marks) -> Option<CheckedAccess> {
        let mut runs = Vec::new();
        for each in accesses.iter().filter(|each| each.access == access) {
            let changes =
                self.0.iter().flat_map(Patch::changed_runs).filter_map(|run| run.intersection(each.bytes));
            runs.extend(if each.is_certain { Some(each.bytes) } else { changes.reduce(AddrRange::hull) });
        }
        let runs = joined(runs, 0);
        let is_touched = |patch: &&Patch| runs.iter().any(|run| run.overlaps(patch.range()));
        let patches: SmallVec<_> = self.0.iter().filter(is_touched).cloned().collect();
        (!patches.is_empty()).then(|| {
            let instances = instances_on(marks, &runs, access);
            CheckedAccess {
                trap: Trap::default(),
                instruction: None,
                access,
                runs: runs.into(),
                patches,
                instances,
            }
        })
    }
}
