//! Runs a thread from the code cache, until it stops for something other than more translation.
//!
//! The thread's registers are the program's before and after, so nobody else ever sees an address in the arena. Reading
//! the log is left to the caller, which must do so after every run: the log refers to the cache, and the cache is
//! emptied when it is full.

use super::arena::Arena;
use super::cache::{CodeCache, MAX_BLOCK};
use super::heap::Heap;
use super::marks::Marks;
use super::objects::ObjectCalls;
use crate::arch::{
    self, AccessFilter, CodeKind, GeneralSet, Hooks, Instruction, ObjectHook, Origin, Probe, Stage,
    StretchRecord, TranslationPlan, translate,
};
use crate::model::{Addr, AddrRange, Result};
use crate::replay::play::host::{Host, host_failure, shadow_failure};
use crate::replay::play::maps::RecordedMappings;
use crate::replay::point::CODE_LEN;
use crate::replay::state;
use crate::sys::check_code::{SCRATCH, arena, context, routine};
use crate::sys::ptrace::{self, FLOAT_REGISTERS, Resume, SignalInfo, Status};
use crate::target::SharedSink;
use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::rc::Rc;

const FAULTS: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP];

/// An address, and the values by which the thread is known to be at the right turn of it.
pub type Goal = (Addr, Vec<(Probe, u64)>);

/// All that translated code depends on, beside the program's. Whoever changes it must invalidate that code.
#[derive(Default)]
pub struct Instrumentation {
    pub checks_reads: bool,
    pub emulates_cpuid: bool,
    pub goal: Option<Goal>,
    /// The addresses at which threads trap, each with how often in a row nobody has wanted that.
    pub traps: FxHashMap<Addr, u8>,
    /// The instructions whose accesses `--allow` drops.
    pub allowed: FxHashSet<Addr>,
    /// At most one of these two is followed.
    pub heap: Option<Heap>,
    pub objects: Option<ObjectCalls>,
    /// The addresses that the calls for `objects` have returned to. They are never forgotten, as the arena has them too.
    pub return_addresses: FxHashSet<Addr>,
    /// With a sink, the code writes a trace and checks nothing.
    pub sink: Option<SharedSink>,
}

impl Instrumentation {
    /// The marks that a byte of a followed block or object counts as having. They are 0 if none is followed.
    pub fn followed_marks(&self) -> u8 {
        let of_objects = self.objects.as_ref().map_or(0, |objects| objects.marks);
        self.heap.as_ref().map_or(of_objects, |heap| heap.marks)
    }

    pub fn object_hook(&self, pc: Addr) -> ObjectHook {
        let hook = |objects: &ObjectCalls| ObjectHook {
            is_return: self.return_addresses.contains(&pc),
            ..objects.hook_at(pc)
        };
        self.objects.as_ref().map(hook).unwrap_or_default()
    }
}

struct Plan<'a>(&'a Instrumentation, &'a CodeCache);

impl TranslationPlan for Plan<'_> {
    fn checks_reads(&self) -> bool {
        self.0.checks_reads
    }

    fn follows_allocator(&self) -> bool {
        self.0.heap.is_some()
    }

    fn emulates_cpuid(&self) -> bool {
        self.0.emulates_cpuid
    }

    fn hooks(&self, pc: Addr) -> Hooks<'_> {
        let Instrumentation { goal, traps, heap, .. } = self.0;
        Hooks {
            probes: goal.as_ref().filter(|(at, _)| *at == pc).map(|(_, probes)| &probes[..]),
            traps: traps.contains_key(&pc),
            allocator: heap.as_ref().and_then(|heap| heap.function_at(pc)),
            object: self.0.object_hook(pc),
        }
    }

    fn is_translated(&self, pc: Addr) -> bool {
        self.1.find(pc).is_some()
    }

    fn record_of(&self, code: &[u8], pc: Addr) -> StretchRecord {
        let empty = StretchRecord { number: 0, values: Vec::new() };
        self.0.sink.as_ref().map_or(empty, |sink| sink.borrow_mut().record_of(code, pc))
    }
}

/// Why a thread has left the cache.
pub enum CacheExit {
    /// The thread has made a syscall, or has faulted, as it would have untranslated.
    Stop(Status, SignalInfo),
    /// The thread has been paused, or has come to a trap or to its goal.
    Paused {
        is_past_hooks: bool,
    },
    /// The thread's next instruction must run untranslated.
    Untranslated,
    /// The thread has just run the instruction of this [site](Translator::site), and made an access that is not in the log.
    Accessed(u32),
    /// The thread is at the entry of an allocator's function, or at its return, and the routine has not followed that.
    AllocatorCall,
    AllocatorReturn,
    /// The thread is at a hook for objects, and the routine has not logged that.
    ObjectHook,
}

/// The parts of an address space that a run needs.
pub struct Surroundings<'a> {
    pub host: &'a mut Host,
    pub maps: &'a RecordedMappings,
    pub marks: &'a mut Marks,
    pub instrumentation: &'a Instrumentation,
}

