//! Translates a block of a replayed program's code into the same code with a check before each access.
//!
//! The program must not be able to tell, so that the replay still proves itself. Its registers, its flags and its stack
//! are as they would be at each of its instructions, and a call pushes the program's own return address. Most
//! instructions are copied as they are. One that is relative to `rip` goes through a spare register. An indirect branch
//! looks its target up in a table, which leads to a chain of [`landing`]s. An instruction that is too odd for any of
//! that becomes a trap, and tripline runs it untranslated.
//!
//! A thread can enter a block at any of its instructions, so none is translated twice. The folder `aarch64` exports the
//! same names.

mod checks;
mod emitter;
mod filter;
mod trace;

pub use checks::stub;
pub use filter::filter;
pub use trace::traced_block;

use super::accesses::kind_of;
use super::operands::{DWARF_NUMBERS, decode, is_repeated};
use crate::arch::{
    AllocatorCall, CodeKind, GeneralSet, ObjectHook, Origin, Probe, Stage, TranslatedInstruction,
    Translation, TranslationPlan, kernel_word,
};
use crate::model::Addr;
use crate::sys::check_code::{arena, context, hook, kind, routine};
use emitter::{Emitter, IF_RCX_IS_ZERO, JUMP, LEA, LOAD, RAX, RCX, RSP, STORE, Sum, TRAP, number};
use iced_x86::{
    Code, CodeSize, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess,
    Register, UsedMemory, UsedRegister,
};

/// Whether this processor has a translator.
pub const IS_AVAILABLE: bool = true;
/// The longest instruction.
const MAX_INSTRUCTION: usize = 15;
/// The index of `gs_base` among the general registers.
const GS_BASE: usize = 22;
/// The index in the floating-point register set of the address of the latest x87 instruction.
const X87_ADDRESS: usize = 1;

/// The index among the general registers of the one with this number in instructions.
pub fn register_word(number: usize) -> usize {
    kernel_word(Some(DWARF_NUMBERS[number]))
}

/// Sets the register through which translated code finds the shadow, and returns its former value.
pub fn replace_shadow_base(general: &mut GeneralSet, base: u64) -> u64 {
    std::mem::replace(&mut general[GS_BASE], base)
}

/// Corrects the registers of a thread that is in a translated syscall, which has put the wrong address in rcx.
pub fn correct_syscall(general: &mut GeneralSet) {
    general[register_word(RCX.into())] = general[kernel_word(None)];
}

/// How many words the widest vector registers of this processor have.
pub fn vector_words() -> u8 {
    if is_x86_feature_detected!("avx512f") { 8 } else { 4 }
}

fn is_x87(instruction: &Instruction) -> bool {
    use iced_x86::CpuidFeature::{FPU, FPU287, FPU387};
    instruction.cpuid_features().iter().any(|feature| matches!(feature, FPU | FPU287 | FPU387))
}

fn stores_code_address(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Fnstenv | Fnsave | Fxsave | Fxsave64)
        || instruction.memory_size().size() == 0 && instruction.is_save_restore_instruction()
}

/// Whether `code` begins with a branch that takes its target from a register or from memory.
pub fn is_indirect_branch(code: &[u8]) -> bool {
    use FlowControl::*;
    decode(code, 0)
        .next()
        .is_some_and(|first| matches!(first.flow_control(), Return | IndirectCall | IndirectBranch))
}

pub fn is_return(code: &[u8]) -> bool {
    decode(code, 0).next().is_some_and(|first| first.flow_control() == FlowControl::Return)
}

/// Whether tripline must run the instruction itself.
fn is_untranslatable(instruction: &Instruction, info: &InstructionInfo, plan: &dyn TranslationPlan) -> bool {
    use Mnemonic::*;
    let is_odd = |memory: &UsedMemory| {
        let is_narrow_string = is_repeated(instruction) && memory.address_size() != CodeSize::Code64;
        let is_unsized = memory.memory_size().size() == 0 && !is_repeated(instruction);
        kind_of(instruction, memory).is_some()
            && (memory.segment() == Register::GS || is_narrow_string || is_unsized)
    };
    let is_known_flow = match instruction.flow_control() {
        FlowControl::Next => true,
        FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
            instruction.near_branch_target() != 0
        }
        _ => matches!(
            instruction.code(),
            Code::Call_rel32_64
                | Code::Call_rm64
                | Code::Jmp_rm64
                | Code::Retnq
                | Code::Retnq_imm16
                | Code::Syscall
        ),
    };
    let sets_segment = info.used_registers().iter().any(|used| used.register().is_segment_register())
        && (0..instruction.op_count()).any(|index| instruction.op_register(index).is_segment_register());
    !is_known_flow
        || sets_segment
        || info.used_memory().iter().any(is_odd)
        || stores_code_address(instruction)
        || matches!(
            instruction.mnemonic(),
            Rdgsbase | Wrgsbase | Wrfsbase | Rdrand | Rdseed | Xlatb | Clzero | Enter
        )
        || instruction.mnemonic() == Cpuid && plan.emulates_cpuid()
}

