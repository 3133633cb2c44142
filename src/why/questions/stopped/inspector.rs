//! A held thread as `why` looks at it: its frames, the objects in view, and the way that it came.

use super::code::{Code, Decoded};
use super::heap;
use super::lead::{Lead, Owner};
use super::naming::{Object, Place, Reach};
use super::overrun::{Layouts, Stretch};
use super::path::{Fate, Known, Path, Step, little_endian};
use super::pointer::{self, Stage};
use super::rewind::{Rewinder, Trail};
use super::runtime;
use super::slice::{Load, Role, Seed};
use crate::arch;
use crate::explain;
use crate::model::{Addr, AddrRange, Kind, Registers, SizeSource, Stack};
use crate::session::{HeldThread, LiveFrame, Whereabouts};
use crate::sizer::Variable;
use crate::spec::Expression;
use crate::symbols::Image;
use crate::target::Memory;
use crate::target::procfs::{self, Mapping};
use std::rc::Rc;
use std::sync::Arc;

/// In how many frames of the program's own the variables are looked at.
const FRAMES_IN_VIEW: usize = 6;
const MAX_SIDE_LEADS: usize = 3;
const RED_ZONE: u64 = 128;

pub struct Scene<'a> {
    thread: HeldThread<'a>,
    decoded: &'a Decoded,
    frames: Vec<LiveFrame>,
    is_truncated: bool,
    thread_pointer: Option<u64>,
    mappings: Vec<Mapping>,
    /// Each with the index of its frame, and those of the innermost frame first.
    variables: Vec<(usize, Variable)>,
    /// The index of the innermost frame that is the program's own.
    own_frame: usize,
    /// What was stepped just before, oldest first.
    trace: &'a [Rc<Step>],
}

impl<'a> Scene<'a> {
    /// The frames begin with the one that has `registers`.
    pub fn new(
        mut thread: HeldThread<'a>,
        registers: &Registers,
        decoded: &'a Decoded,
        trace: &'a [Rc<Step>],
    ) -> Self {
        let (frames, is_truncated) = thread.frames(registers);
        let is_own = |&index: &usize| {
            thread
                .space()
                .mappings()
                .code_at(frames[index].step.code())
                .is_some_and(|it| !it.image.answers_to("libc"))
        };
        let own: Vec<usize> = (0..frames.len()).filter(is_own).take(FRAMES_IN_VIEW).collect();
        let of_frame = |&index: &usize| {
            thread.inspect(&frames[index]).variables().into_iter().map(move |variable| (index, variable))
        };
        let (variables, own_frame) =
            (own.iter().flat_map(of_frame).collect(), own.first().copied().unwrap_or(0));
        let (thread_pointer, mappings) =
            (thread.thread_pointer(), procfs::mappings(thread.tid()).unwrap_or_default());
        Self { thread, decoded, frames, is_truncated, thread_pointer, mappings, variables, own_frame, trace }
    }

