//! One system call of a traced thread: where it may write, and where it has written.
//!
//! A [`Syscall`] is made at the call's entry stop. It looks the call up in `sys::syscalls`, and follows the
//! pointers in its arguments while they are still as the kernel will find them. At the exit stop, the result
//! narrows those buffers down to the bytes that were written. Stopping the thread is left to the caller.

use super::{Memory, procfs};
use crate::arch;
use crate::model::{Addr, AddrRange, Pid, Tid};
use crate::sys::syscalls::{self, Effect, Output};
use std::mem::offset_of;

/// The kernel refuses more `iovec`s, and takes no more messages, in one call.
const MAX_VECTORS: u64 = 1024;
const POLL_ENTRY: u64 = size_of::<libc::pollfd>() as u64;

pub struct Syscall {
    pub number: i64,
    pub arguments: [u64; 6],
    pub effect: Effect,
    /// For a write to `/proc/PID/mem`: that process, and the bytes that may be written there.
    pub memory_file: Option<(Pid, AddrRange)>,
    /// For a `clone`: the word that the kernel clears when the child ends, or null.
    pub child_tid_word: Addr,
    buffers: Vec<Buffer>,
}

/// Bytes that a call may write.
#[derive(Clone, Copy)]
struct Buffer {
    range: AddrRange,
    /// With a lower result that is no error, the call has written none of them.
    least_result: i64,
    filled: Filled,
}

/// How much of a buffer a call has written once it succeeds.
#[derive(Clone, Copy)]
enum Filled {
    Whole,
    /// `count` units from the start, less the `skipped` bytes that went into earlier buffers.
    Start {
        count: Count,
        unit: u64,
        skipped: u64,
    },
    PollResults,
    Unknown,
}

#[derive(Clone, Copy)]
enum Count {
    Result,
    /// The 32-bit word at this address, once the call is over.
    WordAt(Addr),
}

/// What a finished call has written.
#[derive(Default)]
pub struct Written {
    pub certainly: Vec<AddrRange>,
    /// Buffers of which the call may have written any part.
    pub possibly: Vec<AddrRange>,
}

fn pointer(word: u64) -> Addr {
    arch::untagged(Addr::new(word))
}

/// Collects a call's buffers.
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

    fn add_output(&mut self, output: Output) {
        match output {
            Output::Whole { addr, len, least_result } => self.add(addr, len, least_result, Filled::Whole),
            Output::Counted { addr, capacity, unit } => {
                let filled = Filled::Start { count: Count::Result, unit, skipped: 0 };
                self.add(addr, capacity.saturating_mul(unit), 0, filled);
            }
            Output::Vectors { addr, count } => self.add_vectors(addr, count, Count::Result, 0),
            Output::SizedByWord { addr: 0, .. } => {}
            Output::SizedByWord { addr, size_at } => self.add_sized(addr, size_at, 4, 0),
            Output::Message { header } => self.add_message(header, Count::Result, 0),
            Output::Messages { headers, count } => {
                for index in 0..count.min(MAX_VECTORS) {
                    let header = headers.wrapping_add(index * size_of::<libc::mmsghdr>() as u64);
                    let received = header.wrapping_add(offset_of!(libc::mmsghdr, msg_len) as u64);
                    self.add_message(header, Count::WordAt(pointer(received)), index as i64 + 1);
                    self.add(received, 4, index as i64 + 1, Filled::Whole);
                }
            }
            Output::PollResults { addr, count } => self.add(addr, count * POLL_ENTRY, 0, Filled::PollResults),
            Output::Possibly { addr, len } => self.add(addr, len, 0, Filled::Unknown),
        }
    }

    fn add_vectors(&mut self, addr: u64, vectors: u64, count: Count, least_result: i64) {
        let list = AddrRange { addr: pointer(addr), len: vectors.min(MAX_VECTORS) * 16 };
        let bytes = self.memory.vector(list).unwrap_or_default();
        let (mut words, mut skipped) = (super::Words(&bytes), 0u64);
        while let (Some(base), Some(len)) = (words.next(), words.next()) {
            self.add(base, len, least_result, Filled::Start { count, unit: 1, skipped });
            skipped = skipped.saturating_add(len);
        }
    }

    /// Adds a buffer, and the word of `size_len` bytes that gives its size before the call and after.
    fn add_sized(&mut self, addr: u64, size_at: u64, size_len: u64, least_result: i64) {
        let capacity = self.memory.number(pointer(size_at), 4).unwrap_or(0) as u64;
        let filled = Filled::Start { count: Count::WordAt(pointer(size_at)), unit: 1, skipped: 0 };
        self.add(addr, capacity, least_result, filled);
        self.add(size_at, size_len, least_result, Filled::Whole);
    }

    fn add_message(&mut self, header: u64, received: Count, least_result: i64) {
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

    /// Adds what a `clone` or `clone3` writes for the parent, and gives the child's word of
    /// `CLONE_CHILD_CLEARTID`.
    fn add_clone(&mut self, number: i64, arguments: [u64; 6]) -> Addr {
        let [flags, pidfd, child_tid, parent_tid] = if number == libc::SYS_clone3 {
            [0, 8, 16, 24].map(|offset| self.word(arguments[0], offset))
        } else {
            [arguments[0], arguments[2], arguments[syscalls::CLONE_CHILD_TID_ARGUMENT], arguments[2]]
        };
        let if_set = |flag: i32, word: u64| if flags & flag as u64 != 0 { word } else { 0 };
        self.add(if_set(libc::CLONE_PIDFD, pidfd), 4, 1, Filled::Whole);
        self.add(if_set(libc::CLONE_PARENT_SETTID, parent_tid), 4, 1, Filled::Whole);
        pointer(if_set(libc::CLONE_CHILD_CLEARTID, child_tid))
    }
}

