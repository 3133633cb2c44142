//! Tells exactly which bytes an instruction reads and writes, from the registers before it.
//!
//! A replay asks this of an instruction that it runs untranslated. The translator uses the same rules for what counts
//! as an access. Running the instruction is left to the caller.

use super::THREAD_POINTER;
use super::decode::lanes::lanes;
use super::operands::{DIRECTION_FLAG, decode, is_repeated, number, reads, writes};
use crate::arch::{
    AddressForm, ExactAccess, GeneralSet, LanePlacement, Mask, MaskedLanes, MemoryOperand,
    registers_from_kernel, sign_extended,
};
use crate::model::{Access, Addr, AddrRange, Registers, VectorRegisters};
use iced_x86::{CodeSize, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register, UsedMemory};

const RCX: usize = 2;
/// `xrstor` reads at least the legacy area and the header. `xsave` writes at most the second number of bytes.
const SAVE_AREA: (u64, u64) = (576, 12 << 10);

/// Whether the instruction takes a bit number from a register, which can reach far beyond its operand.
pub fn is_bit_string(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Bt | Bts | Btr | Btc) && instruction.op1_kind() == OpKind::Register
}

/// What the instruction does to an operand in memory. `None` if it neither reads nor writes the bytes.
pub fn kind_of(instruction: &Instruction, memory: &UsedMemory) -> Option<Access> {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Clflush | Clflushopt | Clwb | Cldemote => None,
        // These read the header only to keep some of its bits.
        Xsave | Xsave64 | Xsaveopt | Xsaveopt64 => Some(Access::Write),
        _ => Access::of(reads(memory.access()), writes(memory.access())),
    }
}

/// The elements of a gather or a scatter.
pub fn gathered_lanes(instruction: &Instruction, memory: &UsedMemory) -> Option<MaskedLanes> {
    let (indexes, index_size, size) =
        (memory.index(), memory.vsib_size() as usize, memory.memory_size().size());
    let data = instruction.op_register(writes(memory.access()).into());
    let count = indexes.size().checked_div(index_size)?.min(data.size().checked_div(size)?);
    let mask = match instruction.op_mask() {
        Register::None => Mask::SignBits(instruction.op2_register().number() as u8),
        mask => Mask::Bits(mask.number() as u8),
    };
    let (indexes, shift) = (indexes.number() as u8, memory.scale().trailing_zeros() as u8);
    let placement = LanePlacement::Scattered { indexes, index_size: index_size as u8, shift };
    Some(MaskedLanes { count: count as u8, size: size as u8, mask, placement, mask_copy: None })
}

/// The operand's address. A vector of indexes counts as 0.
fn address(memory: &UsedMemory, general: &GeneralSet, registers: &Registers) -> Option<Addr> {
    let value = |register: Register, _, _| match (register, number(register)) {
        (Register::FS, _) => Some(general[THREAD_POINTER.1]),
        (Register::GS, _) => Some(general[THREAD_POINTER.1 + 1]),
        (_, Some(number)) => {
            Some(registers.general[usize::from(number)] & u64::MAX >> (64 - 8 * register.size()))
        }
        _ => Some(0),
    };
    memory.virtual_address(0, value).map(Addr::new)
}

/// The accesses of the instruction at the start of `code`, for a thread with the registers `before`.
///
/// A string instruction with a prefix is taken to go through all its elements, unless the registers `after` it tell how
/// far it has got. `vectors` is called only for an instruction with a mask.
pub fn accesses(
    code: &[u8],
    (before, after): (&GeneralSet, Option<&GeneralSet>),
    vectors: &dyn Fn() -> Option<VectorRegisters>,
) -> Vec<ExactAccess> {
    let (registers, mut factory) = (registers_from_kernel(*before), InstructionInfoFactory::new());
    let Some(instruction) = decode(code, registers.pc).next() else { return Vec::new() };
    let mut found = Vec::new();
    if instruction.mnemonic() == Mnemonic::Clzero {
        let bytes = AddrRange { addr: registers.addr_in(0).align_down(64), len: 64 };
        found.push(ExactAccess { bytes, access: Access::Write, is_certain: true });
    }
    for memory in factory.info(&instruction).used_memory() {
        let Some((access, addr)) = kind_of(&instruction, memory).zip(address(memory, before, &registers))
        else {
            continue;
        };
        let (len, mut is_certain) = (memory.memory_size().size() as u64, true);
        let mut runs = vec![AddrRange { addr, len }];
        if is_repeated(&instruction) {
            let left = after.map_or(0, |after| registers_from_kernel(*after).general[RCX]);
            let mask = if memory.address_size() == CodeSize::Code64 { u64::MAX } else { u32::MAX.into() };
            let (count, size) =
                (registers.general[RCX].wrapping_sub(left) & mask, instruction.memory_size().size() as u64);
            runs[0] = match (count.saturating_mul(size), registers.flags & DIRECTION_FLAG) {
                (len, 0) => AddrRange::between(addr, addr.saturating_add(len)),
                (len, _) => AddrRange::between(
                    addr.saturating_add(size).saturating_sub(len),
                    addr.saturating_add(size),
                ),
            };
        } else if is_bit_string(&instruction) {
            let bit = registers.get(number(instruction.op1_register()));
            runs[0].addr = addr.wrapping_add((sign_extended(bit, len) >> 3) as u64 & !(len - 1));
        } else if len == 0 {
            (runs[0].len, is_certain) =
                if access.writes() { (SAVE_AREA.1, false) } else { (SAVE_AREA.0, true) };
        } else if let Some(lanes) =
            gathered_lanes(&instruction, memory).or(lanes(&instruction, memory, access.writes()))
        {
            let address = Some(AddressForm::displaced(None, addr.get()));
            let operand = MemoryOperand { address, lanes: Some(lanes), ..MemoryOperand::default() };
            match vectors().and_then(|vectors| operand.selected_lanes(&registers, &vectors)) {
                Some(selected) => runs = selected.into_iter().map(|(_, bytes)| bytes).collect(),
                None => is_certain = false,
            }
        } else if matches!(instruction.mnemonic(), Mnemonic::Fxsave | Mnemonic::Fxsave64) {
            is_certain = false;
        }
        found.extend(runs.into_iter().filter(|run| run.len > 0).map(|bytes| ExactAccess {
            bytes,
            access,
            is_certain,
        }));
    }
    found
}

/// Always false, because no instruction here needs a later one to follow without a stop.
pub fn begins_exclusive(_code: &[u8]) -> bool {
    false
}

/// Always `None`, because there is no store-exclusive instruction.
pub fn emulate_exclusive_store(_code: &[u8], _general: &mut GeneralSet) -> Option<(Addr, Vec<u8>)> {
    None
}
