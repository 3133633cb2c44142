//! Decides whether a hit is reported: conditions, `--changed`, `--allow` and `--skip`.

use super::engine::Engine;
use super::hits::Draft;
use crate::explain::Observation;
use crate::model::{Access, Environment, Frame, Input, Method, Moment, RawHit, Stack, Value};
use crate::plan::{SiteFacts, Verdict};
use crate::symbols::VMLINUX;
use crate::target::{Memory, thread};

/// The routines that write or read for their caller. Tuned copies add underscores and a suffix.
const STRING_ROUTINES: &str = "memcpy memmove mempcpy memccpy memset memchr memrchr memcmp bzero bcopy \
    explicit_bzero strcpy strncpy strlcpy strscpy stpcpy stpncpy strcat strncat strlcat strlen strnlen \
    strcmp strncmp strchr strrchr strstr strtok strsep wmemcpy wmemmove wmemset wcscpy wcsncpy wcscat wcslen";

/// What a condition sees at a hit.
struct AtHit<'a> {
    raw: &'a RawHit,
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
            Input::CommWord(half) => Some((u128::from_le_bytes(raw.comm?) >> (64 * half)) as u64),
            Input::ThreadPointer => self.memory.and_then(|_| thread::thread_pointer(raw.tid)),
            Input::Register(number) => {
                super::actions::register_value(raw.tid, raw.registers.as_ref()?, number)
            }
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

fn is_in_libc(frame: &Frame) -> bool {
    frame
        .module
        .as_deref()
        .is_some_and(|module| ["libc.", "libc-", "ld-musl"].iter().any(|name| module.starts_with(name)))
}

fn is_string_routine(frame: &Frame) -> bool {
    // Without its debug file, libc's tuned copies have no names.
    let Some(name) = frame.function.as_deref() else { return is_in_libc(frame) };
    let is_tuned = name.starts_with('_') || is_in_libc(frame) || frame.module.as_deref() == Some(VMLINUX);
    let mut suffixes =
        STRING_ROUTINES.split(' ').filter_map(|routine| name.trim_start_matches('_').strip_prefix(routine));
    suffixes.any(|suffix| suffix.is_empty() || is_tuned && suffix.starts_with('_'))
}

impl Engine {
    /// Whether `--allow` names the accessor, and whether that follows from its address alone.
    fn is_allowed(&self, stack: &Stack) -> (bool, bool) {
        let start = if self.is_kernel() { 0 } else { stack.kernel_frames };
        let frames = &stack.frames[start..];
        let skipped = match start {
            0 => frames.iter().take_while(|frame| is_string_routine(frame)).count(),
            _ => frames
                .iter()
                .take_while(|frame| {
                    is_in_libc(frame) || frame.file.is_none() && frames.iter().any(|f| f.file.is_some())
                })
                .count(),
        };
        let own = frames
            .iter()
            .skip(skipped)
            .position(|frame| !frame.inlined)
            .map_or(frames.len(), |last| skipped + last + 1);
        let mut names = frames[..own].iter().filter_map(|frame| frame.function.as_deref());
        (
            names.any(|name| self.options.allow.iter().any(|pattern| pattern.matches(name))),
            start + skipped == 0,
        )
    }

    /// Tells the kernel's filter how to treat this instruction from now on.
    fn teach(&mut self, draft: &Draft, verdict: Verdict) -> Option<()> {
        let Draft { raw, trap, accessor, .. } = draft;
        let is_wanted = self.method == Method::Bpf
            && (trap.filter.is_some() || trap.access.reads())
            && trap.capture.len <= 8;
        let instruction = accessor
            .instruction
            .as_ref()
            .filter(|_| is_wanted && !accessor.is_call && raw.in_kernel == self.is_kernel())?;
        self.arming.learn(trap, raw.registers?.pc, SiteFacts::of(instruction, trap, verdict)?);
        Some(())
    }

    pub fn judge(&mut self, mut draft: Draft) -> Option<()> {
        let binding = self.spaces.get(&draft.space)?.bindings.get(&draft.binding)?;
        let (shown, place, number, frame) =
            (binding.shown.clone(), binding.bytes?, binding.watch, binding.frame);
        let (allowed, by_address) = match self.options.allow.is_empty() {
            true => (false, true),
            false => {
                let stack = self.stack_of(&mut draft);
                self.is_allowed(&stack)
            }
        };
        let is_ignored = shown.access == Access::Read && draft.seen.access == Access::Write;
        self.teach(
            &draft,
            if is_ignored {
                Verdict::Ignored
            } else if allowed && by_address {
                Verdict::Allowed
            } else {
                Verdict::Judge
            },
        );
        let Draft { raw, seen, .. } = &draft;
        let only_writes = seen.access.writes() && shown.access != Access::Read;
        let changed = || match shown.layout.bits {
            _ if !seen.old.is_complete() || !seen.new.is_complete() => None,
            Some(_) => Some(
                Value::decode(&shown.layout, seen.old.as_slice())
                    != Value::decode(&shown.layout, seen.new.as_slice()),
            ),
            None => Some(seen.old != seen.new),
        };
        let must_change = only_writes && (self.options.changed_only || shown.layout.bits.is_some());
        let changed = if must_change { changed() } else { Some(true) };
        if is_ignored || shown.layout.bits.is_some() && changed == Some(false) {
            return None;
        }
        let space = &self.spaces[&draft.space];
        let at_hit = AtHit { raw, seen, memory: raw.held.then_some(&space.memory), frame };
        let holds = space.bindings[&draft.binding]
            .condition
            .as_ref()
            .map_or(Some(1), |condition| condition.evaluate(&at_hit));
        let is_skipped = self.skipped < self.options.skip;
        let is_dropped = allowed || changed == Some(false) || holds == Some(0);
        if is_dropped || is_skipped {
            self.skipped += u64::from(!is_dropped);
            self.watch_mut(number).totals.filtered += 1;
            return None;
        }
        let is_ambiguous = seen.touched.is_none() && draft.trap.slot.hull(place) != place;
        let undecided = holds.is_none() || changed.is_none() || is_ambiguous;
        self.report(draft, place, undecided)
    }
}