impl Syscall {
    /// The call that `tid` is about to make. A call that is not `is_native` has another table's number.
    pub fn enter(tid: Tid, (number, arguments): (i64, [u64; 6]), is_native: bool, memory: &Memory) -> Self {
        let effect = if is_native { syscalls::effect(number, arguments) } else { Effect::Unknown };
        let mut buffers = Buffers { memory, found: Vec::new() };
        let (mut memory_file, mut child_tid_word) = (None, Addr::NULL);
        match &effect {
            Effect::Writes(outputs) => outputs.iter().for_each(|&output| buffers.add_output(output)),
            Effect::WritesFile { descriptor, offset, most_bytes, outputs } => {
                outputs.iter().for_each(|&output| buffers.add_output(output));
                memory_file = procfs::memory_file_owner(tid, *descriptor).and_then(|owner| {
                    let addr = offset.or_else(|| procfs::file_position(tid, *descriptor))?;
                    if procfs::pid_of(tid) == Some(owner) {
                        buffers.add_output(Output::Counted { addr, capacity: *most_bytes, unit: 1 });
                    }
                    Some((owner, AddrRange { addr: pointer(addr), len: *most_bytes }))
                });
            }
            Effect::WritesProcess { pid, output } if procfs::innermost_pid(tid) == Some(*pid) => {
                buffers.add_output(*output);
            }
            Effect::Clones => child_tid_word = buffers.add_clone(number, arguments),
            _ => {}
        }
        Self { number, arguments, effect, memory_file, child_tid_word, buffers: buffers.found }
    }

    /// Whether the table tells where the call writes.
    pub fn has_known_outputs(&self) -> bool {
        !matches!(self.effect, Effect::WritesAnywhere | Effect::Unknown | Effect::RegistersUserfault(_))
    }

    /// All the bytes that the call may write, if it has [known outputs](Self::has_known_outputs).
    pub fn reach(&self) -> impl Iterator<Item = AddrRange> {
        self.buffers.iter().map(|buffer| buffer.range)
    }

    /// What the call has written, now that it has ended. `result` is `None` where that was not seen.
    pub fn written(&self, result: Option<i64>, memory: &Memory) -> Written {
        // A call that fails may have written something first.
        let Some(result) = result.filter(|&result| result >= 0) else {
            return Written { certainly: Vec::new(), possibly: self.reach().collect() };
        };
        let mut written = Written::default();
        for &Buffer { range, filled, .. } in self.buffers.iter().filter(|it| result >= it.least_result) {
            match filled {
                Filled::Whole => written.certainly.push(range),
                Filled::Start { count, unit, skipped } => {
                    let count = match count {
                        Count::Result => result as u64,
                        Count::WordAt(addr) => memory.number(addr, 4).unwrap_or(0) as u64,
                    };
                    let len = count.saturating_mul(unit).saturating_sub(skipped).min(range.len);
                    written.certainly.extend((len > 0).then_some(AddrRange { len, ..range }));
                }
                Filled::PollResults => {
                    let revents = offset_of!(libc::pollfd, revents) as u64;
                    let entries = (0..range.len).step_by(POLL_ENTRY as usize);
                    written
                        .certainly
                        .extend(entries.map(|at| AddrRange { addr: range.addr + at + revents, len: 2 }));
                }
                Filled::Unknown => written.possibly.push(range),
            }
        }
        written
    }
}

impl std::fmt::Display for Syscall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.number == libc::SYS_ioctl {
            write!(f, "ioctl {:#x}", self.arguments[1] as u32)
        } else {
            write!(f, "system call {}", self.number)
        }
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
            [0x100u64, 4, 0x200, 8, 0x300, 8].iter().flat_map(|it| it.to_le_bytes()).collect();
        let memory = Memory::new(move |_, bytes| {
            bytes.copy_from_slice(&vectors[..bytes.len()]);
            true
        });
        let call = Syscall::enter(Tid(0), (libc::SYS_readv, [0, 0x10, 3, 0, 0, 0]), true, &memory);
        assert_eq!(call.written(Some(7), &memory).certainly, [range(0x100, 4), range(0x200, 3)]);
        let failed = call.written(Some(-i64::from(libc::EINTR)), &memory);
        assert_eq!((failed.certainly.len(), failed.possibly.len()), (0, 3));
    }

    #[test]
    fn a_wait_that_finds_no_child_writes_no_status() {
        let memory = Memory::default();
        let call = Syscall::enter(Tid(0), (libc::SYS_wait4, [0, 0x10, 0, 0, 0, 0]), true, &memory);
        let status = |result| call.written(Some(result), &memory).certainly;
        assert_eq!([status(0), status(77)], [vec![], vec![range(0x10, 4)]]);
    }
}
