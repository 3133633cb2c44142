//! Just enough of an assembler for BPF: 64-bit operations, loads, stores, calls and forward jumps.
//!
//! Each method appends an instruction or a few, and returns the assembler so that calls can be chained. Jumps are
//! patched by [`Assembler::finish`]. The caller must place every label that it jumps to, and must emit no code that
//! nothing leads to, since the verifier refuses that.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Register(u8);

pub const R0: Register = Register(0);
pub const R1: Register = Register(1);
pub const R2: Register = Register(2);
pub const R3: Register = Register(3);
pub const R4: Register = Register(4);
pub const R5: Register = Register(5);
/// `R6` to `R9` survive calls, and are named for what a trap's program keeps in them.
pub const RECORD: Register = Register(6);
pub const CELL: Register = Register(7);
pub const SPARE: Register = Register(8);
pub const CONTEXT: Register = Register(9);
pub const FRAME: Register = Register(10);

#[derive(Clone, Copy)]
pub enum Alu {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Divide = 0x30,
    Or = 0x40,
    And = 0x50,
    Left = 0x60,
    Right = 0x70,
    Remainder = 0x90,
    Xor = 0xa0,
    Move = 0xb0,
    SignedRight = 0xc0,
}

/// The conditions of jumps. `Above`, `AtLeast`, `Below` and `AtMost` are unsigned.
#[derive(Clone, Copy)]
pub enum Test {
    Equal = 0x10,
    Above = 0x20,
    AtLeast = 0x30,
    AnyBit = 0x40,
    NotEqual = 0x50,
    Greater = 0x60,
    GreaterOrEqual = 0x70,
    Below = 0xa0,
    AtMost = 0xb0,
    Less = 0xc0,
    LessOrEqual = 0xd0,
}

/// The kernel's helper functions, by their numbers in `enum bpf_func_id`.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    Time = 5,
    Cpu = 8,
    Thread = 14,
    Comm = 16,
    TaskAddress = 35,
    Stack = 67,
    ReadUser = 112,
    ReadKernel = 113,
    SignalThread = 117,
    ThreadInNamespace = 120,
    RingOutput = 130,
    RingReserve = 131,
    RingSubmit = 132,
    RingQuery = 134,
    CurrentTask = 158,
    Cookie = 174,
    TaskRegisters = 175,
}

/// The second operand of an instruction: a register, or an immediate that is sign-extended.
#[derive(Clone, Copy)]
pub enum Argument {
    Register(Register),
    Immediate(i32),
}

impl From<Register> for Argument {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Argument {
    fn from(value: i32) -> Self {
        Self::Immediate(value)
    }
}

#[derive(Clone, Copy)]
pub struct Label(usize);

#[derive(Default)]
pub struct Assembler {
    code: Vec<u64>,
    labels: Vec<usize>,
    jumps: Vec<(usize, Label)>,
}

/// The byte offset of a word index.
pub fn word(index: usize) -> i16 {
    index as i16 * 8
}

impl Assembler {
    fn raw(&mut self, opcode: u8, to: Register, from: u8, offset: i16, immediate: i32) -> &mut Self {
        let head = u64::from(opcode) | u64::from(to.0 | from << 4) << 8;
        self.code.push(head | u64::from(offset as u16) << 16 | u64::from(immediate as u32) << 32);
        self
    }

    fn with_source(&mut self, opcode: u8, destination: Register, source: Argument) -> &mut Self {
        match source {
            Argument::Register(register) => self.raw(opcode | 0x08, destination, register.0, 0, 0),
            Argument::Immediate(value) => self.raw(opcode, destination, 0, 0, value),
        }
    }

    pub fn alu(&mut self, op: Alu, destination: Register, source: impl Into<Argument>) -> &mut Self {
        self.with_source(0x07 | op as u8, destination, source.into())
    }

