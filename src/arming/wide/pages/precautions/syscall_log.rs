//! Follows the syscalls of one address space's threads, while it has protected pages.
//!
//! Every thread stops at the entry and the exit of every syscall. That is the only way to act before a
//! syscall that cannot wait for a protected page, and it also keeps a thread that is inside one from reaching
//! the program's code unseen. [`SyscallLog`] keeps the footprint of each thread's syscall, and what only
//! syscalls tell: the end of the heap, and each thread's `clear_child_tid` word. What to do about a syscall
//! is decided in `rules`.

use crate::arming::wide::pages::geometry::pages_of;
use crate::model::{Addr, AddrRange, SpaceId, Tid};
use crate::target::{Footprint, Remap, SyscallEffect, SyscallEvent, SyscallReason, Tasks};
use rustc_hash::FxHashMap;
use std::rc::Rc;

#[derive(Default)]
pub struct SyscallLog {
    /// Each thread's latest syscall. The tracer knows whether the thread is still inside it.
    latest: FxHashMap<Tid, Rc<Footprint>>,
    /// The word that the kernel clears when a thread ends, or null, where tripline has seen it being set.
    tid_words: FxHashMap<Tid, Addr>,
    /// The end of the heap, where it is known.
    program_break: Option<Addr>,
}

/// How a finished syscall has changed the mappings.
#[derive(Default)]
pub struct Remapped {
    /// The pages that are unmapped now, or hold something else.
    pub replaced: Vec<AddrRange>,
    /// The pages among those that are new private anonymous memory.
    pub new_memory: Option<AddrRange>,
}

fn pages(addr: u64, len: u64) -> AddrRange {
    pages_of(AddrRange { addr: crate::arch::untagged(Addr::new(addr)), len })
}

/// The whole pages from the first page boundary at or after `from`, to the first at or after `to`.
fn pages_between(from: Addr, to: Addr) -> AddrRange {
    let boundary = |addr| pages_of(AddrRange::between(Addr::NULL, addr)).end();
    AddrRange::between(boundary(from), boundary(to))
}

impl SyscallLog {
    /// Has the threads of `space` stop at their syscalls from now on. A running thread is interrupted for
    /// that.
    pub fn follow(&mut self, space: SpaceId, tasks: &mut Tasks) {
        for tid in tasks.threads_of(space) {
            let ((memory, threads), reason) =
                (tasks.memory_and_threads(space), SyscallReason::ProtectedPages(tid));
            if threads.wants_syscall_stops(reason) {
                continue;
            }
            threads.set_syscall_stops(reason, true);
            if threads.hold(tid) {
                self.thread_stopped(space, tid, tasks);
            } else if let Some(syscall) = threads.interrupt_in_syscall(tid) {
                self.latest.insert(tid, threads.footprint(tid, syscall, memory).into());
            }
        }
    }

    /// Says that a thread will run without stopping at its syscalls, so that what they tell is unknown from
    /// then on.
    pub fn lose_track(&mut self, tid: Tid) {
        self.forget(tid);
        self.program_break = None;
    }

    pub fn forget(&mut self, tid: Tid) {
        self.latest.remove(&tid);
        self.tid_words.remove(&tid);
    }

    /// The syscall that a thread has entered, and has not been seen to leave.
    pub fn in_flight(&self, tid: Tid, tasks: &Tasks) -> Option<&Rc<Footprint>> {
        tasks.threads_ref().syscall_in_flight(tid)?;
        self.latest.get(&tid)
    }

    /// The syscall at whose entry a thread is held.
    pub fn at_entry(&self, tid: Tid, tasks: &Tasks) -> Option<Rc<Footprint>> {
        tasks.threads_ref().syscall_event(tid)?.entry()?;
        self.in_flight(tid, tasks).cloned()
    }