/// Translates the code at `pc` up to its first jump or return, to lie at `start`. `bytes` must all be executable.
pub fn block(
    (bytes, pc): (&[u8], Addr),
    how: CodeKind,
    start: u32,
    plan: &dyn TranslationPlan,
) -> Translation {
    let (mut code, mut factory, mut next) = (Emitter::new(start), InstructionInfoFactory::new(), pc);
    let mut instructions = decode(bytes, pc.get());
    loop {
        let (at, rest) = (next, &bytes[(next - pc) as usize..]);
        let instruction = instructions.next().unwrap_or_default();
        // After a call, only a landing leads here, which has restored the registers.
        code.set_origin(Origin { pc: at, saved: 0, stage: Stage::Arriving, ..code.origin() });
        // An instruction that `bytes` have cut short begins another block.
        if at != pc && (plan.is_translated(at) || instruction.is_invalid()) {
            code.branch(JUMP, at);
            break;
        }
        let (info, own) = (factory.info(&instruction), &rest[..instruction.len().min(rest.len())]);
        next = at.wrapping_add(if instruction.is_invalid() { MAX_INSTRUCTION } else { own.len() } as u64);
        hooks(&mut code, at, plan);
        if is_x87(&instruction) {
            code.made.leaves_address_in = Some(X87_ADDRESS);
        }
        if how == CodeKind::Shared {
            compare_with_memory(&mut code, own, at);
        }
        if is_untranslatable(&instruction, info, plan) {
            code.in_stage(Stage::Untranslated, |code| code.bytes(&[TRAP]));
            break;
        }
        if instruction.flow_control() == FlowControl::Return && plan.follows_allocator() {
            look_for_allocators_return(&mut code);
        }
        let traps = checks::check_operands(&mut code, (&instruction, info), plan.checks_reads());
        if !translate(&mut code, (&instruction, info), own, how) {
            break;
        }
        checks::resume_here(&mut code, &traps);
    }
    Translation { len: next - pc, ..code.finish() }
}

/// Writes the hooks of the instruction at `pc`, and notes where its translation can be entered.
fn hooks(code: &mut Emitter, pc: Addr, plan: &dyn TranslationPlan) {
    let (start, hooks) = (code.here(), plan.hooks(pc));
    if let Some(probes) = hooks.probes {
        trap_at_values(code, probes);
    }
    if hooks.traps {
        code.bytes(&[TRAP]);
    }
    code.stand(pc, Stage::Begun);
    code.made.instructions.push((pc, TranslatedInstruction { start, body: code.here() }));
    if let Some(call) = hooks.allocator {
        log_allocators_call(code, call);
    }
    let ObjectHook { is_return, is_entry, awaits_result, copies_stack, reads_header } = hooks.object;
    if is_return || is_entry {
        let bits = [
            (is_return, hook::IS_RETURN),
            (awaits_result, hook::AWAITS_RESULT),
            (copies_stack, hook::COPIES_STACK),
            (reads_header, hook::READS_HEADER),
        ];
        call_with(code, routine::OBJECT, &bits);
    }
}

/// Traps if every probe has its value.
fn trap_at_values(code: &mut Emitter, probes: &[(Probe, u64)]) {
    code.save(RCX);
    code.save(RAX);
    let mut mismatches = Vec::new();
    for &(probe, value) in probes {
        let mut register = RAX;
        match probe {
            Probe::Register(dwarf) => match DWARF_NUMBERS.iter().position(|&each| each == dwarf) {
                Some(saved @ ..2) => code.with_field(LOAD, RAX, context::SAVED + 8 * saved as u32),
                Some(number) => register = number as u8,
                None => continue,
            },
            // movq rax, xmmN
            Probe::Vector(n) => {
                code.bytes(&[0x66, 0x48 | (n >> 3 & 1) << 2, 0x0f, 0x7e, 0xc0 | (n & 7) << 3])
            }
            Probe::Word(addr) => {
                code.constant(RAX, addr.get());
                code.wide(LOAD, RAX, Sum::at(RAX));
            }
        }
        code.constant(RCX, value.wrapping_neg());
        code.wide(LEA, RCX, Sum::both(register, RCX));
        code.bytes(&[IF_RCX_IS_ZERO, 5]);
        mismatches.push(code.jump_ahead(JUMP));
    }
    code.bytes(&[TRAP]);
    mismatches.into_iter().for_each(|at| code.land(at));
    code.restore();
}

