//! Reads the files of `/proc` and `/sys` that tripline needs.
//!
//! Each function reads its file afresh, and the thread may have changed or gone by the time that it returns.
//! Most treat a file that cannot be read like a missing thread, and return `None` or nothing. IDs are those
//! of tripline's own pid namespace, unless a function says otherwise.

mod descriptors;
mod maps;
mod pagemap;
mod stat;
mod stat_reader;
mod syscall;

pub use descriptors::{descriptor_info, file_position, may_have_pinned_pages, memory_file_owner};
pub use maps::{FileId, Mapping, mapping_attributes, mappings};
pub use pagemap::Pagemap;
pub use stat::Stat;
pub use stat_reader::StatReader;
pub use syscall::{Asleep, SyscallFile};

use crate::model::{Addr, Error, ErrorKind, Pid, Tid};
use std::{fs, io};

pub const CAP_SYS_ADMIN: u32 = 21;
pub const CAP_SYSLOG: u32 = 34;
pub const CAP_PERFMON: u32 = 38;

/// How many bytes above a thread's first stack pointer are taken to belong to its first frame.
pub const FIRST_FRAME: u64 = 64;

fn malformed(file: &str, line: &[u8]) -> io::Error {
    let message = format!("a line of `{file}` cannot be read: {}", String::from_utf8_lossy(line));
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// Whether a failure only means that the thread has gone.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

/// The error for a process whose files in `/proc` cannot be opened.
pub fn unreadable(tid: Tid, error: &std::io::Error) -> Error {
    let (kind, hint) = match error.raw_os_error() {
        Some(libc::EMFILE) => (ErrorKind::LimitReached, "raise the limit on open files with `ulimit -n`"),
        Some(libc::ENOENT | libc::ESRCH) => (ErrorKind::NoSuchProcess, "it has ended"),
        _ => (
            ErrorKind::PermissionDenied,
            "it is another user's, setuid, unreadable or a kernel thread; run tripline as root",
        ),
    };
    Error::new(format!("cannot read the memory of process {tid}: {error}")).with_kind(kind).with_hint(hint)
}

/// Reads a file as text. A thread's name may be any bytes, so these files are not always UTF-8.
fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
}

/// The entries of a folder whose names are numbers.
fn numbered(folder: &str) -> io::Result<Vec<i32>> {
    let names: io::Result<Vec<_>> = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect();
    Ok(names?.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
}

/// The threads of a process in the kernel's order, which is that of their creation. A process that has gone
/// has none.
pub fn threads(pid: Pid) -> io::Result<Vec<Tid>> {
    match numbered(&format!("/proc/{pid}/task")) {
        Err(error) if is_gone(&error) => Ok(Vec::new()),
        listed => Ok(listed?.into_iter().map(Tid).collect()),
    }
}

/// The child processes that a thread has created. A kernel without CONFIG_PROC_CHILDREN lists none.
pub fn children(tid: Tid) -> Vec<Pid> {
    let list = read(&format!("/proc/{tid}/task/{tid}/children")).unwrap_or_default();
    list.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid).collect()
}

/// The living processes whose parent is one of `parents`, other than tripline. This reads every process's
/// `stat`.
pub fn children_of(parents: &[Pid]) -> Vec<Pid> {
    let is_child = |pid: &Pid| Stat::read(pid.leader()).is_ok_and(|stat| parents.contains(&stat.parent));
    let all = numbered("/proc").unwrap_or_default().into_iter().map(Pid);
    all.filter(|&pid| is_child(&pid) && pid != own_pid() && live_thread(pid).is_some()).collect()
}

