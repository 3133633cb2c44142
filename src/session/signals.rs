//! Signals sent to tripline. A launched command gets them as it would with tripline out of the way.

use super::Target;
use super::engine::Engine;
use crate::sys::ptrace::{self, SignalInfo, Status};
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

#[derive(Default)]
pub struct Relay {
    owned: bool,
    pub is_session: bool,
    /// Ctrl-C stops the target and returns to the prompt.
    pub has_prompt: bool,
    interrupted: bool,
    /// A signal to pass on, unless the command turns out to have got its own.
    to_forward: Option<(Signal, Instant)>,
    forwarded: Option<Signal>,
    seen: Option<(i32, Instant)>,
    stop_request: Option<(Signal, Instant)>,
    /// The signal that made tripline give up on a command that is still running.
    pub gave_up: Option<i32>,
}

impl Relay {
    pub fn install(owned: bool, target: &Target) -> Self {
        signals::catch(Signal::SIGCHLD);
        // Under nohup a hangup stays ignored. A shell's `&` ignores SIGINT too, but `kill -INT` is meant.
        let ending = ENDING
            .into_iter()
            .filter(|&signal| signal != Signal::SIGHUP || !signals::ignored_at_start(signal));
        let stopping = STOPPING
            .into_iter()
            .filter(|&signal| matches!(target, Target::Launch(_)) && !signals::ignored_at_start(signal));
        ending.chain(stopping).filter(|_| owned).for_each(signals::catch);
        Self { owned, ..Self::default() }
    }
}

impl Engine {
    /// Tells whether the user at the prompt has pressed Ctrl-C.
    pub fn check_signals(&mut self) -> bool {
        for (signal, sender) in ENDING
            .into_iter()
            .filter(|_| self.relay.owned)
            .filter_map(|signal| Some((signal, signals::take(signal)?)))
            .collect::<Vec<_>>()
        {
            match (self.child, sender) {
                _ if self.relay.has_prompt && signal == Signal::SIGINT => self.relay.interrupted = true,
                (Some(_), _) if self.relay.is_session || self.relay.forwarded == Some(signal) => {
                    (self.ended, self.relay.gave_up) = (true, Some(signal as i32));
                }
                (Some(_), Sender::Terminal) if signal != Signal::SIGHUP => {}
                (Some(_), _) => self.relay.to_forward = Some((signal, Instant::now())),
                (None, _) => self.ended = true,
            }
        }
        if let Some((signal, sent)) = self.relay.to_forward.take_if(|(_, sent)| sent.elapsed() > GROUP_DELAY)
        {
            let had_its_own =
                self.relay.seen.is_some_and(|(seen, at)| seen == signal as i32 && at + GROUP_DELAY > sent);
            if let Some(child) = self.child.filter(|_| !had_its_own) {
                let _ = ptrace::signal_process(child, signal as i32);
            }
            self.relay.forwarded = Some(signal);
        }
        self.take_stop_request();
        if self.child.is_none()
            && let Some((signal, _)) = self.relay.stop_request.take()
        {
            signals::stop_self(signal);
        }
        std::mem::take(&mut self.relay.interrupted)
    }

    fn take_stop_request(&mut self) {
        if let Some(signal) =
            STOPPING.into_iter().find(|&signal| self.relay.owned && signals::take(signal).is_some())
        {
            self.relay.stop_request = Some((signal, Instant::now()));
        }
    }

    /// A traced thread is about to get a signal.
    pub fn relay_saw(&mut self, tid: i32, info: SignalInfo) {
        if self.relay.has_prompt && info.signal == libc::SIGINT && info.code == libc::SI_KERNEL {
            self.tracer.swallow_signal(tid);
        } else if ENDING.iter().any(|&signal| signal as i32 == info.signal) {
            self.relay.seen = Some((info.signal, Instant::now()));
        }
    }

    /// The shell sees only tripline, so after Ctrl-Z tripline stops once the command has.
    pub fn job_stopped(&mut self, pid: i32) {
        self.take_stop_request();
        if let Some((signal, asked)) = self.relay.stop_request.take_if(|_| self.child == Some(pid))
            && asked.elapsed() < STOP_DELAY
        {
            self.flush();
            signals::stop_self(signal);
        }
    }
}

/// Waits for a launched command that is no longer watched, and gives its status as a shell does.
pub fn wait_for_child(pid: i32) -> i32 {
    loop {
        match ptrace::wait(pid, false) {
            Ok(Some((_, Status::Exited(code)))) => return code,
            Ok(Some((_, Status::Killed(signal)))) => return 128 + signal,
            Err(_) => return 0,
            _ => {}
        }
        for signal in ENDING.into_iter().filter(|&signal| signals::take(signal) == Some(Sender::Process)) {
            // A command that was left stopped takes the signal only once it is continued.
            let _ = ptrace::signal_process(pid, signal as i32).and_then(|()| continue_if_stopped(pid));
        }
        STOPPING.into_iter().filter(|&signal| signals::take(signal).is_some()).for_each(signals::stop_self);
        signals::sleep(None, 100);
    }
}

fn continue_if_stopped(pid: i32) -> nix::Result<()> {
    let is_stopped = procfs::Stat::read(pid).is_some_and(|stat| stat.state == 'T');
    if is_stopped { ptrace::signal_process(pid, libc::SIGCONT) } else { Ok(()) }
}
