//! Single-steps one instruction of a replayed thread, and posts its accesses.
//!
//! An instruction is stepped if it cannot run translated, or has faulted on a protected page. Its accesses are worked out
//! from its registers, and it runs in the program's own code. Choosing when to step is left to `running`.

use super::capture::Capture;
use super::running::{OWN_STOP, Runner, range_of, trapped};
use crate::arch::{self, ExactAccess, Passage, replay, translate};
use crate::model::{Access, Addr, AddrRange, Result};
use crate::replay::memory::PAGE;
use crate::replay::play::host::{host_failure, shadow_failure};
use crate::replay::play::native::HostStop;
use crate::replay::play::search::Pace;
use crate::replay::play::world::ReplayedSpace;
use crate::replay::point::CODE_LEN;
use crate::replay::state;
use crate::sys::debug_registers::DebugRegister;
use crate::sys::ptrace::{self, SignalInfo, Status};
use crate::target::CheckedAccess;
use std::rc::Rc;

/// The most instructions between a load-exclusive and its store that are stepped.
const EXCLUSIVE_STEPS: u8 = 32;

impl Runner<'_> {
    /// Runs the thread's next instruction untranslated and unprotected, and posts its accesses. Unless the step
    /// `is_asked_for`, a string instruction goes through all its elements.
    pub(super) fn step(&mut self, is_asked_for: bool) -> Result<HostStop> {
        let (before, translates) = (self.thread.general, self.space.checks.channel.translates);
        let (pc, host) = (self.pc(), self.space.host.tid);
        self.space
            .checks
            .protection
            .remove_traps(&self.space.host, AddrRange { addr: pc, len: CODE_LEN as u64 });
        let code = self.space.host.memory.bytes(pc, CODE_LEN);
        let instruction = arch::instruction_at(&code, pc, pc).map(Rc::new);
        self.follow_objects(false)?;
        if translates && self.follow_allocator(translate::is_return(&code))? {
            return Ok(OWN_STOP);
        } else if translates && replay::unrecordable(&code).is_some() {
            // The replayer takes this for one of the traps that it puts on such instructions.
            state::set_pc(&mut self.thread.general, pc + replay::TRAP.1);
            return Ok((
                Status::Signal(libc::SIGTRAP),
                SignalInfo { signal: libc::SIGTRAP, code: libc::SI_KERNEL, addr: 0 },
                false,
            ));
        } else if self
            .processor
            .is_some_and(|table| replay::emulate_cpuid(&code, &mut self.thread.general, table))
        {
            self.space.checks.trace_step(self.tid, &[], [&before, &self.thread.general]);
            return Ok(trapped(libc::TRAP_TRACE));
        }
        let vectors = std::cell::LazyCell::new(|| {
            arch::read_vectors(|set, words| ptrace::read_registers(host.0, set, words).is_ok())
        });
        let mut planned = self.mapped_parts(arch::accesses(&code, (&before, None), &|| *vectors));
        let writes = planned.iter().copied().filter(|each| each.access.writes());
        let mut capture = Capture::begin(
            &self.space.host.memory,
            self.space.checks.wanted(&self.space.host.memory, writes),
        );
        let stop = self.run_alone(&code, (&mut planned, &mut capture), is_asked_for)?;
        let has_run =
            stop.2 && self.pc() != pc || matches!(stop, (_, SignalInfo { code: libc::TRAP_TRACE, .. }, true));
        if has_run || stop.0 == Status::Syscall {
            self.thread.announced = None;
            self.space.checks.trace_step(self.tid, &code, [&before, &self.thread.general]);
        }
        if instruction.as_ref().is_some_and(|instruction| instruction.repeat.is_some()) {
            planned = arch::accesses(&code, (&before, Some(&self.thread.general)), &|| None);
        } else if !has_run {
            return Ok(stop);
        }
        let (checks, memory) = (&self.space.checks, &self.space.host.memory);
        capture.finish(memory);
        capture.extend(Capture::begin(
            memory,
            checks.wanted(memory, planned.iter().copied().filter(|each| !each.access.writes())),
        ));
        let is_branch = instruction.as_ref().is_none_or(|instruction| instruction.next.is_none());
        let shown = if is_branch || arch::TRAPS_BEFORE_ACCESS { before } else { self.thread.general };
        for access in [Access::Read, Access::ReadWrite, Access::Write] {
            if let Some(found) = capture.finding(&planned, access, &self.space.checks.marks) {
                self.post(CheckedAccess {
                    trap: self.trap(arch::registers_from_kernel(shown)),
                    instruction: instruction.clone(),
                    ..found
                });
            }
        }
        if translates && translate::is_return(&code) {
            self.checks().post_return();
        }
        // A fault in the middle of a string instruction comes again when the thread goes on.
        let has_news = translates && self.follow_accesses(&planned) || self.space.checks.channel.has_news();
        Ok(if has_news && !stop.2 { trapped(libc::TRAP_TRACE) } else { stop })
    }

    /// Cuts the accesses of a runaway string instruction down to what is mapped.
    fn mapped_parts(&self, mut accesses: Vec<ExactAccess>) -> Vec<ExactAccess> {
        for long in Vec::from_iter(accesses.extract_if(.., |each| each.bytes.len > *PAGE << 8)) {
            let parts = self
                .space
                .maps
                .overlapping(long.bytes)
                .filter_map(|mapping| mapping.range.intersection(long.bytes));
            accesses.extend(parts.map(|bytes| ExactAccess { bytes, ..long }));
        }
        accesses
    }

    /// Runs the instruction at the start of `code` in the program's own memory. If it faults on a protected page that
    /// is not among the `planned` accesses, that page is added to those and to the `capture`.
    fn run_alone(
        &mut self,
        code: &[u8],
        (planned, capture): (&mut Vec<ExactAccess>, &mut Capture),
        is_asked_for: bool,
    ) -> Result<HostStop> {
        let (pc, translates) = (self.pc(), self.space.checks.channel.translates);
        let ReplayedSpace { host, checks, .. } = &mut *self.space;
        for range in
            planned.iter().map(|each| each.bytes).chain([AddrRange { addr: pc, len: CODE_LEN as u64 }])
        {
            checks.protection.lift(host, &mut checks.marks, range).map_err(host_failure)?;
        }
        if arch::begins_exclusive(code) {
            self.thread.steps_left = EXCLUSIVE_STEPS;
        }
        let has_register = |bytes: AddrRange| {
            self.thread.debug_registers.iter().any(|register| range_of(register).overlaps(bytes))
        };
        if !planned.iter().any(|each| has_register(each.bytes))
            && let Some((addr, bytes)) = arch::emulate_exclusive_store(code, &mut self.thread.general)
        {
            self.thread.steps_left = 0;
            return host
                .memory
                .write(addr, &bytes)
                .map(|()| trapped(libc::TRAP_TRACE))
                .map_err(shadow_failure);
        }
        let has_slot = translates || (self.thread.debug_registers.len() as u64) < arch::SLOT_RULES.data_slots;
        let pace = match replay::passage(code, pc) {
            Passage::Repeats(next) if has_slot && !is_asked_for && !arch::TRAPS_BEFORE_ACCESS => {
                Pace::Breakpoint(DebugRegister::execute(next.get(), arch::EXECUTE_LEN))
            }
            _ => Pace::Step,
        };
        loop {
            let stop = self.space.run(self.thread, (None, Some(pace)), !translates)?;
            let (ReplayedSpace { host, checks, .. }, fault) =
                (&mut *self.space, arch::untagged(Addr::new(stop.1.addr)));
            match stop {
                (Status::Signal(libc::SIGSEGV), ..) if checks.protection.protects(fault) => {
                    let unknown = ExactAccess {
                        bytes: AddrRange { addr: fault, len: 1 }.aligned(*PAGE),
                        access: Access::Write,
                        is_certain: false,
                    };
                    capture.extend(Capture::begin(
                        &host.memory,
                        checks.wanted(&host.memory, [unknown].into_iter()),
                    ));
                    checks.protection.lift(host, &mut checks.marks, unknown.bytes).map_err(host_failure)?;
                    planned.push(unknown);
                }
                (Status::Signal(_), SignalInfo { code: ..=0, .. }, _) => {}
                (_, _, true)
                    if pace != Pace::Step
                        && self.pc() != pc
                        && self.thread.fired.iter().all(|fired| !fired.is_execute()) =>
                {
                    // The breakpoint that has ended the step is not the thread's own.
                    replay::rearm_breakpoint(&mut self.thread.general);
                    return Ok(stop);
                }
                _ => return Ok(stop),
            }
        }
    }
}
