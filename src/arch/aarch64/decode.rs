//! Decodes loads and stores. The trap comes before the instruction, so the value that it will
//! write can only come from its registers.

use crate::arch::{AddressForm, Combine, Instruction, MemoryOperand, Operand};
use crate::model::Addr;
use smallvec::{SmallVec, smallvec};
use yaxpeax_arch::{Decoder, U8Reader};

/// As a data register, number 31 is zero; as a base, the stack pointer.
const ZERO: u8 = 31;

type Operands = SmallVec<[MemoryOperand; 2]>;

/// The instructions that may have caused a data trap reported at `pc`: here, only the one there.
pub fn accessor(code: &[u8], start: Addr, _aligned: bool, pc: Addr) -> Vec<Instruction> {
    instruction_at(code, start, pc).into_iter().collect()
}

/// The instruction at `pc`, in `code` that lies at `start`.
pub fn instruction_at(code: &[u8], start: Addr, pc: Addr) -> Option<Instruction> {
    let bytes = code.get((pc - start) as usize..)?.first_chunk::<4>()?;
    let word = Word(u32::from_le_bytes(*bytes));
    let decoded = yaxpeax_arm::armv8::a64::InstDecoder::default().decode(&mut U8Reader::new(bytes));
    Some(Instruction {
        addr: pc,
        text: decoded
            .map_or_else(|_| format!(".inst {:#010x}", word.0), |decoded| decoded.to_string())
            .into(),
        operands: word.operands(pc.get()),
        repeat: None,
        exclusive: word.bits(23, 7) == 0b001_0000 && (word.bits(21, 1) == 0 || word.bits(31, 1) == 1),
        moves_stack: false,
        // No store is a branch here, and no other instruction is asked.
        next: Some(pc + 4),
        adds: None,
    })
}

/// A call touches no memory here.
pub fn first_call_of(_code: &[u8], _start: Addr, _pc: Addr) -> Option<Instruction> {
    None
}

/// Only loads and stores are decoded here, so it is not known when a register stops changing.
pub fn settled_from(_code: &[u8], _start: u64, _register: u8) -> Option<u64> {
    None
}

/// For a function that only returns the thread pointer plus a constant, that constant.
pub fn thread_offset_returned(code: &[u8]) -> Option<u64> {
    const READ_THREAD_POINTER: u32 = 0xd53b_d040;
    let mut words = code.as_chunks().0.iter().take(4).map(|bytes| Word(u32::from_le_bytes(*bytes)));
    words.find(|word| word.0 == READ_THREAD_POINTER)?;
    let subtraction = words.next().filter(|word| word.0 & 0xffc0_03ff == 0xd100_0000)?;
    Some(u64::from(subtraction.bits(10, 12)).wrapping_neg())
}

#[derive(Clone, Copy)]
pub(super) struct Word(pub u32);

impl Word {
    pub(super) fn bits(self, low: u32, count: u32) -> u32 {
        self.0 >> low & ((1 << count) - 1)
    }

    pub(super) fn signed(self, low: u32, count: u32) -> u64 {
        ((self.0 << (32 - low - count)) as i32 >> (32 - count)) as u64
    }

    pub(super) fn register(self, low: u32) -> Option<u8> {
        Some(self.bits(low, 5) as u8).filter(|&number| number != ZERO)
    }

    fn based(self, displacement: u64) -> AddressForm {
        AddressForm { base: Some(self.bits(5, 5) as u8), displacement, ..AddressForm::default() }
    }

    /// A plain load or store of the register whose number is at bit `data`.
    fn plain(self, address: AddressForm, width: u64, loads: bool, data: u32) -> MemoryOperand {
        let source = match self.register(data) {
            _ if self.bits(26, 1) == 1 => Operand::Vector { number: self.bits(data, 5) as u8, offset: 0 },
            Some(number) => Operand::Register { number, shift: 0 },
            None => Operand::Immediate(0),
        };
        MemoryOperand {
            address: Some(address),
            width,
            reads: loads,
            writes: !loads,
            data: (!loads).then_some(source),
            ..MemoryOperand::default()
        }
    }

    fn atomic(self, width: u64, data: Option<Operand>) -> Operands {
        smallvec![MemoryOperand {
            address: Some(self.based(0)),
            width,
            reads: true,
            writes: true,
            data,
            ..MemoryOperand::default()
        }]
    }

