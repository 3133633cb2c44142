//! The thing being watched, processes or the kernel: who there is, their mappings and their memory.

mod backings;
mod cgroup;
mod code_changes;
mod continues;
mod core_file;
mod disassembly;
mod endings;
mod guardian;
mod identity;
mod inferior;
mod kernel;
mod launch;
mod libraries;
mod loader;
mod machine;
mod mappings;
mod memory;
mod namer;
mod process;
mod processes;
pub mod procfs;
mod program;
mod randomness;
mod reaper;
mod remote;
mod restarts;
mod search;
mod selection;
mod sideband;
mod space;
mod structures;
mod syscall;
mod tasks;
mod thread;
mod tls;
mod tracer;

pub use core_file::write_core;
pub use disassembly::{Disassembly, Function};
pub use guardian::Guardian;
pub use identity::Identity;
pub use inferior::{Exit, Inferior, StopReason, TargetEvent, ThreadControl};
pub use kernel::{Kernel, KernelFiles};
pub use launch::Launch;
pub use libraries::LibraryChange;
pub use loader::Loader;
pub use machine::Machine;
pub use mappings::{Images, Mappings};
pub use memory::Memory;
pub use namer::ThreadNamer;
pub use process::process_of;
pub use processes::{Attached, ProcessOptions, Processes};
pub use program::{Loaded, Program};
pub use randomness::Tape;
pub use remote::Remote;
pub use search::search;
pub use selection::Selection;
pub use space::AddressSpace;
pub use structures::{Cursor, Structures};
pub use syscall::Syscall;
pub use tasks::{Fork, Tasks, ThreadInfo, Transition};
pub use tracer::Tracer;

/// Reads the little-endian words of a kernel record one after another.
pub struct Words<'a>(pub &'a [u8]);

impl Words<'_> {
    /// The next word as its low and high halves.
    pub fn pair(&mut self) -> Option<(i32, i32)> {
        self.next().map(|word| (word as i32, (word >> 32) as i32))
    }
}

impl Iterator for Words<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }
}
