//! Signals sent to tripline. A launched command gets them as it would with tripline out of the way.

use crate::model::Pid;
use crate::session::{Session, Target};
use crate::sys::ptrace::{self, Status};
use crate::sys::signals::{self, Sender};
use crate::target::procfs;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
const STOPPING: [Signal; 2] = [Signal::SIGTSTP, Signal::SIGTTIN];
/// A signal sent to the whole process group reaches the command within this time.
const GROUP_DELAY: Duration = Duration::from_millis(40);
/// How long a command may take to stop itself after Ctrl-Z.
const STOP_DELAY: Duration = Duration::from_secs(5);

/// Who is running the session, which decides what a signal means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The signals are the program's own, and are left alone.
    Library,
    Watch,
    Script,
    /// While a command runs, Ctrl-C is as at a prompt. Between commands it is as in a script.
    Pipe,
    /// Ctrl-C stops the target and returns to the prompt.
    Prompt,
}

/// What a signal asks of the session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Interrupt,
    End,
}

pub struct Relay {
    role: Role,
    /// One of the session's commands is running.
    is_busy: bool,
    /// A signal to pass on, unless the command turns out to have got its own.
    to_forward: Option<(Signal, Instant)>,
    forwarded: Option<Signal>,
    stop_request: Option<(Signal, Instant)>,
    gave_up: Option<Signal>,
}

impl Relay {
    pub fn install(role: Role, target: &Target) -> Self {
        if role != Role::Library {
            // Under nohup a hangup stays ignored. A shell's `&` ignores SIGINT too, but `kill -INT` is meant.
            let ending = ENDING
                .into_iter()
                .filter(|&signal| signal != Signal::SIGHUP || !signals::ignored_at_start(signal));
            let launches = matches!(target, Target::Launch(_));
            let stopping =
                STOPPING.into_iter().filter(|&signal| launches && !signals::ignored_at_start(signal));
            ending.chain(stopping).for_each(signals::catch);
        }
        Self { role, is_busy: false, to_forward: None, forwarded: None, stop_request: None, gave_up: None }
    }

    pub fn set_busy(&mut self, is_busy: bool) {
        self.is_busy = is_busy;
    }

    /// The status for a signal that made tripline give up on a command that is still running.
    pub fn gave_up(&self) -> Option<i32> {
        self.gave_up.map(|signal| 128 + signal as i32)
    }

    /// Acts on the signals that have come since the last call.
    pub fn check(&mut self, session: &Session) -> Option<Request> {
        if self.role == Role::Library {
            return None;
        }
        let (command, mut request) = (session.command(), None);
        for signal in ENDING {
            let Some(sender) = signals::take(signal) else { continue };
            match (command, sender) {
                _ if (self.role == Role::Prompt || self.role == Role::Pipe && self.is_busy)
                    && signal == Signal::SIGINT =>
                {
                    request = request.or(Some(Request::Interrupt))
                }
                (Some(_), _) if self.role != Role::Watch || self.forwarded == Some(signal) => {
                    self.gave_up = Some(signal);
                    request = Some(Request::End);
                }
                (Some(_), Sender::Terminal) if signal != Signal::SIGHUP => {}
                (Some(_), _) => self.to_forward = Some((signal, Instant::now())),
                (None, _) => request = Some(Request::End),
            }
        }
        if let Some((signal, sent)) = self.to_forward.take_if(|(_, sent)| sent.elapsed() > GROUP_DELAY) {
            let had_its_own =
                session.since_signal(signal as i32).is_some_and(|ago| ago < sent.elapsed() + GROUP_DELAY);
            if let Some(command) = command.filter(|_| !had_its_own) {
                let _ = ptrace::signal_process(command.0, signal as i32);
            }
            self.forwarded = Some(signal);
        }
        self.take_stop_request();
        if let Some((signal, _)) = self.stop_request.take_if(|_| command.is_none()) {
            signals::stop_self(signal);
        }
        request
    }

    fn take_stop_request(&mut self) {
        if let Some(signal) = STOPPING.into_iter().find(|&signal| signals::take(signal).is_some()) {
            self.stop_request = Some((signal, Instant::now()));
        }
    }

    /// The shell sees only tripline, so after Ctrl-Z tripline stops once the command has.
    pub fn command_stopped(&mut self, session: &mut Session) {
        if self.role != Role::Library {
            self.take_stop_request();
        }
        if let Some((signal, asked)) = self.stop_request.take()
            && asked.elapsed() < STOP_DELAY
        {
            session.flush();
            signals::stop_self(signal);
        }
    }
}

/// The status to end with, if tripline has been told to end more than once.
pub fn insistent_ending() -> Option<i32> {
    let signal = ENDING.into_iter().max_by_key(|&signal| signals::times_caught(signal))?;
    (ENDING.into_iter().map(signals::times_caught).sum::<u64>() > 1).then_some(128 + signal as i32)
}

/// Whether a signal waits that would interrupt or end the session.
pub fn is_signalled() -> bool {
    ENDING.into_iter().any(signals::is_pending)
}

/// From now on SIGUSR1 asks for the log to be opened again.
pub fn catch_reopen_requests() {
    signals::catch(Signal::SIGUSR1);
}

pub fn take_reopen_request() -> bool {
    signals::take(Signal::SIGUSR1).is_some()
}

/// Makes a write past `ulimit -f` an error, and not the end of tripline.
pub fn survive_file_size_limit() {
    signals::catch(Signal::SIGXFSZ);
}

/// Waits for a launched command that is no longer watched, and gives its status as a shell does.
pub fn wait_for_child(pid: Pid) -> i32 {
    loop {
        match ptrace::wait(pid.0, false) {
            Ok(Some((_, Status::Exited(code)))) => return code,
            Ok(Some((_, Status::Killed(signal)))) => return 128 + signal,
            Err(_) => return 0,
            _ => {}
        }
        for signal in ENDING.into_iter().filter(|&signal| signals::take(signal) == Some(Sender::Process)) {
            // A command that was left stopped takes the signal only once it is continued.
            let _ = ptrace::signal_process(pid.0, signal as i32).and_then(|()| continue_if_stopped(pid));
        }
        STOPPING.into_iter().filter(|&signal| signals::take(signal).is_some()).for_each(signals::stop_self);
        signals::sleep(&[], 100);
    }
}

fn continue_if_stopped(pid: Pid) -> nix::Result<()> {
    let is_stopped = procfs::Stat::read(pid.leader()).is_ok_and(|stat| stat.state == 'T');
    if is_stopped { ptrace::signal_process(pid.0, libc::SIGCONT) } else { Ok(()) }
}
