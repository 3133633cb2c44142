//! The few things that tripline reads from `/proc` and `/sys`.

use crate::model::{AddrRange, until_nul};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub const CAP_SYS_ADMIN: u32 = 21;
pub const CAP_SYSLOG: u32 = 34;
pub const CAP_PERFMON: u32 = 38;

/// A thread's name may be any bytes, so these files are not always UTF-8.
fn read(path: &str) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into())
}

/// In the kernel's order, which is the order of creation.
pub fn threads(pid: i32) -> Vec<i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn status(tid: i32, field: &str) -> Option<String> {
    let text = read(&format!("/proc/{tid}/status"))?;
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn status_number(tid: i32, field: &str) -> Option<i32> {
    status(tid, field)?.parse().ok()
}

pub fn own_status(field: &str) -> Option<String> {
    status(std::process::id() as i32, field)
}

pub fn has_capability(capability: u32) -> bool {
    let mask = own_status("CapEff").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    // Capabilities inside a user namespace count for nothing with perf and BPF.
    let initial_namespace = read("/proc/self/uid_map").is_none_or(|map| map.contains("4294967295"));
    initial_namespace && mask.is_some_and(|mask| mask >> capability & 1 == 1)
}

pub struct Stat {
    pub comm: [u8; 16],
    pub state: char,
    pub stack_start: u64,
    pub cpu: u32,
}

impl Stat {
    pub fn path(tid: i32) -> String {
        format!("/proc/{tid}/task/{tid}/stat")
    }

    pub fn read(tid: i32) -> Option<Self> {
        Self::parse(&fs::read(Self::path(tid)).ok()?)
    }

    pub fn parse(line: &[u8]) -> Option<Self> {
        let (open, close) = (memchr::memchr(b'(', line)?, memchr::memrchr(b')', line)?);
        let comm = padded_comm(line.get(open + 1..close)?);
        let mut fields = str::from_utf8(&line[close + 1..]).ok()?.split_ascii_whitespace();
        let state = fields.next()?.chars().next()?;
        Some(Self {
            comm,
            state,
            stack_start: fields.nth(24)?.parse().ok()?,
            cpu: fields.nth(10)?.parse().ok()?,
        })
    }
}

/// A thread's name in the kernel's form: 16 bytes, padded with NULs.
pub fn padded_comm(name: &[u8]) -> [u8; 16] {
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}

pub fn comm_text(comm: &[u8; 16]) -> String {
    String::from_utf8_lossy(until_nul(comm)).into()
}

pub fn comm(tid: i32) -> String {
    Stat::read(tid).map(|stat| comm_text(&stat.comm)).unwrap_or_default()
}

pub fn is_dead(tid: i32) -> bool {
    Stat::read(tid).is_none_or(|stat| matches!(stat.state, 'Z' | 'X'))
}

/// A thread of `pid` that still has the process's memory. The first one may have exited.
pub fn live_thread(pid: i32) -> Option<i32> {
    threads(pid).into_iter().find(|&tid| !is_dead(tid))
}

/// Device and inode; the inode is 0 for anonymous memory.
pub type FileId = (u64, u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: AddrRange,
    pub offset: u64,
    pub executable: bool,
    pub file: FileId,
    pub path: PathBuf,
}

impl Mapping {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), permissions, offset) = (field()?.split_once('-')?, field()?, field()?);
        let ((major, minor), inode) = (field()?.split_once(':')?, field()?.parse().ok()?);
        Some(Self {
            range: AddrRange { addr: hex(start)?, len: hex(end)?.checked_sub(hex(start)?)? },
            offset: hex(offset)?,
            executable: permissions.contains('x'),
            file: (hex(major)? << 32 | hex(minor)?, inode),
            path: Self::path_from(fields.next().unwrap_or_default().trim_ascii_start()),
        })
    }

    pub fn path_from(bytes: &[u8]) -> PathBuf {
        OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).into()
    }
}

/// In address order; empty once the thread has gone.
pub fn mappings(tid: i32) -> Vec<Mapping> {
    let text = fs::read(format!("/proc/{tid}/maps")).unwrap_or_default();
    text.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect()
}

pub fn auxiliary_value(tid: i32, key: u64) -> Option<u64> {
    let bytes = fs::read(format!("/proc/{tid}/auxv")).ok()?;
    let words: Vec<u64> = super::Words(&bytes).collect();
    words.as_chunks().0.iter().find(|[known, _]| *known == key).map(|[_, value]| *value)
}

/// `name` is dotted, as sysctl writes it.
pub fn sysctl(name: &str) -> Option<i64> {
    read(&format!("/proc/sys/{}", name.replace('.', "/")))?.trim().parse().ok()
}

pub fn is_locked_down() -> bool {
    read("/sys/kernel/security/lockdown").is_some_and(|modes| modes.contains("[confidentiality]"))
}

pub fn online_cpus() -> Vec<u32> {
    let list = read("/sys/devices/system/cpu/online").unwrap_or_default();
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let cpus: Vec<u32> = list.trim().split(',').filter_map(range).flatten().collect();
    let configured = || nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_CONF).ok().flatten();
    if cpus.is_empty() { (0..configured().unwrap_or(1) as u32).collect() } else { cpus }
}

/// Other processes that have perf events open, as "pid (name)".
pub fn perf_users() -> Vec<String> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    let uses_perf = |pid: &i32| {
        let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors
            .any(|fd| fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[perf_event]"))
    };
    let others = pids.filter(|&pid| pid as u32 != std::process::id()).filter(uses_perf);
    others.map(|pid| format!("{pid} ({})", comm(pid))).collect()
}
