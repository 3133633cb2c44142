//! `report`: reads a log once, and writes the table and whichever pictures were asked for.

use super::args::ReportArgs;
use crate::model::{Activity, Error, Event, Record, Result};
use crate::report::{Log, TraceWriter, folded_stacks, page};
use crate::session::Output;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::new(format!("cannot write {}: {error}", path.display())).with_hint("choose another path")
}

fn create(path: &Path) -> Result<BufWriter<Box<dyn Write>>> {
    let file = if is_standard(path) {
        Box::new(io::stdout()) as Box<dyn Write>
    } else {
        Box::new(File::create(path).map_err(|e| unwritable(path, &e))?)
    };
    Ok(BufWriter::new(file))
}

/// A reader that goes away is no failure.
fn written(path: &Path, result: io::Result<()>) -> Result<()> {
    result.or_else(|error| {
        if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(unwritable(path, &error)) }
    })
}

impl ReportArgs {
    fn pictures(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.html, &self.folded, &self.trace].into_iter().flatten()
    }

    /// Checked before anything is opened for writing.
    pub fn check_paths(&self) -> Result<()> {
        let identity = |path: &Path| std::fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        match self
            .pictures()
            .chain(&self.output.output)
            .find(|path| identity(path).is_some() && identity(path) == identity(&self.log))
        {
            Some(path) => Err(Error::new(format!("writing {} would destroy the log", path.display()))
                .with_hint("choose another path")),
            None => Ok(()),
        }
    }
}

pub fn run(args: &ReportArgs, activity: &Activity, out: &mut Output) -> Result<()> {
    let name = if is_standard(&args.log) { "standard input".into() } else { args.log.display().to_string() };
    let unreadable =
        |error| Error::new(format!("cannot read {name}: {error}")).with_hint("give a log made with --json");
    let input: Box<dyn Read> = if is_standard(&args.log) {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(&args.log).map_err(unreadable)?)
    };
    let mut trace = args.trace.as_deref().map(create).transpose()?.map(TraceWriter::new);
    let read = || {
        Log::read(BufReader::with_capacity(1 << 20, input), &name, |hit, stack| {
            trace.iter_mut().for_each(|trace| trace.hit(hit, stack))
        })
    };
    let log = activity.during(format!("reading {name}"), read)?;
    trace.zip(args.trace.as_ref()).map(|(trace, path)| written(path, trace.finish())).transpose()?;
    let texts = [
        args.html.as_ref().map(|path| (path, page(&log, &name))),
        args.folded.as_ref().map(|path| (path, folded_stacks(&log.summary))),
    ];
    for (path, text) in texts.into_iter().flatten() {
        let mut file = create(path)?;
        written(path, file.write_all(text.as_bytes()).and_then(|()| file.flush()))?;
    }
    log.warnings.into_iter().for_each(|warning| out.push(Record::Event(Event::Warning(warning))));
    if !args.pictures().any(|path| is_standard(path)) {
        out.push(Record::Event(Event::Summary(log.summary)));
    }
    Ok(())
}
