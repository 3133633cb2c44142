//! Tells exactly which bytes an instruction reads and writes, from the registers before it.
//!
//! This adds to `operands.rs` the accesses whose address or size a trap does not need. A recorded program is not told
//! of SVE, so that is left out. Running the instruction is left to the caller.

use super::operands::{RM, RN, Word, words};
use super::{code_address, untagged};
use crate::arch::{ExactAccess, GeneralSet, MemoryOperand, kernel_word, registers_from_kernel};
use crate::model::{Access, Addr, AddrRange, Registers, VectorRegisters};

/// `dc zva` clears an aligned block of at least the first size on any processor in use, and at most of the second.
const ZEROED_BLOCK: (u64, u64) = (64, 2048);

/// The number of bytes of a structure load or store, `ld1` to `st4`.
fn structure_len(word: Word) -> u64 {
    let vector_len = 8 << word.bits(30, 1);
    if !word.is_set(24) {
        let registers = match word.bits(12, 4) {
            0b0000 | 0b0010 => 4,
            0b0100 | 0b0110 => 3,
            0b0111 => 1,
            _ => 2,
        };
        return registers * vector_len;
    }
    let elements = u64::from(word.bits(13, 1) << 1 | word.bits(21, 1)) + 1;
    elements
        << match word.bits(14, 2) {
            2 => 2 + word.bits(10, 1),
            3 => word.bits(10, 2),
            scale => scale,
        }
}

/// The bytes of an operand that `operands.rs` gives no address for.
fn unusual_bytes(word: Word, operand: &MemoryOperand, registers: &Registers) -> AddrRange {
    let base = untagged(registers.addr_in(word.number(RN)));
    match word.bits(27, 3) {
        0b001 => AddrRange { addr: base, len: structure_len(word) },
        // `ldraa` and `ldrab`.
        0b111 => {
            let offset = (word.signed(22, 1) << 9 | u64::from(word.bits(12, 9))) << 3;
            AddrRange { addr: Addr::new(code_address(base.get())).wrapping_add(offset), len: operand.width }
        }
        _ => AddrRange { addr: untagged(registers.addr_in(word.number(0))), len: 1 }.aligned(ZEROED_BLOCK.0),
    }
}

/// The accesses of the instruction at the start of `code`, for a thread with the registers `before`.
pub fn accesses(
    code: &[u8],
    (before, _after): (&GeneralSet, Option<&GeneralSet>),
    _vectors: &dyn Fn() -> Option<VectorRegisters>,
) -> Vec<ExactAccess> {
    let (registers, Some(word)) = (registers_from_kernel(*before), words(code).next()) else {
        return Vec::new();
    };
    // `prfm` has the encoding of a load that would extend the sign of 64 bits.
    let is_prefetch = word.0 >> 24 == 0xd8
        || word.0 & 0xfec0_0000 == 0xf880_0000
            && (word.is_set(24) || word.bits(10, 2) == 2 || !word.is_set(21));
    let mut found = Vec::new();
    for operand in word.operands(registers.pc).iter().filter(|_| !is_prefetch) {
        let bytes = operand.bytes(&registers).unwrap_or_else(|| unusual_bytes(word, operand, &registers));
        let access = Access::of(operand.reads, operand.writes).unwrap_or(Access::Write);
        found.push(ExactAccess { bytes, access, is_certain: true });
        if word.0 >> 24 == 0xd5 {
            found.push(ExactAccess { bytes: bytes.aligned(ZEROED_BLOCK.1), access, is_certain: false });
        }
    }
    found
}

/// Whether `code` begins with a load-exclusive. After a stop, its store-exclusive fails, and may not even fault.
pub fn begins_exclusive(code: &[u8]) -> bool {
    words(code).next().is_some_and(|word| word.is_exclusive() && word.is_set(22))
}

/// If `code` begins with a store-exclusive, lets that succeed, as it must where no other thread runs. Returns the
/// address and the bytes that the caller must store.
pub fn emulate_exclusive_store(code: &[u8], general: &mut GeneralSet) -> Option<(Addr, Vec<u8>)> {
    let word = words(code).next().filter(|word| word.is_exclusive() && !word.is_set(22))?;
    let registers = registers_from_kernel(*general);
    let operands = word.operands(registers.pc);
    let values: Option<Vec<_>> =
        operands.iter().map(|operand| operand.value(&registers, None, None)).collect();
    let stored = (operands.first()?.bytes(&registers)?.addr, values?.concat());
    if let Some(status) = word.register(RM) {
        general[kernel_word(Some(status))] = 0;
    }
    general[kernel_word(None)] += 4;
    Some(stored)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structures_pairs_and_prefetches_have_their_true_sizes() {
        let mut general = [0; crate::arch::GENERAL_WORDS];
        general[0] = 0x1000;
        let len = |word: u32| {
            accesses(&word.to_le_bytes(), (&general, None), &|| None)
                .iter()
                .map(|each| each.bytes.len)
                .sum::<u64>()
        };
        // ld1 of four registers, st2 of two halves, st1 of one word, ld4r of halfwords, stp, and prfm.
        let words = [0x4c40_2000, 0x0c00_8000, 0x0d00_8000, 0x4d60_e400, 0xa900_0801, 0xf980_0000];
        assert_eq!(words.map(len), [64, 16, 4, 8, 16, 0]);
    }
}
