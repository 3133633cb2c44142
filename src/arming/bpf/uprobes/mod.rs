//! Hooks that take no debug register. The kernel puts a breakpoint instruction into the process's own
//! copy of its code, and takes it out when tripline is gone, however that ends.
//!
//! A thread is held just after the instruction under the uprobe, with the registers from before it recorded.
//! Where a uprobe turns out not to fire, this module reports a [`Fallback`], and leaves it to its caller to
//! have debug registers carry that hook.

mod gate;
mod probe;
mod program;

use crate::arch::{self, KERNEL_WORDS};
use crate::arming::Firing;
use crate::arming::refusal::setup_failure;
use crate::model::{
    Access, AddrRange, Census, Error, GapKind, Hook, Hooked, Lifecycle, Modes, Paired, Pid, Purpose, Remark,
    Result, SpaceId, Tid, Trap, WatchId,
};
use crate::plan::{Assignment, Breakpoint, Response};
use crate::sys::bpf::{self, RingBuffer};
use crate::sys::monotonic_ns;
use crate::target::{Memory, ThreadNamer, Words, procfs};
use gate::{Gate, GivenUp, Shared};
use probe::Interfaces;
use program::call;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;

const RING_BYTES: usize = 4 << 20;
/// How many calls can be in progress, or have been left by `longjmp` at distinct depths.
const MAX_CALLS: usize = 16 << 10;

/// A watch on objects, as it stands in one process.
pub struct Followed<'a> {
    pub watch: WatchId,
    pub lifecycle: &'a Rc<Lifecycle>,
    pub census: Census,
    /// The functions that debug registers have taken over, if there is a record of any.
    pub unprobed: Option<&'a BTreeSet<usize>>,
}

/// A function whose uprobes do not fire in one process.
pub struct Fallback {
    pub space: SpaceId,
    pub watch: WatchId,
    /// Its index in the lifecycle.
    pub function: usize,
    /// How many objects the kernel had counted.
    pub made: u64,
}

struct Maps {
    ring: RingBuffer,
    _calls: OwnedFd,
    shared: Shared,
}

impl Maps {
    fn create() -> std::io::Result<Self> {
        let (ring, calls) =
            (RingBuffer::create(RING_BYTES)?, bpf::hash_table(call::KEY_BYTES, 8 * call::WORDS, MAX_CALLS)?);
        let interfaces = Interfaces::find().ok_or(std::io::ErrorKind::Unsupported)?;
        let shared = Shared { interfaces, ring: ring.fd.as_raw_fd(), calls: calls.as_raw_fd() };
        Ok(Self { ring, _calls: calls, shared })
    }
}

/// A call whose thread is on its way to a stop.
struct Told {
    gate: u32,
    function: usize,
    /// As its own pid namespace numbers it.
    thread: i32,
    trap: Trap,
}

fn parse(bytes: &[u8]) -> Option<Told> {
    let words = &mut Words(bytes);
    let (gate, function, (thread, _)) = (words.next()? as u32, words.next()? as usize, words.pair()?);
    let (result, nth) = (words.next()?.checked_sub(1), words.next()?);
    let mut registers = arch::registers_from_kernel(words.take(KERNEL_WORDS));
    let paired = result.map(|result| {
        registers.general[usize::from(arch::RESULT_REGISTER)] = registers.general[result as usize];
        Box::new(Paired { nth, at_entry: arch::registers_from_kernel(words) })
    });
    Some(Told {
        gate,
        function,
        thread,
        trap: Trap { registers: Some(registers), paired, ..Trap::default() },
    })
}

#[derive(Default)]
pub struct Uprobes {
    maps: Option<Maps>,
    gates: BTreeMap<(SpaceId, WatchId), Gate>,
    gates_made: u32,
    /// How many objects a forked child's parent had made.
    inherited: FxHashMap<(SpaceId, WatchId), u64>,
    /// The totals of the gates that are closed.
    totals: FxHashMap<WatchId, (u64, u64)>,
    told: Vec<Told>,
    inner_ids: FxHashMap<Tid, i32>,
    namer: ThreadNamer,
    remarks: Vec<Remark>,
    fallbacks: Vec<Fallback>,
    /// The traps of gates that were closed before they were asked for them.
    closed_traps: Vec<(WatchId, u64)>,
}

impl Uprobes {
    /// Whether one who may use BPF may also have uprobes.
    pub fn are_permitted() -> bool {
        procfs::has_capability(procfs::CAP_SYS_ADMIN) && procfs::event_kind("uprobe").is_some()
    }

