//! The thing being watched, a process or the kernel: its threads, mappings and memory.

mod core_file;
mod guardian;
mod kernel;
mod launch;
mod loader;
mod mappings;
mod memory;
mod process;
pub mod procfs;
mod program;
mod sideband;
pub mod thread;
mod tls;
mod tracer;

pub use core_file::write_core;
pub use guardian::Guardian;
pub use kernel::{Kernel, KernelFiles};
pub use loader::Loader;
pub use mappings::{Images, Mappings};
pub use memory::Memory;
pub use process::{broken_leak_check, lost_capabilities, lost_identity, process_of};
pub use program::{Loaded, Program};
pub use sideband::{Sideband, SidebandRecord};
pub use tracer::{Stop, Tracer};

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
