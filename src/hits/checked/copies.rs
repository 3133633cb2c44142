//! Joins the accesses that one call of `memcpy`, `strlen` or a similar routine makes, so that it is one hit.
//!
//! Such a routine calls nothing, so all that its thread accesses belongs to it until the target says that a function has
//! returned. Where the thread is held at an access, it is asked to stop at the routine's return too. The hit is then
//! judged with the thread held, and with its caller's frames still in place.

use crate::hits::{Message, Views};
use crate::model::{Access, AddrRange, Patch, Registers, SpaceId, Trap, joined};
use crate::target::{CheckRequest, CheckedAccess};

/// A longer copy is reported in several parts, so that it takes little memory.
const MAX_ACCESSES: usize = 8192;

pub struct OpenCopy {
    pub space: SpaceId,
    /// In the order in which they were made. There is at least one.
    accesses: Vec<CheckedAccess>,
}

/// The memory before the first of `patches` and after the last, as patches that do not overlap.
fn flattened(patches: &[Patch]) -> Vec<Patch> {
    let blank = |range: AddrRange| Patch {
        addr: range.addr,
        old: vec![0; range.len as usize],
        new: vec![0; range.len as usize],
    };
    let mut flat =
        Vec::from_iter(joined(patches.iter().map(Patch::range).collect(), 0).into_iter().map(blank));
    for (earlier, later) in patches.iter().rev().zip(patches) {
        for (patch, is_old) in [(earlier, true), (later, false)] {
            let index = flat.partition_point(|whole| whole.addr <= patch.addr) - 1;
            let whole = &mut flat[index];
            let offset = (patch.addr - whole.addr) as usize;
            let (to, from) = if is_old { (&mut whole.old, &patch.old) } else { (&mut whole.new, &patch.new) };
            to[offset..][..from.len()].copy_from_slice(from);
        }
    }
    flat
}

impl OpenCopy {
    /// Adds an access to the `open` copy, or opens one with it. Returns the access if it is part of no copy.
    pub fn join(
        open: &mut Option<Self>,
        space: SpaceId,
        found: CheckedAccess,
        views: &mut Views,
    ) -> Option<CheckedAccess> {
        let (Some(instruction), Some(after)) = (&found.instruction, found.trap.registers) else {
            return Some(found);
        };
        let (mut explainer, at_instruction) =
            (views.target.explain(space), Registers { pc: instruction.addr.get(), ..after });
        if open.is_none() && !explainer.is_in_copy(instruction.addr) {
            return Some(found);
        }
        if found.trap.held && open.as_ref().is_none_or(|copy| !copy.trap().held) {
            match explainer.store(&at_instruction).and_then(|store| store.copy_returns_to) {
                Some(addr) => {
                    views.outbox.push(Message::Request(found.trap.tid, CheckRequest::PauseAt(addr)))
                }
                None if open.is_none() => return Some(found),
                None => {}
            }
        }
        open.get_or_insert(Self { space, accesses: Vec::new() }).accesses.push(found);
        None
    }

    /// The trap of the latest access.
    pub fn trap(&self) -> &Trap {
        &self.accesses[self.accesses.len() - 1].trap
    }

    pub fn goes_on_with(&self, next: &CheckedAccess) -> bool {
        next.trap.tid == self.trap().tid && !next.trap.in_kernel && self.accesses.len() < MAX_ACCESSES
    }

    /// One access for all the reads and one for all the writes, each with whether it stands for more than one.
    pub fn into_accesses(mut self) -> impl Iterator<Item = (CheckedAccess, bool)> {
        [Access::Read, Access::ReadWrite, Access::Write].into_iter().filter_map(move |access| {
            let mut parts = Vec::from_iter(self.accesses.extract_if(.., |each| each.access == access));
            if parts.len() <= 1 {
                return parts.pop().map(|only| (only, false));
            }
            let runs = joined(parts.iter().flat_map(|part| part.runs.iter().copied()).collect(), 0);
            let patches = flattened(&Vec::from_iter(
                parts.iter_mut().flat_map(|part| std::mem::take(&mut part.patches)),
            ));
            let mut instances =
                Vec::from_iter(parts.iter_mut().flat_map(|part| std::mem::take(&mut part.instances)));
            instances.sort_unstable_by_key(|instance| instance.id);
            instances.dedup();
            let shown = parts.swap_remove(parts.iter().position(|part| part.trap.held).unwrap_or(0));
            Some((
                CheckedAccess {
                    runs: runs.into(),
                    patches: patches.into(),
                    instances: instances.into(),
                    ..shown
                },
                true,
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Addr;

    #[test]
    fn of_stores_that_overlap_the_first_gives_the_old_bytes_and_the_last_the_new() {
        let patch =
            |addr, old: &[u8], new: &[u8]| Patch { addr: Addr::new(addr), old: old.into(), new: new.into() };
        let flat = flattened(&[patch(1, b"bcd", b"BCd"), patch(0, b"aBC", b"A_C"), patch(9, b"x", b"X")]);
        let shown = Vec::from_iter(flat.iter().map(|each| (each.addr.get(), &each.old[..], &each.new[..])));
        assert_eq!(shown, [(0, &b"abcd"[..], &b"A_Cd"[..]), (9, b"x", b"X")]);
    }
}
