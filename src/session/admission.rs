//! Whether a watch can be had with this method and these slots, and what it will not see.

use super::engine::Engine;
use super::space::SpaceId;
use super::watches::Watch;
use crate::arch;
use crate::model::{Access, AddrRange, Error, Input, Method, Modes, Result, plural};
use crate::plan::{self, Role};
use crate::sizer::Place;
use std::collections::BTreeSet;

const WHY_NO_SYSTEM_CALLS: &str = if arch::SEES_KERNEL_ACCESS {
    "seeing them takes root, CAP_PERFMON or perf_event_paranoid at most 1"
} else {
    "the kernel does not report them on this processor"
};

impl Engine {
    pub fn check_request(&self, number: u32) -> Result<()> {
        let Watch { spec, stops, .. } = self.watch(number);
        let refusal = match spec.modes {
            _ if *stops && self.is_kernel() => Error::new("the kernel cannot be stopped at a hit")
                .with_hint("use `trace`, or leave --on-hit out"),
            _ if *stops && self.method == Method::Sample => {
                Error::new("--method sample cannot hold a thread at a hit")
                    .with_hint("use --method bpf or ptrace, or `trace`")
            }
            Some(Modes { kernel: false, .. }) if self.is_kernel() => {
                Error::new("user code never touches kernel memory, so `:u` would see nothing")
                    .with_hint("leave it out")
            }
            Some(Modes { kernel: true, .. }) if !self.is_kernel() && !self.sees_system_calls() => {
                Error::new(format!("`:k` asks for the kernel's accesses, but {WHY_NO_SYSTEM_CALLS}"))
                    .with_hint("leave it out; an unseen write then shows as a change")
            }
            _ => return Ok(()),
        };
        Err(spec.blame(refusal))
    }

    pub fn check_method(&self, number: u32, place: &Place) -> Result<()> {
        if self.is_kernel() {
            return self.check_kernel_place(place);
        }
        let what = match place {
            _ if place.fixed_addr().is_some_and(arch::is_kernel_address) => {
                return Err(Error::new("this is a kernel address").with_hint("watch the kernel with -k"));
            }
            _ if self.method != Method::Sample => return Ok(()),
            _ if place.is_in_frames() => "a function's variable",
            _ if place.uses(Input::ThreadPointer) => "a thread-local variable",
            _ if place.resolver.is_some() && self.spaces.values().all(|space| space.loader.ready) => {
                "an IFUNC that is not bound yet"
            }
            _ if place.pointer_count() > 0 && !self.watch(number).pin => {
                "a pointer that may move (--pin keeps its present target)"
            }
            _ => return Ok(()),
        };
        Err(Error::new(format!("--method sample never holds a thread, so it cannot follow {what}"))
            .with_hint("use --method bpf or ptrace"))
    }

    pub fn state_blind_spots(&mut self, number: u32, place: &Place) {
        let (label, is_data) = (self.watch(number).spec.label().to_owned(), place.access != Access::Execute);
        let unseen_calls =
            is_data && self.watch(number).spec.modes.is_none() && self.modes(number) == Modes::USER;
        let overcounts =
            place.layout.bits.is_some() || place.access == Access::Read && !self.abilities.rules.read_only;
        let sentences = [
            (self.options.count_only && overcounts).then(|| {
                format!("The count for `{label}` is of all traps on its bytes; --summary sorts them out.")
            }),
            unseen_calls.then(|| {
                format!("Accesses by the kernel, as in read(2), are not seen: {WHY_NO_SYSTEM_CALLS}.")
            }),
            place
                .uses(Input::ThreadPointer)
                .then(|| format!("Each copy of `{label}` is watched only for its own thread's accesses.")),
            place
                .uses(Input::CpuOffset)
                .then(|| format!("Each copy of `{label}` is watched only on its own CPU.")),
            (self.is_kernel() && is_data && !self.kernel_values_readable()).then(|| {
                "Kernel memory cannot be read here, as under lockdown, so values are unknown.".into()
            }),
        ];
        for sentence in sentences.into_iter().flatten().chain(place.blind_spots.clone()) {
            self.blind_spot(sentence);
        }
    }

