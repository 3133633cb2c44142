//! Finds the words that the kernel writes in a process's memory without being passed them in a syscall.
//!
//! One kind is in a thread's *record*, which is the C library's thread control block with the thread's ID and
//! its `struct rseq`. The kernel writes there whenever the thread has been preempted, so those pages can
//! never be protected. The other kind is the robust mutexes that a thread holds when it ends.

use crate::arch;
use crate::arming::wide::pages::geometry::{page_of, pages_of};
use crate::arming::wide::pages::interface::WriteProtection;
use crate::model::{Addr, AddrRange, Error, Tid};
use crate::target::{Memory, ThreadControl};
use rustc_hash::FxHashMap;

pub fn thread_record_refusal() -> Error {
    Error::new("it lies by a thread's own record, which the kernel writes whenever the thread runs or ends")
        .with_hint("watch a part that fits the registers")
}

/// For each thread, the pages of its control block and the page of its `struct rseq`, once they are known.
#[derive(Default)]
pub struct ThreadRecords(FxHashMap<Tid, [Option<AddrRange>; 2]>);

impl ThreadRecords {
    /// Looks at a stopped thread, and returns those of its pages that were not known yet.
    pub fn learn(
        &mut self,
        tid: Tid,
        threads: &dyn ThreadControl,
        system: &dyn WriteProtection,
    ) -> Vec<AddrRange> {
        let [record, rseq] = self.0.entry(tid).or_default();
        let (below, above) = arch::THREAD_RECORD;
        let around =
            |pointer| AddrRange { addr: Addr::new(pointer).saturating_sub(below), len: below + above };
        let mut learned = Vec::new();
        if record.is_none() {
            *record = threads.thread_pointer(tid).map(around).map(pages_of);
            learned.extend(*record);
        }
        if rseq.is_none() {
            *rseq = system.rseq_area(tid).map(page_of);
            learned.extend(*rseq);
        }
        learned
    }

    pub fn overlaps(&self, pages: AddrRange) -> bool {
        self.0.values().flatten().flatten().any(|record| record.overlaps(pages))
    }

    pub fn forget(&mut self, tid: Tid) {
        self.0.remove(&tid);
    }
}

/// The pages of the robust mutexes on a thread's list, whose `struct robust_list_head` is at `head`. The
/// kernel marks each as abandoned when the thread exits or calls exec, and walks the list in the same way.
pub fn robust_mutex_pages(head: Addr, memory: &Memory) -> Vec<AddrRange> {
    const KERNEL_LIMIT: usize = 2048;
    // The lowest bit of a link says whether the mutex inherits priority.
    let link = |addr: Addr| memory.word(addr).map(|word| Addr::new(word & !1)).filter(|next| !next.is_null());
    let held = std::iter::successors(link(head), |&entry| link(entry)).take_while(|&entry| entry != head);
    // After its link, the head has the offset from an entry to its futex word, and then the entry that is
    // being locked or unlocked.
    let to_word = memory.word(head.wrapping_add(8)).unwrap_or(0);
    let entries = held.take(KERNEL_LIMIT).chain(link(head.wrapping_add(16)));
    entries.map(|entry| page_of(entry.wrapping_add(to_word))).collect()
}
