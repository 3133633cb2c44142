//! The beginning of a session: choosing a method, and launching or attaching.

use super::counts::Counts;
use super::engine::{Engine, Outcome, Subject};
use super::signals::Relay;
use super::space::Space;
use super::{Options, Output, Target};
use crate::arming::{Abilities, Arming, Settings, choose_method};
use crate::model::{Error, Event, Method, Result};
use crate::symbols::Search;
use crate::sys::monotonic_ns;
use crate::target::{
    Guardian, Images, Sideband, Tracer, broken_leak_check, lost_capabilities, lost_identity, process_of,
    procfs,
};
use std::time::Instant;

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
            notices: Sideband::default(),
            kernel: Default::default(),
            kernel_modules: Vec::new(),
            watches: Vec::new(),
            spaces: Default::default(),
            space_of: Default::default(),
            seats: Default::default(),
            breakpoints: Default::default(),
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
            counts: Counts::default(),
        })
    }

    /// Launches or attaches, and leaves every thread held. `needs_names` is false when only raw
    /// addresses will be watched.
    pub fn start(&mut self, target: &Target, needs_names: bool) -> Result<()> {
        match target {
            Target::Launch(command) => {
                let pid = self.tracer.launch(command, self.options.null_stdin, true)?;
                (self.subject, self.child) = (Subject::Launched(pid), Some(pid));
                lost_identity(pid).map_or(Ok(()), Err)?;
                self.adopt(pid, &[pid], true)?;
            }
            Target::Attach(id) => self.attach(process_of(*id)?)?,
            Target::Kernel(_) => self.open_kernel(needs_names)?,
        }
        self.start_ns = monotonic_ns();
        self.out.event(Event::Start { method: self.method, pid: self.pid() });
        if let Some(pid) = self.pid() {
            self.warn_of_side_effects(pid, self.child.is_some());
        }
        if let (Err(refusal), false) = (&self.abilities.perf, self.is_kernel()) {
            let message = format!(
                "{refusal}; so ptrace sets the debug registers, \
                 and a kill -9 of tripline is not safe for the target"
            );
            let warning = Error::new(message).with_hint(refusal.hint().unwrap_or_default());
            self.warn(warning);
        }
        Ok(())
    }

    /// Says in what way the program of `pid` behaves differently because it is traced.
    pub fn warn_of_side_effects(&mut self, pid: i32, at_exec: bool) {
        let space =
            self.space_of.get(&pid).map(|id| &self.spaces[id]).filter(|_| self.method != Method::Sample);
        let leak_check =
            space.and_then(|space| broken_leak_check(pid, space.mappings.holding(space.loader.entry)?));
        for warning in lost_capabilities(pid).filter(|_| at_exec).into_iter().chain(leak_check) {
            self.warn(warning);
        }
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
            self.notices = Sideband::open(tids);
        }
        let space = Space::open(&self.images, tid, at_exec)?;
        let id = self.add_space(pid, space);
        if at_exec {
            self.guard(pid, true);
        }
        let regions = procfs::mappings(tid);
        for &tid in tids {
            self.seat_thread(pid, tid, id, &regions);
            if self.method == Method::Sample {
                // A sample has no name in it, and its thread may be gone by the time that it is read.
                self.comm_of(pid, tid);
            }
        }
        Ok(())
    }

    pub fn guard(&mut self, pid: i32, guarded: bool) {
        if let Some(guardian) = &mut self.guardian {
            guardian.guard(pid, guarded);
        }
    }

    /// Runs a launched program until its libraries are loaded, before any constructor, if `always`
    /// or if some watch needs them. Under `sample`, nothing stays traced afterwards.
    pub fn load_libraries(&mut self, always: bool) -> Result<()> {
        let loading = |engine: &Self| {
            engine.spaces.values().any(|space| !space.loader.ready && !space.seats.is_empty())
        };
        if (always || self.spaces.values().any(Space::needs_loader)) && loading(self) {
            for id in self.watched_spaces() {
                self.space_mut(id).awaits_libraries = true;
                self.reseat(id)?;
            }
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
}
