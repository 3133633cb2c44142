//! Finds a task, an open file, an inode, a device or a module in the running kernel's own lists.
//!
//! The lists are read without their locks, so a walk can fail while they change. Pids and device names are those
//! of tripline's own namespaces.

use super::live::{LiveKernel, unexpected};
use crate::model::{Error, ErrorKind, Result, Tid};
use crate::spec::did_you_mean;
use crate::target::{Cursor, procfs};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// A hint lists at most this many names.
const MAX_LISTED: usize = 12;
/// Bounds the walk of the PCI buses. No machine has this many.
const MAX_BUSES: usize = 1 << 16;

/// The error for a `name` that is not among `known`. Its hint has the most similar names, or else the first few.
pub fn no_such(what: &str, name: &str, mut known: Vec<String>) -> Error {
    known.sort();
    known.dedup();
    let listed = || match known.len() {
        0 => "there is none".into(),
        1..=MAX_LISTED => format!("there are {}", known.join(", ")),
        all => format!("there are {}, and {} more", known[..MAX_LISTED].join(", "), all - MAX_LISTED),
    };
    let error = Error::new(format!("there is no {what} `{name}`")).with_kind(ErrorKind::UnknownName);
    error.with_hint(did_you_mean(name, &known).unwrap_or_else(listed))
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}

/// Finds the item of `all` whose member `path` holds the string `name`, or else returns the names that they have.
fn named<'a>(
    all: impl Iterator<Item = Cursor<'a>>,
    path: &str,
    name: &str,
) -> Result<Cursor<'a>, Vec<String>> {
    let mut known = Vec::new();
    for item in all {
        match item.get(path).and_then(|field| field.text()) {
            Some(own) if own == name => return Ok(item),
            own => known.extend(own),
        }
    }
    Err(known)
}

fn no_task(pid: u64) -> Error {
    let mut pids: Vec<u64> = names_in("/proc".as_ref()).filter_map(|name| name.parse().ok()).collect();
    pids.sort_by_key(|other| other.abs_diff(pid));
    let near = pids.iter().take(3).map(|&pid| format!("{pid} ({})", procfs::comm(Tid(pid as i32))));
    Error::new(format!("there is no task {pid}"))
        .with_kind(ErrorKind::NoSuchProcess)
        .with_hint(format!("the nearest are {}; `pidof NAME` finds one", near.collect::<Vec<_>>().join(", ")))
}

/// The pid of `task` in the pid namespace that has this inode number.
fn pid_in(task: &Cursor, namespace: u64) -> Option<u64> {
    let pid = task.get("thread_pid")?.follow()?;
    let mut upids =
        (0..=pid.get("level")?.number()?.min(32)).filter_map(|level| pid.get("numbers")?.element(level));
    let is_wanted = |upid: &Cursor| upid.get("ns.ns.inum").and_then(|inum| inum.number()) == Some(namespace);
    upids.find(is_wanted)?.get("nr")?.number()
}

