//! Wraps userfaultfd, as far as write protection needs it.
//!
//! A userfaultfd belongs to the address space of the process that made it. So the caller has the target make
//! one, and takes a copy of the descriptor. A thread that writes to a protected page then waits in the
//! kernel, and [`Userfault::read`] reports it. The thread goes on when the page is unprotected or the
//! descriptor is closed. All ranges must be whole pages.

use super::new_descriptor;
use linux_raw_sys::general as abi;
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
};
use nix::errno::Errno;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// The device from which a process can get a userfaultfd if it may not use the syscall.
pub const DEVICE: &str = "/dev/userfaultfd";
/// The ioctl `USERFAULTFD_IOC_NEW`, which makes a userfaultfd from [`DEVICE`].
pub const NEW_FROM_DEVICE: u64 = (abi::USERFAULTFD_IOC as u64) << 8;
/// The flags of a new userfaultfd. `UFFD_USER_MODE_ONLY` is left out, so that the kernel's writes wait too.
pub const FLAGS: u64 = (libc::O_CLOEXEC | libc::O_NONBLOCK) as u64;

/// The features without which tripline cannot watch by page protection.
const NEEDED: u32 =
    abi::UFFD_FEATURE_PAGEFAULT_FLAG_WP | abi::UFFD_FEATURE_THREAD_ID | abi::UFFD_FEATURE_EXACT_ADDRESS;

/// What this kernel's userfaultfd can do.
#[derive(Clone, Copy)]
pub struct Features(u64);

impl Features {
    /// Asks the kernel for its features. This fails if the process may not have a userfaultfd that also
    /// handles the kernel's own writes.
    pub fn probe() -> nix::Result<Self> {
        let from_device = |errno: Errno| {
            let device = std::fs::File::options().read(true).write(true).open(DEVICE).map_err(|_| errno)?;
            // SAFETY: the ioctl takes no pointer, and returns a new descriptor.
            unsafe { new_descriptor(libc::ioctl(device.as_raw_fd(), NEW_FROM_DEVICE as _, FLAGS).into()) }
        };
        // SAFETY: the syscall takes no pointer, and returns a new descriptor.
        let fd =
            unsafe { new_descriptor(libc::syscall(libc::SYS_userfaultfd, FLAGS)) }.or_else(from_device)?;
        Userfault(fd).handshake(0).map(Self)
    }

    /// Whether the kernel can write-protect pages, and report the thread and the exact address of a fault.
    pub fn protects(self) -> bool {
        self.0 & u64::from(NEEDED) == u64::from(NEEDED)
    }

    pub fn protects_shared_memory(self) -> bool {
        self.0 & u64::from(abi::UFFD_FEATURE_WP_HUGETLBFS_SHMEM) != 0
    }

    /// Whether a page that the process has never touched can be protected.
    pub fn protects_untouched_pages(self) -> bool {
        self.0 & u64::from(abi::UFFD_FEATURE_WP_UNPOPULATED) != 0
    }
}

pub struct Userfault(OwnedFd);

impl Userfault {
    /// Takes a userfaultfd that the target has just made, and enables those `features` that tripline uses.
    pub fn new(fd: OwnedFd, features: Features) -> nix::Result<Self> {
        let optional = abi::UFFD_FEATURE_WP_UNPOPULATED | abi::UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
        let userfault = Self(fd);
        userfault.handshake(features.0 & u64::from(NEEDED | optional)).map(|_| userfault)
    }

    /// Enables `features` with `UFFDIO_API`, which works once for each descriptor. Returns the features on
    /// offer.
    fn handshake(&self, features: u64) -> nix::Result<u64> {
        let mut api = abi::uffdio_api { api: abi::UFFD_API.into(), features, ioctls: 0 };
        // SAFETY: the argument is the structure that this ioctl takes.
        unsafe { self.request(UFFDIO_API, &mut api) }.map(|()| api.features)
    }

    /// # Safety
    /// `T` must be the structure that `request` takes.
    unsafe fn request<T>(&self, request: u32, argument: &mut T) -> nix::Result<()> {
        // SAFETY: the caller vouches for the type of the argument.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, std::ptr::from_mut(argument)) })
            .map(drop)
    }

    /// Registers a range for write protection. No page is protected until [`protect`](Self::protect).
    pub fn register(&self, start: u64, len: u64) -> nix::Result<()> {
        let (range, mode) = (abi::uffdio_range { start, len }, abi::UFFDIO_REGISTER_MODE_WP.into());
        // SAFETY: the argument is the structure that this ioctl takes.
        unsafe { self.request(UFFDIO_REGISTER, &mut abi::uffdio_register { range, mode, ioctls: 0 }) }
    }

    pub fn unregister(&self, start: u64, len: u64) -> nix::Result<()> {
        // SAFETY: the argument is the structure that this ioctl takes.
        unsafe { self.request(UFFDIO_UNREGISTER, &mut abi::uffdio_range { start, len }) }
    }

    /// Turns write protection on or off. Turning it off also wakes the threads that wait in the range.
    pub fn protect(&self, start: u64, len: u64, on: bool) -> nix::Result<()> {
        let range = abi::uffdio_range { start, len };
        // SAFETY: the argument is the structure that this ioctl takes.
        unsafe { self.request(UFFDIO_WRITEPROTECT, &mut abi::uffdio_writeprotect { range, mode: on.into() }) }
    }

    /// Wakes the threads that wait in the range. If it is still protected, they fault again.
    pub fn wake(&self, start: u64, len: u64) -> nix::Result<()> {
        // SAFETY: the argument is the structure that this ioctl takes.
        unsafe { self.request(UFFDIO_WAKE, &mut abi::uffdio_range { start, len }) }
    }

    /// Takes the faults that have not been read yet. Each is a thread ID, as numbered in the thread's own pid
    /// namespace, and an address.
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
    // SAFETY: a message holds only integers, and so does each member of its unions, so any bytes are valid.
    unsafe {
        let abi::uffd_msg { event, arg, .. } = bytes.as_ptr().cast::<abi::uffd_msg>().read_unaligned();
        let fault = (arg.pagefault.feat.ptid as i32, arg.pagefault.address);
        if u32::from(event) == abi::UFFD_EVENT_PAGEFAULT { Some(fault) } else { None }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
