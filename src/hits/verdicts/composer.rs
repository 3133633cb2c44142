//! Makes the hit or the change that the user sees of what has been judged.

use super::judge::Certainty;
use super::touch::Focus;
use crate::explain::{Accessor, TargetView};
use crate::hits::traps::Candidate;
use crate::model::{
    Access, Addr, AddrRange, Bytes, Change, Comm, HeapObject, Hit, Instance, Part, Registers, Returned,
    Stack, StackPool, ValueSource,
};
use std::sync::Arc;

const RACED: &str =
    "another thread may have written these bytes at the same time, so not all values are known";
const UNKNOWN_MASK: &str =
    "the mask of this vector instruction was not observed, and may have left these bytes out";

/// A thread that is held at a hit of a watch that stops.
pub struct Halt {
    pub hit: Hit,
    /// The registers at the access. On x86-64 they are those just after it.
    pub registers: Option<Registers>,
    /// The address of what `old` and `new` stand for.
    pub unit: Addr,
    pub returned: Option<Box<Returned>>,
}

pub struct Composer {
    start_ns: u64,
    last_comm: (Comm, Arc<str>),
    /// How many frames a stack keeps.
    depth: Option<usize>,
    shortened: StackPool,
}

/// The part of a small place that holds `bytes`. A number is its own.
pub fn part_of(instance: &Instance, range: AddrRange, bytes: AddrRange) -> Option<Part> {
    let placed = &instance.placed;
    (placed.access != Access::Execute && placed.layout.ty.number().is_none())
        .then(|| placed.at(range.addr).part(bytes))
}

impl Composer {
    /// Hits are timed from `start_ns`.
    pub fn new(start_ns: u64, depth: Option<usize>) -> Self {
        Self { start_ns, last_comm: (Comm::default(), "".into()), depth, shortened: StackPool::default() }
    }

    pub fn change(&self, instance: &Instance, old: Bytes, new: Bytes, now_ns: u64) -> Change {
        Change {
            place: instance.placed.clone(),
            time_ns: now_ns.saturating_sub(self.start_ns),
            wall_time: None,
            addr: instance.range.unwrap_or_default().addr,
            part: None,
            written: None,
            is_scanned: false,
            old,
            new,
        }
    }

    /// The hit with its whole stack, as a thread that is held there has it.
    pub fn halt(&mut self, mut candidate: Candidate, certainty: Certainty, target: &mut TargetView) -> Halt {
        let (stack, touched, added) = (candidate.stack(target), candidate.touched(), candidate.added());
        let Candidate {
            trap,
            instance,
            range,
            space,
            accessor,
            mut seen,
            focus,
            has_own_registers,
            returned,
            is_doubted,
            ..
        } = candidate;
        let range = instance.whole().and_then(|whole| whole.range).unwrap_or(range);
        let unknown = Accessor::default();
        let (symbol, note) = target.describe(
            space,
            (&trap, if has_own_registers { &accessor } else { &unknown }),
            (range, &instance.placed.label),
        );
        let first_byte = focus.as_ref().map_or(touched.addr.max(range.addr), |focus| focus.first);
        let position = instance.object().filter(|_| !instance.placed.pinned);
        let position = position.and_then(|object| object.position_of(first_byte));
        let note = match seen.access {
            _ if seen.is_mask_in_doubt() => Some(UNKNOWN_MASK.into()),
            Access::Read => accessor.note_on_vector_load(&trap, range, &instance.placed.label),
            Access::Execute => None,
            _ => note,
        };
        let is_raced =
            is_doubted && seen.access.writes() && !(seen.old.is_complete() && seen.new.is_complete());
        let note = position
            .into_iter()
            .chain(note)
            .chain(is_raced.then(|| RACED.into()))
            .reduce(|a, b| a + "; " + &b);
        let (part, written, unit) = match focus {
            Some(Focus { part, written, unit, old, new, .. }) => {
                (seen.old, seen.new) = (old, new);
                (Some(part), written, unit)
            }
            None => (part_of(&instance, range, touched), None, range.addr),
        };
        let comm = trap.comm.unwrap_or_default();
        if comm != self.last_comm.0 {
            self.last_comm = (comm, comm.text().into());
        }
        if seen.source == ValueSource::None {
            seen.new.forget();
        }
        let instruction = accessor.instruction.as_ref();
        let executed = (seen.access == Access::Execute).then_some(range.addr);
        let kernel = trap.current.and_then(|_| target.inferior().kernel());
        let task = kernel.and_then(|it| it.identity()?.of(&trap, it.structures()?)).map(Box::new);
        let hit = Hit {
            place: instance.placed.clone(),
            number: 0,
            time_ns: trap.time_ns.saturating_sub(self.start_ns),
            wall_time: None,
            pid: trap.pid.0,
            tid: trap.tid.0,
            comm: self.last_comm.1.clone(),
            cpu: trap.cpu,
            addr: range.addr,
            part,
            written,
            symbol,
            access: seen.access,
            in_kernel: trap.in_kernel,
            old: seen.old,
            new: seen.new,
            added,
            result: returned.as_ref().map(|returned| returned.result.clone().into()),
            value_source: seen.source,
            ip: instruction.map(|instruction| instruction.addr).or(executed),
            instruction: instruction.map(|instruction| instruction.text.clone()),
            stack,
            undecided: certainty == Certainty::Undecided,
            note: note.map(Arc::from),
            object: instance.object().cloned(),
            task,
        };
        Halt { hit, registers: trap.user_context().copied(), unit, returned }
    }

    /// Leaves each of its stacks as many frames as the user wants.
    pub fn shorten(&mut self, hit: &mut Hit) {
        let Some(depth) = self.depth else { return };
        // Stacks that differ only further out become one.
        let mut shortened = |stack: &Arc<Stack>| {
            self.shortened.stack(Stack {
                id: 0,
                frames: Vec::from_iter(stack.frames.shared().iter().take(depth).cloned()).into(),
                kernel_frames: stack.kernel_frames.min(depth),
                truncated: stack.truncated && stack.frames.len() < depth,
                source_line: stack.source_line.clone().filter(|(index, _)| *index < depth),
            })
        };
        hit.stack = shortened(&hit.stack);
        if let Some(object) = &mut hit.object {
            let (born, freed) = (shortened(&object.born), object.freed.as_ref().map(&mut shortened));
            *object = HeapObject { born, freed, ..HeapObject::clone(object) }.into();
        }
    }
}
