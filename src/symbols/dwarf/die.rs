//! Units and their entries, and moving between them across files.

use super::{DebugInfo, MAIN, SUPPLEMENT};
use crate::model::{Language, language};
use crate::symbols::FileRange;
use crate::symbols::{Reader, names};
use gimli::{AttributeValue, DwAt, DwTag, Dwarf, UnitHeader, UnitOffset, UnitType};
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

/// Marks an offset as one into `.debug_types`.
const IN_TYPES: u64 = 1 << 63;

/// An entry's file, and its offset there.
pub type Key = (u32, u64);

pub fn text(bytes: &Reader) -> String {
    String::from_utf8_lossy(bytes.bytes()).into()
}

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
    start: u64,
    pub dwarf: Arc<Dwarf<Reader>>,
    pub unit: gimli::Unit<Reader>,
    /// For a split unit, the half that has the line table.
    pub skeleton: Option<Rc<Unit>>,
    outline: OnceCell<Vec<Node>>,
}

/// An entry's place in its unit's tree.
#[derive(Clone, Copy)]
pub struct Node {
    offset: usize,
    pub tag: DwTag,
    parent: Option<u32>,
}

#[derive(Clone)]
pub struct Die<'a> {
    pub debug: &'a DebugInfo,
    pub unit: Rc<Unit>,
    pub entry: gimli::DebuggingInformationEntry<Reader>,
}

impl DebugInfo {
    /// Each unit's offset and header, in order.
    pub(super) fn headers<'f>(&self, file: &'f File) -> &'f [(u64, UnitHeader<Reader>)] {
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

    pub(super) fn unit_containing(&self, file: &File, offset: u64) -> Option<Rc<Unit>> {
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

    pub(super) fn units_of(&self, file: Rc<File>) -> impl Iterator<Item = Rc<Unit>> {
        (0..self.headers(&file).len())
            .filter_map(move |i| self.unit_containing(&file, self.headers(&file)[i].0))
    }

    /// The units that hold what `unit` describes: itself, or those of its `.dwo` file.
    pub(super) fn full_units(&self, unit: Rc<Unit>) -> Vec<Rc<Unit>> {
        match unit.unit.dwo_id.filter(|_| unit.file == MAIN) {
            Some(id) => self.split_file(id, &unit).into_iter().flat_map(|file| self.units_of(file)).collect(),
            None => vec![unit],
        }
    }

    pub(super) fn die_at(&self, file: u32, offset: u64) -> Option<Die<'_>> {
        let unit = self.unit_containing(&self.file(file), offset)?;
        self.die_in(&unit, (offset - unit.start) as usize)
    }

    pub(super) fn die_in(&self, unit: &Rc<Unit>, offset: usize) -> Option<Die<'_>> {
        Some(Die {
            debug: self,
            entry: self.checked(unit.unit.entry(UnitOffset(offset)))?,
            unit: unit.clone(),
        })
    }

    fn outline<'u>(&self, unit: &'u Unit) -> &'u [Node] {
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
    pub(super) fn entries<'a>(&'a self, unit: Rc<Unit>, tags: &'a [DwTag]) -> impl Iterator<Item = Die<'a>> {
        (0..self.outline(&unit).len()).filter_map(move |index| {
            let node = Some(self.outline(&unit)[index]).filter(|node| tags.contains(&node.tag))?;
            self.die_in(&unit, node.offset)
        })
    }
}

impl<'a> Die<'a> {
    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn key(&self) -> Key {
        (self.unit.file, self.unit.start + self.entry.offset().0 as u64)
    }

