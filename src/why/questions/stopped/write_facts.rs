//! One write, and what a look at its thread shows: who made it, from what, and whether it ran off an array.

use super::lead::Lead;
use super::naming::Place;
use super::overrun::{Manner, Stretch};
use super::path::{Fate, Known, Step};
use super::pointer;
use super::rewind::Trail;
use super::runtime::{self, Filler};
use super::scene::Scene;
use super::slice::{Role, Seed, is_in_frame};
use crate::arch::{self, Cell, Operation};
use crate::model::{Addr, AddrRange, Stack};
use std::rc::Rc;
use std::sync::Arc;

/// The longest string that is read to check a copy of it.
const MAX_TEXT_BYTES: u64 = 1 << 20;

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
    /// Words such as "past the end of name (char[16])", if it is proven to be an overrun.
    pub overrun: Option<String>,
    /// The bytes belong to a call that is in progress on the writer's own stack.
    pub is_in_live_frame: bool,
    /// The program has made it, to the size field of one of glibc's chunks.
    pub hits_chunk_size: bool,
    /// It has gone through a pointer to where a call in progress keeps its return address.
    pub hits_return_address: bool,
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
            is_in_live_frame: scene.owner_of(range.addr).is_some(),
            ..Self::default()
        }
    }

    /// For a thread that has just left a system call. `filled` is the buffer that the call is known to have
    /// written, and the length that the program gave for it.
    pub fn of_system_call(
        scene: &mut Scene,
        write: &Write,
        range: AddrRange,
        filled: Option<(AddrRange, u64)>,
    ) -> Self {
        let mut facts = Self { is_understood: true, ..Self::of_any(scene, write, range) };
        let Some((buffer, len)) = filled else { return facts };
        let Some(reached) = buffer.intersection(range) else { return facts };
        let stretch = Stretch {
            start: buffer.addr,
            reached,
            manner: Manner::Block { len: Some(len), is_literal: false },
        };
        let path = path_into_library(scene).unwrap_or_default();
        let is_buffer = |&register: &u8| {
            path.steps().first().is_some_and(|step| step.before.get(register) == Some(buffer.addr.get()))
        };
        let argument = arch::ARGUMENTS.into_iter().find(is_buffer);
        facts.overrun = scene.overrun(stretch, &path, argument.map(|register| (0, register)));
        facts.hits_chunk_size = scene.is_chunk_size(reached.addr);
        facts.hits_return_address = scene.holds_return_address(range.addr);
        facts
    }

    /// For a thread that has just made the store, which has left it these registers.
    pub fn of_store(scene: &mut Scene, write: &Write, range: AddrRange, after: Known) -> Self {
        let mut facts = Self::of_any(scene, write, range);
        let Some(operation) = scene.code().operation_at(write.pc) else { return facts };
        let in_allocator =
            write.allocator().is_some() || facts.routine.as_deref().is_some_and(runtime::is_allocator);
        let filler = facts.routine.as_deref().and_then(Filler::named);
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
        let reached = store.and_then(|(_, bytes)| bytes.intersection(range)).unwrap_or(range);
        let own_store = newest.zip(store);
        // The C library's other functions write where their own logic says, which is not known here.
        if !in_allocator && (facts.routine.is_none() || filler.is_some()) {
            facts.overrun = match filler {
                Some(filler) => overrun_by_routine(scene, filler, (&trail, &after), reached),
                None => store.and_then(|(access, bytes)| {
                    let pointer::Indexing { start, is_scaled, pointer } =
                        pointer::indexing(&trail.path, access)?;
                    let manner = Manner::Index { width: bytes.len, is_scaled };
                    scene.overrun(Stretch { start, reached, manner }, &trail.path, pointer)
                }),
            };
            facts.hits_chunk_size = scene.is_chunk_size(reached.addr);
            // A call, a prologue and a retpoline write a return address by the stack pointer.
            facts.hits_return_address = scene.holds_return_address(range.addr)
                && !own_store.is_some_and(|(step, (access, _))| is_in_frame(step, access));
        }
        facts.sources = scene.leads(&trail, in_allocator);
        facts.sources.retain(|lead| lead.load.role == Role::Value);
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
fn entry_to_library(scene: &mut Scene) -> Option<Rc<Operation>> {
    let index = own_frame(scene)?;
    let (code, frames) = (scene.code(), scene.frames());
    let call = code.call_before(frames[index].step.pc)?;
    match &code.tail_calls_between(&call, code.function_at(frames[index - 1].step.code())?.entry)[..] {
        [] => Some(call),
        [jump] => Some(jump.clone()),
        _ => None,
    }
}

/// The name by which the program has called the function of the C library that the thread is in.
pub fn routine(scene: &mut Scene, stack: &Stack) -> Option<String> {
    own_frame(scene)?;
    let called = entry_to_library(scene).and_then(|call| scene.code().callee_name(&call));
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

/// The way by which the program has entered the function of the C library that the thread is in.
fn path_into_library(scene: &mut Scene) -> Option<super::path::Path> {
    let outermost = own_frame(scene)? - 1;
    scene.path_to_entry(outermost)
}

/// For a store by a function of the C library that fills its first argument. `trail` is that of the stored
/// value, and `after` has the registers.
fn overrun_by_routine(
    scene: &mut Scene,
    filler: Filler,
    (trail, after): (&Trail, &Known),
    reached: AddrRange,
) -> Option<String> {
    let path = path_into_library(scene).unwrap_or_default();
    let argument = |index: usize| path.steps().first()?.before.get(arch::ARGUMENTS[index]);
    let is_leaf = own_frame(scene) == Some(1);
    let result = if filler.returns_buffer && is_leaf { after.get(arch::RESULT_REGISTER) } else { None };
    // sprintf and fgets also write memory of their own, such as a FILE. A store from deeper in the library is
    // to the buffer only if text leads from there to the watched bytes.
    let holds_text = |start: Addr| {
        let len = reached.addr - start;
        let bytes = (len <= MAX_TEXT_BYTES).then(|| scene.memory().vector(AddrRange { addr: start, len }));
        bytes.flatten().is_some_and(|bytes| !bytes.contains(&0))
    };
    let is_start = |&start: &Addr| start <= reached.addr && scene.mapping(start).is_some();
    let passed = argument(0).map(Addr::new).filter(is_start);
    let start = match result.map(Addr::new).filter(is_start) {
        Some(result) => result,
        None => passed.filter(|&start| is_leaf || holds_text(start))?,
    };
    let manner = match filler.length_argument {
        None => Manner::Text,
        Some(index) => {
            // A length that does not reach the watched bytes was read too late.
            let len = argument(index).filter(|&len| len > reached.addr - start);
            Manner::Block { len, is_literal: copies_literal(scene, trail, reached.addr - start) }
        }
    };
    scene.overrun(Stretch { start, reached, manner }, &path, Some((0, arch::ARGUMENTS[0])))
}

/// Whether the stored bytes, and the `before` bytes that precede their source, are read-only text.
fn copies_literal(scene: &Scene, trail: &Trail, before: u64) -> bool {
    let mut values = trail.slice.loads.iter().filter(|load| load.role == Role::Value);
    let (Some(source), None) = (values.next(), values.next()) else { return false };
    let text = AddrRange { addr: source.range.addr.wrapping_sub(before), len: before + source.range.len };
    source.is_copy
        && before <= MAX_TEXT_BYTES
        && scene.mapping(source.range.addr).is_some_and(|mapping| !mapping.writable)
        && scene
            .memory()
            .vector(text)
            .is_some_and(|bytes| bytes.iter().all(|byte| (b' '..=b'~').contains(byte)))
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
