//! Where a session's commands come from: a file, `-e`, a pipe or the prompt.

use super::args::SessionArgs;
use super::files::is_standard;
use super::prompt::Prompt;
use crate::front::{FilesInUse, Input, Script};
use crate::model::{Error, Result, Source, decode_text};
use crate::session::wake;
use crate::spec::{Command, CommandKind, MAX_SCRIPT_BYTES, open_blocks_after, parse_script};
use std::io::{self, BufRead, IsTerminal, Read};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

/// One byte more than a script may have, so that a longer one is noticed.
const READ_LIMIT: u64 = MAX_SCRIPT_BYTES as u64 + 1;

/// Gathers lines until every block that they open is closed.
#[derive(Default)]
pub struct Lines {
    text: String,
    /// How many blocks `text` leaves open, or `None` if a line has an error. Counting them line by
    /// line spares parsing a long block again at each `}` inside it.
    open_blocks: Option<usize>,
}

impl Lines {
    pub fn is_open(&self) -> bool {
        !self.text.is_empty()
    }

    pub fn add(&mut self, line: &str) -> Option<Arc<Source>> {
        let is_first = !self.is_open();
        self.text += line.trim_end_matches('\n');
        self.text.push('\n');
        if self.text.len() > MAX_SCRIPT_BYTES {
            return Some(self.take());
        }
        if !is_first && line.contains(['{', '}']) {
            self.open_blocks = self.open_blocks.and_then(|open| open_blocks_after(line, open));
        }
        if is_first || line.contains('}') && matches!(self.open_blocks, None | Some(0)) {
            self.open_blocks = open_blocks_after(&self.text, 0);
            if matches!(self.open_blocks, None | Some(0)) {
                return Some(self.take());
            }
        }
        None
    }

    pub fn take(&mut self) -> Arc<Source> {
        Source::unnamed(std::mem::take(&mut self.text))
    }
}

/// The text of commands, with each kind of line end as `\n`. `name` says where the bytes came from.
fn commands_in(bytes: &[u8], name: &str) -> Result<String> {
    if bytes.len() > MAX_SCRIPT_BYTES {
        return Err(Error::new(format!("{name} is too long: a script may have at most 1 MiB"))
            .with_hint("check that this is the right file"));
    }
    let text = decode_text(bytes);
    if text.contains('\0') {
        return Err(Error::new(format!("{name} has zero bytes, so it is not UTF-8 text"))
            .with_hint("save it as UTF-8; UTF-16 is read only from a named file with a byte-order mark"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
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
        let input = match commands_in(&line, "a line of standard input") {
            Ok(text) => lines.add(&text).map(Input::Commands),
            // What follows is no command either, and may never end.
            Err(error) => {
                lines.take();
                send(&inputs, Input::Unreadable(error));
                break;
            }
        };
        if input.is_some_and(|input| !send(&inputs, input)) {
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
pub fn script(args: &SessionArgs, in_use: &FilesInUse) -> Result<(Script, Option<Prompt>)> {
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
        let text = commands_in(&bytes, &name)?;
        commands = parse_script(&Arc::new(Source { file: Some(name), text }))?;
    }
    commands
        .extend(parse_script(&Arc::new(Source { file: Some("-e".into()), text: args.commands.join("\n") }))?);
    for command in commands.iter().flat_map(Command::with_nested) {
        if let CommandKind::Core(path) = &command.kind {
            in_use.check(path.as_ref()).map_err(|error| error.at(command.span).within(&command.source))?;
        }
    }
    Ok((Script::Whole(commands), None))
}
