//! Reads a process's `pagemap` file, which has one word of flags for each page of its address space.
//!
//! The bits are those of the kernel's Documentation/admin-guide/mm/pagemap.rst. Every range must be whole
//! pages.

use crate::model::{AddrRange, Tid};
use crate::sys::page_size;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const WRITE_PROTECTED: u64 = 1 << 57;
const FILE_OR_SHARED: u64 = 1 << 61;
const SWAPPED: u64 = 1 << 62;
const PRESENT: u64 = 1 << 63;

pub struct Pagemap(File);

impl Pagemap {
    pub fn open(tid: Tid) -> io::Result<Self> {
        File::open(format!("/proc/{tid}/pagemap")).map(Self)
    }

    /// For each of `pages`, whether it is in memory or in swap.
    pub fn touched(&self, pages: AddrRange) -> io::Result<Vec<bool>> {
        self.have_any(pages, PRESENT | SWAPPED)
    }

    /// For each of `pages`, whether it is a page of a file or of shared memory, and not the process's own copy.
    pub fn of_file(&self, pages: AddrRange) -> io::Result<Vec<bool>> {
        self.have_any(pages, FILE_OR_SHARED)
    }

    /// For each of `pages`, whether a userfaultfd protects it from writes.
    pub fn write_protected(&self, pages: AddrRange) -> io::Result<Vec<bool>> {
        self.have_any(pages, WRITE_PROTECTED)
    }

    fn have_any(&self, pages: AddrRange, flags: u64) -> io::Result<Vec<bool>> {
        let page = page_size() as u64;
        let mut words = vec![0; (pages.len / page * 8) as usize];
        self.0.read_exact_at(&mut words, pages.addr.get() / page * 8)?;
        Ok(crate::model::Words(&words).map(|word| word & flags != 0).collect())
    }
}
