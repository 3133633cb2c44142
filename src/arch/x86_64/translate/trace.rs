//! Translates a block into the same code with a trace in the place of the checks.
//!
//! The block is cut into stretches. Each time that one runs, it appends a record to the trace: its number, and the
//! registers that the plan asks for. rcx points to the end of that record, and gets its own value back only where an
//! instruction needs it. A thread can stop anywhere, but enters only at the start of a stretch.
//!
//! No store is checked, so code that may change is compared with its translation before each instruction.

use super::emitter::{Emitter, JUMP, LEA, LOAD, RAX, RCX, STORE, Sum, TRAP};
use super::{MAX_INSTRUCTION, X87_ADDRESS, compare_with_memory, hooks, is_untranslatable, is_x87, translate};
use crate::arch::x86_64::operands::{DWARF_NUMBERS, decode};
use crate::arch::{CodeKind, MAX_STRETCH, OpenRecord, Stage, StretchRecord, Translation, TranslationPlan};
use crate::model::Addr;
use crate::sys::check_code::context;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Register};

struct Tracer<'a> {
    code: Emitter,
    factory: InstructionInfoFactory,
    plan: &'a dyn TranslationPlan,
    how: CodeKind,
}

/// Translates the code at `pc` as [`block`](super::block) does, but with a trace.
pub fn traced_block(
    (bytes, pc): (&[u8], Addr),
    how: CodeKind,
    start: u32,
    plan: &dyn TranslationPlan,
) -> Translation {
    let mut tracer = Tracer { code: Emitter::new(start), factory: InstructionInfoFactory::new(), plan, how };
    let mut next = pc;
    loop {
        let (at, rest) = (next, &bytes[(next - pc) as usize..]);
        let (stretch, code) = (tracer.stretch_at(rest, at), &mut tracer.code);
        code.stand(at, Stage::Arriving);
        // An instruction that `bytes` have cut short begins another block.
        if at != pc && (plan.is_translated(at) || stretch.is_empty()) {
            code.branch(JUMP, at);
            break;
        }
        hooks(code, at, plan);
        let Some(last) = stretch.last() else {
            code.in_stage(Stage::Untranslated, |code| code.bytes(&[TRAP]));
            next = at.wrapping_add(MAX_INSTRUCTION as u64);
            break;
        };
        next = Addr::new(last.next_ip());
        if !tracer.stretch(&stretch, &rest[..(next - at) as usize]) {
            break;
        }
    }
    Translation { len: next - pc, ..tracer.code.finish() }
}

impl Tracer<'_> {
    /// The instructions of the stretch at `pc`. Only its first may have hooks.
    fn stretch_at(&mut self, bytes: &[u8], pc: Addr) -> Vec<Instruction> {
        let mut stretch = Vec::new();
        for instruction in decode(bytes, pc.get()).take(MAX_STRETCH) {
            let hooks = self.plan.hooks(Addr::new(instruction.ip()));
            if !stretch.is_empty() && (hooks.traps || hooks.probes.is_some())
                || is_untranslatable(&instruction, self.factory.info(&instruction), self.plan)
            {
                break;
            }
            stretch.push(instruction);
            if instruction.flow_control() != FlowControl::Next {
                break;
            }
        }
        stretch
    }

    /// Writes a stretch, whose code is `bytes`. Returns whether the block goes on after it.
    fn stretch(&mut self, stretch: &[Instruction], mut bytes: &[u8]) -> bool {
        let pc = Addr::new(stretch[0].ip());
        let (record, mut goes_on) = (self.plan.record_of(bytes, pc), true);
        let (words, code) = (record.values.len() as u8 + 1, &mut self.code);
        code.stand(pc, Stage::Tracing);
        load_cursor(code);
        // mov qword [rcx], number
        code.wide(&[0xc7], 0, Sum::at(RCX));
        code.bytes(&record.number.to_le_bytes());
        code.wide(LEA, RCX, Sum::at(RCX).plus(8 * u64::from(words)));
        code.with_field(STORE, RCX, context::TRACE_CURSOR);
        for (index, instruction) in (0..).zip(stretch) {
            let (at, next, own) =
                (Addr::new(instruction.ip()), Addr::new(instruction.next_ip()), &bytes[..instruction.len()]);
            let (unfinished, is_branch) =
                (stretch.len() as u8 - index, instruction.flow_control() != FlowControl::Next);
            let before = (at, OpenRecord { words, unfinished });
            let after =
                if is_branch { before } else { (next, OpenRecord { words, unfinished: unfinished - 1 }) };
            code.open = Some([before, after]);
            code.stand(at, Stage::Tracing);
            if self.how != CodeKind::Fixed {
                compare_with_memory(code, own, at);
            }
            write_values(code, &record, (index, false));
            if is_x87(instruction) {
                code.made.leaves_address_in = Some(X87_ADDRESS);
            }
            let info = self.factory.info(instruction);
            let uses_rcx =
                info.used_registers().iter().any(|used| used.register().full_register() == Register::RCX);
            code.stand(at, Stage::Begun);
            if is_branch || uses_rcx || instruction.is_ip_rel_memory_operand() {
                code.restore();
                goes_on = translate(code, (instruction, info), own, self.how);
            } else {
                code.bytes(own);
                code.stand(next, Stage::Arriving);
            }
            write_values(code, &record, (index, true));
            bytes = &bytes[own.len()..];
        }
        code.open = None;
        if goes_on {
            code.restore();
        }
        goes_on
    }
}

/// Points rcx to the end of the trace, unless it does so already.
fn load_cursor(code: &mut Emitter) {
    if code.origin().saved >> RCX & 1 == 0 {
        code.save(RCX);
        code.with_field(LOAD, RCX, context::TRACE_CURSOR);
    }
}

/// Writes the record's values from before one instruction, or from after it.
fn write_values(code: &mut Emitter, record: &StretchRecord, when: (u8, bool)) {
    let values = record.values.iter().enumerate();
    for (index, value) in values.filter(|(_, value)| (value.instruction, value.is_after) == when) {
        load_cursor(code);
        let place = Sum::at(RCX).plus((8 * (record.values.len() - index) as u64).wrapping_neg());
        match DWARF_NUMBERS.iter().position(|&each| each == value.register).map(|number| number as u8) {
            Some(number) if number != RCX => code.wide(STORE, number, place),
            number => {
                code.save(RAX);
                code.with_field(LOAD, RAX, number.map_or(context::THREAD_POINTER, |_| context::SAVED + 8));
                code.wide(STORE, RAX, place);
                code.restore();
            }
        }
    }
}
