//! What one run is to find out, and the work of finding it out while the run goes on.

use super::code::{Code, Decoded};
use super::history::History;
use super::lead::Owner;
use super::stepper::{Stepper, Stepping};
use super::targets::{Target, Targets};
use super::watching::{Recorder, Wanted, contents, is_stray};
use super::write::{Facts, Write};
use crate::model::{Addr, Pid, Registers, Result, Tid, WatchId};
use crate::session::{Catch, Caught, Halt, Session};
use rustc_hash::FxHashMap;
use std::path::Path;
use std::rc::Rc;

/// Past this many writes, a target that is only watched on the side is given up.
const MAX_SIDE_WRITES: u64 = 2000;

/// One write, as it is known in another run.
#[derive(Clone)]
pub struct Mark {
    pub target: Target,
    pub pc: Addr,
    pub new: Vec<u8>,
    pub ordinal: u64,
}

#[derive(Clone, Default)]
pub struct Plan {
    /// The moment that the questions are about. Without one it is the failure.
    pub mark: Option<Mark>,
    pub wanted: Vec<Wanted>,
    /// How many of those the run is for. The others only use the registers that are left.
    pub needed: usize,
    pub stepping: Stepping,
    /// Every system call is checked for writes.
    pub follows_calls: bool,
}

/// What was known at the moment.
#[derive(Clone, Default)]
pub struct Findings {
    /// For each of the wanted that was watched to the end: its writes, and what it holds.
    pub histories: Vec<Option<(Rc<History>, Vec<u8>)>>,
    /// Of the marked write.
    pub facts: Option<Facts>,
    pub unstepped_arrivals: Option<u64>,
}

pub struct Probe<'a> {
    plan: &'a Plan,
    decoded: &'a Decoded,
    targets: Option<Targets>,
    recorder: Recorder<'a>,
    stepper: Stepper<'a>,
    /// For each process that has passed the mark.
    findings: FxHashMap<Pid, Findings>,
    system_calls: FxHashMap<Tid, (i64, [u64; 6])>,
}

impl<'a> Probe<'a> {
    pub fn new(plan: &'a Plan, decoded: &'a Decoded) -> Self {
        let mark = plan.mark.iter().map(|mark| Wanted { target: mark.target, value: Some(Vec::new()) });
        let wanted: Vec<Wanted> = plan.wanted.iter().cloned().chain(mark).collect();
        let watched = wanted.iter().map(|wanted| wanted.target.range).collect();
        Self {
            plan,
            decoded,
            targets: None,
            recorder: Recorder::new(wanted, decoded),
            stepper: Stepper::new(plan.stepping.clone(), watched, decoded),
            findings: FxHashMap::default(),
            system_calls: FxHashMap::default(),
        }
    }

