//! What an access did to a place: which bytes it reached, and their values before and after.
//!
//! There are two sources. The thread's registers and flags are certain, but often say only a part. Memory is read
//! at the trap, and by then it may hold another thread's store, so a value comes from the operand where there is
//! one. [`AccessValues`] has the values that hold if no other thread wrote, and beside them the [`Proof`], which
//! holds in any case. The caller decides whether another thread may have interfered, and then calls
//! [`AccessValues::keep_only_proven`].

use super::Accessor;
use super::repeat::passing_operand;
use crate::arch::{self, MemoryOperand, Operand, UpdateEvidence};
use crate::model::{Access, Addr, AddrRange, Bytes, Moment, Registers, Trap, ValueSource};
use crate::plan::Breakpoint;
use smallvec::SmallVec;
use std::ops::{Range, RangeInclusive};

/// The kind of an access, and the place's value before and after it.
pub struct AccessValues {
    pub access: Access,
    /// Whether the instruction reached the place, and not only a neighbour in the same slot.
    pub touched: Option<bool>,
    /// The bytes of the place that the instruction reached, where its operands tell.
    pub bytes: Option<AddrRange>,
    pub old: Bytes,
    pub new: Bytes,
    pub source: ValueSource,
    pub proof: Proof,
}

/// What the thread's own registers and flags say of an access, and how memory compares with that.
#[derive(Default)]
pub struct Proof {
    /// The offsets in the place that the access may have reached.
    pub span: Range<usize>,
    /// All the memory that the access reached, also beyond the place, if its operands tell.
    pub reach: Option<AddrRange>,
    /// The bytes before and after the access that registers give. Both are as long as the place.
    old: Bytes,
    new: Bytes,
    /// What a read-modify-write tells of a number that lies wholly in the place. That number is the span.
    outcome: Option<UpdateEvidence>,
    /// The place as it was read after the access.
    pub memory: Option<Bytes>,
    /// Memory, or the value last observed, is not what the instruction can have left or found.
    pub is_contradicted: bool,
    /// Only memory gives the new value, so another thread's write could pass for this one.
    pub is_unchecked: bool,
    /// No byte of the span is known to differ in memory from what was last observed.
    pub is_unchanged: bool,
    /// Memory differs from what was last observed in bytes that the instruction did not reach.
    pub differs_elsewhere: bool,
    /// A mask that could not be read decides whether the place was reached at all.
    pub has_unknown_mask: bool,
}

impl Proof {
    fn known(&self, moment: Moment) -> &[Option<u8>] {
        let bytes = if moment == Moment::Old { &self.old } else { &self.new };
        bytes.as_slice().get(self.span.clone()).unwrap_or_default()
    }

    /// Whether registers give every byte of the span at that moment.
    pub fn gives(&self, moment: Moment) -> bool {
        self.known(moment).iter().all(Option::is_some)
    }

    /// Whether the access changed the place, if that is certain without its values.
    pub fn changes(&self) -> Option<bool> {
        self.outcome?.changes()
    }

    /// Whether the access is a read-modify-write whose result only memory gives.
    pub fn is_unchecked_update(&self) -> bool {
        self.is_unchecked && self.outcome.is_some()
    }

    /// The range, by the flags, of the signed number with `len` bytes at `offset` in the place.
    pub fn range(&self, moment: Moment, offset: u64, len: u8) -> Option<RangeInclusive<i64>> {
        if (self.span.start as u64, self.span.len()) != (offset, len.into()) {
            return None;
        }
        if moment == Moment::Old { self.outcome?.old_range() } else { self.outcome?.new_range() }
    }

    fn number_in(&self, bytes: &Bytes) -> Option<u128> {
        bytes.number(self.span.start as u64, self.span.len().try_into().ok()?)
    }

    /// Compares the registers with the value `last` observed, and with memory.
    fn check_against(&mut self, last: &Bytes) {
        self.is_contradicted = self.old.difference(last).is_some();
        let Some(memory) = &self.memory else { return };
        let (before, after) = (last.as_slice(), memory.as_slice());
        let differs = |at: usize| before.get(at).is_some_and(|byte| byte.is_some() && *byte != after[at]);
        self.is_unchanged = !self.span.clone().any(differs);
        self.differs_elsewhere = (0..self.span.start).chain(self.span.end..after.len()).any(differs);
        self.is_contradicted |= self.new.difference(memory).is_some();
        self.is_unchecked = !self.gives(Moment::New);
        if let Some((outcome, new)) = self.outcome.zip(self.number_in(memory)) {
            let old = outcome.old.or(self.number_in(last));
            let expected = old.and_then(|old| outcome.expected_from(old));
            self.is_unchecked &= expected.is_none();
            self.is_contradicted |= expected.is_some_and(|expected| expected != new)
                || !old.map_or(outcome.allows_new(new), |old| outcome.allows(old, new));
        }
    }
}

