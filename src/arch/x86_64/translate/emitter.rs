//! Writes the machine code of a translation, and keeps its origins in step.
//!
//! Registers go by their numbers in instructions here. No method changes the flags unless it says so, and none touches
//! the program's stack. The context is reached relative to `rip`, and the shadow through `gs`.

use crate::arch::{Link, OpenRecord, Origin, Stage, Translation};
use crate::model::Addr;
use crate::sys::check_code::context;
use iced_x86::{Encoder, Instruction, Register, UsedMemory};

pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const RDX: u8 = 2;
pub const RSP: u8 = 4;

pub const LOAD: &[u8] = &[0x8b];
pub const STORE: &[u8] = &[0x89];
pub const LEA: &[u8] = &[0x8d];
pub const JUMP: &[u8] = &[0xe9];
pub const TRAP: u8 = 0xcc;
/// `jrcxz`, which is followed by one byte of displacement.
pub const IF_RCX_IS_ZERO: u8 = 0xe3;
/// The prefixes for a 32-bit address, and for that in the segment `gs`.
const NARROW: &[u8] = &[0x67];
const IN_SHADOW: &[u8] = &[0x65, 0x67];

/// The sum `base + (index << shift) + displacement`.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub shift: u8,
    pub displacement: u64,
}

pub fn number(register: Register) -> Option<u8> {
    register.is_gpr().then(|| register.full_register().number() as u8)
}

impl Sum {
    pub fn of(memory: &UsedMemory) -> Self {
        let (base, index) = (number(memory.base()), number(memory.index()));
        Self {
            base,
            index,
            shift: memory.scale().trailing_zeros() as u8,
            displacement: memory.displacement(),
        }
    }

    pub fn at(base: u8) -> Self {
        Self { base: Some(base), ..Self::default() }
    }

    pub fn both(base: u8, index: u8) -> Self {
        Self { index: Some(index), ..Self::at(base) }
    }

    pub fn plus(self, offset: u64) -> Self {
        Self { displacement: self.displacement.wrapping_add(offset), ..self }
    }

    pub fn uses(self, register: u8) -> bool {
        [self.base, self.index].contains(&Some(register))
    }
}

pub struct Emitter {
    /// The offset in the arena at which the code will lie.
    start: u32,
    pub made: Translation,
    /// The origin that holds here.
    now: Origin,
    /// The displacements that are to lead to a 64-bit constant, which follows the code.
    literals: Vec<(u32, u64)>,
    /// In traced code: the record that is open for a thread at the present instruction, and at the next one.
    pub open: Option<[(Addr, OpenRecord); 2]>,
    encoder: Encoder,
}

impl Emitter {
    pub fn new(start: u32) -> Self {
        let now = Origin { offset: start, pc: Addr::NULL, saved: 0, stage: Stage::Arriving, record: None };
        Self {
            start,
            made: Translation::default(),
            now,
            literals: Vec::new(),
            open: None,
            encoder: Encoder::new(64),
        }
    }

    pub fn here(&self) -> u32 {
        self.start + self.made.code.len() as u32
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.made.code.extend_from_slice(bytes);
    }

    pub fn origin(&self) -> Origin {
        self.now
    }

    pub fn set_origin(&mut self, origin: Origin) {
        let record = self.open.iter().flatten().find(|(pc, _)| *pc == origin.pc).map(|&(_, record)| record);
        self.now = Origin { offset: self.here(), record, ..origin };
        self.made.origins.pop_if(|last| last.offset == self.now.offset);
        self.made.origins.push(self.now);
    }

    /// Says that from here on the thread stands at `pc`.
    pub fn stand(&mut self, pc: Addr, stage: Stage) {
        self.set_origin(Origin { pc, stage, ..self.now });
    }

    /// Writes code that has a stage of its own.
    pub fn in_stage(&mut self, stage: Stage, write: impl FnOnce(&mut Self)) {
        let before = self.now;
        self.stand(before.pc, stage);
        write(self);
        self.set_origin(before);
    }

    /// An instruction with a register and an operand in memory. With `is_wide`, it works on 64 bits.
    pub fn with_memory(&mut self, (prefixes, is_wide): (&[u8], bool), opcode: &[u8], register: u8, sum: Sum) {
        const NO_INDEX: u8 = 4;
        const NO_BASE: u8 = 5;
        let (base, index) = (sum.base.unwrap_or(NO_BASE), sum.index.unwrap_or(NO_INDEX));
        let displacement = sum.displacement as i32;
        let (mode, len) = match sum.base {
            None => (0, 4),
            _ if i8::try_from(displacement).is_ok() => (1, 1),
            _ => (2, 4),
        };
        self.bytes(prefixes);
        let extension = u8::from(is_wide) << 3 | register >> 3 << 2 | index >> 3 << 1 | base >> 3;
        if extension != 0 {
            self.bytes(&[0x40 | extension]);
        }
        self.bytes(opcode);
        self.bytes(&[mode << 6 | (register & 7) << 3 | 4, sum.shift << 6 | (index & 7) << 3 | base & 7]);
        self.bytes(&displacement.to_le_bytes()[..len]);
    }

    /// A 64-bit instruction with a register and an operand in memory.
    pub fn wide(&mut self, opcode: &[u8], register: u8, sum: Sum) {
        self.with_memory((&[], true), opcode, register, sum);
    }

