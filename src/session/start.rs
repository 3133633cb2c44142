//! The beginning of a session, and its end.

use super::engine::{Engine, Outcome, Subject};
use super::signals::Relay;
use super::space::{Placement, Space};
use super::{Ending, Options, Output, Target};
use crate::arch;
use crate::arm::{Abilities, Arming, Seat, Settings, choose_method};
use crate::model::{Error, Event, Method, Record, Result};
use crate::symbols::Search;
use crate::sys::{monotonic_ns, ptrace};
use crate::target::{Guardian, Images, Loader, Mappings, Memory, Notices, Tracer, procfs};
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

/// The process that `id` belongs to, which may be given by any of its threads.
pub fn process_of(id: i32) -> Result<i32> {
    let pid = procfs::status_number(id, "Tgid").filter(|&pid| procfs::live_thread(pid).is_some());
    match pid
        .ok_or_else(|| Error::new(format!("there is no running process {id}")).with_hint("check the pid"))?
    {
        pid if pid as u32 == std::process::id() => {
            Err(Error::new("tripline cannot watch its own process").with_hint("give another pid"))
        }
        pid => Ok(pid),
    }
}

/// The address space of a process, seen through its thread `tid`.
pub fn open_space(images: &Images, tid: i32, at_exec: bool) -> Result<Space> {
    let memory = Memory::of_thread(tid).map_err(|error| {
        let hint = match error.raw_os_error() {
            Some(libc::EMFILE) => "raise the limit on open files with `ulimit -n`",
            _ => "it is another user's, setuid, unreadable or a kernel thread; run tripline as root",
        };
        Error::new(format!("cannot read the memory of process {tid}: {error}")).with_hint(hint)
    })?;
    let mappings = Mappings::read(images, tid);
    if let Some(elf) = mappings.any_foreign(arch::ELF_MACHINE) {
        let error = Error::new(format!("{elf} is a program for another architecture, or a 32-bit one"));
        return Err(error.with_hint("tripline watches 64-bit programs of its own architecture"));
    }
    let loader = Loader::find(tid, &mappings, at_exec);
    Ok(Space::new(mappings, memory, loader))
}

/// The kernel does not honour setuid for a program that an ordinary user traces.
pub fn lost_privileges(tid: i32) -> Option<Error> {
    let path = format!("/proc/{tid}/exe");
    let file = std::fs::metadata(&path).ok()?;
    let effective = |field| procfs::status(tid, field)?.split('\t').nth(1)?.parse::<u32>().ok();
    let denied = file.mode() & libc::S_ISUID != 0 && effective("Uid") != Some(file.uid())
        || file.mode() & 0o2010 == 0o2010 && effective("Gid") != Some(file.gid());
    let ignores_setuid = nix::sys::statvfs::statvfs(path.as_str())
        .is_ok_and(|fs| fs.flags().contains(nix::sys::statvfs::FsFlags::ST_NOSUID));
    let name = std::fs::read_link(path).ok().filter(|_| denied && !ignores_setuid)?;
    let error = Error::new(format!(
        "{} is setuid or setgid, and does not get its privileges while it is watched",
        name.display()
    ));
    Some(error.with_hint("run tripline as root; for a child process, --no-follow-forks leaves it alone"))
}

