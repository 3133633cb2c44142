//! Stacks and their frames.

/// One frame of a stack. A function that was inlined has a frame of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The demangled name.
    pub function: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// The file name of the executable or library, the kernel module, or `vmlinux`.
    pub module: Option<String>,
    /// The instruction in the innermost frame; the return address in the others.
    pub addr: u64,
    /// Whether this function was inlined into the next frame's.
    pub inlined: bool,
    /// `addr` as the module's file has it, which is the same in every run.
    pub offset: Option<u64>,
}

/// A stack, shared by all the hits that have it.
#[derive(Debug, Default)]
pub struct Stack {
    /// Distinct for each `Stack` of a session, so that work on it can be cached.
    pub id: u64,
    pub frames: Vec<Frame>,
    pub kernel_frames: usize,
    /// The outer frames could not be found.
    pub truncated: bool,
    /// The index of the innermost frame whose source is at hand, and the text of its line.
    pub source_line: Option<(usize, String)>,
}
