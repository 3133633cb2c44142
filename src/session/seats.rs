//! Works out the traps that each thread or CPU needs, and has them armed.

use super::engine::Engine;
use super::space::{Binding, BindingId, Placement, Space, SpaceId};
use crate::arch;
use crate::arm::{Occupant, Seat};
use crate::model::{Access, Error, Event, Method, Modes, Result, Slot, TrapId};
use crate::plan::{self, Filter, MAX_CAPTURED_LOADS, Need, Planned, Response, Trap, runs_in_kernel};
use crate::target::procfs::{self, Mapping};
use crate::target::thread;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// With more threads than this, each call's variable is watched only in its own thread.
pub const MAX_SHARING_THREADS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    /// The address tells a late hit on an object that the pointer has since left.
    Watch {
        binding: BindingId,
        watch: u32,
        addr: u64,
    },
    Pointer(BindingId),
    Entry {
        watch: u32,
        site: usize,
    },
    Resolver(u32),
    ResolverReturn(u32),
    Loader,
    /// The kernel is about to free a module.
    ModuleUnload,
}

pub struct SeatState {
    pub space: SpaceId,
    pub occupant: Occupant,
    /// It waits for the C library to set its thread pointer.
    pub awaits_thread_pointer: bool,
}

#[derive(Clone)]
pub struct Armed {
    pub trap: Rc<Trap>,
    pub purposes: Rc<[Purpose]>,
}

/// Every trap that is armed or may still have a hit on its way. Threads share equal traps.
#[derive(Default)]
pub struct Traps {
    by_id: FxHashMap<TrapId, Armed>,
    by_content: FxHashMap<(SpaceId, Trap, Vec<Purpose>), TrapId>,
    /// Those found unused at the last collection; their hits have been drained since.
    unused: Vec<TrapId>,
    made: u32,
}

impl Traps {
    pub fn get(&self, id: TrapId) -> Option<Armed> {
        self.by_id.get(&id).cloned()
    }

    pub fn cover(&self, bytes: Slot) -> bool {
        self.by_id.values().any(|armed| armed.trap.slot.overlaps(bytes))
    }

    pub fn serving(&self, wanted: BindingId) -> impl Iterator<Item = &Rc<Trap>> {
        let serves =
            move |purpose: &Purpose| matches!(purpose, Purpose::Watch { binding, .. } if *binding == wanted);
        self.by_id.values().filter(move |armed| armed.purposes.iter().any(serves)).map(|armed| &armed.trap)
    }

    fn intern(&mut self, space: SpaceId, trap: Trap, purposes: Vec<Purpose>) -> Rc<Trap> {
        let id = *self.by_content.entry((space, trap.clone(), purposes.clone())).or_insert_with(|| {
            self.made += 1;
            let id = TrapId(self.made);
            self.by_id.insert(id, Armed { trap: Trap { id, ..trap }.into(), purposes: purposes.into() });
            id
        });
        self.by_id[&id].trap.clone()
    }

    pub fn collect_unused(&mut self) {
        let is_unused = |armed: &Armed| Rc::strong_count(&armed.trap) == 1;
        self.unused.sort_unstable();
        self.by_id.retain(|id, armed| !is_unused(armed) || self.unused.binary_search(id).is_err());
        self.unused =
            self.by_id.values().filter(|armed| is_unused(armed)).map(|armed| armed.trap.id).collect();
        self.by_content.retain(|_, id| self.by_id.get(id).is_some_and(|armed| !is_unused(armed)));
    }
}

fn hook(purpose: Purpose, addr: u64) -> Need<Purpose> {
    Need {
        purpose,
        bytes: Slot { addr, len: 1 },
        access: Access::Execute,
        modes: Modes::USER,
        holds: true,
        shareable: true,
    }
}

impl Engine {
    /// Takes in a held thread. `regions` are its process's mappings, unless the thread is brand new.
    pub fn seat_thread(&mut self, pid: i32, tid: i32, id: SpaceId, regions: &[Mapping]) {
        let sp = thread::registers(tid).map_or(0, |registers| arch::stack_pointer(&registers));
        let region = regions.get(regions.partition_point(|region| region.range.end() <= sp));
        let stack_top = match region {
            // The environment above the first frame can be large, and is of no use.
            Some(region) if region.path.as_os_str() == "[stack]" => {
                procfs::Stat::read(tid).map_or(0, |stat| stat.stack_start) + 64
            }
            Some(region) => region.range.end(),
            None => sp + 64,
        };
        let seat = Seat::Thread(tid);
        self.seats.insert(
            seat,
            SeatState { space: id, occupant: Occupant { pid, stack_top }, awaits_thread_pointer: false },
        );
        self.seats_covered += 1;
        self.space_mut(id).seats.push(seat);
        self.bind_all_own(id, seat);
    }

