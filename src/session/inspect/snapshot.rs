//! What is fetched of a stopped thread before an expression is evaluated in it.
//!
//! A snapshot has the thread's registers and loaded files, and one frame *in view*, which is gdb's selected frame.
//! Memory is not copied. Dropping the snapshot when the target runs is left to the caller.

use crate::explain::{Callers, LiveFrame, StoppedView};
use crate::model::{Addr, Registers, SpaceId, Tid, VectorRegisters};
use crate::sizer::Binding;
use crate::target::Program;
use std::cell::OnceCell;

/// Fetching a snapshot takes many syscalls, so a script keeps one from a statement to the next, until the target runs.
#[derive(Clone, Default)]
pub struct ThreadSnapshot {
    pub(super) program: Program,
    pub(super) tid: Option<Tid>,
    /// The registers of the frame in view.
    pub(super) registers: Option<Registers>,
    /// Where the thread's stack is unwound from, whichever frame is in view.
    pub(super) innermost: Option<(SpaceId, Registers)>,
    /// The thread's frames, which are unwound when a caller's variable is first needed.
    pub(super) callers: OnceCell<Callers>,
    /// The names that a hit adds: `$watch`, and at a return `$retval` and the parameters.
    pub(super) bound: Vec<Binding>,
    pub(super) vectors: Option<VectorRegisters>,
    pub(super) thread_pointer: Option<u64>,
    /// The canonical frame address of the frame in view.
    pub(super) frame: Option<Addr>,
    /// True if the frame in view is a caller's. Its program counter is then a return address, and only the
    /// callee-saved registers are known.
    pub(super) is_caller: bool,
    /// How many of the functions that are inlined there are out of view, from the innermost on.
    pub(super) inlined_hidden: usize,
}

impl ThreadSnapshot {
    /// The innermost frame of a held thread, as it was with `registers`.
    pub(super) fn of_thread(thread: &mut StoppedView, registers: Registers) -> Self {
        let program = thread.program();
        Self {
            innermost: Some((thread.space_id(), registers)),
            vectors: thread.vectors(),
            thread_pointer: thread.thread_pointer(),
            frame: thread.explain().frame_address(&registers),
            tid: Some(thread.tid()),
            registers: Some(registers),
            program,
            ..Self::default()
        }
    }

    /// The same moment with another frame in view, and with `inlined_hidden` of its inlined functions out of
    /// view.
    pub fn in_frame(mut self, &LiveFrame { step, registers }: &LiveFrame, inlined_hidden: usize) -> Self {
        self.bound.retain(|(name, _)| name.starts_with('$'));
        let (frame, is_caller) = (step.frame_address, step.is_return);
        Self { registers: Some(registers), frame, is_caller, inlined_hidden, ..self }
    }
}
