//! Decides what must be done so that a system call, or a thread's exit, behaves as it does unwatched.
//!
//! The rule is an allow-list. A call runs as it is only if the table in `sys::syscalls` knows that it waits
//! for a protected page like any store, or that it stays away from the protected pages. Carrying a precaution
//! out is left to `exclusive`.

use super::protection::{ALL_PAGES, Protection, own_userfault_refusal, page_of, pages_of};
use super::syscalls::Syscalls;
use super::thread_words::robust_mutex_pages;
use crate::arch;
use crate::model::{Addr, AddrRange, Error, SpaceId, Tid};
use crate::sys::syscalls::{Effect, Remap};
use crate::target::{Syscall, Tasks};

pub enum Precaution {
    /// These pages cannot be protected while the program uses them in this way.
    GiveUp(AddrRange, Error),
    /// The program wants these mappings for a userfaultfd of its own.
    HandBack(AddrRange),
    /// The call must run while the other threads are kept out of the program's code.
    RunAlone(Alone),
}

#[derive(Clone)]
pub enum Alone {
    /// With `pages` unprotected. Comparing them afterwards shows what was written, and with `is_writer`
    /// that counts as the thread's own write.
    Unprotected { pages: Vec<AddrRange>, is_writer: bool },
    /// The call replaces `pages`, which must be protected again before another thread can write them.
    Remapping { pages: Vec<AddrRange>, remap: Remap },
}

impl Alone {
    pub fn pages(&self) -> &[AddrRange] {
        let (Self::Unprotected { pages, .. } | Self::Remapping { pages, .. }) = self;
        pages
    }
}

/// What the decisions rest on.
pub struct Situation<'a> {
    pub space: SpaceId,
    pub syscalls: &'a Syscalls,
    pub tasks: &'a Tasks,
}

fn futex_refusal() -> Error {
    Error::new("its page has a futex that the kernel itself writes, as a priority-inheriting mutex does")
        .with_hint("watch a part on other pages, or give the lock a page of its own")
}

/// The reason for scanning a place because a call that must run alone goes on for long.
pub fn long_call_refusal(tid: Tid, call: &Syscall) -> Error {
    Error::new(format!("thread {tid} waits in {call}, which is not known to work while pages are protected"))
        .with_hint("watch a part that fits the registers")
}

impl Precaution {
    /// Why `pages` cannot be protected while a call with this precaution is under way, if it concerns them.
    pub fn refusal_for(&self, pages: AddrRange, tid: Tid, call: &Syscall) -> Option<Error> {
        match self {
            Self::GiveUp(range, why) => range.overlaps(pages).then(|| why.clone()),
            Self::HandBack(range) => range.overlaps(pages).then(own_userfault_refusal),
            Self::RunAlone(alone) => {
                alone.pages().iter().any(|it| it.overlaps(pages)).then(|| long_call_refusal(tid, call))
            }
        }
    }

    /// Whether it concerns any page that is protected, or any mapping that is registered.
    pub fn applies(&self, protection: &Protection) -> bool {
        match self {
            Self::GiveUp(pages, _) => protection.protects_any(*pages),
            Self::HandBack(range) => !protection.registered(*range).is_empty(),
            Self::RunAlone(alone) => alone.pages().iter().any(|&pages| protection.protects_any(pages)),
        }
    }
}

fn unprotected(pages: Vec<AddrRange>, is_writer: bool) -> Precaution {
    Precaution::RunAlone(Alone::Unprotected { pages, is_writer })
}

impl Situation<'_> {
    /// What `call` needs of the pages that it concerns, whether or not they are protected now.
    pub fn for_syscall(&self, tid: Tid, call: &Syscall) -> Option<Precaution> {
        let pointer = |word| arch::untagged(Addr::new(word));
        Some(match call.effect {
            Effect::Writes(_) | Effect::WritesAnywhere | Effect::WritesProcess { .. } | Effect::Clones => {
                return None;
            }
            Effect::WritesFutex(word) => Precaution::GiveUp(page_of(pointer(word)), futex_refusal()),
            // A write to `/proc/PID/mem` fails with EIO where it would have to wait.
            Effect::WritesFile { .. } => {
                let (pid, bytes) = call.memory_file?;
                if self.tasks.find_space_of(pid) != Some(self.space) {
                    return None;
                }
                unprotected(vec![pages_of(bytes)], true)
            }
            Effect::ChangesPages { addr, len } => {
                unprotected(vec![pages_of(AddrRange { addr: pointer(addr), len })], false)
            }
            Effect::Remaps(remap) => {
                Precaution::RunAlone(Alone::Remapping { pages: self.syscalls.may_replace(remap), remap })
            }
            Effect::Execs => self.for_leaving(tid, false),
            Effect::RegistersUserfault(argument) => {
                let (memory, argument) = (self.tasks.space(self.space).memory(), pointer(argument));
                let (addr, len) = (memory.pointer(argument)?, memory.word(argument.wrapping_add(8))?);
                Precaution::HandBack(AddrRange { addr, len })
            }
            Effect::Unknown => unprotected(vec![ALL_PAGES], true),
        })
    }

    /// For a thread that is about to leave the address space, by exec or by its exit. The kernel then writes
    /// its robust mutexes and its thread-id word, and cannot wait for a page. With `spares_siblings`, the other
    /// threads of its process live on.
    pub fn for_leaving(&self, tid: Tid, spares_siblings: bool) -> Precaution {
        let mut pages = robust_mutex_pages(tid, self.tasks.space(self.space).memory());
        let pid_of = |tid| self.tasks.thread_info(tid).map(|thread| thread.pid);
        let survives = |other: Tid| other != tid && (spares_siblings || pid_of(other) != pid_of(tid));
        // The kernel clears the word only for the sake of a thread that stays.
        if self.tasks.threads_of(self.space).into_iter().any(survives) {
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