    pub fn bind_all_own(&mut self, id: SpaceId, seat: Seat) {
        let numbers: Vec<u32> = self.spaces[&id].placements.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.bind_own(id, seat, number));
    }

    /// A thread's thread pointer, or a CPU's offset. A thread without one is followed through its
    /// system calls, one of which sets it or comes right after.
    pub fn seat_base(&mut self, seat: Seat) -> Option<u64> {
        let tid = match seat {
            Seat::Cpu(cpu) => return self.kernel.get()?.as_ref()?.cpu_offset(cpu),
            Seat::Thread(tid) => tid,
        };
        self.tracer.halt(tid);
        let pointer = thread::thread_pointer(tid);
        self.tracer.trace_syscalls(tid, pointer.is_none());
        self.seats.get_mut(&seat)?.awaits_thread_pointer = pointer.is_none();
        pointer
    }

    /// Takes all traps from a seat whose thread may still be running.
    pub fn unseat(&mut self, seat: Seat) {
        let Some(state) = self.seats.remove(&seat) else { return };
        let _ = self.arming.program(seat, state.occupant, &[], &Default::default(), &mut self.tracer);
        self.arming.vacate(seat);
        if let Seat::Thread(tid) = seat {
            self.tracer.trace_syscalls(tid, false);
        }
        self.space_mut(state.space).seats.retain(|&other| other != seat);
    }

    /// Forgets a thread that has ended or called exec.
    pub fn vacate(&mut self, tid: i32) {
        let seat = Seat::Thread(tid);
        self.flush_unfinished(|draft| draft.raw.tid == tid);
        self.arming.vacate(seat);
        if let Some(state) = self.seats.remove(&seat) {
            self.space_mut(state.space).remove_seat(seat);
        }
    }

    pub fn reseat(&mut self, id: SpaceId) -> Result<()> {
        let seats = self.spaces[&id].seats.clone();
        seats.into_iter().try_for_each(|seat| self.program_seat(seat))
    }

    /// Under `sample`, a thread that tripline has not seated may or may not have inherited the traps.
    /// Only arming every thread afresh, until no new one turns up, covers each exactly once.
    pub fn seat_newcomers(&mut self, pid: i32, id: SpaceId) -> Result<()> {
        const ATTEMPTS: usize = 200;
        let living = || procfs::threads(pid).into_iter().filter(|&tid| !procfs::is_dead(tid));
        let has_run = self.reported > 0 || self.watches.iter().any(|watch| watch.ever_armed);
        if self.space_of.len() > 1 {
            self.blind_spot(
                "--method sample does not give a watch to child processes that were there before it.".into(),
            );
        }
        for _ in 0..ATTEMPTS {
            if living().all(|tid| self.seats.contains_key(&Seat::Thread(tid))) {
                return Ok(());
            }
            if has_run {
                self.blind_spot(
                    "--method sample armed its watches again, and for that moment saw nothing.".into(),
                );
            }
            self.spaces[&id].seats.clone().into_iter().for_each(|seat| self.unseat(seat));
            self.seats_covered = 0;
            living().for_each(|tid| self.seat_thread(pid, tid, id, &[]));
            self.reseat(id)?;
        }
        self.blind_spot(
            "Threads kept starting while the watches were armed, and some may have been missed.".into(),
        );
        Ok(())
    }

    pub fn reseat_or_warn(&mut self, id: SpaceId) {
        self.spaces[&id].seats.clone().into_iter().for_each(|seat| self.program_or_warn(seat));
    }

    pub fn program_or_warn(&mut self, seat: Seat) {
        if let Err(error) = self.program_seat(seat) {
            self.warn_unseated(error);
        }
    }

    pub fn warn_unseated(&mut self, error: Error) {
        const SENTENCE: &str = "Some threads could not be armed, so their accesses were not seen.";
        if !self.blind_spots.iter().any(|known| known == SENTENCE) {
            self.out.event(Event::Warning(error));
            self.blind_spot(SENTENCE.into());
        }
    }

    fn program_seat(&mut self, seat: Seat) -> Result<()> {
        let Some(&SeatState { space: id, occupant, .. }) = self.seats.get(&seat) else { return Ok(()) };
        let (planned, left_out) = self.plan_seat(&self.spaces[&id], seat);
        left_out.into_iter().for_each(|sentence| self.blind_spot(sentence));
        let traps: Vec<_> = planned
            .into_iter()
            .map(|planned| {
                let trap = self.trap_for(&self.spaces[&id], &planned);
                self.traps.intern(id, trap, planned.purposes)
            })
            .collect();
        self.arming.program(seat, occupant, &traps, &self.spaces[&id].memory, &mut self.tracer)
    }

    /// Whether a binding's hits can only be judged, or acted on, with the thread held.
    fn must_hold(&self, binding: &Binding) -> bool {
        let can_hold = !self.is_kernel() && self.method != Method::Sample;
        let reads_live = binding.condition.as_ref().is_some_and(|condition| {
            let loads = condition.loads();
            let capturable = |(addr, field): &(&crate::model::Term, crate::model::Field)| {
                field.len <= 8 && runs_in_kernel(addr, binding.shown.len.min(8))
            };
            loads.len() > MAX_CAPTURED_LOADS
                || !loads.iter().all(capturable)
                || condition.uses(|input| !runs_in_kernel(&crate::model::Term::Input(input), 0))
        });
        can_hold
            && (!self.arming.streams()
                || binding.frame.is_some()
                || reads_live
                || self.watch(binding.watch).stops && !self.stops_in_kernel(binding))
    }

    /// Whether the kernel can filter, and stop the thread only for what passes.
    fn stops_in_kernel(&self, binding: &Binding) -> bool {
        let is_one_slot = binding.bytes.is_some_and(|bytes| self.abilities.rules.count(bytes) == 1);
        self.method == Method::Bpf
            && !arch::TRAPS_BEFORE_ACCESS
            && is_one_slot
            && self.filter_for(binding).is_some()
    }

    fn filter_for(&self, binding: &Binding) -> Option<Filter> {
        let (len, options) = (binding.shown.len, &self.options);
        let condition = binding
            .condition
            .clone()
            .filter(|term| runs_in_kernel(term, len) && term.loads().len() <= MAX_CAPTURED_LOADS);
        let changed_only = options.changed_only && binding.shown.access != Access::Execute;
        let own_bits = binding.shown.layout.bits.map(|bits| (u64::MAX >> (64 - bits.width)) << bits.shift);
        (condition.is_some() || changed_only || !options.allow.is_empty()).then_some(Filter {
            condition,
            changed_only,
            own_bits,
        })
    }

    fn needs_of(&self, id: BindingId, binding: &Binding) -> Vec<Need<Purpose>> {
        let (watch, shareable, access) = (binding.watch, !self.options.count_only, binding.shown.access);
        let modes =
            if access == Access::Execute && !self.is_kernel() { Modes::USER } else { self.modes(watch) };
        let holds = self.must_hold(binding);
        let data = binding.bytes.map(|bytes| Need {
            purpose: Purpose::Watch { binding: id, watch, addr: bytes.addr },
            bytes,
            access,
            modes,
            holds,
            shareable,
        });
        let modes = Modes { user: true, kernel: self.sees_system_calls() };
        let pointer = |&bytes| Need {
            purpose: Purpose::Pointer(id),
            bytes,
            access: Access::Write,
            modes,
            holds: true,
            shareable,
        };
        binding.pointers.iter().map(pointer).chain(data).collect()
    }

    /// The seat's plan, and a sentence for each thing that had to be left out of it.
    pub fn plan_seat(&self, space: &Space, seat: Seat) -> (Vec<Planned<Purpose>>, Vec<String>) {
        let mut needs = Vec::new();
        for (&watch, placement) in &space.placements {
            match placement {
                Placement::Waiting if !needs.iter().any(|need: &Need<_>| need.purpose == Purpose::Loader) => {
                    needs.extend(space.loader.hook.map(|addr| hook(Purpose::Loader, addr)));
                }
                Placement::Waiting => {}
                Placement::Resolving { returns_to: Some(addr), .. } => {
                    needs.push(hook(Purpose::ResolverReturn(watch), *addr))
                }
                Placement::Resolving { resolver, .. } => {
                    needs.push(hook(Purpose::Resolver(watch), *resolver))
                }
                Placement::Placed { place, .. } => {
                    let calls = place.sites.iter().enumerate().filter(|_| self.watch(watch).scoped.is_none());
                    needs.extend(calls.filter_map(|(site, each)| {
                        Some(hook(Purpose::Entry { watch, site }, each.call.as_ref()?.hook))
                    }));
                }
            }
        }
        let (rules, mut left_out) = (self.abilities.rules, Vec::new());
        let mut add = |more: Vec<Need<Purpose>>| {
            let before = needs.len();
            needs.extend(more);
            let fits = plan::fits(rules, &plan::plan(rules, &needs));
            needs.truncate(if fits { needs.len() } else { before });
            fits
        };
        // Fixed places first, then those that move, then the calls from the outermost in.
        let mut bindings: Vec<_> = space
            .ids(None)
            .iter()
            .chain(space.ids(Some(seat)))
            .map(|id| (*id, &space.bindings[id]))
            .collect();
        bindings.sort_by_key(|(_, binding)| (binding.frame.is_some(), !binding.pointers.is_empty()));
        for (id, binding) in bindings {
            let all = self.needs_of(id, binding);
            if !add(all.clone()) {
                add(all.into_iter().filter(|need| matches!(need.purpose, Purpose::Pointer(_))).collect());
                left_out.push(format!(
                    "`{}` at times needed more slots than were free, and was not watched then.",
                    binding.shown.label
                ));
            }
        }
        let unloadable = space
            .placements
            .values()
            .any(|placement| matches!(placement, Placement::Placed { unloadable: true, .. }));
        if let Some(addr) = self.module_unload_hook() {
            let modes = Modes { user: false, kernel: true };
            if !add(vec![Need { holds: false, modes, shareable: false, ..hook(Purpose::ModuleUnload, addr) }])
            {
                left_out
                    .push("With no slot to spare, a module's unloading is noticed up to 50 ms late.".into());
            }
        }
        if let Some(addr) = space.loader.hook.filter(|_| unloadable)
            && (self.method == Method::Sample || !add(vec![hook(Purpose::Loader, addr)]))
        {
            left_out.push("If a watched library is unloaded, tripline does not notice, and its watch stays at that address.".into());
        }
        let others =
            space.seats.iter().filter(|&&other| other != seat && space.seats.len() <= MAX_SHARING_THREADS);
        for (id, binding) in
            others.flat_map(|&other| space.ids(Some(other))).map(|id| (*id, &space.bindings[id]))
        {
            if binding.frame.is_some() && !add(self.needs_of(id, binding)) {
                left_out.push(Self::unshared_sentence(&binding.shown.label));
            }
        }
        needs.dedup_by_key(|need| (need.purpose, need.bytes));
        (plan::plan(rules, &needs), left_out)
    }

    pub fn unshared_sentence(label: &str) -> String {
        format!("There were too few slots to watch every call's `{label}` for accesses by other threads.")
    }

    fn trap_for(&self, space: &Space, planned: &Planned<Purpose>) -> Trap {
        let binding = |purpose: &Purpose| match purpose {
            Purpose::Watch { binding, .. } => space.bindings.get(binding),
            _ => None,
        };
        let bindings: Vec<&Binding> = planned.purposes.iter().filter_map(binding).collect();
        let is_whole = planned.purposes.len() == 1 && planned.capture == planned.slot;
        let stops = bindings.iter().any(|binding| self.watch(binding.watch).stops);
        let response = match () {
            () if planned.holds => Response::Hold,
            () if self.options.count_only => Response::Count,
            () if stops => Response::RecordAndHold,
            () => Response::Record,
        };
        let in_bpf = self.method == Method::Bpf && !planned.holds;
        let watched = if planned.purposes.len() == 1 { planned.capture.len.min(8) } else { 0 };
        let mut loads: Vec<_> = bindings
            .iter()
            .filter_map(|binding| binding.condition.as_ref())
            .flat_map(|term| term.loads())
            .collect();
        loads.retain(|(addr, field)| in_bpf && field.len <= 8 && runs_in_kernel(addr, watched));
        Trap {
            id: TrapId::default(),
            slot: planned.slot,
            access: planned.access,
            modes: planned.modes,
            response,
            capture: planned.capture,
            filter: bindings
                .first()
                .filter(|_| in_bpf && is_whole)
                .and_then(|binding| self.filter_for(binding)),
            loads: loads
                .into_iter()
                .take(MAX_CAPTURED_LOADS)
                .map(|(addr, field)| (addr.clone(), field))
                .collect(),
        }
    }
}
