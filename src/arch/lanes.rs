//! Vector accesses that touch only some of their elements: masked loads and stores, compressing
//! stores, and scatters.
//!
//! The decoder says where an instruction keeps its mask and its indexes. This module works out the
//! touched bytes from the vector registers. Callers must read those from a stopped thread.

use super::{Instruction, MemoryOperand};
use crate::model::{AddrRange, Registers, VectorRegisters};
use std::ops::RangeInclusive;

/// How a memory operand is divided into elements, and what selects among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(target_arch = "aarch64", allow(dead_code))]
pub struct MaskedLanes {
    pub count: u8,
    /// The size of one element in bytes.
    pub size: u8,
    pub mask: Mask,
    pub placement: Placement,
    /// A general register that holds the mask too.
    pub mask_copy: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(target_arch = "aarch64", allow(dead_code))]
pub enum Mask {
    /// The sign bit of each element of this vector register, as in AVX's `vmaskmovps`.
    SignBits(u8),
    /// One bit for each element in this AVX-512 mask register.
    Bits(u8),
    /// The mask is in a register that tripline does not read, as for MMX's `maskmovq`.
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(target_arch = "aarch64", allow(dead_code))]
pub enum Placement {
    /// Each element has its own position in the operand.
    InPlace,
    /// The selected elements are packed together at the operand's start.
    Compressed,
    /// Each element is at the operand's address plus a signed index from a vector register, shifted left.
    Scattered { indexes: u8, index_size: u8, shift: u8 },
}

impl MaskedLanes {
    pub fn is_scattered(&self) -> bool {
        matches!(self.placement, Placement::Scattered { .. })
    }

    /// One bit for each element that the mask selects.
    fn selected(&self, vectors: &VectorRegisters) -> Option<u64> {
        match self.mask {
            Mask::Bits(number) => Some(vectors.masks[usize::from(number)]),
            Mask::SignBits(number) => {
                let elements = vectors.bytes[usize::from(number)].chunks(self.size.into());
                let signs = elements.map(|element| u64::from(element[element.len() - 1] >> 7));
                Some(signs.enumerate().map(|(lane, sign)| sign << lane).sum())
            }
            Mask::Unreadable => None,
        }
    }
}

impl MemoryOperand {
    /// The number and the bytes of each element that the mask selects, in the order of the elements.
    /// The result is `None` if the operand has no lanes, or if the registers do not tell.
    ///
    /// A scatter clears each mask bit when it has stored that element, so its mask selects only the
    /// elements that are still to be stored. Every other mask is the same before and after.
    pub fn selected_lanes(
        &self,
        registers: &Registers,
        vectors: &VectorRegisters,
    ) -> Option<Vec<(u8, AddrRange)>> {
        self.lanes_among(self.lanes?.selected(vectors)?, registers, vectors)
    }

    /// Like [`selected_lanes`](Self::selected_lanes), as if the mask selected every element.
    pub fn all_lanes(
        &self,
        registers: &Registers,
        vectors: &VectorRegisters,
    ) -> Option<Vec<(u8, AddrRange)>> {
        self.lanes_among(u64::MAX, registers, vectors)
    }

    /// Like [`selected_lanes`](Self::selected_lanes), for when only the general registers are known.
    pub fn lanes_by_mask_copy(&self, registers: &Registers) -> Option<Vec<(u8, AddrRange)>> {
        let selected = registers.general[usize::from(self.lanes?.mask_copy?)];
        self.lanes_among(selected, registers, &VectorRegisters::default())
    }

    fn lanes_among(
        &self,
        selected: u64,
        registers: &Registers,
        vectors: &VectorRegisters,
    ) -> Option<Vec<(u8, AddrRange)>> {
        let (lanes, start) = (self.lanes?, self.address?.evaluate(registers));
        let len = u64::from(lanes.size);
        let locate = |(rank, lane): (usize, u8)| {
            let offset = match lanes.placement {
                Placement::InPlace => u64::from(lane) * len,
                Placement::Compressed => rank as u64 * len,
                Placement::Scattered { indexes, index_size, shift } => {
                    let spare = 64 - 8 * u32::from(index_size);
                    let index = vectors.element(indexes, lane, index_size) << spare;
                    ((index as i64 >> spare) as u64) << shift
                }
            };
            (lane, AddrRange { addr: start.wrapping_add(offset), len })
        };
        Some((0..lanes.count).filter(|lane| selected >> lane & 1 == 1).enumerate().map(locate).collect())
    }
}

impl Instruction {
    /// Whether a mask selects the elements that it reads or writes.
    pub fn has_lanes(&self) -> bool {
        self.operands.iter().any(|operand| operand.lanes.is_some())
    }

    /// The runs of bytes that a masked store writes, sorted by address. The list is empty if the mask
    /// selects nothing. The result is `None` for any other instruction, and if the registers do not tell.
    ///
    /// For a scatter the registers must be those from before the instruction, or from its page fault.
    pub fn masked_writes(&self, registers: &Registers, vectors: &VectorRegisters) -> Option<Vec<AddrRange>> {
        let store = self.operands.iter().find(|operand| operand.writes)?;
        let mut lanes = store.selected_lanes(registers, vectors)?;
        lanes.sort_by_key(|(_, bytes)| bytes.addr);
        let mut runs: Vec<AddrRange> = Vec::new();
        for (_, bytes) in lanes {
            match runs.last_mut() {
                Some(run) if bytes.addr <= run.end() => *run = run.hull(bytes),
                _ => runs.push(bytes),
            }
        }
        Some(runs)
    }
}

/// A byte that every masked instruction of one encoding has, and how many bytes before its end that can be:
/// the EVEX prefix, the long VEX prefix, and the opcode of `maskmovdqu`. Other code has these bytes there too,
/// so they tell only that an instruction may be masked.
pub const SIGNS_OF_A_MASK: &[(u8, RangeInclusive<i16>)] =
    if cfg!(target_arch = "x86_64") { &[(0x62, 6..=12), (0xc4, 5..=10), (0xf7, 2..=2)] } else { &[] };
