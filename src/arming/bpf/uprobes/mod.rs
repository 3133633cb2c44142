//! Hooks that take no debug register. The kernel puts a breakpoint instruction into the process's own
//! copy of its code, and takes it out when tripline is gone, however that ends.
//!
//! A thread is held just after the instruction under the uprobe, with the registers from before it recorded.
//! Where a uprobe turns out not to fire, this module reports [`Report::HookFailed`], and leaves it to its caller to
//! have debug registers carry that hook.
//!
//! No return address is rewritten, as a uretprobe would do: that breaks exceptions, and breaks the program if
//! tripline dies. A uprobe stands on each exit of a function and of its tail calls instead, and a call's entry and
//! exit are paired by stack pointer and return address.
//! Where a function's exits are not known, a debug register waits at the return address instead.

mod gate;
mod program;
mod uprobe;

use super::support::maps_failure;
use crate::arch::{self, KERNEL_WORDS};
use crate::arming::source::{HookSource, Observation, Report, Reports, Source, WantedHooks};
use crate::model::{Error, GapKind, Hook, Hooked, Paired, Remark, SpaceId, Tid, Trap, WatchId, Words};
use crate::sys::bpf::{self, RingBuffer};
use crate::sys::monotonic_ns;
use crate::target::{Memory, Tasks, procfs};
use gate::{Gate, GivenUp, Shared};
use program::call::{KEY_BYTES, WORDS};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use uprobe::Interfaces;

const RING_BYTES: usize = 4 << 20;
/// How many calls can be in progress, or have been left by `longjmp` at distinct depths.
const MAX_CALLS: usize = 16 << 10;

struct UprobeMaps {
    ring: RingBuffer,
    _calls: OwnedFd,
    shared: Shared,
}

impl UprobeMaps {
    fn create() -> io::Result<Self> {
        let ring = RingBuffer::create(RING_BYTES)?;
        let calls = bpf::hash_table(KEY_BYTES, 8 * WORDS, MAX_CALLS)?;
        let interfaces = Interfaces::find().ok_or(io::ErrorKind::Unsupported)?;
        let shared = Shared { interfaces, ring: ring.fd.as_raw_fd(), calls: calls.as_raw_fd() };
        Ok(Self { ring, _calls: calls, shared })
    }
}

/// A call that a uprobe has recorded, and whose thread is on its way to a stop.
struct HookedCall {
    gate: u32,
    function: usize,
    /// The thread, as its own pid namespace numbers it.
    thread: i32,
    trap: Trap,
}

fn parse(bytes: &[u8]) -> Option<HookedCall> {
    let words = &mut Words(bytes);
    let (gate, function, (thread, _)) = (words.next()? as u32, words.next()? as usize, words.pair()?);
    let (result, nth) = (words.next()?.checked_sub(1), words.next()?);
    let mut registers = arch::registers_from_kernel(words.take(KERNEL_WORDS));
    let paired = result.map(|result| {
        registers.general[usize::from(arch::RESULT_REGISTER)] = registers.general[result as usize];
        Box::new(Paired {
            nth: Some(nth),
            made_before: nth.saturating_sub(1),
            at_entry: arch::registers_from_kernel(words),
        })
    });
    let trap = Trap { registers: Some(registers), paired, ..Trap::default() };
    Some(HookedCall { gate, function, thread, trap })
}

#[derive(Default)]
pub struct Uprobes {
    /// The maps are made for the first watch on objects.
    maps: Option<UprobeMaps>,
    gates: BTreeMap<SpaceId, BTreeMap<WatchId, Gate>>,
    gates_made: u32,
    /// How many objects a forked child's parent had made.
    inherited: FxHashMap<(SpaceId, WatchId), u64>,
    /// The totals of the gates that are closed.
    totals: FxHashMap<WatchId, (u64, u64)>,
    pending: Vec<HookedCall>,
    /// Each thread's id in its own pid namespace.
    inner_ids: FxHashMap<Tid, i32>,
    /// The traps of gates that were closed before they were asked for them.
    closed_traps: Vec<(WatchId, u64)>,
}

