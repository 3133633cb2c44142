//! Which instruction made the access.

use super::repeat::passing_operand;
use super::{KnownCode, SpaceView};
use crate::arch::{self, Instruction, MemoryOperand};
use crate::model::Words;
use crate::model::{Access, Addr, AddrRange, Registers, Trap};
use crate::plan::Breakpoint;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Longer functions are decoded from a nearer point, not from their start.
const MAX_DECODED: u64 = 1 << 20;
const LOOK_BACK: u64 = 96;
const LOOK_AHEAD: u64 = 16;

#[derive(Clone, Default)]
pub struct Accessor {
    pub instruction: Option<Rc<Instruction>>,
    /// It is a call, and the trap's registers are those of its callee.
    pub is_call: bool,
    /// Without an instruction: the bytes that the one before the trap accessed instead.
    pub elsewhere: Option<AddrRange>,
}

impl Accessor {
    /// For a write whose instruction is known without a trap. It is `None` for a write by the kernel.
    pub fn of_store(instruction: Option<Rc<Instruction>>) -> Self {
        let is_call = instruction.as_ref().is_some_and(|instruction| instruction.next.is_none());
        Self { instruction, is_call, elsewhere: None }
    }

    pub fn is_exclusive(&self) -> bool {
        self.instruction.as_ref().is_some_and(|instruction| instruction.exclusive)
    }

    pub fn has_lanes(&self) -> bool {
        self.instruction.as_ref().is_some_and(|instruction| instruction.has_lanes())
    }

    /// A sentence for a vector load that reaches beyond `place`. Routines like `strlen` load whole vectors, and
    /// ignore the bytes that are not their string's. A load that starts inside the place is suspect only if it
    /// is aligned, as those of a loop are.
    pub fn note_on_vector_load(&self, trap: &Trap, place: AddrRange, label: &str) -> Option<String> {
        let (instruction, registers) = (self.instruction.as_ref()?, trap.registers.as_ref()?);
        let load = instruction.operands.iter().find(|it| it.reads && it.width >= 16 && it.lanes.is_none())?;
        let bytes = load.bytes(registers)?;
        let may_pass_over =
            bytes.addr < place.addr || bytes.end() > place.end() && bytes.addr.misalignment(bytes.len) == 0;
        may_pass_over.then(|| {
            format!(
                "this {}-byte vector load also covers other data, and may only have passed over {label}",
                bytes.len
            )
        })
    }
}

/// Code around `pc`: the bytes, their address, and whether an instruction starts there.
pub(super) fn code_around(view: SpaceView, pc: Addr) -> Option<(Vec<u8>, Addr, bool)> {
    let kernel = view.kernel.filter(|_| pc.is_in_kernel());
    let module = match kernel {
        Some(kernel) => kernel.holding(pc, false),
        None => view.mappings.code_at(pc).cloned(),
    };
    let function = module.as_ref().and_then(|module| {
        let by_unwind_table = module.image.unwind_row(module.linked(pc)).map(|row| row.function.start);
        Some(module.live(by_unwind_table.or_else(|| Some(module.symbol_at(pc)?.addr))?))
    });
    let function =
        function.filter(|&start| pc.wrapping_offset_from(start) <= MAX_DECODED && !arch::TRAPS_BEFORE_ACCESS);
    let read = |start: Addr| {
        let len = pc - start + LOOK_AHEAD;
        // The file is better than memory: it outlives the process, and has no debugger's breakpoints in it.
        let stored =
            module.as_ref().and_then(|module| module.image.elf.as_ref()?.bytes_at(module.linked(start)));
        let memory = kernel.map_or(view.memory, |kernel| &kernel.memory);
        let bytes = stored.map(|bytes| bytes[..bytes.len().min(len as usize)].to_vec());
        let live = |len| memory.vector(AddrRange { addr: start, len });
        Some((bytes.or_else(|| live(len)).or_else(|| live(len - LOOK_AHEAD))?, start, function.is_some()))
    };
    read(function.unwrap_or(pc.saturating_sub(LOOK_BACK))).or_else(|| read(pc.align_down(4096)))
}

