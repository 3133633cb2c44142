//! Works out what is left to do of a syscall that has come back with a short count.
//!
//! Only a syscall that blocks until it is done has a *remainder*: the same syscall, with arguments that cover
//! the data not moved yet. For any other, such as a `read` of a pipe or a syscall with a flag that is not
//! known here, a short count is the true result. Making the thread run the remainder is left to the tracer.

use super::blocking::IO_PGETEVENTS;
use super::descriptor::{FileKind, blocking_kind};
use crate::arch::SystemCall;
use crate::model::Words;
use crate::model::{Addr, AddrRange, Pid, Tid};
use crate::target::Memory;
use FileKind::{Endless, MessageSocket, Pipe, Regular, StreamSocket, Terminal};

/// The kernel's `MAX_RW_COUNT`: no syscall moves more bytes.
const MOST_BYTES: u64 = 0x7fff_f000;
const MOST_VECTORS: u64 = libc::UIO_MAXIOV as u64;
/// How many buffers one remainder has, so that it takes no more stack than the frame of a signal handler.
const VECTORS_AT_ONCE: usize = 128;
const HEADER_WORDS: usize = size_of::<libc::msghdr>() / 8;
const IO_EVENT_BYTES: u64 = 32;
const IORING_ENTER_GETEVENTS: u64 = 1;

/// The kinds of file on which a blocking `write` returns only when all its bytes are written.
const WRITTEN_WHOLE: &[FileKind] = &[Pipe, Terminal, StreamSocket, Endless];

/// The same syscall with other arguments, whose result is to be added to the count so far.
pub struct Remainder {
    pub arguments: [u64; 6],
    /// The structures that the arguments point to. The caller must store them so that they end at
    /// [`ShortSyscall::data_end`].
    pub data: Vec<u64>,
}

/// A syscall that has just returned a positive count.
pub struct ShortSyscall<'a> {
    pub pid: Pid,
    pub tid: Tid,
    pub syscall: &'a SystemCall,
    /// The end of some free memory in the thread's address space.
    pub data_end: Addr,
}

/// Whether `flags`, an `int`, has all of `needed` and nothing else but `harmless`.
fn has_only(flags: u64, needed: i32, harmless: i32) -> bool {
    flags as i32 & !harmless == needed
}

fn sends_all(flags: u64) -> bool {
    has_only(flags, 0, libc::MSG_NOSIGNAL | libc::MSG_MORE | libc::MSG_EOR | libc::MSG_WAITALL)
}

fn receives_all(flags: u64) -> bool {
    has_only(flags, libc::MSG_WAITALL, libc::MSG_NOSIGNAL | libc::MSG_CMSG_CLOEXEC)
}

