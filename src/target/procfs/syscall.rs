//! Reads a thread's `syscall` file, which tells where a thread that is not running has entered the kernel.
//! The thread need not be stopped for this. The file has one of three forms, for a syscall, for anything else
//! such as a page fault, and for a running thread:
//!
//! ```text
//! 0 0x3 0x7ffd3c1e2a40 0x1000 0x0 0x0 0x0 0x7ffd3c1e2a18 0x7f2c8a4fa29d
//! -1 0x7ffd3c1e2a18 0x401136
//! running
//! ```

use crate::model::{Addr, Tid};
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Where a thread waits in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Asleep {
    /// The number and the arguments of the thread's syscall. Without one, the thread has faulted or is
    /// stopped.
    pub syscall: Option<(i64, [u64; 6])>,
    pub sp: Addr,
    /// The address after the syscall instruction, or that of the instruction that has faulted.
    pub pc: Addr,
}

/// The open file, which can be read again and again.
pub struct SyscallFile(File);

impl SyscallFile {
    pub fn open(tid: Tid) -> std::io::Result<Self> {
        Ok(Self(crate::sys::keep_descriptor(File::open(format!("/proc/{tid}/syscall"))?.into())?.into()))
    }

    /// Returns `None` if the thread is running, or has gone.
    pub fn read(&self) -> Option<Asleep> {
        let mut line = [0; 256];
        let len = self.0.read_at(&mut line, 0).ok()?;
        parse(str::from_utf8(&line[..len]).ok()?)
    }
}

fn parse(line: &str) -> Option<Asleep> {
    let mut fields = line.split_ascii_whitespace();
    let number = fields.next()?.parse().ok()?;
    let words: Option<Vec<u64>> =
        fields.map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok()).collect();
    let (arguments, &[sp, pc]) = words.as_ref()?.split_last_chunk()?;
    let syscall = arguments.try_into().ok().map(|arguments| (number, arguments));
    if pc == 0 { None } else { Some(Asleep { syscall, sp: Addr::new(sp), pc: Addr::new(pc) }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_syscall_a_fault_and_a_running_thread_are_told_apart() {
        let at = |syscall| Some(Asleep { syscall, sp: Addr::new(0x70), pc: Addr::new(0x40) });
        assert_eq!(parse("7 0x1 0x2 0x3 0x4 0x5 0x6 0x70 0x40\n"), at(Some((7, [1, 2, 3, 4, 5, 6]))));
        assert_eq!(
            [parse("-1 0x70 0x40\n"), parse("running\n"), parse("-1 0x0 0x0\n")],
            [at(None), None, None]
        );
    }
}
