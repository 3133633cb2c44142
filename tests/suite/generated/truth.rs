//! What a program really wrote to its place, read from the log that tests/programs/generated/truth.h writes.
//!
//! A *memory* is one copy of the place. A fork, an exec, a move and each call of a local's function begin a new one.
//! Times are values of a counter that all threads share, so two writes whose times overlap may have come in either
//! order. Offsets count from the start of the place.

use super::operations::{self, Writer};
use super::plan::{Plan, Race, Step};
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

/// How a memory began or ended, in the order of `enum cause`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Start,
    Fork,
    Exec,
    Call,
    Move,
    Exit,
}

#[derive(Clone, Debug)]
pub struct Memory {
    /// The time at which it began.
    pub id: u64,
    pub cause: Cause,
    /// The memory whose bytes it began with.
    pub parent: Option<u64>,
    pub address: u64,
    /// How it ended, and with which bytes.
    pub end: Option<(Cause, Vec<u8>)>,
}

/// What a write did to one byte. `None` is a value that the program could not know.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// Only an atomic instruction in a race gives this. Otherwise it follows from the earlier writes.
    pub before: Option<u8>,
    pub after: Option<u8>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub step: usize,
    pub name: &'static str,
    pub writer: Writer,
    pub pid: u64,
    pub tid: u64,
    pub memory: u64,
    pub time: Range<u64>,
    pub offset: usize,
    /// One entry for each byte from `offset` on. `None` is a byte that a mask left out.
    pub bytes: Vec<Option<Stored>>,
    /// For an atomic addition whose values the thread could not know: its race and its addend.
    pub counts: Option<(Race, u64)>,
    /// A child of `vfork` made it, in its parent's memory.
    pub is_in_vfork: bool,
}

impl Write {
    pub fn at(&self, offset: usize) -> Option<Stored> {
        *self.bytes.get(offset.checked_sub(self.offset)?)?
    }

    pub fn offsets(&self) -> impl Iterator<Item = usize> {
        (self.offset..self.offset + self.bytes.len()).filter(|&offset| self.at(offset).is_some())
    }
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { step, name, pid, tid, memory, time, offset, bytes, .. } = self;
        let end = offset + bytes.len();
        write!(
            f,
            "step {step} `{name}` by {pid}/{tid} at time {time:?} to memory {memory}, bytes {offset}..{end}: "
        )?;
        bytes.iter().take(64).try_for_each(|byte| match byte.map(|stored| stored.after) {
            Some(Some(after)) => write!(f, "{after:02x}"),
            Some(None) => write!(f, "??"),
            None => write!(f, "--"),
        })
    }
}

#[derive(Default)]
pub struct Truth {
    pub memories: Vec<Memory>,
    /// The steps that wrote at least one byte of the place, in the order of their ends.
    pub writes: Vec<Write>,
    /// The thread and the bytes of each copy that the program has made for its log, after a step.
    pub reads: Vec<(u64, Range<usize>)>,
    /// The step that each call instruction of `call_from_site` ran.
    pub sites: HashMap<u64, usize>,
}

/// `struct record`, as 64-bit words.
type Header = [u64; 11];
/// Where the records start: after two counters and the outcomes.
const RECORDS_AT: usize = 16 + 2048 * 32;
pub const SITE_SIZE: u64 = 8;

fn word_at(log: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(log[at..at + 8].try_into().unwrap())
}

impl Truth {
    pub fn read(plan: &Plan, path: &str) -> Self {
        const CAUSES: [Cause; 6] =
            [Cause::Start, Cause::Fork, Cause::Exec, Cause::Call, Cause::Move, Cause::Exit];
        // The file is large and mostly a hole.
        let read = |length: usize| {
            let mut bytes = vec![0; length];
            std::io::Read::read_exact(&mut std::fs::File::open(path).unwrap(), &mut bytes).unwrap();
            bytes
        };
        let log = read(RECORDS_AT + word_at(&read(8), 0) as usize);
        let (mut truth, mut at) = (Self::default(), RECORDS_AT);
        while at < log.len() {
            let header: Header = std::array::from_fn(|index| word_at(&log, at + 8 * index));
            let [kind, memory, _, _, size, cause, parent, address, ..] = header;
            let bytes = &log[at + size_of::<Header>()..][..size as usize];
            at += size_of::<Header>() + bytes.len().next_multiple_of(8);
            match kind {
                1 => truth.add_step(plan, header, bytes),
                2 => {
                    let (cause, parent) = (CAUSES[cause as usize], (parent != 0).then_some(parent));
                    truth.memories.push(Memory { id: memory, cause, parent, address, end: None });
                }
                3 => {
                    let ended = truth.memories.iter_mut().find(|known| known.id == memory).unwrap();
                    ended.end = Some((CAUSES[cause as usize], bytes.to_vec()));
                }
                _ => panic!("{path} has a record of kind {kind}"),
            }
        }
        truth.writes.sort_by_key(|write| write.time.end);
        truth
    }

