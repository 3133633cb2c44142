//! Keeps the records and events of a traced process in order, within a bound on memory.
//!
//! The oldest chunks are dropped. What a reader then misses is a [`Wanted`]. A later replay looks for those with a
//! [`Fetch`], which keeps only the chunks around what it finds.

use super::{Stretches, Time};
use crate::model::{Addr, AddrRange, Tid};
use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::Rc;

/// The tape holds this many bytes of the latest chunks.
const MAX_BYTES: usize = 128 << 20;
/// A fetch keeps this many bytes of chunks up to each thing that it finds.
const FETCHED_BYTES: usize = 6 << 20;

/// Something that has happened between two instructions.
#[derive(Clone, Copy, Debug)]
pub enum Between {
    /// The kernel has written `bytes` for the thread's latest syscall or signal, which came at `asked_at`. If they are
    /// those that an earlier syscall has sent, `sent` tells from where, and when.
    KernelWrote { bytes: AddrRange, asked_at: Time, sent: Option<(Addr, Tid, Time)> },
    /// The memory has been mapped anew.
    Replaced(AddrRange),
    /// The thread has its registers back that it had at this time, before a signal's handler.
    Restored(Time),
    /// The thread begins, with the registers of this one.
    Began(Tid),
}

/// What one thread has done without a break.
pub struct Chunk {
    pub tid: Tid,
    pub start: Time,
    pub end: Time,
    pub words: Vec<u64>,
    /// A chunk has either words or this.
    pub between: Option<Between>,
    index: OnceCell<Vec<(u32, u32)>>,
}

impl Chunk {
    pub fn new(tid: Tid, (start, end): (Time, Time), words: Vec<u64>, between: Option<Between>) -> Self {
        Self { tid, start, end, words, between, index: OnceCell::new() }
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + 8 * self.words.capacity()
    }

    /// For each record, the index of its first word, and its time from the chunk's start.
    pub fn index(&self, stretches: &Stretches) -> &[(u32, u32)] {
        self.index.get_or_init(|| {
            let mut time = 0;
            let entry = |(number, record): (usize, &[u64])| {
                let start = time;
                time += u32::from(stretches.extents[number].time);
                ((self.words.len() - record.len()) as u32, start)
            };
            stretches.records(&self.words).map(entry).collect()
        })
    }

    /// Gives `visit` each store to `bytes`: its time, its record's place and its instruction's index there.
    pub fn for_each_store(
        &self,
        stretches: &Stretches,
        bytes: AddrRange,
        mut visit: impl FnMut(Time, (usize, u8)),
    ) {
        let mut time = self.start;
        for (number, record) in stretches.records(&self.words) {
            let stretch = &stretches.all[number];
            for &(index, access) in &stretch.stores {
                if stretch.instructions[usize::from(index)]
                    .access(access, record)
                    .is_some_and(|own| own.overlaps(bytes))
                {
                    visit(time + Time::from(index), (self.words.len() - record.len(), index));
                }
            }
            time += Time::from(stretches.extents[number].time);
        }
    }

    /// Whether the event of this chunk gives new contents to any of `bytes`.
    pub fn event_changes(&self, bytes: AddrRange) -> bool {
        matches!(self.between, Some(Between::KernelWrote { bytes: own, .. } | Between::Replaced(own)) if own.overlaps(bytes))
    }
}

/// The latest chunks, up to a number of bytes.
#[derive(Default)]
struct Recent {
    chunks: VecDeque<Rc<Chunk>>,
    bytes: usize,
}

impl Recent {
    /// Adds a chunk, and returns the words of one that has been dropped, so that their memory can be used again.
    fn push(&mut self, chunk: Chunk, most_bytes: usize) -> Vec<u64> {
        self.bytes += chunk.bytes();
        self.chunks.push_back(chunk.into());
        let mut spare = Vec::new();
        while let Some(oldest) = self.chunks.pop_front_if(|_| self.bytes > most_bytes) {
            self.bytes -= oldest.bytes();
            spare = Rc::into_inner(oldest).map_or(spare, |oldest| oldest.words);
        }
        spare
    }
}

/// Something that a reader has missed: what came just before a time, or the last store to some bytes before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub before: Time,
    pub bytes: Option<AddrRange>,
}

#[derive(Default)]
pub struct Tape {
    recent: Recent,
    /// Older chunks, in order, with holes between them.
    fetched: Vec<Rc<Chunk>>,
    /// What those were fetched for.
    pub answered: Vec<Wanted>,
}

impl Tape {
    /// Returns a vector that the next chunk can use.
    pub fn push(&mut self, chunk: Chunk) -> Vec<u64> {
        self.recent.push(chunk, MAX_BYTES)
    }

    pub fn chunks(&self) -> Vec<&Chunk> {
        self.fetched.iter().chain(&self.recent.chunks).map(Rc::as_ref).collect()
    }

    /// A search for `wanted`, and for all that was wanted before, with the time at which it can end.
    pub fn fetch(&self, wanted: Vec<Wanted>) -> (Fetch, Time) {
        let found =
            Vec::from_iter(self.answered.iter().copied().chain(wanted).map(|each| (each, Vec::new())));
        let latest = found.iter().map(|(each, _)| each.before).max().unwrap_or(0);
        (
            Fetch { recent: Recent::default(), found },
            latest.min(self.recent.chunks.front().map_or(0, |first| first.start)),
        )
    }

    pub fn take_in(&mut self, fetch: Fetch) {
        let (answered, found): (_, Vec<_>) = fetch.found.into_iter().unzip();
        let mut found = Vec::from_iter(found.into_iter().flatten());
        found.sort_by_key(|&(serial, _)| serial);
        found.dedup_by_key(|(serial, _)| *serial);
        (self.answered, self.fetched) = (answered, found.into_iter().map(|(_, chunk)| chunk).collect());
    }
}

/// Chunks with their numbers in the order of one replay.
type NumberedChunks = Vec<(u64, Rc<Chunk>)>;

pub struct Fetch {
    recent: Recent,
    found: Vec<(Wanted, NumberedChunks)>,
}

impl Fetch {
    /// Takes in the chunk with the number `serial`. Returns a vector that the next chunk can use.
    pub fn push(&mut self, (serial, chunk): (u64, Chunk), stretches: &Stretches) -> Vec<u64> {
        let spare = self.recent.push(chunk, FETCHED_BYTES);
        let Some(chunk) = self.recent.chunks.back() else { return spare };
        for (wanted, kept) in self.found.iter_mut().filter(|(wanted, _)| chunk.start <= wanted.before) {
            let mut is_found = wanted.bytes.is_none_or(|bytes| chunk.event_changes(bytes));
            if let Some(bytes) = wanted.bytes {
                chunk.for_each_store(stretches, bytes, |time, _| is_found |= time < wanted.before);
            }
            if is_found {
                *kept = (0..=serial).rev().zip(self.recent.chunks.iter().rev().cloned()).collect();
            }
        }
        spare
    }
}
