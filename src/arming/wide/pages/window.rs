//! The moment for which pages are open: every other thread is kept out of the program's code, the write
//! runs, and the pages are protected again.
//!
//! Closing early is always safe, since a thread that has not written yet just faults again.

use super::fences::{Fences, HAS_FENCES};
use super::protection::{Fault, Protection, each_page, page_of, pages_of};
use super::write::{PageWrite, Writer, buffer_of};
use crate::arch;
use crate::model::{Access, Addr, AddrRange, Error, Patch, Registers, SpaceId, Tid};
use crate::plan::Store;
use crate::sys::monotonic_ns;
use crate::target::procfs::{self, Asleep};
use crate::target::{AddressSpace, ThreadControl, Tracer};
use std::collections::{BTreeMap, VecDeque};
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

/// The calls that take protection off, and wait until tripline has read of that.
const UNDOING_CALLS: [i64; 6] =
    [libc::SYS_madvise, libc::SYS_munmap, libc::SYS_mremap, libc::SYS_mmap, libc::SYS_brk, libc::SYS_shmdt];

/// Decodes the store at which a thread waits.
pub type Classify<'a> = &'a mut dyn FnMut(&AddressSpace, &Registers) -> Option<Store>;

/// The page on which a write cannot be let through, and why.
pub type Impasse = (AddrRange, Error);

pub struct Window<'a> {
    space: (SpaceId, &'a AddressSpace),
    protection: &'a mut Protection,
    fences: &'a mut Fences,
    tracer: &'a mut Tracer,
    time_ns: u64,
    /// Those that wait at a fault in the program's code, or seem to.
    faulted: Vec<(Tid, Asleep)>,
    interrupted: Vec<Tid>,
    /// Those that sleep in a call which may take protection off.
    undoing: Vec<Tid>,
    /// Those that sleep in a call with a known buffer. One may wake, and write an open page with no fault.
    readers: Vec<(Tid, Asleep, AddrRange)>,
    writes: Vec<PageWrite>,
    /// Each open page, with what it held if there was room for that.
    opened: BTreeMap<Addr, Option<Vec<u8>>>,
    /// The pages that are kept beyond that room.
    latest: VecDeque<Addr>,
}

