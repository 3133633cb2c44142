//! Which running processes are to be watched.

use super::cgroup::Cgroup;
use crate::model::{Error, ErrorKind, GapKind, Pid, Remark, Result, Tid, plural};
use crate::target::procfs;
use std::path::{Path, PathBuf};

/// The running process that `id` belongs to, which may be the ID of any of its threads.
pub fn process_of(id: i32) -> Result<Pid> {
    // During an exec by another thread, a listing can show only the dead leader, so there are several looks.
    const LOOKS: u64 = 10;
    let is_alive = |&pid: &Pid| {
        let mut pauses = (0..LOOKS).map(|look| std::thread::sleep(std::time::Duration::from_millis(look)));
        pauses.any(|()| procfs::live_thread(pid).is_some())
    };
    match procfs::pid_of(Tid(id)).filter(is_alive) {
        None => {
            let error = Error::new(format!("there is no running process {id}"));
            Err(error.with_kind(ErrorKind::NoSuchProcess).with_hint("check the pid"))
        }
        Some(pid) if pid == procfs::own_pid() => {
            let error = Error::new("tripline cannot watch its own process");
            Err(error.with_kind(ErrorKind::Unsupported).with_hint("give another pid"))
        }
        Some(pid) => Ok(pid),
    }
}

pub struct Selection {
    /// Those that the user has named, each once.
    pub(super) named: Vec<Pid>,
    pub(super) with_descendants: bool,
    /// With its members at first.
    pub(super) cgroup: Option<(Cgroup, Vec<Pid>)>,
}

impl Selection {
    /// A process may be given by any of its threads.
    pub fn of_ids(ids: &[i32], with_descendants: bool) -> Result<Self> {
        let mut named = Vec::new();
        for &id in ids {
            named.extend(Some(process_of(id)?).filter(|pid| !named.contains(pid)));
        }
        if named.is_empty() {
            return Err(Error::new("no process was given")
                .with_kind(ErrorKind::NoSuchProcess)
                .with_hint("give a pid"));
        }
        Ok(Self { named, with_descendants, cgroup: None })
    }

    pub fn of_cgroup(path: &Path) -> Result<Self> {
        let mut cgroup = Cgroup::open(path)?;
        let members = cgroup.newcomers(false, |_| true);
        if let Some(error) = cgroup.take_failure() {
            return Err(error);
        }
        Ok(Self { named: Vec::new(), with_descendants: false, cgroup: Some((cgroup, members)) })
    }

    pub fn cgroup_path(&self) -> Option<PathBuf> {
        self.cgroup.as_ref().map(|(cgroup, _)| cgroup.folder().to_owned())
    }

    pub(super) fn first_ones(&self) -> Vec<Pid> {
        self.named.iter().chain(self.cgroup.iter().flat_map(|(_, members)| members)).copied().collect()
    }

    /// Every process that is selected at this moment, with the descendants if those are wanted.
    pub fn processes(&self) -> Vec<Pid> {
        let (mut all, mut generation) = (self.first_ones(), self.named.clone());
        while self.with_descendants && !generation.is_empty() {
            generation = procfs::children_of(&generation);
            generation.retain(|pid| !all.contains(pid));
            all.extend(&generation);
        }
        all
    }

    /// The one that a method must suit: one that a debugger has, or else any.
    pub fn least_free(&self) -> Pid {
        let all = self.first_ones();
        let taken = all.iter().find(|pid| procfs::tracer_of(pid.leader()).is_some());
        taken.or(all.first()).copied().unwrap_or_else(procfs::own_pid)
    }

    /// The gap for a process that is meant and not named, unless it has merely ended.
    pub fn left_out(pid: Pid, error: &Error) -> Option<Remark> {
        let gap = || Remark::gap(None, GapKind::Process, "A process could not be attached to").about(error);
        procfs::live_thread(pid).map(|_| gap())
    }

    /// What lies outside it, though the user may think otherwise.
    pub(super) fn remarks(&self, follows_forks: bool) -> Vec<Remark> {
        if self.cgroup.is_some() {
            let sentence =
                "A process that is moved into the cgroup, and ends within 50 ms, can go unnoticed.";
            return vec![Remark::BlindSpot(sentence.into())];
        }
        let mut children = if follows_forks && !self.with_descendants {
            procfs::children_of(&self.named)
        } else {
            Vec::new()
        };
        children.retain(|pid| !self.named.contains(pid));
        let Some(first) = children.first() else { return Vec::new() };
        let (count, name) = (plural(children.len() as u64, "worker"), procfs::comm(first.leader()));
        let what =
            format!("child processes that run already are not watched: {count}, such as {first} `{name}`");
        vec![
            Remark::BlindSpot(format!("Without --children, {what}.")),
            Remark::Warning(Error::new(what).with_hint("add --children to watch them too")),
        ]
    }
}
