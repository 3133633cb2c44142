//! Works out the traps that one thread or CPU needs, and what must go without when slots are short.

use super::engine::Engine;
use super::space::{Binding, BindingId, Placement, Space};
use super::traps::{Purpose, Watched};
use crate::arch;
use crate::arch::SlotRules;
use crate::arming::Context;
use crate::model::{Access, AddrRange, BreakpointId, Field, Method, Modes, Term};
use crate::plan::{self, Breakpoint, Filter, MAX_CAPTURED_LOADS, Need, Planned, Response, runs_in_kernel};

/// With more threads than this, each call's variable is watched only in its own thread.
pub const MAX_SHARING_THREADS: usize = 16;

fn hook(purpose: Purpose, addr: u64) -> Need<Purpose> {
    Need {
        purpose,
        bytes: AddrRange { addr, len: 1 },
        access: Access::Execute,
        modes: Modes::USER,
        holds: true,
        shareable: true,
    }
}

pub fn unshared_sentence(label: &str) -> String {
    format!("There were too few slots to watch every call's `{label}` for accesses by other threads.")
}

/// The needs of a seat so far, which never grow past its slots.
struct Budget {
    rules: SlotRules,
    needs: Vec<Need<Purpose>>,
    /// A sentence for each thing that did not fit.
    left_out: Vec<String>,
}

impl Budget {
    /// Adds all of `more` or none, and tells which.
    fn add(&mut self, more: impl IntoIterator<Item = Need<Purpose>>) -> bool {
        let before = self.needs.len();
        self.needs.extend(more);
        let fits = plan::fits(self.rules, &plan::plan(self.rules, &self.needs));
        if !fits {
            self.needs.truncate(before);
        }
        fits
    }
}

impl Engine {
    /// The seat's plan, and a sentence for each thing that had to be left out of it.
    pub fn plan_seat(&self, space: &Space, context: Context) -> (Vec<Planned<Purpose>>, Vec<String>) {
        let mut budget =
            Budget { rules: self.abilities.rules, needs: self.hooks(space), left_out: Vec::new() };
        self.add_own_places(&mut budget, space, context);
        self.add_unload_hooks(&mut budget, space);
        if space.seats.len() <= MAX_SHARING_THREADS {
            self.add_others_calls(&mut budget, space, context);
        }
        budget.needs.dedup_by_key(|need| (need.purpose, need.bytes));
        (plan::plan(budget.rules, &budget.needs), budget.left_out)
    }

    /// The breakpoints that tell when a place comes to be.
    fn hooks(&self, space: &Space) -> Vec<Need<Purpose>> {
        let loader = space.loader.hook.filter(|_| space.needs_loader());
        let mut hooks = Vec::from_iter(loader.map(|addr| hook(Purpose::Loader, addr)));
        for (&watch, placement) in &space.placements {
            match placement {
                Placement::Resolving { returns_to: Some(addr), .. } => {
                    hooks.push(hook(Purpose::ResolverReturn(watch), *addr))
                }
                Placement::Resolving { resolver, .. } => {
                    hooks.push(hook(Purpose::Resolver(watch), *resolver))
                }
                Placement::Placed { place, .. } if self.watch(watch).scoped.is_none() => {
                    for (site, each) in place.sites.iter().enumerate() {
                        hooks.extend(
                            each.call.as_ref().map(|call| hook(Purpose::Entry { watch, site }, call.hook)),
                        );
                    }
                }
                Placement::Placed { .. } | Placement::Waiting => {}
            }
        }
        hooks
    }

    /// Fixed places first, then those that move, then the calls from the outermost in.
    fn add_own_places(&self, budget: &mut Budget, space: &Space, context: Context) {
        let mut bindings: Vec<_> = space.owned_by(None).chain(space.owned_by(Some(context))).collect();
        bindings.sort_by_key(|(_, binding)| (binding.frame.is_some(), !binding.pointers.is_empty()));
        for (id, binding) in bindings {
            let all = self.needs_of(id, binding);
            if !budget.add(all.clone()) {
                budget.add(all.into_iter().filter(|need| matches!(need.purpose, Purpose::Pointer(_))));
                let label = &binding.shown.label;
                budget.left_out.push(format!(
                    "`{label}` at times needed more slots than were free, and was not watched then."
                ));
            }
        }
    }

    fn add_unload_hooks(&self, budget: &mut Budget, space: &Space) {
        if let Some(addr) = self.module_unload_hook()
            && !budget.add([Need {
                holds: false,
                modes: Modes::KERNEL,
                shareable: false,
                ..hook(Purpose::ModuleUnload, addr)
            }])
        {
            let sentence = "With no slot to spare, a module's unloading is noticed up to 50 ms late.";
            budget.left_out.push(sentence.into());
        }
        let may_unload =
            |placement: &Placement| matches!(placement, Placement::Placed { unloadable: true, .. });
        if let Some(addr) = space.loader.hook.filter(|_| space.placements.values().any(may_unload))
            && (self.method == Method::Sample || !budget.add([hook(Purpose::Loader, addr)]))
        {
            let sentence = "If a watched library is unloaded, tripline does not notice, \
                            and its watch stays at that address.";
            budget.left_out.push(sentence.into());
        }
    }

    /// Any thread may write a variable in another thread's frame.
    fn add_others_calls(&self, budget: &mut Budget, space: &Space, context: Context) {
        let others = space.seats.iter().filter(|&&other| other != context);
        for (id, binding) in others.flat_map(|&other| space.owned_by(Some(other))) {
            if binding.frame.is_some() && !budget.add(self.needs_of(id, binding)) {
                budget.left_out.push(unshared_sentence(&binding.shown.label));
            }
        }
    }

    /// Whether a binding's hits can only be judged, or acted on, with the thread held.
    fn must_hold(&self, binding: &Binding) -> bool {
        let can_hold = !self.is_kernel() && self.method != Method::Sample;
        let reads_live = binding.condition.as_ref().is_some_and(|condition| {
            let loads = condition.loads();
            let capturable = |(addr, field): &(&Term, Field)| {
                field.len <= 8 && runs_in_kernel(addr, binding.shown.len.min(8))
            };
            loads.len() > MAX_CAPTURED_LOADS
                || !loads.iter().all(capturable)
                || condition.uses(|input| !runs_in_kernel(&Term::Input(input), 0))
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
            purpose: Purpose::Watch(Watched { binding: id, watch, addr: bytes.addr }),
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

    pub fn trap_for(&self, space: &Space, planned: &Planned<Purpose>) -> Breakpoint {
        let binding = |purpose: &Purpose| space.bindings.get(&purpose.watched()?.binding);
        let bindings: Vec<&Binding> = planned.purposes.iter().filter_map(binding).collect();
        let is_whole = planned.purposes.len() == 1 && planned.capture == planned.slot;
        let stops = bindings.iter().any(|binding| self.watch(binding.watch).stops);
        let response = if planned.holds {
            Response::Hold
        } else if self.options.count_only {
            Response::Count
        } else if stops {
            Response::RecordAndHold
        } else {
            Response::Record
        };
        let in_bpf = self.method == Method::Bpf && !planned.holds;
        let watched = if planned.purposes.len() == 1 { planned.capture.len.min(8) } else { 0 };
        let mut loads: Vec<_> = bindings
            .iter()
            .filter_map(|binding| binding.condition.as_ref())
            .flat_map(|term| term.loads())
            .collect();
        loads.retain(|(addr, field)| in_bpf && field.len <= 8 && runs_in_kernel(addr, watched));
        Breakpoint {
            id: BreakpointId::default(),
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
