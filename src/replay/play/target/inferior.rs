//! Shows the replay's processes, memory and events to the engine, as a live target does its own.

use super::{Replay, TURN};
use crate::model::{Comm, Error, Pid, Result, Tid};
use crate::sys::{monotonic_ns, signals};
use crate::target::{
    AddressSpace, CheckChannel, Following, Inferior, Kernel, Mapping, Memory, ProgramInfo, TargetEvent,
    ThreadControl, TimeTravel, procfs,
};
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

impl Inferior for Replay {
    fn now(&self) -> u64 {
        monotonic_ns()
    }

    fn poll_stop(&mut self, events: &mut Vec<TargetEvent>) {
        // Files are opened as soon as the live run has mapped them, while they are still as they were.
        if self.is_starved || self.live.is_some() && self.followed_at.elapsed() > TURN / 2 {
            self.follow_live_run();
        }
        if self.can_run() {
            // A checkpoint that is made here lies after the latest stop, and before the next.
            if let Some(checkpoints) = &mut self.checkpoints {
                checkpoints.note_running(Duration::ZERO, &mut self.replayer);
            }
            let start = Instant::now();
            // The entries that follow a thread's stop belong to it, so time is only looked at before a thread runs.
            while self.can_run() {
                let next = self.replayer.next_to_run().unwrap_or_default();
                if next.is_some() && start.elapsed() > TURN {
                    break;
                }
                self.advance(start + TURN, next.is_some_and(|tid| self.stepping.contains(&tid)));
            }
            if let Some(checkpoints) = &mut self.checkpoints {
                checkpoints.time += start.elapsed();
            }
        }
        while let Some(event) = self.queued.pop_front() {
            let is_stop = matches!(event, TargetEvent::Stopped { .. });
            events.push(event);
            if is_stop {
                break;
            }
        }
    }

    fn read_records(&mut self, _: &mut Vec<(u64, TargetEvent)>) {}

    fn survey(&mut self, _: &mut Vec<TargetEvent>) {}

    fn wait(&mut self, also: &[BorrowedFd], milliseconds: u8) {
        if !self.can_run() && self.queued.is_empty() {
            signals::sleep(also, if self.is_starved { milliseconds.min(2) } else { milliseconds });
        }
    }

    fn open_space(&mut self, tid: Tid, at_exec: bool) -> Result<AddressSpace> {
        let (Some(host), Some(mappings), Some(program)) =
            (self.in_proc(tid), self.mappings(tid), self.program(tid))
        else {
            return Err(Error::new(format!("thread {tid} has ended")));
        };
        AddressSpace::of_parts(&self.images, host, (&mappings, &program.auxiliary), at_exec)
    }

    fn blank_space(&self, _: Tid) -> AddressSpace {
        AddressSpace::bare(&self.images, procfs::own_tid(), Memory::default())
    }

    fn open_memory(&self, tid: Tid) -> Result<Memory> {
        let host = self.in_proc(tid).ok_or_else(|| Error::new(format!("thread {tid} has ended")))?;
        Memory::of_thread(host).map_err(|error| procfs::unreadable(host, &error))
    }

    fn mappings(&self, tid: Tid) -> Option<Vec<Mapping>> {
        Some(self.replayer.world.space_of(tid)?.maps.merged())
    }

    fn reports_mappings(&self) -> bool {
        true
    }

    fn living_threads(&self, pid: Pid) -> Vec<Tid> {
        self.replayer.world.threads_of(|thread| thread.pid == pid)
    }

    fn comm(&self, tid: Tid) -> Option<Comm> {
        Some(self.replayer.world.threads.get(&tid)?.comm)
    }

    fn kernel(&self) -> Option<Rc<Kernel>> {
        None
    }

    fn in_proc(&self, tid: Tid) -> Option<Tid> {
        Some(self.replayer.world.space_of(tid)?.host.tid)
    }

    fn program(&self, tid: Tid) -> Option<ProgramInfo> {
        let program = &self.replayer.world.space_of(tid)?.program;
        let (path, auxiliary) = (OsStr::from_bytes(&program.path).into(), program.auxiliary.clone());
        Some(ProgramInfo { path, auxiliary, command_line: program.path.to_vec() })
    }

    fn checks(&self, tid: Tid) -> Option<Rc<CheckChannel>> {
        Some(self.replayer.world.space_of(tid)?.checks.channel.clone())
    }

    fn history(&mut self) -> Option<&mut dyn TimeTravel> {
        Some(self)
    }

    fn history_ref(&self) -> Option<&dyn TimeTravel> {
        Some(self)
    }

    fn following(&mut self) -> Option<&mut dyn Following> {
        self.live.is_some().then_some(self)
    }

    fn following_ref(&self) -> Option<&dyn Following> {
        self.live.is_some().then_some(self)
    }

    fn threads(&mut self) -> &mut dyn ThreadControl {
        self
    }

    fn threads_ref(&self) -> &dyn ThreadControl {
        self
    }
}
