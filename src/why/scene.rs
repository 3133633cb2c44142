//! A held thread as `why` looks at it: its frames, the objects in view, and the way that it came.

use super::code::{Code, Decoded};
use super::heap;
use super::lead::{Lead, Owner};
use super::naming::{Object, Overrun, Place, Reach};
use super::path::{Fate, Known, Path, Step, little_endian};
use super::rewind::{Rewinder, Trail};
use super::runtime;
use super::slice::{Load, Role, Seed};
use crate::arch::{self, Operation};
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
const MAX_OVERRUN_BYTES: u64 = 16 << 20;
const RED_ZONE: u64 = 128;

pub struct Scene<'a> {
    thread: HeldThread<'a>,
    decoded: &'a Decoded,
    frames: Vec<LiveFrame>,
    is_truncated: bool,
    thread_pointer: Option<u64>,
    mappings: Vec<Mapping>,
    /// Of the innermost frame first.
    variables: Vec<Variable>,
    /// How many of them that frame has.
    own_variables: usize,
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
        let is_own = |frame: &&LiveFrame| {
            thread
                .space()
                .mappings()
                .code_at(frame.step.code())
                .is_some_and(|it| !it.image.answers_to("libc"))
        };
        let own: Vec<LiveFrame> = frames.iter().filter(is_own).take(FRAMES_IN_VIEW).copied().collect();
        let by_frame: Vec<_> = own.iter().map(|frame| thread.inspect(frame).variables()).collect();
        let own_variables = by_frame.first().map_or(0, Vec::len);
        let variables = by_frame.into_iter().flatten().collect();
        let (thread_pointer, mappings) =
            (thread.thread_pointer(), procfs::mappings(thread.tid()).unwrap_or_default());
        Self {
            thread,
            decoded,
            frames,
            is_truncated,
            thread_pointer,
            mappings,
            variables,
            own_variables,
            trace,
        }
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

    /// The variable that points to `addr`.
    pub fn pointer_called(&self, addr: Addr) -> Option<&str> {
        self.variables
            .iter()
            .find(|it| it.target.as_ref().is_some_and(|(to, _)| *to == addr))
            .map(|it| &*it.name)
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

    /// The arguments that frame `index` has passed to its callee, as far as its code tells.
    pub fn arguments_from(&self, index: usize) -> Option<(Rc<Operation>, Known)> {
        let call = self.call_in(index)?;
        let path = self.trail(call, Known::default(), &[], false).path;
        Some((path.steps()[0].operation.clone(), path.steps()[0].before))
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

    /// The best that is known of what lies at `addr`. An arena says less than a pointer into it.
    fn object_at(&self, addr: Addr) -> Option<Object> {
        let object = |variable: &Variable, start, ty: &Arc<crate::model::Type>, reach| {
            let range = AddrRange { addr: start, len: ty.size };
            range.contains(addr).then(|| Object {
                name: variable.name.clone(),
                range,
                ty: Some(ty.clone()),
                reach,
            })
        };
        let local = || self.variables.iter().find_map(|it| object(it, it.addr?, &it.ty, Reach::Local));
        let pointees = self.variables.iter().enumerate().filter_map(|(index, it)| {
            let (start, ty) = it.target.as_ref().filter(|(_, ty)| ty.size > 1)?;
            object(
                it,
                *start,
                ty,
                if index < self.own_variables { Reach::Pointee } else { Reach::CallersPointee },
            )
        });
        let pointee = pointees.min_by_key(|it| std::cmp::Reverse(it.range.len));
        let is_record = pointee
            .as_ref()
            .and_then(|it| it.ty.as_ref())
            .is_some_and(|ty| matches!(ty.kind, Kind::Record { .. }));
        let is_arena = |own: &Object| {
            is_record
                && pointee
                    .as_ref()
                    .is_some_and(|it| own.place(it.range).is_text && own.place(it.range).ty.is_none())
        };
        self.global_at(addr).or_else(local).filter(|own| !is_arena(own)).or(pointee)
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

    /// For a write that began at `start` and has reached `addr`: by a sweep, or else by an index.
    pub fn overrun(&self, start: Addr, addr: Addr, is_sweep: bool) -> Option<Overrun> {
        if start.abs_diff(addr) > MAX_OVERRUN_BYTES {
            return None;
        }
        // An index may count from an element or two before its array.
        let is_near_its_array = |own: Object| {
            !own.range.contains(start)
                && own.range.addr.wrapping_offset_from(start) <= 16
                && own.has_array_at(addr)
                && own.range.len > 16
        };
        if !is_sweep && self.object_at(addr).is_some_and(is_near_its_array) {
            return None;
        }
        let of_block = || {
            let block =
                self.block_at(start).filter(|it| addr >= it.end() && (is_sweep || it.addr == start))?;
            Some(Overrun {
                words: format!("past the end of {}", crate::model::name_of_block(Some(block.len), None)),
                is_certain: true,
            })
        };
        let of_object = self.object_at(start).and_then(|object| object.overrun(start, addr, is_sweep));
        match of_object {
            Some(overrun) if !overrun.is_certain => Some(of_block().unwrap_or(overrun)),
            _ => of_object.or_else(of_block),
        }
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
