//! All that tripline knows about the target's syscalls.
//!
//! | File | Answers |
//! |---|---|
//! | `syscall` | Which syscall is this? |
//! | `stops` | Why does a thread stop at its syscalls, and is it at an entry or an exit? |
//! | `table`, `inputs` | What does a syscall write, map or unmap, and what does it read? |
//! | `footprint` | Which bytes may one invocation write, and which has it written? |
//! | `blocking` | Does the kernel restart an interrupted syscall, and when does that time out? |
//! | `remainder`, `descriptor` | Can a syscall come back short, and what is then left to do? |
//!
//! The tracer decodes each syscall stop once, into a [`SyscallEvent`], and gives that out through
//! [`ThreadControl`](super::ThreadControl). These files only describe syscalls. Stopping a thread and
//! changing its registers are left to the tracer.

pub mod blocking;
mod descriptor;
mod footprint;
mod inputs;
pub(super) mod remainder;
mod stops;
mod syscall;
mod table;

pub use footprint::Footprint;
pub use stops::{SyscallEvent, SyscallReason, SyscallRequests, SyscallTracker};
pub use syscall::Syscall;
pub use table::{Remap, SyscallEffect};