    fn gates_of(&self, space: SpaceId) -> impl Iterator<Item = (WatchId, &Gate)> {
        self.gates
            .range((space, WatchId(0))..=(space, WatchId(u32::MAX)))
            .map(|(&(_, watch), gate)| (watch, gate))
    }

    /// Makes these the only watches with uprobes in `space`, which has the thread `anchor` and that memory.
    /// Gives the errors of those that can have none at all.
    pub fn apply(
        &mut self,
        space: SpaceId,
        anchor: Option<(Tid, &Memory)>,
        wanted: &[Followed],
    ) -> Vec<(WatchId, Error)> {
        let is_stale = |&(watch, gate): &(WatchId, &Gate)| {
            !wanted.iter().any(|it| it.watch == watch && Rc::ptr_eq(it.lifecycle, &gate.lifecycle))
        };
        for watch in self.gates_of(space).filter(is_stale).map(|(watch, _)| watch).collect::<Vec<_>>() {
            self.close((space, watch));
        }
        let mut refusals = Vec::new();
        for followed in wanted.iter().filter(|it| it.lifecycle.hooked.iter().any(Hooked::has_uprobe)) {
            let error = anchor.and_then(|anchor| self.follow(space, anchor, followed).err());
            refusals.extend(error.map(|error| (followed.watch, error)));
        }
        refusals
    }

    fn follow(
        &mut self,
        space: SpaceId,
        (anchor, memory): (Tid, &Memory),
        followed: &Followed,
    ) -> Result<()> {
        let (key, failed) = ((space, followed.watch), |error| setup_failure("BPF maps", &error));
        let gate = match self.gates.remove(&key) {
            Some(gate) => gate,
            None => {
                let maps = self.maps.take().map_or_else(Maps::create, Ok).map_err(failed)?;
                let (shared, made) =
                    (self.maps.insert(maps).shared, self.inherited.remove(&key).unwrap_or(0));
                self.gates_made += 1;
                Gate::new(self.gates_made, followed.lifecycle.clone(), (anchor, memory.clone()), made, shared)
                    .map_err(failed)?
            }
        };
        let is_unprobed = |function| followed.unprobed.is_some_and(|all| all.contains(&function));
        self.gates.entry(key).or_insert(gate).follow(followed.census, &is_unprobed);
        self.note_given_up(key);
        Ok(())
    }

    fn note_given_up(&mut self, (space, watch): (SpaceId, WatchId)) {
        let Some(gate) = self.gates.get_mut(&(space, watch)) else { return };
        for GivenUp { function, was_trusted } in gate.take_given_up() {
            if was_trusted {
                let name = &gate.lifecycle.hooked[function].name;
                let cause = format!(
                    "The program replaced the code of `{name}`, and with it a uprobe, so some calls may not \
                     have been seen"
                );
                self.remarks.push(Remark::gap(Some(watch), GapKind::Call, cause));
            }
            self.fallbacks.push(Fallback { space, watch, function, made: gate.made() });
        }
    }

    /// Makes sure that the uprobes in the spaces that `is_meant` are still in place.
    pub fn check(&mut self, is_meant: impl Fn(SpaceId) -> bool) {
        for key in self.gates.keys().copied().filter(|&(space, _)| is_meant(space)).collect::<Vec<_>>() {
            self.gates.entry(key).and_modify(|gate| gate.check(|_| true));
            self.note_given_up(key);
        }
    }

    /// The functions that have been given up since the last call.
    pub fn take_fallbacks(&mut self) -> Vec<Fallback> {
        std::mem::take(&mut self.fallbacks)
    }

    fn close(&mut self, key: (SpaceId, WatchId)) {
        self.gates.entry(key).and_modify(|gate| gate.check(|_| true));
        self.note_given_up(key);
        let Some(gate) = self.gates.remove(&key) else { return };
        self.closed_traps.push((key.1, gate.take_traps()));
        let (totals, (calls, made)) = (self.totals.entry(key.1).or_default(), gate.totals());
        *totals = (totals.0 + calls, totals.1 + made);
        self.remarks.extend(losses(key.1, &gate));
    }

    /// The child's objects are counted on from its parent's.
    pub fn forked(&mut self, parent: SpaceId, child: SpaceId) {
        let counts: Vec<_> =
            self.gates_of(parent).map(|(watch, gate)| ((child, watch), gate.made())).collect();
        self.inherited.extend(counts);
    }