impl Engine {
    /// Gets ready, and says which method is used. Nothing is started yet.
    pub fn new(target: &Target, options: Options, out: Output) -> Result<Self, (Error, Output)> {
        let kernel = matches!(target, Target::Kernel(_));
        let prepare = || {
            let traceable = match target {
                Target::Attach(id) => Tracer::can_seize(process_of(*id)?),
                _ => true,
            };
            let abilities = Abilities::probe()?;
            let method = choose_method(options.method, &abilities, kernel, traceable)?;
            let Options { follow_forks, count_only, max_rate, .. } = options;
            // Forked first, so that it shares none of what is mapped later.
            let guardian = (!kernel).then(Guardian::start).transpose();
            let guardian =
                guardian.map_err(|error| Error::new(format!("cannot start a helper process: {error}")))?;
            let settings = Settings { method, abilities, kernel, follow_forks, count_only, max_rate };
            Ok((Arming::new(&settings)?, settings, guardian))
        };
        let (arming, settings, guardian) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Err((error, out)),
        };
        let mut tracer = Tracer::default();
        tracer.owns_debug_registers = arming.holds_by_ptrace();
        Ok(Self {
            images: Images::new(Search::new(&options.symbols.debug_dirs, options.symbols.activity.clone())),
            relay: Relay::install(options.owns_signals, target),
            options,
            out,
            subject: Subject::Kernel,
            method: settings.method,
            abilities: settings.abilities,
            arming,
            tracer,
            guardian,
            notices: Notices::default(),
            kernel: Default::default(),
            kernel_modules: Vec::new(),
            watches: Vec::new(),
            spaces: Default::default(),
            space_of: Default::default(),
            seats: Default::default(),
            traps: Default::default(),
            stacks: Default::default(),
            comms: Default::default(),
            last_comm: ([0; 16], "".into()),
            unfinished: Vec::new(),
            next_id: 0,
            paused: true,
            halts: Default::default(),
            pinned: Default::default(),
            starting: true,
            ended: false,
            failure: None,
            child: None,
            exit_status: None,
            last_fatal_signal: Default::default(),
            start_ns: monotonic_ns(),
            next_tick: Instant::now(),
            reported: 0,
            skipped: 0,
            lost: 0,
            changes: 0,
            seats_covered: 0,
            blind_spots: Vec::new(),
            warned: Default::default(),
        })
    }

    /// Launches or attaches, and leaves every thread held. `needs_names` is false when only raw
    /// addresses will be watched.
    pub fn start(&mut self, target: &Target, needs_names: bool) -> Result<()> {
        match target {
            Target::Launch(command) => {
                let pid = self.tracer.launch(command, self.options.null_stdin, true)?;
                (self.subject, self.child) = (Subject::Launched(pid), Some(pid));
                lost_privileges(pid).map_or(Ok(()), Err)?;
                self.adopt(pid, &[pid], true)?;
            }
            Target::Attach(id) => self.attach(process_of(*id)?)?,
            Target::Kernel(_) => self.open_kernel(needs_names)?,
        }
        self.start_ns = monotonic_ns();
        self.out.event(Event::Start { method: self.method, pid: self.pid() });
        if let (Err(refusal), false) = (&self.abilities.perf, self.is_kernel()) {
            let message = format!(
                "{refusal}; so ptrace sets the debug registers, and a kill -9 of tripline is not safe for the target"
            );
            let warning = Error::new(message).with_hint(refusal.hint().unwrap_or_default());
            self.warn(warning);
        }
        Ok(())
    }

    fn attach(&mut self, pid: i32) -> Result<()> {
        self.subject = Subject::Attached(pid);
        self.guard(pid, true);
        // A thread that was being made while its parent was seized shows up only in a later listing.
        loop {
            match self.tracer.seize_threads(pid) {
                Ok(true) => self.freeze(),
                Ok(false) => break,
                Err(_) if self.method == Method::Sample && self.tracer.is_empty() => break,
                Err(error) => return Err(error),
            }
        }
        let traced = self.tracer.threads();
        if traced.is_empty() {
            self.guard(pid, false);
            let tids: Vec<i32> =
                procfs::threads(pid).into_iter().filter(|&tid| !procfs::is_dead(tid)).collect();
            return self.adopt(pid, &tids, false);
        }
        // A child that was forked meanwhile is followed too.
        for threads in traced.chunk_by(|a, b| a.0 == b.0) {
            self.adopt(threads[0].0, &threads.iter().map(|&(_, tid)| tid).collect::<Vec<_>>(), false)?;
        }
        Ok(())
    }

    fn adopt(&mut self, pid: i32, tids: &[i32], at_exec: bool) -> Result<()> {
        let &tid = tids.first().ok_or_else(|| Error::new(format!("process {pid} has ended")))?;
        if self.pid() == Some(pid) && self.abilities.perf.is_ok() {
            self.notices = Notices::open(tids);
        }
        let space = open_space(&self.images, tid, at_exec)?;
        let id = self.add_space(pid, space);
        if at_exec {
            self.guard(pid, true);
        }
        let regions = procfs::mappings(tid);
        tids.iter().for_each(|&tid| self.seat_thread(pid, tid, id, &regions));
        Ok(())
    }

    pub fn guard(&mut self, pid: i32, guarded: bool) {
        self.guardian.iter_mut().for_each(|guardian| guardian.guard(pid, guarded));
    }

    /// Runs a launched program until its libraries are loaded, before any constructor, if `always`
    /// or if some watch needs them. Under `sample`, nothing stays traced afterwards.
    pub fn load_libraries(&mut self, always: bool) -> Result<()> {
        let loading = |engine: &Self| {
            engine.spaces.values().any(|space| !space.loader.ready && !space.seats.is_empty())
        };
        let waits = self
            .spaces
            .values()
            .any(|space| space.placements.values().any(|p| matches!(p, Placement::Waiting)));
        if (always || waits) && loading(self) {
            self.watched_spaces().into_iter().try_for_each(|id| {
                self.space_mut(id).placements.insert(0, Placement::Waiting);
                self.reseat(id)
            })?;
            self.thaw();
            // A hit in the loader that stops is handed out later, when the caller runs the target.
            if let Outcome::Halted(halt) = self.run(|engine| !loading(engine))? {
                self.halts.push_front(*halt);
            }
        }
        self.starting = false;
        Ok(())
    }

    /// Under `sample`, threads inherit their traps and need no tracing once those are in place.
    pub fn untrace_if_sampling(&mut self) {
        if self.method == Method::Sample && !self.is_kernel() {
            self.detach_threads();
        }
    }

    /// A thread that cannot stop now is let go by the kernel when this thread ends.
    pub fn detach_threads(&mut self) {
        let pids: Vec<i32> = self.space_of.keys().copied().chain(self.pid()).collect();
        let ended = self.ended;
        self.freeze();
        self.settle(|engine| {
            engine.tracer.threads().into_iter().for_each(|(_, tid)| engine.tracer.detach(tid));
            engine.tracer.interrupt_all();
            engine.tracer.threads().is_empty()
        });
        (self.paused, self.ended) = (false, ended || self.exit_status.is_some());
        pids.into_iter().for_each(|pid| self.guard(pid, false));
    }

    /// Removes every watch. The threads stay held.
    pub fn disarm_all(&mut self) {
        self.freeze();
        if !self.ended {
            self.check_changes(Some(None));
        }
        // A hit that comes while its trap is being removed is still reported.
        let seats: Vec<Seat> = self.seats.keys().copied().collect();
        seats.into_iter().for_each(|seat| self.unseat(seat));
        self.drain_all();
        self.flush_unfinished(|_| true);
        self.take_tallies();
        self.watches.iter_mut().for_each(|watch| watch.enabled = false);
        for space in self.spaces.values_mut() {
            space.placements.clear();
            space.bindings.clear();
            space.owned.clear();
        }
    }

    /// Kills every traced process, and waits until they are gone.
    pub fn kill(&mut self) {
        let pids: Vec<i32> =
            self.tracer.threads().into_iter().map(|(pid, _)| pid).chain(self.child).collect();
        let untraced = self.pid().filter(|_| self.method == Method::Sample && !self.ended);
        pids.into_iter().chain(untraced).for_each(|pid| _ = ptrace::signal_process(pid, libc::SIGKILL));
        self.halts.clear();
        self.thaw();
        self.settle(|engine| engine.tracer.is_empty() && engine.child.is_none());
        self.ended = true;
    }

    /// Ends the session: no watch stays armed, no thread stays held, and the summary is sent.
    pub fn finish(mut self, failure: Option<Error>) -> Ending {
        let mut ending = Ending { failed: failure.is_some(), ..Ending::default() };
        let never_ran = self.starting && ending.failed;
        if never_ran && self.child.is_some() {
            self.kill();
        }
        self.disarm_all();
        self.detach_threads();
        self.flush();
        failure.into_iter().for_each(|failure| self.out.push(Record::Error(failure)));
        for (watch, number) in self
            .watches
            .iter()
            .zip(1..)
            .filter(|(watch, _)| !watch.ever_armed && !watch.deleted && !never_ran)
        {
            let error = Error::new(format!(
                "watch {number} was never armed: `{}` did not come to have an address",
                watch.spec.text()
            ));
            self.out.push(Record::Error(
                error.with_hint("check the name after `@`, and that the program gets that far"),
            ));
            ending.failed = true;
        }
        let summary = self.summary();
        (ending.hits, ending.status, ending.child) = (summary.hits, self.exit_status, self.child);
        if !never_ran {
            self.out.event(Event::Summary(summary));
        }
        ending
    }
}
