//! Decodes loads, stores, moves, sums, compares and branches into operations. Of any other instruction
//! only the register that it may write is known.

use super::STACK_POINTER;
use super::decode::Word;
use crate::arch::{AddressForm, Cell, Control, Formula, Lane, Lanes, MemoryAccess, Operation};
use crate::model::Addr;

/// No address here is relative to the thread pointer.
pub const THREAD_BASE: Option<u8> = None;
const LINK: u8 = 30;

/// The operations of `code`, which lies at `start`.
pub fn operations(code: &[u8], start: Addr) -> impl Iterator<Item = Operation> {
    code.as_chunks().0.iter().zip(0..).map(move |(bytes, index)| {
        let operation = Operation { addr: start + 4 * index, len: 4, ..Operation::default() };
        Builder { word: Word(u32::from_le_bytes(*bytes)), operation }.build()
    })
}

struct Builder {
    word: Word,
    operation: Operation,
}

impl Builder {
    fn build(mut self) -> Operation {
        match self.word.bits(25, 4) {
            0b1000 | 0b1001 => self.with_immediate(),
            0b1010 | 0b1011 => self.branch(),
            0b0101 | 0b1101 => self.with_registers(),
            0b0111 | 0b1111 => self.vector(),
            group if group & 0b0101 == 0b0100 => self.load_or_store(),
            _ => self.operation.control = Control::Trap,
        }
        self.operation
    }

    fn width(&self) -> u8 {
        4 << self.word.bits(31, 1)
    }

    /// The register whose number is at bit `low`, unless it is the zero register.
    fn source(&self, low: u32) -> Option<Lane> {
        self.word.register(low).map(|number| Lane::low(Cell::General(number), self.width()))
    }

    fn mix(&self, lows: &[u32]) -> Formula {
        let inputs: Lanes = lows.iter().filter_map(|&low| self.source(low)).collect();
        if inputs.is_empty() { Formula::Constant(0) } else { Formula::Mix(inputs) }
    }

    fn result(&mut self, formula: Formula) {
        self.source(0).into_iter().for_each(|to| self.operation.set_extended(to, formula.clone(), 8, false));
    }

    /// With the result of a sum, for which register 31 is the stack pointer unless it sets the flags.
    fn sum(&mut self, formula: Formula, inputs: &[u32]) {
        match self.word.bits(29, 1) {
            1 => self.operation.set(Lane::FLAGS, self.mix(inputs)),
            _ if self.word.register(0).is_none() => {
                return self.operation.set(Lane::general(STACK_POINTER), formula);
            }
            _ => {}
        }
        self.result(formula);
    }

    fn with_immediate(&mut self) {
        let (word, pc) = (self.word, self.operation.addr.get());
        match (word.bits(23, 3), word.bits(29, 2)) {
            (0 | 1, low) => {
                let offset = word.signed(5, 19) << 2 | u64::from(low);
                let value = if word.bits(31, 1) == 1 {
                    (pc & !0xfff).wrapping_add(offset << 12)
                } else {
                    pc.wrapping_add(offset)
                };
                word.register(0)
                    .into_iter()
                    .for_each(|to| self.operation.set(Lane::general(to), Formula::Constant(value)));
            }
            (2, kind) => {
                let amount = u64::from(word.bits(10, 12)) << (12 * word.bits(22, 1));
                let amount = if kind >= 2 { amount.wrapping_neg() } else { amount };
                self.sum(Formula::offset(word.bits(5, 5) as u8, amount), &[5]);
            }
            // What a logical immediate spells is not worked out.
            (4, _) if word.register(5).is_none() => self.result(Formula::Mix(Lanes::new())),
            (4, kind) => {
                (kind == 3).then(|| self.operation.set(Lane::FLAGS, self.mix(&[5])));
                self.result(self.mix(&[5]));
            }
            (5, kind) => {
                let (half, value) = (word.bits(21, 2) as u8, u64::from(word.bits(5, 16)));
                match (kind, self.source(0)) {
                    (3, Some(to)) => self.operation.set(to.part(2 * half, 2), Formula::Constant(value)),
                    (0, _) => self.result(Formula::Constant(!(value << (16 * half)))),
                    _ => self.result(Formula::Constant(value << (16 * half))),
                }
            }
            (6, kind) => self.bit_field(kind),
            _ => self.result(self.mix(&[5, 16])),
        }
    }

