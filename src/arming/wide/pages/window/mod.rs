//! The moment for which pages are open: every other thread is kept out of the program's code, the write
//! runs, and the pages are protected again.
//!
//! A thread that is inside a system call is left alone, since it stops at the call's exit anyway. Any other is
//! interrupted. Their stops are handed out after the window has closed. Closing early is always safe, since a
//! thread that has not written yet just faults again.

use super::attribution::Attribution;
use super::baseline::Differences;
use super::fences::{Fences, HAS_FENCES};
use super::protection::{Fault, Protection, page_of};
use super::syscalls::Syscalls;
use super::write::{PageWrite, Writer};
use crate::arch;
use crate::model::{Access, Addr, AddrRange, Error, Instance, Patch, Registers, SpaceId, Tid};
use crate::plan::Store;
use crate::target::procfs::{self, Asleep};
use crate::target::{AddressSpace, ThreadControl, Tracer};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// An interrupted thread runs no more of the program, but may take this long to tell so.
const INTERRUPT_PATIENCE: Duration = Duration::from_millis(200);
/// How long a writer may go without faulting or stopping; and after how long to see whether it sleeps.
const WRITE_PATIENCE: Duration = Duration::from_secs(1);
const FIRST_LOOK: Duration = Duration::from_micros(300);
/// Of a longer write only the last few pages are kept besides, to tell where it ended.
const MAX_KEPT_BYTES: u64 = 8 << 20;
const LAST_PAGES: usize = 16;
const MAX_STEPS: u32 = 100_000;

/// Decodes the store at which a thread waits.
pub type Classify<'a> = &'a mut dyn FnMut(&AddressSpace, &Registers) -> Option<Store>;

/// The page on which a write cannot be let through, and why.
pub type Impasse = (AddrRange, Error);

/// For each thread that is about to make a scatter store: where it waits, and the bytes that it will write.
/// The instruction clears its mask as it runs, so the mask must be read at a stop before it.
pub type Scatters = FxHashMap<Tid, (Asleep, Option<Vec<AddrRange>>)>;

/// What a window works on.
pub struct Parts<'a> {
    pub id: SpaceId,
    pub space: &'a AddressSpace,
    pub tracer: &'a mut Tracer,
    pub protection: &'a mut Protection,
    pub fences: &'a mut Fences,
    pub syscalls: &'a Syscalls,
    pub scatters: &'a mut Scatters,
}

/// What happened in a window.
pub struct Outcome {
    pub writes: Vec<PageWrite>,
    /// How the opened pages differed from their baseline before they were opened.
    pub unaccounted: Differences,
    /// The instances on the opened pages, if a call whose outputs are not known has run meanwhile.
    pub exposed: Vec<Rc<Instance>>,
}

pub struct Window<'a> {
    parts: Parts<'a>,
    /// The threads that wait at a fault in the program's code, or seem to.
    faulted: Vec<(Tid, Asleep)>,
    interrupted: Vec<Tid>,
    /// The threads inside a system call that may write anywhere.
    unpredictable: Vec<Tid>,
    attribution: Attribution,
    unaccounted: Differences,
    /// Each open page, with what it held if there was room for that.
    opened: BTreeMap<Addr, Option<Vec<u8>>>,
    /// The pages that are kept beyond that room.
    latest: VecDeque<Addr>,
}

impl<'a> Window<'a> {
    /// Keeps `threads` from running the program's code, but for those that wait at a fault already.
    pub fn new(parts: Parts<'a>, threads: &[Tid]) -> Self {
        let (faulted, interrupted, unpredictable, unaccounted, opened, latest) = Default::default();
        let attribution = Attribution::new(parts.id);
        let mut window =
            Self { parts, faulted, interrupted, unpredictable, attribution, unaccounted, opened, latest };
        for &tid in threads {
            window.keep_out(tid);
        }
        window
    }

    fn keep_out(&mut self, tid: Tid) {
        let Parts { tracer, protection, fences, syscalls, .. } = &mut self.parts;
        fences.introduce(tid);
        if !tracer.is_running(tid) {
            return;
        }
        if let Some(call) = syscalls.in_flight(tid, tracer) {
            if !call.has_known_outputs() && !tracer.has_stopped(tid) {
                self.unpredictable.push(tid);
            } else if call.reach().any(|bytes| protection.protects_any(bytes)) && !tracer.has_stopped(tid) {
                self.attribution.add_call(tid, call);
            }
            return;
        }
        match fences.look_at(tid) {
            // After a signal, the fault may be the kernel's, which writes the frame and then runs the handler.
            Some(asleep @ Asleep { call: None, .. }) if !tracer.was_signalled(tid) => {
                self.faulted.push((tid, asleep));
            }
            _ => self.interrupt(tid),
        }
    }

