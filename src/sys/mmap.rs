//! Memory mappings: files that are mapped for reading, and memory that is shared with the kernel.
//!
//! [`Blob`] lets parsed ELF and DWARF data own its bytes. [`SharedWords`] gives atomic access to perf's and
//! BPF's ring buffers and to BPF arrays. The memory ordering that each of those needs is left to the caller.

use memmap2::{Mmap, MmapMut, MmapOptions, MmapRaw, UncheckedAdvice};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// Bytes that never move and are cheap to clone: a mapped file, or a section that was decompressed.
#[derive(Clone, Debug)]
pub enum Blob {
    Mapped(Arc<Mmap>),
    Owned(Arc<Vec<u8>>),
}

impl Blob {
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the bytes are only ever parsed with bounds checks, so a concurrent rewrite can
        // garble what is read but not where.
        unsafe { Mmap::map(file) }.map(|map| Self::Mapped(map.into()))
    }

    /// Lets the kernel take back the pages of a mapped file that a long scan has touched.
    pub fn release_pages(&self) {
        if let Self::Mapped(map) = self {
            // SAFETY: the mapping is read-only and backed by the file, so the same bytes come back.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Owned(bytes.into())
    }
}

impl std::ops::Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Owned(bytes) => bytes,
        }
    }
}

// SAFETY: the bytes live behind an `Arc` and are never changed, so moving a `Blob` does not move them.
unsafe impl gimli::StableDeref for Blob {}
// SAFETY: a clone shares that same `Arc`.
unsafe impl gimli::CloneStableDeref for Blob {}

/// A file in memory that tripline shares with a process which runs only while tripline waits for it.
pub struct SharedBytes(MmapMut);

impl SharedBytes {
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the other process is stopped whenever tripline runs, and the bytes are read with bounds checks.
        unsafe { MmapMut::map_mut(file) }.map(Self)
    }
}

impl std::ops::Deref for SharedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl std::ops::DerefMut for SharedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// A mapping that the kernel and tripline read and write at the same time.
pub struct SharedWords(MmapRaw);

impl SharedWords {
    pub(super) fn map(fd: BorrowedFd, offset: usize, len: usize, writable: bool) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset as u64).len(len);
        let fd = fd.as_raw_fd();
        if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) }.map(Self)
    }

    /// The 64-bit word with this index. Panics if the index is outside the mapping.
    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len() / 8);
        // SAFETY: in bounds, aligned because mappings start on a page, and alive as long as `self`.
        unsafe { &*self.0.as_ptr().cast::<AtomicU64>().add(index) }
    }

    /// # Safety
    /// The kernel must not write these bytes while the slice lives.
    pub(super) unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        assert!(offset + len <= self.0.len());
        // SAFETY: in bounds; the caller vouches that the bytes hold still.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(offset), len) }
    }
}
