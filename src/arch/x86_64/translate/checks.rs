//! Writes the check that comes before an access, and the stub that runs when a check finds marks.
//!
//! A check loads the shadow of the operand's bytes into rcx, and skips a trap if that is zero. The first time that the
//! trap is reached, it is replaced by a jump to a [`stub`]. For an ordinary access the stub runs the instruction itself,
//! between two routines that log it. For any other, the first routine leaves the instruction to tripline.

use super::emitter::{Emitter, IF_RCX_IS_ZERO, JUMP, LEA, LOAD, RAX, RCX, STORE, Sum, TRAP, number};
use crate::arch::x86_64::accesses::{gathered_lanes, is_bit_string, kind_of};
use crate::arch::x86_64::decode::lanes::lanes;
use crate::arch::x86_64::operands::{decode, is_repeated};
use crate::arch::{LanePlacement, MaskedLanes, Origin, Stage, Translation};
use crate::model::{Access, Addr};
use crate::sys::check_code::{context, kind, mark, routine};
use iced_x86::{
    Code, CodeSize, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, MemoryOperand,
    Register, UsedMemory,
};

fn marks_for(access: Access) -> u8 {
    (u8::from(access.writes()) * mark::WRITE) | (u8::from(access.reads()) * mark::READ)
}

/// Leaves an operand's address in rax. rax and rcx must be saved, and still have the program's values.
pub fn load_address(code: &mut Emitter, memory: &UsedMemory) {
    match Sum::of(memory) {
        Sum { base: None, index: None, displacement, .. } => code.constant(RAX, displacement),
        sum if memory.address_size() == CodeSize::Code32 => code.narrow_sum(RAX, sum),
        sum => code.wide(LEA, RAX, sum),
    }
    if memory.segment() == Register::FS {
        code.with_field(LOAD, RCX, context::THREAD_POINTER);
        code.wide(LEA, RAX, Sum::both(RAX, RCX));
    }
}

/// Writes the checks of the instruction's operands. Returns the indexes of the origins of the traps whose stub will
/// run the instruction too, and must resume after it.
pub fn check_operands(
    code: &mut Emitter,
    (instruction, info): (&Instruction, &InstructionInfo),
    checks_reads: bool,
) -> Vec<usize> {
    for (operand, memory) in info.used_memory().iter().enumerate() {
        let Some(access) = kind_of(instruction, memory).filter(|access| checks_reads || access.writes())
        else {
            continue;
        };
        if is_repeated(instruction) || is_bit_string(instruction) {
            call_before(code, instruction, memory, marks_for(access) | kind::ASKS);
        } else if let Some(lanes) = gathered_lanes(instruction, memory) {
            check_lanes(code, memory, lanes);
        } else {
            let traps = check_bytes(code, memory, operand as u8);
            if is_ordinary(instruction, info) {
                return traps;
            }
            resume_here(code, &traps);
        }
    }
    Vec::new()
}

/// Has the stub of these traps go back to this place.
pub fn resume_here(code: &mut Emitter, traps: &[usize]) {
    let here = code.here();
    for &index in traps {
        if let Stage::Marked { resume, .. } = &mut code.made.origins[index].stage {
            *resume = here;
        }
    }
}

/// Whether the routines can log the instruction's access: there is only one, to all its bytes, and no branch.
fn is_ordinary(instruction: &Instruction, info: &InstructionInfo) -> bool {
    let [memory] = info.used_memory() else { return false };
    let writes = kind_of(instruction, memory).is_some_and(Access::writes);
    instruction.flow_control() == FlowControl::Next
        && memory.memory_size().size() <= 64
        && lanes(instruction, memory, writes).is_none()
}

fn check_bytes(code: &mut Emitter, memory: &UsedMemory, operand: u8) -> Vec<usize> {
    let (mut sum, len) = (Sum::of(memory), memory.memory_size().size() as u64);
    code.save(RCX);
    if memory.segment() == Register::FS || len > 8 && sum.uses(RCX) {
        code.save(RAX);
        load_address(code, memory);
        sum = Sum::at(RAX);
    }
    let mut traps = Vec::new();
    for offset in (0..len).step_by(8) {
        code.load_marks(sum.plus(offset), len - offset);
        code.bytes(&[IF_RCX_IS_ZERO, 5]);
        code.in_stage(Stage::Marked { operand, resume: 0 }, |code| {
            traps.push(code.made.origins.len() - 1);
            code.bytes(&[TRAP; 5]);
        });
    }
    code.restore();
    traps
}

