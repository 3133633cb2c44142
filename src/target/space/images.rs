use crate::model::{Addr, AddrRange, Error, Tid};
use crate::symbols::{Elf, FileRange, Image, Root, Search};
use crate::sys::Blob;
use crate::target::{Mapping, Memory, procfs};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

/// Enough for the headers and the build ID.
const COMPARED_BYTES: u64 = 1024;

/// Every file that was opened, so that processes share what was parsed.
#[derive(Clone)]
pub struct Images {
    pub search: Search,
    opened: Rc<RefCell<FxHashMap<procfs::FileId, Opened>>>,
}

#[derive(Clone)]
struct Opened {
    image: Rc<Image>,
    /// `cp` over a file keeps its inode, and changes only this.
    version: Option<Version>,
}

/// A file's length and the time of its last change.
type Version = (u64, i64, i64);

/// `None` if the path no longer leads to the mapped file.
fn version_of(mapping: &Mapping, root: &Root) -> Option<Version> {
    let file = root.open(&mapping.path).ok()?.metadata().ok().filter(|it| it.ino() == mapping.file.inode)?;
    Some((file.len(), file.mtime(), file.mtime_nsec()))
}

/// What is added to the link-time addresses of `elf`, if `mapping` is of its code.
pub(super) fn bias_of(elf: &Elf, Mapping { range, offset, .. }: &Mapping) -> Option<u64> {
    let mapped = FileRange { start: *offset, len: range.len };
    let segment = elf.segments.iter().find(|it| it.executable && it.file.overlaps(mapped))?;
    Some(
        range
            .addr
            .wrapping_sub(*offset)
            .wrapping_add(segment.file.start)
            .get()
            .wrapping_sub(segment.memory.start),
    )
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
    is_same.then(|| elf.bytes().clone())
}

impl Images {
    pub fn new(search: Search) -> Self {
        Self { search, opened: Rc::default() }
    }

    pub(super) fn open(&self, mapping: &Mapping, tid: Tid, root: &Root) -> Option<Rc<Image>> {
        let version = version_of(mapping, root);
        let known = self.opened.borrow().get(&mapping.file).cloned();
        if let Some(known) = known.filter(|known| version.is_none() || known.version == version) {
            return Some(known.image);
        }
        let data = if mapping.is_named("[vdso]") { own_vdso()? } else { self.map_file(mapping, tid, root)? };
        let is_elf = data.starts_with(b"\x7fELF");
        let unreadable = |error: &Error| {
            if is_elf {
                self.search.warn(Error::new(format!("{} gives no names: {error}", mapping.path.display())));
            }
        };
        let elf = Elf::parse(data).inspect_err(unreadable).ok()?;
        let image = Rc::new(Image::of_file(&mapping.path, elf, &self.search.in_root(root.clone())));
        self.opened.borrow_mut().insert(mapping.file, Opened { image: image.clone(), version });
        Some(image)
    }

    /// The very file that is mapped, though its path may now name another or none.
    fn map_file(&self, mapping: &Mapping, tid: Tid, root: &Root) -> Option<Blob> {
        let by_range = format!("/proc/{tid}/map_files/{:x}-{:x}", mapping.range.addr, mapping.range.end());
        let links = [format!("/proc/{tid}/exe"), by_range];
        let by_link = links.iter().map(|link| Root::default().open(link.as_ref()));
        let mut file = None;
        for opened in std::iter::once(root.open(&mapping.path)).chain(by_link) {
            match opened {
                Ok(it) if it.metadata().is_ok_and(|metadata| metadata.ino() == mapping.file.inode) => {
                    file = Some(it);
                    break;
                }
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    return self.out_of_reach(mapping, &error);
                }
                _ => {}
            }
        }
        if let Some(same) = file.is_none().then(|| same_build(mapping, tid, root)).flatten() {
            return Some(same);
        }
        if file.is_none()
            && !mapping.path.starts_with("/dev")
            && !mapping.path.to_string_lossy().starts_with("/memfd:")
        {
            let message = format!("{} was deleted or replaced, so it gives no names", mapping.path.display());
            self.search.warn(Error::new(message).with_hint("run as root, which can still open it"));
        }
        match Blob::map(&file?) {
            Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => self.out_of_reach(mapping, &error),
            mapped => mapped.ok(),
        }
    }

    fn out_of_reach(&self, mapping: &Mapping, cause: &std::io::Error) -> Option<Blob> {
        let error =
            Error::new(format!("cannot read {}, so it gives no names: {cause}", mapping.path.display()));
        self.search.warn(error.or_limit(cause));
        None
    }
}

/// Every process of this kernel has the same vDSO.
fn own_vdso() -> Option<Blob> {
    let tid = procfs::own_tid();
    let mapping = procfs::mappings(tid).ok()?.into_iter().find(|mapping| mapping.is_named("[vdso]"))?;
    Memory::of_thread(tid).ok()?.vector(mapping.range).map(Blob::from)
}
