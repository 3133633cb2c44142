//! Variables with a fixed address, by that address or by name.

use super::Location;
use super::die::Die;
use super::expression::fixed_location;
use super::scanner::Scanner;
use super::types::Types;
use super::units::{MAIN, Unit, Units, distinct};
use crate::model::{Input, SizeSource, Term, Type};
use crate::symbols::{Entry, Machine, SymbolKind, names};
use gimli::Section;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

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

pub struct Variables {
    units: Rc<Units>,
    types: Rc<Types>,
    index: RefCell<AddressIndex>,
}

/// The variables of the units that lookups by address have come to so far. With it, thousands of
/// lookups in one unit decode its entries once.
#[derive(Default)]
struct AddressIndex {
    /// Each unit is parsed once and kept, so its address identifies it.
    units: FxHashSet<*const Unit>,
    /// For each address, the unit and offset of each variable that lies there.
    variables: FxHashMap<Term, SmallVec<[EntryInUnit; 1]>>,
}

type EntryInUnit = (Rc<Unit>, usize);

impl Variables {
    pub(super) fn new(units: Rc<Units>, types: Rc<Types>) -> Self {
        Self { units, types, index: RefCell::default() }
    }

    pub fn at(&self, symbol: &Entry) -> Option<Variable> {
        let main = self.units.file(MAIN);
        let word = usize::from(self.units.headers(&main).first()?.1.address_size()).min(8);
        let address = symbol.addr.to_le_bytes()[..word].to_vec();
        let name = names::last_component(&names::readable(&symbol.name));
        let (units, wanted): (Box<dyn Iterator<Item = Rc<Unit>>>, _) = if symbol.kind
            == SymbolKind::ThreadLocal
        {
            let name = name.rsplit('.').next().unwrap_or(&name);
            (
                Box::new(Scanner(&self.units).units_naming(name)),
                Term::Input(Input::ThreadPointer).plus(symbol.addr),
            )
        } else {
            let direct = Scanner(&self.units)
                .units_with(main.clone(), [&[gimli::DW_OP_addr.0][..], &address].concat());
            let indexed =
                Scanner(&self.units)
                    .units_indexing(main.dwarf.debug_addr.reader(), address, |unit| unit.unit.addr_base.0);
            // Elsewhere, variables are merged into one block, and each is given as an offset from that.
            let merged = (self.units.machine != Machine::X86_64).then_some(name.clone()).into_iter();
            let merged = merged.flat_map(|name| Scanner(&self.units).units_naming(&name));
            (
                Box::new(distinct(
                    direct.chain(indexed).flat_map(|u| self.units.full_units(u)).chain(merged),
                )),
                Term::Const(symbol.addr),
            )
        };
        // Variables of no size, and aliases, share an address; the one of this name is best.
        let mut other = None;
        // The scan for more units begins only if those in the index do not have the variable.
        let more = units.flat_map(|unit| {
            self.add_to_index(&unit);
            self.indexed_at(&wanted).into_iter().filter(move |die| Rc::ptr_eq(&die.unit, &unit))
        });
        for die in self.indexed_at(&wanted).into_iter().chain(more) {
            let Some(variable) = self.variable(&die) else { continue };
            if die.name().is_some_and(|own| name.ends_with(&own)) {
                return Some(variable);
            }
            let is_alias = variable.ty.size == symbol.size && symbol.size_source == SizeSource::Elf;
            other = other.or(is_alias.then_some(variable));
        }
        other
    }

    fn add_to_index(&self, unit: &Rc<Unit>) {
        if !self.index.borrow_mut().units.insert(Rc::as_ptr(unit)) {
            return;
        }
        for die in self.units.entries(unit.clone(), &[gimli::DW_TAG_variable]) {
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

    /// The variable `name`, if the compiler has split it up or shrunk it into the symbols at `addresses`.
    pub fn rearranged(&self, name: &str, addresses: &[u64]) -> Option<(Arc<Type>, Location)> {
        Scanner(&self.units).named(name, &[gimli::DW_TAG_variable]).find_map(|die| {
            let location = fixed_location(&die).filter(|it| !matches!(it, Location::Memory(_)))?;
            addresses
                .iter()
                .all(|&addr| location.starts_at(addr))
                .then_some((self.variable(&die)?.ty, location))
        })
    }

    fn variable(&self, die: &Die) -> Option<Variable> {
        let function = die.enclosing_function().and_then(|function| function.name());
        Some(Variable { ty: self.types.of(&die.type_entry()?)?, file: die.declared_in(), function })
    }

    /// The type with which a variable is declared here, wherever it is defined.
    pub fn declared_type(&self, name: &str) -> Option<Arc<Type>> {
        let is_external = |die: &Die| die.value(gimli::DW_AT_external).is_some();
        let die = Scanner(&self.units).named(name, &[gimli::DW_TAG_variable]).find(is_external)?;
        self.types.of(&die.type_entry()?)
    }

    /// Symbols for the variables and functions called `name`, where the symbol table has lost them.
    pub fn entries_named(&self, name: &str) -> Vec<Entry> {
        let entry = |die: Die| {
            let (kind, addr, size) = match fixed_location(&die) {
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
        let mut entries: Vec<Entry> = Scanner(&self.units)
            .named(name, &[gimli::DW_TAG_variable, gimli::DW_TAG_subprogram])
            .filter_map(entry)
            .collect();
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
        Scanner(&self.units)
            .named(name, &[gimli::DW_TAG_variable, gimli::DW_TAG_formal_parameter, gimli::DW_TAG_member])
            .filter(|die| !die.is_declaration())
            .filter_map(owner)
    }
}