/// The value of a field in a file whose lines are like `TracerPid:\t0`.
fn field(path: &str, name: &str) -> Option<String> {
    read(path)?.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// A field of a thread's `status` file.
pub fn status(tid: Tid, name: &str) -> Option<String> {
    field(&format!("/proc/{tid}/status"), name)
}

/// A field of the `status` file that is a hexadecimal set of signals or capabilities, such as `SigIgn`.
pub fn status_mask(tid: Tid, name: &str) -> Option<u64> {
    u64::from_str_radix(&status(tid, name)?, 16).ok()
}

/// Whether the thread has a seccomp filter, or is in seccomp's strict mode.
pub fn uses_seccomp(tid: Tid) -> bool {
    status(tid, "Seccomp").is_some_and(|mode| mode != "0")
}

/// How many seccomp filters the thread has. Kernels before 5.9 do not tell.
pub fn seccomp_filter_count(tid: Tid) -> Option<u32> {
    status(tid, "Seccomp_filters")?.parse().ok()
}

/// The thread's memory, opened for writing too. A write through this file ignores a private mapping's
/// permissions.
pub fn writable_memory(tid: Tid) -> io::Result<fs::File> {
    fs::File::options().read(true).write(true).open(format!("/proc/{tid}/mem"))
}

/// Whether the calling thread is the tracer of `tid`.
pub fn is_own_tracee(tid: Tid) -> bool {
    tracer_of(tid) == Some(own_tid())
}

/// The process that a thread belongs to.
pub fn pid_of(tid: Tid) -> Option<Pid> {
    status(tid, "Tgid")?.parse().ok().map(Pid)
}

/// A thread's number in its own pid namespace.
pub fn innermost_id(tid: Tid) -> Option<i32> {
    status(tid, "NSpid")?.split_ascii_whitespace().next_back()?.parse().ok()
}

/// The number of a thread's process in its own pid namespace.
pub fn innermost_pid(tid: Tid) -> Option<i32> {
    status(tid, "NStgid")?.split_ascii_whitespace().next_back()?.parse().ok()
}

/// The thread that traces `tid`.
pub fn tracer_of(tid: Tid) -> Option<Tid> {
    status(tid, "TracerPid")?.parse().ok().filter(|&tracer| tracer != 0).map(Tid)
}

pub fn is_signalfd(tid: Tid, descriptor: i32) -> bool {
    std::fs::read_link(format!("/proc/{tid}/fd/{descriptor}"))
        .is_ok_and(|link| link.as_os_str() == "anon_inode:[signalfd]")
}

pub fn own_pid() -> Pid {
    Pid(std::process::id() as i32)
}

pub fn own_tid() -> Tid {
    Tid(nix::unistd::gettid().as_raw())
}

pub fn own_status(field: &str) -> Option<String> {
    status(own_pid().leader(), field)
}

/// Whether tripline has a capability in the initial user namespace.
pub fn has_capability(capability: u32) -> bool {
    let mask = status_mask(own_pid().leader(), "CapEff");
    // Capabilities inside a user namespace count for nothing with perf and BPF.
    let initial_namespace = read("/proc/self/uid_map").is_none_or(|map| map.contains("4294967295"));
    initial_namespace && mask.is_some_and(|mask| mask >> capability & 1 == 1)
}

/// The file that a thread's process runs.
pub fn program(tid: Tid) -> Option<std::path::PathBuf> {
    let path = fs::read_link(format!("/proc/{tid}/exe")).ok()?;
    Some(Mapping::path_from(path.as_os_str().as_encoded_bytes()))
}

/// Whether the thread's process neither handles nor ignores `signal`.
pub fn has_default_action(tid: Tid, signal: i32) -> bool {
    let masks = status_mask(tid, "SigCgt").zip(status_mask(tid, "SigIgn"));
    masks.is_some_and(|(caught, ignored)| (caught | ignored) >> (signal - 1) & 1 == 0)
}

/// A thread's name, or an empty string if the thread has gone.
pub fn comm(tid: Tid) -> String {
    Stat::read(tid).map(|stat| stat.comm.text()).unwrap_or_default()
}

/// An address just above the first frame of the stack that the process began with. The environment
/// beyond that can be large, and is of no use.
pub fn main_stack_top(tid: Tid) -> Addr {
    Stat::read(tid).map_or(Addr::NULL, |stat| Addr::new(stat.stack_start + FIRST_FRAME))
}

/// The CPU time that all the threads of a process have used.
pub fn cpu_time_ns(pid: Pid) -> Option<u64> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.0)).ok()?;
    Some(std::time::Duration::from(clock.now().ok()?).as_nanos() as u64)
}

/// A thread's state in the scheduler, as `ps` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadActivity {
    /// The thread is runnable or stopped, or its state cannot be read.
    Awake,
    /// State `S`: the thread waits, and a signal would wake it.
    Sleeping,
    /// State `D`: the thread waits, and an ordinary signal would not wake it.
    Uninterruptible,
    /// The thread is a zombie, or has gone.
    Dead,
}

