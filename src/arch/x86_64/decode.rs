//! Finds the instruction behind a trap, which the processor reports only by the address after it.

mod lanes;
mod update;

use super::registers::RESULT_REGISTER;
use super::{FRAME_POINTER, STACK_POINTER};
use crate::arch::{AddressForm, Arithmetic, Instruction, MemoryOperand, Operand, Repeat, Update};
use crate::model::Addr;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, Instruction as Decoded, InstructionInfo,
    InstructionInfoFactory, IntelFormatter, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};

const DIRECTION_FLAG: u64 = 1 << 10;

/// The instructions that may have caused a data trap reported at `pc`, likeliest first: a repeated
/// one still in progress there, then the one that ends there.
///
/// `code` lies at `start` and runs past `pc`. If `aligned`, an instruction begins at `start`.
pub fn accessor(code: &[u8], start: Addr, aligned: bool, pc: Addr) -> Vec<Instruction> {
    let (start, pc) = (start.get(), pc.get());
    let from = |addr: u64| {
        let code = code.get(addr.wrapping_sub(start) as usize..).unwrap_or_default();
        Decoder::with_ip(64, code, addr, DecoderOptions::NONE).into_iter()
    };
    let ending_at_pc = |addr| {
        from(addr)
            .take_while(|decoded| decoded.ip() < pc)
            .find(|decoded| decoded.next_ip() == pc && !decoded.is_invalid())
    };
    // Decoding falls into step within a few instructions, so the farthest start is the best guess.
    let before = (aligned.then(|| ending_at_pc(start)).flatten())
        .or_else(|| (start.max(pc.saturating_sub(96))..pc).find_map(ending_at_pc));
    let in_progress = from(pc).next().filter(is_repeated);
    let falls_through = |decoded: &Decoded| decoded.flow_control() == FlowControl::Next;
    let described = |decoded: Decoded| {
        let first = if aligned { start } else { start.max(pc.saturating_sub(96)) };
        let before = from(first).find(|before| before.next_ip() >= decoded.ip());
        let before = before.filter(|before| before.next_ip() == decoded.ip());
        let mut instruction = describe(&decoded, before.as_ref());
        if let Some((before, after)) = before.zip(from(pc).next()) {
            for lanes in instruction.operands.iter_mut().filter_map(|operand| operand.lanes.as_mut()) {
                lanes.mask_copy = lanes::mask_copy(&before, &decoded, &after, *lanes);
            }
        }
        instruction
    };
    in_progress.into_iter().chain(before.filter(falls_through)).map(described).collect()
}

/// The instruction at `pc`, in `code` that lies at `start`.
pub fn instruction_at(code: &[u8], start: Addr, pc: Addr) -> Option<Instruction> {
    let decoded =
        Decoder::with_ip(64, code.get((pc - start) as usize..)?, pc.get(), DecoderOptions::NONE).decode();
    (!decoded.is_invalid()).then(|| describe(&decoded, None))
}

/// The call that returns to `pc`. Its own accesses trap at the first instruction of its callee.
pub fn first_call_of(code: &[u8], start: Addr, pc: Addr) -> Option<Instruction> {
    let pc = pc.get();
    let mut decoder = Decoder::with_ip(64, code, start.get(), DecoderOptions::NONE).into_iter();
    let call = decoder.find(|decoded| decoded.next_ip() >= pc).filter(|decoded| decoded.next_ip() == pc)?;
    matches!(call.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
        .then(|| describe(&call, None))
}

/// The first address in `code`, which lies at `start`, from which `register` keeps its value to the
/// end. `None` unless the code runs straight through.
pub fn settled_from(code: &[u8], start: u64, register: u8) -> Option<u64> {
    let (mut factory, mut settled) = (InstructionInfoFactory::new(), start);
    for decoded in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        match decoded.flow_control() {
            FlowControl::Next if changed_registers(factory.info(&decoded)).contains(&register) => {
                settled = decoded.next_ip()
            }
            FlowControl::Next => {}
            // A call leaves the registers that a frame is based on as they were.
            FlowControl::Call | FlowControl::IndirectCall
                if [STACK_POINTER, FRAME_POINTER].contains(&register) => {}
            _ => return None,
        }
    }
    Some(settled)
}

