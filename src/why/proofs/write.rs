//! One write that a run has seen, and the facts that a closer look at the writing thread has given.
//!
//! Every write gets a [`PastWrite`], which is cheap. [`WriteFacts`] take milliseconds, so a run gathers them only
//! for writes that are likely to matter; for any other, a later run has to stop at the write.

use super::{MemoryRead, StepStart, allocator_in};
use crate::explain::NamedBytes;
use crate::model::{Addr, Stack, Tid};
use crate::sizer::runtimes::is_allocator;
use std::rc::Rc;
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct PastWrite {
    /// All the watched bytes before the write, including any that it did not touch.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    pub tid: Tid,
    pub pc: Addr,
    /// How often its process had run the instruction before. Only a trace tells that.
    pub earlier_runs: Option<u64>,
    /// The write's number, from 1, among the writes of this value by this instruction.
    pub ordinal: u64,
    /// The write's number, from 1, among the writes of this value by any instruction.
    pub ordinal_of_value: u64,
    /// The write's number among all the writes of its run, whichever bytes they went to.
    pub sequence: u64,
    /// The disassembled instruction.
    pub instruction: Option<Arc<str>>,
    pub stack: Arc<Stack>,
    pub by_syscall: bool,
    pub facts: Option<Rc<WriteFacts>>,
}

#[derive(Clone, Debug, Default)]
pub struct WriteFacts {
    /// The writer's stack, including functions that have left it by a tail call.
    pub stack: Arc<Stack>,
    /// The function of the C library that has made the write for the program.
    pub routine: Option<String>,
    /// The variable or member that holds the bytes, as the writing thread knows it.
    pub place: Option<NamedBytes>,
    /// The executable or library in which `tripline watch` finds `place` by its name.
    pub home: Option<String>,
    /// Words such as `past the end of name (char[16])`, if the write is proven to be an overrun.
    pub overrun: Option<String>,
    /// The bytes belong to a call that is in progress on the writer's own stack.
    pub is_in_live_frame: bool,
    /// The program, and not the allocator, has written the size field of one of glibc's chunks.
    pub hits_chunk_size: bool,
    /// The write has gone through a pointer to where a call in progress keeps its return address.
    pub hits_return_address: bool,
    /// The loads that the written value was made from.
    pub sources: Vec<MemoryRead>,
    /// Where to step from to find more sources. Empty if there are no more.
    pub starts: Vec<StepStart>,
    /// Every part of the value was followed back to a load or a constant.
    pub is_understood: bool,
}

impl PastWrite {
    /// The best stack that is known for the write.
    pub fn stack(&self) -> &Arc<Stack> {
        self.facts.as_ref().map_or(&self.stack, |facts| &facts.stack)
    }

    /// The name of the allocator function that has made the write, if one has.
    pub fn allocator(&self) -> Option<String> {
        let called = self.facts.as_ref().and_then(|facts| facts.routine.clone());
        called.filter(|name| is_allocator(name)).or_else(|| allocator_in(&self.stack))
    }

    pub fn is_by_free(&self) -> bool {
        self.allocator().as_deref() == Some("free")
    }

    pub fn is_by_realloc(&self) -> bool {
        self.allocator().is_some_and(|name| name.starts_with("realloc"))
    }
}

impl WriteFacts {
    /// The load that the value came from, if the write is a plain copy of it.
    pub fn original(&self) -> Option<&MemoryRead> {
        match &self.sources[..] {
            [only] if only.load.is_copy && self.is_understood => Some(only),
            _ => None,
        }
    }
}