pub struct Translator {
    pub arena: Arena,
    pub cache: CodeCache,
    /// The instruction of each stub, by the offset of the stub.
    stubs: BTreeMap<u32, Rc<Instruction>>,
    /// The filter that has been compiled for each number.
    filters: [Option<AccessFilter>; 8],
    /// The word of the floating-point registers in which translated code may have left an address in the cache.
    leaves_address_in: Option<usize>,
    /// Where the thread was when it last left the cache.
    pub left_at: Option<Origin>,
}

impl Translator {
    pub fn new(mut arena: Arena) -> Self {
        arena.set_word(context::CURSOR, arena.address(arena::LOG));
        let (stubs, filters) = Default::default();
        Self {
            cache: CodeCache::new(&mut arena),
            arena,
            stubs,
            filters,
            leaves_address_in: None,
            left_at: None,
        }
    }

    /// Drops every translation.
    pub fn empty(&mut self, marks: &mut Marks) {
        self.cache.invalidate_writable(&mut self.arena, marks);
        self.arena.set_word(context::CURSOR, self.arena.address(arena::LOG));
        (self.cache, self.stubs, self.filters) =
            (CodeCache::new(&mut self.arena), Default::default(), Default::default());
    }

    pub fn invalidate(&mut self, marks: &mut Marks, range: AddrRange) {
        self.cache.invalidate(&mut self.arena, marks, range);
    }

    pub fn set_filter(&mut self, number: usize, filter: &AccessFilter) {
        if self.filters[number].as_ref() != Some(filter) {
            self.cache.add_filter(&mut self.arena, number, filter);
            self.filters[number] = Some(filter.clone());
        }
    }

    /// The instruction of the stub that has the code at `offset`.
    pub fn site(&self, offset: u32) -> Option<&Rc<Instruction>> {
        self.stubs.range(..=offset).next_back().map(|(_, instruction)| instruction)
    }

    /// The program's address for one that may be in the cache.
    fn program_address(&self, addr: u64) -> u64 {
        self.arena
            .offset(addr)
            .and_then(|offset| self.cache.origin(offset))
            .map_or(addr, |origin| origin.pc.get())
    }

    /// Runs the thread, which has had its traps at its present instruction.
    pub fn run(&mut self, general: &mut GeneralSet, around: &mut Surroundings) -> Result<CacheExit> {
        around.host.set_debug_registers(&[]).map_err(host_failure)?;
        self.arena.set_word(context::LIMIT, self.arena.address(arena::LOG_LIMIT));
        // Translated code expects to find rcx in the context.
        self.arena.set_word(context::SAVED + 8, general[translate::register_word(1)]);
        let own_base = translate::replace_shadow_base(general, self.arena.address(arena::SHADOW));
        let mut offset = self.translation_of(state::pc(general), around)?.body;
        let exit = loop {
            for range in around.marks.take_changes() {
                let keeps_followed = around.instrumentation.followed_marks() != 0;
                self.arena
                    .update_shadow(&around.host.memory, around.marks, range, keeps_followed)
                    .map_err(shadow_failure)?;
            }
            state::set_pc(general, Addr::new(self.arena.address(offset)));
            let status = around.host.run(general, Resume::Emulate).map_err(host_failure)?;
            match self.follow_stop(status, general, around)? {
                Ok(next) => offset = next,
                Err(exit) => break exit,
            }
        };
        translate::replace_shadow_base(general, own_base);
        // x87 keeps the address of its latest instruction. One in the cache could not be mapped back in a forked child,
        // or after the cache is emptied.
        if let Some(index) = self.leaves_address_in {
            let mut float = state::register_set(around.host.tid, FLOAT_REGISTERS).map_err(host_failure)?;
            let address = self.program_address(float[index]);
            if std::mem::replace(&mut float[index], address) != address {
                ptrace::write_registers(around.host.tid.0, FLOAT_REGISTERS, &float).map_err(host_failure)?;
            }
        }
        Ok(exit)
    }