    pub fn unit_ref(&self) -> gimli::UnitRef<'_, Reader> {
        self.unit.unit.unit_ref(&self.unit.dwarf)
    }

    pub fn value(&self, name: DwAt) -> Option<AttributeValue<Reader>> {
        self.entry.attr_value(name)
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.value(name)?.udata_value()
    }

    pub fn is_declaration(&self) -> bool {
        self.value(gimli::DW_AT_declaration) == Some(AttributeValue::Flag(true))
    }

    pub fn follow(&self, name: DwAt) -> Option<Self> {
        match self.value(name)? {
            AttributeValue::UnitRef(offset) => self.debug.die_in(&self.unit, offset.0),
            AttributeValue::DebugInfoRef(offset) => self.debug.die_at(self.unit.file, offset.0 as u64),
            AttributeValue::DebugInfoRefSup(offset) => self.debug.die_at(SUPPLEMENT, offset.0 as u64),
            AttributeValue::DebugTypesRef(signature) => {
                let file = self.debug.file(self.unit.file);
                self.debug.headers(&file).iter().find_map(|(start, header)| match header.type_() {
                    UnitType::Type { type_signature, type_offset }
                    | UnitType::SplitType { type_signature, type_offset }
                        if type_signature == signature =>
                    {
                        self.debug.die_at(file.index, start.wrapping_add(type_offset.0 as u64))
                    }
                    _ => None,
                })
            }
            _ => None,
        }
    }

    /// This entry, then those that it completes: an abstract origin, a declaration.
    pub fn lineage(&self) -> impl Iterator<Item = Self> + use<'a> {
        let origin = |die: &Self| {
            die.follow(gimli::DW_AT_abstract_origin).or_else(|| die.follow(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self.clone()), origin).take(8)
    }

    pub fn own_name(&self) -> Option<String> {
        self.unit_ref().attr_string(self.value(gimli::DW_AT_name)?).ok().as_ref().map(text)
    }

    pub fn name(&self) -> Option<String> {
        self.own_name().or_else(|| self.lineage().find_map(|die| die.own_name()))
    }

    pub fn type_entry(&self) -> Option<Self> {
        self.lineage().find_map(|die| die.follow(gimli::DW_AT_type))
    }

    fn node_index(&self) -> Option<usize> {
        self.debug.outline(&self.unit).binary_search_by_key(&self.entry.offset().0, |node| node.offset).ok()
    }

    pub fn parent(&self) -> Option<Self> {
        let outline = self.debug.outline(&self.unit);
        self.debug.die_in(&self.unit, outline[outline[self.node_index()?].parent? as usize].offset)
    }

    pub fn children(&self) -> Vec<Self> {
        let Some(index) = self.node_index() else { return Vec::new() };
        let after = self.debug.outline(&self.unit)[index + 1..].iter();
        let direct = after
            .take_while(|node| node.parent >= Some(index as u32))
            .filter(|n| n.parent == Some(index as u32));
        direct.filter_map(|node| self.debug.die_in(&self.unit, node.offset)).collect()
    }

    /// The function in whose source this is declared.
    pub fn enclosing_function(&self) -> Option<Self> {
        let mut outer = std::iter::successors(self.lineage().last()?.parent(), Self::parent);
        outer.find(|scope| scope.tag() == gimli::DW_TAG_subprogram)
    }

    /// The name with the namespaces and classes around its declaration.
    pub fn qualified_name(&self) -> Option<String> {
        use gimli::{DW_TAG_class_type, DW_TAG_namespace, DW_TAG_structure_type, DW_TAG_union_type};
        let mut name = self.name()?;
        for scope in std::iter::successors(self.lineage().last()?.parent(), Self::parent).take(32) {
            let is_scope = [
                gimli::DW_TAG_module,
                DW_TAG_namespace,
                DW_TAG_class_type,
                DW_TAG_structure_type,
                DW_TAG_union_type,
            ];
            if let Some(outer) = scope.own_name().filter(|_| is_scope.contains(&scope.tag())) {
                name = format!("{outer}::{name}");
            }
        }
        Some(name)
    }

    pub fn ranges(&self) -> Vec<FileRange> {
        let ranges = self.unit_ref().die_ranges(&self.entry).into_iter();
        let ranges = ranges.flat_map(|mut ranges| std::iter::from_fn(move || ranges.next().ok()?));
        // The linker leaves code that it discarded at address 0 or 1.
        let kept = ranges.filter(|range| range.begin > 1 && range.end > range.begin);
        kept.map(|range| FileRange { start: range.begin, len: range.end - range.begin }).collect()
    }

    pub fn declared_in(&self) -> Option<String> {
        self.lineage().find_map(|die| {
            let AttributeValue::FileIndex(index) = die.value(gimli::DW_AT_decl_file)? else { return None };
            die.unit.skeleton.as_ref().unwrap_or(&die.unit).file_path(index)
        })
    }

    pub fn language(&self) -> &'static dyn Language {
        let root =
            self.debug.outline(&self.unit).first().and_then(|it| self.debug.die_in(&self.unit, it.offset));
        language::numbered(match root.and_then(|root| root.value(gimli::DW_AT_language)) {
            Some(AttributeValue::Language(number)) => Some(number),
            _ => None,
        })
    }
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
