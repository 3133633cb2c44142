//! Where a value came from, as far as the code and the stepped instructions show, and where a later run would have
//! to begin single-stepping to show the rest. `questions::stopped::rewind` works it out.

use super::{CodePath, Load, LoadRole, Slice};
use crate::model::{Addr, AddrRange};

/// An instruction from which single-stepping would show what the code alone does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepStart {
    pub pc: Addr,
    /// The stack pointer at that instruction. It tells the call that matters from other calls of the function.
    pub stack_pointer: Option<Addr>,
    /// The canonical frame address of that call. Once the stack pointer is above it, the call has returned.
    pub frame_address: Option<Addr>,
}

/// What is known about the origin of one value. The default is a value that came from no load.
#[derive(Clone, Default)]
pub struct Trail {
    /// If there are `starts`, the slice has only the loads that all possible paths share.
    pub slice: Slice,
    /// Empty if the slice is all there is to know. The last is a function's entry, which every path passes.
    pub starts: Vec<StepStart>,
    /// The instruction past which the value could not be followed, if there is one.
    pub blocked_at: Option<Addr>,
    /// The thread's instructions, as far back as only one path is possible.
    pub path: CodePath,
}

impl Trail {
    /// The trail of a value that is known to be a copy of the bytes at `range`, without a look at any instruction.
    pub fn of_bytes(range: AddrRange, value: Option<Vec<u8>>) -> Self {
        let load =
            Load { range, value, role: LoadRole::Value, is_copy: true, pc: Addr::NULL, later_stores: 0 };
        Self { slice: Slice { loads: vec![load], ..Slice::default() }, ..Self::default() }
    }

    /// Whether every part of the value was followed back to a load or a constant.
    pub fn is_whole(&self) -> bool {
        self.starts.is_empty() && self.blocked_at.is_none()
    }
}