impl AccessValues {
    /// The result for an access whose values are not in a trap.
    pub fn without_values(access: Access, bytes: Option<AddrRange>, source: ValueSource) -> Self {
        let (old, new, proof) = Default::default();
        Self { access, touched: Some(true), bytes, old, new, source, proof }
    }

    /// Whether a mask that could not be read may have left the place out. Only a change of its value rules that out.
    pub fn is_mask_in_doubt(&self) -> bool {
        self.proof.has_unknown_mask && self.old.difference(&self.new).is_none()
    }

    /// Makes unknown whatever rests on memory, or on the order of the traps, in the bytes that were reached.
    pub fn keep_only_proven(&mut self) {
        let (proof, start) = (&self.proof, self.proof.span.start as i64);
        self.old.overlay(start, proof.known(Moment::Old).iter().copied());
        self.new.overlay(start, proof.known(Moment::New).iter().copied());
        if proof.known(Moment::New).iter().all(Option::is_none) {
            self.source = ValueSource::None;
        }
    }

    /// Leaves the bytes that were not reached as they were last observed. A difference there is the
    /// write of another thread, whose own trap is still to come.
    pub fn ignore_memory_elsewhere(&mut self) {
        for (at, &old) in self.old.as_slice().iter().enumerate() {
            if old.is_some() && !self.proof.span.contains(&at) {
                self.new.overlay(at as i64, [old]);
                if let Some(memory) = &mut self.proof.memory {
                    memory.overlay(at as i64, [old]);
                }
            }
        }
    }

    /// Corrects `old` for an access that no other thread can have raced with, and that memory contradicts
    /// all the same. Something that does not trap has then written the place since it was last observed.
    pub fn correct_for_unseen_write(&mut self) {
        let proof = &self.proof;
        let Some(memory) = &proof.memory else { return };
        // An access whose address is not known may have been to other bytes than was assumed.
        if self.bytes.is_none() && self.new != *memory {
            (self.new, self.source) = (memory.clone(), ValueSource::Memory);
            if self.access == Access::Read {
                self.old = memory.clone();
            }
            return;
        }
        let mut reached: SmallVec<[Option<u8>; 16]> = self.old.as_slice()[proof.span.clone()].into();
        if let Some((outcome, new)) = proof.outcome.zip(proof.number_in(memory)) {
            if !outcome.allows_new(new) {
                return self.keep_only_proven();
            }
            if !proof.number_in(&self.old).is_some_and(|old| outcome.allows(old, new)) {
                let old = outcome.old_for(new).map(u128::to_le_bytes);
                reached = (0..proof.span.len()).map(|at| Some(old?[at])).collect();
            }
        }
        self.old = memory.clone();
        self.old.overlay(proof.span.start as i64, reached);
        overlay_known(&mut self.old, &proof.old);
    }
}

/// Works out what the access of `trap` did to `place`. `last` is the value that was observed before this trap.
pub fn observe(
    trap: &Trap,
    accessor: &Accessor,
    breakpoint: &Breakpoint,
    place: AddrRange,
    last: &Bytes,
) -> AccessValues {
    if breakpoint.access == Access::Execute {
        return AccessValues::without_values(Access::Execute, None, ValueSource::None);
    }
    let offset = || (place.addr - breakpoint.capture.addr) as usize;
    let captured = |bytes: &[u8]| bytes.get(offset()..)?.get(..place.len as usize).map(Bytes::known);
    let (before, after) = if arch::TRAPS_BEFORE_ACCESS && trap.replayed_access.is_none() {
        (captured(&trap.memory), captured(&trap.stepped))
    } else if trap.after_loss {
        (None, captured(&trap.memory))
    } else {
        (trap.previous.clone(), captured(&trap.memory))
    };
    let mut old = before.unwrap_or_else(|| last.clone());
    let changed = after.as_ref().is_some_and(|after| after.difference(&old).is_some());
    let mut reach = Reach::of(trap, accessor, breakpoint, place);
    if reach.has_unknown_mask && (changed || reach.is_finished_scatter) {
        reach.settle_mask_by(after.as_ref(), changed, trap, place);
    }
    let access =
        trap.replayed_access.unwrap_or_else(|| access_made(breakpoint.access, &reach.parts, changed));
    let bytes = reach.parts.iter().filter_map(|part| part.bytes?.intersection(place)).reduce(AddrRange::hull);

    // Without an address, an access as wide as a whole aligned place is taken to have been to it.
    if let [OperandPart { operand, bytes: bytes @ None, .. }] = &mut reach.parts[..]
        && operand.width == place.len
        && breakpoint.slot == place
        && (after.is_none() || !arch::TRAPS_BEFORE_ACCESS)
        && operand.lanes.is_none()
        && accessor.instruction.as_ref().is_some_and(|instruction| instruction.repeat.is_none())
    {
        *bytes = Some(place);
    }
    let mut proof = Proof { memory: after, ..reach.prove(trap, accessor, place, bytes) };
    if !arch::TRAPS_BEFORE_ACCESS {
        proof.check_against(&old);
    }
    overlay_known(&mut old, &proof.old);
    let (mut new, from_operands) = value_after(trap, &reach.parts, place, &old, &proof);
    let source = match (from_operands, &proof.memory) {
        (_, Some(_)) if from_operands < place.len => ValueSource::Memory,
        (0, _) if arch::TRAPS_BEFORE_ACCESS && access == Access::Read && !trap.memory.is_empty() => {
            ValueSource::Memory
        }
        (0, _) => ValueSource::None,
        _ => ValueSource::Operand,
    };
    if source == ValueSource::None && (reach.parts.is_empty() || access == Access::Read) {
        new.forget();
    }
    let touched = reach.touched.or(changed.then_some(true));
    AccessValues { access, touched, bytes, old, new, source, proof }
}

