//! A *window* is the moment for which protected pages are open: every other thread is kept out of the
//! program's code, the write runs, and the pages are protected again. It lasts for one write, inside one step
//! of the engine's loop.
//!
//! The writer is not stopped at its fault. `/proc/TID/syscall` gives the address of its instruction, and a
//! breakpoint after that instruction, the *fence*, stops it afterwards. Single-stepping would kill the thread
//! if tripline died.
//!
//! A thread that is inside a syscall is left alone, since it stops at the syscall's exit anyway. Any other is
//! interrupted. Their stops are reported after the window has closed, and the engine releases them. Closing
//! early is always safe, since a thread that has not written yet just faults again.

pub mod attribution;
mod fault_ids;

pub use fault_ids::FaultIds;

use super::geometry::page_of;
use super::interface::PageFault;
use super::precautions::SyscallLog;
use super::protection::{Differences, Protection};
use super::write::{PageWrite, Writer};
use crate::arch;
use crate::model::{Access, Addr, AddrRange, Error, Instance, Patch, Registers, Tid};
use crate::plan::Store;
use crate::target::{AddressSpace, Asleep, RunPhase, Tasks};
use attribution::Attribution;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

/// Where a trap comes before the access, as on arm64, the kernel steps a thread over its breakpoint, and a
/// stop undoes that. There, threads are single-stepped over their stores instead of having fences.
const HAS_FENCES: bool = !arch::TRAPS_BEFORE_ACCESS;

/// An interrupted thread runs no more of the program, but may take this long to report its stop.
const INTERRUPT_PATIENCE_NS: u64 = 200_000_000;
/// How long a writer may go without faulting or stopping before the window closes anyway.
const WRITE_PATIENCE_NS: u64 = 1_000_000_000;
/// After so long without a fault or a stop, a writer is checked for having fallen asleep in a syscall.
const FIRST_LOOK_NS: u64 = 300_000;
/// How many bytes of one window's pages are kept as they were before. Of a longer write only the last
/// [`LAST_PAGES`] are kept besides, to tell where it ended.
const MAX_KEPT_BYTES: u64 = 8 << 20;
const LAST_PAGES: usize = 16;
/// The most single steps through one call of a copying routine.
const MAX_STEPS: u32 = 100_000;

/// Decodes the store at which a thread waits.
pub type Classify<'a> = &'a mut dyn FnMut(&AddressSpace, &Registers) -> Option<Store>;

/// The page on which a write cannot be let through, and why.
pub type Impasse = (AddrRange, Error);

/// For each thread that is about to make a scatter store: where it waits, and the bytes that it will write.
/// The instruction clears its mask as it runs, so the mask must be read at a stop before it.
type Scatters = FxHashMap<Tid, (Asleep, Option<Vec<AddrRange>>)>;

/// What the windows of one address space remember from one to the next.
#[derive(Default)]
pub struct WindowHistory {
    pub fault_ids: FaultIds,
    pub scatters: Scatters,
}

/// What happened in a window.
pub struct WindowOutcome {
    pub writes: Vec<PageWrite>,
    /// How the opened pages differed from their baseline before they were opened.
    pub unaccounted: Differences,
    /// The instances on the opened pages, if a syscall whose outputs are not known has run meanwhile.
    pub exposed: Vec<Rc<Instance>>,
}

pub struct Window<'a> {
    tasks: &'a mut Tasks,
    protection: &'a mut Protection,
    syscalls: &'a SyscallLog,
    history: &'a mut WindowHistory,
    /// The threads that wait at a fault in the program's code, or seem to.
    faulted: Vec<(Tid, Asleep)>,
    /// The threads that have been interrupted, and have not been seen to stop.
    interrupted: Vec<Tid>,
    /// The threads inside a syscall that may write anywhere.
    unpredictable: Vec<Tid>,
    attribution: Attribution,
    unaccounted: Differences,
    /// Each open page, with the bytes that it held before, if there was room to keep them.
    opened: BTreeMap<Addr, Option<Vec<u8>>>,
    /// The last pages that were opened past [`MAX_KEPT_BYTES`], which are kept nevertheless.
    latest: VecDeque<Addr>,
}