impl<'a> Window<'a> {
    /// Keeps `threads` from running the program's code, but for those that wait at a fault already.
    pub fn new(
        space: (SpaceId, &'a AddressSpace),
        threads: &[Tid],
        (protection, fences): (&'a mut Protection, &'a mut Fences),
        tracer: &'a mut Tracer,
    ) -> Self {
        let (faulted, interrupted, undoing, readers, writes, opened, latest) = Default::default();
        let time_ns = monotonic_ns();
        let mut window = Self {
            space,
            protection,
            fences,
            tracer,
            time_ns,
            faulted,
            interrupted,
            undoing,
            readers,
            writes,
            opened,
            latest,
        };
        for &tid in threads {
            window.keep_out(tid);
        }
        window
    }

    fn keep_out(&mut self, tid: Tid) {
        if !self.tracer.is_running(tid) {
            return;
        }
        let known = self.fences.fenced_in(tid);
        match known.or_else(|| self.fences.look_at(tid)) {
            // The kernel may be writing a signal frame for it, after which it runs the handler.
            _ if known.is_none() && self.tracer.was_signalled(tid) => self.interrupt(tid),
            Some(asleep @ Asleep { call: None, .. }) => self.faulted.push((tid, asleep)),
            Some(asleep @ Asleep { call: Some((number, arguments)), .. })
                if known.is_some() || self.fences.raise_after_call(tid, asleep) =>
            {
                self.undoing.extend(UNDOING_CALLS.contains(&number).then_some(tid));
                let buffer = buffer_of(&(number, arguments));
                let buffer = buffer.filter(|&it| self.protection.instances_on(it).next().is_some());
                // A thread that has stopped just after a call, or is waking from that, seems to be in it
                // still. Without a fence, nothing would stop it again.
                let is_doubtful = known.is_none() && (buffer.is_some() || !HAS_FENCES);
                if is_doubtful && !(procfs::is_asleep(tid) && self.fences.look_at(tid) == Some(asleep)) {
                    self.fences.doubt(tid);
                    self.interrupt(tid);
                } else {
                    self.readers.extend(buffer.map(|buffer| (tid, asleep, buffer)));
                }
                if number == libc::SYS_madvise && known.is_none() {
                    self.keep_for_comparing(pages_of(AddrRange {
                        addr: Addr::new(arguments[0]),
                        len: arguments[1],
                    }));
                }
            }
            _ => self.interrupt(tid),
        }
    }

    fn interrupt(&mut self, tid: Tid) {
        if !self.tracer.has_stopped(tid) && self.tracer.interrupt(tid) {
            self.interrupted.push(tid);
        }
    }

    /// What these pages hold may change with no fault.
    fn keep_for_comparing(&mut self, pages: AddrRange) {
        let watched =
            self.protection.instances_on(pages).filter_map(|it| pages_of(it.range?).intersection(pages));
        let pages: Vec<Addr> = watched.flat_map(each_page).collect();
        if !pages.is_empty() {
            let index = self.add_writer(None, Writer::Kernel(None));
            pages.into_iter().for_each(|page| self.note(index, page));
        }
    }

    fn add_writer(&mut self, tid: Option<Tid>, writer: Writer) -> usize {
        self.writes.push(PageWrite::new(self.space.0, tid, writer, self.time_ns));
        self.writes.len() - 1
    }

    /// Notes a writer's fault, and what its page holds.
    fn note(&mut self, writer: usize, addr: Addr) {
        let page = page_of(addr);
        let faults = &mut self.writes[writer].faults;
        if !self.opened.contains_key(&page.addr) || !faults.iter().any(|&known| page.contains(known)) {
            faults.push(addr);
        }
        if self.opened.contains_key(&page.addr) {
            return;
        }
        self.opened.insert(page.addr, self.space.1.memory().vector(page));
        self.latest.extend((self.opened.len() as u64 * page.len > MAX_KEPT_BYTES).then_some(page.addr));
        if self.latest.len() > LAST_PAGES {
            self.opened.extend(self.latest.pop_front().map(|oldest| (oldest, None)));
        }
    }

    fn open(&mut self, writer: usize, addr: Addr) {
        self.note(writer, addr);
        if self.protection.set(page_of(addr), false).is_err() {
            self.protection.put_off(Fault { thread: 0, addr });
        }
    }

    /// Lets the kernel's waiting writes through, or else one of the program's.
    pub fn serve(&mut self, classify: Classify) -> Result<(), Impasse> {
        let faults = self.protection.read_faults();
        let at_fault = |fault: &Fault| {
            let tid = self.fences.named(fault.thread)?;
            let &(_, asleep) = self.faulted.iter().find(|(faulted, _)| *faulted == tid)?;
            Some((tid, asleep, fault.addr))
        };
        let first = faults.iter().find_map(at_fault);
        let in_kernel = self.hold_all_but(first.map(|(tid, ..)| tid), faults);
        match first {
            Some((tid, asleep, addr)) if in_kernel.is_empty() && !self.protection.is_undone() => {
                self.let_store_run(tid, asleep, addr, classify)
            }
            _ => {
                first.into_iter().for_each(|(tid, ..)| self.interrupt(tid));
                self.let_kernel_write(&in_kernel);
                Ok(())
            }
        }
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
        loop {
            let Self { interrupted, tracer, fences, .. } = self;
            interrupted.retain(|&tid| !tracer.has_stopped(tid));
            let is_in_call = |fault: &mut Fault| match fences.named(fault.thread) {
                Some(tid) if interrupted.contains(&tid) => {
                    fences.look_at(tid).is_some_and(|it| it.call.is_some())
                }
                Some(tid) => fences.fenced_in(tid).is_some(),
                None => true,
            };
            in_kernel.extend(faults.extract_if(.., is_in_call));
            interrupted
                .retain(|&tid| !in_kernel.iter().any(|it: &Fault| fences.named(it.thread) == Some(tid)));
            if interrupted.is_empty() || start.elapsed() > INTERRUPT_PATIENCE {
                break;
            }
            std::thread::yield_now();
            for fault in self.protection.read_faults() {
                // With an interrupt pending, the kernel tries again and again, and the program never does.
                match faults.iter().position(|known| known.thread == fault.thread) {
                    Some(index) => in_kernel.push(Fault { addr: fault.addr, ..faults.swap_remove(index) }),
                    None if in_kernel.iter().any(|known| known.thread == fault.thread) => {}
                    None => faults.push(fault),
                }
            }
        }
        for fault in faults
            .into_iter()
            .filter(|it| self.interrupted.iter().any(|&tid| self.fences.named(it.thread) == Some(tid)))
        {
            self.protection.put_off(fault);
        }
        in_kernel
    }

    fn kernel_writer(&mut self, fault: Fault) -> usize {
        let tid = self.fences.named(fault.thread);
        let known = self.writes.iter().position(|write| write.tid == tid);
        known.unwrap_or_else(|| {
            self.add_writer(tid, Writer::Kernel(tid.and_then(|it| self.fences.fenced_in(it))))
        })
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
            let Some(registers) = self.tracer.hold(tid).then(|| self.tracer.registers(tid)).flatten() else {
                return Ok(());
            };
            before = registers;
        }
        let store = self.plan(tid, &before, addr, classify).map_err(|why| {
            self.protection.put_off(Fault { thread: 0, addr });
            (page_of(addr), why)
        })?;
        let returns_to = store.copy_returns_to;
        let writer = self.add_writer(Some(tid), Writer::Program { store, before: before.into() });
        self.open(writer, addr);
        if HAS_FENCES {
            self.await_writers(false);
        }
        for _ in (0..MAX_STEPS).take_while(|_| !HAS_FENCES) {
            if !self.tracer.start_step(tid) {
                break;
            }
            self.await_writers(false);
            if returns_to.is_none()
                || self.tracer.registers(tid).is_none_or(|it| Some(it.pc_addr()) == returns_to)
            {
                break;
            }
        }
        // Its fence may lie behind a call that has fallen asleep.
        self.interrupt(tid);
        Ok(())
    }

