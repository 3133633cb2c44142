//! Whether BPF can be used here, and why not.

use super::program;
use crate::arming::event::{breakpoint_attributes, open_on};
use crate::model::{Access, Addr, AddrRange, Context, Error, ErrorKind, Modes, Result, Tid};
use crate::sys::bpf::{self, ProgramKind};
use crate::target::procfs;
use nix::errno::Errno;
use std::os::fd::AsFd;

pub fn refusal(errno: Errno, log: &str) -> Error {
    const CAP_BPF: u32 = 39;
    let has =
        |capability| procfs::has_capability(capability) || procfs::has_capability(procfs::CAP_SYS_ADMIN);
    let (why, hint) = match errno {
        Errno::EPERM if !has(CAP_BPF) || !has(procfs::CAP_PERFMON) => {
            ("this process lacks CAP_BPF and CAP_PERFMON".into(), "run as root, or use --method ptrace")
        }
        Errno::EPERM | Errno::ENOSYS => {
            ("a seccomp filter or the kernel's configuration forbids it".into(), "use --method ptrace")
        }
        Errno::EMFILE => ("the limit on open files is used up".into(), "raise it with `ulimit -n`"),
        _ => (
            format!("{} {log}", errno.desc()),
            "it needs Linux 5.15 or later with BPF events; use --method ptrace",
        ),
    };
    let kind = match errno {
        Errno::EPERM => ErrorKind::PermissionDenied,
        Errno::EMFILE => ErrorKind::LimitReached,
        _ => ErrorKind::Unsupported,
    };
    Error::new(format!("BPF cannot be used: {}", why.trim_end())).with_kind(kind).with_hint(hint)
}

/// Whether programs can be loaded and linked to a breakpoint.
pub fn probe() -> Result<()> {
    let program = bpf::load_program(ProgramKind::PerfEvent, &program::trivial())
        .map_err(|(errno, log)| refusal(errno, &log))?;
    let unused = AddrRange { addr: Addr::new(8), len: 8 };
    match open_on(Context::Thread(Tid(0)), &breakpoint_attributes(unused, Access::Write, Modes::USER)) {
        Ok(event) => {
            bpf::attach(program.as_fd(), event.as_fd(), 0).map(drop).map_err(|errno| refusal(errno, ""))
        }
        Err(_) => Ok(()),
    }
}
