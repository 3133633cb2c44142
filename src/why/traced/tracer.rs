//! Takes in the trace of the failing process, in one replay after the other.
//!
//! Each replay has one [`Job`]. The tracer counts the time, keeps the tape, runs the tags, and holds the threads at
//! the moments that it was given. What to do at those is left to its owner.

use crate::arch::{self, StretchRecord};
use crate::model::{Addr, AddrRange, Tid};
use crate::target::{TraceCut, TraceEvent, TraceSink};
use crate::why::proofs::Time;
use crate::why::tags::{FailingThread, Programs, TagMachine};
use crate::why::tape::{Between, Chunk, Fetch, Stretches, Tape, TapeReader};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// The machine reads this many words past the end of a trace.
const PADDING: usize = 256;
/// A chunk with more words gets the buffer that they are in, and a smaller one gets a copy.
const LARGE_CHUNK: usize = 1 << 17;
/// How many of the latest sends are kept, to be matched with what later syscalls receive.
const KEPT_SENDS: usize = 16;
/// A heuristic: fewer bytes than this may be the same as some that were sent by chance.
const MIN_RELAYED_BYTES: usize = 8;

/// What one replay is for.
pub enum Job {
    /// Runs the tags, and makes the tape anew.
    Tag(Box<TagMachine>),
    Fetch(Fetch),
    /// Only counts how often each stretch has run in the latest process.
    Visit(Vec<u64>),
}

/// A moment at which a thread is held: when it is about to run an instruction, at this time or later. Without a thread,
/// any is held.
pub type Moment = (Option<Tid>, Time);

/// What one thread has done that later events refer to.
#[derive(Default)]
struct ThreadPast {
    /// The time after its latest instruction.
    ran_until: Time,
    /// When each handler in progress has begun.
    handlers: Vec<Time>,
    fault: Option<FailingThread>,
}

/// All that begins anew with each replay.
#[derive(Default)]
struct ReplayProgress {
    time: Time,
    chunks: u64,
    threads: FxHashMap<Tid, ThreadPast>,
    sends: VecDeque<(Vec<u8>, (Addr, Tid, Time))>,
    moments: Vec<Moment>,
    /// The thread that is held at one of the moments.
    waiting: Option<Tid>,
}

pub struct TraceIntake {
    pub stretches: Stretches,
    pub tape: Tape,
    programs: Programs,
    pub job: Job,
    progress: ReplayProgress,
    buffer: Vec<u64>,
}

impl TraceIntake {
    pub fn new(stretches: Stretches) -> Self {
        let (tape, programs, progress, buffer) = Default::default();
        Self { stretches, tape, programs, job: Job::Visit(Vec::new()), progress, buffer }
    }

    /// Gets ready for the next replay. Returns the job of the last one.
    pub fn begin(&mut self, job: Job, moments: Vec<Moment>) -> Job {
        if matches!(job, Job::Tag(_)) {
            self.tape = Tape::default();
        }
        self.progress = ReplayProgress { moments, ..ReplayProgress::default() };
        std::mem::replace(&mut self.job, job)
    }

    /// Ends a replay, and returns its job with what that has gathered.
    pub fn take_job(&mut self) -> Job {
        self.begin(Job::Visit(Vec::new()), Vec::new())
    }

