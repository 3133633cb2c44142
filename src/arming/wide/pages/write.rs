//! What one thread did to the pages that were opened for it.

use super::protection::page_of;
use crate::arch;
use crate::model::{Addr, AddrRange, Instance, Patch, Registers, SpaceId, Tid};
use crate::plan::Store;
use crate::target::Memory;
use crate::target::procfs::Asleep;
use rustc_hash::FxHashSet;
use std::rc::Rc;

#[derive(Clone)]
pub enum Writer {
    /// An instruction of the program. With `copy_returns_to`, it stands for the rest of that call too.
    /// Of the registers before it, the program counter and the stack pointer at least are known.
    Program { store: Store, before: Box<Registers> },
    /// The kernel, for this thread: in the system call that it slept in, where that is known.
    Kernel(Option<Asleep>),
}

pub struct PageWrite {
    pub space: SpaceId,
    /// `None` where tripline does not know the thread, or it has ended: then there are only changes.
    pub tid: Option<Tid>,
    pub writer: Writer,
    /// When tripline began to deal with it.
    pub time_ns: u64,
    /// Where it faulted, once for each page.
    pub faults: Vec<Addr>,
    /// Its pages in order, as far as there was room to keep them.
    pub patches: Vec<Patch>,
    /// The pages that were opened again for someone else before its thread stopped.
    pub(super) sealed: FxHashSet<Addr>,
    /// Where it wrote more than there was room to keep.
    pub unkept: Option<AddrRange>,
    /// Those that had bytes on its pages.
    pub instances: Vec<Rc<Instance>>,
    /// The registers by which it is explained.
    pub registers: Option<Registers>,
    /// The one run of bytes that it wrote, where that is known.
    pub extent: Option<AddrRange>,
}

/// The one buffer that a system call fills from its start, and whose result is the number of bytes.
pub(super) fn buffer_of(&(number, arguments): &(i64, [u64; 6])) -> Option<AddrRange> {
    let first = match number {
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_getdents64 => 1,
        // With a place for the sender's address, or MSG_TRUNC, the result does not tell all.
        libc::SYS_recvfrom if arguments[4] == 0 && arguments[3] as i32 & libc::MSG_TRUNC == 0 => 1,
        libc::SYS_getrandom => 0,
        _ => return None,
    };
    Some(AddrRange { addr: arch::untagged(Addr::new(arguments[first])), len: arguments[first + 1] })
}

impl PageWrite {
    pub(super) fn new(space: SpaceId, tid: Option<Tid>, writer: Writer, time_ns: u64) -> Self {
        let (faults, patches, sealed, instances) = Default::default();
        Self {
            space,
            tid,
            writer,
            time_ns,
            faults,
            patches,
            sealed,
            instances,
            unkept: None,
            registers: None,
            extent: None,
        }
    }

    pub fn changed_runs(&self) -> impl Iterator<Item = AddrRange> {
        self.patches.iter().flat_map(Patch::changed_runs)
    }

    /// The bytes that are sure to have been written, whether they changed or not.
    pub fn faulted_bytes(&self) -> impl Iterator<Item = AddrRange> {
        let is_sure = match self.writer {
            Writer::Program { .. } => true,
            // A futex call faults in order to find its page, and need not write.
            Writer::Kernel(asleep) => {
                asleep.and_then(|it| it.call).is_some_and(|(it, _)| it != libc::SYS_futex)
            }
        };
        self.faults.iter().filter(move |_| is_sure).map(|&addr| AddrRange { addr, len: 1 })
    }

    pub(super) fn note_unkept(&mut self, page: AddrRange) {
        self.unkept = Some(self.unkept.map_or(page, |known| known.hull(page)));
    }

    /// How far it may have written on the page of `fault`, if it is a thread's.
    pub(super) fn reach_from(&self, fault: Addr) -> Option<AddrRange> {
        const WIDEST_STORE: u64 = 64;
        self.tid.map(|_| match &self.writer {
            Writer::Program { store, .. }
                if store.copy_returns_to.is_none() && store.instruction.repeat.is_none() =>
            {
                let widths = store.instruction.operands.iter().filter(|it| it.writes).map(|it| it.width);
                AddrRange {
                    addr: fault,
                    len: widths.max().filter(|&width| width > 0).unwrap_or(WIDEST_STORE),
                }
            }
            Writer::Kernel(asleep) => {
                asleep.and_then(|it| buffer_of(&it.call?)).unwrap_or(AddrRange { addr: fault, len: 1 })
            }
            _ => page_of(fault),
        })
    }

