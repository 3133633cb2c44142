//! The bytes that one invocation of a syscall may write, and those that it has written.
//!
//! A [`Footprint`] is made at the syscall's entry stop. It looks the syscall up in the table, and follows the
//! pointers in its arguments while they are still as the kernel will find them. At the exit stop, the result
//! narrows those buffers down to the bytes that were written. Stopping the thread is left to the caller.

use super::Syscall;
use super::table::{SyscallEffect, SyscallOutput};
use crate::arch;
use crate::model::Words;
use crate::model::{Addr, AddrRange, Pid, Tid};
use crate::sys::syscalls::CLONE_CHILD_TID_ARGUMENT;
use crate::target::{Memory, procfs};
use std::mem::offset_of;

/// The kernel refuses more `iovec`s, and takes no more messages, in one syscall.
const MAX_VECTORS: u64 = 1024;
const POLL_ENTRY: u64 = size_of::<libc::pollfd>() as u64;

/// A syscall together with the buffers that it may write.
pub struct Footprint {
    pub syscall: Syscall,
    pub effect: SyscallEffect,
    /// For a write to `/proc/PID/mem`: that process, and the bytes that may be written there.
    pub memory_file: Option<(Pid, AddrRange)>,
    /// For a `clone`: the word that the kernel clears when the child ends, or null.
    pub child_tid_word: Addr,
    /// For a `clone`: its flags, and the word in which the kernel tells the child its ID, or null.
    pub clone: (u64, Addr),
    buffers: Vec<Buffer>,
}

/// Bytes that a syscall may write.
#[derive(Clone, Copy)]
struct Buffer {
    range: AddrRange,
    /// The syscall writes the buffer only if its result is at least this. A failure is treated apart.
    least_result: i64,
    filled: Filled,
}

/// How much of a buffer a syscall has written once it succeeds.
#[derive(Clone, Copy)]
enum Filled {
    Whole,
    /// `count` units from the start, less the `skipped` bytes that went into earlier buffers.
    Start {
        count: CountSource,
        unit: u64,
        skipped: u64,
    },
    /// The `revents` member of each `pollfd`.
    PollResults,
    /// Any part of the buffer, or none.
    Unknown,
}

/// Where a finished syscall tells how much it has written.
#[derive(Clone, Copy)]
enum CountSource {
    Result,
    /// The 32-bit word at this address, once the syscall is over.
    WordAt(Addr),
}

/// What a finished syscall has written.
#[derive(Default)]
pub struct WrittenBytes {
    /// The bytes that the syscall is known to have written, even if their values are as before.
    pub certainly: Vec<AddrRange>,
    /// Buffers of which the syscall may have written any part.
    pub possibly: Vec<AddrRange>,
}

fn pointer(word: u64) -> Addr {
    arch::untagged(Addr::new(word))
}

/// Collects a syscall's buffers.
struct Buffers<'a> {
    memory: &'a Memory,
    found: Vec<Buffer>,
}

