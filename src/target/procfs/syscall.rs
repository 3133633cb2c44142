//! A thread's `syscall` file: where a thread that is asleep has entered the kernel.
//!
//! ```text
//! 0 0x3 0x7ffd3c1e2a40 0x1000 0x0 0x0 0x0 0x7ffd3c1e2a18 0x7f2c8a4fa29d
//! -1 0x7ffd3c1e2a18 0x401136
//! running
//! ```

use crate::model::{Addr, Tid};
use std::fs::File;
use std::os::unix::fs::FileExt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Asleep {
    /// The number and the arguments of its system call. Without one, it has faulted or is stopped.
    pub call: Option<(i64, [u64; 6])>,
    pub sp: Addr,
    /// After a system call's instruction, or at the one that has faulted.
    pub pc: Addr,
}

pub struct SyscallFile(File);

impl SyscallFile {
    pub fn open(tid: Tid) -> std::io::Result<Self> {
        Ok(Self(crate::sys::keep(File::open(format!("/proc/{tid}/syscall"))?.into())?.into()))
    }

    /// `None` if the thread is running, or has gone.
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
        fields.map(|it| u64::from_str_radix(it.strip_prefix("0x")?, 16).ok()).collect();
    let (arguments, &[sp, pc]) = words.as_ref()?.split_last_chunk()?;
    let call = arguments.try_into().ok().map(|arguments| (number, arguments));
    (pc != 0).then_some(Asleep { call, sp: Addr::new(sp), pc: Addr::new(pc) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_a_fault_and_a_running_thread_are_told_apart() {
        let at = |call| Some(Asleep { call, sp: Addr::new(0x70), pc: Addr::new(0x40) });
        assert_eq!(parse("7 0x1 0x2 0x3 0x4 0x5 0x6 0x70 0x40\n"), at(Some((7, [1, 2, 3, 4, 5, 6]))));
        assert_eq!(
            [parse("-1 0x70 0x40\n"), parse("running\n"), parse("-1 0x0 0x0\n")],
            [at(None), None, None]
        );
    }
}
