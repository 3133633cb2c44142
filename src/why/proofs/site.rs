//! Finds the frame of a stack that a programmer would look at: the innermost one that is the program's own, and not
//! a library's or a runtime's. `sizer::runtimes` decides which frames are which.

use crate::model::{Frame, Stack};
use crate::sizer::runtimes::{is_allocator, is_runtime, plain_name};

/// The frames of libraries and runtimes that lie inside the program's innermost frame, outermost first.
pub fn runtime_frames(stack: &Stack) -> Vec<&Frame> {
    let mut frames: Vec<&Frame> = stack.frames.iter().take_while(|frame| is_runtime(frame)).collect();
    frames.reverse();
    frames
}

/// The program's innermost frame, or the innermost of all if the program has none on the stack.
pub fn program_frame(stack: &Stack) -> Option<&Frame> {
    stack.frames.iter().find(|frame| !is_runtime(frame)).or(stack.frames.first())
}

/// The allocator function that the program has called, if the innermost frame works for one.
pub fn allocator_in(stack: &Stack) -> Option<String> {
    let mut names = runtime_frames(stack).into_iter().filter_map(|frame| frame.function.as_deref());
    // In glibc, `cfree` is another symbol for `free`.
    names.find(|name| is_allocator(name)).map(|name| plain_name(name).replace("cfree", "free"))
}

/// The function and line of the [`program_frame`], such as "set_name (user.c:12)".
pub fn site(stack: &Stack) -> String {
    program_frame(stack).map_or("unknown code".into(), site_of_frame)
}

pub fn site_of_frame(frame: &Frame) -> String {
    match frame.location() {
        location if location.is_empty() => frame.name(),
        location => format!("{} ({})", frame.name(), location.trim_matches(['[', ']'])),
    }
}
