//! Answers one question while its run goes on.
//!
//! The observer takes each stop of the processes that run the failing program. It has `watchpoints` keep the debug
//! registers set, gives the writes to the `recorder` and the single steps to the `stepper`, and takes a snapshot of
//! the answers when a process passes the question's moment. The caller resumes the run, and recognizes the failure.
//!
//! A watch has the same index in the watchpoints and in the recorder.

use super::question::{Answers, Question, WantedWatch, WatchRole, WriteId};
use super::recorder::WriteRecorder;
use super::stepper::Stepper;
use super::stopped::thread::StoppedThread;
use super::watched::WatchedRun;
use super::watchpoints::{Watchpoints, is_outside_call};
use crate::model::{Pid, Registers, Result, Tid};
use crate::session::{Catch, Caught, Halt};
use crate::target::SyscallEvent;
use crate::why::proofs::{OwningCall, PathStep};
use rustc_hash::FxHashMap;
use std::path::Path;
use std::rc::Rc;

/// After this many writes, a watch that is not [required](WatchRole::Required) is given up.
const MAX_OPTIONAL_WRITES: u64 = 2000;

pub struct Observer<'a> {
    question: &'a Question,
    /// Empty until the first process runs the failing program.
    watchpoints: Watchpoints,
    recorder: WriteRecorder,
    stepper: Stepper,
    /// The answers of each process that has passed the write that is the moment.
    answers: FxHashMap<Pid, Answers>,
}

impl<'a> Observer<'a> {
    pub fn new(question: &'a Question) -> Self {
        let of_moment =
            question.moment.iter().map(|write| WantedWatch::auxiliary(write.bytes, WatchRole::Moment));
        let requests: Vec<WantedWatch> = question.watches.iter().cloned().chain(of_moment).collect();
        let watched = requests.iter().map(|request| request.bytes.range).collect();
        Self {
            question,
            watchpoints: Watchpoints::default(),
            recorder: WriteRecorder::new(requests),
            stepper: Stepper::new(question.stepping.clone(), watched),
            answers: FxHashMap::default(),
        }
    }

    /// The stepped instructions that have led a thread to the failure, oldest first.
    pub fn trace_to_failure(&self, pid: Pid, tid: Tid) -> &[Rc<PathStep>] {
        self.stepper.trace(pid, tid, true)
    }

    /// Begins to observe `pid`, which is at the first instruction of the failing program.
    pub fn add_process(&mut self, watched: &mut WatchedRun, pid: Pid, program: &Path) -> Result<()> {
        if self.watchpoints.is_empty() {
            for request in self.recorder.requests() {
                self.watchpoints.add(watched, request.bytes, program)?;
            }
        }
        if let Some(thread) = watched.stopped(pid.leader()) {
            self.recorder.add_process(pid, &thread);
        }
        self.watchpoints.set_stepper_waypoints(watched, self.stepper.waypoints())?;
        self.watchpoints.add_process(watched, pid)
    }

    /// Forgets `pid`, which has begun another program.
    pub fn remove_process(&mut self, pid: Pid) {
        self.watchpoints.remove_process(pid);
        self.recorder.remove_process(pid);
        self.answers.remove(&pid);
    }

    /// Takes a stop that is no hit: a fork, a waypoint, a single step or a syscall.
    pub fn take_caught(&mut self, watched: &mut WatchedRun, Caught { pid, tid, what }: Caught) -> Result<()> {
        match what {
            Catch::Fork(child) if self.watchpoints.has_process(pid) => {
                self.recorder.fork(pid, child);
                if let Some(answers) = self.answers.get(&pid) {
                    self.answers.insert(child, answers.clone());
                }
                return self.watchpoints.add_process(watched, child);
            }
            Catch::Waypoint(registers) => {
                self.begin_call(watched, (pid, tid), &registers)?;
                if watched.stopped(tid).is_some_and(|thread| self.stepper.arrived(pid, thread, &registers)) {
                    watched.step(tid);
                }
            }
            Catch::Stepped
                if watched.stopped(tid).is_some_and(|thread| self.stepper.stepped(pid, thread)) =>
            {
                watched.step(tid)
            }
            Catch::Diverted => self.stepper.diverted(pid),
            Catch::Syscall(SyscallEvent::Exit { syscall: Some(syscall), result }) => {
                for index in 0..self.question.watches.len() {
                    if self.watchpoints.is_watched(index)
                        && let Some(thread) = watched.stopped(tid)
                    {
                        self.recorder.after_syscall(pid, thread, index, (syscall, result));
                    }
                }
            }
            _ => {}
        }
        self.watchpoints.set_stepper_waypoints(watched, self.stepper.waypoints())
    }