/// Traps unless the program's memory still has `bytes` at `pc`.
fn compare_with_memory(code: &mut Emitter, bytes: &[u8], pc: Addr) {
    code.save(RCX);
    for (offset, &byte) in (0..).zip(bytes) {
        code.constant(RCX, pc.get() + offset);
        code.wide(&[0x0f, 0xb6], RCX, Sum::at(RCX));
        code.wide(LEA, RCX, Sum::at(RCX).plus(u64::from(byte).wrapping_neg()));
        code.bytes(&[IF_RCX_IS_ZERO, 1]);
        code.in_stage(Stage::Outdated, |code| code.bytes(&[TRAP]));
    }
    code.restore();
}

fn log_allocators_call(code: &mut Emitter, call: &AllocatorCall) {
    let factors = call.factors.as_deref().unwrap_or_default();
    for (index, field) in [context::ADDRESS, context::WIDTH].into_iter().enumerate() {
        match factors.get(index).and_then(|dwarf| DWARF_NUMBERS.iter().position(|each| each == dwarf)) {
            Some(number) => code.with_field(STORE, number as u8, field),
            None => code.set_field(field, 1),
        }
    }
    let bits =
        [(call.frees, kind::FREES), (call.allocates, kind::ALLOCATES), (call.factors.is_none(), kind::ASKS)];
    call_with(code, routine::CALL, &bits);
}

/// Calls a routine with those of the `bits` in its kind that are set.
fn call_with(code: &mut Emitter, routine: u32, bits: &[(bool, u8)]) {
    code.set_field(context::KIND, bits.iter().map(|&(is_set, bit)| u32::from(is_set) * u32::from(bit)).sum());
    code.call(routine);
}

/// Before a return: calls the routine if the stack pointer is that of the allocator's call.
fn look_for_allocators_return(code: &mut Emitter) {
    code.save(RCX);
    code.with_field(LOAD, RCX, context::CALL);
    code.wide(LEA, RCX, Sum::both(RSP, RCX));
    code.bytes(&[IF_RCX_IS_ZERO, 5]);
    let (other_frame, saved) = (code.jump_ahead(JUMP), code.origin());
    code.restore();
    code.call(routine::RETURN);
    code.land(other_frame);
    code.set_origin(saved);
    code.restore();
}

/// Writes the instruction itself. Returns whether the block goes on after it.
fn translate(
    code: &mut Emitter,
    (instruction, info): (&Instruction, &InstructionInfo),
    bytes: &[u8],
    how: CodeKind,
) -> bool {
    let [next, target] = [instruction.next_ip(), instruction.near_branch_target()].map(Addr::new);
    let flow = instruction.flow_control();
    match flow {
        FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => {
            code.branch(&[0x0f, 0x7f + instruction.condition_code() as u8], target);
        }
        // `loop` and `jrcxz` reach only 127 bytes, so they skip one jump to get to another.
        FlowControl::ConditionalBranch => {
            code.bytes(&[&bytes[..bytes.len() - 1], &[5]].concat());
            code.stand(next, Stage::Arriving);
            let not_taken = code.jump_ahead(JUMP);
            code.stand(target, Stage::Arriving);
            code.copy_rcx();
            code.branch(JUMP, target);
            code.land(not_taken);
            code.stand(next, Stage::Arriving);
            code.copy_rcx();
        }
        FlowControl::UnconditionalBranch => code.branch(JUMP, target),
        FlowControl::Call if instruction.code() == Code::Call_rel32_64 => {
            code.push(next.get());
            code.stand(target, Stage::Arriving);
            code.branch(JUMP, target);
        }
        FlowControl::IndirectCall | FlowControl::IndirectBranch | FlowControl::Return => {
            branch_indirectly(code, instruction, info)
        }
        _ => copy(code, (instruction, info), bytes, (next, Stage::Arriving)),
    }
    let is_call = matches!(instruction.code(), Code::Call_rel32_64 | Code::Call_rm64);
    // Generated code may keep data after a call, and stores to that would look like changes of the code.
    let goes_on = match flow {
        _ if is_call => how == CodeKind::Fixed,
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch | FlowControl::Return => false,
        _ => true,
    };
    code.made.return_addresses.extend((is_call && goes_on).then_some(next));
    goes_on
}

