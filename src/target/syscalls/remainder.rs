//! Works out what is left of a system call that has come back with a short count.
//!
//! Only calls that block until they are done have a rest. For all others, such as a `read` of a pipe or
//! any call with a flag that is not known here, a short count is the true result.

use super::descriptor::{FileKind, blocking_kind};
use crate::arch::SystemCall;
use crate::model::{Addr, AddrRange, Pid, Tid};
use crate::target::{Memory, Words};
use FileKind::{Endless, MessageSocket, Pipe, Regular, StreamSocket, Terminal};

/// The kernel's `MAX_RW_COUNT`: no call moves more bytes.
const MOST_BYTES: u64 = 0x7fff_f000;
const MOST_VECTORS: u64 = libc::UIO_MAXIOV as u64;
/// How many buffers one rest has, so that it takes no more stack than the frame of a signal handler.
const VECTORS_AT_ONCE: usize = 128;
const HEADER_WORDS: usize = size_of::<libc::msghdr>() / 8;
const IO_EVENT_BYTES: u64 = 32;
const IORING_ENTER_GETEVENTS: u64 = 1;
pub const IO_PGETEVENTS: i64 = linux_raw_sys::general::__NR_io_pgetevents as i64;

const WRITTEN_WHOLE: &[FileKind] = &[Pipe, Terminal, StreamSocket, Endless];

/// The same call with other arguments, whose result is to be added to the count so far.
pub struct Rest {
    pub arguments: [u64; 6],
    /// What the arguments point to. These words must end at the address that was given for them.
    pub data: Vec<u64>,
}

/// A call at its return, with a positive result.
pub struct ShortCall<'a> {
    pub pid: Pid,
    pub tid: Tid,
    pub call: &'a SystemCall,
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

impl ShortCall<'_> {
    pub fn rest(&self) -> Option<Rest> {
        let [_, second, third, fourth, _, sixth] = self.call.arguments;
        let done = self.done();
        let (rest, kinds) = match self.call.number {
            libc::SYS_write => (self.buffer(1)?, WRITTEN_WHOLE),
            libc::SYS_writev => (self.vector()?, WRITTEN_WHOLE),
            libc::SYS_pwritev2 if fourth == u64::MAX && sixth as i32 == 0 => (self.vector()?, WRITTEN_WHOLE),
            libc::SYS_read | libc::SYS_pread64 => (self.buffer(1)?, &[Endless][..]),
            libc::SYS_readv => (self.vector()?, &[Endless][..]),
            libc::SYS_sendto if sends_all(fourth) => (self.buffer(1)?, &[StreamSocket][..]),
            libc::SYS_recvfrom if receives_all(fourth) => (self.buffer(1)?, &[StreamSocket][..]),
            libc::SYS_sendmsg if sends_all(third) => (self.message()?, &[StreamSocket][..]),
            libc::SYS_recvmsg if receives_all(third) => (self.message()?, &[StreamSocket][..]),
            libc::SYS_sendmmsg if sends_all(fourth) => (self.messages()?, &[MessageSocket][..]),
            libc::SYS_recvmmsg if has_only(fourth, 0, libc::MSG_WAITALL | libc::MSG_CMSG_CLOEXEC) => {
                (self.messages()?, &[MessageSocket][..])
            }
            // The kernel has moved the input's offset on.
            crate::arch::SENDFILE => {
                (self.with(&[(3, self.left_of(fourth.min(MOST_BYTES))?)]), &[StreamSocket, Regular][..])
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
            // All is submitted, and the wait is left. That wait ends at once if it was over already.
            libc::SYS_io_uring_enter if fourth & IORING_ENTER_GETEVENTS != 0 && third as u32 > 0 => {
                return (done == u64::from(second as u32)).then(|| self.with(&[(1, 0)]));
            }
            _ => return None,
        };
        kinds.contains(&blocking_kind(self.pid, self.tid, self.call.arguments[0])?).then_some(rest)
    }

    fn done(&self) -> u64 {
        self.call.result as u64
    }

    fn left_of(&self, wanted: u64) -> Option<u64> {
        (wanted > self.done()).then(|| wanted - self.done())
    }

    /// The call with some arguments replaced, each given by its index.
    fn with(&self, replaced: &[(usize, u64)]) -> Rest {
        let mut arguments = self.call.arguments;
        for &(index, value) in replaced {
            arguments[index] = value;
        }
        Rest { arguments, data: Vec::new() }
    }

    /// For a call whose arguments from `index` on are an address and a length.
    fn buffer(&self, index: usize) -> Option<Rest> {
        let left = self.left_of(self.call.arguments[index + 1].min(MOST_BYTES))?;
        Some(self.with(&[(index, self.call.arguments[index] + self.done()), (index + 1, left)]))
    }

    /// For a call that takes an array of `struct iovec`.
    fn vector(&self) -> Option<Rest> {
        let data = self.buffers_left(self.call.arguments[1], self.call.arguments[2])?;
        let (addr, count) = (self.address_of(data.len()), data.len() as u64 / 2);
        Some(Rest { data, ..self.with(&[(1, addr), (2, count)]) })
    }

    /// For a call that takes a `struct msghdr`.
    fn message(&self) -> Option<Rest> {
        let header = self.words(self.call.arguments[1], HEADER_WORDS as u64)?;
        let &[_name, _name_len, vectors, count, control, ..] = header.as_slice() else { return None };
        // Ancillary data is sent with the first byte. But it may arrive with any, and the kernel has
        // overwritten the size of the buffer for it.
        if self.call.number == libc::SYS_recvmsg && control != 0 {
            return None;
        }
        let buffers = self.buffers_left(vectors, count)?;
        let mut data = vec![0, 0, self.address_of(buffers.len()), buffers.len() as u64 / 2, 0, 0, 0];
        data.extend(buffers);
        let addr = self.address_of(data.len());
        Some(Rest { data, ..self.with(&[(1, addr)]) })
    }

    /// For a call that takes an array of `struct mmsghdr`, and counts messages.
    fn messages(&self) -> Option<Rest> {
        let left = self.left_of(u64::from(self.call.arguments[2] as u32).min(MOST_VECTORS))?;
        let next = self.call.arguments[1] + self.done() * size_of::<libc::mmsghdr>() as u64;
        Some(self.with(&[(1, next), (2, left)]))
    }

    fn buffers_left(&self, addr: u64, count: u64) -> Option<Vec<u64>> {
        let left = buffers_after(&self.words(addr, count.min(MOST_VECTORS) * 2)?, self.done());
        (!left.is_empty()).then_some(left)
    }

    fn words(&self, addr: u64, count: u64) -> Option<Vec<u64>> {
        let bytes =
            Memory::of_thread(self.tid).ok()?.vector(AddrRange { addr: Addr::new(addr), len: count * 8 })?;
        Some(Words(&bytes).collect())
    }

    /// Where the last `words` of the data will be.
    fn address_of(&self, words: usize) -> u64 {
        self.data_end.get() - words as u64 * 8
    }
}

/// The next of `buffers`, which are addresses and lengths, once `done` bytes of them have moved.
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
