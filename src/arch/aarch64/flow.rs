//! Derives the data flow of arm64 instructions, as [`Operation`]s.
//!
//! The operands of loads and stores come from `operands.rs`. Moves, sums, compares and branches are decoded
//! here, by the A64 encoding index in the Arm Architecture Reference Manual. Of most floating-point and
//! vector instructions only the registers that they may write are known. SVE and SME instructions count as
//! traps.

use super::STACK_POINTER;
use super::operands::{RA, RD, RM, RN, Word, words};
use crate::arch::{AddressForm, Cell, Control, Formula, Lane, Lanes, MemoryAccess, Operation};
use crate::model::Addr;

/// On x86-64, the base of an address that is relative to the thread pointer. arm64 has no such addresses.
pub const THREAD_BASE: Option<u8> = None;
const LINK: u8 = 30;

/// The operations of `code`, which lies at the address `start`.
pub fn operations(code: &[u8], start: Addr) -> impl Iterator<Item = Operation> {
    words(code).zip(0..).map(move |(word, index)| {
        let operation = Operation { addr: start + 4 * index, len: 4, ..Operation::default() };
        FlowBuilder { word, operation }.build()
    })
}

/// Fills in the operation of one instruction. There is a method for each top-level encoding group.
struct FlowBuilder {
    word: Word,
    operation: Operation,
}

impl FlowBuilder {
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

    /// The size in bytes of the general registers of a data-processing instruction, by its `sf` bit.
    fn width(&self) -> u8 {
        4 << self.word.bits(31, 1)
    }

    /// The general register in `field`, or `None` for the zero register.
    fn source(&self, field: u32) -> Option<Lane> {
        self.word.register(field).map(|number| Lane::low(Cell::General(number), self.width()))
    }

    /// A mix of the general registers in `fields`, or zero if they are all the zero register.
    fn mix(&self, fields: &[u32]) -> Formula {
        let inputs: Lanes = fields.iter().filter_map(|&field| self.source(field)).collect();
        if inputs.is_empty() { Formula::Constant(0) } else { Formula::Mix(inputs) }
    }

    /// Sets the destination register. A 32-bit result clears the register's upper half.
    fn result(&mut self, formula: Formula) {
        if let Some(to) = self.source(RD) {
            self.operation.set_extended(to, formula, 8, false);
        }
    }

    /// Sets the results of `add` or `sub`. The destination 31 is the stack pointer, unless the instruction
    /// sets the flags.
    fn sum(&mut self, formula: Formula, inputs: &[u32]) {
        if self.word.is_set(29) {
            self.operation.set(Lane::FLAGS, self.mix(inputs));
        } else if self.word.register(RD).is_none() {
            return self.operation.set(Lane::general(STACK_POINTER), formula);
        }
        self.result(formula);
    }

    /// Sets the results of a logical instruction. Of those, only `ands` and `bics` set the flags.
    fn logical(&mut self, formula: Formula) {
        if self.word.bits(29, 2) == 3 {
            self.operation.set(Lane::FLAGS, formula.clone());
        }
        self.result(formula);
    }

    fn with_immediate(&mut self) {
        let (word, pc) = (self.word, self.operation.addr.get());
        match (word.bits(23, 3), word.bits(29, 2)) {
            // `adr`, and `adrp`, which counts in pages.
            (0 | 1, low) => {
                let offset = word.signed(5, 19) << 2 | u64::from(low);
                let (base, offset) = if word.is_set(31) { (pc & !0xfff, offset << 12) } else { (pc, offset) };
                if let Some(to) = word.register(RD) {
                    self.operation.set(Lane::general(to), Formula::Constant(base.wrapping_add(offset)));
                }
            }
            // `add` and `sub`.
            (2, kind) => {
                let amount = u64::from(word.bits(10, 12)) << (12 * word.bits(22, 1));
                let amount = if kind >= 2 { amount.wrapping_neg() } else { amount };
                self.sum(Formula::offset(word.number(RN), amount), &[RN]);
            }
            // A logical instruction. The value of its bitmask immediate is not decoded.
            (4, _) if word.register(RN).is_none() => self.result(Formula::Mix(Lanes::new())),
            (4, _) => self.logical(self.mix(&[RN])),
            // `movk`, `movn` and `movz`.
            (5, kind) => {
                let (half, value) = (word.bits(21, 2) as u8, u64::from(word.bits(5, 16)));
                match (kind, self.source(RD)) {
                    (3, Some(to)) => self.operation.set(to.part(2 * half, 2), Formula::Constant(value)),
                    (0, _) => self.result(Formula::Constant(!(value << (16 * half)))),
                    _ => self.result(Formula::Constant(value << (16 * half))),
                }
            }
            (6, kind) => self.bit_field(kind),
            _ => self.result(self.mix(&[RN, RM])),
        }
    }

