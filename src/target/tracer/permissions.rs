//! Tells whether a process can be traced, and whether it would still work as it does untraced.
//!
//! Three things can stand in the way: the kernel refuses the attach, it withholds a program's privileges
//! because of the tracer, or the program needs ptrace itself. This file only finds the cause, and words the
//! error. What to do about it is left to the callers.

use crate::model::{Error, ErrorKind, Pid, Tid};
use crate::sys::has_file_capabilities;
use crate::target::{Loaded, procfs};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use std::os::unix::fs::MetadataExt;

/// If tracing has cost the program that `tid` has just started its privileges, says what kind they are. The
/// kernel grants none to a program that an ordinary user traces. Under `no_new_privs` it grants none anyway.
pub fn lacks_privileges(tid: Tid) -> Option<&'static str> {
    let what = unused_privileges(tid)?;
    if procfs::status(tid, "NoNewPrivs").as_deref() == Some("1") { None } else { Some(what) }
}

/// If the program's file would grant privileges that the process lacks, says what kind, as in "is setuid".
fn unused_privileges(tid: Tid) -> Option<&'static str> {
    let path = format!("/proc/{tid}/exe");
    let file = std::fs::metadata(&path).ok()?;
    let effective = |field| procfs::status(tid, field)?.split('\t').nth(1)?.parse::<u32>().ok();
    let has_no_capability =
        || procfs::status(tid, "CapPrm").is_some_and(|mask| mask.bytes().all(|digit| digit == b'0'));
    // The set-group-ID bit (0o2000) counts only together with the group's execute bit (0o10).
    let what = if file.mode() & libc::S_ISUID != 0 && effective("Uid") != Some(file.uid())
        || file.mode() & 0o2010 == 0o2010 && effective("Gid") != Some(file.gid())
    {
        "is setuid or setgid"
    } else if has_file_capabilities(&path) && has_no_capability() {
        "has file capabilities"
    } else {
        return None;
    };
    let is_nosuid =
        statvfs(path.as_str()).is_ok_and(|filesystem| filesystem.flags().contains(FsFlags::ST_NOSUID));
    if is_nosuid { None } else { Some(what) }
}

/// The error for a program that would run without its privileges, if it would. A run that `is_repeated` with
/// recorded random bytes is refused even under `no_new_privs`.
pub fn privilege_refusal(tid: Tid, is_repeated: bool) -> Option<Error> {
    let what = if is_repeated { unused_privileges(tid) } else { lacks_privileges(tid) }?;
    let name = procfs::program(tid)?;
    let error =
        Error::new(format!("{} {what}, and does not get its privileges while it is watched", name.display()));
    Some(error.with_kind(ErrorKind::PermissionDenied).with_hint("run tripline as root"))
}

/// Explains why `PTRACE_SEIZE` has failed for `tid`, by the likeliest cause.
pub fn trace_refusal(tid: Tid, errno: Errno) -> Error {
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

/// What a program is likely to call `ptrace` for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PtraceUse {
    /// LeakSanitizer, which is part of AddressSanitizer, stops the program's threads to look for leaks.
    LeakCheck,
    /// Any other use, as by a debugger or a crash reporter.
    Debugger,
}

/// Guesses whether the program will call `ptrace`. This is a heuristic that goes by what the executable
/// links, so that other programs need not stop at every syscall. It misses a call from a library, and a raw
/// syscall.
pub fn ptrace_use(pid: Pid, executable: &Loaded) -> Option<PtraceUse> {
    let elf = executable.image.elf.as_ref()?;
    let has = |bytes: &[u8], text: &str| memchr::memmem::find(bytes, text.as_bytes()).is_some();
    let section_has = |name: &str, text: &str| {
        let contents =
            elf.section_range(name).and_then(|range| elf.bytes_at(range.start)?.get(..range.len as usize));
        contents.is_some_and(|bytes| has(bytes, text))
    };
    let is_runtime =
        |name: &[u8]| ["libasan.", "liblsan.", "libclang_rt.asan"].iter().any(|stem| has(name, stem));
    let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let mut variables = environment.split(|&byte| byte == 0);
    // A runtime that is linked in starts from `.preinit_array`, which few other programs have.
    let has_sanitizer = elf.needed.iter().any(|library| is_runtime(library.as_bytes()))
        || variables.any(|variable| variable.starts_with(b"LD_PRELOAD=") && is_runtime(variable))
        || elf.stored_size(".preinit_array") > 0 && section_has(".rodata", "LeakSanitizer");
    let is_off = has(&environment, "detect_leaks=0") && !has(&environment, "detect_leaks=1");
    if has_sanitizer && !is_off {
        return Some(PtraceUse::LeakCheck);
    }
    // AddressSanitizer has a `ptrace` of its own, which wraps the C library's.
    let links_ptrace = !has_sanitizer
        && (section_has(".dynstr", "\0ptrace\0")
            || ["ptrace", "syscall.ptrace"].iter().any(|name| executable.own_symbol(name).is_some()));
    if links_ptrace { Some(PtraceUse::Debugger) } else { None }
}