    fn interrupt(&mut self, tid: Tid) {
        if !self.parts.tracer.has_stopped(tid) && self.parts.tracer.interrupt(tid) {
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
        let old = self.parts.space.memory().vector(page);
        if let Some(old) = &old {
            self.parts.protection.baseline.observe(page.addr, old, &mut self.unaccounted);
        }
        self.opened.insert(page.addr, old);
        self.latest.extend((self.opened.len() as u64 * page.len > MAX_KEPT_BYTES).then_some(page.addr));
        if self.latest.len() > LAST_PAGES {
            self.opened.extend(self.latest.pop_front().map(|oldest| (oldest, None)));
        }
    }

    fn open(&mut self, writer: usize, addr: Addr) {
        self.note(writer, addr);
        if self.parts.protection.set(page_of(addr), false).is_err() {
            self.parts.protection.put_off(Fault { thread: 0, addr });
        }
    }

    /// Lets the kernel's waiting writes through, or else one of the program's.
    pub fn serve(&mut self, classify: Classify) -> Result<(), Impasse> {
        let faults = self.parts.protection.read_faults();
        let at_fault = |fault: &Fault| {
            let tid = self.parts.fences.named(fault.thread)?;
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

    /// Stops every thread that is not inside a system call. The kernel's waiting writes are let through, since
    /// their threads cannot stop before that.
    pub fn stop_all(&mut self) {
        let faults = self.parts.protection.read_faults();
        let in_kernel = self.hold_all_but(None, faults);
        self.let_kernel_write(&in_kernel);
    }

    fn let_kernel_write(&mut self, faults: &[Fault]) {
        // Opening a page wakes all who wait on it, so each must be noted before any runs.
        let noted: Vec<_> = faults.iter().map(|&it| (self.kernel_writer(it), it.addr)).collect();
        noted.iter().for_each(|&(writer, addr)| self.note(writer, addr));
        noted.iter().for_each(|&(writer, addr)| self.open(writer, addr));
        self.await_writers(true);
    }

    /// Waits for the threads that are on their way to a stop. Gives the faults that are the kernel's, whose
    /// threads cannot stop before they have written.
    fn hold_all_but(&mut self, writer: Option<Tid>, mut faults: Vec<Fault>) -> Vec<Fault> {
        for (tid, _) in std::mem::take(&mut self.faulted).into_iter().filter(|&(tid, _)| Some(tid) != writer)
        {
            self.interrupt(tid);
        }
        let (start, mut in_kernel) = (Instant::now(), Vec::new());
        let Self { interrupted, parts: Parts { tracer, fences, protection, .. }, .. } = self;
        loop {
            interrupted.retain(|&tid| !tracer.has_stopped(tid));
            let is_in_kernel = |fault: &mut Fault| match fences.named(fault.thread) {
                Some(tid) if interrupted.contains(&tid) => {
                    fences.look_at(tid).is_some_and(|it| it.call.is_some())
                }
                Some(tid) => tracer.is_running(tid) && tracer.is_in_syscall(tid) || tracer.is_new(tid),
                None => true,
            };
            in_kernel.extend(faults.extract_if(.., is_in_kernel));
            interrupted
                .retain(|&tid| !in_kernel.iter().any(|it: &Fault| fences.named(it.thread) == Some(tid)));
            if interrupted.is_empty() || start.elapsed() > INTERRUPT_PATIENCE {
                break;
            }
            crate::sys::spin_once();
            for fault in protection.read_faults() {
                // With an interrupt pending, the kernel tries again and again, and the program never does.
                match faults.iter().position(|known| known.thread == fault.thread) {
                    Some(index) => in_kernel.push(Fault { addr: fault.addr, ..faults.swap_remove(index) }),
                    None if in_kernel.iter().any(|known| known.thread == fault.thread) => {}
                    None => faults.push(fault),
                }
            }
        }
        for fault in faults {
            if fences.named(fault.thread).is_some_and(|tid| interrupted.contains(&tid)) {
                protection.put_off(fault);
            }
        }
        in_kernel
    }

    fn kernel_writer(&mut self, fault: Fault) -> usize {
        let tid = self.parts.fences.named(fault.thread);
        let call = tid.and_then(|tid| self.parts.syscalls.in_flight(tid, self.parts.tracer));
        self.attribution.kernel_writer(tid, call)
    }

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
            let tracer = &mut *self.parts.tracer;
            let Some(registers) = tracer.hold(tid).then(|| tracer.registers(tid)).flatten() else {
                return Ok(());
            };
            before = registers;
        }
        let store = self.plan(tid, &before, addr, classify).map_err(|why| {
            self.parts.protection.put_off(Fault { thread: 0, addr });
            (page_of(addr), why)
        })?;
        let mut scattered = None;
        if store.instruction.operands.iter().any(|it| it.lanes.is_some_and(|lanes| lanes.is_scattered())) {
            match self.parts.scatters.remove(&tid) {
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

    /// Stops the thread to read its mask. It faults again once it is released.
    fn read_scatter_mask(&mut self, tid: Tid, asleep: Asleep, store: &Store) {
        let tracer = &mut *self.parts.tracer;
        let is_held = tracer.hold(tid);
        let lanes = || store.instruction.masked_writes(&tracer.registers(tid)?, &tracer.vectors(tid)?);
        self.parts.scatters.insert(tid, (asleep, if is_held { lanes() } else { None }));
    }

    /// Steps a held thread over its store, or with `returns_to` through the rest of its copying routine.
    fn step_over(&mut self, tid: Tid, returns_to: Option<Addr>) {
        for _ in 0..MAX_STEPS {
            if !self.parts.tracer.start_step(tid) {
                return;
            }
            self.await_writers(false);
            let pc = || self.parts.tracer.registers(tid).map(|registers| registers.pc_addr());
            if returns_to.is_none()
                || self.parts.tracer.is_running(tid)
                || pc().is_none_or(|pc| Some(pc) == returns_to)
            {
                return;
            }
        }
    }

    /// Decodes the store, and sets the fence after it.
    fn plan(&mut self, tid: Tid, before: &Registers, addr: Addr, classify: Classify) -> Result<Store, Error> {
        let unknown = || Error::new(format!("the instruction at {:#x} cannot be followed", before.pc));
        let mut store = classify(self.parts.space, before).ok_or_else(unknown)?;
        if store.instruction.exclusive {
            let error = Error::new("a store-exclusive on its page would never succeed");
            return Err(error.with_hint("build with LSE atomics (-march=armv8.1-a)"));
        }
        // What a copy writes after its first store is known only by the bytes that change. So it runs as one
        // write only once it is sure to be a hit of the one place on the page.
        let operands =
            store.instruction.operands.iter().filter(|it| it.writes && !store.instruction.is_masked());
        let bytes = AddrRange { addr, len: operands.map(|operand| operand.width).fold(1, u64::max) };
        if !self.parts.protection.instances_on(page_of(addr)).all(|instance| instance.watches_any(bytes)) {
            store.copy_returns_to = None;
        }
        let aimed = match store.copy_returns_to.or(store.instruction.next) {
            _ if !HAS_FENCES => Ok(()),
            Some(next) => self.parts.fences.aim(tid, next, Access::Execute),
            None if store.instruction.moves_stack => self.parts.fences.aim(tid, addr, Access::Write),
            None => return Err(unknown()),
        };
        match aimed {
            Ok(()) | Err(nix::Error::ESRCH) => Ok(store),
            Err(errno) => {
                Err(Error::new(format!("thread {tid} has no breakpoint to stop at after a write: {errno}"))
                    .with_hint("watch fewer places, or end other debuggers")
                    .or_limit(&errno.into()))
            }
        }
    }

    /// Whether a copy that runs as one write has come to a page with a place that it is not yet a hit of.
    fn leaves_its_place(&self, writer: usize, addr: Addr) -> bool {
        let write = &self.attribution.writes[writer];
        let is_new =
            |instance: &Rc<Instance>| !instance.range.is_some_and(|it| it.overlaps(page_of(write.faults[0])));
        write.is_copy() && self.parts.protection.instances_on(page_of(addr)).any(is_new)
    }

    /// Opens what the writers fault on, until each has stopped or sleeps. With `admits_more`, other system
    /// calls may write too.
    fn await_writers(&mut self, admits_more: bool) {
        let mut last_news = Instant::now();
        loop {
            let is_late = last_news.elapsed() > FIRST_LOOK;
            let Parts { tracer, fences, protection, .. } = &mut self.parts;
            let mut sleepers = 0;
            let is_over = self.attribution.writes.iter().all(|write| match write.tid {
                Some(tid) if !tracer.is_new(tid) && tracer.has_stopped(tid) => true,
                _ if !is_late => false,
                tid => {
                    sleepers += 1;
                    tid.is_none_or(|tid| fences.look_at(tid).is_some_and(|it| it.call.is_some()))
                }
            });
            if is_over && sleepers == 0 {
                return;
            }
            let faults = protection.read_faults();
            if faults.is_empty() && (is_over || last_news.elapsed() > WRITE_PATIENCE) {
                return;
            }
            let mut is_cut_short = false;
            for fault in faults {
                let tid = self.parts.fences.named(fault.thread);
                let is_writing = tid.is_some() && self.attribution.writes.iter().any(|it| it.tid == tid);
                if is_writing || admits_more && tid.is_none_or(|tid| self.parts.tracer.is_in_syscall(tid)) {
                    let writer = self.kernel_writer(fault);
                    if !self.leaves_its_place(writer, fault.addr) {
                        self.open(writer, fault.addr);
                        last_news = Instant::now();
                        continue;
                    }
                    is_cut_short = true;
                }
                self.parts.protection.put_off(fault);
            }
            if is_cut_short {
                return;
            }
            crate::sys::spin_once();
        }
    }

    /// Protects the pages again, and gives what each writer did.
    pub fn close(self) -> Outcome {
        let Self { parts: Parts { protection, space, .. }, mut attribution, opened, .. } = self;
        protection.close(opened.keys().copied());
        let mut exposed = Vec::new();
        let has_run =
            |&tid: &Tid| !procfs::is_asleep(tid) && !attribution.writes.iter().any(|it| it.tid == Some(tid));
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
                Some((old, new)) => attribution.share_out(Patch { addr, old, new }, &faults),
                None => faults.iter().for_each(|&(_, writer)| attribution.writes[writer].note_unkept(page)),
            }
        }
        Outcome { writes: attribution.finish(protection), unaccounted: self.unaccounted, exposed }
    }
}
