//! Lowers the operands that iced-x86 has decoded to the types that all processors share.
//!
//! This is the only lowering of x86-64 registers, addresses, sizes and immediates. An address here is in
//! terms of the registers before the instruction. `flow.rs` uses it as it is, and `decode.rs` rewrites it in
//! terms of the registers after the instruction, which are all that a trap shows.

use crate::arch::{AddressForm, Cell, Lane, MemoryOperand, Operand};
use iced_x86::{
    Decoder, DecoderOptions, Instruction as Decoded, InstructionInfo, Mnemonic, OpAccess, Register,
    UsedMemory,
};

/// The base of an [`AddressForm`] that is relative to the thread pointer, as `fs:[0x28]` is. No general
/// register has this number.
pub const THREAD_BASE: Option<u8> = Some(31);

/// The bit of the flags that makes string instructions run towards lower addresses.
pub const DIRECTION_FLAG: u64 = 1 << 10;

/// The DWARF number of each general register, indexed by its number in the instruction encoding.
pub const DWARF_NUMBERS: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];

/// Decodes `code`, whose first byte is at the address `start`.
pub fn decode(code: &[u8], start: u64) -> impl Iterator<Item = Decoded> {
    Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter()
}

/// The DWARF number of the general register that `register` is a part of.
pub fn number(register: Register) -> Option<u8> {
    register.is_gpr().then(|| DWARF_NUMBERS[register.full_register().number()])
}

/// The bytes that `register` names, or `None` unless it is a general, a vector or a mask register.
pub fn lane_of(register: Register) -> Option<Lane> {
    let is_high = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
    let cell = match number(register) {
        Some(number) => Cell::General(number),
        None if register.is_vector_register() => Cell::Vector(register.number() as u8),
        None if register.is_k() => Cell::Vector(32 + register.number() as u8),
        None => return None,
    };
    Some(Lane { cell, offset: is_high.into(), len: register.size() as u8 })
}

/// The operand with this index, if it is an immediate or a register.
pub fn value_operand(decoded: &Decoded, index: u32) -> Option<Operand> {
    match decoded.try_immediate(index) {
        Ok(value) => Some(Operand::Immediate(value)),
        Err(_) => lane_of(decoded.op_register(index))?.operand(),
    }
}

pub fn reads(access: OpAccess) -> bool {
    !matches!(access, OpAccess::None | OpAccess::Write | OpAccess::CondWrite | OpAccess::NoMemAccess)
}

pub fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// The registers that an instruction may write, whether it names them or not.
pub fn written_registers(info: &InstructionInfo) -> impl Iterator<Item = Lane> {
    info.used_registers()
        .iter()
        .filter(|used| writes(used.access()))
        .filter_map(|used| lane_of(used.register()))
}

/// The sum `base + index * scale + displacement`, or `None` if a register in it is not a general one.
pub fn sum(base: Register, index: Register, scale: u32, displacement: u64) -> Option<AddressForm> {
    let part = |register| if register == Register::None { Some(None) } else { number(register).map(Some) };
    let shift = scale.trailing_zeros() as u8;
    Some(AddressForm { displacement, ..AddressForm::indexed(part(base)?, part(index)?, shift) })
}

/// The address of `memory` with `index` as its index register. The result is `None` for a vector index, for
/// the segment `gs`, and for a flat 32-bit address, whose sum wraps differently.
pub fn address(memory: &UsedMemory, index: Register) -> Option<AddressForm> {
    let form = sum(memory.base(), index, memory.scale(), memory.displacement())?;
    match (memory.segment(), form.base, form.index) {
        (Register::FS, None, _) => Some(AddressForm { base: THREAD_BASE, ..form }),
        (Register::FS, base, None) => Some(AddressForm { base: THREAD_BASE, index: base, shift: 0, ..form }),
        (Register::FS | Register::GS, ..) => None,
        _ if memory.base().is_gpr32() || index.is_gpr32() => None,
        _ => Some(form),
    }
}

/// The address, size and direction of one of the instruction's accesses to memory.
pub fn memory_operand(decoded: &Decoded, memory: &UsedMemory) -> MemoryOperand {
    // iced-x86 gives no size for the memory of a repeated string instruction, so take that of one element.
    let size = if decoded.is_string_instruction() { decoded.memory_size() } else { memory.memory_size() };
    let access = memory.access();
    MemoryOperand::new(address(memory, memory.index()), size.size() as u64, reads(access), writes(access))
}

/// Whether `mnemonic` is one of the common moves of a whole vector register.
pub fn is_vector_move(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    const MOVES: [Mnemonic; 21] = [
        Movaps, Movups, Movapd, Movupd, Movdqa, Movdqu, Movntdq, Movntps, Vmovaps, Vmovups, Vmovapd, Vmovupd,
        Vmovdqa, Vmovdqu, Vmovntdq, Vmovdqa32, Vmovdqa64, Vmovdqu8, Vmovdqu16, Vmovdqu32, Vmovdqu64,
    ];
    MOVES.contains(&mnemonic)
}

/// Whether this is a string instruction with a `rep` or `repne` prefix.
pub fn is_repeated(decoded: &Decoded) -> bool {
    decoded.is_string_instruction() && (decoded.has_rep_prefix() || decoded.has_repne_prefix())
}
