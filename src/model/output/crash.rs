//! What is reported about a crash: the signal, the chain of writes that `why` has followed back, and its verdict.

use crate::model::{Addr, AddrRange, Bytes, Hit, Mode, Stack, Value};
use std::sync::Arc;

/// The death of a process by a signal. If a handler ran and did not mend the fault, the instruction is still that
/// of the fault.
#[derive(Clone, Debug, Default)]
pub struct Crash {
    pub signal: String,
    pub pid: i32,
    pub tid: i32,
    pub ip: Option<Addr>,
    pub instruction: Option<Arc<str>>,
    pub fault_addr: Option<Addr>,
    pub stack: Option<Arc<Stack>>,
    pub last_writes: Vec<Hit>,
    /// A sentence from `why` on what went wrong.
    pub note: Option<String>,
}

/// One link of the chain: some bytes, and the write that gave them their value.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The position in the chain. It is 1 for the bytes that the failing instruction itself has read.
    pub depth: u32,
    pub range: AddrRange,
    pub symbol: Option<String>,
    pub old: (Value, Bytes),
    pub new: (Value, Bytes),
    pub instruction: Option<Arc<str>>,
    pub mode: Option<Mode>,
    /// The writer's stack. `None` if nothing wrote the bytes.
    pub stack: Option<Arc<Stack>>,
    pub note: String,
    /// This write is proven to be the bug.
    pub culprit: bool,
}

/// The conclusion of `why`.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// A culprit was proven.
    pub found: bool,
    pub reason: String,
    /// How many times the program was really run.
    pub runs: u32,
    /// How many times a recording of it was replayed.
    pub replays: u32,
    /// What to try next.
    pub hint: Option<String>,
    /// The `tripline watch` command that stops at the culprit. Without a culprit, it is the `why --rerun` command for
    /// a run that cannot be replayed.
    pub command: Option<String>,
}
