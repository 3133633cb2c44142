//! Wraps `perf_event_open`: an event, its ioctls, and the ring buffer into which the kernel writes its
//! records.
//!
//! Callers fill in the attributes of an event, and parse the bodies of its records. perf_event_open(2)
//! describes both. An event is closed when it is dropped.

use super::{SharedWords, new_descriptor, page_size};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perf_event_open_sys::{bindings, ioctls};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

pub use bindings::perf_event_attr as Attributes;

// These values from `fcntl.h` direct an event's signal to one thread.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

/// Attributes for an event of the type `kind`, whose records are stamped with `CLOCK_MONOTONIC`.
pub fn attributes(kind: u32) -> Attributes {
    let mut attributes = Attributes {
        type_: kind,
        size: size_of::<Attributes>() as u32,
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.set_use_clockid(1);
    attributes.set_exclude_hv(1);
    attributes
}

/// Attributes for `PERF_COUNT_SW_DUMMY`, an event that never fires. It is opened for its ring buffer, its
/// side-band records or its time enabled.
pub fn dummy() -> Attributes {
    let mut attributes = attributes(bindings::PERF_TYPE_SOFTWARE);
    attributes.config = bindings::PERF_COUNT_SW_DUMMY.into();
    attributes.set_exclude_kernel(1);
    attributes
}

pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Opens an event for a thread and a CPU. Either `tid` or `cpu` may be -1, which means any.
    pub fn open(attributes: &Attributes, tid: i32, cpu: i32) -> nix::Result<Self> {
        Self::open_in_group(attributes, tid, cpu, -1)
    }

    /// Opens a uprobe at `offset` in the file `path`, for all threads that share the memory of `tid`. `kind`
    /// is the number in `/sys/bus/event_source/devices/uprobe/type`.
    pub fn open_uprobe(kind: u32, path: &CStr, offset: u64, tid: i32) -> nix::Result<Self> {
        let mut attributes = attributes(kind);
        // The kernel reads the path during the call, and `path` outlives that.
        attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
        attributes.__bindgen_anon_4.probe_offset = offset;
        Self::open(&attributes, tid, -1)
    }

    fn open_in_group(attributes: &Attributes, tid: i32, cpu: i32, leader: i32) -> nix::Result<Self> {
        use perf_event_open_sys::perf_event_open;
        let (mut attributes, flags) = (*attributes, bindings::PERF_FLAG_FD_CLOEXEC.into());
        // SAFETY: `attributes` is whole and states its own size, and the syscall returns a new descriptor.
        unsafe { new_descriptor(perf_event_open(&mut attributes, tid, cpu, leader, flags).into()) }.map(Self)
    }

    /// Whether a living thread has inherited this event, which was opened for `tid`.
    ///
    /// The test adds a sibling to the event's group and reads it. The kernel fails that read with `ECHILD` if
    /// the group has grown since it was inherited. Kernels from before late 2023 do not, so there this is
    /// false.
    pub fn has_inherited_copies(&self, tid: i32) -> bool {
        let mut attributes = dummy();
        attributes.read_format = bindings::PERF_FORMAT_GROUP.into();
        attributes.set_inherit(1);
        Self::open_in_group(&attributes, tid, -1, self.0.as_raw_fd())
            .is_ok_and(|sibling| nix::unistd::read(&sibling.0, &mut [0; 24]) == Err(Errno::ECHILD))
    }

    /// Whether the event's thread, and every thread that inherited the event, has ended. The event must have
    /// a ring buffer or write to another event's, or the kernel always reports `POLLHUP`.
    pub fn has_ended(&self) -> bool {
        let mut polled = [PollFd::new(self.as_fd(), PollFlags::empty())];
        poll(&mut polled, PollTimeout::ZERO) == Ok(1)
    }

    pub fn enable(&self) -> nix::Result<()> {
        // SAFETY: this ioctl takes no pointer.
        Errno::result(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    pub fn disable(&self) -> nix::Result<()> {
        // SAFETY: this ioctl takes no pointer.
        Errno::result(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Moves a breakpoint, and enables it unless `attributes` say otherwise.
    pub fn modify(&self, attributes: &Attributes) -> nix::Result<()> {
        let mut attributes = *attributes;
        // SAFETY: `attributes` is whole and states its own size.
        Errno::result(unsafe { ioctls::MODIFY_ATTRIBUTES(self.0.as_raw_fd(), &mut attributes) }).map(drop)
    }

    /// Sends this event's records to the ring buffer of `owner`.
    pub fn redirect_to(&self, owner: &Self) -> nix::Result<()> {
        // SAFETY: this ioctl takes a descriptor, not a pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) }).map(drop)
    }

    /// The ID that the event's records carry.
    pub fn id(&self) -> nix::Result<u64> {
        let mut id = 0;
        // SAFETY: the kernel writes one u64 through the pointer.
        Errno::result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) }).map(|_| id)
    }

    /// How often the event has fired. Its `read_format` must be 0.
    pub fn count(&self) -> nix::Result<u64> {
        let mut bytes = [0; 8];
        nix::unistd::read(&self.0, &mut bytes).map(|_| u64::from_ne_bytes(bytes))
    }

    /// For how many nanoseconds the event has been enabled. Its `read_format` must be
    /// `PERF_FORMAT_TOTAL_TIME_ENABLED`.
    pub fn time_enabled(&self) -> nix::Result<u64> {
        let mut count_and_time = [[0; 8]; 2];
        nix::unistd::read(&self.0, count_and_time.as_flattened_mut())?;
        Ok(u64::from_ne_bytes(count_and_time[1]))
    }

    /// Makes each overflow send SIGSTOP to the thread `tid`. SIGTRAP would not do: a thread can block it, and
    /// it kills the thread's process if the tracer is gone.
    pub fn stop_on_overflow(&self, tid: i32) -> nix::Result<()> {
        let (fd, owner) = (self.0.as_raw_fd(), [F_OWNER_TID, tid]);
        // SAFETY: `owner` has the layout of `struct f_owner_ex`; the other arguments are integers.
        unsafe {
            Errno::result(libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()))?;
            Errno::result(libc::fcntl(fd, F_SETSIG, libc::SIGSTOP))?;
            Errno::result(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC)).map(drop)
        }
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The ring buffer of an event. The mapping is one page of control words, followed by the data.
pub struct Ring {
    memory: SharedWords,
    /// The offset of the data in the mapping.
    start: usize,
    size: usize,
    /// A copy of the current record, if that wraps around the end of the data.
    joined: Vec<u8>,
    peak: u64,
}

impl Ring {
    const HEAD: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_head) / 8;
    const TAIL: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_tail) / 8;

    /// Maps a ring with `size` bytes of data, and at least one page. `size` must be a power of two.
    pub fn map(event: &PerfEvent, size: usize) -> io::Result<Self> {
        let (start, size) = (page_size(), size.max(page_size()));
        let memory = SharedWords::map(event.as_fd(), 0, start + size, true)?;
        Ok(Self { memory, start, size, joined: Vec::new(), peak: 0 })
    }

    /// Calls `visit` with the type, the `misc` flags and the body of each record that is waiting, and frees
    /// the record's space.
    pub fn drain(&mut self, mut visit: impl FnMut(u32, u16, &[u8])) {
        let head = self.memory.word(Self::HEAD).load(Ordering::Acquire);
        let mut tail = self.memory.word(Self::TAIL).load(Ordering::Relaxed);
        while tail < head {
            let offset = tail as usize % self.size;
            let header = self.memory.word((self.start + offset) / 8).load(Ordering::Relaxed);
            let len = ((header >> 48) as usize).clamp(8, self.size);
            let before_end = len.min(self.size - offset);
            // SAFETY: the kernel leaves everything between the tail and the head alone until the tail moves.
            let mut record = unsafe { self.memory.bytes(self.start + offset, before_end) };
            if before_end < len {
                // SAFETY: the rest of the record is between the tail and the head too.
                let wrapped = unsafe { self.memory.bytes(self.start, len - before_end) };
                self.joined = [record, wrapped].concat();
                record = &self.joined;
            }
            visit(header as u32, (header >> 32) as u16, &record[8..]);
            self.memory.word(Self::TAIL).store(tail + len as u64, Ordering::Release);
            // The head is read again, because this thread may have been stopped while the kernel wrote on.
            self.peak = self.peak.max(self.memory.word(Self::HEAD).load(Ordering::Acquire) - tail);
            tail += len as u64;
        }
    }

    /// The most bytes that a drain has found in the ring at once since the last call of this method.
    pub fn take_peak(&mut self) -> usize {
        std::mem::take(&mut self.peak) as usize
    }
}
