//! What one writer did to the pages that were opened for it.
//!
//! A write begins in a window, which records its faults, and its pages before and after. It is completed at
//! its thread's next stop, where the registers or the syscall's result tell exactly which bytes it wrote.
//! Deciding which of those bytes are hits is left to `hits`.

use super::geometry::{outside, page_of};
use super::protection::Protection;
use crate::arch;
use crate::model::{Addr, AddrRange, Instance, Patch, Registers, SpaceId, Tid, VectorRegisters};
use crate::plan::Store;
use crate::target::{Footprint, Memory};
use std::rc::Rc;

#[derive(Clone)]
pub enum Writer {
    /// An instruction of the program. If the store has `copy_returns_to`, it stands for the rest of that call
    /// of `memcpy` or a similar routine too.
    Program {
        store: Store,
        /// The registers before the store. At least the program counter and the stack pointer are known.
        before: Box<Registers>,
        /// For a scatter store: the bytes that its mask selected.
        scattered: Option<Vec<AddrRange>>,
    },
    /// The kernel, on behalf of the thread: in this syscall, or outside any, as when it writes a signal
    /// frame.
    Kernel(Option<Rc<Footprint>>),
}

pub struct PageWrite {
    pub space: SpaceId,
    /// The writer's thread. This is `None` if tripline does not know the thread or it has ended, and then
    /// only the changes are known.
    pub tid: Option<Tid>,
    pub writer: Writer,
    /// When tripline began to deal with the write.
    pub time_ns: u64,
    /// The address of the first fault on each page.
    pub faults: Vec<Addr>,
    /// The written pages before and after, in address order, as far as there was room to keep them.
    pub patches: Vec<Patch>,
    /// A range that covers the written pages for which there was no room.
    pub unkept: Option<AddrRange>,
    /// Pages that are known to have changed, though their old bytes are not known.
    pub altered: Vec<AddrRange>,
    /// Bytes that another thread wrote at the same moment, so that neither value is known.
    pub uncertain: Vec<AddrRange>,
    /// A range that covers what other threads have written to a syscall's buffers since its first write.
    overwritten: Option<AddrRange>,
    /// The instances that had bytes on the written pages.
    pub instances: Vec<Rc<Instance>>,
    /// The registers from which the write's instruction and stack are explained.
    pub registers: Option<Registers>,
    /// The runs of bytes that were written, changed or not, in address order. This is `None` if they are not
    /// known.
    pub extents: Option<Vec<AddrRange>>,
}

/// Sorts runs of bytes, and joins those that touch.
fn joined(mut runs: Vec<AddrRange>) -> Vec<AddrRange> {
    runs.sort_unstable();
    runs.dedup_by(|later, earlier| {
        let touches = later.addr <= earlier.end();
        if touches {
            *earlier = earlier.hull(*later);
        }
        touches
    });
    runs
}

impl PageWrite {
    pub(super) fn new(space: SpaceId, tid: Option<Tid>, writer: Writer, time_ns: u64) -> Self {
        Self {
            space,
            tid,
            writer,
            time_ns,
            faults: Vec::new(),
            patches: Vec::new(),
            unkept: None,
            altered: Vec::new(),
            uncertain: Vec::new(),
            overwritten: None,
            instances: Vec::new(),
            registers: None,
            extents: None,
        }
    }

    /// The same write, of a thread that has ended before it could be looked at.
    pub(super) fn without_thread(self) -> Self {
        Self { tid: None, ..self }
    }

    /// The runs of bytes whose values have changed.
    pub fn changed_runs(&self) -> impl Iterator<Item = AddrRange> {
        self.patches.iter().flat_map(Patch::changed_runs)
    }

    /// The first byte of each fault.
    pub fn faulted_bytes(&self) -> impl Iterator<Item = AddrRange> {
        self.faults.iter().map(|&addr| AddrRange { addr, len: 1 })
    }

    /// Whether the write is a whole call of `memcpy`, `memset` or a similar routine.
    pub fn is_copy(&self) -> bool {
        matches!(&self.writer, Writer::Program { store, .. } if store.copy_returns_to.is_some())
    }

    /// The runs of bytes that a masked store has written, or nothing for any other write.
    pub fn masked_runs(&self) -> &[AddrRange] {
        match (&self.writer, &self.extents) {
            (Writer::Program { store, .. }, Some(runs)) if store.instruction.is_masked() => runs,
            _ => &[],
        }
    }

    pub(super) fn syscall(&self) -> Option<&Rc<Footprint>> {
        if let Writer::Kernel(syscall) = &self.writer { syscall.as_ref() } else { None }
    }

    pub(super) fn has_known_outputs(&self) -> bool {
        self.syscall().is_some_and(|syscall| syscall.has_known_outputs())
    }