    /// Takes in more of the same system call, which had slept in between.
    pub(super) fn extend(&mut self, later: Self) {
        for patch in later.patches {
            match self.patches.binary_search_by_key(&patch.addr, |known| known.addr) {
                Ok(index) if self.patches[index].old == self.patches[index].new => {
                    self.patches[index] = patch
                }
                Ok(index) => {
                    // Between the two, other threads' writes may have come.
                    let known = &mut self.patches[index];
                    for at in (0..patch.old.len()).filter(|&at| patch.old[at] != patch.new[at]) {
                        (known.old[at], known.new[at]) = (patch.old[at], patch.new[at]);
                    }
                }
                Err(index) => self.patches.insert(index, patch),
            }
        }
        self.faults.extend(later.faults);
        later.unkept.into_iter().for_each(|pages| self.note_unkept(pages));
        for instance in later.instances {
            if !self.instances.contains(&instance) {
                self.instances.push(instance);
            }
        }
    }

    /// Completes it with the registers at its thread's stop. Tells whether it has written at all: a signal
    /// may have come first.
    pub(super) fn complete(&mut self, after: Registers, memory: &Memory) -> bool {
        self.registers = Some(after);
        let (store, before) = match self.writer.clone() {
            Writer::Program { store, before } => (store, *before),
            Writer::Kernel(asleep) => {
                // A device may have filled the pages after they were protected again.
                let is_pinned = |page: AddrRange| {
                    !self.sealed.contains(&page.addr) && self.faults.iter().any(|&it| page.contains(it))
                };
                for patch in self.patches.iter_mut().filter(|it| it.old == it.new && is_pinned(it.range())) {
                    if let Some(now) = memory.vector(patch.range()) {
                        patch.new = now;
                    }
                }
                let result = after.general[usize::from(arch::RESULT_REGISTER)];
                let buffer = asleep.and_then(|asleep| buffer_of(&asleep.call?));
                self.extent = buffer
                    .filter(|it| (1..=it.len).contains(&result))
                    .map(|it| AddrRange { len: result, ..it });
                let is_filled =
                    self.extent.is_some_and(|it| self.patches.iter().any(|patch| patch.range().overlaps(it)));
                return is_filled
                    || self.faulted_bytes().next().is_some()
                    || self.changed_runs().next().is_some();
            }
        };
        let (instruction, fault) = (&store.instruction, self.faults[0]);
        let changed = self.changed_runs().reduce(AddrRange::hull);
        let has_moved = (after.pc, arch::stack_pointer(&after)) != (before.pc, arch::stack_pointer(&before));
        let operand = instruction.operands.iter().find(|operand| operand.writes && operand.width > 0);
        let by_registers = operand
            .and_then(|operand| operand.bytes(if arch::TRAPS_BEFORE_ACCESS { &before } else { &after }));
        let first = match (by_registers, operand) {
            _ if instruction.is_masked => None,
            (Some(bytes), _) if bytes.contains(fault) && store.copy_returns_to.is_none() => Some(bytes),
            // A store that begins in the page before faults at the start of this one.
            (_, Some(operand)) if page_of(fault).addr != fault => {
                Some(AddrRange { addr: fault, len: operand.width })
            }
            _ => None,
        };
        let certain = self.faulted_bytes().chain(first).chain(changed).reduce(AddrRange::hull);
        if store.copy_returns_to.is_some() || arch::TRAPS_BEFORE_ACCESS {
            let mut registers =
                if arch::TRAPS_BEFORE_ACCESS { before } else { Registers { pc: before.pc, ..after } };
            registers.general[usize::from(arch::STACK_POINTER)] = arch::stack_pointer(&before).get();
            self.registers = Some(registers);
        }
        self.extent = match (instruction.repeat, by_registers) {
            (Some(repeat), Some(last)) => {
                let has_begun = has_moved || after.flags & repeat.backwards_flag == 0 && last.end() > fault;
                return (has_begun || changed.is_some()) && {
                    self.extent = certain.map(|certain| certain.hull(last));
                    true
                };
            }
            _ if store.copy_returns_to.is_some() => certain,
            _ => first,
        };
        has_moved || changed.is_some()
    }
}

impl std::fmt::Display for PageWrite {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.writer {
            Writer::Program { store, .. } => write!(f, "`{}`", store.instruction.text),
            Writer::Kernel(asleep) => {
                write!(f, "call {:?}", asleep.and_then(|it| it.call).map(|(number, _)| number))
            }
        }?;
        let changed = self.changed_runs().reduce(AddrRange::hull);
        write!(
            f,
            " of {:?}: faults {:?}, changed {changed:?}, extent {:?}",
            self.tid, self.faults, self.extent
        )
    }
}
