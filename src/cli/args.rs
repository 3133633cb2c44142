//! The flags. Their doc comments are the text of `--help`.

use crate::model::Method;
use crate::session::{KernelFiles, Options, SymbolOptions, Trace, Wide};
use crate::spec::parse_duration;
use clap::{ArgGroup, Args, ColorChoice, Parser, Subcommand, ValueEnum, ValueHint, value_parser};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// The options that look at single hits.
const NEED_HITS: [&str; 11] = [
    "allow_caller",
    "last",
    "condition",
    "changed",
    "allow",
    "skip",
    "max_hits",
    "on_hit",
    "core_file",
    "summary",
    "after_free",
];

const SPEC_HELP: &str = "\
Specs:
  PLACE[@WHERE][/LEN][:ACCESS][:MODS] [if CONDITION]    ACCESS is r, w, rw or x; MODS is u or k

  limit   table[3].len   buf[2..4]   buf+16/4     a variable, or a part of one
  db.page   table[*].len   table[8..64].len       of any size; in every element
  cfg.limit   *cursor   *(int*)0x7f00aa10         through a pointer, which is followed
  errno   parse::len   parse::return              in every thread; in every call
  conn_new()->refs   *conn_new()                  in every object that a function returns
  optind@libc   count@util.c                      in that library, program or source file
  vm.swappiness   task(1234)->static_prio         with -k: a sysctl; an object of the kernel's
  memcpy   parse.c:120   'malloc returns'         execution
  mem:0x601040/4:w                                perf's own form

Examples:
  tripline watch limit -- ./server
  tripline watch 'balance if new < 0' --on-hit gdb -p 4182
  tripline watch refs --summary -p 4182 --children
  sudo tripline watch '*conn_new()' --after-free -- ./server
  sudo tripline watch net.ipv4.ip_forward -k";

const WHY_HELP: &str = "\
The command runs several times, with its side effects each time. Its output is shown once.

Examples:
  tripline why -- ./server
  tripline why config.limit -- ./server
  tripline why 'conn->len' --at 'send_reply if conn->len < 0' -- ./test.sh";

const SESSION_HELP: &str = "\
`help` at the prompt lists the commands.

Examples:
  tripline session -- ./server
  tripline session -e 'watch limit { print names }; run' -- ./server
  tripline session hunt.trip -p 4182";

