//! Follows a value backwards along a path, to the loads that it came from. It is pure.

use super::path::{Fate, Path, Step, little_endian};
use crate::arch::{self, AddressForm, Cell, Control, Formula, Lane};
use crate::model::{Addr, AddrRange};
use rustc_hash::FxHashSet;

/// The registers that a call gives its results in.
const RESULTS: [Cell; 4] = [Cell::General(0), Cell::General(1), Cell::Vector(0), Cell::Flags];
const MAX_FRAME_BYTES: u64 = 64 << 10;

/// What is asked about the path's newest step.
#[derive(Clone, Copy, Debug)]
pub enum Seed {
    Input(Lane),
    /// What it has stored to these bytes.
    Stored(AddrRange),
    /// What the last branch before it has tested.
    Decision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// The value was made from it.
    Value,
    /// It gave the address of another load.
    Address,
    /// It decided that the thread came this way.
    Guard,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Load {
    pub range: AddrRange,
    pub value: Option<Vec<u8>>,
    pub role: Role,
    /// Nothing but moves lie between it and the value.
    pub is_copy: bool,
    pub pc: Addr,
    pub stack_pointer: Option<Addr>,
    /// How many stores to its bytes the path has from the load on.
    pub later_stores: usize,
}

/// Why the path does not tell where some part of the value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It was there when the path began.
    Start,
    /// The step with this index is a call that has returned it.
    Call(usize),
    /// That step loaded it, and from where is not known.
    Address(usize),
    /// That step made it in a way that is not understood.
    Instruction(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub loads: Vec<Load>,
    /// The instructions that made parts of it from a constant, or by a system call.
    pub constants: Vec<Addr>,
    /// One of those was counted up or down on the way.
    pub has_counter: bool,
    /// It has been through a variable of some function.
    pub has_spill: bool,
    pub obstacles: Vec<Obstacle>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Way {
    role: Role,
    is_copy: bool,
    /// A register was moved by a constant, in place.
    is_counted: bool,
}

struct Slicer<'a> {
    path: &'a Path,
    follows_spills: bool,
    /// Each is wanted as the step with that index finds it.
    wanted: Vec<(usize, Lane, Way)>,
    seen: FxHashSet<(usize, Lane, Way)>,
    slice: Slice,
}

/// With `follows_spills`, a value is followed through the variables of a frame as through registers.
pub fn slice(path: &Path, seeds: &[Seed], follows_spills: bool) -> Slice {
    let (wanted, seen, slice) = Default::default();
    let mut slicer = Slicer { path, follows_spills, wanted, seen, slice };
    let way = |role| Way { role, is_copy: role == Role::Value, is_counted: false };
    let mut branches =
        path.steps().iter().enumerate().filter(|(_, it)| matches!(it.operation.control, Control::Branch(_)));
    for seed in seeds {
        match *seed {
            Seed::Input(lane) => slicer.want(0, lane, way(Role::Value)),
            Seed::Stored(range) => slicer.stored(0, range, way(Role::Value)),
            Seed::Decision => match branches.next() {
                Some((index, step)) => slicer.want_all(index, &step.operation.subject, way(Role::Value)),
                None => slicer.slice.obstacles.push(Obstacle::Start),
            },
        }
    }
    slicer.run();
    if let Some((index, step)) = branches.next() {
        slicer.want_all(index, &step.operation.subject, way(Role::Guard));
        slicer.run();
    }
    slicer.slice.loads.sort_by_key(|load| load.role);
    slicer.slice
}

/// Whether it is a fixed place in the function's own frame.
pub fn is_in_frame(step: &Step, access: u8) -> bool {
    match step.operation.accesses[usize::from(access)].address {
        Some(AddressForm { base: Some(base), index: None, .. }) => is_frame_base(step, base),
        _ => false,
    }
}

fn is_frame_base(step: &Step, number: u8) -> bool {
    let depth = || step.before.get(number)?.checked_sub(step.before.get(arch::STACK_POINTER)?);
    number == arch::STACK_POINTER
        || number == arch::FRAME_POINTER && depth().is_some_and(|it| it < MAX_FRAME_BYTES)
}

impl<'a> Slicer<'a> {
    fn step(&self, index: usize) -> &'a Step {
        &self.path.steps()[index]
    }

