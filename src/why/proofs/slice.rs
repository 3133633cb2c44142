//! A backward slice: follows a value along a path, to the loads and constants that it was made from.
//!
//! The slicer keeps a worklist of `Lane`s, which are some bytes of a register or of a memory operand. For each it
//! finds the step that last set those bytes, and goes on with that step's inputs. Where the path does not tell, it
//! records a [`DeadEnd`] and never guesses; the caller may then try again with a longer path.

use super::{CodePath, Execution, PathStep, little_endian};
use crate::arch::{self, AddressForm, Cell, Control, Formula, Lane};
use crate::model::{Addr, AddrRange};
use rustc_hash::FxHashSet;

/// The registers in which a call may return its results.
const RESULTS: [Cell; 4] = [Cell::General(0), Cell::General(1), Cell::Vector(0), Cell::Flags];
/// A heuristic: the frame pointer register is taken to hold a frame pointer only if it is this close above the
/// stack pointer. Optimized code uses it for other values.
const MAX_FRAME_BYTES: u64 = 64 << 10;

/// The slicing criterion: the value of the path's newest step that is to be followed.
#[derive(Clone, Copy, Debug)]
pub enum Criterion {
    /// The value that the step finds in this lane.
    Input(Lane),
    /// The value that the step has stored to these bytes.
    Stored(AddrRange),
    /// The value that the last conditional branch before the step has tested.
    Decision,
}

/// The part that a load has in the value, most direct first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LoadRole {
    /// The value was made from the load.
    Value,
    /// The load gave the address of another load.
    Address,
    /// The load decided a branch on the path.
    Guard,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Load {
    pub range: AddrRange,
    /// The bytes that were read, if they are known.
    pub value: Option<Vec<u8>>,
    pub role: LoadRole,
    /// Only moves lie between the load and the value.
    pub is_copy: bool,
    pub pc: Addr,

    /// The number of stores to the same bytes that the path has from the load on.
    pub later_stores: usize,
}

/// Why the path does not tell where some part of the value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadEnd {
    /// The value was already in its register when the path began.
    Start,
    /// The step with this index is a skipped call that has returned the value.
    Call(usize),
    /// The step with this index has accessed the value at an address that is not known.
    Address(usize),
    /// The step with this index has made the value in a way that `arch` does not model.
    Instruction(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub loads: Vec<Load>,
    /// The instructions that made parts of the value from a constant, or by a syscall.
    pub constants: Vec<Addr>,
    /// One of those constants was counted up or down on the way, as a loop's counter is.
    pub has_counter: bool,
    /// The value has passed through a slot of some stack frame.
    pub has_spill: bool,
    pub dead_ends: Vec<DeadEnd>,
}

impl Slice {
    /// The loads that the value itself was made from.
    pub fn value_loads(&self) -> impl Iterator<Item = &Load> {
        self.loads.iter().filter(|load| load.role == LoadRole::Value)
    }
}

/// How a lane on the worklist flows into the value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flow {
    role: LoadRole,
    is_copy: bool,
    /// On the way, a constant was added to a register in place.
    is_counted: bool,
}

struct Slicer<'a> {
    path: &'a CodePath,
    follows_spills: bool,
    /// The worklist. Each lane is wanted as the step with that index finds it.
    wanted: Vec<(usize, Lane, Flow)>,
    seen: FxHashSet<(usize, Lane, Flow)>,
    slice: Slice,
}

/// Slices `path` for the values that `criteria` name, and for the guard of the nearest other branch. With
/// `follows_spills`, a value is followed through the slots of a stack frame as it is through registers.
pub fn slice(path: &CodePath, criteria: &[Criterion], follows_spills: bool) -> Slice {
    let (wanted, seen, slice) = Default::default();
    let mut slicer = Slicer { path, follows_spills, wanted, seen, slice };
    let flow = |role| Flow { role, is_copy: role == LoadRole::Value, is_counted: false };
    let steps = path.steps().iter().enumerate();
    let mut branches = steps.filter(|(_, step)| matches!(step.operation.control, Control::Branch(_)));
    for criterion in criteria {
        match *criterion {
            Criterion::Input(lane) => slicer.want(0, lane, flow(LoadRole::Value)),
            Criterion::Stored(range) => slicer.stored(0, range, flow(LoadRole::Value)),
            Criterion::Decision => match branches.next() {
                Some((index, step)) => slicer.want_all(index, &step.operation.subject, flow(LoadRole::Value)),
                None => slicer.slice.dead_ends.push(DeadEnd::Start),
            },
        }
    }
    slicer.run();
    if let Some((index, step)) = branches.next() {
        slicer.want_all(index, &step.operation.subject, flow(LoadRole::Guard));
        slicer.run();
    }
    slicer.slice.loads.sort_by_key(|load| load.role);
    slicer.slice
}

