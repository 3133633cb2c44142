//! Lists the processes of a cgroup and of those below it, and tells which of them are new.
//!
//! The kernel tells nobody when a process is moved into a cgroup, so the caller must poll. Children need no
//! polling: they are followed from their parents.
//!
//! A threaded cgroup holds threads, and reading its `cgroup.procs` fails. Its members are then the processes
//! of the threads in `cgroup.threads`. A list that cannot be read is never taken as empty: the caller gets
//! the failure, and makes an error or a gap of it.

use crate::model::{Error, Pid, Result, Tid};
use crate::target::procfs::{self, Stat};
use rustc_hash::FxHashSet;
use std::io;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";
const LIST: &str = "cgroup.procs";
const THREAD_LIST: &str = "cgroup.threads";

pub struct Cgroup {
    folder: PathBuf,
    /// The members that have been returned as newcomers.
    known: FxHashSet<Pid>,
    /// The members that the last look found and held back.
    seen_once: FxHashSet<Pid>,
}

fn read_ids(list: &Path) -> io::Result<Vec<i32>> {
    let text = std::fs::read_to_string(list)?;
    // A process of another pid namespace is listed as 0.
    Ok(text.lines().filter_map(|line| line.parse().ok()).filter(|&id| id > 0).collect())
}

/// The processes of one cgroup, without those below it.
fn own_members(folder: &Path) -> io::Result<Vec<Pid>> {
    match read_ids(&folder.join(LIST)) {
        Ok(pids) => Ok(pids.into_iter().map(Pid).collect()),
        Err(error) => {
            let tids = read_ids(&folder.join(THREAD_LIST)).map_err(|_| error)?;
            Ok(tids.into_iter().filter_map(|tid| procfs::pid_of(Tid(tid))).collect())
        }
    }
}

fn subfolders(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    let is_folder = |entry: &&std::fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    Ok(entries.iter().filter(is_folder).map(std::fs::DirEntry::path).collect())
}

/// Whether a failure only means that the cgroup was removed, which the kernel allows once it is empty.
fn is_removed(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}

impl Cgroup {
    /// Opens a cgroup by its folder, or by its path in the hierarchy as `/proc/PID/cgroup` shows that.
    pub fn open(path: &Path) -> Result<Self> {
        let folders = [path.to_owned(), Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path))];
        let folder = folders
            .into_iter()
            .find(|folder| std::fs::File::open(folder.join(LIST)).is_ok())
            .ok_or_else(|| {
                Error::new(format!("{} is no cgroup that can be read", path.display())).with_hint(format!(
                    "give a folder under {ROOT}; `cat /proc/PID/cgroup` shows that of a process"
                ))
            })?;
        Ok(Self { folder, known: FxHashSet::default(), seen_once: FxHashSet::default() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The members, with the reason why some may be missing, if they may.
    fn members(&self) -> (FxHashSet<Pid>, Option<Error>) {
        let (mut members, mut folders) = (FxHashSet::default(), vec![self.folder.clone()]);
        let mut failure = None;
        while let Some(folder) = folders.pop() {
            let listed = own_members(&folder).map(|pids| members.extend(pids));
            let descended = subfolders(&folder).map(|below| folders.extend(below));
            if let Err(error) = listed.and(descended)
                && !is_removed(&error)
            {
                let message = format!("cannot list the members of the cgroup {}: {error}", folder.display());
                failure = Some(Error::new(message).with_hint("run as root, or name the processes with -p"));
            }
        }
        (members, failure)
    }

    /// The members that have not been returned before and are ready, sorted by pid. tripline and its children
    /// are left out. With `waits_for_forks`, a member's child is left to the next call: by then the record of
    /// its fork has come, if one does. An error says why some members may be missing.
    pub fn newcomers(
        &mut self,
        waits_for_forks: bool,
        is_ready: fn(Pid) -> bool,
    ) -> (Vec<Pid>, Option<Error>) {
        let (members, failure) = self.members();
        let (own, earlier) = (procfs::own_pid(), std::mem::take(&mut self.seen_once));
        if failure.is_none() {
            self.known.retain(|pid| members.contains(pid));
        }
        let mut new = Vec::new();
        for &pid in members.iter().filter(|pid| !self.known.contains(pid)) {
            let Ok(Stat { parent, .. }) = Stat::read(pid.leader()) else { continue };
            if waits_for_forks && members.contains(&parent) && !earlier.contains(&pid) || !is_ready(pid) {
                self.seen_once.insert(pid);
            } else if pid != own && parent != own {
                new.push(pid);
            }
        }
        self.known.extend(&new);
        new.sort_unstable();
        (new, failure)
    }
}
