//! The last instructions that a thread ran, newest first, with as much of its registers as is known.
//!
//! A step of a path was either seen by single-stepping, with all its registers, or inferred from the code. For
//! inferred steps, [`CodePath::inferred`] propagates register values backwards and forwards through the
//! instructions' effects, and rules the path out if they contradict each other. The caller proposes the paths.

use crate::arch::{self, AddressForm, Cell, CellWrite, Control, Formula, Lane, Operation};
use crate::model::{Addr, AddrRange, Registers};
use smallvec::SmallVec;
use std::rc::Rc;

/// The general registers by DWARF number, each `None` if its value is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KnownRegisters(pub [Option<u64>; 32]);

impl KnownRegisters {
    pub const NONE: Self = Self([None; 32]);

    /// All of `registers`, with the thread pointer in the slot that `arch` has for it.
    pub fn all(registers: &Registers, thread_pointer: Option<u64>) -> Self {
        let mut known = Self(registers.general.map(Some));
        arch::THREAD_BASE.inspect(|&base| known.0[usize::from(base)] = thread_pointer);
        known
    }

    /// Only the callee-saved registers and the thread pointer, which a call leaves as they were.
    pub fn preserved(self) -> Self {
        Self(std::array::from_fn(|number| if is_preserved(number as u8) { self.0[number] } else { None }))
    }

    pub fn get(&self, number: u8) -> Option<u64> {
        self.0[usize::from(number)]
    }

    pub fn stack_pointer(&self) -> Option<Addr> {
        self.get(arch::STACK_POINTER).map(Addr::new)
    }

    /// The address that `form` gives, if its registers are known.
    pub fn evaluate(&self, form: AddressForm) -> Option<Addr> {
        let mut registers = Registers::default();
        for number in form.base.into_iter().chain(form.index) {
            registers.general[usize::from(number)] = self.get(number)?;
        }
        Some(form.evaluate(&registers))
    }

    /// Sets the register if it was unknown. Returns false if `value` contradicts what was known.
    fn learn(&mut self, number: u8, value: Option<u64>) -> bool {
        value.is_none_or(|value| *self.0[usize::from(number)].get_or_insert(value) == value)
    }
}

/// How much of a step's instruction has been executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    Ran,
    /// A call that has returned, and whose inside is not in the path.
    Skipped,
    /// The step is the newest, and its instruction has faulted or has yet to run.
    Pending,
}

/// One execution of one instruction.
#[derive(Clone, Debug)]
pub struct PathStep {
    pub operation: Rc<Operation>,
    pub execution: Execution,
    pub before: KnownRegisters,
    /// For each of the instruction's memory accesses, the bytes that it has read.
    pub found: SmallVec<[Option<Vec<u8>>; 2]>,
    /// True if the step was seen by single-stepping, and false if it was inferred from the code.
    pub was_seen: bool,
}

fn is_preserved(register: u8) -> bool {
    arch::PRESERVED.contains(&register) || arch::THREAD_BASE == Some(register)
}

fn low_bytes(value: u64, len: u8) -> u64 {
    if len >= 8 { value } else { value & ((1 << (8 * len)) - 1) }
}