impl ThreadActivity {
    pub fn is_asleep(self) -> bool {
        matches!(self, Self::Sleeping | Self::Uninterruptible)
    }
}

pub fn activity(tid: Tid) -> ThreadActivity {
    match Stat::read(tid).map(|stat| stat.state) {
        Ok('S') => ThreadActivity::Sleeping,
        Ok('D') => ThreadActivity::Uninterruptible,
        Ok('Z' | 'X') => ThreadActivity::Dead,
        Err(error) if is_gone(&error) => ThreadActivity::Dead,
        _ => ThreadActivity::Awake,
    }
}

pub fn is_asleep(tid: Tid) -> bool {
    activity(tid).is_asleep()
}

/// Whether the thread is a zombie or has gone. A thread that may not be inspected counts as alive.
pub fn is_dead(tid: Tid) -> bool {
    activity(tid) == ThreadActivity::Dead
}

/// A thread of `pid` that is not dead, preferably the leader, which may have exited before the others.
pub fn live_thread(pid: Pid) -> Option<Tid> {
    if !is_dead(pid.leader()) {
        return Some(pid.leader());
    }
    threads(pid).ok()?.into_iter().find(|&tid| !is_dead(tid))
}

/// Whether an exec has finished loading its program, of which the auxiliary vector is the last step. If that
/// cannot be read the answer is true, because waiting would not help.
pub fn has_loaded_program(pid: Pid) -> bool {
    fs::read(format!("/proc/{pid}/auxv")).map_or(true, |words| words.iter().any(|&byte| byte != 0))
}

/// The words of the auxiliary vector, or none if the thread has gone.
pub fn auxiliary_vector(tid: Tid) -> Vec<u64> {
    crate::model::Words(&fs::read(format!("/proc/{tid}/auxv")).unwrap_or_default()).collect()
}

/// An entry of an auxiliary vector, such as `AT_ENTRY`.
pub fn auxiliary_value(words: &[u64], key: u64) -> Option<u64> {
    words.as_chunks().0.iter().find(|[known, _]| *known == key).map(|[_, value]| *value)
}

/// The value of a numeric sysctl. `name` is dotted, as in `kernel.kptr_restrict`.
pub fn sysctl(name: &str) -> Option<i64> {
    read(&format!("/proc/sys/{}", name.replace('.', "/")))?.trim().parse().ok()
}

/// perf's number for a type of event that has no fixed one, such as `uprobe`.
pub fn event_kind(name: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/sys/bus/event_source/devices/{name}/type")).ok()?.trim().parse().ok()
}

/// Whether kernel lockdown forbids reading the kernel's memory.
pub fn is_locked_down() -> bool {
    read("/sys/kernel/security/lockdown").is_some_and(|modes| modes.contains("[confidentiality]"))
}

pub fn online_cpus() -> Vec<u32> {
    cpus("online")
}

/// The CPUs that exist, including those that are offline now and may come back.
pub fn present_cpus() -> Vec<u32> {
    cpus("present")
}

/// The CPUs that can ever exist in this boot.
pub fn possible_cpus() -> Vec<u32> {
    cpus("possible")
}

fn cpus(set: &str) -> Vec<u32> {
    let configured = || {
        let count = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF).ok().flatten();
        (0..count.unwrap_or(1) as u32).collect()
    };
    read(&format!("/sys/devices/system/cpu/{set}"))
        .and_then(|list| parse_cpus(&list))
        .unwrap_or_else(configured)
}

/// Parses a list such as `0-3,8`.
fn parse_cpus(list: &str) -> Option<Vec<u32>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let ranges: Option<Vec<_>> = list.trim().split(',').map(range).collect();
    Some(ranges?.into_iter().flatten().collect())
}

/// Other processes that have perf events open, as "pid (name)".
pub fn perf_users() -> Vec<String> {
    let uses_perf = |pid: &Pid| {
        let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors
            .any(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[perf_event]"))
    };
    let others = numbered("/proc").unwrap_or_default().into_iter().map(Pid).filter(|&pid| pid != own_pid());
    others.filter(uses_perf).map(|pid| format!("{pid} ({})", comm(pid.leader()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_has_ranges_and_single_numbers() {
        assert_eq!(parse_cpus("0-2,5,7-8\n"), Some(vec![0, 1, 2, 5, 7, 8]));
        assert_eq!(parse_cpus("0-2,x"), None);
    }
}
