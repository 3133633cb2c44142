//! The few instructions by which a stopped thread makes a system call for tripline.

use super::{GENERAL_WORDS, system_call};
use crate::arch::{kernel_word, registers_from_kernel};
use crate::model::Addr;

/// By DWARF number.
const ARGUMENTS: [u8; 6] = [5, 4, 1, 10, 8, 9];
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// A system call, and then the way back to `saved` and the signal mask `mask`. The thread takes that way
/// only if its tracer dies meanwhile.
pub fn call_stub(saved: &[u64; GENERAL_WORDS], mask: u64) -> Vec<u8> {
    /// `mov REGISTER, IMMEDIATE` for each that a call changes, by DWARF number. It leaves the flags alone.
    const LOADS: [(usize, [u8; 2]); 9] = [
        (0, [0x48, 0xb8]),
        (1, [0x48, 0xba]),
        (2, [0x48, 0xb9]),
        (4, [0x48, 0xbe]),
        (5, [0x48, 0xbf]),
        (8, [0x49, 0xb8]),
        (9, [0x49, 0xb9]),
        (10, [0x49, 0xba]),
        (11, [0x49, 0xbb]),
    ];
    let load = |code: &mut Vec<u8>, register: usize, value: u64| {
        code.extend(LOADS.iter().filter(|(number, _)| *number == register).flat_map(|(_, opcode)| opcode));
        code.extend(value.to_le_bytes());
    };
    let mut registers = registers_from_kernel(*saved);
    // The kernel would have started an interrupted call again.
    if let Some(call) = system_call(saved).filter(|call| matches!(-call.result, 512..=514 | 516)) {
        registers.general[0] =
            if call.result == -516 { libc::SYS_restart_syscall } else { call.number } as u64;
        registers.pc -= SYSCALL.len() as u64;
    }
    let mut way_back = SYSCALL.to_vec();
    for (register, _) in LOADS {
        load(&mut way_back, register, registers.general[register]);
    }
    // jmp [rip]
    way_back.extend([0xff, 0x25, 0, 0, 0, 0].into_iter().chain(registers.pc.to_le_bytes()));
    let mut code = SYSCALL.to_vec();
    for (register, value) in
        [(0, libc::SYS_rt_sigprocmask as u64), (5, libc::SIG_SETMASK as u64), (1, 0), (10, 8)]
    {
        load(&mut code, register, value);
    }
    // lea rsi, [rip + the mask]
    code.extend([0x48, 0x8d, 0x35].into_iter().chain((way_back.len() as u32).to_le_bytes()));
    code.extend(way_back.into_iter().chain(mask.to_le_bytes()));
    code
}

/// The registers with which a thread makes this call from the stub at `stub`.
pub fn call_registers(
    saved: &[u64; GENERAL_WORDS],
    stub: Addr,
    number: i64,
    arguments: &[u64],
) -> [u64; GENERAL_WORDS] {
    let mut words = *saved;
    words[kernel_word(None)] = stub.get();
    words[kernel_word(Some(0))] = number as u64;
    words[super::registers::ORIG_RAX] = u64::MAX;
    for (&register, &argument) in ARGUMENTS.iter().zip(arguments) {
        words[kernel_word(Some(register))] = argument;
    }
    words
}
