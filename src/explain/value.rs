//! What the access did to a place. An operand beats memory, which another thread may have
//! changed again by the time of the trap.

use super::Accessor;
use super::repeat::passing_operand;
use crate::arch::{self, MemoryOperand};
use crate::model::{Access, AddrRange, Bytes, Trap, ValueSource};
use crate::plan::Breakpoint;
use smallvec::SmallVec;

pub struct Observation {
    pub access: Access,
    /// Whether the instruction reached the place, and not only a neighbour in the same slot.
    pub touched: Option<bool>,
    /// The bytes that it reached, where its operands tell.
    pub bytes: Option<AddrRange>,
    pub old: Bytes,
    pub new: Bytes,
    pub source: ValueSource,
}

/// `last` is the value observed before this hit.
pub fn observe(
    trap: &Trap,
    accessor: &Accessor,
    breakpoint: &Breakpoint,
    place: AddrRange,
    last: &Bytes,
) -> Observation {
    if breakpoint.access == Access::Execute {
        let (old, new) = Default::default();
        return Observation {
            access: Access::Execute,
            touched: Some(true),
            bytes: None,
            old,
            new,
            source: ValueSource::None,
        };
    }
    let captured = |bytes: &[u8]| {
        bytes
            .get((place.addr - breakpoint.capture.addr) as usize..)?
            .get(..place.len as usize)
            .map(Bytes::known)
    };
    let (before, after) = if arch::TRAPS_BEFORE_ACCESS {
        (captured(&trap.memory), captured(&trap.stepped))
    } else {
        (trap.previous.clone().filter(|_| !trap.after_loss), captured(&trap.memory))
    };
    let old = before.unwrap_or_else(|| last.clone());
    let (mut operands, touched) = reaching_operands(trap, accessor, breakpoint, place);
    let changed = old.is_complete() && after.as_ref().is_some_and(|after| *after != old);
    let access = access_made(breakpoint.access, &operands, changed);

    // Without an address, a store as wide as a whole aligned place can only have been to it.
    if let [(operand, bytes @ None)] = &mut operands[..]
        && operand.width == place.len
        && breakpoint.slot == place
        && after.is_none()
        && accessor.instruction.as_ref().is_some_and(|instruction| instruction.repeat.is_none())
    {
        *bytes = Some(place);
    }
    let (mut new, from_operands) = value_after(trap, accessor, &operands, place, &old, after.as_ref());
    let source = match (from_operands, &after) {
        (_, Some(_)) if from_operands < place.len => ValueSource::Memory,
        (0, _) if arch::TRAPS_BEFORE_ACCESS && access == Access::Read && !trap.memory.is_empty() => {
            ValueSource::Memory
        }
        (0, _) => ValueSource::None,
        _ => ValueSource::Operand,
    };
    if source == ValueSource::None && (operands.is_empty() || access == Access::Read) {
        new.forget();
    }
    let bytes = operands.iter().filter_map(|&(_, bytes)| bytes?.intersection(place)).reduce(AddrRange::hull);
    Observation { access, touched: touched.or(changed.then_some(true)), bytes, old, new, source }
}

/// Tells a read from a write, where the trap fires for both.
fn access_made(asked: Access, operands: &Reaching, changed: bool) -> Access {
    let reads = operands.iter().any(|(operand, _)| operand.reads);
    let writes = operands.iter().any(|(operand, _)| operand.writes);
    match (asked, reads, writes) {
        (Access::ReadWrite, true, false) => Access::Read,
        (Access::ReadWrite, false, true) => Access::Write,
        (Access::ReadWrite, false, false) if changed => Access::Write,
        _ => asked,
    }
}

/// The place's bytes after the access, and how many of them came from operands. `in_memory` is
/// what was read there afterwards.
fn value_after(
    trap: &Trap,
    accessor: &Accessor,
    operands: &Reaching,
    place: AddrRange,
    old: &Bytes,
    in_memory: Option<&Bytes>,
) -> (Bytes, u64) {
    let (mut new, mut from_operands) = (in_memory.unwrap_or(old).clone(), 0);
    let offset = |bytes: AddrRange| bytes.addr.wrapping_offset_from(place.addr) as i64;
    for &(operand, bytes) in operands {
        let known_old = old.word().filter(|_| bytes == Some(place));
        let value = trap.registers.as_ref().and_then(|registers| match operand.update {
            Some(update) => Some(
                update.outcome(operand.width, registers).new?.to_le_bytes()[..operand.width as usize].into(),
            ),
            None if operand.lanes.is_some() => None,
            None => operand.value(registers, trap.vectors.as_deref(), known_old),
        });
        match (bytes, value.clone()) {
            // Stepping has shown what really happened, and an exclusive store may have failed.
            _ if !trap.stepped.is_empty() && (value.is_none() || accessor.is_exclusive()) => {}
            (Some(bytes), Some(value)) => {
                new.overlay(offset(bytes), value.into_iter().map(Some));
                from_operands += bytes.end().min(place.end()) - bytes.addr.max(place.addr);
            }
            _ if in_memory.is_some() || !operand.writes => {}
            (Some(bytes), None) => new.overlay(offset(bytes), (0..bytes.len).map(|_| None)),
            (None, _) => new.forget(),
        }
    }
    (new, from_operands)
}

type Reaching = SmallVec<[(MemoryOperand, Option<AddrRange>); 2]>;

/// The operands that may overlap `place`, each with its bytes if they are known; and whether one does.
fn reaching_operands(
    trap: &Trap,
    accessor: &Accessor,
    breakpoint: &Breakpoint,
    place: AddrRange,
) -> (Reaching, Option<bool>) {
    let Some((instruction, registers)) = accessor.instruction.as_ref().zip(trap.registers.as_ref()) else {
        return (Reaching::new(), None);
    };
    if instruction.repeat.is_some() {
        // Only where it has got to is known, not where it began.
        let passing = passing_operand(instruction, registers, place, breakpoint.access);
        let touched = passing.map_or(Some(false), |(_, distance)| (distance < place.len).then_some(true));
        return (passing.map(|(operand, _)| (operand, None)).into_iter().collect(), touched);
    }
    let wanted = |operand: &&MemoryOperand| {
        operand.writes && breakpoint.access.writes() || operand.reads && breakpoint.access.reads()
    };
    let all = instruction.operands.iter().filter(wanted).map(|operand| (*operand, operand.bytes(registers)));
    let mut reaching: Reaching =
        all.filter(|(_, bytes)| bytes.is_none_or(|bytes| bytes.overlaps(place))).collect();
    if reaching.iter().any(|(_, bytes)| bytes.is_some()) {
        reaching.retain(|(_, bytes)| bytes.is_some());
        return (reaching, Some(true));
    }
    let missed = reaching.is_empty() && !instruction.operands.is_empty();
    (reaching, missed.then_some(false))
}
