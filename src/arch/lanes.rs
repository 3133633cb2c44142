//! Vector accesses that touch only some of their elements: masked loads and stores, compressing
//! stores, and scatters. A *lane* here is one element of the vector.
//!
//! The decoder says where an instruction keeps its mask and its indexes. This module works out the
//! touched bytes from the vector registers. Callers must read those from a stopped thread.
#![cfg_attr(target_arch = "aarch64", allow(dead_code))]

use super::{Instruction, MemoryOperand};
use crate::model::{AddrRange, Registers, VectorRegisters};
use std::ops::RangeInclusive;

/// The index and the bytes of each of some elements, in the order of the elements.
type LaneBytes = Vec<(u8, AddrRange)>;

/// How a memory operand is divided into elements, and what selects among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaskedLanes {
    /// The number of elements.
    pub count: u8,
    /// The size of one element in bytes.
    pub size: u8,
    pub mask: Mask,
    pub placement: LanePlacement,
    /// A general register that holds a copy of the mask. With it, the vector registers need not be read.
    pub mask_copy: Option<u8>,
}

/// Where an instruction keeps the mask that selects its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    /// The sign bit of each element of this vector register, as in AVX's `vmaskmovps`.
    SignBits(u8),
    /// This AVX-512 mask register, which has one bit for each element.
    Bits(u8),
    /// The mask is in a register that tripline does not read, as for MMX's `maskmovq`.
    Unreadable,
}

/// Where the selected elements lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LanePlacement {
    /// Each element has its own position in the operand.
    InPlace,
    /// The selected elements are packed together at the operand's start.
    Compressed,
    /// Each element is at the operand's address plus a signed index from a vector register, shifted left.
    Scattered { indexes: u8, index_size: u8, shift: u8 },
}

impl MaskedLanes {
    pub fn is_scattered(&self) -> bool {
        matches!(self.placement, LanePlacement::Scattered { .. })
    }

    /// The mask as a bit set, in which bit N selects element N.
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
    /// The elements that the mask selects. The result is `None` if the operand has no mask, or if the
    /// registers do not tell.
    ///
    /// A scatter clears each mask bit when it has stored that element, so its mask selects only the
    /// elements that are still to be stored. Every other mask is the same before and after.
    pub fn selected_lanes(&self, registers: &Registers, vectors: &VectorRegisters) -> Option<LaneBytes> {
        self.lanes_among(self.lanes?.selected(vectors)?, registers, vectors)
    }

    /// Like [`selected_lanes`](Self::selected_lanes), as if the mask selected every element.
    pub fn all_lanes(&self, registers: &Registers, vectors: &VectorRegisters) -> Option<LaneBytes> {
        self.lanes_among(u64::MAX, registers, vectors)
    }

    /// Like [`selected_lanes`](Self::selected_lanes), for when only the general registers are known.
    pub fn lanes_by_mask_copy(&self, registers: &Registers) -> Option<LaneBytes> {
        let selected = registers.general[usize::from(self.lanes?.mask_copy?)];
        self.lanes_among(selected, registers, &VectorRegisters::default())
    }

    fn lanes_among(
        &self,
        selected: u64,
        registers: &Registers,
        vectors: &VectorRegisters,
    ) -> Option<LaneBytes> {
        let (lanes, start) = (self.lanes?, self.address?.evaluate(registers));
        let len = u64::from(lanes.size);
        let locate = |(rank, lane): (usize, u8)| {
            let offset = match lanes.placement {
                LanePlacement::InPlace => u64::from(lane) * len,
                LanePlacement::Compressed => rank as u64 * len,
                LanePlacement::Scattered { indexes, index_size, shift } => {
                    let index = vectors.element(indexes, lane, index_size);
                    (super::sign_extended(index, index_size.into()) as u64) << shift
                }
            };
            (lane, AddrRange { addr: start.wrapping_add(offset), len })
        };
        Some((0..lanes.count).filter(|lane| selected >> lane & 1 == 1).enumerate().map(locate).collect())
    }
}

impl Instruction {
    /// Whether a mask selects the elements that the instruction reads or writes.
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

/// A heuristic for the BPF program, which cannot decode instructions. Each entry is a byte that every masked
/// instruction of one encoding contains, and how far before the instruction's end that byte can be. The
/// bytes are the EVEX prefix, the three-byte VEX prefix, and the opcode of `maskmovdqu`. Other code can have
/// them at the same distance, so a match only means that the instruction may be masked.
pub const MASKED_ENCODING_BYTES: &[(u8, RangeInclusive<i16>)] =
    if cfg!(target_arch = "x86_64") { &[(0x62, 6..=12), (0xc4, 5..=10), (0xf7, 2..=2)] } else { &[] };