/// Checks each element of a gather or a scatter, whatever its mask says.
fn check_lanes(code: &mut Emitter, memory: &UsedMemory, lanes: MaskedLanes) {
    let LanePlacement::Scattered { index_size, shift, .. } = lanes.placement else { return };
    let store = match memory.index() {
        indexes if indexes.is_zmm() => Code::EVEX_Vmovdqu32_zmmm512_k1z_zmm,
        indexes if indexes.is_ymm() && indexes.number() > 15 => Code::EVEX_Vmovdqu32_ymmm256_k1z_ymm,
        indexes if indexes.is_ymm() => Code::VEX_Vmovdqu_ymmm256_ymm,
        indexes if indexes.number() > 15 => Code::EVEX_Vmovdqu32_xmmm128_k1z_xmm,
        _ => Code::VEX_Vmovdqu_xmmm128_xmm,
    };
    let field = MemoryOperand::with_base_displ(Register::RIP, context::INDEXES.into());
    if !Instruction::with2(store, field, memory.index()).is_ok_and(|store| code.encode(&store)) {
        return code.in_stage(Stage::Untranslated, |code| code.bytes(&[TRAP]));
    }
    code.save(RCX);
    code.save(RAX);
    load_address(code, memory);
    for lane in 0..u32::from(lanes.count) {
        // Only the low half of an address finds its marks, so that of an index will do.
        code.with_field(LOAD, RCX, context::INDEXES + lane * u32::from(index_size));
        code.load_marks(Sum { shift, ..Sum::both(RAX, RCX) }, lanes.size.into());
        code.bytes(&[IF_RCX_IS_ZERO, 1]);
        code.in_stage(Stage::Untranslated, |code| code.bytes(&[TRAP]));
    }
    code.restore();
}

fn call_before(code: &mut Emitter, instruction: &Instruction, memory: &UsedMemory, mut how: u8) {
    code.save(RCX);
    code.save(RAX);
    if is_repeated(instruction) {
        let shift = instruction.memory_size().size().trailing_zeros() as u8;
        code.wide(LEA, RAX, Sum { index: Some(RCX), shift, ..Sum::default() });
        code.with_field(STORE, RAX, context::WIDTH);
        how |= kind::REPEATS;
    } else {
        code.set_field(context::WIDTH, memory.memory_size().size() as u32);
    }
    if let Some(bit) = number(instruction.op1_register()).filter(|_| is_bit_string(instruction)) {
        let extend: &[u8] = match instruction.op1_register().size() {
            2 => &[0x0f, 0xbf],
            4 => &[0x63],
            _ => LOAD,
        };
        code.with_field(STORE, bit, context::INDEXES);
        code.with_field(extend, RAX, context::INDEXES);
        code.with_field(STORE, RAX, context::INDEXES);
        how |= kind::BIT_STRING;
    }
    code.with_field(LOAD, RAX, context::SAVED);
    load_address(code, memory);
    code.with_field(STORE, RAX, context::ADDRESS);
    code.set_field(context::KIND, how.into());
    code.restore();
    code.call(routine::BEFORE);
}

/// The stub for the trap with the origin `trap`, to lie at `start`. `bytes` are those of the trap's instruction.
/// `is_allowed` says that its accesses are dropped wherever they have a filter.
pub fn stub(bytes: &[u8], trap: Origin, start: u32, is_allowed: bool) -> Option<Translation> {
    let Stage::Marked { operand, resume } = trap.stage else { return None };
    let (instruction, mut factory) = (decode(bytes, trap.pc.get()).next()?, InstructionInfoFactory::new());
    let info = factory.info(&instruction);
    let memory = info.used_memory().get(usize::from(operand))?;
    let (how, mut code) = (marks_for(kind_of(&instruction, memory)?), Emitter::new(start));
    code.set_origin(Origin { stage: Stage::Begun, ..trap });
    code.restore();
    if is_ordinary(&instruction, info) {
        call_before(&mut code, &instruction, memory, how | (u8::from(is_allowed) * kind::ALLOWED));
        // The access has been made once the instruction has run, so the thread must not stop before it is logged.
        super::copy(&mut code, (&instruction, info), bytes, (trap.pc, Stage::Calling(routine::AFTER)));
        code.call(routine::AFTER);
        code.stand(Addr::new(instruction.next_ip()), Stage::Arriving);
    } else {
        call_before(&mut code, &instruction, memory, how | kind::ASKS);
    }
    code.relative(JUMP, resume, &[]);
    Some(code.finish())
}
