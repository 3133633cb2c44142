//! Keeps syscalls, and the exits of threads, behaving as they do without protected pages.
//!
//! Most syscalls wait for a protected page as a store does. But some fail where they would have to wait, and
//! some of those cannot be started again afterwards. So while pages are protected, threads stop at every
//! syscall. A seccomp filter could stop only those that matter, but would fail them once tripline had gone.
//!
//! `rules` decides which precaution a syscall needs, and `exclusive` carries it out. `syscall_log` records
//! which syscall each thread is in, and `thread_words` finds what the kernel writes outside any syscall.

mod exclusive;
mod rules;
mod syscall_log;
mod thread_words;

pub use exclusive::Release;
pub use rules::{Alone, Situation};
pub use syscall_log::SyscallLog;
pub use thread_words::{ThreadRecords, thread_record_refusal};
