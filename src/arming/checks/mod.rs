//! The sources for a target that checks each access in its own code, as a replay does.
//!
//! `source` is the backend `replay` for wide instances, and `hooks` takes the place of uprobes. Both only post requests
//! in a space's [`CheckChannel`](crate::target::CheckChannel), and pass on what comes back.

mod hooks;
mod source;

pub use hooks::CodeHooks;
pub use source::CheckSource;
