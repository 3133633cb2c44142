//! Functions as scopes: where they were inlined, and where their variables live.

use super::Location;
use super::die::Die;
use super::expression::{self, fixed_location, locations};
use super::scanner::Scanner;
use super::types::Types;
use super::units::{MAIN, Units, distinct};
use crate::model::{Input, Language, Term, Type};
use crate::symbols::FileRange;
use crate::symbols::names;
use gimli::{DW_TAG_formal_parameter, DW_TAG_inlined_subroutine, DW_TAG_subprogram};
use std::rc::Rc;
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
    pub language: &'static dyn Language,
    /// True for the body of a function that gcc has split from its head and then inlined into that head again.
    /// It goes on with the call that the head began, unlike a recursive call that was inlined.
    pub continues_call: bool,
    /// gcc ends a location one byte inside a call that clobbers it. Others end it after the call either way.
    marks_clobbers: bool,
}

impl Function {
    /// A location for this `code` is sure to outlast the calls that return to an address before this one.
    pub fn kept_until(&self, code: FileRange) -> u64 {
        code.end().wrapping_add(self.marks_clobbers.into())
    }

    /// The same with only one of its variables.
    pub fn with_only(&self, local: &Local) -> Self {
        Self { locals: vec![local.clone()], ..self.clone() }
    }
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
    /// The same, where it can be known only from what the caller passed.
    pub recovered: Vec<(Option<FileRange>, Location)>,
}

impl Local {
    pub fn is_called(&self, written: &str) -> bool {
        self.ty.language.is_same_name(&self.name, written)
    }

    /// Whether it is in the same place wherever its function is.
    pub fn stays_put(&self) -> bool {
        self.locations.iter().all(|(code, _)| code.is_none())
    }

    pub fn location_at(&self, pc: u64) -> Option<&Location> {
        self.locations
            .iter()
            .find(|(code, _)| code.is_none_or(|code| code.contains(pc)))
            .map(|(_, place)| place)
    }
}

fn frame_base(function: &Die) -> Option<Term> {
    locations(function, gimli::DW_AT_frame_base, None).pop()?.1.into_term()
}

/// No call in the source stands for the body that gcc has split off, so gcc gives the position of the function's
/// own name as that of the call. All the code of one macro has one position too, so the function must also have
/// no call of itself.
fn continues_call(inlined: &Die) -> bool {
    let call = inlined.number(gimli::DW_AT_call_line).zip(inlined.number(gimli::DW_AT_call_column));
    let declared = |name| inlined.lineage().find_map(|die| die.number(name));
    if call.is_none() || declared(gimli::DW_AT_decl_line).zip(declared(gimli::DW_AT_decl_column)) != call {
        return false;
    }
    let origin = |die: &Die| die.lineage().last().map(|it| it.key());
    let is_same_function = |die: &Die| origin(die) == origin(inlined);
    let calls_itself = |site: &Die| {
        let callee = site.follow(gimli::DW_AT_call_origin).or(site.follow(gimli::DW_AT_abstract_origin));
        callee.is_some_and(|callee| is_same_function(&callee))
    };
    let head = std::iter::successors(inlined.parent(), Die::parent).find(is_same_function);
    head.is_some_and(|head| !call_sites(&head).iter().any(calls_itself))
}

fn call_sites<'a>(scope: &Die<'a>) -> Vec<Die<'a>> {
    let (mut sites, mut unseen) = (Vec::new(), scope.children());
    while let Some(die) = unseen.pop() {
        match die.tag() {
            gimli::DW_TAG_call_site | gimli::DW_TAG_GNU_call_site => sites.push(die),
            gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine => unseen.extend(die.children()),
            _ => {}
        }
    }
    sites
}

pub struct Functions {
    units: Rc<Units>,
    types: Rc<Types>,
}

impl Functions {
    pub(super) fn new(units: Rc<Units>, types: Rc<Types>) -> Self {
        Self { units, types }
    }

    /// The functions whose code includes `pc`, innermost first.
    pub fn at(&self, pc: u64) -> Vec<Function> {
        let mut functions: Vec<_> = self.around(pc).filter_map(|die| self.function(&die)).collect();
        functions.reverse();
        functions
    }

    /// Every variable that can lie in the frame of the code at `pc`, those of inlined functions too.
    pub fn locals_of_frame(&self, pc: u64) -> Vec<Local> {
        let blocks = [gimli::DW_TAG_lexical_block, DW_TAG_inlined_subroutine];
        self.around(pc).next().and_then(|outermost| self.locals(&outermost, &blocks)).unwrap_or_default()
    }

