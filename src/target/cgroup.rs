//! The processes of a cgroup and of those below it, and which of them are new.

use super::procfs::{self, Stat};
use crate::model::{Error, Pid, Result};
use rustc_hash::FxHashSet;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";
const LIST: &str = "cgroup.procs";

pub struct Cgroup {
    folder: PathBuf,
    /// The members that have been handed out.
    known: FxHashSet<Pid>,
    /// The others, at the last look.
    seen_once: FxHashSet<Pid>,
}

fn add_members(folder: &Path, members: &mut FxHashSet<Pid>) {
    let list = std::fs::read_to_string(folder.join(LIST)).unwrap_or_default();
    // A process of another pid namespace is listed as 0.
    members.extend(list.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0).map(Pid));
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_members(&entry.path(), members);
        }
    }
}

impl Cgroup {
    /// `path` is its folder, or its path in the hierarchy as `/proc/PID/cgroup` shows that.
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

    fn members(&self) -> FxHashSet<Pid> {
        let mut members = FxHashSet::default();
        add_members(&self.folder, &mut members);
        members
    }

    /// Those that were not there at the last call and are `ready`, in order. With `waits_for_forks`, a member's
    /// child is left to the next call: by then the record of its fork has come, if one does.
    pub fn newcomers(&mut self, waits_for_forks: bool, is_ready: impl Fn(Pid) -> bool) -> Vec<Pid> {
        let (members, own, earlier) =
            (self.members(), procfs::own_pid(), std::mem::take(&mut self.seen_once));
        self.known.retain(|pid| members.contains(pid));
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
        new
    }
}
