//! Finds entries by scanning the sections for the bytes that they must contain.

use super::die::Die;
use super::units::{File, MAIN, SUPPLEMENT, Unit, Units, distinct};
use crate::symbols::{Reader, names};
use gimli::Section;
use memchr::memmem;
use std::rc::Rc;

/// How much of a mapped file a scan keeps resident.
const SCAN_STEP: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Scanner<'a>(pub &'a Units);

impl<'a> Scanner<'a> {
    /// The offsets at which `needle` occurs in `section`.
    fn scan(self, section: &Reader, needle: Vec<u8>) -> impl Iterator<Item = usize> + use<'a> {
        let section = section.clone();
        (0..section.bytes().len()).step_by(SCAN_STEP).flat_map(move |start| {
            let bytes = &section.bytes()[start..];
            let window = &bytes[..bytes.len().min(SCAN_STEP + needle.len() - 1)];
            let found: Vec<usize> = memmem::find_iter(window, &needle).map(|offset| start + offset).collect();
            if section.bytes().len() > SCAN_STEP {
                self.0.release_pages();
            }
            found
        })
    }

    /// The units of `file` whose entries contain `needle`.
    pub fn units_with(self, file: Rc<File>, needle: Vec<u8>) -> impl Iterator<Item = Rc<Unit>> + use<'a> {
        let found = self.scan(file.dwarf.debug_info.reader(), needle);
        found.filter_map(move |offset| self.0.unit_containing(&file, offset as u64))
    }

    /// The units whose part of an indexed table, which starts at `base`, contains `needle`.
    pub fn units_indexing(
        self,
        table: &Reader,
        needle: Vec<u8>,
        base: fn(&Unit) -> usize,
    ) -> impl Iterator<Item = Rc<Unit>> + use<'a> {
        self.scan(table, needle).filter_map(move |offset| {
            let before = self.0.units_of(self.0.file(MAIN)).filter(|unit| base(unit) <= offset);
            before.max_by_key(|unit| (base(unit), unit.unit.dwo_id.is_some()))
        })
    }

    /// The units that may have an entry called `name`, each once.
    pub fn units_naming(self, name: &str) -> impl Iterator<Item = Rc<Unit>> + use<'a> {
        let (main, supplement) = (self.0.file(MAIN), self.0.file(SUPPLEMENT));
        // Template arguments may follow a name, so it need not end the string.
        let spellings = [format!("{name}\0").into_bytes(), format!("{name}<").into_bytes()];
        let mut references: Vec<Vec<u8>> = Vec::new();
        for (file, spelling) in
            [&main, &supplement].into_iter().flat_map(|f| spellings.iter().map(move |s| (f, s)))
        {
            let offsets = self.scan(file.dwarf.debug_str.reader(), spelling.clone());
            references.extend(offsets.map(|offset| (offset as u32).to_le_bytes().to_vec()));
        }
        let scan_pays = references.len() <= 16 && main.dwarf.debug_types.reader().bytes().is_empty();
        references.truncate(if scan_pays { usize::MAX } else { 0 });
        let (string_offsets, is_split) =
            (main.dwarf.debug_str_offsets.reader().clone(), self.has_split_units());
        let indexed = references.clone().into_iter().flat_map(move |reference| {
            self.units_indexing(&string_offsets, reference, |unit| unit.unit.str_offsets_base.0)
        });
        let files = [main, supplement];
        let everything = files.clone().into_iter().filter(move |_| !scan_pays || is_split);
        let direct = references.into_iter().chain(spellings).flat_map(move |needle| {
            files.clone().into_iter().flat_map(move |file| self.units_with(file, needle.clone()))
        });
        let all = direct.chain(indexed).chain(everything.flat_map(move |file| self.0.units_of(file)));
        distinct(all.flat_map(move |unit| self.0.full_units(unit)))
    }

    fn has_split_units(self) -> bool {
        let main = self.0.file(MAIN);
        !main.dwarf.debug_addr.reader().bytes().is_empty()
            && self.0.units_of(main).any(|unit| unit.unit.dwo_id.is_some())
    }

    pub fn named(self, name: &str, tags: &'a [gimli::DwTag]) -> impl Iterator<Item = Die<'a>> + use<'a> {
        let (last, name) = (names::last_component(name), name.to_owned());
        let entries = self.units_naming(&last).flat_map(move |unit| self.0.entries(unit, tags));
        entries.filter(move |die| {
            die.name().is_some_and(|own| own.starts_with(&last))
                && die.qualified_name().is_some_and(|qualified| names::fit(&qualified, &name).is_some())
        })
    }

    pub fn definition_of(self, keyword: Option<&str>, name: &str) -> Option<Die<'a>> {
        static TAGS: [gimli::DwTag; 6] = [
            gimli::DW_TAG_structure_type,
            gimli::DW_TAG_class_type,
            gimli::DW_TAG_union_type,
            gimli::DW_TAG_enumeration_type,
            gimli::DW_TAG_typedef,
            gimli::DW_TAG_base_type,
        ];
        let tags = match keyword {
            Some("enum") => &TAGS[3..4],
            Some(_) => &TAGS[..3],
            None => &TAGS[..],
        };
        self.named(name, tags).find(|die| !die.is_declaration())
    }
}