    /// Decodes the store, and sets the fence after it.
    fn plan(&mut self, tid: Tid, before: &Registers, addr: Addr, classify: Classify) -> Result<Store, Error> {
        let unknown = || Error::new(format!("the instruction at {:#x} cannot be followed", before.pc));
        let mut store = classify(self.space.1, before).ok_or_else(unknown)?;
        if store.instruction.exclusive {
            let error = Error::new("a store-exclusive on its page would never succeed");
            return Err(error.with_hint("build with LSE atomics (-march=armv8.1-a)"));
        }
        // Until a copy reaches watched bytes, it may yet write them with the values that they have.
        let operands =
            store.instruction.operands.iter().filter(|it| it.writes && !store.instruction.is_masked);
        let bytes = AddrRange { addr, len: operands.map(|operand| operand.width).fold(1, u64::max) };
        let mut instances = self.protection.instances_on(bytes);
        let is_hit = instances
            .any(|it| it.range.is_some_and(|at| it.placed.at(at.addr).watched_in(bytes).next().is_some()));
        store.copy_returns_to = store.copy_returns_to.filter(|_| is_hit);
        let aimed = match store.copy_returns_to.or(store.instruction.next) {
            _ if !HAS_FENCES => Ok(()),
            Some(next) => self.fences.aim(tid, next, Access::Execute),
            None if store.instruction.moves_stack => self.fences.aim(tid, addr, Access::Write),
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

    /// Opens what the writers fault on, until each has stopped or sleeps. With `admits_more`, so may others.
    fn await_writers(&mut self, admits_more: bool) {
        let mut last_news = Instant::now();
        loop {
            let is_late = last_news.elapsed() > FIRST_LOOK;
            let undoing = self.undoing.iter().copied().filter(|_| self.protection.is_undone());
            let busy: Vec<Option<Tid>> =
                self.writes.iter().map(|it| it.tid).chain(undoing.map(Some)).collect();
            let mut sleepers = 0;
            let is_over = busy.into_iter().all(|tid| match tid {
                Some(tid) if self.tracer.has_stopped(tid) => true,
                _ if !is_late => false,
                _ => {
                    sleepers += 1;
                    tid.is_none_or(|tid| self.fences.look_at(tid).is_some_and(|it| it.call.is_some()))
                }
            });
            if is_over && sleepers == 0 {
                return;
            }
            let faults = self.protection.read_faults();
            if faults.is_empty() && (is_over || last_news.elapsed() > WRITE_PATIENCE) {
                return;
            }
            for fault in faults {
                let tid = self.fences.named(fault.thread);
                let is_fenced = tid.is_none_or(|tid| self.fences.fenced_in(tid).is_some());
                if admits_more && is_fenced || self.writes.iter().any(|it| it.tid == tid && tid.is_some()) {
                    let writer = self.kernel_writer(fault);
                    self.open(writer, fault.addr);
                    last_news = Instant::now();
                } else {
                    self.protection.put_off(fault);
                }
            }
            std::thread::yield_now();
        }
    }

    /// Has a thread finish its exit with `pages` open: the kernel cannot wait for a page then.
    pub fn let_exit_run(&mut self, tid: Tid, pages: &[Addr]) {
        let faults = self.protection.read_faults();
        let in_kernel = self.hold_all_but(None, faults);
        self.let_kernel_write(&in_kernel);
        let writer = self.add_writer(None, Writer::Kernel(None));
        pages.iter().for_each(|&page| self.open(writer, page));
        self.tracer.release(tid);
        let start = Instant::now();
        while !procfs::is_dead(tid) && start.elapsed() < WRITE_PATIENCE {
            std::thread::yield_now();
        }
    }

    /// Protects the pages again, and gives what each writer did.
    pub fn close(mut self) -> Vec<PageWrite> {
        self.protection.close(self.opened.keys().copied());
        let mut starts = BTreeMap::<Addr, Vec<(Addr, usize)>>::new();
        for (index, write) in self.writes.iter().enumerate() {
            for &addr in &write.faults {
                starts.entry(page_of(addr).addr).or_default().push((addr, index));
            }
        }
        for (addr, old) in std::mem::take(&mut self.opened) {
            let (page, mut starts) = (page_of(addr), starts.remove(&addr).unwrap_or_default());
            starts.sort_unstable();
            match old.and_then(|old| Some(Patch { addr, old, new: self.space.1.memory().vector(page)? })) {
                Some(patch) => self.share_out(patch, &starts),
                None => starts.iter().for_each(|&(_, writer)| self.writes[writer].note_unkept(page)),
            }
        }
        for write in &mut self.writes {
            let pages = write.patches.iter().map(Patch::range).chain(write.unkept).reduce(AddrRange::hull);
            write.instances = self.protection.instances_on(pages.unwrap_or_default()).cloned().collect();
            write.instances.sort_by_key(|instance| instance.id);
        }
        self.writes
    }

    /// Gives a page's changes to those who made them. `starts` are the writers' faults on it, in order.
    fn share_out(&mut self, mut patch: Patch, starts: &[(Addr, usize)]) {
        for (tid, asleep, buffer) in self.readers.clone() {
            let could_reach = |&(fault, writer): &(Addr, usize)| {
                self.writes[writer].reach_from(fault).is_some_and(|reach| reach.overlaps(buffer))
            };
            if buffer.overlaps(patch.range()) && !starts.iter().any(could_reach) {
                let known = self.writes.iter().position(|write| write.tid == Some(tid));
                let reader =
                    known.unwrap_or_else(|| self.add_writer(Some(tid), Writer::Kernel(Some(asleep))));
                self.writes[reader].patches.push(patch.take(buffer));
            }
        }
        // System calls that were let through together each have the bytes from their own fault on.
        let named = starts.iter().skip(1).filter(|&&(_, writer)| self.writes[writer].tid.is_some());
        for &(from, writer) in named.rev().collect::<Vec<_>>() {
            self.writes[writer].patches.push(patch.take(AddrRange::between(from, patch.range().end())));
        }
        if let Some(&(_, first)) = starts.first() {
            self.writes[first].patches.push(patch);
        }
    }
}
