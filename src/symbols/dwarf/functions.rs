//! Functions as scopes: where they were inlined, and where their variables live.

use super::die::Die;
use super::find::distinct;
use super::{DebugInfo, Location, MAIN};
use crate::model::{Term, Type};
use crate::symbols::FileRange;
use crate::symbols::names;
use gimli::{DW_TAG_formal_parameter, DW_TAG_inlined_subroutine, DW_TAG_subprogram};
use std::sync::Arc;

/// One copy of a function's code: out of line, or inlined into another.
#[derive(Clone)]
pub struct Function {
    pub entry: u64,
    pub ranges: Vec<FileRange>,
    /// Outer scopes first.
    pub locals: Vec<Local>,
    /// `None` if it returns nothing, or the debug information leaves types out.
    pub result: Option<Arc<Type>>,
}

#[derive(Clone)]
pub struct Local {
    pub name: String,
    pub ty: Arc<Type>,
    pub is_parameter: bool,
    /// Go has moved it to the heap, so its address is loaded from a pointer in the frame.
    pub has_escaped: bool,
    /// The code of the block that declares it; empty for the whole function.
    pub scope: Vec<FileRange>,
    /// Each with the code in which it holds; `None` means everywhere.
    pub locations: Vec<(Option<FileRange>, Location)>,
}

impl Local {
    pub fn location_at(&self, pc: u64) -> Option<&Location> {
        self.locations
            .iter()
            .find(|(code, _)| code.is_none_or(|code| code.contains(pc)))
            .map(|(_, place)| place)
    }
}

impl DebugInfo {
    /// The functions whose code includes `pc`, innermost first.
    pub fn functions_at(&self, pc: u64) -> Vec<Function> {
        let mut functions: Vec<_> = self.around(pc).filter_map(|die| self.function(&die)).collect();
        functions.reverse();
        functions
    }

    /// Every variable that can lie in the frame of the code at `pc`, those of inlined functions too.
    pub fn locals_of_frame(&self, pc: u64) -> Vec<Local> {
        let blocks = [gimli::DW_TAG_lexical_block, DW_TAG_inlined_subroutine];
        self.around(pc).next().and_then(|outermost| self.locals(&outermost, &blocks)).unwrap_or_default()
    }

    /// The function that the source calls the main one, where the symbol `main` is the runtime's.
    pub fn main_function(&self) -> Option<String> {
        let mut all = self.named("main", &[DW_TAG_subprogram]);
        all.find(|die| die.value(gimli::DW_AT_main_subprogram).is_some())?.qualified_name()
    }

    fn around(&self, pc: u64) -> impl Iterator<Item = Die<'_>> {
        let code_units = self.code_units.get_or_init(|| {
            let mut all = Vec::new();
            for unit in self.units_of(self.file(MAIN)) {
                let Ok(mut ranges) = unit.dwarf.unit_ranges(&unit.unit) else { continue };
                while let Ok(Some(range)) = ranges.next() {
                    all.push((
                        FileRange { start: range.begin, len: range.end.saturating_sub(range.begin) },
                        unit.clone(),
                    ));
                }
            }
            all
        });
        let units = code_units.iter().filter(move |(code, _)| code.contains(pc));
        let units = distinct(units.flat_map(|(_, unit)| self.full_units(unit.clone())));
        let entries =
            units.flat_map(|unit| self.entries(unit, &[DW_TAG_subprogram, DW_TAG_inlined_subroutine]));
        entries.filter(move |die| die.ranges().iter().any(|code| code.contains(pc)))
    }

    /// Every place where the function `name` was inlined.
    pub fn inlined_copies(&self, name: &str) -> Vec<Function> {
        let abstracts: Vec<Die> = self
            .named(name, &[DW_TAG_subprogram])
            .filter(|die| {
                die.value(gimli::DW_AT_inline).is_some() || die.ranges().is_empty() && !die.is_declaration()
            })
            .collect();
        // With LTO or dwz the copies are in other units, which refer to the original by its offset.
        let mut units: Vec<_> = abstracts.iter().map(|die| die.unit.clone()).collect();
        for die in abstracts.iter().take(8) {
            units.extend(self.units_with(self.file(MAIN), (die.key().1 as u32).to_le_bytes().to_vec()));
        }
        let keys: rustc_hash::FxHashSet<_> = abstracts.iter().map(Die::key).collect();
        let copies =
            distinct(units.into_iter()).flat_map(|unit| self.entries(unit, &[DW_TAG_inlined_subroutine]));
        copies
            .filter(|die| die.lineage().any(|origin| keys.contains(&origin.key())))
            .filter_map(|die| self.function(&die))
            .collect()
    }

    fn function(&self, die: &Die) -> Option<Function> {
        let ranges = die.ranges();
        let stated =
            die.value(gimli::DW_AT_entry_pc).and_then(|value| die.unit_ref().attr_address(value).ok()?);
        let entry = stated.unwrap_or(ranges.first()?.start);
        let result = die.type_entry().and_then(|ty| self.build_type(&ty, 0));
        Some(Function { entry, ranges, locals: self.locals(die, &[gimli::DW_TAG_lexical_block])?, result })
    }

    /// The variables of `die`, and of the kinds of `blocks` inside it.
    fn locals(&self, die: &Die, blocks: &[gimli::DwTag]) -> Option<Vec<Local>> {
        let outer = std::iter::successors(Some(die.clone()), Die::parent)
            .find(|die| die.tag() == DW_TAG_subprogram)?;
        let frame_base =
            outer.locations(gimli::DW_AT_frame_base, None).pop().and_then(|(_, it)| it.into_term());
        let mut locals = Vec::new();
        let mut scopes = std::collections::VecDeque::from([(die.clone(), Vec::new())]);
        while let Some((scope, code)) = scopes.pop_front() {
            for child in scope.children() {
                match child.tag() {
                    tag if blocks.contains(&tag) => scopes.push_back((child.clone(), child.ranges())),
                    gimli::DW_TAG_formal_parameter | gimli::DW_TAG_variable => {
                        locals.extend(self.local(&child, &code, frame_base.as_ref()));
                    }
                    _ => {}
                }
            }
        }
        Some(locals)
    }

    fn local(&self, die: &Die, scope: &[FileRange], frame_base: Option<&Term>) -> Option<Local> {
        let mut locations = die.locations(gimli::DW_AT_location, frame_base);
        let constant = die.value(gimli::DW_AT_const_value);
        let constant =
            constant.and_then(|value| value.udata_value().or(value.sdata_value().map(|v| v as u64)));
        locations.extend(constant.map(|value| (None, Location::Value(Term::Const(value)))));
        let (name, mut ty) = (die.name().filter(|_| !die.is_declaration())?, die.type_entry()?);
        let has_escaped = name.starts_with('&');
        if has_escaped {
            ty = ty.type_entry()?;
            let pointee = |pointer| match pointer {
                Location::Memory(addr) => Some(addr.load_word()),
                other => other.into_term(),
            };
            let behind = |(code, pointer)| Some((code, Location::Memory(pointee(pointer)?)));
            locations = locations.into_iter().filter_map(behind).collect();
        }
        Some(Local {
            name: names::last_component(name.trim_start_matches('&')),
            ty: self.build_type(&ty, 0)?,
            has_escaped,
            is_parameter: die.tag() == DW_TAG_formal_parameter,
            scope: scope.to_vec(),
            locations,
        })
    }
}
