//! Searches a process's writable memory for some bytes.
//!
//! Memory is read a piece at a time, so the caller can give up between two pieces. Holding the threads is
//! left to the caller.

use crate::model::{Addr, AddrRange, Tid};
use crate::sys::page_size;
use crate::target::{Memory, procfs};
use std::io;

const PIECE_BYTES: u64 = 1 << 20;
/// How many bytes' worth of `pagemap` entries are read at once.
const SURVEYED_BYTES: u64 = 1 << 30;

fn pieces(range: AddrRange, len: u64) -> impl Iterator<Item = AddrRange> {
    (0..range.len)
        .step_by(len as usize)
        .map(move |at| AddrRange { addr: range.addr + at, len: len.min(range.len - at) })
}

/// Calls `visit` with the addresses of `needle` in each piece of memory, from the lowest piece on, until
/// `visit` returns false.
pub fn search(
    tid: Tid,
    memory: &Memory,
    needle: &[u8],
    mut visit: impl FnMut(Vec<Addr>) -> bool,
) -> io::Result<()> {
    let (pagemap, finder) = (procfs::Pagemap::open(tid)?, memchr::memmem::Finder::new(needle));
    // Reading a device's memory can change it.
    let is_device = |mapping: &procfs::Mapping| {
        mapping.path.starts_with("/dev")
            && !mapping.path.starts_with("/dev/shm")
            && !mapping.path.starts_with("/dev/zero")
    };
    for mapping in
        procfs::mappings(tid)?.into_iter().filter(|mapping| mapping.writable && !is_device(mapping))
    {
        for region in pieces(mapping.range, SURVEYED_BYTES) {
            // Runtimes reserve terabytes that they never touch, and reading those would make page tables for
            // them.
            let touched = if mapping.is_anonymous() { pagemap.touched(region)? } else { Vec::new() };
            let mut pages = touched.chunks(PIECE_BYTES as usize / page_size());
            for piece in pieces(region, PIECE_BYTES) {
                let mut found = Vec::new();
                if pages.next().is_none_or(|pages| pages.contains(&true)) {
                    // A match may reach into the next piece.
                    let longer = AddrRange { len: piece.len + needle.len() as u64 - 1, ..piece };
                    let bytes = memory.vector(longer).or_else(|| memory.vector(piece)).unwrap_or_default();
                    let next = |from: usize| Some(from + finder.find(bytes.get(from..)?)?);
                    let offsets = std::iter::successors(next(0), |&at| next(at + 1));
                    found.extend(offsets.map(|at| piece.addr + at as u64));
                }
                if !visit(found) {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}
