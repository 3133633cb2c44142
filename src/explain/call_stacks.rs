//! Remembers the stacks of calls, so that one which comes again is known without unwinding it.
//!
//! A replay reports calls of the allocator by the million, from few stacks. A stack is the same as an earlier one if it
//! begins with the same registers, and has the same values in the words that decided the earlier walk. Finding those
//! words is left to the unwinder.

use crate::arch;
use crate::model::{Addr, Registers, Stack, Words};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The most stacks that are kept for one beginning, and the most beginnings.
const LIMITS: (usize, usize) = (32, 10_000);

/// What a walk has depended on, beside its first program counter and stack pointer.
#[derive(Default)]
pub struct DecidingWords {
    /// The addresses of words on the stack, innermost first.
    pub on_stack: Vec<Addr>,
    pub has_frame_pointer: bool,
}

struct KnownStack {
    /// Each deciding word, with its offset from the stack pointer.
    words: Vec<(usize, u64)>,
    frame_pointer: Option<Addr>,
    stack: Arc<Stack>,
}

#[derive(Default)]
pub struct CallStacks(FxHashMap<(Addr, Addr, Option<u64>), Vec<KnownStack>>);

fn word(copied: &[u8], offset: usize) -> Option<u64> {
    Words(copied.get(offset..)?).next()
}

fn beginning(registers: &Registers, copied: &[u8]) -> (Addr, Addr, Option<u64>) {
    (registers.pc_addr(), arch::stack_pointer(registers), word(copied, 0))
}

impl CallStacks {
    /// `copied` is the stack from the stack pointer up.
    pub fn find(&self, registers: &Registers, copied: &[u8]) -> Option<Arc<Stack>> {
        let is_same = |known: &&KnownStack| {
            known.frame_pointer.is_none_or(|value| value == registers.addr_in(arch::FRAME_POINTER))
                && known.words.iter().all(|&(offset, value)| word(copied, offset) == Some(value))
        };
        Some(self.0.get(&beginning(registers, copied))?.iter().rfind(is_same)?.stack.clone())
    }

    pub fn add(
        &mut self,
        (registers, copied): (&Registers, &[u8]),
        deciding: DecidingWords,
        stack: Arc<Stack>,
    ) -> Option<()> {
        let with_value = |addr: Addr| {
            let offset = addr.checked_offset_from(arch::stack_pointer(registers))? as usize;
            Some((offset, word(copied, offset)?))
        };
        let words = deciding.on_stack.into_iter().map(with_value).collect::<Option<_>>()?;
        if self.0.len() == LIMITS.1 {
            self.0.clear();
        }
        let known = self.0.entry(beginning(registers, copied)).or_default();
        known.drain(..known.len().saturating_sub(LIMITS.0 - 1));
        let frame_pointer = deciding.has_frame_pointer.then(|| registers.addr_in(arch::FRAME_POINTER));
        known.push(KnownStack { words, frame_pointer, stack });
        Some(())
    }
}