impl<'a> Window<'a> {
    /// Keeps the space's threads from running the program's code, except those that wait at a fault already.
    pub fn new(
        tasks: &'a mut Tasks,
        protection: &'a mut Protection,
        syscalls: &'a SyscallLog,
        history: &'a mut WindowHistory,
    ) -> Self {
        let (threads, attribution) =
            (tasks.threads_of(protection.space), Attribution::new(protection.space, tasks.now()));
        let (faulted, interrupted, unpredictable, unaccounted, opened, latest) = Default::default();
        let mut window = Self {
            tasks,
            protection,
            syscalls,
            history,
            faulted,
            interrupted,
            unpredictable,
            attribution,
            unaccounted,
            opened,
            latest,
        };
        threads.into_iter().for_each(|tid| window.keep_out(tid));
        window
    }

    fn keep_out(&mut self, tid: Tid) {
        self.history.fault_ids.introduce(tid, &*self.protection.system);
        let phase = self.tasks.threads().phase(tid);
        if !phase.is_running() {
            return;
        }
        if let Some(syscall) = self.syscalls.in_flight(tid, self.tasks) {
            let threads = self.tasks.threads();
            if !syscall.has_known_outputs() && !threads.has_stopped(tid) {
                self.unpredictable.push(tid);
            } else if syscall.reach().any(|bytes| self.protection.protects_any(bytes))
                && !threads.has_stopped(tid)
            {
                self.attribution.add_syscall(tid, syscall);
            }
            return;
        }
        match self.waits_at(tid) {
            // After a signal, the fault may be the kernel's, which writes the frame and then runs the
            // handler.
            Some(asleep @ Asleep { syscall: None, .. }) if phase != RunPhase::Signalled => {
                self.faulted.push((tid, asleep))
            }
            _ => self.interrupt(tid),
        }
    }

    fn waits_at(&self, tid: Tid) -> Option<Asleep> {
        self.protection.system.waits_at(self.protection.space, tid)
    }

    fn sleeps_in_syscall(&self, tid: Tid) -> bool {
        self.waits_at(tid).is_some_and(|asleep| asleep.syscall.is_some())
    }

    fn thread_of(&self, fault: PageFault) -> Option<Tid> {
        self.history.fault_ids.thread_of(fault)
    }

    fn interrupt(&mut self, tid: Tid) {
        let threads = self.tasks.threads();
        if !threads.has_stopped(tid) && threads.interrupt(tid) {
            self.interrupted.push(tid);
        }
    }

    /// Notes a writer's fault and what its page holds, and checks that against the baseline.
    fn note(&mut self, writer: usize, addr: Addr) {
        let page = page_of(addr);
        let faults = &mut self.attribution.writes[writer].faults;
        if !self.opened.contains_key(&page.addr) || !faults.iter().any(|&known| page.contains(known)) {
            faults.push(addr);
        }
        if self.opened.contains_key(&page.addr) {
            return;
        }
        let old = self.tasks.space(self.protection.space).memory().vector(page);
        if let Some(old) = &old {
            self.protection.baseline.observe(page.addr, old, &mut self.unaccounted);
        }
        self.opened.insert(page.addr, old);
        if self.opened.len() as u64 * page.len > MAX_KEPT_BYTES {
            self.latest.push_back(page.addr);
        }
        if self.latest.len() > LAST_PAGES {
            self.opened.extend(self.latest.pop_front().map(|oldest| (oldest, None)));
        }
    }

    /// Unprotects the page of a writer's fault, which lets the writer go on.
    fn open(&mut self, writer: usize, addr: Addr) {
        self.note(writer, addr);
        if self.protection.set(page_of(addr), false).is_err() {
            self.protection.put_off(addr);
        }
    }

