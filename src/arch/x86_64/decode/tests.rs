use super::*;
use crate::model::{AddrRange, Registers};

/// The bytes and the value of the last instruction's access, with register N holding 0x1100 times N + 1.
fn access(code: &[u8]) -> (Option<AddrRange>, Option<u128>) {
    let registers = Registers {
        general: std::array::from_fn(|number| 0x1100 * (number as u64 + 1)),
        ..Registers::default()
    };
    let operand =
        accessor(code, Addr::new(0x1000), true, Addr::new(0x1000) + code.len() as u64)[0].operands[0];
    (operand.bytes(&registers), operand.value(&registers, None, None))
}

#[test]
fn operands_are_read_from_the_registers_after_the_instruction() {
    let at = |addr, len| Some(AddrRange { addr: Addr::new(addr), len });
    assert_eq!(access(&[0x90, 0x88, 0x63, 0x08]), (at(0x4408, 1), Some(0x11)), "mov [rbx+8], ah");
    assert_eq!(access(&[0xc7, 0x05, 1, 0, 0, 0, 7, 0, 0, 0]), (at(0x100b, 4), Some(7)), "mov [rip+1], 7");
    assert_eq!(access(&[0x53]), (at(0x8800, 8), Some(0x4400)), "push rbx");
    assert_eq!(access(&[0x48, 0x8b, 0x00]), (None, Some(0x1100)), "mov rax, [rax] has lost its address");
    assert_eq!(access(&[0x87, 0x03]), (at(0x4400, 4), None), "xchg [rbx], eax has lost its value");
}
