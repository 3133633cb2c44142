//! Which files a process has loaded, and where.

use super::procfs::{self, Mapping};
use super::{Loaded, Memory};
use crate::model::{Addr, Error, Tid};
use crate::symbols::{Elf, FileRange, Image, Root, Search};
use crate::sys::Blob;
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

const VDSO: &str = "[vdso]";

/// Every file that was opened, so that processes share what was parsed.
#[derive(Clone)]
pub struct Images {
    pub search: Search,
    opened: Rc<RefCell<FxHashMap<procfs::FileId, Rc<Image>>>>,
}

impl Images {
    pub fn new(search: Search) -> Self {
        Self { search, opened: Rc::default() }
    }

    fn open(&self, mapping: &Mapping, tid: Tid, root: &Root) -> Option<Rc<Image>> {
        if let Some(image) = self.opened.borrow().get(&mapping.file) {
            return Some(image.clone());
        }
        let data =
            if mapping.path == Path::new(VDSO) { own_vdso()? } else { self.map_file(mapping, tid, root)? };
        let is_elf = data.starts_with(b"\x7fELF");
        let unreadable = |error: &Error| {
            if is_elf {
                self.search.warn(Error::new(format!("{} gives no names: {error}", mapping.path.display())));
            }
        };
        let elf = Elf::parse(data).inspect_err(unreadable).ok()?;
        let image = Rc::new(Image::of_file(&mapping.path, elf, &self.search.in_root(root.clone())));
        self.opened.borrow_mut().insert(mapping.file, image.clone());
        Some(image)
    }

    /// The very file that is mapped, though its path may now name another or none.
    fn map_file(&self, mapping: &Mapping, tid: Tid, root: &Root) -> Option<Blob> {
        let by_range = format!("/proc/{tid}/map_files/{:x}-{:x}", mapping.range.addr, mapping.range.end());
        let links = [format!("/proc/{tid}/exe"), by_range];
        let by_link = links.iter().map(|link| Root::default().open(link.as_ref()));
        let mut files = std::iter::once(root.open(&mapping.path)).chain(by_link).flatten();
        let file =
            files.find(|file| file.metadata().is_ok_and(|metadata| metadata.ino() == mapping.file.inode));
        if file.is_none()
            && !mapping.path.starts_with("/dev")
            && !mapping.path.to_string_lossy().starts_with("/memfd:")
        {
            let message = format!("{} was deleted or replaced, so it gives no names", mapping.path.display());
            self.search.warn(Error::new(message).with_hint("run as root, which can still open it"));
        }
        Blob::map(&file?).ok()
    }
}

/// Every process of this kernel has the same vDSO.
fn own_vdso() -> Option<Blob> {
    let tid = procfs::own_tid();
    let mapping = procfs::mappings(tid).ok()?.into_iter().find(|mapping| mapping.path == Path::new(VDSO))?;
    Memory::of_thread(tid).ok()?.vector(mapping.range).map(Blob::from)
}

/// An executable mapping. Its file is opened when something in it needs a name.
struct Module {
    mapping: Mapping,
    loaded: OnceCell<Option<Loaded>>,
}

#[derive(Clone)]
pub struct Mappings {
    images: Images,
    root: Root,
    /// A thread through which `/proc` shows this address space.
    tid: Tid,
    modules: BTreeMap<Addr, Rc<Module>>,
    /// Changes whenever an address may have come to mean something else.
    pub generation: u64,
}

impl Mappings {
    pub fn empty(images: &Images, tid: Tid) -> Self {
        let root = Root::of_process(tid.0).unwrap_or_default();
        Self { images: images.clone(), root, tid, modules: BTreeMap::new(), generation: 0 }
    }

    pub fn forked(&self, child: Tid) -> Self {
        Self { tid: child, ..self.clone() }
    }

    /// Takes in the whole list that `/proc` shows for `tid`, which is in address order.
    pub fn replace(&mut self, tid: Tid, all: &[Mapping]) {
        self.tid = tid;
        let before = self.modules.len();
        self.modules.retain(|addr, module| {
            all.binary_search_by_key(addr, |mapping| mapping.range.addr)
                .is_ok_and(|at| all[at] == module.mapping)
        });
        self.generation += u64::from(self.modules.len() != before);
        for mapping in all.iter().filter(|mapping| mapping.executable) {
            self.add(mapping.clone());
        }
    }