    /// Handles `sbfm`, `bfm` and `ubfm`, for which `kind` is 0, 1 and 2. Most extensions and `lsl` are exact.
    fn bit_field(&mut self, kind: u32) {
        let (rotation, top, bits) =
            (self.word.bits(16, 6), self.word.bits(10, 6), 8 * u32::from(self.width()));
        match (kind, self.source(RD).zip(self.source(RN))) {
            (1, _) => self.result(self.mix(&[RD, RN])),
            (_, Some((to, from))) if rotation == 0 && top % 8 == 7 && (kind == 2 || to.len == 8) => {
                let len = (top / 8 + 1) as u8;
                self.operation.set_extended(to.part(0, len), Formula::Copy(from.part(0, len)), 8, kind == 0);
            }
            // A rotation of 32 or more is not a valid encoding for a 32-bit register, but data can look like
            // one.
            (2, Some(_)) if top + 1 == rotation && rotation < bits => {
                let shift = (bits - rotation) as u8;
                self.result(Formula::Sum(AddressForm::indexed(None, self.word.register(RN), shift)));
            }
            _ => self.result(self.mix(&[RN])),
        }
    }

    fn with_registers(&mut self) {
        let (word, both) = (self.word, self.mix(&[RN, RM]));
        let (index, amount) = (word.register(RM), word.bits(10, 6) as u8);
        match (word.bits(24, 5), word.bits(21, 3)) {
            // `mov`, which is `orr` with the zero register.
            (0b01010, 0) if word.bits(29, 2) == 1 && word.register(RN).is_none() && amount == 0 => {
                self.result(self.source(RM).map_or(Formula::Constant(0), Formula::Copy));
            }
            (0b01010, _) => self.logical(both),
            // `add` with a register that is shifted left.
            (0b01011, 0) if !word.is_set(30) => {
                self.sum(Formula::Sum(AddressForm::indexed(word.register(RN), index, amount)), &[RN, RM]);
            }
            // `add` with an extended register of 32 or 64 bits.
            (0b01011, 1) if !word.is_set(30) && word.is_set(14) => {
                self.sum(Formula::Sum(word.extended_index(amount % 8)), &[RN, RM]);
            }
            (0b01011, _) => self.sum(both, &[RN, RM]),
            // `ccmp` and `ccmn`, whose second operand is an immediate if bit 11 is set.
            (0b11010, 2) => {
                let second = if word.is_set(11) { None } else { self.source(RM) };
                let compared = self.source(RN).into_iter().chain(second);
                self.operation.set(Lane::FLAGS, Formula::Mix(compared.chain([Lane::FLAGS]).collect()));
            }
            // `csel`, and its variants that increment, invert or negate.
            (0b11010, 4) => match (self.source(RN), self.source(RM)) {
                (Some(a), Some(b)) if !word.is_set(30) && !word.is_set(10) => {
                    self.result(Formula::Either(a, b))
                }
                (a, b) => self.result(Formula::Mix(a.into_iter().chain(b).chain([Lane::FLAGS]).collect())),
            },
            // An instruction with one source, such as `clz` or `rev`.
            (0b11010, 6) if word.is_set(30) => self.result(self.mix(&[RN])),
            // A multiplication with an addend, such as `madd`.
            (0b11011, _) => self.result(self.mix(&[RN, RM, RA])),
            _ => self.result(both),
        }
    }

