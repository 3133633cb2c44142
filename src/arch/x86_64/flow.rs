//! Decodes instructions into operations. Moves are exact to the byte; the rest mix their inputs.

use super::decode::{number, writes};
use super::{FRAME_POINTER, RESULT_REGISTER, STACK_POINTER};
use crate::arch::{AddressForm, Cell, Control, Formula, Lane, Lanes, MemoryAccess, Operation};
use crate::model::Addr;
use iced_x86::{
    Decoder, DecoderOptions, EncodingKind, FlowControl, Instruction as Decoded, InstructionInfo,
    InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};

/// A number that no general register has. In an address it stands for the thread pointer.
pub const THREAD_BASE: Option<u8> = Some(31);
const VECTOR_BYTES: u8 = 64;

/// The operations of `code`, which lies at `start`, up to the first bytes that are none.
pub fn operations(code: &[u8], start: Addr) -> impl Iterator<Item = Operation> {
    let mut factory = InstructionInfoFactory::new();
    let decoder = Decoder::with_ip(64, code, start.get(), DecoderOptions::NONE).into_iter();
    decoder.take_while(|decoded| !decoded.is_invalid()).map(move |decoded| {
        Builder { decoded: &decoded, info: factory.info(&decoded), operation: Operation::default() }.build()
    })
}

fn reads(access: OpAccess) -> bool {
    !matches!(access, OpAccess::None | OpAccess::Write | OpAccess::CondWrite | OpAccess::NoMemAccess)
}

fn lane_of(register: Register) -> Option<Lane> {
    let is_high = matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
    let cell = match number(register) {
        Some(number) => Cell::General(number),
        None if register.is_vector_register() => Cell::Vector(register.number() as u8),
        None if register.is_k() => Cell::Vector(32 + register.number() as u8),
        None => return None,
    };
    Some(Lane { cell, offset: is_high.into(), len: register.size() as u8 })
}

fn form(base: Register, index: Register, scale: u32, displacement: u64) -> Option<AddressForm> {
    let part = |register| if register == Register::None { Some(None) } else { number(register).map(Some) };
    let shift = scale.trailing_zeros() as u8;
    Some(AddressForm {
        base: part(base)?,
        index: part(index)?,
        shift,
        narrow_index_signed: None,
        displacement,
    })
}

fn address(memory: &UsedMemory) -> Option<AddressForm> {
    let form = form(memory.base(), memory.index(), memory.scale(), memory.displacement())?;
    match (memory.segment(), form.base, form.index) {
        (Register::FS, None, _) => Some(AddressForm { base: THREAD_BASE, ..form }),
        (Register::FS, base, None) => Some(AddressForm { base: THREAD_BASE, index: base, shift: 0, ..form }),
        (Register::FS | Register::GS, ..) => None,
        _ => Some(form).filter(|_| !memory.base().is_gpr32() && !memory.index().is_gpr32()),
    }
}

struct Builder<'a> {
    decoded: &'a Decoded,
    info: &'a InstructionInfo,
    operation: Operation,
}

