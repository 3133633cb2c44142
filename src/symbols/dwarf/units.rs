//! The files that hold one image's DWARF, and their units, each parsed when it is first needed.

use super::die::{self, Die, text};
use crate::model::{Error, Result};
use crate::symbols::{Elf, FileRange, Image, Machine, Reader, Search, names, reader};
use crate::sys::Blob;
use gimli::{DwTag, Dwarf, DwarfPackage, DwoId, SectionId, UnitHeader, UnitOffset};
use rustc_hash::FxHashMap;
use std::cell::{Cell, OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

pub const MAIN: u32 = 0;
pub const SUPPLEMENT: u32 = 1;

/// Marks an offset as one into `.debug_types`.
const IN_TYPES: u64 = 1 << 63;

pub struct File {
    pub index: u32,
    pub dwarf: Arc<Dwarf<Reader>>,
    skeleton: Option<Rc<Unit>>,
    headers: OnceCell<Vec<(u64, UnitHeader<Reader>)>>,
    units: RefCell<FxHashMap<u64, Option<Rc<Unit>>>>,
}

impl File {
    pub fn new(index: u32, dwarf: Arc<Dwarf<Reader>>, skeleton: Option<Rc<Unit>>) -> Rc<Self> {
        Rc::new(Self { index, dwarf, skeleton, headers: OnceCell::new(), units: RefCell::default() })
    }
}

pub struct Unit {
    pub file: u32,
    pub start: u64,
    pub dwarf: Arc<Dwarf<Reader>>,
    pub unit: gimli::Unit<Reader>,
    /// For a split unit, the half that has the line table.
    pub skeleton: Option<Rc<Unit>>,
    outline: OnceCell<Vec<Node>>,
}

/// An entry's place in its unit's tree.
#[derive(Clone, Copy)]
pub struct Node {
    pub offset: usize,
    pub tag: DwTag,
    pub parent: Option<u32>,
}

impl Unit {
    pub fn file_path(&self, index: u64) -> Option<String> {
        let header = self.unit.line_program.as_ref()?.header();
        let string = |value| self.dwarf.attr_string(&self.unit, value).ok().as_ref().map(text);
        let file = header.file(index)?;
        let mut path = std::path::PathBuf::from(self.unit.comp_dir.as_ref().map(text).unwrap_or_default());
        path.extend(file.directory(header).filter(|_| file.directory_index() != 0).and_then(string));
        path.push(string(file.path_name())?);
        Some(names::tidy_path(&path.to_string_lossy()))
    }
}

pub struct Units {
    pub image: u32,
    pub machine: Machine,
    owner: String,
    owner_path: PathBuf,
    search: Search,
    mapped: Blob,
    /// The main file, dwz's supplement (empty if there is none), then each `.dwo` that was needed.
    files: RefCell<Vec<Rc<File>>>,
    splits: RefCell<FxHashMap<DwoId, Option<Rc<File>>>>,
    package: OnceCell<Option<DwarfPackage<Reader>>>,
    by_code: OnceCell<Vec<(FileRange, Rc<Unit>)>>,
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

impl Units {
    pub fn load(image: &Image, file: &Elf, path: &Path) -> Result<Self> {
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
            by_code: OnceCell::new(),
            damage_reported: Cell::new(false),
        })
    }

    pub fn file(&self, index: u32) -> Rc<File> {
        self.files.borrow()[index as usize].clone()
    }

    /// Passes a result on, and warns once if the information turns out to be damaged.
    pub fn checked<T>(&self, result: gimli::Result<T>) -> Option<T> {
        if let Err(error) = &result
            && !self.damage_reported.replace(true)
        {
            let warning = Error::new(format!("the debug information of {} is damaged ({error})", self.owner));
            self.search.warn(warning.with_hint("rebuild or reinstall it; some types and lines are missing"));
        }
        result.ok()
    }

    /// The split-off half of a skeleton unit, from a `.dwp` package or a `.dwo` file.
    pub fn split_file(&self, id: DwoId, skeleton: &Rc<Unit>) -> Option<Rc<File>> {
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

    /// Gives back the memory that reading the mapped file has taken.
    pub fn release_pages(&self) {
        self.mapped.release_pages();
    }

    /// Tells the user that `what` is being read, if `work` takes long.
    pub fn reading<T>(&self, what: &str, work: impl FnOnce() -> T) -> T {
        self.search.activity.during(format!("reading {what} of {}", self.owner), work)
    }

    /// The units of the main file that have code at `pc`.
    pub fn with_code_at(&self, pc: u64) -> impl Iterator<Item = Rc<Unit>> {
        let by_code = self.by_code.get_or_init(|| {
            let mut all = Vec::new();
            for unit in self.units_of(self.file(MAIN)) {
                let Ok(mut ranges) = unit.dwarf.unit_ranges(&unit.unit) else { continue };
                while let Ok(Some(range)) = ranges.next() {
                    let code = FileRange { start: range.begin, len: range.end.saturating_sub(range.begin) };
                    all.push((code, unit.clone()));
                }
            }
            all
        });
        by_code.iter().filter(move |(code, _)| code.contains(pc)).map(|(_, unit)| unit.clone())
    }

    /// Each unit's offset and header, in order.
    pub fn headers<'f>(&self, file: &'f File) -> &'f [(u64, UnitHeader<Reader>)] {
        file.headers.get_or_init(|| {
            let mut headers = Vec::new();
            for header in file.dwarf.units().map_while(|header| self.checked(header)) {
                headers.push((header.offset().0 as u64, header));
                if headers.len() % 256 == 0 {
                    self.mapped.release_pages();
                }
            }
            let types = file.dwarf.type_units().map_while(|header| self.checked(header));
            headers.extend(types.map(|header| (header.offset().0 as u64 | IN_TYPES, header)));
            headers
        })
    }

    pub fn unit_containing(&self, file: &File, offset: u64) -> Option<Rc<Unit>> {
        let headers = self.headers(file);
        let (start, header) = headers[..headers.partition_point(|&(start, _)| start <= offset)].last()?;
        let parse = || {
            let mut unit = self.checked(file.dwarf.unit(header.clone()))?;
            if let Some(skeleton) = &file.skeleton {
                unit.copy_relocated_attributes(&skeleton.unit);
            }
            let (dwarf, skeleton) = (file.dwarf.clone(), file.skeleton.clone());
            Some(Rc::new(Unit {
                file: file.index,
                start: *start,
                dwarf,
                unit,
                skeleton,
                outline: OnceCell::new(),
            }))
        };
        file.units.borrow_mut().entry(*start).or_insert_with(parse).clone()
    }

    pub fn units_of(&self, file: Rc<File>) -> impl Iterator<Item = Rc<Unit>> {
        (0..self.headers(&file).len())
            .filter_map(move |i| self.unit_containing(&file, self.headers(&file)[i].0))
    }

    /// The units that hold what `unit` describes: itself, or those of its `.dwo` file.
    pub fn full_units(&self, unit: Rc<Unit>) -> Vec<Rc<Unit>> {
        match unit.unit.dwo_id.filter(|_| unit.file == MAIN) {
            Some(id) => self.split_file(id, &unit).into_iter().flat_map(|file| self.units_of(file)).collect(),
            None => vec![unit],
        }
    }

    pub fn die_at(&self, file: u32, offset: u64) -> Option<Die<'_>> {
        let unit = self.unit_containing(&self.file(file), offset)?;
        self.die_in(&unit, (offset - unit.start) as usize)
    }

    pub fn die_in(&self, unit: &Rc<Unit>, offset: usize) -> Option<Die<'_>> {
        Some(Die {
            units: self,
            entry: self.checked(unit.unit.entry(UnitOffset(offset)))?,
            unit: unit.clone(),
        })
    }

    pub fn outline<'u>(&self, unit: &'u Unit) -> &'u [Node] {
        let read = |nodes: &mut Vec<Node>| {
            let (mut entries, mut parents) = (unit.unit.entries_raw(None)?, Vec::new());
            while !entries.is_empty() {
                let offset = entries.next_offset().0;
                let Some(abbreviation) = entries.read_abbreviation()? else {
                    parents.pop();
                    continue;
                };
                entries.skip_attributes(abbreviation.attributes())?;
                nodes.push(Node { offset, tag: abbreviation.tag(), parent: parents.last().copied() });
                parents.extend(abbreviation.has_children().then_some(nodes.len() as u32 - 1));
            }
            Ok(())
        };
        unit.outline.get_or_init(|| {
            let mut nodes = Vec::new();
            self.checked(read(&mut nodes));
            nodes
        })
    }

    /// Every entry of `unit` that has one of `tags`.
    pub fn entries<'a>(&'a self, unit: Rc<Unit>, tags: &'a [DwTag]) -> impl Iterator<Item = Die<'a>> {
        (0..self.outline(&unit).len()).filter_map(move |index| {
            let node = Some(self.outline(&unit)[index]).filter(|node| tags.contains(&node.tag))?;
            self.die_in(&unit, node.offset)
        })
    }
}

pub fn distinct(units: impl Iterator<Item = Rc<Unit>>) -> impl Iterator<Item = Rc<Unit>> {
    let mut seen = rustc_hash::FxHashSet::default();
    units.filter(move |unit| seen.insert(Rc::as_ptr(unit)))
}