    pub fn stepper(&self) -> &Stepper<'a> {
        &self.stepper
    }

    /// `pid` is at the first instruction of the failing program.
    pub fn begin(&mut self, session: &mut Session, pid: Pid, program: &Path) -> Result<()> {
        let count = self.plan.wanted.len() + usize::from(self.plan.mark.is_some());
        let all: Vec<Target> = (0..count).map(|index| self.recorder.target(index)).collect();
        let targets = match &mut self.targets {
            Some(targets) => targets,
            none => none.insert(Targets::arm(session, &all, program)?),
        };
        session.held(pid.leader()).inspect(|thread| self.recorder.begin(pid, thread.space().memory()));
        targets.set_other_waypoints(session, self.stepper.waypoints())?;
        targets.add_process(session, pid)
    }

    /// `pid` has left that program, or is about to.
    pub fn end(&mut self, pid: Pid) {
        self.targets.iter_mut().for_each(|targets| targets.remove_process(pid));
        self.recorder.forget(pid);
        self.findings.remove(&pid);
    }

    pub fn caught(&mut self, session: &mut Session, Caught { pid, tid, what }: Caught) -> Result<()> {
        let Some(targets) = &mut self.targets else { return Ok(()) };
        match what {
            Catch::Fork(child) if targets.has_process(pid) => {
                self.recorder.fork(pid, child);
                self.findings.extend(self.findings.get(&pid).cloned().map(|findings| (child, findings)));
                return targets.add_process(session, child);
            }
            Catch::Waypoint(registers) => {
                self.open_targets(session, (pid, tid), &registers)?;
                session
                    .held(tid)
                    .into_iter()
                    .for_each(|thread| self.stepper.arrived(pid, thread, &registers));
            }
            Catch::Stepped => {
                session.held(tid).into_iter().for_each(|thread| self.stepper.stepped(pid, thread))
            }
            Catch::Diverted => self.stepper.diverted(pid),
            Catch::SystemCall(Some(call)) => drop(self.system_calls.insert(tid, call)),
            Catch::SystemCall(None) => {
                let Some(call) = self.system_calls.remove(&tid) else { return Ok(()) };
                for index in (0..self.plan.wanted.len()).filter(|&index| targets.is_watched(index)) {
                    session
                        .held(tid)
                        .into_iter()
                        .for_each(|thread| self.recorder.after_system_call(pid, thread, index, call));
                }
            }
            _ => {}
        }
        self.targets
            .iter_mut()
            .try_for_each(|targets| targets.set_other_waypoints(session, self.stepper.waypoints()))
    }

    fn open_targets(
        &mut self,
        session: &mut Session,
        (pid, tid): (Pid, Tid),
        registers: &Registers,
    ) -> Result<()> {
        let Some(targets) = self.targets.as_mut().filter(|it| it.awaits(registers.pc_addr())) else {
            return Ok(());
        };
        let Some(frame_address) = session.held(tid).and_then(|mut it| it.frame_address(registers)) else {
            return Ok(());
        };
        for index in targets.open(session, Owner { entry: registers.pc_addr(), frame_address })? {
            session
                .held(tid)
                .inspect(|thread| self.recorder.begin_again(pid, index, thread.space().memory()));
        }
        Ok(())
    }

    /// One store may have hit several targets. The mark's comes last, so that the moment has the others.
    pub fn hits(&mut self, session: &mut Session, mut halts: Vec<Halt>) -> Result<()> {
        halts.sort_by_key(|halt| halt.hit.place.watch);
        halts.iter().try_for_each(|halt| self.hit(session, halt))
    }

    fn hit(&mut self, session: &mut Session, halt: &Halt) -> Result<()> {
        let (pid, tid) = (Pid(halt.hit.pid), Tid(halt.hit.tid));
        let Some(targets) = &mut self.targets else { return Ok(()) };
        let (Some(index), Some(mut thread)) =
            (targets.index_of(WatchId(halt.hit.place.watch)), session.held(tid))
        else {
            return Ok(());
        };
        let (target, registers) = (self.recorder.target(index), halt.registers.unwrap_or(thread.registers()));
        if target.owner.is_some_and(|owner| is_stray(&mut thread, &registers, owner, self.decoded)) {
            self.recorder.begin_again(pid, index, thread.space().memory());
            return targets.note_stray(session, index);
        }
        let Some(mut write) = self.recorder.write_of(index, halt, thread.space().memory()) else {
            return Ok(());
        };
        let is_shared = thread.space().backing(target.range.addr).is_some_and(|backing| backing.shared);
        if let Some(mark) = self.plan.mark.as_ref().filter(|_| index == self.plan.wanted.len()) {
            let is_it = (mark.pc, &mark.new, mark.ordinal) == (write.pc, &write.new, write.ordinal);
            return if is_it {
                self.reach_mark(session, (pid, tid), &registers, &write, is_shared)
            } else {
                Ok(())
            };
        }
        let operation = Code { decoded: self.decoded, space: thread.space() }.operation_at(write.pc);
        let stored = |it: &crate::arch::Operation| {
            it.accesses.iter().filter(|it| it.writes).map(|it| usize::from(it.width)).sum()
        };
        let width = operation.filter(|it| !it.is_string).map_or(usize::MAX, |it| stored(&it));
        if self.recorder.is_promising(pid, index, &write) {
            write.facts = Some(self.recorder.look(thread, &registers, index, &write, &[]).into());
        }
        self.recorder.keep((pid, is_shared), index, &write, width);
        if index >= self.plan.needed && self.recorder.histories(pid)[index].count() > MAX_SIDE_WRITES {
            return targets.drop_target(session, index);
        }
        Ok(())
    }

    fn reach_mark(
        &mut self,
        session: &mut Session,
        (pid, tid): (Pid, Tid),
        registers: &Registers,
        write: &Write,
        is_shared: bool,
    ) -> Result<()> {
        let (mut findings, index) = (self.snapshot(session, (pid, tid)), self.plan.wanted.len());
        if let Some(thread) = session.held(tid).filter(|_| self.plan.wanted.is_empty()) {
            findings.facts = Some(self.recorder.look(
                thread,
                registers,
                index,
                write,
                self.stepper.trace(pid, tid, false),
            ));
        }
        let Some(targets) = &mut self.targets else { return Ok(()) };
        let sharers = targets.processes().filter(|&other| other == pid || is_shared);
        self.findings.extend(sharers.map(|pid| (pid, findings.clone())));
        if targets.processes().count() > 1 {
            return Ok(());
        }
        // The rest of the run only has to fail in the same way.
        self.stepper.stop();
        targets.set_other_waypoints(session, Vec::new())?;
        (0..=index).try_for_each(|index| targets.drop_target(session, index))
    }

    fn snapshot(&self, session: &mut Session, (pid, tid): (Pid, Tid)) -> Findings {
        let thread = session.held(tid);
        let of_target = |index: usize| {
            let history = self
                .recorder
                .histories(pid)
                .get(index)
                .filter(|_| self.targets.as_ref().is_some_and(|it| !it.is_dropped(index)))?;
            Some((history.clone(), contents(thread.as_ref()?.space().memory(), self.recorder.target(index))))
        };
        let histories = (0..self.plan.wanted.len()).map(of_target).collect();
        Findings { histories, facts: None, unstepped_arrivals: self.stepper.unstepped_arrivals(pid) }
    }

    /// For the thread that has failed. `None` if its process has not passed the mark.
    pub fn findings(&self, session: &mut Session, (pid, tid): (Pid, Tid)) -> Option<Findings> {
        match self.plan.mark {
            Some(_) => self.findings.get(&pid).cloned(),
            None => Some(self.snapshot(session, (pid, tid))),
        }
    }
}
