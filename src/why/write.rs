//! One write, and what a look at its thread shows: who made it, from what, and whether it ran off an array.

use super::lead::Lead;
use super::naming::{Overrun, Place};
use super::path::{Fate, Known, Path, Step};
use super::rewind::Trail;
use super::runtime;
use super::scene::Scene;
use super::slice::{Role, Seed, indexed_from, is_in_frame};
use crate::arch::{self, Cell, Operation};
use crate::model::{Addr, AddrRange, Stack};
use std::rc::Rc;
use std::sync::Arc;

/// Stores this close together, to bytes that touch, are one copy that the compiler has inlined.
const NEAR_STEPS: usize = 6;

#[derive(Clone, Debug, Default)]
pub struct Write {
    /// Of the watched bytes.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    pub pc: Addr,
    /// Which write of this value by this instruction it is, from 1. That finds it in another run.
    pub ordinal: u64,
    /// The same among the writes of this value by any instruction.
    pub ordinal_of_value: u64,
    /// Its place among all the writes of its run.
    pub sequence: u64,
    pub instruction: Option<Arc<str>>,
    pub stack: Arc<Stack>,
    pub by_system_call: bool,
    /// `None` for one of very many, until a run stops for it.
    pub facts: Option<Rc<Facts>>,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub stack: Arc<Stack>,
    /// The function of the C library that has made it for the program.
    pub routine: Option<String>,
    pub place: Option<Place>,
    /// The file in which `watch` finds that place by its name.
    pub home: Option<String>,
    pub overrun: Option<Overrun>,
    /// It is one of many stores that fill or copy a block.
    pub is_bulk: bool,
    /// It has set only some of the watched bytes.
    pub is_partial: bool,
    /// It is to a variable of the function itself.
    pub is_local: bool,
    /// Where the constant that it stores was made, if that is in another function.
    pub constant_site: Option<String>,
    pub replaces_pointer: bool,
    pub stores_pointer: bool,
    /// What the value was made from.
    pub sources: Vec<Lead>,
    /// Empty if those are all the sources.
    pub starts: Vec<super::rewind::Start>,
    pub is_understood: bool,
}

impl Write {
    pub fn stack(&self) -> &Arc<Stack> {
        self.facts.as_ref().map_or(&self.stack, |facts| &facts.stack)
    }

    /// The allocator's function that has made it, if one has.
    pub fn allocator(&self) -> Option<String> {
        let called = || self.facts.as_ref()?.routine.clone().filter(|name| runtime::is_allocator(name));
        called().or_else(|| runtime::allocator_in(&self.stack))
    }
}

impl Facts {
    /// Where the value was, if it is a plain copy.
    pub fn original(&self) -> Option<&Lead> {
        match &self.sources[..] {
            [only] if only.load.is_copy && self.is_understood => Some(only),
            _ => None,
        }
    }

    fn of_any(scene: &mut Scene, write: &Write, range: AddrRange) -> Self {
        let (stack, place) = (scene.stack(write.pc), scene.place(range));
        Self {
            home: place.as_ref().and_then(|place| scene.home_of(place, range)),
            routine: routine(scene, &stack),
            stack,
            place,
            replaces_pointer: scene.is_pointer(&write.old),
            stores_pointer: scene.is_pointer(&write.new),
            ..Self::default()
        }
    }

    /// For a thread that has just left a system call with these arguments.
    pub fn of_system_call(scene: &mut Scene, write: &Write, range: AddrRange, arguments: &[u64]) -> Self {
        let start = arguments.iter().copied().map(Addr::new).filter(|&it| it < range.end()).max();
        let overrun = start
            .filter(|&start| start < range.addr)
            .and_then(|start| scene.overrun(start, range.addr, true));
        Self { overrun, is_bulk: true, is_understood: true, ..Self::of_any(scene, write, range) }
    }

    /// For a thread that has just made the store, which has left it these registers.
    pub fn of_store(scene: &mut Scene, write: &Write, range: AddrRange, after: Known) -> Self {
        let mut facts = Self::of_any(scene, write, range);
        let Some(operation) = scene.code().operation_at(write.pc) else { return facts };
        let in_allocator =
            write.allocator().is_some() || facts.routine.as_deref().is_some_and(runtime::is_allocator);
        facts.is_bulk = operation.is_string || facts.routine.is_some() && !in_allocator;
        let trail = match operation.is_string {
            true => string_trail(&operation, &after, range, write),
            false => scene.trail(
                Step::new(operation, Fate::Ran, Known::default()),
                after,
                &[Seed::Stored(range)],
                true,
            ),
        };
        let newest = trail.path.steps().first();
        let store = newest.and_then(|step| {
            step.stores().find_map(|(index, it)| Some((index, it.filter(|it| it.overlaps(range))?)))
        });
        let mut start = None;
        if let Some((step, (access, bytes))) = newest.zip(store) {
            facts.is_partial = bytes.intersection(range) != Some(range);
            facts.is_local = is_in_frame(step, access) && !facts.is_bulk;
            start = indexed_from(&trail.path, access).filter(|_| !facts.is_bulk).map(|start| (start, false));
            let first = first_of_sweep(&trail.path, bytes);
            facts.is_bulk |= first < range.addr;
        }
        let start = start
            .or_else(|| Some((destination(scene, &after, range).filter(|_| facts.routine.is_some())?, true)));
        let reached = store.and_then(|(_, bytes)| bytes.intersection(range)).unwrap_or(range).addr;
        facts.overrun = start
            .filter(|_| !in_allocator)
            .and_then(|(start, is_sweep)| scene.overrun(start, reached, is_sweep));
        facts.sources = scene.leads(&trail, in_allocator);
        facts.sources.retain(|lead| lead.load.role == Role::Value);
        let entry = |pc| scene.code().function_at(pc).map(|function| function.entry);
        let elsewhere = trail.slice.constants.first().copied().filter(|&pc| entry(pc) != entry(write.pc));
        let step = |pc| crate::explain::Step { pc, is_return: false, frame_address: None };
        facts.constant_site = elsewhere.map(|pc| runtime::site(&scene.stack_at(step(pc))));
        Self { is_understood: trail.is_whole(), starts: trail.starts, ..facts }
    }
}

