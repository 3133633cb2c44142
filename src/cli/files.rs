//! The files that a command line names: which of them are read, and whether an output would destroy one.

use super::args::{Command, ResolveArgs, RunArgs, SymbolArgs, SymbolsArgs};
use super::output_file::own_descriptor;
use crate::front::{FilesInUse, is_same_file};
use crate::model::{Error, Pid, Result};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Whether `path` stands for standard input or output.
pub fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// The file that a shell would run for `name`.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let name = name.as_ref();
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    if name.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Some(name.to_owned()).filter(is_program);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(is_program)
}

/// Refuses a command that would write over a file that is in use, or twice to one file. Returns the
/// files that a session's `core` must spare, which include the outputs.
pub fn check_outputs(command: &Command) -> Result<FilesInUse> {
    let (mut outputs, mut in_use) = (command.outputs(), command.inputs());
    outputs.retain(|output| own_descriptor(output).is_none());
    for (index, output) in outputs.iter().enumerate() {
        match command {
            // A picture gets the rest of the check when it is begun, after any error in the log.
            Command::Report(args) if args.output.output.as_deref() != Some(output) => {
                in_use.check_listed(output)?
            }
            _ => in_use.check(output)?,
        }
        if outputs[..index].iter().any(|other| is_same_file(output, other)) {
            let message = format!("{} is given for two outputs", output.display());
            return Err(Error::new(message).with_hint("choose another path"));
        }
    }
    // Only a file that exists can be the target's, and a large server's files take a while to list.
    if outputs.iter().any(|output| output.is_file()) {
        let of_target = command.files_of_running_target();
        outputs.iter().try_for_each(|output| of_target.check_listed(output))?;
    }
    if let Command::Session(args) = command {
        match &args.run.output.output {
            Some(log) if !is_standard(log) => in_use.add(log, "the report"),
            _ => {}
        }
        in_use.add(Path::new("/proc/self/fd/1"), "the file on standard output");
        in_use.add(Path::new("/proc/self/fd/2"), "the file on standard error");
    }
    Ok(in_use)
}

fn add_command(in_use: &mut FilesInUse, command: &[OsString]) {
    let Some((program, arguments)) = command.split_first() else { return };
    if let Some(program) = find_program(program) {
        in_use.add(&program, "the program");
    }
    arguments.iter().for_each(|argument| in_use.add_argument(argument));
}

fn add_symbol_files(in_use: &mut FilesInUse, symbols: &SymbolArgs) {
    symbols.vmlinux.iter().for_each(|path| in_use.add(path, "the kernel's image"));
    symbols.kallsyms.iter().for_each(|path| in_use.add(path, "the kernel's symbols"));
}

impl Command {
    /// The files that it writes.
    fn outputs(&self) -> Vec<&Path> {
        let paths = match self {
            Self::Watch(args) => vec![&args.run.output.output, &args.run.core_file],
            Self::Session(args) => vec![&args.run.output.output, &args.run.core_file],
            Self::Why(args) => vec![&args.output.output],
            Self::Resolve(ResolveArgs { output, .. }) | Self::Symbols(SymbolsArgs { output, .. }) => {
                vec![&output.output]
            }
            Self::Report(args) => vec![&args.html, &args.folded, &args.trace, &args.output.output],
            Self::Doctor(output) => vec![&output.output],
            Self::Completions { .. } => Vec::new(),
        };
        paths.into_iter().filter_map(Option::as_deref).collect()
    }

    /// The files that tripline or the launched command reads.
    fn inputs(&self) -> FilesInUse {
        let mut in_use = FilesInUse::default();
        match self {
            Self::Watch(args) => {
                add_command(&mut in_use, &args.run.command);
                add_symbol_files(&mut in_use, &args.run.symbols);
            }
            Self::Session(args) => {
                args.script.iter().for_each(|script| in_use.add(script, "the script"));
                add_command(&mut in_use, &args.run.command);
                add_symbol_files(&mut in_use, &args.run.symbols);
            }
            Self::Resolve(ResolveArgs { target, .. }) | Self::Symbols(SymbolsArgs { target, .. }) => {
                target.exe.iter().for_each(|program| in_use.add(program, "the program"));
                add_symbol_files(&mut in_use, &target.symbols);
            }
            Self::Why(args) => add_command(&mut in_use, &args.command),
            Self::Report(args) => args.logs.iter().for_each(|log| in_use.add(log, "the log")),
            Self::Doctor(_) | Self::Completions { .. } => {}
        }
        in_use.add_redirected_input();
        in_use
    }

    /// The files that the processes of `-p` or `--cgroup` have mapped or open.
    fn files_of_running_target(&self) -> FilesInUse {
        let mut in_use = FilesInUse::default();
        let mut add_run = |run: &RunArgs| run.target(&[]).iter().for_each(|it| in_use.add_attached(it));
        match self {
            Self::Watch(args) => add_run(&args.run),
            Self::Session(args) => add_run(&args.run),
            Self::Resolve(ResolveArgs { target, .. }) | Self::Symbols(SymbolsArgs { target, .. }) => {
                target.pid.iter().for_each(|&pid| in_use.add_process(Pid(pid)));
            }
            Self::Why(_) | Self::Report(_) | Self::Doctor(_) | Self::Completions { .. } => {}
        }
        in_use
    }
}
