//! The beginning of a session: choosing a method, launching or attaching, and putting the parts together.

use super::engine::{Engine, Setup};
use super::reporter::Reporter;
use super::state::RunState;
use super::{Options, Output, Session, Target};
use crate::arming::{Arming, Choice, Preferences, kernel_memory};
use crate::hits::{Filters, Hits};
use crate::model::{Error, ErrorKind, Event, GapKind, Method, Pid, Remark, Result, SpaceId, Tid};
use crate::plan::{Capabilities, Planner};
use crate::symbols::Search;
use crate::sys::signals;
use crate::target::{Guardian, Images, Machine, ProcessOptions, Processes, Tasks, Tracer, process_of};
use nix::sys::signal::Signal;

/// A target whose threads are all held, and the means to arm it.
pub struct Opened {
    pub method: Method,
    pub can: Capabilities,
    pub arming: Arming,
    pub tasks: Tasks,
    pub spaces: Vec<SpaceId>,
    /// The process, if it was launched.
    pub command: Option<Pid>,
    pub remarks: Vec<Remark>,
}

/// Launches or attaches, and leaves every thread held. `needs_names` is false when only raw
/// addresses will be watched. A failure gives the output back.
pub fn start(
    target: &Target,
    needs_names: bool,
    options: &Options,
    out: Output,
) -> Result<Session, (Error, Output)> {
    start_with(options.symbols.images(), target, needs_names, options, out)
}

/// The same, with the files that other sessions have parsed already.
pub fn start_with(
    images: Images,
    target: &Target,
    needs_names: bool,
    options: &Options,
    out: Output,
) -> Result<Session, (Error, Output)> {
    let search = images.search.clone();
    match open(target, needs_names, options, images) {
        Ok(opened) => Ok(assemble(opened, search, options, out)),
        Err(error) => Err((error, out)),
    }
}

pub fn assemble(opened: Opened, search: Search, options: &Options, mut out: Output) -> Session {
    let Opened { method, can, arming, mut tasks, spaces, command, remarks } = opened;
    log::debug!("method {}: {can:?}", method.name());
    out.event(Event::Start { method, pid: tasks.first().map(|pid| pid.0), traced: can.can_hold() });
    let Options { changed_only, skip, max_hits, max_rate, ref allow, .. } = *options;
    let held = tasks.threads().traced().into_iter().map(|(_, tid)| tid);
    let setup = Setup {
        planner: Planner::new(can, changed_only, !allow.is_empty()),
        hits: Hits::new(Filters { changed_only, allow: allow.clone(), skip, max_hits }, tasks.now()),
        state: RunState::new(command, held, options.keeps_interrupts),
        reporter: Reporter::new(out, search, can, options),
        activity: options.symbols.activity.clone(),
        tasks,
        arming,
        max_rate,
    };
    let mut engine = Engine::new(setup, &spaces);
    remarks.into_iter().for_each(|remark| engine.remark(remark));
    Session::new(engine)
}

/// With fewer, whatever happened to be opened last would fail, each in its own words.
fn check_descriptors() -> Result<()> {
    const FEWEST: u64 = 32;
    match crate::sys::descriptor_limit() {
        FEWEST.. => Ok(()),
        limit => Err(Error::new(format!(
            "the limit on open files is {limit}, and a watch needs at least {FEWEST}"
        ))
        .with_kind(ErrorKind::LimitReached)
        .with_hint("raise it with `ulimit -n`")),
    }
}

