//! Finds out what this machine and this user can do, by making real hits.
//!
//! Version numbers and settings do not tell: some sandboxes accept a breakpoint and never fire it. So tripline
//! watches a variable of its own, and writes it. Choosing a method from the answers is left to `method`.

use super::registers::event::{breakpoint_attributes, breakpoint_type, count_free};
use crate::arch::{self, SlotRules};
use crate::model::{Access, Addr, AddrRange, Error, ErrorKind, Modes, Result, Tid};
use crate::sys::debug_registers::{self, DebugRegister};
use crate::sys::perf::PerfEvent;
use crate::sys::ptrace::{self, Resume, Status};
use crate::sys::spawn;
use crate::target::procfs;
use nix::errno::Errno;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};

/// The variable that the tests watch.
static SCRATCH: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
pub struct Abilities {
    /// Whether perf gives this user breakpoint events.
    pub perf: Result<()>,
    /// Whether those events also fire inside syscalls.
    pub kernel_mode: bool,
    /// The processor's rules, with the numbers of slots that this machine really has.
    pub rules: SlotRules,
}

fn scratch_slot() -> AddrRange {
    AddrRange { addr: Addr::new(SCRATCH.as_ptr() as u64), len: 8 }
}

fn dead_hardware(sign: &str) -> Error {
    Error::new(format!("hardware watchpoints do not work on this machine: {sign}"))
        .with_kind(ErrorKind::Unsupported)
        .with_hint(
            "some virtual machines and sandboxes (WSL1, gVisor) have no debug registers; use another machine",
        )
}

/// Words a failure of `perf_event_open`, with its likeliest cause.
fn perf_refusal(errno: Errno) -> Error {
    let paranoid = procfs::sysctl("kernel.perf_event_paranoid");
    let filtered = procfs::own_status("Seccomp").is_some_and(|mode| mode == "2");
    let (why, hint): (String, _) = match (errno, paranoid) {
        (Errno::EMFILE | Errno::ENFILE, _) => {
            ("the limit on open files is used up".into(), "raise it with `ulimit -n`")
        }
        (Errno::EACCES, Some(level @ 3..)) => (
            format!("kernel.perf_event_paranoid is {level}"),
            "run `sysctl kernel.perf_event_paranoid=2`, or run as root",
        ),
        (Errno::EPERM | Errno::EACCES | Errno::ENOSYS, _) if filtered => (
            "a seccomp filter blocks perf_event_open".into(),
            "in Docker add `--cap-add PERFMON`, or use a profile that allows perf_event_open",
        ),
        (Errno::ENOSYS | Errno::ENOENT | Errno::EOPNOTSUPP, _) => (
            "this kernel has no perf breakpoint events".into(),
            "use a kernel with CONFIG_HAVE_HW_BREAKPOINT",
        ),
        _ => (errno.desc().into(), "a security module may forbid it; try as root"),
    };
    let kind = match errno {
        Errno::EMFILE | Errno::ENFILE => ErrorKind::LimitReached,
        Errno::EPERM | Errno::EACCES => ErrorKind::PermissionDenied,
        _ => ErrorKind::Unsupported,
    };
    Error::new(format!("perf_event_open is refused: {why}")).with_kind(kind).with_hint(hint)
}

impl Abilities {
    /// Runs the tests. This fails only when a watchpoint can be armed and does not fire.
    pub fn probe() -> Result<Self> {
        spawn::raise_limits();
        let open =
            |modes| PerfEvent::open(&breakpoint_attributes(scratch_slot(), Access::Write, modes), 0, -1);
        let privileged = open(Modes::BOTH);
        let kernel_mode = privileged.is_ok();
        let perf = match privileged.or_else(|_| open(Modes::USER)) {
            Ok(event) => {
                let _ = event.enable();
                SCRATCH.store(1, Ordering::SeqCst);
                if event.count() == Ok(0) {
                    return Err(dead_hardware("a test watch was armed, and did not fire"));
                }
                Ok(())
            }
            // Arming the real watch will say who has the slots.
            Err(Errno::ENOSPC) => Ok(()),
            Err(errno) => Err(perf_refusal(errno)),
        };
        let mut rules = arch::SLOT_RULES;
        if perf.is_ok() && rules.execute_slots.is_some() {
            let count = |access| count_free(access, Tid(0), -1).unwrap_or(0) as u64;
            // If others hold every slot, arming will say so.
            if let (data @ 1.., execute @ 1..) = (count(Access::Write), count(Access::Execute)) {
                (rules.data_slots, rules.execute_slots) = (data, Some(execute));
            }
        }
        Ok(Self { perf, kernel_mode, rules })
    }

    /// Whether BPF programs can be attached to breakpoints.
    pub fn bpf(&self) -> Result<()> {
        self.perf.clone().and_then(|()| super::bpf::probe())
    }

    /// Whether kernel addresses can be watched on all CPUs. Nothing is armed to find out.
    pub fn kernel(&self) -> Result<()> {
        if !procfs::has_capability(procfs::CAP_SYS_ADMIN) {
            let partly =
                if procfs::has_capability(procfs::CAP_PERFMON) { "; CAP_PERFMON is not enough" } else { "" };
            let message =
                format!("watching the kernel takes CAP_SYS_ADMIN, which this process lacks{partly}");
            let error = Error::new(message).with_kind(ErrorKind::PermissionDenied);
            return Err(error.with_hint("run it as root, with sudo"));
        }
        self.perf.clone()
    }
}

/// Kills a helper process that this thread may be tracing, and reaps it.
pub fn kill_helper(child: i32) {
    let _ = ptrace::signal_process(child, libc::SIGKILL);
    loop {
        let _ = ptrace::resume(child, Resume::Continue, 0);
        let Ok(Some((_, Status::Event { .. } | Status::Signal(_) | Status::Syscall))) =
            ptrace::wait(child, true)
        else {
            return;
        };
    }
}

/// Tests that debug registers which ptrace sets do fire, by watching a child's write.
pub fn test_debug_registers() -> Result<()> {
    let failed =
        |error: &dyn std::fmt::Display| Error::new(format!("ptrace cannot set debug registers: {error}"));
    let (input, mut gate) = std::io::pipe().map_err(|error| failed(&error))?;
    let writer = |mut input: std::io::PipeReader| {
        SCRATCH.store(input.read(&mut [0]).unwrap_or(0) as u64, Ordering::SeqCst)
    };
    let child = spawn::fork_helper(input, writer).map_err(|error| failed(&error))?;
    let outcome = ptrace::seize(child).and_then(|()| {
        ptrace::interrupt(child).and_then(|()| ptrace::wait(child, true))?;
        let (addr, kind) = (scratch_slot().addr.get(), breakpoint_type(Access::Write));
        debug_registers::set(child, &[DebugRegister { addr, len: 8, kind }])?;
        let _ = gate.write(&[1]);
        ptrace::resume(child, Resume::Continue, 0).and_then(|()| ptrace::wait(child, true))
    });
    kill_helper(child);
    match outcome {
        Ok(Some((_, Status::Signal(libc::SIGTRAP)))) => Ok(()),
        Ok(_) => Err(dead_hardware("a debug register was set, and did not fire")),
        Err(errno) => Err(failed(&errno.desc()).with_hint("in a container, add the SYS_PTRACE capability")),
    }
}
