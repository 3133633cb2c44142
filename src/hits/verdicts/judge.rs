//! Decides whether an access is reported: conditions, `--changed`, `--allow`, `--skip` and `-n`.

use super::touch::{Focus, Touch, Watched, has_changed};
use crate::arch;
use crate::explain::{self, AccessValues, Callers};
use crate::hits::Views;
use crate::hits::ledger::{Ledger, Reason};
use crate::hits::traps::Candidate;
use crate::model::{Access, Addr, Bytes, Environment, Frame, Input, Instance, Moment, Trap};
use crate::plan::{SiteFacts, Verdict};
use crate::target::{Memory, ThreadControl};
use crate::watch::Variables;
use std::ops::RangeInclusive;

/// The filters that hold for every watch.
#[derive(Clone, Debug, Default)]
pub struct Filters {
    pub changed_only: bool,
    pub allow: Vec<glob::Pattern>,
    /// The same for any frame.
    pub allow_callers: Vec<glob::Pattern>,
    pub skip: u64,
    pub max_hits: Option<u64>,
    /// How many frames a stack keeps.
    pub depth: Option<usize>,
}

impl Filters {
    pub fn allows_functions(&self) -> bool {
        !self.allow.is_empty() || !self.allow_callers.is_empty()
    }
}

/// What a condition sees of one access.
struct AtAccess<'a> {
    /// `None` for a change that no trap explains.
    trap: Option<&'a Trap>,
    watched: Watched<'a>,
    /// The access, and the offset in its place of what `old` and `new` stand for.
    seen: Option<(&'a AccessValues, u64)>,
    instance: &'a Instance,
    /// Only if the thread is held; otherwise they have moved on.
    live: Option<(&'a Memory, &'a dyn ThreadControl)>,
    callers: &'a Callers,
    variables: &'a Variables,
    ledger: &'a Ledger,
}

impl Environment for AtAccess<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        match input {
            Input::Tid => Some(self.trap?.tid.0 as u64),
            Input::Pid => Some(self.trap?.pid.0 as u64),
            Input::Cpu => Some(self.trap?.cpu.into()),
            Input::CommWord(half) => Some(self.trap?.comm?.word(half)),
            Input::ThreadPointer => self.live?.1.thread_pointer(self.trap?.tid),
            Input::Register(number) => arch::register_value(number, self.trap?.registers.as_ref()?, || {
                self.live?.1.vectors(self.trap?.tid)
            }),
            Input::Current => self.trap?.current.map(Addr::get),
            Input::FrameAddress => self.instance.frame().map(|frame| frame.address.get()),
            Input::AtHit(register) => Some(self.trap?.registers?.get(register)),
            Input::OfCaller(caller, datum) => self.callers.read(caller, datum),
            Input::CpuOffset
            | Input::LoadBias
            | Input::Passed(_)
            | Input::AtEntry(_)
            | Input::Object
            | Input::Nth => None,
            Input::Variable { index, number } => self.variables.read(index, number),
            Input::Hits(number) => Some(self.ledger.hits_of_number(number)),
        }
    }

    fn load(&self, addr: Addr, len: u8) -> Option<u128> {
        self.trap?.loaded(addr).or_else(|| self.live?.0.number(addr, len))
    }

    fn entry(&self, map: usize, key: u64) -> Option<u64> {
        self.variables.read_entry(map, key)
    }

    fn watched(&self, moment: Moment, offset: u64, len: u8) -> Option<u128> {
        (self.watched)(moment, offset, len)
    }

    fn knows_ranges(&self) -> bool {
        self.seen.is_some()
    }

    fn watched_range(&self, moment: Moment, offset: u64, len: u8) -> Option<RangeInclusive<i64>> {
        let (seen, unit) = self.seen?;
        seen.proof.range(moment, unit.wrapping_add(offset), len)
    }
}

impl AtAccess<'_> {
    /// `None` if something that the condition needs is unknown.
    fn holds(&self) -> Option<bool> {
        self.instance.condition.as_ref().map_or(Some(true), |condition| Some(condition.evaluate(self)? != 0))
    }
}

