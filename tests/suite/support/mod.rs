//! Builds test programs, runs tripline, and reads its records.

mod inherited;
mod needs;
mod programs;
mod replayed;
mod running;
mod terminal;

pub use needs::*;
pub use programs::*;
pub use running::*;
pub use serde_json::{Value as Json, json};
pub use terminal::Terminal;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// Generous, because guests are emulated. No test measures time.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// How often a test repeats itself. The environment's `variable` raises that for a documented figure.
pub fn repeats(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |count| count.parse().unwrap())
}

/// How often a guest kills tripline while its uprobes are open.
pub fn kills_in_guest() -> u64 {
    repeats("TRIPLINE_KILLS", 3)
}

pub fn in_guest() -> bool {
    std::fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains("tripline_guest"))
}

/// Every method that this user can have. A guest's user gets only what Debian's defaults allow.
pub fn methods() -> Vec<&'static str> {
    if in_guest() && !is_root() {
        vec!["ptrace"]
    } else if has_root("--method bpf") {
        vec!["bpf", "ptrace", "sample"]
    } else if can_sample() {
        vec!["ptrace", "sample"]
    } else {
        vec!["ptrace"]
    }
}

/// The methods that lose nothing of hundreds of hits at once. `sample` needs its full rings for that.
pub fn lossless_methods() -> Vec<&'static str> {
    let has_room = || is_root() || has_limit(Resource::RLIMIT_MEMLOCK, 64 << 20);
    methods().into_iter().filter(|&method| method != "sample" || has_room()).collect()
}

/// The methods that can hold a thread, and that read memory.
pub fn holding_methods() -> Vec<&'static str> {
    methods().into_iter().filter(|&method| method != "sample").collect()
}

/// A new empty folder that any user can write. It is removed when dropped.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        inherited::reset_process();
        let name = format!("tripline-test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::SeqCst));
        let path = std::env::temp_dir().join(name);
        std::fs::create_dir_all(&path).unwrap();
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
        Self(path)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// Runs a shell script here, with `$SRC` for the test programs' folder, and gives its output.
    pub fn sh(&self, script: &str) -> String {
        let mut shell = std::process::Command::new("sh");
        let ran = Run::of(
            shell.args(["-ec", script]).current_dir(&self.0).env("SRC", source("")).env("TRIPLINE", binary()),
        );
        assert_eq!(ran.status, 0, "{script}\n{ran:#?}");
        ran.stdout
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE / 4, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is missing from:\n{text}");
    }
}

pub fn address(hex: &Json) -> u64 {
    u64::from_str_radix(hex.as_str().unwrap().trim_start_matches("0x"), 16).unwrap()
}

/// The functions of a record's stack, innermost first.
pub fn functions(record: &Json) -> Vec<&str> {
    record["stack"]
        .as_array()
        .unwrap()
        .iter()
        .map(|frame| frame["function"].as_str().unwrap_or("?"))
        .collect()
}

/// A small seeded generator, so that a failure can be repeated.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ mixed >> 27
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() >> 8) as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