    /// Whether the writer has faulted, or has changed or may have changed a byte.
    pub(super) fn has_left_trace(&self) -> bool {
        !self.faults.is_empty() || !self.uncertain.is_empty() || self.changed_runs().next().is_some()
    }

    fn has_faulted_on(&self, page: AddrRange) -> bool {
        self.faults.iter().any(|&fault| page.contains(fault))
    }

    /// The bytes that a syscall has pinned if it is a direct read (`O_DIRECT`). A device fills those later,
    /// without a fault.
    pub(super) fn may_have_pinned(&self) -> Vec<AddrRange> {
        let Some(faulted) = self.faults.iter().map(|&fault| page_of(fault)).reduce(AddrRange::hull) else {
            return Vec::new();
        };
        let buffers = self.syscall().into_iter().flat_map(|syscall| syscall.reach());
        buffers.filter_map(|buffer| buffer.intersection(faulted)).collect()
    }

    pub(super) fn note_unkept(&mut self, page: AddrRange) {
        self.unkept = Some(self.unkept.map_or(page, |known| known.hull(page)));
    }

    /// Says that another thread has changed `bytes` before this write's own thread has stopped.
    pub(super) fn note_other_write(&mut self, bytes: AddrRange) {
        if self.syscall().is_some_and(|syscall| syscall.reach().any(|buffer| buffer.overlaps(bytes))) {
            self.overwritten = Some(self.overwritten.map_or(bytes, |known| known.hull(bytes)));
        }
    }

    /// How far a store of the program may have written on the page of `fault`.
    pub(super) fn store_reach(&self, fault: Addr) -> Option<AddrRange> {
        let Writer::Program { store, .. } = &self.writer else { return None };
        let instruction = &store.instruction;
        let width =
            instruction.operands.iter().filter(|operand| operand.writes).map(|operand| operand.width).max();
        let is_plain = !self.is_copy() && instruction.repeat.is_none() && !instruction.is_masked();
        Some(match width {
            Some(len @ 1..) if is_plain => AddrRange { addr: fault, len },
            _ => page_of(fault),
        })
    }

    pub(super) fn find_instances(&mut self, protection: &Protection) {
        let patched = self.patches.iter().map(Patch::range);
        let pages = patched.chain(self.unkept).chain(self.altered.iter().chain(&self.uncertain).copied());
        let pages = joined(pages.collect());
        self.instances =
            pages.into_iter().flat_map(|pages| protection.instances_on(pages)).cloned().collect();
        self.instances.sort_by_key(|instance| instance.id);
        self.instances.dedup();
    }

    /// Takes in what the same writer has done to a page, at the same time as its other patches or later.
    pub(super) fn add_patch(&mut self, later: Patch) {
        let index = match self.patches.binary_search_by_key(&later.addr, |known| known.addr) {
            Ok(index) => index,
            Err(index) => return self.patches.insert(index, later),
        };
        // Other threads may have written the page in between. Until this writer has faulted there it has not
        // begun, so the later bytes are the ones that it will find.
        let has_begun = self.has_faulted_on(later.range());
        let known = &mut self.patches[index];
        for at in 0..later.old.len() {
            if later.old[at] != later.new[at] || !has_begun && known.old[at] == known.new[at] {
                (known.old[at], known.new[at]) = (later.old[at], later.new[at]);
            }
        }
    }

    /// Takes in more of the same syscall, from a later window.
    pub(super) fn extend(&mut self, later: Self) {
        later.patches.into_iter().for_each(|patch| self.add_patch(patch));
        self.faults.extend(later.faults);
        self.uncertain = joined([&self.uncertain[..], &later.uncertain].concat());
        later.unkept.into_iter().for_each(|pages| self.note_unkept(pages));
        for instance in later.instances {
            if !self.instances.contains(&instance) {
                self.instances.push(instance);
            }
        }
    }

    /// Completes a write of the kernel's at its thread's stop. `result` is that of the syscall, if known.
    /// Returns whether anything was written, since a syscall also faults to lock or to pin a page.
    pub(super) fn complete_in_kernel(&mut self, result: Option<i64>, memory: &Memory) -> bool {
        let has_changed = |write: &Self| write.changed_runs().next().is_some();
        let Some(syscall) = self.syscall().cloned() else {
            return !self.faults.is_empty() || has_changed(self);
        };
        if !syscall.has_known_outputs() {
            // The syscall may only have pinned the page, to write it later.
            let unchanged = self.patches.iter().filter(|patch| patch.old == patch.new);
            self.uncertain.extend(unchanged.map(Patch::range));
            return !self.faults.is_empty() || has_changed(self);
        }
        let written = syscall.written(result, memory);
        let mut extents = written.certainly;
        for buffer in written.possibly {
            let signs = self.changed_runs().chain(self.faulted_bytes());
            extents.extend(signs.filter_map(|sign| sign.intersection(buffer)).reduce(AddrRange::hull));
        }
        let mut extents = joined(extents);
        let opened = self.patches.iter().map(Patch::range).chain(self.unkept);
        let opened = joined(opened.chain(self.uncertain.iter().copied()).collect());
        extents.retain(|&extent| opened.iter().any(|pages| pages.overlaps(extent)));
        self.read_what_devices_wrote(&extents, memory);
        let has_written = !extents.is_empty() || has_changed(self);
        self.extents = Some(extents);
        has_written
    }

