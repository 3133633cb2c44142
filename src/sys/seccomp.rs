//! seccomp: a filter that stops a traced process at some system calls, and a test of this process's own filters.

use super::ptrace::Status;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

pub struct Filter(Vec<sock_filter>);

fn step(code: u32, k: u32, jt: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf: 0, k }
}

/// Whether the filters of this process let it live through a system call. The call itself is not made.
///
/// A child tries it under one more filter, which fails every call but `exit_group`. The kernel obeys the
/// most severe answer of all filters, so only a filter that kills or raises SIGSYS gets in before that one.
pub fn survives(number: i64, arguments: &[u64]) -> bool {
    let refuse_all =
        Filter::answering(&[libc::SYS_exit_group], libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_ERRNO | 1);
    let [a, b, c, d, e, f] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the child makes only system calls, and allocates nothing.
    match unsafe { nix::unistd::fork() } {
        Ok(nix::unistd::ForkResult::Parent { child }) => super::ptrace::wait(child.as_raw(), true)
            .is_ok_and(|it| it == Some((child.as_raw(), Status::Exited(0)))),
        Ok(nix::unistd::ForkResult::Child) => {
            let is_ready = nix::sys::prctl::set_dumpable(false).is_ok() && refuse_all.install().is_ok();
            // SAFETY: the new filter keeps the kernel from making the call, whatever its arguments are.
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

impl Filter {
    /// `None` for no calls.
    pub fn reporting(calls: &[i64]) -> Option<Self> {
        (!calls.is_empty()).then(|| Self::answering(calls, libc::SECCOMP_RET_TRACE, libc::SECCOMP_RET_ALLOW))
    }

    fn answering(calls: &[i64], for_those: u32, for_others: u32) -> Self {
        let load_number = step(BPF_LD | BPF_W | BPF_ABS, 0, 0);
        let tests = (calls.iter().zip((1..=calls.len() as u8).rev()))
            .map(|(&number, to_end)| step(BPF_JMP | BPF_JEQ | BPF_K, number as u32, to_end));
        let answers = [for_others, for_those].map(|answer| step(BPF_RET | BPF_K, answer, 0));
        Self([load_number].into_iter().chain(tests).chain(answers).collect())
    }

    /// For the calling thread and all that it starts. It allocates nothing.
    pub fn install(&self) -> nix::Result<()> {
        let program = libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // Older kernels would otherwise turn speculation off, which slows the program.
        let (mode, flags) = (i64::from(libc::SECCOMP_SET_MODE_FILTER), libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
        // SAFETY: the kernel only reads `program` and the steps that it points to.
        let install =
            || Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) });
        install().or_else(|_| nix::sys::prctl::set_no_new_privs().and_then(|()| install())).map(drop)
    }
}
