//! Finds separate debug files, in the places where distributions put them.

use super::{Elf, Root};
use crate::model::{Activity, Error, Result};
use crate::sys::Blob;
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";

/// Where to look for files, and where to leave word of what was wrong with them.
#[derive(Clone, Default)]
pub struct Search {
    pub root: Root,
    /// Given by the user, so they are in tripline's own root.
    pub debug_dirs: Rc<[PathBuf]>,
    pub activity: Activity,
    warnings: Rc<RefCell<Vec<Error>>>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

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

    /// The first of `candidates` that is an ELF file and that `belongs` accepts.
    pub fn first_match(
        &self,
        candidates: impl IntoIterator<Item = (Root, PathBuf)>,
        owner: &str,
        belongs: impl Fn(&Elf) -> bool,
    ) -> Option<(Elf, PathBuf)> {
        let mut tried = Vec::new();
        candidates.into_iter().find_map(|(root, path)| {
            if tried.contains(&(root.is_own(), path.clone())) {
                return None;
            }
            tried.push((root.is_own(), path.clone()));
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

    /// Paths under `--debug-dir`, then under the system's debug folder.
    pub fn in_debug_dirs(&self, path: &Path) -> Vec<(Root, PathBuf)> {
        let given = self.debug_dirs.iter().map(|dir| (Root::default(), under(dir, path)));
        let system =
            [self.root.clone(), Root::default()].map(|root| (root, under(SYSTEM_DEBUG_DIR.as_ref(), path)));
        given.chain(system).collect()
    }

    pub fn by_build_id(&self, id: &[u8]) -> Vec<(Root, PathBuf)> {
        let Some((first, rest)) = id.split_first() else { return Vec::new() };
        self.in_debug_dirs(format!(".build-id/{first:02x}/{}.debug", hex(rest)).as_ref())
    }

    /// Asks the user's debuginfod servers, and only when the iterator gets that far.
    pub fn by_debuginfod(&self, id: Option<&[u8]>, owner: &str) -> impl Iterator<Item = (Root, PathBuf)> {
        let configured = std::env::var("DEBUGINFOD_URLS").is_ok_and(|urls| !urls.trim().is_empty());
        id.filter(|_| configured).into_iter().filter_map(move |id| {
            let mut find = Command::new("debuginfod-find");
            find.args(["debuginfo", &hex(id)]).stdin(Stdio::null()).stderr(Stdio::null());
            let output = self.activity.during(format!("asking debuginfod for {owner}"), || find.output());
            let missing = Error::new("DEBUGINFOD_URLS is set, but debuginfod-find cannot be run");
            let output =
                output.inspect_err(|_| self.warn(missing.with_hint("install debuginfod's client"))).ok()?;
            let path = String::from_utf8(output.stdout).ok().filter(|_| output.status.success())?;
            Some((Root::default(), path.trim_end().into()))
        })
    }

    /// The file that holds the debug information stripped from `elf`.
    pub(super) fn companion(&self, elf: &Elf, path: &Path, owner: &str) -> Option<(Elf, PathBuf)> {
        let (id, link) = (elf.build_id.as_deref(), elf.debug_link());
        let mut candidates = id.map(|id| self.by_build_id(id)).unwrap_or_default();
        let dir = path.parent().unwrap_or(path);
        if let Some(name) = link.as_ref().and_then(|(name, _)| Path::new(name).file_name()) {
            let beside = [dir.join(name), dir.join(".debug").join(name)];
            candidates.extend(
                beside.into_iter().filter(|found| found != path).map(|found| (self.root.clone(), found)),
            );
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
        self.first_match(candidates.into_iter().chain(self.by_debuginfod(id, owner)), owner, belongs)
    }

    /// The file that dwz made to hold what several debug files share.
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
        let candidates = candidates.into_iter().chain(self.by_debuginfod(Some(&id), owner));
        let found = self.first_match(candidates, owner, |found| found.build_id.as_ref() == Some(&id));
        if found.is_none() {
            self.warn_missing(&link, owner);
        }
        found.map(|(elf, _)| elf)
    }

    /// Where the compiler's `.dwo` file, or a `.dwp` package, of this path may be now.
    pub(super) fn split_candidates(&self, written: &Path, owner_path: &Path) -> Vec<(Root, PathBuf)> {
        let name = Path::new(written.file_name().unwrap_or_default());
        let beside =
            [written.to_owned(), owner_path.with_file_name(name)].map(|path| (self.root.clone(), path));
        beside.into_iter().chain(self.in_debug_dirs(name)).collect()
    }

    pub(super) fn warn_missing(&self, file: &str, owner: &str) {
        let warning = Error::new(format!("{file}, which holds debug information of {owner}, is missing"));
        self.warn(
            warning.with_hint("name its folder with --debug-dir; until then sizes come from ELF symbols"),
        );
    }
}
