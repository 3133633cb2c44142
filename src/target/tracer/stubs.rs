//! Puts a few instructions into a process, in the padding at the end of an executable mapping.
//!
//! The code stays there for good, because a thread may still be inside it when tripline has gone. A later
//! call finds it again, also in a forked child or from another tripline.

use crate::model::{Addr, Tid};
use crate::target::procfs::Mapping;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// The very end of a mapping is left to `Remote`, whose code lies there for a moment.
const DISTANCE_FROM_END: usize = 512;
/// This many zeros must come before the code, so that its place is not the end of an instruction or a table.
const MARGIN: usize = 32;

/// The process's memory, for writing too. Writes through this file also reach read-only private mappings.
pub fn writable_memory(tid: Tid) -> Option<File> {
    File::options().read(true).write(true).open(format!("/proc/{tid}/mem")).ok()
}

/// Gives the address of `code` in the process, or `None` if no mapping has room.
pub fn install(memory: &File, mappings: &[Mapping], code: &[u8]) -> Option<Addr> {
    let mut candidates: Vec<_> = mappings
        .iter()
        .filter(|mapping| mapping.executable && !mapping.writable && !mapping.shared)
        .collect();
    candidates.sort_by_key(|mapping| mapping.path.as_os_str() != "[vdso]");
    candidates.into_iter().find_map(|mapping| {
        let addr = mapping.range.end() - DISTANCE_FROM_END as u64;
        let mut bytes = [0; MARGIN + DISTANCE_FROM_END];
        memory.read_exact_at(&mut bytes, addr.get() - MARGIN as u64).ok()?;
        let is_there = bytes[MARGIN..].starts_with(code)
            || bytes.iter().all(|&byte| byte == 0) && memory.write_all_at(code, addr.get()).is_ok();
        is_there.then_some(addr)
    })
}
