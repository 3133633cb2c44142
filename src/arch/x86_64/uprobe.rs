//! The instructions that a uprobe may stand on.
//!
//! The kernel replaces the first byte of a probed instruction with `int3`. At each hit it either emulates the
//! instruction or steps a copy of it elsewhere (arch/x86/kernel/uprobes.c), and it accepts instructions for
//! which it does that wrongly. So this is a list of what is known to be right, and all else is refused. Among
//! the refused:
//!
//! - VEX and EVEX instructions. Linux 6.1 chooses what to emulate by the opcode byte alone, and so takes
//!   `vmovq` (0x7e) for `jle`.
//! - `xchg %r8,%rax`, which has the opcode of `nop` and is skipped like one.
//! - `call`. Its emulation pushes no return address on a shadow stack, so the next `ret` faults.
//! - Long `nop`s, which later kernels rewrite into a call that overwrites the red zone.
//!
//! `tests/suite/hooks/forms.rs` runs every form on the list with and without a uprobe, and compares the
//! results. That test includes this file, which therefore must not use anything else of the crate.

/// What the kernel puts at the start of a probed instruction: `int3`.
pub const UPROBE_BREAKPOINT: &[u8] = &[0xcc];

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const BND: u8 = 0xf2;
const REP: u8 = 0xf3;
const FS: u8 = 0x64;

/// Whether `code` starts with an instruction that does the same under a uprobe on every supported kernel.
pub fn is_safe_under_uprobe(code: &[u8]) -> bool {
    match code {
        // The kernel emulates these: `nop`, the push of a register, and direct jumps.
        [0x90, ..] | [0x50..=0x57, ..] | [0x41, 0x50..=0x57, ..] => true,
        [0xe9 | 0xeb | 0x70..=0x7f, ..] | [0x0f, 0x80..=0x8f, ..] => true,
        // The kernel steps all the others. The first are `ret`, and the jump through a word of the GOT.
        [0xc3, ..] | [REP | BND, 0xc3, ..] | [0xff, 0x25, ..] | [BND, 0xff, 0x25, ..] => true,
        // A load of a thread-local word.
        [FS, 0x48 | 0x4c, 0x8b, ..] => true,
        // A REX prefix only widens an instruction, or chooses other registers.
        [0x40..=0x4f, rest @ ..] => is_integer_operation(rest),
        _ => code.starts_with(&ENDBR64) || is_integer_operation(code),
    }
}

/// Whether `code`, which has no prefix, starts with a plain move or sum of general registers.
fn is_integer_operation(code: &[u8]) -> bool {
    let extension = |modrm: u8| modrm >> 3 & 7;
    match *code {
        // `movsxd`, `movzx` and `movsx`.
        [0x63, ..] | [0x0f, 0xb6 | 0xb7 | 0xbe | 0xbf, ..] => true,
        // `add`, `or`, `adc`, `sbb`, `and`, `sub`, `xor` and `cmp` have six opcodes each.
        [opcode @ 0x00..=0x3f, ..] => opcode & 7 < 6,
        // The same with an immediate.
        [0x80 | 0x81 | 0x83, ..] => true,
        // `test`, `mov` and `lea`.
        [0x84 | 0x85 | 0x88..=0x8b | 0x8d | 0xb8..=0xbf, ..] => true,
        // `mov` and `test` with an immediate. Other extensions are other instructions, such as `xbegin`.
        [0xc6 | 0xc7 | 0xf6 | 0xf7, modrm, ..] => extension(modrm) == 0,
        _ => false,
    }
}
