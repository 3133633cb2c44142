//! The table's column for reads: the bytes of its caller's memory that a syscall takes in.
//!
//! A replay makes no syscall, so only this column tells it of the kernel's reads. It has the data that is sent, paths,
//! and the commonest structures. Unlike the column for writes it is not whole, and the caller must say so.

// The kernel's own names for the numbers begin with two underscores.
#![allow(non_upper_case_globals)]

use super::{Footprint, Syscall};
use crate::model::{Addr, AddrRange};
use crate::target::Memory;
use linux_raw_sys::general::*;

/// Some bytes that a syscall reads. An input at address 0 is one that the caller has left out.
#[derive(Clone, Copy)]
enum SyscallInput {
    Whole {
        addr: u64,
        len: u64,
    },
    /// As many bytes as the result says.
    Sent(u64),
    /// As many bytes as the result says, gathered from `count` `iovec`s.
    Vectors {
        addr: u64,
        count: u64,
    },
    /// The same, through a `msghdr`.
    Message(u64),
    /// A string with its NUL.
    Text(u64),
}

fn inputs(syscall: Syscall) -> Vec<SyscallInput> {
    use SyscallInput::*;
    const TIMESPEC: u64 = size_of::<__kernel_timespec>() as u64;
    let [a, b, c, d, e, f] = syscall.arguments;
    let waits = [FUTEX_WAIT, FUTEX_WAIT_BITSET].contains(&(b as u32 & FUTEX_CMD_MASK as u32));
    match syscall.number as u32 {
        _ if let Some(path) = syscall.opened_path() => vec![Text(path)],
        __NR_write | __NR_pwrite64 => vec![Sent(b)],
        __NR_sendto => vec![Sent(b), Whole { addr: e, len: u64::from(f as u32) }],
        __NR_writev | __NR_pwritev | __NR_pwritev2 => {
            vec![Vectors { addr: b, count: c }, Whole { addr: b, len: c.saturating_mul(16) }]
        }
        __NR_sendmsg => vec![Message(b), Whole { addr: b, len: size_of::<libc::msghdr>() as u64 }],
        __NR_connect | __NR_bind => vec![Whole { addr: b, len: u64::from(c as u32) }],
        __NR_setsockopt => vec![Whole { addr: d, len: u64::from(e as u32) }],
        __NR_futex if waits => vec![Whole { addr: a, len: 4 }, Whole { addr: d, len: TIMESPEC }],
        __NR_nanosleep => vec![Whole { addr: a, len: TIMESPEC }],
        __NR_clock_nanosleep => vec![Whole { addr: c, len: TIMESPEC }],
        __NR_chdir | __NR_chroot | __NR_truncate | __NR_statfs => vec![Text(a)],
        __NR_openat2 | __NR_newfstatat | __NR_statx | __NR_faccessat | __NR_faccessat2 | __NR_readlinkat
        | __NR_mkdirat | __NR_unlinkat | __NR_fchmodat | __NR_fchownat | __NR_utimensat => vec![Text(b)],
        __NR_renameat | __NR_renameat2 | __NR_linkat => vec![Text(b), Text(d)],
        _ => Vec::new(),
    }
}

impl Syscall {
    /// The bytes that the syscall is known to have read, now that it has returned `result`.
    pub fn read_bytes(self, result: i64, memory: &Memory) -> Vec<AddrRange> {
        let range = |addr, len| vec![AddrRange { addr: crate::arch::untagged(Addr::new(addr)), len }];
        // The syscall that receives into the same buffers fills just as many bytes of them.
        let as_received = |number, addr, count| {
            let received = Footprint::new(Self::native(number, [0, addr, count, 0, 0, 0]), memory);
            received.written(Some(result), memory).certainly
        };
        let word = |header: u64, offset: usize| {
            memory.word(Addr::new(header.wrapping_add(offset as u64))).unwrap_or(0)
        };
        let bytes_of = |input| match input {
            SyscallInput::Whole { addr, len } => range(addr, len),
            SyscallInput::Sent(addr) => range(addr, result.max(0) as u64),
            SyscallInput::Vectors { addr, count } => as_received(libc::SYS_readv, addr, count),
            SyscallInput::Message(header) => {
                let [addr, count] = [
                    std::mem::offset_of!(libc::msghdr, msg_iov),
                    std::mem::offset_of!(libc::msghdr, msg_iovlen),
                ];
                as_received(libc::SYS_readv, word(header, addr), word(header, count))
            }
            SyscallInput::Text(addr) => {
                range(addr, memory.c_string(Addr::new(addr), 256).map_or(0, |text| text.len() as u64 + 1))
            }
        };
        // After these failures the kernel may not have got as far as its inputs.
        let has_read = self.is_native
            && ![libc::EBADF, libc::EFAULT, libc::EINVAL, libc::ENOSYS]
                .contains(&(result.wrapping_neg() as i32));
        let inputs = if has_read { inputs(self) } else { Vec::new() };
        inputs.into_iter().flat_map(bytes_of).filter(|range| !range.addr.is_null() && range.len > 0).collect()
    }
}