    fn reservations(&self, id: SpaceId) -> Vec<plan::Need<(u32, Role)>> {
        let space = &self.spaces[&id];
        let placed = space.placements.keys().filter_map(|&number| Some((number, space.place(number)?)));
        let needs = placed.flat_map(|(number, place)| {
            plan::reservation(place, number, self.modes(number), self.is_pinned(number))
        });
        needs.map(|need| plan::Need { shareable: !self.options.count_only, ..need }).collect()
    }

    /// Refuses watches that cannot all be armed at once.
    pub fn check_room(&self, id: SpaceId) -> Result<()> {
        let (space, rules, mut needs) = (&self.spaces[&id], self.abilities.rules, self.reservations(id));
        let waits =
            space.awaits_libraries || space.placements.keys().any(|&number| space.place(number).is_none());
        let hook = plan::Need {
            purpose: (0, Role::Hook),
            bytes: AddrRange { addr: 0, len: 1 },
            access: Access::Execute,
            modes: Modes::USER,
            holds: false,
            shareable: false,
        };
        needs.extend(waits.then_some(hook));
        let planned = plan::plan(rules, &needs);
        if plan::fits(rules, &planned) {
            return Ok(());
        }
        let share = |number: &u32| {
            let count = planned
                .iter()
                .filter(|breakpoint| breakpoint.purposes.iter().any(|purpose| purpose.0 == *number))
                .count();
            let len = space
                .place(*number)
                .filter(|place| place.access != Access::Execute)
                .map(|place| format!(" ({})", plural(place.len, "byte")));
            (count > 0).then(|| {
                format!("{}{} takes {count}", self.watch(*number).spec.label(), len.unwrap_or_default())
            })
        };
        let mut shares: Vec<String> = space.placements.keys().filter_map(share).collect();
        shares.extend(waits.then(|| "waiting for a library takes 1".into()));
        let message = format!(
            "the watches need {} slots, but there are {}: {}",
            planned.len(),
            rules.data_slots,
            shares.join(", ")
        );
        let hint = "watch fewer places, or smaller parts of them; --pin frees the slots that pointers take";
        Err(Error::new(message).with_hint(hint))
    }

    fn check_kernel_place(&self, place: &Place) -> Result<()> {
        if place.is_in_frames() {
            return Err(Error::new(
                "a kernel function's variables cannot be watched: that needs a stop in each call",
            )
            .with_hint("watch the function's execution with a condition on them"));
        }
        if place.uses(Input::CpuOffset)
            && self.kernel.get().and_then(|kernel| kernel.as_ref()?.cpu_offset(0)).is_none()
        {
            let hint = "lockdown forbids reading kernel memory; \
                        without it, give --vmlinux if kallsyms lists no variables";
            return Err(Error::new(
                "each CPU's copy is found through `__per_cpu_offset`, which cannot be read here",
            )
            .with_hint(hint));
        }
        match place.fixed_addr() {
            Some(addr) if !arch::is_kernel_address(addr) => {
                Err(Error::new(format!("{addr:#x} is not a kernel address"))
                    .with_hint("for a process's memory, use -p PID or -- COMMAND"))
            }
            _ => Ok(()),
        }
    }

    /// Cuts an estimated size that would crowd the other watches out, and says so.
    pub fn fit_estimate(&mut self, id: SpaceId, number: u32, place: &mut Place) {
        let rules = self.abilities.rules;
        let mut others: BTreeSet<u32> =
            self.spaces[&id].placements.keys().copied().chain(self.enabled_watches()).collect();
        others.remove(&number);
        let (reserved, _) = plan::demand(&plan::plan(rules, &self.reservations(id)));
        let free = rules.data_slots.saturating_sub(reserved.max(others.len() as u64));
        let label = self.watch(number).spec.label();
        if let Some(sentence) = plan::shrink_estimate(place, label, rules, free.max(1)) {
            self.warn(
                Error::new(&sentence).with_hint(format!("if you know its size, give it: `{label}/LEN`")),
            );
            self.blind_spot(sentence);
        }
    }
}
