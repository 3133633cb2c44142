//! The `tripline` command: it takes flags, and gives an exit status. This is the only layer that prints.
//!
//! `args` declares the flags, and `files` refuses a command line that would write over one of its own inputs.
//! A subcommand in `commands` then runs as a `job`, which sends records to the printer in `output`. What a
//! subcommand reads beyond its flags comes through `input`.

mod args;
mod commands;
mod files;
mod input;
mod job;
mod output;

use crate::model::{Error, Result, printable};
use args::{Cli, CliCommand};
use clap::{CommandFactory, Parser};
use commands::{doctor, lookup, record, report, watch, why};
use job::FAILED;
use output::printer;
use std::io::Write;
use std::process::ExitCode;

/// Runs the `tripline` command with this process's arguments.
pub fn main() -> ExitCode {
    // The argument of `doctor`'s child is kept from clap, which would offer even a hidden subcommand in
    // completions.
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

/// Runs a subcommand. Returns its exit status, or an error that came before there was a printer to show it.
fn run(command: &CliCommand) -> Result<i32> {
    let in_use = files::check_outputs(command)?;
    match command {
        CliCommand::Watch(args) => watch::watch(args),
        CliCommand::Why(args) => why::why(args),
        CliCommand::Record(args) => record::record(args),
        CliCommand::Session(args) => watch::session(args, in_use),
        CliCommand::Resolve(args) => lookup::resolve(args),
        CliCommand::Symbols(args) => lookup::symbols(args),
        CliCommand::Report(args) => report::report(args),
        CliCommand::Doctor(output) => doctor::doctor(output),
        CliCommand::Completions { shell } => {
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
        let error =
            Error::new(format!("TRIPLINE_LOG is `{level}`, which is not a log level, so nothing is logged"));
        return printer::warn(&error.with_hint("use debug or trace"));
    };
    env_logger::Builder::new()
        .filter_module("tripline", level)
        .format(|out, record| writeln!(out, "{}: {}", record.target(), printable(&record.args().to_string())))
        .init();
}
