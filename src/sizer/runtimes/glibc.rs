//! The layout of glibc's heap.
//!
//! The heap is a row of chunks. A chunk begins with two words, `prev_size` and `size`, and the block that `malloc`
//! returns follows them. The low three bits of `size` are flags. Nothing here checks that the program uses glibc's
//! allocator; that is left to the callers.

use crate::model::{Addr, AddrRange, BinaryOp, Block, Term};
use crate::target::Memory;
use crate::target::procfs::Mapping;

/// The length of a chunk's header, which is also the alignment of chunks.
const HEADER_BYTES: usize = 16;
const PREV_INUSE: u8 = 1;
const IS_MMAPPED: u8 = 2;
const NON_MAIN_ARENA: u8 = 4;
const SIZE_MASK: u64 = !7;
const MAX_WALK_BYTES: u64 = 64 << 20;
/// The heap of a thread's arena is aligned to glibc's `HEAP_MAX_SIZE`.
const HEAP_MAX_SIZE: u64 = 64 << 20;
/// Such a heap begins with `heap_info` and perhaps `malloc_state`, which take less than this together.
const MAX_RECORD_BYTES: usize = 4096;

/// The block at `start`, with terms that read its size and its `IS_MMAPPED` flag from the chunk's header.
pub fn block_with_header(start: Term) -> Block {
    let header = start.clone().plus(8u64.wrapping_neg()).load_word();
    let masked = |mask| Term::of_words(BinaryOp::BitAnd, header.clone(), Term::Const(mask));
    let size = Some(masked(SIZE_MASK).plus((HEADER_BYTES as u64).wrapping_neg()));
    Block { size, is_unmapped: Some(masked(IS_MMAPPED.into())), ..Block::at(start) }
}

/// Walks the chunks from offset `chunk` on, and returns the offset and usable length of the block that holds
/// `offset`. `None` if a size on the way is corrupt, or if `offset` is in a header.
fn walk(heap: &[u8], mut chunk: usize, offset: usize) -> Option<(usize, usize)> {
    loop {
        let size = (u64::from_le_bytes(*heap.get(chunk + 8..)?.first_chunk()?) & SIZE_MASK) as usize;
        let is_sound =
            (2 * HEADER_BYTES..=MAX_WALK_BYTES as usize).contains(&size) && size.is_multiple_of(HEADER_BYTES);
        if !is_sound || offset < chunk + HEADER_BYTES {
            return None;
        }
        // A block may use the `prev_size` word of the next chunk.
        if offset < chunk + size + 8 {
            return Some((chunk + HEADER_BYTES, size - 8));
        }
        chunk += size;
    }
}

/// The usable bytes of the block at `addr`, which lies in `mapping`. They may be a few more than were requested.
pub fn block_at(memory: &Memory, mapping: &Mapping, addr: Addr) -> Option<AddrRange> {
    let (start, offset) = (mapping.range.addr, addr - mapping.range.addr);
    // The first chunk is recognized by its flags. They tell it from the sizes in the arena's records, and from the
    // header of another allocator that uses `sbrk`.
    let (first_chunks, flags) = match mapping.path.to_str()? {
        _ if offset >= MAX_WALK_BYTES => return None,
        "[heap]" => (0..1, PREV_INUSE),
        "" if start.misalignment(HEAP_MAX_SIZE) == 0 => (0..MAX_RECORD_BYTES, PREV_INUSE | NON_MAIN_ARENA),
        _ => return None,
    };
    let heap = memory.vector(AddrRange { addr: start, len: offset + 1 })?;
    let is_first = |&chunk: &usize| heap.get(chunk + 8).is_some_and(|size| size & 15 == flags);
    let mut candidates = first_chunks.step_by(HEADER_BYTES).filter(is_first);
    let (at, len) = candidates.find_map(|chunk| walk(&heap, chunk, offset as usize))?;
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
