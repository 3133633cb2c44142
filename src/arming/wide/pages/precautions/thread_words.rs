//! Words that the kernel writes in a process's memory without being passed them in a system call: a thread's
//! restartable sequence, and the robust mutexes that it holds when it ends.

use super::protection::{page_of, pages_of};
use crate::arch;
use crate::model::{Addr, AddrRange, Error, Tid};
use crate::sys::{ptrace, robust_list};
use crate::target::{Memory, ThreadControl};
use rustc_hash::FxHashMap;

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

/// The pages of the robust mutexes that a thread holds. The kernel marks each as abandoned when the thread
/// exits or calls exec, and walks the list in the same way.
pub fn robust_mutex_pages(tid: Tid, memory: &Memory) -> Vec<AddrRange> {
    const KERNEL_LIMIT: usize = 2048;
    let Some(head) = robust_list(tid.0).map(Addr::new) else { return Vec::new() };
    // The lowest bit of a link says whether the mutex inherits priority.
    let link = |addr: Addr| memory.word(addr).map(|word| Addr::new(word & !1)).filter(|it| !it.is_null());
    let held = std::iter::successors(link(head), |&entry| link(entry)).take_while(|&entry| entry != head);
    let to_word = memory.word(head.wrapping_add(8)).unwrap_or(0);
    let entries = held.take(KERNEL_LIMIT).chain(link(head.wrapping_add(16)));
    entries.map(|entry| page_of(entry.wrapping_add(to_word))).collect()
}
