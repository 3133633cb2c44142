//! The *baseline*: what each protected page should hold, going by the writes that tripline has let through.
//!
//! Protection can fail silently: the kernel drops it when it reclaims a page, and a device, an io_uring or
//! another process writes past it. Comparing memory with the baseline finds every such write that left a
//! difference, whatever made it. A few pages are kept whole, so that a change has its old value. Of the rest
//! only a hash is kept. When to compare, and what a difference means, is left to the callers.

use crate::arming::wide::pages::geometry::{each_page, page_of};
use crate::model::{Addr, AddrRange, Patch};
use crate::sys::page_size;
use crate::target::{FileId, Mapping, Memory};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use twox_hash::XxHash64;

/// The limit on whole copies of pages, over all processes.
const MAX_COPIED_BYTES: usize = 4 << 20;
/// One comparison keeps the old and new bytes of at most this many pages.
const MAX_PATCHES: usize = 1024;
const PAGES_PER_READ: u64 = 64;

/// What is kept of one page.
enum PageRecord {
    /// The page could not be read, as a guard page cannot.
    Unread,
    Zeros,
    /// The whole page. The token is a clone of [`BaselinePool::copies`], and counts the copy towards the
    /// limit.
    Copy {
        bytes: Box<[u8]>,
        _token: Rc<()>,
    },
    Hash(u64),
}

/// What the baselines of all address spaces have in common.
#[derive(Default)]
pub struct BaselinePool {
    /// Each whole copy of a page holds a clone of this, so its reference count is the number of copies.
    copies: Rc<()>,
    /// The records of shared memory, by file and offset. Every process that maps a page has the same record.
    shared: RefCell<FxHashMap<(FileId, u64), SharedRecord>>,
}

type SharedRecord = Weak<RefCell<PageRecord>>;

impl BaselinePool {
    fn record_of(&self, bytes: &[u8]) -> PageRecord {
        if is_zeros(bytes) {
            PageRecord::Zeros
        } else if Rc::strong_count(&self.copies) * bytes.len() <= MAX_COPIED_BYTES {
            PageRecord::Copy { bytes: bytes.into(), _token: self.copies.clone() }
        } else {
            PageRecord::Hash(XxHash64::oneshot(0, bytes))
        }
    }
}

fn is_zeros(bytes: &[u8]) -> bool {
    bytes.first() == Some(&0) && bytes[1..] == bytes[..bytes.len() - 1]
}

/// The pages in which memory differed from the baseline, in address order.
#[derive(Default)]
pub struct Differences {
    /// The changed pages with their old and new bytes.
    pub patches: Vec<Patch>,
    /// Pages that have changed, and whose old bytes are not known.
    pub altered: Vec<AddrRange>,
}

impl Differences {
    fn add(&mut self, page: AddrRange, old: Option<Vec<u8>>, new: &[u8]) {
        match (old, self.altered.last_mut()) {
            (Some(old), _) if self.patches.len() < MAX_PATCHES => {
                self.patches.push(Patch { addr: page.addr, old, new: new.into() });
            }
            (_, Some(last)) if last.end() == page.addr => *last = last.hull(page),
            _ => self.altered.push(page),
        }
    }
}

/// Calls `visit` with each of `pages`, and with its bytes if it can be read.
fn read_pages(memory: &Memory, pages: AddrRange, mut visit: impl FnMut(Addr, Option<&[u8]>)) {
    let step = PAGES_PER_READ * page_size() as u64;
    let mut buffer = vec![0; step.min(pages.len) as usize];
    for offset in (0..pages.len).step_by(step as usize) {
        let chunk = AddrRange { addr: pages.addr + offset, len: step.min(pages.len - offset) };
        let buffer = &mut buffer[..chunk.len as usize];
        let is_whole = memory.read(chunk.addr, buffer);
        for (page, bytes) in each_page(chunk).zip(buffer.chunks_mut(page_size())) {
            let is_read = is_whole || memory.read(page, bytes);
            visit(page, if is_read { Some(bytes) } else { None });
        }
    }
}

/// The baseline of one address space. It has a record for each page that is mapped and protected.
pub struct Baseline {
    pool: Rc<BaselinePool>,
    records: BTreeMap<Addr, Rc<RefCell<PageRecord>>>,
}

impl Baseline {
    pub fn new(pool: Rc<BaselinePool>) -> Self {
        Self { pool, records: BTreeMap::new() }
    }

    /// Records those of `pages` that have no record yet. They must lie in `mapping`, and be protected
    /// already.
    pub fn record(&mut self, pages: AddrRange, mapping: &Mapping, memory: &Memory) {
        // A place shares its first and last page with other data, so a hash would not tell whose bytes have
        // changed. Those pages are recorded first, to get whole copies while there is room.
        let ends = [page_of(pages.addr), page_of(pages.end() - 1)];
        for part in ends.into_iter().chain([pages]) {
            if each_page(part).all(|page| self.records.contains_key(&page)) {
                continue;
            }
            read_pages(memory, part, |page, bytes| {
                let Self { pool, records } = self;
                let fresh =
                    || Rc::new(RefCell::new(bytes.map_or(PageRecord::Unread, |bytes| pool.record_of(bytes))));
                records.entry(page).or_insert_with(|| {
                    if !mapping.shared {
                        return fresh();
                    }
                    let key = (mapping.file, mapping.offset + (page - mapping.range.addr));
                    let mut shared = pool.shared.borrow_mut();
                    let record = shared.get(&key).and_then(Weak::upgrade).unwrap_or_else(fresh);
                    shared.insert(key, Rc::downgrade(&record));
                    record
                });
            });
        }
    }

