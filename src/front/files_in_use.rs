//! The files that no log, picture or core may be written over.
//!
//! The caller lists what tripline and its target read. Files are compared by device and inode, so
//! a hard link or a symbolic link changes nothing. Libraries and debug files cannot be listed,
//! because they are found only as the target runs. One rule covers them all: an ELF file is never
//! replaced, unless it is a core.

use crate::model::{Error, Pid, Result};
use crate::session::Target;
use crate::target::{Selection, procfs};
use object::Endianness;
use object::elf::{ELFMAG, ET_CORE, FileHeader32};
use object::read::elf::FileHeader;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What tells one file from another, whichever path leads to it.
#[derive(Clone, PartialEq, Eq)]
enum Identity {
    /// The file exists.
    Existing { device: u64, inode: u64 },
    /// The file does not exist yet, and would be created at this canonical path.
    Future(PathBuf),
}

impl Identity {
    /// `None` for a device, a pipe or a folder, which have no contents to lose.
    fn of(path: &Path) -> Option<Self> {
        match path.metadata() {
            Ok(file) => file.is_file().then(|| Self::Existing { device: file.dev(), inode: file.ino() }),
            Err(_) => link_chain(path).last().map(Self::Future),
        }
    }
}

/// `path`, and then each path that it leads to as a symbolic link. The folder of each is canonical.
pub fn link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    const MAX_LINKS: usize = 40;
    let in_canonical_folder = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    let follow = move |link: &PathBuf| in_canonical_folder(&link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(in_canonical_folder(path), follow).take(MAX_LINKS)
}

/// Whether `path` is a program, a library, an object file or a debug file.
fn is_compiler_output(path: &Path) -> bool {
    // The fields up to the type are the same in 32-bit and 64-bit files.
    let mut bytes = [0; size_of::<FileHeader32<Endianness>>()];
    if !path.is_file() || File::open(path).and_then(|mut file| file.read_exact(&mut bytes)).is_err() {
        return false;
    }
    object::from_bytes::<FileHeader32<Endianness>>(&bytes).is_ok_and(|(header, _)| {
        header.e_ident.magic == ELFMAG && header.endian().is_ok_and(|order| header.e_type(order) != ET_CORE)
    })
}

/// The parts of an argument that may name a file. This is a heuristic for `--input=FILE`, `-iFILE`,
/// `@FILE`, lists, and the words of a shell's command. A wrong match costs only a refusal.
fn names_inside(argument: &[u8]) -> impl Iterator<Item = &[u8]> {
    let after_equals = argument.splitn(2, |&byte| byte == b'=').skip(1);
    let quoted = argument.split(|byte| b"'\"".contains(byte));
    let words = argument.split(|byte| b" \t\n'\"`<>|&;()=,:@".contains(byte));
    let after_flag = words.clone().chain([argument]).filter_map(|word| word.strip_prefix(b"-")?.get(1..));
    after_equals.chain(quoted).chain(words).chain(after_flag)
}

/// A list of files that must not be overwritten.
#[derive(Clone, Default)]
pub struct FilesInUse {
    /// Each file, with the words for it in an error.
    files: Vec<(Identity, String)>,
}

impl FilesInUse {
    /// `what` completes the sentence "writing FILE would destroy ...".
    pub fn add(&mut self, path: &Path, what: impl Into<String>) {
        self.files.extend(Identity::of(path).map(|identity| (identity, what.into())));
    }

    /// Adds the files that an argument of the launched command names.
    pub fn add_argument(&mut self, argument: &OsStr) {
        const WHAT: &str = "a file that the command's arguments name";
        self.add(argument.as_ref(), WHAT);
        for name in names_inside(argument.as_bytes()) {
            let path = Path::new(OsStr::from_bytes(name));
            if path.is_file() {
                self.add(path, WHAT);
            }
        }
    }

    /// Adds the files that the shell has opened for reading, as with `<FILE`.
    pub fn add_redirected_input(&mut self) {
        self.add(Path::new("/proc/self/fd/0"), "the file on standard input");
        for link in descriptors(procfs::own_pid()) {
            // The link's own mode shows how the file was opened.
            if link.symlink_metadata().is_ok_and(|link| link.mode() & libc::S_IRUSR != 0) {
                self.add(&link, "a file that was opened for tripline to read");
            }
        }
    }

    /// Adds the files that a running process has mapped or open.
    pub fn add_process(&mut self, pid: Pid) {
        let Some(tid) = procfs::live_thread(pid) else { return };
        let mut mappings = procfs::mappings(tid).unwrap_or_default();
        mappings.dedup_by_key(|mapping| mapping.file);
        for mapping in mappings.iter().filter(|mapping| mapping.has_file()) {
            let what = format!("a file that process {pid} has mapped");
            // The device and inode find a file that has lost its name. The path is for overlayfs and
            // btrfs, where `maps` and `stat` give different devices.
            let device = libc::makedev((mapping.file.device >> 32) as u32, mapping.file.device as u32);
            self.files.push((Identity::Existing { device, inode: mapping.file.inode }, what.clone()));
            let mut path = std::ffi::OsString::from(format!("/proc/{tid}/root"));
            path.push(&mapping.path);
            self.add(path.as_ref(), what);
        }
        for link in descriptors(Pid(tid.0)) {
            self.add(&link, format!("a file that process {pid} has open"));
        }
    }

    /// Adds the files of every process that `target` attaches to. A target that does not exist is
    /// left for the session to report.
    pub fn add_attached(&mut self, target: &Target) {
        let selection = match target {
            Target::Attach(pid) => Selection::of_ids(&[*pid], false),
            Target::Processes { pids, children } => Selection::of_ids(pids, *children),
            Target::Cgroup(path) => Selection::of_cgroup(path),
            Target::Launch(_) | Target::Kernel(_) | Target::Replay(_) => return,
        };
        for pid in selection.map(|selection| selection.processes()).unwrap_or_default() {
            self.add_process(pid);
        }
    }

    /// Refuses an output that would replace one of the files, or an ELF file that is no core.
    pub fn check(&self, output: &Path) -> Result<()> {
        self.check_listed(output)?;
        if is_compiler_output(output) {
            return Err(would_destroy(output, "a program, a library or a debug file"));
        }
        Ok(())
    }

    /// Refuses only an output that would replace one of the files that were added.
    pub fn check_listed(&self, output: &Path) -> Result<()> {
        let identity = Identity::of(output);
        match self.files.iter().find(|(used, _)| Some(used) == identity.as_ref()) {
            Some((_, what)) => Err(would_destroy(output, what)),
            None => Ok(()),
        }
    }
}

fn would_destroy(output: &Path, what: &str) -> Error {
    Error::new(format!("writing {} would destroy {what}", output.display())).with_hint("choose another path")
}

/// Whether two paths lead to one regular file, or will once it is created.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    Identity::of(a).is_some_and(|identity| Some(identity) == Identity::of(b))
}

/// The links in `/proc/PID/fd`.
fn descriptors(pid: Pid) -> Vec<PathBuf> {
    fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect()
}