    pub fn code(&self) -> Code<'_> {
        Code { decoded: self.decoded, space: self.thread.space() }
    }

    pub fn memory(&self) -> &Memory {
        self.thread.space().memory()
    }

    pub fn frames(&self) -> &[LiveFrame] {
        &self.frames
    }

    pub fn known(&self, registers: &Registers) -> Known {
        Known::all(registers, self.thread_pointer)
    }

    pub fn mapping(&self, addr: Addr) -> Option<&Mapping> {
        let addr = arch::untagged(addr);
        self.mappings
            .get(self.mappings.partition_point(|it| it.range.end() <= addr))
            .filter(|it| it.range.contains(addr))
    }

    /// A guard, or space that is only reserved, is none.
    pub fn has_memory_at(&self, addr: Addr) -> bool {
        self.mapping(addr).is_some_and(|it| it.writable || it.has_file())
    }

    pub fn is_pointer(&self, bytes: &[u8]) -> bool {
        bytes.len() == 8 && self.has_memory_at(Addr::new(little_endian(bytes)))
    }

    /// The variables, each with its frame, from which the pointer was derived that step `index` of `path` finds
    /// in `register`.
    fn sources_of(&self, path: &Path, (index, register): (usize, u8)) -> Vec<&(usize, Variable)> {
        let stages = pointer::lineage(path, index, register);
        let is_source = |(frame, variable): &&(usize, Variable)| {
            if let Some(addr) = variable.addr {
                return stages.contains(&Stage::Loaded(addr));
            }
            let step = match frame {
                0 => Some(0),
                _ => pointer::call_returning_to(path, self.frames[*frame].step.pc),
            };
            let holder = variable.register.filter(|&number| number < arch::FIRST_VECTOR);
            step.zip(holder).is_some_and(|(step, holder)| {
                pointer::lineage(path, step, holder as u8).iter().any(|stage| stages.contains(stage))
            })
        };
        self.variables.iter().filter(|(_, variable)| variable.target.is_some()).filter(is_source).collect()
    }

    /// The name of the variable whose value, `addr`, the newest step of `path` finds in `register`.
    pub fn pointer_called(&self, path: &Path, register: u8, addr: Addr) -> Option<&str> {
        let mut sources = self.sources_of(path, (0, register)).into_iter().map(|(_, variable)| variable);
        sources.find(|it| it.target.as_ref().is_some_and(|(to, _)| *to == addr)).map(|it| &*it.name)
    }

    /// The stack with `pc` as its first address. A function that has left by a tail call is put back.
    pub fn stack(&mut self, pc: Addr) -> Arc<Stack> {
        let (code, mut steps) = (self.code(), Vec::new());
        for (index, frame) in self.frames.iter().enumerate() {
            let callee =
                index.checked_sub(1).and_then(|inner| code.function_at(self.frames[inner].step.code()));
            let call = callee.zip(code.call_before(frame.step.pc).filter(|_| frame.step.is_return));
            let jumps = call.as_ref().map(|(callee, call)| code.tail_calls_between(call, callee.entry));
            let left_at = match jumps.as_deref() {
                Some([only]) => Some(only.addr),
                Some([first, ..]) => code.function_at(first.addr).map(|function| function.entry),
                _ => None,
            };
            steps.extend(left_at.map(|pc| explain::Step { pc, is_return: false, frame_address: None }));
            steps.push(if index == 0 { explain::Step { pc, ..frame.step } } else { frame.step });
        }
        self.thread.name_steps(steps, self.is_truncated)
    }

    /// The frames at one address of code.
    pub fn stack_at(&mut self, step: explain::Step) -> Arc<Stack> {
        self.thread.name_steps([step], false)
    }

    /// The call that frame `index` is in, as a step that has yet to end.
    pub fn call_in(&self, index: usize) -> Option<Step> {
        let frame = self.frames.get(index)?;
        Some(Step::new(
            self.code().call_before(frame.step.pc)?,
            Fate::Pending,
            self.known(&frame.registers).preserved(),
        ))
    }

    /// Where the values in `seeds` came from. With `end`, `newest` has run and left those registers.
    pub fn trail(&self, newest: Step, end: Known, seeds: &[Seed], follows_spills: bool) -> Trail {
        let is_newest = |step: &Rc<Step>| {
            step.operation.addr == newest.operation.addr
                && (0..32)
                    .all(|it| newest.before.get(it).is_none_or(|known| step.before.get(it) == Some(known)))
        };
        let is_recent = |index: &usize| newest.fate == Fate::Pending || index + 2 >= self.trace.len();
        let path = match self.trace.iter().rposition(is_newest).filter(is_recent) {
            Some(index) => {
                let mut path = Path::new(Step { fate: newest.fate, ..Step::clone(&self.trace[index]) }, end);
                self.trace[..index].iter().rev().for_each(|step| path.add_older(step.clone()));
                path
            }
            None => Path::new(newest, end),
        };
        Rewinder { code: self.code(), frames: &self.frames, seeds, follows_spills }.trail(path)
    }

    /// The way to the entry of the function that frame `index` is in. Its newest step has the function's
    /// arguments, as far as the code of the callers tells.
    pub fn path_to_entry(&self, index: usize) -> Option<Path> {
        let entry = self.code().function_at(self.frames.get(index)?.step.code())?.entry;
        let newest = Step::new(self.code().operation_at(entry)?, Fate::Pending, Known::default());
        let rewinder =
            Rewinder { code: self.code(), frames: &self.frames[index..], seeds: &[], follows_spills: false };
        Some(rewinder.trail(Path::new(newest, Known::default())).path)
    }

    fn global_at(&self, addr: Addr) -> Option<Object> {
        let module = self.thread.space().mappings().holding(addr)?;
        let entry =
            module.symbol_at(addr).filter(|it| !it.kind.is_code() && it.size_source == SizeSource::Elf)?;
        let ty = (!module.image.answers_to("libc"))
            .then(|| module.image.describe(entry))
            .flatten()
            .map(|(ty, _)| ty);
        let range = AddrRange { addr: module.live(entry.addr), len: entry.size };
        Some(Object { name: Image::readable_name(entry), range, ty, reach: Reach::Global })
    }

    /// The global and the local variables that hold `addr`.
    fn variables_at(&self, addr: Addr) -> impl Iterator<Item = Object> {
        let locals = self.variables.iter().filter_map(|(_, variable)| {
            let range = AddrRange { addr: variable.addr?, len: variable.ty.size };
            Some(Object {
                name: variable.name.clone(),
                range,
                ty: Some(variable.ty.clone()),
                reach: Reach::Local,
            })
        });
        self.global_at(addr).into_iter().chain(locals.filter(move |local| local.range.contains(addr)))
    }

    /// What a variable of some frame points to, if that holds `addr`.
    fn pointee_at(&self, (frame, variable): &(usize, Variable), addr: Addr) -> Option<Object> {
        let (start, ty) = variable.target.as_ref().filter(|(_, ty)| ty.size > 1)?;
        let range = AddrRange { addr: *start, len: ty.size };
        let reach = if *frame == self.own_frame { Reach::Pointee } else { Reach::CallersPointee };
        range.contains(addr).then(|| Object {
            name: variable.name.clone(),
            range,
            ty: Some(ty.clone()),
            reach,
        })
    }

    /// The best name for what lies at `addr`. An arena says less than a pointer into it, and a caller's pointer,
    /// which is more often stale, says less than one of the function itself.
    fn object_at(&self, addr: Addr) -> Option<Object> {
        let pointees = self.variables.iter().filter_map(|variable| self.pointee_at(variable, addr));
        let is_struct = |it: &Object| it.ty.as_ref().is_some_and(|ty| matches!(ty.kind, Kind::Record { .. }));
        let pointee = pointees.min_by_key(|it| {
            (!(it.reach == Reach::Pointee && is_struct(it)), std::cmp::Reverse(it.range.len))
        });
        let is_record = pointee.as_ref().is_some_and(is_struct);
        let is_arena = |own: &Object| {
            is_record
                && pointee
                    .as_ref()
                    .is_some_and(|it| own.place(it.range).is_text && own.place(it.range).ty.is_none())
        };
        self.variables_at(addr).next().filter(|own| !is_arena(own)).or(pointee)
    }

    pub fn place(&self, range: AddrRange) -> Option<Place> {
        self.object_at(range.addr).map(|object| object.place(range))
    }

    /// The file that has `place` as a global, if its name is a spec for these very bytes.
    pub fn home_of(&mut self, place: &Place, range: AddrRange) -> Option<String> {
        let expr = Expression::parse(&place.name).ok().filter(|_| place.reach == Reach::Global)?;
        let home = self.thread.space().mappings().holding(range.addr)?.image.name.clone();
        let found = self.thread.inspect(self.frames.last()?).whereabouts(&expr).ok()?;
        matches!(found, Whereabouts::Memory(bytes, _) if bytes == range).then_some(home)
    }

    fn block_at(&self, addr: Addr) -> Option<AddrRange> {
        heap::block_at(self.memory(), self.mapping(addr)?, addr)
    }

    /// The words for the write if it is proven to be an overrun. `pointer` is the step of `path` and the register
    /// that its start came from.
    pub fn overrun(&self, stretch: Stretch, path: &Path, pointer: Option<(usize, u8)>) -> Option<String> {
        let sources = pointer.map(|pointer| self.sources_of(path, pointer)).unwrap_or_default();
        let may_be_untyped_view = |variable: &Variable| match &variable.target {
            Some((addr, ty)) => *addr == stretch.start && !matches!(ty.kind, Kind::Record { .. }),
            None => matches!(variable.ty.kind, Kind::Pointer(_)),
        };
        let own: Vec<_> = self.variables.iter().filter(|(frame, _)| *frame == 0).collect();
        let points_to_start =
            |it: &Variable| it.target.as_ref().is_some_and(|(addr, _)| *addr == stretch.start);
        stretch.overrun(&Layouts {
            is_start_named: sources.iter().any(|(_, variable)| points_to_start(variable)),
            pointees: sources
                .into_iter()
                .filter_map(|source| self.pointee_at(source, stretch.start))
                .collect(),
            variables: self.variables_at(stretch.start).collect(),
            block: self.block_at(stretch.start),
            victim: self.object_at(stretch.reached.addr),
            has_untyped_view: own.is_empty() || own.iter().any(|(_, variable)| may_be_untyped_view(variable)),
        })
    }

    /// Whether `addr` lies in the size field of one of glibc's chunks, which follows the block before it.
    pub fn is_chunk_size(&self, addr: Addr) -> bool {
        let field = addr.wrapping_sub(addr.misalignment(8));
        field.misalignment(16) == 8
            && self.block_at(field.wrapping_sub(1)).is_some_and(|block| block.end() == field)
    }

    /// Whether a call in progress has saved its return address at `addr`.
    pub fn holds_return_address(&self, addr: Addr) -> bool {
        self.frames.iter().any(|frame| match arch::LINK_REGISTER {
            None => frame.step.frame_address == Some(addr.wrapping_add(8)),
            // The frame pointer points to a record of the caller's frame pointer and the return address.
            Some(_) => {
                frame.registers.general[usize::from(arch::FRAME_POINTER)].wrapping_add(8) == addr.get()
            }
        })
    }

    pub fn owner_of(&self, addr: Addr) -> Option<Owner> {
        let lowest = arch::stack_pointer(&self.frames.first()?.registers).saturating_sub(RED_ZONE);
        let frame = self
            .frames
            .iter()
            .find(|it| addr >= lowest && it.step.frame_address.is_some_and(|top| addr < top))?;
        let is_dead = addr < lowest + RED_ZONE && frame.step.is_return;
        let entry = self.code().function_at(frame.step.code()).filter(|_| !is_dead)?.entry;
        Some(Owner { entry, frame_address: frame.step.frame_address? })
    }

    fn is_allocator_code(&self, pc: Addr) -> bool {
        self.thread.space().mappings().code_at(pc).is_some_and(|module| {
            ["libc", "libjemalloc", "libtcmalloc"].iter().any(|it| module.image.answers_to(it))
                || module.symbol_at(pc).is_some_and(|it| runtime::is_allocator(&it.name))
        })
    }

    pub fn lead(&self, load: Load, in_allocator: bool) -> Lead {
        Lead {
            place: self.place(load.range),
            owner: self.owner_of(load.range.addr),
            block: self.block_at(load.range.addr),
            points_somewhere: load.value.as_ref().is_some_and(|value| self.is_pointer(value)),
            is_metadata: in_allocator && load.role == Role::Value && self.is_allocator_code(load.pc),
            load,
        }
    }

    /// The loads of `trail` that something can have written. `in_allocator` says that the thread is.
    pub fn leads(&self, trail: &Trail, in_allocator: bool) -> Vec<Lead> {
        let is_canary = |addr: Addr| {
            self.thread_pointer.zip(arch::THREAD_CANARY).is_some_and(|(base, at)| base + at == addr.get())
        };
        let is_variable = |load: &&Load| {
            self.mapping(load.range.addr).is_none_or(|it| it.writable) && !is_canary(load.range.addr)
        };
        let (main, side): (Vec<_>, Vec<_>) =
            trail.slice.loads.iter().filter(is_variable).partition(|it| it.role == Role::Value);
        let side = side
            .into_iter()
            .filter(|load| !in_allocator || !self.is_allocator_code(load.pc))
            .take(MAX_SIDE_LEADS);
        main.into_iter().chain(side).map(|load| self.lead(load.clone(), in_allocator)).collect()
    }

    /// What glibc printed before it aborted.
    pub fn abort_message(&self) -> Option<String> {
        let modules = self.thread.space().mappings().all();
        let record = self.memory().pointer(modules.iter().find_map(|it| it.own_symbol("__abort_msg"))?)?;
        let bytes = self.memory().vector(AddrRange { addr: record.wrapping_add(4), len: 1024 })?;
        Some(String::from_utf8_lossy(crate::model::until_nul(&bytes)).trim().to_owned())
    }
}