    /// If the thread has entered a call that owns some of the watched bytes, begins to watch those afresh.
    fn begin_call(
        &mut self,
        watched: &mut WatchedRun,
        (pid, tid): (Pid, Tid),
        registers: &Registers,
    ) -> Result<()> {
        let entry = registers.pc_addr();
        if self.watchpoints.awaits(entry)
            && let Some(frame_address) =
                watched.stopped(tid).and_then(|mut thread| thread.frame_address(registers))
        {
            for index in self.watchpoints.begin_call(watched, OwningCall { entry, frame_address })? {
                if let Some(thread) = watched.stopped(tid) {
                    self.recorder.begin_again(pid, index, &thread);
                }
            }
        }
        Ok(())
    }

    /// Takes the hits of one stop. One store may have hit several watches. The moment's watch was added last and is
    /// taken last, so that its snapshot includes the other hits.
    pub fn take_hits(&mut self, watched: &mut WatchedRun, mut halts: Vec<Halt>) -> Result<()> {
        halts.sort_by_key(|halt| halt.hit.place.watch);
        halts.iter().try_for_each(|halt| self.take_hit(watched, halt))
    }

    fn take_hit(&mut self, watched: &mut WatchedRun, halt: &Halt) -> Result<()> {
        let (pid, tid) = (Pid(halt.hit.pid), Tid(halt.hit.tid));
        let Some(index) = self.watchpoints.index_of(halt.hit.watch()) else { return Ok(()) };
        let Some(mut thread) = watched.stopped(tid) else { return Ok(()) };
        let WantedWatch { bytes, role, .. } = self.recorder.requests()[index];
        let registers = halt.registers.unwrap_or(thread.registers());
        if bytes.owner.is_some_and(|owner| is_outside_call(&mut thread, &registers, owner)) {
            self.recorder.begin_again(pid, index, &thread);
            return self.watchpoints.note_stray_write(watched, index);
        }
        let Some(write) = self.recorder.write_of_hit(index, &halt.hit, &thread) else { return Ok(()) };
        if role == WatchRole::Moment {
            let is_same =
                |id: &WriteId| (id.pc, &id.new, id.ordinal) == (write.pc, &write.new, write.ordinal);
            if !self.question.moment.as_ref().is_some_and(is_same) {
                return Ok(());
            }
            let (mut answers, is_shared) =
                (self.snapshot(pid, Some(&thread)), thread.is_shared(bytes.range.addr));
            if self.question.watches.is_empty() {
                let trace = self.stepper.trace(pid, tid, false);
                answers.facts = Some(self.recorder.gather_facts(thread, &registers, index, &write, trace));
            }
            return self.pass_moment(watched, pid, is_shared, &answers);
        }
        self.recorder.record_store(pid, thread, &registers, index, write);
        if role != WatchRole::Required && self.recorder.histories(pid)[index].count() > MAX_OPTIONAL_WRITES {
            return self.watchpoints.give_up(watched, index);
        }
        Ok(())
    }

    /// Keeps the answers of `pid`, which has made the write that is the moment. If the write went to shared memory,
    /// they hold for every process.
    fn pass_moment(
        &mut self,
        watched: &mut WatchedRun,
        pid: Pid,
        is_shared: bool,
        answers: &Answers,
    ) -> Result<()> {
        let sharers = self.watchpoints.processes().filter(|&other| other == pid || is_shared);
        self.answers.extend(sharers.map(|pid| (pid, answers.clone())));
        // Any of several processes may be the one that fails, and the others have yet to pass their moment.
        if self.watchpoints.processes().count() > 1 {
            return Ok(());
        }
        // The rest of the run only has to fail in the same way.
        self.stepper.stop();
        self.watchpoints.set_stepper_waypoints(watched, Vec::new())?;
        (0..self.recorder.requests().len()).try_for_each(|index| self.watchpoints.give_up(watched, index))
    }

    /// The answers as they stand for `pid`, whose memory is read through `thread`.
    fn snapshot(&self, pid: Pid, thread: Option<&StoppedThread>) -> Answers {
        let mut answers =
            Answers { unstepped_arrivals: self.stepper.unstepped_arrivals(pid), ..Answers::default() };
        for (index, request) in self.question.watches.iter().enumerate() {
            let is_whole = !self.watchpoints.is_given_up(index);
            let history = if is_whole { self.recorder.histories(pid).get(index).cloned() } else { None };
            if request.is_for_link() {
                answers
                    .histories
                    .push(history.zip(thread.map(|thread| thread.contents(request.bytes.range))));
            } else {
                answers.tcache_key = history;
            }
        }
        answers
    }

    /// The answers for the thread that has failed. `None` if its process has not passed the moment.
    pub fn answers(&self, watched: &mut WatchedRun, pid: Pid, tid: Tid) -> Option<Answers> {
        match self.question.moment {
            Some(_) => self.answers.get(&pid).cloned(),
            None => Some(self.snapshot(pid, watched.stopped(tid).as_ref())),
        }
    }
}
