//! Opens the file behind a mapping, and shares what was parsed among all processes.
//!
//! The target is not trusted. A path that it names is opened inside its root, and is used only if the inode
//! or the build ID shows it to be the mapped file. If the file has been deleted or replaced, `/proc/PID/exe`
//! or `/proc/PID/map_files` may still lead to it. A file that cannot be opened only gives no names, and a
//! warning.

use crate::model::{Addr, AddrRange, Error, Tid};
use crate::symbols::{Elf, FileRange, Image, Root, Search};
use crate::sys::Blob;
use crate::target::{Mapping, Memory, procfs};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

/// How many bytes from a file's start are compared with memory. They usually hold the headers and the build
/// ID.
const COMPARED_BYTES: u64 = 1024;

/// Every file that has been opened, by device and inode. Clones share the same cache.
#[derive(Clone)]
pub struct Images {
    pub search: Search,
    opened: Rc<RefCell<FxHashMap<procfs::FileId, CachedImage>>>,
    /// The contents of a recording's files, which are used in the place of whatever is at their paths.
    provided: Rc<RefCell<FxHashMap<procfs::FileId, Blob>>>,
}

#[derive(Clone)]
struct CachedImage {
    image: Rc<Image>,
    /// The version that was parsed. `cp` over a file keeps its inode, and changes only this.
    version: Option<Version>,
}

/// A file's length and the time of its last change.
type Version = (u64, i64, i64);

/// The version of the mapped file, or `None` if its path no longer leads to it.
fn version_of(mapping: &Mapping, root: &Root) -> Option<Version> {
    let file =
        root.open(&mapping.path).ok()?.metadata().ok().filter(|file| file.ino() == mapping.file.inode)?;
    Some((file.len(), file.mtime(), file.mtime_nsec()))
}

/// The load bias of `elf`, if `mapping` holds some of its code.
pub(super) fn bias_of(elf: &Elf, Mapping { range, offset, .. }: &Mapping) -> Option<u64> {
    let mapped = FileRange { start: *offset, len: range.len };
    let segment = elf.segments.iter().find(|segment| segment.executable && segment.file.overlaps(mapped))?;
    let live_start = range.addr.wrapping_sub(*offset).wrapping_add(segment.file.start);
    Some(live_start.get().wrapping_sub(segment.memory.start))
}

/// Whether memory has the file's headers and build ID, which are at its start.
pub(super) fn is_in_memory(elf: &Elf, bias: u64, memory: &Memory) -> bool {
    let start = elf.segments.first().and_then(|first| {
        let addr = Addr::new(first.memory.start.wrapping_add(bias));
        memory.vector(AddrRange { addr, len: first.file.len.min(COMPARED_BYTES) })
    });
    start.is_some_and(|start| elf.bytes().starts_with(&start))
}

/// The file at the mapping's path, if that is the same build under another inode, as on overlayfs.
fn same_build(mapping: &Mapping, tid: Tid, root: &Root) -> Option<Blob> {
    let elf = Elf::parse(Blob::map(&root.open(&mapping.path).ok()?).ok()?).ok()?;
    let id_in_start = |id: &Vec<u8>| {
        memchr::memmem::find(&elf.bytes()[..elf.bytes().len().min(COMPARED_BYTES as usize)], id).is_some()
    };
    let is_same = elf.build_id.as_ref().is_some_and(id_in_start)
        && is_in_memory(&elf, bias_of(&elf, mapping)?, &Memory::of_thread(tid).ok()?);
    if is_same { Some(elf.bytes().clone()) } else { None }
}

impl Images {
    pub fn new(search: Search) -> Self {
        Self { search, opened: Rc::default(), provided: Rc::default() }
    }

    pub fn provide(&self, file: procfs::FileId, contents: Blob) {
        self.provided.borrow_mut().insert(file, contents);
    }

    /// Whether a path still tells which file a process has loaded, as it does not in a replay.
    pub(super) fn trusts_paths(&self) -> bool {
        self.provided.borrow().is_empty()
    }

    /// The parsed file behind a mapping of `tid`, or `None` if that is not ELF or cannot be opened.
    pub(super) fn open(&self, mapping: &Mapping, tid: Tid, root: &Root) -> Option<Rc<Image>> {
        let provided = self.provided.borrow().get(&mapping.file).cloned();
        let version = if provided.is_some() { None } else { version_of(mapping, root) };
        let known = self.opened.borrow().get(&mapping.file).cloned();
        if let Some(known) = known.filter(|known| version.is_none() || known.version == version) {
            return Some(known.image);
        }
        let data = match provided {
            Some(contents) => contents,
            None if mapping.is_named("[vdso]") => own_vdso()?,
            None if self.trusts_paths() => self.map_file(mapping, tid, root)?,
            None => return None,
        };
        let is_elf = data.starts_with(b"\x7fELF");
        let unreadable = |error: &Error| {
            if is_elf {
                self.search.warn(Error::new(format!("{} gives no names: {error}", mapping.path.display())));
            }
        };
        let elf = Elf::parse(data).inspect_err(unreadable).ok()?;
        let image = Rc::new(Image::of_file(&mapping.path, elf, &self.search.in_root(root.clone())));
        self.opened.borrow_mut().insert(mapping.file, CachedImage { image: image.clone(), version });
        Some(image)
    }

    /// Maps the very file that the target has mapped, though its path may now name another or none.
    fn map_file(&self, mapping: &Mapping, tid: Tid, root: &Root) -> Option<Blob> {
        let by_range = format!("/proc/{tid}/map_files/{:x}-{:x}", mapping.range.addr, mapping.range.end());
        let links = [format!("/proc/{tid}/exe"), by_range];
        let by_link = links.iter().map(|link| Root::default().open(link.as_ref()));
        for opened in std::iter::once(root.open(&mapping.path)).chain(by_link) {
            let mapped = match opened {
                Ok(file) if file.metadata().is_ok_and(|file| file.ino() == mapping.file.inode) => {
                    Blob::map(&file)
                }
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return self.out_of_reach(mapping, &error);
                }
                _ => continue,
            };
            return match mapped {
                Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => {
                    self.out_of_reach(mapping, &error)
                }
                mapped => mapped.ok(),
            };
        }
        let same = same_build(mapping, tid, root);
        let never_had_path =
            mapping.path.starts_with("/dev") || mapping.path.to_string_lossy().starts_with("/memfd:");
        if same.is_none() && !never_had_path {
            let message = format!("{} was deleted or replaced, so it gives no names", mapping.path.display());
            self.search.warn(Error::new(message).with_hint("run as root, which can still open it"));
        }
        same
    }

    /// Warns that a limit of tripline's keeps a file from being read.
    fn out_of_reach(&self, mapping: &Mapping, cause: &std::io::Error) -> Option<Blob> {
        let error =
            Error::new(format!("cannot read {}, so it gives no names: {cause}", mapping.path.display()));
        self.search.warn(error.or_limit(cause));
        None
    }
}

/// A copy of tripline's own vDSO, which is the same in every 64-bit process of this kernel.
fn own_vdso() -> Option<Blob> {
    let tid = procfs::own_tid();
    let mapping = procfs::mappings(tid).ok()?.into_iter().find(|mapping| mapping.is_named("[vdso]"))?;
    Memory::of_thread(tid).ok()?.vector(mapping.range).map(Blob::from)
}
