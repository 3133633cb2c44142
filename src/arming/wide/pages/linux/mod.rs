//! The real [`WriteProtection`]: userfaultfd, perf breakpoints and `/proc`.
//!
//! Each address space has one userfaultfd, which only tripline holds. So the protection is gone the moment
//! that tripline is, and the kernel wakes the writers that wait. One epoll instance waits for the faults of
//! all spaces. When to protect a page or set a fence is left to the rest of `pages`.

mod data_copy;
mod fences;
mod setup;

use super::geometry::each_page;
use super::interface::{PageFault, WriteProtection};
use crate::model::{Access, Addr, AddrRange, Error, Result, SpaceId, Tid};
use crate::plan::Obstacle;
use crate::sys::userfault::{Features, Userfault};
use crate::sys::{self, ptrace};
use crate::target::procfs::{self, Pagemap, SyscallFile};
use crate::target::{Asleep, Mapping, Tasks};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::os::fd::{AsFd, BorrowedFd};

/// Whether this user can protect a traced process's pages on this kernel.
pub fn may_protect(has_perf: bool) -> Result<(), Obstacle> {
    let (why, fix) = match Features::probe() {
        Ok(features) if !features.protects() => {
            ("this kernel cannot protect pages from writes", "use Linux 5.18 or later, or 6.10 on arm64")
        }
        Ok(_) if has_perf => return Ok(()),
        Ok(_) => ("protecting pages takes perf's breakpoints, which this user may not have", "run as root"),
        Err(Errno::ENOSYS) => {
            ("this kernel or sandbox has no userfaultfd", "use a kernel with CONFIG_USERFAULTFD")
        }
        Err(_) => (
            "this user may not use userfaultfd",
            "run as root, or with CAP_SYS_PTRACE or access to /dev/userfaultfd",
        ),
    };
    Err(Obstacle { why, fix })
}

/// The descriptors that are kept for one address space.
struct Handles {
    userfault: Userfault,
    features: Features,
    /// Each thread's `/proc/TID/syscall` and fence, once they have been needed.
    threads: FxHashMap<Tid, (Option<SyscallFile>, fences::Fence)>,
}

#[derive(Default)]
pub struct LinuxProtection {
    spaces: RefCell<FxHashMap<SpaceId, Handles>>,
    /// Has every space's userfaultfd, with the space's ID as its data.
    epoll: OnceCell<Epoll>,
}

impl LinuxProtection {
    /// Runs `work` on the handles of a space. Fails with ESRCH if the space is not open.
    fn with<T>(&self, space: SpaceId, work: impl FnOnce(&mut Handles) -> nix::Result<T>) -> nix::Result<T> {
        work(self.spaces.borrow_mut().get_mut(&space).ok_or(Errno::ESRCH)?)
    }
}

impl WriteProtection for LinuxProtection {
    fn open(&self, space: SpaceId, tasks: &mut Tasks) -> Result<()> {
        let failed =
            |errno: Errno| Error::new(format!("pages cannot be protected: {errno}")).or_limit(&errno.into());
        let features = Features::probe().map_err(failed)?;
        let userfault = setup::open(space, features, tasks)?;
        let epoll = match self.epoll.get() {
            Some(epoll) => epoll,
            None => Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
                .map(|new| self.epoll.get_or_init(|| new))
                .map_err(failed)?,
        };
        epoll.add(&userfault, EpollEvent::new(EpollFlags::EPOLLIN, space.0.into())).map_err(failed)?;
        self.spaces
            .borrow_mut()
            .insert(space, Handles { userfault, features, threads: FxHashMap::default() });
        Ok(())
    }

    fn close(&self, space: SpaceId) {
        self.spaces.borrow_mut().remove(&space);
    }

    fn register(&self, space: SpaceId, mapping: AddrRange) -> nix::Result<()> {
        self.with(space, |open| open.userfault.register(mapping.addr.get(), mapping.len))
    }

    fn unregister(&self, space: SpaceId, mapping: AddrRange) {
        // If this fails, the mapping has gone.
        let _ = self.with(space, |open| open.userfault.unregister(mapping.addr.get(), mapping.len));
    }

    fn replace_with_copy(
        &self,
        space: SpaceId,
        mapping: &Mapping,
        pages: AddrRange,
        tasks: &mut Tasks,
    ) -> Result<()> {
        let is_possible = self.with(space, |open| Ok(open.features.protects_shared_memory()));
        data_copy::replace_with_copy(space, mapping, pages, is_possible == Ok(true), tasks)
    }

    fn set_protected(&self, space: SpaceId, pages: AddrRange, protected: bool) -> nix::Result<()> {
        self.with(space, |open| open.userfault.protect(pages.addr.get(), pages.len, protected))
    }

    fn protects_untouched_pages(&self, space: SpaceId) -> bool {
        self.with(space, |open| Ok(open.features.protects_untouched_pages())) == Ok(true)
    }

    fn unprotected_pages(&self, tid: Tid, runs: &[AddrRange]) -> Vec<Addr> {
        let Ok(pagemap) = Pagemap::open(tid) else { return Vec::new() };
        // The file is empty once the process has ended.
        let pages =
            runs.iter().flat_map(|&run| each_page(run).zip(pagemap.write_protected(run).unwrap_or_default()));
        pages.filter(|(_, is_protected)| !is_protected).map(|(page, _)| page).collect()
    }

    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.get().map(|epoll| epoll.0.as_fd())
    }

    fn next_fault(&self) -> Option<SpaceId> {
        let mut events = [EpollEvent::empty()];
        self.epoll.get()?.wait(&mut events, 0u8).ok().filter(|&count| count > 0)?;
        Some(SpaceId(events[0].data() as u32))
    }

    fn read_faults(&self, space: SpaceId) -> Vec<PageFault> {
        let faults = self.with(space, |open| Ok(open.userfault.read())).unwrap_or_default().into_iter();
        faults
            .map(|(thread, addr)| PageFault { thread, addr: crate::arch::untagged(Addr::new(addr)) })
            .collect()
    }

    fn wake(&self, space: SpaceId, page: AddrRange) {
        // The kernel refuses only a range that cannot be a process's.
        let _ = self.with(space, |open| open.userfault.wake(page.addr.get(), page.len));
    }

    fn pause(&self) {
        sys::spin_once();
    }

    fn waits_at(&self, space: SpaceId, tid: Tid) -> Option<Asleep> {
        let mut spaces = self.spaces.borrow_mut();
        let (file, _) = spaces.get_mut(&space)?.threads.entry(tid).or_default();
        *file = file.take().or_else(|| SyscallFile::open(tid).ok());
        file.as_ref()?.read()
    }

    fn set_fence(&self, space: SpaceId, tid: Tid, fence: Option<(Addr, Access)>) -> nix::Result<()> {
        self.with(space, |open| open.threads.entry(tid).or_default().1.set(tid, fence))
    }

    fn forget_thread(&self, space: SpaceId, tid: Tid) {
        let _ = self.with(space, |open| Ok(open.threads.remove(&tid)));
    }

    fn id_in_namespace(&self, tid: Tid) -> i32 {
        procfs::innermost_id(tid).unwrap_or(tid.0)
    }

    fn rseq_area(&self, tid: Tid) -> Option<Addr> {
        ptrace::rseq_area(tid.0).map(Addr::new)
    }

    fn robust_list(&self, tid: Tid) -> Option<Addr> {
        sys::robust_list(tid.0).map(Addr::new)
    }

    fn pin_holder(&self, tid: Tid) -> Option<String> {
        procfs::may_have_pinned_pages(tid)
    }
}
