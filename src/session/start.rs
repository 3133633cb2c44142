//! The beginning of a session: choosing a method, launching or attaching, and putting the parts together.

use super::engine::{Engine, Reporter, RunState, Setup};
use super::{Options, Output, Session, Target};
use crate::arming::{Choice, Preferences, Sources, kernel_memory};
use crate::model::{Error, ErrorKind, Event, GapKind, Method, Pid, Remark, Result, SpaceId, Tid};
use crate::plan::Capabilities;
use crate::symbols::Search;
use crate::sys::signals;
use crate::target::{
    Attached, Guardian, Images, Machine, ProcessOptions, Processes, Selection, Tasks, Tracer,
};
use nix::sys::signal::Signal;
use std::path::PathBuf;
use std::time::SystemTime;

/// A target whose threads are all held, and the means to arm it.
pub struct Opened {
    pub method: Method,
    pub can: Capabilities,
    pub sources: Sources,
    pub tasks: Tasks,
    pub spaces: Vec<SpaceId>,
    /// The process, if it was launched.
    pub command: Option<Pid>,
    pub cgroup: Option<PathBuf>,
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
    let Opened { method, can, sources, mut tasks, spaces, command, cgroup, remarks } = opened;
    log::debug!("method {}: {can:?}", method.name());
    let mut pids: Vec<i32> = tasks.followed_processes().iter().map(|pid| pid.0).collect();
    pids.sort_by_key(|&pid| (Some(Pid(pid)) != tasks.first(), pid));
    let (start_ns, time) = (tasks.now(), SystemTime::now());
    out.event(Event::Start {
        method,
        pid: pids.first().copied(),
        pids,
        cgroup,
        traced: can.can_hold(),
        time,
    });
    let Options { max_rate, ref filters, .. } = *options;
    let held = tasks.threads().traced().into_iter().map(|(_, tid)| tid);
    let setup = Setup {
        filters: filters.clone(),
        can,
        start_ns,
        state: RunState::new(command, held, options.keeps_interrupts),
        reporter: Reporter::new(out, search, can, options, (start_ns, time)),
        activity: options.symbols.activity.clone(),
        tasks,
        sources,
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

fn open_kernel(choice: &Choice, needs_names: bool, options: &Options, images: Images) -> Result<Opened> {
    let (method, can, sources) = (choice.method(), choice.capabilities(), choice.open()?);
    let machine = Machine::open(images, &options.symbols.kernel_files, kernel_memory(), needs_names)?;
    let (space, cpus) = (machine.space(), machine.cpus());
    let mut tasks = Tasks::new(Box::new(machine), false);
    let spaces = vec![tasks.adopt_kernel(space, &cpus)];
    Ok(Opened { method, can, sources, tasks, spaces, command: None, cgroup: None, remarks: Vec::new() })
}

fn open(target: &Target, needs_names: bool, options: &Options, images: Images) -> Result<Opened> {
    let selection = match target {
        Target::Attach(id) => Some(Selection::of_ids(&[*id], false)?),
        Target::Processes { pids, children } => Some(Selection::of_ids(pids, *children)?),
        Target::Cgroup(path) => Some(Selection::of_cgroup(path)?),
        Target::Launch(_) | Target::Kernel(_) => None,
    };
    let cgroup = selection.as_ref().and_then(Selection::cgroup_path);
    let choice = Choice::new(Preferences {
        method: options.method,
        watches_kernel: matches!(target, Target::Kernel(_)),
        attached: selection.as_ref().map(Selection::least_free),
        trace: options.trace,
        wide: options.wide,
        follows_forks: options.follow_forks,
        counts_only: options.count_only,
        max_rate: options.max_rate,
    })?;
    check_descriptors()?;
    signals::catch(Signal::SIGCHLD);
    let (method, can) = (choice.method(), choice.capabilities());
    if can.watches_kernel() {
        return open_kernel(&choice, needs_names, options, images);
    }
    // Forked first, so that it shares none of what is mapped later.
    let guardian = Guardian::start().map_err(|error| Error::no_task("a helper process", &error))?;
    let sources = choice.open()?;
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
    let (command, attached) = match (target, selection) {
        (_, Some(selection)) => (None, processes.attach(selection)),
        (Target::Launch(command), _) => {
            let pid = processes.launch(command, &options.launch)?;
            (
                Some(pid),
                Ok(Attached { required: vec![pid], threads: vec![(pid, pid.leader())], remarks: Vec::new() }),
            )
        }
        _ => (None, Ok(Attached::default())),
    };
    let mut tasks = Tasks::new(Box::new(processes), can.inherits());
    let adopted = attached
        .and_then(|it| adopt_all(&mut tasks, it, command.is_some(), command.is_none() && can.inherits()));
    match adopted {
        Ok((spaces, mut remarks)) => {
            remarks.extend(choice.warning().filter(|_| options.launch.tape.is_none()).map(Remark::Warning));
            if can.inherits() && !tasks.inferior().reports_mappings() {
                let cause =
                    "perf could not tell of new children and execs, for lack of locked memory or descriptors";
                remarks.push(Remark::gap(None, GapKind::Process, cause));
            }
            Ok(Opened { method, can, sources, tasks, spaces, command, cgroup, remarks })
        }
        Err(error) => {
            tasks.threads().abandon(command);
            Err(error)
        }
    }
}

/// Any but the required processes is only a gap if it cannot be watched. Unless they are held, they `run_on`.
fn adopt_all(
    tasks: &mut Tasks,
    Attached { required, mut threads, mut remarks }: Attached,
    at_exec: bool,
    run_on: bool,
) -> Result<(Vec<SpaceId>, Vec<Remark>)> {
    threads.sort_unstable();
    let others =
        threads.chunk_by(|a, b| a.0 == b.0).map(|same| same[0].0).filter(|pid| !required.contains(pid));
    let mut spaces = Vec::new();
    for pid in required.iter().copied().chain(others) {
        let own =
            &threads[threads.partition_point(|it| it.0 < pid)..threads.partition_point(|it| it.0 <= pid)];
        let tids: Vec<Tid> = own.iter().map(|&(_, tid)| tid).collect();
        match if run_on { adopt_running(tasks, pid, tids) } else { adopt(tasks, pid, &tids, at_exec) } {
            Ok(space) => spaces.push(space),
            Err(error) if required.contains(&pid) => return Err(error),
            Err(error) => remarks.extend(Selection::left_out(pid, &error)),
        }
    }
    Ok((spaces, remarks))
}

/// Nothing holds this process, so it may be in the middle of an exec, without threads or a program.
fn adopt_running(tasks: &mut Tasks, pid: Pid, mut tids: Vec<Tid>) -> Result<SpaceId> {
    const ATTEMPTS: u32 = 200;
    for _ in 0..ATTEMPTS {
        if tasks.inferior().has_loaded_program(pid) {
            match adopt(tasks, pid, &tids, false) {
                Err(error) if matches!(error.kind(), ErrorKind::NoSuchProcess | ErrorKind::Other) => {}
                adopted => return adopted,
            }
        }
        if crate::target::procfs::pid_of(pid.leader()).is_none() {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
        tids = tasks.inferior().living_threads(pid);
    }
    adopt(tasks, pid, &tids, false)
}

fn adopt(tasks: &mut Tasks, pid: Pid, tids: &[Tid], at_exec: bool) -> Result<SpaceId> {
    if tids.is_empty() {
        let error = Error::new(format!("process {pid} has ended"));
        return Err(error.with_kind(ErrorKind::NoSuchProcess).with_hint("check the pid"));
    }
    tasks.adopt(pid, tids, at_exec)
}
