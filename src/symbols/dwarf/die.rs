//! An entry, and the ways from it to others, across units and files.

use super::units::{SUPPLEMENT, Unit, Units};
use crate::model::{Language, language};
use crate::symbols::{FileRange, Reader};
use gimli::{AttributeValue, DwAt, DwTag, UnitType};
use std::rc::Rc;

/// An entry's file, and its offset there.
pub type Key = (u32, u64);

pub fn text(bytes: &Reader) -> String {
    String::from_utf8_lossy(bytes.bytes()).into()
}

#[derive(Clone)]
pub struct Die<'a> {
    pub units: &'a Units,
    pub unit: Rc<Unit>,
    pub entry: gimli::DebuggingInformationEntry<Reader>,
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
            AttributeValue::UnitRef(offset) => self.units.die_in(&self.unit, offset.0),
            AttributeValue::DebugInfoRef(offset) => self.units.die_at(self.unit.file, offset.0 as u64),
            AttributeValue::DebugInfoRefSup(offset) => self.units.die_at(SUPPLEMENT, offset.0 as u64),
            AttributeValue::DebugTypesRef(signature) => {
                let file = self.units.file(self.unit.file);
                self.units.headers(&file).iter().find_map(|(start, header)| match header.type_() {
                    UnitType::Type { type_signature, type_offset }
                    | UnitType::SplitType { type_signature, type_offset }
                        if type_signature == signature =>
                    {
                        self.units.die_at(file.index, start.wrapping_add(type_offset.0 as u64))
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
        self.units.outline(&self.unit).binary_search_by_key(&self.entry.offset().0, |node| node.offset).ok()
    }

    pub fn parent(&self) -> Option<Self> {
        let outline = self.units.outline(&self.unit);
        self.units.die_in(&self.unit, outline[outline[self.node_index()?].parent? as usize].offset)
    }

    pub fn children(&self) -> Vec<Self> {
        let Some(index) = self.node_index() else { return Vec::new() };
        let after = self.units.outline(&self.unit)[index + 1..].iter();
        let direct = after
            .take_while(|node| node.parent >= Some(index as u32))
            .filter(|n| n.parent == Some(index as u32));
        direct.filter_map(|node| self.units.die_in(&self.unit, node.offset)).collect()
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

    fn root(&self) -> Option<Self> {
        self.units.die_in(&self.unit, self.units.outline(&self.unit).first()?.offset)
    }

    pub fn is_from_gcc(&self) -> bool {
        let producer = |root: Self| root.unit_ref().attr_string(root.value(gimli::DW_AT_producer)?).ok();
        self.root().and_then(producer).is_some_and(|name| name.bytes().starts_with(b"GNU "))
    }

    pub fn language(&self) -> &'static dyn Language {
        language::numbered(match self.root().and_then(|root| root.value(gimli::DW_AT_language)) {
            Some(AttributeValue::Language(number)) => Some(number),
            _ => None,
        })
    }
}