    fn want(&mut self, index: usize, lane: Lane, way: Way) {
        if lane.len > 0 && self.seen.insert((index, lane, way)) {
            self.wanted.push((index, lane, way));
        }
    }

    fn want_all(&mut self, index: usize, lanes: &[Lane], way: Way) {
        lanes.iter().for_each(|&lane| self.want(index, lane, Way { is_copy: false, ..way }));
    }

    fn want_parts_of(&mut self, index: usize, form: AddressForm, len: u8, way: Way) {
        let registers = form.base.into_iter().chain(form.index).filter(|&it| Some(it) != arch::THREAD_BASE);
        self.want_all(index, &registers.map(|it| Lane::low(Cell::General(it), len)).collect::<Vec<_>>(), way);
    }

    fn run(&mut self) {
        while let Some((index, lane, way)) = self.wanted.pop() {
            match lane.cell {
                Cell::Memory(access) => self.load(index, access, lane, way),
                Cell::General(number) if is_frame_base(self.step(index), number) => self.constant(index, way),
                _ => self.find_maker(index + 1, lane, way),
            }
        }
    }

    fn constant(&mut self, index: usize, way: Way) {
        if way.role == Role::Value {
            self.slice.constants.push(self.step(index).operation.addr);
            self.slice.has_counter |= way.is_counted;
        }
    }

    fn obstacle(&mut self, obstacle: Obstacle, way: Way) {
        self.slice.obstacles.extend((way.role == Role::Value).then_some(obstacle));
    }

    /// Looks for the step that last set `lane`, from `from` back.
    fn find_maker(&mut self, from: usize, lane: Lane, way: Way) {
        for (index, step) in self.path.steps().iter().enumerate().skip(from) {
            match (step.fate, step.operation.control) {
                (Fate::Skipped, _) if RESULTS.contains(&lane.cell) => {
                    return self.obstacle(Obstacle::Call(index), way);
                }
                // The compiler would not keep a value in any register that the callee changes.
                (Fate::Skipped, _) => {}
                (_, Control::SystemCall) if lane.cell == RESULTS[0] => return self.constant(index, way),
                _ => {
                    let Some(made) = self.made(index, lane, way) else { continue };
                    self.want(index, Lane { len: made.offset - lane.offset, ..lane }, way);
                    return self.want(
                        index,
                        Lane { offset: made.end(), len: lane.end() - made.end(), ..lane },
                        way,
                    );
                }
            }
        }
        self.obstacle(Obstacle::Start, way);
    }

    /// Follows what step `index` has put into `lane`, and gives the bytes of it that the step has set.
    fn made(&mut self, index: usize, lane: Lane, way: Way) -> Option<Lane> {
        let (step, mut all) = (self.step(index), None::<Lane>);
        for effect in &step.operation.effects {
            let Some(part) = effect.to.intersection(lane) else { continue };
            let piece = |from: Lane| from.part(part.offset - effect.to.offset, part.len);
            match &effect.formula {
                Formula::Extension { .. } if part.offset > lane.offset => {}
                Formula::Constant(_) | Formula::Extension { .. } => self.constant(index, way),
                Formula::Copy(from) => self.want(index, piece(*from), way),
                Formula::Either(a, b) => match self.chosen(index, effect.to, [*a, *b]) {
                    Some(from) => self.want(index, piece(from), way),
                    None => self.want_all(index, &[*a, *b], way),
                },
                Formula::Sum(form) => {
                    let is_counted =
                        form.index.is_none() && form.base.map(Cell::General) == Some(effect.to.cell);
                    self.want_parts_of(
                        index,
                        *form,
                        effect.to.len.min(8),
                        Way { is_counted: way.is_counted || is_counted, ..way },
                    );
                }
                Formula::Mix(inputs) if inputs.is_empty() => self.obstacle(Obstacle::Instruction(index), way),
                Formula::Mix(inputs) => self.want_all(index, inputs, way),
            }
            let (offset, end) = all.map_or((part.offset, part.end()), |it| {
                (it.offset.min(part.offset), it.end().max(part.end()))
            });
            all = Some(Lane { offset, len: end - offset, ..lane });
        }
        all
    }