    pub fn space_ended(&mut self, space: SpaceId) {
        self.apply(space, None, &[]);
        self.inherited.retain(|&(its, _), _| its != space);
    }

    pub fn is_anchor(&self, space: SpaceId, tid: Tid) -> bool {
        self.gates_of(space).any(|(_, gate)| gate.anchor == tid)
    }

    /// For when the anchor is about to end, and its process goes on. Every thread is held, and stays so
    /// until the next [`apply`](Self::apply).
    pub fn move_anchor(&mut self, space: SpaceId, heir: Tid) {
        let all = self.gates.range_mut((space, WatchId(0))..=(space, WatchId(u32::MAX)));
        all.for_each(|(_, gate)| gate.move_to(heir));
    }

    pub fn thread_ended(&mut self, tid: Tid) {
        self.inner_ids.remove(&tid);
    }

    /// The calls that have brought a thread to its stop.
    pub fn collect(&mut self, space: SpaceId, pid: Pid, tid: Tid) -> Vec<Firing> {
        let Some(Maps { ring, .. }) = &mut self.maps else { return Vec::new() };
        let end = ring.end();
        self.told.extend(std::iter::from_fn(|| ring.take(end, parse)).flatten());
        if self.told.is_empty() {
            return Vec::new();
        }
        let gates: Vec<(WatchId, u32)> = self.gates_of(space).map(|(watch, gate)| (watch, gate.id)).collect();
        let watch_of = |told: &Told| gates.iter().find(|(_, id)| *id == told.gate).map(|&(watch, _)| watch);
        let inner_id =
            *self.inner_ids.entry(tid).or_insert_with(|| procfs::innermost_id(tid).unwrap_or(tid.0));
        let own: Vec<Told> =
            self.told.extract_if(.., |it| it.thread == inner_id && watch_of(it).is_some()).collect();
        self.told.retain(|told| self.gates.values().any(|gate| gate.id == told.gate));
        let fire = |told: Told| {
            let at_return = told.trap.paired.is_some();
            let hook = Hook::Object { watch: watch_of(&told)?, function: told.function, at_return };
            let mut trap = Trap { time_ns: monotonic_ns(), pid, tid, held: true, ..told.trap };
            self.namer.name(&mut trap);
            Some(Firing { assignment: as_breakpoint(hook, &trap), trap })
        };
        own.into_iter().filter_map(fire).collect()
    }

    /// How many calls of the watch's maker the kernel has seen, and how many objects they have made.
    pub fn totals(&self, watch: WatchId) -> (u64, u64) {
        let open = self.gates.iter().filter(|((_, its), _)| *its == watch).map(|(_, gate)| gate.totals());
        open.chain(self.totals.get(&watch).copied()).fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1))
    }

    /// How often each watch's uprobes have fired since the last call, once for each process.
    pub fn take_traps(&mut self) -> Vec<(WatchId, u64)> {
        let open = self.gates.iter().map(|(&(_, watch), gate)| (watch, gate.take_traps()));
        open.chain(self.closed_traps.drain(..)).collect()
    }

    /// The gaps since the last call.
    pub fn take_remarks(&mut self) -> Vec<Remark> {
        self.remarks.extend(self.gates.iter().filter_map(|(&(_, watch), gate)| losses(watch, gate)));
        std::mem::take(&mut self.remarks)
    }
}

fn losses(watch: WatchId, gate: &Gate) -> Option<Remark> {
    let cause =
        format!("Some calls that make or free objects were not followed, as {MAX_CALLS} were in progress");
    (gate.take_lost() > 0).then(|| Remark::gap(Some(watch), GapKind::Call, cause))
}

/// To the rest of the engine, a uprobe is a breakpoint like any other.
fn as_breakpoint(hook: Hook, trap: &Trap) -> Assignment {
    let slot = AddrRange { addr: trap.registers.unwrap_or_default().pc_addr(), len: 1 };
    let (access, modes, response) = (Access::Execute, Modes::USER, Response::Hold);
    let breakpoint = Breakpoint {
        slot,
        access,
        modes,
        response,
        is_kretprobe: false,
        capture: slot,
        filter: None,
        value: None,
        loads: Vec::new(),
    };
    Assignment { breakpoint: breakpoint.into(), purposes: [Purpose::Hook(hook)].into() }
}