/// Who touched this memory? Hardware watchpoints by name, for programs and for the kernel.
#[derive(Parser)]
#[command(
    name = "tripline",
    version,
    max_term_width = 110,
    after_help = "Start with: tripline watch NAME -- COMMAND\nor, for a crash: tripline why -- COMMAND"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Report each access to a variable or function, with value and stack
    #[command(after_help = SPEC_HELP)]
    #[command(override_usage = "tripline watch [OPTIONS] <SPEC>... (-- COMMAND [ARG]... | -p PID | -k)")]
    Watch(Box<WatchArgs>),
    /// Go from a crash, or a wrong value, to the write that caused it
    #[command(after_help = WHY_HELP)]
    #[command(override_usage = "tripline why [OPTIONS] [EXPR] -- COMMAND [ARG]...")]
    Why(WhyArgs),
    /// Show a spec's address, size, type and slots, and arm nothing
    #[command(override_usage = "tripline resolve [OPTIONS] <SPEC>... (--exe FILE | -p PID | -k)")]
    Resolve(ResolveArgs),
    /// List what can be watched
    #[command(override_usage = "tripline symbols [OPTIONS] [GLOB] (--exe FILE | -p PID | -k)")]
    Symbols(SymbolsArgs),
    /// Manage watches from a script, a pipe or a prompt
    #[command(after_help = SESSION_HELP)]
    #[command(override_usage = "tripline session [OPTIONS] [SCRIPT] (-- COMMAND [ARG]... | -p PID | -k)")]
    Session(SessionArgs),
    /// Summarize a saved --json log, or turn it into a page, a flame graph or a trace
    Report(ReportArgs),
    /// Test what works on this machine, and say how to mend the rest
    Doctor(OutputArgs),
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct WatchArgs {
    /// What to watch
    #[arg(required = true, value_name = "SPEC")]
    pub specs: Vec<String>,
    /// Report only hits for which COND holds, for each spec without a condition of its own
    #[arg(long = "if", value_name = "COND", allow_hyphen_values = true, display_order = 3)]
    pub condition: Option<String>,
    /// Drop writes that leave the value as it was
    #[arg(long, help_heading = "Filters")]
    pub changed: bool,
    /// Drop hits made by functions that match GLOB (repeatable)
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    pub allow: Vec<String>,
    /// Drop hits with a function that matches GLOB anywhere in their stack (repeatable)
    #[arg(long, value_name = "GLOB", help_heading = "Filters")]
    pub allow_caller: Vec<String>,
    /// Drop the first N hits
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true, help_heading = "Filters")]
    pub skip: u64,
    /// Watch only the objects for which COND holds, over `nth`, `retval` and the function's parameters
    #[arg(long, value_name = "COND", allow_hyphen_values = true, help_heading = "Objects")]
    pub pick: Option<String>,
    /// End an object's life when FUNCTION is called with it, and not at `free` (repeatable)
    #[arg(long, value_name = "FUNCTION", help_heading = "Objects")]
    pub until: Vec<String>,
    /// Watch each object from the end of its life until its memory is handed out again
    #[arg(long, help_heading = "Objects")]
    pub after_free: bool,
    /// End after N hits; the target runs on
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    #[arg(help_heading = "Ending")]
    pub max_hits: Option<u64>,
    /// End after TIME, such as 500ms or 10s; the target runs on
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = "Ending")]
    pub duration: Option<Duration>,
    /// Act at the first hit, with the thread held right after the access
    #[arg(long, value_name = "ACTION", display_order = 5)]
    pub on_hit: Option<OnHit>,
    /// Exit with N after a hit, or a change that could have been one
    #[arg(long, value_name = "N", help_heading = "Ending")]
    pub error_exitcode: Option<u8>,
    /// Show no single hits, only who made them and how often
    #[arg(long, display_order = 4)]
    pub summary: bool,
    /// Show only the last N hits, at the end
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    #[arg(conflicts_with = "summary", help_heading = "Output")]
    pub last: Option<u32>,
    /// Only count traps, at their bare cost
    #[arg(long, help_heading = "Output", conflicts_with_all = NEED_HITS)]
    pub count: bool,
    /// Keep the first address of a place behind a pointer
    #[arg(long, help_heading = "Target")]
    pub pin: bool,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OnHit {
    Stop,
    Core,
    Gdb,
    Kill,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OnCrash {
    Stop,
    Core,
    Gdb,
}

#[derive(Args)]
pub struct WhyArgs {
    /// The variable whose value is to be explained; without it, the crash is
    #[arg(value_name = "EXPR")]
    pub expr: Option<String>,
    /// Explain EXPR at the first arrival at this function or file:line, which may have an `if`
    #[arg(long, value_name = "LOCATION", requires = "expr")]
    pub at: Option<String>,
    /// Run the command at most N times
    #[arg(long, value_name = "N", default_value_t = 40, value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,
    /// End a run that takes longer than TIME; without it, each run goes on to its own end
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// The program to launch, and its arguments
    #[arg(last = true, value_name = "COMMAND", value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Look for separate debug files in DIR too (repeatable)
    #[arg(long, value_name = "DIR", value_parser = folder, value_hint = ValueHint::DirPath)]
    #[arg(help_heading = "Symbols")]
    pub debug_dir: Vec<PathBuf>,
}

#[derive(Args)]
pub struct SessionArgs {
    /// A file of commands; without it or -e, they come from standard input
    #[arg(value_hint = ValueHint::FilePath)]
    pub script: Option<PathBuf>,
    /// A command to run, after those of SCRIPT (repeatable)
    #[arg(short = 'e', long = "eval", value_name = "COMMAND")]
    pub commands: Vec<String>,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
pub struct RunArgs {
    /// Attach to this running process, or to several: 1,2,3
    #[arg(short, long, value_parser = pids, display_order = 1)]
    pub pid: Vec<Pids>,
    /// Watch the kernel on all CPUs; with a COMMAND, for as long as that runs
    #[arg(short, long, display_order = 2)]
    pub kernel: bool,
    /// With -p, watch the descendants that run already too
    #[arg(long, requires = "pid", conflicts_with = "no_follow_forks", help_heading = "Target")]
    pub children: bool,
    /// Watch every process in this cgroup, now and later
    #[arg(long, value_name = "PATH", value_hint = ValueHint::DirPath, help_heading = "Target")]
    #[arg(conflicts_with_all = ["pid", "kernel", "command", "no_follow_forks"])]
    pub cgroup: Option<PathBuf>,
    /// Launch the command as this user; tripline keeps its own privileges
    #[arg(long, value_name = "NAME", requires = "command", value_hint = ValueHint::Username, help_heading = "Target")]
    pub user: Option<String>,
    /// The program to launch, and its arguments
    #[arg(last = true, value_name = "COMMAND", value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Launch the command with the same addresses in every run
    #[arg(long, requires = "command", conflicts_with = "kernel", help_heading = "Target")]
    pub no_aslr: bool,
    /// Leave child processes alone
    #[arg(long, help_heading = "Target")]
    pub no_follow_forks: bool,
    /// How hits are captured
    #[arg(long, default_value = "auto", help_heading = "Method")]
    pub method: MethodChoice,
    /// Whether the target is under ptrace; auto leaves a running process alone until a watch needs it
    #[arg(long, value_name = "WHEN", default_value = "auto", help_heading = "Method")]
    pub trace: TraceChoice,
    /// What takes the places that do not fit the debug registers; auto is pages where permitted, or else scan
    #[arg(long, value_name = "HOW", default_value = "auto", help_heading = "Method")]
    pub wide: WideChoice,
    /// Act at a crash, with the thread held before it dies
    #[arg(long, value_name = "ACTION", help_heading = "Ending")]
    pub on_crash: Option<OnCrash>,
    /// Where the action `core` writes [default: core.PID]
    #[arg(long, value_name = "PATH", help_heading = "Ending")]
    pub core_file: Option<PathBuf>,
    /// Exit with 125 if anything was lost, unexplained or left unwatched
    #[arg(long, help_heading = "Ending")]
    pub strict: bool,
    /// Disarm a kernel watch past N hits a second; 0 means never
    #[arg(long, value_name = "N", default_value_t = Options::DEFAULT_MAX_RATE, help_heading = "Method")]
    pub max_rate: u64,
    /// Keep at most N frames of each stack
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = "Output")]
    pub depth: Option<u32>,
    /// On a terminal too, show every hit with its stack
    #[arg(long, help_heading = "Output")]
    pub no_fold: bool,
    #[command(flatten)]
    pub output: OutputArgs,
    /// Add to the file of -o; SIGUSR1 opens it again
    #[arg(long, requires = "output", help_heading = "Running for long")]
    pub append: bool,
    /// Give the counts so far every TIME
    #[arg(long, value_name = "TIME", value_parser = period, help_heading = "Running for long")]
    pub heartbeat: Option<Duration>,
    /// Give each hit its date and time, in UTC
    #[arg(long, help_heading = "Running for long")]
    pub timestamps: bool,
    #[command(flatten)]
    pub symbols: SymbolArgs,
}

