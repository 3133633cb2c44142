//! What the `pages` backend needs of the operating system, besides the target's threads and memory.
//!
//! The real [`WriteProtection`] is in `linux`, and a simulation brings its own. The methods follow
//! userfaultfd(2), and decide nothing. They take `&self` because all address spaces share one implementation.
//! The defaults suit a fake that has only anonymous memory, no pid namespaces, and no way to lose protection.

use crate::model::{Access, Addr, AddrRange, Error, Result, SpaceId, Tid};
use crate::target::{Asleep, Mapping, Tasks};
use std::os::fd::BorrowedFd;

/// A write that waits for a protected page.
#[derive(Clone, Copy)]
pub struct PageFault {
    /// The writer's ID [in its own pid namespace](WriteProtection::id_in_namespace).
    pub thread: i32,
    /// The exact address that is written.
    pub addr: Addr,
}

pub trait WriteProtection {
    // Address spaces.

    /// Prepares a space for the other methods. This may leave its threads held, with their stops queued.
    fn open(&self, space: SpaceId, tasks: &mut Tasks) -> Result<()>;

    /// Removes all protection and all fences from a space, and wakes the writers that wait in it.
    fn close(&self, space: SpaceId);

    /// Makes a whole mapping protectable. Fails with EBUSY if the program has a userfaultfd on it.
    fn register(&self, _space: SpaceId, _mapping: AddrRange) -> nix::Result<()> {
        Ok(())
    }

    fn unregister(&self, _space: SpaceId, _mapping: AddrRange) {}

    /// Makes `pages` of a loaded file's private `mapping` protectable, by putting a copy in their place.
    fn replace_with_copy(
        &self,
        _space: SpaceId,
        _mapping: &Mapping,
        _pages: AddrRange,
        _: &mut Tasks,
    ) -> Result<()> {
        Err(Error::new("it lies in a mapped file"))
    }

    // Pages and faults.

    /// Turns the protection of registered pages on or off. Turning it off wakes the writers that wait there.
    /// Fails if the pages are no longer in a registered mapping, and with ESRCH if the process has ended.
    fn set_protected(&self, space: SpaceId, pages: AddrRange, protected: bool) -> nix::Result<()>;

    /// Whether a page that the program has never touched can be protected. If not, it must be read first.
    fn protects_untouched_pages(&self, _space: SpaceId) -> bool {
        true
    }

    /// The pages among `runs` that are not protected in the space of `tid`, whatever was asked for.
    fn unprotected_pages(&self, _tid: Tid, _runs: &[AddrRange]) -> Vec<Addr> {
        Vec::new()
    }

    /// A descriptor that is readable when [`next_fault`](Self::next_fault) may return something.
    fn readiness(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// A space that has a fault to be read. Never blocks.
    fn next_fault(&self) -> Option<SpaceId>;

    /// Takes the faults that have not been read yet. Their writers go on waiting.
    fn read_faults(&self, space: SpaceId) -> Vec<PageFault>;

    /// Wakes the writers that wait for `page`. If it is still protected, they fault again.
    fn wake(&self, space: SpaceId, page: AddrRange);

    /// Lets the target's threads run for a moment, in a loop that waits for one of them. Time must pass.
    fn pause(&self);

    // Threads.

    /// Where a thread waits in the kernel, or `None` if it is running. The thread is not stopped for this.
    fn waits_at(&self, space: SpaceId, tid: Tid) -> Option<Asleep>;

    /// Sets or clears the thread's *fence*, which is a breakpoint that stops it right after a store. With
    /// [`Access::Execute`] it stops before it executes that address, and with [`Access::Write`] once it has
    /// written there. Clearing cannot fail.
    fn set_fence(&self, space: SpaceId, tid: Tid, fence: Option<(Addr, Access)>) -> nix::Result<()>;

    /// Frees what is kept for a thread, such as the debug register of its fence.
    fn forget_thread(&self, _space: SpaceId, _tid: Tid) {}

    /// The ID by which a [`PageFault`] names the thread.
    fn id_in_namespace(&self, tid: Tid) -> i32 {
        tid.0
    }

    /// The address of a stopped thread's `struct rseq`, if it has one.
    fn rseq_area(&self, _tid: Tid) -> Option<Addr> {
        None
    }

    /// The address of the thread's `struct robust_list_head`, if it has one.
    fn robust_list(&self, _tid: Tid) -> Option<Addr> {
        None
    }

    /// Names something in the thread's process that may have pinned pages, and so can write past protection.
    fn pin_holder(&self, _tid: Tid) -> Option<String> {
        None
    }
}
