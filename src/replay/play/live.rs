//! The real run behind a replay that follows it: a command that is being recorded to a file without a name.
//!
//! The command never waits for its replay. What has not been replayed yet waits in the file, whose replayed part is given
//! back to the disk. The command is not reaped before the end, so its ID stays its own while the replay catches up.
//! Reading the file is left to the replay.

use crate::model::{Error, Pid, Result};
use crate::replay::record::{RecordOptions, RecordedRun};
use crate::sys::{ptrace, signals};
use crate::target::{Launch, LiveEnd, procfs};
use nix::fcntl::{FallocateFlags, fallocate};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The most disk space that the part of the recording which is not replayed yet may take.
const MAX_BACKLOG: u64 = 4 << 30;
/// The disk is given back in steps of so many bytes.
const RELEASE_STEP: u64 = 16 << 20;
/// A signal that tripline gets this soon after the command's end was meant for both.
const AFTERLIFE: Duration = Duration::from_millis(300);

pub struct LiveRun {
    run: RecordedRun,
    pub command: Pid,
    file: File,
    /// The bytes of the file before this offset have been given back.
    released: u64,
    /// The recording has been told to end, so the gaps at its end are no news.
    pub is_ending: bool,
    ended_at: Option<Instant>,
}

impl LiveRun {
    pub fn start(command: &[OsString], launch: &Launch) -> Result<Self> {
        let file = tempfile::tempfile().map_err(|error| {
            let message =
                format!("no recording can be written in {}: {error}", std::env::temp_dir().display());
            Error::new(message)
                .with_hint("set TMPDIR to a folder with room, or use --wide scan")
                .or_limit(&error)
        })?;
        let options =
            RecordOptions { launch: launch.clone(), backlog: Some(MAX_BACKLOG), ..RecordOptions::default() };
        let run = RecordedRun::start(command, &file, &options)?;
        Ok(Self { command: run.pid(), run, file, released: 0, is_ending: false, ended_at: None })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    /// Takes in the recorder's messages. Returns whether the file may still grow.
    pub fn poll(&mut self) -> bool {
        // The replay comes to the same gaps that the notes tell of.
        self.run.take_notes();
        if !self.run.is_recording() && self.ended_at.is_none() && procfs::live_thread(self.command).is_none()
        {
            self.ended_at = Some(Instant::now());
        }
        self.run.is_recording()
    }

    /// Why the recording has ended before the program, if that was not asked for.
    pub fn failure(&self) -> Option<String> {
        Some(match self.run.report()?.map(|report| report.write_error) {
            None => "its recorder, `trip-record`, was killed".into(),
            Some(errno) if errno? == libc::EOVERFLOW => {
                format!("its replay fell {} GiB behind", MAX_BACKLOG >> 30)
            }
            Some(errno) => {
                format!("its recording could not be written: {}", std::io::Error::from_raw_os_error(errno?))
            }
        })
    }

    /// Says that the file is not needed before `offset`.
    pub fn release(&mut self, offset: u64) {
        if offset >= self.released + RELEASE_STEP {
            let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            // A filesystem that cannot do this only reaches the limit sooner.
            let _ = fallocate(&self.file, flags, self.released as i64, (offset - self.released) as i64);
            self.released = offset;
        }
    }

    pub fn running_command(&self) -> Option<Pid> {
        self.ended_at.is_none_or(|time| time.elapsed() < AFTERLIFE).then_some(self.command)
    }

    pub fn since_signal(&self, signal: i32) -> Option<Duration> {
        self.run.since_signal(signal)
    }

    /// Asks the recorder to let the processes run on. With `at_once`, it wakes those that are blocked in a syscall, so
    /// that another tracer can have them.
    pub fn stop_recording(&mut self, at_once: bool) {
        self.is_ending = true;
        self.run.signal_recorder(if at_once { libc::SIGUSR1 } else { libc::SIGTERM });
    }

    pub fn kill(&mut self) {
        let mut generation = vec![self.command];
        while !generation.is_empty() {
            let children = procfs::children_of(&generation);
            for pid in std::mem::replace(&mut generation, children) {
                let _ = ptrace::signal_process(pid.0, libc::SIGKILL);
            }
        }
        self.stop_recording(false);
    }

    /// Ends the recording, and waits until the recorder has let go.
    pub fn finish(mut self, at_once: bool) -> LiveEnd {
        self.stop_recording(at_once);
        while self.poll() {
            signals::sleep(&[self.run.readiness()], 50);
        }
        let released = self.run.report().flatten().map(|report| report.released.clone()).unwrap_or_default();
        self.run.reap_recorder(at_once);
        let status = self.run.reap_command();
        LiveEnd { command: self.command, status, released: released.into_iter().map(Pid).collect() }
    }
}