    pub fn set(&mut self, destination: Register, source: impl Into<Argument>) -> &mut Self {
        self.alu(Alu::Move, destination, source)
    }

    /// `destination = base + offset`.
    pub fn address(&mut self, destination: Register, base: Register, offset: i16) -> &mut Self {
        self.set(destination, base).alu(Alu::Add, destination, i32::from(offset))
    }

    pub fn constant(&mut self, destination: Register, value: u64) -> &mut Self {
        self.raw(0x18, destination, 0, 0, value as i32).raw(0, R0, 0, 0, (value >> 32) as i32)
    }

    pub fn map(&mut self, destination: Register, fd: i32) -> &mut Self {
        self.raw(0x18, destination, 1, 0, fd).raw(0, R0, 0, 0, 0)
    }

    pub fn load(&mut self, destination: Register, base: Register, offset: i16) -> &mut Self {
        self.raw(0x79, destination, base.0, offset, 0)
    }

    pub fn load_byte(&mut self, destination: Register, base: Register, offset: i16) -> &mut Self {
        self.raw(0x71, destination, base.0, offset, 0)
    }

    pub fn store(&mut self, base: Register, offset: i16, source: impl Into<Argument>) -> &mut Self {
        match source.into() {
            Argument::Register(register) => self.raw(0x7b, base, register.0, offset, 0),
            Argument::Immediate(value) => self.raw(0x7a, base, 0, offset, value),
        }
    }

    /// Combines a word of memory with `source`, through `R5`.
    pub fn update(&mut self, op: Alu, base: Register, offset: i16, source: i32) -> &mut Self {
        self.load(R5, base, offset).alu(op, R5, source).store(base, offset, R5)
    }

    pub fn atomic_add(&mut self, base: Register, offset: i16, source: Register) -> &mut Self {
        self.raw(0xdb, base, source.0, offset, 0)
    }

    /// Adds `source` atomically to a word of memory, and leaves in `source` what the word held before.
    pub fn fetch_and_add(&mut self, base: Register, offset: i16, source: Register) -> &mut Self {
        self.raw(0xdb, base, source.0, offset, 1)
    }

    pub fn call(&mut self, helper: Helper) -> &mut Self {
        self.raw(0x85, R0, 0, 0, helper as i32)
    }

    pub fn exit(&mut self) -> &mut Self {
        self.raw(0x95, R0, 0, 0, 0)
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() - 1)
    }

    pub fn place(&mut self, label: Label) -> &mut Self {
        self.labels[label.0] = self.code.len();
        self
    }

    pub fn jump(&mut self, target: Label) -> &mut Self {
        self.jumps.push((self.code.len(), target));
        self.raw(0x05, R0, 0, 0, 0)
    }

    pub fn jump_if(
        &mut self,
        left: Register,
        test: Test,
        right: impl Into<Argument>,
        to: Label,
    ) -> &mut Self {
        self.jumps.push((self.code.len(), to));
        self.with_source(0x05 | test as u8, left, right.into())
    }

    /// Jumps to `to` if a word of memory has none of the bits of `mask`. This changes `R0`.
    pub fn jump_unless_any(&mut self, base: Register, offset: i16, mask: i32, to: Label) -> &mut Self {
        self.load(R0, base, offset).alu(Alu::And, R0, mask).jump_if(R0, Test::Equal, 0, to)
    }

    /// Leaves in `R0` the entry of an array map whose index is in `R0`.
    pub fn lookup(&mut self, fd: i32, missing: Label) -> &mut Self {
        self.store(FRAME, -8, R0).map(R1, fd).address(R2, FRAME, -8).call(Helper::MapLookup);
        self.jump_if(R0, Test::Equal, 0, missing)
    }

    pub fn finish(mut self) -> Vec<u64> {
        for (at, target) in self.jumps {
            self.code[at] |= u64::from((self.labels[target.0] - at - 1) as u16) << 16;
        }
        self.code
    }
}