/// Copies the known bytes of `known` into `bytes`, and returns how many there were.
fn overlay_known(bytes: &mut Bytes, known: &Bytes) -> u64 {
    let mut count = 0;
    for (at, &byte) in known.as_slice().iter().enumerate().filter(|(_, byte)| byte.is_some()) {
        bytes.overlay(at as i64, [byte]);
        count += 1;
    }
    count
}

/// Tells a read from a write, where the trap fires for both.
fn access_made(asked: Access, parts: &[OperandPart], changed: bool) -> Access {
    let reads = parts.iter().any(|part| part.operand.reads);
    let writes = parts.iter().any(|part| part.operand.writes);
    match (asked, reads, writes) {
        (Access::ReadWrite, true, false) => Access::Read,
        (Access::ReadWrite, false, true) => Access::Write,
        (Access::ReadWrite, false, false) if changed => Access::Write,
        _ => asked,
    }
}

fn offset_in(place: AddrRange, addr: Addr) -> i64 {
    addr.wrapping_offset_from(place.addr) as i64
}

/// The place's bytes after the access, and how many of them came from operands.
fn value_after(
    trap: &Trap,
    parts: &[OperandPart],
    place: AddrRange,
    old: &Bytes,
    proof: &Proof,
) -> (Bytes, u64) {
    let (mut new, mut from_operands) = (proof.memory.as_ref().unwrap_or(old).clone(), 0);
    for part in parts {
        // Where the trap comes first, an atomic's result follows from the old value.
        let computed = match (part.operand.data, &trap.registers) {
            (Some(Operand::Atomic { .. }), Some(registers)) if part.bytes == Some(place) => {
                part.operand.value(registers, None, old.word())
            }
            _ => None,
        };
        match (part.bytes, computed) {
            (_, Some(value)) => (new, from_operands) = (Bytes::known(&value), place.len),
            _ if proof.memory.is_some() || !part.operand.writes => {}
            (Some(bytes), None) => new.overlay(offset_in(place, bytes.addr), (0..bytes.len).map(|_| None)),
            (None, None) => new.forget(),
        }
    }
    from_operands += overlay_known(&mut new, &proof.new);
    (new, from_operands)
}

/// A memory operand, or one element of a masked operand.
struct OperandPart {
    operand: MemoryOperand,
    bytes: Option<AddrRange>,
    lane: Option<u8>,
}

impl OperandPart {
    /// The bytes that a plain load or store has moved, if a register still has them.
    fn data(&self, trap: &Trap, registers: &Registers) -> Option<SmallVec<[u8; 16]>> {
        let vectors = trap.vectors.as_deref();
        match (self.operand.lanes, self.operand.data?) {
            (None, _) => self.operand.value(registers, vectors, None),
            (Some(lanes), Operand::Vector { number, .. }) => {
                let element = vectors?.element(number, self.lane?, lanes.size);
                Some(element.to_le_bytes()[..lanes.size.into()].into())
            }
            _ => None,
        }
    }
}

/// The parts of an instruction's operands that may overlap a place.
#[derive(Default)]
struct Reach {
    parts: SmallVec<[OperandPart; 2]>,
    /// The range of all parts, including those outside the place.
    whole: Option<AddrRange>,
    /// Whether some part overlaps the place, if that is known.
    touched: Option<bool>,
    has_unknown_mask: bool,
    /// A scatter has cleared its mask by the time of the trap, so `parts` has all elements in the place.
    is_finished_scatter: bool,
}

