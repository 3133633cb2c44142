//! Decides whether a hit is reported: conditions, `--changed`, `--allow` and `--skip`.

use super::actions::register_value;
use super::engine::Engine;
use super::hits::Draft;
use crate::explain;
use crate::explain::Observation;
use crate::model::{Access, Bytes, Environment, Input, Layout, Method, Moment, Trap, Value, comm_word};
use crate::plan::{SiteFacts, Verdict};
use crate::target::{Memory, thread};

/// What a condition sees at a hit.
struct AtHit<'a> {
    raw: &'a Trap,
    seen: &'a Observation,
    /// Only if the thread is held; otherwise memory has moved on.
    memory: Option<&'a Memory>,
    frame: Option<u64>,
}

impl Environment for AtHit<'_> {
    fn input(&self, input: Input) -> Option<u64> {
        let raw = self.raw;
        match input {
            Input::Tid => Some(raw.tid as u64),
            Input::Pid => Some(raw.pid as u64),
            Input::Cpu => Some(raw.cpu.into()),
            Input::CommWord(half) => Some(comm_word(raw.comm?, half)),
            Input::ThreadPointer => self.memory.and_then(|_| thread::thread_pointer(raw.tid)),
            Input::Register(number) => register_value(raw.tid, raw.registers.as_ref()?, number),
            Input::FrameAddress => self.frame,
            Input::CpuOffset => None,
        }
    }

    fn load(&self, addr: u64, len: u8) -> Option<u128> {
        let captured = self.raw.loads.iter().filter(|&&(at, _)| at == addr).map(|&(_, value)| value.into());
        // The same address may have been read at several widths; the widest has all the bytes.
        captured.max().or_else(|| self.memory?.number(addr, len))
    }

    fn watched(&self, moment: Moment) -> Option<&[Option<u8>]> {
        Some(if moment == Moment::Old { &self.seen.old } else { &self.seen.new }.as_slice())
    }
}

/// `None` if a value is unknown.
fn has_changed(layout: &Layout, seen: &Observation) -> Option<bool> {
    let value = |bytes: &Bytes| Value::decode(layout, bytes.as_slice());
    (seen.old.is_complete() && seen.new.is_complete()).then(|| match layout.bits {
        Some(_) => value(&seen.old) != value(&seen.new),
        None => seen.old != seen.new,
    })
}

impl Engine {
    /// Whether `--allow` names the accessor, and whether that follows from its address alone.
    fn is_allowed(&mut self, draft: &mut Draft) -> (bool, bool) {
        if self.options.allow.is_empty() {
            return (false, true);
        }
        let stack = self.stack_of(draft);
        let (frames, is_innermost) = explain::responsible_frames(&stack, self.is_kernel());
        let mut names = frames.iter().filter_map(|frame| frame.function.as_deref());
        (names.any(|name| self.options.allow.iter().any(|pattern| pattern.matches(name))), is_innermost)
    }

    /// Tells the kernel's filter how to treat this instruction from now on.
    fn teach(&mut self, draft: &Draft, verdict: Verdict) -> Option<()> {
        let Draft { raw, breakpoint, accessor, .. } = draft;
        let is_wanted = self.method == Method::Bpf
            && (breakpoint.filter.is_some() || breakpoint.access.reads())
            && breakpoint.capture.len <= 8;
        let instruction = accessor
            .instruction
            .as_ref()
            .filter(|_| is_wanted && !accessor.is_call && raw.in_kernel == self.is_kernel())?;
        self.arming.learn(breakpoint, raw.registers?.pc, SiteFacts::of(instruction, breakpoint, verdict)?);
        Some(())
    }

    pub fn judge(&mut self, mut draft: Draft) -> Option<()> {
        let binding = self.spaces.get(&draft.space)?.bindings.get(&draft.binding)?;
        let (shown, place, number, frame) =
            (binding.shown.clone(), binding.bytes?, binding.watch, binding.frame);
        let (allowed, by_address) = self.is_allowed(&mut draft);
        let is_ignored = shown.access == Access::Read && draft.seen.access == Access::Write;
        let verdict = match (is_ignored, allowed && by_address) {
            (true, _) => Verdict::Ignored,
            (_, true) => Verdict::Allowed,
            _ => Verdict::Judge,
        };
        self.teach(&draft, verdict);
        let Draft { raw, seen, .. } = &draft;
        let only_writes = seen.access.writes() && shown.access != Access::Read;
        let must_change = only_writes && (self.options.changed_only || shown.layout.bits.is_some());
        let changed = if must_change { has_changed(&shown.layout, seen) } else { Some(true) };
        if is_ignored || shown.layout.bits.is_some() && changed == Some(false) {
            return None;
        }
        let space = &self.spaces[&draft.space];
        let at_hit = AtHit { raw, seen, memory: raw.held.then_some(&space.memory), frame };
        let holds = space.bindings[&draft.binding]
            .condition
            .as_ref()
            .map_or(Some(1), |condition| condition.evaluate(&at_hit));
        let is_skipped = self.counts.skipped < self.options.skip;
        let is_dropped = allowed || changed == Some(false) || holds == Some(0);
        if is_dropped || is_skipped {
            self.counts.skipped += u64::from(!is_dropped);
            self.watch_mut(number).totals.filtered += 1;
            return None;
        }
        let is_ambiguous = seen.touched.is_none() && draft.breakpoint.reaches_beyond(place);
        let undecided = holds.is_none() || changed.is_none() || is_ambiguous;
        self.publish(draft, place, undecided);
        Some(())
    }
}
