//! Finds separate debug files, in the places where gdb looks and where distributions put them.
//!
//! A file is looked for by its build ID, then by its `.gnu_debuglink` name, and last through debuginfod. The
//! same folders are searched for dwz's shared files and for split DWARF. A candidate is used only if it is
//! from the same build. Problems become warnings, which callers must collect with [`Search::take_warnings`].
//!
//! Throughout, `owner` is the name of the executable or library whose debug file is wanted.

use super::{Elf, Root};
use crate::model::{Activity, Error, Result};
use crate::sys::Blob;
use rustc_hash::FxHashSet;
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";

/// A path to try, and the root directory in which to open it.
type Candidate = (Root, PathBuf);

/// Where to look for debug files. All clones share one list of warnings.
#[derive(Clone, Default)]
pub struct Search {
    /// The root directory of the process whose files are being read.
    pub root: Root,
    /// The folders from `--debug-dir`. The user gave them, so they are in tripline's own root.
    pub debug_dirs: Rc<[PathBuf]>,
    /// Shows progress to the user during slow work.
    pub activity: Activity,
    warnings: Rc<RefCell<Vec<Error>>>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Appends `path` to `dir`, even if `path` is absolute.
fn under(dir: &Path, path: &Path) -> PathBuf {
    dir.join(path.strip_prefix("/").unwrap_or(path))
}

impl Search {
    pub fn new(debug_dirs: &[PathBuf], activity: Activity) -> Self {
        Self { debug_dirs: debug_dirs.into(), activity, ..Self::default() }
    }

    pub fn in_root(&self, root: Root) -> Self {
        Self { root, ..self.clone() }
    }

    pub fn warn(&self, warning: Error) {
        self.warnings.borrow_mut().push(warning);
    }

    pub fn take_warnings(&self) -> Vec<Error> {
        self.warnings.take()
    }

    /// Opens a file that the user named.
    pub fn open_elf(path: &Path) -> Result<Elf> {
        let data = Root::default().open(path).and_then(|file| Blob::map(&file));
        data.map_err(|error| Error::new(error.to_string())).and_then(Elf::parse).map_err(|error| {
            Error::new(format!("cannot read {}: {error}", path.display()))
                .with_hint("give the path of a whole ELF executable, library or kernel image")
        })
    }

    /// The first of `candidates` that is an ELF file and that `belongs` accepts. A candidate that exists but
    /// is rejected gets a warning.
    pub fn first_match(
        &self,
        candidates: impl IntoIterator<Item = Candidate>,
        owner: &str,
        belongs: impl Fn(&Elf) -> bool,
    ) -> Option<(Elf, PathBuf)> {
        let mut tried = FxHashSet::default();
        candidates.into_iter().find_map(|(root, path)| {
            if !tried.insert((root.is_own(), path.clone())) {
                return None;
            }
            let why = match Elf::parse(Blob::map(&root.open(&path).ok()?).ok()?) {
                Ok(elf) if belongs(&elf) => return Some((elf, path)),
                Ok(_) => format!("its build ID or checksum shows that it is not from this build of {owner}"),
                Err(error) => error.to_string(),
            };
            let warning = Error::new(format!("{} is not used: {why}", path.display()));
            self.warn(warning.with_hint(format!("install the debug file that was made with {owner}")));
            None
        })
    }

    /// The candidates for `path` under each `--debug-dir`, and then under `/usr/lib/debug` in the target's
    /// root and in tripline's.
    pub fn in_debug_dirs(&self, path: &Path) -> Vec<Candidate> {
        let given = self.debug_dirs.iter().map(|dir| (Root::default(), under(dir, path)));
        let system =
            [self.root.clone(), Root::default()].map(|root| (root, under(SYSTEM_DEBUG_DIR.as_ref(), path)));
        given.chain(system).collect()
    }

    pub fn by_build_id(&self, id: &[u8]) -> Vec<Candidate> {
        let Some((first, rest)) = id.split_first() else { return Vec::new() };
        self.in_debug_dirs(format!(".build-id/{first:02x}/{}.debug", hex(rest)).as_ref())
    }

