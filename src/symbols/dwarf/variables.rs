//! Finds the DWARF of variables with static storage: globals, statics and thread-locals.
//!
//! The usual lookup starts from a symbol. It scans for the units that contain the symbol's address, and
//! compares the locations of their variables with it, so variables of the same name are never confused. The
//! lookups by name are for variables that have no symbol of their own.

use super::die::Die;
use super::expression::{Location, fixed_location};
use super::types::DwarfTypes;
use super::units::{MAIN, Unit, Units, distinct};
use crate::model::{Input, SizeSource, Term, Type};
use crate::symbols::{ElfMachine, SymbolEntry, SymbolKind, names};
use gimli::Section;
use gimli::constants::*;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// What DWARF says about one variable.
pub struct StaticVariable {
    pub ty: Arc<Type>,
    /// The source file that declares the variable.
    pub file: Option<String>,
    /// For a static variable of a function, the name of that function.
    pub function: Option<String>,
}

/// The scope in which a name is declared.
pub enum NameOwner {
    /// The top level of a source file.
    File,
    Function(String),
    /// A struct, class or union, with its name if it has one.
    Record(Option<String>),
}

/// Looks up the static variables of one image.
pub struct StaticVariables {
    units: Rc<Units>,
    types: Rc<DwarfTypes>,
    index: RefCell<AddressIndex>,
}

/// The variables of the units that lookups by address have read so far. With this index, thousands of
/// lookups in one unit decode its entries only once.
#[derive(Default)]
struct AddressIndex {
    /// The units in the index. Each unit is parsed once and kept, so its pointer identifies it.
    units: FxHashSet<*const Unit>,
    /// For each address, the unit and offset of each variable that lies there.
    variables: FxHashMap<Term, SmallVec<[EntryInUnit; 1]>>,
}

type EntryInUnit = (Rc<Unit>, usize);

impl StaticVariables {
    pub(super) fn new(units: Rc<Units>, types: Rc<DwarfTypes>) -> Self {
        Self { units, types, index: RefCell::default() }
    }

    /// The variable that `symbol` stands for.
    pub fn at(&self, symbol: &SymbolEntry) -> Option<StaticVariable> {
        let name = names::last_component(&names::readable(&symbol.name));
        if symbol.kind == SymbolKind::ThreadLocal {
            // A TLS offset is a small number that occurs everywhere, so the scan is for the name.
            let units = self.units.units_naming(name.rsplit('.').next().unwrap_or(&name));
            return self.find(symbol, &name, &Term::Input(Input::ThreadPointer).plus(symbol.addr), units);
        }
        let main = self.units.file(MAIN);
        let word = usize::from(self.units.headers(&main).first()?.1.address_size()).min(8);
        let address = symbol.addr.to_le_bytes()[..word].to_vec();
        // The address follows `DW_OP_addr` in the unit itself, or is in the unit's part of `.debug_addr`.
        let direct = self.units.units_with(main.clone(), [&[DW_OP_addr.0][..], &address].concat());
        let table = main.dwarf.debug_addr.reader();
        let indexed = self.units.units_indexing(table, address, |unit| unit.unit.addr_base.0);
        let by_address = direct.chain(indexed).flat_map(|unit| self.units.full_units(unit));
        // Except on x86-64, compilers merge variables into one block and locate each by an offset from it.
        // The variable's own address is then not in the DWARF, so a scan for its name is the last resort.
        let merged = if self.units.machine == ElfMachine::X86_64 { None } else { Some(&name) };
        let by_name = merged.into_iter().flat_map(|name| self.units.units_naming(name));
        self.find(symbol, &name, &Term::Const(symbol.addr), distinct(by_address.chain(by_name)))
    }

    /// The variable at `addr`, from the index or else from `units`. Aliases and variables of no size share an
    /// address, so the variable called `name` is preferred. Failing that, one of the symbol's size is taken.
    fn find(
        &self,
        symbol: &SymbolEntry,
        name: &str,
        addr: &Term,
        units: impl Iterator<Item = Rc<Unit>>,
    ) -> Option<StaticVariable> {
        let mut alias = None;
        // The scan for more units begins only if those in the index do not have the variable.
        let more = units.flat_map(|unit| {
            self.add_to_index(&unit);
            self.indexed_at(addr).into_iter().filter(move |die| Rc::ptr_eq(&die.unit, &unit))
        });
        for die in self.indexed_at(addr).into_iter().chain(more) {
            let Some(variable) = self.variable(&die) else { continue };
            if die.name().is_some_and(|own| name.ends_with(&own)) {
                return Some(variable);
            }
            if variable.ty.size == symbol.size && symbol.size_source == SizeSource::Elf {
                alias.get_or_insert(variable);
            }
        }
        alias
    }

