//! The last instructions that a thread ran, newest first, with as much of its registers as is known.

use crate::arch::{self, AddressForm, Cell, Control, Formula, Lane, Operation};
use crate::model::{Addr, AddrRange, Registers};
use smallvec::SmallVec;
use std::rc::Rc;

/// The general registers, by DWARF number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Known(pub [Option<u64>; 32]);

impl Known {
    pub fn all(registers: &Registers, thread_pointer: Option<u64>) -> Self {
        let mut known = Self(registers.general.map(Some));
        arch::THREAD_BASE.inspect(|&base| known.0[usize::from(base)] = thread_pointer);
        known
    }

    /// What a call leaves as it was.
    pub fn preserved(self) -> Self {
        let is_kept = |number: usize| {
            arch::PRESERVED.iter().chain(&arch::THREAD_BASE).any(|&it| number == usize::from(it))
        };
        Self(std::array::from_fn(|number| self.0[number].filter(|_| is_kept(number))))
    }

    pub fn get(&self, number: u8) -> Option<u64> {
        self.0[usize::from(number)]
    }

    pub fn stack_pointer(&self) -> Option<Addr> {
        self.get(arch::STACK_POINTER).map(Addr::new)
    }

    pub fn evaluate(&self, form: AddressForm) -> Option<Addr> {
        let mut registers = Registers::default();
        for number in form.base.into_iter().chain(form.index) {
            registers.general[usize::from(number)] = self.get(number)?;
        }
        Some(form.evaluate(&registers))
    }

