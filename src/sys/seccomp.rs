//! Builds seccomp filters, and tests what the filters of this process allow.
//!
//! A filter here is a classic BPF program that compares only the syscall's number, and not its architecture
//! or its arguments. A filter cannot be removed, and children inherit it. A syscall that it reports to a
//! tracer fails with `ENOSYS` if there is no tracer, so callers must keep tracing a process that has such a
//! filter.

use super::spawn::exits_with_success;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

pub struct SeccompFilter(Vec<sock_filter>);

/// A classic BPF instruction. A jump skips `jt` instructions if its test holds.
fn instruction(code: u32, k: u32, jt: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf: 0, k }
}

/// Whether this process's seccomp filters would let it live through a syscall. The syscall itself is not
/// made.
///
/// A child tries it under one more filter, which fails every syscall but `exit_group`. The kernel obeys the
/// most severe answer of all filters, so only a filter that kills or raises SIGSYS overrides the new one.
pub fn survives(number: i64, arguments: &[u64]) -> bool {
    let refuse_all = SeccompFilter::answering(
        &[libc::SYS_exit_group],
        libc::SECCOMP_RET_ALLOW,
        libc::SECCOMP_RET_ERRNO | 1,
    );
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the child makes only syscalls, and allocates nothing.
    match unsafe { nix::unistd::fork() } {
        Ok(nix::unistd::ForkResult::Parent { child }) => exits_with_success(child.as_raw()),
        Ok(nix::unistd::ForkResult::Child) => {
            let is_ready = nix::sys::prctl::set_dumpable(false).is_ok() && refuse_all.install().is_ok();
            // SAFETY: the new filter keeps the kernel from making the syscall, whatever its arguments are.
            unsafe {
                if is_ready {
                    libc::syscall(number, a, b, c, d, e, f);
                }
                libc::_exit(i32::from(!is_ready))
            }
        }
        Err(_) => false,
    }
}

impl SeccompFilter {
    /// A filter that stops a traced thread at each of `syscalls`, or `None` if the list is empty.
    pub fn reporting(syscalls: &[i64]) -> Option<Self> {
        if syscalls.is_empty() {
            return None;
        }
        Some(Self::answering(syscalls, libc::SECCOMP_RET_TRACE, libc::SECCOMP_RET_ALLOW))
    }

    /// A filter with one action for `syscalls`, of which there may be at most 255, and another for the rest.
    fn answering(syscalls: &[i64], for_listed: u32, for_others: u32) -> Self {
        let load_number = instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0);
        let tests = (syscalls.iter().zip((1..=syscalls.len() as u8).rev()))
            .map(|(&number, to_end)| instruction(BPF_JMP | BPF_JEQ | BPF_K, number as u32, to_end));
        let answers = [for_others, for_listed].map(|answer| instruction(BPF_RET | BPF_K, answer, 0));
        Self([load_number].into_iter().chain(tests).chain(answers).collect())
    }

    /// Installs the filter for the calling thread and for all that it starts. Without `CAP_SYS_ADMIN` the
    /// kernel requires `no_new_privs`, which is then set. This allocates nothing, so it is safe after `fork`.
    pub fn install(&self) -> nix::Result<()> {
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // Without the flag, older kernels turn on a speculation mitigation (SSBD), which slows the program.
        let (mode, flags) = (i64::from(libc::SECCOMP_SET_MODE_FILTER), libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
        // SAFETY: the kernel only reads `program` and the instructions that it points to.
        let install =
            || Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) });
        install().or_else(|_| nix::sys::prctl::set_no_new_privs().and_then(|()| install())).map(drop)
    }
}
