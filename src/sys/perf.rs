//! perf events and their rings.

use super::{SharedWords, new_descriptor, page_size};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perf_event_open_sys::{bindings, ioctls};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

pub use bindings::perf_event_attr as Attributes;

const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

/// Attributes for an event of this type, stamped with the monotonic clock.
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

/// An event that never fires, and is only there for its ring or its clock.
pub fn dummy() -> Attributes {
    let mut attributes = attributes(bindings::PERF_TYPE_SOFTWARE);
    attributes.config = bindings::PERF_COUNT_SW_DUMMY.into();
    attributes.set_exclude_kernel(1);
    attributes
}

pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// `tid` or `cpu` may be -1, for "any".
    pub fn open(attributes: &Attributes, tid: i32, cpu: i32) -> nix::Result<Self> {
        Self::open_in_group(attributes, tid, cpu, -1)
    }

    /// A uprobe at `offset` in the file `path`, for all that share the memory of `tid`. `kind` is the
    /// number that the kernel has given that type of event.
    pub fn open_uprobe(kind: u32, path: &CStr, offset: u64, tid: i32) -> nix::Result<Self> {
        let mut attributes = attributes(kind);
        // The kernel reads the path during the call, and `path` outlives that.
        attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
        attributes.__bindgen_anon_4.probe_offset = offset;
        Self::open(&attributes, tid, -1)
    }

    fn open_in_group(attributes: &Attributes, tid: i32, cpu: i32, leader: i32) -> nix::Result<Self> {
        let mut attributes = *attributes;
        let flags = libc::c_ulong::from(bindings::PERF_FLAG_FD_CLOEXEC);
        // SAFETY: `attributes` is whole and states its own size; the call returns a new descriptor.
        unsafe {
            new_descriptor(
                perf_event_open_sys::perf_event_open(&mut attributes, tid, cpu, leader, flags).into(),
            )
        }
        .map(Self)
    }

    /// Whether a living thread has inherited this event of `tid`. The kernel refuses to read a group
    /// that has grown since it was inherited; one from before late 2023 never tells.
    pub fn has_heirs(&self, tid: i32) -> bool {
        let mut attributes = dummy();
        attributes.read_format = bindings::PERF_FORMAT_GROUP.into();
        attributes.set_inherit(1);
        Self::open_in_group(&attributes, tid, -1, self.0.as_raw_fd())
            .is_ok_and(|sibling| nix::unistd::read(&sibling.0, &mut [0; 24]) == Err(Errno::ECHILD))
    }

    /// Whether its thread and every heir have ended. It must have a ring, or write to another's.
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

    /// Sends this event's records to the ring of `owner`.
    pub fn redirect_to(&self, owner: &Self) -> nix::Result<()> {
        // SAFETY: this ioctl takes a descriptor, not a pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) }).map(drop)
    }

    pub fn id(&self) -> nix::Result<u64> {
        let mut id = 0;
        // SAFETY: the kernel writes one u64 through the pointer.
        Errno::result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) }).map(|_| id)
    }

    pub fn count(&self) -> nix::Result<u64> {
        let mut bytes = [0; 8];
        nix::unistd::read(&self.0, &mut bytes).map(|_| u64::from_ne_bytes(bytes))
    }

    /// For an event whose `read_format` is `PERF_FORMAT_TOTAL_TIME_ENABLED`.
    pub fn time_enabled(&self) -> nix::Result<u64> {
        let mut count_and_time = [[0; 8]; 2];
        nix::unistd::read(&self.0, count_and_time.as_flattened_mut())?;
        Ok(u64::from_ne_bytes(count_and_time[1]))
    }

    /// Makes each overflow send SIGSTOP to `tid`: the one signal that a thread cannot block, and that
    /// does not kill it if its tracer is gone.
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

pub struct Ring {
    memory: SharedWords,
    start: usize,
    size: usize,
    /// Holds a record that wraps around the ring's end.
    joined: Vec<u8>,
    peak: u64,
}

impl Ring {
    const HEAD: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_head) / 8;
    const TAIL: usize = std::mem::offset_of!(bindings::perf_event_mmap_page, data_tail) / 8;

    /// `size` is a power of two; less than a page means one page.
    pub fn map(event: &PerfEvent, size: usize) -> io::Result<Self> {
        let (start, size) = (page_size(), size.max(page_size()));
        Ok(Self {
            memory: SharedWords::map(event.as_fd(), 0, start + size, true)?,
            start,
            size,
            joined: Vec::new(),
            peak: 0,
        })
    }

    /// Hands each waiting record to `visit`: its type, its `misc` flags, and what follows its header.
    pub fn drain(&mut self, mut visit: impl FnMut(u32, u16, &[u8])) {
        let head = self.memory.word(Self::HEAD).load(Ordering::Acquire);
        let mut tail = self.memory.word(Self::TAIL).load(Ordering::Relaxed);
        while tail < head {
            let offset = tail as usize % self.size;
            let header = self.memory.word((self.start + offset) / 8).load(Ordering::Relaxed);
            let len = ((header >> 48) as usize).clamp(8, self.size);
            let before_end = len.min(self.size - offset);
            // SAFETY: the kernel leaves everything between tail and head alone until the tail moves.
            let (mut record, wrapped) = unsafe {
                (
                    self.memory.bytes(self.start + offset, before_end),
                    self.memory.bytes(self.start, len - before_end),
                )
            };
            if !wrapped.is_empty() {
                self.joined = [record, wrapped].concat();
                record = &self.joined;
            }
            visit(header as u32, (header >> 32) as u16, &record[8..]);
            self.memory.word(Self::TAIL).store(tail + len as u64, Ordering::Release);
            // The reader may have been stopped since it took the head, while the kernel wrote on.
            self.peak = self.peak.max(self.memory.word(Self::HEAD).load(Ordering::Acquire) - tail);
            tail += len as u64;
        }
    }

    /// The most bytes that the ring has held at once, up to the last drain and since the last call.
    pub fn take_peak(&mut self) -> usize {
        std::mem::take(&mut self.peak) as usize
    }
}