    fn branch(&mut self) {
        let word = self.word;
        let to = |bits| self.operation.addr.wrapping_add(word.signed(5, bits) << 2);
        let whole = |field| Vec::from_iter(word.register(field).map(Lane::general));
        let far = Some(self.operation.addr.wrapping_add(word.signed(0, 26) << 2));
        let (control, subject) = match (word.bits(25, 7), word.bits(21, 3)) {
            (0b000_1010 | 0b000_1011, _) => (Control::Jump(far), vec![]),
            (0b100_1010 | 0b100_1011, _) => (Control::Call(far), vec![]),
            // `b.cond`, then `cbz` and `cbnz`, then `tbz` and `tbnz`.
            (0b010_1010, _) => (Control::Branch(to(19)), vec![Lane::FLAGS]),
            (0b001_1010 | 0b101_1010, _) => (Control::Branch(to(19)), Vec::from_iter(self.source(RD))),
            (0b001_1011 | 0b101_1011, _) => (Control::Branch(to(14)), Vec::from_iter(self.source(RD))),
            (0b110_1011, 0) => (Control::Jump(None), whole(RN)),
            (0b110_1011, 1) => (Control::Call(None), whole(RN)),
            (0b110_1011, _) => (Control::Return, vec![Lane::general(word.register(RN).unwrap_or(LINK))]),
            (0b110_1010, 0) if !word.is_set(24) => (Control::SystemCall, vec![]),
            _ if !word.is_set(24) => (Control::Trap, vec![]),
            _ => {
                // `mrs` reads a system register, which may be the thread pointer.
                if word.is_set(21) {
                    self.result(Formula::Mix(Lanes::new()));
                }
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
        let vector = |field, len| Lane::low(Cell::Vector(word.number(field)), len);
        match word.0 & 0x7fbf_fc00 {
            // `fmov` to a general register, and then from one.
            0x1e26_0000 => self.result(Formula::Copy(vector(RN, width))),
            0x1e27_0000 => {
                let value = self.source(RN).map_or(Formula::Constant(0), Formula::Copy);
                self.operation.set_extended(vector(RD, width), value, 16, false);
            }
            // `movi` and its relatives. The result is a constant, but the real one is not decoded.
            _ if word.0 & 0x9ff8_0400 == 0x0f00_0400 => {
                self.operation.set(vector(RD, 16), Formula::Constant(0))
            }
            _ => {
                // The destination field may name either kind of register.
                let general = word.register(RD).map(Lane::general);
                for to in [vector(RD, 16), Lane::FLAGS].into_iter().chain(general) {
                    self.operation.set(to, Formula::Mix(Lanes::new()));
                }
            }
        }
    }

    fn load_or_store(&mut self) {
        let (word, operation) = (self.word, &mut self.operation);
        for ((operand, field), index) in word.operands(operation.addr.get()).iter().zip([RD, RA]).zip(0..) {
            let access = MemoryAccess::from(operand);
            operation.accesses.push(access);
            let memory = Lane::low(Cell::Memory(index), access.width);
            match (access.reads, access.writes, word.data_register(field, access.width)) {
                (true, false, Some(to)) => {
                    let size = if word.is_vector() { 16 } else { 8 };
                    operation.set_extended(to, Formula::Copy(memory), size, word.extends_sign());
                }
                (false, true, from) => {
                    operation.set(memory, from.map_or(Formula::Constant(0), Formula::Copy))
                }
                (true, true, _) => {
                    let inputs = word.register(RM).map(Lane::general).into_iter().chain([memory]);
                    operation.set(memory, Formula::Mix(inputs.collect()));
                    // An atomic returns the old value in one of these two registers.
                    for to in [RD, RM].into_iter().filter_map(|field| word.register(field)) {
                        operation.set(Lane::general(to), Formula::Mix(Lanes::new()));
                    }
                }
                _ => {}
            }
        }
        if let Some(step) = word.writeback() {
            operation.set(Lane::general(word.number(RN)), Formula::offset(word.number(RN), step));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bit_field_that_rotates_past_its_register_is_only_a_mix() {
        // This would be `ubfm w0, w1, #40, #39`.
        let code = 0x5328_9c20u32.to_le_bytes();
        let operation = operations(&code, Addr::new(0x1000)).next().unwrap();
        assert!(matches!(operation.effects[0].formula, Formula::Mix(_)));
    }
}