impl<'a> LiveKernel<'a> {
    /// The `task_struct` of the thread `id`, as tripline's pid namespace numbers it.
    pub fn task(self, id: u64) -> Result<Cursor<'a>> {
        const ATTEMPTS: usize = 5;
        let first = self.variable("init_task", "task_struct")?;
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
        let walk = |pid: u64| {
            let mut processes = first.get("tasks")?.list("task_struct", "tasks");
            let process = processes.find(|task| pid_in(task, namespace) == Some(pid))?;
            let mut threads = process.get("signal.thread_head")?.list("task_struct", "thread_node");
            threads.find(|thread| pid_in(thread, namespace) == Some(id))
        };
        // If a task exits while the walk is passing through it, the rest of the list is lost, so the walk is
        // retried.
        for _ in 0..ATTEMPTS {
            let pid =
                i32::try_from(id).ok().and_then(|tid| procfs::pid_of(Tid(tid))).ok_or_else(|| no_task(id))?;
            if let Some(task) = walk(pid.0 as u64) {
                return Ok(task);
            }
        }
        Err(unexpected("task_struct"))
    }

    pub fn own_task(self) -> Result<Cursor<'a>> {
        self.task(procfs::own_tid().0 as u64)
    }

    /// The `struct file` that task `pid` has open as `fd`.
    pub fn file(self, pid: u64, fd: u64) -> Result<Cursor<'a>> {
        let task = self.task(pid)?;
        let open = || {
            let table = task.get("files.fdt")?;
            if fd < table.get("max_fds")?.number()? { table.get("fd")?.element(fd)?.follow() } else { None }
        };
        open().ok_or_else(|| {
            let known = names_in(format!("/proc/{pid}/fd").as_ref()).collect();
            no_such(&format!("file that task {pid} has open as"), &fd.to_string(), known)
        })
    }

    /// The inode of `path`, found by opening the path and looking the descriptor up in tripline's own task. The
    /// descriptor is closed again, since it would keep the file system from being unmounted.
    pub fn inode(self, path: &str) -> Result<Cursor<'a>> {
        let opened = std::fs::File::options().read(true).custom_flags(libc::O_PATH).open(path);
        let opened = opened.map_err(|error| {
            let missing = Path::new(path)
                .ancestors()
                .take_while(|prefix| !prefix.exists())
                .last()
                .unwrap_or(path.as_ref());
            let folder = missing.parent().unwrap_or("/".as_ref());
            let listed = if folder.as_os_str().is_empty() { ".".as_ref() } else { folder };
            let known = names_in(listed).map(|name| folder.join(name).to_string_lossy().into_owned());
            match error.kind() {
                std::io::ErrorKind::NotFound => no_such("file", &missing.to_string_lossy(), known.collect()),
                _ => Error::new(format!("cannot open {path}: {error}")).with_hint("check the path"),
            }
        })?;
        let file = self.file(procfs::own_tid().0 as u64, opened.as_raw_fd() as u64)?;
        file.get("f_inode").and_then(|inode| inode.follow()).ok_or_else(|| unexpected("file"))
    }

    /// The `net_device` with this name in tripline's network namespace.
    pub fn netdev(self, name: &str) -> Result<Cursor<'a>> {
        let devices =
            self.own_task()?.get("nsproxy.net_ns.dev_base_head").ok_or_else(|| unexpected("net"))?;
        named(devices.list("net_device", "dev_list"), "name", name)
            .map_err(|known| no_such("network device", name, known))
    }

    /// The `struct module` of a loaded module.
    pub fn module(self, name: &str) -> Result<Cursor<'a>> {
        let all = self.variable("modules", "list_head")?;
        let name = name.trim_end_matches(".ko").replace('-', "_");
        let found = named(all.list("module", "list"), "name", &name).map_err(|known| {
            // A name that resembles no loaded module's may belong to a module that is loaded later.
            let is_misspelt = did_you_mean(&name, &known).is_some();
            let error = no_such("loaded module", &name, known);
            if is_misspelt { error } else { error.with_kind(ErrorKind::UnknownOrigin) }
        })?;
        self.scope.lookup().modules(Some(&name))?.first().inspect(|module| self.scope.found_in(module));
        Ok(found)
    }

    /// The `pci_dev` at an address such as `0000:00:01.0`. The domain may be left out, as `lspci` does.
    pub fn pci(self, name: &str) -> Result<Cursor<'a>> {
        let mut buses: Vec<_> =
            self.variable("pci_root_buses", "list_head")?.list("pci_bus", "node").collect();
        let mut devices = Vec::new();
        for _ in 0..MAX_BUSES {
            let Some(bus) = buses.pop() else { break };
            devices.extend(bus.get("devices").iter().flat_map(|head| head.list("pci_dev", "bus_list")));
            buses.extend(bus.get("children").iter().flat_map(|head| head.list("pci_bus", "node")));
        }
        let domain = if name.matches(':').count() == 1 { "0000:" } else { "" };
        let name = format!("{domain}{}", name.to_lowercase());
        named(devices.into_iter(), "dev.kobj.name", &name)
            .map_err(|known| no_such("PCI device", &name, known))
    }
}
