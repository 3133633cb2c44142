//! Finds the mask and the elements of a masked x86-64 vector access, from its mnemonic and its operands.
//! Evaluating the mask at a trap is left to [`MaskedLanes`].

use crate::arch::x86_64::operands::{is_vector_move, number};
use crate::arch::{LanePlacement, Mask, MaskedLanes};
use iced_x86::{Instruction as Decoded, Mnemonic, Register, UsedMemory};

/// Describes the mask of an access, which is a store if `writes` is true. The result is `None` for an access
/// that touches its whole operand. A masked load is assumed to do so unless it is a plain move, because a
/// permutation reads elements that its mask does not select.
pub fn lanes(decoded: &Decoded, memory: &UsedMemory, writes: bool) -> Option<MaskedLanes> {
    use Mnemonic::*;
    let sign_bits = || Mask::SignBits(decoded.op1_register().number() as u8);
    let element_size = memory.memory_size().element_size();
    let (mask, size) = match decoded.mnemonic() {
        Maskmovq => (Mask::Unreadable, 1),
        Maskmovdqu | Vmaskmovdqu => (Mask::SignBits(decoded.op2_register().number() as u8), 1),
        Vmaskmovps | Vpmaskmovd => (sign_bits(), 4),
        Vmaskmovpd | Vpmaskmovq => (sign_bits(), 8),
        _ if decoded.op_mask() == Register::None => return None,
        mnemonic if writes || is_vector_move(mnemonic) => {
            (Mask::Bits(decoded.op_mask().number() as u8), element_size)
        }
        _ => return None,
    };
    let (count, placement) = match decoded.mnemonic() {
        _ if memory.vsib_size() != 0 => {
            let (indexes, index_size) = (memory.index(), memory.vsib_size() as usize);
            let count = (indexes.size() / index_size).min(decoded.op1_register().size().checked_div(size)?);
            let placement = LanePlacement::Scattered {
                indexes: indexes.number() as u8,
                index_size: index_size as u8,
                shift: memory.scale().trailing_zeros() as u8,
            };
            (count, placement)
        }
        Vcompressps | Vcompresspd | Vpcompressb | Vpcompressw | Vpcompressd | Vpcompressq => {
            (memory.memory_size().size().checked_div(size)?, LanePlacement::Compressed)
        }
        _ => (memory.memory_size().size().checked_div(size)?, LanePlacement::InPlace),
    };
    Some(MaskedLanes { count: count as u8, size: size as u8, mask, placement, mask_copy: None })
}

/// The general register that holds a copy of the mask of `decoded`.
///
/// This is a heuristic for the way in which glibc's `memset` stores a short run. `before` must have copied
/// the mask from that register with `kmov`. `after` must end the function, so that no loop leads back past
/// the `kmov` with another value in the register.
pub fn mask_copy(before: &Decoded, decoded: &Decoded, after: &Decoded, lanes: MaskedLanes) -> Option<u8> {
    let copied_bits = match before.mnemonic() {
        Mnemonic::Kmovb => 8,
        Mnemonic::Kmovw => 16,
        Mnemonic::Kmovd => 32,
        Mnemonic::Kmovq => 64,
        _ => return None,
    };
    let is_its_mask = before.op0_register() == decoded.op_mask() && lanes.count <= copied_bits;
    let is_last = matches!(after.mnemonic(), Mnemonic::Ret | Mnemonic::Vzeroupper);
    if is_its_mask && is_last && !lanes.is_scattered() { number(before.op1_register()) } else { None }
}
