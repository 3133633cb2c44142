//! Which frames of a stack answer for an access, when a helper made it on their behalf.

use crate::model::{Addr, AddrRange, Frame, OwnCode, Stack};
use crate::symbols::VMLINUX;
use std::sync::Arc;

/// The routines that write or read for their caller. Tuned copies add underscores and a suffix.
const STRING_ROUTINES: &str = "memcpy memmove mempcpy memccpy memset memchr memrchr memcmp bzero bcopy \
    explicit_bzero strcpy strncpy strlcpy strscpy stpcpy stpncpy strcat strncat strlcat strlen strnlen \
    strcmp strncmp strchr strrchr strstr strtok strsep wmemcpy wmemmove wmemset wcscpy wcsncpy wcscat wcslen";

const ALLOCATOR: &str = "malloc calloc realloc reallocarray free cfree memalign posix_memalign aligned_alloc \
    valloc sysmalloc malloc_consolidate unlink_chunk tcache_get tcache_put tcache_thread_shutdown malloc_trim";

/// Without the prefixes of glibc's inner names, and the suffixes of a compiler's clones.
pub fn plain_name(name: &str) -> &str {
    let prefixes = ["__GI_", "__libc_", "_int_", "__"];
    let name = prefixes.iter().fold(name, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
    let name = name.split('.').next().unwrap_or(name);
    name.strip_suffix("_chk").unwrap_or(name)
}

pub fn is_allocator(name: &str) -> bool {
    ALLOCATOR.split_ascii_whitespace().any(|known| known == plain_name(name))
}

/// Whether the access was made by the allocator or the pool.
pub fn works_for_allocator(stack: &Stack, own: &OwnCode) -> bool {
    let frames = &stack.frames.shared()[stack.kernel_frames..];
    let lies_in = |ranges: &[AddrRange], frame: &Frame| {
        // An outer frame's address is the one after its call.
        let code = Addr::new(frame.addr).wrapping_sub((frame.addr != frames[0].addr).into());
        ranges.iter().any(|range| range.contains(code))
    };
    // A keeper is found by a heuristic, so it answers only for its own helpers and for a `memset` or the like.
    let is_inner = |frame: &&Arc<Frame>| lies_in(&own.keepers, frame) || lies_in(&own.helpers, frame);
    let routines = usize::from(frames.first().is_some_and(|it| !is_inner(&it) && is_string_routine(it)));
    frames.iter().any(|frame| lies_in(&own.entries, frame))
        || frames[routines..].iter().take_while(is_inner).any(|frame| lies_in(&own.keepers, frame))
}

pub fn is_string_routine(frame: &Frame) -> bool {
    // Without its debug file, libc's tuned copies have no names.
    let Some(name) = frame.function.as_deref() else { return frame.is_in_libc() };
    let is_tuned = name.starts_with('_') || frame.is_in_libc() || frame.module.as_deref() == Some(VMLINUX);
    let mut suffixes =
        STRING_ROUTINES.split(' ').filter_map(|routine| name.trim_start_matches('_').strip_prefix(routine));
    suffixes.any(|suffix| suffix.is_empty() || is_tuned && suffix.starts_with('_'))
}

/// The frames from the innermost up to the function that answers for the access, and whether that
/// function made it itself. With `watches_kernel`, the kernel is the program and not its helper.
pub fn responsible_frames(stack: &Stack, watches_kernel: bool) -> (&[Arc<Frame>], bool) {
    let start = if watches_kernel { 0 } else { stack.kernel_frames };
    let frames = &stack.frames.shared()[start..];
    let has_lines = frames.iter().any(|frame| frame.file.is_some());
    let is_helper = |frame: &&Arc<Frame>| match start {
        0 => is_string_routine(frame),
        _ => frame.is_in_libc() || has_lines && frame.file.is_none(),
    };
    let helpers = frames.iter().take_while(is_helper).count();
    let outer = frames[helpers..].iter().position(|frame| !frame.inlined);
    (&frames[..outer.map_or(frames.len(), |outer| helpers + outer + 1)], start + helpers == 0)
}
