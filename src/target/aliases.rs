// ALIAS: this whole file goes with `ThreadControl::tracer`.
use super::{SyscallEvent, SyscallReason, ThreadControl, Tracer};
use crate::model::Tid;

impl Tracer {
    pub fn follows_syscalls(&self, tid: Tid) -> bool {
        self.wants_syscall_stops(SyscallReason::ProtectedPages(tid))
    }
    pub fn is_at_system_call(&self, tid: Tid) -> bool {
        self.syscall_event(tid).is_some()
    }
    pub fn entered_call(&self, tid: Tid) -> Option<(i64, [u64; 6])> {
        self.syscall_event(tid)
            .and_then(SyscallEvent::entry)
            .map(|syscall| (syscall.number, syscall.arguments))
    }
    pub fn follow_all_calls(&mut self) {
        self.set_syscall_stops(SyscallReason::Catchpoint, true);
    }
    pub fn step_at_release(&mut self, tid: Tid) {
        ThreadControl::step_at_release(self, tid);
    }
}
