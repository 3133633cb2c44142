//! What one thread did to the pages that were opened for it.

use super::protection::page_of;
use crate::arch;
use crate::model::{Addr, AddrRange, Instance, Patch, Registers, SpaceId, Tid};
use crate::plan::Store;
use crate::target::Memory;
use crate::target::procfs::Asleep;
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
    pub(super) sealed: Vec<Addr>,
    /// Those that had bytes on its pages.
    pub instances: Vec<Rc<Instance>>,
    /// The registers by which it is explained.
    pub registers: Option<Registers>,
    /// The one run of bytes that it wrote, where that is known.
    pub extent: Option<AddrRange>,
}

/// The buffer that a system call has filled, from its arguments and its result.
fn filled_by(&(number, arguments): &(i64, [u64; 6]), result: u64) -> Option<AddrRange> {
    let buffer = match number {
        libc::SYS_read | libc::SYS_pread64 | libc::SYS_getdents64 => 1,
        // With a place for the sender's address, or MSG_TRUNC, the result does not tell all.
        libc::SYS_recvfrom if arguments[4] == 0 && result <= arguments[2] => 1,
        libc::SYS_getrandom => 0,
        _ => return None,
    };
    (result as i64 > 0).then(|| AddrRange { addr: arch::untagged(Addr::new(arguments[buffer])), len: result })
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
            registers: None,
            extent: None,
        }
    }

    pub fn changed_runs(&self) -> impl Iterator<Item = AddrRange> {
        self.patches.iter().flat_map(Patch::changed_runs)
    }

    /// The bytes that are sure to have been written, whether they changed or not.
    pub fn faulted_bytes(&self) -> impl Iterator<Item = AddrRange> {
        // A futex call faults in order to find its page, and need not write.
        let is_futex =
            matches!(self.writer, Writer::Kernel(Some(Asleep { call: Some((libc::SYS_futex, _)), .. })));
        self.faults.iter().filter(move |_| !is_futex).map(|&addr| AddrRange { addr, len: 1 })
    }

    /// Whether some of `bytes` lie where it wrote more than there was room to keep.
    pub fn is_unkept(&self, bytes: AddrRange) -> bool {
        let unkept = self.faults.get(self.patches.len()..).and_then(|rest| rest.first().zip(rest.last()));
        unkept.is_some_and(|(&first, &last)| page_of(first).hull(page_of(last)).overlaps(bytes))
    }

    /// Takes in more of the same system call, which had slept in between.
    pub(super) fn extend(&mut self, later: Self) {
        for patch in later.patches {
            match self.patches.binary_search_by_key(&patch.addr, |known| known.addr) {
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
                for patch in self.patches.iter_mut().filter(|patch| !self.sealed.contains(&patch.addr)) {
                    if let Some(now) =
                        (patch.old == patch.new).then(|| memory.vector(patch.range())).flatten()
                    {
                        patch.new = now;
                    }
                }
                let result = after.general[usize::from(arch::RESULT_REGISTER)];
                self.extent = asleep.and_then(|asleep| filled_by(&asleep.call?, result));
                return true;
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