    /// Lets the kernel's waiting writes through, or else one store of the program's.
    pub fn serve(&mut self, classify: Classify) -> Result<(), Impasse> {
        let faults = self.protection.read_faults();
        let at_fault = |fault: &PageFault| {
            let tid = self.thread_of(*fault)?;
            let &(_, asleep) = self.faulted.iter().find(|(faulted, _)| *faulted == tid)?;
            Some((tid, asleep, fault.addr))
        };
        let first = faults.iter().find_map(at_fault);
        let in_kernel = self.hold_all_but(first.map(|(tid, ..)| tid), faults);
        match first {
            Some((tid, asleep, addr)) if in_kernel.is_empty() => {
                self.let_store_run(tid, asleep, addr, classify)
            }
            _ => {
                first.into_iter().for_each(|(tid, ..)| self.interrupt(tid));
                self.let_kernel_write(&in_kernel);
                Ok(())
            }
        }
    }

    /// Stops every thread that is not inside a syscall. The kernel's waiting writes are let through, since
    /// their threads cannot stop before that.
    pub fn stop_all(&mut self) {
        let faults = self.protection.read_faults();
        let in_kernel = self.hold_all_but(None, faults);
        self.let_kernel_write(&in_kernel);
    }

    fn let_kernel_write(&mut self, faults: &[PageFault]) {
        // Opening a page wakes all who wait on it, so each must be noted before any runs.
        let noted: Vec<_> = faults.iter().map(|&fault| (self.kernel_writer(fault), fault.addr)).collect();
        noted.iter().for_each(|&(writer, addr)| self.note(writer, addr));
        noted.iter().for_each(|&(writer, addr)| self.open(writer, addr));
        self.await_writers(true);
    }

    /// Stops every faulted thread but `writer`, and waits for the threads that are on their way to a stop.
    /// Returns the faults that are the kernel's, whose threads cannot stop before they have written.
    fn hold_all_but(&mut self, writer: Option<Tid>, mut faults: Vec<PageFault>) -> Vec<PageFault> {
        for (tid, _) in std::mem::take(&mut self.faulted).into_iter().filter(|&(tid, _)| Some(tid) != writer)
        {
            self.interrupt(tid);
        }
        let (start, mut in_kernel) = (self.tasks.now(), Vec::new());
        loop {
            self.interrupted.retain(|&tid| !self.tasks.threads().has_stopped(tid));
            in_kernel.extend(faults.extract_if(.., |fault| self.is_kernels(*fault)));
            let ids = &self.history.fault_ids;
            self.interrupted.retain(|&tid| !in_kernel.iter().any(|&fault| ids.thread_of(fault) == Some(tid)));
            if self.interrupted.is_empty() || self.tasks.now() - start > INTERRUPT_PATIENCE_NS {
                break;
            }
            self.protection.system.pause();
            for fault in self.protection.read_faults() {
                // With an interrupt pending, the kernel retries its write again and again, and the program
                // never does. So a thread's second fault is the kernel's.
                match faults.iter().position(|known| known.thread == fault.thread) {
                    Some(index) => {
                        in_kernel.push(PageFault { addr: fault.addr, ..faults.swap_remove(index) })
                    }
                    None if in_kernel.iter().any(|known| known.thread == fault.thread) => {}
                    None => faults.push(fault),
                }
            }
        }
        for fault in faults {
            if self.thread_of(fault).is_some_and(|tid| self.interrupted.contains(&tid)) {
                self.protection.put_off(fault.addr);
            }
        }
        in_kernel
    }

    /// Whether a fault is known to be made by the kernel, and not by an instruction of the program.
    fn is_kernels(&self, fault: PageFault) -> bool {
        let (Some(tid), threads) = (self.thread_of(fault), self.tasks.threads_ref()) else { return true };
        if self.interrupted.contains(&tid) {
            return self.sleeps_in_syscall(tid);
        }
        let phase = threads.phase(tid);
        phase == RunPhase::New || phase.is_running() && threads.syscall_in_flight(tid).is_some()
    }

    /// The index of the write that a fault belongs to. If its thread has none yet, one of the kernel's is
    /// added.
    fn kernel_writer(&mut self, fault: PageFault) -> usize {
        let tid = self.thread_of(fault);
        self.attribution.kernel_writer(tid, tid.and_then(|tid| self.syscalls.in_flight(tid, self.tasks)))
    }