    pub fn reader(&self) -> TapeReader<'_> {
        TapeReader::new(&self.tape, &self.stretches)
    }

    pub fn time(&self) -> Time {
        self.progress.time
    }

    pub fn is_waiting(&self) -> bool {
        self.progress.waiting.is_some()
    }

    pub fn has_moments(&self) -> bool {
        !self.progress.moments.is_empty()
    }

    /// The thread that is held, and the moments that it has come to. It is held for those no longer.
    pub fn take_due(&mut self) -> Option<(Tid, Vec<Moment>)> {
        let ReplayProgress { time, moments, waiting, .. } = &mut self.progress;
        let tid = waiting.take()?;
        let is_due =
            |&mut (thread, from): &mut Moment| from <= *time && thread.is_none_or(|thread| thread == tid);
        Some((tid, moments.extract_if(.., is_due).collect()))
    }

    /// The thread as it was at its latest fault.
    pub fn last_fault(&self, tid: Tid) -> Option<FailingThread> {
        self.progress.threads.get(&tid)?.fault.clone()
    }

    /// How often the process has run the instruction at `pc` so far, in a replay whose job is to visit.
    pub fn runs_of(&self, pc: Addr) -> u64 {
        let Job::Visit(counts) = &self.job else { return 0 };
        let stretches = self.stretches.all.iter().zip(&self.stretches.extents).zip(counts);
        let with_pc = stretches.filter(|((stretch, extent), _)| {
            stretch.instructions[..extent.time.into()].iter().any(|each| each.operation.addr == pc)
        });
        with_pc.map(|(_, count)| count).sum()
    }

    fn machine(&mut self) -> Option<&mut TagMachine> {
        if let Job::Tag(machine) = &mut self.job { Some(machine) } else { None }
    }

    fn thread(&mut self, tid: Tid) -> &mut ThreadPast {
        self.progress.threads.entry(tid).or_default()
    }

    /// Gives a chunk to whoever keeps chunks. Returns a vector that can be used again.
    fn keep(&mut self, chunk: Chunk) -> Vec<u64> {
        self.progress.chunks += 1;
        match &mut self.job {
            Job::Tag(_) => self.tape.push(chunk),
            Job::Fetch(fetch) => fetch.push((self.progress.chunks, chunk), &self.stretches),
            Job::Visit(_) => chunk.words,
        }
    }

    fn between(&mut self, tid: Tid, event: Between) {
        let time = self.progress.time;
        self.keep(Chunk::new(tid, (time, time), Vec::new(), Some(event)));
    }

    fn ran(&mut self, tid: Tid, mut bytes: &[u8], mut cut: Option<TraceCut>) {
        // A visit keeps nothing, so only the record that was cut has to be copied.
        if let Job::Visit(counts) = &mut self.job {
            let whole;
            (whole, bytes) =
                bytes.split_at(cut.as_ref().map_or(bytes.len(), |cut| (8 * cut.start).min(bytes.len())));
            cut.iter_mut().for_each(|cut| cut.start = 0);
            self.progress.time += self.stretches.count(whole.as_chunks().0, counts);
        }
        self.buffer.clear();
        self.buffer.reserve_exact(bytes.len() / 8 + PADDING);
        self.buffer.extend(bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)));
        if let Some(cut) = cut {
            self.stretches.finish_record(&mut self.buffer, &cut);
        }
        self.take_buffer(tid);
    }

    /// Takes in the whole records in the buffer.
    fn take_buffer(&mut self, tid: Tid) {
        let (start, len, stretches) = (self.progress.time, self.buffer.len(), &self.stretches);
        let time_of = |number: usize| Time::from(stretches.extents[number].time);
        let end = match &mut self.job {
            _ if len == 0 => return,
            Job::Tag(machine) => {
                self.buffer.resize(len + PADDING, 0);
                machine.run((&self.buffer, len), stretches, &mut self.programs)
            }
            Job::Fetch(_) => {
                start + stretches.records(&self.buffer).map(|(number, _)| time_of(number)).sum::<Time>()
            }
            Job::Visit(counts) => {
                start
                    + stretches
                        .count(&Vec::from_iter(self.buffer.iter().map(|word| word.to_ne_bytes())), counts)
            }
        };
        self.buffer.truncate(len);
        (self.progress.time, self.thread(tid).ran_until) = (end, end);
        let is_large = len >= LARGE_CHUNK;
        let words = if is_large { std::mem::take(&mut self.buffer) } else { self.buffer.clone() };
        let spare = self.keep(Chunk::new(tid, (start, end), words, None));
        if is_large {
            self.buffer = spare;
        }
    }

    fn kernel_wrote(&mut self, tid: Tid, (addr, bytes): (Addr, &[u8]), changed: Option<AddrRange>) {
        let (whole, asked_at) =
            (AddrRange { addr, len: bytes.len() as u64 }, self.thread(tid).ran_until.saturating_sub(1));
        if let Some(machine) = self.machine() {
            machine.kernel_wrote((tid, asked_at), whole, changed);
        }
        let mut sends = self.progress.sends.iter().rev();
        let sent = sends
            .find(|(sent, _)| bytes.len() >= MIN_RELAYED_BYTES && sent.starts_with(bytes))
            .map(|&(_, from)| from);
        if let Some(bytes) = changed {
            let sent = sent.map(|(from, tid, time)| (from + (bytes.addr - addr), tid, time));
            self.between(tid, Between::KernelWrote { bytes, asked_at, sent });
        }
    }

    fn spawned(&mut self, (parent, child): (Tid, Tid), is_fork: bool) {
        match &mut self.job {
            Job::Tag(machine) => machine.spawn(child, is_fork),
            Job::Visit(counts) if is_fork => counts.clear(),
            _ => {}
        }
        self.between(child, Between::Began(parent));
    }

    fn faulted(&mut self, tid: Tid, code: &[u8], registers: crate::model::Registers) {
        let pc = registers.pc_addr();
        let operation =
            arch::operations(code, pc).next().filter(|_| self.stretches.functions.mappings.is_code(pc));
        self.thread(tid).fault = self.machine().map(|machine| machine.faulting_thread(operation, registers));
    }

    fn left_handler(&mut self, tid: Tid) {
        // Go's handlers send a thread elsewhere, so its registers' tags could be wrong.
        let is_at_same_place = !self.stretches.functions.has_go();
        if let Some(machine) = self.machine() {
            machine.leave_handler(is_at_same_place);
        }
        if let Some(began) = self.thread(tid).handlers.pop() {
            self.between(tid, Between::Restored(began));
        }
    }
}

