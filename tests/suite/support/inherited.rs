//! Undoes what the tests inherit from whoever started them: signals, limits, umask and variables.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use signal_hook::consts::{FORBIDDEN, SIGPIPE};
use std::process::Command;
use std::sync::{Arc, Once};

/// Each is cut down to its hard limit.
const SOFT_LIMITS: [(Resource, u64); 10] = [
    (Resource::RLIMIT_AS, RLIM_INFINITY),
    (Resource::RLIMIT_CORE, 0),
    (Resource::RLIMIT_CPU, RLIM_INFINITY),
    (Resource::RLIMIT_DATA, RLIM_INFINITY),
    (Resource::RLIMIT_FSIZE, RLIM_INFINITY),
    (Resource::RLIMIT_MEMLOCK, RLIM_INFINITY),
    (Resource::RLIMIT_NOFILE, 20_000),
    (Resource::RLIMIT_NPROC, RLIM_INFINITY),
    (Resource::RLIMIT_SIGPENDING, RLIM_INFINITY),
    (Resource::RLIMIT_STACK, 8 << 20),
];

/// These say where the tools and the temporary files are.
const KEPT_VARIABLES: [&str; 6] = ["PATH", "HOME", "TMPDIR", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"];

/// Makes the files and processes that this thread creates from now on the same for every caller.
pub(super) fn reset_process() {
    static RESET: Once = Once::new();
    RESET.call_once(|| {
        umask(Mode::from_bits_truncate(0o022));
        for (resource, wanted) in SOFT_LIMITS {
            let (_, hard) = getrlimit(resource).unwrap();
            setrlimit(resource, wanted.min(hard), hard).unwrap();
        }
        catch_ignored_signals();
    });
    SigSet::empty().thread_set_mask().unwrap();
}

/// A child inherits an ignored signal, but has the default action for a caught one. The tests
/// themselves still survive it, as `nohup` intends. `Command` restores SIGPIPE by itself.
fn catch_ignored_signals() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    let ignored = u64::from_str_radix(mask, 16).unwrap();
    for signal in (1..32).filter(|signal| ignored >> (signal - 1) & 1 == 1) {
        if signal != SIGPIPE && !FORBIDDEN.contains(&signal) {
            signal_hook::flag::register(signal, Arc::default()).unwrap();
        }
    }
}

/// Leaves `command` only the variables that the test gave it, and those that find the tools.
pub(super) fn drop_variables(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        let is_given = command.get_envs().any(|(given, _)| given == name);
        if !is_given && !KEPT_VARIABLES.iter().any(|&kept| kept == name) {
            command.env_remove(name);
        }
    }
}