impl Uprobes {
    /// Whether a user who may use BPF may also have uprobes.
    pub fn are_permitted() -> bool {
        procfs::has_capability(procfs::CAP_SYS_ADMIN) && procfs::event_kind("uprobe").is_some()
    }

    fn gates_of(&self, space: SpaceId) -> impl Iterator<Item = (WatchId, &Gate)> {
        self.gates.get(&space).into_iter().flatten().map(|(&watch, gate)| (watch, gate))
    }

    fn all_gates(&self) -> impl Iterator<Item = (WatchId, &Gate)> {
        self.gates.keys().flat_map(|&space| self.gates_of(space))
    }

    fn new_gate(&mut self, space: SpaceId, anchor: (Tid, &Memory), wanted: &WantedHooks) -> io::Result<Gate> {
        let maps = self.maps.take().map_or_else(UprobeMaps::create, Ok)?;
        let shared = self.maps.insert(maps).shared;
        let made = self.inherited.remove(&(space, wanted.watch)).unwrap_or(0);
        self.gates_made += 1;
        Gate::new(self.gates_made, wanted.lifecycle.clone(), (anchor.0, anchor.1.clone()), made, shared)
    }

    fn close(&mut self, (space, watch): (SpaceId, WatchId), mut gate: Gate, out: &mut Reports) {
        gate.check(|_| true);
        report_on((space, watch), &mut gate, out);
        self.closed_traps.push((watch, gate.take_traps()));
        let (totals, (calls, made)) = (self.totals.entry(watch).or_default(), gate.totals());
        *totals = (totals.0 + calls, totals.1 + made);
    }
}

/// Reports the functions that a gate has given up since the last call, and the calls that it has missed.
fn report_on((space, watch): (SpaceId, WatchId), gate: &mut Gate, out: &mut Reports) {
    let gap = |cause| Report::Remark(Remark::gap(Some(watch), GapKind::Call, cause));
    for GivenUp { function, was_trusted } in gate.take_given_up() {
        if was_trusted {
            let name = &gate.lifecycle.hooked[function].name;
            out.push(gap(format!(
                "The program replaced the code of `{name}`, and with it a uprobe, so some calls may not have been seen"
            )));
        }
        out.push(Report::HookFailed { space, watch, function, made: gate.made() });
    }
    if gate.take_lost() > 0 {
        out.push(gap(format!(
            "Some calls that make or free objects were not followed, as {MAX_CALLS} were in progress"
        )));
    }
}

impl Source for Uprobes {
    /// Reports the calls that have brought the thread to its stop.
    fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks, out: &mut Reports) {
        let Some(UprobeMaps { ring, .. }) = &mut self.maps else { return };
        let end = ring.end();
        self.pending.extend(std::iter::from_fn(|| ring.take(end, parse)).flatten());
        let (false, Some(space)) = (self.pending.is_empty(), tasks.space_of_thread(tid)) else { return };
        let pid = tasks.thread_info(tid).unwrap_or_default().pid;
        let inner_id =
            *self.inner_ids.entry(tid).or_insert_with(|| procfs::innermost_id(tid).unwrap_or(tid.0));
        for call in std::mem::take(&mut self.pending) {
            let watch = self.gates_of(space).find(|(_, gate)| gate.id == call.gate).map(|(watch, _)| watch);
            match watch {
                Some(watch) if call.thread == inner_id => {
                    let at_return = call.trap.paired.is_some();
                    let hook = Hook::Object { watch, function: call.function, at_return };
                    let mut trap = Trap { time_ns: monotonic_ns(), pid, tid, held: true, ..call.trap };
                    tasks.threads_ref().name_trap(&mut trap);
                    out.push(Report::Observed(Observation::Hook(space, hook, trap.into())));
                }
                // The call is that of another thread, which has yet to stop.
                _ if self.all_gates().any(|(_, gate)| gate.id == call.gate) => self.pending.push(call),
                _ => {}
            }
        }
    }

    fn thread_ended(&mut self, _: SpaceId, tid: Tid, _: &mut Tasks, _: &mut Reports) {
        self.inner_ids.remove(&tid);
    }

    fn space_ended(&mut self, space: SpaceId, out: &mut Reports) {
        self.apply(space, None, &[], out);
        self.inherited.retain(|&(other, _), _| other != space);
    }

    fn tick(&mut self, tasks: &mut Tasks, out: &mut Reports) {
        self.check_finally(None, tasks, out);
    }

    /// Makes sure that the uprobes are still in place.
    fn check_finally(&mut self, only: Option<SpaceId>, _: &Tasks, out: &mut Reports) {
        let is_meant = |space: SpaceId| only.is_none_or(|only| only == space);
        for (&space, gates) in self.gates.iter_mut().filter(|(space, _)| is_meant(**space)) {
            for (&watch, gate) in gates {
                gate.check(|_| true);
                report_on((space, watch), gate, out);
            }
        }
    }
}