/// The number in the first 8 bytes at most.
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl PathStep {
    pub fn new(operation: Rc<Operation>, execution: Execution, before: KnownRegisters) -> Self {
        let found = SmallVec::from_elem(None, operation.accesses.len());
        Self { operation, execution, before, found, was_seen: false }
    }

    /// The bytes of memory access `index`, if the registers of its address are known.
    pub fn access(&self, index: u8) -> Option<AddrRange> {
        let access = self.operation.accesses[usize::from(index)];
        let addr = arch::untagged(self.before.evaluate(access.address?)?);
        Some(AddrRange { addr, len: access.width.into() })
    }

    /// For each store that the step has made: the index of the access, and its bytes if they are known.
    pub fn stores(&self) -> impl Iterator<Item = (u8, Option<AddrRange>)> {
        let accesses = self.operation.accesses.iter().zip(0..);
        let stores = accesses.filter(|(access, _)| access.writes && self.execution == Execution::Ran);
        stores.map(|(_, index)| (index, self.access(index)))
    }

    /// The index and the bytes of the step's first store that is known to overlap `range`.
    pub fn store_to(&self, range: AddrRange) -> Option<(u8, AddrRange)> {
        self.stores().find_map(|(index, bytes)| Some((index, bytes.filter(|bytes| bytes.overlaps(range))?)))
    }

    /// The instruction's effects on one register or memory operand, in order.
    pub fn effects_on(&self, cell: Cell) -> impl Iterator<Item = &CellWrite> {
        self.operation.effects.iter().filter(move |effect| effect.to.cell == cell)
    }

    /// The bytes that the step has read from a lane of memory.
    pub fn loaded(&self, access: u8, lane: Lane) -> Option<&[u8]> {
        self.found[usize::from(access)].as_ref()?.get(lane.offset.into()..lane.end().into())
    }

    /// Whether the step may have written memory that its accesses do not name, as a skipped call, a syscall and a
    /// string instruction may.
    pub fn is_opaque(&self) -> bool {
        let is_vague = self.operation.is_string || self.operation.control == Control::SystemCall;
        self.execution == Execution::Skipped || self.execution == Execution::Ran && is_vague
    }

    /// The value that the instruction has found in `lane`.
    pub fn value(&self, lane: Lane) -> Option<u64> {
        match lane.cell {
            Cell::General(number) => {
                Some(low_bytes(self.before.get(number)?.checked_shr(8 * u32::from(lane.offset))?, lane.len))
            }
            Cell::Memory(access) => self.loaded(access, lane).map(little_endian),
            _ => None,
        }
    }

    /// The value that `formula` puts into `to`, if the inputs are known and it has at most 8 bytes.
    pub fn result(&self, to: Lane, formula: &Formula) -> Option<u64> {
        let value = match formula {
            Formula::Constant(value) => *value,
            Formula::Copy(from) => self.value(*from)?,
            Formula::Sum(form) => self.before.evaluate(*form)?.get(),
            _ => return None,
        };
        (to.len <= 8).then(|| low_bytes(value, to.len))
    }

    /// Whether the step may change the register.
    pub fn changes(&self, number: u8) -> bool {
        if self.execution == Execution::Skipped || self.operation.control == Control::SystemCall {
            return !is_preserved(number);
        }
        self.operation.changes(Cell::General(number))
    }

    /// The value of a register after the step, if the inputs give it.
    fn outcome(&self, number: u8) -> Option<u64> {
        if !self.changes(number) {
            return self.before.get(number);
        }
        let (mut effects, has_run) =
            (self.effects_on(Cell::General(number)), self.execution == Execution::Ran);
        let first = effects.next().filter(|first| has_run && first.to.offset == 0)?;
        let (mut value, mut len) = (self.result(first.to, &first.formula)?, first.to.len);
        for effect in effects {
            let Formula::Extension { signed } = effect.formula else { return None };
            let spare = 64 - 8 * u32::from(len);
            len = effect.to.end();
            value = if signed { low_bytes(((value << spare) as i64 >> spare) as u64, len) } else { value };
        }
        (len == 8).then_some(value)
    }

    /// Infers the registers before the step, and what it has loaded, from the registers after it. Returns false if
    /// they contradict what was known.
    fn undo(&mut self, after: &KnownRegisters) -> bool {
        let mut agrees = true;
        for number in 0..32 {
            agrees &= self.changes(number) || self.before.learn(number, after.get(number));
        }
        if self.execution != Execution::Ran {
            return agrees;
        }
        for effect in &self.operation.effects {
            let Lane { cell: Cell::General(to), offset: 0, len } = effect.to else { continue };
            let Some(value) = after.get(to) else { continue };
            match effect.formula {
                Formula::Copy(Lane { cell: Cell::General(from), .. }) if len == 8 => {
                    agrees &= self.before.learn(from, Some(value));
                }
                Formula::Sum(AddressForm { base: Some(from), index: None, displacement, .. }) if len == 8 => {
                    agrees &= self.before.learn(from, Some(value.wrapping_sub(displacement)));
                }
                Formula::Copy(Lane { cell: Cell::Memory(access), len, .. }) => {
                    self.found[usize::from(access)]
                        .get_or_insert_with(|| value.to_le_bytes()[..len.into()].into());
                }
                _ => {}
            }
        }
        agrees
    }
}

/// Reads the process's memory as it is at the end of a path.
pub type ReadMemory<'a> = &'a dyn Fn(AddrRange) -> Option<Vec<u8>>;

/// Steps are indexed from the newest, which is 0. Only the default path is empty.
#[derive(Clone, Default)]
pub struct CodePath {
    steps: Vec<Rc<PathStep>>,
    /// The registers after the newest step, if that has run.
    end: KnownRegisters,
}

impl CodePath {
    pub fn new(newest: PathStep, end: KnownRegisters) -> Self {
        Self { steps: vec![newest.into()], end }
    }

    pub fn steps(&self) -> &[Rc<PathStep>] {
        &self.steps
    }

    pub fn oldest(&self) -> &PathStep {
        &self.steps[self.steps.len() - 1]
    }

    pub fn add_older(&mut self, step: impl Into<Rc<PathStep>>) {
        self.steps.push(step.into());
    }

    /// The registers after step `index`.
    pub fn after(&self, index: usize) -> &KnownRegisters {
        index.checked_sub(1).map_or(&self.end, |newer| &self.steps[newer].before)
    }

    /// The number of stores to `range` by step `index` and the newer steps.
    pub fn stores_since(&self, index: usize, range: AddrRange) -> usize {
        self.steps[..=index].iter().filter_map(|step| step.store_to(range)).count()
    }

    /// The same path with all the values that follow from its registers and from `memory`. `None` if the registers
    /// show that the thread cannot have come this way.
    pub fn inferred(&self, memory: ReadMemory) -> Option<Self> {
        let mut path = self.clone();
        if !(path.propagate(None) && path.propagate(None)) {
            return None;
        }
        // Memory may have changed since, so it is never a reason to rule a path out.
        path.propagate(Some(memory));
        path.propagate(Some(memory));
        Some(path)
    }

    /// Propagates values backwards along the path, and then forwards. Returns false on a contradiction.
    fn propagate(&mut self, memory: Option<ReadMemory>) -> bool {
        let inferred: Vec<usize> =
            (0..self.steps.len()).filter(|&index| !self.steps[index].was_seen).collect();
        let mut agrees = true;
        for &index in inferred.iter().filter(|&&index| index > 0 || self.end != KnownRegisters::NONE) {
            let after = *self.after(index);
            agrees &= Rc::make_mut(&mut self.steps[index]).undo(&after);
        }
        for &index in inferred.iter().rev() {
            if let Some(memory) = memory {
                self.read_loads(index, memory);
            }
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

    /// Fills in what step `index` has loaded, where no newer step is known to have changed that memory or is
    /// opaque.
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
