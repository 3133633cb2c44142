//! Starts a command, and says why it could not be.

use super::process::trace_refusal;
use crate::model::{Error, ErrorKind, Pid, Result, Tid};
use crate::sys::ptrace::{self, Resume, Status};
use crate::sys::spawn::GatedChild;
use nix::errno::Errno;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;

/// Gives its pid. If `traced`, it is seized and stopped at its first instruction.
pub fn launch(command: &[OsString], null_stdin: bool, traced: bool) -> Result<Pid> {
    let name = command.first().map(|name| name.to_string_lossy()).unwrap_or_default();
    let failed = |error: &dyn std::fmt::Display| Error::new(format!("cannot start {name}: {error}"));
    let arguments: Result<Vec<_>, _> =
        command.iter().map(|argument| CString::new(argument.as_bytes())).collect();
    let stdin = null_stdin.then(|| std::fs::File::open("/dev/null").ok()).flatten().map(Into::into);
    let mut child = GatedChild::fork(&arguments.map_err(|e| failed(&e))?, stdin).map_err(|e| failed(&e))?;
    let pid = child.pid;
    if traced && let Err(errno) = ptrace::seize(pid) {
        drop(child);
        let _ = ptrace::wait(pid, true);
        return Err(trace_refusal(Tid(pid), errno));
    }
    child.release().map_err(|error| failed(&error))?;
    let started = !traced || run_to_exec(pid);
    let Some(errno) = child.exec_error() else {
        return if started {
            Ok(Pid(pid))
        } else {
            Err(failed(&"it was killed before its first instruction"))
        };
    };
    let _ = ptrace::wait(pid, true);
    Err(match errno {
        Errno::ENOENT => failed(&"it was not found")
            .with_kind(ErrorKind::CommandNotFound)
            .with_hint("check the name; a program in this folder needs `./` before it"),
        _ => failed(&errno.desc())
            .with_kind(ErrorKind::CommandNotRunnable)
            .with_hint("check that it is a program for this machine, with execute permission"),
    })
}

/// Tells whether the child got that far.
fn run_to_exec(pid: i32) -> bool {
    loop {
        let signal = match ptrace::wait(pid, true) {
            Ok(Some((_, Status::Event { event: libc::PTRACE_EVENT_EXEC, .. }))) => return true,
            Ok(Some((_, Status::Signal(signal)))) => signal,
            Ok(Some((_, Status::Event { .. }))) => 0,
            _ => return false,
        };
        let _ = ptrace::resume(pid, Resume::Continue, signal);
    }
}
