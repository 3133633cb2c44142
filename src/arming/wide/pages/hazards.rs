//! Where the kernel writes a process's memory and cannot wait for a protected page, or would never get
//! past one.

use super::protection::{each_page, page_of, pages_of};
use crate::arch;
use crate::model::{Addr, AddrRange, Error, Instance, Tid};
use crate::symbols::Relocation;
use crate::sys::{ptrace, robust_list};
use crate::target::{AddressSpace, Memory, ThreadControl};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The futex words that a system call changes without waiting for their page. It would fail with EFAULT.
pub fn futex_words((number, arguments): (i64, [u64; 6])) -> Vec<Addr> {
    const LOCK_PI2: i32 = 13;
    let words: &[usize] = match arguments[1] as i32 & libc::FUTEX_CMD_MASK {
        _ if number != libc::SYS_futex => &[],
        libc::FUTEX_LOCK_PI | LOCK_PI2 | libc::FUTEX_TRYLOCK_PI | libc::FUTEX_UNLOCK_PI => &[0],
        libc::FUTEX_WAKE_OP | libc::FUTEX_WAIT_REQUEUE_PI | libc::FUTEX_CMP_REQUEUE_PI => &[4],
        _ => &[],
    };
    words.iter().map(|&index| arch::untagged(Addr::new(arguments[index]))).collect()
}

pub fn futex_refusal() -> Error {
    Error::new("its page has a futex that the kernel itself writes, as a priority-inheriting mutex does")
        .with_hint("watch a part on other pages, or give the lock a page of its own")
}

pub fn thread_record_refusal() -> Error {
    Error::new("it lies by a thread's own record, which the kernel writes whenever the thread runs or ends")
        .with_hint("watch a part that fits the registers")
}

/// Where each thread's record is, which holds its id and its restartable sequence.
#[derive(Default)]
pub struct ThreadRecords(FxHashMap<Tid, [Option<AddrRange>; 2]>);

impl ThreadRecords {
    /// Looks at a stopped thread, and gives the pages that were not known yet.
    pub fn learn(&mut self, tid: Tid, threads: &dyn ThreadControl) -> Vec<AddrRange> {
        let [record, rseq] = self.0.entry(tid).or_default();
        let (below, above) = arch::THREAD_RECORD;
        let around =
            |pointer| AddrRange { addr: Addr::new(pointer).saturating_sub(below), len: below + above };
        let mut news = Vec::new();
        if record.is_none() {
            *record = threads.thread_pointer(tid).map(around).map(pages_of);
            news.extend(*record);
        }
        if rseq.is_none() {
            *rseq = ptrace::rseq_area(tid.0).map(|area| page_of(Addr::new(area)));
            news.extend(*rseq);
        }
        news
    }

    pub fn overlaps(&self, pages: AddrRange) -> bool {
        self.0.values().flatten().flatten().any(|record| record.overlaps(pages))
    }

    pub fn forget(&mut self, tid: Tid) {
        self.0.remove(&tid);
    }
}

/// The pages of the robust mutexes that an exiting thread holds. The kernel marks each as abandoned.
pub fn robust_mutex_pages(tid: Tid, memory: &Memory) -> Vec<Addr> {
    const KERNEL_LIMIT: usize = 2048;
    let Some(head) = robust_list(tid.0).map(Addr::new) else { return Vec::new() };
    // The lowest bit of a link says whether the mutex inherits priority.
    let link = |addr: Addr| memory.word(addr).map(|word| Addr::new(word & !1)).filter(|it| !it.is_null());
    let held = std::iter::successors(link(head), |&entry| link(entry)).take_while(|&entry| entry != head);
    let to_word = memory.word(head.wrapping_add(8)).unwrap_or(0);
    let entries = held.take(KERNEL_LIMIT).chain(link(head.wrapping_add(16)));
    entries.map(|entry| page_of(entry.wrapping_add(to_word)).addr).collect()
}

/// The pages on which the word may lie that an exiting thread's id is cleared from. glibc has it in the
/// thread's record, but musl and a plain `clone` in some variable, and the kernel does not tell.
pub fn likely_exit_pages<'a>(instances: impl Iterator<Item = &'a Rc<Instance>>) -> Vec<Addr> {
    const AT_EACH_END: usize = 8;
    const MOST: usize = 256;
    let ends = |pages: AddrRange| {
        let tail = AddrRange::between(
            pages.end().saturating_sub(AT_EACH_END as u64 * page_of(pages.addr).len),
            pages.end(),
        );
        each_page(pages).take(AT_EACH_END).chain(tail.intersection(pages).into_iter().flat_map(each_page))
    };
    instances.filter_map(|instance| instance.range).map(pages_of).flat_map(ends).take(MOST).collect()
}

/// The C library's `syscall`, by which a program makes futex calls of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SyscallFunction {
    /// The program does not use it, or has only ever made harmless calls.
    Unused,
    /// Its library is not loaded yet.
    Awaited,
    At(Addr),
}

impl SyscallFunction {
    pub fn find(space: &AddressSpace) -> Self {
        const NAME: &str = "syscall";
        let Some(program) = space.mappings().holding(space.loader().entry) else { return Self::Unused };
        let imports = |(_, it): &(u64, Relocation)| matches!(it, Relocation::Address(name) if name == NAME);
        if let Some(addr) = program.own_symbol(NAME) {
            Self::At(addr)
        } else if program.image.relocations().iter().any(imports) {
            space.mappings().all().iter().find_map(|it| it.own_symbol(NAME)).map_or(Self::Awaited, Self::At)
        } else {
            Self::Unused
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_futex_calls_that_write_have_words() {
        let words = |number, operation: i32| futex_words((number, [0x10, operation as u64, 0, 0, 0x20, 0]));
        assert_eq!(words(libc::SYS_futex, libc::FUTEX_LOCK_PI | libc::FUTEX_PRIVATE_FLAG), [Addr::new(0x10)]);
        assert_eq!(words(libc::SYS_futex, libc::FUTEX_WAKE_OP), [Addr::new(0x20)]);
        assert!(words(libc::SYS_futex, libc::FUTEX_WAIT).is_empty() && words(libc::SYS_read, 6).is_empty());
    }
}
