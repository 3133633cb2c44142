//! The stub from which a stopped thread makes a syscall on tripline's behalf.
//!
//! Normally tripline stops the thread after the syscall and restores its registers. If tripline dies
//! meanwhile, the thread runs on through the stub, which restores its signal mask and its registers and jumps
//! back to where it was. The caller finds room for the stub and sets the registers with `syscall_registers`.

use super::detour::SYSCALL;
use super::operands::DWARF_NUMBERS;
use super::system_call;
use crate::arch::{GeneralSet, registers_from_kernel};

/// The registers that a syscall or its arguments overwrite.
const CLOBBERED: [u8; 9] = [0, 1, 2, 4, 5, 8, 9, 10, 11];

/// Appends `mov REGISTER, VALUE` with a 64-bit immediate. That instruction leaves the flags alone.
fn load(code: &mut Vec<u8>, register: u8, value: u64) {
    let encoding = DWARF_NUMBERS.iter().position(|&number| number == register).unwrap_or(0) as u8;
    code.extend([0x48 | encoding >> 3, 0xb8 | encoding & 7].into_iter().chain(value.to_le_bytes()));
}

/// Assembles a `syscall` instruction, followed by the code that returns to the registers `saved` and the
/// signal mask `mask`.
pub fn syscall_stub(saved: &GeneralSet, mask: u64) -> Vec<u8> {
    let mut registers = registers_from_kernel(*saved);
    // The kernel would have restarted a syscall that was interrupted with ERESTARTSYS, ERESTARTNOINTR or
    // ERESTARTNOHAND (512 to 514), or with ERESTART_RESTARTBLOCK (516). The stub does the same.
    if let Some(syscall) = system_call(saved).filter(|syscall| matches!(-syscall.result, 512..=514 | 516)) {
        registers.general[0] =
            if syscall.result == -516 { libc::SYS_restart_syscall } else { syscall.number } as u64;
        registers.pc -= SYSCALL.len() as u64;
    }
    // The tail makes the syscall `rt_sigprocmask`, restores the registers, and jumps back.
    let mut tail = SYSCALL.to_vec();
    for register in CLOBBERED {
        load(&mut tail, register, registers.general[usize::from(register)]);
    }
    // jmp [rip], followed by its target
    tail.extend([0xff, 0x25, 0, 0, 0, 0].into_iter().chain(registers.pc.to_le_bytes()));
    // The head makes tripline's syscall, and then sets up `rt_sigprocmask(SIG_SETMASK, &mask, NULL, 8)`.
    let mut code = SYSCALL.to_vec();
    let set_mask = [(0, libc::SYS_rt_sigprocmask as u64), (5, libc::SIG_SETMASK as u64), (1, 0), (10, 8)];
    for (register, value) in set_mask {
        load(&mut code, register, value);
    }
    // lea rsi, [rip + length of the tail], which is where the mask is stored
    code.extend([0x48, 0x8d, 0x35].into_iter().chain((tail.len() as u32).to_le_bytes()));
    code.extend(tail.into_iter().chain(mask.to_le_bytes()));
    code
}