impl ShortSyscall<'_> {
    /// Returns `None` if the syscall is complete, or if its count may be its true result.
    pub fn remainder(&self) -> Option<Remainder> {
        let [_, second, third, fourth, _, sixth] = self.syscall.arguments;
        let done = self.done();
        let (remainder, kinds): (_, &[FileKind]) = match self.syscall.number {
            libc::SYS_write => (self.buffer(1)?, WRITTEN_WHOLE),
            libc::SYS_writev => (self.vector()?, WRITTEN_WHOLE),
            libc::SYS_pwritev2 if fourth == u64::MAX && sixth as i32 == 0 => (self.vector()?, WRITTEN_WHOLE),
            libc::SYS_read | libc::SYS_pread64 => (self.buffer(1)?, &[Endless]),
            libc::SYS_readv => (self.vector()?, &[Endless]),
            libc::SYS_sendto if sends_all(fourth) => (self.buffer(1)?, &[StreamSocket]),
            libc::SYS_recvfrom if receives_all(fourth) => (self.buffer(1)?, &[StreamSocket]),
            libc::SYS_sendmsg if sends_all(third) => (self.message()?, &[StreamSocket]),
            libc::SYS_recvmsg if receives_all(third) => (self.message()?, &[StreamSocket]),
            libc::SYS_sendmmsg if sends_all(fourth) => (self.messages()?, &[MessageSocket]),
            libc::SYS_recvmmsg if has_only(fourth, 0, libc::MSG_WAITALL | libc::MSG_CMSG_CLOEXEC) => {
                (self.messages()?, &[MessageSocket])
            }
            // The kernel has advanced the offset in the input file.
            crate::arch::SENDFILE => {
                (self.with(&[(3, self.left_of(fourth.min(MOST_BYTES))?)]), &[StreamSocket, Regular])
            }
            libc::SYS_getrandom => return self.buffer(0),
            libc::SYS_io_getevents | IO_PGETEVENTS => {
                let events = fourth + done * IO_EVENT_BYTES;
                return Some(self.with(&[
                    (1, self.left_of(second)?),
                    (2, self.left_of(third)?),
                    (3, events),
                ]));
            }
            // If all entries are submitted, only the wait is left, which ends at once if it is satisfied.
            libc::SYS_io_uring_enter if fourth & IORING_ENTER_GETEVENTS != 0 && third as u32 > 0 => {
                return if done == u64::from(second as u32) { Some(self.with(&[(1, 0)])) } else { None };
            }
            _ => return None,
        };
        let kind = blocking_kind(self.pid, self.tid, self.syscall.arguments[0])?;
        if kinds.contains(&kind) { Some(remainder) } else { None }
    }

    /// The count that the syscall has returned.
    fn done(&self) -> u64 {
        self.syscall.result as u64
    }

    /// How much of `wanted` is still to do, if any is.
    fn left_of(&self, wanted: u64) -> Option<u64> {
        wanted.checked_sub(self.done()).filter(|&left| left > 0)
    }

    /// The syscall with some arguments replaced, each given by its index.
    fn with(&self, replaced: &[(usize, u64)]) -> Remainder {
        let mut arguments = self.syscall.arguments;
        for &(index, value) in replaced {
            arguments[index] = value;
        }
        Remainder { arguments, data: Vec::new() }
    }

    /// The remainder of a syscall whose arguments at `index` and after it are an address and a length.
    fn buffer(&self, index: usize) -> Option<Remainder> {
        let left = self.left_of(self.syscall.arguments[index + 1].min(MOST_BYTES))?;
        Some(self.with(&[(index, self.syscall.arguments[index] + self.done()), (index + 1, left)]))
    }

    /// The remainder of a syscall that takes an array of `struct iovec`.
    fn vector(&self) -> Option<Remainder> {
        let data = self.buffers_left(self.syscall.arguments[1], self.syscall.arguments[2])?;
        let (addr, count) = (self.address_of(data.len()), data.len() as u64 / 2);
        Some(Remainder { data, ..self.with(&[(1, addr), (2, count)]) })
    }

    /// The remainder of a syscall that takes a `struct msghdr`.
    fn message(&self) -> Option<Remainder> {
        let header = self.words(self.syscall.arguments[1], HEADER_WORDS as u64)?;
        let &[_name, _name_len, vectors, count, control, ..] = header.as_slice() else { return None };
        // Ancillary data is sent with the first byte. But it may arrive with any, and the kernel has
        // overwritten the size of the buffer for it.
        if self.syscall.number == libc::SYS_recvmsg && control != 0 {
            return None;
        }
        let buffers = self.buffers_left(vectors, count)?;
        let mut data = vec![0, 0, self.address_of(buffers.len()), buffers.len() as u64 / 2, 0, 0, 0];
        data.extend(buffers);
        let addr = self.address_of(data.len());
        Some(Remainder { data, ..self.with(&[(1, addr)]) })
    }

    /// The remainder of a syscall that takes an array of `struct mmsghdr`, and counts messages.
    fn messages(&self) -> Option<Remainder> {
        let left = self.left_of(u64::from(self.syscall.arguments[2] as u32).min(MOST_VECTORS))?;
        let next = self.syscall.arguments[1] + self.done() * size_of::<libc::mmsghdr>() as u64;
        Some(self.with(&[(1, next), (2, left)]))
    }

    fn buffers_left(&self, addr: u64, count: u64) -> Option<Vec<u64>> {
        let left = buffers_after(&self.words(addr, count.min(MOST_VECTORS) * 2)?, self.done());
        if left.is_empty() { None } else { Some(left) }
    }

    fn words(&self, addr: u64, count: u64) -> Option<Vec<u64>> {
        let bytes =
            Memory::of_thread(self.tid).ok()?.vector(AddrRange { addr: Addr::new(addr), len: count * 8 })?;
        Some(Words(&bytes).collect())
    }

    /// The address that the last `words` words of [`Remainder::data`] will have.
    fn address_of(&self, words: usize) -> u64 {
        self.data_end.get() - words as u64 * 8
    }
}

/// What is left of `buffers`, which are pairs of an address and a length, once `done` bytes have moved.
fn buffers_after(buffers: &[u64], done: u64) -> Vec<u64> {
    let (mut to_skip, mut room, mut left) = (done, MOST_BYTES.saturating_sub(done), Vec::new());
    for &[addr, len] in buffers.as_chunks().0 {
        let skipped = len.min(to_skip);
        let taken = (len - skipped).min(room);
        (to_skip, room) = (to_skip - skipped, room - taken);
        if taken > 0 && left.len() < 2 * VECTORS_AT_ONCE {
            left.extend([addr.wrapping_add(skipped), taken]);
        }
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_a_vector_begins_inside_a_buffer_and_ends_at_the_kernels_limit() {
        let buffers = [0x100, 4, 0x200, 0, 0x300, 8, 0x400, 2];
        assert_eq!(buffers_after(&buffers, 4), [0x300, 8, 0x400, 2]);
        assert_eq!(buffers_after(&buffers, 7), [0x303, 5, 0x400, 2]);
        assert!(buffers_after(&buffers, 14).is_empty());
        assert_eq!(buffers_after(&[0, u64::MAX, 0x100, 1], 16), [16, MOST_BYTES - 16]);
    }
}
