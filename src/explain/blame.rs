//! Decides which frames of a stack answer for an access, when a routine such as `memcpy`, the kernel or an
//! allocator has made it on their behalf. `hits` uses the answers for `--allow` and for watches on objects.
//! `sizer::runtimes` knows the routines by name.

use crate::model::{Addr, AddrRange, Frame, OwnCode, Stack};
use crate::sizer::runtimes::is_string_routine;
use std::sync::Arc;

/// Whether the allocator or pool whose code is `own` has made the access, and not the program that uses it.
pub fn works_for_allocator(stack: &Stack, own: &OwnCode) -> bool {
    let frames = &stack.frames.shared()[stack.kernel_frames..];
    let lies_in = |ranges: &[AddrRange], frame: &Frame| {
        // An outer frame's address is the one after its call.
        let code = Addr::new(frame.addr).wrapping_sub((frame.addr != frames[0].addr).into());
        ranges.iter().any(|range| range.contains(code))
    };
    // The allocator's entry points answer for everything that they call. Its other functions, the keepers, are
    // found by a heuristic, so they answer only for their own helpers and for a routine such as `memset`.
    let is_inner = |frame: &&Arc<Frame>| lies_in(&own.keepers, frame) || lies_in(&own.helpers, frame);
    let routines =
        usize::from(frames.first().is_some_and(|frame| !is_inner(&frame) && is_string_routine(frame)));
    frames.iter().any(|frame| lies_in(&own.entries, frame))
        || frames[routines..].iter().take_while(is_inner).any(|frame| lies_in(&own.keepers, frame))
}

/// The frames from the innermost up to the function that answers for the access, and whether that function made the
/// access itself. With `watches_kernel`, the kernel is the program; otherwise its frames are left out.
pub fn responsible_frames(stack: &Stack, watches_kernel: bool) -> (&[Arc<Frame>], bool) {
    let start = if watches_kernel { 0 } else { stack.kernel_frames };
    let frames = &stack.frames.shared()[start..];
    let has_lines = frames.iter().any(|frame| frame.file.is_some());
    // A string routine works for its caller. Below a syscall, so do libc and any wrapper without line numbers.
    let is_helper = |frame: &&Arc<Frame>| match start {
        0 => is_string_routine(frame),
        _ => frame.is_in_libc() || has_lines && frame.file.is_none(),
    };
    let helpers = frames.iter().take_while(is_helper).count();
    let outer = frames[helpers..].iter().position(|frame| !frame.inlined);
    (&frames[..outer.map_or(frames.len(), |outer| helpers + outer + 1)], start + helpers == 0)
}
