//! DWARF, read without an index: each question scans for the bytes that its answer must contain,
//! and parses only the units that hold them.

mod arrays;
mod die;
mod expression;
mod find;
mod functions;
mod lines;
mod type_names;
mod types;

pub use expression::{Location, expression_term};
pub use find::Owner;
pub use functions::{Function, Local};
pub use lines::SourceFrame;

use super::{Elf, Image, Machine, Reader, Search, reader};
use crate::model::{Error, Result, Type};
use crate::symbols::FileRange;
use crate::sys::Blob;
use die::{File, Unit};
use gimli::{Dwarf, DwarfPackage, DwoId, SectionId};
use rustc_hash::FxHashMap;
use std::cell::{Cell, OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

const MAIN: u32 = 0;
const SUPPLEMENT: u32 = 1;

pub struct DebugInfo {
    image: u32,
    owner: String,
    owner_path: PathBuf,
    machine: Machine,
    search: Search,
    mapped: Blob,
    /// The main file, dwz's supplement (empty if there is none), then each `.dwo` that was needed.
    files: RefCell<Vec<Rc<File>>>,
    splits: RefCell<FxHashMap<DwoId, Option<Rc<File>>>>,
    package: OnceCell<Option<DwarfPackage<Reader>>>,
    lines: OnceCell<Option<addr2line::Context<Reader>>>,
    code_units: OnceCell<Vec<(FileRange, Rc<Unit>)>>,
    types: RefCell<FxHashMap<die::Key, Option<Arc<Type>>>>,
    damage_reported: Cell<bool>,
}

fn load_sections(elf: &Elf, split: bool) -> Result<Dwarf<Reader>> {
    Dwarf::load(|id| load_section(elf, id, split))
}

fn load_section(elf: &Elf, id: SectionId, split: bool) -> Result<Reader> {
    let unused = matches!(id, SectionId::DebugMacinfo | SectionId::DebugMacro | SectionId::DebugNames);
    let name = if split { id.dwo_name() } else { Some(id.name()) };
    name.filter(|_| !unused).map_or_else(|| Ok(reader(Vec::new())), |name| elf.section(name))
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Self {
        Self::new(error.to_string())
    }
}

impl DebugInfo {
    pub(super) fn load(image: &Image, file: &Elf, path: &Path) -> Result<Self> {
        let mut main = load_sections(file, false)?;
        if let Some(supplement) = image.search.supplement(file, path, &image.name) {
            main.set_sup(load_sections(&supplement, false)?);
        }
        let supplement = match main.sup.clone() {
            Some(supplement) => supplement,
            None => Dwarf::load(|_| Ok::<_, Error>(reader(Vec::new())))?.into(),
        };
        Ok(Self {
            image: image.id,
            owner: image.name.clone(),
            owner_path: image.path.clone(),
            machine: file.machine,
            search: image.search.clone(),
            mapped: file.bytes().clone(),
            files: vec![File::new(MAIN, main.into(), None), File::new(SUPPLEMENT, supplement, None)].into(),
            splits: RefCell::default(),
            package: OnceCell::new(),
            lines: OnceCell::new(),
            code_units: OnceCell::new(),
            types: RefCell::default(),
            damage_reported: Cell::new(false),
        })
    }

    fn file(&self, index: u32) -> Rc<File> {
        self.files.borrow()[index as usize].clone()
    }

    /// Passes a result on, and warns once if the information turns out to be damaged.
    fn checked<T>(&self, result: gimli::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && !self.damage_reported.replace(true)
        {
            let warning = Error::new(format!("the debug information of {} is damaged ({error})", self.owner));
            self.search.warn(warning.with_hint("rebuild or reinstall it; some types and lines are missing"));
        }
        result.ok()
    }

    /// The split-off half of a skeleton unit, from a `.dwp` package or a `.dwo` file.
    fn split_file(&self, id: DwoId, skeleton: &Rc<Unit>) -> Option<Rc<File>> {
        if let Some(known) = self.splits.borrow().get(&id) {
            return known.clone();
        }
        let parent = self.file(MAIN).dwarf.clone();
        let packaged = self.package().and_then(|package| package.find_cu(id, &parent).ok().flatten());
        let file = packaged.or_else(|| self.load_dwo(id, skeleton, &parent)).map(|dwarf| {
            let mut files = self.files.borrow_mut();
            let file = File::new(files.len() as u32, dwarf.into(), Some(skeleton.clone()));
            files.push(file.clone());
            file
        });
        self.splits.borrow_mut().insert(id, file.clone());
        file
    }

    fn package(&self) -> Option<&DwarfPackage<Reader>> {
        let load = || {
            let path = PathBuf::from(format!("{}.dwp", self.owner_path.display()));
            let candidates = self.search.split_candidates(&path, &self.owner_path);
            let (elf, _) = self.search.first_match(candidates, &self.owner, |_| true)?;
            DwarfPackage::load(|id| load_section(&elf, id, true), reader(Vec::new())).ok()
        };
        self.package.get_or_init(load).as_ref()
    }

    fn load_dwo(&self, id: DwoId, skeleton: &Unit, parent: &Dwarf<Reader>) -> Option<Dwarf<Reader>> {
        let name = die::text(&parent.attr_string(&skeleton.unit, skeleton.unit.dwo_name().ok()??).ok()?);
        let path = Path::new(&skeleton.unit.comp_dir.as_ref().map(die::text).unwrap_or_default()).join(name);
        let load = |elf: &Elf| {
            let mut dwarf = load_sections(elf, true).ok()?;
            dwarf.make_dwo(parent);
            let mut headers = dwarf.units().map_while(Result::ok);
            headers
                .any(|header| dwarf.unit(header).is_ok_and(|unit| unit.dwo_id == Some(id)))
                .then_some(dwarf)
        };
        let candidates = self.search.split_candidates(&path, &self.owner_path);
        let found = self.search.first_match(candidates, &self.owner, |elf| load(elf).is_some());
        if found.is_none() {
            self.search.warn_missing(&path.to_string_lossy(), &self.owner);
        }
        load(&found?.0)
    }
}