fn whole_values(old: &Bytes, new: &Bytes) -> impl Fn(Moment, u64, u8) -> Option<u128> {
    move |moment, offset, len| if moment == Moment::Old { old } else { new }.number(offset, len)
}

/// How sure it is that an access counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    Sure,
    Undecided,
}

pub struct Judge {
    filters: Filters,
    skipped: u64,
}

/// The condition, for a change that nobody was seen to make.
fn holds_without_trap(
    watched: Watched,
    instance: &Instance,
    variables: &Variables,
    ledger: &Ledger,
) -> Option<bool> {
    let callers = &Callers::default();
    AtAccess { trap: None, watched, seen: None, instance, live: None, callers, variables, ledger }.holds()
}

impl Judge {
    pub fn new(filters: Filters) -> Self {
        Self { filters, skipped: 0 }
    }

    /// Whether as many hits were reported as the user asked for.
    pub fn has_enough(&self, ledger: &Ledger) -> bool {
        self.filters.max_hits.is_some_and(|most| ledger.reported() >= most)
    }

    pub fn allows_functions(&self) -> bool {
        self.filters.allows_functions()
    }

    pub fn limit_to(&mut self, hits: u64) {
        self.filters.max_hits = Some(hits);
    }

    /// With `touch`, the place is judged by its touched part, which is left in the candidate.
    pub fn judge(
        &mut self,
        candidate: &mut Candidate,
        touch: Option<Touch>,
        ledger: &Ledger,
        views: &mut Views,
    ) -> Result<Certainty, Reason> {
        if self.has_enough(ledger) {
            return Err(Reason::AfterLimit);
        }
        if is_allocators(candidate, views) {
            return Err(Reason::Allocator);
        }
        let (allowed, by_address) = self.is_allowed(candidate, views);
        let Candidate { trap, instance, seen: AccessValues { access, old, new, touched, .. }, .. } =
            &*candidate;
        let layout = &instance.placed.layout;
        let is_other_access = instance.access() == Access::Read && *access == Access::Write;
        let verdict = match (is_other_access, allowed && by_address) {
            (true, _) => Verdict::Ignored,
            (_, true) => Verdict::Allowed,
            _ => Verdict::Judge,
        };
        teach(candidate, verdict, views);
        if is_other_access {
            return Err(Reason::OtherAccess);
        }
        let only_writes = access.writes() && instance.access() != Access::Read;
        let must_change = only_writes && (self.filters.changed_only || layout.bits.is_some());
        let asked = instance.condition.as_ref().zip(trap.user_context().filter(|_| trap.held));
        let callers = &asked.map_or_else(Callers::default, |(condition, registers)| {
            Callers::for_condition(condition, (trap.tid, registers), candidate.space, &mut views.target)
        });
        let (memory, threads) = views.target.memory_and_threads(candidate.space);
        let (live, variables) = (trap.held.then_some((memory, threads)), views.watches.variables());
        let (proof, seen) =
            (&candidate.seen.proof, unit_offset(candidate, touch).map(|unit| (&candidate.seen, unit)));
        let holds = |watched: Watched| {
            AtAccess { trap: Some(trap), watched, seen, instance, live, callers, variables, ledger }.holds()
        };
        let focus = touch
            .map(|it| it.focus(must_change, instance.condition.as_ref().map(|_| &holds as _)))
            .transpose()?;
        let is_decided = match &focus {
            Some(focus) => focus.is_sure,
            None => {
                let changed = match (must_change, proof.changes()) {
                    (false, _) => Some(true),
                    // The instruction may have changed other bits than a bit-field's.
                    (_, Some(changes)) if !changes || layout.bits.is_none() => Some(changes),
                    _ => has_changed(layout, old, new),
                };
                if layout.bits.is_some() && changed == Some(false) {
                    return Err(Reason::Neighbour);
                }
                match (changed, holds(&whole_values(old, new))) {
                    (Some(false), _) | (_, Some(false)) => return Err(Reason::Filtered),
                    (changed, holds) => changed.and(holds).is_some(),
                }
            }
        };
        if allowed {
            return Err(Reason::Filtered);
        }
        // On a hot place there are many of these, and they would bury the first real hit.
        if candidate.is_early && !is_decided {
            return Err(Reason::OutOfScope);
        }
        if self.skipped < self.filters.skip {
            self.skipped += 1;
            return Err(Reason::Filtered);
        }
        let is_ambiguous = candidate.seen.is_mask_in_doubt()
            || touched.is_none() && candidate.breakpoint.reaches_beyond(candidate.range);
        let is_sure = is_decided && !is_ambiguous && !candidate.may_be_late;
        candidate.focus = focus;
        Ok(if is_sure { Certainty::Sure } else { Certainty::Undecided })
    }

