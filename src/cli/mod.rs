//! The command line: flags in, exit status out. The only layer that prints.

mod args;
mod doctor;
mod input;
mod printer;
mod prompt;
mod report;

use crate::model::{Error, ErrorKind, Event, Record, Result};
use crate::session::{
    Ending, Lookup, OnHit, Options, Output, Script, SymbolOptions, Target, WatchRequest, run_session,
    run_watch, wait_for_child,
};
use crate::spec::{Expression, Spec};
use args::{Cli, Command, LookupTarget, OutputArgs, RunArgs, SessionArgs, WatchArgs};
use clap::{CommandFactory, Parser};
use printer::Printer;
use std::io::Write;
use std::process::ExitCode;

/// tripline itself failed. `git bisect run` reads this as "skip".
const FAILED: i32 = 125;

/// Runs the `tripline` command with this process's arguments.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { FAILED as u8 } else { 0 });
        }
    };
    let status = match cli.command {
        Command::Watch(args) => watch(&args),
        Command::Session(args) => session(&args),
        Command::Resolve(args) => {
            let resolve = |lookup: &Lookup, out: &mut Output| {
                let resolved = args
                    .specs
                    .iter()
                    .zip(1..)
                    .map(|(text, number)| lookup.resolve(&Spec::parse(text)?, number, args.pin));
                resolved.for_each(|result| out.push(result.map_or_else(Record::Error, Record::Resolved)));
                Ok(())
            };
            look_up(&args.target, &args.output, resolve)
        }
        Command::Symbols(args) => look_up(&args.target, &args.output, |lookup, out| {
            let symbols = lookup.symbols(args.glob.as_deref().map(pattern).transpose()?.as_ref());
            if symbols.is_empty() {
                let hint = "the pattern must match a whole name; try `'*part*'`";
                out.push(Record::Event(Event::Warning(Error::new("no symbol matches").with_hint(hint))));
            }
            symbols.into_iter().for_each(|symbol| out.push(Record::Symbol(symbol)));
            Ok(())
        }),
        Command::Report(args) => {
            if let Err(error) = args.check_paths() {
                printer::complain(&error);
                return ExitCode::from(FAILED as u8);
            }
            let symbols = SymbolOptions::default();
            let job = |mut out| match report::run(&args, &symbols.activity, &mut out) {
                Ok(()) => Ending::default(),
                Err(error) => out.refuse(error),
            };
            printing(&args.output, false, &symbols, None, job).status(None)
        }
        Command::Doctor(output) => {
            printing(&output, false, &SymbolOptions::default(), None, doctor::run).status(None)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tripline", &mut script);
            std::io::stdout().write_all(&script).map_or(FAILED, |()| 0)
        }
        Command::SelfTest => doctor::be_the_target(),
    };
    ExitCode::from(status as u8)
}

fn pattern(text: &str) -> Result<glob::Pattern> {
    glob::Pattern::new(text).map_err(|error| {
        Error::new(format!("`{text}` is not a valid pattern: {}", error.msg))
            .with_hint("use `*`, `?` and `[a-z]`, as in a shell")
    })
}

struct Finished {
    ending: Ending,
    printed: printer::Outcome,
}

impl Finished {
    fn status(self, error_exitcode: Option<u8>) -> i32 {
        let Self { ending, printed } = self;
        let debugged = ending.debug.is_none_or(|(pid, thread)| hand_to_gdb(pid, thread));
        let status = ending.child.map(wait_for_child).or(ending.status);
        match printed.first_error {
            Some(ErrorKind::CommandNotFound) => 127,
            Some(ErrorKind::CommandNotRunnable) => 126,
            _ if ending.failed || printed.write_failed || !debugged => FAILED,
            _ => error_exitcode.filter(|_| ending.hits > 0).map(i32::from).or(status).unwrap_or(0),
        }
    }
}

/// Runs `job` on this thread while another prints its records.
fn printing(
    output: &OutputArgs,
    to_stderr: bool,
    symbols: &SymbolOptions,
    prompt: Option<prompt::Screen>,
    job: impl FnOnce(Output) -> Ending,
) -> Finished {
    let (out, records, closed) = Output::channel();
    let printer = match Printer::open(output, to_stderr, symbols.activity.clone(), prompt) {
        Ok(printer) => printer,
        Err(error) => {
            printer::complain(&error);
            return Finished {
                ending: Ending { failed: true, ..Ending::default() },
                printed: printer::Outcome::default(),
            };
        }
    };
    let printing = std::thread::spawn(move || printer.run(&records, &closed));
    let ending = job(out);
    Finished {
        ending,
        printed: printing.join().unwrap_or(printer::Outcome { write_failed: true, first_error: None }),
    }
}

fn look_up(
    target: &LookupTarget,
    output: &OutputArgs,
    ask: impl FnOnce(&Lookup, &mut Output) -> Result<()>,
) -> i32 {
    let symbols = target.symbols.options();
    let mut finished = printing(output, false, &symbols, None, |mut out| {
        let lookup = match (&target.exe, target.pid) {
            (Some(path), _) => Lookup::of_file(path, &symbols),
            (_, Some(pid)) => Lookup::of_process(pid, &symbols),
            _ => Lookup::of_kernel(&symbols),
        };
        let asked = lookup.and_then(|lookup| {
            let asked = ask(&lookup, &mut out);
            let mut warnings = lookup.take_warnings();
            warnings.dedup_by(|a, b| a.message() == b.message());
            warnings.into_iter().for_each(|warning| out.push(Record::Event(Event::Warning(warning))));
            asked
        });
        asked.map_or_else(|error| out.refuse(error), |()| Ending::default())
    });
    finished.ending.failed |= finished.printed.first_error.is_some();
    finished.status(None)
}