/// For a function that only returns the thread pointer plus a constant, that constant.
pub fn thread_offset_returned(code: &[u8]) -> Option<u64> {
    let mut offset = None;
    for decoded in Decoder::new(64, code, DecoderOptions::NONE).into_iter().take(8) {
        let to_result = number(decoded.op0_register()) == Some(RESULT_REGISTER);
        match decoded.mnemonic() {
            Mnemonic::Mov if to_result && decoded.memory_segment() == Register::FS => offset = Some(0),
            Mnemonic::Add if to_result => offset = Some(decoded.try_immediate(1).ok()?.wrapping_add(offset?)),
            Mnemonic::Ret => return offset,
            _ if to_result => return None,
            _ => {}
        }
    }
    None
}

fn is_repeated(decoded: &Decoded) -> bool {
    decoded.is_string_instruction() && (decoded.has_rep_prefix() || decoded.has_repne_prefix())
}

pub(super) fn number(register: Register) -> Option<u8> {
    const BY_ENCODING: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr().then(|| BY_ENCODING[register.full_register().number()])
}

pub(super) fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn changed_registers(info: &InstructionInfo) -> Vec<u8> {
    let written = info.used_registers().iter().filter(|used| writes(used.access()));
    written.filter_map(|used| number(used.register())).collect()
}

/// `before` is the instruction that comes before `decoded` in the code, if that is known.
fn describe(decoded: &Decoded, before: Option<&Decoded>) -> Instruction {
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(decoded);
    let changed = changed_registers(info);
    let update = update::update(decoded, before);
    let operands = info.used_memory().iter().map(|memory| {
        let size = if decoded.is_string_instruction() { decoded.memory_size() } else { memory.memory_size() };
        let width = size.size() as u64;
        MemoryOperand {
            address: address(decoded, memory, width, &changed),
            width,
            reads: !matches!(memory.access(), OpAccess::Write | OpAccess::CondWrite),
            writes: writes(memory.access()),
            data: data(decoded, memory, width),
            update,
            backwards_flag: if decoded.is_string_instruction() && !is_repeated(decoded) {
                DIRECTION_FLAG
            } else {
                0
            },
            lanes: lanes::lanes(decoded, memory),
        }
    });
    Instruction {
        addr: Addr::new(decoded.ip()),
        text: text(decoded).into(),
        operands: operands.collect(),
        repeat: is_repeated(decoded).then_some(Repeat { counter: 2, backwards_flag: DIRECTION_FLAG }),
        exclusive: false,
        moves_stack: decoded.stack_pointer_increment() != 0,
        next: (decoded.flow_control() == FlowControl::Next).then(|| Addr::new(decoded.next_ip())),
        adds: update.and_then(|update| addend(update, decoded.memory_size().size())),
    }
}

/// The constant that `update` adds to a number of `width` bytes.
fn addend(update: Update, width: usize) -> Option<i64> {
    let added = match update {
        Update::Compute { formula: Arithmetic::Add, with: Operand::Immediate(added) }
        | Update::Exchange { formula: Arithmetic::Add, likely: Some(added), .. } => added,
        Update::Compute { formula: Arithmetic::Subtract, with: Operand::Immediate(taken) } => {
            taken.wrapping_neg()
        }
        _ => return None,
    };
    let spare = 64 - 8 * width;
    Some((added << spare) as i64 >> spare)
}

fn text(decoded: &Decoded) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_space_after_operand_separator(true);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_rip_relative_addresses(true);
    let mut text = String::new();
    formatter.format(decoded, &mut text);
    text
}

