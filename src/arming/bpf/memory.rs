//! Reads kernel memory by running a program on demand, or through `/proc/kcore`. Lockdown forbids both.
//!
//! The program copies one chunk at a time into a buffer that tripline has mapped. A read can fail halfway, and the
//! caller must then ignore all of its bytes.

use super::program;
use crate::sys::bpf::{self, ProgramKind, SharedArray};
use crate::target::Memory;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::SeqCst;

/// The kernel's memory. If neither way is permitted, every read of it fails.
pub fn kernel_memory() -> Memory {
    const CHUNK: usize = 4096;
    let by_program = || {
        let buffer = SharedArray::create(CHUNK, 1).ok()?;
        let code = program::kernel_reader(buffer.fd.as_raw_fd(), CHUNK as i32);
        let program = bpf::load_program(ProgramKind::RawTracepoint, &code).ok()?;
        Some(Memory::new(move |addr, bytes| {
            bytes.chunks_mut(CHUNK).zip((addr.get()..=u64::MAX).step_by(CHUNK)).all(|(chunk, addr)| {
                let read = bpf::run_program(program.as_fd(), &[addr, chunk.len() as u64]) == Ok(0);
                let words =
                    (0..CHUNK / 8).flat_map(|index| buffer.words.word(index).load(SeqCst).to_ne_bytes());
                for (to, from) in chunk.iter_mut().zip(words) {
                    *to = from;
                }
                read
            })
        }))
    };
    by_program().or_else(Memory::of_kcore).unwrap_or_default()
}