    pub(super) fn operands(self, pc: u64) -> Operands {
        let (size, loads) = (1 << self.bits(30, 2), self.bits(22, 1) == 1);
        let unknown = |width, loads: bool| {
            smallvec![MemoryOperand {
                address: None,
                width,
                reads: loads,
                writes: !loads,
                ..MemoryOperand::default()
            }]
        };
        match (self.bits(27, 3), self.bits(26, 1), self.bits(24, 2)) {
            (0b001, 0, 0) => self.ordered(size, loads),
            (0b001, 1, _) => unknown(16, loads),
            (0b011, _, 0) => {
                let address = AddressForm {
                    displacement: pc.wrapping_add(self.signed(5, 19) << 2),
                    ..AddressForm::default()
                };
                smallvec![self.plain(
                    address,
                    if self.bits(26, 1) == 1 { 4 * size } else { 4 << self.bits(30, 1) },
                    true,
                    0
                )]
            }
            (0b011, 0, 1) if self.bits(21, 1) == 0 && self.bits(10, 2) == 0 => {
                smallvec![self.plain(self.based(self.signed(12, 9)), size, self.bits(22, 2) != 0, 0)]
            }
            (0b101, vector, 0 | 1) => {
                let width = if vector == 1 { 4 * size } else { 4 << self.bits(31, 1) };
                let is_post_indexed = self.bits(23, 2) == 1;
                self.pair(
                    if is_post_indexed { 0 } else { self.signed(15, 7).wrapping_mul(width) },
                    width,
                    loads,
                )
            }
            (0b111, _, 0 | 1) => self.single(),
            // `dc zva` clears a whole cache line.
            _ if self.0 & !0x1f == 0xd50b_7420 => unknown(64, false),
            _ => Operands::new(),
        }
    }

    fn pair(self, offset: u64, width: u64, loads: bool) -> Operands {
        smallvec![
            self.plain(self.based(offset), width, loads, 0),
            self.plain(self.based(offset.wrapping_add(width)), width, loads, 10)
        ]
    }

    /// Exclusive, acquire and release, and compare-and-swap.
    fn ordered(self, size: u64, loads: bool) -> Operands {
        match (self.bits(23, 1), self.bits(21, 1), self.bits(31, 1)) {
            (_, 0, _) => smallvec![self.plain(self.based(0), size, loads, 0)],
            (0, _, 1) => self.pair(0, size, loads),
            (0, ..) => self.atomic(8 * size, None),
            _ => self.atomic(
                size,
                Some(Operand::Atomic {
                    number: self.register(0),
                    combine: Combine::IfEqual(self.register(16)),
                }),
            ),
        }
    }

    fn single(self) -> Operands {
        let is_vector = self.bits(26, 1) == 1;
        let scale = if is_vector && self.bits(23, 1) == 1 { 4 } else { self.bits(30, 2) };
        let (width, loads) = (1 << scale, self.bits(22, if is_vector { 1 } else { 2 }) != 0);
        let address = match (self.bits(24, 1), self.bits(21, 1), self.bits(10, 2)) {
            (1, ..) => self.based(u64::from(self.bits(10, 12)) << scale),
            (_, 0, 0b01) => self.based(0),
            (_, 0, _) => self.based(self.signed(12, 9)),
            (_, _, 0b10) => AddressForm {
                index: self.register(16),
                shift: (self.bits(12, 1) * scale) as u8,
                narrow_index_signed: (self.bits(13, 1) == 0).then_some(self.bits(15, 1) == 1),
                ..self.based(0)
            },
            (_, _, 0b00) => return self.read_modify_write(width),
            // An authenticated load, whose base is not yet a plain address.
            _ => {
                return smallvec![MemoryOperand { width, reads: true, ..MemoryOperand::default() }];
            }
        };
        smallvec![self.plain(address, width, loads, 0)]
    }

    fn read_modify_write(self, width: u64) -> Operands {
        let combine = match self.bits(12, 4) {
            0 => Combine::Add,
            1 => Combine::Clear,
            2 => Combine::Toggle,
            3 => Combine::Set,
            operation @ (4 | 6) => Combine::Max { signed: operation == 4 },
            operation @ (5 | 7) => Combine::Min { signed: operation == 5 },
            8 => return self.atomic(width, self.plain(self.based(0), width, false, 16).data),
            12 => return smallvec![self.plain(self.based(0), width, true, 0)],
            _ => return Operands::new(),
        };
        self.atomic(width, Some(Operand::Atomic { number: self.register(16), combine }))
    }
}
