//! Finds a session's commands: in a script file, in `-e`, on a pipe, or at the prompt.
//!
//! A file and `-e` are parsed whole before the target starts, so a mistake in them costs no run. A pipe and
//! the prompt are read on a thread of their own, which sends the session each complete command as text.

use super::prompt::Prompt;
use crate::cli::args::SessionArgs;
use crate::cli::files::is_standard;
use crate::front::{FilesInUse, Script, UserInput};
use crate::model::{Error, Result, SourceText, decode_text};
use crate::session::wake;
use crate::spec::{Command, CommandKind, MAX_SCRIPT_BYTES, open_blocks_after, parse_script};
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

/// Reading stops one byte past the limit for a script, so that a longer script is noticed.
const READ_LIMIT: u64 = MAX_SCRIPT_BYTES as u64 + 1;

/// Gathers lines of input until every `{` block that they open is closed.
#[derive(Default)]
pub struct CommandBuffer {
    text: String,
    /// How many blocks `text` leaves open, or `None` if a line has an error. Counting them line by
    /// line spares parsing a long block again at each `}` inside it.
    open_blocks: Option<usize>,
}

impl CommandBuffer {
    /// Whether the buffer holds the start of an unfinished command.
    pub fn is_open(&self) -> bool {
        !self.text.is_empty()
    }

    /// Adds a line. Returns all the gathered text once it is complete, or has an error for the session to
    /// report.
    pub fn add(&mut self, line: &str) -> Option<Arc<SourceText>> {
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

    /// Empties the buffer, and returns its text whether that is complete or not.
    pub fn take(&mut self) -> Arc<SourceText> {
        SourceText::unnamed(std::mem::take(&mut self.text))
    }
}

/// Decodes the text of commands, with each kind of line end as `\n`. `name` says where the bytes came from.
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

/// Sends `input` to the session, and wakes its event loop. Returns false if the session has ended.
pub fn send(inputs: &SyncSender<UserInput>, input: UserInput) -> bool {
    let sent = inputs.send(input).is_ok();
    wake();
    sent
}

/// The thread that reads commands from a standard input that is no terminal.
fn read_pipe(inputs: SyncSender<UserInput>) {
    let (mut lines, mut line) = (CommandBuffer::default(), Vec::new());
    while io::stdin().lock().take(READ_LIMIT).read_until(b'\n', &mut line).is_ok_and(|len| len > 0) {
        let input = match commands_in(&line, "a line of standard input") {
            Ok(text) => lines.add(&text).map(UserInput::Commands),
            // After a line that is not text, the rest is no script either, and may never end.
            Err(error) => {
                lines.take();
                send(&inputs, UserInput::Unreadable(error));
                break;
            }
        };
        if input.is_some_and(|input| !send(&inputs, input)) {
            return;
        }
        line.clear();
    }
    if lines.is_open() {
        send(&inputs, UserInput::Commands(lines.take()));
    }
    drop(inputs);
    wake();
}

fn parse_file(path: &Path) -> Result<Vec<Command>> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    // The likeliest mistake is a program that was given without `--` before it, and so is taken for the
    // script.
    let refusal = |message| Error::new(message).with_hint("the program to watch goes after `--`");
    let read = std::fs::File::open(path).and_then(|file| file.take(READ_LIMIT).read_to_end(&mut bytes));
    read.map_err(|error| refusal(format!("cannot read the script {name}: {error}")))?;
    if bytes.starts_with(b"\x7fELF") {
        return Err(refusal(format!("{name} is a program, not a script")));
    }
    parse_script(&Arc::new(SourceText { text: commands_in(&bytes, &name)?, file: Some(name) }))
}

/// Opens the source of the session's commands, with the prompt if that is the source. A script is refused if
/// one of its `core` commands would write over a file that is `in_use`.
pub fn open(args: &SessionArgs, in_use: &FilesInUse) -> Result<(Script, Option<Prompt>)> {
    let path = args.script.as_deref().filter(|path| !is_standard(path));
    if path.is_none() && args.commands.is_empty() {
        let (sender, inputs) = sync_channel(16);
        if io::stdin().is_terminal() {
            return Ok((Script::Prompt(inputs), Some(Prompt::start(sender)?)));
        }
        let reader = std::thread::Builder::new().spawn(|| read_pipe(sender));
        reader.map_err(|error| Error::no_task("a thread", &error))?;
        return Ok((Script::Pipe(inputs), None));
    }
    let mut commands = path.map(parse_file).transpose()?.unwrap_or_default();
    let inline = SourceText { file: Some("-e".into()), text: args.commands.join("\n") };
    commands.extend(parse_script(&Arc::new(inline))?);
    for command in commands.iter().flat_map(Command::with_nested) {
        if let CommandKind::Core(path) = &command.kind {
            in_use.check(path.as_ref()).map_err(|error| error.at(command.span).within(&command.source))?;
        }
    }
    Ok((Script::Whole(commands), None))
}
