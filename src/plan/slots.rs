//! Covers exactly the needed bytes with slots, and shares slots when there are too few.
//!
//! Each need first gets slots of its own, since a trap then tells which place was touched. If that does not fit,
//! neighbouring write watches are covered as one run. The purpose `P` is opaque here. The caller checks with
//! [`fits`] whether the result can be armed.

use crate::arch::SlotRules;
use crate::model::{Access, Addr, AddrRange, Modes};

/// At most this many slots are planned for one place. A place with more could never be armed.
const MAX_PLANNED_SLOTS: u64 = 64;

/// A range of bytes that must trap.
#[derive(Clone, Debug)]
pub struct Need<P> {
    pub purpose: P,
    pub bytes: AddrRange,
    pub access: Access,
    pub modes: Modes,
    /// The thread must be held at each hit.
    pub holds: bool,
    /// The need may share a slot, because its hits can be told from a neighbour's afterwards.
    pub shareable: bool,
}

/// One slot, with the purposes of all the needs that it serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Planned<P> {
    pub slot: AddrRange,
    /// What the hardware is asked for, which may be more than is reported.
    pub access: Access,
    pub modes: Modes,
    pub holds: bool,
    /// All the bytes of every place that this slot serves.
    pub capture: AddrRange,
    pub purposes: Vec<P>,
}

impl<P> Need<P> {
    /// An execute breakpoint at `addr` in user code, which records and may be shared.
    pub fn hook(purpose: P, addr: Addr) -> Self {
        let bytes = AddrRange { addr, len: 1 };
        Self { purpose, bytes, access: Access::Execute, modes: Modes::USER, holds: false, shareable: true }
    }

    /// The access to ask the hardware for. x86 cannot trap on reads alone.
    fn hardware_access(&self, rules: SlotRules) -> Access {
        if self.access == Access::Read && !rules.read_only { Access::ReadWrite } else { self.access }
    }

    fn slots(&self, rules: SlotRules) -> Vec<AddrRange> {
        match self.access {
            Access::Execute => vec![self.bytes],
            _ => rules.cover(self.bytes).take(MAX_PLANNED_SLOTS as usize).collect(),
        }
    }
}

/// The data slots and the execute slots that a plan takes.
pub fn demand<P>(planned: &[Planned<P>]) -> (u64, u64) {
    let execute = planned.iter().filter(|breakpoint| breakpoint.access == Access::Execute).count() as u64;
    (planned.len() as u64 - execute, execute)
}

/// Whether the processor has enough slots for a plan.
pub fn fits<P>(rules: SlotRules, planned: &[Planned<P>]) -> bool {
    let (data, execute) = demand(planned);
    match rules.execute_slots {
        Some(available) => data <= rules.data_slots && execute <= available,
        None => data + execute <= rules.data_slots,
    }
}

/// The plan that shares least among those that fit; if none does, the smallest.
pub fn plan<P: Clone + PartialEq>(rules: SlotRules, needs: &[Need<P>]) -> Vec<Planned<P>> {
    let apart = assign(rules, needs, false, |need| need.slots(rules));
    if fits(rules, &apart) {
        return apart;
    }
    let packed = assign(rules, needs, true, |need| {
        if !need.shareable || need.access != Access::Write {
            return need.slots(rules);
        }
        let run = run_around(need, needs);
        let is_needed = |slot: &AddrRange| slot.overlaps(need.bytes) || run.len > 8 * MAX_PLANNED_SLOTS;
        rules.cover(run).take(MAX_PLANNED_SLOTS as usize).filter(is_needed).collect()
    });
    if packed.len() < apart.len() { packed } else { apart }
}

/// The unbroken run of adjoining, shareable needs of the same kind that `need` is part of.
fn run_around<P>(need: &Need<P>, needs: &[Need<P>]) -> AddrRange {
    let kind = (need.access, need.modes);
    let alike = needs.iter().filter(|other| other.shareable && (other.access, other.modes) == kind);
    let mut run = need.bytes;
    loop {
        let adjoining =
            alike.clone().filter(|other| other.bytes.addr <= run.end() && run.addr <= other.bytes.end());
        let grown = adjoining.fold(run, |grown, other| grown.hull(other.bytes));
        if grown == run {
            return run;
        }
        run = grown;
    }
}

/// Gives each need the slots that `slots_of` names. Equal slots are merged for execute breakpoints, and with
/// `share` for all.
fn assign<P: Clone + PartialEq>(
    rules: SlotRules,
    needs: &[Need<P>],
    share: bool,
    slots_of: impl Fn(&Need<P>) -> Vec<AddrRange>,
) -> Vec<Planned<P>> {
    let mut planned: Vec<(Planned<P>, bool)> = Vec::new();
    for need in needs {
        let access = need.hardware_access(rules);
        let open = need.shareable && (share || access == Access::Execute);
        for slot in slots_of(need) {
            let same = |(breakpoint, its_open): &&mut (Planned<P>, bool)| {
                open && *its_open
                    && (breakpoint.slot, breakpoint.access, breakpoint.modes) == (slot, access, need.modes)
            };
            match planned.iter_mut().find(same) {
                Some((breakpoint, _)) => {
                    breakpoint.holds |= need.holds;
                    breakpoint.capture = breakpoint.capture.hull(need.bytes);
                    breakpoint.purposes.push(need.purpose.clone());
                }
                None => {
                    let (modes, holds, purposes) = (need.modes, need.holds, vec![need.purpose.clone()]);
                    planned
                        .push((Planned { slot, access, modes, holds, capture: need.bytes, purposes }, open));
                }
            }
        }
    }
    let mut planned: Vec<_> = planned.into_iter().map(|(breakpoint, _)| breakpoint).collect();
    // The slots of one place must all report the same way, or one access would arrive twice.
    let must_follow = |own: &Planned<P>, other: &Planned<P>| {
        let shares_purpose = || other.purposes.iter().any(|purpose| own.purposes.contains(purpose));
        !own.holds && other.holds && other.modes == own.modes && shares_purpose()
    };
    while let Some(index) = planned.iter().position(|own| planned.iter().any(|other| must_follow(own, other)))
    {
        planned[index].holds = true;
    }
    planned
}

#[cfg(test)]
mod tests;
