//! Starts a command, traced or not, and explains why that has failed.
//!
//! The child is forked first and waits at a gate, so that it can be seized before it calls exec. Recording
//! the new thread, and releasing it, is left to the tracer.

use super::permissions::trace_refusal;
use super::transparency::Tape;
use crate::model::{Error, ErrorKind, Pid, Result};
use crate::sys::ptrace::{self, Resume, Status};
use crate::sys::spawn::{ChildFailure, ChildSetup, GatedChild, UserAccount};
use nix::errno::Errno;
use nix::unistd::{Uid, User, getgrouplist};
use std::ffi::{CString, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

/// How a command is started. By default it inherits everything from tripline.
#[derive(Clone, Default)]
pub struct Launch {
    /// Replacements for standard input, output and error.
    pub streams: [Option<Arc<OwnedFd>>; 3],
    /// Whether to turn address space layout randomization off.
    pub no_aslr: bool,
    /// The name or the number of the user to run the command as.
    pub user: Option<String>,
    /// Makes this one of several runs that get the same random bytes. Such a run dies with tripline.
    pub tape: Option<Tape>,
}

/// Looks a user up by name or number. The environment is tripline's, with that user's name and home.
fn account_of(name: &str) -> Result<UserAccount> {
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
    let user = User::from_name(name).ok().flatten().or_else(by_number).ok_or_else(|| {
        Error::new(format!("there is no user `{name}`")).with_hint("`getent passwd` lists the users")
    })?;
    let groups = CString::new(user.name.as_str()).ok().and_then(|name| getgrouplist(&name, user.gid).ok());
    let mut variables: std::collections::BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    variables.insert("HOME".into(), user.dir.into());
    variables.extend(["USER", "LOGNAME"].map(|variable| (variable.into(), user.name.as_str().into())));
    let joined = |(name, value): (&OsString, &OsString)| {
        CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok()
    };
    Ok(UserAccount {
        uid: user.uid,
        gid: user.gid,
        groups: groups.unwrap_or_else(|| vec![user.gid]),
        environment: variables.iter().filter_map(joined).collect(),
    })
}

/// Starts `command`, and returns its pid. If `traced`, the command is seized and stopped at its first
/// instruction.
pub fn launch(command: &[OsString], how: &Launch, traced: bool) -> Result<Pid> {
    if !traced {
        return launch_gated(command, how, |_| Ok(()), |_| true);
    }
    let seize = |pid: Pid| ptrace::seize(pid.0).map_err(|errno| trace_refusal(pid.leader(), errno));
    launch_gated(command, how, seize, run_to_exec)
}

/// Starts `command`. `at_gate` is called while the child waits before its exec. `has_started` is called once the
/// child has been let go, and tells whether it has lived to its first instruction.
pub fn launch_gated(
    command: &[OsString],
    how: &Launch,
    at_gate: impl FnOnce(Pid) -> Result<()>,
    has_started: fn(i32) -> bool,
) -> Result<Pid> {
    let name = command.first().map(|name| name.to_string_lossy()).unwrap_or_default();
    let failed = |error: &dyn std::fmt::Display| Error::new(format!("cannot start {name}: {error}"));
    let arguments: Result<Vec<_>, _> =
        command.iter().map(|argument| CString::new(argument.as_bytes())).collect();
    let account = how.user.as_deref().map(account_of).transpose()?;
    let streams = how.streams.each_ref().map(|stream| stream.as_ref().map(AsFd::as_fd));
    let setup = ChildSetup { account: account.as_ref(), streams, no_aslr: how.no_aslr };
    let mut child = GatedChild::fork(&arguments.map_err(|error| failed(&error))?, &setup)
        .map_err(|error| failed(&error))?;
    let pid = child.pid;
    if let Err(error) = at_gate(Pid(pid)) {
        drop(child);
        let _ = ptrace::wait(pid, true);
        return Err(error);
    }
    child.release().map_err(|error| failed(&error))?;
    let started = has_started(pid);
    let failure = match child.failure() {
        Some(failure) => failure,
        None if started => return Ok(Pid(pid)),
        None => return Err(failed(&"it was killed before its first instruction")),
    };
    let _ = ptrace::wait(pid, true);
    Err(match failure {
        ChildFailure::NoAslr(errno) => {
            failed(&format!("address randomization cannot be turned off: {}", errno.desc()))
                .with_kind(ErrorKind::PermissionDenied)
                .with_hint(
                    "in a container, allow personality(2), as `--security-opt seccomp=unconfined` does",
                )
        }
        ChildFailure::Account(errno) => {
            failed(&format!("it cannot be made another user's: {}", errno.desc()))
                .with_kind(ErrorKind::PermissionDenied)
                .with_hint("--user needs root")
        }
        ChildFailure::Exec(Errno::ENOENT) => failed(&"it was not found")
            .with_kind(ErrorKind::CommandNotFound)
            .with_hint("check the name; a program in this folder needs `./` before it"),
        ChildFailure::Exec(errno) => failed(&errno.desc())
            .with_kind(ErrorKind::CommandNotRunnable)
            .with_hint("check that it is a program for this machine, with execute permission"),
    })
}

/// Resumes the child until its exec stop. Returns false if the child has ended instead.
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
