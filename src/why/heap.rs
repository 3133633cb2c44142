//! Finds a block of glibc's heap by walking the sizes of the chunks before it.

use crate::model::{Addr, AddrRange};
use crate::target::Memory;
use crate::target::procfs::Mapping;

const ALIGNMENT: usize = 16;
const MAX_WALK_BYTES: u64 = 64 << 20;
/// A thread's heap is aligned to this, and begins with a few records of the allocator's.
const THREAD_HEAP_BYTES: u64 = 64 << 20;
const MAX_RECORD_BYTES: usize = 4096;

/// The offset and the usable length of the block that holds `offset`, if the chunks from `chunk` on are sound.
fn walk(heap: &[u8], mut chunk: usize, offset: usize) -> Option<(usize, usize)> {
    loop {
        let size = usize::try_from(u64::from_le_bytes(*heap.get(chunk + 8..)?.first_chunk()?) & !7).ok()?;
        if size < 2 * ALIGNMENT
            || size % ALIGNMENT != 0
            || size as u64 > MAX_WALK_BYTES
            || offset < chunk + ALIGNMENT
        {
            return None;
        }
        // A block may use the first word of the next chunk.
        if offset < chunk + size + 8 {
            return Some((chunk + ALIGNMENT, size - 8));
        }
        chunk += size;
    }
}

/// The usable bytes of the block at `addr`, which lies in `mapping`. They may be a few more than were asked for.
pub fn block_at(memory: &Memory, mapping: &Mapping, addr: Addr) -> Option<AddrRange> {
    let (start, offset) = (mapping.range.addr, addr - mapping.range.addr);
    let starts = match mapping.path.to_str()? {
        "[heap]" => 0..1,
        "" if start.misalignment(THREAD_HEAP_BYTES) == 0 => 0..MAX_RECORD_BYTES,
        _ => return None,
    };
    let heap =
        (offset < MAX_WALK_BYTES).then(|| memory.vector(AddrRange { addr: start, len: offset + 1 }))??;
    // The first chunk's size has the flag PREV_INUSE, and in a thread's heap NON_MAIN_ARENA too. That tells it
    // from the sizes in the records, and from the header of another allocator that uses `sbrk`.
    let flags = if starts.end == 1 { 1 } else { 5 };
    let is_first = |&chunk: &usize| heap.get(chunk + 8).is_some_and(|size| size & 15 == flags);
    let (at, len) = starts
        .clone()
        .step_by(ALIGNMENT)
        .filter(is_first)
        .find_map(|chunk| walk(&heap, chunk, offset as usize))?;
    Some(AddrRange { addr: start + at as u64, len: len as u64 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_found_only_behind_sound_chunks() {
        let mut heap = vec![0; 200];
        (heap[8], heap[40], heap[88]) = (0x21, 0x31, 0x21);
        let found = [16, 39, 40, 48, 100].map(|offset| walk(&heap, 0, offset));
        assert_eq!(found, [Some((16, 24)), Some((16, 24)), None, Some((48, 40)), Some((96, 24))]);
        heap[40..48].fill(b'A');
        assert_eq!((walk(&heap, 0, 20), walk(&heap, 0, 100)), (Some((16, 24)), None));
    }
}
