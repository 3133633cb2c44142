//! userfaultfd, as far as write protection needs it.

use super::new_descriptor;
use linux_raw_sys::general as abi;
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
};
use nix::errno::Errno;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

pub const DEVICE: &str = "/dev/userfaultfd";
/// The request that makes a descriptor from that device.
pub const NEW_FROM_DEVICE: u64 = (abi::USERFAULTFD_IOC as u64) << 8;
pub const FLAGS: u64 = (libc::O_CLOEXEC | libc::O_NONBLOCK) as u64;

const NEEDED: u32 =
    abi::UFFD_FEATURE_PAGEFAULT_FLAG_WP | abi::UFFD_FEATURE_THREAD_ID | abi::UFFD_FEATURE_EXACT_ADDRESS;

/// What this kernel's userfaultfd can do.
#[derive(Clone, Copy)]
pub struct Features(u64);

impl Features {
    /// Fails if this process may not have a descriptor that also sees the kernel's own writes.
    pub fn probe() -> nix::Result<Self> {
        // SAFETY: no pointer is involved, and each call returns a new descriptor.
        let fd = unsafe {
            new_descriptor(libc::syscall(libc::SYS_userfaultfd, FLAGS)).or_else(
                |errno| -> nix::Result<OwnedFd> {
                    let device =
                        std::fs::File::options().read(true).write(true).open(DEVICE).map_err(|_| errno)?;
                    new_descriptor(libc::syscall(
                        libc::SYS_ioctl,
                        i64::from(device.as_raw_fd()),
                        NEW_FROM_DEVICE,
                        FLAGS,
                    ))
                },
            )
        }?;
        Userfault(fd).handshake(0).map(Self)
    }

    pub fn protects(self) -> bool {
        self.0 & u64::from(NEEDED) == u64::from(NEEDED)
    }

    pub fn protects_shared_memory(self) -> bool {
        self.0 & u64::from(abi::UFFD_FEATURE_WP_HUGETLBFS_SHMEM) != 0
    }

    /// Without this, a page that was never touched cannot be protected.
    pub fn protects_untouched_pages(self) -> bool {
        self.0 & u64::from(abi::UFFD_FEATURE_WP_UNPOPULATED) != 0
    }
}

pub struct Userfault(OwnedFd);

impl Userfault {
    /// `fd` is fresh from the process whose memory it is for.
    pub fn new(fd: OwnedFd, features: Features) -> nix::Result<Self> {
        let welcome = abi::UFFD_FEATURE_WP_UNPOPULATED | abi::UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
        let userfault = Self(fd);
        userfault.handshake(features.0 & u64::from(NEEDED | welcome)).map(|_| userfault)
    }

    fn handshake(&self, features: u64) -> nix::Result<u64> {
        let mut api = abi::uffdio_api { api: abi::UFFD_API.into(), features, ioctls: 0 };
        // SAFETY: that is this request's structure.
        unsafe { self.request(UFFDIO_API, &mut api) }.map(|()| api.features)
    }

    /// # Safety
    /// `T` must be the structure that `request` takes.
    unsafe fn request<T>(&self, request: u32, argument: &mut T) -> nix::Result<()> {
        // SAFETY: passed on to the caller.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, std::ptr::from_mut(argument)) })
            .map(drop)
    }

    pub fn register(&self, start: u64, len: u64) -> nix::Result<()> {
        let (range, mode) = (abi::uffdio_range { start, len }, abi::UFFDIO_REGISTER_MODE_WP.into());
        // SAFETY: that is this request's structure.
        unsafe { self.request(UFFDIO_REGISTER, &mut abi::uffdio_register { range, mode, ioctls: 0 }) }
    }

    pub fn unregister(&self, start: u64, len: u64) -> nix::Result<()> {
        // SAFETY: that is this request's structure.
        unsafe { self.request(UFFDIO_UNREGISTER, &mut abi::uffdio_range { start, len }) }
    }

    /// Taking protection off wakes whoever waits there.
    pub fn protect(&self, start: u64, len: u64, on: bool) -> nix::Result<()> {
        let range = abi::uffdio_range { start, len };
        // SAFETY: that is this request's structure.
        unsafe { self.request(UFFDIO_WRITEPROTECT, &mut abi::uffdio_writeprotect { range, mode: on.into() }) }
    }

    /// Those who wait there try again, and so fault again.
    pub fn wake(&self, start: u64, len: u64) -> nix::Result<()> {
        // SAFETY: that is this request's structure.
        unsafe { self.request(UFFDIO_WAKE, &mut abi::uffdio_range { start, len }) }
    }

    /// The faults that wait: each one's thread, numbered as in its own pid namespace, and its address.
    pub fn read(&self) -> Vec<(i32, u64)> {
        let (mut messages, mut batch) = (Vec::new(), [[0; size_of::<abi::uffd_msg>()]; 16]);
        loop {
            let count = nix::unistd::read(&self.0, batch.as_flattened_mut()).unwrap_or(0) / batch[0].len();
            messages.extend(batch[..count].iter().filter_map(parse));
            if count < batch.len() {
                return messages;
            }
        }
    }
}

fn parse(bytes: &[u8; size_of::<abi::uffd_msg>()]) -> Option<(i32, u64)> {
    // SAFETY: a message is plain numbers, and so is each member of its union.
    unsafe {
        let abi::uffd_msg { event, arg, .. } = bytes.as_ptr().cast::<abi::uffd_msg>().read_unaligned();
        (u32::from(event) == abi::UFFD_EVENT_PAGEFAULT)
            .then_some((arg.pagefault.feat.ptid as i32, arg.pagefault.address))
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
