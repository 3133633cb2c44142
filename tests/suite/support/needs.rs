//! What a test needs of the machine. Each `has_` or `can_` tells whether the test can go on; if
//! not, it has been skipped aloud.

use super::{Run, Scratch};
pub use nix::sys::resource::Resource;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::Command;
use std::sync::Mutex;

/// Says aloud that something cannot be tested here. In CI that is a failure.
pub fn skip(why: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    assert!(std::env::var_os("CI").is_none(), "cannot skip in CI: {why}");
    let line = format!("SKIPPED in {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    if SAID.lock().unwrap().insert(line.clone()) {
        // The test harness hides what `eprintln` writes.
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
}

fn or_skip(holds: bool, why: &str) -> bool {
    if !holds {
        skip(why);
    }
    holds
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn has_root(why: &str) -> bool {
    or_skip(is_root(), &format!("{why} needs root"))
}

/// Debian and Ubuntu allow plain users no perf events.
fn users_have_perf(why: &str) -> bool {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let is_allowed = level.trim().parse().is_ok_and(|level: i32| level <= 2);
    or_skip(is_allowed, &format!("{why} needs kernel.perf_event_paranoid at most 2"))
}

pub fn has_perf(why: &str) -> bool {
    is_root() || users_have_perf(why)
}

/// The rings of `--method sample` are locked memory.
pub fn users_can_sample() -> bool {
    users_have_perf("--method sample") && has_limit(Resource::RLIMIT_MEMLOCK, 8 << 20)
}

pub fn can_sample() -> bool {
    is_root() || users_can_sample()
}

/// For what takes too long for a plain `cargo test`.
pub fn has_time(what: &str) -> bool {
    let is_asked_for = ["TRIPLINE_SLOW_TESTS", "CI"].iter().any(|name| std::env::var_os(name).is_some());
    or_skip(is_asked_for, &format!("{what} is slow; tests/run.sh runs it"))
}

/// Each is a program on the `PATH`, or an absolute path. Every missing one is named.
pub fn has_tools(tools: &[&str]) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let is_missing = |tool: &&str| !std::env::split_paths(&folders).any(|folder| folder.join(tool).is_file());
    let missing = Vec::from_iter(tools.iter().copied().filter(is_missing).collect::<BTreeSet<_>>());
    or_skip(missing.is_empty(), &format!("needs {}", missing.join(", ")))
}

/// For what is not a program: it is there if the shell script `probe` succeeds.
pub fn has_feature(feature: &str, probe: &str) -> bool {
    static PROBED: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());
    let succeeds = || {
        let scratch = Scratch::new();
        Run::of(Command::new("sh").args(["-ec", probe]).current_dir(&scratch.0)).status == 0
    };
    let is_there = *PROBED.lock().unwrap().entry(probe.into()).or_insert_with(succeeds);
    or_skip(is_there, &format!("needs {feature}"))
}

/// The flags may ask for more than the compiler: a static C library, a sanitizer, another linker.
pub fn can_compile(compiler: &str, flags: &str) -> bool {
    let extras = flags
        .split(' ')
        .filter(|flag| ["-static", "-fsanitize", "-fuse-ld"].iter().any(|extra| flag.starts_with(extra)));
    let command = std::iter::once(compiler).chain(extras).collect::<Vec<_>>().join(" ");
    has_feature(&format!("`{command}`"), &format!("echo 'int main(void) {{}}' | {command} -x c -"))
}

pub fn has_libc_debug_file() -> bool {
    has_feature(
        "the C library's debug file (libc6-dbg)",
        r"id=$(readelf -n $(gcc -print-file-name=libc.so.6) | sed -n 's|.*Build ID: \(..\)|\1/|p')
          test -e /usr/lib/debug/.build-id/$id.debug",
    )
}

/// Soft limits are raised for every test, but a hard one stays.
pub fn has_limit(resource: Resource, needed: u64) -> bool {
    let (_, hard) = nix::sys::resource::getrlimit(resource).unwrap();
    or_skip(hard >= needed, &format!("needs a hard {resource:?} of {needed}, not {hard}"))
}

pub fn can_protect_pages() -> bool {
    let has_userfaultfd = std::path::Path::new("/proc/sys/vm/unprivileged_userfaultfd").exists();
    has_root("--wide pages") && or_skip(has_userfaultfd, "needs a kernel with userfaultfd")
}

pub fn has_uprobes() -> bool {
    let is_there = std::path::Path::new("/sys/bus/event_source/devices/uprobe").exists();
    has_root("a uprobe") && or_skip(is_there, "needs a kernel with uprobes")
}

/// Whether a program can be linked with `flags`.
pub fn has_library(name: &str, flags: &str) -> bool {
    has_feature(name, &format!("echo 'int main(void) {{}}' | gcc -x c - {flags}"))
}
