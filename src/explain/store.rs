//! Decodes the store that a thread was about to make when it faulted on a protected page.
//!
//! If the store is part of a routine such as `memcpy`, the routine's return address is found too, so that the
//! `pages` backend can treat the whole copy as one write. Each instruction is decoded once.

use super::accessor::code_around;
use super::frames::frames_at;
use super::unwind::Unwinder;
use super::{KnownCode, SpaceView};
use crate::arch::{self, Instruction};
use crate::model::{Addr, Registers};
use crate::plan::Store;
use crate::sizer::runtimes::{GO_COPIES, is_string_routine};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A heuristic: no copying routine has a larger frame, so a frame address further up the stack is not believed.
const MAX_FRAME: u64 = 512;

/// Whether the instruction is one of the accesses of `memcpy`, `memset` or a similar routine.
fn is_in_copy(view: SpaceView, instruction: &Instruction) -> bool {
    let pc = instruction.addr;
    let Some(frame) = frames_at(view.mappings.code_at(pc), (pc, pc)).pop() else { return false };
    match frame.function.as_deref() {
        Some(name) => GO_COPIES.contains(&name) || is_string_routine(&frame),
        // A heuristic for a libc without its debug file: its other unnamed functions seldom move vectors.
        None => is_string_routine(&frame) && instruction.operands.iter().any(|operand| operand.width >= 16),
    }
}

#[derive(Default)]
pub(super) struct Stores {
    pub known_code: KnownCode,
    /// Each instruction that has faulted, and whether it is part of a copying routine.
    stores: FxHashMap<Addr, Option<(Rc<Instruction>, bool)>>,
}

impl Stores {
    /// The instruction at `pc`, and whether it is part of a copying routine.
    pub fn decode(&mut self, view: SpaceView, pc: Addr) -> Option<&(Rc<Instruction>, bool)> {
        let decode = || {
            self.known_code.insert(pc);
            let (code, start, _) = code_around(view, pc)?;
            let instruction = arch::instruction_at(&code, start, pc)?;
            let is_in_copy = instruction.repeat.is_none() && is_in_copy(view, &instruction);
            Some((Rc::new(instruction), is_in_copy))
        };
        self.stores.entry(pc).or_insert_with(decode).as_ref()
    }

    /// The store at the thread's program counter. Of `registers`, only that, the stack pointer and any link
    /// register need be filled in.
    pub fn find(&mut self, view: SpaceView, registers: &Registers, unwinder: &mut Unwinder) -> Option<Store> {
        let sp = arch::stack_pointer(registers);
        let (instruction, is_in_copy) = self.decode(view, registers.pc_addr())?.clone();
        let frame = if is_in_copy { unwinder.frame_address(view, registers) } else { None };
        let returns_to =
            frame.and_then(|frame| match (arch::LINK_REGISTER, frame.checked_offset_from(sp)?) {
                (None, 8..=MAX_FRAME) => view.memory.pointer(frame - 8),
                (Some(link), 0) => Some(Addr::new(arch::code_address(registers.general[usize::from(link)]))),
                _ => None,
            });
        Some(Store { instruction, copy_returns_to: returns_to.filter(|&addr| view.mappings.is_code(addr)) })
    }
}
