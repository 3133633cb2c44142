//! Machine code for every form of instruction that may have a uprobe, in the slots that `uprobe_forms.c` runs.

#[cfg_attr(target_arch = "x86_64", path = "../../../src/arch/x86_64/uprobe.rs")]
#[cfg_attr(target_arch = "aarch64", path = "../../../src/arch/aarch64/uprobe.rs")]
#[expect(dead_code, reason = "only the list is tested here")]
mod list;

pub use list::is_safe_under_uprobe;

pub const SLOT_BYTES: usize = 32;
/// The data page lies this far before the first slot.
const PAGE_BYTES: usize = 4096;

#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use super::*;
    use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Register};
    use std::collections::BTreeMap;

    /// `movzbl 0(%r13),%eax`, which reads its own first byte, and so must differ under a uprobe.
    pub const CONTROL: [u8; 5] = [0x41, 0x0f, 0xb6, 0x45, 0];
    /// `lea 1(%r11),%r11`, which a jump that is taken passes over.
    const COUNT: [u8; 4] = [0x4d, 0x8d, 0x5b, 1];
    /// In the data page: where the operands are. Its first word has the address to go back to.
    const OPERAND: usize = 256;

    fn decode(code: &[u8]) -> Instruction {
        Decoder::new(64, code, DecoderOptions::NONE).decode()
    }

    /// Tries every opcode under every kind of prefix, and keeps what the list allows: one of each operation with
    /// each kind of operand. So a form that is added to the list is tested without a change here.
    pub fn allowed() -> Vec<Vec<u8>> {
        let legacy: [&[u8]; 9] =
            [&[], &[0x66], &[0x67], &[0xf0], &[0xf2], &[0xf3], &[0x3e], &[0x64], &[0x65]];
        let escapes: [&[u8]; 4] = [&[], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]];
        // Each with %rsi, the kernel's first choice of a scratch register, as the other operand where it can be.
        let operands = |extension: u8| {
            let field = extension << 3;
            [vec![0xc2 | field], vec![0x03 | field], vec![0x05 | field], vec![0x04 | field, 0x25]]
        };
        let mut forms = BTreeMap::new();
        for (prefix, rex) in
            legacy.into_iter().flat_map(|it| [&[][..], &[0x48], &[0x41]].map(|rex| (it, rex)))
        {
            for (escape, opcode) in
                escapes.into_iter().flat_map(|it| (0..=255).map(move |opcode| (it, opcode)))
            {
                for operand in [6, 0, 1, 2, 3, 4, 5, 7].into_iter().flat_map(operands) {
                    let mut code = [prefix, rex, escape, &[opcode], &operand, &[0; 12]].concat();
                    if !is_safe_under_uprobe(&code) {
                        continue;
                    }
                    let decoded = decode(&code);
                    code.truncate(decoded.len());
                    if !decoded.is_invalid() && can_run(&decoded) {
                        forms
                            .entry((prefix, decoded.code(), decoded.memory_base(), pushed(&decoded)))
                            .or_insert(code);
                    }
                }
            }
        }
        forms.into_values().collect()
    }

    /// The kernel emulates the push of each register by code of its own.
    fn pushed(decoded: &Instruction) -> Option<Register> {
        decoded.is_stack_instruction().then(|| decoded.op0_register())
    }

    /// Whether its memory operand, if any, is in the data page or at the thread pointer.
    fn can_run(decoded: &Instruction) -> bool {
        let has_memory = decoded.op_kinds().any(|kind| kind == iced_x86::OpKind::Memory);
        match (decoded.segment_prefix(), decoded.memory_base()) {
            _ if !has_memory => true,
            (Register::FS, base) => base == Register::None,
            (_, base) => [Register::RBX, Register::RIP].contains(&base),
        }
    }

    pub fn slot(index: usize, form: &[u8]) -> Vec<u8> {
        let mut decoder = Decoder::new(64, form, DecoderOptions::NONE);
        let (decoded, mut code) = (decoder.decode(), form.to_vec());
        let offsets = decoder.get_constant_offsets(&decoded);
        let distance = |to: usize, end: usize| {
            (to.wrapping_sub(PAGE_BYTES + index * SLOT_BYTES + end) as u32).to_le_bytes()
        };
        if decoded.is_ip_rel_memory_operand() {
            let to = if decoded.flow_control() == FlowControl::Next { OPERAND } else { 0 };
            code[offsets.displacement_offset()..][..4].copy_from_slice(&distance(to, form.len()));
        }
        if offsets.has_immediate() {
            let immediate = &mut code[offsets.immediate_offset()..][..offsets.immediate_size()];
            immediate.fill(0);
            immediate[0] = COUNT.len() as u8;
        }
        code.extend(COUNT);
        code.extend([0xff, 0x25]);
        code.extend(distance(0, code.len() + 4));
        code.resize(SLOT_BYTES, 0);
        code
    }
}

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    use super::*;

    /// `ldr w0, [x13]`, which reads itself, and so must differ under a uprobe.
    pub const CONTROL: [u8; 4] = 0xb940_01a0u32.to_le_bytes();

    /// Branches lead two instructions on. Accesses go by x3 or sp.
    const EXAMPLES: &str = "
        14000002 34000041 35000041 b4000041 b5000041 36080041 37080041 b6f80041 b7f80041 d65f03c0
        10000041 70ffffe1 90000001 d0ffffe1 d503201f d503241f d503245f d503249f d50324df d503233f d503237f d53bd041
        91004041 d10083ff 910003e1 7100403f b1004041 92401c41 32001c41 d2401c41 f2401c3f
        d2800541 92800541 f2a00541 52800541 d37df041 d343fc41 93407c41 b3401c41
        aa0203e1 2a0203e1 8a040041 ca040c41 ea04003f aa2203e1 8b040041 cb040c41 eb04003f 6b04003f
        f9400461 b9400461 79400461 39400461 f9000461 b9000461 79000461 39000461 f94007e1 f90007e1 f81f0ffe
        a9bf7be1 a9017be1 a9010861 a9410861 a9c10861";

    /// An example of each form on the list, and a branch on each condition.
    pub fn allowed() -> Vec<Vec<u8>> {
        let examples = EXAMPLES.split_whitespace().map(|hex| u32::from_str_radix(hex, 16).unwrap());
        let words = Vec::from_iter(examples.chain((0..16).map(|condition| 0x5400_0040 | condition)));
        for (mask, bits) in list::SAFE_FORMS {
            assert!(words.iter().any(|word| word & mask == bits), "{bits:#x} has no example");
        }
        words.into_iter().map(|word| word.to_le_bytes().to_vec()).collect()
    }

    pub fn slot(index: usize, form: &[u8]) -> Vec<u8> {
        const COUNT: u32 = 0x9100_056b; // add x11, x11, #1
        const LOAD: u32 = 0x5800_0011; // ldr x17, LABEL
        const JUMP: u32 = 0xd61f_0220; // br x17
        let words_back = ((PAGE_BYTES + index * SLOT_BYTES + 8) / 4) as u32;
        let rest = [COUNT, LOAD | (words_back.wrapping_neg() & 0x7_ffff) << 5, JUMP].map(u32::to_le_bytes);
        let mut code = [form, rest.as_flattened()].concat();
        code.resize(SLOT_BYTES, 0);
        code
    }
}
