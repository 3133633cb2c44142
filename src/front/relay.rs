//! Handles the signals that are sent to tripline, so that a launched command gets them as it would without
//! tripline.
//!
//! The handlers only note a signal, and [`Relay::check`] acts on it between turns of the loop. A terminal signals
//! the whole process group, so the command usually has its own copy. A signal for tripline alone is passed on, and
//! a second one makes tripline give up. With no launched command, a signal ends the session.

use crate::model::Pid;
use crate::session::{Session, Target};
use crate::sys::ptrace::{self, Status};
use crate::sys::signals::{self, ENDING, Sender};
use crate::target::procfs;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

const STOPPING: [Signal; 2] = [Signal::SIGTSTP, Signal::SIGTTIN];
/// A heuristic: a signal that is sent to the whole process group reaches the command within this time.
const GROUP_DELAY: Duration = Duration::from_millis(40);
/// How long a command may take to stop itself after Ctrl-Z.
const STOP_DELAY: Duration = Duration::from_secs(5);

/// Who is running the session, which decides what a signal means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SignalPolicy {
    /// The signals belong to the program that uses the library, and are left alone.
    Library,
    /// Signals are passed on to a launched command.
    Watch,
    /// A signal ends the session.
    Script,
    /// While a command runs, Ctrl-C is as at a prompt. Between commands it is as in a script.
    Pipe,
    /// Ctrl-C stops the target and returns to the prompt.
    Prompt,
}

/// What a signal asks of the session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SignalRequest {
    /// Stop the target, and end the command that is running.
    Interrupt,
    /// End the session.
    End,
}

/// The signals that are being dealt with.
pub struct Relay {
    policy: SignalPolicy,
    /// One of the session's commands is running.
    pub is_busy: bool,
    /// A signal to pass on, unless the command turns out to have got its own.
    to_forward: Option<(Signal, Instant)>,
    /// The last signal that was passed on.
    forwarded: Option<Signal>,
    /// A Ctrl-Z or SIGTTIN that tripline has yet to stop for, and when it came.
    stop_request: Option<(Signal, Instant)>,
    /// The signal that made tripline give up on the command.
    gave_up: Option<Signal>,
}

impl Relay {
    /// Installs the signal handlers that `policy` calls for.
    pub fn install(policy: SignalPolicy, target: &Target) -> Self {
        if policy != SignalPolicy::Library {
            let launches = matches!(target, Target::Launch(_));
            let stopping =
                STOPPING.into_iter().filter(|&signal| launches && !signals::ignored_at_start(signal));
            stopping.for_each(signals::catch);
            signals::catch_ending();
        }
        Self { policy, is_busy: false, to_forward: None, forwarded: None, stop_request: None, gave_up: None }
    }

    /// The status for a signal that made tripline give up on a command that is still running.
    pub fn gave_up(&self) -> Option<i32> {
        self.gave_up.map(|signal| 128 + signal as i32)
    }

    /// Acts on the signals that have come since the last call.
    pub fn check(&mut self, session: &Session) -> Option<SignalRequest> {
        if self.policy == SignalPolicy::Library {
            return None;
        }
        let (command, mut request) = (session.child(), None);
        let interrupts =
            self.policy == SignalPolicy::Prompt || self.policy == SignalPolicy::Pipe && self.is_busy;
        for signal in ENDING {
            let Some(sender) = signals::take(signal) else { continue };
            match (command, sender) {
                _ if interrupts && signal == Signal::SIGINT => {
                    request = request.or(Some(SignalRequest::Interrupt))
                }
                (Some(_), _) if self.policy != SignalPolicy::Watch || self.forwarded == Some(signal) => {
                    self.gave_up = Some(signal);
                    request = Some(SignalRequest::End);
                }
                (Some(_), Sender::Terminal) if signal != Signal::SIGHUP => {}
                (Some(_), _) => self.to_forward = Some((signal, Instant::now())),
                (None, _) => request = Some(SignalRequest::End),
            }
        }
        if let Some((signal, sent)) = self.to_forward.take_if(|(_, sent)| sent.elapsed() > GROUP_DELAY) {
            let had_its_own =
                session.since_signal(signal as i32).is_some_and(|ago| ago < sent.elapsed() + GROUP_DELAY);
            if !had_its_own && let Some(command) = command {
                let _ = ptrace::signal_process(command.0, signal as i32);
            }
            self.forwarded = Some(signal);
        }
        self.take_stop_request();
        // A recorded command's stop reaches its replay late, if ever.
        if (command.is_none() || session.follows_live_run())
            && let Some((signal, _)) = self.stop_request.take()
        {
            signals::stop_self(signal);
        }
        request
    }

    fn take_stop_request(&mut self) {
        if let Some(signal) = STOPPING.into_iter().find(|&signal| signals::take(signal).is_some()) {
            self.stop_request = Some((signal, Instant::now()));
        }
    }

    /// Handles a job-control stop of the command. The shell sees only tripline, so after Ctrl-Z tripline stops once
    /// the command has.
    pub fn command_stopped(&mut self, session: &mut Session) {
        if self.policy != SignalPolicy::Library {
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
    (signals::endings_caught() > 1).then_some(128 + signal as i32)
}

/// Whether a signal is pending that would interrupt or end the session.
pub fn is_signalled() -> bool {
    ENDING.into_iter().any(signals::is_pending)
}

/// Makes SIGUSR1 a request to open the log again, as after log rotation.
pub fn catch_reopen_requests() {
    signals::catch(Signal::SIGUSR1);
}

/// Whether SIGUSR1 has come since the last call.
pub fn take_reopen_request() -> bool {
    signals::take(Signal::SIGUSR1).is_some()
}

/// Makes a write past `ulimit -f` an error, and not the end of tripline.
pub fn survive_file_size_limit() {
    signals::catch(Signal::SIGXFSZ);
}

/// Waits for a launched command that is no longer watched, and returns its status as a shell does.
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
