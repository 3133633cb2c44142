//! Writes a recording as the run goes, one compressed block at a time.
//!
//! Only the block that is being filled is in memory. After the first failed write nothing more is written, so the
//! file is a sound recording up to its last whole block. The caller must call [`RecordingWriter::flush`] now and then,
//! and must look at [`RecordingWriter::failure`].

use super::{End, Entry, FileNumber, Header, MappedFile, PIECE_LEN, SIGNATURE, VERSION, block};
use serde::Serialize;
use serde_bytes::Bytes;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;

pub struct RecordingWriter {
    file: File,
    /// The entries that are not in the file yet.
    pending: Vec<u8>,
    failure: Option<io::Error>,
}

impl RecordingWriter {
    /// Appends to `file`.
    pub fn new(file: File) -> Self {
        Self { file, pending: Vec::new(), failure: None }
    }

    pub fn failure(&self) -> Option<&io::Error> {
        self.failure.as_ref()
    }

    /// Fails with `EOVERFLOW`, if the file takes more than `limit` bytes of the disk.
    pub fn check_size(&mut self, limit: u64) {
        if self.file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 > limit) {
            self.failure.get_or_insert(io::Error::from_raw_os_error(libc::EOVERFLOW));
        }
    }

    /// Begins the file.
    pub fn header(&mut self, header: &Header) {
        self.append(&[&SIGNATURE[..], &VERSION.to_le_bytes()].concat());
        self.block_of(block::HEADER, header);
    }

    pub fn entry(&mut self, entry: &Entry) {
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(entry, &mut self.pending);
        if self.pending.len() >= PIECE_LEN {
            self.flush();
        }
    }

    pub fn mapped_file(&mut self, file: &MappedFile) {
        self.block_of(block::FILE, file);
    }

    /// Stores some of a mapped file's first contents. What is not stored reads as zeros.
    pub fn file_piece(&mut self, number: FileNumber, offset: u64, bytes: &[u8]) {
        self.block_of(block::FILE_PIECE, &(number, offset, Bytes::new(bytes)));
    }

    /// Says that all of a file's pieces are stored, and whether the run `may_change` the file.
    pub fn file_stored(&mut self, number: FileNumber, may_change: bool) {
        self.block_of(block::FILE_STORED, &(number, may_change));
    }

    pub fn end(&mut self, end: End) {
        self.flush();
        self.block_of(block::END, &end);
    }

    pub fn flush(&mut self) {
        if !self.pending.is_empty() {
            let mut pending = std::mem::take(&mut self.pending);
            self.block(block::ENTRIES, &pending);
            pending.clear();
            self.pending = pending;
        }
    }

    fn block_of(&mut self, kind: u32, value: &impl Serialize) {
        self.block(kind, &postcard::to_stdvec(value).unwrap_or_default());
    }

    fn block(&mut self, kind: u32, plain: &[u8]) {
        let stored = lz4_flex::block::compress(plain);
        let words = [kind, stored.len() as u32, plain.len() as u32, crc32fast::hash(&stored)];
        let frame = words.map(u32::to_le_bytes).concat();
        self.append(&[&frame[..], &crc32fast::hash(&frame).to_le_bytes(), &stored].concat());
    }

    fn append(&mut self, bytes: &[u8]) {
        if self.failure.is_none() {
            self.failure = self.file.write_all(bytes).err();
        }
    }
}
