//! Finds the mask and the elements of a masked vector access.

use super::{number, writes};
use crate::arch::{Mask, MaskedLanes, Placement};
use iced_x86::{Instruction as Decoded, Mnemonic, Register, UsedMemory};

/// The result is `None` for an access that touches its whole operand. A masked load counts as one
/// unless it is a plain move, because a permutation reads elements that its mask does not name.
pub fn lanes(decoded: &Decoded, memory: &UsedMemory) -> Option<MaskedLanes> {
    use Mnemonic::*;
    let sign_bits = || Mask::SignBits(decoded.op1_register().number() as u8);
    let element_size = memory.memory_size().element_size();
    let (mask, size) = match decoded.mnemonic() {
        Maskmovq => (Mask::Unreadable, 1),
        Maskmovdqu | Vmaskmovdqu => (Mask::SignBits(decoded.op2_register().number() as u8), 1),
        Vmaskmovps | Vpmaskmovd => (sign_bits(), 4),
        Vmaskmovpd | Vpmaskmovq => (sign_bits(), 8),
        _ if decoded.op_mask() == Register::None => return None,
        Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 | Vmovdqa32 | Vmovdqa64 | Vmovups | Vmovupd
        | Vmovaps | Vmovapd => (Mask::Bits(decoded.op_mask().number() as u8), element_size),
        _ if writes(memory.access()) => (Mask::Bits(decoded.op_mask().number() as u8), element_size),
        _ => return None,
    };
    let (count, placement) = match decoded.mnemonic() {
        _ if memory.vsib_size() != 0 => {
            let (indexes, index_size) = (memory.index(), memory.vsib_size() as usize);
            let count = (indexes.size() / index_size).min(decoded.op1_register().size().checked_div(size)?);
            let placement = Placement::Scattered {
                indexes: indexes.number() as u8,
                index_size: index_size as u8,
                shift: memory.scale().trailing_zeros() as u8,
            };
            (count, placement)
        }
        Vcompressps | Vcompresspd | Vpcompressb | Vpcompressw | Vpcompressd | Vpcompressq => {
            (memory.memory_size().size().checked_div(size)?, Placement::Compressed)
        }
        _ => (memory.memory_size().size().checked_div(size)?, Placement::InPlace),
    };
    Some(MaskedLanes { count: count as u8, size: size as u8, mask, placement, mask_copy: None })
}

/// The general register that has the mask of `decoded`, where `before` has just copied it from there and `after`
/// ends the function, so that no loop leads back past the copy. That is how glibc's `memset` stores a short run.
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
