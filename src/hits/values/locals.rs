//! Finds the writes of syscalls to local variables, where those writes do not trap.
//!
//! Other places are compared with memory a few times a second and before they go. A local cannot be:
//! nothing tells when its call returns, and from then on its bytes are another function's. So a thread
//! with a watched local stops at each syscall, and the local is compared before and after it. Before it, the
//! local is also compared with its traps, since another thread's syscall may have written it meanwhile.

use super::Values;
use crate::arch;

use crate::hits::{Message, Views};
use crate::model::{Bytes, Context, Instance, Tid, Trap};
use crate::plan::Capabilities;
use crate::watch::{CallState, JournalEntry, call_state, is_lent};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A local as it was when its thread entered a syscall.
struct Before {
    instance: Rc<Instance>,
    memory: Bytes,
    /// The count of traps on it so far.
    traps: u64,
}

#[derive(Default)]
pub struct Locals {
    /// The threads that stop at syscalls for this purpose, each with its locals if it is inside one.
    threads: FxHashMap<Tid, Vec<Before>>,
}

fn needs_comparing(instance: &Instance, can: &Capabilities) -> bool {
    instance.frame().is_some_and(|frame| frame.coroutine.is_none())
        && instance.range.is_some()
        && !instance.is_wide()
        && !instance.modes.kernel
        && can.traps_writes(instance.access())
        && !can.counts_only
}

impl Locals {
    /// Makes the thread of each new local in the table's `journal` stop at syscalls, if that local needs it.
    pub fn follow(&mut self, journal: &[JournalEntry], views: &mut Views) {
        for entry in journal {
            if let JournalEntry::Began { instance, .. } = entry
                && let Some(Context::Thread(tid)) = instance.owner()
                && needs_comparing(instance, views.can)
            {
                self.threads.entry(tid).or_default();
                views.outbox.push(Message::StopAtSyscalls(tid, true));
            }
        }
    }

    pub fn thread_ended(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    /// Compares the thread's locals if it has left a syscall, and reads them if it enters one. The traps that the
    /// thread has made on its way to this stop must have been observed.
    pub fn thread_stopped(&mut self, tid: Tid, enters_syscall: bool, values: &mut Values, views: &mut Views) {
        let Some(inside) = self.threads.get_mut(&tid) else { return };
        let (table, can) = (views.watches.table(), views.can);
        for Before { instance, memory: old, traps } in inside.drain(..) {
            if table.is_live(&instance)
                && let Some(difference) = values.compare_local(instance, old, traps, views)
            {
                views.observe_difference(difference);
            }
        }
        let Some(space) = views.target.space_of_thread(tid) else { return };
        let owned = table.owned_by(space, Some(Context::Thread(tid)));
        let mut locals = owned.iter().filter(|instance| needs_comparing(instance, can)).peekable();
        // A thread without a thread pointer stops at syscalls too, until it has one.
        let is_needed = locals.peek().is_some() || views.target.threads().thread_pointer(tid).is_none();
        views.outbox.push(Message::StopAtSyscalls(tid, is_needed));
        if !is_needed {
            return self.thread_ended(tid);
        }
        if !enters_syscall {
            return;
        }
        let Some(registers) = views.target.threads().registers(tid) else { return };
        let at_syscall = Trap { tid, in_kernel: true, user_registers: Some(registers), ..Trap::default() };
        // Without an unwind table for the innermost frame, as in musl's syscalls, the callers are a guess.
        let can_unwind = views.target.explain(space).frame_address(&registers).is_some();
        for instance in locals {
            let is_above_stack_pointer =
                instance.frame().is_some_and(|frame| frame.address > arch::stack_pointer(&registers));
            if (can_unwind || !is_above_stack_pointer)
                && call_state(instance, &at_syscall, &mut views.target) != CallState::InProgress
            {
                views.end_call(instance);
            } else if is_lent(instance, &at_syscall, &mut views.target) {
                values.history(instance, space, &views.target).forget();
            } else {
                let memory = views.target.space(space).memory().bytes(instance.range.unwrap_or_default());
                if !can.streams
                    && let Some(difference) = values.check_local(instance, &memory, views)
                {
                    views.observe_difference(difference);
                }
                let traps = values.history(instance, space, &views.target).traps();
                inside.push(Before { instance: instance.clone(), memory, traps });
            }
        }
    }
}