    /// Tells whether `value` agrees with what was known.
    fn learn(&mut self, number: u8, value: Option<u64>) -> bool {
        value.is_none_or(|value| *self.0[usize::from(number)].get_or_insert(value) == value)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Ran,
    /// A call that has returned, and whose inside is not in the path.
    Skipped,
    /// It is the newest, and has faulted or has yet to run.
    Pending,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub operation: Rc<Operation>,
    pub fate: Fate,
    pub before: Known,
    /// What each of its accesses has read.
    pub found: SmallVec<[Option<Vec<u8>>; 2]>,
    /// It was stepped, and not worked out.
    pub was_seen: bool,
}

fn low_bytes(value: u64, len: u8) -> u64 {
    if len >= 8 { value } else { value & ((1 << (8 * len)) - 1) }
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Step {
    pub fn new(operation: Rc<Operation>, fate: Fate, before: Known) -> Self {
        Self {
            found: SmallVec::from_elem(None, operation.accesses.len()),
            operation,
            fate,
            before,
            was_seen: false,
        }
    }

    pub fn access(&self, index: u8) -> Option<AddrRange> {
        let access = self.operation.accesses[usize::from(index)];
        Some(AddrRange {
            addr: arch::untagged(self.before.evaluate(access.address?)?),
            len: access.width.into(),
        })
    }

    /// The index and the bytes of each of its stores.
    pub fn stores(&self) -> impl Iterator<Item = (u8, Option<AddrRange>)> {
        let written =
            self.operation.accesses.iter().zip(0..).filter(|(it, _)| it.writes && self.fate == Fate::Ran);
        written.map(|(_, index)| (index, self.access(index)))
    }

    /// Whether it may have written memory that its accesses do not name.
    pub fn is_opaque(&self) -> bool {
        let is_vague = self.operation.is_string || self.operation.control == Control::SystemCall;
        self.fate == Fate::Skipped || self.fate == Fate::Ran && is_vague
    }

    /// The value of an input.
    pub fn value(&self, lane: Lane) -> Option<u64> {
        match lane.cell {
            Cell::General(number) => {
                Some(low_bytes(self.before.get(number)?.checked_shr(8 * u32::from(lane.offset))?, lane.len))
            }
            Cell::Memory(index) => self.found[usize::from(index)]
                .as_ref()?
                .get(lane.offset.into()..lane.end().into())
                .map(little_endian),
            _ => None,
        }
    }

    /// The value of a result of up to 8 bytes.
    pub fn result(&self, to: Lane, formula: &Formula) -> Option<u64> {
        let value = match formula {
            Formula::Constant(value) => *value,
            Formula::Copy(from) => self.value(*from)?,
            Formula::Sum(form) => self.before.evaluate(*form)?.get(),
            _ => return None,
        };
        (to.len <= 8).then(|| low_bytes(value, to.len))
    }

    /// Whether the register may differ afterwards.
    pub fn changes(&self, number: u8) -> bool {
        let is_kept = arch::PRESERVED.contains(&number) || arch::THREAD_BASE == Some(number);
        match self.fate {
            Fate::Skipped => !is_kept,
            _ if self.operation.control == Control::SystemCall => !is_kept,
            _ => self.operation.changes(Cell::General(number)),
        }
    }

    /// A register afterwards, where the inputs give it.
    fn outcome(&self, number: u8) -> Option<u64> {
        if !self.changes(number) {
            return self.before.get(number);
        }
        let mut effects = self.operation.effects.iter().filter(|it| it.to.cell == Cell::General(number));
        let first = effects.next().filter(|first| first.to.offset == 0 && self.fate == Fate::Ran)?;
        let (mut value, mut len) = (self.result(first.to, &first.formula)?, first.to.len);
        for effect in effects {
            let Formula::Extension { signed } = effect.formula else { return None };
            let spare = 64 - 8 * u32::from(len);
            len = effect.to.end();
            value = if signed { low_bytes(((value << spare) as i64 >> spare) as u64, len) } else { value };
        }
        (len == 8).then_some(value)
    }

    /// Works out the registers before it from those after. Tells whether the two agree.
    fn undo(&mut self, after: &Known) -> bool {
        let mut agrees = true;
        for number in 0..32 {
            agrees &= self.changes(number) || self.before.learn(number, after.get(number));
        }
        for effect in self.operation.clone().effects.iter().filter(|_| self.fate == Fate::Ran) {
            let Lane { cell: Cell::General(to), len: 8, .. } = effect.to else { continue };
            let (from, added) = match effect.formula {
                Formula::Copy(Lane { cell: Cell::General(from), .. }) => (from, 0),
                Formula::Sum(AddressForm { base: Some(from), index: None, displacement, .. }) => {
                    (from, displacement)
                }
                _ => continue,
            };
            agrees &= self.before.learn(from, after.get(to).map(|value| value.wrapping_sub(added)));
        }
        agrees
    }

    /// What a load has read, from the register that it went to.
    fn recall_load(&mut self, after: &Known) {
        for effect in self.operation.clone().effects.iter().filter(|_| self.fate == Fate::Ran) {
            if let (Cell::General(to), Formula::Copy(Lane { cell: Cell::Memory(index), len, .. })) =
                (effect.to.cell, &effect.formula)
                && let Some(value) = after.get(to).filter(|_| effect.to.offset == 0)
            {
                self.found[usize::from(*index)]
                    .get_or_insert_with(|| value.to_le_bytes()[..usize::from(*len)].into());
            }
        }
    }
}

pub type ReadMemory<'a> = &'a dyn Fn(AddrRange) -> Option<Vec<u8>>;

#[derive(Clone, Default)]
pub struct Path {
    steps: Vec<Rc<Step>>,
    /// The registers after the newest step, if that has run.
    end: Known,
}

impl Path {
    pub fn new(newest: Step, end: Known) -> Self {
        Self { steps: vec![newest.into()], end }
    }

    pub fn steps(&self) -> &[Rc<Step>] {
        &self.steps
    }

    pub fn oldest(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }

    pub fn add_older(&mut self, step: impl Into<Rc<Step>>) {
        self.steps.push(step.into());
    }

    /// The registers after step `index`.
    pub fn after(&self, index: usize) -> &Known {
        index.checked_sub(1).map_or(&self.end, |newer| &self.steps[newer].before)
    }

    /// How many stores to `range` there are from step `index` on.
    pub fn stores_since(&self, index: usize, range: AddrRange) -> usize {
        let touches = |step: &&Rc<Step>| step.stores().any(|(_, it)| it.is_some_and(|it| it.overlaps(range)));
        self.steps[..=index].iter().filter(touches).count()
    }

    /// The same path with all that follows from its registers, and from `memory` as it is at its end.
    /// `None` if the registers show that the thread cannot have come this way.
    pub fn inferred(&self, memory: ReadMemory) -> Option<Self> {
        let mut path = self.clone();
        if !(path.pass(None) && path.pass(None)) {
            return None;
        }
        // Memory may have changed since, so it is never a reason to rule a path out.
        path.pass(Some(memory));
        path.pass(Some(memory));
        Some(path)
    }

    /// Backwards, then forwards. Tells whether all agreed.
    fn pass(&mut self, memory: Option<ReadMemory>) -> bool {
        let worked_out: Vec<usize> =
            (0..self.steps.len()).filter(|&index| !self.steps[index].was_seen).collect();
        let mut agrees = true;
        for &index in worked_out.iter().filter(|&&index| index > 0 || self.end != Known::default()) {
            let after = *self.after(index);
            let step = Rc::make_mut(&mut self.steps[index]);
            agrees &= step.undo(&after);
            step.recall_load(&after);
        }
        for &index in worked_out.iter().rev() {
            memory.inspect(|memory| self.read_loads(index, memory));
            if index > 0 && !self.steps[index - 1].was_seen {
                let step = self.steps[index].clone();
                let after = &mut Rc::make_mut(&mut self.steps[index - 1]).before;
                for number in 0..32 {
                    agrees &= after.learn(number, step.outcome(number));
                }
            }
        }
        agrees
    }

    fn read_loads(&mut self, index: usize, memory: ReadMemory) {
        let step = self.steps[index].clone();
        for (access, number) in step.operation.accesses.iter().zip(0..) {
            let is_unchanged = |&range: &AddrRange| {
                self.stores_since(index, range) == 0
                    && !self.steps[..index].iter().any(|step| step.is_opaque())
            };
            if access.reads && step.found[usize::from(number)].is_none() {
                let found = step.access(number).filter(is_unchanged).and_then(memory);
                Rc::make_mut(&mut self.steps[index]).found[usize::from(number)] = found;
            }
        }
    }
}
