//! Tests whether BPF can be used here, and words the reasons why not.

use super::program;
use crate::arming::registers::event::{idle_attributes, open_on};
use crate::arming::registers::refusal::setup_failure;
use crate::model::{Access, Context, Error, ErrorKind, Result, Tid};
use crate::sys::bpf::{self, ProgramKind};
use crate::target::procfs;
use nix::errno::Errno;
use std::os::fd::AsFd;

pub fn maps_failure(error: std::io::Error) -> Error {
    setup_failure("BPF maps", &error)
}

/// The error for a program that could not be loaded or attached. `log` is the verifier's.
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
    // If the slots are taken, arming the real watch will say so.
    let Ok(event) = open_on(Context::Thread(Tid(0)), &idle_attributes(Access::Write)) else { return Ok(()) };
    bpf::attach(program.as_fd(), event.as_fd(), 0).map(drop).map_err(|errno| refusal(errno, ""))
}
