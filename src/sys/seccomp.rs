//! Tests what the seccomp filters of this process allow.
//!
//! A filter may kill the process that makes a syscall, and cannot be removed, so a child makes the test. Knowing that
//! another process has the same filters is left to the caller.

use super::spawn::exits_with_success;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

/// Whether this process's seccomp filters would let it live through a syscall. The syscall itself is not
/// made.
///
/// A child tries it under one more filter, which fails every syscall but `exit_group`. The kernel obeys the
/// most severe answer of all filters, so only a filter that kills or raises SIGSYS overrides the new one.
pub fn survives(number: i64, arguments: &[u64]) -> bool {
    let refuse_all = allowing_only(&[libc::SYS_exit_group]);
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the child makes only syscalls, and allocates nothing.
    match unsafe { nix::unistd::fork() } {
        Ok(nix::unistd::ForkResult::Parent { child }) => exits_with_success(child.as_raw()),
        Ok(nix::unistd::ForkResult::Child) => {
            let is_ready = nix::sys::prctl::set_dumpable(false).is_ok() && install(&refuse_all).is_ok();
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

/// A filter that fails every syscall but `allowed` with EPERM. There may be at most 255 of them.
pub fn allowing_only(allowed: &[i64]) -> Vec<sock_filter> {
    // A jump skips `jt` instructions if its test holds. The word at offset 0 is the syscall's number.
    let instruction = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
    let tests = (allowed.iter().zip((1..=allowed.len() as u8).rev()))
        .map(|(&number, to_end)| instruction(BPF_JMP | BPF_JEQ | BPF_K, number as u32, to_end));
    let answers = [libc::SECCOMP_RET_ERRNO | 1, libc::SECCOMP_RET_ALLOW];
    let answers = answers.map(|answer| instruction(BPF_RET | BPF_K, answer, 0));
    [instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0)].into_iter().chain(tests).chain(answers).collect()
}

/// Installs a filter. Without `CAP_SYS_ADMIN` the kernel requires
/// `no_new_privs`, which is then set. This allocates nothing, so it is safe after `fork`.
fn install(filter: &[sock_filter]) -> nix::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // Without the flag, older kernels turn on a speculation mitigation (SSBD), which slows the program.
    let (mode, flags) = (i64::from(libc::SECCOMP_SET_MODE_FILTER), libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the kernel only reads `program` and the instructions that it points to.
    let install =
        || Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) });
    install().or_else(|_| nix::sys::prctl::set_no_new_privs().and_then(|()| install())).map(drop)
}
