//! A seccomp filter that stops a traced process at some system calls, and costs the others nothing.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;

pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// `None` for no calls.
    pub fn reporting(calls: &[i64]) -> Option<Self> {
        let step = |code: u32, k, jt| sock_filter { code: code as u16, jt, jf: 0, k };
        let load_number = step(BPF_LD | BPF_W | BPF_ABS, 0, 0);
        let tests = (calls.iter().zip((1..=calls.len() as u8).rev()))
            .map(|(&number, to_end)| step(BPF_JMP | BPF_JEQ | BPF_K, number as u32, to_end));
        let answers =
            [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_TRACE].map(|it| step(BPF_RET | BPF_K, it, 0));
        (!calls.is_empty()).then(|| Self([load_number].into_iter().chain(tests).chain(answers).collect()))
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
