//! Says which running processes are to be watched: some that are named, perhaps with their descendants, or
//! the members of a cgroup.
//!
//! A [`Selection`] checks the user's choice before anything is attached to, and words the remarks about what
//! it leaves out. Attaching is left to [`Processes::attach`](super::Processes::attach).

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
    /// The processes that the user has named, each once.
    pub(super) named: Vec<Pid>,
    /// Whether it is an error if one of those cannot be attached to.
    pub(super) are_required: bool,
    pub(super) with_descendants: bool,
    /// The cgroup, with the members that it had when it was opened.
    pub(super) cgroup: Option<(Cgroup, Vec<Pid>)>,
}

impl Selection {
    /// Selects processes by ID. A process may be given by the ID of any of its threads.
    pub fn of_ids(ids: &[i32], with_descendants: bool) -> Result<Self> {
        let mut named = Vec::new();
        for &id in ids {
            let pid = process_of(id)?;
            if !named.contains(&pid) {
                named.push(pid);
            }
        }
        if named.is_empty() {
            let error = Error::new("no process was given").with_kind(ErrorKind::NoSuchProcess);
            return Err(error.with_hint("give a pid"));
        }
        Ok(Self { named, are_required: true, with_descendants, cgroup: None })
    }

    /// Selects those of these processes that still run, with their descendants. Any may end meanwhile.
    pub fn of_family(pids: impl Iterator<Item = Pid>) -> Self {
        let named = pids.filter(|&pid| procfs::live_thread(pid).is_some()).collect();
        Self { named, are_required: false, with_descendants: true, cgroup: None }
    }

    pub fn of_cgroup(path: &Path) -> Result<Self> {
        let mut cgroup = Cgroup::open(path)?;
        let (members, failure) = cgroup.newcomers(false, |_| true);
        failure.map_or(Ok(()), Err)?;
        Ok(Self {
            named: Vec::new(),
            are_required: true,
            with_descendants: false,
            cgroup: Some((cgroup, members)),
        })
    }

    pub fn cgroup_path(&self) -> Option<PathBuf> {
        self.cgroup.as_ref().map(|(cgroup, _)| cgroup.folder().to_owned())
    }

    /// The named processes and the cgroup's first members, without descendants.
    pub(super) fn initial_processes(&self) -> Vec<Pid> {
        self.named.iter().chain(self.cgroup.iter().flat_map(|(_, members)| members)).copied().collect()
    }

    /// Every process that is selected at this moment, with the descendants if those are wanted.
    pub fn processes(&self) -> Vec<Pid> {
        let (mut all, mut generation) = (self.initial_processes(), self.named.clone());
        while self.with_descendants && !generation.is_empty() {
            generation = procfs::children_of(&generation);
            generation.retain(|pid| !all.contains(pid));
            all.extend(&generation);
        }
        all
    }

    /// The process by which the method of watching must be chosen: one that a debugger traces, or else any.
    pub fn least_free(&self) -> Pid {
        let all = self.initial_processes();
        let taken = all.iter().find(|pid| procfs::tracer_of(pid.leader()).is_some());
        taken.or(all.first()).copied().unwrap_or_else(procfs::own_pid)
    }

    /// The gap for a selected process that could not be attached to, unless the process has merely ended.
    pub fn left_out(pid: Pid, error: &Error) -> Option<Remark> {
        let gap = || Remark::gap(None, GapKind::Process, "A process could not be attached to").about(error);
        procfs::live_thread(pid).map(|_| gap())
    }

    /// Tells the user what is not watched although they may expect it to be.
    pub(super) fn remarks(&self, follows_forks: bool) -> Vec<Remark> {
        if self.cgroup.is_some() {
            let sentence =
                "A process that is moved into the cgroup, and ends within 50 ms, can go unnoticed.";
            return vec![Remark::BlindSpot(sentence.into())];
        }
        if !follows_forks || self.with_descendants {
            return Vec::new();
        }
        let mut children = procfs::children_of(&self.named);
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