    fn add_step(&mut self, plan: &Plan, header: Header, logged: &[u8]) {
        let [_, memory, begin, end, _, index, pid, tid, site, result, error] = header;
        let step = &plan.steps[index as usize];
        self.sites.insert(site, index as usize);
        let place = plan.place.range();
        let copied = step.offset.max(place.start)..(step.offset + logged.len()).min(place.end);
        self.reads.extend(
            (!copied.is_empty()).then(|| (tid, copied.start - place.start..copied.end - place.start)),
        );
        let Some(operation) = operations::named(step.name) else { return };
        if error != 0 && step.name != "sleep_interrupted" {
            return;
        }
        let shared = step.offset.max(place.start)..(step.offset + step.length).min(place.end);
        let (before, after, addend) =
            if step.race.is_some() { racing_values(step, result) } else { (None, None, None) };
        let stored = |index: usize| {
            let byte_of = |number: u64| number.to_le_bytes()[index];
            match step.race {
                Some(_) => Stored { before: before.map(byte_of), after: after.map(byte_of) },
                None => Stored { before: None, after: step.filled_with.or_else(|| Some(logged[index])) },
            }
        };
        let indices = shared.clone().map(|offset| offset - step.offset);
        let bytes: Vec<_> =
            indices.map(|index| operation.writes(index, step.value).then(|| stored(index))).collect();
        if bytes.iter().any(Option::is_some) {
            self.writes.push(Write {
                step: index as usize,
                name: step.name,
                writer: operation.writer,
                pid,
                tid,
                memory,
                time: begin..end,
                offset: shared.start - place.start,
                bytes,
                counts: step.race.zip(addend),
                is_in_vfork: plan.is_in_vfork(index as usize),
            });
        }
    }

    pub fn memory(&self, id: u64) -> &Memory {
        self.memories.iter().find(|memory| memory.id == id).unwrap()
    }

    /// How the memory began that this one is, or has been copied from.
    pub fn origin(&self, id: u64) -> Cause {
        let memory = self.memory(id);
        memory.parent.map_or(memory.cause, |parent| self.origin(parent))
    }

    pub fn is_local(&self, id: u64) -> bool {
        self.origin(id) == Cause::Call
    }

    /// The indices of the writes that made a memory's bytes: those that it inherited, and then its own.
    pub fn history(&self, id: u64) -> Vec<usize> {
        let mut history = self.memory(id).parent.map(|parent| self.history(parent)).unwrap_or_default();
        history.retain(|&index| self.writes[index].time.end < id);
        history.extend((0..self.writes.len()).filter(|&index| self.writes[index].memory == id));
        history
    }
}

/// The value before a racing write, the value after it, and otherwise what it added. Memory tells nothing in a race,
/// so these come from the instruction's operand and result.
fn racing_values(step: &Step, result: u64) -> (Option<u64>, Option<u64>, Option<u64>) {
    let is_expected = (result ^ step.value) << (64 - 8 * step.length) == 0;
    match step.name {
        "mov" => (None, Some(step.value), None),
        "xchg" => (Some(result), Some(step.value), None),
        "xadd" => (Some(result), Some(result.wrapping_add(step.value)), None),
        "cmpxchg" => (Some(result), Some(result.wrapping_add(is_expected.into())), None),
        "lock_add" => (None, None, Some(step.value)),
        "lock_sub" => (None, None, Some(step.value.wrapping_neg())),
        "lock_dec" => (None, None, Some(u64::MAX)),
        name => panic!("`{name}` cannot race"),
    }
}