impl Reach {
    fn of(trap: &Trap, accessor: &Accessor, breakpoint: &Breakpoint, place: AddrRange) -> Self {
        let mut reach = Self::default();
        let Some((instruction, registers)) = accessor.instruction.as_ref().zip(trap.registers.as_ref())
        else {
            return reach;
        };
        if instruction.repeat.is_some() {
            // Only where it has got to is known, not where it began.
            let passing = passing_operand(instruction, registers, place, breakpoint.access);
            reach.touched =
                passing.map_or(Some(false), |(_, distance)| (distance < place.len).then_some(true));
            reach.parts.extend(passing.map(|(operand, _)| OperandPart { operand, bytes: None, lane: None }));
            return reach;
        }
        for &operand in &instruction.operands {
            if operand.writes && breakpoint.access.writes() || operand.reads && breakpoint.access.reads() {
                reach.add(operand, trap, registers);
            }
        }
        reach.whole = reach.parts.iter().filter_map(|part| part.bytes).reduce(AddrRange::hull);
        reach.parts.retain(|part| part.bytes.is_none_or(|bytes| bytes.overlaps(place)));
        if reach.parts.iter().any(|part| part.bytes.is_some()) {
            reach.parts.retain(|part| part.bytes.is_some());
            reach.touched = (!reach.has_unknown_mask).then_some(true);
        } else if reach.parts.is_empty() && !instruction.operands.is_empty() {
            reach.touched = Some(false);
        }
        reach
    }

    /// Adds an operand, as one part for each selected element if it has a mask.
    fn add(&mut self, operand: MemoryOperand, trap: &Trap, registers: &Registers) {
        let is_scatter = operand.lanes.is_some_and(|lanes| lanes.is_scattered());
        let lanes = match trap.vectors.as_deref() {
            Some(vectors) if is_scatter => operand.all_lanes(registers, vectors),
            Some(vectors) => operand.selected_lanes(registers, vectors),
            None => operand.lanes_by_mask_copy(registers),
        };
        self.has_unknown_mask |= is_scatter || operand.lanes.is_some() && lanes.is_none();
        self.is_finished_scatter |= is_scatter && lanes.is_some();
        let of_lane = |(lane, bytes)| OperandPart { operand, bytes: Some(bytes), lane: Some(lane) };
        match lanes {
            Some(lanes) => self.parts.extend(lanes.into_iter().map(of_lane)),
            None => self.parts.push(OperandPart { operand, bytes: operand.bytes(registers), lane: None }),
        }
    }

    /// Lets memory stand in for a mask that is not known. An element was stored if the place has changed,
    /// and was not if the place is unchanged and holds something else than the element.
    fn settle_mask_by(&mut self, memory: Option<&Bytes>, changed: bool, trap: &Trap, place: AddrRange) {
        let (Some(memory), Some(registers), None) = (memory, &trap.registers, self.touched) else { return };
        let is_in_memory = |part: &OperandPart| {
            let Some((bytes, data)) = part.bytes.zip(part.data(trap, registers)) else { return true };
            let mut stored = memory.clone();
            stored.overlay(offset_in(place, bytes.addr), data.into_iter().map(Some));
            stored == *memory
        };
        if changed && self.parts.iter().any(|part| part.operand.writes) {
            self.touched = Some(true);
        } else if !self.parts.iter().any(is_in_memory) {
            self.touched = Some(false);
        }
    }

    /// What the registers say of the parts. `reached` is the range of the place that their addresses give.
    fn prove(&self, trap: &Trap, accessor: &Accessor, place: AddrRange, reached: Option<AddrRange>) -> Proof {
        let (reached, unknown) = (reached.unwrap_or(place), Bytes::unknown(place.len as usize));
        let start = offset_in(place, reached.addr) as usize;
        let mut proof = Proof {
            span: start..start + reached.len as usize,
            reach: self.whole,
            old: unknown.clone(),
            new: unknown,
            has_unknown_mask: self.has_unknown_mask,
            ..Proof::default()
        };
        // Stepping has shown what really happened, and an exclusive store may have failed.
        let may_have_failed = self.has_unknown_mask || accessor.is_exclusive() && !trap.stepped.is_empty();
        let (Some(registers), false) = (&trap.registers, may_have_failed) else { return proof };
        for part in &self.parts {
            let Some(bytes) = part.bytes else { continue };
            let (offset, len) = (offset_in(place, bytes.addr), bytes.len as usize);
            let put =
                |into: &mut Bytes, value: &[u8]| into.overlay(offset, value[..len].iter().copied().map(Some));
            if let Some(update) = part.operand.update {
                let outcome = update.outcome(part.operand.width, registers);
                for (into, value) in [(&mut proof.old, outcome.old), (&mut proof.new, outcome.new)] {
                    if let Some(value) = value {
                        put(into, &value.to_le_bytes());
                    }
                }
                proof.outcome = (bytes == reached).then_some(outcome);
            } else if let Some(data) = part.data(trap, registers) {
                put(&mut proof.new, &data);
                if !part.operand.writes {
                    put(&mut proof.old, &data);
                }
            }
        }
        proof
    }
}
