//! `report`: reads a log once, and writes the table and whichever pictures were asked for.

use super::args::ReportArgs;
use super::files::is_standard;
use super::job;
use super::log_files::{LogFiles, name_of};
use super::printer::Printer;
use crate::model::{Activity, Error, Event, Result};
use crate::report::{Log, TraceWriter, folded_stacks, page};
use crate::session::Output;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;

const BUFFER_BYTES: usize = 1 << 20;

/// A picture's file. A reader that goes away is no failure.
struct Picture(File);

impl Picture {
    fn create(path: &Path) -> io::Result<BufWriter<Self>> {
        let file = if is_standard(path) {
            io::stdout().as_fd().try_clone_to_owned()?.into()
        } else {
            File::create(path)?
        };
        Ok(BufWriter::with_capacity(BUFFER_BYTES, Self(file)))
    }
}

impl Write for Picture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(bytes.len()),
            result => result,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn writing<T>(path: &Path, work: impl FnOnce() -> io::Result<T>) -> Result<T> {
    work().map_err(|error| {
        Error::new(format!("cannot write {}: {error}", path.display())).with_hint("choose another path")
    })
}

pub fn report(args: &ReportArgs) -> Result<i32> {
    let activity = Activity::default();
    Ok(job::answer(Printer::open(&args.output, false, &activity, None)?, |out| {
        write_all(args, &activity, out)
    }))
}

fn write_all(args: &ReportArgs, activity: &Activity, out: &mut Output) -> Result<()> {
    let name = name_of(&args.logs);
    let mut log = activity.during(format!("reading {name}"), || read(args, &name, activity))?;
    if log.lacks_single_hits() && (args.html.is_some() || args.trace.is_some()) {
        let warning = Error::new(format!("{name} has only counts, so the pictures show no single hits"));
        log.warnings.push(warning.with_hint("make the log without --summary and --count"));
    }
    let texts = [
        args.html.as_ref().map(|path| (path, page(&log, &name))),
        args.folded.as_ref().map(|path| (path, folded_stacks(&log.summary))),
    ];
    for (path, text) in texts.into_iter().flatten() {
        writing(path, || {
            let mut file = Picture::create(path)?;
            file.write_all(text.as_bytes()).and_then(|()| file.flush())
        })?;
    }
    let has_totals = !log.has_only_chains();
    for warning in log.warnings {
        out.event(Event::Warning(warning));
    }
    if ![&args.html, &args.folded, &args.trace].into_iter().flatten().any(|path| is_standard(path)) {
        log.chains.into_iter().for_each(|record| out.push(record));
        has_totals.then(|| out.event(Event::Summary(log.summary)));
    }
    Ok(())
}

/// Writes the trace as it goes.
fn read(args: &ReportArgs, name: &str, activity: &Activity) -> Result<Log> {
    let input = BufReader::with_capacity(BUFFER_BYTES, LogFiles::open(&args.logs, name, activity)?);
    let Some(path) = &args.trace else { return Log::read(input, name, |_, _, _| Ok(())) };
    // Made at the first record, so that nothing is overwritten for what turns out to be no log.
    let mut trace = None;
    let log = Log::read(input, name, |line, time_ns, stack| {
        writing(path, || match &mut trace {
            Some(trace) => TraceWriter::write(trace, line, time_ns, stack),
            None => trace.insert(TraceWriter::new(Picture::create(path)?)?).write(line, time_ns, stack),
        })
    })?;
    writing(path, || trace.map_or(Ok(()), TraceWriter::finish))?;
    Ok(log)
}
