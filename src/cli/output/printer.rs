//! The thread that formats records and writes them, so that neither slows the event loop.

use super::args::{OutputArgs, RunArgs};
use super::files::is_standard;
use super::prompt::Screen;
use super::sink::Sink;
use super::status::StatusArea;
use crate::front::{catch_reopen_requests, take_reopen_request};
use crate::model::{Activity, Error, ErrorKind, Event, Record, Result, Summary};
use crate::report::{JsonWriter, Style, TextWriter};
use crate::session::wake;
use clap::ColorChoice;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

const WRITE_SIZE: usize = 256 << 10;
/// Work that takes less than this shows no progress line.
const PROGRESS_DELAY: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Outcome {
    pub first_error: Option<ErrorKind>,
    /// Not set by a reader that has merely gone away.
    pub write_failed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Stdout,
    Stderr,
    File,
}

pub struct Printer {
    file: Sink,
    name: String,
    destination: Destination,
    json: Option<JsonWriter>,
    text: TextWriter,
    /// For problems, which belong on standard error wherever the report goes.
    problems: TextWriter,
    screen: Option<Screen>,
    activity: Activity,
    status: StatusArea,
    buffer: Vec<u8>,
}

fn destination(output: &OutputArgs, to_stderr: bool) -> Destination {
    match &output.output {
        Some(path) if is_standard(path) => Destination::Stdout,
        Some(_) => Destination::File,
        None if to_stderr => Destination::Stderr,
        None => Destination::Stdout,
    }
}

/// Whether the report is text on a terminal.
pub fn is_terminal(output: &OutputArgs, to_stderr: bool) -> bool {
    let destination = destination(output, to_stderr);
    !output.json
        && io::stderr().is_terminal()
        && (destination == Destination::Stderr
            || destination == Destination::Stdout && io::stdout().is_terminal())
}

fn style(choice: ColorChoice, is_terminal: bool) -> Style {
    let is_set = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let suits =
        is_terminal && is_set("NO_COLOR").is_none() && is_set("TERM").is_none_or(|term| term != "dumb");
    Style { color: choice == ColorChoice::Always || choice == ColorChoice::Auto && suits }
}

/// Whether `record` shows that the command has got past its refusals, so that an old report may go.
/// A command that sends no such record replaces the old report at its end, unless it had an error.
fn starts_the_report(record: &Record) -> bool {
    matches!(
        record,
        Record::Running
            | Record::Resolved(_)
            | Record::Check { .. }
            | Record::Crash(_)
            | Record::Origin(_)
            | Record::Verdict(_)
            // A failed `assert` is a script's result.
            | Record::Done { ok: false }
    )
}

/// Prints an error when there is no printer.
pub fn complain(error: &Error) {
    print_alone(&Record::Error(error.clone()));
}

pub fn warn(warning: &Error) {
    print_alone(&Record::Event(Event::Warning(warning.clone())));
}

fn print_alone(record: &Record) {
    let mut text = Vec::new();
    TextWriter::new(style(ColorChoice::Auto, io::stderr().is_terminal())).write(record, &mut text);
    let _ = io::stderr().write_all(&text);
}

impl Printer {
    pub fn open(
        output: &OutputArgs,
        to_stderr: bool,
        activity: &Activity,
        screen: Option<Screen>,
    ) -> Result<Self> {
        Self::open_with(output, (to_stderr, false), activity, screen)
    }

    /// For `watch` and `session`, which may run for long.
    pub fn for_run(run: &RunArgs, activity: &Activity, screen: Option<Screen>) -> Result<Self> {
        catch_reopen_requests();
        let mut printer =
            Self::open_with(&run.output, (!run.command.is_empty(), run.append), activity, screen)?;
        if printer.file.is_terminal() && !run.no_fold {
            printer.text = TextWriter::folding(style(run.output.color, true));
        }
        Ok(printer)
    }

    fn open_with(
        output: &OutputArgs,
        (to_stderr, appends): (bool, bool),
        activity: &Activity,
        screen: Option<Screen>,
    ) -> Result<Self> {
        let destination = destination(output, to_stderr);
        let (file, name) = match (destination, &output.output) {
            (Destination::File, Some(path)) => (Sink::open(path, appends), path.display().to_string()),
            (Destination::Stderr, _) => (Sink::of_stream(io::stderr()), "standard error".into()),
            _ => (Sink::of_stream(io::stdout()), "standard output".into()),
        };
        let file = file.map_err(|error| {
            Error::new(format!("cannot write to {name}: {error}")).with_hint("choose another place with -o")
        })?;
        Ok(Self {
            text: TextWriter::new(style(output.color, file.is_terminal())),
            problems: TextWriter::new(style(output.color, io::stderr().is_terminal())),
            json: output.json.then(JsonWriter::default),
            file,
            name,
            destination,
            screen,
            activity: activity.clone(),
            status: StatusArea::default(),
            buffer: Vec::new(),
        })
    }

