//! Reads a recording, which is not trusted.
//!
//! [`Recording::open`] walks the frames of all blocks, and reads the few that describe the run and its files. A
//! [`EntryCursor`] then reads the entries one block at a time, so memory does not grow with the recording. A file that
//! ends inside a block, or without its last block, was cut short, and reads up to there. Any other flaw is an error.
//! Whether the entries make sense together is left to the replay.

use super::{
    End, Entry, FRAME_LEN, FileNumber, Header, MAX_BLOCK_LEN, MappedFile, SIGNATURE, VERSION, block,
};
use crate::model::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

const FIRST_BLOCK: u64 = SIGNATURE.len() as u64 + 4;

/// Where a block is, and what its frame says.
#[derive(Clone, Copy)]
struct BlockFrame {
    offset: u64,
    kind: u32,
    stored_len: u32,
    plain_len: u32,
    checksum: u32,
}

impl BlockFrame {
    fn end(self) -> u64 {
        self.offset + FRAME_LEN as u64 + u64::from(self.stored_len)
    }
}

#[derive(Clone)]
pub struct Recording {
    pub path: PathBuf,
    pub header: Header,
    pub files: BTreeMap<FileNumber, MappedFile>,
    /// The files whose contents are in the recording, each with whether the run may change it.
    pub stored: BTreeMap<FileNumber, bool>,
    /// `None` if the recording was cut short.
    pub end: Option<End>,
    file: Rc<File>,
    len: u64,
    /// The offset of the first block that the fields above do not take in.
    outlined: u64,
    /// The offset of each stored file's first piece.
    first_pieces: BTreeMap<FileNumber, u64>,
}

