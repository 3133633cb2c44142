//! Runs one thread of a space that has checks, until something happens that the replayer or the engine must know of.
//!
//! In translated code the host's debug registers are of no use, so the thread's own are stood in for: by marks that
//! hold it, and by traps. To everyone else they fire as usual. On protected pages they are the real ones.
//!
//! Single-stepping is left to `stepping`, and the calls of the allocator and of objects' functions to `hooked_calls`.

use super::Checks;
use super::arena::Arena;
use super::capture::{instances_on, window};
use super::log::{self, Logged, PlainAccess};
use super::marks::{Mark, Marks, bits_for};
use super::translator::{CacheExit, Goal, Instrumentation, Surroundings, Translator};
use crate::arch::{self, ExactAccess, Stage, replay};
use crate::model::{Access, Addr, AddrRange, Error, Registers, Result, Tid, Trap};
use crate::replay::play::host::{TIMER_SIGNAL, host_failure};
use crate::replay::play::native::HostStop;
use crate::replay::play::search::PointSearch;
use crate::replay::play::tracing::traced_registers;
use crate::replay::play::world::{ReplayedSpace, ReplayedThread};
use crate::replay::state;
use crate::sys::check_code::{arena, context};
use crate::sys::debug_registers::DebugRegister;
use crate::sys::ptrace::{SignalInfo, Status};
use crate::target::{CheckedAccess, Finding, TraceCut, TraceEvent};
use nix::errno::Errno;
use smallvec::smallvec;

/// A trap that nobody has wanted so many times in a row is taken out. Hooks on returns come and go with every call.
const UNWANTED_TRAPS: u8 = 8;
pub(super) const OWN_STOP: HostStop =
    (Status::Signal(TIMER_SIGNAL), SignalInfo { signal: 0, code: 0, addr: 0 }, true);

pub(super) fn trapped(code: i32) -> HostStop {
    (Status::Signal(libc::SIGTRAP), SignalInfo { signal: libc::SIGTRAP, code, addr: 0 }, true)
}

pub(super) fn range_of(register: &DebugRegister) -> AddrRange {
    AddrRange { addr: Addr::new(register.addr), len: register.len }
}

fn access_of(register: &DebugRegister) -> Option<Access> {
    Access::of(register.sees_reads(), register.sees_writes())
}

/// A thread with its space, for one run.
pub struct Runner<'a> {
    pub tid: Tid,
    pub thread: &'a mut ReplayedThread,
    pub space: &'a mut ReplayedSpace,
    /// The answers to `cpuid`, if they are not this processor's.
    pub processor: Option<&'a arch::ProcessorTable>,
}

