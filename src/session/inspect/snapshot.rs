//! What is fetched of a stopped thread before an expression is evaluated in it.

use crate::explain::{Callers, LiveFrame, StoppedView};
use crate::model::{Addr, Registers, SpaceId, Tid, VectorRegisters};
use crate::sizer::Binding;
use crate::target::Program;
use std::cell::OnceCell;

/// Fetching a snapshot takes many syscalls, so a script keeps one from a statement to the next, until the target runs.
#[derive(Clone)]
pub struct ThreadSnapshot {
    pub(super) program: Program,
    pub(super) tid: Option<Tid>,
    /// The registers of the frame in view.
    pub(super) registers: Option<Registers>,
    /// Where the thread's stack is unwound from, whichever frame is in view.
    pub(super) innermost: Option<(SpaceId, Registers)>,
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
    /// For a thread that is not held, or for none. `registers` are those of its hit, if it has one.
    pub(super) fn of_program(program: Program, tid: Option<Tid>, registers: Option<Registers>) -> Self {
        let (innermost, callers, bound, vectors, thread_pointer, frame, is_caller, inlined_hidden) =
            Default::default();
        Self {
            program,
            tid,
            registers,
            innermost,
            callers,
            bound,
            vectors,
            thread_pointer,
            frame,
            is_caller,
            inlined_hidden,
        }
    }

    /// The innermost frame of a held thread, as it was with `registers`.
    pub(super) fn of_thread(thread: &mut StoppedView, registers: Registers) -> Self {
        let program = thread.program();
        Self {
            innermost: Some((thread.space_id(), registers)),
            vectors: thread.vectors(),
            thread_pointer: thread.thread_pointer(),
            frame: thread.explain().frame_address(&registers),
            ..Self::of_program(program, Some(thread.tid()), Some(registers))
        }
    }

    /// The same moment as another frame of the thread sees it, without this many of its inlined functions.
    pub fn in_frame(mut self, &LiveFrame { step, registers }: &LiveFrame, inlined_hidden: usize) -> Self {
        self.bound.retain(|(name, _)| name.starts_with('$'));
        Self {
            registers: Some(registers),
            frame: step.frame_address,
            is_caller: step.is_return,
            inlined_hidden,
            ..self
        }
    }
}