impl Recording {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error: std::io::Error| {
            Error::new(format!("cannot read the recording {}: {error}", path.display()))
                .with_hint("`tripline record -- COMMAND` makes one")
                .or_limit(&error)
        };
        // Opening a FIFO would wait for a writer.
        let file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            let error = Error::new(format!("{} is not a regular file", path.display()));
            return Err(
                error.with_hint("a replay reads its recording more than once, so save that to a file")
            );
        }
        let ((header, files, stored, first_pieces), (file, len)) =
            (Default::default(), (file.into(), metadata.len()));
        let mut recording = Self {
            path: path.into(),
            header,
            files,
            stored,
            end: None,
            file,
            len,
            outlined: 0,
            first_pieces,
        };
        recording.check_signature()?;
        recording.read_header()?;
        recording.read_outline(true)?;
        Ok(recording)
    }

    /// The recording as it is now, if its recorder has added to it.
    pub fn grown(&self) -> Result<Option<Self>> {
        let len = self.file.metadata().map_or(0, |metadata| metadata.len());
        if len <= self.len {
            return Ok(None);
        }
        let mut grown = Self { len, ..self.clone() };
        grown.read_outline(false).map(|()| Some(grown))
    }

    fn check_signature(&self) -> Result<()> {
        let (mut start, name) = ([0; FIRST_BLOCK as usize], self.path.display());
        let len = self.file.read_at(&mut start, 0).unwrap_or(0);
        let (message, hint) = match start[..len].strip_prefix(SIGNATURE) {
            Some(version) if version == VERSION.to_le_bytes() => return Ok(()),
            Some(&[a, b, c, d]) => {
                let version = u32::from_le_bytes([a, b, c, d]);
                (
                    format!("{name} has format version {version}, and this tripline reads {VERSION}"),
                    "use a newer tripline",
                )
            }
            _ if SIGNATURE.starts_with(&start[..len.min(SIGNATURE.len())]) => {
                return Err(self.ends_too_early());
            }
            _ if [&b"\x1f\x8b"[..], b"PK", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"]
                .iter()
                .any(|magic| start.starts_with(magic)) =>
            {
                (format!("{name} is a compressed file or an archive, and not a recording"), "unpack it first")
            }
            _ if start.starts_with(b"{") => {
                (format!("{name} is not a recording"), "`tripline report` reads a --json log")
            }
            _ => (format!("{name} is not a recording"), "`tripline record -- COMMAND` makes one"),
        };
        Err(Error::new(message).with_hint(hint))
    }

    fn read_header(&mut self) -> Result<()> {
        let first = self.frame_at(FIRST_BLOCK)?.ok_or_else(|| self.ends_too_early())?;
        self.header = self.decode(first)?;
        if (self.header.machine, self.header.page_size)
            != (crate::arch::ELF_MACHINE, crate::sys::page_size() as u64)
        {
            let message = format!(
                "{} was recorded on another architecture, or with another page size",
                self.path.display()
            );
            return Err(Error::new(message)
                .with_kind(ErrorKind::Unsupported)
                .with_hint("replay it on a machine of that kind"));
        }
        self.outlined = first.end();
        Ok(())
    }

    /// Reads the blocks that describe files, and with `checks_all` the checksums of the others.
    fn read_outline(&mut self, checks_all: bool) -> Result<()> {
        while let Some(frame) = self.frame_at(self.outlined)? {
            match frame.kind {
                block::FILE_PIECE => {
                    self.first_pieces.entry(self.decode(frame)?).or_insert(frame.offset);
                }
                block::FILE => {
                    let file: MappedFile = self.decode(frame)?;
                    self.files.insert(file.number, file);
                }
                block::FILE_STORED => {
                    let (number, may_change) = self.decode(frame)?;
                    self.stored.insert(number, may_change);
                }
                block::END => {
                    self.end = Some(self.decode(frame)?);
                    break;
                }
                // Damage is better found before the replay has run for minutes.
                _ if checks_all => drop(self.stored_bytes(frame)?),
                _ => {}
            }
            self.outlined = frame.end();
        }
        Ok(())
    }

    /// Gives each stored piece of a file to `take`, with its offset. A file's pieces follow each other.
    pub fn for_each_piece_of(
        &self,
        file: FileNumber,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(&(mut offset)) = self.first_pieces.get(&file) else { return Ok(()) };
        while let Some(frame) = self.frame_at(offset)?.filter(|frame| frame.kind == block::FILE_PIECE) {
            let (number, at, bytes): (FileNumber, _, ByteBuf) = self.decode(frame)?;
            if number != file {
                break;
            }
            take(at, &bytes)?;
            offset = frame.end();
        }
        Ok(())
    }

    /// The error for contents that no recorder writes.
    pub fn damaged(&self, how: impl std::fmt::Display) -> Error {
        Error::new(format!("the recording {} is damaged: {how}", self.path.display()))
            .with_hint("copy it again, in binary mode, or make a new recording")
    }

    pub fn ends_too_early(&self) -> Error {
        Error::new(format!("the recording {} ends before its program begins", self.path.display()))
            .with_hint("it was cut short, as by a full disk or an unfinished copy; make a new recording")
    }

    /// The frame at `offset`, or `None` if the file ends before its block does.
    fn frame_at(&self, offset: u64) -> Result<Option<BlockFrame>> {
        let mut bytes = [0; FRAME_LEN];
        // After a crash of the machine, a file can end in zeros that were never written.
        if self.file.read_exact_at(&mut bytes, offset).is_err() || bytes == [0; FRAME_LEN] {
            return Ok(None);
        }
        let [kind, stored_len, plain_len, checksum, own_checksum] =
            std::array::from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]));
        let is_sound = crc32fast::hash(&bytes[..FRAME_LEN - 4]) == own_checksum
            && plain_len.max(stored_len / 2) as usize <= MAX_BLOCK_LEN;
        if !is_sound {
            return Err(self.damaged(format_args!("no block begins at byte {offset}")));
        }
        let frame = BlockFrame { offset, kind, stored_len, plain_len, checksum };
        Ok((frame.end() <= self.len).then_some(frame))
    }

    fn next_of_kind(&self, mut offset: u64, kind: u32) -> Result<Option<BlockFrame>> {
        loop {
            match self.frame_at(offset)? {
                Some(frame) if frame.kind == block::END => return Ok(None),
                Some(frame) if frame.kind != kind => offset = frame.end(),
                found => return Ok(found),
            }
        }
    }

    fn flawed(&self, frame: BlockFrame) -> Error {
        self.damaged(format_args!("the block at byte {} cannot be read", frame.offset))
    }

    fn stored_bytes(&self, frame: BlockFrame) -> Result<Vec<u8>> {
        let mut stored = vec![0; frame.stored_len as usize];
        let read = self.file.read_exact_at(&mut stored, frame.offset + FRAME_LEN as u64);
        if read.is_ok() && crc32fast::hash(&stored) == frame.checksum {
            Ok(stored)
        } else {
            Err(self.flawed(frame))
        }
    }

    fn plain_bytes(&self, frame: BlockFrame) -> Result<Vec<u8>> {
        lz4_flex::block::decompress(&self.stored_bytes(frame)?, frame.plain_len as usize)
            .map_err(|_| self.flawed(frame))
    }

    fn decode<T: DeserializeOwned>(&self, frame: BlockFrame) -> Result<T> {
        postcard::from_bytes(&self.plain_bytes(frame)?).map_err(|_| self.flawed(frame))
    }
}

