//! The files and the shared memory that a replay may change.
//!
//! Each is a file in memory that belongs to one replay, and that its hosts map. A `fork` does not copy those, so a
//! checkpoint takes a [`SharedCopy`], and going back writes that into the same files.

use super::source::{ReplaySource, memory_file};
use crate::replay::format::FileNumber;
use crate::replay::pieces::for_each_piece;
use nix::fcntl::{FallocateFlags, fallocate};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

/// Makes a file all zeros. Truncating it would also take the private pages out of its mappings.
pub fn clear(file: &File) -> io::Result<()> {
    let len = file.metadata()?.len().max(1) as i64;
    Ok(fallocate(file, FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, len)?)
}

fn overwrite(file: &File, with: &File) -> io::Result<()> {
    clear(file).and_then(|()| file.set_len(with.metadata()?.len()))?;
    for_each_piece(with, 0..u64::MAX, |offset, bytes| file.write_all_at(bytes, offset))
}

fn copy_of(file: &File) -> io::Result<File> {
    memory_file(0).and_then(|copy| overwrite(&copy, file).map(|()| copy))
}

#[derive(Default)]
pub struct SharedFiles {
    /// Each file, with whether it may differ from its source by now.
    files: FxHashMap<FileNumber, (Rc<File>, bool)>,
}

/// The contents that the changed files had at a checkpoint.
#[derive(Default)]
pub struct SharedCopy(Vec<(FileNumber, Rc<File>, File)>);

impl SharedCopy {
    /// The memory that the copies take.
    pub fn bytes(&self) -> u64 {
        self.0
            .iter()
            .filter_map(|(.., copy)| copy.metadata().ok())
            .map(|metadata| metadata.blocks() * 512)
            .sum()
    }
}

impl SharedFiles {
    pub fn len(&self) -> usize {
        self.files.len()
    }

    /// This replay's own version of a file, which is made at the first use. `changes` says whether this use may
    /// change it.
    pub fn own(&mut self, number: FileNumber, source: &ReplaySource, changes: bool) -> io::Result<&File> {
        let (file, has_changed) = match self.files.entry(number) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            unknown => {
                let file = source
                    .files
                    .get(&number)
                    .map_or_else(|| memory_file(0), |original| copy_of(&original.file))?;
                unknown.or_insert((file.into(), false))
            }
        };
        *has_changed |= changes;
        Ok(file)
    }

    pub fn retain(&mut self, is_needed: impl Fn(FileNumber) -> bool) {
        self.files.retain(|&number, _| is_needed(number));
    }

    pub fn copy(&self) -> io::Result<SharedCopy> {
        let changed = self.files.iter().filter(|(_, (_, has_changed))| *has_changed);
        changed
            .map(|(&number, (file, _))| Ok((number, file.clone(), copy_of(file)?)))
            .collect::<io::Result<_>>()
            .map(SharedCopy)
    }

    /// Gives every file the contents that it had when `copy` was taken.
    pub fn restore(&mut self, copy: &SharedCopy, source: &ReplaySource) -> io::Result<()> {
        self.retain(|number| source.files.contains_key(&number));
        for (number, (file, has_changed)) in &mut self.files {
            if std::mem::take(has_changed) && !copy.0.iter().any(|(copied, ..)| copied == number) {
                overwrite(file, &source.files[number].file)?;
            }
        }
        for (number, file, contents) in &copy.0 {
            overwrite(file, contents)?;
            self.files.insert(*number, (file.clone(), true));
        }
        Ok(())
    }
}
