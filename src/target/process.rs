//! Whether a process can be watched as it would run unwatched.

use super::procfs;
use crate::model::{Error, Result};
use nix::errno::Errno;
use std::os::unix::fs::MetadataExt;

/// The process that `id` belongs to, which may be given by any of its threads.
pub fn process_of(id: i32) -> Result<i32> {
    let pid = procfs::status_number(id, "Tgid").filter(|&pid| procfs::live_thread(pid).is_some());
    match pid
        .ok_or_else(|| Error::new(format!("there is no running process {id}")).with_hint("check the pid"))?
    {
        pid if pid as u32 == std::process::id() => {
            Err(Error::new("tripline cannot watch its own process").with_hint("give another pid"))
        }
        pid => Ok(pid),
    }
}

/// The kernel does not honour setuid for a program that an ordinary user traces.
pub fn lost_privileges(tid: i32) -> Option<Error> {
    let path = format!("/proc/{tid}/exe");
    let file = std::fs::metadata(&path).ok()?;
    let effective = |field| procfs::status(tid, field)?.split('\t').nth(1)?.parse::<u32>().ok();
    let denied = file.mode() & libc::S_ISUID != 0 && effective("Uid") != Some(file.uid())
        || file.mode() & 0o2010 == 0o2010 && effective("Gid") != Some(file.gid());
    let ignores_setuid = nix::sys::statvfs::statvfs(path.as_str())
        .is_ok_and(|fs| fs.flags().contains(nix::sys::statvfs::FsFlags::ST_NOSUID));
    let name = std::fs::read_link(path).ok().filter(|_| denied && !ignores_setuid)?;
    let error = Error::new(format!(
        "{} is setuid or setgid, and does not get its privileges while it is watched",
        name.display()
    ));
    Some(error.with_hint("run tripline as root; for a child process, --no-follow-forks leaves it alone"))
}

/// Why `tid` could not be seized.
pub(super) fn trace_refusal(tid: i32, errno: Errno) -> Error {
    let failed =
        |why: String, hint: &str| Error::new(format!("cannot trace process {tid}: {why}")).with_hint(hint);
    let real_uid = |uids: Option<String>| uids.and_then(|uids| uids.split('\t').next()?.parse::<u32>().ok());
    let (owner, own) = (real_uid(procfs::status(tid, "Uid")), nix::unistd::geteuid());
    match (procfs::status_number(tid, "TracerPid"), procfs::sysctl("kernel.yama.ptrace_scope")) {
        (Some(tracer @ 1..), _) => failed(
            format!("process {tracer} ({}) already traces it", procfs::comm(tracer)),
            "detach that, or use --method sample, which works beside a debugger",
        ),
        _ if !own.is_root() && owner.is_some_and(|owner| owner != own.as_raw()) => {
            failed("it belongs to another user".into(), "run tripline as that user, or as root")
        }
        (_, Some(scope @ 1..)) if !own.is_root() || scope == 3 => failed(
            format!("kernel.yama.ptrace_scope is {scope}"),
            "let tripline launch the program, run as root, or use --method sample",
        ),
        _ => failed(
            format!("ptrace was refused ({})", errno.desc()),
            "it may be setuid or not dumpable; in a container, add the SYS_PTRACE capability",
        ),
    }
}
