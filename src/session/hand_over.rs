//! Hands a held process to another tool: as a core file, or stopped for gdb to attach to.
//!
//! Starting gdb is left to the caller, which must first write out the session's records.

use super::{Crashed, Session};
use crate::model::{Error, Pid, Result, Tid};
use crate::target::{Program, procfs, write_core};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// What gdb is to be started on.
#[derive(Debug)]
pub enum Debuggee {
    /// A process that was left stopped, and gdb's number for the current thread.
    Process(Pid, usize),
    /// A moment of a replay.
    Core {
        /// Holds the core, and is deleted with this value.
        folder: TempDir,
        program: PathBuf,
        /// Whether the program and its libraries are in the folder too, because those on this machine are others.
        has_files: bool,
    },
}

impl Debuggee {
    /// The core's name in its folder, which no program is likely to have.
    pub const CORE: &str = "tripline-replay.core";
}

/// Writes the files of `program` into `folder`, unless each is still at its path. Returns whether it has.
fn copy_files_if_changed(program: &Program, folder: &Path) -> io::Result<bool> {
    let files = Vec::from_iter(
        program.modules.iter().filter_map(|module| Some((&module.image.path, module.image.elf.as_ref()?))),
    );
    if files
        .iter()
        .all(|(path, elf)| path.is_file() && std::fs::read(path).is_ok_and(|bytes| bytes == **elf.bytes()))
    {
        return Ok(false);
    }
    for (path, elf) in files {
        // gdb looks for a library by the name that the loader knew, which is usually its soname.
        for name in [Some(path.as_path()), elf.soname.as_deref().map(Path::new)]
            .into_iter()
            .flatten()
            .filter_map(Path::file_name)
        {
            std::fs::write(folder.join(name), &**elf.bytes())?;
        }
    }
    Ok(true)
}

impl Session {
    /// Writes a core file of the process of `tid`, with the signal of its crash if it has `crashed`. Every thread
    /// must be held.
    pub fn save_core(&mut self, tid: Tid, crashed: Option<&Crashed>, path: &Path) -> Result<()> {
        self.write_core(tid, crashed, path)?;
        self.output().note(format!("wrote the core file {}", path.display()));
        Ok(())
    }

    fn write_core(&mut self, tid: Tid, crashed: Option<&Crashed>, path: &Path) -> Result<()> {
        let (threads, activity) = (self.threads(), self.engine.activity.clone());
        let thread = self.stopped(tid)?;
        // gdb takes the first thread of a core for the current one.
        let others = threads.into_iter().filter(|&(pid, other)| pid == thread.pid() && other != tid);
        let tids: Vec<Tid> = std::iter::once(tid).chain(others.map(|(_, other)| other)).collect();
        let signal = crashed.map_or(libc::SIGTRAP, |crashed| crashed.signal);
        let write = || {
            write_core(
                path,
                (thread.pid(), signal),
                &tids,
                (thread.tasks().inferior_ref(), thread.space().memory()),
            )
        };
        activity.during(format!("writing {}", path.display()), write)
    }

    /// Ends all watching, and gets the process of `tid` ready for gdb: stopped where it is, or in a replay as a core.
    pub fn prepare_for_gdb(&mut self, tid: Tid, crashed: Option<&Crashed>) -> Result<Debuggee> {
        if !self.capabilities().is_replay {
            return self.leave_stopped(tid, crashed).map(|(pid, thread)| Debuggee::Process(pid, thread));
        }
        let unwritable = |error| {
            Error::new(format!("cannot write the files for gdb: {error}"))
                .with_hint("set TMPDIR to a folder with room")
        };
        let folder = tempfile::Builder::new()
            .prefix("tripline-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .map_err(unwritable)?;
        self.write_core(tid, crashed, &folder.path().join(Debuggee::CORE))?;
        let has_files =
            copy_files_if_changed(&self.stopped(tid)?.program(), folder.path()).map_err(unwritable)?;
        let mut program = self.program_of(tid).unwrap_or_default();
        if has_files {
            program = folder.path().join(program.file_name().unwrap_or_default());
        }
        self.detach();
        Ok(Debuggee::Core { folder, program, has_files })
    }

    /// Ends all watching, and leaves the process of `tid` stopped where it is. Returns its pid, and the number that
    /// gdb will have for the thread. A thread that has `crashed` does so again when it goes on.
    pub fn leave_stopped(&mut self, tid: Tid, crashed: Option<&Crashed>) -> Result<(Pid, usize)> {
        let pid = self.stopped(tid)?.pid();
        self.engine.disarm();
        if crashed.is_some() {
            self.engine.threads().swallow_signal(tid);
        }
        // Queued now, the stop takes each thread before it returns to its own code.
        self.engine.threads().signal(pid, libc::SIGSTOP);
        self.detach();
        // A fault comes again by itself. Any other signal is sent anew, and a stopped process keeps it for later.
        if let Some(crashed) = crashed.filter(|crashed| !crashed.is_fault) {
            self.engine.turn_until(|_| procfs::Stat::read(tid).map_or(true, |stat| stat.state == 'T'));
            let _ = crate::sys::ptrace::signal_thread(pid.0, tid.0, crashed.signal);
        }
        let position = procfs::threads(pid).unwrap_or_default().iter().position(|&other| other == tid);
        Ok((pid, position.unwrap_or(0) + 1))
    }
}
