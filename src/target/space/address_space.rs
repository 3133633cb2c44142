//! One address space, a process's or the kernel's: what is mapped in it, and its memory.

use super::backings::Backings;
use super::libraries::{LibraryChange, LibraryCursor};
use super::{Images, Loader, Mappings, Program};
use crate::arch;
use crate::model::{Addr, Backing, Error, ErrorKind, Result, Tid};
use crate::target::procfs::{self, unreadable};
use crate::target::{Kernel, Mapping, Memory};
use std::rc::Rc;

pub struct AddressSpace {
    mappings: Mappings,
    backings: Backings,
    memory: Memory,
    loader: Loader,
    libraries: LibraryCursor,
    kernel: Option<Rc<Kernel>>,
    /// Pieces of files that tripline has replaced with copies. They still count as those files.
    copies: Vec<Mapping>,
}

impl AddressSpace {
    /// A space without files, of which only the memory is known.
    pub fn bare(images: &Images, tid: Tid, memory: Memory) -> Self {
        let (mappings, loader) = (Mappings::empty(images, tid), Loader { ready: true, ..Loader::default() });
        let (backings, libraries, copies) = Default::default();
        Self { mappings, backings, memory, loader, libraries, kernel: None, copies }
    }

    /// The address space of a process, seen through its thread `tid`.
    pub fn open(images: &Images, tid: Tid, at_exec: bool) -> Result<Self> {
        let mut space =
            Self::bare(images, tid, Memory::of_thread(tid).map_err(|error| unreadable(tid, &error))?);
        space.replace_mappings(tid, &procfs::mappings(tid).map_err(|error| unreadable(tid, &error))?);
        if let Some(elf) = space.mappings.any_foreign(arch::ELF_MACHINE) {
            let error = Error::new(format!("{elf} is a program for another architecture, or a 32-bit one"));
            let hint = "tripline watches 64-bit programs of its own architecture";
            return Err(error.with_kind(ErrorKind::Unsupported).with_hint(hint));
        }
        space.loader = Loader::find(tid, &space.mappings, at_exec);
        Ok(space)
    }

    pub fn of_kernel(images: &Images, kernel: Rc<Kernel>) -> Self {
        let bare = Self::bare(images, procfs::own_tid(), kernel.memory.clone());
        Self { kernel: Some(kernel), ..bare }
    }

    /// The copy that `fork` makes.
    pub(in crate::target) fn forked(&self, child: Tid, memory: Memory) -> Self {
        let (backings, loader) = (self.backings.clone(), self.loader.clone());
        let (mappings, libraries) = (self.mappings.forked(child), self.libraries.clone());
        Self { mappings, backings, memory, loader, libraries, kernel: None, copies: self.copies.clone() }
    }

    pub fn mappings(&self) -> &Mappings {
        &self.mappings
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn loader(&self) -> &Loader {
        &self.loader
    }

    /// `None` for a process's space.
    pub fn kernel(&self) -> Option<&Rc<Kernel>> {
        self.kernel.as_ref()
    }

    pub fn backing(&self, addr: Addr) -> Option<Backing> {
        self.backings.at(addr)
    }

    pub fn program(&self) -> Program {
        match &self.kernel {
            Some(kernel) => Program::of_kernel(kernel),
            None => Program::of_process(&self.mappings, &self.memory, &self.loader),
        }
    }

    pub(in crate::target) fn add_mapping(&mut self, mapping: Mapping) {
        // A copy is reported as a new mapping when its permissions change.
        let is_copy = |copy: &Mapping| copy.range.overlaps(mapping.range);
        if mapping.is_copy_of_data() && self.copies.iter().any(is_copy) {
            return;
        }
        self.copies.retain(|copy| !is_copy(copy));
        self.backings.add(&mapping);
        self.mappings.add(mapping);
    }

    pub(in crate::target) fn note_copy(&mut self, original: Mapping) {
        self.copies.push(original);
    }

    /// `all` is what `/proc` shows for `tid`.
    pub(in crate::target) fn replace_mappings(&mut self, tid: Tid, all: &[Mapping]) {
        self.backings = Backings::of(all);
        self.copies.retain(|copy| all.iter().any(|it| it.is_copy_of_data() && it.range.overlaps(copy.range)));
        self.copies.iter().for_each(|copy| self.backings.add(copy));
        self.mappings.replace(tid, all);
    }

    /// For each call of the loader's hook, while its thread is held.
    pub(in crate::target) fn follow_loader(&mut self) -> LibraryChange {
        let change = self.libraries.advance(&self.loader, &self.mappings, &self.memory);
        self.loader.ready |= !matches!(change, LibraryChange::Unfinished);
        change
    }

    /// For when calls of the hook may have been missed.
    pub(in crate::target) fn lose_track_of_loader(&mut self) {
        self.libraries = LibraryCursor::default();
    }
}