impl HookSource for Uprobes {
    fn apply(
        &mut self,
        space: SpaceId,
        anchor: Option<(Tid, &Memory)>,
        wanted: &[WantedHooks],
        out: &mut Reports,
    ) -> Vec<(WatchId, Error)> {
        let (mut gates, mut refusals) = (self.gates.remove(&space).unwrap_or_default(), Vec::new());
        let is_stale = |watch: &WatchId, gate: &mut Gate| {
            !wanted.iter().any(|hooks| hooks.watch == *watch && Rc::ptr_eq(hooks.lifecycle, &gate.lifecycle))
        };
        for (watch, gate) in gates.extract_if(.., is_stale) {
            self.close((space, watch), gate, out);
        }
        for hooks in wanted.iter().filter(|hooks| hooks.lifecycle.hooked.iter().any(Hooked::has_uprobe)) {
            let Some(anchor) = anchor else { break };
            match gates.remove(&hooks.watch).map_or_else(|| self.new_gate(space, anchor, hooks), Ok) {
                Ok(mut gate) => {
                    let is_unprobed = |function| hooks.unprobed.is_some_and(|all| all.contains(&function));
                    gate.follow(hooks.census, &is_unprobed);
                    report_on((space, hooks.watch), &mut gate, out);
                    gates.insert(hooks.watch, gate);
                }
                Err(error) => refusals.push((hooks.watch, maps_failure(error))),
            }
        }
        if !gates.is_empty() {
            self.gates.insert(space, gates);
        }
        refusals
    }

    fn forked(&mut self, parent: SpaceId, child: SpaceId) {
        let counts: Vec<_> =
            self.gates_of(parent).map(|(watch, gate)| ((child, watch), gate.made())).collect();
        self.inherited.extend(counts);
    }

    /// Moves the uprobes off a thread that is about to end, since the kernel knows a process's uprobes by one of its
    /// threads. Every thread is held meanwhile.
    fn thread_leaves(&mut self, space: SpaceId, tid: Tid, tasks: &mut Tasks) -> bool {
        let is_anchor = self.gates_of(space).any(|(_, gate)| gate.anchor == tid);
        let (true, Some(next_anchor)) = (is_anchor, tasks.oldest_thread(space)) else { return false };
        for other in tasks.threads_of(space) {
            tasks.threads().hold(other);
        }
        self.gates.entry(space).or_default().values_mut().for_each(|gate| gate.move_to(next_anchor));
        true
    }

    fn totals(&self, watch: WatchId) -> (u64, u64) {
        let open = self.all_gates().filter(|&(other, _)| other == watch).map(|(_, gate)| gate.totals());
        open.chain(self.totals.get(&watch).copied()).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
    }

    fn take_traps(&mut self) -> Vec<(WatchId, u64)> {
        let closed = std::mem::take(&mut self.closed_traps);
        self.all_gates().map(|(watch, gate)| (watch, gate.take_traps())).chain(closed).collect()
    }
}