    /// Lets the store run at which `tid` waits for `addr`, and sees to it that the thread stops afterwards.
    fn let_store_run(
        &mut self,
        tid: Tid,
        asleep: Asleep,
        addr: Addr,
        classify: Classify,
    ) -> Result<(), Impasse> {
        let mut before = Registers { pc: asleep.pc.get(), ..Registers::default() };
        before.general[usize::from(arch::STACK_POINTER)] = asleep.sp.get();
        if !HAS_FENCES {
            let threads = self.tasks.threads();
            let registers = if threads.hold(tid) { threads.registers(tid) } else { None };
            let Some(registers) = registers else { return Ok(()) };
            before = registers;
        }
        let store = self.plan(tid, &before, addr, classify).map_err(|why| {
            self.protection.put_off(addr);
            (page_of(addr), why)
        })?;
        let mut scattered = None;
        if store
            .instruction
            .operands
            .iter()
            .any(|operand| operand.lanes.is_some_and(|lanes| lanes.is_scattered()))
        {
            match self.history.scatters.remove(&tid) {
                Some((at, lanes)) if at == asleep => scattered = lanes,
                _ => {
                    self.read_scatter_mask(tid, asleep, &store);
                    return Ok(());
                }
            }
        }
        let returns_to = store.copy_returns_to;
        let writer = Writer::Program { store, before: before.into(), scattered };
        let writer = self.attribution.add_writer(Some(tid), writer);
        self.open(writer, addr);
        if HAS_FENCES {
            self.await_writers(false);
        } else {
            self.step_over(tid, returns_to);
        }
        // The thread has not reached its fence if a copy was cut short.
        self.interrupt(tid);
        Ok(())
    }

    /// Stops the thread to read the mask of its scatter store. The thread faults again once it is released.
    fn read_scatter_mask(&mut self, tid: Tid, asleep: Asleep, store: &Store) {
        let threads = self.tasks.threads();
        let is_held = threads.hold(tid);
        let lanes = || store.instruction.masked_writes(&threads.registers(tid)?, &threads.vectors(tid)?);
        self.history.scatters.insert(tid, (asleep, if is_held { lanes() } else { None }));
    }

    /// Steps a held thread over its store, or with `returns_to` through the rest of its copying routine.
    fn step_over(&mut self, tid: Tid, returns_to: Option<Addr>) {
        for _ in 0..MAX_STEPS {
            if !self.tasks.threads().start_step(tid) {
                return;
            }
            self.await_writers(false);
            let threads = self.tasks.threads();
            let has_returned = || threads.registers(tid).is_none_or(|now| Some(now.pc_addr()) == returns_to);
            if returns_to.is_none() || threads.phase(tid).is_running() || has_returned() {
                return;
            }
        }
    }

    /// Decodes the store, and sets the fence after it. A store in a routine such as `memcpy` is a *copy*,
    /// whose fence is at the routine's return address, so that the whole call is one write.
    fn plan(&mut self, tid: Tid, before: &Registers, addr: Addr, classify: Classify) -> Result<Store, Error> {
        let unknown = || Error::new(format!("the instruction at {:#x} cannot be followed", before.pc));
        let mut store = classify(self.tasks.space(self.protection.space), before).ok_or_else(unknown)?;
        if store.instruction.exclusive {
            let error = Error::new("a store-exclusive on its page would never succeed");
            return Err(error.with_hint("build with LSE atomics (-march=armv8.1-a)"));
        }
        // What a copy writes after its first store is known only by the bytes that change. So it runs as one
        // write only once it is sure to be a hit of the one place on the page.
        let operands = store
            .instruction
            .operands
            .iter()
            .filter(|operand| operand.writes && !store.instruction.is_masked());
        let bytes = AddrRange { addr, len: operands.map(|operand| operand.width).fold(1, u64::max) };
        if !self.protection.instances_on(page_of(addr)).all(|instance| instance.watches_any(bytes)) {
            store.copy_returns_to = None;
        }
        let fence = match store.copy_returns_to.or(store.instruction.next) {
            _ if !HAS_FENCES => return Ok(store),
            Some(next) => (next, Access::Execute),
            // An instruction such as an indirect call goes on at an unknown address, so the fence is on the
            // bytes that it pushes.
            None if store.instruction.moves_stack => (addr, Access::Write),
            None => return Err(unknown()),
        };
        match self.protection.system.set_fence(self.protection.space, tid, Some(fence)) {
            Ok(()) | Err(nix::Error::ESRCH) => Ok(store),
            Err(errno) => {
                Err(Error::new(format!("thread {tid} has no breakpoint to stop at after a write: {errno}"))
                    .with_hint("watch fewer places, or end other debuggers")
                    .or_limit(&errno.into()))
            }
        }
    }