/// How sure it is that an instruction fired a trap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likelihood {
    PassedLongAgo,
    AddressUnknown,
    JustPassed,
    Overlaps,
}

/// `None` if the instruction cannot have touched the trap's slot.
fn likelihood(
    instruction: &Instruction,
    registers: &Registers,
    breakpoint: &Breakpoint,
) -> Option<Likelihood> {
    if instruction.repeat.is_some() {
        let (_, distance) = passing_operand(instruction, registers, breakpoint.slot, breakpoint.access)?;
        return Some(if distance < 4096 { Likelihood::JustPassed } else { Likelihood::PassedLongAgo });
    }
    let of_operand = |operand: &MemoryOperand| match operand.bytes(registers) {
        Some(bytes) => bytes.overlaps(breakpoint.slot).then_some(Likelihood::Overlaps),
        None => Some(Likelihood::AddressUnknown),
    };
    instruction
        .operands
        .iter()
        .filter(|operand| operand.writes || breakpoint.access.reads())
        .filter_map(of_operand)
        .max()
}

#[derive(Default)]
pub(super) struct Accessors {
    known_code: KnownCode,
    /// By a trap's address, and whether it is an execution trap.
    instructions: FxHashMap<(Addr, bool), Vec<Rc<Instruction>>>,
    calls: FxHashMap<Addr, Option<Rc<Instruction>>>,
}

impl Accessors {
    pub fn known_code(&self) -> &KnownCode {
        &self.known_code
    }

    pub fn find(&mut self, view: SpaceView, trap: &Trap, breakpoint: &Breakpoint) -> Accessor {
        let Some(pc) =
            trap.registers.map(|registers| registers.pc_addr()).or(trap.kernel_stack.first().copied())
        else {
            return Accessor::default();
        };
        let executes = breakpoint.access == Access::Execute;
        let decode = || {
            self.known_code.insert(pc);
            let Some((code, start, aligned)) = code_around(view, pc) else { return Vec::new() };
            let found = if executes {
                arch::instruction_at(&code, start, pc).into_iter().collect()
            } else {
                arch::trap_candidates(&code, start, aligned, pc)
            };
            found.into_iter().map(Rc::new).collect()
        };
        let candidates = self.instructions.entry((pc, executes)).or_insert_with(decode);
        let Some(registers) = trap.registers.as_ref().filter(|_| !executes) else {
            return Accessor { instruction: candidates.last().cloned(), ..Accessor::default() };
        };
        let likelihood = |instruction: &Instruction| likelihood(instruction, registers, breakpoint);
        let best = candidates
            .iter()
            .filter_map(|candidate| Some((likelihood(candidate)?, candidate)))
            .max_by_key(|&(sure, _)| sure);
        let best = best
            .map(|(_, instruction)| instruction)
            .or(candidates.first().filter(|_| arch::TRAPS_BEFORE_ACCESS));
        if let Some(instruction) = best {
            return Accessor { instruction: Some(instruction.clone()), ..Accessor::default() };
        }
        let elsewhere = candidates.last().and_then(|before| before.operands.last()?.bytes(registers));
        let on_stack = || {
            Words(&trap.stack)
                .next()
                .map(Addr::new)
                .or_else(|| view.memory.pointer(arch::stack_pointer(registers)).filter(|_| trap.held))
        };
        let Some(returns_to) =
            on_stack().filter(|&addr| !trap.in_kernel && view.mappings.is_code(addr.wrapping_sub(1)))
        else {
            return Accessor { elsewhere, ..Accessor::default() };
        };
        let call = self.calls.entry(returns_to).or_insert_with(|| {
            self.known_code.insert(returns_to);
            let (code, start, _) = code_around(view, returns_to - 1)?;
            arch::call_returning_to(&code, start, returns_to).map(Rc::new)
        });
        let instruction = call.clone().filter(|call| likelihood(call).is_some());
        Accessor { is_call: instruction.is_some(), instruction, elsewhere }
    }
}