/// Writes an instruction that is no branch. The thread stands at `after` once it has run.
fn copy(
    code: &mut Emitter,
    (instruction, info): (&Instruction, &InstructionInfo),
    bytes: &[u8],
    (after, stage): (Addr, Stage),
) {
    if !instruction.is_ip_rel_memory_operand() {
        code.bytes(&bytes[..instruction.len()]);
    } else if let (Code::Lea_r64_m, Some(register)) = (instruction.code(), number(instruction.op0_register()))
    {
        code.constant(register, instruction.ip_rel_memory_address());
    } else {
        // No instruction uses all of these, and each can stand beside `ah`.
        let is_free = |spare: &Register| {
            info.used_registers().iter().all(|used| used.register().full_register() != *spare)
        };
        let spares =
            [Register::RCX, Register::RAX, Register::RDX, Register::RBX, Register::RSI, Register::RDI];
        let spare = spares.into_iter().find(is_free).unwrap_or(Register::RBP);
        let mut moved = *instruction;
        moved.set_memory_base(spare);
        moved.set_memory_displacement64(0);
        moved.set_memory_displ_size(0);
        code.save(spare.number() as u8);
        code.constant(spare.number() as u8, instruction.ip_rel_memory_address());
        if !code.encode(&moved) {
            code.in_stage(Stage::Untranslated, |code| code.bytes(&[TRAP]));
        }
    }
    code.stand(after, stage);
    code.restore();
    let writes_rcx = |used: &UsedRegister| {
        used.register().full_register() == Register::RCX
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
    };
    if info.used_registers().iter().any(writes_rcx) {
        code.copy_rcx();
    }
}

/// Loads the target into rax, does what the instruction does to the stack, and jumps through the table.
fn branch_indirectly(code: &mut Emitter, instruction: &Instruction, info: &InstructionInfo) {
    code.save(RCX);
    code.save(RAX);
    match (instruction.flow_control(), number(instruction.op0_register())) {
        (FlowControl::Return, _) => {
            code.set_field(context::RETURNED, 1);
            code.wide(LOAD, RAX, Sum::at(RSP));
            code.wide(LEA, RSP, Sum::at(RSP).plus(instruction.stack_pointer_increment() as u64));
        }
        (_, Some(register)) => code.wide(LEA, RAX, Sum::at(register)),
        _ => {
            let is_target =
                |memory: &&UsedMemory| kind_of(instruction, memory).is_some_and(|kind| kind.reads());
            info.used_memory().iter().filter(is_target).for_each(|memory| checks::load_address(code, memory));
            code.wide(LOAD, RAX, Sum::at(RAX));
        }
    }
    if instruction.flow_control() == FlowControl::IndirectCall {
        code.push(instruction.next_ip());
    }
    code.stand(Addr::NULL, Stage::Branching);
    // movzx ecx, ax; jmp gs:[TABLE + 8 * rcx]
    code.bytes(&[0x0f, 0xb7, 0xc8]);
    let displacement = u64::from(arena::BRANCH_TABLE).wrapping_sub(arena::SHADOW.into());
    code.with_memory(
        (&[0x65], false),
        &[0xff],
        4,
        Sum { index: Some(RCX), shift: 3, displacement, base: None },
    );
}

/// The origin of a thread between an indirect branch and its landing.
pub fn branching(offset: u32) -> Origin {
    Origin { offset, pc: Addr::NULL, saved: 1 << RAX | 1 << RCX, stage: Stage::Branching, record: None }
}

/// The code that takes an indirect branch to `target` on to its translation, and any other to the offset `next`.
pub fn landing(target: Addr, next: u32, start: u32) -> Translation {
    let mut code = Emitter::new(start);
    code.set_origin(branching(start));
    code.constant(RCX, target.get().wrapping_neg());
    code.wide(LEA, RCX, Sum::both(RAX, RCX));
    code.bytes(&[IF_RCX_IS_ZERO, 5]);
    code.relative(JUMP, next, &[]);
    code.stand(target, Stage::Arriving);
    code.restore();
    code.branch(JUMP, target);
    code.finish()
}

/// The jump that replaces the trap at the offset `from`.
pub fn jump(from: u32, to: u32) -> Vec<u8> {
    let mut code = Emitter::new(from);
    code.relative(JUMP, to, &[]);
    code.made.code
}
