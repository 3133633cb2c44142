//! Runs a command's work beside its printer, and sees it through to an exit status.

use super::FAILED;
use super::printer::{self, Printer};
use crate::front::{insistent_ending, wait_for_child};
use crate::model::{Error, ErrorKind, Pid, Result};
use crate::session::{Ending, Output};
use nix::poll::{PollFd, PollFlags, poll};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

const READER_PATIENCE: Duration = Duration::from_millis(250);

/// What the user wants the exit status to say of the run itself.
#[derive(Clone, Copy, Default)]
pub struct Verdicts {
    /// The status if anything was found.
    pub error_exitcode: Option<u8>,
    /// A run that is not complete is a failure.
    pub strict: bool,
}

pub struct Finished {
    ending: Ending,
    printed: printer::Outcome,
}

/// Runs `job` on this thread while another prints its records.
pub fn run(printer: Printer, job: impl FnOnce(Output) -> Ending) -> Finished {
    let (mut out, records, closed) = Output::channel();
    if printer.writes_regular_file() {
        out.feed_file();
    }
    let (sinks, (sender, outcome)) = (printer.sinks(), mpsc::channel());
    let crashed = || printer::Outcome { write_failed: true, first_error: None };
    if let Err(error) = thread::Builder::new().spawn(move || sender.send(printer.run(&records, &closed))) {
        printer::complain(&Error::no_task("a thread", &error));
        return Finished { ending: Ending::default(), printed: crashed() };
    }
    let ending = job(out);
    loop {
        match outcome.recv_timeout(READER_PATIENCE) {
            Err(RecvTimeoutError::Timeout) => {}
            printed => return Finished { ending, printed: printed.unwrap_or_else(|_| crashed()) },
        }
        // After one signal a pager may still want the summary.
        if let Some(status) = insistent_ending().filter(|_| sinks.iter().any(is_stalled)) {
            if !is_stalled(&std::io::stderr()) {
                let error = Error::new("nobody reads the report, so its end is lost");
                printer::complain(&error.with_hint("read the pipe, or use -o"));
            }
            std::process::exit(status);
        }
    }
}

fn is_stalled(sink: &impl AsFd) -> bool {
    let patience = READER_PATIENCE.as_millis() as u16;
    poll(&mut [PollFd::new(sink.as_fd(), PollFlags::POLLOUT)], patience) == Ok(0)
}

/// For a job that watches nothing. Any error that it gives or reports is a failure.
pub fn answer(printer: Printer, job: impl FnOnce(&mut Output) -> Result<()>) -> i32 {
    let mut finished =
        run(printer, |mut out| job(&mut out).map_or_else(|error| out.refuse(error), |()| Ending::default()));
    finished.ending.failed |= finished.printed.first_error.is_some();
    finished.status(Verdicts::default())
}

impl Finished {
    /// Hands over to gdb if that was asked for, and waits for a command that still runs.
    pub fn status(self, verdicts: Verdicts) -> i32 {
        let Self { ending, printed } = self;
        let debugged = ending.debug.is_none_or(|(pid, thread)| hand_to_gdb(pid, thread));
        let status = ending.child.map(wait_for_child).or(ending.status);
        match printed.first_error {
            Some(ErrorKind::CommandNotFound) => 127,
            Some(ErrorKind::CommandNotRunnable) => 126,
            _ if ending.failed || printed.write_failed || !debugged => FAILED,
            _ => match verdicts.error_exitcode {
                Some(code) if ending.findings > 0 => code.into(),
                _ if verdicts.strict && ending.incomplete => FAILED,
                _ => status.unwrap_or(0),
            },
        }
    }
}

/// Runs gdb on a process that was left stopped. Tells whether gdb could be started.
fn hand_to_gdb(pid: Pid, thread: usize) -> bool {
    // Once gdb holds the threads, SIGCONT ends the stop without letting them run.
    let commands = [
        "handle SIGCONT nostop noprint".into(),
        format!("shell kill -CONT {pid}"),
        format!("thread {thread}"),
    ];
    let mut gdb = std::process::Command::new("gdb");
    gdb.args(["-q", "-p", &pid.to_string()]).args(commands.iter().flat_map(|command| ["-ex", command]));
    let unavailable = |error: &std::io::Error| {
        let hint = format!("process {pid} is stopped; `kill -CONT {pid}` lets it go on");
        printer::complain(&Error::new(format!("cannot run gdb: {error}")).with_hint(hint));
    };
    gdb.status().inspect_err(unavailable).is_ok()
}