    /// Which of two a conditional move has taken, if the values tell.
    fn chosen(&self, index: usize, to: Lane, both: [Lane; 2]) -> Option<Lane> {
        let Cell::General(number) = to.cell else { return None };
        let result = little_endian(&self.path.after(index).get(number)?.to_le_bytes()[..to.len.into()]);
        let mut possible =
            both.into_iter().filter(|&it| self.step(index).value(it).is_none_or(|value| value == result));
        possible.next().filter(|_| possible.next().is_none())
    }

    fn stored(&mut self, index: usize, range: AddrRange, way: Way) {
        let step = self.step(index);
        let inside = |(access, whole): (u8, Option<AddrRange>)| {
            let part = whole?.intersection(range)?;
            Some(Lane {
                cell: Cell::Memory(access),
                offset: (part.addr - whole?.addr) as u8,
                len: part.len as u8,
            })
        };
        let lanes: Vec<Lane> = step.stores().filter_map(inside).collect();
        if lanes.is_empty() {
            self.obstacle(Obstacle::Address(index), way);
        }
        for lane in lanes {
            self.made(index, lane, way);
        }
    }

    fn load(&mut self, index: usize, access: u8, lane: Lane, way: Way) {
        let step = self.step(index);
        let Some(whole) = step.access(access) else { return self.obstacle(Obstacle::Address(index), way) };
        let range = AddrRange { addr: whole.addr + u64::from(lane.offset), len: lane.len.into() };
        let found = step.found[usize::from(access)].as_ref();
        let value = found.and_then(|bytes| bytes.get(lane.offset.into()..lane.end().into())).map(Vec::from);
        if self.follows_spills
            && is_in_frame(step, access)
            && let Some(spill) = self.spill_of(index, range, value.as_deref())
        {
            self.slice.has_spill |= way.role == Role::Value;
            return self.stored(spill, range, way);
        }
        if let Some(form) = step.operation.accesses[usize::from(access)].address {
            self.want_parts_of(
                index,
                form,
                8,
                Way { role: way.role.max(Role::Address), is_counted: false, ..way },
            );
        }
        match self.slice.loads.iter_mut().find(|known| known.range == range && known.value == value) {
            Some(known) => known.role = known.role.min(way.role),
            None => self.slice.loads.push(Load {
                range,
                value,
                role: way.role,
                is_copy: way.is_copy,
                pc: step.operation.addr,
                stack_pointer: step.before.stack_pointer(),
                later_stores: self.path.stores_since(index, range),
            }),
        }
    }

    /// The step that put `value` into a variable of the frame, if nothing else can have written it since.
    fn spill_of(&self, load: usize, range: AddrRange, value: Option<&[u8]>) -> Option<usize> {
        let mut is_doubtful = false;
        for (index, step) in self.path.steps().iter().enumerate().skip(load + 1) {
            is_doubtful |= step.is_opaque() || step.stores().any(|(_, bytes)| bytes.is_none());
            let Some((access, Some(whole))) =
                step.stores().find(|(_, it)| it.is_some_and(|it| it.overlaps(range)))
            else {
                continue;
            };
            let effect = step.operation.effects.iter().find(|it| it.to.cell == Cell::Memory(access))?;
            let stored = step.result(effect.to, &effect.formula).filter(|_| whole == range);
            let agrees = stored.zip(value).map(|(stored, value)| stored == little_endian(value));
            let is_whole = whole.intersection(range) == Some(range) && is_in_frame(step, access);
            return (is_whole && agrees.unwrap_or(!is_doubtful)).then_some(index);
        }
        None
    }
}

#[cfg(test)]
mod tests;
