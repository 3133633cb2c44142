//! Catches the signals that are sent to tripline itself, and wakes the event loop for them.
//!
//! The handler only sets a bit and writes to an eventfd. The loop sleeps on that eventfd in [`sleep`], and
//! asks what has arrived with [`take`]. What a signal means is left to the callers. The dispositions that
//! tripline started with are recorded, so that a launched command gets the same ones.
//!
//! Each set of signals below is a bit mask, in which bit N stands for signal N.

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

static WAKER: OnceLock<Option<EventFd>> = OnceLock::new();
/// The signals that have arrived and have not been taken.
static RECEIVED: AtomicU64 = AtomicU64::new(0);
static TIMES_CAUGHT: [AtomicU64; 32] = [const { AtomicU64::new(0) }; 32];
/// The signals in `RECEIVED` that the kernel sent, as it does for a terminal.
static FROM_TERMINAL: AtomicU64 = AtomicU64::new(0);
/// The signals whose disposition this process has changed. Rust's runtime changes that of SIGPIPE.
static CHANGED: AtomicU64 = AtomicU64::new(1 << libc::SIGPIPE);
static IGNORED_AT_START: AtomicU64 = AtomicU64::new(0);

// Rust's runtime ignores SIGPIPE before `main`, so what the parent chose must be read earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_RUNTIME: extern "C" fn() = record_ignored;

extern "C" fn record_ignored() {
    for signal in 1..32 {
        // SAFETY: all zeroes is a valid `sigaction`, and a null new action changes nothing.
        let ignored = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        };
        IGNORED_AT_START.fetch_or(u64::from(ignored) << signal, SeqCst);
    }
}

extern "C" fn on_signal(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let errno = nix::errno::Errno::last_raw();
    // SAFETY: with SA_SIGINFO the kernel passes a valid `siginfo_t`.
    let from_terminal = unsafe { (*info).si_code } == libc::SI_KERNEL;
    FROM_TERMINAL.fetch_or(u64::from(from_terminal) << signal, SeqCst);
    TIMES_CAUGHT[signal as usize].fetch_add(1, SeqCst);
    RECEIVED.fetch_or(1 << signal, SeqCst);
    wake();
    nix::errno::Errno::set_raw(errno);
}

/// The eventfd that wakes the loop, which is created on first use.
fn waker() -> Option<BorrowedFd<'static>> {
    let create = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok();
    WAKER.get_or_init(create).as_ref().map(AsFd::as_fd)
}

/// Ends the current or the next [`sleep`]. Any thread and any signal handler may call this.
pub fn wake() {
    if let Some(Some(waker)) = WAKER.get() {
        // SAFETY: the pointer is to eight readable bytes, and `write` is async-signal-safe.
        unsafe { libc::write(waker.as_fd().as_raw_fd(), [1u64].as_ptr().cast(), 8) };
    }
}

/// Sleeps until a signal is caught, [`wake`] is called, a descriptor in `also` has input, or the time is up.
pub fn sleep(also: &[BorrowedFd], milliseconds: u8) {
    // A child that stopped while SIGCHLD was muted would not end the sleep, so the caller must look again.
    if mute_child_stops(false) {
        return;
    }
    let descriptors = waker().into_iter().chain(also.iter().copied());
    let mut sources: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = poll(&mut sources, milliseconds);
    if let Some(Some(waker)) = WAKER.get() {
        let _ = waker.read();
    }
}

fn set_handler(signal: Signal, handler: SigHandler) {
    set_handler_with(signal, handler, SaFlags::empty());
}

fn set_handler_with(signal: Signal, handler: SigHandler, flags: SaFlags) {
    // SAFETY: the only function ever installed is `on_signal`, which is async-signal-safe.
    let _ =
        unsafe { sigaction(signal, &SigAction::new(handler, flags | SaFlags::SA_RESTART, SigSet::empty())) };
}

/// The signals by which a user or a supervisor asks a program to end.
pub const ENDING: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// Catches the [`ENDING`] signals. Under nohup a hangup stays ignored. A shell's `&` ignores SIGINT too, but
/// `kill -INT` is meant.
pub fn catch_ending() {
    ENDING
        .into_iter()
        .filter(|&signal| signal != Signal::SIGHUP || !ignored_at_start(signal))
        .for_each(catch);
}

/// How many [`ENDING`] signals have been caught in all.
pub fn endings_caught() -> u64 {
    ENDING.into_iter().map(times_caught).sum()
}

/// Whether tripline's parent had set `signal` to be ignored, as `nohup` does with SIGHUP.
pub fn ignored_at_start(signal: Signal) -> bool {
    IGNORED_AT_START.load(SeqCst) >> signal as i32 & 1 == 1
}

/// Installs the handler for `signal`.
pub fn catch(signal: Signal) {
    waker();
    CHANGED.fetch_or(1 << signal as i32, SeqCst);
    set_handler(signal, SigHandler::SigAction(on_signal));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// The terminal, which signals the whole foreground process group.
    Terminal,
    Process,
}

/// Whether `signal` has arrived and has not been taken.
pub fn is_pending(signal: Signal) -> bool {
    RECEIVED.load(SeqCst) >> signal as i32 & 1 == 1
}

/// If `signal` has arrived since the last call, clears it and returns who sent it.
pub fn take(signal: Signal) -> Option<Sender> {
    if !is_pending(signal) {
        return None;
    }
    let bit = 1 << signal as i32;
    RECEIVED.fetch_and(!bit, SeqCst);
    Some(if FROM_TERMINAL.fetch_and(!bit, SeqCst) & bit != 0 { Sender::Terminal } else { Sender::Process })
}

/// How often `signal` has arrived since the process started. [`take`] does not reset the count.
pub fn times_caught(signal: Signal) -> u64 {
    TIMES_CAUGHT[signal as usize].load(SeqCst)
}

/// Stops this process as an uncaught `signal` would, and returns once it is continued.
pub fn stop_self(signal: Signal) {
    set_handler(signal, SigHandler::SigDfl);
    let _ = nix::sys::signal::raise(signal);
    catch(signal);
}

/// Restores the dispositions that this process started with. This is safe in a child after `fork`.
pub(super) fn restore_original() {
    for signal in Signal::iterator().filter(|&signal| CHANGED.load(SeqCst) >> signal as i32 & 1 == 1) {
        set_handler(signal, if ignored_at_start(signal) { SigHandler::SigIgn } else { SigHandler::SigDfl });
    }
}

/// Turns off, or on again, the SIGCHLD that the kernel sends when a child or a tracee stops. While the event
/// loop polls for stops, a signal for each would only slow both sides. Returns whether the setting changed.
pub fn mute_child_stops(muted: bool) -> bool {
    static MUTED: AtomicBool = AtomicBool::new(false);
    let changed = MUTED.swap(muted, SeqCst) != muted;
    if changed {
        let flags = if muted { SaFlags::SA_NOCLDSTOP } else { SaFlags::empty() };
        set_handler_with(Signal::SIGCHLD, SigHandler::SigAction(on_signal), flags);
    }
    changed
}
