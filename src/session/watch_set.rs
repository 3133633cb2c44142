//! The watches of a session, by the numbers that the user sees: add, enable, disable, delete and list.
//!
//! Each change first holds every thread that can be held, and leaves them held, so that no access comes between
//! the old breakpoints and the new. A change either takes effect in every process or is taken back.

use super::Session;
use super::engine::{Engine, disabling};
use crate::model::{Error, ErrorKind, Event, GapKind, Remark, Result, WatchId, WatchRow};
use crate::sizer::Object;
use crate::watch::{Ending, Table, TableChange, Watch};

/// An untraced process that execs this often while its watches are being armed is traced instead.
const EXECS_TO_OUTLAST: usize = 20;

/// The interface to a session's watches.
pub struct WatchSet<'a> {
    pub(super) engine: &'a mut Engine,
}

impl WatchSet<'_> {
    fn table(&self) -> &Table {
        self.engine.watches.table()
    }

    fn apply(&mut self, change: TableChange) {
        self.engine.watches.apply(change);
    }

    /// The watch with this number, unless it was deleted.
    fn find(&self, number: u64) -> Result<WatchId> {
        let found = u32::try_from(number).ok().and_then(|number| self.table().with_number(number));
        found.filter(|&watch| !self.table().is_deleted(watch)).ok_or_else(|| {
            Error::new(format!("there is no watch {}", number as i64)).with_hint("`list` shows the watches")
        })
    }

    /// The watches, with their hits up to this moment.
    pub fn list(&mut self) -> Vec<WatchRow> {
        self.engine.catch_up();
        let table = self.table();
        let row = |watch: WatchId| WatchRow {
            watch: watch.number,
            spec: table.watch(watch).spec.text().to_owned(),
            enabled: table.is_enabled(watch),
            hits: self.engine.ledger().hits(watch),
        };
        table.watches().filter(|&watch| !table.is_deleted(watch)).map(row).collect()
    }

    /// Adds and arms watches, all or none, and returns the number of the first.
    pub fn add(&mut self, watches: Vec<Watch>) -> Result<u32> {
        self.engine.interrupt();
        let first = self.table().next_id();
        for watch in watches {
            self.apply(TableChange::Add(watch.into()));
        }
        let added: Vec<WatchId> = self.table().watches().filter(|&watch| watch >= first).collect();
        self.arm(&added).inspect_err(|_| self.engine.change(TableChange::Retract(first)))?;
        Ok(first.number)
    }

    /// Arms a watch that was disabled. If that fails, the watch stays disabled.
    pub fn enable(&mut self, number: u64) -> Result<()> {
        let watch = self.find(number)?;
        self.engine.interrupt();
        if self.table().is_enabled(watch) {
            return Ok(());
        }
        self.apply(TableChange::Enable(watch));
        self.arm(&[watch]).inspect_err(|_| self.engine.change(disabling(watch, None)))
    }

    /// Frees a watch's debug registers everywhere. The hits that it has already had are reported first.
    pub fn disable(&mut self, number: u64) -> Result<()> {
        self.remove(number, |watch| disabling(watch, Some("disabled".into())))
    }

    /// Removes a watch for good. Its hits stay in the summary.
    pub fn delete(&mut self, number: u64) -> Result<()> {
        self.remove(number, TableChange::Delete)
    }

    fn remove(&mut self, number: u64, change: impl FnOnce(WatchId) -> TableChange) -> Result<()> {
        let watch = self.find(number)?;
        self.engine.interrupt();
        self.engine.finish_accesses(|_| true);
        self.engine.change(change(watch));
        self.engine.state.drop_halts(Some(watch));
        Ok(())
    }

    /// Arms enabled watches. If they need a traced target, tracing starts for them.
    fn arm(&mut self, watches: &[WatchId]) -> Result<()> {
        if self.engine.state.enabled_at_detach.is_some() {
            return Err(Error::new("the target has ended, so there is nothing to watch")
                .with_hint("start a new session"));
        }
        let mut result = self.engine.arm(watches);
        // Names that were looked up in the middle of an exec are looked up again in the new program.
        let mut execs = 0;
        while result.is_err()
            && execs < EXECS_TO_OUTLAST
            && self.engine.can().inherits()
            && self.with_disabled(watches, Engine::outlast_exec)
        {
            (result, execs) = (self.engine.arm(watches), execs + 1);
        }
        let Err(error) = result else { return Ok(()) };
        let needs_tracing = matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::UnknownOrigin)
            || execs == EXECS_TO_OUTLAST;
        if !needs_tracing || !self.engine.can_start_tracing() {
            return Err(error);
        }
        log::debug!("tracing starts, because otherwise: {error}");
        self.with_disabled(watches, Engine::start_tracing)?;
        self.engine.arm(watches)
    }

    /// Does `work` with `watches` placed nowhere. Their traps so far are no hits, as they may yet be refused.
    fn with_disabled<T>(&mut self, watches: &[WatchId], work: impl FnOnce(&mut Engine) -> T) -> T {
        for &watch in watches {
            self.apply(TableChange::Disable { watch, reason: None, ending: Ending::Returned });
        }
        self.engine.update();
        let result = work(self.engine);
        for &watch in watches {
            self.apply(TableChange::Enable(watch));
        }
        result
    }

    /// Has no hit hold its thread from now on. With `is_last`, no further hit is reported either.
    pub fn stop_holding(&mut self, is_last: bool) {
        if is_last {
            self.engine.stop_reporting();
        }
        self.engine.interrupt();
        self.engine.state.drop_halts(None);
        self.engine.change(TableChange::StopHolding);
    }

    /// Sets a script variable. Conditions see its new value from now on, and are compiled anew if its type changes.
    pub fn set_variable(&mut self, name: &str, value: Object) -> Result<()> {
        if self.engine.watches.variables().has_own_map(name) {
            let error = Error::new(format!("`${name}` is a map"));
            return Err(error.with_hint("give a key, or choose another name"));
        }
        for watch in self.engine.watches.set_variable(name, value) {
            let table = self.table();
            if table.watch(watch).fixed.is_some() {
                let cause = format!("the condition of watch {watch} cannot follow `${name}` to this value");
                let hint = "give the variable its widest type before the watch is made, with a cast";
                return Err(Error::new(cause).with_hint(hint));
            }
            let has_call =
                |space| table.instances(space).any(|each| each.watch == watch && each.frame().is_some());
            if table.spaces().into_iter().any(has_call) {
                let cause = format!(
                    "The watch was armed anew when `${name}` changed its type, without the calls in progress"
                );
                self.engine.remark(Remark::gap(Some(watch), GapKind::Call, cause));
            }
            self.engine.interrupt();
            self.arm(&[watch])?;
        }
        Ok(())
    }

    /// Has a launched program stop once its libraries are loaded, before any constructor: `always`, or if some
    /// watch needs them. Returns true if the session must be resumed for that.
    pub fn await_libraries(&mut self, always: bool) -> Result<bool> {
        let spaces = self.table().spaces();
        let is_wanted = always || spaces.iter().any(|&space| self.table().needs_loader(space));
        if !is_wanted || !self.engine.is_loading() {
            return Ok(false);
        }
        for space in spaces {
            self.apply(TableChange::AwaitLibraries(space, true));
        }
        self.engine.try_update(true).map(|()| true)
    }

    /// Takes over the variables of an `earlier` session, and its watches with their numbers. A watch that was
    /// enabled to the end and cannot be armed here is disabled, with a warning.
    pub fn take_over_from(&mut self, earlier: &mut Session) {
        self.engine.watches.take_variables(&mut earlier.engine.watches);
        let table = earlier.engine.watches.table();
        for watch in table.watches() {
            self.engine.watches.add_dormant(table.watch(watch).clone(), table.is_deleted(watch));
        }
        for &watch in earlier.engine.state.enabled_at_detach.iter().flatten() {
            let armed = match table.watch(watch).fixed {
                Some(_) => Err(Error::new("its address was taken at a stop").with_hint("watch it anew")),
                None => self.enable(watch.number.into()),
            };
            if let Err(error) = armed {
                let warning = Error::new(format!("watch {watch} is disabled: {error}"));
                let hint = error.hint().unwrap_or_default();
                self.engine.output().event(Event::Warning(warning.with_hint(hint)));
            }
        }
    }
}
