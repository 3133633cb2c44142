//! Everything that runs in the kernel as BPF: the `bpf` method, uprobes, and reading kernel memory.
//!
//! The programs are generated at run time, because conditions are only known then.
//!
//! - `recorder` is the method's backend. It attaches a program from `program` to each breakpoint.
//! - `uprobes` hooks the functions that make and free objects, without debug registers.
//! - `assembler` and `condition` emit instructions and terms for both.
//! - `layout` defines the memory that a trap's program shares with tripline.
//!
//! A program drops a trap only when it is sure. Judging everything that arrives is left to `hits`.

mod assembler;
mod condition;
mod inherited;
mod layout;
mod memory;
mod program;
mod recorder;
mod support;
mod uprobes;

pub use inherited::can_name_threads_of;
pub use memory::kernel_memory;
pub use recorder::Recorder;
pub use support::probe;
pub use uprobes::Uprobes;
