//! Opens the files of a saved log for `tripline report`.
//!
//! A log may have been rotated into several files, as `log log.1 log.2.gz`. This module puts them oldest
//! first, names any that the numbering shows to be missing, decompresses them, and reports how far the
//! reading has come. It goes by the names alone. Whether the contents fit together is checked by the log's
//! reader.

use crate::cli::files::is_standard;
use crate::model::{Activity, Error, Result};
use crate::report::Piece;
use std::cell::Cell;
use std::cmp::Reverse;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// What messages call the log that consists of `paths`.
pub fn name_of(paths: &[PathBuf]) -> String {
    let name =
        |path: &PathBuf| if is_standard(path) { "standard input".into() } else { path.display().to_string() };
    paths.iter().map(name).collect::<Vec<_>>().join(", ")
}

/// The name of the newest file, if `paths` are that file and others that add a suffix to its name.
///
/// This is a heuristic for logrotate's naming. Files that do not follow it are read in the order given.
fn current_name(paths: &[PathBuf]) -> Option<&str> {
    let names = paths.iter().map(|path| Some(path.to_str()?.trim_end_matches(".gz")));
    let names: Vec<&str> = names.collect::<Option<_>>()?;
    let shortest = *names.iter().min_by_key(|name| name.len())?;
    // `log.10` is not a rotation of `log.1`.
    let is_rotated = |name: &&str| {
        name.strip_prefix(shortest).is_some_and(|suffix| !suffix.starts_with(|c: char| c.is_ascii_digit()))
    };
    if names.iter().all(is_rotated) { Some(shortest) } else { None }
}

/// What rotation has added to the `current` name, apart from `.gz`.
fn suffix<'a>(path: &'a Path, current: &str) -> &'a str {
    path.to_str().and_then(|name| name.strip_prefix(current)).unwrap_or_default().trim_end_matches(".gz")
}

/// How many rotations ago a file with this suffix was the current one. logrotate counts upwards into the
/// past.
fn age(suffix: &str) -> Option<u16> {
    if suffix.is_empty() { Some(0) } else { suffix.strip_prefix('.')?.parse().ok() }
}

/// Opens the files of a log. Rotated files come oldest first, and any others in the order given.
pub fn open_pieces<'a>(paths: &[PathBuf], name: &'a str, activity: &'a Activity) -> Result<Vec<Piece<'a>>> {
    let (current, mut ordered) = (current_name(paths), Vec::from_iter(paths));
    if let Some(current) = current {
        // A suffix that is no number is a date, which sorts as text.
        ordered.sort_by_key(|path| {
            let suffix = suffix(path, current);
            (suffix.is_empty(), Reverse(age(suffix)), suffix)
        });
    }
    let progress = Rc::new(Progress { name, activity, size: Cell::new(Some(0)), done: Cell::new(0) });
    let (mut pieces, mut previous_age) = (Vec::new(), None);
    for path in ordered {
        if let Some(current) = current {
            let age = age(suffix(path, current));
            if let Some((age, previous)) = age.zip(std::mem::replace(&mut previous_age, age))
                && previous - age > 1
            {
                pieces.push(Piece::Absent(format!("{current}.{}", age + 1)));
            }
        }
        pieces.push(Piece::Present(open(path, &progress)?));
    }
    Ok(pieces)
}

fn open<'a>(path: &Path, progress: &Rc<Progress<'a>>) -> Result<Box<dyn Read + 'a>> {
    let stdin = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let file = if is_standard(path) { stdin() } else { File::open(path) }.map_err(|error| {
        let error = Error::new(format!("cannot read {}: {error}", path.display()));
        error.with_hint("give a log made with --json")
    })?;
    let size = file.metadata().ok().filter(Metadata::is_file).map(|metadata| metadata.len());
    progress.size.set(progress.size.get().zip(size).map(|(sum, size)| sum + size));
    let file = CountedFile { file, progress: progress.clone() };
    let is_gzip = path.extension().is_some_and(|extension| extension == "gz");
    Ok(if is_gzip { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// How much of all the files has been read.
struct Progress<'a> {
    name: &'a str,
    activity: &'a Activity,
    /// The total size of the files as they are on disk. It is `None` if one of them is a pipe.
    size: Cell<Option<u64>>,
    done: Cell<u64>,
}

/// A file that updates the progress line as it is read.
struct CountedFile<'a> {
    file: File,
    progress: Rc<Progress<'a>>,
}

impl Read for CountedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Progress { name, activity, size, done } = &*self.progress;
        let amount = match size.get().and_then(|size| (done.get() * 100).checked_div(size)) {
            Some(percent) => format!("{}%", percent.min(100)),
            None => format!("{} MB", done.get() / 1_000_000),
        };
        activity.update(format!("reading {name}: {amount}"));
        let len = self.file.read(buffer)?;
        done.set(done.get() + len as u64);
        Ok(len)
    }
}
