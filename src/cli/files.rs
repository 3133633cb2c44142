//! Checks on the files that a command line names.

use super::args::{Command, ResolveArgs, RunArgs, SymbolsArgs};
use crate::model::{Error, Result};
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

fn is_same_file(a: &Path, b: &Path) -> bool {
    match (a.metadata(), b.metadata()) {
        (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
        _ => std::path::absolute(a).ok() == std::path::absolute(b).ok(),
    }
}

/// Refuses a command that would write over a file that it reads, or twice to one file.
pub fn check_outputs(command: &Command) -> Result<()> {
    let (outputs, inputs) = (command.outputs(), command.inputs());
    for (index, output) in outputs.iter().enumerate().filter(|(_, output)| !is_standard(output)) {
        let name = output.display();
        let message = match inputs.iter().find(|(_, input)| is_same_file(output, input)) {
            Some((what, _)) => format!("writing {name} would destroy {what}"),
            None if outputs[..index].iter().any(|other| is_same_file(output, other)) => {
                format!("{name} is given for two outputs")
            }
            None => continue,
        };
        return Err(Error::new(message).with_hint("choose another path"));
    }
    Ok(())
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
            Self::Doctor(_) | Self::Completions { .. } => Vec::new(),
        };
        paths.into_iter().filter_map(Option::as_deref).collect()
    }

    /// The files that it reads, each with what it is.
    fn inputs(&self) -> Vec<(&'static str, PathBuf)> {
        let program = |run: &RunArgs| run.command.first().and_then(find_program);
        let (program, script, symbols) = match self {
            Self::Watch(args) => (program(&args.run), None, &args.run.symbols),
            Self::Session(args) => (program(&args.run), args.script.clone(), &args.run.symbols),
            Self::Resolve(ResolveArgs { target, .. }) | Self::Symbols(SymbolsArgs { target, .. }) => {
                (target.exe.clone(), None, &target.symbols)
            }
            Self::Why(args) => {
                return Vec::from_iter(
                    args.command.first().and_then(find_program).map(|it| ("the program", it)),
                );
            }
            Self::Report(args) => {
                let file = |log: &PathBuf| if is_standard(log) { "/dev/stdin".into() } else { log.clone() };
                return args.logs.iter().map(|log| ("the log", file(log))).collect();
            }
            Self::Doctor(_) | Self::Completions { .. } => return Vec::new(),
        };
        let named = [
            ("the program", program),
            ("the script", script),
            ("the kernel's image", symbols.vmlinux.clone()),
            ("the kernel's symbols", symbols.kallsyms.clone()),
        ];
        named.into_iter().filter_map(|(what, path)| Some((what, path?))).collect()
    }
}