    /// What the call that returns to `pc` has passed in a register, as a term in the caller's frame.
    /// `None` unless it is a direct call of `callee`.
    pub fn argument_of_call(&self, pc: u64, callee: &str, register: u16) -> Option<Term> {
        let caller = self.around(pc.wrapping_sub(1)).next()?;
        let returns_here = |site: &Die| {
            let value = site.value(gimli::DW_AT_call_return_pc).or(site.value(gimli::DW_AT_low_pc));
            value.and_then(|value| site.unit_ref().attr_address(value).ok()?) == Some(pc)
        };
        let site = call_sites(&caller).into_iter().find(returns_here)?;
        let target = site.follow(gimli::DW_AT_call_origin).or(site.follow(gimli::DW_AT_abstract_origin))?;
        let is_passed = |it: &Die| fixed_location(it) == Some(Location::Register(register));
        let passed = site
            .children()
            .into_iter()
            .find(is_passed)
            .filter(|_| target.name().as_deref() == Some(callee))?;
        let values = [gimli::DW_AT_call_value, gimli::DW_AT_GNU_call_site_value];
        let base = frame_base(&caller);
        values.into_iter().find_map(|name| expression::value(&passed, name, base.as_ref()))
    }

    /// The name of the function at `pc`, unless it has a tail call, by which it may have been entered again.
    pub fn name_if_entered_once(&self, pc: u64) -> Option<String> {
        let function = self.around(pc).next()?;
        let is_tail = |site: &Die| {
            site.value(gimli::DW_AT_call_tail_call).or(site.value(gimli::DW_AT_GNU_tail_call)).is_some()
        };
        function.name().filter(|_| !call_sites(&function).iter().any(is_tail))
    }

    /// The function that the source calls the main one, where the symbol `main` is the runtime's.
    pub fn main_function(&self) -> Option<String> {
        let mut all = Scanner(&self.units).named("main", &[DW_TAG_subprogram]);
        all.find(|die| die.value(gimli::DW_AT_main_subprogram).is_some())?.qualified_name()
    }

    fn around(&self, pc: u64) -> impl Iterator<Item = Die<'_>> {
        let units = distinct(self.units.with_code_at(pc).flat_map(|unit| self.units.full_units(unit)));
        let entries =
            units.flat_map(|unit| self.units.entries(unit, &[DW_TAG_subprogram, DW_TAG_inlined_subroutine]));
        entries.filter(move |die| die.ranges().iter().any(|code| code.contains(pc)))
    }

    /// Every place where the function `name` was inlined.
    pub fn inlined_copies(&self, name: &str) -> Vec<Function> {
        let abstracts: Vec<Die> = Scanner(&self.units)
            .named(name, &[DW_TAG_subprogram])
            .filter(|die| {
                die.value(gimli::DW_AT_inline).is_some() || die.ranges().is_empty() && !die.is_declaration()
            })
            .collect();
        // With LTO or dwz the copies are in other units, which refer to the original by its offset.
        let mut units: Vec<_> = abstracts.iter().map(|die| die.unit.clone()).collect();
        for die in abstracts.iter().take(8) {
            units.extend(
                Scanner(&self.units)
                    .units_with(self.units.file(MAIN), (die.key().1 as u32).to_le_bytes().to_vec()),
            );
        }
        let keys: rustc_hash::FxHashSet<_> = abstracts.iter().map(Die::key).collect();
        let copies = distinct(units.into_iter())
            .flat_map(|unit| self.units.entries(unit, &[DW_TAG_inlined_subroutine]));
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
        let result = die.type_entry().and_then(|ty| self.types.of(&ty));
        let locals = self.locals(die, &[gimli::DW_TAG_lexical_block, gimli::DW_TAG_common_block])?;
        Some(Function {
            entry,
            ranges,
            locals,
            result,
            language: die.language(),
            continues_call: continues_call(die),
            marks_clobbers: die.is_from_gcc(),
        })
    }

    /// The variables of `die`, and of the kinds of `blocks` inside it.
    fn locals(&self, die: &Die, blocks: &[gimli::DwTag]) -> Option<Vec<Local>> {
        let outer = std::iter::successors(Some(die.clone()), Die::parent)
            .find(|die| die.tag() == DW_TAG_subprogram)?;
        let frame_base = frame_base(&outer);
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
        let mut locations = locations(die, gimli::DW_AT_location, frame_base);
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
        let needs_caller = |it: &Location| it.inputs().iter().any(|it| matches!(it, Input::Passed(_)));
        let (recovered, locations) = locations.into_iter().partition(|(_, it)| needs_caller(it));
        Some(Local {
            recovered,
            name: names::last_component(name.trim_start_matches('&')),
            ty: self.types.of(&ty)?,
            has_escaped,
            is_parameter: die.tag() == DW_TAG_formal_parameter,
            scope: scope.to_vec(),
            locations,
        })
    }
}
