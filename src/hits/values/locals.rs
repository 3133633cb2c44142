//! Finds the writes of syscalls to local variables, where those writes do not trap.
//!
//! Other places are compared with memory a few times a second and before they go. A local cannot be:
//! nothing tells when its call returns, and from then on its bytes are another function's. So a thread
//! with a watched local stops at each syscall, and the local is compared before and after it. So do the other
//! threads of its process, if they can have been given the local's address. Before its own thread's syscall, the
//! local is also compared with its traps, for whatever else has written it meanwhile.

use super::Values;
use crate::arch;
use crate::hits::{Message, Views};
use crate::model::{Bytes, Context, Instance, Tid, Trap};
use crate::plan::Capabilities;
use crate::watch::{CallState, JournalEntry, call_state, is_lent};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A local as it was when a thread entered a syscall.
struct Before {
    instance: Rc<Instance>,
    memory: Bytes,
    /// The count of traps on it so far.
    traps: u64,
    time_ns: u64,
}

#[derive(Default)]
pub struct Locals {
    /// The threads that stop at syscalls for this purpose, each with the locals in its reach if it is inside one.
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

/// Whether a syscall of the thread `tid` can write the local, which is its own or one whose address is taken.
fn is_in_reach(instance: &Instance, tid: Tid) -> bool {
    instance.owner() == Some(Context::Thread(tid))
        || instance.frame().is_some_and(|frame| !frame.call.is_private)
}

/// Whether a local's bytes are its variable's now. If its call is over, the local is ended. The local's thread is
/// stopped to tell, unless it is held already.
fn is_in_use(instance: &Rc<Instance>, values: &mut Values, views: &mut Views) -> bool {
    let Some(tid) = instance.owner().and_then(Context::tid) else { return false };
    let Some(registers) = views.target.stop_and_read_registers(tid) else { return false };
    let at_stop = Trap { tid, in_kernel: true, user_registers: Some(registers), ..Trap::default() };
    // Without an unwind table for the innermost frame, as in musl's syscalls, the callers are a guess.
    let can_unwind = views.target.explain(instance.space).frame_address(&registers).is_some();
    let is_above_stack_pointer =
        instance.frame().is_some_and(|frame| frame.address > arch::stack_pointer(&registers));
    if (can_unwind || !is_above_stack_pointer)
        && call_state(instance, &at_stop, &mut views.target) != CallState::InProgress
    {
        views.end_call(instance);
        false
    } else if is_lent(instance, &at_stop, &mut views.target) {
        values.history(instance, instance.space, &views.target).forget();
        false
    } else {
        true
    }
}

impl Locals {
    /// Makes the threads that can reach a new local in the table's `journal` stop at syscalls, if that local needs it.
    pub fn follow(&mut self, journal: &[JournalEntry], views: &mut Views) {
        for entry in journal {
            let JournalEntry::Began { instance, .. } = entry else { continue };
            if !needs_comparing(instance, views.can) {
                continue;
            }
            for tid in views.target.threads_of(instance.space) {
                if is_in_reach(instance, tid) {
                    self.threads.entry(tid).or_default();
                    views.outbox.push(Message::StopAtSyscalls(tid, true));
                }
            }
        }
    }

    pub fn thread_ended(&mut self, tid: Tid) {
        self.threads.remove(&tid);
    }

    /// Compares the locals in the thread's reach if it has left a syscall, and reads them if it enters one. The traps
    /// that the thread has made on its way to this stop must have been observed.
    pub fn thread_stopped(&mut self, tid: Tid, enters_syscall: bool, values: &mut Values, views: &mut Views) {
        if self.threads.is_empty() {
            return;
        }
        let (table, can, left) = (views.watches.table(), views.can, self.threads.remove(&tid));
        let was_stopping = left.is_some();
        let is_own = |instance: &Instance| instance.owner() == Some(Context::Thread(tid));
        // A thread's own call cannot end during its syscall, but another thread's can.
        for Before { instance, memory: old, traps, time_ns } in left.into_iter().flatten() {
            if table.is_live(&instance)
                && let Some(difference) = values.compare_local(instance.clone(), old, (time_ns, traps), views)
                && (is_own(&instance) || is_in_use(&instance, values, views))
            {
                views.observe_difference(difference);
            }
        }
        let Some(space) = views.target.space_of_thread(tid) else { return };
        let owned = views.target.contexts(space).iter().flat_map(|&owner| table.owned_by(space, Some(owner)));
        let locals: Vec<_> =
            owned.filter(|local| needs_comparing(local, can) && is_in_reach(local, tid)).collect();
        // A thread without a thread pointer stops at syscalls too, until it has one.
        let is_needed =
            !locals.is_empty() || was_stopping && views.target.threads().thread_pointer(tid).is_none();
        views.outbox.push(Message::StopAtSyscalls(tid, is_needed));
        if !is_needed {
            return;
        }
        let inside = self.threads.entry(tid).or_default();
        for instance in locals {
            if !enters_syscall || is_own(instance) && !is_in_use(instance, values, views) {
                continue;
            }
            let memory = views.target.space(space).memory().bytes(instance.range.unwrap_or_default());
            if is_own(instance)
                && !can.streams
                && let Some(difference) = values.check_local(instance, &memory, views)
            {
                views.observe_difference(difference);
            }
            let traps = values.history(instance, space, &views.target).traps();
            inside.push(Before { instance: instance.clone(), memory, traps, time_ns: views.target.now() });
        }
    }
}