    /// Downloads a debug file with `debuginfod-find`, if the user has set `DEBUGINFOD_URLS`.
    fn download(&self, build_id: &[u8], owner: &str) -> Option<Candidate> {
        if std::env::var("DEBUGINFOD_URLS").ok()?.trim().is_empty() {
            return None;
        }
        let mut find = Command::new("debuginfod-find");
        find.args(["debuginfo", &hex(build_id)]).stdin(Stdio::null()).stderr(Stdio::null());
        let Ok(output) = self.activity.during(format!("asking debuginfod for {owner}"), || find.output())
        else {
            let missing = Error::new("DEBUGINFOD_URLS is set, but debuginfod-find cannot be run");
            self.warn(missing.with_hint("install debuginfod's client"));
            return None;
        };
        let path = str::from_utf8(&output.stdout).ok()?.trim_end();
        if output.status.success() { Some((Root::default(), path.into())) } else { None }
    }

    /// Finds the file that holds the debug information that was stripped from `elf`, which is at `path`.
    pub(super) fn separate_debug_file(&self, elf: &Elf, path: &Path, owner: &str) -> Option<(Elf, PathBuf)> {
        let (id, link) = (elf.build_id.as_deref(), elf.debug_link());
        let mut candidates = id.map(|id| self.by_build_id(id)).unwrap_or_default();
        let dir = path.parent().unwrap_or(path);
        if let Some(name) = link.as_ref().and_then(|(name, _)| Path::new(name).file_name()) {
            let beside = [dir.join(name), dir.join(".debug").join(name)];
            let others = beside.into_iter().filter(|found| found != path);
            candidates.extend(others.map(|found| (self.root.clone(), found)));
            candidates.extend(self.in_debug_dirs(&dir.join(name)));
            candidates.extend(self.in_debug_dirs(name.as_ref()));
        }
        if id.is_some() {
            candidates.extend(self.in_debug_dirs(format!("{owner}.debug").as_ref()));
            candidates.extend(self.in_debug_dirs(format!("{}.debug", path.display()).as_ref()));
        }
        let belongs = |found: &Elf| match id {
            Some(id) => found.build_id.as_deref() == Some(id),
            None => link.as_ref().is_some_and(|&(_, crc)| crc32fast::hash(found.bytes()) == crc),
        };
        // The iterator is lazy, so debuginfod is asked only if no local file fits.
        let downloaded = id.into_iter().filter_map(|id| self.download(id, owner));
        self.first_match(candidates.into_iter().chain(downloaded), owner, belongs)
    }

    /// Finds the file that `.gnu_debugaltlink` names, to which dwz has moved what several debug files share.
    pub(super) fn supplement(&self, debug: &Elf, debug_path: &Path, owner: &str) -> Option<Elf> {
        let (link, id) = debug.alternate_link()?;
        let real = std::fs::canonicalize(debug_path).unwrap_or_else(|_| debug_path.to_owned());
        let linked = real.parent().unwrap_or(&real).join(&link);
        let mut candidates = self.by_build_id(&id);
        candidates.extend([(self.root.clone(), linked.clone()), (Root::default(), linked)]);
        let relative = Path::new(&link).strip_prefix(SYSTEM_DEBUG_DIR).unwrap_or(link.as_ref());
        candidates.extend(self.in_debug_dirs(relative));
        candidates
            .extend(relative.file_name().into_iter().flat_map(|name| self.in_debug_dirs(name.as_ref())));
        let candidates =
            candidates.into_iter().chain([&id].into_iter().filter_map(|id| self.download(id, owner)));
        let found = self.first_match(candidates, owner, |found| found.build_id.as_ref() == Some(&id));
        if found.is_none() {
            self.warn_missing(&link, owner);
        }
        found.map(|(elf, _)| elf)
    }

    /// The candidates for a `.dwo` file or a `.dwp` package that the build wrote to the path `written`. The
    /// file may have been moved beside its executable, or into a debug folder.
    pub(super) fn split_candidates(&self, written: &Path, owner_path: &Path) -> Vec<Candidate> {
        let name = Path::new(written.file_name().unwrap_or_default());
        let beside =
            [written.to_owned(), owner_path.with_file_name(name)].map(|path| (self.root.clone(), path));
        beside.into_iter().chain(self.in_debug_dirs(name)).collect()
    }

    pub(super) fn warn_missing(&self, file: &str, owner: &str) {
        let warning = Error::new(format!("{file}, which holds debug information of {owner}, is missing"));
        let hint = "name its folder with --debug-dir; until then sizes come from ELF symbols";
        self.warn(warning.with_hint(hint));
    }
}
