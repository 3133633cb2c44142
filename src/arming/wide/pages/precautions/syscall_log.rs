//! The system calls of one address space's threads, while it has protected pages.
//!
//! Every thread stops at the entry and the exit of every call. That is the only way to act before a call that
//! cannot wait for a protected page, and it also keeps a thread that is inside a call from reaching the
//! program's code unseen. `Syscalls` records which call each thread is in. What to do about a call is decided
//! in `precaution`.

use super::protection::pages_of;
use crate::model::{Addr, AddrRange, Tid};
use crate::sys::ptrace::{self, SyscallStop};
use crate::sys::syscalls::{Effect, Remap};
use crate::target::procfs::{self, SyscallFile};
use crate::target::{Memory, Syscall, ThreadControl, Tracer};
use rustc_hash::FxHashMap;
use std::rc::Rc;

#[derive(Default)]
pub struct Syscalls {
    /// Each thread's latest call. The tracer knows whether the thread is still inside it.
    latest: FxHashMap<Tid, Rc<Syscall>>,
    /// The word that the kernel clears when a thread ends, or null, where tripline has seen it being set.
    tid_words: FxHashMap<Tid, Addr>,
    /// The end of the heap, where it is known.
    program_break: Option<Addr>,
}

/// How a finished call has changed the mappings.
#[derive(Default)]
pub struct Remapped {
    /// The pages that are unmapped now, or hold something else.
    pub replaced: Vec<AddrRange>,
    /// Those among them that are new private anonymous memory.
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

impl Syscalls {
    /// Has `threads` stop at their system calls from now on. One that is running is interrupted for that.
    pub fn follow(&mut self, threads: &[Tid], tracer: &mut Tracer, memory: &Memory) {
        for &tid in threads {
            if tracer.follows_syscalls(tid) {
                continue;
            }
            tracer.follow_syscalls(tid, true);
            if tracer.hold(tid) {
                self.thread_stopped(tid, tracer, memory);
            } else if tracer.interrupt(tid)
                && let Some(call) = SyscallFile::open(tid).ok().and_then(|file| file.read()?.call)
            {
                // It sleeps in a call that cannot be interrupted, and will stop as soon as that returns.
                self.latest.insert(tid, Syscall::enter(tid, call, true, memory).into());
                tracer.note_in_syscall(tid);
            }
        }
    }

    /// Lets a stopped thread run without stopping at its calls. What only calls tell is unknown from then on.
    pub fn unfollow(&mut self, tid: Tid, tracer: &mut Tracer) {
        tracer.follow_syscalls(tid, false);
        self.forget(tid);
        self.program_break = None;
    }

    pub fn forget(&mut self, tid: Tid) {
        self.latest.remove(&tid);
        self.tid_words.remove(&tid);
    }

    /// The call that a thread has entered and has yet to be seen leaving.
    pub fn in_flight(&self, tid: Tid, tracer: &Tracer) -> Option<&Rc<Syscall>> {
        if tracer.is_in_syscall(tid) { self.latest.get(&tid) } else { None }
    }

    /// Takes in a thread's stop. If that is the exit of a call, gives the call and its result.
    pub fn thread_stopped(
        &mut self,
        tid: Tid,
        tracer: &Tracer,
        memory: &Memory,
    ) -> Option<(Rc<Syscall>, i64)> {
        match tracer.syscall_stop(tid) {
            Some(SyscallStop::Entry { number, arguments, is_native }) => {
                let goes_on = |call: &Rc<Syscall>| call.arguments == arguments;
                if number == libc::SYS_restart_syscall && self.latest.get(&tid).is_some_and(goes_on) {
                    return None;
                }
                let call = Syscall::enter(tid, (number, arguments), is_native, memory);
                if is_native && number == libc::SYS_set_tid_address {
                    self.tid_words.insert(tid, Addr::new(arguments[0]));
                }
                if matches!(call.effect, Effect::Remaps(Remap::SetBreak(_))) && self.program_break.is_none() {
                    let mappings = procfs::mappings(tid).unwrap_or_default();
                    let heap = mappings.iter().rfind(|mapping| mapping.path.as_os_str() == "[heap]");
                    self.program_break = heap.map(|heap| heap.range.end());
                }
                self.latest.insert(tid, call.into());
                None
            }
            Some(SyscallStop::Exit { result }) => Some((self.latest.get(&tid)?.clone(), result)),
            None => {
                // Inside a `clone` or a `vfork`, the stop that names the child comes before the child runs.
                let call = self.in_flight(tid, tracer).filter(|call| call.effect == Effect::Clones)?;
                let (word, child) = (call.child_tid_word, Tid(ptrace::event_message(tid.0).ok()? as i32));
                if tracer.knows(child) && ptrace::share_memory(tid.0, child.0) != Some(false) {
                    self.tid_words.insert(child, word);
                }
                None
            }
        }
    }

    /// A call's end has been dealt with before its exit stop was handed out.
    pub fn finished_early(&mut self, tid: Tid) {
        self.latest.remove(&tid);
    }

    /// The word that the kernel clears when the thread ends, or null. `None` if that is not known.
    pub fn tid_word(&self, tid: Tid) -> Option<Addr> {
        self.tid_words.get(&tid).copied()
    }

    /// The pages that are mapped now, and that a call may unmap or replace.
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

    /// What a call has done to the mappings, by its result.
    pub fn finish_remap(&mut self, remap: Remap, result: i64) -> Remapped {
        let Ok(result) = u64::try_from(result) else { return Remapped::default() };
        let (replaced, new_memory) = match remap {
            Remap::Map { len, is_private_anonymous, .. } => {
                (vec![pages(result, len)], is_private_anonymous.then_some(pages(result, len)))
            }
            Remap::Unmap { addr, len } => (vec![pages(addr, len)], None),
            // Resized in place. What it has grown by belongs to the same mapping.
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
        let mut syscalls = Syscalls { program_break: Some(Addr::new(5 * page + 8)), ..Syscalls::default() };
        let mut set_break = |end: u64| syscalls.finish_remap(Remap::SetBreak(end), end as i64);
        assert!(set_break(5 * page + 16).replaced.is_empty());
        let shrunk = set_break(3 * page + 8);
        assert_eq!((shrunk.replaced, shrunk.new_memory), (vec![pages(4 * page, 2 * page)], None));
        assert_eq!(set_break(5 * page).new_memory, Some(pages(4 * page, page)));
    }
}