    /// Takes in one `mmap`, which replaces whatever was there.
    pub fn add(&mut self, mapping: Mapping) {
        if self.modules.get(&mapping.range.addr).is_some_and(|module| module.mapping == mapping) {
            return;
        }
        // The loader first maps a whole file as its first segment asks, and then the others over that.
        if let Some(module) =
            self.modules.range_mut(..mapping.range.addr).next_back().map(|(_, module)| module)
            && !mapping.executable
            && module.mapping.file == mapping.file
            && module.mapping.range.contains(mapping.range.addr)
        {
            let mut shorter = module.mapping.clone();
            shorter.range.len = mapping.range.addr - shorter.range.addr;
            *module = Rc::new(Module { mapping: shorter, loaded: module.loaded.clone() });
        }
        let is_replaced = |module: &Module| {
            let file_backed = module.loaded.get().into_iter().flatten().flat_map(Loaded::file_backed);
            let mut parts = file_backed.chain([module.mapping.range]);
            if module.mapping.file == mapping.file && mapping.has_file() {
                mapping.executable && module.mapping.range.overlaps(mapping.range)
            } else {
                parts.any(|part| part.overlaps(mapping.range))
            }
        };
        let before = self.modules.len();
        self.modules.retain(|_, module| !is_replaced(module));
        self.generation += u64::from(self.modules.len() != before || mapping.executable);
        if mapping.executable {
            self.modules.insert(mapping.range.addr, Rc::new(Module { mapping, loaded: OnceCell::new() }));
        }
    }

    fn load<'a>(&self, module: &'a Module) -> Option<&'a Loaded> {
        let Mapping { range, offset, file, path, .. } = &module.mapping;
        let load = || {
            let is_file = file.inode != 0 || path == Path::new(VDSO);
            let image = is_file.then(|| self.images.open(&module.mapping, self.tid, &self.root))??;
            let mapped = FileRange { start: *offset, len: range.len };
            let segment =
                image.elf.as_ref()?.segments.iter().find(|s| s.executable && s.file.overlaps(mapped))?;
            let bias = range
                .addr
                .wrapping_sub(*offset)
                .wrapping_add(segment.file.start)
                .get()
                .wrapping_sub(segment.memory.start);
            Some(Loaded { image, bias })
        };
        module.loaded.get_or_init(load).as_ref()
    }

    fn module_at(&self, addr: Addr) -> Option<&Module> {
        let (_, module) = self.modules.range(..=addr).next_back()?;
        module.mapping.range.contains(addr).then_some(module)
    }

    pub fn is_code(&self, addr: Addr) -> bool {
        self.module_at(addr).is_some()
    }

    pub fn code_at(&self, addr: Addr) -> Option<&Loaded> {
        self.load(self.module_at(addr)?)
    }

    /// The file whose segments hold `addr`, which in `.bss` may be anonymous memory.
    pub fn holding(&self, addr: Addr) -> Option<&Loaded> {
        let neighbours = self.modules.range(..=addr).rev().take(2).chain(self.modules.range(addr..).take(1));
        neighbours.filter_map(|(_, module)| self.load(module)).find(|loaded| loaded.extent().contains(addr))
    }

    /// The name of a loaded file that is not for the processor with this ELF number.
    pub fn any_foreign(&self, machine: u16) -> Option<String> {
        let is_foreign = |loaded: &Loaded| {
            loaded.image.elf.as_ref().is_some_and(|elf| elf.number != machine || elf.word != 8)
        };
        self.all().into_iter().next_back().filter(is_foreign).map(|loaded| loaded.image.name.clone())
    }

    /// Every loaded file, from the highest address down: roughly the order of loading.
    pub fn all(&self) -> Vec<Loaded> {
        let files = self.modules.values().rev().filter(|module| module.mapping.has_file());
        let mut all: Vec<Loaded> = files.filter_map(|module| self.load(module)).cloned().collect();
        all.dedup();
        all
    }
}