fn open(target: &Target, needs_names: bool, options: &Options, images: Images) -> Result<Opened> {
    let attached = if let Target::Attach(id) = target { Some(process_of(*id)?) } else { None };
    let choice = Choice::new(Preferences {
        method: options.method,
        watches_kernel: matches!(target, Target::Kernel(_)),
        attached,
        trace: options.trace,
        wide: options.wide,
        follows_forks: options.follow_forks,
        counts_only: options.count_only,
        max_rate: options.max_rate,
    })?;
    check_descriptors()?;
    signals::catch(Signal::SIGCHLD);
    let (method, can) = (choice.method(), choice.capabilities());
    if can.watches_kernel {
        let arming = choice.open()?;
        let machine = Machine::open(images, &options.symbols.kernel_files, kernel_memory(), needs_names)?;
        let (space, cpus) = (machine.space(), machine.cpus());
        let mut tasks = Tasks::new(Box::new(machine), false);
        let spaces = vec![tasks.adopt_kernel(space, &cpus)];
        return Ok(Opened { method, can, arming, tasks, spaces, command: None, remarks: Vec::new() });
    }
    // Forked first, so that it shares none of what is mapped later.
    let guardian = Guardian::start().map_err(|error| Error::no_task("a helper process", &error))?;
    let arming = choice.open()?;
    let mut processes = Processes::new(
        Tracer::new(guardian, options.follow_forks, choice.holds_by_ptrace()),
        ProcessOptions {
            images,
            kernel_files: options.symbols.kernel_files.clone(),
            open_kernel_memory: kernel_memory,
            follows_forks: options.follow_forks,
            has_perf: choice.has_perf(),
            stays_untraced: can.inherits(),
        },
    );
    let (first, threads) = match (target, attached) {
        (Target::Launch(command), _) => {
            processes.launch(command, &options.launch).map(|pid| (pid, Ok(vec![(pid, pid.leader())])))?
        }
        (_, pid) => (pid.unwrap_or_default(), processes.attach(pid.unwrap_or_default())),
    };
    let (mut tasks, command) =
        (Tasks::new(Box::new(processes), can.inherits()), attached.is_none().then_some(first));
    let adopted = threads.and_then(|threads| match command {
        None if can.inherits() => adopt_running(&mut tasks, first, threads),
        _ => adopt(&mut tasks, first, threads, command.is_some()),
    });
    match adopted {
        Ok((spaces, mut remarks)) => {
            remarks.extend(choice.warning().filter(|_| options.launch.tape.is_none()).map(Remark::Warning));
            if can.inherits() && !tasks.inferior().reports_mappings() {
                let cause =
                    "perf could not tell of new children and execs, for lack of locked memory or descriptors";
                remarks.push(Remark::gap(None, GapKind::Process, cause));
            }
            Ok(Opened { method, can, arming, tasks, spaces, command, remarks })
        }
        Err(error) => {
            tasks.threads().abandon(command);
            Err(error)
        }
    }
}

/// Nothing holds this process, so it may be in the middle of an exec, without threads or a program.
fn adopt_running(
    tasks: &mut Tasks,
    pid: Pid,
    mut threads: Vec<(Pid, Tid)>,
) -> Result<(Vec<SpaceId>, Vec<Remark>)> {
    const ATTEMPTS: u32 = 200;
    for _ in 0..ATTEMPTS {
        if tasks.inferior().has_loaded_program(pid) {
            match adopt(tasks, pid, threads, false) {
                Err(error) if matches!(error.kind(), ErrorKind::NoSuchProcess | ErrorKind::Other) => {}
                adopted => return adopted,
            }
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
        threads = tasks.inferior().living_threads(pid).into_iter().map(|tid| (pid, tid)).collect();
    }
    adopt(tasks, pid, threads, false)
}

/// A child that was forked while its parent was being attached to is followed too.
fn adopt(
    tasks: &mut Tasks,
    first: Pid,
    mut threads: Vec<(Pid, Tid)>,
    at_exec: bool,
) -> Result<(Vec<SpaceId>, Vec<Remark>)> {
    threads.sort_by_key(|&(pid, _)| (pid != first, pid));
    if threads.first().is_none_or(|&(pid, _)| pid != first) {
        let error = Error::new(format!("process {first} has ended"));
        return Err(error.with_kind(ErrorKind::NoSuchProcess).with_hint("check the pid"));
    }
    let (mut spaces, mut remarks) = (Vec::new(), Vec::new());
    for threads in threads.chunk_by(|a, b| a.0 == b.0) {
        let tids: Vec<Tid> = threads.iter().map(|&(_, tid)| tid).collect();
        let (space, side_effects) = tasks.adopt(threads[0].0, &tids, at_exec)?;
        spaces.push(space);
        remarks.extend(side_effects);
    }
    Ok((spaces, remarks))
}