/// Whether the step's memory access is at a fixed offset from its stack pointer or frame pointer.
pub fn is_in_frame(step: &PathStep, access: u8) -> bool {
    match step.operation.accesses[usize::from(access)].address {
        Some(AddressForm { base: Some(base), index: None, .. }) => is_frame_base(step, base),
        _ => false,
    }
}

/// The low `len` bytes of each register of an address, apart from the thread pointer, which no load gives.
pub fn address_lanes(form: AddressForm, len: u8) -> impl Iterator<Item = Lane> {
    let registers =
        form.base.into_iter().chain(form.index).filter(|&number| Some(number) != arch::THREAD_BASE);
    registers.map(move |number| Lane::low(Cell::General(number), len))
}

fn is_frame_base(step: &PathStep, number: u8) -> bool {
    let depth = || step.before.get(number)?.checked_sub(step.before.get(arch::STACK_POINTER)?);
    number == arch::STACK_POINTER
        || number == arch::FRAME_POINTER && depth().is_some_and(|depth| depth < MAX_FRAME_BYTES)
}

impl<'a> Slicer<'a> {
    fn step(&self, index: usize) -> &'a PathStep {
        &self.path.steps()[index]
    }

    fn want(&mut self, index: usize, lane: Lane, flow: Flow) {
        if lane.len > 0 && self.seen.insert((index, lane, flow)) {
            self.wanted.push((index, lane, flow));
        }
    }

    /// Wants the inputs of a computation, whose result is therefore no copy.
    fn want_all(&mut self, index: usize, lanes: &[Lane], flow: Flow) {
        lanes.iter().for_each(|&lane| self.want(index, lane, Flow { is_copy: false, ..flow }));
    }

    /// Wants the registers that an address or a sum is made of.
    fn want_parts_of(&mut self, index: usize, form: AddressForm, len: u8, flow: Flow) {
        address_lanes(form, len).for_each(|lane| self.want_all(index, &[lane], flow));
    }

    fn run(&mut self) {
        while let Some((index, lane, flow)) = self.wanted.pop() {
            match lane.cell {
                Cell::Memory(access) => self.load(index, access, lane, flow),
                Cell::General(number) if is_frame_base(self.step(index), number) => {
                    self.constant(index, flow)
                }
                _ => self.find_maker(index + 1, lane, flow),
            }
        }
    }

    fn constant(&mut self, index: usize, flow: Flow) {
        if flow.role == LoadRole::Value {
            self.slice.constants.push(self.step(index).operation.addr);
            self.slice.has_counter |= flow.is_counted;
        }
    }

    fn dead_end(&mut self, dead_end: DeadEnd, flow: Flow) {
        if flow.role == LoadRole::Value {
            self.slice.dead_ends.push(dead_end);
        }
    }

    /// Finds the step that last set `lane`, from step `from` backwards, and follows its inputs. Bytes of the lane
    /// that the step did not set go back on the worklist.
    fn find_maker(&mut self, from: usize, lane: Lane, flow: Flow) {
        for (index, step) in self.path.steps().iter().enumerate().skip(from) {
            match (step.execution, step.operation.control) {
                (Execution::Skipped, _) if RESULTS.contains(&lane.cell) => {
                    return self.dead_end(DeadEnd::Call(index), flow);
                }
                // The compiler would not keep a value across a call in a register that the callee changes.
                (Execution::Skipped, _) => {}
                (_, Control::SystemCall) if lane.cell == RESULTS[0] => return self.constant(index, flow),
                _ => {
                    let Some(made) = self.made(index, lane, flow) else { continue };
                    self.want(index, Lane { len: made.offset - lane.offset, ..lane }, flow);
                    let rest = Lane { offset: made.end(), len: lane.end() - made.end(), ..lane };
                    return self.want(index, rest, flow);
                }
            }
        }
        self.dead_end(DeadEnd::Start, flow);
    }

    /// Follows what step `index` has put into `lane`. Returns the part of the lane that the step has set.
    fn made(&mut self, index: usize, lane: Lane, flow: Flow) -> Option<Lane> {
        let (step, mut all) = (self.step(index), None::<Lane>);
        for effect in &step.operation.effects {
            let Some(part) = effect.to.intersection(lane) else { continue };
            let piece = |from: Lane| from.part(part.offset - effect.to.offset, part.len);
            match &effect.formula {
                Formula::Extension { .. } if part.offset > lane.offset => {}
                Formula::Constant(_) | Formula::Extension { .. } => self.constant(index, flow),
                Formula::Copy(from) => self.want(index, piece(*from), flow),
                Formula::Either(a, b) => match self.chosen(index, effect.to, [*a, *b]) {
                    Some(from) => self.want(index, piece(from), flow),
                    None => self.want_all(index, &[*a, *b], flow),
                },
                Formula::Sum(form) => {
                    let is_counted =
                        form.index.is_none() && form.base.map(Cell::General) == Some(effect.to.cell);
                    let flow = Flow { is_counted: flow.is_counted || is_counted, ..flow };
                    self.want_parts_of(index, *form, effect.to.len.min(8), flow);
                }
                Formula::Mix(inputs) if inputs.is_empty() => self.dead_end(DeadEnd::Instruction(index), flow),
                Formula::Mix(inputs) => self.want_all(index, inputs, flow),
            }
            let (offset, end) = all.map_or((part.offset, part.end()), |known| {
                (known.offset.min(part.offset), known.end().max(part.end()))
            });
            all = Some(Lane { offset, len: end - offset, ..lane });
        }
        all
    }

    /// The input that a conditional move has taken, if the values tell.
    fn chosen(&self, index: usize, to: Lane, both: [Lane; 2]) -> Option<Lane> {
        let Cell::General(number) = to.cell else { return None };
        let result = little_endian(&self.path.after(index).get(number)?.to_le_bytes()[..to.len.into()]);
        let may_be = |input| self.step(index).value(input).is_none_or(|value| value == result);
        match both.map(may_be) {
            [true, false] => Some(both[0]),
            [false, true] => Some(both[1]),
            _ => None,
        }
    }

    /// Follows what step `index` has stored to `range`.
    fn stored(&mut self, index: usize, range: AddrRange, flow: Flow) {
        let step = self.step(index);
        let inside = |(access, whole): (u8, Option<AddrRange>)| {
            let part = whole?.intersection(range)?;
            let offset = (part.addr - whole?.addr) as u8;
            Some(Lane { cell: Cell::Memory(access), offset, len: part.len as u8 })
        };
        let lanes: Vec<Lane> = step.stores().filter_map(inside).collect();
        if lanes.is_empty() {
            self.dead_end(DeadEnd::Address(index), flow);
        }
        for lane in lanes {
            self.made(index, lane, flow);
        }
    }

    /// Adds the load of `lane` to the slice and wants its address, unless it only reloads a spill.
    fn load(&mut self, index: usize, access: u8, lane: Lane, flow: Flow) {
        let step = self.step(index);
        let Some(whole) = step.access(access) else { return self.dead_end(DeadEnd::Address(index), flow) };
        let range = AddrRange { addr: whole.addr + u64::from(lane.offset), len: lane.len.into() };
        let value = step.loaded(access, lane).map(Vec::from);
        if self.follows_spills
            && is_in_frame(step, access)
            && let Some(spill) = self.spill_of(index, range, value.as_deref())
        {
            self.slice.has_spill |= flow.role == LoadRole::Value;
            return self.stored(spill, range, flow);
        }
        if let Some(form) = step.operation.accesses[usize::from(access)].address {
            let flow = Flow { role: flow.role.max(LoadRole::Address), is_counted: false, ..flow };
            self.want_parts_of(index, form, 8, flow);
        }
        match self.slice.loads.iter_mut().find(|known| known.range == range && known.value == value) {
            Some(known) => known.role = known.role.min(flow.role),
            None => self.slice.loads.push(Load {
                range,
                value,
                role: flow.role,
                is_copy: flow.is_copy,
                pc: step.operation.addr,

                later_stores: self.path.stores_since(index, range),
            }),
        }
    }

    /// The step that spilled `value` to the frame's slot at `range`. If the stored value cannot be compared with
    /// the loaded one, no step between the two may have written unknown memory.
    fn spill_of(&self, load: usize, range: AddrRange, value: Option<&[u8]>) -> Option<usize> {
        let mut may_be_overwritten = false;
        for (index, step) in self.path.steps().iter().enumerate().skip(load + 1) {
            may_be_overwritten |= step.is_opaque() || step.stores().any(|(_, bytes)| bytes.is_none());
            let Some((access, whole)) = step.store_to(range) else { continue };
            let effect = step.effects_on(Cell::Memory(access)).next()?;
            let stored = if whole == range { step.result(effect.to, &effect.formula) } else { None };
            let agrees = stored.zip(value).map(|(stored, value)| stored == little_endian(value));
            let is_whole = whole.intersection(range) == Some(range) && is_in_frame(step, access);
            return (is_whole && agrees.unwrap_or(!may_be_overwritten)).then_some(index);
        }
        None
    }
}

#[cfg(test)]
mod tests;
