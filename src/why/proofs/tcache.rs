//! Tells when a heap block was freed or handed out again, from the writes to glibc's tcache key.
//!
//! The key is the second word of a block. `free` sets it when it puts the block into the tcache, and `malloc`
//! clears it when it hands the block out. The caller watches that word beside the bytes that it asks about. Where
//! the key shows nothing, as with another allocator, nothing is concluded.

use super::{FoundWrite, PastWrite, WriteHistory, little_endian};
use crate::model::{AddrRange, Stack};
use std::sync::Arc;

pub fn tcache_key(block: AddrRange) -> AddrRange {
    AddrRange { addr: block.addr + 8, len: 8 }
}

/// Whether the block was freed and then handed out again after `write`. `key` has the writes to its tcache key.
pub fn is_handed_out_since(key: &WriteHistory, write: &PastWrite) -> bool {
    let later = key.writes().filter(|later| later.sequence > write.sequence);
    let mut calls = later.skip_while(|later| !later.is_by_free()).filter_map(PastWrite::allocator);
    calls.any(|name| name.ends_with("alloc"))
}

/// The stack of the `free` that had put the block into the tcache, if the block was still there at the write.
///
/// That is so if one call of `free` has set both the block's key and its `next` link, which is the written bytes,
/// and no `malloc` has cleared the key since.
pub fn freed_by(key: &WriteHistory, written: &FoundWrite) -> Option<Arc<Stack>> {
    let keyed = key.writes().rfind(|write| write.sequence < written.write.sequence)?;
    let linked = written.earlier.iter().rfind(|write| write.allocator().is_some())?;
    // The key is a random number. In the other bins that word is a pointer, which `malloc` leaves as it is.
    let is_key = little_endian(&keyed.new) >> crate::arch::USER_ADDRESS_BITS != 0;
    let is_one_call =
        keyed.is_by_free() && linked.is_by_free() && keyed.sequence.abs_diff(linked.sequence) <= 2;
    (is_key && is_one_call).then(|| linked.stack().clone())
}