    /// Whether a copy that runs as one write has come to a page with an instance that its first page does not
    /// have.
    fn leaves_its_place(&self, writer: usize, addr: Addr) -> bool {
        let write = &self.attribution.writes[writer];
        let is_new = |instance: &Rc<Instance>| {
            !instance.range.is_some_and(|range| range.overlaps(page_of(write.faults[0])))
        };
        write.is_copy() && self.protection.instances_on(page_of(addr)).any(is_new)
    }

    /// Opens the pages that the writers fault on, until each writer has stopped or sleeps. With
    /// `admits_more`, other syscalls may become writers too.
    fn await_writers(&mut self, admits_more: bool) {
        let mut last_fault_ns = self.tasks.now();
        loop {
            let (is_late, mut has_sleeper) = (self.tasks.now() - last_fault_ns > FIRST_LOOK_NS, false);
            let is_over = (0..self.attribution.writes.len()).all(|writer| {
                let (tid, threads) = (self.attribution.writes[writer].tid, self.tasks.threads());
                if tid.is_some_and(|tid| threads.phase(tid) != RunPhase::New && threads.has_stopped(tid)) {
                    return true;
                }
                has_sleeper = true;
                is_late && tid.is_none_or(|tid| self.sleeps_in_syscall(tid))
            });
            if is_over && !has_sleeper {
                return;
            }
            // A writer that seems to sleep may be waiting for one more page.
            let faults = self.protection.read_faults();
            if faults.is_empty() && (is_over || self.tasks.now() - last_fault_ns > WRITE_PATIENCE_NS) {
                return;
            }
            let mut is_cut_short = false;
            for fault in faults {
                let tid = self.thread_of(fault);
                let is_writing =
                    tid.is_some() && self.attribution.writes.iter().any(|write| write.tid == tid);
                let is_in_syscall = |tid| self.tasks.threads_ref().syscall_in_flight(tid).is_some();
                if is_writing || admits_more && tid.is_none_or(is_in_syscall) {
                    let writer = self.kernel_writer(fault);
                    if !self.leaves_its_place(writer, fault.addr) {
                        self.open(writer, fault.addr);
                        last_fault_ns = self.tasks.now();
                        continue;
                    }
                    is_cut_short = true;
                }
                self.protection.put_off(fault.addr);
            }
            if is_cut_short {
                return;
            }
            self.protection.system.pause();
        }
    }

    /// Protects the pages again, and returns what each writer did.
    pub fn close(self) -> WindowOutcome {
        let Self { tasks, protection, mut attribution, opened, .. } = self;
        let (space, threads) = (tasks.space(protection.space), tasks.threads_ref());
        protection.close(opened.keys().copied());
        let mut exposed = Vec::new();
        let has_run = |&tid: &Tid| {
            !threads.activity(tid).is_asleep()
                && !attribution.writes.iter().any(|write| write.tid == Some(tid))
        };
        if !opened.is_empty() && self.unpredictable.iter().any(has_run) {
            exposed.extend(opened.keys().flat_map(|&page| protection.instances_on(page_of(page))).cloned());
        }
        let mut faults = attribution.faults_by_page();
        for (addr, old) in opened {
            let (page, faults) = (page_of(addr), faults.remove(&addr).unwrap_or_default());
            let new = space.memory().vector(page);
            if let Some(new) = &new {
                protection.baseline.replace(addr, new);
            }
            match old.zip(new) {
                Some((old, new)) => attribution.share_out(Patch { addr, old, new }, &faults, threads),
                None => faults.iter().for_each(|&(_, writer)| attribution.writes[writer].note_unkept(page)),
            }
        }
        WindowOutcome { writes: attribution.finish(protection), unaccounted: self.unaccounted, exposed }
    }
}
