//! The slow way to check accesses, for a replay that cannot be translated: protected pages, and trap instructions.
//!
//! The program runs its own code. Each page with a mark loses the permissions that the marked accesses need, so the
//! thread faults there, also for a neighbour on the page. A replay makes no syscall, so nothing else can notice.
//! Running the instruction that has faulted, with its pages [lifted](Protection::lift), is left to the caller.

use super::marks::Marks;
use crate::arch::replay::TRAP;
use crate::model::{Addr, AddrRange};
use crate::replay::memory::PAGE;
use crate::replay::play::host::Host;
use crate::replay::play::maps::RecordedMappings;
use crate::sys::check_code::mark;
use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct Protection {
    /// Each protected page, with the protection that it has and the one that the program gave it.
    pages: BTreeMap<Addr, (i32, i32)>,
    /// The bytes that each trap instruction has replaced.
    traps: BTreeMap<Addr, Vec<u8>>,
}

/// Gives each page its protection, with one syscall for each run. The pages must be in order.
fn protect(host: &mut Host, pages: &[(Addr, i32)]) -> nix::Result<()> {
    for run in pages.chunk_by(|earlier, later| (earlier.0 + *PAGE, earlier.1) == *later) {
        host.syscall(libc::SYS_mprotect, &[run[0].0.get(), run.len() as u64 * *PAGE, run[0].1 as u64])?;
    }
    Ok(())
}

impl Protection {
    /// Makes the protection of the pages of `range` agree with `marks`.
    pub fn update(
        &mut self,
        (host, maps): (&mut Host, &RecordedMappings),
        marks: &Marks,
        range: AddrRange,
    ) -> nix::Result<()> {
        let (mut changed, range) = (Vec::new(), range.aligned(*PAGE));
        for mapping in maps.overlapping(range).filter(|mapping| !mapping.is_named("[vdso]")) {
            let (part, own) = (mapping.range.intersection(range).unwrap_or_default(), mapping.protection());
            for addr in (0..part.len).step_by(*PAGE as usize).map(|offset| part.addr + offset) {
                let page = AddrRange { addr, len: *PAGE };
                let on_page = marks.overlapping(page).filter(|each| each.runs_in(page).next().is_some());
                let wanted = match on_page.fold(0, |bits, each| bits | each.bits) {
                    bits if bits & mark::READ != 0 => libc::PROT_NONE,
                    bits if bits & mark::WRITE != 0 => own & !libc::PROT_WRITE,
                    _ => own,
                };
                let present = if wanted == own {
                    self.pages.remove(&addr)
                } else {
                    self.pages.insert(addr, (wanted, own))
                };
                changed.extend(
                    (present.map_or(own, |(present, _)| present) != wanted).then_some((addr, wanted)),
                );
            }
        }
        protect(host, &changed)
    }

    /// Gives the pages of `range` their own protection back, until the next update from `marks`.
    pub fn lift(&mut self, host: &mut Host, marks: &mut Marks, range: AddrRange) -> nix::Result<()> {
        let lifted = self.pages.extract_if(range.addr.align_down(*PAGE)..range.end(), |_, _| true);
        let pages = Vec::from_iter(lifted.map(|(addr, (_, own))| (addr, own)));
        pages.iter().for_each(|&(addr, _)| marks.outdate(AddrRange { addr, len: *PAGE }));
        protect(host, &pages)
    }

    pub fn protects(&self, addr: Addr) -> bool {
        self.pages.contains_key(&addr.align_down(*PAGE))
    }

    pub fn hides(&self, addr: Addr) -> bool {
        self.pages.get(&addr.align_down(*PAGE)).is_some_and(|&(present, _)| present == libc::PROT_NONE)
    }

    /// Puts trap instructions at `wanted`, and nowhere else. Code that cannot be written gets none, and is returned.
    pub fn set_traps(&mut self, host: &Host, wanted: &[Addr]) -> Vec<Addr> {
        let unwanted = Vec::from_iter(self.traps.keys().copied().filter(|addr| !wanted.contains(addr)));
        unwanted.into_iter().for_each(|addr| self.remove_traps(host, AddrRange { addr, len: 1 }));
        let mut missing =
            Vec::from_iter(wanted.iter().copied().filter(|addr| !self.traps.contains_key(addr)));
        missing.retain(|&addr| {
            let original = host.memory.bytes(addr, TRAP.0.len());
            let is_set = host.memory.write(addr, TRAP.0).is_ok();
            self.traps.extend(is_set.then_some((addr, original.clone())));
            !is_set && !original.is_empty()
        });
        missing
    }

    pub fn remove_traps(&mut self, host: &Host, range: AddrRange) {
        for (addr, original) in self.traps.extract_if(range.addr..range.end(), |_, _| true) {
            // The same write has worked for the trap.
            let _ = host.memory.write(addr, &original);
        }
    }

    pub fn has_trap_in(&self, range: AddrRange) -> bool {
        self.traps.range(range.addr..range.end()).next().is_some()
    }
}