    /// Whether a change that no trap explains could have been a hit. With `--allow` nobody can tell.
    pub fn could_be_hit(
        &self,
        instance: &Instance,
        (old, new): (&Bytes, &Bytes),
        ledger: &Ledger,
        variables: &Variables,
    ) -> bool {
        !self.allows_functions()
            && instance.access().writes()
            && has_changed(&instance.placed.layout, old, new) != Some(false)
            && holds_without_trap(&whole_values(old, new), instance, variables, ledger) != Some(false)
    }

    /// What to show of bytes of a wide place that changed with no trap, unless its condition rules them out.
    pub fn focus_change(touch: Touch, ledger: &Ledger, variables: &Variables) -> Result<Focus, Reason> {
        let instance = touch.instance;
        let holds = |watched: Watched| holds_without_trap(watched, instance, variables, ledger);
        touch.focus(true, instance.condition.as_ref().map(|_| &holds as _))
    }

    /// Whether `--allow` names the accessor, and whether that follows from its address alone.
    fn is_allowed(&self, candidate: &mut Candidate, views: &mut Views) -> (bool, bool) {
        if !self.allows_functions() {
            return (false, true);
        }
        let stack = candidate.stack(&mut views.target);
        let (frames, is_innermost) = explain::responsible_frames(&stack, views.can.watches_kernel());
        let is_named = |frame: &Frame, patterns: &[glob::Pattern]| {
            frame.function.as_deref().is_some_and(|name| patterns.iter().any(|pattern| pattern.matches(name)))
        };
        match frames.iter().any(|frame| is_named(frame, &self.filters.allow)) {
            true => (true, is_innermost),
            false => (stack.frames.iter().any(|frame| is_named(frame, &self.filters.allow_callers)), false),
        }
    }
}

/// The offset in the candidate's place of what `old` and `new` stand for, unless it has touched several elements.
fn unit_offset(candidate: &Candidate, touch: Option<Touch>) -> Option<u64> {
    let Some(touch) = touch else { return Some(0) };
    let extent = touch.extent();
    let mut units = extent.units_in(touch.bytes);
    let first = units.next()?;
    units.next().is_none().then(|| first.addr.wrapping_offset_from(candidate.range.addr))
}

/// Whether it is an access to a freed object by the allocator or the pool, whose memory that is.
fn is_allocators(candidate: &mut Candidate, views: &mut Views) -> bool {
    let Instance { space, watch, .. } = *candidate.instance;
    let resolved = views.watches.table().resolved(space, watch).filter(|_| candidate.instance.is_freed());
    resolved.and_then(|resolved| resolved.place.lifecycle.as_ref()).is_some_and(|lifecycle| {
        explain::works_for_allocator(&candidate.stack(&mut views.target), &lifecycle.own_code)
    })
}

/// Tells the kernel's filter how to treat this instruction from now on.
fn teach(Candidate { trap, breakpoint, accessor, .. }: &Candidate, verdict: Verdict, views: &mut Views) {
    let is_consulted =
        (breakpoint.filter.is_some() || breakpoint.access.reads()) && breakpoint.capture.len <= 8;
    if is_consulted
        && !accessor.is_call
        && trap.in_kernel == views.can.watches_kernel()
        && let Some(filter) = views.sources.kernel_filter()
        && let (Some(instruction), Some(registers)) = (&accessor.instruction, trap.registers)
        && let Some(facts) = SiteFacts::of(instruction, breakpoint, verdict)
    {
        filter.learn(trap.breakpoint, breakpoint, registers.pc_addr(), facts);
    }
}