impl TraceSink for TraceIntake {
    fn record_of(&mut self, code: &[u8], pc: Addr) -> StretchRecord {
        self.stretches.record_of(code, pc)
    }

    fn take(&mut self, tid: Tid, event: TraceEvent) {
        if let (Some(machine), false) = (self.machine(), matches!(event, TraceEvent::Mapped(_))) {
            machine.switch_to(tid);
        }
        match event {
            TraceEvent::Ran(bytes, cut) => self.ran(tid, bytes, cut),
            TraceEvent::Stepped { code, before, after } => {
                let record = self.stretches.record_of_step(code, [before, after]);
                record.clone_into(&mut self.buffer);
                self.take_buffer(tid);
            }
            TraceEvent::KernelWrote { addr, bytes, changed } => {
                self.kernel_wrote(tid, (addr, bytes), changed)
            }
            TraceEvent::KernelRead { addr, bytes } => {
                let time = self.thread(tid).ran_until.saturating_sub(1);
                let sends = &mut self.progress.sends;
                sends.drain(..sends.len().saturating_sub(KEPT_SENDS - 1));
                sends.push_back((bytes.into(), (addr, tid, time)));
            }
            TraceEvent::Replaced(range) => {
                self.machine().into_iter().for_each(|machine| machine.replaced(range));
                self.between(tid, Between::Replaced(range));
            }
            TraceEvent::Moved { from, to } => {
                self.machine().into_iter().for_each(|machine| machine.moved(from, to));
                if from.addr != to.addr {
                    let bytes = AddrRange { len: from.len.min(to.len), ..to };
                    let asked_at = self.thread(tid).ran_until.saturating_sub(1);
                    self.between(
                        tid,
                        Between::KernelWrote { bytes, asked_at, sent: Some((from.addr, tid, asked_at)) },
                    );
                }
            }
            TraceEvent::Mapped(mapping) => self.stretches.functions.mappings.add(mapping.clone()),
            TraceEvent::Faulted { code, registers } => self.faulted(tid, code, registers),
            TraceEvent::HandlerEntered => {
                let time = self.progress.time;
                self.thread(tid).handlers.push(time);
                self.machine().into_iter().for_each(TagMachine::enter_handler);
            }
            TraceEvent::HandlerLeft => self.left_handler(tid),
            TraceEvent::Spawned { child, is_fork } => self.spawned((tid, child), is_fork),
            TraceEvent::Ended => self.machine().into_iter().for_each(TagMachine::end_thread),
        }
    }

    fn room(&mut self, tid: Tid) -> u64 {
        let ReplayProgress { time, moments, waiting, .. } = &mut self.progress;
        let room_before = |&(thread, from): &Moment| match from.saturating_sub(*time) {
            0 if thread.is_some_and(|thread| thread != tid) => u64::MAX,
            room => room,
        };
        let room = moments.iter().map(room_before).min().unwrap_or(u64::MAX);
        *waiting = (room == 0).then_some(tid);
        room
    }
}
