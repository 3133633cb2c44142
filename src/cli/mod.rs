//! The command line: flags in, exit status out. The only layer that prints.

mod args;
mod doctor;
mod files;
mod input;
mod job;
mod log_files;
mod lookup;
mod output_file;
mod printer;
mod prompt;
mod report;
mod sink;
mod status;
mod watch;
mod why;

use crate::model::{Error, Result, printable};
use args::{Cli, Command};
use clap::{CommandFactory, Parser};
use std::io::Write;
use std::process::ExitCode;

/// tripline itself failed. `git bisect run` reads this as "skip".
const FAILED: i32 = 125;

/// Runs the `tripline` command with this process's arguments.
pub fn main() -> ExitCode {
    // Kept from clap, which would offer even a hidden command in completions.
    if std::env::args_os().nth(1).is_some_and(|first| first == doctor::TARGET_COMMAND) {
        return doctor::be_the_target();
    }
    start_logging();
    crate::front::survive_file_size_limit();
    let status = match Cli::try_parse() {
        Ok(cli) => run(&cli.command).inspect_err(printer::complain).unwrap_or(FAILED),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { FAILED } else { 0 }
        }
    };
    ExitCode::from(status as u8)
}

/// Gives the exit status, or an error that came before there was a printer.
fn run(command: &Command) -> Result<i32> {
    let in_use = files::check_outputs(command)?;
    match command {
        Command::Watch(args) => watch::watch(args),
        Command::Why(args) => why::why(args),
        Command::Session(args) => watch::session(args, in_use),
        Command::Resolve(args) => lookup::resolve(args),
        Command::Symbols(args) => lookup::symbols(args),
        Command::Report(args) => report::report(args),
        Command::Doctor(output) => doctor::doctor(output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "tripline", &mut script);
            Ok(std::io::stdout().write_all(&script).map_or(FAILED, |()| 0))
        }
    }
}

/// `TRIPLINE_LOG=debug` shows tripline's own decisions, and `trace` also what happens at each trap.
fn start_logging() {
    let Ok(level) = std::env::var("TRIPLINE_LOG") else { return };
    let Ok(level) = level.parse() else {
        let error = Error::new(format!("TRIPLINE_LOG is `{level}`, which is no level, so nothing is logged"));
        return printer::warn(&error.with_hint("use debug or trace"));
    };
    env_logger::Builder::new()
        .filter_module("tripline", level)
        .format(|out, record| writeln!(out, "{}: {}", record.target(), printable(&record.args().to_string())))
        .init();
}