#[derive(Clone)]
pub struct Pids(pub Vec<i32>);

#[derive(Clone, Copy, ValueEnum)]
pub enum MethodChoice {
    Auto,
    Bpf,
    Ptrace,
    Sample,
}

impl MethodChoice {
    pub fn chosen(self) -> Option<Method> {
        match self {
            Self::Auto => None,
            Self::Bpf => Some(Method::Bpf),
            Self::Ptrace => Some(Method::Ptrace),
            Self::Sample => Some(Method::Sample),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum TraceChoice {
    Auto,
    Always,
    Never,
}

impl From<TraceChoice> for Trace {
    fn from(choice: TraceChoice) -> Self {
        match choice {
            TraceChoice::Auto => Self::Auto,
            TraceChoice::Always => Self::Always,
            TraceChoice::Never => Self::Never,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum WideChoice {
    Auto,
    Pages,
    Scan,
    Off,
}

impl From<WideChoice> for Wide {
    fn from(choice: WideChoice) -> Self {
        match choice {
            WideChoice::Auto => Self::Auto,
            WideChoice::Pages => Self::Pages,
            WideChoice::Scan => Self::Scan,
            WideChoice::Off => Self::Off,
        }
    }
}

#[derive(Args)]
pub struct OutputArgs {
    /// Write JSON Lines
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Write to FILE; `-` is standard output
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    pub output: Option<PathBuf>,
    /// When to use colour
    #[arg(long, value_name = "WHEN", default_value = "auto", help_heading = "Output")]
    pub color: ColorChoice,
}

#[derive(Args)]
pub struct SymbolArgs {
    /// Look for separate debug files in DIR too (repeatable)
    #[arg(long, value_name = "DIR", value_parser = folder, value_hint = ValueHint::DirPath)]
    #[arg(help_heading = "Symbols")]
    pub debug_dir: Vec<PathBuf>,
    /// The kernel's image with debug information
    #[arg(long, value_name = "FILE", help_heading = "Symbols")]
    pub vmlinux: Option<PathBuf>,
    /// A saved /proc/kallsyms or a System.map
    #[arg(long, value_name = "FILE", help_heading = "Symbols")]
    pub kallsyms: Option<PathBuf>,
}

impl SymbolArgs {
    pub fn options(&self) -> SymbolOptions {
        let kernel_files = KernelFiles { kallsyms: self.kallsyms.clone(), vmlinux: self.vmlinux.clone() };
        SymbolOptions { debug_dirs: self.debug_dir.clone(), kernel_files, ..SymbolOptions::default() }
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("target").args(["exe", "pid", "kernel"]))]
pub struct LookupTarget {
    /// An executable or library, at its link-time addresses
    #[arg(long, value_name = "FILE", help_heading = "Target")]
    pub exe: Option<PathBuf>,
    /// A running process
    #[arg(short, long, value_parser = pid, help_heading = "Target")]
    pub pid: Option<i32>,
    /// The running kernel; with --kallsyms or --vmlinux, those files alone
    #[arg(short, long, help_heading = "Target")]
    pub kernel: bool,
    #[command(flatten)]
    pub symbols: SymbolArgs,
}

#[derive(Args)]
pub struct ResolveArgs {
    /// What to resolve, as for `watch`
    #[arg(required = true, value_name = "SPEC")]
    pub specs: Vec<String>,
    /// Plan without the slots that follow pointers
    #[arg(long)]
    pub pin: bool,
    #[command(flatten)]
    pub target: LookupTarget,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct SymbolsArgs {
    /// List only the names that match, such as 'conn_*'
    pub glob: Option<String>,
    #[command(flatten)]
    pub target: LookupTarget,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct ReportArgs {
    /// A log made with --json, or the files that it was rotated into; `-` is standard input
    #[arg(required = true, value_name = "LOG")]
    pub logs: Vec<PathBuf>,
    /// Write one self-contained web page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write folded stacks, for a flame graph
    #[arg(long, value_name = "FILE")]
    pub folded: Option<PathBuf>,
    /// Write a trace that Perfetto opens
    #[arg(long, value_name = "FILE", visible_alias = "perfetto")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub output: OutputArgs,
}

fn pid(text: &str) -> Result<i32, &'static str> {
    text.parse().ok().filter(|&pid| pid > 0).ok_or("give one process id; `pidof NAME` finds it")
}

/// `pidof` puts spaces between them, and `pgrep` newlines.
fn pids(text: &str) -> Result<Pids, &'static str> {
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let all = words.map(pid).collect::<Result<Vec<_>, _>>().ok().filter(|all| !all.is_empty());
    all.map(Pids).ok_or("give process ids, with commas between them; `pidof NAME` finds them")
}

fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|time| time.as_millis() >= 50).ok_or("give 50ms or more".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    parse_duration(text).map_err(|error| error.hint().unwrap_or_default().to_owned())
}

fn folder(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text)).filter(|path| path.is_dir()).ok_or("there is no such folder")
}