    /// Works out what a stop of the host means. Returns the offset at which it goes on, or else why it does not.
    fn follow_stop(
        &mut self,
        status: Status,
        general: &mut GeneralSet,
        around: &mut Surroundings,
    ) -> Result<Result<u32, CacheExit>> {
        let info = match status {
            Status::Signal(signal) if FAULTS.contains(&signal) => {
                ptrace::signal_info(around.host.tid.0).map_err(host_failure)?
            }
            Status::Exited(_) | Status::Killed(_) => return Err(host_failure(Errno::ESRCH)),
            _ => SignalInfo::default(),
        };
        let (is_raised, lost) = (info.code > 0, || host_failure(Errno::EFAULT));
        let is_trap = is_raised && info.signal == libc::SIGTRAP;
        let at = state::pc(general).wrapping_sub(if is_trap { arch::replay::TRAP.1 } else { 0 });
        let mut offset = self.arena.offset(at.get()).ok_or_else(lost)?;
        let mut origin = self.cache.origin(offset).ok_or_else(lost)?;
        if let (Stage::Calling(_), false) = (origin.stage, is_raised) {
            // The routines stop by themselves at their next chance.
            self.arena.set_word(context::LIMIT, 0);
            return Ok(Ok(offset));
        } else if self.cache.is_routine(offset) {
            offset = self.arena.offset(self.arena.word(context::OWN_STACK - 8)).ok_or_else(lost)?;
            origin = Origin { saved: SCRATCH, ..self.cache.origin(offset).ok_or_else(lost)? };
            general[arch::kernel_flags_word()] = self.arena.word(context::FLAGS);
        }
        let pc = if origin.stage == Stage::Branching {
            Addr::new(general[translate::register_word(0)])
        } else {
            origin.pc
        };
        let before = *general;
        for number in (0..16).filter(|number| origin.saved >> number & 1 == 1) {
            general[translate::register_word(number)] = self.arena.word(context::SAVED + 8 * number as u32);
        }
        state::set_pc(general, pc);
        self.left_at = Some(origin);
        Ok(Err(match origin.stage {
            _ if status == Status::Syscall => {
                translate::correct_syscall(general);
                CacheExit::Stop(status, info)
            }
            Stage::Calling(routine::AFTER) => {
                state::set_pc(general, self.site(offset).and_then(|site| site.next).ok_or_else(lost)?);
                CacheExit::Accessed(offset)
            }
            Stage::Calling(routine::CALL) => CacheExit::AllocatorCall,
            Stage::Calling(routine::RETURN) => CacheExit::AllocatorReturn,
            Stage::Calling(routine::OBJECT) => CacheExit::ObjectHook,
            Stage::Calling(_) => CacheExit::Untranslated,
            Stage::Begun if is_raised => CacheExit::Stop(status, info),
            Stage::Untranslated if is_raised => CacheExit::Untranslated,
            Stage::Branching | Stage::Unlinked if is_raised && !self.cache.is_full() => {
                let start = self.translation_of(pc, around)?.start;
                if origin.stage == Stage::Branching {
                    self.cache.add_landing(&mut self.arena, pc);
                }
                return Ok(Ok(start));
            }
            Stage::Marked { .. } if is_raised && !self.cache.is_full() => {
                *general = before;
                return self.add_stub(origin, around).map(Ok).ok_or_else(lost);
            }
            Stage::Outdated if is_raised => {
                self.invalidate(around.marks, AddrRange { addr: pc, len: 1 });
                CacheExit::Paused { is_past_hooks: true }
            }
            stage => CacheExit::Paused {
                is_past_hooks: !matches!(stage, Stage::Arriving | Stage::Branching | Stage::Unlinked),
            },
        }))
    }

    /// The translation of the instruction at `pc`, which is made if there is none.
    fn translation_of(&mut self, pc: Addr, around: &mut Surroundings) -> Result<arch::TranslatedInstruction> {
        if let Some(found) = self.cache.find(pc) {
            return Ok(found);
        }
        // An instruction may reach into the next mapping. What is not executable is left to fault untranslated.
        let (mut end, mut kind) = (pc, CodeKind::Fixed);
        while let Some(mapping) =
            around.maps.at(end).filter(|mapping| mapping.executable && end - pc < CODE_LEN as u64)
        {
            end = mapping.range.end();
            kind = match kind {
                _ if mapping.shared => CodeKind::Shared,
                CodeKind::Fixed if mapping.writable => CodeKind::Writable,
                kind => kind,
            };
        }
        let code = around.host.memory.bytes(pc, (end - pc).min(MAX_BLOCK) as usize);
        let is_traced = around.instrumentation.sink.is_some();
        let kind = if is_traced && kind == CodeKind::Writable { CodeKind::Shared } else { kind };
        let translate = if is_traced { translate::traced_block } else { translate::block };
        let translation =
            translate((&code, pc), kind, self.cache.end(), &Plan(around.instrumentation, &self.cache));
        self.leaves_address_in = self.leaves_address_in.or(translation.leaves_address_in);
        self.cache.add_block(&mut self.arena, around.marks, (pc, kind), translation);
        self.cache.find(pc).ok_or_else(|| host_failure(Errno::ENOSYS))
    }

    /// Makes the stub for a check that has found marks, and returns its offset.
    fn add_stub(&mut self, trap: Origin, around: &Surroundings) -> Option<u32> {
        let code = around.host.memory.bytes(trap.pc, CODE_LEN);
        let stub = translate::stub(
            &code,
            trap,
            self.cache.end(),
            around.instrumentation.allowed.contains(&trap.pc),
        )?;
        let start = self.cache.append(&mut self.arena, &stub);
        self.stubs.insert(start, arch::instruction_at(&code, trap.pc, trap.pc)?.into());
        self.arena.write(trap.offset, &translate::jump(trap.offset, start));
        Some(start)
    }
}