    fn bit_field(&mut self, kind: u32) {
        let (rotation, top, bits) =
            (self.word.bits(16, 6), self.word.bits(10, 6), 8 * u32::from(self.width()));
        match (kind, self.source(0).zip(self.source(5))) {
            (1, _) => self.result(self.mix(&[0, 5])),
            (_, Some((to, from))) if rotation == 0 && top % 8 == 7 && (kind == 2 || to.len == 8) => {
                let len = (top / 8 + 1) as u8;
                self.operation.set_extended(to.part(0, len), Formula::Copy(from.part(0, len)), 8, kind == 0);
            }
            (2, Some(_)) if top + 1 == rotation => {
                let (index, shift) = (self.word.register(5), (bits - rotation) as u8);
                self.result(Formula::Sum(AddressForm { index, shift, ..AddressForm::default() }));
            }
            _ => self.result(self.mix(&[5])),
        }
    }

    fn with_registers(&mut self) {
        let (word, both) = (self.word, self.mix(&[5, 16]));
        let (index, amount) = (word.register(16), word.bits(10, 6) as u8);
        match (word.bits(24, 5), word.bits(21, 3)) {
            (0b01010, 0) if word.bits(29, 2) == 1 && word.register(5).is_none() && amount == 0 => {
                self.result(self.source(16).map_or(Formula::Constant(0), Formula::Copy));
            }
            (0b01010, _) => {
                (word.bits(29, 2) == 3).then(|| self.operation.set(Lane::FLAGS, both.clone()));
                self.result(both);
            }
            (0b01011, 0) if word.bits(30, 1) == 0 => {
                self.sum(
                    Formula::Sum(AddressForm {
                        base: word.register(5),
                        index,
                        shift: amount,
                        ..Default::default()
                    }),
                    &[5, 16],
                );
            }
            (0b01011, 1) if word.bits(30, 1) == 0 && word.bits(14, 1) == 1 => {
                let narrow_index_signed = (word.bits(13, 1) == 0).then_some(word.bits(15, 1) == 1);
                let base = Some(word.bits(5, 5) as u8);
                self.sum(
                    Formula::Sum(AddressForm {
                        base,
                        index,
                        shift: amount % 8,
                        narrow_index_signed,
                        displacement: 0,
                    }),
                    &[5, 16],
                );
            }
            (0b01011, _) => self.sum(both, &[5, 16]),
            (0b11010, 2) => {
                let compared =
                    self.source(5).into_iter().chain(self.source(16).filter(|_| word.bits(11, 1) == 0));
                self.operation.set(Lane::FLAGS, Formula::Mix(compared.chain([Lane::FLAGS]).collect()));
            }
            (0b11010, 4) => match (self.source(5), self.source(16)) {
                (Some(a), Some(b)) if word.bits(30, 1) == 0 && word.bits(10, 1) == 0 => {
                    self.result(Formula::Either(a, b))
                }
                (a, b) => self.result(Formula::Mix(a.into_iter().chain(b).chain([Lane::FLAGS]).collect())),
            },
            (0b11010, 6) if word.bits(30, 1) == 1 => self.result(self.mix(&[5])),
            (0b11011, _) => self.result(self.mix(&[5, 16, 10])),
            _ => self.result(both),
        }
    }

