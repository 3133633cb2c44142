//! Tells whether a thread's seccomp filters would allow a syscall that only tracing brings about.
//!
//! With CAP_SYS_ADMIN the filters can be read, and are then run on the syscall as the kernel would run them.
//! Otherwise only the filters that a launched command has inherited from tripline are known, and any other
//! filter is taken to refuse.

use crate::arch::{self, SystemCall};
use crate::model::Tid;
use crate::sys::{ptrace, spawn};
use crate::target::procfs;
use libc::sock_filter;

#[derive(Clone, Copy, Default)]
pub struct SeccompFilters {
    /// How many filters the launched command had at its first instruction.
    inherited: Option<u32>,
}

enum FilterVerdict {
    Allowed,
    /// The thread has no filter but those that tripline has too, and they cannot be read.
    AsForTripline,
    MayBeRefused,
}

impl SeccompFilters {
    /// Notes the filters of `tid`, which is a launched command that has not run yet.
    pub fn of_command(tid: Tid) -> Self {
        Self { inherited: procfs::seccomp_filter_count(tid) }
    }

    /// Whether a stopped thread may make `syscall`, which differs from one that it has just made only in its
    /// buffers and in the address that it is made from.
    pub fn allow_remainder(self, tid: Tid, syscall: &SystemCall) -> bool {
        // Syscall user dispatch goes by that address. If the kernel does not tell whether dispatch is on, a
        // program that leaves SIGSYS at its default action is taken not to use it.
        let may_dispatch = ptrace::dispatches_syscalls(tid.0)
            .unwrap_or_else(|| !procfs::has_default_action(tid, libc::SIGSYS));
        // A filter that was made before the program was loaded cannot go by the program's addresses.
        !may_dispatch && !matches!(self.verdict(tid, syscall), FilterVerdict::MayBeRefused)
    }

    /// Whether a stopped thread may go on with the interrupted `syscall` through `restart_syscall`.
    pub fn allow_restart(self, tid: Tid, syscall: &SystemCall) -> bool {
        match self.verdict(tid, &SystemCall { number: libc::SYS_restart_syscall, ..*syscall }) {
            FilterVerdict::Allowed => true,
            FilterVerdict::AsForTripline => spawn::may_call_restart_syscall(),
            FilterVerdict::MayBeRefused => false,
        }
    }

    fn verdict(self, tid: Tid, syscall: &SystemCall) -> FilterVerdict {
        if !procfs::uses_seccomp(tid) {
            return FilterVerdict::Allowed;
        }
        let data = seccomp_data(syscall);
        let allows = |filter: &Vec<sock_filter>| {
            let action = run(filter, &data).map(|answer| answer & libc::SECCOMP_RET_ACTION_FULL);
            matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG))
        };
        match ptrace::seccomp_filters(tid.0) {
            Some(filters) if filters.iter().all(allows) => FilterVerdict::Allowed,
            None if self.inherited > Some(0) && procfs::seccomp_filter_count(tid) == self.inherited => {
                FilterVerdict::AsForTripline
            }
            _ => FilterVerdict::MayBeRefused,
        }
    }
}

/// The kernel's `struct seccomp_data`, as the 32-bit words that a filter loads.
fn seccomp_data(syscall: &SystemCall) -> Vec<u32> {
    const LITTLE_ENDIAN_64_BIT: u32 = 0xc000_0000;
    let wide = std::iter::once(syscall.site.0.get()).chain(syscall.arguments);
    [syscall.number as u32, u32::from(arch::ELF_MACHINE) | LITTLE_ENDIAN_64_BIT]
        .into_iter()
        .chain(wide.flat_map(|word| [word as u32, (word >> 32) as u32]))
        .collect()
}

/// Runs a classic BPF program, and returns its answer, or `None` if it does something that is not known here.
/// `a` and `x` are the accumulator and the index register. Jumps only go forward, so the program ends.
fn run(filter: &[sock_filter], data: &[u32]) -> Option<u32> {
    let (mut a, mut x, mut scratch, mut next) = (0u32, 0u32, [0u32; 16], 0);
    loop {
        let &sock_filter { code, jt, jf, k } = filter.get(next)?;
        next += 1;
        let code = u32::from(code);
        let operand = if code & libc::BPF_X == 0 { k } else { x };
        let loaded = || match code & 0xe0 {
            libc::BPF_IMM => Some(k),
            libc::BPF_ABS => data.get(k as usize / 4).copied(),
            libc::BPF_MEM => scratch.get(k as usize).copied(),
            libc::BPF_LEN => Some(size_of_val(data) as u32),
            _ => None,
        };
        match (code & 0x07, code & 0xf0) {
            (libc::BPF_LD, _) => a = loaded()?,
            (libc::BPF_LDX, _) => x = loaded()?,
            (libc::BPF_ST, _) => *scratch.get_mut(k as usize)? = a,
            (libc::BPF_STX, _) => *scratch.get_mut(k as usize)? = x,
            (libc::BPF_ALU, operation) => a = calculate(operation, a, operand)?,
            (libc::BPF_JMP, libc::BPF_JA) => next += k as usize,
            (libc::BPF_JMP, test) => next += usize::from(if compare(test, a, operand)? { jt } else { jf }),
            (libc::BPF_RET, 0) => return Some(k),
            (libc::BPF_RET, _) => return Some(a),
            (_, 0) => x = a,
            _ => a = x,
        }
    }
}

fn calculate(operation: u32, a: u32, b: u32) -> Option<u32> {
    match operation {
        libc::BPF_ADD => Some(a.wrapping_add(b)),
        libc::BPF_SUB => Some(a.wrapping_sub(b)),
        libc::BPF_MUL => Some(a.wrapping_mul(b)),
        libc::BPF_DIV => a.checked_div(b),
        libc::BPF_OR => Some(a | b),
        libc::BPF_AND => Some(a & b),
        libc::BPF_XOR => Some(a ^ b),
        libc::BPF_LSH => a.checked_shl(b),
        libc::BPF_RSH => a.checked_shr(b),
        libc::BPF_NEG => Some(a.wrapping_neg()),
        _ => None,
    }
}

fn compare(test: u32, a: u32, b: u32) -> Option<bool> {
    match test {
        libc::BPF_JEQ => Some(a == b),
        libc::BPF_JGT => Some(a > b),
        libc::BPF_JGE => Some(a >= b),
        libc::BPF_JSET => Some(a & b != 0),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Addr;
    use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET};

    #[test]
    fn a_filter_is_run_on_the_calls_address_and_arguments() {
        let step = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
        // Answers 7 if the third argument is at most 100, and otherwise the low byte of the address.
        let filter = [
            step(BPF_LD | BPF_ABS, 32, 0),
            step(BPF_JMP | BPF_JGT, 100, 1),
            step(BPF_RET, 7, 0),
            step(BPF_LD | BPF_ABS, 8, 0),
            step(BPF_ALU | BPF_AND, 0xff, 0),
            step(BPF_RET | BPF_A, 0, 0),
        ];
        let data = |len| {
            let site = (Addr::new(0x40_1234), Addr::NULL);
            seccomp_data(&SystemCall { number: 1, arguments: [1, 0, len, 0, 0, 0], result: 0, site })
        };
        assert_eq!([100, 101].map(|len| run(&filter, &data(len))), [Some(7), Some(0x34)]);
        assert_eq!(run(&filter[..2], &data(0)), None);
    }
}