/// A position among a recording's entries.
pub struct EntryCursor {
    recording: Rc<Recording>,
    /// The current block, and how many of its unpacked bytes have been read.
    block: Option<(BlockFrame, usize)>,
    /// Those bytes, or nothing if they have not been needed yet.
    bytes: Vec<u8>,
    upcoming: Option<Rc<Entry>>,
    /// The number of entries that have been passed.
    pub passed: u64,
}

/// A clone goes on from the same place. It unpacks its block only when it is read, so checkpoints hold none.
impl Clone for EntryCursor {
    fn clone(&self) -> Self {
        Self {
            recording: self.recording.clone(),
            bytes: Vec::new(),
            upcoming: self.upcoming.clone(),
            ..*self
        }
    }
}

impl EntryCursor {
    pub fn new(recording: Rc<Recording>) -> Self {
        Self { recording, block: None, bytes: Vec::new(), upcoming: None, passed: 0 }
    }

    /// Goes on in a later state of the same recording.
    pub fn follow(&mut self, recording: Rc<Recording>) {
        self.recording = recording;
    }

    /// The offset in the file before which the cursor reads nothing more.
    pub fn offset(&self) -> u64 {
        self.block.map_or(0, |(frame, _)| frame.offset)
    }

    /// The next entry, or `None` at the end.
    pub fn peek(&mut self) -> Result<Option<Rc<Entry>>> {
        while self.upcoming.is_none() {
            match &mut self.block {
                Some((frame, read)) if *read < frame.plain_len as usize => {
                    if self.bytes.is_empty() {
                        self.bytes = self.recording.plain_bytes(*frame)?;
                    }
                    let unreadable =
                        |_| self.recording.damaged(format_args!("entry {} cannot be read", self.passed));
                    let (entry, rest) =
                        postcard::take_from_bytes(&self.bytes[*read..]).map_err(unreadable)?;
                    (self.upcoming, *read) = (Some(Rc::new(entry)), self.bytes.len() - rest.len());
                }
                block => {
                    let offset = block.map_or(FIRST_BLOCK, |(frame, _)| frame.end());
                    let Some(frame) = self.recording.next_of_kind(offset, block::ENTRIES)? else { break };
                    (self.block, self.bytes) = (Some((frame, 0)), Vec::new());
                }
            }
        }
        Ok(self.upcoming.clone())
    }

    /// Passes the entry that [`peek`](Self::peek) has given.
    pub fn pass(&mut self) {
        self.passed += u64::from(self.upcoming.take().is_some());
    }
}