/// The address in terms of the registers as the instruction leaves them.
fn address(decoded: &Decoded, memory: &UsedMemory, width: u64, changed: &[u8]) -> Option<AddressForm> {
    let usable = |register: Register| register == Register::None || register.is_gpr64();
    // The indexes of a scatter are in its lanes.
    let is_scatter = memory.vsib_size() != 0 && writes(memory.access());
    if matches!(memory.segment(), Register::FS | Register::GS)
        || !usable(memory.base())
        || !usable(memory.index()) && !is_scatter
    {
        return None;
    }
    // `bt` takes a bit number that can reach far beyond the operand.
    if width == 0 || decoded.mnemonic() == Mnemonic::Bt && decoded.op1_kind() == OpKind::Register {
        return None;
    }
    let (base, index) = (number(memory.base()), number(memory.index()));
    let is_changed = |register: Option<u8>| register.is_some_and(|register| changed.contains(&register));
    let moved = match base {
        _ if is_changed(index) => return None,
        _ if !is_changed(base) => 0,
        _ if decoded.is_string_instruction() => width,
        Some(STACK_POINTER) if decoded.stack_pointer_increment() != 0 => {
            decoded.stack_pointer_increment() as u64
        }
        _ => return None,
    };
    let (shift, displacement) =
        (memory.scale().trailing_zeros() as u8, memory.displacement().wrapping_sub(moved));
    Some(AddressForm { base, index, shift, narrow_index_signed: None, displacement })
}

/// An operand that is an immediate or a general register.
fn general_operand(decoded: &Decoded, index: u32) -> Option<Operand> {
    if decoded.op_kind(index) != OpKind::Register {
        return decoded.try_immediate(index).ok().map(Operand::Immediate);
    }
    let register = decoded.op_register(index);
    let is_high = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
    Some(Operand::Register { number: number(register)?, shift: if is_high { 8 } else { 0 } })
}

/// Where the bytes of a plain load or store are after it. For a masked store, that is the register
/// whose selected elements it has stored.
fn data(decoded: &Decoded, memory: &UsedMemory, width: u64) -> Option<Operand> {
    use Mnemonic::*;
    let part = |index: u32, offset: u64| match decoded.op_register(index) {
        register if register.is_vector_register() => Some(Operand::Vector {
            number: register.number() as u8,
            offset: (offset % register.size() as u64) as u8,
        }),
        _ => general_operand(decoded, index),
    };
    let operand = |index| part(index, 0);
    let stores = writes(memory.access());
    match decoded.mnemonic() {
        _ if !stores && decoded.op_mask() != Register::None => None,
        Mov | Movnti | Stosb | Stosw | Stosd | Stosq if stores => operand(1),
        Mov | Movzx | Movsx | Movsxd | Pop if !stores => operand(0),
        Movd | Movq | Movss | Movsd | Movaps | Movups | Movapd | Movupd | Movdqa | Movdqu | Movlps
        | Movlpd | Vmovd | Vmovq | Vmovss | Vmovsd | Vmovaps | Vmovups | Vmovapd | Vmovupd | Vmovdqa
        | Vmovdqu | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 | Vmovlps
        | Vmovlpd | Movntdq | Movntps | Movntpd | Vmovntdq | Vmovntps | Vmovntpd => operand(stores.into()),
        Movhps | Movhpd | Vmovhps | Vmovhpd if stores => part(1, 8),
        Pextrb | Pextrw | Pextrd | Pextrq | Extractps | Vpextrb | Vpextrw | Vpextrd | Vpextrq
        | Vextractps | Vextractf128 | Vextracti128 => part(1, u64::from(decoded.immediate8()) * width),
        Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq if stores => operand(2),
        Maskmovdqu | Vmaskmovdqu | Vcompressps | Vcompresspd | Vpcompressb | Vpcompressw | Vpcompressd
        | Vpcompressq => operand(1),
        _ if stores && memory.vsib_size() != 0 => operand(1),
        Push if stores && decoded.op0_register() != Register::RSP => operand(0),
        Call if stores => Some(Operand::Immediate(decoded.next_ip())),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
