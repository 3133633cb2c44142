//! A crash, and the chain of writes that leads back from it.

use super::{Addr, AddrRange, Bytes, Hit, Mode, Stack, Value};
use std::sync::Arc;

/// A process died of a signal. After a handler that did not mend a fault, the instruction is the fault's.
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
    /// From `why`: what went wrong, in a sentence.
    pub note: Option<String>,
}

/// One link of the chain: some bytes, and the write that gave them their value.
#[derive(Clone, Debug)]
pub struct Origin {
    /// 1 for what the symptom itself has read.
    pub depth: u32,
    pub range: AddrRange,
    pub symbol: Option<String>,
    pub old: (Value, Bytes),
    pub new: (Value, Bytes),
    pub instruction: Option<Arc<str>>,
    pub mode: Option<Mode>,
    /// `None` if nothing wrote them.
    pub stack: Option<Arc<Stack>>,
    pub note: String,
    pub culprit: bool,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub found: bool,
    pub reason: String,
    pub runs: u32,
    /// What to try next.
    pub hint: Option<String>,
    /// The `tripline watch` command that stops at the culprit.
    pub command: Option<String>,
}
