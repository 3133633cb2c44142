//! Classifies x86-64's read-modify-write instructions, such as `add [mem], 1` and `cmpxchg`, by what their
//! registers and flags show afterwards. Evaluating them at a trap is left to [`Update::outcome`].

use crate::arch::x86_64::operands::value_operand;
use crate::arch::{Arithmetic, Operand, Update};
use iced_x86::{Instruction as Decoded, Mnemonic, OpKind};

/// Returns `None` unless `decoded` is a known read-modify-write instruction on memory. `before` is the
/// instruction that precedes it in the code, if that is known.
pub fn update(decoded: &Decoded, before: Option<&Decoded>) -> Option<Update> {
    use Mnemonic::*;
    if decoded.op0_kind() != OpKind::Memory {
        return None;
    }
    let second = || value_operand(decoded, 1);
    let compute = |formula| Some(Update::Compute { formula, with: second()? });
    let unary = |formula| Some(Update::Compute { formula, with: Operand::Immediate(1) });
    let exchange = |formula| {
        let likely = before.and_then(|before| constant_put_in_second_operand(before, decoded));
        Some(Update::Exchange { formula, old: second()?, likely })
    };
    let [rax, rdx, rcx, rbx] = [0, 1, 2, 3].map(|number| Operand::Register { number, shift: 0 });
    match decoded.mnemonic() {
        Add => compute(Arithmetic::Add),
        Sub => compute(Arithmetic::Subtract),
        And => compute(Arithmetic::And),
        Or => compute(Arithmetic::Or),
        Xor => compute(Arithmetic::Xor),
        Shl | Sal => compute(Arithmetic::ShiftLeft),
        Shr => compute(Arithmetic::ShiftRight),
        Sar => compute(Arithmetic::ShiftRightSigned),
        Rol => compute(Arithmetic::RotateLeft),
        Ror => compute(Arithmetic::RotateRight),
        Bts => compute(Arithmetic::SetBit),
        Btr => compute(Arithmetic::ClearBit),
        Btc => compute(Arithmetic::ToggleBit),
        Inc => unary(Arithmetic::Add),
        Dec => unary(Arithmetic::Subtract),
        Neg => unary(Arithmetic::Negate),
        Not => unary(Arithmetic::Not),
        Adc | Sbb => Some(Update::WithCarry),
        Xadd => exchange(Arithmetic::Add),
        Xchg => exchange(Arithmetic::Replace),
        Cmpxchg => Some(Update::CompareExchange { old: (rax, None), new: (second()?, None) }),
        Cmpxchg8b | Cmpxchg16b => {
            Some(Update::CompareExchange { old: (rax, Some(rdx)), new: (rbx, Some(rcx)) })
        }
        _ => None,
    }
}

/// The constant that `before` puts in the register that is `decoded`'s second operand.
fn constant_put_in_second_operand(before: &Decoded, decoded: &Decoded) -> Option<u64> {
    let (set, used) = (before.op0_register(), decoded.op1_register());
    let is_low_part = matches!(value_operand(decoded, 1)?, Operand::Register { shift: 0, .. });
    // Writing 32 bits of a register clears the upper half.
    let covers = set == used || is_low_part && set.size() >= 4 && set.full_register() == used.full_register();
    match before.mnemonic() {
        _ if !covers => None,
        Mnemonic::Xor if before.op1_register() == set => Some(0),
        Mnemonic::Mov => {
            let constant = before.try_immediate(1).ok()?;
            Some(if set.size() == 4 { constant & 0xffff_ffff } else { constant })
        }
        _ => None,
    }
}
