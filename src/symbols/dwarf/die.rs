//! A debugging information entry (DIE), and navigation from it.
//!
//! A [`Die`] carries its unit and the image's [`Units`], so it can follow a reference into another unit, into
//! dwz's supplement or to a type signature, and can find its parent and its children. A missing or damaged
//! attribute gives `None`. Walks along references are bounded, because a damaged file may have cycles.

use super::units::{SUPPLEMENT, Unit, Units};
use crate::model::{Language, language};
use crate::symbols::{ElfBytes, FileRange};
use gimli::constants::*;
use gimli::{AttributeValue, UnitType};
use std::rc::Rc;

/// Identifies an entry within an image, by the index of its file and its offset there.
pub type DieKey = (u32, u64);

pub fn text(bytes: &ElfBytes) -> String {
    String::from_utf8_lossy(bytes.bytes()).into()
}

/// The value of a constant attribute, whether its form is signed or unsigned.
pub fn integer(value: &AttributeValue<ElfBytes>) -> Option<i128> {
    value.udata_value().map(i128::from).or(value.sdata_value().map(i128::from))
}

#[derive(Clone)]
pub struct Die<'a> {
    pub units: &'a Units,
    pub unit: Rc<Unit>,
    pub entry: gimli::DebuggingInformationEntry<ElfBytes>,
}

impl<'a> Die<'a> {
    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn key(&self) -> DieKey {
        (self.unit.file, self.unit.start + self.entry.offset().0 as u64)
    }

    pub fn unit_ref(&self) -> gimli::UnitRef<'_, ElfBytes> {
        self.unit.unit.unit_ref(&self.unit.dwarf)
    }

    pub fn value(&self, name: DwAt) -> Option<AttributeValue<ElfBytes>> {
        self.entry.attr_value(name)
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.value(name).is_some()
    }

    /// The value of a constant attribute, unless it is negative.
    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.value(name)?.udata_value()
    }

    /// The low 64 bits of a constant attribute, in two's complement if it is negative.
    pub fn bits(&self, name: DwAt) -> Option<u64> {
        Some(integer(&self.value(name)?)? as u64)
    }

    pub fn address(&self, name: DwAt) -> Option<u64> {
        self.unit_ref().attr_address(self.value(name)?).ok()?
    }

    fn string(&self, name: DwAt) -> Option<String> {
        self.unit_ref().attr_string(self.value(name)?).ok().as_ref().map(text)
    }

    pub fn is_declaration(&self) -> bool {
        self.value(DW_AT_declaration) == Some(AttributeValue::Flag(true))
    }

    /// The entry that the attribute `name` refers to.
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

    /// This entry, followed by the entries from which it inherits attributes through `DW_AT_abstract_origin`
    /// or `DW_AT_specification`. The last of them is the original declaration.
    pub fn lineage(&self) -> impl Iterator<Item = Self> + use<'a> {
        let origin =
            |die: &Self| die.follow(DW_AT_abstract_origin).or_else(|| die.follow(DW_AT_specification));
        std::iter::successors(Some(self.clone()), origin).take(8)
    }

    /// The name on this entry itself. [`name`](Self::name) also finds an inherited one.
    pub fn own_name(&self) -> Option<String> {
        self.string(DW_AT_name)
    }

    pub fn name(&self) -> Option<String> {
        self.own_name().or_else(|| self.lineage().find_map(|die| die.own_name()))
    }

    pub fn type_entry(&self) -> Option<Self> {
        self.lineage().find_map(|die| die.follow(DW_AT_type))
    }

    fn node_index(&self) -> Option<usize> {
        self.units.outline(&self.unit).binary_search_by_key(&self.entry.offset().0, |node| node.offset).ok()
    }

    pub fn parent(&self) -> Option<Self> {
        let outline = self.units.outline(&self.unit);
        self.units.die_in(&self.unit, outline[outline[self.node_index()?].parent? as usize].offset)
    }

    /// The entries that enclose this one, innermost first.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<'a> {
        std::iter::successors(self.parent(), Self::parent)
    }

    pub fn children(&self) -> Vec<Self> {
        let Some(index) = self.node_index() else { return Vec::new() };
        let after = self.units.outline(&self.unit)[index + 1..].iter();
        let parent = Some(index as u32);
        let direct = after.take_while(|node| node.parent >= parent).filter(|node| node.parent == parent);
        direct.filter_map(|node| self.units.die_in(&self.unit, node.offset)).collect()
    }

    /// The function in whose source this entry is declared, even if the entry is part of an inlined copy.
    pub fn enclosing_function(&self) -> Option<Self> {
        self.lineage().last()?.ancestors().find(|scope| scope.tag() == DW_TAG_subprogram)
    }

    /// The entry's name, prefixed with the modules, namespaces and classes around its declaration.
    pub fn qualified_name(&self) -> Option<String> {
        const SCOPES: [DwTag; 5] =
            [DW_TAG_module, DW_TAG_namespace, DW_TAG_class_type, DW_TAG_structure_type, DW_TAG_union_type];
        let name = self.name()?;
        let scopes =
            self.lineage().last()?.ancestors().take(32).filter(|scope| SCOPES.contains(&scope.tag()));
        Some(
            scopes
                .filter_map(|scope| scope.own_name())
                .fold(name, |inner, outer| format!("{outer}::{inner}")),
        )
    }

    /// The addresses of the entry's code.
    pub fn ranges(&self) -> Vec<FileRange> {
        let ranges = self.unit_ref().die_ranges(&self.entry).into_iter();
        let ranges = ranges.flat_map(|mut ranges| std::iter::from_fn(move || ranges.next().ok()?));
        // The linker leaves code that it discarded at address 0 or 1.
        let kept = ranges.filter(|range| range.begin > 1 && range.end > range.begin);
        kept.map(|range| FileRange::between(range.begin, range.end)).collect()
    }

    /// The path of the source file that declares the entry.
    pub fn declared_in(&self) -> Option<String> {
        self.lineage().find_map(|die| {
            let AttributeValue::FileIndex(index) = die.value(DW_AT_decl_file)? else { return None };
            die.unit.skeleton.as_ref().unwrap_or(&die.unit).file_path(index)
        })
    }

    /// The entry of the unit itself.
    fn root(&self) -> Option<Self> {
        self.units.die_in(&self.unit, self.units.outline(&self.unit).first()?.offset)
    }

    pub fn is_from_gcc(&self) -> bool {
        let producer = self.root().and_then(|root| root.string(DW_AT_producer));
        producer.is_some_and(|name| name.starts_with("GNU "))
    }

    /// The source language of the entry's unit.
    pub fn language(&self) -> &'static dyn Language {
        language::numbered(match self.root().and_then(|root| root.value(DW_AT_language)) {
            Some(AttributeValue::Language(number)) => Some(number),
            _ => None,
        })
    }
}