    pub fn forget(&mut self, pages: AddrRange) {
        self.records.extract_if(pages.addr..pages.end(), |_, _| true).for_each(drop);
    }

    /// The runs of recorded pages within `pages`, in order.
    pub fn runs(&self, pages: AddrRange) -> impl Iterator<Item = AddrRange> {
        let mut recorded = self.records.range(pages.addr..pages.end()).map(|(&page, _)| page).peekable();
        std::iter::from_fn(move || {
            let mut run = page_of(recorded.next()?);
            while let Some(next) = recorded.next_if(|&next| next == run.end()) {
                run = run.hull(page_of(next));
            }
            Some(run)
        })
    }

    /// A range from `start` on that holds the next `count` recorded pages, or as many as there are.
    pub fn next_pages(&self, start: Addr, count: usize) -> Option<AddrRange> {
        let (&last, _) = self.records.range(start..).take(count).last()?;
        Some(AddrRange::between(start, page_of(last).end()))
    }

    /// Makes `bytes` the baseline of `page`, and adds to `differences` if that is a change.
    pub fn observe(&mut self, page: Addr, bytes: &[u8], differences: &mut Differences) {
        let Some(mut record) = self.records.get(&page).map(|record| record.borrow_mut()) else { return };
        let page = page_of(page);
        match &mut *record {
            PageRecord::Copy { bytes: copy, .. } => {
                if **copy != *bytes {
                    differences.add(page, Some(copy.to_vec()), bytes);
                    copy.copy_from_slice(bytes);
                }
                return;
            }
            PageRecord::Zeros if is_zeros(bytes) => return,
            PageRecord::Hash(hash) if *hash == XxHash64::oneshot(0, bytes) => return,
            PageRecord::Zeros => differences.add(page, Some(vec![0; bytes.len()]), bytes),
            PageRecord::Hash(_) => differences.add(page, None, bytes),
            PageRecord::Unread => {}
        }
        *record = self.pool.record_of(bytes);
    }

    /// Makes `bytes` the baseline of `page`, after a write that is accounted for.
    pub fn replace(&mut self, page: Addr, bytes: &[u8]) {
        let Some(mut record) = self.records.get(&page).map(|record| record.borrow_mut()) else { return };
        match &mut *record {
            PageRecord::Copy { bytes: copy, .. } => copy.copy_from_slice(bytes),
            other => *other = self.pool.record_of(bytes),
        }
    }

    /// Compares the recorded ones among `pages` with memory, and makes what it finds their baseline.
    pub fn compare(&mut self, pages: AddrRange, memory: &Memory, differences: &mut Differences) {
        for run in self.runs(pages).collect::<Vec<_>>() {
            read_pages(memory, run, |page, bytes| {
                if let Some(bytes) = bytes {
                    self.observe(page, bytes, differences);
                }
            });
        }
    }
}

impl Drop for Baseline {
    fn drop(&mut self) {
        self.records.clear();
        self.pool.shared.borrow_mut().retain(|_, record| record.strong_count() > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    fn pages(first: usize, count: usize) -> AddrRange {
        AddrRange { addr: Addr::new((first * page_size()) as u64), len: (count * page_size()) as u64 }
    }

    /// Memory that is all ones, but for a 2 at the address in the cell.
    fn memory() -> (Memory, Rc<Cell<u64>>) {
        let changed = Rc::new(Cell::new(u64::MAX));
        let seen = changed.clone();
        let memory = Memory::new(move |addr, bytes| {
            bytes.fill(1);
            if let Some(byte) = seen.get().checked_sub(addr.get()).and_then(|at| bytes.get_mut(at as usize)) {
                *byte = 2;
            }
            true
        });
        (memory, changed)
    }

    #[test]
    fn a_change_is_found_once_with_its_old_bytes_or_past_the_limit_without() {
        let ((memory, changed), mut baseline) = (memory(), Baseline::new(Rc::default()));
        let count = MAX_COPIED_BYTES / page_size() + 10;
        baseline.record(pages(0, count), &Mapping::default(), &memory);
        let mut compare = |page: usize| {
            changed.set(pages(page, 1).addr.get() + 5);
            let mut found = Differences::default();
            baseline.compare(pages(page, 1), &memory, &mut found);
            (
                found.patches.iter().flat_map(Patch::changed_runs).map(|run| run.len).sum::<u64>(),
                found.altered,
            )
        };
        assert_eq!([compare(count - 1), compare(count - 1)], [(1, vec![]), (0, vec![])]);
        assert_eq!([compare(count - 2), compare(count - 2)], [(0, vec![pages(count - 2, 1)]), (0, vec![])]);
    }

    #[test]
    fn a_write_that_one_process_accounts_for_is_no_change_in_another() {
        let ((memory, changed), pool) = (memory(), Rc::<BaselinePool>::default());
        let [mut first, mut second] = [1, 7].map(|page| {
            let mut baseline = Baseline::new(pool.clone());
            let mapping = Mapping { range: pages(page, 1), shared: true, ..Mapping::default() };
            baseline.record(mapping.range, &mapping, &memory);
            baseline
        });
        changed.set(pages(7, 1).addr.get());
        first.replace(pages(1, 1).addr, &memory.vector(pages(7, 1)).unwrap());
        let mut found = Differences::default();
        second.compare(pages(7, 1), &memory, &mut found);
        assert!(found.patches.is_empty() && found.altered.is_empty());
    }
}