impl Runner<'_> {
    pub(super) fn pc(&self) -> Addr {
        state::pc(&self.thread.general)
    }

    pub(super) fn registers(&self) -> Registers {
        arch::registers_from_kernel(self.thread.general)
    }

    pub(super) fn checks(&mut self) -> &mut Checks {
        &mut self.space.checks
    }

    /// A trap of the thread, which is held.
    pub(super) fn trap(&self, registers: Registers) -> Trap {
        Trap {
            pid: self.thread.pid,
            tid: self.tid,
            registers: Some(registers),
            held: true,
            ..Trap::default()
        }
    }

    /// Runs the thread on its way to its next entry, or with `steps` for one instruction. It stops at `goal`, or at the
    /// point of `search`, whichever way it runs.
    pub fn run(
        &mut self,
        (goal, search): (Option<Goal>, Option<&mut PointSearch>),
        steps: bool,
    ) -> Result<HostStop> {
        let translates = self.space.checks.channel.translates;
        if translates {
            self.prepare_translator(goal)?;
        }
        if let Some(stop) = self.arrive(translates) {
            return Ok(stop);
        }
        let is_at_trap = self.space.checks.protection.has_trap_in(AddrRange { addr: self.pc(), len: 1 });
        // A record has at least one word, so this many words cannot stand for more instructions than there is room for.
        let words =
            self.space.checks.sink().map(|sink| sink.borrow_mut().room(self.tid) / arch::MAX_STRETCH as u64);
        if steps || is_at_trap || self.thread.steps_left > 0 || words == Some(0) {
            self.thread.steps_left = self.thread.steps_left.saturating_sub(1);
            self.step(steps)
        } else if translates {
            self.run_translated(words)
        } else {
            self.run_protected(search)
        }
    }

    /// Fires the breakpoints at the thread's instruction, unless they have fired already.
    fn arrive(&mut self, translates: bool) -> Option<HostStop> {
        let (pc, thread, checks) = (self.pc(), &mut *self.thread, &mut self.space.checks);
        let is_new = thread.announced.replace(pc) != Some(pc);
        let (is_pause, is_breakpoint) =
            (checks.pauses.remove(&pc), is_new && checks.breakpoints.contains(&pc));
        if is_pause {
            checks.post_return();
        }
        if is_breakpoint {
            checks.channel.post_breakpoint();
        }
        let is_here = |register: &DebugRegister| register.is_execute() && register.addr == pc.get();
        let fires = translates
            && !replay::is_past_breakpoint(&thread.general)
            && thread.debug_registers.iter().any(is_here);
        if fires {
            thread.fired.extend(thread.debug_registers.iter().copied().filter(is_here));
            replay::skip_breakpoint(&mut thread.general);
        }
        let is_wanted = fires || is_pause || is_breakpoint;
        if let Some(unwanted) = checks.instrumentation.traps.get_mut(&pc).filter(|_| is_new) {
            *unwanted = if is_wanted { 0 } else { *unwanted + 1 };
            if *unwanted >= UNWANTED_TRAPS {
                checks.instrumentation.traps.remove(&pc);
                checks.invalidate_at(pc);
            }
        }
        is_wanted.then_some(if fires { trapped(libc::TRAP_HWBKPT) } else { OWN_STOP })
    }

    /// Brings the translator in line with the thread's goal, its debug registers and the filters.
    fn prepare_translator(&mut self, goal: Option<Goal>) -> Result<()> {
        let (checks, thread) = (&mut self.space.checks, &*self.thread);
        if checks.translator.is_none() {
            checks.translator =
                Some(Translator::new(Arena::create(&mut self.space.host).map_err(host_failure)?).into());
        }
        checks.instrumentation.emulates_cpuid = self.processor.is_some();
        if checks.instrumentation.goal != goal {
            let at = goal.as_ref().map(|(at, _)| *at);
            let former = std::mem::replace(&mut checks.instrumentation.goal, goal).map(|(at, _)| at);
            former.into_iter().chain(at).for_each(|at| checks.invalidate_at(at));
        }
        for (_, key) in
            checks.registers.extract_if(.., |(register, _)| !thread.debug_registers.contains(register))
        {
            checks.marks.remove(key);
        }
        for register in &thread.debug_registers {
            match access_of(register) {
                None => checks.add_trap(Addr::new(register.addr)),
                Some(access) if checks.registers.iter().all(|(other, _)| other != register) => {
                    let key = checks.add_mark(Mark::holding(range_of(register), access));
                    checks.registers.push((*register, key));
                }
                Some(_) => {}
            }
        }
        let Checks { translator: Some(translator), marks, filters, instrumentation, .. } = checks else {
            return Ok(());
        };
        if translator.cache.is_full() {
            translator.empty(marks);
        }
        for (number, numbered) in (1..).zip(filters.iter()) {
            numbered.iter().for_each(|numbered| translator.set_filter(number, &numbered.filter));
        }
        instrumentation.heap.iter_mut().for_each(|heap| heap.load(&mut translator.arena, Some(self.tid)));
        Ok(())
    }

    /// If the thread is traced, it writes at most `words` words of trace.
    fn run_translated(&mut self, words: Option<u64>) -> Result<HostStop> {
        let most_bytes = words.unwrap_or(0).saturating_mul(8).min((arena::TRACE_END - arena::TRACE).into());
        let (trace_start, before) = (arena::TRACE_END - most_bytes as u32, self.thread.general);
        let stack = self.space.stack_of(&self.thread.general);
        let ReplayedSpace { host, maps, checks, .. } = &mut *self.space;
        let Checks { translator: Some(translator), marks, instrumentation, .. } = checks else {
            return Ok(OWN_STOP);
        };
        let place = instrumentation.objects.as_ref().map(|objects| objects.place).unwrap_or_default();
        for (field, value) in [
            (
                context::STACK_LOW,
                stack.addr.max(stack.end().saturating_sub(arena::MAX_STACK_COPY.into())).get(),
            ),
            (context::STACK_TOP, stack.end().get()),
            (context::THREAD_POINTER, self.thread.general[arch::THREAD_POINTER.1]),
            (context::TID, self.tid.0 as u64),
            (context::PID, self.thread.pid.0 as u64),
            (context::FOLLOWED_ACCESS, instrumentation.followed_marks().into()),
            (context::PLACE, place.addr.get()),
            (context::PLACE + 8, place.len),
            (context::TRACE_CURSOR, translator.arena.address(trace_start)),
        ] {
            translator.arena.set_word(field, value);
        }
        let exit = translator
            .run(&mut self.thread.general, &mut Surroundings { host, maps, marks, instrumentation })?;
        self.post_log()
            .and_then(|()| self.post_trace(trace_start))
            .ok_or_else(|| Error::new("the replayed program has overwritten tripline's own memory"))?;
        self.correct_marks()?;
        let is_past_hooks = !matches!(
            exit,
            CacheExit::Paused { is_past_hooks: false }
                | CacheExit::Accessed(_)
                | CacheExit::Stop(Status::Syscall, _)
        );
        self.thread.announced = is_past_hooks.then_some(self.pc());
        (if is_past_hooks { replay::skip_breakpoint } else { replay::rearm_breakpoint })(
            &mut self.thread.general,
        );
        match exit {
            CacheExit::Stop(status, info) => Ok((status, info, false)),
            // The few words that were left may not have been enough for one instruction.
            CacheExit::Paused { .. }
                if words.is_some_and(|words| words < 16) && self.pc() == state::pc(&before) =>
            {
                self.thread.steps_left = 1;
                Ok(OWN_STOP)
            }
            CacheExit::Paused { .. } => Ok(OWN_STOP),
            CacheExit::Untranslated => self.step(false),
            CacheExit::Accessed(site) => {
                self.post_held_access(site).ok_or_else(|| host_failure(Errno::EFAULT))
            }
            CacheExit::ObjectHook => self.follow_objects(true).map(|()| OWN_STOP),
            CacheExit::AllocatorCall | CacheExit::AllocatorReturn => {
                self.follow_allocator(matches!(exit, CacheExit::AllocatorReturn)).map(|_| OWN_STOP)
            }
        }
    }

    /// Gives the sink, if there is one, the trace that the thread has written from the offset `start` on.
    fn post_trace(&self, start: u32) -> Option<()> {
        let (checks, Some(translator)) = (&self.space.checks, &self.space.checks.translator) else {
            return None;
        };
        let end = translator.arena.offset(translator.arena.word(context::TRACE_CURSOR))?;
        let written = translator.arena.shared.get(start as usize..end.min(arena::TRACE_END) as usize)?;
        let cut = translator.left_at.and_then(|origin| {
            let record = origin.record?;
            let start = ((end - start) as usize / 8).checked_sub(record.words.into())?;
            let registers = traced_registers(&self.thread.general);
            Some(TraceCut { record, start, has_begun: origin.stage == Stage::Begun, registers })
        });
        checks.trace(self.tid, || TraceEvent::Ran(written, cut));
        Some(())
    }

    /// Posts the findings in the log, and the counts of the filters.
    fn post_log(&mut self) -> Option<()> {
        let (ReplayedSpace { host, checks, .. }, pid, tid) = (&mut *self.space, self.thread.pid, self.tid);
        let Checks {
            translator: Some(translator),
            marks,
            instrumentation,
            channel,
            awaits_return,
            filters,
            ..
        } = checks
        else {
            return Some(());
        };
        let trap = |registers, stack: &[u8]| Trap {
            pid,
            tid,
            registers: Some(registers),
            stack: stack.into(),
            ..Trap::default()
        };
        let is_following = instrumentation.followed_marks() != 0;
        let Instrumentation { heap, objects, return_addresses, .. } = instrumentation;
        log::drain(translator, |logged| match (logged, heap.as_mut()) {
            (Logged::Access { access, registers, stack, follows_return }, _) => {
                if follows_return && std::mem::take(awaits_return) {
                    channel.post(Finding::Return);
                }
                let found = plain_finding(access, trap(registers, stack), marks);
                if !found.instances.is_empty() || is_following {
                    channel.post(Finding::Access(found.into()));
                    *awaits_return = true;
                }
            }
            (Logged::AllocatorCall { registers, stack }, Some(heap)) => {
                heap.note_call(trap(registers, stack), channel);
            }
            (Logged::AllocatorReturn(result), Some(heap)) => {
                heap.note_return((tid, result), &host.memory, channel);
            }
            (Logged::ObjectHook { registers, stack, header }, _) => {
                let (hook, is_return) =
                    ((trap(registers, stack), header), return_addresses.contains(&registers.pc_addr()));
                objects.as_mut().and_then(|objects| objects.note(hook, is_return, channel));
            }
            (_, None) => {}
        })?;
        for (number, numbered) in (1..).zip(filters.iter()) {
            if let Some(numbered) = numbered
                && let count @ 1.. = translator.arena.take_word(context::DROPPED + 8 * number)
            {
                channel.post(Finding::Dropped(numbered.watch, count));
            }
        }
        if translator.arena.take_word(context::RETURNED) != 0 {
            checks.post_return();
        }
        Some(())
    }

    /// Posts the access that the thread has just made at `site`, and that the routine has not logged.
    fn post_held_access(&mut self, site: u32) -> Option<HostStop> {
        let translator = self.space.checks.translator.as_ref()?;
        let (instruction, addr) =
            (translator.site(site)?, Addr::new(translator.arena.word(context::ADDRESS)));
        let (start, bytes) =
            window(&self.space.host.memory, AddrRange { addr, len: instruction.operands.first()?.width });
        let access = PlainAccess::new(
            instruction,
            addr,
            (start, &bytes),
            &translator.arena.shared[context::OLD as usize..],
        )?;
        let made = [ExactAccess { bytes: access.bytes, access: access.access, is_certain: true }];
        let found = plain_finding(access, self.trap(self.registers()), &self.space.checks.marks);
        self.post(found);
        Some(if self.follow_accesses(&made) { trapped(libc::TRAP_HWBKPT) } else { OWN_STOP })
    }

    pub(super) fn post(&mut self, mut found: CheckedAccess) {
        let stack = self.space.stack_of(&self.thread.general);
        let ReplayedSpace { host, checks, .. } = &mut *self.space;
        if !found.instances.is_empty() || checks.instrumentation.followed_marks() != 0 {
            // The engine unwinds an access inside `memcpy` only after the call has returned, so the stack is copied now.
            let sp = found.trap.registers.as_ref().map_or(stack.end(), arch::stack_pointer);
            let len = stack.end().checked_offset_from(sp).unwrap_or(0).min(arena::MAX_STACK_COPY.into());
            found.trap.stack = host.memory.bytes(sp, len as usize);
            checks.channel.post(Finding::Access(found.into()));
            checks.awaits_return = true;
        }
    }

    /// Does for accesses in translated code what the processor would: drops the code that they have overwritten, and
    /// fires the thread's debug registers. Returns whether any has fired.
    pub(super) fn follow_accesses(&mut self, made: &[ExactAccess]) -> bool {
        made.iter()
            .filter(|each| each.access.writes())
            .for_each(|each| self.space.checks.invalidate(each.bytes));
        let fires = |register: &DebugRegister| {
            let is_seen = |each: &ExactAccess| {
                access_of(register).is_some_and(|seen| bits_for(seen) & bits_for(each.access) != 0)
            };
            made.iter()
                .any(|each| each.is_certain && is_seen(each) && each.bytes.overlaps(range_of(register)))
        };
        self.thread.fired.extend(self.thread.debug_registers.iter().copied().filter(fires));
        !self.thread.fired.is_empty()
    }

    /// Brings the protection and the trap instructions up to date.
    fn protect(&mut self) -> Result<()> {
        let ReplayedSpace { host, maps, checks, .. } = &mut *self.space;
        for range in checks.marks.take_changes() {
            checks.protection.update((host, maps), &checks.marks, range).map_err(host_failure)?;
        }
        let wanted = Vec::from_iter(checks.breakpoints.iter().chain(&checks.pauses).copied());
        match checks
            .protection
            .set_traps(host, &wanted)
            .into_iter()
            .find(|addr| checks.breakpoints.contains(addr))
        {
            Some(addr) => Err(Error::new(format!(
                "no breakpoint can be put at {addr:#x}, as that code is mapped shared"
            ))),
            None => Ok(()),
        }
    }

    fn run_protected(&mut self, search: Option<&mut PointSearch>) -> Result<HostStop> {
        self.protect()?;
        let (from, stop) = (self.thread.general, self.space.run(self.thread, (search, None), true)?);
        if replay::comparable(from, false) != replay::comparable(self.thread.general, false) {
            self.thread.announced = None;
        }
        let (protection, trap) = (&self.space.checks.protection, self.pc().wrapping_sub(replay::TRAP.1));
        match stop {
            (Status::Signal(libc::SIGSEGV), info, false)
                if protection.protects(arch::untagged(Addr::new(info.addr))) =>
            {
                self.step(false)
            }
            (Status::Signal(libc::SIGTRAP), _, false)
                if protection.has_trap_in(AddrRange { addr: trap, len: 1 }) =>
            {
                state::set_pc(&mut self.thread.general, trap);
                // A debug register at this address has fired before the trap.
                replay::skip_breakpoint(&mut self.thread.general);
                self.thread.announced = None;
                Ok(OWN_STOP)
            }
            _ => Ok(stop),
        }
    }
}

fn plain_finding(
    PlainAccess { instruction, bytes, access, patch }: PlainAccess,
    trap: Trap,
    marks: &Marks,
) -> CheckedAccess {
    let instances = instances_on(marks, &[bytes], access);
    CheckedAccess {
        trap,
        instruction: Some(instruction),
        access,
        runs: smallvec![bytes],
        patches: smallvec![patch],
        instances,
    }
}
