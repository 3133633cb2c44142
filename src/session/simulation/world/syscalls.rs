//! The syscalls that matter to protected pages, with their entry and exit stops.
//!
//! Each has the number and the arguments of the real syscall, so that tripline's own table judges it.

use super::World;
use super::space::{PAGE, PageState, anonymous};
use super::stores::Origin;
use super::thread::{Thread, Work};
use crate::model::Tid;
use crate::target::{StopReason, Syscall, SyscallEvent, TargetEvent};

/// How long a `read` may wait for its data: not at all, about as long as a page is open, or for many turns.
const READ_DELAYS_NS: [u64; 4] = [0, 50_000, 1_000_000, 100_000_000];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyscallKind {
    /// A `read` into this word. It waits for a protected page.
    Read(u64),
    /// `FUTEX_LOCK_PI` on the first word of this page. It fails if the page is protected.
    LockFutex(u64),
    /// `madvise(MADV_DONTNEED)` on this page, which loses its contents and its protection.
    Discard(u64),
    /// `mmap(MAP_FIXED)` on this page, which loses its registration too.
    MapOver(u64),
    Exec,
}

impl SyscallKind {
    pub fn syscall(self) -> Syscall {
        let fixed = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let (number, [a, b, c, d]) = match self {
            Self::Read(addr) => (libc::SYS_read, [0, addr, 8, 0]),
            Self::LockFutex(page) => (libc::SYS_futex, [page, libc::FUTEX_LOCK_PI as u64, 0, 0]),
            Self::Discard(page) => (libc::SYS_madvise, [page, PAGE, libc::MADV_DONTNEED as u64, 0]),
            Self::MapOver(page) => (libc::SYS_mmap, [page, PAGE, libc::PROT_WRITE as u64, fixed as u64]),
            Self::Exec => (libc::SYS_execve, [0; 4]),
        };
        Syscall::native(number, [a, b, c, d, 0, 0])
    }
}

impl World {
    pub(super) fn enter_syscall(&mut self, tid: Tid, kind: SyscallKind) {
        // Which of two overlapping reads into one buffer has written it, `pages` tells only by a heuristic.
        let is_same = |other: &Thread| other.syscall() == Some(kind.syscall());
        if matches!(kind, SyscallKind::Read(_)) && self.siblings(tid).any(is_same) {
            return;
        }
        let mut wakes_at = self.clock;
        match kind {
            SyscallKind::Read(_) => wakes_at += READ_DELAYS_NS[self.below(READ_DELAYS_NS.len())],
            SyscallKind::LockFutex(_) => self.allow_scanning(),
            _ => {}
        }
        let thread = self.thread(tid);
        thread.work = Some(Work::Syscall { kind, wakes_at });
        if thread.syscalls.are_on {
            thread.syscalls.queued = Some(SyscallEvent::Entry(kind.syscall()));
            self.stop(tid, StopReason::Held);
        } else {
            self.advance(tid);
        }
    }

    /// Does the syscall's work and leaves it, unless it has to wait for a page.
    pub(super) fn try_syscall(&mut self, tid: Tid, kind: SyscallKind) {
        let (pid, space) = (self.thread(tid).pid, self.thread(tid).space.clone());
        let result = match kind {
            SyscallKind::Read(addr) => {
                if self.faults_at(tid, addr) {
                    return;
                }
                self.write(tid, addr, Origin::Syscall);
                8
            }
            SyscallKind::LockFutex(page) => {
                assert!(!space.is_protected(page), "a futex has failed because its page is protected");
                0
            }
            SyscallKind::Discard(page) => {
                self.zero_page(tid, page, Origin::Discard);
                if space.is_protected(page) {
                    space.pages.borrow_mut().insert(page, PageState::Writable);
                }
                0
            }
            SyscallKind::MapOver(page) => {
                self.zero_page(tid, page, Origin::Mapping);
                space.pages.borrow_mut().remove(&page);
                self.record(TargetEvent::Mapped { pid, mapping: anonymous(page, PAGE) });
                page as i64
            }
            SyscallKind::Exec => return self.exec(tid),
        };
        let thread = self.thread(tid);
        thread.work = None;
        if thread.syscalls.are_on {
            thread.syscalls.queued = Some(SyscallEvent::Exit { syscall: Some(kind.syscall()), result });
        }
        if thread.syscalls.are_on || thread.is_interrupted {
            self.stop(tid, StopReason::Held);
        }
    }
}