/// The frame of the program's own that has called into the C library, if the thread is there.
fn own_frame(scene: &mut Scene) -> Option<usize> {
    let is_library =
        |frame: &crate::model::Frame| frame.is_in_libc() || crate::explain::is_string_routine(frame);
    let steps: Vec<_> = scene.frames().iter().map(|frame| frame.step).collect();
    steps
        .into_iter()
        .position(|step| !scene.stack_at(step).frames.iter().next_back().is_some_and(is_library))
        .filter(|&it| it > 0)
}

/// The call or the tail call by which the program has entered the C library.
fn entry_to_library(scene: &mut Scene) -> Option<(usize, Rc<Operation>, bool)> {
    let index = own_frame(scene)?;
    let (code, frames) = (scene.code(), scene.frames());
    let call = code.call_before(frames[index].step.pc)?;
    match &code.tail_calls_between(&call, code.function_at(frames[index - 1].step.code())?.entry)[..] {
        [] => Some((index, call, true)),
        [jump] => Some((index, jump.clone(), false)),
        _ => None,
    }
}

/// The name by which the program has called the function of the C library that the thread is in.
pub fn routine(scene: &mut Scene, stack: &Stack) -> Option<String> {
    own_frame(scene)?;
    let called = entry_to_library(scene).and_then(|(_, call, _)| scene.code().callee_name(&call));
    let outermost = || {
        runtime::split(stack)
            .1
            .iter()
            .rev()
            .find_map(|frame| frame.function.clone().filter(|_| !frame.inlined))
    };
    let name = called.or_else(outermost).unwrap_or_else(|| "the C library".into());
    Some(runtime::plain_name(&name).trim_start_matches("isoc99_").trim_start_matches("isoc23_").to_owned())
}

/// The buffer that a function of the C library is filling: its first argument, which the string functions return.
fn destination(scene: &mut Scene, now: &Known, range: AddrRange) -> Option<Addr> {
    let entry = entry_to_library(scene);
    let passed = entry
        .as_ref()
        .filter(|(.., is_call)| *is_call)
        .and_then(|(index, ..)| scene.arguments_from(*index)?.1.get(arch::ARGUMENTS[0]));
    let is_direct = own_frame(scene) == Some(1);
    let held =
        [arch::RESULT_REGISTER, arch::ARGUMENTS[0]].map(|number| now.get(number).filter(|_| is_direct));
    let is_before = |&start: &Addr| {
        start <= range.addr && scene.mapping(start).is_some() && range.addr - start < 16 << 20
    };
    [passed].into_iter().chain(held).flatten().map(Addr::new).find(is_before)
}

/// Where the stores that lead up to `bytes` without a gap begin.
fn first_of_sweep(path: &Path, bytes: AddrRange) -> Addr {
    let stores =
        path.steps().iter().skip(1).take(NEAR_STEPS).flat_map(|step| step.stores().filter_map(|(_, it)| it));
    // Neighbouring members are set one after another too, but not with vectors.
    stores
        .filter(|it| it.len >= 16)
        .fold(bytes.addr, |first, it| if it.addr < first && it.end() >= first { it.addr } else { first })
}

/// A string instruction's two pointers stay the same distance apart.
fn string_trail(operation: &Operation, now: &Known, range: AddrRange, write: &Write) -> Trail {
    let address =
        |is_store: bool| now.evaluate(operation.accesses.iter().find(|it| it.writes == is_store)?.address?);
    let copies = operation
        .effects
        .iter()
        .any(|it| matches!(it.formula, arch::Formula::Copy(from) if matches!(from.cell, Cell::Memory(_))));
    match address(false).zip(address(true)).filter(|_| copies) {
        Some((from, to)) => {
            let addr = range.addr.wrapping_add(from.wrapping_offset_from(to));
            Trail::of_bytes(AddrRange { addr, ..range }, Some(write.new.clone()))
        }
        None => Trail::of_nothing(),
    }
}
