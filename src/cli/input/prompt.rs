//! The interactive prompt of `tripline session`: line editing, history and completion, by rustyline.
//!
//! A thread reads lines and sends them to the session. It shows the next prompt only once the printer has
//! said, through the [`Screen`], that the last command's output is complete. Hits that come while a line is
//! being edited are printed above the prompt.

use super::script::{CommandBuffer, send};
use crate::front::UserInput;
use crate::model::{Error, Result, is_invisible};
use crate::spec::COMMANDS;
use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Behavior, CompletionType, Config, Editor, ExternalPrinter};
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel};
use std::time::Duration;

/// The printer's handle on the terminal that the prompt is using.
pub struct Screen {
    above_prompt: Option<Box<dyn ExternalPrinter + Send>>,
    ready: Sender<()>,
}

impl Screen {
    /// Prints whole lines without disturbing the line that is being edited.
    pub fn print(&mut self, text: &[u8]) -> io::Result<()> {
        match &mut self.above_prompt {
            Some(printer) => printer.print(String::from_utf8_lossy(text).into()).map_err(io::Error::other),
            None => io::Write::write_all(&mut io::stderr(), text),
        }
    }

    /// Lets the next prompt appear, because everything that the last line caused has been printed.
    pub fn ready(&self) {
        let _ = self.ready.send(());
    }
}

/// A running prompt. Dropping it restores the terminal's modes.
pub struct Prompt {
    screen: Option<Screen>,
    terminal: Option<Termios>,
}

/// The expression before the `.` or `->` that ends `text`, whose members are to be completed.
///
/// This is a heuristic that scans backwards over names, member operators and balanced brackets, because an
/// unfinished line cannot be parsed. A wrong guess only gives the wrong completions, or none.
fn owner(text: &str) -> Option<&str> {
    let text = text.strip_suffix('.').or_else(|| text.strip_suffix("->"))?;
    let mut depth = 0;
    let is_before = |&(at, c): &(usize, char)| {
        depth += i32::from(")]".contains(c)) - i32::from("([".contains(c));
        let is_arrow = text[at..].starts_with("->") || c == '>' && text[..at].ends_with('-');
        depth < 0 || depth == 0 && !(c.is_alphanumeric() || "_$:.([".contains(c) || is_arrow)
    };
    Some(text.char_indices().rev().find(is_before).map_or(text, |(at, c)| &text[at + c.len_utf8()..]))
}

/// Completes the names of commands by itself, and asks the session for the target's names.
struct Completion(SyncSender<UserInput>);

impl rustyline::completion::Completer for Completion {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let before = line[..cursor].trim_end_matches(|c: char| c.is_alphanumeric() || "_:".contains(c));
        let word = &line[before.len()..cursor];
        let context = before.rsplit([';', '{']).next().unwrap_or_default().trim();
        if context.is_empty() || context == "help" {
            let names = COMMANDS.iter().map(|command| command.name).filter(|name| name.starts_with(word));
            return Ok((before.len(), names.map(|name| format!("{name} ")).collect()));
        }
        let (reply, names) = channel();
        let owner = owner(before).map(str::to_owned);
        send(&self.0, UserInput::Complete { owner, prefix: word.to_owned(), reply });
        let mut names = names.recv_timeout(Duration::from_secs(5)).unwrap_or_default();
        // The names come from the target, and rustyline would print a control character in them as it is.
        names.retain(|name| !name.contains(is_invisible));
        Ok((before.len(), names))
    }
}

impl rustyline::hint::Hinter for Completion {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Completion {}
impl rustyline::validate::Validator for Completion {}
impl rustyline::Helper for Completion {}

/// The path of the history file, whose folder is created if need be. Without one, no history is saved.
fn history_file() -> Option<PathBuf> {
    let home = || Some(PathBuf::from(std::env::var_os("HOME")?).join(".local/state"));
    // The XDG specification says to ignore an empty or relative path.
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = state.or_else(home).filter(|path| path.is_absolute())?.join("tripline");
    // rustyline gives the file itself mode 0600.
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    Some(folder.join("history"))
}

/// The prompt's thread. It ends at the end of input, or when the session has ended.
fn read_lines(
    mut editor: Editor<Completion, FileHistory>,
    inputs: &SyncSender<UserInput>,
    ready: &Receiver<()>,
) {
    let (history, mut lines) = (history_file(), CommandBuffer::default());
    if let Some(path) = &history {
        let _ = editor.load_history(path);
    }
    // While a command runs the terminal is the target's, so nothing is read until the printer is `ready`.
    while lines.is_open() || ready.recv().is_ok() {
        let input = match editor.readline(if lines.is_open() { "         > " } else { "(tripline) " }) {
            Ok(line) => {
                let _ = editor.add_history_entry(&line);
                if let Some(path) = &history {
                    let _ = editor.append_history(path);
                }
                lines.add(&line).map(UserInput::Commands)
            }
            Err(ReadlineError::Interrupted) => {
                lines.take();
                Some(UserInput::Interrupt)
            }
            Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                Some(UserInput::Commands(lines.take()))
            }
            Err(_) => return,
        };
        if input.is_some_and(|input| !send(inputs, input)) {
            return;
        }
    }
}

impl Prompt {
    /// Starts the prompt's thread, which sends each command to `inputs`.
    pub fn start(inputs: SyncSender<UserInput>) -> Result<Self> {
        let config = Config::builder().completion_type(CompletionType::List).behavior(Behavior::PreferTerm);
        let failed = |error| {
            Error::new(format!("cannot set up the prompt: {error}"))
                .with_hint("give commands with -e, or in a script")
        };
        let mut editor = Editor::with_config(config.build()).map_err(failed)?;
        editor.set_helper(Some(Completion(inputs.clone())));
        let above_prompt = editor.create_external_printer().ok().map(|printer| Box::new(printer) as Box<_>);
        let (ready, readiness) = channel();
        std::thread::spawn(move || read_lines(editor, &inputs, &readiness));
        Ok(Self { screen: Some(Screen { above_prompt, ready }), terminal: tcgetattr(io::stdin()).ok() })
    }

    /// Gives the screen to the printer. Later calls return `None`.
    pub fn take_screen(&mut self) -> Option<Screen> {
        self.screen.take()
    }
}

impl Drop for Prompt {
    /// The session may end while a line is being edited, with the terminal in raw mode.
    fn drop(&mut self) {
        if let Some(modes) = &self.terminal {
            let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, modes);
        }
    }
}
