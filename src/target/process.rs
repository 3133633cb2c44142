//! Whether a process can be watched as it would run unwatched.

use super::{Loaded, procfs};
use crate::model::{Error, ErrorKind, Pid, Result, Tid};
use crate::sys::has_file_capabilities;
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use std::os::unix::fs::MetadataExt;

/// The process that `id` belongs to, which may be given by any of its threads.
pub fn process_of(id: i32) -> Result<Pid> {
    // During an exec by another thread, a listing can show only the dead leader.
    const LOOKS: u64 = 10;
    let is_alive = |&pid: &Pid| {
        let mut pauses = (0..LOOKS).map(|look| std::thread::sleep(std::time::Duration::from_millis(look)));
        pauses.any(|()| procfs::live_thread(pid).is_some())
    };
    match procfs::pid_of(Tid(id)).filter(is_alive) {
        None => {
            let error = Error::new(format!("there is no running process {id}"));
            Err(error.with_kind(ErrorKind::NoSuchProcess).with_hint("check the pid"))
        }
        Some(pid) if pid == procfs::own_pid() => {
            let error = Error::new("tripline cannot watch its own process");
            Err(error.with_kind(ErrorKind::Unsupported).with_hint("give another pid"))
        }
        Some(pid) => Ok(pid),
    }
}

/// The kernel does not honour setuid for a program that an ordinary user traces.
pub fn lost_identity(tid: Tid) -> Option<Error> {
    let file = std::fs::metadata(format!("/proc/{tid}/exe")).ok()?;
    let effective = |field| procfs::status(tid, field)?.split('\t').nth(1)?.parse::<u32>().ok();
    let denied = file.mode() & libc::S_ISUID != 0 && effective("Uid") != Some(file.uid())
        || file.mode() & 0o2010 == 0o2010 && effective("Gid") != Some(file.gid());
    denied.then(|| without_privileges(tid, "is setuid or setgid"))?
}

/// Nor does it grant such a program the capabilities of its file.
pub fn lost_capabilities(tid: Tid) -> Option<Error> {
    let has_none =
        || procfs::status(tid, "CapPrm").is_some_and(|mask| mask.bytes().all(|digit| digit == b'0'));
    let denied = has_file_capabilities(&format!("/proc/{tid}/exe")) && has_none();
    denied.then(|| without_privileges(tid, "has file capabilities"))?
}

/// `None` where the program would not get them unwatched either.
fn without_privileges(tid: Tid, what: &str) -> Option<Error> {
    let path = format!("/proc/{tid}/exe");
    if statvfs(path.as_str()).is_ok_and(|filesystem| filesystem.flags().contains(FsFlags::ST_NOSUID)) {
        return None;
    }
    let name = std::fs::read_link(path).ok()?;
    let error =
        Error::new(format!("{} {what}, and does not get its privileges while it is watched", name.display()));
    Some(
        error
            .with_kind(ErrorKind::PermissionDenied)
            .with_hint("run tripline as root; for a child process, --no-follow-forks leaves it alone"),
    )
}

/// Why `tid` could not be seized.
pub(super) fn trace_refusal(tid: Tid, errno: Errno) -> Error {
    let failed = |why: String, hint: &str| {
        Error::new(format!("cannot trace process {tid}: {why}"))
            .with_kind(ErrorKind::PermissionDenied)
            .with_hint(hint)
    };
    let real_uid = |uids: Option<String>| uids.and_then(|uids| uids.split('\t').next()?.parse::<u32>().ok());
    let (owner, own) = (real_uid(procfs::status(tid, "Uid")), nix::unistd::geteuid());
    match (procfs::tracer_of(tid), procfs::sysctl("kernel.yama.ptrace_scope")) {
        (Some(tracer), _) => failed(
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

/// LeakSanitizer traces its own process at exit, and ends it with an error if another tracer is there.
pub fn broken_leak_check(pid: Pid, executable: &Loaded) -> Option<Error> {
    let is_runtime = |library: &String| library.starts_with("libasan.") || library.starts_with("liblsan.");
    let has_it = executable.image.elf.as_ref()?.needed.iter().any(is_runtime)
        || executable.own_symbol("__lsan_do_leak_check").is_some();
    let is_off = || {
        let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        memchr::memmem::find(&environment, b"detect_leaks=0").is_some()
    };
    (has_it && !is_off()).then(|| {
        Error::new(format!(
            "{} has LeakSanitizer, which fails at exit in a traced program",
            executable.image.name
        ))
        .with_hint("set ASAN_OPTIONS=detect_leaks=0, or use --method sample")
    })
}