impl Buffers<'_> {
    fn add(&mut self, addr: u64, len: u64, least_result: i64, filled: Filled) {
        if addr != 0 && len > 0 {
            self.found.push(Buffer { range: AddrRange { addr: pointer(addr), len }, least_result, filled });
        }
    }

    fn word(&self, addr: u64, offset: usize) -> u64 {
        self.memory.word(pointer(addr.wrapping_add(offset as u64))).unwrap_or(0)
    }

    fn add_output(&mut self, output: SyscallOutput) {
        match output {
            SyscallOutput::Whole { addr, len, least_result } => {
                self.add(addr, len, least_result, Filled::Whole)
            }
            SyscallOutput::Counted { addr, capacity, unit } => {
                let filled = Filled::Start { count: CountSource::Result, unit, skipped: 0 };
                self.add(addr, capacity.saturating_mul(unit), 0, filled);
            }
            SyscallOutput::Vectors { addr, count } => self.add_vectors(addr, count, CountSource::Result, 0),
            SyscallOutput::SizedByWord { addr: 0, .. } => {}
            SyscallOutput::SizedByWord { addr, size_at } => self.add_sized(addr, size_at, 4, 0),
            SyscallOutput::Message { header } => self.add_message(header, CountSource::Result, 0),
            SyscallOutput::Messages { headers, count } => {
                for index in 0..count.min(MAX_VECTORS) {
                    let header = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
                    let received = header.wrapping_add(offset_of!(libc::mmsghdr, msg_len) as u64);
                    self.add_message(header, CountSource::WordAt(pointer(received)), index as i64 + 1);
                    self.add(received, 4, index as i64 + 1, Filled::Whole);
                }
            }
            SyscallOutput::PollResults { addr, count } => {
                self.add(addr, count * POLL_ENTRY, 0, Filled::PollResults)
            }
            SyscallOutput::Possibly { addr, len } => self.add(addr, len, 0, Filled::Unknown),
        }
    }

    /// Adds the buffers of an array of `struct iovec`, which the kernel fills in order.
    fn add_vectors(&mut self, addr: u64, vectors: u64, count: CountSource, least_result: i64) {
        let list = AddrRange { addr: pointer(addr), len: vectors.min(MAX_VECTORS) * 16 };
        let bytes = self.memory.vector(list).unwrap_or_default();
        let (mut words, mut skipped) = (Words(&bytes), 0u64);
        while let (Some(base), Some(len)) = (words.next(), words.next()) {
            self.add(base, len, least_result, Filled::Start { count, unit: 1, skipped });
            skipped = skipped.saturating_add(len);
        }
    }

    /// Adds a buffer, and the word of `size_len` bytes that gives its size before the syscall and after.
    fn add_sized(&mut self, addr: u64, size_at: u64, size_len: u64, least_result: i64) {
        let capacity = self.memory.number(pointer(size_at), 4).unwrap_or(0) as u64;
        let filled = Filled::Start { count: CountSource::WordAt(pointer(size_at)), unit: 1, skipped: 0 };
        self.add(addr, capacity, least_result, filled);
        self.add(size_at, size_len, least_result, Filled::Whole);
    }

    /// Adds all that `recvmsg` fills in through the `struct msghdr` at `header`.
    fn add_message(&mut self, header: u64, received: CountSource, least_result: i64) {
        use libc::msghdr;
        let member = |offset: usize| header.wrapping_add(offset as u64);
        let name = self.word(header, offset_of!(msghdr, msg_name));
        if name != 0 {
            self.add_sized(name, member(offset_of!(msghdr, msg_namelen)), 4, least_result);
        }
        let vectors = self.word(header, offset_of!(msghdr, msg_iov));
        self.add_vectors(vectors, self.word(header, offset_of!(msghdr, msg_iovlen)), received, least_result);
        let control = self.word(header, offset_of!(msghdr, msg_control));
        self.add_sized(control, member(offset_of!(msghdr, msg_controllen)), 8, least_result);
        self.add(member(offset_of!(msghdr, msg_flags)), 4, least_result, Filled::Whole);
    }

    /// Adds what a `clone` or `clone3` writes for the parent. Returns the flags, and the addresses that
    /// `CLONE_CHILD_SETTID` and `CLONE_CHILD_CLEARTID` name, or null.
    fn add_clone(&mut self, Syscall { number, arguments, .. }: Syscall) -> (u64, [Addr; 2]) {
        let [flags, pidfd, child_tid, parent_tid] = if number == libc::SYS_clone3 {
            [0, 8, 16, 24].map(|offset| self.word(arguments[0], offset))
        } else {
            [arguments[0], arguments[2], arguments[CLONE_CHILD_TID_ARGUMENT], arguments[2]]
        };
        let if_set = |flag: i32, word: u64| if flags & flag as u64 != 0 { word } else { 0 };
        self.add(if_set(libc::CLONE_PIDFD, pidfd), 4, 1, Filled::Whole);
        self.add(if_set(libc::CLONE_PARENT_SETTID, parent_tid), 4, 1, Filled::Whole);
        (
            flags,
            [libc::CLONE_CHILD_SETTID, libc::CLONE_CHILD_CLEARTID]
                .map(|flag| pointer(if_set(flag, child_tid))),
        )
    }
}

impl Footprint {
    /// The footprint of a syscall that is about to begin, as far as its arguments and `memory` tell it.
    pub fn new(syscall: Syscall, memory: &Memory) -> Self {
        let (effect, mut clone) = (syscall.effect(), (0, [Addr::NULL; 2]));
        let mut buffers = Buffers { memory, found: Vec::new() };
        match &effect {
            SyscallEffect::Writes(outputs) | SyscallEffect::WritesFile { outputs, .. } => {
                outputs.iter().for_each(|&output| buffers.add_output(output));
            }
            SyscallEffect::Clones => clone = buffers.add_clone(syscall),
            _ => {}
        }
        let (flags, [set_word, child_tid_word]) = clone;
        Self {
            syscall,
            effect,
            memory_file: None,
            child_tid_word,
            clone: (flags, set_word),
            buffers: buffers.found,
        }
    }