    /// What it may block on.
    pub fn sinks(&self) -> Vec<OwnedFd> {
        [self.file.as_fd(), io::stderr().as_fd()].iter().flat_map(|fd| fd.try_clone_to_owned()).collect()
    }

    pub fn writes_regular_file(&self) -> bool {
        self.file.is_regular()
    }

    /// Prints until the records end. After a failed write it asks the session to end, and only
    /// problems are still shown.
    pub fn run(mut self, records: &Receiver<Vec<Record>>, closed: &AtomicBool) -> Outcome {
        let mut outcome = Outcome::default();
        let shows_progress = io::stderr().is_terminal() && self.screen.is_none();
        loop {
            let batch = match records.recv_timeout(PROGRESS_DELAY) {
                Ok(batch) => batch,
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {
                    self.status.show_activity(self.activity.current().filter(|_| shows_progress));
                    Vec::new()
                }
            };
            if !self.file.has_old_contents()
                && take_reopen_request()
                && let Err(error) = self.file.reopen()
            {
                let warning = Error::new(format!("cannot open {} again: {error}", self.name));
                warn(
                    &warning
                        .with_hint("the report goes on in the old file; mend that, and send SIGUSR1 again"),
                );
            }
            let mut written = Ok(());
            for record in batch {
                if let Record::Error(error) = &record {
                    outcome.first_error.get_or_insert(error.kind());
                }
                if starts_the_report(&record) {
                    written = written.and(self.file.replace_old_contents());
                }
                written = written.and(self.print(record));
            }
            self.text.write_due(&mut self.buffer);
            if let Err(error) = written.and(self.flush())
                && !closed.swap(true, Ordering::SeqCst)
            {
                wake();
                outcome.write_failed = self.complain_of_write(&error);
            }
        }
        self.status.clear();
        if outcome.first_error.is_none()
            && !outcome.write_failed
            && let Err(error) = self.file.replace_old_contents()
        {
            outcome.write_failed = self.complain_of_write(&error);
        }
        outcome
    }

    /// Returns false, and says nothing, if the reader has merely gone away.
    fn complain_of_write(&self, error: &io::Error) -> bool {
        let is_failure = error.kind() != io::ErrorKind::BrokenPipe;
        if is_failure {
            let failure = Error::new(format!("cannot write to {}: {error}", self.name));
            complain(&failure.with_hint("the report is incomplete; make room, or use -o").or_limit(error));
        }
        is_failure
    }

    fn print(&mut self, record: Record) -> io::Result<()> {
        let is_problem = matches!(record, Record::Error(_) | Record::Event(Event::Warning(_)));
        let mut result = Ok(());
        if is_problem
            && self.destination != Destination::Stderr
            && !(self.screen.is_some() && self.file.is_terminal())
        {
            let mut text = Vec::new();
            self.problems.write(&record, &mut text);
            result = self.flush();
            self.status.clear();
            let _ = io::stderr().write_all(&text);
            if self.destination == Destination::Stdout && self.json.is_none() {
                return result;
            }
        }
        match (record, &mut self.json) {
            (Record::Progress(totals), _) => {
                result = self.flush();
                self.status.show_totals(totals);
            }
            (Record::Ready, _) => {
                self.text.write(&Record::Ready, &mut self.buffer);
                result = self.flush();
                if let Some(screen) = &self.screen {
                    screen.ready();
                }
            }
            // The prompt's screen takes only whole lines.
            (Record::Event(Event::Summary(summary)), Some(_))
                if self.screen.is_none() || !self.file.is_terminal() =>
            {
                result = self.stream_summary(&summary);
            }
            (record, Some(json)) => json.write(&record, &mut self.buffer),
            (record, None) => self.text.write(&record, &mut self.buffer),
        }
        if self.buffer.len() >= WRITE_SIZE { self.flush() } else { result }
    }

    fn stream_summary(&mut self, summary: &Summary) -> io::Result<()> {
        self.flush()?;
        self.status.clear();
        let mut out = BufWriter::with_capacity(WRITE_SIZE, &mut self.file);
        if let Some(json) = &mut self.json {
            json.stream_summary(summary, &mut out)?;
        }
        out.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        self.status.clear();
        let result = match self.screen.as_mut().filter(|_| self.file.is_terminal()) {
            Some(screen) => screen.print(&self.buffer),
            None => self.file.write_all(&self.buffer),
        };
        self.buffer.clear();
        result
    }
}
