//! Decides what must be done so that a syscall, or a thread's exit, behaves as it does unwatched.
//!
//! The rule is an allow-list. A syscall runs as it is only if the table in `target::syscalls` knows that it
//! waits for a protected page like any store, or that it stays away from the protected pages. What the table
//! does not name runs with the protection lifted. Carrying a precaution out is left to `exclusive`.

use super::syscall_log::SyscallLog;
use super::thread_words::robust_mutex_pages;
use crate::arch;
use crate::arming::wide::pages::geometry::{ALL_PAGES, page_of, pages_of};
use crate::arming::wide::pages::protection::{Protection, own_userfault_refusal};
use crate::model::{Addr, AddrRange, Error, Tid};
use crate::target::{Footprint, Remap, SyscallEffect, Tasks};

pub enum Precaution {
    /// These pages cannot be protected while the program uses them in this way, so their instances must be
    /// scanned.
    GiveUp(AddrRange, Error),
    /// The syscall would fail while the mappings in these ranges are registered, so they must be unregistered, and
    /// their instances scanned.
    HandBack(Vec<AddrRange>, Error),
    /// The syscall must run while the other threads are kept out of the program's code.
    RunAlone(Alone),
}

/// How a syscall runs while the other threads are kept out of the program's code.
#[derive(Clone)]
pub enum Alone {
    /// The syscall runs with `pages` unprotected. Comparing them afterwards shows what was written. With
    /// `is_writer`, the changes count as the thread's own write.
    Unprotected { pages: Vec<AddrRange>, is_writer: bool },
    /// The syscall replaces `pages`, which must be protected again before another thread can write them.
    Remapping { pages: Vec<AddrRange>, remap: Remap },
}

impl Alone {
    pub fn pages(&self) -> &[AddrRange] {
        let (Self::Unprotected { pages, .. } | Self::Remapping { pages, .. }) = self;
        pages
    }
}

/// The state of one address space on which the decisions rest.
pub struct Situation<'a> {
    pub protection: &'a Protection,
    pub syscalls: &'a SyscallLog,
    pub tasks: &'a Tasks,
}

fn futex_refusal() -> Error {
    Error::new("its page has a futex that the kernel itself writes, as a priority-inheriting mutex does")
        .with_hint("watch a part on other pages, or give the lock a page of its own")
}

/// The reason for scanning an instance because a syscall that must run alone does not end soon.
pub fn long_syscall_refusal(tid: Tid, footprint: &Footprint) -> Error {
    let syscall = footprint.syscall;
    Error::new(format!(
        "thread {tid} waits in {syscall}, which is not known to work while pages are protected"
    ))
    .with_hint("watch a part that fits the registers")
}

impl Precaution {
    /// Why `pages` cannot begin to be protected while a syscall that needs this precaution is under way.
    /// Returns `None` if the precaution does not concern them.
    pub fn refusal_for(&self, pages: AddrRange, tid: Tid, footprint: &Footprint) -> Option<Error> {
        match self {
            Self::GiveUp(range, why) if range.overlaps(pages) => Some(why.clone()),
            Self::HandBack(ranges, why) if ranges.iter().any(|range| range.overlaps(pages)) => {
                Some(why.clone())
            }
            Self::RunAlone(alone) if alone.pages().iter().any(|range| range.overlaps(pages)) => {
                Some(long_syscall_refusal(tid, footprint))
            }
            _ => None,
        }
    }

    /// Whether the precaution concerns any page that is protected, or any mapping that is registered.
    pub fn applies(&self, protection: &Protection) -> bool {
        match self {
            Self::GiveUp(pages, _) => protection.protects_any(*pages),
            Self::HandBack(ranges, _) => ranges.iter().any(|&range| !protection.registered(range).is_empty()),
            Self::RunAlone(alone) => alone.pages().iter().any(|&pages| protection.protects_any(pages)),
        }
    }
}

fn unprotected(pages: Vec<AddrRange>, is_writer: bool) -> Precaution {
    Precaution::RunAlone(Alone::Unprotected { pages, is_writer })
}

impl Situation<'_> {
    /// The precaution that a syscall needs, whether or not the pages that it concerns are protected now.
    pub fn for_syscall(&self, tid: Tid, footprint: &Footprint) -> Option<Precaution> {
        use SyscallEffect::*;
        let pointer = |word| arch::untagged(Addr::new(word));
        Some(match footprint.effect {
            Writes(_) | WritesAnywhere | WritesProcess { .. } | Clones => return None,
            WritesFutex(word) => Precaution::GiveUp(page_of(pointer(word)), futex_refusal()),
            // A write to `/proc/PID/mem` fails with EIO where it would have to wait.
            WritesFile { .. } => {
                let (pid, bytes) = footprint.memory_file?;
                if self.tasks.find_space_of(pid) != Some(self.protection.space) {
                    return None;
                }
                unprotected(vec![pages_of(bytes)], true)
            }
            ChangesPages { addr, len } => {
                unprotected(vec![pages_of(AddrRange { addr: pointer(addr), len })], false)
            }
            Remaps(remap) if self.moves_several_mappings(remap) => {
                let why =
                    Error::new("the program moves several mappings at once, which protection would prevent");
                Precaution::HandBack(
                    self.syscalls.may_replace(remap),
                    why.with_hint("watch a part that fits the registers"),
                )
            }
            Remaps(remap) => {
                Precaution::RunAlone(Alone::Remapping { pages: self.syscalls.may_replace(remap), remap })
            }
            Execs => self.for_leaving(tid, false),
            RegistersUserfault(argument) => {
                let (memory, argument) =
                    (self.tasks.space(self.protection.space).memory(), pointer(argument));
                let (addr, len) = (memory.pointer(argument)?, memory.word(argument.wrapping_add(8))?);
                Precaution::HandBack(vec![AddrRange { addr, len }], own_userfault_refusal())
            }
            Unknown => unprotected(vec![ALL_PAGES], true),
        })
    }

    /// Whether this is an `mremap` of several mappings, some of them registered. Linux allows such a move from 6.17
    /// on, to a fixed address and with the same size, but fails it with EFAULT if a userfaultfd is on one of them.
    fn moves_several_mappings(&self, remap: Remap) -> bool {
        let Remap::Move { addr, len, new_len, fixed_at: Some(_) } = remap else { return false };
        let source = AddrRange { addr: Addr::new(addr), len };
        len == new_len
            && !self.protection.registered(source).is_empty()
            && self.protection.mappings_on(source, self.tasks).len() > 1
    }

    /// The precaution for a thread that is about to leave the address space, by exec or by its exit. The
    /// kernel then writes the thread's robust mutexes and its `clear_child_tid` word, and cannot wait for a
    /// page. With `spares_siblings`, the other threads of its process live on.
    pub fn for_leaving(&self, tid: Tid, spares_siblings: bool) -> Precaution {
        let (memory, head) =
            (self.tasks.space(self.protection.space).memory(), self.protection.system.robust_list(tid));
        let mut pages = head.map(|head| robust_mutex_pages(head, memory)).unwrap_or_default();
        let pid_of = |tid| self.tasks.thread_info(tid).map(|thread| thread.pid);
        let survives = |other: Tid| other != tid && (spares_siblings || pid_of(other) != pid_of(tid));
        // The kernel clears the word only for the sake of a thread that stays.
        if self.tasks.threads_of(self.protection.space).into_iter().any(survives) {
            match self.syscalls.tid_word(tid) {
                Some(word) => pages.push(page_of(word)),
                None => pages = vec![ALL_PAGES],
            }
        }
        pages.sort_unstable();
        pages.dedup();
        unprotected(pages, false)
    }
}