    fn add_to_index(&self, unit: &Rc<Unit>) {
        if !self.index.borrow_mut().units.insert(Rc::as_ptr(unit)) {
            return;
        }
        for die in self.units.entries(unit.clone(), &[DW_TAG_variable]) {
            if let Some(Location::Memory(addr)) = fixed_location(&die) {
                let position = (unit.clone(), die.entry.offset().0);
                self.index.borrow_mut().variables.entry(addr).or_default().push(position);
            }
        }
    }

    fn indexed_at(&self, addr: &Term) -> Vec<Die<'_>> {
        let index = self.index.borrow();
        let positions = index.variables.get(addr).into_iter().flatten();
        positions.filter_map(|(unit, offset)| self.units.die_in(unit, *offset)).collect()
    }

    /// The type and location of the variable `name`, if the compiler has split it into the symbols at
    /// `addresses`, or has shrunk it to a flag.
    pub fn rearranged(&self, name: &str, addresses: &[u64]) -> Option<(Arc<Type>, Location)> {
        self.units.named(name, &[DW_TAG_variable]).find_map(|die| {
            let location = fixed_location(&die)?;
            let is_whole = matches!(location, Location::Memory(_));
            if is_whole || !addresses.iter().all(|&addr| location.starts_at(addr)) {
                return None;
            }
            Some((self.variable(&die)?.ty, location))
        })
    }

    fn variable(&self, die: &Die) -> Option<StaticVariable> {
        let function = die.enclosing_function().and_then(|function| function.name());
        Some(StaticVariable { ty: self.types.of(&die.type_entry()?)?, file: die.declared_in(), function })
    }

    /// The type with which this image declares an external variable, even if another image defines it.
    pub fn declared_type(&self, name: &str) -> Option<Arc<Type>> {
        let die = self.units.named(name, &[DW_TAG_variable]).find(|die| die.has(DW_AT_external))?;
        self.types.of(&die.type_entry()?)
    }

    /// Makes symbols for the variables and functions called `name`, for when the symbol table lacks them.
    pub fn entries_named(&self, name: &str) -> Vec<SymbolEntry> {
        let entry = |die: Die| {
            let (kind, addr, size) = match fixed_location(&die) {
                // The linker leaves a variable that it discarded at address 0 or 1.
                Some(Location::Memory(Term::Const(addr @ 2..))) => {
                    (SymbolKind::Data, addr, self.variable(&die)?.ty.size)
                }
                _ => die.ranges().first().map(|code| (SymbolKind::Function, code.start, code.len))?,
            };
            Some(SymbolEntry::local(&die.qualified_name()?, kind, addr, size, SizeSource::Dwarf))
        };
        let named = self.units.named(name, &[DW_TAG_variable, DW_TAG_subprogram]);
        let mut entries: Vec<SymbolEntry> = named.filter_map(entry).collect();
        // Each Fortran procedure that uses a common block describes the block's variables again.
        entries.sort_by_key(|entry| entry.addr);
        entries.dedup_by_key(|entry| entry.addr);
        entries
    }

    /// The scope of each variable, parameter or member called `name`.
    pub fn owners_of(&self, name: &str) -> impl Iterator<Item = NameOwner> + use<'_> {
        let owner = |die: Die| {
            let parent = die.parent()?;
            if die.tag() == DW_TAG_member {
                return Some(NameOwner::Record(parent.qualified_name()));
            }
            match die.enclosing_function() {
                Some(function) => function.qualified_name().map(NameOwner::Function),
                None if die.tag() == DW_TAG_variable && parent.parent().is_none() => Some(NameOwner::File),
                None => None,
            }
        };
        let named = self.units.named(name, &[DW_TAG_variable, DW_TAG_formal_parameter, DW_TAG_member]);
        named.filter(|die| !die.is_declaration()).filter_map(owner)
    }
}
