//! What commands have to say, beyond the events that the library hands out.

use super::{Addr, Crash, Error, Event, Origin, Placed, SizeSource, Stack, Value, Verdict};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub enum Record {
    Event(Event),
    Resolved(Placed),
    Symbol(Symbol),
    Error(Error),
    /// Something that happened and needs no action, such as "the process exited".
    Note(String),
    Echo(String),
    Value {
        expr: String,
        value: Value,
        /// For a `char *`: its string, and whether that is cut short.
        text: Option<(Value, bool)>,
        /// For bytes that show as text: those after its end that are not zero, each with its index.
        after_text: Vec<(u64, u8)>,
    },
    /// Of `printf`, which need not be whole lines.
    Printed {
        text: String,
        /// The same with the target's part of it made safe for a terminal.
        shown: String,
    },
    Memory {
        expr: String,
        addr: Addr,
        bytes: Vec<u8>,
    },
    Found {
        addr: Addr,
        symbol: Option<String>,
        /// The symbol with its member or element.
        part: Option<String>,
    },
    Watches(Vec<WatchRow>),
    Backtrace {
        tid: i32,
        comm: String,
        stack: Arc<Stack>,
    },
    Threads(Vec<ThreadRow>),
    Registers(Vec<(&'static str, u64)>),
    Crash(Box<Crash>),
    Origin(Box<Origin>),
    Verdict(Verdict),
    /// The frame that names refer to, as `backtrace` numbers it.
    Frame {
        number: usize,
        stack: Arc<Stack>,
    },
    /// The totals so far, for a live table.
    Progress(super::Summary),
    /// The same for a log that stays open for long.
    Heartbeat {
        time: std::time::SystemTime,
        time_ns: u64,
        totals: super::Summary,
    },
    /// One finding of `doctor`.
    Check {
        name: &'static str,
        result: Result<String, Error>,
    },
    Done {
        ok: bool,
    },
    /// All that the last input caused has been said.
    Ready,
    /// All that can be refused beforehand has passed, and the run starts. An old report may now be replaced.
    Running,
}

#[derive(Clone, Debug)]
pub struct ThreadRow {
    pub pid: i32,
    pub tid: i32,
    pub comm: String,
    pub current: bool,
    pub stack: Arc<Stack>,
}

/// A line of the session's watch table.
#[derive(Clone, Debug)]
pub struct WatchRow {
    pub watch: u32,
    pub spec: String,
    pub enabled: bool,
    pub hits: u64,
}

/// A name that can be watched.
#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: String,
    pub addr: u64,
    pub len: u64,
    pub size_source: SizeSource,
    pub kind: &'static str,
    pub module: String,
    pub file: Option<String>,
}
