//! An access that has been observed, on its way to being judged.

use crate::arch;
use crate::explain::{AccessValues, Accessor, TargetView};
use crate::hits::Views;
use crate::hits::verdicts::Focus;
use crate::model::{Access, AddrRange, Instance, Returned, SpaceId, Stack, Trap, ValueId, ValueSource};
use crate::plan::{Breakpoint, Response};
use std::rc::Rc;
use std::sync::Arc;

/// An access that has been observed, and will be a hit unless it is judged not to count.
pub struct Candidate {
    /// Its last trap.
    pub trap: Trap,
    pub breakpoint: Rc<Breakpoint>,
    pub instance: Rc<Instance>,
    pub range: AddrRange,
    /// The space of the thread, whose code made the access.
    pub process: SpaceId,
    /// The space of the place: the same, or the kernel's.
    pub space: SpaceId,
    pub accessor: Accessor,
    pub seen: AccessValues,
    /// The memory that it is an access to, if its values come from a trap.
    pub value: Option<ValueId>,
    /// A later trap of another thread may yet put its values in doubt.
    pub awaits_rivals: bool,
    /// It has only the values that its registers prove.
    pub is_doubted: bool,
    /// It may have come just after the place had moved away.
    pub may_be_late: bool,
    /// It came while other breakpoints on the place were still being set.
    pub is_early: bool,
    /// The trap's registers are those of its instruction, and not of the end of a call that it was part of.
    pub has_own_registers: bool,
    /// What is shown of a place whose hits show parts, once it has been judged.
    pub focus: Option<Focus>,
    pub returned: Option<Box<Returned>>,
    pub(super) stack: Option<Arc<Stack>>,
}

impl Candidate {
    /// For a write of `bytes` on protected pages, whose values are not in a trap; or without them, for a return.
    pub fn without_slot(
        trap: Trap,
        accessor: Accessor,
        instance: Rc<Instance>,
        bytes: Option<AddrRange>,
    ) -> Self {
        let (range, space) = (instance.range.unwrap_or_default(), instance.space);
        let (access, source) =
            bytes.map_or((Access::Execute, ValueSource::None), |_| (Access::Write, ValueSource::Memory));
        let breakpoint = Breakpoint {
            slot: range,
            access,
            modes: instance.modes,
            response: Response::Hold,
            is_kretprobe: false,
            capture: range,
            filter: None,
            value: None,
            loads: Vec::new(),
        };
        let seen = AccessValues::without_values(access, bytes, source);
        Self {
            trap,
            breakpoint: breakpoint.into(),
            instance,
            range,
            process: space,
            space,
            accessor,
            seen,
            value: None,
            awaits_rivals: false,
            is_doubted: false,
            may_be_late: false,
            is_early: false,
            has_own_registers: true,
            focus: None,
            returned: None,
            stack: None,
        }
    }

    /// The bytes that it reached; where no operand tells, those that changed, or else all.
    pub fn touched(&self) -> AddrRange {
        let AccessValues { bytes, old, new, .. } = &self.seen;
        bytes.or_else(|| AddrRange::of_offsets(self.range.addr, old.difference(new))).unwrap_or(self.range)
    }

    /// What its instruction adds to the whole place, where that is a constant. It holds even when threads race.
    pub fn added(&self) -> Option<i64> {
        let instruction = self.accessor.instruction.as_ref().filter(|_| self.seen.touched != Some(false))?;
        let is_whole =
            instruction.operands.first()?.width == self.range.len && self.touched().addr == self.range.addr;
        instruction.adds.filter(|_| is_whole && self.instance.placed.layout.bits.is_none())
    }

    /// Unwinds and names the stack, the first time that it is asked for.
    pub fn stack(&mut self, target: &mut TargetView) -> Arc<Stack> {
        let Self { trap, accessor, breakpoint, process, stack, .. } = self;
        let make = || target.stack(*process, trap, accessor, breakpoint.access);
        stack.get_or_insert_with(make).clone()
    }

    /// Drops the values that another thread may have had a part in.
    pub fn doubt(&mut self) {
        self.seen.keep_only_proven();
        self.is_doubted = true;
    }

    /// Takes over the beginning of the access from the candidate of its earlier traps.
    pub(super) fn continue_from(&mut self, first: Self) {
        self.seen.old = first.seen.old;
        self.awaits_rivals |= first.awaits_rivals;
        let (span, earlier) = (&self.seen.proof.span, &first.seen.proof.span);
        self.seen.proof.span = span.start.min(earlier.start)..span.end.max(earlier.end);
        if first.is_doubted || self.is_doubted {
            self.doubt();
        }
        self.seen.touched = self.seen.touched.or(first.seen.touched);
        self.seen.bytes = self.seen.bytes.zip(first.seen.bytes).map(|(last, first)| last.hull(first));
        self.stack = first.stack;
        if self.accessor.instruction.is_none() {
            self.accessor = first.accessor;
        }
    }

    /// Whether the trap was for something other than the place.
    pub(super) fn has_missed(&self, views: &Views) -> bool {
        match self.seen.touched {
            Some(true) => false,
            // A processor may trap on an element that the mask leaves out.
            Some(false) => {
                self.breakpoint.reaches_beyond(self.range)
                    || arch::TRAPS_BEFORE_ACCESS
                    || self.accessor.has_lanes()
            }
            // Emulators can leave an earlier trap's bit set in the status register, beside that of a real one.
            None => {
                self.accessor.instruction.is_none()
                    && self.accessor.elsewhere.is_some_and(|it| views.sources.registers().covers(it))
            }
        }
    }

    pub(super) fn is_failed_exclusive(&self) -> bool {
        self.accessor.is_exclusive() && self.seen.old == self.seen.new && !self.trap.stepped.is_empty()
    }
}