    fn branch(&mut self) {
        let word = self.word;
        let to = |bits| self.operation.addr.wrapping_add(word.signed(5, bits) << 2);
        let whole = |low| Vec::from_iter(word.register(low).map(Lane::general));
        let far = Some(self.operation.addr.wrapping_add(word.signed(0, 26) << 2));
        let (control, subject) = match (word.bits(25, 7), word.bits(21, 3)) {
            (0b000_1010 | 0b000_1011, _) => (Control::Jump(far), vec![]),
            (0b100_1010 | 0b100_1011, _) => (Control::Call(far), vec![]),
            (0b010_1010, _) => (Control::Branch(to(19)), vec![Lane::FLAGS]),
            (0b001_1010 | 0b101_1010, _) => (Control::Branch(to(19)), Vec::from_iter(self.source(0))),
            (0b001_1011 | 0b101_1011, _) => (Control::Branch(to(14)), Vec::from_iter(self.source(0))),
            (0b110_1011, 0) => (Control::Jump(None), whole(5)),
            (0b110_1011, 1) => (Control::Call(None), whole(5)),
            (0b110_1011, _) => (Control::Return, vec![Lane::general(word.register(5).unwrap_or(LINK))]),
            (0b110_1010, 0) if word.bits(24, 1) == 0 => (Control::SystemCall, vec![]),
            _ if word.bits(24, 1) == 0 => (Control::Trap, vec![]),
            _ => {
                // A system register's value, which may be the thread pointer.
                (word.bits(21, 1) == 1).then(|| self.result(Formula::Mix(Lanes::new())));
                (Control::Next, vec![])
            }
        };
        if let Control::Call(_) = control {
            self.operation.set(Lane::general(LINK), Formula::Constant(self.operation.next().get()));
        }
        (self.operation.control, self.operation.subject) = (control, subject.into());
    }

    fn vector(&mut self) {
        let (word, width) = (self.word, self.width());
        let vector = |low, len| Lane::low(Cell::Vector(word.bits(low, 5) as u8), len);
        match word.0 & 0x7fbf_fc00 {
            0x1e26_0000 => self.result(Formula::Copy(vector(5, width))),
            0x1e27_0000 => {
                let value = self.source(5).map_or(Formula::Constant(0), Formula::Copy);
                self.operation.set_extended(vector(0, width), value, 16, false);
            }
            _ if word.0 & 0x9ff8_0400 == 0x0f00_0400 => {
                self.operation.set(vector(0, 16), Formula::Constant(0))
            }
            _ => {
                for to in [vector(0, 16), Lane::FLAGS].into_iter().chain(word.register(0).map(Lane::general))
                {
                    self.operation.set(to, Formula::Mix(Lanes::new()));
                }
            }
        }
    }

    fn load_or_store(&mut self) {
        let word = self.word;
        let (operands, is_vector) = (word.operands(self.operation.addr.get()), word.bits(26, 1) == 1);
        let signed = match word.bits(27, 3) {
            0b111 => {
                !is_vector
                    && word.bits(23, 1) == 1
                    && (word.bits(24, 1) == 1 || word.bits(21, 1) == 0 || word.bits(10, 2) == 2)
            }
            0b101 => !is_vector && word.bits(30, 1) == 1,
            _ => false,
        };
        for ((operand, low), index) in operands.iter().zip([0, 10]).zip(0..) {
            let (width, address, reads, writes) =
                (operand.width as u8, operand.address, operand.reads, operand.writes);
            self.operation.accesses.push(MemoryAccess { address, width, reads, writes });
            let memory = Lane::low(Cell::Memory(index), width);
            let cell = if is_vector {
                Some(Cell::Vector(word.bits(low, 5) as u8))
            } else {
                word.register(low).map(Cell::General)
            };
            let register = cell.map(|cell| Lane::low(cell, width));
            match (reads, writes, register) {
                (true, false, Some(to)) => {
                    self.operation.set_extended(
                        to,
                        Formula::Copy(memory),
                        if is_vector { 16 } else { 8 },
                        signed,
                    );
                }
                (false, true, _) => {
                    self.operation.set(memory, register.map_or(Formula::Constant(0), Formula::Copy))
                }
                (true, true, _) => {
                    let inputs = word.register(16).map(Lane::general).into_iter().chain([memory]);
                    self.operation.set(memory, Formula::Mix(inputs.collect()));
                    for to in [0, 16].into_iter().filter_map(|low| word.register(low)) {
                        self.operation.set(Lane::general(to), Formula::Mix(Lanes::new()));
                    }
                }
                _ => {}
            }
        }
        let step = match word.bits(27, 3) {
            0b101 if word.bits(23, 1) == 1 => {
                operands.first().map(|it| word.signed(15, 7).wrapping_mul(it.width))
            }
            0b111 if word.bits(24, 1) == 0 && word.bits(21, 1) == 0 && word.bits(10, 1) == 1 => {
                Some(word.signed(12, 9))
            }
            _ => None,
        };
        if let Some(step) = step {
            let base = word.bits(5, 5) as u8;
            self.operation.set(Lane::general(base), Formula::offset(base, step));
        }
    }
}
