//! Finds the writes of system calls to local variables, where those writes do not trap.
//!
//! Other places are compared with memory a few times a second and before they go. A local cannot be:
//! nothing tells when its call returns, and from then on its bytes are another function's. So a thread
//! with a watched local stops at each system call, and the local is compared before and after it.

use super::Scene;
use super::values::{Unexplained, Values};
use crate::arch;
use crate::model::{Bytes, Context, Instance, Tid, Trap};
use crate::plan::Capabilities;
use crate::watch::{CallState, call_state, is_lent};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A local as it was when its thread entered a system call.
struct Before {
    instance: Rc<Instance>,
    memory: Bytes,
    /// The count of traps on it so far.
    traps: u64,
}

#[derive(Default)]
pub struct SystemCalls {
    /// The threads that stop at system calls for this purpose, each with its locals if it is inside one.
    threads: FxHashMap<Tid, Vec<Before>>,
}

/// What a thread's stop has shown.
#[derive(Default)]
pub struct Found {
    pub changes: Vec<Unexplained>,
    /// The instances whose calls have returned.
    pub ended: Vec<Rc<Instance>>,
}

fn needs_comparing(instance: &Instance, can: &Capabilities) -> bool {
    instance.frame.as_ref().is_some_and(|frame| frame.coroutine.is_none())
        && instance.range.is_some()
        && !instance.is_wide()
        && !instance.modes.kernel
        && can.traps_writes(instance.access())
        && !can.counts_only
}

impl SystemCalls {
    /// Makes the thread of a new instance stop at system calls, if the instance needs that.
    pub fn began(&mut self, instance: &Instance, scene: &mut Scene) {
        if let Some(Context::Thread(tid)) = instance.owner
            && needs_comparing(instance, scene.can)
        {
            self.threads.entry(tid).or_default();
            scene.tasks.threads().trace_syscalls(tid, true);
        }
    }

    pub fn thread_ended(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    /// Comes after the traps that the thread has made on its way to this stop.
    pub fn thread_stopped(&mut self, tid: Tid, values: &mut Values, scene: &mut Scene) -> Found {
        let mut found = Found::default();
        let Some(inside) = self.threads.get_mut(&tid) else { return found };
        let (table, can) = (scene.watches.table(), scene.can);
        for Before { instance, memory: old, traps } in inside.drain(..) {
            if table.is_live(&instance) {
                found.changes.extend(values.compare_local(instance, old, traps, scene));
            }
        }
        let Some(space) = scene.tasks.space_of_thread(tid) else { return found };
        let owned = table.owned_by(space, Some(Context::Thread(tid)));
        let mut locals = owned.iter().filter(|instance| needs_comparing(instance, can)).peekable();
        let threads = scene.tasks.threads();
        // A thread without a thread pointer stops at system calls too, until it has one.
        if locals.peek().is_none() && threads.thread_pointer(tid).is_some() {
            threads.trace_syscalls(tid, false);
            self.threads.remove(&tid);
            return found;
        }
        threads.trace_syscalls(tid, true);
        if threads.tracer().is_none_or(|tracer| tracer.entered_call(tid).is_none()) {
            return found;
        }
        let Some(registers) = threads.registers(tid) else { return found };
        let at_call = Trap { tid, in_kernel: true, user_registers: Some(registers), ..Trap::default() };
        // Without an unwind table for the innermost frame, as in musl's system calls, the callers are a guess.
        let can_unwind = scene.explainers.frame_address(scene.tasks, space, &registers).is_some();
        for instance in locals {
            let is_above_stack_pointer =
                instance.frame.as_ref().is_some_and(|frame| frame.address > arch::stack_pointer(&registers));
            if (can_unwind || !is_above_stack_pointer)
                && call_state(instance, &at_call, scene.tasks, scene.explainers) != CallState::InProgress
            {
                found.ended.push(instance.clone());
            } else if !is_lent(instance, &at_call, scene.tasks, scene.explainers) {
                let range = instance.range.unwrap_or_default();
                let traps = values.history(instance, range, space, scene.tasks).traps();
                let memory = scene.tasks.space(space).memory().bytes(range);
                inside.push(Before { instance: instance.clone(), memory, traps });
            }
        }
        found
    }
}
