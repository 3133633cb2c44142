//! Where a session's commands come from: a file, `-e`, a pipe or the prompt.

use super::args::SessionArgs;
use super::files::is_standard;
use super::prompt::Prompt;
use crate::front::{Input, Script};
use crate::model::{Error, ErrorKind, Result, Source, decode_text};
use crate::session::wake;
use crate::spec::{MAX_SCRIPT_BYTES, parse_script};
use std::io::{self, BufRead, IsTerminal, Read};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

/// One byte more than a script may have, so that the parser can refuse it.
const READ_LIMIT: u64 = MAX_SCRIPT_BYTES as u64 + 1;

/// Gathers lines until every block that they open is closed.
#[derive(Default)]
pub struct Lines(String);

impl Lines {
    pub fn is_open(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn add(&mut self, line: &str) -> Option<Arc<Source>> {
        let may_close = !self.is_open() || line.contains('}') || self.0.len() > MAX_SCRIPT_BYTES;
        self.0 += line.trim_end_matches('\n');
        self.0.push('\n');
        let source = may_close.then(|| Source::unnamed(self.0.clone()))?;
        let is_unfinished = parse_script(&source).is_err_and(|error| error.kind() == ErrorKind::Unfinished);
        (!is_unfinished).then(|| self.take())
    }

    pub fn take(&mut self) -> Arc<Source> {
        Source::unnamed(std::mem::take(&mut self.0))
    }
}

/// Tells whether the session is still there.
pub fn send(inputs: &SyncSender<Input>, input: Input) -> bool {
    let sent = inputs.send(input).is_ok();
    wake();
    sent
}

fn read_pipe(inputs: SyncSender<Input>) {
    let (mut lines, mut line) = (Lines::default(), Vec::new());
    while io::stdin().lock().take(READ_LIMIT).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        if line.len() as u64 == READ_LIMIT && !line.ends_with(b"\n") {
            let _ = io::stdin().lock().skip_until(b'\n');
        }
        if lines.add(&decode_text(&line)).is_some_and(|source| !send(&inputs, Input::Commands(source))) {
            return;
        }
        line.clear();
    }
    if lines.is_open() {
        send(&inputs, Input::Commands(lines.take()));
    }
    drop(inputs);
    wake();
}

/// A file and `-e` are parsed whole, here, before the target starts.
pub fn script(args: &SessionArgs) -> Result<(Script, Option<Prompt>)> {
    let path = args.script.as_ref().filter(|path| !is_standard(path));
    if path.is_none() && args.commands.is_empty() {
        let (sender, inputs) = sync_channel(16);
        if io::stdin().is_terminal() {
            return Ok((Script::Prompt(inputs), Some(Prompt::start(sender)?)));
        }
        std::thread::Builder::new()
            .spawn(|| read_pipe(sender))
            .map_err(|error| Error::no_task("a thread", &error))?;
        return Ok((Script::Pipe(inputs), None));
    }
    let mut commands = Vec::new();
    if let Some(path) = path {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        std::fs::File::open(path).and_then(|file| file.take(READ_LIMIT).read_to_end(&mut bytes)).map_err(
            |error| {
                Error::new(format!("cannot read the script {name}: {error}"))
                    .with_hint("the program to watch goes after `--`")
            },
        )?;
        if bytes.starts_with(b"\x7fELF") {
            return Err(Error::new(format!("{name} is a program, not a script"))
                .with_hint("the program to watch goes after `--`"));
        }
        let mut text = decode_text(&bytes);
        if bytes.len() > MAX_SCRIPT_BYTES {
            // Decoding may have shortened it, and a script that was cut must not run.
            text += &" ".repeat(MAX_SCRIPT_BYTES);
        }
        commands = parse_script(&Arc::new(Source { file: Some(name), text }))?;
    }
    commands
        .extend(parse_script(&Arc::new(Source { file: Some("-e".into()), text: args.commands.join("\n") }))?);
    Ok((Script::Whole(commands), None))
}
