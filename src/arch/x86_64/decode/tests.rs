use super::*;
use crate::arch::{SIGN_FLAG, UpdateEvidence, ZERO_FLAG};
use crate::model::{AddrRange, Registers, VectorRegisters};

/// The bytes and the value that the last instruction of `code` accesses, when general register N holds
/// `0x1100 * (N + 1)` after it.
fn access(code: &[u8]) -> (Option<AddrRange>, Option<u64>) {
    let registers = Registers {
        general: std::array::from_fn(|number| 0x1100 * (number as u64 + 1)),
        ..Registers::default()
    };
    let operand =
        trap_candidates(code, Addr::new(0x1000), true, Addr::new(0x1000) + code.len() as u64)[0].operands[0];
    (operand.bytes(&registers), operand.data.and_then(|data| data.general(&registers)))
}

#[test]
fn operands_are_read_from_the_registers_after_the_instruction() {
    let at = |addr, len| Some(AddrRange { addr: Addr::new(addr), len });
    assert_eq!(access(&[0x90, 0x88, 0x63, 0x08]), (at(0x4408, 1), Some(0x11)), "mov [rbx+8], ah");
    assert_eq!(access(&[0xc7, 0x05, 1, 0, 0, 0, 7, 0, 0, 0]), (at(0x100b, 4), Some(7)), "mov [rip+1], 7");
    assert_eq!(access(&[0xab]), (at(0x65fc, 4), Some(0x1100)), "stosd has moved rdi on");
    assert_eq!(access(&[0x53]), (at(0x8800, 8), Some(0x4400)), "push rbx");
    assert_eq!(access(&[0x48, 0x8b, 0x00]), (None, Some(0x1100)), "mov rax, [rax] has lost its address");
    assert_eq!(access(&[0x87, 0x03]), (at(0x4400, 4), None), "xchg [rbx], eax has lost its value");
}

fn last_of(code: &[u8]) -> Instruction {
    trap_candidates(code, Addr::new(0x1000), true, Addr::new(0x1000) + code.len() as u64).remove(0)
}

#[test]
fn a_masked_store_writes_the_elements_that_its_mask_selects() {
    // Every store is based on rdi. k1 and ymm1 select elements 1, 2 and 5, and zmm2 has the indexes -3 * N.
    let mut vectors = VectorRegisters { masks: [0, 0b10_0110, 0, 0, 0, 0, 0, 0], ..Default::default() };
    for lane in [1, 2, 5] {
        vectors.bytes[1][4 * lane + 3] = 0x80;
    }
    for (lane, index) in vectors.bytes[2].chunks_mut(4).enumerate() {
        index.copy_from_slice(&(-3 * lane as i32).to_le_bytes());
    }
    let mut registers = Registers::default();
    registers.general[5] = 0x5000;
    let written = |code: &[u8]| {
        let runs = last_of(code).masked_writes(&registers, &vectors)?;
        Some(runs.iter().map(|run| (run.addr.get() as i64 - 0x5000, run.len)).collect::<Vec<_>>())
    };
    type Runs = &'static [(i64, u64)];
    let cases: [(&str, &[u8], Runs); 8] = [
        ("vpmaskmovd [rdi], ymm1, ymm0", &[0xc4, 0xe2, 0x75, 0x8e, 0x07], &[(4, 8), (20, 4)]),
        ("vmaskmovpd [rdi], xmm1, xmm0", &[0xc4, 0xe2, 0x71, 0x2f, 0x07], &[(0, 8)]),
        ("maskmovdqu xmm0, xmm1", &[0x66, 0x0f, 0xf7, 0xc1], &[(7, 1), (11, 1)]),
        ("vmovdqu8 [rdi]{k1}, zmm0", &[0x62, 0xf1, 0x7f, 0x49, 0x7f, 0x07], &[(1, 2), (5, 1)]),
        ("vmovdqu8 [rdi]{k2}, zmm0", &[0x62, 0xf1, 0x7f, 0x4a, 0x7f, 0x07], &[]),
        ("vpmovdw [rdi]{k1}, zmm0", &[0x62, 0xf2, 0x7e, 0x49, 0x33, 0x07], &[(2, 4), (10, 2)]),
        ("vpcompressd [rdi]{k1}, zmm0", &[0x62, 0xf2, 0x7d, 0x49, 0x8b, 0x07], &[(0, 12)]),
        (
            "vpscatterdd [rdi+zmm2*4]{k1}, zmm0",
            &[0x62, 0xf2, 0x7d, 0x49, 0xa0, 0x04, 0x97],
            &[(-60, 4), (-24, 4), (-12, 4)],
        ),
    ];
    for (text, code, expected) in cases {
        assert_eq!(written(code).as_deref(), Some(expected), "{text}");
    }
    assert_eq!(written(&[0xc5, 0xfe, 0x7f, 0x07]), None, "vmovdqu [rdi], ymm0 has no mask");
}

/// The evidence of the last instruction of `code`, when it has left 5 in rax, 9 in rcx, and these flags.
fn outcome(code: &[u8], flags: u64) -> UpdateEvidence {
    let mut registers = Registers { flags, ..Registers::default() };
    (registers.general[0], registers.general[2]) = (5, 9);
    let operand = last_of(code).operands[0];
    operand.update.unwrap().outcome(operand.width, &registers)
}

#[test]
fn registers_and_flags_tell_what_a_read_modify_write_did() {
    let values = |outcome: UpdateEvidence| (outcome.old, outcome.new);
    let (lock_sub_100, cmpxchg_ecx) = ([0xf0, 0x83, 0x2b, 100], [0xf0, 0x0f, 0xb1, 0x0b]);
    assert_eq!(values(outcome(&lock_sub_100, ZERO_FLAG)), (Some(100), Some(0)));
    let overdrawn = outcome(&lock_sub_100, SIGN_FLAG);
    assert_eq!((values(overdrawn), overdrawn.changes()), ((None, None), Some(true)));
    assert_eq!(overdrawn.new_range(), Some(i32::MIN.into()..=-1));
    assert_eq!(overdrawn.old_range(), Some(i64::from(i32::MIN) + 100..=99));
    assert!(!overdrawn.allows(10, 10) && !overdrawn.allows(110, 10));
    assert_eq!(values(outcome(&cmpxchg_ecx, ZERO_FLAG)), (Some(5), Some(9)));
    assert_eq!(values(outcome(&cmpxchg_ecx, 0)), (Some(5), Some(5)));
    let mov_and_xadd = outcome(&[0xb8, 2, 0, 0, 0, 0xf0, 0x0f, 0xc1, 0x03], 0);
    assert_eq!((values(mov_and_xadd), mov_and_xadd.expected_from(5)), ((Some(5), None), Some(7)));
}