impl RunArgs {
    fn target(&self) -> Result<Target> {
        match (self.pid, self.kernel, self.command.is_empty()) {
            (None, true, _) => Ok(Target::Kernel(self.command.clone())),
            (None, false, false) => Ok(Target::Launch(self.command.clone())),
            (Some(pid), false, true) => Ok(Target::Attach(pid)),
            (None, false, true) => Err(Error::new("there is nothing to watch")
                .with_hint("add `-- COMMAND`, `-p PID`, or `-k` for the kernel")),
            _ => Err(Error::new("there is more than one target")
                .with_hint("give `-p PID` without `-k` or a command")),
        }
    }

    fn options(&self) -> Options {
        Options {
            method: self.method.chosen(),
            symbols: self.symbols.options(),
            follow_forks: !self.no_follow_forks,
            max_rate: self.max_rate,
            owns_signals: true,
            ..Options::default()
        }
    }
}

fn watch_request(args: &WatchArgs) -> Result<(WatchRequest, Vec<glob::Pattern>)> {
    let target = args.run.target()?;
    let shared = args.condition.as_deref().map(Expression::parse).transpose()?;
    let mut specs = args.specs.iter().map(|text| Spec::parse(text)).collect::<Result<Vec<_>>>()?;
    specs.iter_mut().for_each(|spec| spec.condition = spec.condition.take().or(shared.clone()));
    if let Some(spec) = specs.iter().find(|spec| args.count && spec.condition.is_some()) {
        return Err(spec.blame(
            Error::new("--count only counts traps, so it cannot apply a condition")
                .with_hint("use --summary"),
        ));
    }
    let on_hit = match (args.on_hit, &args.core_file) {
        (Some(args::OnHit::Core) | None, Some(path)) => Some(OnHit::Core(Some(path.clone()))),
        (_, Some(_)) => {
            return Err(
                Error::new("--core-file goes with `--on-hit core`").with_hint("leave one of them out")
            );
        }
        (action, None) => action.map(|action| match action {
            args::OnHit::Stop => OnHit::Stop,
            args::OnHit::Core => OnHit::Core(None),
            args::OnHit::Gdb => OnHit::Gdb,
            args::OnHit::Kill => OnHit::Kill,
        }),
    };
    let has_gdb = || {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|dir| dir.join("gdb").is_file())
    };
    if on_hit == Some(OnHit::Gdb) && !has_gdb() {
        return Err(Error::new("`--on-hit gdb` needs gdb, which is not on the PATH")
            .with_hint("install it, or use `--on-hit core`"));
    }
    let request = WatchRequest { target, specs, pin: args.pin, duration: args.duration, on_hit };
    Ok((request, args.allow.iter().map(|text| pattern(text)).collect::<Result<_>>()?))
}

fn watch(args: &WatchArgs) -> i32 {
    let (options, launches) = (args.run.options(), !args.run.command.is_empty());
    let finished = printing(&args.run.output, launches, &options.symbols.clone(), None, |out| {
        match watch_request(args) {
            Ok((request, allow)) => {
                let options = Options {
                    changed_only: args.changed,
                    allow,
                    skip: args.skip,
                    max_hits: args.max_hits,
                    count_only: args.count,
                    each_hit: !args.summary && !args.count,
                    live_totals: args.summary && printer::is_terminal(&args.run.output, launches),
                    ..options
                };
                run_watch(&request, options, out)
            }
            Err(error) => out.refuse(error),
        }
    });
    finished.status(args.error_exitcode)
}

fn session(args: &SessionArgs) -> i32 {
    let (options, launches) = (args.run.options(), !args.run.command.is_empty());
    let (script, mut prompt) =
        input::script(args).map_or_else(|error| (Err(error), None), |(script, prompt)| (Ok(script), prompt));
    let screen = prompt.as_mut().and_then(prompt::Prompt::take_screen);
    let finished = printing(&args.run.output, launches, &options.symbols.clone(), screen, |out| {
        match args.run.target().and_then(|target| Ok((target, script?))) {
            Ok((target, script)) => {
                let options = Options { null_stdin: matches!(script, Script::Pipe(_)), ..options };
                run_session(&target, script, options, out)
            }
            Err(error) => out.refuse(error),
        }
    });
    drop(prompt);
    finished.status(None)
}

/// Runs gdb on a process that was left stopped. Tells whether gdb could be started.
fn hand_to_gdb(pid: i32, thread: usize) -> bool {
    // Once gdb holds the threads, SIGCONT ends the stop without letting them run.
    let commands = [
        "handle SIGCONT nostop noprint".into(),
        format!("shell kill -CONT {pid}"),
        format!("thread {thread}"),
    ];
    let mut gdb = std::process::Command::new("gdb");
    gdb.args(["-q", "-p", &pid.to_string()]).args(commands.iter().flat_map(|command| ["-ex", command]));
    let unavailable = |error: &std::io::Error| {
        let hint = format!("process {pid} is stopped at the hit; `kill -CONT {pid}` lets it go on");
        printer::complain(&Error::new(format!("cannot run gdb: {error}")).with_hint(hint));
    };
    gdb.status().inspect_err(unavailable).is_ok()
}
