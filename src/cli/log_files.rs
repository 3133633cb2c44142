//! The files of a saved log, read as one: oldest first, unpacked, and with word of how far that has come.

use super::files::is_standard;
use crate::model::{Activity, Error, Result};
use std::cmp::Reverse;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::PathBuf;

pub struct LogFiles<'a> {
    files: VecDeque<Box<dyn Read>>,
    name: &'a str,
    activity: &'a Activity,
    /// `None` if some is a pipe, or packed.
    size: Option<u64>,
    done: u64,
}

pub fn name_of(paths: &[PathBuf]) -> String {
    let name =
        |path: &PathBuf| if is_standard(path) { "standard input".into() } else { path.display().to_string() };
    paths.iter().map(name).collect::<Vec<_>>().join(", ")
}

/// A shell lists `log log.1 log.2` with the newest first. Any other names stay in the order given.
fn oldest_first(paths: &[PathBuf]) -> Vec<&PathBuf> {
    let (mut ordered, newest): (Vec<_>, _) = (paths.iter().collect(), paths[0].to_string_lossy());
    let suffix =
        |path: &PathBuf| Some(path.to_str()?.strip_prefix(&*newest)?.trim_end_matches(".gz").to_owned());
    if paths.iter().all(|path| suffix(path).is_some()) {
        // logrotate counts upwards into the past, or else adds the date.
        ordered.sort_by_key(|path| {
            let suffix = suffix(path).unwrap_or_default();
            (
                suffix.is_empty(),
                Reverse(suffix.strip_prefix('.').and_then(|it| it.parse::<u16>().ok())),
                suffix,
            )
        });
    }
    ordered
}

impl<'a> LogFiles<'a> {
    pub fn open(paths: &[PathBuf], name: &'a str, activity: &'a Activity) -> Result<Self> {
        let mut all = Self { files: VecDeque::new(), name, activity, size: Some(0), done: 0 };
        for path in oldest_first(paths) {
            let file = if is_standard(path) {
                io::stdin().as_fd().try_clone_to_owned().map(File::from)
            } else {
                File::open(path)
            };
            let file = file.map_err(|error| {
                Error::new(format!("cannot read {}: {error}", path.display()))
                    .with_hint("give a log made with --json")
            })?;
            let is_packed = path.extension().is_some_and(|extension| extension == "gz");
            let size = file.metadata().ok().filter(|it| it.is_file() && !is_packed).map(|it| it.len());
            all.size = all.size.zip(size).map(|(sum, size)| sum + size);
            // A file that ends in the middle of a line must not take the next one's first record with it.
            if !all.files.is_empty() {
                all.files.push_back(Box::new(&b"\n"[..]));
            }
            all.files.push_back(if is_packed {
                Box::new(flate2::read::MultiGzDecoder::new(file))
            } else {
                Box::new(file)
            });
        }
        Ok(all)
    }
}

impl Read for LogFiles<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let progress = match self.size.and_then(|size| (self.done * 100).checked_div(size)) {
            Some(percent) => format!("{}%", percent.min(100)),
            None => format!("{} MB", self.done / 1_000_000),
        };
        self.activity.update(format!("reading {}: {progress}", self.name));
        while let Some(file) = self.files.front_mut() {
            match file.read(buffer)? {
                0 => drop(self.files.pop_front()),
                len => {
                    self.done += len as u64;
                    return Ok(len);
                }
            }
        }
        Ok(0)
    }
}