    /// Reads the new bytes of `extents` again. A direct read faults to pin its pages, and a device fills them
    /// after they were protected again.
    fn read_what_devices_wrote(&mut self, extents: &[AddrRange], memory: &Memory) {
        let mut faulted: Vec<Addr> = self.faults.iter().map(|&fault| page_of(fault).addr).collect();
        faulted.sort_unstable();
        let overwritten = self.overwritten.unwrap_or_default();
        for patch in self.patches.iter_mut().filter(|patch| faulted.binary_search(&patch.addr).is_ok()) {
            let page = patch.range();
            let Some(now) = memory.vector(page) else { continue };
            let on_page = extents.iter().filter_map(|extent| extent.intersection(page));
            for bytes in on_page.flat_map(|bytes| outside(bytes, overwritten)) {
                let offsets = (bytes.addr - page.addr) as usize..(bytes.end() - page.addr) as usize;
                patch.new[offsets.clone()].copy_from_slice(&now[offsets]);
            }
        }
    }

    /// Completes a store of the program with the registers at its thread's stop. Returns whether the store
    /// has run, since a signal may have come first.
    pub(super) fn complete_store(
        &mut self,
        after: Registers,
        vectors: impl FnOnce() -> Option<VectorRegisters>,
    ) -> bool {
        let Writer::Program { store, before, scattered } = self.writer.clone() else { return false };
        let (instruction, fault, is_copy) = (&store.instruction, self.faults[0], self.is_copy());
        let changed = self.changed_runs().reduce(AddrRange::hull);
        let has_moved = (after.pc, arch::stack_pointer(&after)) != (before.pc, arch::stack_pointer(&before));
        let of_operand = if arch::TRAPS_BEFORE_ACCESS { &*before } else { &after };
        let operand = instruction.operands.iter().find(|operand| operand.writes && operand.width > 0);
        let by_registers = operand.and_then(|operand| operand.bytes(of_operand));
        // The bytes of the store that faulted, where they can be told.
        let first = match (by_registers, operand) {
            _ if instruction.is_masked() => None,
            (Some(bytes), _) if bytes.contains(fault) && !is_copy => Some(bytes),
            // A store that begins in the page before faults at the start of this one.
            (_, Some(operand)) if page_of(fault).addr != fault => {
                Some(AddrRange { addr: fault, len: operand.width })
            }
            _ => None,
        };
        let certain = self.faulted_bytes().chain(first).chain(changed).reduce(AddrRange::hull);
        if is_copy || arch::TRAPS_BEFORE_ACCESS {
            let mut registers =
                if arch::TRAPS_BEFORE_ACCESS { *before } else { Registers { pc: before.pc, ..after } };
            registers.general[usize::from(arch::STACK_POINTER)] = arch::stack_pointer(&before).get();
            self.registers = Some(registers);
        }
        let mut has_written = has_moved || changed.is_some();
        self.extents = match (instruction.repeat, by_registers) {
            (Some(repeat), Some(last)) => {
                // For a string instruction, the operand names the element just written if the direction is
                // forwards.
                let is_backwards = after.flags & repeat.backwards_flag != 0;
                let last = AddrRange {
                    addr: last.addr.wrapping_add(if is_backwards { 2 * last.len } else { 0 }),
                    ..last
                };
                has_written |= if is_backwards { last.addr <= fault } else { last.end() > fault };
                certain.map(|certain| vec![certain.hull(last)])
            }
            _ if is_copy => certain.map(|certain| vec![certain]),
            // A processor may fault on an element that the mask leaves out, so the fault proves nothing.
            _ if instruction.is_masked() => {
                let by_mask = || instruction.masked_writes(of_operand, &vectors()?);
                let selected = if has_moved { scattered.or_else(by_mask) } else { None };
                Some(joined(selected.unwrap_or_else(|| self.changed_runs().collect())))
            }
            _ => first.map(|first| vec![first]),
        };
        has_written
    }
}

impl std::fmt::Display for PageWrite {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.writer {
            Writer::Program { store, .. } => write!(f, "`{}`", store.instruction.text),
            Writer::Kernel(Some(footprint)) => write!(f, "{}", footprint.syscall),
            Writer::Kernel(None) => write!(f, "the kernel"),
        }?;
        let changed = self.changed_runs().reduce(AddrRange::hull);
        let Self { tid, faults, extents, .. } = self;
        write!(f, " of {tid:?}: faults {faults:?}, changed {changed:?}, extents {extents:?}")
    }
}
