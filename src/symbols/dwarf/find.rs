//! Finds variables, types and enumerators by scanning for their bytes.

use super::die::{Die, File, Unit};
use super::{DebugInfo, Location, MAIN, SUPPLEMENT};
use crate::model::{Input, SizeSource, Term, Type};
use crate::symbols::{Entry, Machine, Reader, SymbolKind, names};
use gimli::Section;
use memchr::memmem;
use std::rc::Rc;
use std::sync::Arc;

/// How much of a mapped file a scan keeps resident.
const SCAN_STEP: usize = 16 << 20;

pub struct Variable {
    pub ty: Arc<Type>,
    pub file: Option<String>,
    /// For a function's static, the function.
    pub function: Option<String>,
}

pub enum Owner {
    File,
    Function(String),
    /// With its name, if it has one.
    Record(Option<String>),
}

impl DebugInfo {
    /// The offsets at which `needle` occurs in `section`.
    fn scan(&self, section: &Reader, needle: Vec<u8>) -> impl Iterator<Item = usize> + use<'_> {
        let section = section.clone();
        (0..section.bytes().len()).step_by(SCAN_STEP).flat_map(move |start| {
            let bytes = &section.bytes()[start..];
            let window = &bytes[..bytes.len().min(SCAN_STEP + needle.len() - 1)];
            let found: Vec<usize> = memmem::find_iter(window, &needle).map(|offset| start + offset).collect();
            if section.bytes().len() > SCAN_STEP {
                self.mapped.release_pages();
            }
            found
        })
    }

    /// The units of `file` whose entries contain `needle`.
    pub(super) fn units_with(&self, file: Rc<File>, needle: Vec<u8>) -> impl Iterator<Item = Rc<Unit>> {
        let found = self.scan(file.dwarf.debug_info.reader(), needle);
        found.filter_map(move |offset| self.unit_containing(&file, offset as u64))
    }

    /// The units whose part of an indexed table, which starts at `base`, contains `needle`.
    fn units_indexing(
        &self,
        table: &Reader,
        needle: Vec<u8>,
        base: fn(&Unit) -> usize,
    ) -> impl Iterator<Item = Rc<Unit>> + use<'_> {
        self.scan(table, needle).filter_map(move |offset| {
            let before = self.units_of(self.file(MAIN)).filter(|unit| base(unit) <= offset);
            before.max_by_key(|unit| (base(unit), unit.unit.dwo_id.is_some()))
        })
    }

    /// The units that may have an entry called `name`, each once.
    pub(super) fn units_naming(&self, name: &str) -> impl Iterator<Item = Rc<Unit>> + use<'_> {
        let (main, supplement) = (self.file(MAIN), self.file(SUPPLEMENT));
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
        let all = direct.chain(indexed).chain(everything.flat_map(|file| self.units_of(file)));
        distinct(all.flat_map(|unit| self.full_units(unit)))
    }

    fn has_split_units(&self) -> bool {
        let main = self.file(MAIN);
        !main.dwarf.debug_addr.reader().bytes().is_empty()
            && self.units_of(main).any(|unit| unit.unit.dwo_id.is_some())
    }

    pub fn variable_at(&self, symbol: &Entry) -> Option<Variable> {
        let main = self.file(MAIN);
        let word = usize::from(self.headers(&main).first()?.1.address_size()).min(8);
        let address = symbol.addr.to_le_bytes()[..word].to_vec();
        let name = names::last_component(&names::readable(&symbol.name));
        let (units, wanted): (Box<dyn Iterator<Item = Rc<Unit>>>, _) =
            if symbol.kind == SymbolKind::ThreadLocal {
                let name = name.rsplit('.').next().unwrap_or(&name);
                (Box::new(self.units_naming(name)), Term::Input(Input::ThreadPointer).plus(symbol.addr))
            } else {
                let direct = self.units_with(main.clone(), [&[gimli::DW_OP_addr.0][..], &address].concat());
                let indexed = self
                    .units_indexing(main.dwarf.debug_addr.reader(), address, |unit| unit.unit.addr_base.0);
                // Elsewhere, variables are merged into one block, and each is given as an offset from that.
                let merged = (self.machine != Machine::X86_64).then_some(name.clone()).into_iter();
                let merged = merged.flat_map(|name| self.units_naming(&name));
                (
                    Box::new(distinct(direct.chain(indexed).flat_map(|u| self.full_units(u)).chain(merged))),
                    Term::Const(symbol.addr),
                )
            };
        let is_there =
            |die: &Die| matches!(die.fixed_location(), Some(Location::Memory(addr)) if addr == wanted);
        // Variables of no size, and aliases, share an address; the one of this name is best.
        let mut other = None;
        for die in units.flat_map(|unit| self.entries(unit, &[gimli::DW_TAG_variable])).filter(is_there) {
            let Some(variable) = self.variable(&die) else { continue };
            if die.name().is_some_and(|own| name.ends_with(&own)) {
                return Some(variable);
            }
            let is_alias = variable.ty.size == symbol.size && symbol.size_source == SizeSource::Elf;
            other = other.or(is_alias.then_some(variable));
        }
        other
    }

    /// The variable `name`, if the compiler has split it up or shrunk it into the symbols at `addresses`.
    pub fn rearranged(&self, name: &str, addresses: &[u64]) -> Option<(Arc<Type>, Location)> {
        self.named(name, &[gimli::DW_TAG_variable]).find_map(|die| {
            let location = die.fixed_location().filter(|it| !matches!(it, Location::Memory(_)))?;
            addresses
                .iter()
                .all(|&addr| location.starts_at(addr))
                .then_some((self.variable(&die)?.ty, location))
        })
    }

    fn variable(&self, die: &Die) -> Option<Variable> {
        let function = die.enclosing_function().and_then(|function| function.name());
        Some(Variable { ty: self.build_type(&die.type_entry()?, 0)?, file: die.declared_in(), function })
    }

    pub(super) fn named<'a>(
        &'a self,
        name: &str,
        tags: &'a [gimli::DwTag],
    ) -> impl Iterator<Item = Die<'a>> + use<'a> {
        let (last, name) = (names::last_component(name), name.to_owned());
        let entries = self.units_naming(&last).flat_map(move |unit| self.entries(unit, tags));
        entries.filter(move |die| {
            die.name().is_some_and(|own| own.starts_with(&last))
                && die.qualified_name().is_some_and(|qualified| names::fit(&qualified, &name).is_some())
        })
    }

    /// The type with which a variable is declared here, wherever it is defined.
    pub fn declared_type(&self, name: &str) -> Option<Arc<Type>> {
        let is_external = |die: &Die| die.value(gimli::DW_AT_external).is_some();
        let die = self.named(name, &[gimli::DW_TAG_variable]).find(is_external)?;
        self.build_type(&die.type_entry()?, 0)
    }

    /// Symbols for the variables and functions called `name`, where the symbol table has lost them.
    pub fn entries_named(&self, name: &str) -> Vec<Entry> {
        let entry = |die: Die| {
            let (kind, addr, size) = match die.fixed_location() {
                Some(Location::Memory(Term::Const(addr @ 2..))) => {
                    (SymbolKind::Data, addr, self.variable(&die)?.ty.size)
                }
                _ => die.ranges().first().map(|code| (SymbolKind::Function, code.start, code.len))?,
            };
            Some(Entry {
                name: die.qualified_name()?.into(),
                addr,
                size,
                size_source: SizeSource::Dwarf,
                kind,
                global: false,
                weak: false,
                exported: false,
                superseded: false,
                file: None,
            })
        };
        let mut entries: Vec<Entry> =
            self.named(name, &[gimli::DW_TAG_variable, gimli::DW_TAG_subprogram]).filter_map(entry).collect();
        // Each procedure that uses a common block describes its variables again.
        entries.sort_by_key(|entry| entry.addr);
        entries.dedup_by_key(|entry| entry.addr);
        entries
    }

    /// What each variable, parameter or member called `name` belongs to.
    pub fn owners_of(&self, name: &str) -> impl Iterator<Item = Owner> + use<'_> {
        let owner = |die: Die| {
            let parent = die.parent()?;
            if die.tag() == gimli::DW_TAG_member {
                return Some(Owner::Record(parent.qualified_name()));
            }
            match die.enclosing_function() {
                Some(function) => function.qualified_name().map(Owner::Function),
                None => {
                    (die.tag() == gimli::DW_TAG_variable && parent.parent().is_none()).then_some(Owner::File)
                }
            }
        };
        self.named(name, &[gimli::DW_TAG_variable, gimli::DW_TAG_formal_parameter, gimli::DW_TAG_member])
            .filter(|die| !die.is_declaration())
            .filter_map(owner)
    }

    /// `keyword` is `struct`, `class`, `union` or `enum`, if the user wrote one.
    pub fn named_type(&self, keyword: Option<&str>, name: &str) -> Option<Arc<Type>> {
        self.definition_of(keyword, name).and_then(|die| self.build_type(&die, 0))
    }

    pub(super) fn definition_of(&self, keyword: Option<&str>, name: &str) -> Option<Die<'_>> {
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

    pub fn enumerator(&self, name: &str) -> Option<(Arc<Type>, i128)> {
        let last = names::last_component(name);
        let entries =
            self.units_naming(&last).flat_map(|unit| self.entries(unit, &[gimli::DW_TAG_enumerator]));
        entries.filter(|die| die.own_name().as_ref() == Some(&last)).find_map(|die| {
            let parent = die.parent()?;
            let scoped = parent.qualified_name().map(|scope| format!("{scope}::{last}"));
            let fits = [scoped, die.qualified_name()]
                .into_iter()
                .flatten()
                .any(|full| names::fit(&full, name).is_some());
            self.build_type(&parent, 0).filter(|_| fits)?.enumerator(&last)
        })
    }
}

pub fn distinct(units: impl Iterator<Item = Rc<Unit>>) -> impl Iterator<Item = Rc<Unit>> {
    let mut seen = rustc_hash::FxHashSet::default();
    units.filter(move |unit| seen.insert(Rc::as_ptr(unit)))
}
