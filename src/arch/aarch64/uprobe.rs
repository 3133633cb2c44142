//! The instructions that a uprobe may stand on.
//!
//! The kernel replaces a probed instruction with `brk`. At each hit it either simulates the instruction or
//! steps a copy of it elsewhere (arch/arm64/kernel/probes/decode-insn.c). It steps whatever it does not know,
//! which is wrong for any newer instruction that depends on its own address. So this is a list of what is
//! known to be right, and all else is refused. Among the refused:
//!
//! - Loads of a literal, which early 6.1 kernels simulate with an unchecked access to user memory.
//! - Calls, exclusive accesses, and the returns and branches that authenticate a pointer.
//!
//! A plain `ret` is on the list. A kernel that simulates it without popping the guarded control stack cannot
//! be configured to have both that stack and uprobes.
//!
//! `tests/suite/hooks/forms.rs` runs every form on the list with and without a uprobe, and compares the
//! results. That test includes this file, which therefore must not use anything else of the crate.

/// What the kernel puts in place of a probed instruction: `brk #5`.
pub const UPROBE_BREAKPOINT: &[u8] = &0xd420_00a0u32.to_le_bytes();

/// The safe forms, each as a mask and the bits that an instruction has under that mask.
pub const SAFE_FORMS: [(u32, u32); 19] = [
    // The kernel simulates these.
    (0xfc00_0000, 0x1400_0000), // b
    (0xff00_0010, 0x5400_0000), // b.cond
    (0x7e00_0000, 0x3400_0000), // cbz, cbnz
    (0x7e00_0000, 0x3600_0000), // tbz, tbnz
    (0xffff_ffff, 0xd65f_03c0), // ret
    (0x1f00_0000, 0x1000_0000), // adr, adrp
    // The kernel steps these.
    (0xffff_ffff, 0xd503_201f), // nop
    (0xffff_ff3f, 0xd503_241f), // bti
    (0xffff_ffbf, 0xd503_233f), // paciasp, pacibsp
    (0xffff_ffe0, 0xd53b_d040), // mrs from tpidr_el0
    (0x1f80_0000, 0x1100_0000), // add, sub and cmp with an immediate
    (0x1f80_0000, 0x1200_0000), // and, orr and eor with an immediate
    (0x1f80_0000, 0x1280_0000), // movz, movn, movk
    (0x1f80_0000, 0x1300_0000), // shifts and extensions
    (0x1f00_0000, 0x0a00_0000), // mov, and, orr and eor of registers
    (0x1f20_0000, 0x0b00_0000), // add, sub and cmp of registers
    (0x3f80_0000, 0x3900_0000), // ldr and str of a general register, at an offset
    (0xffe0_0c00, 0xf800_0c00), // str of a general register, with pre-index
    (0xff00_0000, 0xa900_0000), // ldp and stp of general registers, at an offset or with pre-index
];

/// Whether `code` starts with an instruction that does the same under a uprobe on every supported kernel.
pub fn is_safe_under_uprobe(code: &[u8]) -> bool {
    let word = code.first_chunk().map(|bytes| u32::from_le_bytes(*bytes));
    word.is_some_and(|word| SAFE_FORMS.iter().any(|&(mask, bits)| word & mask == bits))
}