    /// Loads the low 32 bits of `sum`.
    pub fn narrow_sum(&mut self, register: u8, sum: Sum) {
        self.with_memory((NARROW, false), LEA, register, sum);
    }

    /// Loads the marks of the bytes at `sum` into rcx. `len` is rounded up to 1, 2, 4 or 8.
    pub fn load_marks(&mut self, sum: Sum, len: u64) {
        let opcode: &[u8] = if len <= 2 { &[0x0f, 0xb5 + len as u8] } else { LOAD };
        self.with_memory((IN_SHADOW, len > 4), opcode, RCX, sum);
    }

    /// Appends `opcode`, and a displacement to `offset` that `then` more bytes of the instruction follow.
    pub fn relative(&mut self, opcode: &[u8], offset: u32, then: &[u8]) {
        self.bytes(opcode);
        self.bytes(&offset.wrapping_sub(self.here() + 4 + then.len() as u32).to_le_bytes());
        self.bytes(then);
    }

    /// A 64-bit instruction with a register and the word at `offset`.
    pub fn with_field(&mut self, opcode: &[u8], register: u8, offset: u32) {
        self.bytes(&[0x48 | register >> 3 << 2]);
        self.bytes(opcode);
        self.relative(&[(register & 7) << 3 | 5], offset, &[]);
    }

    pub fn set_field(&mut self, offset: u32, value: u32) {
        self.relative(&[0x48, 0xc7, 0x05], offset, &value.to_le_bytes());
    }

    pub fn constant(&mut self, register: u8, value: u64) {
        self.bytes(&[0x48 | register >> 3, 0xb8 | register & 7]);
        self.bytes(&value.to_le_bytes());
    }

    /// Updates the copy of rcx, after an instruction that has written it. The context always has that register: to store
    /// it before each check and load it afterwards would make every check wait for the one before.
    pub fn copy_rcx(&mut self) {
        self.with_field(STORE, RCX, context::SAVED + 8 * u32::from(RCX));
    }

    /// Puts a register's value in the context, so that the register can be used.
    pub fn save(&mut self, register: u8) {
        if register != RCX {
            self.with_field(STORE, register, context::SAVED + 8 * u32::from(register));
        }
        self.set_origin(Origin { saved: self.now.saved | 1 << register, ..self.now });
    }

    /// Gives every saved register its value back.
    pub fn restore(&mut self) {
        let saved = self.now.saved;
        for register in (0..16).filter(|register| saved >> register & 1 == 1) {
            self.with_field(LOAD, register, context::SAVED + 8 * u32::from(register));
        }
        self.set_origin(Origin { saved: 0, ..self.now });
    }

    /// Calls one of the arena's routines, on their own stack.
    pub fn call(&mut self, routine: u32) {
        self.in_stage(Stage::Calling(routine), |code| {
            let stack_pointer = context::SAVED + 8 * u32::from(RSP);
            code.with_field(STORE, RSP, stack_pointer);
            code.with_field(LEA, RSP, context::OWN_STACK);
            code.relative(&[0xe8], routine, &[]);
            code.with_field(LOAD, RSP, stack_pointer);
        });
    }

    /// Appends a jump whose target is given later, by [`land`](Self::land).
    pub fn jump_ahead(&mut self, opcode: &[u8]) -> u32 {
        self.relative(opcode, 0, &[]);
        self.here() - 4
    }

    /// Makes the displacement at the offset `at` lead here.
    pub fn land(&mut self, at: u32) {
        let displacement = self.here().wrapping_sub(at + 4);
        self.made.code[(at - self.start) as usize..][..4].copy_from_slice(&displacement.to_le_bytes());
    }

    /// A direct branch to the translation of `target`.
    pub fn branch(&mut self, opcode: &[u8], target: Addr) {
        let at = self.jump_ahead(opcode);
        self.made.links.push(Link { target, at, trap: 0 });
    }

    /// Pushes `value` in one instruction.
    pub fn push(&mut self, value: u64) {
        let at = self.jump_ahead(&[0xff, 0x35]);
        self.literals.push((at, value));
    }

    /// Encodes an instruction, whose operands may be relative to `rip` only within the arena. Returns false if it
    /// cannot be.
    pub fn encode(&mut self, instruction: &Instruction) -> bool {
        let is_encoded = self.encoder.encode(instruction, self.here().into()).is_ok();
        let bytes = self.encoder.take_buffer();
        self.bytes(if is_encoded { &bytes } else { &[] });
        is_encoded
    }

    /// Appends the traps of the direct branches, and the constants.
    pub fn finish(mut self) -> Translation {
        for index in 0..self.made.links.len() {
            let Link { target, at, .. } = self.made.links[index];
            self.land(at);
            self.made.links[index].trap = self.here();
            self.set_origin(Origin { pc: target, saved: 0, stage: Stage::Unlinked, ..self.now });
            self.bytes(&[TRAP]);
        }
        for (at, value) in std::mem::take(&mut self.literals) {
            self.land(at);
            self.bytes(&value.to_le_bytes());
        }
        self.made.origins.pop_if(|last| last.offset == self.start + self.made.code.len() as u32);
        self.made
    }
}
