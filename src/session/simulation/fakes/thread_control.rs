//! The world's ptrace, as a [`ThreadControl`]. Like the real tracer, it takes a thread to be running until it has
//! waited for the thread's stop.

use super::FakeTarget;
use crate::model::{Addr, Error, Pid, Registers, Result, Tid, VectorRegisters};
use crate::session::simulation::world::thread::{Exit, State};
use crate::target::{
    Launch, Mapping, RunPhase, Syscall, SyscallEvent, SyscallReason, ThreadActivity, ThreadControl,
};
use std::ffi::OsString;

impl ThreadControl for FakeTarget {
    fn traced(&self) -> Vec<(Pid, Tid)> {
        let world = self.0.borrow();
        let traced = world.threads_that(|_, thread| thread.traced && thread.is_alive());
        traced.into_iter().map(|tid| (world.threads[&tid].pid, tid)).collect()
    }

    fn hold(&mut self, tid: Tid) -> bool {
        self.interrupt(tid) && self.has_stopped(tid)
    }

    fn interrupt(&mut self, tid: Tid) -> bool {
        let mut world = self.0.borrow_mut();
        world.interrupt(tid);
        world.thread(tid).traced
    }

    fn interrupt_all(&mut self) {
        for (_, tid) in self.traced() {
            self.interrupt(tid);
        }
    }

    fn has_stopped(&mut self, tid: Tid) -> bool {
        self.0.borrow_mut().thread(tid).is_stop_noticed = true;
        !self.phase(tid).is_running()
    }

    fn all_held(&self) -> bool {
        let world = self.0.borrow();
        !world.has_news()
            && !world.threads.values().any(|thread| thread.traced && thread.state == State::Running)
    }

    fn release(&mut self, tid: Tid) {
        self.0.borrow_mut().release(tid);
    }

    fn detach(&mut self, tid: Tid) {
        let mut world = self.0.borrow_mut();
        if world.thread(tid).state == State::Held {
            world.thread(tid).traced = false;
            world.release(tid);
        }
    }

    fn abandon(&mut self, _: Option<Pid>) {
        unreachable!("the first process can always be adopted");
    }

    fn spawn(&mut self, _: &[OsString], _: &Launch) -> Result<Pid> {
        Err(Error::new("nothing can be started here"))
    }

    fn signal(&mut self, pid: Pid, signal: i32) {
        assert_eq!(signal, libc::SIGKILL);
        let mut world = self.0.borrow_mut();
        for tid in world.living(pid) {
            world.die(tid);
        }
    }

    fn step(&mut self, _: Tid) -> bool {
        false
    }

    fn swallow_signal(&mut self, _: Tid) {}

    fn set_syscall_stops(&mut self, reason: SyscallReason, on: bool) {
        let reasons = &mut self.0.borrow_mut().syscall_reasons;
        if on {
            reasons.insert(reason);
        } else {
            reasons.remove(&reason);
        }
    }

    fn wants_syscall_stops(&self, reason: SyscallReason) -> bool {
        self.0.borrow().syscall_reasons.contains(&reason)
    }

    fn syscall_event(&self, tid: Tid) -> Option<SyscallEvent> {
        let thread = &self.0.borrow().threads[&tid];
        if thread.state == State::Held { thread.syscalls.reported } else { None }
    }

    fn queued_syscall_result(&self, tid: Tid) -> Option<i64> {
        self.0.borrow().threads[&tid].syscalls.queued?.result()
    }

    fn syscall_in_flight(&self, tid: Tid) -> Option<Syscall> {
        self.0.borrow().threads[&tid].syscalls.in_flight
    }

    fn phase(&self, tid: Tid) -> RunPhase {
        let thread = &self.0.borrow().threads[&tid];
        match thread.state {
            State::Running if thread.traced => RunPhase::Running,
            State::Stopping if thread.is_stop_noticed => RunPhase::Stopped,
            State::Stopping if thread.is_new() => RunPhase::New,
            State::Stopping => RunPhase::Running,
            _ => RunPhase::Stopped,
        }
    }

    fn activity(&self, tid: Tid) -> ThreadActivity {
        let world = self.0.borrow();
        match &world.threads[&tid] {
            thread if !thread.is_alive() => ThreadActivity::Dead,
            thread if thread.is_asleep(world.clock) => ThreadActivity::Sleeping,
            _ => ThreadActivity::Awake,
        }
    }

    fn exits_alone(&self, tid: Tid) -> bool {
        self.0.borrow().threads[&tid].exit == Some(Exit::Thread)
    }

    fn registers(&self, tid: Tid) -> Option<Registers> {
        let thread = &self.0.borrow().threads[&tid];
        if thread.is_stopped() { Some(thread.registers) } else { None }
    }

    fn vectors(&self, _: Tid) -> Option<VectorRegisters> {
        None
    }

    fn thread_pointer(&self, _: Tid) -> Option<u64> {
        None
    }

    fn stack_top(&self, _: Tid, _: &[Mapping]) -> Addr {
        Addr::NULL
    }
}