    /// As [`new`](Self::new), with what only `/proc` tells of a live thread: that it writes its own memory
    /// through `/proc/PID/mem` or `process_vm_writev`.
    pub fn of_live_thread(tid: Tid, syscall: Syscall, memory: &Memory) -> Self {
        let footprint = Self::new(syscall, memory);
        let (mut buffers, mut memory_file) = (Buffers { memory, found: footprint.buffers }, None);
        match footprint.effect {
            SyscallEffect::WritesFile { descriptor, offset, most_bytes, .. } => {
                if let Some(owner) = procfs::memory_file_owner(tid, descriptor)
                    && let Some(addr) = offset.or_else(|| procfs::file_position(tid, descriptor))
                {
                    if procfs::pid_of(tid) == Some(owner) {
                        buffers.add_output(SyscallOutput::Counted { addr, capacity: most_bytes, unit: 1 });
                    }
                    memory_file = Some((owner, AddrRange { addr: pointer(addr), len: most_bytes }));
                }
            }
            SyscallEffect::WritesProcess { pid, output } if procfs::innermost_pid(tid) == Some(pid) => {
                buffers.add_output(output);
            }
            _ => {}
        }
        Self { memory_file, buffers: buffers.found, ..footprint }
    }

    /// Whether the table tells where the syscall writes.
    pub fn has_known_outputs(&self) -> bool {
        use SyscallEffect::{RegistersUserfault, Unknown, WritesAnywhere};
        !matches!(self.effect, WritesAnywhere | Unknown | RegistersUserfault(_))
    }

    /// All the bytes that the syscall may write, if it has [known outputs](Self::has_known_outputs).
    pub fn reach(&self) -> impl Iterator<Item = AddrRange> {
        self.buffers.iter().map(|buffer| buffer.range)
    }

    /// The buffers that the syscall may have written though it had nothing to report, as with EAGAIN or EINTR.
    pub fn reach_without_data(&self) -> impl Iterator<Item = AddrRange> {
        let is_for_data = |buffer: &&Buffer| matches!(buffer.filled, Filled::Start { .. });
        self.buffers.iter().filter(move |buffer| !is_for_data(buffer)).map(|buffer| buffer.range)
    }

    /// What the syscall has written, now that it has ended. `result` is `None` if the exit was not seen.
    pub fn written(&self, result: Option<i64>, memory: &Memory) -> WrittenBytes {
        // A syscall that fails may have written something first.
        let Some(result) = result.filter(|&result| result >= 0) else {
            return WrittenBytes { certainly: Vec::new(), possibly: self.reach().collect() };
        };
        let mut written = WrittenBytes::default();
        for &Buffer { range, filled, .. } in
            self.buffers.iter().filter(|buffer| result >= buffer.least_result)
        {
            match filled {
                Filled::Whole => written.certainly.push(range),
                Filled::Start { count, unit, skipped } => {
                    let count = match count {
                        CountSource::Result => result as u64,
                        CountSource::WordAt(addr) => memory.number(addr, 4).unwrap_or(0) as u64,
                    };
                    let len = count.saturating_mul(unit).saturating_sub(skipped).min(range.len);
                    if len > 0 {
                        written.certainly.push(AddrRange { len, ..range });
                    }
                }
                Filled::PollResults => {
                    let revents = offset_of!(libc::pollfd, revents) as u64;
                    for entry in (0..range.len).step_by(POLL_ENTRY as usize) {
                        written.certainly.push(AddrRange { addr: range.addr + entry + revents, len: 2 });
                    }
                }
                Filled::Unknown => written.possibly.push(range),
            }
        }
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(addr: u64, len: u64) -> AddrRange {
        AddrRange { addr: Addr::new(addr), len }
    }

    #[test]
    fn a_result_is_spread_over_the_vectors_in_order() {
        let vectors: Vec<u8> =
            [0x100u64, 4, 0x200, 8, 0x300, 8].iter().flat_map(|word| word.to_le_bytes()).collect();
        let memory = Memory::new(move |_, bytes| {
            bytes.copy_from_slice(&vectors[..bytes.len()]);
            true
        });
        let footprint = Footprint::new(Syscall::native(libc::SYS_readv, [0, 0x10, 3, 0, 0, 0]), &memory);
        assert_eq!(footprint.written(Some(7), &memory).certainly, [range(0x100, 4), range(0x200, 3)]);
        let failed = footprint.written(Some(-i64::from(libc::EINTR)), &memory);
        assert_eq!((failed.certainly.len(), failed.possibly.len()), (0, 3));
    }

    #[test]
    fn a_wait_that_finds_no_child_writes_no_status() {
        let memory = Memory::default();
        let footprint = Footprint::new(Syscall::native(libc::SYS_wait4, [0, 0x10, 0, 0, 0, 0]), &memory);
        let status = |result| footprint.written(Some(result), &memory).certainly;
        assert_eq!([status(0), status(77)], [vec![], vec![range(0x10, 4)]]);
    }
}
