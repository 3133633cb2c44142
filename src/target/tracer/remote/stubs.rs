//! Finds room for a few instructions in a process, in the padding at the end of an executable mapping.
//!
//! Such code is a *stub*. The padding holds zeros that the program never runs or reads, so no new mapping is
//! needed. A write through `/proc/PID/mem` reaches a read-only private mapping, and copies its page first.
//! Sending a thread to the stub is left to the caller.

use crate::model::Addr;
use crate::target::Mapping;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// How far from the end of its mapping a lasting stub begins. The very end is left to temporary stubs.
const DISTANCE_FROM_END: usize = 512;
/// This many zeros must come before a stub, so that its place is not the end of an instruction or a table.
const MARGIN: usize = 32;

/// For each private mapping of code, the vDSO first: the address of its last `len` bytes, and those bytes
/// with the margin before them.
fn tails(memory: &File, mappings: &[Mapping], len: usize) -> impl Iterator<Item = (Addr, Vec<u8>)> {
    let is_code = |mapping: &&Mapping| mapping.executable && !mapping.writable && !mapping.shared;
    let mut code: Vec<_> = mappings.iter().filter(is_code).collect();
    code.sort_by_key(|mapping| !mapping.is_named("[vdso]"));
    code.into_iter().filter_map(move |mapping| {
        let (addr, mut bytes) = (mapping.range.end() - len as u64, vec![0; MARGIN + len]);
        memory.read_exact_at(&mut bytes, addr.get() - MARGIN as u64).ok().map(|()| (addr, bytes))
    })
}

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// The address of `len` unused bytes for a temporary stub, which the caller must set to zeros again.
pub fn find_room(memory: &File, mappings: &[Mapping], len: usize) -> Option<Addr> {
    tails(memory, mappings, len).find(|(_, bytes)| is_zeros(bytes)).map(|(addr, _)| addr)
}

/// Puts `code` into the process for good, and returns its address, or `None` if no mapping has room.
///
/// The code is never removed, because a thread may still be inside it when tripline has gone. A later call
/// finds it again, also in a forked child or from another tripline.
pub fn install(memory: &File, mappings: &[Mapping], code: &[u8]) -> Option<Addr> {
    let take = |(addr, bytes): &(Addr, Vec<u8>)| {
        bytes[MARGIN..].starts_with(code) || is_zeros(bytes) && memory.write_all_at(code, addr.get()).is_ok()
    };
    tails(memory, mappings, DISTANCE_FROM_END).find(take).map(|(addr, _)| addr)
}
