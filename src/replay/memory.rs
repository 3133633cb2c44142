//! Reads, writes and hashes the memory of a traced process.
//!
//! A hash must be the same in a recording and in its replay, whose pages differ in whether they are resident and in
//! how their mappings are merged. So a hash is a sum over pages, to which a page of zeros, or one that cannot be
//! read, adds nothing. Untouched anonymous pages then need not be read at all. Keeping the threads still is left to
//! the caller.

use super::format::Checksum;
use crate::model::{Addr, AddrRange, Tid};
use crate::target::Memory;
use crate::target::procfs::{self, Mapping, Pagemap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::LazyLock;
use twox_hash::XxHash3_64;

pub static PAGE: LazyLock<u64> = LazyLock::new(|| crate::sys::page_size() as u64);
/// Only so much of one mapping is hashed. A sanitizer reserves terabytes, whose page map would take minutes to read.
const MAX_HASHED_LEN: u64 = 16 << 30;
/// How much is read at once. It stays in the processor's cache until it is hashed.
const CHUNK_LEN: u64 = 128 << 10;

/// One address space, through `/proc/PID/mem`. A write ignores the permissions of a private mapping.
#[derive(Clone)]
pub struct ProcessMemory(Rc<File>);

impl ProcessMemory {
    pub fn open(tid: Tid) -> io::Result<Self> {
        procfs::writable_memory(tid).map(|file| Self(file.into()))
    }

    /// The same memory, for code that takes any target's.
    pub fn reader(&self) -> Memory {
        let memory = self.clone();
        Memory::new(move |addr, bytes| memory.read(addr, bytes) == bytes.len())
    }

    /// Reads up to the first byte that is not mapped, and returns how many bytes that was.
    pub fn read(&self, addr: Addr, bytes: &mut [u8]) -> usize {
        self.0.read_at(bytes, crate::arch::untagged(addr).get()).unwrap_or(0)
    }

    /// The bytes from `addr` on, as many of `len` as are mapped.
    pub fn bytes(&self, addr: Addr, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let len = self.read(addr, &mut bytes);
        bytes.truncate(len);
        bytes
    }

    pub fn word(&self, addr: Addr) -> Option<u64> {
        let mut bytes = [0; 8];
        (self.read(addr, &mut bytes) == 8).then(|| u64::from_le_bytes(bytes))
    }

    pub fn write(&self, addr: Addr, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, addr.get())
    }

    /// The hash of all the bytes of `ranges`.
    pub fn hash(&self, ranges: &[AddrRange]) -> u64 {
        let longest = ranges.iter().map(|range| range.len).max().unwrap_or(0);
        let (mut sum, mut buffer) = (0u64, vec![0; longest.min(CHUNK_LEN) as usize]);
        for range in ranges {
            let mut at = range.addr;
            while at < range.end() {
                let end = range.end().min(at.align_down(*PAGE).saturating_add(CHUNK_LEN));
                let len = self.read(at, &mut buffer[..(end - at) as usize]);
                let mut rest = &buffer[..len];
                // The rest of a mapping that cannot be read lies past the end of its file.
                if rest.is_empty() {
                    break;
                }
                while !rest.is_empty() {
                    let piece;
                    (piece, rest) = rest.split_at(rest.len().min((*PAGE - at.misalignment(*PAGE)) as usize));
                    if !is_zero(piece) {
                        sum = sum.wrapping_add(XxHash3_64::oneshot_with_seed(at.get(), piece));
                    }
                    at += piece.len() as u64;
                }
            }
        }
        sum
    }

    pub fn checksum(&self, ranges: Vec<AddrRange>) -> Checksum {
        Checksum { hash: self.hash(&ranges), ranges }
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// The parts of `ranges` that lie in none of `holes`.
pub fn without(mut ranges: Vec<AddrRange>, holes: &[AddrRange]) -> Vec<AddrRange> {
    for &hole in holes {
        if ranges.iter().any(|range| range.overlaps(hole)) {
            let sides = |range: AddrRange| {
                let before = AddrRange::between(range.addr, hole.addr.min(range.end()));
                [before, AddrRange::between(hole.end().max(range.addr), range.end())]
            };
            ranges = ranges.into_iter().flat_map(sides).filter(|side| side.len > 0).collect();
        }
    }
    ranges
}

/// Joins pages that follow each other. They must be in order.
pub fn runs(pages: impl IntoIterator<Item = Addr>) -> Vec<AddrRange> {
    let mut runs: Vec<AddrRange> = Vec::new();
    for addr in pages {
        match runs.last_mut() {
            Some(last) if last.end() == addr => last.len += *PAGE,
            _ => runs.push(AddrRange { addr, len: *PAGE }),
        }
    }
    runs
}

/// A process's mappings at one moment, with the means to tell which of their pages are in use.
pub struct MemoryMap {
    pub mappings: Vec<Mapping>,
    pagemap: Pagemap,
}

impl MemoryMap {
    pub fn read(tid: Tid) -> io::Result<Self> {
        Ok(Self { mappings: procfs::mappings(tid)?, pagemap: Pagemap::open(tid)? })
    }

    pub fn mapping_at(&self, addr: Addr) -> Option<&Mapping> {
        let next = self.mappings.get(self.mappings.partition_point(|mapping| mapping.range.end() <= addr));
        next.filter(|mapping| mapping.range.contains(addr))
    }

    /// The parts of `range` whose pages are in memory or in swap.
    pub fn touched(&self, range: AddrRange) -> Vec<AddrRange> {
        const STEP: u64 = 64 << 20;
        let pages = range.aligned(*PAGE);
        let touched = (0..pages.len).step_by(STEP as usize).flat_map(|done| {
            let part = AddrRange { addr: pages.addr + done, len: STEP.min(pages.len - done) };
            let flags = self.pagemap.touched(part).unwrap_or_default().into_iter().zip(0..);
            flags.filter(|&(is_touched, _)| is_touched).map(move |(_, index)| part.addr + index * *PAGE)
        });
        runs(touched).into_iter().filter_map(|run| run.intersection(range)).collect()
    }

    /// The hash of `ranges`, for which untouched anonymous memory is not read.
    pub fn hash(&self, memory: &ProcessMemory, ranges: &[AddrRange]) -> u64 {
        let mut parts = Vec::new();
        for &range in ranges {
            let first = self.mappings.partition_point(|mapping| mapping.range.end() <= range.addr);
            for mapping in &self.mappings[first..] {
                let Some(part) = mapping.range.intersection(range) else { break };
                parts.extend(if mapping.has_backing() { vec![part] } else { self.touched(part) });
            }
        }
        memory.hash(&parts)
    }

    /// A checksum for each mapping whose contents can change, apart from the bytes in `holes`. Of shared memory only
    /// the pages in use count, because reading the others would allocate them.
    pub fn checksums(&self, memory: &ProcessMemory, holes: &[AddrRange]) -> Vec<Checksum> {
        let checksum = |mapping: &Mapping| {
            let range = AddrRange { len: mapping.range.len.min(MAX_HASHED_LEN), ..mapping.range };
            let ranges = without(if mapping.shared { self.touched(range) } else { vec![range] }, holes);
            Checksum { hash: self.hash(memory, &ranges), ranges }
        };
        self.mappings.iter().filter(|mapping| can_change(mapping)).map(checksum).collect()
    }
}

/// Whether a mapping holds state of the program's. The ring of `io_setup` is the kernel's, and no replay has it.
pub fn can_change(mapping: &Mapping) -> bool {
    (mapping.writable || mapping.shared) && !mapping.is_named("/[aio]")
}