impl Builder<'_> {
    fn build(mut self) -> Operation {
        let decoded = self.decoded;
        let access = |memory: &UsedMemory| {
            let size =
                if decoded.is_string_instruction() { decoded.memory_size() } else { memory.memory_size() };
            MemoryAccess {
                address: address(memory),
                width: size.size().clamp(1, VECTOR_BYTES.into()) as u8,
                reads: reads(memory.access()),
                writes: writes(memory.access()),
            }
        };
        self.operation.accesses = self.info.used_memory().iter().map(access).collect();
        (self.operation.addr, self.operation.len) = (Addr::new(decoded.ip()), decoded.len() as u8);
        self.operation.is_string = decoded.is_string_instruction();
        self.control();
        if self.moves().or_else(|| self.shuffles()).or_else(|| self.stack()).is_none() {
            self.arithmetic();
        }
        self.mix_the_rest();
        self.operation
    }

    fn control(&mut self) {
        let decoded = self.decoded;
        let target = (decoded.op0_kind() == OpKind::NearBranch64).then(|| Addr::new(decoded.near_branch64()));
        self.operation.control = match (decoded.flow_control(), target) {
            _ if decoded.mnemonic() == Mnemonic::Syscall => Control::SystemCall,
            (FlowControl::ConditionalBranch, Some(target)) => Control::Branch(target),
            (FlowControl::UnconditionalBranch | FlowControl::IndirectBranch, _) => Control::Jump(target),
            (FlowControl::Call | FlowControl::IndirectCall, _) => Control::Call(target),
            (FlowControl::Return, _) => Control::Return,
            (FlowControl::Interrupt | FlowControl::Exception, _) => Control::Trap,
            _ => Control::Next,
        };
        self.operation.subject = match self.operation.control {
            Control::Branch(_) => self.inputs(),
            Control::Return => self.memory(false).into_iter().collect(),
            Control::Jump(None) | Control::Call(None) => self.source(0).into_iter().collect(),
            _ if matches!(decoded.mnemonic(), Mnemonic::Div | Mnemonic::Idiv) => {
                self.source(0).into_iter().collect()
            }
            _ => Lanes::new(),
        };
    }

    fn memory(&self, written: bool) -> Option<Lane> {
        let mut accesses = self.operation.accesses.iter().zip(0..);
        let (access, index) = accesses.find(|(it, _)| if written { it.writes } else { it.reads })?;
        Some(Lane::low(Cell::Memory(index), access.width))
    }

    fn operand(&self, index: u32, written: bool) -> Option<Lane> {
        match self.decoded.op_kind(index) {
            _ if index >= self.decoded.op_count() || self.decoded.try_immediate(index).is_ok() => None,
            OpKind::Register => lane_of(self.decoded.op_register(index)),
            _ => self.memory(written),
        }
    }

    fn source(&self, index: u32) -> Option<Lane> {
        self.operand(index, false)
    }

    /// Sets the low `len` bytes of the first operand. A narrower result is extended over the operand.
    fn result(&mut self, len: u8, formula: Formula, signed: bool) -> Option<()> {
        let to = self.operand(0, true)?;
        self.operation.set_extended(to.part(0, len.min(to.len)), formula, to.end(), signed);
        match to.cell {
            Cell::General(_) if to.len == 4 => {
                self.operation.set(to.part(4, 4), Formula::Extension { signed: false })
            }
            Cell::Vector(_) if to.len < VECTOR_BYTES && self.decoded.encoding() != EncodingKind::Legacy => {
                self.operation
                    .set(to.part(to.len, VECTOR_BYTES - to.len), Formula::Extension { signed: false });
            }
            _ => {}
        }
        Some(())
    }

    fn copy(&mut self, most: u8, signed: bool) -> Option<()> {
        if let Ok(value) = self.decoded.try_immediate(1) {
            return self.result(most, Formula::Constant(value), false);
        }
        let (to, from) = (self.operand(0, true)?, self.source(self.decoded.op_count() - 1)?);
        let len = most.min(from.len).min(to.len);
        self.result(len, Formula::Copy(from.part(0, len)), signed)
    }

    fn moves(&mut self) -> Option<()> {
        use Mnemonic::*;
        let decoded = self.decoded;
        let is_of_registers =
            decoded.op0_kind() == OpKind::Register && decoded.op1_kind() == OpKind::Register;
        match decoded.mnemonic() {
            Movd | Vmovd | Movss | Vmovss => self.copy(4, false),
            Movsd if is_of_registers => self.lanes(&[(0, self.source(1)?.part(0, 8))]),
            Movq | Vmovq | Movsd | Vmovsd => self.copy(8, false),
            Movsx | Movsxd => self.copy(8, true),
            Mov | Movzx | Movnti | Movsb | Movsw | Movsq | Stosb | Stosw | Stosd | Stosq | Movaps
            | Movups | Movapd | Movupd | Movdqa | Movdqu | Lddqu | Movntdq | Movntps | Vmovaps | Vmovups
            | Vmovapd | Vmovupd | Vmovdqa | Vmovdqu | Vmovntdq | Vmovdqa32 | Vmovdqa64 | Vmovdqu8
            | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 => self.copy(VECTOR_BYTES, false),
            Cdqe => {
                let low = Lane::general(RESULT_REGISTER).part(0, 4);
                self.operation.set_extended(low, Formula::Copy(low), 8, true);
                Some(())
            }
            Xchg => {
                self.operation.set(self.operand(1, true)?, Formula::Copy(self.source(0)?));
                self.copy(8, false)
            }
            _ if decoded.condition_code() != iced_x86::ConditionCode::None && decoded.op_count() == 2 => {
                self.result(8, Formula::Either(self.source(0)?, self.source(1)?), false)
            }
            _ => None,
        }
    }

    /// Copies each of `sources` to its offset in the first operand.
    fn lanes(&mut self, sources: &[(u8, Lane)]) -> Option<()> {
        let to = self.operand(0, true)?;
        for &(offset, from) in sources {
            self.operation.set(to.part(offset, from.len), Formula::Copy(from));
        }
        Some(())
    }

    /// How compilers put two neighbouring members into one register, and take them out.
    fn shuffles(&mut self) -> Option<()> {
        use Mnemonic::*;
        let (decoded, count) = (self.decoded, self.decoded.op_count());
        let choice = decoded.try_immediate(count.checked_sub(1)?).ok().map(|choice| choice as u8);
        let last = count.checked_sub(1 + u32::from(choice.is_some()))?;
        let (first, second) = (self.source(last.checked_sub(1)?), self.source(last)?);
        let (low, high) = (|lane: Lane| lane.part(0, 8), |lane: Lane| lane.part(8, 8));
        let stores = decoded.op0_kind() == OpKind::Memory;
        match (decoded.mnemonic(), choice) {
            _ if self.operand(0, true)?.len > 16 => None,
            (Movhps | Movhpd | Vmovhps | Vmovhpd, _) if stores => self.lanes(&[(0, high(second))]),
            (Movhlps, _) => self.lanes(&[(0, high(second))]),
            (Movlps | Movlpd, _) => self.lanes(&[(0, low(second))]),
            (Movhps | Movhpd | Vmovhps | Vmovhpd | Movlhps | Punpcklqdq | Vpunpcklqdq | Unpcklpd, _)
            | (Pinsrq | Vpinsrq, Some(1)) => self.lanes(&[(0, low(first?)), (8, low(second))]),
            (Movddup | Vmovddup | Vpbroadcastq, _) => self.lanes(&[(0, low(second)), (8, low(second))]),
            (Pextrq | Vpextrq, Some(half)) => self.lanes(&[(0, second.part(half % 2 * 8, 8))]),
            (Punpckldq | Vpunpckldq, _) => {
                let (a, b) = (first?, second);
                self.lanes(&[(0, a.part(0, 4)), (4, b.part(0, 4)), (8, a.part(4, 4)), (12, b.part(4, 4))])
            }
            (Pshufd | Vpshufd, Some(order)) => {
                self.lanes(&[0, 1, 2, 3].map(|at| (4 * at, second.part(4 * (order >> (2 * at) & 3), 4))))
            }
            _ => None,
        }
    }

    fn stack(&mut self) -> Option<()> {
        let (decoded, pointer) = (self.decoded, Lane::general(STACK_POINTER));
        let moved = Formula::offset(STACK_POINTER, decoded.stack_pointer_increment() as u64);
        match decoded.mnemonic() {
            Mnemonic::Push => {
                let value = decoded.try_immediate(0).ok().map(Formula::Constant);
                self.operation.set(self.memory(true)?, value.or(self.source(0).map(Formula::Copy))?);
            }
            Mnemonic::Pop => self.result(8, Formula::Copy(self.memory(false)?), false)?,
            Mnemonic::Call => self.operation.set(self.memory(true)?, Formula::Constant(decoded.next_ip())),
            Mnemonic::Ret => {}
            Mnemonic::Leave => {
                self.operation.set(Lane::general(FRAME_POINTER), Formula::Copy(self.memory(false)?));
                self.operation.set(pointer, Formula::offset(FRAME_POINTER, 8));
                return Some(());
            }
            _ => return None,
        }
        self.operation.set(pointer, moved);
        Some(())
    }

    fn arithmetic(&mut self) -> Option<()> {
        use Mnemonic::*;
        let decoded = self.decoded;
        let (own, other) = (number(decoded.op0_register()), number(decoded.op1_register()));
        let (constant, last) = (decoded.try_immediate(1).ok(), decoded.op_count().checked_sub(1)?);
        let is_with_itself = last > 0
            && decoded.op_register(last) != Register::None
            && decoded.op_register(last) == decoded.op_register(last - 1);
        let formula = match decoded.mnemonic() {
            Xor | Sub | Pxor | Xorps | Xorpd | Vpxor | Vxorps | Vpxord if is_with_itself => {
                Formula::Constant(0)
            }
            Pcmpeqd | Vpcmpeqd if is_with_itself => Formula::Constant(u64::MAX),
            Lea if decoded.is_ip_rel_memory_operand() => Formula::Constant(decoded.ip_rel_memory_address()),
            Lea => Formula::Sum(form(
                decoded.memory_base(),
                decoded.memory_index(),
                decoded.memory_index_scale(),
                decoded.memory_displacement64(),
            )?),
            _ if decoded.op0_register().size() < 4 => return None,
            Add if other.is_some() => {
                Formula::Sum(AddressForm { base: Some(own?), index: other, ..Default::default() })
            }
            Add => Formula::offset(own?, constant?),
            Sub => Formula::offset(own?, constant?.wrapping_neg()),
            Inc => Formula::offset(own?, 1),
            Dec => Formula::offset(own?, u64::MAX),
            Shl => Formula::Sum(AddressForm {
                index: Some(own?),
                shift: constant? as u8 % 64,
                ..Default::default()
            }),
            _ => return None,
        };
        self.result(VECTOR_BYTES, formula, false)
    }

    /// All that it reads, but for the registers that only give an address.
    fn inputs(&self) -> Lanes {
        let decoded = self.decoded;
        let is_data = |register: Register| {
            let is_it = |other: Register| other.full_register() == register.full_register();
            (0..decoded.op_count()).any(|index| is_it(decoded.op_register(index)))
                || !self.info.used_memory().iter().any(|memory| is_it(memory.base()) || is_it(memory.index()))
        };
        let used =
            self.info.used_registers().iter().filter(|it| reads(it.access()) && is_data(it.register()));
        let mut inputs: Lanes = used.filter_map(|it| lane_of(it.register())).collect();
        inputs.extend(
            self.memory(false).into_iter().chain((decoded.rflags_read() != 0).then_some(Lane::FLAGS)),
        );
        inputs.dedup();
        inputs
    }

    fn mix_the_rest(&mut self) {
        let written = self.info.used_registers().iter().filter(|used| writes(used.access()));
        let flags = (self.decoded.rflags_modified() != 0).then_some(Lane::FLAGS);
        let inputs = self.inputs();
        for to in written.filter_map(|used| lane_of(used.register())).chain(self.memory(true)).chain(flags) {
            if !self.operation.changes(to.cell) {
                self.operation.set(to, Formula::Mix(inputs.clone()));
            }
        }
    }
}
