//! What a session is asked to do, and how it has ended.

use crate::arming::Trace;
use crate::hits::Filters;
use crate::model::{Activity, Method, Pid};
use crate::plan::Wide;
use crate::target::{KernelFiles, Launch};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// What to watch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Target {
    /// Start this program with these arguments, and watch it from its first instruction.
    Launch(Vec<OsString>),
    /// The running process with this id.
    Attach(i32),
    /// Several running processes. It is enough that one of them has a watch's name.
    Processes {
        /// Their ids.
        pids: Vec<i32>,
        /// Whether the descendants that they have already are watched too.
        children: bool,
    },
    /// Every process in this cgroup or below it, now and later, until stopped.
    Cgroup(PathBuf),
    /// The kernel, on all CPUs: for as long as this command runs, or until stopped if it is empty.
    Kernel(Vec<OsString>),
}

/// Where symbols come from, beyond the usual places.
#[derive(Clone, Default)]
pub struct SymbolOptions {
    pub debug_dirs: Vec<PathBuf>,
    pub kernel_files: KernelFiles,
    pub activity: Activity,
}

impl SymbolOptions {
    /// An empty store of parsed files, which several sessions can share.
    pub fn images(&self) -> crate::target::Images {
        crate::target::Images::new(crate::symbols::Search::new(&self.debug_dirs, self.activity.clone()))
    }
}

#[derive(Clone)]
pub struct Options {
    pub method: Option<Method>,
    pub trace: Trace,
    pub wide: Wide,
    pub symbols: SymbolOptions,
    pub follow_forks: bool,
    pub filters: Filters,
    pub count_only: bool,
    /// Whether each hit is a record, or only part of the summary.
    pub each_hit: bool,
    /// Of those, only this many are, at the end.
    pub last_hits: Option<usize>,
    pub live_totals: bool,
    pub timestamps: bool,
    pub heartbeat: Option<Duration>,
    pub max_rate: u64,
    /// Whether this is a command that answers to Ctrl-C and job control, and not a library's guest.
    pub owns_signals: bool,
    /// Ctrl-C at the terminal is for the caller, and does not reach a traced target.
    pub keeps_interrupts: bool,
    pub launch: Launch,
}

impl Options {
    /// Above the timer's rate, and below what saturates an emulated machine.
    pub const DEFAULT_MAX_RATE: u64 = 2000;
}

impl Default for Options {
    fn default() -> Self {
        Self {
            method: None,
            trace: Trace::Auto,
            wide: Wide::Auto,
            symbols: SymbolOptions::default(),
            follow_forks: true,
            filters: Filters::default(),
            count_only: false,
            each_hit: true,
            last_hits: None,
            live_totals: false,
            timestamps: false,
            heartbeat: None,
            max_rate: Self::DEFAULT_MAX_RATE,
            owns_signals: false,
            keeps_interrupts: false,
            launch: Launch::default(),
        }
    }
}

/// How a session ended, and what is left to do once its output is written.
#[derive(Debug, Default)]
pub struct Ending {
    /// Hits, and unexplained changes that could have been hits.
    pub findings: u64,
    /// There was a loss, a change or a gap.
    pub incomplete: bool,
    /// tripline itself failed.
    pub failed: bool,
    /// From a script's `exit` or `assert`, or from the launched command's end.
    pub status: Option<i32>,
    /// A launched command that still runs.
    pub child: Option<Pid>,
    /// A stopped process for gdb, and gdb's number for the thread that hit.
    pub debug: Option<(Pid, usize)>,
}