    /// Takes in a thread's stop. If that is the exit of a syscall, returns the syscall and its result.
    pub fn thread_stopped(
        &mut self,
        space: SpaceId,
        tid: Tid,
        tasks: &Tasks,
    ) -> Option<(Rc<Footprint>, i64)> {
        let threads = tasks.threads_ref();
        match threads.syscall_event(tid) {
            Some(SyscallEvent::Exit { result, .. }) => return Some((self.latest.get(&tid)?.clone(), result)),
            Some(SyscallEvent::Entry(syscall)) => {
                // `restart_syscall` continues the interrupted syscall, whose footprint is more exact.
                let is_continued = |latest: &Rc<Footprint>| latest.syscall.arguments == syscall.arguments;
                if syscall.number == libc::SYS_restart_syscall
                    && self.latest.get(&tid).is_some_and(is_continued)
                {
                    return None;
                }
                let footprint = threads.footprint(tid, syscall, tasks.space(space).memory());
                if syscall.is(libc::SYS_set_tid_address) {
                    self.tid_words.insert(tid, Addr::new(syscall.arguments[0]));
                }
                if matches!(footprint.effect, SyscallEffect::Remaps(Remap::SetBreak(_)))
                    && self.program_break.is_none()
                {
                    let mappings = tasks.inferior_ref().mappings(tid).unwrap_or_default();
                    let heap = mappings.iter().rfind(|mapping| mapping.is_named("[heap]"));
                    self.program_break = heap.map(|heap| heap.range.end());
                }
                self.latest.insert(tid, footprint.into());
            }
            None => {
                // Inside a `clone` or a `vfork`, the stop that names the child comes before the child runs.
                let clone =
                    self.in_flight(tid, tasks).filter(|syscall| syscall.effect == SyscallEffect::Clones)?;
                self.tid_words.insert(threads.child_in_same_space(tid)?, clone.child_tid_word);
            }
        }
        None
    }

    /// Says that a syscall's end has been dealt with before its exit stop was reported.
    pub fn finished_early(&mut self, tid: Tid) {
        self.latest.remove(&tid);
    }

    /// The word that the kernel clears when the thread ends, or null. `None` if that is not known.
    pub fn tid_word(&self, tid: Tid) -> Option<Addr> {
        self.tid_words.get(&tid).copied()
    }

    /// The pages that are mapped now, and that a syscall may unmap or replace.
    pub fn may_replace(&self, remap: Remap) -> Vec<AddrRange> {
        match remap {
            Remap::Map { fixed_at, len, .. } => fixed_at.map(|addr| pages(addr, len)).into_iter().collect(),
            Remap::Unmap { addr, len } => vec![pages(addr, len)],
            Remap::Move { addr, len, new_len, fixed_at } => {
                [pages(addr, len)].into_iter().chain(fixed_at.map(|to| pages(to, new_len))).collect()
            }
            // `brk(0)` only asks where the heap ends.
            Remap::SetBreak(0) => Vec::new(),
            Remap::SetBreak(end) => {
                self.program_break.map(|old| pages_between(Addr::new(end), old)).into_iter().collect()
            }
        }
    }

    /// What a finished syscall has done to the mappings, going by its result.
    pub fn finish_remap(&mut self, remap: Remap, result: i64) -> Remapped {
        let Ok(result) = u64::try_from(result) else { return Remapped::default() };
        let (replaced, new_memory) = match remap {
            Remap::Map { len, is_private_anonymous, .. } => {
                let mapped = pages(result, len);
                (vec![mapped], if is_private_anonymous { Some(mapped) } else { None })
            }
            Remap::Unmap { addr, len } => (vec![pages(addr, len)], None),
            // The mapping was resized in place. What it has grown by is part of it, and so is registered
            // already.
            Remap::Move { addr, len, new_len, .. } if result == addr => {
                let (shorter, longer) = (pages(addr, len.min(new_len)), pages(addr, len.max(new_len)));
                (vec![AddrRange::between(shorter.end(), longer.end())], None)
            }
            Remap::Move { addr, len, new_len, .. } => (vec![pages(addr, len), pages(result, new_len)], None),
            Remap::SetBreak(_) => {
                let new = Addr::new(result);
                let old = self.program_break.replace(new).unwrap_or(new);
                (vec![pages_between(old.min(new), old.max(new))], Some(pages_between(old, new)))
            }
        };
        let has_pages = |range: &AddrRange| range.len > 0;
        Remapped {
            replaced: replaced.into_iter().filter(has_pages).collect(),
            new_memory: new_memory.filter(has_pages),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_past_the_heaps_end_are_replaced() {
        let page = crate::sys::page_size() as u64;
        let mut syscalls =
            SyscallLog { program_break: Some(Addr::new(5 * page + 8)), ..SyscallLog::default() };
        let mut set_break = |end: u64| syscalls.finish_remap(Remap::SetBreak(end), end as i64);
        assert!(set_break(5 * page + 16).replaced.is_empty());
        let shrunk = set_break(3 * page + 8);
        assert_eq!((shrunk.replaced, shrunk.new_memory), (vec![pages(4 * page, 2 * page)], None));
        assert_eq!(set_break(5 * page).new_memory, Some(pages(4 * page, page)));
    }
}
